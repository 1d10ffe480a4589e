"""One Parquet shard of a token store.

Format 2 adds `id`, `offset` and the corpus's columns to format 1. Format 3 adds `item_identity`, `vowel_start`,
`vowel_end` and `ipa`, which are null in migrated rows. A corpus's column may have one of the last three names; it is
never of a list type.
"""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from findsylls import InputError
from findsylls.io.atomic import atomic_write
from findsylls.io.results import Result
from findsylls.store.identity import Identity, parse_identity

FORMAT_VERSION = 3
ITEM_COLUMNS = ("id", "file", "offset", "duration", "stamp")
IDENTITY_COLUMN = "item_identity"
RESERVED_COLUMNS = (*ITEM_COLUMNS, IDENTITY_COLUMN, "start", "nucleus", "end", "confidence", "units", "embeddings")
ROW_OVERHEAD_BYTES = 400  # about what the columns of strings take
_METADATA_KEY = b"findsylls"
_ROW_GROUP_BYTES = 96 << 10  # the unit of random access; this much takes as long to read as to seek


class RowAddress(NamedTuple):
    shard: Path
    row_index: int


class RowFields(NamedTuple):
    """All of a row but the model's outputs."""

    identity: Identity
    columns: Mapping[str, Any]  # the corpus's


def list_shards(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.parquet") if not path.name.startswith("."))


@contextmanager
def open_shard_checked(shard: Path) -> Iterator[pq.ParquetFile]:
    """Open a shard, and report read errors inside the context as corruption."""
    with open_shard(shard) as file:
        try:
            yield file
        except (pa.ArrowException, OSError) as error:
            raise make_corrupt_shard_error(shard) from error


def open_shard(shard: Path, footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    """Open a shard and check its version, unless its `footer` was read before."""
    if footer is not None:
        return pq.ParquetFile(shard, metadata=footer, pre_buffer=False)
    try:
        file = pq.ParquetFile(shard, pre_buffer=False)
        version = json.loads(file.schema_arrow.metadata[_METADATA_KEY])["format_version"]
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise make_corrupt_shard_error(shard) from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{shard}: format version {version} needs a newer findsylls.")
    return file


def make_corrupt_shard_error(shard: Path) -> InputError:
    if not shard.exists():
        return InputError(f"{shard}: no such file; it is a broken link, or the store changed while it was read.")
    return InputError(f"{shard}: damaged, or not a findsylls shard; move it out of the store.")


def read_header(shard: Path) -> dict[str, Any]:
    with open_shard_checked(shard) as file:
        return json.loads(file.schema_arrow.metadata[_METADATA_KEY])


def read_schema(shard: Path) -> pa.Schema:
    with open_shard_checked(shard) as file:
        return upgrade_table(file.schema_arrow.remove_metadata().empty_table()).schema


def read_shard(shard: Path) -> pa.Table:
    with open_shard_checked(shard) as file:
        return upgrade_table(file.read())


def upgrade_table(table: pa.Table) -> pa.Table:
    """In format 1 every row is a whole file or a Dataset's item, and `file` is its id."""
    if "id" in table.column_names:
        return table
    return table.add_column(0, "id", table["file"]).add_column(2, "offset", pa.nulls(len(table), pa.float64()))


def read_index(shard: Path, first_group_only: bool = False) -> list[Identity]:
    names = ["id", "file", "offset", "stamp", IDENTITY_COLUMN]
    with open_shard_checked(shard) as file:
        groups = range(1 if first_group_only else file.num_row_groups)
        stored_names = [name for name in names if name in file.schema_arrow.names]
        columns = upgrade_table(file.read_row_groups(groups, stored_names, use_threads=False)).to_pydict()
    return list(map(parse_identity, *(columns.get(name, [None] * len(columns["id"])) for name in names)))


def read_outputs(addresses: Sequence[RowAddress]) -> pa.Table:
    """Read the model's outputs at `addresses`, and only the row groups that contain them."""
    by_shard, tables, order = defaultdict(list), [], []
    for position, (shard, row_index) in enumerate(addresses):
        by_shard[shard].append((row_index, position))
    for shard, entries in by_shard.items():
        with open_shard_checked(shard) as file:
            sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
            starts, by_group = [0, *accumulate(sizes)], defaultdict(list)
            for row_index, position in entries:
                by_group[bisect_right(starts, row_index) - 1].append((row_index, position))
            for group, members in by_group.items():
                outputs = select_outputs(file.read_row_group(group, use_threads=False))
                tables.append(outputs.take([row_index - starts[group] for row_index, _ in members]))
                order += [position for _, position in members]
    return pa.concat_tables(tables, promote_options="default").take(np.argsort(order))


def select_outputs(table: pa.Table) -> pa.Table:
    return table.select(
        [field.name for field in table.schema if field.name == "duration" or pa.types.is_list(field.type)]
    )


def write_shard(table: pa.Table, header: dict[str, Any], path: Path) -> None:
    group_size = int(np.clip(_ROW_GROUP_BYTES * len(table) // max(table.nbytes, 1), 1, 32))
    table = table.replace_schema_metadata({_METADATA_KEY: json.dumps(header)})
    with atomic_write(path) as temporary_path:
        pq.write_table(
            table, temporary_path, group_size, use_dictionary=False, compression="none", write_statistics=False
        )


def build_outputs(results: Sequence[Result]) -> pa.Table:
    """The columns that depend only on the audio."""
    offsets = pa.array(np.cumsum([0, *(len(result.times) for result in results)]), pa.int32())
    columns = {"duration": [result.duration for result in results]}
    rows = [result.get_columns() for result in results]
    for name in rows[0]:
        columns[name] = pa.ListArray.from_arrays(offsets, np.concatenate([row[name] for row in rows]))
    if blocks := [result.embeddings for result in results if result.embeddings is not None]:
        vectors = pa.FixedSizeListArray.from_arrays(np.concatenate(blocks).ravel(), blocks[0].shape[1])
        columns["embeddings"] = pa.ListArray.from_arrays(offsets, vectors)
    return pa.table(columns)


def build_table(outputs: pa.Table, rows: Sequence[RowFields], corpus_columns: Sequence[str]) -> pa.Table:
    ids, files, offsets, stamps = zip(*(row.identity[:4] for row in rows), strict=True)
    columns = {"id": list(ids), "file": list(files), "offset": pa.array(offsets, pa.float64())}
    columns |= dict(zip(outputs.column_names, outputs.columns, strict=True))
    columns |= {"stamp": list(stamps), IDENTITY_COLUMN: [row.identity.to_json() for row in rows]}
    for name in corpus_columns:
        columns[name] = _build_corpus_column([row.columns.get(name) for row in rows])
    return pa.table(columns)


def unify_shards(shards: Sequence[Path], header: dict[str, Any], table: pa.Table | None = None) -> pa.Schema:
    """Return a schema that can hold `shards` and `table`, and rewrite each shard with another, or an old format."""
    schemas, types = {shard: read_schema(shard) for shard in shards}, defaultdict(set)
    for schema in [*([] if table is None else [table.schema]), *schemas.values()]:
        for field in schema:
            types[field.name].add(field.type)

    def promote_column(name: str) -> pa.DataType:
        promoted = reduce(_promote_types, types[name])
        if promoted != pa.float64() or pa.int64() not in types[name]:
            return promoted
        columns = [] if table is None else [table[name]]
        integer_shards = (shard for shard in shards if schemas[shard].field(name).type == pa.int64())
        columns += [pq.read_table(shard, columns=[name]).column(0) for shard in integer_shards]
        return promoted if all(_is_exact_as(column, promoted) for column in columns) else pa.string()

    unified = pa.schema({name: promote_column(name) for name in types})
    for shard, schema in schemas.items():
        if schema != unified or read_header(shard)["format_version"] < FORMAT_VERSION:
            write_shard(cast_table(read_shard(shard), unified), header, shard)
    return unified


def fits_schema(table: pa.Table, schema: pa.Schema) -> bool:
    types = dict(zip(schema.names, schema.types, strict=True))
    return all(
        name in types and _promote_types(column.type, types[name]) == types[name] and _is_exact_as(column, types[name])
        for name, column in zip(table.column_names, table.columns, strict=True)
    )


def cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The columns that `table` lacks are null."""
    columns = [table[name] if name in table.column_names else pa.nulls(len(table)) for name in schema.names]
    return pa.table(columns, schema.names).cast(schema)


def to_matrix(vectors: pa.FixedSizeListArray) -> np.ndarray:
    return vectors.flatten().to_numpy().reshape(-1, vectors.type.list_size)


def check_finite(values: np.ndarray, shard: Path) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(f"{shard}: it contains NaN or infinity; move it out of the store, and tokenize again.")
    return values


def _build_corpus_column(values: list[Any]) -> pa.Array:
    """Scalars keep their type if one type holds them all exactly, and otherwise become JSON text."""
    types = {type(value) for value in values} - {type(None)}
    if len(types) <= 1 or (types == {int, float} and all(abs(v) <= 2**53 for v in values if isinstance(v, int))):
        return pa.array(values)
    return pa.array([value if value is None or isinstance(value, str) else json.dumps(value) for value in values])


def _is_exact_as(column: pa.ChunkedArray, data_type: pa.DataType) -> bool:
    try:
        column.cast(data_type)
    except pa.ArrowInvalid:  # an integer that a float would round
        return False
    return True


def _promote_types(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second or pa.types.is_null(first):
        return second
    if pa.types.is_null(second):
        return first
    return pa.float64() if {first, second} == {pa.int64(), pa.float64()} else pa.string()
