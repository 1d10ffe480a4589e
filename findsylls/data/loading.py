"""From items to blocks of mono samples. Consecutive segments of one file share one decoding pass."""

import math
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from findsylls import SAMPLE_RATE, InputError
from findsylls.data.crosstalk import CrosstalkDetector
from findsylls.data.item import AudioItem
from findsylls.data.prefetch import prefetch_map
from findsylls.io.audio import count_channels, read_blocks
from findsylls.io.decoding import AudioBlock
from findsylls.io.results import Failure

_PREFETCH_SECONDS, _PREFETCH_SOURCES = 60, 32
_MAX_OVERSHOOT_SECONDS = 0.5  # by which a segment may end after its recording, as in Kaldi
_DURATION_TOLERANCE_SECONDS = 0.1  # covers rounded times and the padding of lossy codecs

Blocks = Iterator[np.ndarray]
_Group = list[tuple[int, AudioItem | Failure]]


class LoadedItem(NamedTuple):
    position: int  # in the input sequence
    item: AudioItem | Failure
    blocks: Blocks  # exhaust them before taking the next item; they raise `InputError` if decoding fails
    crosstalk: CrosstalkDetector | None  # complete once the blocks are exhausted


def load_items(items: Iterable[AudioItem | Failure]) -> Iterator[LoadedItem]:
    """Decode the first `_PREFETCH_SECONDS` of upcoming sources in threads, and the rest on demand."""
    workers = min(max((os.cpu_count() or 1) - 1, 1), 8)
    return chain.from_iterable(prefetch_map(_load_group, _group_by_source(items), workers, _PREFETCH_SOURCES))


def select_channels(
    items: Iterable[AudioItem | Failure], channel: int | str | None
) -> Iterator[list[AudioItem | Failure]]:
    """Apply `channel` to each item that names none. "each" turns an item into one for each of its channels."""
    count_channels_cached = lru_cache(1)(count_channels)
    for item in items:
        if isinstance(item, Failure) or channel is None or item.channel is not None:
            yield [item]
        elif not isinstance(channel, str):
            yield [item._replace(channel=channel)]
        else:
            data = item.source if isinstance(item.source, bytes) else None
            try:
                count = 1 if isinstance(item.source, np.ndarray) else count_channels_cached(item.label, data)
                count += sum(map(count_channels, item.channel_files))
            except InputError as error:
                yield [Failure(item.file, str(error))]
            else:
                yield [item._replace(channel=number, speaker=f"channel {number}") for number in range(1, count + 1)]


def _group_by_source(items: Iterable[AudioItem | Failure]) -> Iterator[_Group]:
    def get_source_key(entry: tuple[int, AudioItem | Failure]) -> object:
        source = getattr(entry[1], "source", None)
        return (source, getattr(entry[1], "channel_files", ())) if isinstance(source, Path) else entry[0]

    for _, entries in groupby(enumerate(items), get_source_key):
        by_channel: dict[int | None, _Group] = defaultdict(list)
        for position, item in entries:
            by_channel[getattr(item, "channel", None)].append((position, item))
        yield from by_channel.values()


def _load_group(group: list) -> Iterable[LoadedItem]:
    position, item = group[0]
    if isinstance(item, Failure):
        return [LoadedItem(position, item, iter(()), None)]
    group = sorted(group, key=lambda entry: entry[1].start or 0.0)
    is_array = isinstance(item.source, np.ndarray)
    detectors = [None if item.channel is None or is_array else CrosstalkDetector(item.channel) for _ in group]
    sample_count: int | None
    if is_array:
        blocks, sample_count = iter([item.source]), len(item.source)
    else:
        data = item.source if isinstance(item.source, bytes) else None
        callback = None if item.channel is None else _BlockRouter([item for _, item in group], detectors)
        blocks, sample_count = _decode_head(
            read_blocks(item.label, item.channel, data, block_callback=callback, channel_files=item.channel_files)
        )
    if len(group) == 1 and _is_extracted_segment(item, sample_count):
        return _load_group([(position, item._replace(start=0.0, end=None))])
    slicer = _BlockSlicer(blocks, item.sample_rate)
    next_starts = [*(item.start or 0.0 for _, item in group[1:]), math.inf]
    return [
        LoadedItem(position, item, slicer.iter_segment(item, next_start), detector)
        for (position, item), next_start, detector in zip(group, next_starts, detectors, strict=True)
    ]


def _is_extracted_segment(item: AudioItem, sample_count: int | None) -> bool:
    """Whether the source is exactly as long as its segment. Many corpora keep the times at which they cut a clip."""
    if not item.start or item.end is None or sample_count is None:
        return False
    difference = abs(item.end - item.start - sample_count / item.sample_rate)
    return difference < min(_DURATION_TOLERANCE_SECONDS, item.start / 2)


def _decode_head(blocks: Blocks) -> tuple[Blocks, int | None]:
    """Decode the first blocks now, and return all blocks, with the sample count if there are no more.

    An error is raised by the returned iterator, after the blocks before it.
    """
    head: list[np.ndarray] = []
    try:
        for block in blocks:
            head.append(block)
            if sum(map(len, head)) > _PREFETCH_SECONDS * SAMPLE_RATE:
                return chain(head, blocks), None
    except InputError as error:
        return chain(head, _raise_on_iteration(error)), None
    return iter(head), sum(map(len, head))


def _raise_on_iteration(error: InputError) -> Blocks:
    yield from ()
    raise error


class _BlockRouter:
    """Passes each segment's part of a decoded block to its detector, so that it is filtered like a file of its own."""

    def __init__(self, items: list[AudioItem], detectors: list) -> None:
        self._routes = [
            (item.start or 0.0, item.end or math.inf, detector) for item, detector in zip(items, detectors, strict=True)
        ]
        self._seconds = 0.0

    def __call__(self, block: AudioBlock) -> None:
        offset, duration = self._seconds, len(block.samples) / block.rate
        self._seconds += duration
        for start, end, detector in self._routes:
            if start < self._seconds and end > offset:
                first, last = (round(min(max(time - offset, 0), duration) * block.rate) for time in (start, end))
                detector(AudioBlock(block.samples[first:last], block.rate))


class _BlockSlicer:
    """Cuts segments, in order of their starts, from one pass over a file. They may overlap."""

    def __init__(self, blocks: Blocks, sample_rate: int) -> None:
        self._blocks, self._rate, self._sample_count = blocks, sample_rate, 0
        self._retained: deque[tuple[int, np.ndarray]] = deque()  # each block with the index of its first sample
        self._error: InputError | None = None

    def iter_segment(self, item: AudioItem, next_start: float) -> Blocks:
        """The samples of `item`. Those from `next_start` seconds on are retained for the next segment."""
        start = item.start or 0.0
        first, last = round(start * self._rate), None if item.end is None else round(item.end * self._rate)
        for offset, block in self._iter_blocks(next_start * self._rate - 1):
            if offset + len(block) > first:
                yield block[max(first - offset, 0) : None if last is None else last - offset]
            if last is not None and offset + len(block) >= last:
                return
        duration = self._sample_count / self._rate
        if (start and start >= duration) or (item.end or 0) > duration + _MAX_OVERSHOOT_SECONDS:
            raise InputError(
                f"{item.label}: segment {item.id} (start={start}, end={item.end}) exceeds the duration of "
                f"{duration:.2f} s."
            )

    def _iter_blocks(self, retain_from: float) -> Iterator[tuple[int, np.ndarray]]:
        yield from list(self._retained)
        if self._error:
            raise self._error
        try:
            for block in self._blocks:
                self._retained.append((self._sample_count, block))
                self._sample_count += len(block)
                while len(self._retained) > 1 and self._retained[1][0] <= retain_from:
                    self._retained.popleft()
                yield self._retained[-1]
        except InputError as error:
            self._error = error
            raise
