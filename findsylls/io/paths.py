"""File discovery and output paths."""

import glob
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from findsylls.io.results import Failure

Paths = str | Path | Iterable[str | Path]


def to_path_list(paths: Paths) -> list[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths)


def find_files(patterns: Paths, suffixes: Collection[str]) -> tuple[list[Path], list[Failure]]:
    """Return the distinct files that paths, directories and globs match, and a failure for each that matches none.

    Directories and globs match the files with one of the (lower-case) `suffixes`, except hidden ones.
    """
    files: dict[str, Path] = {}
    failures: list[Failure] = []
    for pattern in to_path_list(patterns):
        path = Path(pattern).expanduser()
        if path.exists() and not path.is_dir():
            # A shell's `*` also expands to annotations, and to the resource forks that macOS writes on other disks.
            is_ignored = path.name.startswith("._") or path.suffix.lower() in {".textgrid", ".eaf"} - set(suffixes)
            matches = [] if is_ignored else [path]
        else:
            roots = [path] if path.is_dir() else expand_glob(str(path), failures)
            if not (matches := list_files(roots, suffixes, failures)):
                cause = "no usable files there" if path.is_dir() else "no such file"
                failures.append(Failure(str(pattern), f"{pattern}: {cause}"))
        for file in matches:
            files.setdefault(os.path.abspath(file), file)  # noqa: PTH100 (links keep their names)
    return list(files.values()), failures


def list_files(roots: Iterable[Path], suffixes: Collection[str], failures: list[Failure]) -> list[Path]:
    """The files with one of `suffixes` among `roots` and below them. Unreadable directories go to `failures`."""
    visited, endings = set[Path](), tuple(suffixes)
    files = (file for root in roots for file in _walk_files(root, visited, failures))
    return [file for file in files if file.name.lower().endswith(endings)]


def expand_braces(path: Path) -> list[Path]:
    """Expand a pattern such as `shard-{000..127}.tar`, as WebDataset does."""
    if "{" not in str(path):
        return [path]
    from braceexpand import braceexpand

    try:
        return [Path(name) for name in braceexpand(str(path), escape=False)]
    except ValueError:  # unbalanced braces are part of a name
        return [path]


def expand_glob(pattern: str, failures: list[Failure]) -> list[Path]:
    """`glob`, with `**` expanded here, because its own follows a symbolic link cycle until the path is too long."""
    head, recursive, tail = pattern.partition("**")
    if not recursive or head[-1:] not in ("", os.sep) or tail[:1] not in ("", os.sep):
        return sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207
    directories = {
        parent
        for root in filter(Path.is_dir, map(Path, glob.glob(head or ".")))  # noqa: PTH207
        for file in _walk_files(root, set(), failures)
        for parent in file.parents
        if parent.is_relative_to(root)
    }
    return sorted({match for path in directories for match in expand_glob(glob.escape(str(path)) + tail, failures)})


def _walk_files(path: Path, visited: set[Path], failures: list[Failure]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (resolved := path.resolve()) not in visited:  # links may point to a parent, or twice to one directory
        visited.add(resolved)
        try:
            entries = sorted(os.scandir(path), key=lambda entry: (entry.is_symlink(), entry.name))
        except OSError as error:
            failures.append(Failure(str(path), f"{path}: {error.strerror}"))
            return
        for entry in entries:
            if not entry.name.startswith("."):
                child = path / entry.name
                if not entry.is_symlink():
                    yield from _walk_files(child, visited, failures) if entry.is_dir() else [child]
                elif not (child.is_dir() and resolved.is_relative_to(child.resolve())):
                    yield from _walk_files(child, visited, failures)


def make_output_paths(files: Sequence[Path], directory: Path, suffix: str) -> list[Path]:
    """Return a distinct path in `directory` for each file, relative to the files' common ancestor."""
    absolute = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100
    root = os.path.commonpath([file.parent for file in absolute]) if files else ""
    targets = [directory / file.relative_to(root) for file in absolute]
    # s1.wav and s1.flac keep their suffixes. Some file systems also ignore case and Unicode normalization.
    stems = [unicodedata.normalize("NFC", str(target.with_suffix(""))).casefold() for target in targets]
    counts = Counter(stems)
    return [
        target.with_name((target.name if counts[stem] > 1 else target.stem) + suffix)
        for target, stem in zip(targets, stems, strict=True)
    ]
