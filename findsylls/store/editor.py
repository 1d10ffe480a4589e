"""Changes to a store's shards. Each is atomic, and keeps the ids unique and the schema common to all shards."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
from filelock import FileLock

from findsylls import InputError
from findsylls.data.item import IdRegistry
from findsylls.io.outputs import STORE_METADATA_DIRECTORY
from findsylls.store import shards
from findsylls.store.identity import Identity
from findsylls.store.resume import StoreIndex
from findsylls.store.shards import RowAddress, RowFields


class RowUpdate(NamedTuple):
    fields: RowFields  # a column that it lacks keeps its value
    output: RowAddress | None  # `None` keeps the row's own


class ShardEditor:
    """Each rank of a run has its own copy, and changes the store only inside `lock`."""

    def __init__(self, directory: Path, header: dict[str, Any]) -> None:
        self.directory, self.header = directory, header
        self.metadata_directory = directory / STORE_METADATA_DIRECTORY
        self.staging_directory = self.metadata_directory / "staged"
        self._columns = header["columns"] or []
        self._ids, self._schema = IdRegistry(), pa.schema([])
        self._token, self._log_offset = f"{uuid4().hex}\n".encode(), 0

    def take_over(self) -> StoreIndex:
        """Stop any older run, upgrade the shards, and index them. The caller holds the file lock."""
        self._log_offset = (self.metadata_directory / "owner").write_bytes(self._token)
        for path in (*self.directory.glob(".*.partial"), *self.metadata_directory.glob("*/.*.partial")):
            path.unlink()
        rows_by_shard = {path: shards.read_index(path) for path in shards.list_shards(self.directory)}
        first_shards: dict[Identity, Path] = {}
        for path, rows in rows_by_shard.items():
            for row in rows:
                if first_shards.setdefault(row, path) != path and row.digest:
                    raise InputError(f"{path}: {row.id} is in another shard too; move one of them out of the store.")
                if row.id not in self._ids:
                    self._ids.add(row.id)
        self._schema, index = shards.unify_shards(list(rows_by_shard), self.header), StoreIndex()
        for path, rows in rows_by_shard.items():
            updates = {}
            for row_index, row in enumerate(rows):
                if row.id in index.ids:  # formats 1 and 2 allowed it
                    row = row._replace(id=self._ids.add(row.id), legacy_id=row.id)
                    updates[row_index] = RowUpdate(RowFields(row, {}), None)
                index.add_row(row, RowAddress(path, row_index))
            if updates:
                self.rewrite_shard(path, updates)
        self.index_staged_outputs(index)
        return index

    @contextmanager
    def lock(self) -> Iterator[list[Identity]]:
        """Lock the store, and yield the rows that other ranks have appended since the last call."""
        with FileLock(self.metadata_directory / "lock"):
            with (self.metadata_directory / "owner").open("rb") as log:
                # A process of a killed run may outlive it, and must not add the rows that the next run adds.
                if log.readline() != self._token:
                    raise InputError(f"{self.directory}: a newer run has taken over this store.")
                log.seek(self._log_offset)
                paths = [self.directory / name for name in log.read().decode().split()]
                self._log_offset = log.tell()
            rows = []
            for path in filter(Path.exists, paths):
                self._schema = shards.read_schema(path)
                rows += shards.read_index(path)
            for row in rows:
                self._ids.add(row.id)
            yield rows

    def assign_id(self, identity: Identity) -> Identity:
        requested_id = (identity.corpus_id or identity.id) if identity.id in self._ids else identity.id
        row_id = self._ids.add(requested_id)
        return identity if row_id == identity.id else identity._replace(id=row_id)

    def append_rows(self, outputs: pa.Table, rows: Sequence[RowFields]) -> None:
        rows = [RowFields(self.assign_id(identity), columns) for identity, columns in rows]
        table = self._conform_table(shards.build_table(outputs, rows, self._columns))
        name = f"part-{uuid4().hex}.parquet"
        with (self.metadata_directory / "owner").open("ab") as log:
            self._log_offset += log.write(f"\n{name}".encode())
        shards.write_shard(table, self.header, self.directory / name)

    def stage_outputs(self, outputs: pa.Table, rows: Sequence[RowFields]) -> Path:
        path = self.staging_directory / f"part-{uuid4().hex}.parquet"
        shards.write_shard(shards.build_table(outputs, rows, ()), self.header, path)
        return path

    def index_staged_outputs(self, index: StoreIndex) -> None:
        for path in shards.list_shards(self.staging_directory):
            for row_index, row in enumerate(shards.read_index(path)):
                index.add_output(row, RowAddress(path, row_index))

    def rewrite_shard(self, shard: Path, updates: Mapping[int, RowUpdate], removals: Collection[int] = ()) -> None:
        """Update and remove rows by their indices. The rest keep their order."""
        table = shards.read_shard(shard)
        order = np.arange(len(table))
        if updates:
            indices = sorted(updates, key=lambda row_index: updates[row_index].output is not None)
            order[indices] = len(table) + np.arange(len(indices))
            updated = self._conform_table(self._update_rows(table.take(indices), [updates[i] for i in indices]))
            table = pa.concat_tables([shards.cast_table(table, self._schema), updated])
        if len(removals) == len(order):
            shard.unlink()
        else:
            shards.write_shard(table.take(np.delete(order, list(removals))), self.header, shard)

    def _update_rows(self, table: pa.Table, updates: Sequence[RowUpdate]) -> pa.Table:
        """There is an update for each row, and those that keep their outputs come first."""
        addresses = [update.output for update in updates if update.output]
        outputs = shards.select_outputs(table)[: len(table) - len(addresses)]
        if addresses:
            outputs = pa.concat_tables([outputs, shards.read_outputs(addresses)], promote_options="default")
        rows = [
            RowFields(identity, stored | dict(columns))
            for stored, ((identity, columns), _) in zip(
                table.select(["id", *self._columns]).to_pylist(), updates, strict=True
            )
        ]
        return shards.build_table(outputs, rows, self._columns)

    def _conform_table(self, table: pa.Table) -> pa.Table:
        """Cast `table` to the store's schema. If it needs a new column or a wider type, all shards get that first."""
        if not shards.fits_schema(table, self._schema):
            self._schema = shards.unify_shards(shards.list_shards(self.directory), self.header, table)
        return shards.cast_table(table, self._schema)
