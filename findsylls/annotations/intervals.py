"""Operations on time intervals, stored as (interval, 2) arrays of start and end times in seconds."""

from collections.abc import Iterable, Sequence

import numpy as np

from findsylls.io.tiers import Interval

NO_INTERVALS = np.zeros((0, 2))


def get_bounds(intervals: Sequence[Interval]) -> np.ndarray:
    return np.array([[start for start, _, _ in intervals], [end for _, end, _ in intervals]], dtype=float).T


def get_durations(intervals: np.ndarray) -> np.ndarray:
    return intervals[:, 1] - intervals[:, 0]


def merge_intervals(intervals: np.ndarray, max_gap: float = 0.0) -> np.ndarray:
    """The sorted, disjoint union of `intervals`, with gaps of at most `max_gap` seconds closed."""
    intervals = intervals[intervals[:, 0].argsort()]
    max_end = np.maximum.accumulate(intervals[:, 1])
    first = np.flatnonzero(intervals[:, 0] - np.append(-np.inf, max_end[:-1]) > max_gap)
    return np.stack([intervals[first, 0], max_end[np.roll(first, -1) - 1]], 1)


def compute_union(arrays: Iterable[np.ndarray], max_gap: float = 0.0) -> np.ndarray:
    """`merge_intervals` of any number of arrays."""
    return merge_intervals(np.concatenate([NO_INTERVALS, *arrays]), max_gap)


def find_gaps(disjoint: np.ndarray, start: float, end: float) -> np.ndarray:
    """The non-empty parts of [start, end] outside the sorted, `disjoint` intervals."""
    gaps = np.concatenate([[start], disjoint.ravel(), [end]]).reshape(-1, 2)
    return gaps[get_durations(gaps) > 0]


def subtract_intervals(intervals: np.ndarray, disjoint: np.ndarray) -> np.ndarray:
    """The parts of each of `intervals` outside the sorted, `disjoint` intervals."""
    if not len(disjoint):
        return intervals
    ranges = zip(
        disjoint[:, 1].searchsorted(intervals[:, 0]), disjoint[:, 0].searchsorted(intervals[:, 1]), strict=True
    )
    parts = (find_gaps(disjoint[first:last], *bounds) for (first, last), bounds in zip(ranges, intervals, strict=True))
    return np.concatenate([NO_INTERVALS, *parts])


def intersect_intervals(intervals: np.ndarray, disjoint: np.ndarray) -> np.ndarray:
    """The parts of each of `intervals` inside the sorted, `disjoint` intervals."""
    return subtract_intervals(intervals, find_gaps(disjoint, -np.inf, np.inf))


def contains_times(disjoint: np.ndarray, times: np.ndarray) -> np.ndarray:
    """A mask of the `times` that lie in one of the sorted, `disjoint`, half-open intervals."""
    return disjoint[:, 0].searchsorted(times, "right") > disjoint[:, 1].searchsorted(times, "right")


def compute_overlap_seconds(disjoint: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """For each interval of `queries`, its overlap with the sorted, `disjoint` intervals."""
    if not len(disjoint):
        return np.zeros(len(queries))
    cumulative = np.append(0, np.cumsum(get_durations(disjoint))).repeat(2)[1:-1]
    return get_durations(np.interp(queries, disjoint.ravel(), cumulative))
