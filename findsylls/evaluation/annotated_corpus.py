"""The annotation files of a corpus: discovery, pairing with recordings, and conversion to references."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from findsylls import InputError
from findsylls.annotations.intervals import find_gaps, merge_intervals
from findsylls.annotations.labels import LabelType, TierKind, classify_label
from findsylls.annotations.pairing import find_annotations, group_annotation_versions, pair_files
from findsylls.annotations.phones import Alphabet, detect_alphabet, is_unambiguous, matches_alphabet
from findsylls.annotations.tier_selection import find_tiers_by_level
from findsylls.evaluation.references import AnnotationOptions, Reference, build_reference, drop_unedited_tiers
from findsylls.io.annotation import ANNOTATION_SUFFIXES, read_tiers
from findsylls.io.paths import Paths, find_files, to_path_list
from findsylls.io.tiers import Tier


class AnnotatedCorpus:
    """The annotations under `paths`, or under `annotations` if it is given.

    Attributes:
        annotations: the selected version of each annotation.
        errors: a message for each file that could not be read.
        unpaired: recordings without an annotation, and annotations without a recording.
        unedited: unedited outputs of `segment`. They are not references, because the model would score 100 on them.
        all_unedited: whether there are only such outputs. They are then used, which compares two models.
    """

    def __init__(
        self, paths: Paths, annotations: str | Path | None = None, annotation_options: AnnotationOptions | None = None
    ) -> None:
        self.paths, self.annotation_options = to_path_list(paths), annotation_options or AnnotationOptions()
        search_paths = [annotations] if annotations else self.paths
        candidates, errors = find_files(search_paths, ANNOTATION_SUFFIXES)
        files = [file for file in candidates if file.suffix.lower() in ANNOTATION_SUFFIXES]
        if recordings := [
            file for file in candidates if file.suffix.lower() not in ANNOTATION_SUFFIXES and not annotations
        ]:
            paired = pair_files(recordings, files)  # for other individually named recordings, search their directories
            unpaired = [file for index, file in enumerate(recordings) if index not in paired]
            files += find_annotations(unpaired, None, corrected=True).values()
        if not files:
            raise InputError(f"{', '.join(map(str, search_paths))}: no TextGrid, ELAN or .PHN files found.")
        self.errors, self.unpaired, self.unedited = list(map(str, errors)), list[str](), list[Path]()
        self._tiers: dict[Path, list[Tier] | InputError] = {}
        self._references: dict[Path, Reference | None] = {}
        unedited = [
            output for versions in group_annotation_versions(files) if (output := self._add_annotation(versions))
        ]
        self.all_unedited = not self._tiers and not self.annotation_options.reviewed
        if self.all_unedited or self.annotation_options.reviewed:
            self._tiers.update(unedited)
        if self.annotation_options.reviewed:
            self.unedited = [file for file in self.unedited if file not in self._tiers]
        self.annotations = list(self._tiers)
        self._alphabets = self._infer_alphabets()

    def pair_by_name(self, names: Sequence[str]) -> dict[str, Path]:
        """The annotation of each named recording that has a readable one."""
        indices = sorted(pair_files(names, self.annotations).items())
        pairs = {names[recording]: self.annotations[annotation] for recording, annotation in indices}
        paired = set(pairs.values())
        self.unpaired += [name for name in names if name not in pairs]
        self.unpaired += [str(path) for path in self.annotations if path not in paired]
        self.unpaired = list(dict.fromkeys(self.unpaired))
        for name, path in pairs.items():
            if path not in self._references:
                self._references[path] = self._build_reference(path, Path(name))
        return {name: path for name, path in pairs.items() if self._references[path]}

    def get_reference(self, annotation: Path) -> Reference:
        """The reference of an `annotation` that `pair_by_name` returned."""
        reference = self._references[annotation]
        assert reference is not None
        return reference

    def restrict_reference(self, annotation: Path, segments: np.ndarray) -> None:
        """Mark everything outside the (segment, 2) `segments` as unannotated."""
        reference = self.get_reference(annotation)
        segments = merge_intervals(segments.clip(reference.start, reference.end))
        self._references[annotation] = reference.exclude(find_gaps(segments, reference.start, reference.end))

    def set_speakers(self, annotation: Path, segments: Mapping[str, Sequence[tuple[float, float]]]) -> None:
        """Replace the speakers of a reference by the `segments` of each name."""
        turns = tuple((name, merge_intervals(np.array(bounds))) for name, bounds in segments.items())
        self._references[annotation] = self.get_reference(annotation)._replace(speaker="", turns=turns)

    def check_options(self, regions: bool = False) -> None:
        """Raise `InputError` for an option that has no effect on any reference. `regions` is the scoring option."""
        options = self.annotation_options
        references = {path: reference for path, reference in self._references.items() if reference}
        if not references:
            return
        if options.vowels is not None and not any(reference.phones for reference in references.values()):
            raise InputError("Cannot use --vowels: no annotation has a phone tier.")
        if regions and not any(reference.nuclei and reference.syllables for reference in references.values()):
            raise InputError("Cannot use --regions: no annotation has both syllables and nuclei.")
        if options.word_tier is not None and not options.words:
            default_options = replace(options, word_tier=None)
            for path in references:
                tiers = cast(list[Tier], self._tiers[path])
                speakers = options.select_tiers(tiers)[0]
                with suppress(InputError):  # then the option resolves an ambiguity
                    if not any(s.words for s in speakers) and speakers == default_options.select_tiers(tiers)[0]:
                        continue
                return
            raise InputError("Cannot use --word-tier without --words: the syllables are not derived from phones.")

    def count_tier_sets(self) -> dict[tuple[str, ...], int]:
        """The number of files that were read from each combination of tiers."""
        return Counter(reference.tiers for reference in self._references.values() if reference)

    def get_warnings(self) -> list[str]:
        """Messages that say which tiers were read and what was skipped."""
        references = {path: reference for path, reference in self._references.items() if reference}
        lines = [
            f"tiers read in {count} files: {', '.join(map(repr, names))}"
            for names, count in self.count_tier_sets().items()
        ]
        if skipped := [reference.skipped_seconds for reference in references.values() if len(reference.skipped)]:
            lines.append(f"unannotated, skipped: {sum(skipped):.1f} s in {len(skipped)} files")
        lines += [f"{path}: {warning}" for path, reference in references.items() for warning in reference.warnings]
        lines += [f"unpaired, skipped: {name}" for name in self.unpaired]
        if self.all_unedited:
            return [*lines, "Every TextGrid is unedited output of `segment`, so the scores compare two models."]
        return lines + [f"unedited output of `segment`, skipped: {path}" for path in self.unedited]

    def _add_annotation(self, versions: list[Path]) -> tuple[Path, list[Tier]] | None:
        """Add the first version that is a reference. If there is none, return the first unedited output."""
        outputs, transcriptions = dict[Path, list[Tier]](), dict[Path, list[Tier]]()
        for file in versions:
            try:
                tiers = read_tiers(file, apply_time_origin=False)
            except InputError as error:
                self._tiers[file] = error
                return None
            edited = drop_unedited_tiers(tiers)
            if (len(edited) == len(tiers) and len(versions) == 1) or self._get_phone_labels(edited) is not None:
                self._tiers[file] = edited
                self.unedited += filter(_is_unedited_output, versions[versions.index(file) + 1 :])
                return None
            (transcriptions if len(edited) == len(tiers) else outputs)[file] = tiers
        if not outputs:  # the error is reported when its reference is built
            self._tiers[versions[0]] = transcriptions[versions[0]]
        self.unedited += outputs
        return next(iter(outputs.items()), None)

    def _build_reference(self, path: Path, recording: Path) -> Reference | None:
        try:
            if isinstance(tiers := self._tiers[path], InputError):
                raise tiers
            if path.suffix.lower() == ".eaf":  # its times depend on which of its media files is the recording
                names = {tier.name for tier in tiers}
                tiers = [tier for tier in read_tiers(path, recording) if tier.name in names]
            reference = build_reference(path, tiers, self.annotation_options, self._alphabets.get(path))
        except InputError as error:
            self.errors.append(str(error))
            return None
        return reference

    def _get_phone_labels(self, tiers: list[Tier]) -> set[str] | None:
        """The distinct phone labels, or `None` if no reference can be read from `tiers`."""
        try:
            speakers, _ = self.annotation_options.select_tiers(tiers)
        except InputError:
            return None
        labels = {phone.label.strip() for speaker in speakers if speaker.phones for phone in speaker.phones.intervals}
        return {label for label in labels if classify_label(label, TierKind.PHONES) == LabelType.SPEECH}

    def _infer_alphabets(self) -> dict[Path, Alphabet]:
        """For each file whose alphabet is ambiguous, that of its directory, or else that of the corpus."""
        by_file = {
            path: self._get_phone_labels(tiers) or set()
            for path, tiers in self._tiers.items()
            if isinstance(tiers, list)
        }
        by_directory: dict[Path, set[str]] = defaultdict(set)
        for path, labels in by_file.items():
            by_directory[path.parent] |= labels
        default = detect_alphabet(set().union(*by_directory.values()))
        alphabets = {
            directory: detect_alphabet(labels) if is_unambiguous(labels) else default
            for directory, labels in by_directory.items()
        }
        return {
            path: alphabets[path.parent]
            for path, labels in by_file.items()
            if not is_unambiguous(labels) and matches_alphabet(labels, alphabets[path.parent])
        }


def _is_unedited_output(path: Path) -> bool:
    try:
        tiers = read_tiers(path, apply_time_origin=False)
    except InputError:
        return False
    return any(tier.unedited for tier in find_tiers_by_level(tiers, "syllables"))


def get_set_names(annotations: Sequence[Path]) -> list[str]:
    """The set of each file: its first directory below the common ancestor of all files."""
    parents = [Path(os.path.abspath(path)).parent.parts for path in annotations]  # noqa: PTH100
    depth = len(os.path.commonprefix(parents))
    return [parts[min(depth, len(parts) - 1)] for parts in parents]
