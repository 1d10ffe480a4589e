"""From whatever a caller passes as input to items."""

import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from findsylls import SAMPLE_RATE, InputError
from findsylls.data import archives, hugging_face
from findsylls.data.columns import ColumnError, Record, match_columns
from findsylls.data.item import AudioItem, IdRegistry, ItemKey
from findsylls.data.manifests import MANIFEST_SUFFIXES, is_manifest, read_manifest
from findsylls.data.records import make_item, to_record
from findsylls.io.audio import AUDIO_SUFFIXES
from findsylls.io.paths import expand_braces, expand_glob, find_files, list_files
from findsylls.io.results import Failure

_AUDIO_OR_ARCHIVE_SUFFIXES = (*AUDIO_SUFFIXES, *archives.ARCHIVE_SUFFIXES)
_CONTAINER_SUFFIXES = (*archives.ARCHIVE_SUFFIXES, *MANIFEST_SUFFIXES)

_Input = tuple[Literal["audio", "archive", "manifest"], Path]


class CorpusIndex:
    """The inputs of a job. Files and manifests are listed at once; archives and data sets are read lazily.

    Args:
        source: paths of files, directories, globs, manifests and shards; a Hugging Face data set; a waveform; or a
            torch Dataset or list of waveforms, `(id, waveform)` pairs or dicts with `audio` and `id`.
        sample_rate: of waveforms that do not state their own.
        allow_overlap: read a manifest even if it lists parts of recordings that are inputs themselves. Otherwise it
            is a failure, because a shell's `*` also expands to transcripts and to the tables of earlier runs.

    Attributes:
        paths: the paths in `source`.
        items: the listed items. A key has the canonical path, and an item has the path as it was given.
        archives: the given path of each archive, by its canonical path.
        failures: the paths and manifest rows that give no item.
    """

    def __init__(self, source: Any, sample_rate: int = SAMPLE_RATE, allow_overlap: bool = False) -> None:
        self.sample_rate = sample_rate
        self.items: dict[ItemKey, AudioItem] = {}
        self.archives: dict[str, Path] = {}
        self.failures: list[Failure] = []
        self.paths, self.dataset = _classify_source(source)
        self._resolve_directory = cache(os.path.realpath)
        self._ids = IdRegistry()
        self._visited_manifests: set[str] = set()
        self._dataset_share: tuple[Any, int, int] | None = None
        inputs = [entry for path in self.paths for entry in self._expand_path(Path(path).expanduser())]
        recordings = [] if allow_overlap else [path for kind, path in inputs if kind == "audio"]
        self._add_inputs(inputs, set(map(self._canonicalize_path, recordings)))

    def __bool__(self) -> bool:
        return bool(self.items or self.archives or self.dataset is not None)

    def get_item_count(self) -> int | None:
        """`None` if some inputs are read lazily."""
        return None if self.archives or self.dataset is not None else len(self.items)

    def list_files(self) -> list[Path]:
        """The distinct audio files and archives, as they were given."""
        return [*map(Path, dict.fromkeys(item.file for item in self.items.values())), *self.archives.values()]

    def iter_items(self) -> Iterator[AudioItem | Failure]:
        """All items in the given order, except that the segments of a file are consecutive. Excludes `failures`."""
        by_file = defaultdict(list)
        for (file, _), item in self.items.items():
            by_file[file].append(item)
        archive_items = (self.iter_archive_items(str(path)) for path in self.archives.values())
        return chain(*by_file.values(), chain.from_iterable(archive_items), self.iter_dataset_items())

    def iter_archive_items(self, file: str, rank: int = 0, world_size: int = 1) -> Iterator[AudioItem | Failure]:
        """Every `world_size`-th item of an archive, starting at `rank`."""
        try:
            records = _assign_ids(enumerate(archives.read_archive(Path(file))), f"{Path(file).stem}/")
            for item_id, record in islice(records, rank, None, world_size):
                item = make_item(record, file, item_id, self.sample_rate)
                yield item if isinstance(item, Failure) else item._replace(start=item.start or 0.0)
        except InputError as error:
            if rank == 0:
                yield Failure(file, str(error))

    def iter_dataset_items(self, rank: int = 0, world_size: int = 1) -> Iterator[AudioItem | Failure]:
        """This rank's share of the data set's items."""
        if self.dataset is None:
            return
        try:
            for item_id, record in _assign_ids(self._read_dataset(rank, world_size)):
                yield make_item(record, item_id, item_id, self.sample_rate)
        except ColumnError as error:
            yield Failure("data set", f"The data set cannot be read: {error}.")

    def synchronize_dataset(self, rank: int, world_size: int, broadcast: Callable[[Any, int], Any]) -> None:
        """Agree with the other ranks on the shares of a Hugging Face data set. All ranks must call it."""
        if hugging_face.is_hugging_face(self.dataset):
            self._dataset_share = hugging_face.synchronize_dataset(self.dataset, rank, world_size, broadcast)

    def _read_dataset(self, rank: int, world_size: int) -> Iterable[tuple[int, Record]]:
        from torch.utils.data import IterableDataset

        if hugging_face.is_hugging_face(dataset := self.dataset):
            share = self._dataset_share if world_size > 1 else None
            return hugging_face.read_dataset(*share or (dataset, rank, world_size))
        if isinstance(dataset, IterableDataset):
            return islice(enumerate(map(to_record, dataset)), rank, None, world_size)
        return ((index, _get_record(dataset, index)) for index in range(rank, len(dataset), world_size))

    def _expand_path(self, path: Path) -> list[_Input]:
        """The inputs that a file, a directory, a glob or a brace pattern denotes."""
        if path.exists() and not path.is_dir():
            return list(map(_classify_file, find_files(path, AUDIO_SUFFIXES)[0]))
        if not path.exists() and (expansions := expand_braces(path)) != [path]:
            return [entry for expansion in expansions for entry in self._expand_path(expansion)]
        matches = [path] if path.exists() else expand_glob(str(path), self.failures)
        corpora = {match: entry for match in filter(Path.is_dir, matches) if (entry := _classify_directory(match))}
        roots = [match for match in matches if match not in corpora]
        inputs = list(map(_classify_file, list_files(roots, _AUDIO_OR_ARCHIVE_SUFFIXES, self.failures)))
        # Archives without audio and tables also lie among recordings. A glob's tables count if nothing else matches.
        if any(kind == "audio" for kind, _ in inputs):
            inputs = [(kind, file) for kind, file in inputs if kind == "audio" or archives.may_contain_audio(file)]
        inputs = [*corpora.values(), *((kind, file) for kind, file in inputs if kind != "manifest")]
        inputs = inputs or [_classify_file(match) for match in matches if match.is_file() and is_manifest(match)]
        if not inputs:
            cause = "no usable files there" if path.is_dir() else "no such file"
            self.failures.append(Failure(str(path), f"{path}: {cause}"))
        return inputs

    def _add_inputs(self, inputs: list[_Input], recordings: Container[str] = ()) -> None:
        for kind, path in inputs:
            if kind == "audio":
                self._add_item(AudioItem(str(path), path))
            elif kind == "archive":
                self.archives.setdefault(self._canonicalize_path(path), path)
            elif (name := self._canonicalize_path(path)) not in self._visited_manifests:  # they may list each other
                self._visited_manifests.add(name)
                self._add_manifest(path, recordings)

    def _add_manifest(self, path: Path, recordings: Container[str]) -> None:
        try:
            rows = list(read_manifest(path))
            if recordings:
                self._check_not_side_file(path, [row for row in rows if isinstance(row, AudioItem)], recordings)
        except InputError as error:
            self.failures.append(Failure(str(path), str(error)))
            return
        if not rows:
            self.failures.append(Failure(str(path), f"{path}: the manifest has no rows."))
        manifest = escape_invalid_unicode(self._canonicalize_path(path))
        for row in rows:
            if isinstance(row, Failure):
                self.failures.append(row)
            elif _is_whole_file(row) and (
                row.file.lower().endswith(_CONTAINER_SUFFIXES) or not Path(row.file).is_file()
            ):
                self._add_inputs(self._expand_path(Path(row.file)))
            else:
                self._add_item(row._replace(corpus_id=row.id, manifest=manifest))

    def _check_not_side_file(self, path: Path, items: list[AudioItem], recordings: Container[str]) -> None:
        described = (item for item in items if item.metadata or not _is_whole_file(item))  # plain paths add nothing
        if any(self._canonicalize_path(Path(item.file)) in recordings for item in described):
            raise InputError(
                f"{path}: not audio, and not read as a manifest, because its recordings are inputs themselves. "
                "Name either the recordings or the manifest."
            )
        if not any(Path(item.file).exists() or "*" in item.file or "{" in item.file for item in items):
            raise InputError(f"{path}: not audio, and not a manifest of any file that exists.")

    def _add_item(self, item: AudioItem) -> None:
        path = Path(item.file)
        file = escape_invalid_unicode(self._canonicalize_path(path))
        if item.start is None and item.id is None:
            existing = self.items.get((file, None))
            if existing is None or (item.metadata and not existing.metadata):
                self.items[file, None] = item
                return
            if not item.metadata or item.metadata == existing.metadata:
                return
            item = item._replace(id=path.name)  # a second row for the file, with other columns
        item_id = item.id or f"{path.stem}-{item.start:.3f}-" + ("end" if item.end is None else f"{item.end:.3f}")
        existing = self.items.get((file, item_id))
        if existing is None or existing != item._replace(
            file=existing.file, source=existing.source, id=item_id, manifest=existing.manifest
        ):
            item_id = self._ids.add(escape_invalid_unicode(item_id))
            self.items[file, item_id] = item._replace(id=item_id)

    def _canonicalize_path(self, path: Path) -> str:
        """A name that does not depend on the working directory. A link to a file keeps its own name."""
        return str(Path(self._resolve_directory(path.parent), path.name))


def escape_invalid_unicode(name: str) -> str:
    """Parquet requires valid Unicode, which file names need not be."""
    return name.encode(errors="backslashreplace").decode()


def _classify_source(source: Any) -> tuple[list[str | Path], Any]:
    """Return the paths in `source`, or else a data set. Paths alone do not import torch."""
    if isinstance(source, str | Path):
        return [source], None
    if isinstance(source, Mapping):
        is_row = match_columns(tuple(source))["audio"] and not all(map(hugging_face.is_hugging_face, source.values()))
        return [], [source] if is_row else hugging_face.select_only_split(source)
    if type(source) not in (list, tuple):
        import torch

        if isinstance(source, torch.utils.data.Dataset) or hugging_face.is_hugging_face(source):
            return [], source
        if torch.is_tensor(source) or (isinstance(source, np.ndarray) and source.dtype.kind in "fi"):
            return [], [source]
    rows = list(source)
    return (rows, None) if all(isinstance(row, str | Path) for row in rows) else ([], rows)


def _classify_directory(path: Path) -> _Input | None:
    if (path / "wav.scp").is_file():
        return "manifest", path / "wav.scp"
    return ("archive", path) if hugging_face.is_saved_dataset(path) else None


def _classify_file(path: Path) -> _Input:
    if not path.name.lower().endswith(_CONTAINER_SUFFIXES):
        return "audio", path
    if recordings := archives.find_shar_recordings(path):
        return "archive", recordings
    return "manifest" if is_manifest(path) else "archive", path


def _is_whole_file(item: AudioItem) -> bool:
    return item.start is None and item.id is None


def _get_record(dataset: Any, index: int) -> Record:
    try:
        row = dataset[index]
    except Exception as error:  # a user's Dataset may raise anything, and that must fail only this item
        return Record(error)
    return to_record(row)


def _assign_ids(records: Iterable[tuple[int, Record]], prefix: str = "") -> Iterator[tuple[str, Record]]:
    """A record without an id gets `prefix` and its index."""
    ids = IdRegistry()
    for index, record in records:
        item_id = f"{prefix}{index}" if record.id is None else escape_invalid_unicode(record.id)
        yield ids.add(item_id), record
