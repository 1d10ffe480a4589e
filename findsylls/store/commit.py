"""The end of a run: each deferred input keeps its row, updates it, or gets a new one."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa

from findsylls.store import shards
from findsylls.store.editor import RowUpdate, ShardEditor
from findsylls.store.identity import Identity
from findsylls.store.matching import match_rows
from findsylls.store.resume import StoreIndex
from findsylls.store.shards import RowAddress, RowFields

_OutputRow = tuple[RowAddress, RowFields]


def commit_inputs(
    editor: ShardEditor, index: StoreIndex, inputs: Sequence[RowFields], prune: bool, shard_bytes: int
) -> tuple[int, int, int]:
    """Return the numbers of written inputs, resumed inputs and pruned rows. The caller holds `editor.lock`."""
    editor.index_staged_outputs(index)
    legacy_addresses = {
        row: address for row, address in zip(index.rows, index.addresses, strict=True) if not row.digest
    }

    @cache
    def has_legacy_output(new: Identity, old: Identity) -> bool:
        if (output := index.find_output(new)) is None or old not in legacy_addresses:
            return False
        return output == legacy_addresses[old] or _are_outputs_equal(output, legacy_addresses[old])

    pairs = match_rows([fields.identity for fields in inputs], index.rows, has_legacy_output, prune)
    outputs = [index.find_output(fields.identity) for fields in inputs]
    additions: list[_OutputRow] = []
    updates: dict[Path, dict[int, RowUpdate]] = defaultdict(dict)
    resumed_count = 0
    for position, (fields, output) in enumerate(zip(inputs, outputs, strict=True)):
        if output is None:
            continue  # it failed, so its row stays as it is
        if position not in pairs:
            additions.append((output, fields))
            continue
        row, (shard, row_index) = index.rows[pairs[position]], index.addresses[pairs[position]]
        is_current = row.content == fields.identity.content if row.digest else has_legacy_output(fields.identity, row)
        resumed_count += is_current
        if (fields := _merge_fields(editor, fields, row)).identity != row:
            updates[shard][row_index] = RowUpdate(fields, None if is_current else output)

    unpaired, removals = set(range(len(index.rows))).difference(pairs.values()), defaultdict(set)
    if prune:
        for shard, row_index in map(index.addresses.__getitem__, unpaired):
            removals[shard].add(row_index)
    else:
        _warn_of_taken_ids(additions, {index.rows[position].id for position in unpaired})
    for block in _iter_output_blocks(additions, shard_bytes):
        editor.append_rows(*block)
    copies = _stage_stored_outputs(editor, updates, shard_bytes)
    for shard in sorted(updates.keys() | removals.keys()):
        editor.rewrite_shard(shard, updates[shard], removals[shard])
    used = copies | {output.shard for output in outputs if output}
    for path in shards.list_shards(editor.staging_directory):
        if prune or path in used:  # the rest are from an interrupted run with other inputs
            path.unlink()
    return len(inputs) - outputs.count(None) - resumed_count, resumed_count, len(unpaired) if prune else 0


def _merge_fields(editor: ShardEditor, fields: RowFields, row: Identity) -> RowFields:
    """The new state of `row`. It keeps its id, and whatever only another manifest states."""
    new, columns = fields
    is_same_listing = bool(new.origin) and new.origin == row.origin
    if not (is_same_listing or new.is_in_memory or new.columns_digest) and new.offset is None:  # only a path
        origin = row.origin or new.origin
        return RowFields(row._replace(file=new.file, stamp=new.stamp, digest=new.digest, origin=origin), {})
    if is_same_listing and new.columns_digest != row.columns_digest:
        columns = dict.fromkeys(editor.header["columns"] or ()) | dict(columns)
    if row.corpus_id is None and new.corpus_id not in (None, row.legacy_id or row.id):  # an id was added
        return RowFields(editor.assign_id(new), columns)
    return RowFields(new._replace(id=row.id, corpus_id=new.corpus_id or row.corpus_id), columns)


def _stage_stored_outputs(editor: ShardEditor, updates: Mapping[Path, dict[int, RowUpdate]], size: int) -> set[Path]:
    """Point `updates` at staged copies of the outputs that they take from other rows, which may be replaced first."""
    sources = {
        output: fields
        for shard_updates in updates.values()
        for fields, output in shard_updates.values()
        if output and output.shard.parent == editor.directory
    }
    addresses = []
    for outputs, rows in _iter_output_blocks(list(sources.items()), size):
        path = editor.stage_outputs(outputs, rows)
        addresses += [RowAddress(path, row_index) for row_index in range(len(rows))]
    copies = dict(zip(sorted(sources), addresses, strict=True))
    for shard_updates in updates.values():
        for row_index, (fields, output) in shard_updates.items():
            shard_updates[row_index] = RowUpdate(fields, output and copies.get(output, output))
    return {address.shard for address in addresses}


def _iter_output_blocks(rows: Sequence[_OutputRow], size: int) -> Iterator[tuple[pa.Table, list[RowFields]]]:
    """Read the outputs of `rows` in the order of their addresses, in blocks of about `size` bytes."""
    tables, block, byte_count = [], [], 0
    for batch in batched(sorted(rows, key=lambda row: row[0]), 64):
        tables.append(shards.read_outputs([address for address, _ in batch]))
        block += [fields for _, fields in batch]
        if (byte_count := byte_count + tables[-1].nbytes + shards.ROW_OVERHEAD_BYTES * len(batch)) >= size:
            yield pa.concat_tables(tables, promote_options="default"), block
            tables, block, byte_count = [], [], 0
    if block:
        yield pa.concat_tables(tables, promote_options="default"), block


def _are_outputs_equal(first: RowAddress, second: RowAddress) -> bool:
    """Up to the rounding of another device. Outputs without syllables are no evidence of equal audio."""
    new, old = shards.read_outputs([first, second]).to_pylist()
    if not 0 < len(new["nucleus"]) == len(old["nucleus"]):
        return False
    difference = np.subtract(new.get("embeddings") or 0, old.get("embeddings") or 0)
    return bool(
        np.allclose(new["nucleus"], old["nucleus"], rtol=0, atol=0.02)
        and np.equal(new.get("units") or 0, old.get("units") or 0).mean() >= 0.9
        and np.linalg.norm(difference) <= 0.01 * np.linalg.norm(old.get("embeddings") or 0)
    )


def _warn_of_taken_ids(additions: Sequence[_OutputRow], other_ids: set[str]) -> None:
    """The two may be versions of one item, which only the user can tell."""
    if ids := [fields.identity.id for _, fields in additions if fields.identity.id in other_ids]:
        logging.getLogger("findsylls").warning(
            f"{len(ids)} new items, such as {ids[0]}, have the id of a stored row that is not among the inputs. Both "
            "are kept, and the new id has a suffix such as #2. --prune removes the rows that are not among the inputs."
        )
