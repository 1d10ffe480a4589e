"""The codebook stages, which map embeddings to unit ids."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Syllables, replace_tokens


class Codebook(nn.Module):
    """Assigns each syllable the unit of its nearest centroid: `Syllables -> Syllables`.

    It reads `(batch, syllable, channels)` embeddings. `findsylls.fit_units` and `import_codebook` make one.

    Args:
        clusters, channels: the shape of `centroids`. `unit_of` maps each to a unit, so several may share one.
        spherical: nearest by cosine rather than by distance.
        silence: adjacent syllables that both have this unit are merged; -1 for none.
        source: `Syllabifier.get_embedding_source()` of the model that it was fitted on. Others are rejected.
    """

    streamable = True
    __jit_ignored_attributes__ = ["source"]
    __jit_unused_properties__ = ["size"]
    centroids: Tensor
    unit_of: Tensor

    def __init__(
        self,
        clusters: int,
        channels: int,
        spherical: bool = False,
        silence: int = -1,
        source: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.clusters, self.channels, self.spherical = clusters, channels, spherical
        self.silence, self.source = silence, source
        self.register_buffer("centroids", torch.zeros(clusters, channels))
        self.register_buffer("unit_of", torch.arange(clusters))

    @property
    def size(self) -> int:
        """The number of distinct units; ids are in `range(size)`."""
        return int(self.unit_of.max()) + 1

    def forward(self, syllables: Syllables) -> Syllables:
        counts, embeddings = syllables.counts, syllables.embeddings
        if embeddings is None or embeddings.size(2) != self.channels:
            raise ValueError(f"This codebook needs embeddings of {self.channels} channels.")
        units = self.unit_of[find_nearest_centroid(embeddings.detach(), self.centroids.float(), self.spherical)]
        units = units * padded.make_mask(units, counts)
        if self.silence < 0:
            return replace_tokens(syllables, embeddings, units)

        is_silence = units == self.silence
        touching = syllables.start - padded.shift(syllables.end, 1, 0.0) < 1e-3
        is_group_start = padded.make_mask(units, counts) & ~(is_silence & padded.shift(is_silence, 1, 0.0) & touching)
        first, merged_counts = padded.find_nonzero(F.pad(is_group_start, [0, 1]), units.size(1) + 1)
        first = padded.trim_padding(first, merged_counts).minimum(counts[:, None])
        last = torch.where(padded.make_mask(first, merged_counts - 1), padded.shift(first, -1, 0.0), counts[:, None])
        middle, mask = (first + last - 1) // 2, padded.make_mask(first, merged_counts)
        confidence, vowel_start, vowel_end = syllables.confidence, syllables.vowel_start, syllables.vowel_end
        letters = syllables.letters
        return Syllables(
            _gather_masked(syllables.start, first, mask),
            _gather_masked(syllables.nucleus, middle, mask),
            _gather_masked(syllables.end, last - 1, mask),
            merged_counts,
            None if confidence is None else _gather_masked(confidence, first, mask),
            padded.span_reduce(F.pad(embeddings, [0, 0, 0, 1]), first, last, "mean"),
            _gather_masked(units, first, mask),
            None if vowel_start is None else _gather_masked(vowel_start, middle, mask),
            None if vowel_end is None else _gather_masked(vowel_end, middle, mask),
            None if letters is None else padded.gather(F.pad(letters, [0, 0, 0, 1]), middle) * mask[..., None],
        )


class TranscribedCodebook(Codebook):
    """A spherical `Codebook` with an IPA transcription for each unit, which `Syllabifier.decode_units` returns.

    The buffer `letters` holds them as (clusters, max_letters) Unicode code points, padded with zeros.
    """

    letters: Tensor

    def __init__(
        self, clusters: int, channels: int, max_letters: int = 10, source: dict[str, Any] | None = None
    ) -> None:
        super().__init__(clusters, channels, spherical=True, source=source)
        self.max_letters = max_letters
        self.register_buffer("letters", torch.zeros(clusters, max_letters, dtype=torch.int32))


def _gather_masked(values: Tensor, index: Tensor, mask: Tensor) -> Tensor:
    return padded.gather(F.pad(values, [0, 1]), index) * mask  # the extra column handles a batch without syllables


def find_nearest_centroid(vectors: Tensor, centroids: Tensor, spherical: bool) -> Tensor:
    """The index of each (..., channel) vector's nearest centroid. Spherical centroids have unit norm."""
    if spherical:
        return dsp.matmul(vectors, centroids.t()).argmax(-1)
    center = centroids.mean(0)  # centering avoids float32 cancellation
    centroids = centroids - center
    return dsp.matmul(vectors - center, centroids.t()).sub_(centroids.square().sum(1) / 2).argmax(-1)
