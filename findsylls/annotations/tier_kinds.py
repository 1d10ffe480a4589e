"""Detection of the kind of the tiers that `--within` and `--tier` select, once for all files of a run."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from findsylls import InputError
from findsylls.annotations.intervals import get_bounds, get_durations
from findsylls.annotations.labels import LabelType, TierKind, classify_label
from findsylls.annotations.tier_selection import get_named_kind, get_speaker, get_speech_intervals
from findsylls.io.tiers import Tier

SELECTABLE_KINDS = (TierKind.WORDS, TierKind.UTTERANCES, TierKind.TURNS)
_DESCRIPTIONS = {TierKind.TURNS: "turns, with a speaker for each label"}
_NAME = re.compile(r"[^\s?!,]+( [^\s?!,]+){0,2}(?<!\.)")
_SPEAKER_ID = re.compile(r"(?i)(speaker|spkr?)[\W_]*\w{1,3}")
_MAX_SPEAKERS = 20
_MAX_MEDIAN_WORD_SECONDS = 0.8
_MAX_LISTED = 12

logger = logging.getLogger("findsylls")


def parse_tier_kind(name: str | None, tier_names: Sequence[str], tier_option: str) -> TierKind | None:
    """Validate the user's `--tier-kind`, which describes the tiers that `tier_option` selects."""
    if name is None:
        return None
    if name not in SELECTABLE_KINDS:
        raise InputError(f"tier_kind={name!r} is unknown; expected one of {', '.join(SELECTABLE_KINDS)}.")
    if not tier_names:
        raise InputError(f"--tier-kind needs {tier_option}.")
    return TierKind(name)


def detect_tier_kinds(
    files: Collection[Sequence[Tier]], override: TierKind | None = None, expects_speakers: bool = False
) -> dict[str, TierKind]:
    """The kind of each tier name in `files`, which have each file's selected tiers. The decision is logged.

    Where a name does not determine the kind, the labels and durations of all such tiers together do.

    Args:
        expects_speakers: whether the user asked for speakers, which makes recurring labels more likely to be names.
    """
    groups: dict[TierKind | None, list[Sequence[Tier]]] = defaultdict(list)
    for tiers in files:
        by_kind = defaultdict(list)
        for tier in tiers:
            by_kind[override or get_named_kind(tier.name)].append(tier)
        for named_kind, members in by_kind.items():
            groups[named_kind].append(members)
    kinds: dict[str, TierKind] = {}
    for named_kind, group in groups.items():
        tiers = [tier for members in group for tier in members]
        kind = override or _detect_kind(group, named_kind, expects_speakers)
        kinds |= {tier.name: kind for tier in tiers}
        hint = "" if override else " (--tier-kind overrides this)"
        logger.info(f"tiers read as {_DESCRIPTIONS.get(kind, kind)}{hint}: {_format_list([t.name for t in tiers])}")
        log_non_speech_labels({interval.label for tier in tiers for interval in tier.intervals}, kind)
    return kinds


def log_non_speech_labels(labels: set[str], kind: TierKind) -> None:
    excluded = (LabelType.NON_SPEECH, LabelType.OTHER_SPEAKER)
    if non_speech := sorted(label for label in labels if label.strip() and classify_label(label, kind) in excluded):
        logger.info(f"labels that are not read as {kind}: {_format_list(non_speech)}")


def _format_list(values: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(values))
    remainder = f" and {len(distinct) - _MAX_LISTED} more" if len(distinct) > _MAX_LISTED else ""
    return ", ".join(map(repr, distinct[:_MAX_LISTED])) + remainder


def _detect_kind(files: list[Sequence[Tier]], named_kind: TierKind | None, expects_speakers: bool) -> TierKind:
    if named_kind not in (None, TierKind.UTTERANCES):
        return named_kind
    tiers = [tier for members in files for tier in members]
    by_tier = [get_speech_intervals(tier, TierKind.UTTERANCES) for tier in tiers]
    if not (intervals := [interval for tier_intervals in by_tier for interval in tier_intervals]):
        return TierKind.UTTERANCES
    labels = [interval.label for interval in intervals]
    are_words = bool(
        named_kind is None
        and np.mean([" " not in label for label in labels]) > 0.9
        and (len(set(labels)) > 1 or len(labels) == 1)
        and np.median(get_durations(get_bounds(intervals))) < _MAX_MEDIAN_WORD_SECONDS
    )
    # Several tiers in a file, or a name such as "Ana - turns", mean that the tiers are the speakers.
    if len(tiers) == len(files) and not (named_kind and any(map(get_speaker, tiers))):
        is_expected = expects_speakers or all("turn" in tier.name.lower() for tier in tiers)
        label_lists = [[interval.label for interval in tier_intervals] for tier_intervals in by_tier]
        if (is_expected or named_kind is None) and _are_speaker_names(label_lists, is_expected, are_words):
            return TierKind.TURNS
    return TierKind.WORDS if are_words else TierKind.UTTERANCES


def _are_speaker_names(label_lists: list[list[str]], is_expected: bool, are_words: bool) -> bool:
    """`label_lists` has each file's labels. `are_words` says that the intervals could also be words."""
    distinct = set().union(*label_lists)
    if all(map(_SPEAKER_ID.fullmatch, distinct)):
        return True
    sizes = [(len(set(labels)), len(labels)) for labels in label_lists]
    if not all(map(_NAME.fullmatch, distinct)) or max(sizes)[0] > _MAX_SPEAKERS:
        return False
    is_capitalized = not any(token.isalpha() and token.islower() for label in distinct for token in label.split())
    has_recurrence = any(1 < distinct_count < count for distinct_count, count in sizes)
    if are_words:
        return is_capitalized and has_recurrence and all(size <= max(4, count / 2) for size, count in sizes)
    if has_recurrence:
        return is_capitalized or is_expected
    return is_expected and is_capitalized and all(map(str.isalnum, distinct))
