"""The index of a store's rows, and a rank's share of the inputs with their identities."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cache
from pathlib import Path

from findsylls import InputError
from findsylls.data.discovery import CorpusIndex, escape_invalid_unicode
from findsylls.data.item import AudioItem
from findsylls.data.prefetch import prefetch_map
from findsylls.io.results import Failure
from findsylls.store.identity import (
    Identity,
    format_span,
    get_file_stamp,
    hash_file,
    hash_in_memory_source,
    identify_in_memory_item,
    identify_item,
)
from findsylls.store.matching import get_columns_key, get_names
from findsylls.store.shards import RowAddress

_HASH_THREADS = 4

# An item that cannot be read still has an identity, which keeps its row from being pruned, unless its id is unknown.
Input = tuple[AudioItem | Failure, Identity | None]


class StoreIndex:
    """The rows of a store at the start of a run, and where the output for each content is."""

    def __init__(self) -> None:
        self.rows: list[Identity] = []
        self.addresses: list[RowAddress] = []
        self.ids: set[str] = set()
        self.files: set[str] = set()
        self._outputs: dict[Hashable, RowAddress | None] = {}  # `None` if several rows have the key
        self._digests: dict[tuple[str, str], str] = {}
        self._names: set[str] = set()
        self._columns_key_counts: Counter[Hashable] = Counter()
        self._has_legacy_rows = False

    def add_row(self, row: Identity, address: RowAddress) -> None:
        self.rows.append(row)
        self.addresses.append(address)
        self.ids.add(row.id)
        self.files.add(row.file)
        self._names |= get_names(row)
        if key := get_columns_key(row):
            self._columns_key_counts[key] += 1
        self.add_output(row, address)

    def add_output(self, identity: Identity, address: RowAddress) -> None:
        if identity.digest:
            self._outputs[identity.content] = address
            self._digests[identity.file, ":".join(identity.stamp.split(":")[:3])] = identity.digest.partition("+")[0]
        else:
            self._outputs |= {key: None if key in self._outputs else address for key in identity.get_legacy_keys()}
            self._has_legacy_rows = True

    def find_output(self, identity: Identity) -> RowAddress | None:
        keys = [identity.content, *(identity.get_legacy_keys() if self._has_legacy_rows else ())]
        return next(filter(None, map(self._outputs.get, keys)), None) if identity.digest else None

    def may_replace_row(self, identity: Identity) -> bool:
        has_stored_name = identity.file in self.files or not self._names.isdisjoint(get_names(identity))
        return has_stored_name or self._columns_key_counts[get_columns_key(identity)] == 1

    def get_digest(self, file: str, stamp: str) -> str | None:
        """The digest of a file, if a row has it with this stamp."""
        return self._digests.get((file, stamp))


def iter_inputs(corpus: CorpusIndex, index: StoreIndex, rank: int = 0, world_size: int = 1) -> Iterator[Input]:
    """Yield this rank's share of the inputs.

    A stamp is taken before the audio is read, so a modification during the run is detected by the next one.
    """
    if rank == 0:
        yield from ((failure, None) for failure in corpus.failures)
    for iter_share in (_iter_listed_inputs, _iter_archive_inputs, _iter_dataset_inputs):
        yield from iter_share(corpus, index, rank, world_size)


def _iter_listed_inputs(corpus: CorpusIndex, index: StoreIndex, rank: int, world_size: int) -> Iterator[Input]:
    by_file = defaultdict(list)
    for (file, _), item in corpus.items.items():
        by_file[file].append(item)
    directories = {file.rpartition(os.sep)[0] or os.sep for file, item_id in corpus.items if item_id is None}
    root = os.path.commonpath(list(directories)).rstrip(os.sep) + os.sep if directories else ""

    def identify_file_items(file: str) -> list[Input]:
        inputs, hasher = [], _FileHasher(index)
        for item in by_file[file]:
            span = format_span(item)
            if item.id is None:
                relative_path = file.removeprefix(root).replace(os.sep, "/")
                item = item._replace(file=file, id=file if relative_path in index.ids else relative_path)
            else:
                item = item._replace(file=file, start=item.start or 0.0)
            inputs.append(hasher.identify_input(item, file, span, item.manifest))
        return inputs

    files = sorted(by_file, key=lambda file: (file in index.files, file))  # so that the new files divide evenly
    for inputs in prefetch_map(identify_file_items, files[rank::world_size], _HASH_THREADS, 2 * _HASH_THREADS):
        yield from inputs


def _iter_archive_inputs(corpus: CorpusIndex, _: StoreIndex, rank: int, world_size: int) -> Iterator[Input]:
    paths, hash_file_cached = list(corpus.archives), cache(hash_file)
    if len(paths) >= world_size:  # each rank reads whole archives
        paths, rank, world_size = paths[rank::world_size], 0, 1
    for path in paths:
        file, stamp = escape_invalid_unicode(path), get_file_stamp(Path(path))
        for item in corpus.iter_archive_items(path, rank, world_size):
            if isinstance(item, Failure):
                yield item, None
                continue
            try:
                digest = hash_file_cached(item.source) if isinstance(item.source, Path) else hash_in_memory_source(item)
            except InputError as error:
                yield Failure(file, str(error)), None
            else:
                span = format_span(item) if item.start or item.end or item.channel else ""
                yield item, identify_item(item._replace(file=file), digest, stamp + span, file, is_indexed=True)


def _iter_dataset_inputs(corpus: CorpusIndex, index: StoreIndex, rank: int, world_size: int) -> Iterator[Input]:
    hasher = _FileHasher(index)
    for item in corpus.iter_dataset_items(rank, world_size):
        if isinstance(item, Failure):
            yield item, None
        elif isinstance(item.source, Path):
            file = escape_invalid_unicode(str(item.source.absolute()))
            yield hasher.identify_input(item, file, format_span(item), origin=file)
        else:
            yield item, identify_in_memory_item(item)


class _FileHasher:
    """Reads a file at most once for all its segments, and not at all if the store has its stamp."""

    def __init__(self, index: StoreIndex) -> None:
        self._index = index
        self._results: dict[Path, tuple[str, str]] = {}

    def identify_input(self, item: AudioItem, file: str, span: str, origin: str) -> Input:
        try:
            stamp, digest = self._hash_file(item.source, file)  # type: ignore[arg-type]
            digest = "+".join([digest, *(self._hash_file(path)[1] for path in item.channel_files)])
        except InputError as error:
            return Failure(item.file, str(error)), identify_item(item._replace(file=file), "", "file:", origin)
        return item, identify_item(item._replace(file=file), digest, stamp + span, origin)

    def _hash_file(self, path: Path, file: str = "") -> tuple[str, str]:
        if (result := self._results.get(path)) is None:
            stamp = get_file_stamp(path)
            result = self._results[path] = stamp, self._index.get_digest(file, stamp) or hash_file(path)
        return result
