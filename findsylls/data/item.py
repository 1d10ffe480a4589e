"""The one input type of the inference pipeline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from findsylls import SAMPLE_RATE

ItemKey = tuple[str, str | None]  # a file, and an id within it unless the item is the whole file


class AudioItem(NamedTuple):
    """A file, a manifest row, an archive member or an array. It is plain data, and gives one result."""

    file: str  # `Result.file`: the path of the file or archive, or the id of a data set's item
    source: Path | bytes | np.ndarray  # a file, a file's content, or (time,) float32 samples
    id: str | None = None
    start: float | None = None  # seconds; the result's times count from here
    end: float | None = None
    channel: int | None = None  # from 1; `None` mixes all channels
    sample_rate: int = SAMPLE_RATE  # of the decoded samples; files are resampled to the default
    metadata: Mapping[str, Any] | None = None
    speaker: str | None = None
    identity: Any = None  # for a token store; see `store.identity`
    corpus_id: str | None = None  # the id that the corpus states; `id` may be generated, or have a suffix
    manifest: str = ""  # the canonical path of the manifest that lists the item
    channel_files: tuple[Path, ...] = ()  # further files of the recording, whose channels follow those of `source`

    @property
    def label(self) -> str:
        """The name of the source in error messages."""
        if isinstance(self.source, Path):
            return str(self.source)
        return self.file if self.id in (None, self.file) else f"{self.file}, {self.id}"


class IdRegistry:
    """Makes ids unique. Some corpora number their sentences, not their recordings."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}  # the last suffix that was tried for each id in use

    def __contains__(self, item_id: str) -> bool:
        return item_id in self._counts

    def add(self, item_id: str) -> str:
        """Register `item_id` and return it. A second `a` becomes `a#2`, or the next such id that is free."""
        unique_id = item_id
        while unique_id in self._counts:
            self._counts[item_id] += 1
            unique_id = f"{item_id}#{self._counts[item_id]}"
        self._counts[unique_id] = 1
        return unique_id
