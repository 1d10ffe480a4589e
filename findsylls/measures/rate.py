"""Speech rate, articulation rate and pauses."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

TimeIntervals = Sequence[tuple[float, float]]


class Rate(NamedTuple):
    """Durations are in seconds and rates in syllables per second. An undefined value is `None`."""

    syllables: int
    speech_rate: float | None  # over the total duration of the intervals
    articulation_rate: float | None  # over `speaking_time`
    pauses: int
    pause_time: float
    speaking_time: float  # from each interval's first syllable to its last, minus the pauses
    mean_syllable_duration: float | None  # the inverse of the articulation rate


def split_at_pauses(times: np.ndarray, interval: tuple[float, float], min_pause: float) -> Iterator[np.ndarray]:
    """The (syllable, 2) spans of each run of syllables between pauses in `interval`, clipped to it."""
    first, last = times[:, 1].searchsorted(interval)
    spans = times[first:last, ::2].clip(*interval)
    gaps = spans[1:, 0] - spans[:-1, 1]
    splits = [0, *(np.flatnonzero((gaps >= min_pause - 1e-6) & (gaps > 1e-6)) + 1).tolist(), len(spans)]
    return (spans[start:stop] for start, stop in pairwise(splits) if stop > start)


def measure_rate(times: np.ndarray, intervals: TimeIntervals, min_pause: float = 0.3) -> Rate:
    """Measure the (syllable, 3) `times` whose nucleus lies in one of the half-open `intervals`.

    A pause is a gap of at least `min_pause` seconds between two syllables of the same interval.
    """
    count, speaking_time, pauses = 0, 0.0, list[float]()
    for interval in intervals:
        runs = list(split_at_pauses(times, interval, min_pause))
        count += sum(map(len, runs))
        speaking_time += sum(float(run[-1, 1] - run[0, 0]) for run in runs)
        pauses += (float(after[0, 0] - before[-1, 1]) for before, after in pairwise(runs))
    duration = sum(end - start for start, end in intervals)
    return Rate(
        count,
        count / duration if duration > 0 else None,
        count / speaking_time if speaking_time else None,
        len(pauses),
        sum(pauses, 0.0),
        speaking_time,
        speaking_time / count if count else None,
    )
