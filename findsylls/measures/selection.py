"""The syllables and time intervals of each table row. A model's syllables and annotated ones take the same route."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from findsylls.annotations.intervals import (
    NO_INTERVALS,
    compute_overlap_seconds,
    compute_union,
    get_durations,
    merge_intervals,
    subtract_intervals,
)
from findsylls.annotations.labels import TierKind
from findsylls.annotations.speakers import (
    Speaker,
    crop_speakers,
    find_overlaps,
    find_turns,
    find_unselected_overlaps,
    match_results_to_speakers,
)
from findsylls.annotations.within import constrain_to_speakers
from findsylls.io.results import Result
from findsylls.io.tiers import Interval, Tier

_ROUNDING_SECONDS = 1e-3


class SyllableSource(NamedTuple):
    """The syllables of one recording, channel or syllable tier."""

    result: Result
    speaker: Speaker  # with an interval for each syllable
    start: float = 0.0  # the measured range is from here to `result.duration`
    vowels: np.ndarray | None = None  # (vowel, 2), if they are annotated
    untranscribed: np.ndarray = NO_INTERVALS  # speech with an unknown syllable count, which is not measured
    tiers: tuple[Tier, ...] = ()  # those that it was read from; none for a model
    overlaps: np.ndarray = NO_INTERVALS  # with other speakers, according to the utterance tiers beside it

    @classmethod
    def from_result(cls, result: Result) -> "SyllableSource":
        intervals = [Interval(start, end, "") for start, _, end in result.times.tolist()]
        name = result.speaker or ""
        return cls(result, Speaker(name, TierKind.SYLLABLES, intervals, name))


class Selection(NamedTuple):
    """The input of one table row: the syllables of `result` and the `vowels` within `intervals`."""

    result: Result
    vowels: np.ndarray | None
    intervals: np.ndarray
    bounds: tuple[float | None, float | None]  # the first start and the last end, before any interval was excluded
    speaker: str | None
    label: str | None
    overlap_time: float


def select_rows(
    sources: Sequence[SyllableSource], speakers: Sequence[Speaker], by_speaker: bool
) -> Iterator[Selection]:
    """The rows of one recording: one for each source, or for each interval of `speakers`, or for each of `speakers`."""
    results, has_interval_rows = [source.result for source in sources], bool(speakers) and not by_speaker
    if speakers:
        row_sources = [sources[index] for index in match_results_to_speakers(results, speakers)]
        results = constrain_to_speakers(results, speakers, tile=not sources[0].tiers)
        speakers = crop_speakers(speakers, results[0])
    else:
        row_sources, speakers = list(sources), [source.speaker for source in sources]
    for source, result, speaker in zip(row_sources, results, speakers, strict=True):
        overlaps = find_overlaps(speaker, speakers)
        if speaker is source.speaker:  # no tier of utterances was selected
            overlaps = compute_union([overlaps, source.overlaps])
        # If an overlap has none of the speaker's syllables, they could not be attributed. It is no pause.
        is_unattributed = compute_overlap_seconds(merge_intervals(result.times[:, ::2]), overlaps) < _ROUNDING_SECONDS
        excluded = compute_union([overlaps[is_unattributed], source.untranscribed])
        overlaps = compute_union([overlaps, find_unselected_overlaps(speaker)])
        vowels = result.vowels if source.vowels is None else source.vowels
        vowels = None if vowels is None else merge_intervals(vowels)
        is_named = by_speaker or len(speakers) > 1
        if has_interval_rows:
            rows: list[tuple[np.ndarray, str | None]] = [
                (np.array([[start, end]]), label) for start, end, label in speaker.intervals
            ]
        elif speaker.kind in (TierKind.UTTERANCES, TierKind.TURNS):
            rows = [(speaker.speech, None)]
        else:
            turns = find_turns(speaker, speakers)
            rows = [(np.array([[source.start, result.duration]]) if turns is None else turns, None)]
            is_named |= turns is not None or not source.tiers  # a channel keeps its name
        for intervals, label in rows:
            yield Selection(
                result,
                vowels,
                subtract_intervals(intervals, excluded),
                (float(intervals[0, 0]), float(intervals[-1, 1])) if len(intervals) else (None, None),
                speaker.name or None if is_named else None,
                label,
                float(get_durations(intervals).sum() - get_durations(subtract_intervals(intervals, overlaps)).sum()),
            )
