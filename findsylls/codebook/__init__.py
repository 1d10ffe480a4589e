"""Vector quantization of embeddings to unit ids: the stage, k-means fitting, and import of published centroids."""

from findsylls.codebook.lookup import Codebook, TranscribedCodebook
from findsylls.codebook.published import import_codebook

__all__ = ["Codebook", "TranscribedCodebook", "import_codebook"]
