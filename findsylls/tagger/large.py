"""The frontend and the cue of the preset `units`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from findsylls import padded
from findsylls.encoders import TransformersEncoder
from findsylls.encoders.whisper import Whisper
from findsylls.encoders.windows import WindowedEncoder
from findsylls.tagger.network import ResidualBlock, TaggerHead, TaggerNetwork
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames
from findsylls.tensors.freezing import EvalWhenFrozen


class LargeNetwork(WindowedEncoder):
    """Concatenates the frames of a Whisper encoder (phonetic content) and of a small tagger network (timing).

    `(batch, time) -> Frames` of `channels` at 50 Hz. Each channel is standardized by the buffers `mean` and `spread`,
    its mean and standard deviation on the training data, and clamped to ±8.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, encoder: TransformersEncoder, small: TaggerNetwork) -> None:
        super().__init__(encoder.window, 1, 320, 0.005)  # a frame lies between its two spectra
        if not isinstance(encoder.network, Whisper):
            raise ValueError(f"LargeNetwork needs a Whisper encoder, not model_type={encoder.config['model_type']}.")
        self.encoder, self.small = encoder, small
        self.channels = len(encoder.layers) * encoder.width + small.channels
        self.register_buffer("mean", torch.zeros(self.channels))
        self.register_buffer("spread", torch.ones(self.channels))

    def encode(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        spectra, counts = self.encoder.network.compute_spectra(waveform, lengths)  # type: ignore[operator]
        return self.forward_spectra(spectra, counts)

    def forward_spectra(self, spectra: Tensor, counts: Tensor) -> Tensor:
        """Compute frame values from power spectra at 100 Hz, on which training applies its time warp."""
        encoded = self.encoder.network.forward_spectra(spectra, counts)  # type: ignore[operator]
        values = torch.cat([encoded, self.small.forward_spectra(spectra, counts)], 2)
        return ((values - self.mean) / self.spread).clamp(-8, 8)


class LargeHead(EvalWhenFrozen):
    """Dilated convolutions from `inputs` channels to four tracks at twice the frame rate.

    The tracks are the probabilities of nucleus, boundary, speech and vowel. The receptive field is `sum(dilations)`
    frames to each side.
    """

    def __init__(
        self,
        inputs: int,
        channels: int = 192,
        dilations: Sequence[int] = (1, 2, 4, 8, 16, 32, 1, 2),
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.inputs, self.channels, self.dilations, self.dropout = inputs, channels, list(dilations), dropout
        self.inlet = nn.Linear(inputs, channels)
        self.blocks = nn.ModuleList(ResidualBlock(channels, dilation, dropout) for dilation in dilations)
        self.norm = nn.LayerNorm(channels)
        self.out = TaggerHead(channels, 4)
        self.receptive_field_seconds = (sum(dilations) / 50, sum(dilations) / 50)

    def forward(self, frames: Frames) -> Frames:
        hidden = self.compute_hidden(frames.values, frames.lengths)
        return self.out(Frames(hidden, frames.lengths, frames.rate, frames.offset))

    def compute_hidden(self, values: Tensor, counts: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this exact test)
            if dsp.is_autocast_enabled(values) and not self.training:
                with torch.autocast(values.device.type, enabled=False):
                    return self.compute_hidden(values, counts)
        values = padded.fill_padding(padded.pad_to_length(values, 1), counts)
        hidden = self.inlet(values.to(self.inlet.weight.dtype))
        mask = padded.make_mask(hidden, counts)[..., None].to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return self.norm(hidden)
