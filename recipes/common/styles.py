"""Speaking styles that read speech lacks, made from labelled recordings.

Each function returns `None` if the recording has no suitable syllable.
"""

from collections.abc import Callable

import numpy as np
import soxr
import torch

from findsylls import SAMPLE_RATE
from findsylls.annotations.phones import Sonority
from findsylls.io.tiers import Interval
from findsylls.training.corpus import Example
from recipes.common.psola import Psola
from recipes.common.splicing import concatenate, crop, get_room_tone, make_example, make_pause
from recipes.common.synthesis import (
    draw_curve,
    draw_laugh_contours,
    draw_log_uniform,
    draw_phonation,
    make_fade,
    make_nonspeech,
    synthesize_aspiration,
    to_samples,
)

# Pitch contours in semitones, at equal steps through a syllable: level, rising, falling, dipping and peaking.
_TONES = [(0, 0), (0, -1, 2, 8), (6, 6, 0, -8), (0, -5, -7, -1, 4), (0, -4, -6), (-2, 5, -6)]


def trim_silence(example: Example, rng: np.random.Generator) -> Example:
    """Mostly leave less than 0.25 s before and after the speech."""
    before, after = rng.uniform(0.0, 0.25 if rng.random() < 0.75 else 1.5, 2)
    syllables = example.reference.syllables
    return crop(example, syllables[0].start - before, syllables[-1].end + after)


def insert_pauses(example: Example, rng: np.random.Generator) -> Example:
    """Pauses of 90 to 250 ms between some syllables."""
    example, tone = trim_silence(example, rng), get_room_tone(example, rng)
    cuts = [syllable.end for syllable in example.reference.syllables[:-1] if rng.random() < 0.2]
    parts = []
    for start, end in zip([0.0, *cuts], [*cuts, example.reference.end], strict=True):
        parts += [crop(example, start, end, *rng.uniform(0.002, 0.02, 2)), make_pause(tone, rng.uniform(0.09, 0.25))]
    return concatenate(parts[:-1])


def raise_pitch(example: Example, rng: np.random.Generator) -> Example:
    """A median F0 of 260 to 580 Hz with raised formants, as from children and their carers."""
    example = trim_silence(example, rng)
    formant_ratio, duration_ratio = rng.uniform(1.0, 1.3), rng.uniform(0.9, 1.2)
    psola = Psola(soxr.resample(example.waveform.numpy(), formant_ratio, 1))
    positions = np.arange(int(len(example.waveform) * duration_ratio)) / duration_ratio / formant_ratio
    pitch = psola.get_pitch(positions)
    contour = (pitch / np.median(pitch)).clip(0.6, 1.6) ** rng.uniform(0.5, 1.3)
    audio = psola.synthesize(positions, draw_log_uniform(260, 580, rng) * contour, rng.uniform(0, 0.01), rng)
    return make_example(audio, example.reference, lambda time: time * duration_ratio)


def isolate_syllables(example: Example, rng: np.random.Generator) -> Example:
    """One syllable, or two or three in a row, cut out of their sentence."""
    syllables = example.reference.syllables
    durations = np.array([syllable.end - syllable.start for syllable in syllables])
    first = rng.choice(len(syllables), p=durations**2 / np.sum(durations**2))
    last = min(first + rng.choice(3, p=[0.7, 0.2, 0.1]), len(syllables) - 1)
    part = crop(example, syllables[first].start, syllables[last].end, *rng.uniform(0.002, 0.03, 2))
    return _add_margins(part, example, rng)


def make_citation_form(example: Example, rng: np.random.Generator) -> Example | None:
    """A lone syllable of up to a second, with the pitch contour of a lexical tone, and creak at a low pitch."""
    if (syllable := _choose_syllable(example, lambda candidate: _get_vowel_duration(candidate) >= 0.06, rng)) is None:
        return None
    edges, durations = _get_phone_edges(syllable)
    is_sonorant = np.array(syllable.reference.classes) >= Sonority.NASAL
    duration_ratio = np.clip(rng.uniform(0.22, 0.75) / durations[is_sonorant].sum(), 1, 6)
    has_vowel_started = np.cumsum(np.array(syllable.reference.classes) == Sonority.NUCLEUS) > 0
    durations *= np.where(
        is_sonorant & has_vowel_started, duration_ratio, rng.uniform(1, min(duration_ratio, 2) + 0.01)
    )
    psola, positions, map_time = _retime(syllable, edges, durations)

    tone, progress = _TONES[rng.integers(len(_TONES))], np.linspace(0, 1, len(positions))
    semitones = np.interp(progress, np.linspace(0, 1, len(tone)), tone) * rng.uniform(0.5, 1.2)
    creak = (-3 - semitones).clip(0, 1) * (rng.random() < 0.5)
    pitch = np.median(psola.get_pitch(positions)) * rng.uniform(0.9, 1.4) * 2 ** (semitones / 12) * (1 - creak / 2)
    audio = psola.synthesize(positions, pitch, rng.uniform(0, 0.01) + rng.uniform(0.03, 0.2) * creak, rng)
    audio *= 10 ** (semitones.clip(max=0) * rng.uniform(0, 2) / 20)  # a low pitch is also quieter
    audio *= make_fade(len(audio), rng.uniform(0.003, 0.03), rng.uniform(0.01, 0.15))
    return _add_margins(make_example(audio, syllable.reference, map_time), example, rng)


def sustain_vowel(example: Example, rng: np.random.Generator) -> Example | None:
    """One syllable, or its vowel alone, sustained for up to 11 s."""
    if (syllable := _choose_syllable(example, lambda candidate: _get_vowel_duration(candidate) >= 0.1, rng)) is None:
        return None
    if rng.random() < 0.6:
        vowel = syllable.reference.nuclei[0]
        syllable = crop(syllable, vowel.start, vowel.end)
        syllable = syllable._replace(reference=syllable.reference._replace(syllables=syllable.reference.nuclei))
    vowel, seconds = syllable.reference.nuclei[0], draw_log_uniform(0.8, 11, rng)
    first, last = vowel.start + (vowel.end - vowel.start) * (0.5 + np.array([-1, 1]) * rng.uniform(0.03, 0.25))
    edges = np.array([0, first, last, syllable.reference.end])
    psola, positions, map_time = _retime(syllable, edges, np.array([first, seconds, edges[-1] - last]))
    # The position wanders through the middle of the vowel, so that its timbre fluctuates like a real one's.
    middle = slice(to_samples(first), to_samples(first + seconds))
    wander = np.sin(draw_curve(len(positions[middle]), draw_log_uniform(0.5, 12, rng), rng))
    positions[middle] = SAMPLE_RATE * (first + (last - first) * (1 + wander) / 2)
    if not psola.is_voiced_at(positions[middle]).all():
        return None
    pitch, gain = draw_phonation(len(positions), rng)
    source_pitch = psola.get_pitch(positions)
    pitch *= draw_log_uniform(0.85, 1.6, rng) * (source_pitch if rng.random() < 0.25 else np.median(source_pitch))
    audio = psola.synthesize(positions, pitch, draw_log_uniform(0.001, 0.04, rng), rng)
    audio += audio.std() * draw_log_uniform(0.005, 0.2, rng) * synthesize_aspiration(psola.audio, len(audio), rng)
    audio *= gain * make_fade(len(audio), rng.uniform(0.005, 0.1), rng.uniform(0.01, 0.3))
    return _add_margins(make_example(audio, syllable.reference, map_time), example, rng)


def repeat_syllables(example: Example, rng: np.random.Generator) -> Example | None:
    """One consonant-vowel syllable, or a cycle of three, repeated 3 to 8.5 times a second, as in "pa-ta-ka"."""
    onsets = {Sonority.STOP} if rng.random() < 0.6 else set(Sonority) - {Sonority.NUCLEUS}

    def is_suitable(syllable: Example) -> bool:
        reference = syllable.reference
        has_onset = reference.classes[0] in onsets and reference.phones[0].label != "h"  # "ha-ha-ha" is laughter
        return has_onset and reference.classes[1:2] == [Sonority.NUCLEUS] and _get_vowel_duration(syllable) >= 0.05

    cycle = [_choose_syllable(example, is_suitable, rng) for _ in range(rng.choice([1, 3], p=[0.75, 0.25]))]
    if cycle[0] is None:
        return None
    period, vowel_share, irregularity = 1 / rng.uniform(3, 8.5), rng.uniform(0.3, 0.65), rng.uniform(0, 0.1)
    pitch_ratio, flatness, fades = draw_log_uniform(0.85, 1.7, rng), rng.random(), rng.uniform(0.002, 0.025, 2)
    resynthesize, parts = rng.random() < 0.6, []
    for index in range(int(rng.uniform(0.9, 5) / period)):
        syllable, seconds = _remove_coda(cycle[index % len(cycle)]), period * np.exp(irregularity * rng.normal())
        syllable = _fit_open_syllable(syllable, seconds, vowel_share, fades)
        audio = syllable.waveform.numpy()
        if resynthesize:
            psola, positions = Psola(audio), np.arange(len(audio), dtype=float)
            pitch = psola.get_pitch(positions)
            pitch *= (np.median(pitch) / pitch) ** flatness * pitch_ratio * np.exp(irregularity / 2 * rng.normal())
            audio = psola.synthesize(positions, pitch, irregularity / 5, rng)
        parts.append(syllable._replace(waveform=torch.tensor(audio * np.exp(2 * irregularity * rng.normal())).float()))
    return _add_margins(concatenate(parts), example, rng)


def make_laugh(example: Example, rng: np.random.Generator) -> Example | None:
    """Laughter, which has no syllables, from one real vowel. Recordings of real laughter are scarce."""
    if (syllable := _choose_syllable(example, lambda candidate: _get_vowel_duration(candidate) >= 0.08, rng)) is None:
        return None
    vowel = crop(syllable, *syllable.reference.nuclei[0][:2]).waveform.numpy()
    pitch, voice_gain, aspiration_gain = draw_laugh_contours(rng)
    positions = len(vowel) * (0.5 + 0.25 * np.sin(draw_curve(len(pitch), 8, rng)))
    voice = Psola(vowel).synthesize(positions, pitch, rng.uniform(0.005, 0.06), rng)
    audio = voice_gain * voice + aspiration_gain * voice.std() / 2 * synthesize_aspiration(vowel, len(voice), rng)
    return _add_margins(make_nonspeech(audio), example, rng)


def make_syllabic_nasal(example: Example, rng: np.random.Generator) -> Example | None:
    """A syllabic nasal in its context, as in "button", by cutting out a vowel. An aligner never labels a real one."""
    reference = example.reference
    phones, classes, ends = (
        reference.phones,
        list(reference.classes),
        {interval.end for interval in reference.syllables},
    )
    candidates = [
        index
        for index in range(1, len(phones) - 1)
        if classes[index - 1] <= Sonority.FRICATIVE
        and classes[index : index + 2] == [Sonority.NUCLEUS, Sonority.NASAL]
        and phones[index + 1].start - phones[index - 1].end < 0.1
        and phones[index + 1].end - phones[index + 1].start > 0.045
        and not {phones[index - 1].end, phones[index].end} & ends  # all three phones are in one syllable
    ]
    if not candidates:
        return None
    index = rng.choice(candidates)
    obstruent, vowel, nasal = phones[index - 1 : index + 2]
    # A stop is mostly released through the nose, with no burst.
    cut = vowel.start - (obstruent.end - obstruent.start) * rng.uniform(0, 0.45)
    head, tail = example.waveform.numpy()[: to_samples(cut)], example.waveform.numpy()[to_samples(nasal.start) :]
    boost = np.interp(np.arange(len(tail)) / SAMPLE_RATE, [0.03, nasal.end - nasal.start], [rng.uniform(1, 2), 1])
    head = head * make_fade(len(head), 0.002, rng.uniform(0.002, 0.01))
    tail = tail * boost * make_fade(len(tail), rng.uniform(0.002, 0.015), 0.002)
    reference = reference._replace(
        nuclei=[nasal if interval == vowel else interval for interval in reference.nuclei],
        phones=[interval for interval in phones if interval != vowel],
        classes=classes[: index + 1] + classes[index + 2 :],
    )
    reduced = make_example(np.r_[head, tail], reference, lambda time: time - np.clip(time - cut, 0, nasal.start - cut))
    position = sum(interval.end <= vowel.start for interval in reference.syllables)
    context = reduced.reference.syllables[max(0, position - rng.integers(2, 7)) : position + rng.integers(2, 7)]
    return crop(reduced, context[0].start, context[-1].end, 0.01, 0.01)


def _choose_syllable(
    example: Example, is_suitable: Callable[[Example], bool], rng: np.random.Generator
) -> Example | None:
    for index in rng.permutation(len(example.reference.syllables)):
        syllable = crop(example, *example.reference.syllables[index][:2])
        if len(syllable.reference.nuclei) == 1 and is_suitable(syllable):
            return syllable
    return None


def _get_vowel_duration(syllable: Example) -> float:
    return syllable.reference.nuclei[0].end - syllable.reference.nuclei[0].start


def _get_phone_edges(syllable: Example) -> tuple[np.ndarray, np.ndarray]:
    edges = np.array([0.0, *(phone.end for phone in syllable.reference.phones)])
    return edges, np.diff(edges)


def _retime(
    example: Example, edges: np.ndarray, durations: np.ndarray
) -> tuple[Psola, np.ndarray, Callable[[float], float]]:
    """Give the intervals between `edges` new `durations`: the analysis, the source positions and the map of times."""
    new_edges = np.r_[0, durations.cumsum()]
    positions = np.interp(np.arange(to_samples(new_edges[-1])), SAMPLE_RATE * new_edges, SAMPLE_RATE * edges)
    return Psola(example.waveform.numpy()), positions, lambda time: np.interp(time, edges, new_edges)


def _remove_coda(syllable: Example) -> Example:
    """Keep the first two phones."""
    onset, vowel = syllable.reference.phones[:2]
    reference = syllable.reference._replace(syllables=[Interval(onset.start, vowel.end, onset.label + vowel.label)])
    return crop(syllable._replace(reference=reference), onset.start, vowel.end)


def _fit_open_syllable(syllable: Example, seconds: float, vowel_share: float, fades: np.ndarray) -> Example:
    """Shorten a consonant-vowel syllable at both ends. A longer closure, and then a pause, fill the rest."""
    vowel, is_stop = syllable.reference.nuclei[0], syllable.reference.classes[0] == Sonority.STOP
    start = max(0.0, vowel.start - seconds * (1 - vowel_share))
    end = min(vowel.end, vowel.start + max(seconds * vowel_share, 0.045))
    spare = max(0.0, seconds - (end - start))
    closure = min(spare, 0.08) * is_stop
    audio = syllable.waveform.numpy()[to_samples(start) : to_samples(end)]
    audio = np.pad(audio * make_fade(len(audio), *fades), (to_samples(closure), to_samples(spare - closure)))
    # A gap too short to be a pause belongs to the syllable.
    edges = [
        0.0,
        closure + vowel.start - start,
        closure + end - start if spare - closure > 0.06 else len(audio) / SAMPLE_RATE,
    ]
    return make_example(audio, syllable.reference, lambda time: np.interp(time, [0.0, vowel.start, vowel.end], edges))


def _add_margins(part: Example, source: Example, rng: np.random.Generator) -> Example:
    """Room tone of `source` around `part`. A third of the results stay tightly trimmed."""
    tone = get_room_tone(source, rng)
    before, after = rng.uniform(0, 0.45, 2) * (rng.random() > 1 / 3)
    return concatenate([make_pause(tone, before), part, make_pause(tone, after)])
