"""Hugging Face data sets: map-style, streaming, or saved to a directory."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from findsylls import InputError
from findsylls.data.columns import Record
from findsylls.data.records import to_record


def is_hugging_face(dataset: Any) -> bool:
    return hasattr(dataset, "features") and hasattr(dataset, "cast_column")


def is_saved_dataset(path: Path) -> bool:
    """Whether `path` is a directory from `save_to_disk`."""
    has_state = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return has_state or (path / "dataset_dict.json").is_file()


def select_only_split(splits: Any) -> Any:
    if len(splits) != 1 or not is_hugging_face(next(iter(splits.values()))):
        raise InputError(f"Expected one data set, not the splits {', '.join(splits)}; choose one.")
    return next(iter(splits.values()))


def read_saved_dataset(directory: Path) -> Iterator[Record]:
    try:
        from datasets import DatasetDict, load_from_disk
    except ImportError:
        raise InputError("reading it needs `pip install datasets`") from None
    dataset = load_from_disk(str(directory))
    if isinstance(dataset, DatasetDict) and len(dataset) > 1:
        raise InputError(f"it has several splits; name any of {', '.join(str(directory / name) for name in dataset)}")
    dataset = select_only_split(dataset) if isinstance(dataset, DatasetDict) else dataset
    return (record for _, record in read_dataset(dataset))


def read_dataset(dataset: Any, rank: int = 0, world_size: int = 1) -> Iterator[tuple[int, Record]]:
    """Yield this rank's records, each with an index that no other rank uses. Audio stays encoded, like a file."""
    from datasets import Audio, Dataset

    for name, feature in (dataset.features or {}).items():
        if isinstance(feature, Audio) and feature.decode:
            dataset = dataset.cast_column(name, Audio(decode=False))
    if isinstance(dataset, Dataset):
        rows = (
            dataset
            if world_size == 1
            else (dataset[int(index)] for index in _get_table_order(dataset)[rank::world_size])
        )
        return zip(count(rank, world_size), map(_to_local_record, rows))
    node_split = dataset._distributed  # from `split_dataset_by_node`
    if node_split is None and dataset.num_shards >= world_size > 1 and _is_shardable(dataset._ex_iterable):
        rows = dataset.shard(world_size, rank, contiguous=False)
    else:
        rows = islice(dataset, rank, None, world_size)
    if node_split is not None:
        rank, world_size = node_split.rank + rank * node_split.world_size, world_size * node_split.world_size
    return zip(count(rank, world_size), map(_to_local_record, rows))


def synchronize_dataset(
    dataset: Any, rank: int, world_size: int, broadcast: Callable[[Any, int], Any]
) -> tuple[Any, int, int]:
    """Return the arguments for `read_dataset` with which all ranks together read each item once. All ranks call it.

    Ranks to which `split_dataset_by_node` already gave different shares do not divide those again.
    """
    if hasattr(dataset, "__len__"):
        first_rows = dataset.with_format("arrow")[_get_table_order(dataset)[:1].tolist()]
        share = len(dataset), repr(first_rows.to_pylist())
    else:
        share, dataset = dataset._distributed, _broadcast_stream(dataset, rank, broadcast)
    peers = [other for other in range(world_size) if broadcast(share, other) == share]
    return dataset, peers.index(rank), len(peers)


def _broadcast_stream(dataset: Any, rank: int, broadcast: Callable[[Any, int], Any]) -> Any:
    """An unseeded `shuffle` orders the shards differently in each process, so every rank uses the first one's."""
    import dill

    pickled = None
    if rank == 0:
        with suppress(Exception):  # a `map` function may not be picklable; each rank then keeps its own data set
            pickled = dill.dumps(dataset, recurse=True)
    if (pickled := broadcast(pickled, 0)) is None or rank == 0:
        return dataset
    shared = dill.loads(pickled)
    shared._distributed = dataset._distributed
    return shared


def _is_shardable(step: Any) -> bool:
    """False after `take`, `skip` or `interleave_datasets`, which select other rows from each shard than from all."""
    if re.match("Take|Skip|Step|(Randomly)?Cycling|Horizontally", type(step).__name__):
        return False
    sources = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ())
    return all(map(_is_shardable, sources))


def _get_table_order(dataset: Any) -> np.ndarray:
    """The indices of a map-style data set in storage order, on which ranks agree even after an unseeded `shuffle`."""
    if dataset._indices is None:
        return np.arange(len(dataset))
    return np.argsort(dataset._indices.column(0).to_numpy(), kind="stable")


def _to_local_record(row: Any) -> Record:
    """A streaming data set may reference its audio by a URL, such as a member of a ZIP archive."""
    from datasets.utils.file_utils import xopen

    record = to_record(row)
    audio = getattr(record.audio, "_hf_encoded", record.audio)
    if not isinstance(audio, dict) or audio.get("bytes") or "array" in audio or "://" not in (audio.get("path") or ""):
        return record
    try:
        with xopen(audio["path"], "rb") as file:
            return record._replace(audio=file.read())
    except Exception as error:  # each file system has its own exceptions
        return record._replace(audio=error)
