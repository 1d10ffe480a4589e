"""From tiers to speakers: their names, their tiers at each level, their intervals, and their overlaps.

Segmentation, measurement and scoring all use these functions.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from findsylls import InputError
from findsylls.annotations.intervals import (
    NO_INTERVALS,
    compute_overlap_seconds,
    compute_union,
    get_bounds,
    get_durations,
    intersect_intervals,
    merge_intervals,
)
from findsylls.annotations.labels import LabelType, TierKind
from findsylls.annotations.tier_kinds import detect_tier_kinds
from findsylls.annotations.tier_selection import (
    find_tiers_by_level,
    format_tier_names,
    get_named_kind,
    get_speaker,
    get_speech_bounds,
    get_speech_intervals,
    has_tier_conflict,
    require_annotation,
    select_interval_tiers,
    select_tiers,
    split_intervals,
    strip_level,
)
from findsylls.io.annotation import read_tiers
from findsylls.io.results import Result
from findsylls.io.tiers import Interval, Tier

ROUNDING_SECONDS = 1e-6
_MIN_OVERLAP_SECONDS = 1e-3  # ELAN rounds times to milliseconds


class Speaker(NamedTuple):
    """One speaker's labelled intervals: an entire tier, or those with one label in a tier of turns."""

    name: str  # unique in its file
    kind: TierKind
    intervals: list[Interval]
    tier_name: str = ""
    unselected_speech: np.ndarray = NO_INTERVALS  # of the file's speakers whose tiers were not selected

    @property
    def speech(self) -> np.ndarray:
        return merge_intervals(get_bounds(self.intervals), ROUNDING_SECONDS)

    @property
    def identity(self) -> str:
        """The name that this speaker's tiers share across levels; empty for a tier such as `words`."""
        return strip_level(self.name if self.kind == TierKind.TURNS else self.tier_name)


class SpeakerTiers(NamedTuple):
    """One speaker's tiers."""

    spans: Tier | None = None  # syllables, or words when scoring words
    phones: Tier | None = None
    points: Tier | None = None  # nuclei
    words: Tier | None = None


def get_speaker_names(tiers: Sequence[Tier]) -> list[str]:
    """A unique name for each tier: its speaker, or else the tier name, or else that with the tier's number."""
    for names in ([get_speaker(tier) for tier in tiers], [tier.name for tier in tiers]):
        if all(names) and len(set(names)) == len(names):
            return names
    return [f"{tier.name} {number}".strip() for number, tier in enumerate(tiers, 1)]


def read_speakers(
    annotations: Mapping[Path, Path | None],
    tier_names: Sequence[str],
    errors: list[str],
    tier_kind: TierKind | None = None,
    expects_speakers: bool = False,
) -> dict[str, list[Speaker]]:
    """The speakers of the tiers `tier_names`, by recording. The message of each failure is appended to `errors`.

    Args:
        annotations: the annotation of each recording, or `None` if it has none.
        tier_kind, expects_speakers: see `detect_tier_kinds`.
    """
    files = {}
    for recording, annotation in annotations.items():
        try:
            tiers = read_tiers(require_annotation(annotation), recording)
            selected = select_interval_tiers(tiers, tier_names)
            # In output of `segment`, a pattern such as "tx@*" also matches the tiers that were made for "tx@A".
            output_names = {f"{tier.name} - {level}" for tier in selected for level in ("syllables", "vowels", "ipa")}
            selected = [tier for tier in selected if tier.name not in output_names]
            if not tier_kind and (phones := [t for t in selected if get_named_kind(t.name) == TierKind.PHONES]):
                raise InputError(
                    f"{phones[0].name!r} is a phone tier; expected words, utterances or turns (see --tier-kind)."
                )
            files[str(recording)] = selected, find_unselected_speech(tiers, selected)
        except InputError as error:
            errors.append(str(error) if str(error).startswith(str(recording)) else f"{recording}: {error}")
    kinds = detect_tier_kinds([selected for selected, _ in files.values()], tier_kind, expects_speakers)
    return {file: build_speakers(selected, kinds, unselected) for file, (selected, unselected) in files.items()}


def build_speakers(tiers: Sequence[Tier], kinds: Mapping[str, TierKind], unselected: np.ndarray) -> list[Speaker]:
    """A speaker for each of the selected `tiers`, or for each label of those that are turns."""
    speakers, turns = [], defaultdict(list)
    for tier, name in zip(tiers, get_speaker_names(tiers), strict=True):
        kind = kinds[tier.name]
        intervals = split_intervals(get_speech_intervals(tier, kind), kind, LabelType.OTHER_SPEAKER)[1]
        if kind == TierKind.TURNS and intervals:
            for interval in intervals:
                turns[interval.label].append(interval)
        else:
            speakers.append(Speaker(name, kind, intervals, tier.name, unselected))
    return speakers + [Speaker(name, TierKind.TURNS, sorted(turns[name]), "", unselected) for name in turns]


def find_unselected_speech(tiers: Sequence[Tier], selected: Sequence[Tier]) -> np.ndarray:
    """The speech of the speakers without a tier in `selected`: their tiers, and labels such as `<IVER>`."""
    names, speech = {get_speaker(tier) for tier in selected} | {""}, []
    for tier in tiers:
        if tier.is_point or not (kind := get_named_kind(tier.name)) or kind == TierKind.TURNS:
            continue
        if get_speaker(tier) in names:
            speech.append(get_bounds(split_intervals(tier.intervals, kind, LabelType.OTHER_SPEAKER)[0]))
            continue
        # A tier such as "target words" only looks like another speaker's: it lies within the selected speech.
        bounds, selected_speech = get_speech_bounds(tier), compute_union(map(get_speech_bounds, selected))
        # A second named tier of utterances is another speaker's, even if it holds only back-channels.
        is_second_transcript = kind == TierKind.UTTERANCES and all(map(get_speaker, selected))
        overlap_seconds = compute_overlap_seconds(selected_speech, bounds).sum()
        if is_second_transcript or overlap_seconds <= get_durations(bounds).sum() / 2:
            speech.append(bounds)
    return compute_union(speech)


def crop_speakers(speakers: Sequence[Speaker], result: Result) -> list[Speaker]:
    """If `result` is a segment of its file, clip the intervals to it and count their times from its offset."""
    if (offset := result.offset) is None:
        return list(speakers)

    def shift_times(bounds: np.ndarray) -> np.ndarray:
        return (bounds - offset).clip(0.0, result.duration).round(6)

    cropped = []
    for speaker in speakers:
        rows = zip(shift_times(get_bounds(speaker.intervals)).tolist(), speaker.intervals, strict=True)
        intervals = [Interval(start, end, interval.label) for (start, end), interval in rows if end > start]
        unselected = shift_times(speaker.unselected_speech)
        cropped.append(
            speaker._replace(intervals=intervals, unselected_speech=unselected[get_durations(unselected) > 0])
        )
    return cropped


def match_results_to_speakers(results: Sequence[Result], speakers: Sequence[Speaker]) -> list[int]:
    """The index of each speaker's result: the one with the same name, or else the only one, or else by position."""
    indices = {strip_level(result.speaker or ""): index for index, result in enumerate(results)}
    is_named = [bool(speaker.identity) and speaker.identity in indices for speaker in speakers]
    if all(is_named) and len(indices) == len(results):
        return [indices[speaker.identity] for speaker in speakers]
    if len(results) == 1 and not any(is_named):
        return [0] * len(speakers)
    # The order of a tier's labels is that of their first turns, which says nothing about their channels.
    if len(results) == len(speakers) and not any(is_named) and speakers[0].kind != TierKind.TURNS:
        return list(range(len(results)))
    expected, actual = [result.speaker for result in results], [speaker.name for speaker in speakers]
    raise InputError(f"expected one tier for each of {len(results)} speakers {expected}, got {actual}.")


def are_different_speakers(first: Speaker, second: Speaker) -> bool:
    """False for two levels of the same speech, such as `words` and `Ana - turns`."""
    if first.identity and second.identity and first.identity != second.identity:
        return True
    return first.name != second.name and first.tier_name == second.tier_name


def find_other_speech(speaker: Speaker, speakers: Sequence[Speaker]) -> np.ndarray:
    return compute_union(get_bounds(other.intervals) for other in speakers if are_different_speakers(speaker, other))


def find_overlaps(speaker: Speaker, speakers: Sequence[Speaker]) -> np.ndarray:
    """The intervals in which both `speaker` and another one of `speakers` speak."""
    return _intersect_speech(speaker, find_other_speech(speaker, speakers))


def find_unselected_overlaps(speaker: Speaker) -> np.ndarray:
    """The intervals in which both `speaker` and a speaker whose tier was not selected speak."""
    return _intersect_speech(speaker, speaker.unselected_speech)


def _intersect_speech(speaker: Speaker, intervals: np.ndarray) -> np.ndarray:
    overlaps = intersect_intervals(intervals, speaker.speech)
    return overlaps[get_durations(overlaps) > _MIN_OVERLAP_SECONDS]


def find_transcribed_overlaps(tiers: Sequence[Tier], speakers: Sequence[Speaker]) -> list[np.ndarray]:
    """For each of `speakers`, the overlaps with the others according to their utterance tiers among `tiers`."""
    transcripts = []
    for speaker in speakers:
        own_tiers = (tier for tier in tiers if not tier.is_point and get_speaker(tier) == speaker.identity)
        utterance_tiers = (tier for tier in own_tiers if get_named_kind(tier.name) in (None, TierKind.UTTERANCES))
        transcripts.append(speaker._replace(intervals=[i for t in utterance_tiers for i in get_speech_intervals(t)]))
    return [find_overlaps(transcript, transcripts) for transcript in transcripts]


def find_turns(speaker: Speaker, speakers: Sequence[Speaker]) -> np.ndarray | None:
    """Join a speaker's words or syllables across each gap in which nobody else speaks; `None` if nobody ever does."""
    other_speech = compute_union([find_other_speech(speaker, speakers), speaker.unselected_speech])
    if not len(other_speech):
        return None
    runs = speaker.speech
    gaps = runs.ravel()[1:-1].reshape(-1, 2)
    is_pause = compute_overlap_seconds(other_speech, gaps) <= _MIN_OVERLAP_SECONDS
    return compute_union([runs, gaps[is_pause]], ROUNDING_SECONDS)


def group_tiers_by_speaker(
    tiers: Sequence[Tier], names: Mapping[str, str | None], span_level: str = "syllables"
) -> tuple[list[SpeakerTiers], list[Tier]]:
    """The tiers of each speaker to read, and the tiers of the excluded speakers.

    Args:
        names: the user's tier name for each level, if any. Naming one speaker's tier excludes the other speakers.
        span_level: "syllables" or "words".
    """
    speech_tiers = [
        tier for level in ("syllables", "phones", "words", "utterances") for tier in find_tiers_by_level(tiers, level)
    ]
    named = {
        level: select_tiers(tiers, level, names[level]) for level in (span_level, "phones", "words") if names[level]
    }
    named_speakers = {get_speaker(tier) for level_tiers in named.values() for tier in level_tiers}
    has_named_speaker = any(get_speaker(tier) in named_speakers for tier in speech_tiers)
    included = [tier for tier in tiers if not has_named_speaker or get_speaker(tier) in named_speakers | {""}]

    def select_level(level: str) -> list[Tier]:
        return named.get(level) or select_tiers(included, level)

    spans, phones, points = select_level(span_level), select_level("phones"), []
    if span_level == "words" and not spans:
        raise InputError(f"no word tier among {format_tier_names(tiers)}; name it with --word-tier.")
    if spans and spans[0].is_point:
        points, spans = spans, []
    elif not phones:
        points = select_level("nuclei")
    if not (anchors := max(spans, phones, points, key=len)):
        raise InputError(
            f"no syllable or phone tier among {format_tier_names(tiers)}; "
            "name one with --syllable-tier or --phone-tier."
        )
    derives_syllables = phones and not (
        spans and all(get_speech_intervals(tier, TierKind(span_level)) for tier in spans)
    )
    levels = (spans, phones, points, select_level("words") if derives_syllables else [])
    speakers = [SpeakerTiers(*(_match_tier(anchor, level, len(anchors) > 1) for level in levels)) for anchor in anchors]

    read_speakers = {get_speaker(tier) for speaker in speakers for tier in speaker if tier} | {""}
    others = [tier for tier in speech_tiers if get_speaker(tier) not in read_speakers or tier.name == anchors[0].name]
    return speakers, [tier for tier in others if not any(has_tier_conflict(tier, anchor) for anchor in anchors)]


def find_speaker_tier(tiers: Sequence[Tier], anchor: Tier, level: str, name: str | None = None) -> Tier | None:
    """The tier at `level` that belongs to the same speaker as `anchor`."""
    candidates = [tier for tier in tiers if name or get_speaker(tier) in (get_speaker(anchor), "")]
    return _match_tier(anchor, select_tiers(candidates, level, name), False)


def _match_tier(anchor: Tier, candidates: list[Tier], has_several_speakers: bool) -> Tier | None:
    """The candidate with the speaker name of `anchor`. The greatest overlap in time breaks a tie."""
    if any(anchor is tier for tier in candidates):
        return anchor
    if len(candidates) > 1 or has_several_speakers:
        compatible = [tier for tier in candidates if get_speaker(tier) in (get_speaker(anchor), "")]
        candidates = [tier for tier in compatible if get_speaker(tier)] or compatible
    if len(candidates) < 2:
        return next(iter(candidates), None)
    speech = merge_intervals(get_speech_bounds(anchor))
    return max(candidates, key=lambda tier: compute_overlap_seconds(speech, get_speech_bounds(tier)).sum())


def get_time_range(tiers: Sequence[Tier]) -> tuple[float, float]:
    """The range that all `tiers` cover. ELAN tiers are unbounded, so theirs ends with the last interval."""
    start, end = max(tier.start for tier in tiers), min(tier.end for tier in tiers)
    if end == np.inf:
        end = max((interval.end for tier in tiers for interval in tier.intervals), default=start)
    return start, end
