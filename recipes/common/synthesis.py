"""Synthetic examples: source-filter vowels and laughter, animal calls, and the noises of a silent recording."""

import numpy as np
import torch
from scipy import linalg, signal

from findsylls import SAMPLE_RATE
from findsylls.evaluation.references import Reference
from findsylls.io.tiers import Interval
from findsylls.training.corpus import Example

# The first three formants of some vowels of an adult man, in Hz. Laughter has the first four.
_FORMANTS = [
    *((730, 1100, 2450), (650, 1700, 2400), (620, 1200, 2400), (500, 1450, 2500)),
    *((280, 2250, 3000), (400, 2000, 2600), (530, 1850, 2500), (550, 850, 2400), (420, 750, 2400), (310, 800, 2250)),
]


def to_samples(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE)


def draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_curve(size: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Linear interpolation between normally distributed knots, `rate` of them a second."""
    knots = rng.normal(size=2 + int(rate * size / SAMPLE_RATE))
    return np.interp(np.linspace(0, len(knots) - 1, size), np.arange(len(knots)), knots)


def make_fade(size: int, attack: float, release: float) -> np.ndarray:
    times = np.arange(size) / SAMPLE_RATE
    return np.minimum(times / attack, times[::-1] / release).clip(max=1)


def draw_phonation(size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The relative pitch and gain of a sustained vowel: drift, and in half of the cases vibrato or tremor."""
    phase = 2 * np.pi * np.cumsum(rng.uniform(4, 7) * np.exp(0.1 * draw_curve(size, 1, rng))) / SAMPLE_RATE
    vibrato = np.sin(phase) * (rng.random() < 0.5)
    pitch = rng.uniform(0, 0.07) * vibrato + draw_log_uniform(0.002, 0.06, rng) * draw_curve(size, 1.5, rng)
    gain = rng.uniform(0, 0.2) * vibrato + draw_log_uniform(0.01, 0.25, rng) * draw_curve(size, 2, rng)
    return np.exp(pitch), np.exp(gain - np.linspace(0, rng.uniform(-0.3, 1.2), size))


def make_nonspeech(audio: np.ndarray) -> Example:
    return Example(torch.tensor(audio, dtype=torch.float32), Reference(0.0, len(audio) / SAMPLE_RATE, [], []))


def synthesize_vowel(rng: np.random.Generator) -> Example:
    """One syllable: a vowel that is sustained, sung or creaky."""
    is_creaky = rng.random() < 0.3
    size = to_samples(draw_log_uniform(0.2, 1.2 if is_creaky else 8, rng))
    pitch, gain = draw_phonation(size, rng)
    pitch *= rng.uniform(25, 75) if is_creaky else draw_log_uniform(85, 480, rng)
    source = _generate_pulses(pitch, rng.uniform(0.05, 0.35) if is_creaky else rng.uniform(0, 0.02), rng)
    source += rng.normal(size=size) * 10 ** rng.uniform(-3, -1)
    vowel = gain * _apply_formants(source, _FORMANTS[rng.integers(4 if is_creaky else len(_FORMANTS))], rng)
    before, after = map(to_samples, rng.uniform(0.1, 0.6, 2))
    audio = np.pad(vowel * make_fade(size, *rng.uniform(0.005, 0.08, 2)), (before, after))
    span = [Interval(before / SAMPLE_RATE, (before + size) / SAMPLE_RATE, "")]
    return Example(torch.from_numpy(audio).float(), Reference(0.0, len(audio) / SAMPLE_RATE, span, span))


def draw_laugh_contours(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pitch in Hz, the gain of the voice and that of the aspiration, for bursts that fall in pitch and level.

    Aspiration in place of a closure is what separates laughter from "pa-pa-pa".
    """
    period, pitch, fall = 1 / rng.uniform(3.8, 7), rng.uniform(170, 520), rng.uniform(0.92, 1.0)
    voiced_share, aspiration, bursts = rng.uniform(0.3, 0.65), draw_log_uniform(0.15, 1.2, rng), []
    for index in range(rng.integers(3, 11)):
        size = to_samples(period * rng.uniform(0.88, 1.12) * 1.02**index)
        arch = np.sin(np.pi * (np.arange(size) / size / voiced_share).clip(max=1) ** rng.uniform(0.5, 1))
        contour = fall**index * rng.uniform(0.94, 1.06) * (1 + rng.uniform(0, 0.2) * arch)
        level = rng.uniform(0.85, 0.95) ** index
        bursts.append([pitch * contour, level * arch, level * aspiration * (0.4 + 0.6 * np.roll(arch, -size // 8))])
    pitch, voice_gain, aspiration_gain = np.concatenate(bursts, 1)
    return pitch, voice_gain, aspiration_gain * make_fade(len(pitch), 0.01, 0.05)


def synthesize_laugh(rng: np.random.Generator) -> Example:
    pitch, voice_gain, aspiration_gain = draw_laugh_contours(rng)
    source = voice_gain * _generate_pulses(pitch, rng.uniform(0.01, 0.1), rng)
    audio = _apply_formants(source + aspiration_gain * rng.normal(size=len(pitch)), _FORMANTS[rng.integers(4)], rng)
    return make_nonspeech(np.pad(audio, to_samples(rng.uniform(0.05, 0.4))))


def synthesize_aspiration(vowel: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Noise of RMS 1 with the formants of `vowel`, from an all-pole fit to its pre-emphasized samples."""
    frame = np.diff(vowel) * np.hanning(len(vowel) - 1)
    correlation = signal.correlate(frame, frame)[len(frame) - 1 :][:19]
    correlation[0] = 1.0001 * correlation[0] + 1e-12
    poles = np.r_[1, -linalg.solve_toeplitz(correlation[:-1], correlation[1:])]
    noise = signal.lfilter([1], poles, rng.normal(size=size))
    return noise / noise.std()


def synthesize_call(rng: np.random.Generator) -> Example:
    """A gliding or trilled tone without formants, like a howl, a whinny or a siren. It is not a sustained vowel."""
    size = to_samples(draw_log_uniform(0.4, 5, rng))
    trill = np.sin(2 * np.pi * rng.uniform(8, 25) * np.arange(size) / SAMPLE_RATE) * (rng.random() < 0.3)
    arch = np.sin(np.pi * np.linspace(0, 1, size) ** rng.uniform(0.3, 1)) ** 0.5
    glide = rng.uniform(0, 0.5) * arch + rng.uniform(0, 0.12) * draw_curve(size, 2, rng) + rng.uniform(0, 0.2) * trill
    pitch, numbers = draw_log_uniform(260, 1300, rng) * np.exp(glide), np.arange(1, 7)[:, None]
    gains = 10 ** ((rng.uniform(-25, -8) * np.log2(numbers) + rng.normal(0, 4, numbers.shape)) / 20)
    harmonics = np.sin(2 * np.pi * numbers * np.cumsum(pitch) / SAMPLE_RATE) * (numbers * pitch < SAMPLE_RATE / 2)
    envelope = arch * np.exp(rng.uniform(0, 0.5) * draw_curve(size, 3, rng) + rng.uniform(0, 0.8) * trill)
    return make_nonspeech(np.pad(envelope * (gains * harmonics).sum(0), to_samples(rng.uniform(0.05, 0.4))))


def synthesize_line_noise(rng: np.random.Generator) -> Example:
    """Intermittent hiss, or the sparse quantization steps of a silent line."""
    size = to_samples(rng.uniform(1, 7))
    noise = rng.normal(size=size)
    if rng.random() < 0.4:
        return make_nonspeech((noise * draw_log_uniform(0.12, 0.4, rng)).round())
    phase = np.arange(size) / SAMPLE_RATE * draw_log_uniform(1, 10, rng) + rng.uniform(0, 1) * draw_curve(size, 2, rng)
    return make_nonspeech(noise * ((phase % 1 < rng.uniform(0.1, 0.7)) + 10 ** rng.uniform(-4, -1)))


def _generate_pulses(pitch: np.ndarray, roughness: float, rng: np.random.Generator) -> np.ndarray:
    """Glottal pulses at `pitch` Hz with a falling spectrum. `roughness` is their relative jitter and shimmer."""
    size = len(pitch)
    cycles = np.cumsum(pitch * np.exp(roughness * draw_curve(size, pitch.mean(), rng))) / SAMPLE_RATE
    epochs = np.interp(np.arange(1, cycles[-1]), cycles, np.arange(size)).clip(max=size - 2)
    amplitudes, pulses = np.exp(roughness * rng.normal(size=len(epochs))), np.zeros(size)
    pulses[epochs.astype(int)] = amplitudes * (1 - epochs % 1)
    pulses[epochs.astype(int) + 1] += amplitudes * (epochs % 1)
    source = signal.lfilter([1], [1, -rng.uniform(0.6, 0.98)], pulses - pulses.mean())
    return source / (source.std() + 1e-9)


def _apply_formants(source: np.ndarray, formants: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    scale, damping = rng.uniform(0.92, 1.35), rng.uniform(0.7, 1.8)
    for index, formant in enumerate([*formants, 3400, 4400][: rng.integers(3, 6)]):
        radius = np.exp(-np.pi * damping * (70 + 35 * index) / SAMPLE_RATE)
        angle = 2 * np.pi * formant * scale * rng.uniform(0.92, 1.08) / SAMPLE_RATE
        poles = [1, -2 * radius * np.cos(angle), radius**2]
        source = signal.lfilter([sum(poles)], poles, source)
    return source / (source.std() + 1e-9)
