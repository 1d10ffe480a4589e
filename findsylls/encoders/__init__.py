"""Self-supervised speech encoders: `(waveform, lengths) -> Frames`."""

from findsylls.encoders.speech_encoder import SpeechEncoder
from findsylls.encoders.transformers_encoder import TransformersEncoder

__all__ = ["SpeechEncoder", "TransformersEncoder"]
