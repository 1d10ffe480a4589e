"""Build the speech corpus from public corpora: transcode the listed recordings, and label them.

Writes CORPUS_DIRECTORY/{train,dev,unlabelled,noise,counts}, and the alignments of the prompts of unlabelled/SET to
ALIGNED_DIRECTORY/SET. A set whose source is not given is skipped. Existing files are kept, so a second run resumes.
"""

import argparse
import re
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

from joblib import Parallel, delayed

from findsylls import InputError, load_audio
from recipes.data.align import align_set, print_outcomes
from recipes.data.file_lists import LIST_DIRECTORY, get_set_locale, read_file_lists
from recipes.data.forced_alignment import align_waveform, count_english_syllables, get_alphabet
from recipes.data.output import write_audio, write_lines, write_textgrid, write_vowels
from recipes.data.pronunciation import AlignmentError
from recipes.data.sources import READERS, Recording, get_source

LABELLED_SPLITS = ("train", "dev")
# Opus bit/s, or None for FLAC. The first pattern that matches SPLIT/SET applies.
BIT_RATES = {
    "dev/*": None,
    "counts/en-repetitions": None,
    "counts/en-conversation": 16_000,
    "unlabelled/en-conversation": 12_000,
    "unlabelled/*": 14_000,
    "*": 24_000,
}


def get_bit_rate(split: str, set_name: str) -> int | None:
    return next(bit_rate for pattern, bit_rate in BIT_RATES.items() if fnmatch(f"{split}/{set_name}", pattern))


def prepare_recording(recording: Recording, output_path: Path, split: str, set_name: str) -> str:
    """Write one recording unless it exists, and return the outcome."""
    if not output_path.exists():
        waveform = load_audio(recording.path, start=recording.start, end=recording.end)
        if split in LABELLED_SPLITS:
            try:
                tiers = recording.tiers or align_waveform(waveform, recording.text, get_set_locale(set_name))
            except AlignmentError as error:
                return f"left out: {error}"
            write_textgrid(output_path.with_suffix(".TextGrid"), tiers, len(waveform))
        write_audio(output_path, waveform, get_bit_rate(split, set_name))  # last, as it marks the recording as done
    return "prepared"


def count_syllables(recording: Recording, locale: str) -> int:
    """The source's count, or else the dictionary's for English and the number of characters for Mandarin."""
    if recording.syllable_count is not None:
        return recording.syllable_count
    if locale != "en":
        return len(re.findall("[\u3400-\u9fff]", recording.text))
    try:
        return count_english_syllables(recording.text)
    except AlignmentError as error:
        raise InputError(
            f"Cannot count the syllables of {recording.name}, text={recording.text!r}: {error}."
        ) from error


def prepare_set(source_directory: Path, directory: Path, names: list[str], workers: int) -> Counter[str]:
    """Build `directory`, which is CORPUS_DIRECTORY/SPLIT/SET, and count the outcomes."""
    split, set_name = directory.parts[-2:]
    locale, source = get_set_locale(set_name), get_source(split, set_name)
    suffix = ".flac" if get_bit_rate(split, set_name) is None else ".opus"
    recordings = {
        recording.name + suffix: recording
        for recording in sorted(READERS[source](source_directory, set_name, names), key=lambda item: item.name)
        if recording.path.exists()
    }
    if not recordings:
        raise InputError(
            f"{source_directory} has no recording of {split}/{set_name}. Expected {READERS[source].__doc__}"
        )
    outcomes = Parallel(workers)(
        delayed(prepare_recording)(recording, directory / file, split, set_name)
        for file, recording in recordings.items()
    )
    if split in LABELLED_SPLITS:
        write_vowels(directory, get_alphabet(locale))
    elif split == "unlabelled":
        rows = (f"{file}\t{' '.join(recording.text.split())}" for file, recording in recordings.items())
        write_lines(directory / "text.tsv", ["file\ttext", *rows])
    elif split == "counts":
        rows = (f"{file}\t{count_syllables(recording, locale)}" for file, recording in recordings.items())
        write_lines(directory / "counts.tsv", ["file\tsyllables", *rows])
    return Counter(outcomes) + Counter({"left out: not in the source directory": len(names) - len(recordings)})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus_directory", type=Path, metavar="CORPUS_DIRECTORY")
    parser.add_argument("aligned_directory", type=Path, metavar="ALIGNED_DIRECTORY")
    for source, reader in READERS.items():
        parser.add_argument(f"--{source}", dest=source, type=Path, metavar="DIRECTORY", help=reader.__doc__)
    parser.add_argument("--sets", nargs="+", default=["*"], metavar="PATTERN", help="such as 'train/en-*' or 'dev/*'")
    parser.add_argument("--lists", type=Path, default=LIST_DIRECTORY, metavar="DIRECTORY", help="other file lists")
    parser.add_argument("--workers", type=int, default=-1, help="number of processes (default: one for each core)")
    args = parser.parse_args(arguments)

    sets = {
        (split, set_name): names
        for (split, set_name), names in read_file_lists(args.lists).items()
        if any(fnmatch(f"{split}/{set_name}", pattern) for pattern in args.sets)
    }
    if not any(getattr(args, get_source(*key)) for key in sets):
        parser.error(f"no set matches sets={args.sets} and has its source directory given")
    for (split, set_name), names in sets.items():
        source, directory = get_source(split, set_name), args.corpus_directory / split / set_name
        if getattr(args, source) is None:
            print(f"{split}/{set_name}: skipped, as --{source} is not given")
            continue
        try:
            outcomes = prepare_set(getattr(args, source), directory, names, args.workers)
        except (InputError, FileNotFoundError) as error:
            raise SystemExit(f"--{source}: {error}") from error
        if split == "unlabelled":
            outcomes += align_set(directory, args.aligned_directory / set_name, args.workers)
        print_outcomes(f"{split}/{set_name}", outcomes)


if __name__ == "__main__":
    main()
