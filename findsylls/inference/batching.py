"""From items to padded batches of similar length. This needs no model, and a batch is plain, picklable data."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from findsylls import SAMPLE_RATE, InputError
from findsylls.data.crosstalk import CrosstalkDetector
from findsylls.data.item import AudioItem
from findsylls.data.loading import load_items
from findsylls.inference.chunking import ChunkSchedule
from findsylls.io.results import Failure
from findsylls.model.declarations import Declarations

_BUCKET_RATIO = 1.1  # between the maximum lengths of adjacent buckets
_MAX_FLUSH_PADDING = 0.05  # the fraction of a full batch that may be padding when buckets are combined
_FLUSH_INTERVAL_ITEMS = 4096  # so that no chunk waits in a rare bucket until the end of the corpus


class Chunk(NamedTuple):
    """One row of a batch."""

    position: int  # of its item in the input sequence
    start_sample: int
    commit_time: float


class ItemSummary(NamedTuple):
    """What the merger needs once an item is decoded. Its chunks may be in earlier or later batches."""

    position: int
    item: AudioItem | Failure  # without its source
    chunk_count: int = 0
    sample_count: int = 0
    crosstalk: CrosstalkDetector | None = None


class Batch(NamedTuple):
    waveform: Tensor  # (chunk, time); a batch that only carries summaries has no rows
    lengths: Tensor
    sample_rate: int
    chunks: list[Chunk]
    summaries: list[ItemSummary]  # of the items decoded since the previous batch
    decoded_seconds: float  # likewise; for progress reports


def iter_batches(
    items: Iterable[AudioItem | Failure], declarations: Declarations, batch_seconds: float
) -> Iterator[Batch]:
    """Decode, chunk and bucket `items`. A batch has at most `batch_seconds` of padded audio, or else one chunk."""
    get_schedule, buckets = cache(partial(ChunkSchedule, declarations)), _Buckets(batch_seconds)
    for count, (position, item, blocks, crosstalk) in enumerate(load_items(items), 1):
        if isinstance(item, Failure):
            buckets.summaries.append(ItemSummary(position, item))
        else:
            yield from _add_item(buckets, get_schedule(item.sample_rate), position, item, blocks, crosstalk)
        if count % _FLUSH_INTERVAL_ITEMS == 0:
            yield from buckets.flush()
    yield from buckets.flush()


def _add_item(
    buckets: "_Buckets",
    schedule: ChunkSchedule,
    position: int,
    item: AudioItem,
    blocks: Iterator[np.ndarray],
    crosstalk: CrosstalkDetector | None,
) -> Iterator[Batch]:
    chunk_count = sample_count = 0
    try:
        for start, commit_time, samples in schedule.split_blocks(blocks):
            buckets.decoded_seconds += (start + len(samples) - sample_count) / item.sample_rate
            chunk_count, sample_count = chunk_count + 1, start + len(samples)
            if commit_time == math.inf:
                summary = ItemSummary(position, item._replace(source=b""), chunk_count, sample_count, crosstalk)
                buckets.summaries.append(summary)
            elif not start and schedule.declarations.needs_whole_recording:
                logging.getLogger("findsylls").warning(
                    f"{item.label}: this model normalizes over its whole input, so each chunk of "
                    f"{len(samples) / item.sample_rate / 60:.0f} minutes gets its own statistics."
                )
            # A last chunk goes in the same bucket as the others, so that its item is not kept waiting.
            size = schedule.chunk_size if start else len(samples)
            yield from buckets.add(Chunk(position, start, commit_time), samples, item.sample_rate, size)
    except InputError as error:
        buckets.summaries.append(ItemSummary(position, Failure(item.file, str(error)), chunk_count))


_Rows = list[tuple[Chunk, np.ndarray]]


class _Buckets:
    """The chunks that wait for a batch, by sample rate and length."""

    def __init__(self, batch_seconds: float) -> None:
        self._batch_seconds = batch_seconds
        self._rows: dict[int, dict[int, _Rows]] = defaultdict(lambda: defaultdict(list))
        self.summaries: list[ItemSummary] = []
        self.decoded_seconds = 0.0

    def add(self, chunk: Chunk, samples: np.ndarray, sample_rate: int, size: int) -> Iterator[Batch]:
        """Add a chunk to the bucket for `size` samples, and yield that bucket if it is full."""
        buckets, index = self._rows[sample_rate], math.ceil(math.log(max(size, sample_rate / 2), _BUCKET_RATIO))
        buckets[index].append((chunk, samples))
        if (len(buckets[index]) + 1) * _BUCKET_RATIO**index > self._batch_seconds * sample_rate:
            yield self._make_batch(buckets.pop(index), sample_rate)

    def flush(self) -> Iterator[Batch]:
        """Yield everything, longest first. Buckets are combined as far as the padding limit allows."""
        while self._rows:
            sample_rate, buckets = self._rows.popitem()
            capacity = self._batch_seconds * sample_rate
            rows: _Rows = []
            padding = 0
            for row in sorted((row for bucket in buckets.values() for row in bucket), key=lambda row: -len(row[1])):
                width = len((rows[0] if rows else row)[1])
                padding += width - len(row[1])
                if rows and ((len(rows) + 1) * width > capacity or padding > _MAX_FLUSH_PADDING * capacity):
                    yield self._make_batch(rows, sample_rate)
                    rows, padding = [], 0
                rows.append(row)
            if rows:
                yield self._make_batch(rows, sample_rate)
        if self.summaries:
            yield self._make_batch([], SAMPLE_RATE)

    def _make_batch(self, rows: _Rows, sample_rate: int) -> Batch:
        lengths = [len(samples) for _, samples in rows]
        waveform = np.zeros((len(rows), max(lengths, default=0)), np.float32)
        for target, (_, samples) in zip(waveform, rows, strict=True):
            target[: len(samples)] = samples
        tensors = torch.from_numpy(waveform), torch.tensor(lengths, dtype=torch.long)
        batch = Batch(*tensors, sample_rate, [chunk for chunk, _ in rows], self.summaries, self.decoded_seconds)
        self.summaries, self.decoded_seconds = [], 0.0
        return batch
