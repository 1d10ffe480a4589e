"""Label recordings from their prompts, by forced alignment.

Each SET_DIRECTORY is named LOCALE-SOURCE, as in en-librispeech, and has a text.tsv with the columns `file` and `text`.
If LOCALE is `mul`, each file name ends with its own locale, as in CLIENT-NUMBER-pa-IN.opus. OUTPUT_DIRECTORY/SET gets
a TextGrid for each recording that aligns, and vowels.txt. The result is model-labelled.
"""

import argparse
from collections import Counter
from pathlib import Path

from joblib import Parallel, delayed

from findsylls import load_audio
from recipes.data.file_lists import get_locale, get_set_locale
from recipes.data.forced_alignment import align_waveform, get_alphabet
from recipes.data.output import write_textgrid, write_vowels
from recipes.data.pronunciation import AlignmentError
from recipes.data.sources import read_tsv


def align_file(audio_path: Path, text: str, output_directory: Path) -> str:
    """Write the TextGrid of one recording unless it exists, and return the outcome."""
    output_path = output_directory / f"{audio_path.stem}.TextGrid"
    if not output_path.exists():
        waveform = load_audio(audio_path)
        try:
            tiers = align_waveform(waveform, text, get_locale(audio_path.parent.name, audio_path.stem))
        except AlignmentError as error:
            return f"not aligned: {error}"
        write_textgrid(output_path, tiers, len(waveform))
    return "aligned"


def align_set(set_directory: Path, output_directory: Path, workers: int) -> Counter[str]:
    """Align the prompts in `set_directory`/text.tsv into `output_directory`, and count the outcomes."""
    outcomes = Parallel(workers)(
        delayed(align_file)(set_directory / row["file"], row["text"], output_directory)
        for row in read_tsv(set_directory / "text.tsv")
    )
    write_vowels(output_directory, get_alphabet(get_set_locale(set_directory.name)))
    return Counter(outcomes)


def print_outcomes(set_name: str, outcomes: Counter[str]) -> None:
    for outcome, count in outcomes.most_common():
        print(f"{set_name}: {count} {outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set_directories", type=Path, nargs="+", metavar="SET_DIRECTORY")
    parser.add_argument("--out", type=Path, required=True, metavar="OUTPUT_DIRECTORY")
    parser.add_argument("--workers", type=int, default=-1, help="number of processes (default: one for each core)")
    args = parser.parse_args()
    for directory in map(Path.resolve, args.set_directories):
        print_outcomes(directory.name, align_set(directory, args.out / directory.name, args.workers))


if __name__ == "__main__":
    main()
