"""Cutting, joining and retiming of labelled examples, which keeps audio and labels aligned."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch

from findsylls import SAMPLE_RATE
from findsylls.evaluation.references import Reference
from findsylls.io.tiers import Interval
from findsylls.training.corpus import Example
from recipes.common.synthesis import make_fade, to_samples

_LEVELS = ("syllables", "nuclei", "phones")


def make_example(audio: np.ndarray, reference: Reference, map_time: Callable[[float], float]) -> Example:
    """An example of all of `audio`, with the labels of `reference` moved by `map_time`."""
    levels = (
        [
            Interval(float(map_time(interval.start)), float(map_time(interval.end)), interval.label)
            for interval in getattr(reference, level)
        ]
        for level in _LEVELS
    )
    waveform = torch.tensor(audio, dtype=torch.float32)
    return Example(waveform, Reference(0.0, len(audio) / SAMPLE_RATE, *levels, reference.classes))


def crop(example: Example, start: float, end: float, attack: float = 0.002, release: float = 0.002) -> Example:
    """From `start` to `end` seconds, faded in over `attack` seconds and out over `release`."""
    start, end = max(start, 0.0), min(end, example.reference.end)
    audio = example.waveform[to_samples(start) : to_samples(end)].numpy()
    audio = audio * make_fade(len(audio), attack, release)
    return make_example(audio, example.reference.crop(start, end), lambda time: time - start)


def concatenate(examples: Sequence[Example]) -> Example:
    offsets = np.cumsum([0, *(len(example.waveform) for example in examples)]) / SAMPLE_RATE
    levels = (
        [
            Interval(interval.start + offset, interval.end + offset, interval.label)
            for example, offset in zip(examples, offsets.tolist(), strict=False)
            for interval in getattr(example.reference, level)
        ]
        for level in _LEVELS
    )
    classes = list(chain.from_iterable(example.reference.classes for example in examples))
    waveform = torch.cat([example.waveform for example in examples])
    return Example(waveform, Reference(0.0, float(offsets[-1]), *levels, classes))


def get_room_tone(example: Example, rng: np.random.Generator) -> np.ndarray:
    """The quietest 150 ms of the recording, or in three cases out of ten digital silence."""
    windows = example.waveform.unfold(0, min(2400, len(example.waveform)), 800)
    tone = windows[windows.square().sum(1).argmin()].numpy()
    is_pause = tone.std() < 0.1 * example.waveform.std()  # a tightly trimmed recording has none
    return tone * bool(is_pause and rng.random() < 0.7)


def make_pause(room_tone: np.ndarray, seconds: float) -> Example:
    audio = np.resize(np.concatenate([room_tone, room_tone[::-1]]), to_samples(seconds))
    return Example(torch.from_numpy(audio), Reference(0.0, len(audio) / SAMPLE_RATE, [], []))
