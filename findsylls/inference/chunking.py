"""Overlapping chunks of long audio, and the merging of their syllables. Files, streams and plots share this."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from findsylls import SAMPLE_RATE
from findsylls.model.declarations import Declarations
from findsylls.tensors.batch import Syllables

# A model that needs the whole recording gets at most this much at once, which bounds memory and float32 time errors.
MAX_WHOLE_RECORDING_SECONDS = 3600
_MIN_UNCHUNKED_SECONDS = 60
_NUCLEUS_TOLERANCE_SECONDS = 0.1  # by which two chunks may disagree on a nucleus
_TIME_FIELDS = ("start", "nucleus", "end", "vowel_start", "vowel_end")


class ChunkSchedule:
    """Where a model's chunks start, and which part of each is final. Sample counts are at `sample_rate`."""

    def __init__(self, declarations: Declarations, sample_rate: int = SAMPLE_RATE) -> None:
        self.declarations, self.sample_rate = declarations, sample_rate
        # A chunk must also start on a sample of both rates.
        alignment = math.lcm(declarations.alignment, SAMPLE_RATE // math.gcd(sample_rate, SAMPLE_RATE))
        self._alignment = alignment * sample_rate // SAMPLE_RATE
        window_overlap = max((size - stride for size, stride in declarations.windows), default=0)
        self._history = declarations.history + window_overlap / 2 / SAMPLE_RATE
        # The overlap adds 30% to the computation. Whole windows are recomputed, so with them it is kept to 8%.
        overlap = max(declarations.history + declarations.lookahead, 9)
        seconds = max(min(overlap * (40 if declarations.windows else 13) / 3, 300), 2 * overlap)
        if declarations.needs_whole_recording:
            seconds = max(seconds, MAX_WHOLE_RECORDING_SECONDS)
        steps = max(math.ceil(seconds * sample_rate / self._alignment), 3)
        self.chunk_size = steps * self._alignment + math.ceil(window_overlap * sample_rate / SAMPLE_RATE)
        self.max_unchunked_size = max(self.chunk_size, _MIN_UNCHUNKED_SECONDS * sample_rate)

    def get_commit_time(self, sample_count: int) -> float:
        """The time before which no nucleus can change, given the first `sample_count` samples."""
        available = sample_count * SAMPLE_RATE // self.sample_rate
        windows = self.declarations.windows
        final = [(available - size) // stride * stride + (size + stride) / 2 for size, stride in windows]
        return min([available, *final]) / SAMPLE_RATE - self.declarations.lookahead

    def get_chunk_start(self, commit_time: float) -> int:
        """The last sample at which a chunk can start and still be exact from `commit_time` on."""
        return max(0, int((commit_time - self._history) * self.sample_rate) // self._alignment * self._alignment)

    def get_sample_range(self, start: float, end: float) -> tuple[int, int]:
        """The samples that give the same syllables from `start` to `end` seconds as the whole recording."""
        last = int(end * self.sample_rate)
        while self.get_commit_time(last) < end:
            last += self.sample_rate
        if self.declarations.needs_whole_recording and last <= self.chunk_size:
            return 0, self.chunk_size
        return self.get_chunk_start(start), last

    def split_blocks(self, blocks: Iterable[np.ndarray]) -> Iterator[tuple[int, float, np.ndarray]]:
        """Yield each chunk's start sample, commit time and samples. The last commit time is infinite."""
        buffer: list[np.ndarray] = []
        start = 0
        for block in blocks:
            buffer.append(block)
            while sum(map(len, buffer)) > (self.chunk_size if start else self.max_unchunked_size):
                buffer = [_concatenate_blocks(buffer)]
                commit_time = self.get_commit_time(start + self.chunk_size)
                yield start, commit_time, buffer[0][: self.chunk_size]
                next_start = self.get_chunk_start(commit_time)
                buffer, start = [buffer[0][next_start - start :]], next_start
        buffer = [_concatenate_blocks(buffer)]
        yield start, math.inf, buffer[0]


class ChunkMerger:
    """Takes the syllables of consecutive chunks, each up to its commit time, so that none is lost or duplicated."""

    def __init__(self) -> None:
        self.committed_until = 0.0  # every nucleus before this time has been returned
        self._last_end = 0.0

    def merge(self, chunk: Syllables, start_time: float, commit_time: float) -> Syllables:
        """Return the new syllables of an unpadded CPU item that starts at `start_time`, with float64 times."""
        fields: dict[str, Any] = {name: field for name, field in chunk._asdict().items() if field is not None}
        fields |= {name: fields[name].double() + start_time for name in _TIME_FIELDS if name in fields}
        # Two chunks may put a nucleus on different sides of a commit time. The tolerance prevents its loss, and
        # skipping nuclei inside the last syllable prevents its duplication.
        nucleus = fields["nucleus"][0]
        earliest = max(self.committed_until - _NUCLEUS_TOLERANCE_SECONDS, self._last_end)
        mask = (nucleus >= earliest) & (nucleus < commit_time)
        merged = Syllables(
            **{name: mask.sum()[None] if name == "counts" else field[:, mask] for name, field in fields.items()}
        )
        if mask.any():
            if merged.start[0, 0] < self._last_end + 1e-4:
                merged.start[0, 0] = self._last_end
                if merged.vowel_start is not None:
                    merged.vowel_start.clamp_(min=self._last_end)
            self._last_end = max(float(merged.end[0, -1]), float(merged.nucleus[0, -1]) + 1e-3)
        self.committed_until = max(self.committed_until, commit_time)
        return merged


class StreamBuffer:
    """The samples that a stream still needs, and the merger of its output."""

    def __init__(self) -> None:
        self.audio, self.start_sample = np.zeros(0, np.float32), 0  # the stream's sample at which `audio` starts
        self.merger = ChunkMerger()

    def discard_before(self, start_sample: int) -> None:
        self.audio, self.start_sample = self.audio[start_sample - self.start_sample :], start_sample


def unbatch_syllables(syllables: Syllables) -> list[Syllables]:
    """Return each item as a batch of one, on the CPU and without padding."""
    fields = {name: f.to("cpu", non_blocking=f.is_cuda) for name, f in syllables._asdict().items() if f is not None}
    if syllables.counts.is_cuda:
        torch.cuda.current_stream(syllables.counts.device).synchronize()  # once, for all the copies
    counts = fields.pop("counts")
    return [
        Syllables(
            counts=counts[row : row + 1], **{name: field[row : row + 1, :count] for name, field in fields.items()}
        )
        for row, count in enumerate(counts.tolist())
    ]


def concatenate_syllables(parts: Iterable[Syllables]) -> Syllables:
    """Concatenate consecutive outputs of a merger or a stream."""
    fields: dict[str, Any] = {}
    for name, tensors in zip(Syllables._fields, zip(*parts, strict=True), strict=True):
        if tensors[0] is not None:
            fields[name] = sum(tensors) if name == "counts" else torch.cat(tensors, 1)
    return Syllables(**fields)


def _concatenate_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    return blocks[0] if len(blocks) == 1 else np.concatenate([np.zeros(0, np.float32), *blocks])
