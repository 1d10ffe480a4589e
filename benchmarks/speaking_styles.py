"""Accuracy on speaking styles other than read sentences, and false alarms on sounds without speech.

Count error is the sum of absolute errors over the sum of syllables. It needs Praat.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import joblib
import numpy as np
import torch

from benchmarks import style_signals
from benchmarks.common import SPLITS, load_model, pad_batch, print_header, print_row, unbatch_times
from benchmarks.style_signals import Conditions, Signal
from findsylls import SAMPLE_RATE, Syllabifier

MAX_BATCH_SAMPLES = 30 * SAMPLE_RATE
SECTIONS = ("counts", "repetitions", "vowels", "pitch", "background", "turns", "line_noise", "sounds")

type Rows = Iterator[tuple[str, str, int, float]]  # condition, metric, number of signals, value


def compute_count_error(actual: Sequence[int], expected: Sequence[int]) -> float:
    """In percent."""
    return float(100 * np.abs(np.subtract(actual, expected)).sum() / np.sum(expected))


def is_covered_by_one_syllable(times: np.ndarray, start: float, end: float) -> bool:
    return len(times) == 1 and min(times[0, 2], end) - max(times[0, 0], start) >= 0.9 * (end - start)


class StyleBenchmark:
    """Each `measure_*` method yields the table rows of one section.

    Args:
        size: the number of vowels and of pitch-shifted recordings in each split. Other generated sets scale with it.
        cache_directory: stores the generated signals between runs.
        sounds_directory: has the subdirectories music, human and other.
    """

    def __init__(
        self,
        model: Syllabifier,
        corpus: Path,
        split: str = "all",
        size: int = 16,
        cache_directory: Path | None = None,
        sounds_directory: Path | None = None,
    ) -> None:
        self.model, self.corpus, self.size, self.sounds_directory = model, corpus.resolve(), size, sounds_directory
        self.splits = SPLITS if split == "all" else (split,)
        self.memory = joblib.Memory(cache_directory, verbose=0)
        self.times_by_hash: dict[int, np.ndarray] = {}

    def load_conditions(self, build: Callable[[Path, str, int], Conditions]) -> Conditions:
        conditions = defaultdict(list)
        for split in self.splits:
            for name, signals in self.memory.cache(build)(self.corpus, split, self.size).items():
                conditions[name] += signals
        return {name: signals for name, signals in conditions.items() if signals}

    @torch.inference_mode()
    def predict_times(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        """(syllable, 3) start, nucleus and end times for each waveform. Batches by length, and memoizes."""
        keys = [hash(waveform.tobytes()) for waveform in waveforms]
        pending = dict(zip(keys, waveforms, strict=True))
        queue = sorted((key for key in pending if key not in self.times_by_hash), key=lambda key: -len(pending[key]))
        while queue:
            max_length = len(pending[queue[0]])
            batch_keys = queue[: max(1, MAX_BATCH_SAMPLES // max_length)]
            batch = [torch.from_numpy(pending[key]) for key in batch_keys if len(pending[key]) >= 0.85 * max_length]
            self.times_by_hash.update(zip(queue, unbatch_times(self.model(*pad_batch(batch))), strict=False))
            del queue[: len(batch)]
        return [self.times_by_hash[key] for key in keys]

    def count_syllables(self, waveforms: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([len(times) for times in self.predict_times(waveforms)])

    def measure_count_error(self, name: str, signals: list[Signal]) -> Rows:
        actual = self.count_syllables([signal.waveform for signal in signals])
        expected = [signal.syllable_count for signal in signals]
        yield name, "count error, %", len(signals), compute_count_error(actual, expected)

    def measure_false_alarms(self, name: str, signals: list[Signal]) -> Rows:
        waveforms = [signal.waveform for signal in signals]
        minutes = sum(map(len, waveforms)) / SAMPLE_RATE / 60
        yield name, "syllables a minute", len(signals), self.count_syllables(waveforms).sum() / minutes

    def measure_counts(self) -> Rows:
        for name, signals in self.load_conditions(style_signals.build_count_sets).items():
            yield from self.measure_count_error(name, signals)
            counts = self.count_syllables([signal.waveform for signal in signals])
            yield name, "no syllable, %", len(signals), 100 * np.mean(counts == 0)

    def measure_repetitions(self) -> Rows:
        conditions = self.load_conditions(style_signals.build_repetitions)
        conditions["all rates"] = [signal for signals in conditions.values() for signal in signals]
        for name, signals in conditions.items():
            yield from self.measure_count_error(name, signals)

    def measure_vowels(self) -> Rows:
        for name, signals in self.load_conditions(style_signals.build_sustained_vowels).items():
            pairs = list(zip(self.predict_times([signal.waveform for signal in signals]), signals, strict=True))
            covered = [is_covered_by_one_syllable(times, *signal.interval) for times, signal in pairs]
            yield name, "one syllable covers 90%, %", len(signals), 100 * np.mean(covered)
            yield name, "no syllable, %", len(signals), 100 * np.mean([len(times) == 0 for times, _ in pairs])
            yield name, "several syllables, %", len(signals), 100 * np.mean([len(times) > 1 for times, _ in pairs])

    def measure_count_change(self, name: str, signals: list[Signal]) -> Rows:
        actual = self.count_syllables([signal.waveform for signal in signals])
        baseline = self.count_syllables([signal.original for signal in signals])
        yield name, "count change, %", len(signals), 100 * (actual.sum() / baseline.sum() - 1)

    def measure_pitch(self) -> Rows:
        for name, signals in self.load_conditions(style_signals.build_high_pitch).items():
            yield from self.measure_count_error(name, signals)
            if signals[0].original is not None:
                yield from self.measure_count_change(name, signals)

    def measure_background(self) -> Rows:
        for name, signals in self.load_conditions(style_signals.build_background_voice).items():
            yield from self.measure_count_change(name, signals)
            pause_counts = [
                ((signal.interval[0] < times[:, 1]) & (times[:, 1] < signal.interval[1])).sum()
                for times, signal in zip(self.predict_times([s.waveform for s in signals]), signals, strict=True)
            ]
            yield name, "syllables in a 6 s pause", len(signals), np.mean(pause_counts)

    def measure_turns(self) -> Rows:
        """The share of the nuclei in the unattenuated recording that are also detected, within 50 ms, at -30 dB."""
        for name, signals in self.load_conditions(style_signals.build_quiet_turns).items():
            mixtures = self.predict_times([signal.waveform for signal in signals])
            originals = self.predict_times([signal.original for signal in signals])
            matches = [
                (np.abs(expected[:, 1, None] + signal.interval[0] - actual[:, 1]) <= 0.05).any(1)
                for signal, actual, expected in zip(signals, mixtures, originals, strict=True)
            ]
            yield name, "nucleus recall, %", len(signals), 100 * np.concatenate(matches).mean()

    def measure_line_noise(self) -> Rows:
        for name, signals in self.load_conditions(style_signals.build_line_noise).items():
            yield from self.measure_false_alarms(name, signals)

    def measure_sounds(self) -> Rows:
        groups = {"ESC-10, fold 5": sorted(self.corpus.glob("noise/*/5-*"))}
        if self.sounds_directory is not None:
            groups |= {name: sorted((self.sounds_directory / name).iterdir()) for name in ("music", "human", "other")}
        load_sounds = self.memory.cache(style_signals.load_sounds)
        for name, paths in groups.items():
            if signals := [signal for split in self.splits for signal in load_sounds(paths, split)]:
                yield from self.measure_false_alarms(name, signals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the directory with dev/, counts/ and noise/")
    parser.add_argument("--model", nargs="+", default=["tagger"], help="presets or saved models' directories")
    parser.add_argument("--split", choices=[*SPLITS, "all"], default="selection")
    parser.add_argument("--sounds", type=Path, help="the directory with music/, human/ and other/")
    parser.add_argument("--cache", type=Path, help="a directory for the generated signals")
    parser.add_argument("--size", type=int, default=16, help="scales the number of generated signals")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    args = parser.parse_args()
    benchmarks = [
        StyleBenchmark(load_model(name), args.corpus, args.split, args.size, args.cache, args.sounds)
        for name in args.model
    ]
    print_header("Section", "Condition", "Metric", "Signals", *args.model)
    for section in args.sections:
        for rows in zip(*(getattr(benchmark, f"measure_{section}")() for benchmark in benchmarks), strict=True):
            print_row(section, *rows[0][:3], *(f"{row[3]:.1f}" for row in rows))


if __name__ == "__main__":
    main()
