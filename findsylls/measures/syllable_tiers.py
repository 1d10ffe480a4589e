"""Annotated syllable tiers in the form of a model's output, so that both are measured by the same code."""

import logging
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from findsylls import SAMPLE_RATE, InputError
from findsylls.annotations.blanks import describe_suspect_blanks
from findsylls.annotations.intervals import get_bounds, merge_intervals
from findsylls.annotations.labels import TierKind
from findsylls.annotations.phones import Sonority
from findsylls.annotations.speakers import (
    build_speakers,
    find_speaker_tier,
    find_transcribed_overlaps,
    find_unselected_speech,
)
from findsylls.annotations.tier_selection import (
    OUTPUT_TIER_SUFFIX,
    get_speech_intervals,
    select_interval_tiers,
    split_intervals,
)
from findsylls.evaluation.references import AnnotationOptions, classify_phones
from findsylls.io.annotation import read_tiers
from findsylls.io.audio import read_blocks
from findsylls.io.results import Result
from findsylls.io.tiers import Tier
from findsylls.measures.selection import SyllableSource

logger = logging.getLogger("findsylls")


def read_syllable_tiers(file: Path, annotation: Path, options: AnnotationOptions) -> list[SyllableSource]:
    """One source for each tier that matches `options.syllable_tier`. `file` is the recording, or else `annotation`."""
    assert options.syllable_tier is not None
    tiers = read_tiers(annotation, None if file == annotation else file)
    selected = select_interval_tiers(tiers, [options.syllable_tier])
    kinds = {tier.name: TierKind.SYLLABLES for tier in selected}
    speakers = build_speakers(selected, kinds, find_unselected_speech(tiers, selected))
    end = _get_end_time(file, annotation, tiers, selected)
    sources = []
    for tier, speaker, overlaps in zip(selected, speakers, find_transcribed_overlaps(tiers, speakers), strict=True):
        for warning in describe_suspect_blanks(tiers, tier):
            logger.warning(f"{annotation}: {warning}")
        syllables, untranscribed = split_intervals(speaker.intervals, TierKind.SYLLABLES)
        spans = get_bounds(syllables)
        # An annotation can have both the user's tiers and output tiers for a speaker.
        is_output = tier.name.endswith(OUTPUT_TIER_SUFFIX)
        siblings = [other for other in tiers if other.name.endswith(OUTPUT_TIER_SUFFIX) == is_output]
        vowel_tier, vowels = _read_vowels(tiers, siblings, tier, annotation, options)
        nuclei = _find_nuclei(spans, find_speaker_tier(siblings, tier, "nuclei"))
        result = Result(str(file), end, np.column_stack([spans[:, 0], nuclei, spans[:, 1]]), speaker=speaker.name)
        used_tiers = (tier, vowel_tier) if vowel_tier else (tier,)
        excluded = merge_intervals(get_bounds(untranscribed))
        sources.append(SyllableSource(result, speaker, tier.start, vowels, excluded, used_tiers, overlaps))
    return sources


def _get_end_time(file: Path, annotation: Path, tiers: Sequence[Tier], selected: Sequence[Tier]) -> float:
    """An ELAN file states no duration, so that of the recording is used if there is one."""
    if (end := max(tier.end for tier in selected)) < np.inf:
        return end
    if file != annotation:
        return sum(map(len, read_blocks(file))) / SAMPLE_RATE
    logger.warning(f"{annotation}: without its recording, the duration is the end of the last annotation.")
    return max((interval.end for tier in tiers for interval in tier.intervals), default=0.0)


def _read_vowels(
    tiers: list[Tier], siblings: list[Tier], syllables: Tier, annotation: Path, options: AnnotationOptions
) -> tuple[Tier | None, np.ndarray | None]:
    """The speaker's vowel tier, or else their phone tier, and its vowel intervals. Options select the phone tier."""
    needs_phones = options.phone_tier is not None or options.vowels is not None
    if not needs_phones:
        edited = [tier for tier in tiers if not tier.unedited]
        vowels = find_speaker_tier(siblings, syllables, "vowels") or find_speaker_tier(edited, syllables, "vowels")
        if vowels and (intervals := get_speech_intervals(vowels, TierKind.PHONES)):
            return vowels, get_bounds(intervals)
    tier = find_speaker_tier(tiers, syllables, "phones", options.phone_tier)
    if tier is None:
        if needs_phones:
            raise InputError(f"--phone-tier and --vowels need a phone tier of the speaker of {syllables.name!r}.")
        return None, None
    phones = split_intervals(get_speech_intervals(tier, TierKind.PHONES), TierKind.PHONES)[0]
    classes, _ = classify_phones(phones, tier.name, options.get_vowels(annotation))
    return tier, get_bounds(list(compress(phones, map(Sonority.NUCLEUS.__eq__, classes))))


def _find_nuclei(spans: np.ndarray, points: Tier | None) -> np.ndarray:
    """The point in each syllable that has exactly one, and the midpoint of the others."""
    times = get_bounds(sorted(points.intervals) if points else [])[:, 0]
    first, last = times.searchsorted(spans.T)
    return np.where(last - first == 1, np.append(times, 0)[first], spans.mean(1))
