"""The model card's figures on annotated speech: F1 by set and under degradation, rhythm, units and fine-tuning."""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

import findsylls
from benchmarks.common import (
    LEVELS,
    SPLITS,
    compute_agreement,
    get_speaker,
    load_model,
    print_header,
    print_row,
    select_split,
)
from findsylls import SAMPLE_RATE, load_audio
from findsylls.evaluation.references import AnnotationOptions, read_reference
from findsylls.evaluation.report import Report

DEFAULT_SECTIONS = ("sets", "degradations", "pauses", "rhythm", "words", "units")
SETS_BY_LANGUAGE = {
    "English": ("en-librispeech", "en-commonvoice"),
    "Spanish": ("es-commonvoice",),
    "German": ("de-emodb",),
}
RHYTHM_COLUMNS = (
    *("articulation_rate", "npvi_syllables", "varco_syllables"),
    *("npvi_vowels", "varco_vowels", "percent_v", "delta_c"),
)
TOKEN_METRICS = (
    *("nearest_neighbour", "pair_f1", "adjusted_mutual_information"),
    *("letter_error_rate", "unit_letter_error_rate"),
)


def add_white_noise(waveform: np.ndarray) -> np.ndarray:
    return waveform + np.random.default_rng(len(waveform)).normal(size=len(waveform)) * waveform.std() / 10**0.5


DEGRADATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "white noise at 10 dB SNR": add_white_noise,
    "8 kHz": lambda waveform: soxr.resample(soxr.resample(waveform, 2, 1), 1, 2),
    "40 dB quieter, 16 bits": lambda waveform: (waveform * 327.68).round() / 32_768,
    "8 bits": lambda waveform: (waveform * 128).round() / 128,
}


def print_percentages(label: str, *values: float | None) -> None:
    print_row(label, *(None if value is None else f"{100 * value:.1f}" for value in values))


def get_f1_scores(scores: dict[str, Any]) -> list[float]:
    return [scores[level]["f1"] for level in LEVELS]


def compute_unit_change_rate(baseline: Report, report: Report) -> float:
    """The share of the tokens of `baseline` that have no token of the same unit within 50 ms in `report`."""
    matches = [
        ((np.abs(first.times[:, None, 1] - second.times[:, 1]) <= 0.05) & (first.units[:, None] == second.units)).any(1)
        for first, second in zip(baseline.results[0], report.results[0], strict=True)
    ]
    return 1 - np.concatenate(matches).mean()


class AccuracyBenchmark:
    """Each `measure_*` method prints one table."""

    def __init__(self, model_name: str, dev_directory: Path, paths: list[Path]) -> None:
        self.model_name, self.model = model_name, load_model(model_name)
        self.dev_directory, self.paths = dev_directory, paths

    def get_paths(self, *set_names: str) -> list[Path]:
        return [path for path in self.paths if path.parent.name in set_names]

    def evaluate(self, paths: Sequence[Path], model: Any = None, **options: Any) -> Report:
        report = findsylls.evaluate(paths, model, annotations=self.dev_directory, resamples=0, **options)
        if report.errors:
            raise findsylls.InputError("\n".join(report.errors))
        return report

    @cached_property
    def clean_report(self) -> Report:
        return self.evaluate(self.paths, self.model)

    def evaluate_transformed(self, transform: Callable[[np.ndarray], np.ndarray]) -> Report:
        with tempfile.TemporaryDirectory() as directory:
            copies = [Path(directory, path.parent.name, f"{path.stem}.wav") for path in self.paths]
            for path, copy in zip(self.paths, copies, strict=True):
                copy.parent.mkdir(exist_ok=True)
                soundfile.write(copy, transform(load_audio(path).numpy()), SAMPLE_RATE, "FLOAT")
            return self.evaluate(copies, self.model)

    def measure_sets(self) -> None:
        print_header("F1", *LEVELS)
        report = self.clean_report.to_dict()
        for name, scores in (*report["sets"].items(), ("mean of sets", report["mean_of_sets"])):
            print_percentages(name, *get_f1_scores(scores))

    def measure_degradations(self) -> None:
        print_header("F1, mean of sets", *LEVELS, "unchanged within 20 ms", "within 50 ms")
        for label, transform in DEGRADATIONS.items():
            report = self.evaluate_transformed(transform)
            actual, expected = ([result.times for result in each.results[0]] for each in (report, self.clean_report))
            agreements = (compute_agreement(actual, expected, tolerance) for tolerance in (0.02, 0.05))
            print_percentages(label, *get_f1_scores(report.to_dict()["mean_of_sets"]), *agreements)

    def measure_pauses(self) -> None:
        """Each recording's longest monosyllabic word in isolation, and a silence inserted between two words."""
        rng, is_one_syllable, is_excluded = np.random.default_rng(0), [], []
        for path in self.paths[::2]:
            try:
                words = read_reference(path.with_suffix(".TextGrid"), AnnotationOptions(words=True)).syllables
            except findsylls.InputError:  # no word tier
                continue
            waveform = load_audio(path).numpy()
            nuclei = [(vowel.start + vowel.end) / 2 for vowel in read_reference(path.with_suffix(".TextGrid")).nuclei]
            if monosyllables := [word for word in words if sum(word.start < time < word.end for time in nuclei) == 1]:
                word = max(monosyllables, key=lambda word: word.end - word.start)
                clip = waveform[round(word.start * SAMPLE_RATE) : round(word.end * SAMPLE_RATE)]
                is_one_syllable.append(int(self.model(np.pad(clip, 4000)).counts) == 1)
            start, duration = words[len(words) // 2].start, rng.uniform(0.1, 0.2)
            silence = np.zeros(round(duration * SAMPLE_RATE))
            output = self.model(np.insert(waveform, round(start * SAMPLE_RATE), silence))
            overlap = (output.end.clamp(max=start + duration) - output.start.clamp(min=start)).relu().sum()
            is_excluded.append(float(overlap) < duration / 2)
        print_header("Input", "correct, %")
        print_percentages("isolated monosyllabic words give one syllable", np.mean(is_one_syllable))
        print_percentages("silences of 100 to 200 ms are excluded", np.mean(is_excluded))

    def measure_rhythm(self) -> None:
        """Against the German set's manual labels."""
        paths = self.get_paths("de-emodb")
        predicted = findsylls.rates(paths, self.model).to_pandas()
        annotated = findsylls.rates(paths, annotation_options=AnnotationOptions(syllable_tier="syllables")).to_pandas()
        print_header("Column", "ratio of means", "correlation over files")
        for name in RHYTHM_COLUMNS:
            actual, expected = predicted[name][annotated[name].notna()], annotated[name].dropna()
            print_row(name, f"{actual.mean() / expected.mean():.2f}", f"{actual.corr(expected):.2f}")
        errors = []
        for result in findsylls.syllabify(paths, self.model):
            for vowel in read_reference(Path(result.file).with_suffix(".TextGrid")).nuclei:
                nearest = np.abs(result.times[:, 1] - (vowel.start + vowel.end) / 2).argmin()
                errors.append(np.abs(result.vowels[nearest] - (vowel.start, vowel.end)))
        print(f"\nVowel edges within 25 ms: {np.mean(np.array(errors) <= 0.025):.1%}")

    def measure_words(self) -> None:
        paths = self.get_paths("en-commonvoice")
        with tempfile.TemporaryDirectory() as directory:
            predictions = Path(directory, "predictions.csv")
            findsylls.syllabify(paths, self.model, within="words").save(predictions)
            scores = self.evaluate(paths, predictions=predictions).to_dict()
        print_header("F1", *LEVELS)
        print_percentages("en-commonvoice, within words", *get_f1_scores(scores))

    def measure_units(self) -> None:
        """A model without a pooler gets mean pooling. A metric that the model does not support is blank."""
        model = self.model if self.model.pooler else self.model.replace(pooler=findsylls.poolers.MeanPooler())
        options = AnnotationOptions(speakers="prefix")
        print_header("Language", *TOKEN_METRICS)
        for language, set_names in SETS_BY_LANGUAGE.items():
            report = self.evaluate(self.get_paths(*set_names), model, annotation_options=options).to_dict()
            print_percentages(language, *map((report | report["units"]).get, TOKEN_METRICS))
        if model.codebook is not None:
            delayed_report = self.evaluate_transformed(lambda waveform: np.pad(waveform, (80, 0)))
            print(f"\nUnits changed by a 5 ms delay: {compute_unit_change_rate(self.clean_report, delayed_report):.1%}")

    def measure_precision(self) -> None:
        """Needs a preset with an encoder."""
        report = self.evaluate(self.paths, load_model(self.model_name, precision="bfloat16"))
        print_header("F1, mean of sets", *LEVELS)
        print_percentages("float32", *get_f1_scores(self.clean_report.to_dict()["mean_of_sets"]))
        print_percentages("bfloat16", *get_f1_scores(report.to_dict()["mean_of_sets"]))
        if self.model.codebook is not None:
            print(f"\nUnits changed by bfloat16: {compute_unit_change_rate(self.clean_report, report):.1%}")

    def measure_finetuning(self) -> None:
        """Trains on the first three German speakers and scores the other two, whatever the split."""
        directory = self.dev_directory / "de-emodb"
        paths = sorted(directory.glob("*.flac"))
        train_speakers = sorted(set(map(get_speaker, paths)))[:3]
        train_paths = [path for path in paths if get_speaker(path) in train_speakers]
        test_paths = [path for path in paths if path not in train_paths]
        result = findsylls.finetune(train_paths, model=self.model, annotations=directory)
        systems = self.evaluate(test_paths, [self.model, result.model]).to_dict()["systems"]
        print_header(f"F1 on {len(test_paths)} recordings", *LEVELS)
        for label, scores in zip(("before", f"after training on {result.trained_seconds:.0f} s"), systems, strict=True):
            print_percentages(label, *get_f1_scores(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the directory with dev/")
    parser.add_argument("--model", default="tagger", help="a preset or a saved model's directory")
    parser.add_argument("--split", choices=[*SPLITS, "all"], default="selection")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use only every Nth recording")
    parser.add_argument(
        "--sections", nargs="+", choices=[*DEFAULT_SECTIONS, "precision", "finetuning"], default=DEFAULT_SECTIONS
    )
    args = parser.parse_args()
    paths = select_split(args.corpus.glob("dev/*/*.flac"), args.split)[:: args.every]
    benchmark = AccuracyBenchmark(args.model, args.corpus / "dev", paths)
    for section in args.sections:
        print(f"\n## {section}\n")
        getattr(benchmark, f"measure_{section}")()


if __name__ == "__main__":
    main()
