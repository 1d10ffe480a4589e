"""Tune the `sbs` or `theta` preset on a training corpus by random local search, and print each improvement.

Run `python -m recipes.envelopes.search CORPUS/train sbs`. The objective is a weighted sum of F1, of stability under
noise, band limiting and adjacent loud sounds, and of a penalty for detections in stationary noise.
"""

import argparse
import math
import random
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import soxr
import torch
from torchmetrics import MetricCollection

from benchmarks.common import LEVELS, compute_agreement, pad_batch, unbatch_times
from findsylls import SAMPLE_RATE, Syllabifier, load_audio
from findsylls.cues import LocalLevel
from findsylls.envelopes import SBS, GammatoneBank, Theta
from findsylls.evaluation.metrics import BoundaryScore, NucleusScore, SpanScore
from findsylls.evaluation.references import Reference, read_reference
from findsylls.segmenters import PeakFlanks

BATCH_SIZE = 16
F1_WEIGHTS = (6, 1, 0.5)  # nucleus, boundary, span
MAX_STABILITY = (0.975, 0.95, 0.95, 0.95)  # higher values earn no reward

# name: (initial value, minimum, maximum)
ENVELOPE_SPACE = {
    "sbs": {"pivot": (2000, 800, 3800), "low": (250, 70, 600), "high": (1100, 800, 3800), "smoothing": (3, 1, 6)},
    "theta": {
        "frequency": (12, 4, 25),
        "quality": (0.8, 0.4, 1.2),
        "strongest": (6, 2, 12),
        "low": (250, 100, 600),
        "high": (3000, 1500, 3600),
    },
}
LEVEL_SPACE = {
    "window": (2, 0.8, 3),
    "noise_margin": (1.8, 1.6, 3),
    "depth": (0.4, 0.05, 0.7),
    "fullness": (0.25, 0.1, 0.5),
    "exponent": (0.5, 0.3, 1),
}
SEGMENTER_SPACE = {
    "delta": (0.03, 0.01, 0.2),
    "min_height": (0.3, 0.05, 0.6),
    "fall": (0.35, 0.02, 0.7),
    "rise": (0.12, 0.02, 0.7),
    "balance": (0.3, 0, 0.8),
    "shift": (0, -0.05, 0.03),
    "min_pause": (0.15, 0.1, 0.4),
    "onset": (0.01, 0, 0.1),
    "coda": (0.03, 0, 0.15),
}


type Settings = dict[str, float]
type Batches = list[tuple[torch.Tensor, torch.Tensor]]


def build_model(preset: str, settings: Settings) -> Syllabifier:
    if preset == "sbs":
        smoothing = 2 * round(settings["smoothing"]) + 1
        envelope = SBS(settings["pivot"], settings["low"], settings["high"], smoothing, normalize=False)
    else:
        bank = GammatoneBank(12, settings["low"], settings["high"])
        envelope = Theta(settings["frequency"], settings["quality"], round(settings["strongest"]), 10, False, bank)
    segmenter = PeakFlanks(**{name: settings[name] for name in SEGMENTER_SPACE})
    return Syllabifier(envelope, segmenter, LocalLevel(**{name: settings[name] for name in LEVEL_SPACE}))


def make_batches(waveforms: Sequence[torch.Tensor]) -> Batches:
    return list(map(pad_batch, batched(waveforms, BATCH_SIZE)))


def predict_times(model: Syllabifier, batches: Batches) -> list[np.ndarray]:
    return [times for batch in batches for times in unbatch_times(model(*batch))]


def compute_nucleus_recall(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    pairs = zip(expected, actual, strict=True)
    match_count = sum((np.abs(a[:, None, 1] - b[:, 1]) <= 0.05).any(1).sum() for a, b in pairs)
    return match_count / sum(map(len, expected))


def crop_to_speech(waveform: torch.Tensor, reference: Reference) -> torch.Tensor:
    """From the first syllable to 0.2 s after the last, in whole frames of 20 ms."""
    return waveform[round(reference.syllables[0].start * 50) * 320 : round(reference.syllables[-1].end * 50 + 10) * 320]


class Objective:
    """F1 is computed on all `examples`, and stability on every third."""

    def __init__(self, examples: list[tuple[torch.Tensor, Reference]]) -> None:
        waveforms, references = zip(*sorted(examples, key=lambda example: len(example[0])), strict=True)
        self.clean, self.references = make_batches(waveforms), list(map(list, batched(references, BATCH_SIZE)))
        subset = waveforms[::3]
        self.noisy = make_batches([x + torch.randn_like(x) * x.std() / 50 for x in subset])
        self.narrowband = make_batches(
            [torch.from_numpy(soxr.resample(soxr.resample(x.numpy(), 2, 1), 1, 2)) for x in subset]
        )
        speech = list(map(crop_to_speech, subset, references[::3]))
        thump = torch.randn(1600) * torch.exp(-torch.arange(1600) / 400)
        self.speech = make_batches(speech)
        self.before_loud_speech = make_batches([torch.cat([x, 30 * x]) for x in speech])
        self.before_thump = make_batches([torch.cat([x, torch.zeros(1600), 5 * x.max() * thump]) for x in speech])
        hum = torch.sin(torch.arange(30 * SAMPLE_RATE) * 2 * math.pi * 50 / SAMPLE_RATE)
        self.noises = make_batches([torch.randn(120 * SAMPLE_RATE), hum, hum.sign(), hum[77:] + hum[77:] ** 3])

    def __call__(self, model: Syllabifier) -> tuple[float, str]:
        """The value to maximize, and a summary of its terms."""
        metrics, clean_times = (
            MetricCollection([NucleusScore(), BoundaryScore(), SpanScore()], compute_groups=False),
            [],
        )
        for batch, references in zip(self.clean, self.references, strict=True):
            metrics.update(syllables := model(*batch), references)
            clean_times += unbatch_times(syllables)
        scores, speech_times = metrics.compute(), predict_times(model, self.speech)
        f1 = np.array([float(scores[f"{level}_f1"]) for level in LEVELS])
        stability = [
            compute_agreement(clean_times[::3], predict_times(model, self.noisy), 0.02),
            compute_agreement(clean_times[::3], predict_times(model, self.narrowband), 0.05),
            compute_nucleus_recall(speech_times, predict_times(model, self.before_loud_speech)),
            compute_nucleus_recall(speech_times, predict_times(model, self.before_thump)),
        ]
        false_alarm_count = sum(map(len, predict_times(model, self.noises)))
        value = f1 @ F1_WEIGHTS + np.minimum(stability, MAX_STABILITY).sum() - 0.01 * false_alarm_count
        return value, f"F1 {f1.round(3)}, stability {np.round(stability, 3)}, false alarms {false_alarm_count}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="FLAC, Opus or WAV files with TextGrids, at any depth")
    parser.add_argument("preset", choices=ENVELOPE_SPACE)
    parser.add_argument("--every", type=int, default=6, metavar="N", help="use only every Nth recording")
    parser.add_argument("--trials", type=int, default=800)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    paths = sorted(path for path in args.corpus.rglob("*") if path.suffix in (".flac", ".opus", ".wav"))[:: args.every]
    objective = Objective([(load_audio(path), read_reference(path.with_suffix(".TextGrid"))) for path in paths])
    space = ENVELOPE_SPACE[args.preset] | LEVEL_SPACE | SEGMENTER_SPACE
    best_settings = {name: initial for name, (initial, _, _) in space.items()}
    best_value, summary = objective(build_model(args.preset, best_settings))
    print(summary, best_settings, flush=True)
    for _ in range(args.trials):
        settings = dict(best_settings)
        for name in random.sample(list(space), 2):
            _, low, high = space[name]
            settings[name] = float(f"{np.clip(settings[name] + random.gauss(0, (high - low) / 6), low, high):.2g}")
        value, summary = objective(build_model(args.preset, settings))
        if value > best_value:
            best_settings, best_value = settings, value
            print(summary, best_settings, flush=True)


if __name__ == "__main__":
    main()
