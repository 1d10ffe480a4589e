"""The letters of each syllable in a training corpus, and the syllables that lie inside a batch of crops."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from findsylls import SAMPLE_RATE, ipa, padded
from findsylls.training.corpus import ROW_HOP, Example

MAX_LETTERS = 10
ALPHABET = "\0" + ipa.VOWELS + ipa.CONSONANTS  # in the order of a `CTCTranscriber`'s classes
ROW_RATE = SAMPLE_RATE / ROW_HOP
_EDGE_TOLERANCE = 8  # rows that a crop may cut from a syllable that still counts as whole


class CropSyllables(NamedTuple):
    """Each is (batch, syllable), but `counts` and `owner`."""

    index: Tensor  # in `Transcripts`
    first: Tensor  # the first spectrum
    last: Tensor  # the spectrum after the last
    is_usable: Tensor  # whether it is whole, and has letters
    counts: Tensor
    owner: Tensor  # (batch, spectrum): the position of its syllable among these, or -1


class Transcripts(nn.Module):
    """`spans` are sorted (syllable, 2) rows of a `ConcatenatedAudio`; `letters` index `ALPHABET`, 0 as padding."""

    spans: Tensor
    letters: Tensor

    def __init__(self, spans: Tensor, letters: Tensor) -> None:
        super().__init__()
        self.register_buffer("spans", spans, persistent=False)
        self.register_buffer("letters", letters, persistent=False)

    @classmethod
    def from_examples(cls, examples: Sequence[Example], first_rows: Tensor) -> Self:
        """The examples start at time 0, and their syllables' labels are normalized IPA."""
        spans, letters = [], []
        for example, first_row in zip(examples, first_rows.tolist(), strict=True):
            for start, end, label in example.reference.syllables or []:
                spans.append([first_row + round(start * ROW_RATE), first_row + round(end * ROW_RATE)])
                letters.append([ALPHABET.index(letter) for letter in label.ljust(MAX_LETTERS, "\0")[:MAX_LETTERS]])
        return cls(torch.tensor(spans).long().view(-1, 2), torch.tensor(letters).long().view(-1, MAX_LETTERS))

    def replace_rows(self, first_row: int, last_row: int, spans: Tensor, letters: Tensor) -> None:
        """Replace the syllables that start in [first_row, last_row)."""
        keep = (self.spans[:, 0] < first_row) | (self.spans[:, 0] >= last_row)
        spans, letters = torch.cat([self.spans[keep], spans]), torch.cat([self.letters[keep], letters])
        order = spans[:, 0].argsort()
        self.spans, self.letters = spans[order], letters[order]

    def locate(self, rows: Tensor) -> CropSyllables:
        """The syllables at the (batch, spectrum) `rows` of a batch of `Crops`."""
        index = torch.searchsorted(self.spans[:, 0].contiguous(), rows.contiguous(), right=True) - 1
        index = torch.where((rows >= 0) & (rows < self.spans[index, 1]), index, -1)
        is_first = (index >= 0) & (index != padded.shift(index, 1, -1))
        first, counts = padded.find_nonzero(is_first)
        final, _ = padded.find_nonzero((index >= 0) & (index != padded.shift(index, -1, -1)))
        owner, index = torch.where(index >= 0, is_first.cumsum(1) - 1, -1), padded.gather(index, first)
        visible = torch.stack([padded.gather(rows, first), padded.gather(rows, final)], 2)
        is_whole = (visible - self.spans[index]).abs().amax(2) <= _EDGE_TOLERANCE
        is_usable = is_whole & padded.make_mask(first, counts) & (self.letters[index, 0] > 0)
        return CropSyllables(index, first, final + 1, is_usable, counts, owner)
