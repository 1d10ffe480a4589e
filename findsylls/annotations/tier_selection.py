"""Selection of tiers by name or by level (syllables, phones, words and so on)."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np

from findsylls import InputError
from findsylls.annotations.intervals import compute_overlap_seconds, get_bounds, get_durations, merge_intervals
from findsylls.annotations.labels import LabelType, TierKind, classify_label
from findsylls.io.tiers import Interval, Tier

_LEVEL_NAMES = {
    "syllables": r"syll?align|syl+(s|ables?|abes?)?|silben?|s[ií]labas?|mas",
    "phones": r"phonalign|phon(e|es|s|emes?|etics?)?|phn|seg(s|ments?)?|mau",
    "words": r"tokensalign|words?|wrd|ort(-mau)?|w[oö]rter|(?-i:[Mm]ot)|mots|palabras?",  # MOT is a speaker in CHAT
    "nuclei": r"nucle(us|i)",
    "vowels": r"vowels?",
    "ipa": r"ipa",
    "utterances": r"utt(s|erances?)?|turns?|sentences?|phrases?|ipus?",
}
_PATTERNS = {level: re.compile(rf"(?i)(?<![^\W\d_])({names})(?![^\W\d_])") for level, names in _LEVEL_NAMES.items()}
_LEVEL_KINDS = {
    "syllables": TierKind.SYLLABLES,
    "words": TierKind.WORDS,
    "phones": TierKind.PHONES,
    "vowels": TierKind.PHONES,
    "utterances": TierKind.UTTERANCES,
}
_DIARIZATION_NAME = re.compile(r"(?i)speakers?([\W_]?(ids?|turns?))?|spkr?|.*diari[sz]ation.*")
OUTPUT_TIER_SUFFIX = " (findsylls)"  # appended to the name of an output tier if the annotation already uses that name
POINT_MARGIN_SECONDS = 0.05  # where a point needs a duration, it extends this far on each side


def find_tiers_by_name(tiers: Sequence[Tier], name: str) -> list[Tier]:
    """Interpret `name` as a tier name, or else as a tier number (from 1), or else as a glob pattern."""
    folded = name.casefold()
    matches = (
        [tier for tier in tiers if tier.name == name]
        or [tier for tier in tiers if tier.name.strip().casefold() == folded]
        or [tier for number, tier in enumerate(tiers, 1) if str(number) == name]
        or [tier for tier in tiers if fnmatchcase(tier.name.casefold(), folded)]
    )
    if not matches:
        raise InputError(f"no tier matches {name!r}; the tiers are {format_tier_names(tiers)}.")
    if not any(tier.is_timed for tier in matches):
        raise InputError(
            f"tier {matches[0].name!r} has no times, because it is a symbolic subdivision or is unaligned; "
            "select its parent tier, or make it a time subdivision in ELAN."
        )
    return [tier for tier in matches if tier.is_timed]


def find_tiers_by_level(tiers: Sequence[Tier], level: str) -> list[Tier]:
    """The tiers of all speakers whose names indicate `level`."""
    matches = [tier for tier in tiers if tier.is_timed and _PATTERNS[level].search(tier.name)]
    if level != "syllables":  # a syllable tier may be a point tier of nuclei
        matches = [tier for tier in matches if tier.is_point == (level == "nuclei")]
    # SPPAS writes entire utterances to `Phones`, and their phones to `PhonAlign`.
    return [tier for tier in matches if "align" in tier.name.lower()] or matches


def select_tiers(tiers: Sequence[Tier], level: str, name: str | None = None) -> list[Tier]:
    """The tiers to read `level` from, at most one for each speaker. Raises `InputError` if that is ambiguous."""
    matches = find_tiers_by_level(tiers, level) if name is None else find_tiers_by_name(tiers, name)
    if name is None:
        matches = [tier for tier in matches if not tier.is_point] or matches
        # An output tier is newer than the user's tier of the same name.
        matches = [tier for tier in matches if tier.name.endswith(OUTPUT_TIER_SUFFIX)] or matches
        matches = [tier for tier in matches if _PATTERNS[level].fullmatch(tier.name.strip())] or matches
    matches = [tier for index, tier in enumerate(matches) if tier not in matches[:index]]
    if any(has_tier_conflict(*pair) for pair in combinations(matches, 2)):
        raise InputError(
            f"the {level} tier is ambiguous: {format_tier_names(matches)}; "
            f"choose one by name or number from {format_tier_names(tiers, numbered=True)}."
        )
    return matches


def select_interval_tiers(tiers: Sequence[Tier], names: Sequence[str]) -> list[Tier]:
    """The interval tiers that match any of `names`, in file order."""
    matches = [tier for name in names for tier in find_tiers_by_name(tiers, name)]
    if all(tier.is_point for tier in matches):
        raise InputError(f"{matches[0].name!r} is a point tier; expected an interval tier.")
    return [tier for tier in tiers if not tier.is_point and any(tier is match for match in matches)]


def require_annotation(annotation: Path | None) -> Path:
    if annotation is None:
        raise InputError("no annotation file has the same name.")
    return annotation


def has_tier_conflict(first: Tier, second: Tier) -> bool:
    """Whether two tiers annotate the same speech. The tiers of different speakers overlap only briefly."""
    margin = POINT_MARGIN_SECONDS if first.is_point or second.is_point else 0.0
    speech = [merge_intervals(get_speech_bounds(tier) + [-margin, margin]) for tier in (first, second)]
    shorter, longer = sorted(get_durations(intervals).sum() for intervals in speech)
    # A listener's backchannels may all lie inside the other speaker's turns.
    limit = (shorter if get_speaker(first) == get_speaker(second) else longer) / 2
    return bool(compute_overlap_seconds(*speech).sum() > limit)


def get_speaker(tier: Tier) -> str:
    """A tier's name without its level: "Ana" for `Ana - phones` or `words@Ana`, and "" for `phones`."""
    return strip_level(tier.name)


@cache
def strip_level(name: str) -> str:
    name = name.removesuffix(OUTPUT_TIER_SUFFIX)
    for pattern in _PATTERNS.values():
        name = pattern.sub("", name)
    return name.strip(" -_@:./")


@cache
def get_named_kind(name: str) -> TierKind | None:
    """The kind that a tier's `name` indicates, if any."""
    if _DIARIZATION_NAME.fullmatch(name.strip()):
        return TierKind.TURNS
    return next((kind for level, kind in _LEVEL_KINDS.items() if _PATTERNS[level].search(name)), None)


def get_speech_intervals(tier: Tier, kind: TierKind | None = None) -> list[Interval]:
    """A tier's sorted intervals without non-speech, with stripped labels. All points count, even unlabelled ones.

    `kind` defaults to the one that the tier's name indicates.
    """
    entries = sorted(tier.intervals)
    if not tier.is_point:
        kind = kind or get_named_kind(tier.name) or TierKind.UTTERANCES
        labels = {entry.label for entry in entries}
        speech_labels = {label for label in labels if classify_label(label, kind) != LabelType.NON_SPEECH}
        entries = [entry for entry in entries if entry.end > entry.start and entry.label in speech_labels]
    return [
        entry if (label := entry.label.strip()) == entry.label else entry._replace(label=label) for entry in entries
    ]


def get_speech_bounds(tier: Tier) -> np.ndarray:
    return get_bounds(get_speech_intervals(tier))


def split_intervals(
    intervals: list[Interval], kind: TierKind, label_type: LabelType = LabelType.SPEECH
) -> tuple[list[Interval], list[Interval]]:
    """The `intervals` whose label is of `label_type`, and the others."""
    labels = {interval.label for interval in intervals}
    if not (others := {label for label in labels if classify_label(label, kind) != label_type}):
        return intervals, []
    return [i for i in intervals if i.label not in others], [i for i in intervals if i.label in others]


def format_tier_names(tiers: Sequence[Tier], numbered: bool = False) -> str:
    names = (repr(tier.name) + " (without times)" * (not tier.is_timed) for tier in tiers)
    return ", ".join(f"{number}: " * numbered + name for number, name in enumerate(names, 1)) or "(none)"
