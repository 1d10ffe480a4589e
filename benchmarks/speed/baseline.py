"""Times findsylls 3.3.0 through its public API. It runs in that package's environment, and imports nothing of ours.

Usage: baseline.py TASK PATH...    Prints seconds. A preset's task also writes predictions.csv.
"""

import csv
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

import findsylls
from findsylls import envelope, segmentation

SEGMENTERS = {
    "paper-sbs": lambda: segmentation.PeakdetectSegmenter(envelope.SBSEnvelope()),
    "paper-theta": lambda: segmentation.PeakdetectSegmenter(envelope.ThetaEnvelope()),
    "paper-mermelstein": lambda: segmentation.ConvexHullSegmenter(envelope.RMSEnvelope(640, 160, db=True), 2.0),
    "paper-xie-niyogi": segmentation.EnergyPeriodicitySegmenter,
    "paper-zhang-glass": segmentation.RhythmGuidedSegmenter,
}


def measure_time(function: Callable[[], Any]) -> tuple[float, Any]:
    """The minimum wall time of up to five calls, and the last result. No call starts after five seconds."""
    durations: list[float] = []
    while len(durations) < 5 and sum(durations) < 5:
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return min(durations), result


def measure_preset(name: str, *paths: str) -> float:
    segmenter, clips = SEGMENTERS[name](), [soundfile.read(path, dtype="float32")[0] for path in paths]
    segmenter.segment(clips[0][:32_000], 16_000)  # warm-up
    seconds, results = measure_time(lambda: [segmenter.segment(clip, 16_000) for clip in clips])
    rows = [(path, *times) for path, result in zip(paths, results, strict=True) for times in result or [("",) * 3]]
    with Path("predictions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "start", "nucleus", "end"), *rows])
    return seconds


def measure_mincut(features_path: str) -> float:
    matrices = [item @ item.T for item in np.load(features_path)]  # not timed, which favors the baseline
    return measure_time(lambda: [segmentation.min_cut_optimized(w - w.min() + 1e-7, 51) for w in matrices])[0]


def measure_greedy_cosine(features_path: str) -> float:
    extractors = [segmentation.CustomCallableExtractor(lambda *_, x=item: x, 50.0) for item in np.load(features_path)]
    segmenters, waveform = list(map(segmentation.GreedyCosineSegmenter, extractors)), np.zeros(160_000, np.float32)
    return measure_time(lambda: [segmenter.segment(waveform, 16_000) for segmenter in segmenters])[0]


def measure_scoring(predictions_path: str) -> float:
    def score(path: Path, rows: list[dict[str, str]]) -> object:
        tiers = {"phone": 2 if '"words"' in path.read_text() else 0, "syllable": 1}
        nuclei, spans = [float(row["nucleus"]) for row in rows], [(float(r["start"]), float(r["end"])) for r in rows]
        return findsylls.evaluate_segmentation(nuclei, spans, str(path), tiers)

    rows_by_path: dict[Path, list[dict[str, str]]] = {}
    with Path(predictions_path).open(newline="") as file:
        for row in csv.DictReader(file):
            rows_by_path.setdefault(Path(row["file"]).with_suffix(".TextGrid"), []).extend([row] * bool(row["start"]))
    return measure_time(lambda: [score(*item) for item in rows_by_path.items()])[0]


def measure_embedding(directory: str) -> float:
    options = {"segmentation": "peakdetect", "segmentation_kwargs": {"envelope_method": "sbs"}}
    options |= {"features": "mfcc", "pooling": "mean", "n_jobs": -1, "verbose": False}
    paths = sorted(map(str, Path(directory).rglob("*.flac")))
    findsylls.embed_corpus(paths[:8], **options)  # warm-up
    seconds, results = measure_time(lambda: findsylls.embed_corpus(paths, **options))
    assert sum(result["success"] for result in results) > 0.99 * len(paths)
    return seconds


TASKS = {
    **{name: partial(measure_preset, name) for name in SEGMENTERS},
    "mincut": measure_mincut,
    "greedy-cosine": measure_greedy_cosine,
    "score": measure_scoring,
    "embed": measure_embedding,
}

if __name__ == "__main__":
    print(TASKS[sys.argv[1]](*sys.argv[2:]))
