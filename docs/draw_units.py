"""Draw docs/units.png: the two excerpts by different speakers that have the most units in common."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import findsylls
from findsylls.evaluation.references import AnnotationOptions, read_reference

EXCERPT_SECONDS = 3.0
MARGIN_SECONDS = 0.05


class Excerpt(NamedTuple):
    result: Any  # of `findsylls.syllabify`
    speaker: str
    words: list[Any]  # the intervals of the whole recording
    start: float
    end: float
    units: set[int]


def iter_excerpts(result: Any) -> Iterator[Excerpt]:
    """An excerpt from the start of each word."""
    path = Path(result.file)
    words = read_reference(path.with_suffix(".TextGrid"), AnnotationOptions(words=True)).syllables
    for word in words:
        start, end = word.start - MARGIN_SECONDS, word.start + EXCERPT_SECONDS
        if end < result.duration:
            units = result.units[(result.times[:, 0] > start) & (result.times[:, 2] < end)]
            yield Excerpt(result, path.name.split("-")[0], words, start, end, set(units.tolist()))


def draw_excerpt(axes: Axes, excerpt: Excerpt, color_by_unit: dict[int, Any]) -> None:
    result = excerpt.result
    waveform = findsylls.load_audio(result.file).numpy()
    times = np.arange(len(waveform)) / findsylls.SAMPLE_RATE
    axes.plot(times, 0.6 * waveform / np.abs(waveform).max(), "0.5", linewidth=0.4)
    for (start, _, end), unit in zip(result.times, result.units.tolist(), strict=True):
        if excerpt.start <= start and end <= excerpt.end:
            color = color_by_unit.get(unit, "0.93")
            axes.barh(-0.85, end - start, 0.4, start, color=color, edgecolor="0.3", linewidth=0.6)
            axes.text((start + end) / 2, -0.85, unit, ha="center", va="center", size=8)
    for word in excerpt.words:
        if excerpt.start <= word.start and word.end <= excerpt.end:
            axes.text((word.start + word.end) / 2, -1.3, word.label.lower(), ha="center", va="center", size=10)
    axes.set(xlim=(excerpt.start, excerpt.end), ylim=(-1.55, 0.65), title=Path(result.file).stem)
    axes.set_yticks([-1.3, -0.85], ["words", "units"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+", help="named SPEAKER-..., with TextGrids that have a word tier")
    parser.add_argument("--preset", default="units")
    parser.add_argument("--out", required=True)
    args = parser.parse_args()
    results = findsylls.syllabify(args.recordings, args.preset)
    excerpts = [excerpt for result in results for excerpt in iter_excerpts(result)]
    pairs = (pair for pair in itertools.combinations(excerpts, 2) if pair[0].speaker != pair[1].speaker)
    first, second = max(pairs, key=lambda pair: len(pair[0].units & pair[1].units))
    color_by_unit = dict(zip(sorted(first.units & second.units), itertools.cycle(colormaps["Set2"].colors)))
    figure = Figure((11, 4.4), layout="constrained")
    for axes, excerpt in zip(figure.subplots(2), (first, second), strict=True):
        draw_excerpt(axes, excerpt, color_by_unit)
    axes.set_xlabel("Time (s)")
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
