"""The outcome of one item: its syllables as NumPy arrays, or a failure."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

PER_SYLLABLE_FIELDS = ("times", "confidence", "embeddings", "units", "vowels", "labels", "letters")


class Result(NamedTuple):
    """The syllables of one recording or segment, or of one speaker in it. Arrays have a row for each syllable."""

    file: str
    duration: float  # seconds; NaN if it was read from a predictions file
    times: np.ndarray  # (syllable, 3): start, nucleus and end in seconds
    confidence: np.ndarray | None = None
    embeddings: np.ndarray | None = None  # (syllable, channel)
    units: np.ndarray | None = None
    vowels: np.ndarray | None = None  # (syllable, 2): start and end
    labels: np.ndarray | None = None  # within words: each syllable's word and its position in it
    letters: np.ndarray | None = None  # (syllable, letter): zero-padded Unicode code points; see `ipa`
    speaker: str | None = None  # a channel, or a tier's speaker
    id: str | None = None  # in a corpus
    offset: float | None = None  # the second of `file` at which a segment starts; times count from there
    metadata: Mapping[str, Any] | None = None  # the item's other columns in the corpus
    stamp: str = ""  # of a stored row: its file's size and modification time, or a checksum
    identity: Any = None  # of an item on its way to a token store

    @property
    def ipa(self) -> list[str] | None:
        """The IPA transcription of each syllable, if the model has a transcriber."""
        return None if self.letters is None else _view_as_strings(self.letters).tolist()

    def get_columns(self) -> dict[str, np.ndarray]:
        """The fields that have one number or string for each syllable, by column name."""
        columns = dict(zip(("start", "nucleus", "end"), self.times.T, strict=True))
        vowel_start, vowel_end = (None, None) if self.vowels is None else self.vowels.T
        optional = {
            "confidence": self.confidence,
            "units": self.units,
            "vowel_start": vowel_start,
            "vowel_end": vowel_end,
            "ipa": None if self.letters is None else _view_as_strings(self.letters),
            "label": self.labels,
        }
        return columns | {name: values for name, values in optional.items() if values is not None}

    def select(self, index: np.ndarray) -> "Result":
        """Index the syllables with a mask or an array of indices."""
        arrays: dict[str, Any] = {name: getattr(self, name) for name in PER_SYLLABLE_FIELDS}
        return self._replace(**{name: array[index] for name, array in arrays.items() if array is not None})


class Failure(NamedTuple):
    """An input that gave no result. `str` gives its message."""

    file: str
    message: str  # names the file and the cause

    def __str__(self) -> str:
        return self.message


Outcome = Result | Failure


def encode_letters(transcriptions: Sequence[str]) -> np.ndarray:
    """The inverse of `Result.ipa`. NumPy stores strings as zero-padded 32-bit code points."""
    return np.array(transcriptions, str)[:, None].view(np.uint32).astype(np.int64)


def _view_as_strings(letters: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(letters, np.uint32).view(f"U{letters.shape[1]}")[:, 0]
