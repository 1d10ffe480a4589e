"""The names of the corpus's recordings. As a program, this writes the lists of an existing corpus.

lists/SPLIT.txt has a line `SET PREFIX SUFFIX...` for each speaker of each set. A name is PREFIX plus one SUFFIX.
"""

import argparse
from collections import defaultdict
from itertools import groupby
from os.path import commonprefix
from pathlib import Path

from recipes.data.output import write_lines

LIST_DIRECTORY = Path(__file__).parent / "lists"
SPLITS = ("train", "dev", "unlabelled", "noise", "counts")


def get_set_locale(set_name: str) -> str:
    """The locale in a set name such as zh-TW-commonvoice. It is `mul` for a multilingual set."""
    locale = set_name.rpartition("-")[0]
    return "sv-SE" if locale == "sv" else locale  # the only set whose name omits Common Voice's region


def get_locale(set_name: str, name: str) -> str:
    """The locale of one recording. In a multilingual set, `name` is CLIENT-NUMBER-LOCALE."""
    locale = get_set_locale(set_name)
    return name.split("-", 2)[-1] if locale == "mul" else locale


def read_file_lists(list_directory: Path) -> dict[tuple[str, str], list[str]]:
    """The names of each (split, set)."""
    names = defaultdict(list)
    for split in SPLITS:
        for line in (list_directory / f"{split}.txt").read_text(encoding="utf-8").splitlines():
            set_name, prefix, *suffixes = line.split()
            names[split, set_name] += [prefix + suffix for suffix in suffixes]
    return dict(names)


def format_set(set_name: str, names: list[str]) -> list[str]:
    lines = []
    for _, group in groupby(sorted(names), lambda name: name.partition("-")[0]):
        speaker_names = list(group)
        prefix = commonprefix([name[:-1] for name in speaker_names])
        lines.append(" ".join([set_name, prefix, *(name.removeprefix(prefix) for name in speaker_names)]))
    return lines


def write_file_lists(corpus_directory: Path, list_directory: Path) -> None:
    for split in SPLITS:
        lines = []
        for directory in sorted((corpus_directory / split).iterdir()):
            names = [path.stem for path in directory.glob("*") if path.suffix in (".opus", ".flac")]
            lines += format_set(directory.name, names)
        write_lines(list_directory / f"{split}.txt", lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus_directory", type=Path)
    parser.add_argument("--out", type=Path, required=True, metavar="LIST_DIRECTORY")
    args = parser.parse_args()
    write_file_lists(args.corpus_directory, args.out)


if __name__ == "__main__":
    main()
