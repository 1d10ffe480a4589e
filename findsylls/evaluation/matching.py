"""Hit and error counts of one recording, from a maximum one-to-one matching."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from findsylls import InputError
from findsylls.annotations.intervals import get_bounds, merge_intervals
from findsylls.evaluation.references import Reference

LEVELS = ("nucleus", "boundary", "span")
COUNT_NAMES = ("hits", "insertions", "deletions", "substitutions")
_BOUNDARY_EPSILON = 1e-3  # seconds: a start and an end this close are one boundary


@dataclass(frozen=True)
class ScoringOptions:
    """Options for matching predictions with references.

    Attributes:
        tolerance: the maximum distance of a hit, in seconds, inclusive.
        shift: seconds added to every predicted time.
        inside_speech: score only boundaries inside a run of speech, as ZeroSyl does. Predictions in a pause or
            within `tolerance` of one are discarded, and predicted spans take each run's start and end.
        regions: accept a boundary anywhere in the consonants between two nuclei.
    """

    tolerance: float = 0.05
    shift: float = 0.0
    inside_speech: bool = False
    regions: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance <= 10:
            raise InputError(f"tolerance={self.tolerance} is outside the range 0 to 10 seconds.")
        if not abs(self.shift) <= 3600:
            raise InputError(f"shift={self.shift} is outside the range -3600 to 3600 seconds.")


class Alignment(NamedTuple):
    """Scored predictions and references as (item, 2) spans in seconds, with a mask of the hits of each."""

    predicted: np.ndarray
    expected: np.ndarray
    predicted_hit: np.ndarray
    expected_hit: np.ndarray
    substitutions: int = 0

    def get_counts(self) -> np.ndarray:
        """In the order of `COUNT_NAMES`."""
        hits = int(self.expected_hit.sum())
        paired = hits + self.substitutions
        return np.array([hits, len(self.predicted) - paired, len(self.expected) - paired, self.substitutions])


def align_level(
    level: str, times: np.ndarray, reference: Reference, scoring_options: ScoringOptions
) -> Alignment | None:
    """Match (syllable, 3) start, nucleus and end at one level; `None` if the reference lacks that level."""
    # With this epsilon, a pair exactly `tolerance` apart is a hit despite floating-point rounding.
    epsilon = 1e-6 if times.dtype == np.float64 else 1e-6 + 1.2e-7 * float(np.abs(times).max(initial=0.0))
    tolerance = scoring_options.tolerance + epsilon
    times = times.astype(float) + scoring_options.shift
    times = times.compress(reference.is_annotated(times), 0)

    if level == "nucleus":
        if reference.nuclei is None:
            return None
        vowels = get_bounds(reference.nuclei)
        return _align_points(np.sort(times[:, 1]), vowels, vowels, tolerance)
    if reference.syllables is None:
        return None
    spans = np.minimum(np.maximum(times[:, ::2], reference.start), reference.end)
    expected = get_bounds(reference.syllables)
    nuclei = get_bounds(reference.nuclei or []) if scoring_options.regions else expected[:0]
    if level == "span" and not scoring_options.inside_speech:
        return _align_spans(spans, expected, nuclei, tolerance)
    edges, expected_edges = _get_boundaries(spans), _get_boundaries(expected)
    if scoring_options.inside_speech:
        runs = _find_speech_runs(expected)
        edges = edges[_is_interior(edges, runs, tolerance)]
        expected_edges = expected_edges[_is_interior(expected_edges, runs, _BOUNDARY_EPSILON)]
        spans = _split_runs(runs, edges)
    if level == "boundary":
        points = _to_spans(expected_edges)
        return _align_points(edges, points, _get_boundary_regions(expected_edges, expected, nuclei), tolerance)
    return _align_spans(spans, expected, nuclei, tolerance)


def count_matches(
    times: np.ndarray, reference: Reference, scoring_options: ScoringOptions, levels: Sequence[str] = LEVELS
) -> np.ndarray:
    """(level, count) for one recording, with zeros for a level that the reference lacks. Sum these to pool."""
    alignments = (align_level(level, times, reference, scoring_options) for level in levels)
    return np.array([alignment.get_counts() if alignment else [0] * len(COUNT_NAMES) for alignment in alignments])


def compute_scores(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Precision, recall, F1, over-segmentation and R-value from (..., 4) counts."""
    hits, insertions, deletions, substitutions = np.moveaxis(np.asarray(counts, dtype=float), -1, 0)
    predicted, expected = hits + insertions + substitutions, hits + deletions + substitutions
    recall = hits / np.maximum(expected, 1)
    surplus = (predicted - expected) / np.maximum(expected, 1)
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": recall,
        "f1": 2 * hits / np.maximum(predicted + expected, 1),
        "over_segmentation": surplus,
        "r_value": 1 - (np.hypot(1 - recall, surplus) + np.abs(recall - 1 - surplus) / np.sqrt(2)) / 2,
    }


def match_ranges(first: np.ndarray, last: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A maximum matching where item i accepts the slots [first[i], last[i]). Returns both sides' masks.

    Greedy assignment of the first free slot, in order of `last`, is optimal for contiguous ranges.
    """
    items, slots = [False] * len(first), [False] * size
    starts, stops = first.tolist(), last.tolist()
    for item in last.argsort(kind="stable").tolist():
        for slot in range(starts[item], stops[item]):
            if not slots[slot]:
                items[item] = slots[slot] = True
                break
    return np.array(items, bool), np.array(slots, bool)


def _align_points(points: np.ndarray, expected: np.ndarray, windows: np.ndarray, tolerance: float) -> Alignment:
    first = points.searchsorted(windows[:, 0] - tolerance)
    expected_hit, point_hit = match_ranges(first, points.searchsorted(windows[:, 1] + tolerance, "right"), len(points))
    return Alignment(_to_spans(points), expected, point_hit, expected_hit)


def _align_spans(spans: np.ndarray, expected: np.ndarray, nuclei: np.ndarray, tolerance: float) -> Alignment:
    # References are sorted, so those within the tolerance of a predicted edge are a contiguous range.
    starts, ends = (_get_boundary_regions(expected[:, side], expected, nuclei) for side in (0, 1))
    low, high = (spans - tolerance).T, (spans + tolerance).T
    first = np.maximum(starts[:, 1].searchsorted(low[0]), ends[:, 1].searchsorted(low[1]))
    last = np.minimum(starts[:, 0].searchsorted(high[0], "right"), ends[:, 0].searchsorted(high[1], "right"))
    span_hit, expected_hit = match_ranges(first, last, len(expected))

    inserted, missed = spans.compress(~span_hit, 0), expected.compress(~expected_hit, 0)
    first = missed[:, 1].searchsorted(inserted[:, 0] + _BOUNDARY_EPSILON)
    overlapping, _ = match_ranges(first, missed[:, 0].searchsorted(inserted[:, 1] - _BOUNDARY_EPSILON), len(missed))
    return Alignment(spans, expected, span_hit, expected_hit, int(overlapping.sum()))


def _to_spans(points: np.ndarray) -> np.ndarray:
    return points[:, None].repeat(2, 1)


def _get_boundaries(spans: np.ndarray) -> np.ndarray:
    edges = np.sort(spans, axis=None)
    return np.concatenate([edges[:1], edges[1:][edges[1:] - edges[:-1] > _BOUNDARY_EPSILON + 1e-6]])


def _find_speech_runs(syllables: np.ndarray) -> np.ndarray:
    """Runs of syllables with no pause between them."""
    return merge_intervals(syllables, _BOUNDARY_EPSILON + 1e-6)


def _is_interior(points: np.ndarray, spans: np.ndarray, margin: float) -> np.ndarray:
    """A mask of the `points` that lie more than `margin` seconds inside a span."""
    return (spans[:, 0] + margin).searchsorted(points) > (spans[:, 1] - margin).searchsorted(points, "right")


def _split_runs(runs: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    return np.stack([np.sort(np.append(runs[:, side], boundaries)) for side in (0, 1)], 1)


def _get_boundary_regions(edges: np.ndarray, syllables: np.ndarray, nuclei: np.ndarray) -> np.ndarray:
    """The accepted interval of each edge: the consonants between two `nuclei` of a run, or else the edge itself."""
    regions = _to_spans(edges)
    if len(nuclei) > 1:
        next_nucleus = nuclei.mean(1).searchsorted(edges).clip(1, len(nuclei) - 1)
        consonants = np.stack([nuclei[next_nucleus - 1, 1], nuclei[next_nucleus, 0]], 1)
        runs = _find_speech_runs(syllables)
        in_same_run = np.ptp(runs[:, 0].searchsorted(np.column_stack([consonants, edges]), "right"), axis=1) == 0
        start, end = consonants.T
        mask = in_same_run & (start <= edges + _BOUNDARY_EPSILON) & (edges <= end + _BOUNDARY_EPSILON)
        regions[mask] = consonants[mask]
    return regions
