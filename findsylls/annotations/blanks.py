"""Blank intervals of a syllable tier that may be syllables. Praat leaves one half of a split interval blank."""

from collections.abc import Sequence

import numpy as np

from findsylls.annotations.intervals import (
    NO_INTERVALS,
    compute_overlap_seconds,
    compute_union,
    get_bounds,
    get_durations,
)
from findsylls.annotations.tier_selection import find_tiers_by_level, get_speaker, get_speech_bounds
from findsylls.io.tiers import Tier

_MAX_SYLLABLE_SECONDS = 1.0
_EPSILON_SECONDS = 1e-3


def describe_suspect_blanks(tiers: Sequence[Tier], syllables: Tier) -> list[str]:
    """A warning with the times of the suspect blanks in `syllables`, which is one of `tiers`; or an empty list."""
    if not len(blanks := find_suspect_blanks(tiers, syllables)):
        return []
    times = ", ".join(f"{start:.3f} to {end:.3f} s" for start, end in blanks.tolist())
    return [f"tier {syllables.name!r} has blank intervals that may be syllables; label them to count them: {times}"]


def find_suspect_blanks(tiers: Sequence[Tier], syllables: Tier) -> np.ndarray:
    """The short blank intervals that are unlike a pause.

    Such an interval precedes another blank one, contains a nucleus or part of a vowel, lies inside a word, or has an
    edge that was placed by hand in output of `segment`.
    """
    if syllables.unedited:
        return NO_INTERVALS
    blanks = get_bounds(sorted(interval for interval in syllables.intervals if not interval.label.strip()))
    siblings = [tier for tier in tiers if get_speaker(tier) == get_speaker(syllables)]
    nuclei, vowels, words = (find_tiers_by_level(siblings, level) for level in ("nuclei", "vowels", "words"))

    # In ELAN, whose tiers are unbounded, a pause is no annotation at all.
    mask = np.isin(blanks[:, 1], blanks[:, 0]) | (syllables.end == np.inf)
    cores = [get_speech_bounds(tier) + [-_EPSILON_SECONDS, _EPSILON_SECONDS] for tier in nuclei]
    mask |= (
        compute_overlap_seconds(compute_union(cores + list(map(get_speech_bounds, vowels))), blanks) > _EPSILON_SECONDS
    )
    for bounds in map(get_speech_bounds, words):
        word_ends = np.append(bounds[:, 1], -np.inf)[bounds[:, 0].searchsorted(blanks[:, 0] + 1e-6) - 1]
        mask |= blanks[:, 1] <= word_ends + 1e-6
    if nuclei:  # `segment` rounds its times to 0.1 ms, unless it copies them from another tier
        others = [get_bounds(tier.intervals) for tier in tiers if tier is not syllables]
        copied = np.concatenate([*others, [[syllables.start, syllables.end]]])
        mask |= ((np.abs(blanks - blanks.round(4)) > 1e-8) & ~np.isin(blanks, copied)).any(1)
    durations = get_durations(blanks)
    return blanks[mask & (durations > _EPSILON_SECONDS) & (durations < _MAX_SYLLABLE_SECONDS)]
