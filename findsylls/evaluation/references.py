"""Reference annotations: the syllables, nuclei and phones of a recording, and which intervals are annotated."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from findsylls import InputError
from findsylls.annotations.blanks import describe_suspect_blanks
from findsylls.annotations.intervals import (
    NO_INTERVALS,
    compute_overlap_seconds,
    compute_union,
    contains_times,
    find_gaps,
    get_bounds,
    get_durations,
    merge_intervals,
)
from findsylls.annotations.labels import TierKind
from findsylls.annotations.onsets import derive_syllables
from findsylls.annotations.phones import Alphabet, Sonority, classify_sonority, detect_alphabet
from findsylls.annotations.speakers import SpeakerTiers, get_time_range, group_tiers_by_speaker
from findsylls.annotations.tier_selection import (
    OUTPUT_TIER_SUFFIX,
    POINT_MARGIN_SECONDS,
    find_tiers_by_level,
    get_speaker,
    get_speech_bounds,
    get_speech_intervals,
    split_intervals,
)
from findsylls.io.annotation import read_tiers
from findsylls.io.text import read_text
from findsylls.io.tiers import Interval, Tier

MAX_PAUSE_SECONDS = 6.0  # a longer gap without any label counts as unannotated
_MAX_OVERLAP_SECONDS = 0.02  # a syllable that overlaps other speech or an unannotated interval by more is skipped
PATH_SPEAKERS: dict[str, Callable[[Path], str]] = {
    "prefix": lambda path: re.split("[-_]", path.stem)[0],
    "directory": lambda path: str(path.absolute().parent),
    "file": lambda path: str(path.absolute()),
}


class Reference(NamedTuple):
    """One recording's annotation, without pauses. A missing level is `None`."""

    start: float  # the annotated range, in seconds
    end: float
    syllables: list[Interval] | None = None
    nuclei: list[Interval] | None = None
    phones: Sequence[Interval] = ()
    classes: Sequence[Sonority] = ()  # one for each phone
    skipped: np.ndarray = NO_INTERVALS  # unannotated intervals in the range, excluded from scoring and training
    speaker: str = ""  # empty if it is unknown, or if there are several
    tiers: tuple[str, ...] = ()  # the names of the tiers that were read
    warnings: tuple[str, ...] = ()
    turns: tuple[tuple[str, np.ndarray], ...] = ()  # if `speaker` is empty: each speaker's name and disjoint intervals

    def to(self, *_: object, **__: object) -> "Reference":
        """A no-op, so that Lightning's batch transfer does not search every interval for tensors."""
        return self

    def is_annotated(self, times: np.ndarray) -> np.ndarray:
        """A mask of the (syllable, 3) `times` whose nucleus is in an annotated interval."""
        in_range = (times[:, 1] >= self.start - 1e-3) & (times[:, 1] <= self.end + 1e-3)
        return in_range & ~contains_times(self.skipped, times[:, 1]) if len(self.skipped) else in_range

    def crop(self, start: float, end: float) -> "Reference":
        """The range from `start` to `end` seconds, with the intervals whose midpoint lies in it."""
        start, end = max(start, self.start), min(end, self.end)
        skipped = self.skipped.clip(start, end)
        cropped = _filter_intervals(self, lambda midpoints: (start <= midpoints) & (midpoints < end))
        return cropped._replace(start=start, end=end, skipped=skipped[get_durations(skipped) > 0])

    def exclude(self, intervals: np.ndarray) -> "Reference":
        """Add `intervals` to `skipped`, and remove the syllables, nuclei and phones whose midpoint lies in them."""
        skipped = compute_union([self.skipped, intervals])
        return _filter_intervals(self, lambda midpoints: ~contains_times(skipped, midpoints))._replace(skipped=skipped)

    @property
    def skipped_seconds(self) -> float:
        return float(get_durations(self.skipped).sum())

    @property
    def seconds(self) -> float:
        """The annotated duration."""
        return self.end - self.start - self.skipped_seconds


@dataclass(frozen=True)
class AnnotationOptions:
    """Options for reading annotations.

    Attributes:
        syllable_tier, phone_tier, word_tier: a tier's name, number or pattern, for files in which the standard names
            are absent or ambiguous. If it selects one of several speakers, the other speakers' turns are skipped.
        vowels: the phone labels that are nuclei. By default they are read from a `vowels.txt` in the annotation's
            directory, or else detected.
        words: if true, score words instead of syllables.
        speakers: the source of each file's speaker, for scores across speakers: "prefix" (its name up to the first
            `-` or `_`), "directory", "file", or the name of a column of the input. By default it is a column such as
            `speaker`, or else the tier names.
        reviewed: if true, output of `segment` is a reference to its end. Otherwise only up to its last edit.
    """

    syllable_tier: str | None = None
    phone_tier: str | None = None
    word_tier: str | None = None
    vowels: Collection[str] | None = None
    words: bool = False
    reviewed: bool = False
    speakers: str | None = None
    _vowel_cache: dict[tuple[str, ...], frozenset[str] | None] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        if self.words and self.syllable_tier is not None:
            raise InputError("Cannot use --syllable-tier with --words; name the tier with --word-tier.")

    def get_vowels(self, annotation: Path) -> Collection[str] | None:
        if self.vowels is not None:
            return self.vowels
        directory = annotation.parts[:-1]
        if directory not in self._vowel_cache:
            file = annotation.with_name("vowels.txt")
            self._vowel_cache[directory] = frozenset(split_labels(read_text(file))) if file.is_file() else None
        return self._vowel_cache[directory]

    def select_tiers(self, tiers: Sequence[Tier]) -> tuple[list[SpeakerTiers], list[Tier]]:
        """`group_tiers_by_speaker` with these options."""
        names = {"syllables": self.syllable_tier, "phones": self.phone_tier, "words": self.word_tier}
        return group_tiers_by_speaker(tiers, names, "words" if self.words else "syllables")


def split_labels(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text)


def read_reference(path: str | Path, annotation_options: AnnotationOptions | None = None) -> Reference:
    """Read every level that can be scored from a TextGrid, an ELAN file or a TIMIT `.PHN` file.

    If there are only phones, syllables are derived by maximal onset. The tiers of several speakers are merged.
    Speakers come from the tier names or from `annotation_options.speakers`; `_replace(speaker=...)` overrides both.
    """
    path = Path(path)
    return build_reference(path, read_tiers(path), annotation_options or AnnotationOptions())


def build_reference(
    path: Path, tiers: list[Tier], annotation_options: AnnotationOptions, alphabet: Alphabet | None = None
) -> Reference:
    """`alphabet` overrides detection, which is unreliable for a file with few phones."""
    edited = drop_unedited_tiers(tiers)
    if annotation_options.syllable_tier is None and find_tiers_by_level(edited, "syllables"):
        tiers = edited
    try:
        speakers, excluded_tiers = annotation_options.select_tiers(tiers)
        vowels = annotation_options.get_vowels(path)
        span_kind = TierKind.WORDS if annotation_options.words else TierKind.SYLLABLES
        references = [_build_speaker_reference(speaker, span_kind, vowels, alphabet) for speaker in speakers]
        reference = _merge_references(references, _find_skipped_intervals(references, speakers, excluded_tiers))
        if not annotation_options.words:
            _check_nucleus_count(reference)
            if find_tiers_by_level(tiers, "nuclei") or find_tiers_by_level(tiers, "vowels"):  # as `segment` writes
                spans = [speaker.spans for speaker in speakers if speaker.spans]
                blanks = (warning for tier in spans for warning in describe_suspect_blanks(tiers, tier))
                reference = reference._replace(warnings=(*reference.warnings, *blanks))
        if not annotation_options.reviewed:
            reference = _crop_to_last_edit(reference, tiers)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    get_path_speaker = PATH_SPEAKERS.get(annotation_options.speakers or "")
    return reference._replace(speaker=get_path_speaker(path)) if get_path_speaker else reference


def drop_unedited_tiers(tiers: Sequence[Tier]) -> list[Tier]:
    """Remove unedited output of `segment`, except the other speakers' in an output that has corrections.

    Without their tiers, their speech would count as a pause.
    """
    edited = [tier for tier in tiers if not tier.unedited]
    syllable_tiers = find_tiers_by_level(edited, "syllables")
    # A corrected TextGrid of an earlier release has no `edited_until`, but each of its speakers has nuclei.
    output_speakers = set(map(get_speaker, find_tiers_by_level(edited, "nuclei"))) - {""}
    has_suffix = {
        tier.name.endswith(OUTPUT_TIER_SUFFIX)
        for tier in syllable_tiers
        if tier.edited_until is not None or get_speaker(tier) in output_speakers
    }
    edited_speakers = {"", *map(get_speaker, syllable_tiers)}
    return [
        tier
        for tier in tiers
        if not tier.unedited
        or (get_speaker(tier) not in edited_speakers and tier.name.endswith(OUTPUT_TIER_SUFFIX) in has_suffix)
    ]


def classify_phones(
    phones: Sequence[Interval], tier_name: str, vowels: Collection[str] | None, alphabet: Alphabet | None = None
) -> tuple[list[Sonority], Alphabet]:
    """The class of each of a tier's `phones`, and their alphabet. Raises `InputError` if none is a vowel."""
    labels = [phone.label for phone in phones]
    alphabet = alphabet or detect_alphabet(set(labels))
    classes = classify_sonority(labels, alphabet, vowels)
    if phones and Sonority.NUCLEUS not in classes:
        examples = " ".join(sorted(set(labels))[:20])
        raise InputError(f"no vowel in tier {tier_name!r} (labels: {examples}). List the vowels with --vowels.")
    return classes, alphabet


def _build_speaker_reference(
    tiers: SpeakerTiers, span_kind: TierKind, vowels: Collection[str] | None, alphabet: Alphabet | None
) -> Reference:
    """One speaker's reference. `skipped` has only the intervals marked as untranscribed speech."""
    syllables = get_speech_intervals(tiers.spans, span_kind) if tiers.spans else None
    phones = get_speech_intervals(tiers.phones, TierKind.PHONES) if tiers.phones else []
    if syllables and not phones:  # a blank phone tier is an unfilled template
        tiers = tiers._replace(phones=None)
    phones, untranscribed = split_intervals(phones, TierKind.PHONES)
    skipped = merge_intervals(get_bounds(untranscribed + split_intervals(syllables or [], span_kind)[1]))
    used_tiers = [tier for tier in tiers if tier]
    start, end = get_time_range(used_tiers)
    reference = Reference(start, end, syllables, skipped=skipped, tiers=tuple(tier.name for tier in used_tiers))
    reference = reference._replace(speaker=get_speaker(used_tiers[0]))
    if tiers.phones is None:
        return _add_point_nuclei(reference, get_speech_intervals(tiers.points)) if tiers.points else reference

    classes, alphabet = classify_phones(phones, tiers.phones.name, vowels, alphabet)
    nuclei = list(compress(phones, map(Sonority.NUCLEUS.__eq__, classes)))
    if not syllables:
        words = get_speech_intervals(tiers.words, TierKind.WORDS) if tiers.words else []
        syllables = derive_syllables(phones, classes, words, alphabet)
    return reference._replace(syllables=syllables, nuclei=nuclei, phones=phones, classes=classes)


def _crop_to_last_edit(reference: Reference, tiers: Sequence[Tier]) -> Reference:
    """After the last edit, output of `segment` is only the model's prediction, on which it would score 100."""
    used_tiers = [tier for tier in tiers if tier.name in reference.tiers]
    if any(tier.unedited for tier in used_tiers):  # it counts up to the last edit of another speaker's tier
        used_tiers += find_tiers_by_level(tiers, "syllables")
    edits = [
        min(tier.edited_until, get_speech_bounds(tier).max(initial=0.0))  # other speakers may continue after its end
        for tier in used_tiers
        if tier.edited_until is not None
    ]
    if edits:
        starts = get_bounds(reference.syllables or reference.nuclei or [])[:, 0]
        if len(later := starts[starts >= max(edits) - 1e-3]):
            # Predictions are clipped to the range, so a range that ended at the edit would hide a moved offset.
            reference = reference.crop(reference.start, end := float(later[0]))
            warning = f"used only up to its last edit, at {end:.2f} s; pass --reviewed if the rest was checked too"
        else:
            warning = "used in full: it is edited to its end, or an earlier release wrote it, which locates no edit"
    else:
        labels = [syllable.label for syllable in reference.syllables or ()]
        is_numbered = sum(bool(re.fullmatch(r"(.* \d+/)?\d+", label)) for label in labels) > len(labels) / 2
        if not is_numbered or any(tier.unedited for tier in tiers):
            return reference
        warning = "its syllables are numbered like output of `segment`, but have no checksums, so all of them are used"
    return reference._replace(warnings=(*reference.warnings, warning))


def _add_point_nuclei(reference: Reference, points: list[Interval]) -> Reference:
    """Use `points` only if each syllable contains one, because users often correct the syllable tier alone."""
    if reference.syllables is not None:
        spans, times = get_bounds(reference.syllables), get_bounds(points)[:, 0]
        if len(spans) != len(times) or ((times < spans[:, 0] - 1e-3) | (times > spans[:, 1] + 1e-3)).any():
            warning = f"{len(times)} nuclei do not pair with {len(spans)} syllables, so only the syllables are used"
            return reference._replace(warnings=(warning,), tiers=reference.tiers[:-1])
    return reference._replace(nuclei=points)


def _find_skipped_intervals(
    references: list[Reference], speakers: list[SpeakerTiers], excluded_tiers: list[Tier]
) -> np.ndarray:
    """Untranscribed speech, the turns of excluded speakers, long unlabelled gaps, and overlapping speech."""
    start, end = min(reference.start for reference in references), max(reference.end for reference in references)
    skipped = [reference.skipped for reference in references]
    skipped += [merge_intervals(get_speech_bounds(tier), 0.5) for tier in excluded_tiers]
    used_names = {name for reference in references for name in reference.tiers}
    for level in ("spans", "phones", "points") if end - start > MAX_PAUSE_SECONDS else ():
        tiers = [tier for speaker in speakers if (tier := getattr(speaker, level)) and tier.name in used_names]
        is_derived = level == "spans" and references[0].phones and not any(map(get_speech_intervals, tiers))
        if tiers and not is_derived:
            skipped.append(_find_unlabelled_intervals(tiers, start, end))
    if len(references) == 1 and not any(map(len, skipped)):
        return NO_INTERVALS

    syllables = [get_bounds(reference.syllables or []) for reference in references]
    for index, spans in enumerate(syllables):
        skipped.append(_select_overlapping(spans, syllables[:index] + syllables[index + 1 :]))
    skipped.append(_select_overlapping(np.concatenate(syllables), skipped))  # no syllable is skipped only in part
    return merge_intervals(np.concatenate(skipped).clip(start, end))


def _find_unlabelled_intervals(tiers: Sequence[Tier], start: float, end: float) -> np.ndarray:
    """The gaps of more than `MAX_PAUSE_SECONDS` in which none of the `tiers` has a label."""
    labelled = get_bounds([entry for tier in tiers for entry in tier.intervals if tier.is_point or entry.label.strip()])
    if tiers[0].is_point:
        labelled += [-POINT_MARGIN_SECONDS, POINT_MARGIN_SECONDS]
    gaps = find_gaps(merge_intervals(labelled, MAX_PAUSE_SECONDS), start, end)
    return gaps[get_durations(gaps) > MAX_PAUSE_SECONDS]


def _select_overlapping(spans: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
    return spans[compute_overlap_seconds(compute_union(others), spans) > _MAX_OVERLAP_SECONDS]


def _merge_references(references: list[Reference], skipped: np.ndarray) -> Reference:
    """Combine the references of all speakers, without the intervals in `skipped`."""
    if len(references) == 1 and not len(skipped):
        return references[0]
    parts = [reference.exclude(skipped) for reference in references]

    def merge_level(levels: list[Any]) -> list[Interval] | None:
        return None if None in levels else sorted(chain.from_iterable(levels))

    phones = sorted(pair for part in parts for pair in zip(part.phones, part.classes, strict=True))
    return Reference(
        min(part.start for part in parts),
        max(part.end for part in parts),
        merge_level([part.syllables for part in parts]),
        merge_level([part.nuclei for part in parts]),
        phones=[phone for phone, _ in phones],
        classes=[sonority for _, sonority in phones],
        skipped=skipped,
        tiers=tuple(dict.fromkeys(name for part in parts for name in part.tiers)),
        warnings=tuple(warning for part in parts for warning in part.warnings),
        speaker=parts[0].speaker if len(parts) == 1 else "",
        turns=tuple((part.speaker, merge_intervals(get_bounds(part.syllables or []))) for part in parts),
    )


def _filter_intervals(reference: Reference, predicate: Callable[[np.ndarray], np.ndarray]) -> Reference:
    """Keep the intervals for whose midpoints `predicate` is true."""

    def filter_level(values: Any, intervals: Any) -> Any:
        return None if values is None else list(compress(values, predicate(get_bounds(intervals).mean(1))))

    return reference._replace(
        syllables=filter_level(reference.syllables, reference.syllables),
        nuclei=filter_level(reference.nuclei, reference.nuclei),
        phones=filter_level(reference.phones, reference.phones),
        classes=filter_level(reference.classes, reference.phones),
    )


def _check_nucleus_count(reference: Reference) -> None:
    """Manual labels leave a few syllables without a listed vowel. A large mismatch means wrong tiers or vowels."""
    if reference.syllables is not None and reference.nuclei is not None:
        smaller, larger = sorted((len(reference.syllables), len(reference.nuclei)))
        if larger > 1.5 * smaller + 3:
            raise InputError(
                f"inconsistent annotation: {len(reference.syllables)} syllables, but {len(reference.nuclei)} nuclei. "
                "Check the selected tiers, and list the vowels with --vowels."
            )
