"""Duration-based rhythm measures. docs/measures.md has their definitions and sources."""

from typing import NamedTuple

import numpy as np

from findsylls.annotations.intervals import (
    NO_INTERVALS,
    compute_overlap_seconds,
    get_durations,
    intersect_intervals,
    merge_intervals,
)
from findsylls.measures.rate import TimeIntervals, split_at_pauses

_MAX_GAP_SECONDS = 1e-3  # intervals this close are adjacent
# Manual labels leave a few syllables without a vowel. A larger fraction indicates an uncorrected vowel tier.
_MAX_VOWELLESS_FRACTION = 0.15


class Rhythm(NamedTuple):
    """A measure is `None` if there are fewer than two intervals, or if it needs vowels and they are missing."""

    npvi_syllables: float | None
    varco_syllables: float | None
    npvi_vowels: float | None
    varco_vowels: float | None
    percent_v: float | None
    delta_c: float | None  # seconds


def measure_rhythm(
    times: np.ndarray, vowels: np.ndarray | None, intervals: TimeIntervals, min_pause: float = 0.3
) -> Rhythm:
    """Measure (syllable, 3) `times` and the parts of the sorted, disjoint `vowels` that lie in those syllables.

    Silence is excluded from all durations, and nPVI compares no pair across a pause of `min_pause` seconds.
    """
    vowels = NO_INTERVALS if vowels is None else vowels
    syllabic, vocalic, consonantal, vowelless_count = [], [], [], 0
    for spans in (run for interval in intervals for run in split_at_pauses(times, interval, min_pause)):
        syllabic.append(get_durations(spans))
        # Adjacent vowels form one vocalic interval, and a coda and the next onset one consonantal interval.
        speech = merge_intervals(spans, _MAX_GAP_SECONDS)
        nearby = vowels[vowels[:, 1].searchsorted(speech[0, 0]) : vowels[:, 0].searchsorted(speech[-1, 1])]
        run_vowels = intersect_intervals(speech, merge_intervals(nearby, _MAX_GAP_SECONDS))
        run_vowels = run_vowels[get_durations(run_vowels) > _MAX_GAP_SECONDS]
        vowelless_count += int((compute_overlap_seconds(run_vowels, spans) <= _MAX_GAP_SECONDS).sum())
        vocalic.append(get_durations(run_vowels))
        edges = np.sort(np.concatenate([speech, run_vowels]), axis=None)
        remainder = get_durations(edges.reshape(-1, 2))
        consonantal.append(remainder[remainder > _MAX_GAP_SECONDS])
    syllable_measures = _compute_npvi(syllabic), _compute_varco(syllabic)
    if not syllabic or vowelless_count > _MAX_VOWELLESS_FRACTION * sum(map(len, syllabic)):
        return Rhythm(*syllable_measures, None, None, None, None)
    vowel_seconds, consonants = np.concatenate(vocalic).sum(), np.concatenate(consonantal)
    percent_v = float(100 * vowel_seconds / (vowel_seconds + consonants.sum()))
    delta_c = float(consonants.std(ddof=1)) if len(consonants) > 1 else None
    return Rhythm(*syllable_measures, _compute_npvi(vocalic), _compute_varco(vocalic), percent_v, delta_c)


def _compute_npvi(durations_by_run: list[np.ndarray]) -> float | None:
    contrasts = [2 * np.abs(np.diff(run)) / np.maximum(run[1:] + run[:-1], 1e-9) for run in durations_by_run]
    return float(100 * np.concatenate(contrasts).mean()) if sum(map(len, contrasts)) else None


def _compute_varco(durations_by_run: list[np.ndarray]) -> float | None:
    durations = np.concatenate([np.zeros(0), *durations_by_run])
    return float(100 * durations.std(ddof=1) / durations.mean()) if len(durations) > 1 and durations.any() else None
