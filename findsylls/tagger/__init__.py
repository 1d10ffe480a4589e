"""The stages of the trained models: networks, heads, decoder and poolers. `findsylls.training` trains them."""

from findsylls.tagger.adapters import AdapterNetwork
from findsylls.tagger.causal import CausalNetwork
from findsylls.tagger.decoder import TagDecoder
from findsylls.tagger.embedding import SyllableEmbedding
from findsylls.tagger.large import LargeHead, LargeNetwork
from findsylls.tagger.network import TaggerHead, TaggerNetwork
from findsylls.tagger.transcriber import CTCTranscriber

__all__ = [
    "AdapterNetwork",
    "CTCTranscriber",
    "CausalNetwork",
    "LargeHead",
    "LargeNetwork",
    "SyllableEmbedding",
    "TagDecoder",
    "TaggerHead",
    "TaggerNetwork",
]
