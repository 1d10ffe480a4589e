"""A token store as training data."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Dataset

from findsylls import InputError
from findsylls.io.results import Result, encode_letters
from findsylls.store import shards
from findsylls.store.identity import get_file_stamp
from findsylls.store.writer import TokenStore
from findsylls.tensors.batch import Syllables

_MAX_OPEN_SHARDS = 128


class _RowGroup(NamedTuple):
    offsets: list[int]  # of each row's syllables in `arrays`
    arrays: dict[str, np.ndarray]  # the per-syllable fields of `Result`
    fields: dict[str, list[Any]]  # its other fields
    metadata: dict[str, list[Any]]
    byte_count: int


class TokenDataset(Dataset[Result]):
    """The rows of a store, each a `Result` with its `id`, and with the corpus's columns in `metadata`.

    Rows are read on demand, one small row group at a time. If a run replaces a shard meanwhile, reading it gives
    its old rows, or raises `InputError`.

    Args:
        embeddings: if false, that column is never read. Turn it off to train on units alone.
        cache_bytes: the size of each worker's cache of row groups. A store that fits in it is as fast shuffled as
            in order.
    """

    def __init__(self, folder: str | Path, embeddings: bool = True, cache_bytes: int = 256 << 20) -> None:
        self._embeddings, self._cache_bytes = embeddings, cache_bytes
        self._shards = TokenStore(folder).list_validated_shards()
        self._groups: list[tuple[int, int]] = []  # a shard's index, and a row group's index in it
        self._group_starts = [0]
        self._footers, self._stamps = [], [get_file_stamp(shard) for shard in self._shards]
        for shard_index, shard in enumerate(self._shards):
            with shards.open_shard_checked(shard) as file:
                self._footers.append(file.metadata)
                for group_index in range(file.num_row_groups):
                    self._groups.append((shard_index, group_index))
                    self._group_starts.append(self._group_starts[-1] + file.metadata.row_group(group_index).num_rows)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_files", "_cache")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._files: OrderedDict[int, tuple[Any, list[int]]] = OrderedDict()
        self._cache: OrderedDict[int, _RowGroup] = OrderedDict()
        self._cached_bytes = 0

    def __len__(self) -> int:
        return self._group_starts[-1]

    def __getitem__(self, index: int) -> Result:
        index = range(len(self))[index]
        key = bisect_right(self._group_starts, index) - 1
        if key not in self._cache:
            self._cache[key] = self._read_group(*self._groups[key])
            self._cached_bytes += self._cache[key].byte_count
            while self._cached_bytes > self._cache_bytes and len(self._cache) > 1:
                self._cached_bytes -= self._cache.popitem(last=False)[1].byte_count
        group, row = self._cache[key], index - self._group_starts[key]
        syllables = slice(*group.offsets[row : row + 2])
        fields: dict[str, Any] = {name: values[syllables].copy() for name, values in group.arrays.items()}
        fields |= {name: values[row] for name, values in group.fields.items()}
        return Result(**fields, metadata={name: values[row] for name, values in group.metadata.items()})

    def _read_group(self, shard_index: int, group_index: int) -> _RowGroup:
        shard = self._shards[shard_index]
        if shard_index not in self._files:
            file = shards.open_shard(shard, self._footers[shard_index]) if shard.exists() else None
            if file is None or get_file_stamp(shard) != self._stamps[shard_index]:  # the footer is of another file
                raise InputError(f"{shard.parent}: the store changed after it was opened; create a new TokenDataset.")
            skipped = {shards.IDENTITY_COLUMN} | (set() if self._embeddings else {"embeddings"})
            paths = enumerate(file.reader.column_paths)
            self._files[shard_index] = file, [index for index, path in paths if path[0] not in skipped]
            if len(self._files) > _MAX_OPEN_SHARDS:
                self._files.popitem(last=False)[1][0].close()
        file, column_indices = self._files[shard_index]
        try:
            table = shards.upgrade_table(file.reader.read_row_group(group_index, column_indices, use_threads=False))
        except (pa.ArrowException, OSError) as error:
            raise shards.make_corrupt_shard_error(shard) from error
        return _convert_row_group(table, shard)


def collate(results: Sequence[Result]) -> Syllables:
    """A DataLoader's `collate_fn`: pad results into `Syllables`. A field that any result lacks is `None`."""

    def pad_field(name: str) -> Any:
        arrays = [getattr(result, name) for result in results]
        if any(array is None for array in arrays):
            return None
        batch = np.zeros((len(arrays), *np.max([array.shape for array in arrays], 0)), arrays[0].dtype)
        for row, array in zip(batch, arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
        return torch.from_numpy(batch)

    start, nucleus, end = pad_field("times").float().unbind(2)
    counts = torch.tensor([len(result.times) for result in results])
    vowel_start, vowel_end = (None, None) if (vowels := pad_field("vowels")) is None else vowels.float().unbind(2)
    fields = {name: pad_field(name) for name in ("confidence", "embeddings", "units", "letters")}
    return Syllables(start, nucleus, end, counts, vowel_start=vowel_start, vowel_end=vowel_end, **fields)


def _convert_row_group(table: pa.Table, shard: Path) -> _RowGroup:
    columns = {name: column.chunk(0) for name, column in zip(table.column_names, table.columns, strict=True)}
    offsets = columns["start"].offsets.to_numpy().tolist()
    lists = {name: columns.pop(name) for name in list(columns) if pa.types.is_list(columns[name].type)}
    values = {name: column.values for name, column in lists.items() if not column.null_count}
    arrays = {name: values[name].to_numpy() for name in ("confidence", "units") if name in values}
    for field, names in (("times", ("start", "nucleus", "end")), ("vowels", ("vowel_start", "vowel_end"))):
        if values.keys() >= set(names):
            arrays[field] = shards.check_finite(np.stack([values[name].to_numpy() for name in names], 1), shard)
    if "ipa" in values:
        arrays["letters"] = encode_letters(values["ipa"].to_pylist())
    if "embeddings" in values:
        arrays["embeddings"] = shards.check_finite(shards.to_matrix(values["embeddings"]), shard)
    metadata = {name: column.to_pylist() for name, column in columns.items()}
    fields = {name: metadata.pop(name) for name in shards.ITEM_COLUMNS}
    byte_count = 1000 + 500 * len(table) + sum(array.nbytes for array in arrays.values())
    return _RowGroup(offsets, arrays, fields, metadata, byte_count)
