"""Pairing of recordings with annotation files, by their paths."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from findsylls import InputError
from findsylls.annotations.tier_selection import find_tiers_by_name
from findsylls.io.annotation import ANNOTATION_SUFFIXES, OUTPUT_SUFFIX_PATTERN, read_tiers
from findsylls.io.audio import AUDIO_SUFFIXES
from findsylls.io.paths import find_files
from findsylls.io.provenance import compute_checksum
from findsylls.io.tiers import Tier

_TAGGED_STEM = re.compile(r"(.+)[._ -][^\W\d_]{2,}", re.DOTALL)  # s1_aligned, but neither s1_11 nor s1_b
_MAX_TAGS = 2
_MAX_COMPARISONS = 10_000  # more files than this with one stem and no distinguishing directory are left unpaired

logger = logging.getLogger("findsylls")


class _ParsedPath(NamedTuple):
    position: int  # in the caller's list
    directories: tuple[str, ...]
    stem: str


def group_annotation_versions(files: Iterable[Path], tier_names: Sequence[str] = ()) -> list[list[Path]]:
    """Group the versions of each annotation, in any format: corrected outputs, the user's own files, and the rest.

    Versions that lack any of `tier_names` come last.
    """
    return [_sort_versions(group, True, tier_names) for group in _group_by_name(files)]


def find_annotations(
    recordings: Sequence[Path], directory: str | Path | None, corrected: bool, tier_names: Sequence[str] = ()
) -> dict[Path, Path]:
    """The annotation of each recording that has one, in `directory` or else in the recording's directory.

    Among the versions that have all `tier_names`, the newest corrected output is preferred if `corrected`, and
    otherwise the original, which `segment` did not write.
    """
    if directory:
        files, failures = find_files(directory, ANNOTATION_SUFFIXES)
        if failures and not files:
            raise InputError(f"--annotations {failures[0].message}.")
    else:
        parents = {file.parent for file in recordings if file.parent.is_dir()}
        files = sorted(path for parent in parents for path in parent.iterdir() if not path.name.startswith("."))
    groups = _group_by_name(file for file in files if file.suffix.lower() in ANNOTATION_SUFFIXES)
    pairs = pair_files(recordings, [group[0] for group in groups])
    return {recordings[index]: _sort_versions(groups[pairs[index]], corrected, tier_names)[0] for index in pairs}


def _group_by_name(files: Iterable[Path]) -> list[list[Path]]:
    groups = defaultdict(list)
    for file in dict.fromkeys(files):
        if not file.stem.endswith(".errors"):  # written by `evaluate --error-tiers`
            groups[file.parent, OUTPUT_SUFFIX_PATTERN.sub("", file.stem)].append(file)
    return [
        sorted(group, key=lambda file: (len(file.stem), ANNOTATION_SUFFIXES.index(file.suffix.lower())))
        for group in groups.values()
    ]


def _sort_versions(files: list[Path], corrected: bool, tier_names: Sequence[str]) -> list[Path]:
    """Sort by content. Outputs are ordered from newest to oldest, and the user's own files keep their order."""
    if len(files) == 1:
        return files
    tiers: dict[Path, list[Tier]] = {}
    for file in files:
        with suppress(InputError):
            tiers[file] = read_tiers(file, apply_time_origin=False)
    originals = [
        file
        for file in files
        if not OUTPUT_SUFFIX_PATTERN.search(file.stem)
        and not any(tier.unedited or tier.edited_until is not None for tier in tiers.get(file, ()))
    ]
    original_names = {tier.name for file in originals for tier in tiers.get(file, ())}

    def is_corrected(file: Path) -> bool:
        """A new syllable tier counts as a correction. So does an unreadable file, so that its error is reported."""
        return not any(tier.unedited for tier in tiers.get(file, ())) or any(
            tier.edited_until is not None or ("syllables" in tier.name and tier.name not in original_names)
            for tier in tiers[file]
            if not tier.unedited
        )

    outputs = sorted((file for file in files if file not in originals), key=lambda file: -file.stat().st_mtime_ns)
    preferred = [file for file in outputs if corrected and is_corrected(file)]
    # Among the others, one that has tiers of the user's comes first.
    others = sorted(outputs, key=lambda file: all(tier.unedited for tier in tiers.get(file, ())))
    versions = list(dict.fromkeys([*preferred, *originals, *others]))
    versions.sort(key=lambda file: file in tiers and not _has_tiers(tiers[file], tier_names))
    if versions[0] in preferred and len(preferred) > 1:
        ignored = ", ".join(file.name for file in preferred if file != versions[0])
        logger.warning(f"{versions[0]}: read instead of {ignored}, which also has corrections.")
    for file in outputs if versions[0] in originals else ():
        if file.suffix == versions[0].suffix and (name := _find_changed_tier(tiers.get(versions[0]), tiers.get(file))):
            logger.warning(f"{versions[0]}: read instead of its copy {file.name}, whose tier {name!r} differs.")
    return versions


def _has_tiers(tiers: list[Tier], names: Sequence[str]) -> bool:
    try:
        return all(find_tiers_by_name(tiers, name) for name in names)
    except InputError:
        return False


def _find_changed_tier(original: list[Tier] | None, copy: list[Tier] | None) -> str | None:
    """A copy starts with the tiers of its original."""
    for first, second in zip(original or (), copy or (), strict=False):
        is_copied = first.name == second.name and not second.unedited and second.edited_until is None
        if is_copied and compute_checksum(first.intervals) != compute_checksum(second.intervals):
            return first.name
    return None


def pair_files(recordings: Sequence[str | Path], annotations: Sequence[Path]) -> dict[int, int]:
    """Map each recording's index to the index of its annotation. Ties are left unpaired.

    Stems must be equal, except that an annotation may add an alphabetic tag. Directory names decide among equal stems.
    """
    sources = [_parse_path(index, path) for index, path in enumerate(recordings)]
    targets = [_parse_path(index, path) for index, path in enumerate(annotations)]
    stems = {source.stem for source in sources}
    # Files in a directory that has both recordings and annotations pair only within it.
    mixed = {source.directories for source in sources} & {target.directories for target in targets}
    # A directory name that both sides use, such as a speaker's, must match: wav/a/s1 never pairs with grids/b/s1.
    shared = _get_distinguishing_names(sources) & _get_distinguishing_names(targets)

    def group_candidates(paths: list[_ParsedPath]) -> dict[object, list[_ParsedPath]]:
        """Only paths with the same key can pair, which avoids comparing thousands of files named `audio`."""
        groups: dict[object, list[_ParsedPath]] = defaultdict(list)
        for path in paths:
            directory = path.directories if path.directories in mixed else ()
            groups[path.stem, directory, frozenset(shared.intersection(path.directories))].append(path)
        return groups

    pairs: dict[int, int] = {}
    for _ in range(_MAX_TAGS + 1):
        candidates = group_candidates(targets)
        for key, group in group_candidates(sources).items():
            pairs.update(_iter_mutual_matches(group, candidates[key]))
        # Strip one tag and repeat. A stem that equals a recording's stem has no tag.
        paired = set(pairs.values())
        sources = [source for source in sources if source.position not in pairs]
        targets = [
            target._replace(stem=match[1])
            for target in targets
            if target.position not in paired and target.stem not in stems
            if (match := _TAGGED_STEM.fullmatch(target.stem))
        ]
    return pairs


def _parse_path(position: int, path: str | Path) -> _ParsedPath:
    text = unicodedata.normalize("NFC", os.path.abspath(str(path).replace("\\", "/")))  # noqa: PTH100
    *directories, name = Path(text).parts
    stem, dot, suffix = name.rpartition(".")
    if dot and (f".{suffix.lower()}" in AUDIO_SUFFIXES or f".{suffix.lower()}" in ANNOTATION_SUFFIXES):
        name = re.sub(r"(?<=\.findsylls)-\d+$", "", stem)
    return _ParsedPath(position, tuple(directories), name)


def _get_distinguishing_names(paths: list[_ParsedPath]) -> set[str]:
    """The directory names below the common ancestor, or the name of the only directory."""
    directories = {path.directories for path in paths}
    depth = len(os.path.commonprefix(list(directories))) - (len(directories) == 1)
    return {name for parts in directories for name in parts[depth:]}


def _iter_mutual_matches(sources: list[_ParsedPath], targets: list[_ParsedPath]) -> Iterator[tuple[int, int]]:
    for source in sources if len(sources) * len(targets) <= _MAX_COMPARISONS else ():
        target = _find_best_match(source, targets)
        if target and _find_best_match(target, sources) == source:
            yield source.position, target.position


def _find_best_match(path: _ParsedPath, candidates: list[_ParsedPath]) -> _ParsedPath | None:
    """The candidate that shares the most directory names, with trailing ones counted twice; `None` for a tie."""
    scores = [
        len(set(path.directories) & set(other.directories))
        + len(os.path.commonprefix([path.directories[::-1], other.directories[::-1]]))
        for other in candidates
    ]
    return candidates[scores.index(max(scores))] if scores and scores.count(max(scores)) == 1 else None
