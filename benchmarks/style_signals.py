"""Test signals for `benchmarks.speaking_styles`, made from held-out speech with Praat and SciPy.

No code or audio is shared with the training recipes. Each `build_*` function is deterministic, and returns the
signals of one split by condition. Their number is proportional to `size`.
"""

import csv
import re
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.signal
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.common import SPLITS, get_speaker, select_split
from findsylls import SAMPLE_RATE, load_audio
from findsylls.evaluation.references import Reference, read_reference

SPEECH_RMS = 0.05
PADDING_SECONDS = 0.3
REPETITION_RATES = range(3, 10)
FORMANT_RATIO_BY_F0 = {330: 1.2, 450: 1.28, 600: 1.35}
MONOPHTHONGS = frozenset(["aa", "ae", "ah", "ao", "eh", "ih", "iy", "uw", "a", "e", "i", "o", "u"])


class Signal(NamedTuple):
    waveform: np.ndarray
    syllable_count: int = 0
    interval: tuple[float, float] = (0.0, 0.0)  # seconds: the vowel, the pause or the quiet turn
    original: np.ndarray | None = None  # the same speech without the manipulation


type Conditions = dict[str, list[Signal]]


def to_samples(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE)


def load_waveform(path: Path, end: float | None = None) -> np.ndarray:
    return load_audio(path, end=end).numpy()


def load_reference(path: Path) -> Reference:
    return read_reference(path.with_suffix(".TextGrid"))


def normalize_level(waveform: np.ndarray, gain_db: float = 0.0) -> np.ndarray:
    return (waveform * SPEECH_RMS * 10 ** (gain_db / 20) / waveform.std()).astype(np.float32)


def compute_levels(waveform: np.ndarray) -> np.ndarray:
    """Level in dB of 30 ms frames, with a hop of 10 ms."""
    return 10 * np.log10(sliding_window_view(waveform, 480)[::160].var(1) + 1e-12)


def trim_silence(waveform: np.ndarray, top_db: float) -> np.ndarray:
    levels = compute_levels(waveform)
    frames = np.flatnonzero(levels > levels.max() - top_db)
    return waveform[160 * frames[0] : 160 * frames[-1] + 480]


def apply_fades(waveform: np.ndarray, seconds: float) -> np.ndarray:
    return waveform * scipy.signal.windows.tukey(len(waveform), 2 * to_samples(seconds) / len(waveform))


def add_padding(waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Normalize the level, pad both ends, and add a noise floor at -50 dB."""
    padded = np.pad(normalize_level(waveform), to_samples(PADDING_SECONDS))
    return padded + normalize_level(rng.normal(size=len(padded)), -50)


def run_praat(waveform: np.ndarray, commands: str) -> tuple[np.ndarray, str]:
    """Run `commands` on the selected Sound. Returns the Sound that is selected afterwards, and the Info text."""
    with tempfile.TemporaryDirectory() as directory:
        sound_path, script_path = Path(directory, "sound.wav"), Path(directory, "script.praat")
        soundfile.write(sound_path, normalize_level(waveform, -6), SAMPLE_RATE, "FLOAT")
        script_path.write_text(
            "random_initializeWithSeedUnsafelyButPredictably (0)\n"
            f'sound = Read from file: "sound.wav"\n{commands}\nnowarn Save as 32-bit WAV file: "sound.wav"\n'
        )
        output = subprocess.check_output(["praat", "--no-pref-files", "--run", script_path], text=True)
        return load_waveform(sound_path), output


def iter_recordings(corpus: Path, split: str, max_seconds: float = np.inf) -> Iterator[Path]:
    """The recordings of dev/ in a fixed random order, taking each set in turn."""
    rng = np.random.default_rng(0)
    sets = [rng.permutation(select_split(path.glob("*.flac"), split)) for path in sorted(corpus.glob("dev/*/"))]
    for paths in zip_longest(*sets):
        yield from (path for path in paths if path and soundfile.info(path).duration <= max_seconds)


def load_annotated_signal(path: Path) -> Signal:
    return Signal(normalize_level(load_waveform(path)), len(load_reference(path).syllables))


def build_count_sets(corpus: Path, split: str, size: int) -> Conditions:
    """All recordings of counts/, whatever `size` is. A set of one recording belongs to the test split."""
    conditions = {}
    for table_path in sorted(corpus.glob("counts/*/counts.tsv")):
        with table_path.open(encoding="utf-8") as file:
            rows = csv.DictReader(file, delimiter="\t")
            counts = {table_path.with_name(row["file"]): int(row["syllables"]) for row in rows}
        paths = select_split(counts, split) if len(counts) > 1 else list(counts) if split == "test" else []
        conditions[table_path.parent.name] = [Signal(load_waveform(path), counts[path]) for path in paths]
    conditions["zh-syllables, trimmed"] = [
        signal._replace(waveform=trim_silence(signal.waveform, 30)) for signal in conditions["zh-syllables"]
    ]
    return conditions


def iter_open_syllables(corpus: Path, split: str) -> Iterator[np.ndarray]:
    """At most one syllable from each recording: a stop, nasal or lateral and a monophthong, of 160 to 300 ms."""
    for path in iter_recordings(corpus, split):
        reference = load_reference(path)
        for syllable in reference.syllables:
            phones = [phone for phone in reference.phones if syllable.start <= phone.start < syllable.end - 1e-3]
            labels = [phone.label.lower() for phone in phones]
            is_open = len(labels) == 2 and labels[0] in set("ptkbdglmn") and labels[1] in MONOPHTHONGS
            if is_open and 0.16 <= syllable.end - syllable.start <= 0.3 and min(p.end - p.start for p in phones) > 0.06:
                yield load_waveform(path)[to_samples(syllable.start) : to_samples(syllable.end)]
                break


def repeat_syllable(syllable: np.ndarray, rate: int, rng: np.random.Generator) -> Signal:
    """About 2.5 s at `rate` syllables a second, with jitter in level and duration and a falling F0."""
    count = round(2.5 * rate)
    gap = to_samples(rng.choice([0.0, 0.04]))
    token = np.pad(apply_fades(syllable, 0.008), (0, gap))
    period = len(token) / SAMPLE_RATE
    waveform, _ = run_praat(
        np.concatenate([token * 10 ** rng.normal(0, 1 / 20) for _ in range(count)]),
        f"""
        manipulation = To Manipulation: 0.01, 75, 600
        pitch = Extract pitch tier
        Formula: "self * (1.05 - 0.1 * x / {count * period})"
        plusObject: manipulation
        Replace pitch tier
        duration = Create DurationTier: "duration", 0, {count * period}
        for index to {count}
            Add point: (index - 0.5) * {period}, randomUniform (0.92, 1.08) / {rate * period}
        endfor
        plusObject: manipulation
        Replace duration tier
        selectObject: manipulation
        Get resynthesis (overlap-add)
        """,
    )
    return Signal(add_padding(waveform, rng), count)


def build_repetitions(corpus: Path, split: str, size: int) -> Conditions:
    rng, syllables = np.random.default_rng(0), cycle(iter_open_syllables(corpus, split))
    return {
        f"{rate} a second": [repeat_syllable(next(syllables), rate, rng) for _ in range(max(1, size // 4))]
        for rate in REPETITION_RATES
    }


def find_loop(vowel: np.ndarray) -> tuple[int, float]:
    """The lag in the second half of `vowel` that best matches its first 20 ms, and the correlation at that lag."""
    windows = sliding_window_view(vowel, 320)
    windows = windows / np.linalg.norm(windows, axis=1, keepdims=True)
    correlations = windows[len(vowel) // 2 :] @ windows[0]
    return len(vowel) // 2 + int(correlations.argmax()), float(correlations.max())


def is_stationary(vowel: np.ndarray) -> bool:
    """True if the vowel is periodic and its level varies by under 3 dB, so that a loop adds no syllabic rhythm."""
    return len(vowel) >= to_samples(0.09) and np.ptp(compute_levels(vowel)) < 3 and find_loop(vowel)[1] > 0.8


def iter_vowels(corpus: Path, split: str) -> Iterator[np.ndarray]:
    """Stationary centres of monophthongs, alternately from dev/ and from Mandarin syllables with a level tone."""

    def iter_dev_vowels() -> Iterator[np.ndarray]:
        for path in iter_recordings(corpus, split):
            waveform = load_waveform(path)
            centres = (
                waveform[to_samples(vowel.start + 0.02) : to_samples(vowel.end - 0.02)]
                for vowel in load_reference(path).nuclei
                if vowel.label.lower() in MONOPHTHONGS
            )
            yield from islice(filter(is_stationary, centres), 1)

    def iter_mandarin_vowels() -> Iterator[np.ndarray]:
        for path in select_split(corpus.glob("counts/zh-syllables/*.opus"), split):
            if re.fullmatch("[^aeiou]*[aeiou]1", path.stem):
                voiced = trim_silence(load_waveform(path), 10)
                windows = sliding_window_view(voiced[len(voiced) // 4 :], to_samples(0.12))[::160]
                yield min(windows, key=lambda window: np.ptp(compute_levels(window)))

    for pair in zip(cycle(iter_dev_vowels()), cycle(filter(is_stationary, iter_mandarin_vowels()))):
        yield from pair


def sustain_by_overlap_add(vowel: np.ndarray, seconds: float) -> np.ndarray:
    """Praat lengthens by a factor of at most 3 in one pass. It treats both edges as voiceless, so they are cropped."""
    margin = to_samples(0.06)
    while len(vowel) < to_samples(seconds):
        factor = min(3, (to_samples(seconds) + 3 * margin) / len(vowel))
        vowel = run_praat(vowel, f"Lengthen (overlap-add): 75, 600, {factor}")[0][margin:-margin]
    return vowel[: to_samples(seconds)]


def sustain_by_looping(vowel: np.ndarray, seconds: float) -> np.ndarray:
    """Repeat the vowel with pitch-synchronous cross-fades of 20 ms."""
    lag, ramp = find_loop(vowel)[0], np.linspace(0, 1, 320)
    loop = vowel[:lag].copy()
    loop[:320] = ramp * vowel[:320] + (1 - ramp) * vowel[lag : lag + 320]
    return np.resize(loop, to_samples(seconds))


def build_sustained_vowels(corpus: Path, split: str, size: int) -> Conditions:
    rng = np.random.default_rng(0)
    vowels = list(zip(islice(iter_vowels(corpus, split), size), np.geomspace(2, 10, size).tolist(), strict=True))
    return {
        name: [
            Signal(
                add_padding(apply_fades(sustain(vowel, seconds), 0.04), rng),
                1,
                (PADDING_SECONDS, PADDING_SECONDS + seconds),
            )
            for vowel, seconds in vowels
        ]
        for name, sustain in (("overlap-add", sustain_by_overlap_add), ("looped", sustain_by_looping))
    }


def measure_median_f0(waveform: np.ndarray) -> float:
    commands = 'To Pitch: 0, 100, 700\nf0 = Get quantile: 0, 0, 0.5, "Hertz"\nwriteInfo: f0\nselectObject: sound'
    return float(run_praat(waveform, commands)[1])


def build_high_pitch(corpus: Path, split: str, size: int) -> Conditions:
    """Speech after Praat's Change gender, and the real children's recordings with the highest median F0."""
    # The German labels count syllables that have no nucleus, which alone is a count error of 6%.
    paths = (path for path in iter_recordings(corpus, split, 5.0) if path.parent.name != "de-emodb")
    originals = [load_annotated_signal(path) for path in islice(paths, size)]
    conditions = {"unmodified": originals}
    for f0, formant_ratio in FORMANT_RATIO_BY_F0.items():
        command = f"Change gender: 75, 600, {formant_ratio}, {f0}, 1, 1"
        conditions[f"F0 {f0} Hz"] = [
            signal._replace(waveform=normalize_level(run_praat(signal.waveform, command)[0]), original=signal.waveform)
            for signal in originals
        ]
    children = map(load_annotated_signal, select_split(corpus.glob("dev/en-children/*.flac"), split))
    conditions["real children"] = sorted(children, key=lambda signal: -measure_median_f0(signal.waveform))[:size]
    return conditions


def load_turn(paths: Iterator[Path], min_seconds: float) -> np.ndarray:
    """Concatenate recordings from `paths`, without their leading and trailing silence, up to `min_seconds` or more."""
    parts: list[np.ndarray] = []
    while sum(map(len, parts)) < to_samples(min_seconds):
        syllables = load_reference(path := next(paths)).syllables
        speech = load_waveform(path)[to_samples(syllables[0].start) : to_samples(syllables[-1].end + 0.1)]
        parts.append(normalize_level(apply_fades(speech, 0.005)))
    return np.concatenate(parts)


def build_background_voice(corpus: Path, split: str, size: int) -> Conditions:
    """Two turns of at least 8 s by one speaker around a pause of 6 s, with another speaker 25 dB lower throughout."""
    paths_by_speaker: dict[tuple[Path, str], list[Path]] = {}
    for path in iter_recordings(corpus, split, 8.0):
        paths_by_speaker.setdefault((path.parent, get_speaker(path)), []).append(path)
    speakers, signals = [cycle(paths) for paths in paths_by_speaker.values()], []
    for index in range(max(1, size // 4)):
        first, second = (load_turn(speakers[index % len(speakers)], 8.0) for _ in range(2))
        original = np.concatenate([first, np.zeros(to_samples(6.0), np.float32), second])
        background = load_turn(speakers[(index + 1) % len(speakers)], len(original) / SAMPLE_RATE)[: len(original)]
        pause_start = len(first) / SAMPLE_RATE
        mixture = original + normalize_level(background, -25)
        signals.append(Signal(mixture, interval=(pause_start, pause_start + 6.0), original=original))
    return {"voice at -25 dB": signals}


def build_quiet_turns(corpus: Path, split: str, size: int) -> Conditions:
    """A recording attenuated by 30 dB, directly before or after another speaker's."""
    paths = islice(iter_recordings(corpus, split, 5.0), max(2, size // 2))
    turns = [normalize_level(load_waveform(path)) for path in paths]
    conditions: Conditions = {"before a loud turn": [], "after a loud turn": []}
    for original, loud in zip(turns, turns[1:] + turns[:1], strict=True):
        quiet = normalize_level(original, -30)
        for name, parts, offset in zip(conditions, ([quiet, loud], [loud, quiet]), (0, len(loud)), strict=True):
            interval = (offset / SAMPLE_RATE, (offset + len(quiet)) / SAMPLE_RATE)
            conditions[name].append(Signal(np.concatenate(parts), interval=interval, original=original))
    return conditions


def make_stuttering_hiss(rng: np.random.Generator) -> np.ndarray:
    """4 s of high-pass noise, gated at random intervals of 40 to 350 ms."""
    highpass = scipy.signal.butter(1, rng.choice([20, 500, 3000]), "highpass", fs=SAMPLE_RATE, output="sos")
    hiss = scipy.signal.sosfilt(highpass, rng.normal(size=to_samples(4.0)))
    gate = np.repeat(np.resize([rng.choice([0.0, 0.03]), 1.0], 100), rng.integers(640, 5600, 100))[: len(hiss)]
    return normalize_level(hiss * gate, rng.uniform(-40, 0))


def make_silent_line(rng: np.random.Generator) -> np.ndarray:
    """4 s of an idle telephone channel: noise and mains hum at 8 kHz, quantized to the smallest step of mu-law."""
    time = np.arange(32_000) / 8000
    hum = rng.choice([0.0, 0.3]) * np.sin(2 * np.pi * rng.choice([50, 60]) * time)
    steps = np.round(rng.normal(0, rng.choice([0.13, 0.16, 0.25, 1.0]), len(time)) + hum)
    return soxr.resample(steps * 8 / 32_768, 8000, SAMPLE_RATE).astype(np.float32)


def build_line_noise(corpus: Path, split: str, size: int) -> Conditions:
    rng = np.random.default_rng(SPLITS.index(split))
    return {
        name: [Signal(make_noise(rng)) for _ in range(max(1, size // 2))]
        for name, make_noise in (("stuttering hiss", make_stuttering_hiss), ("silent telephone line", make_silent_line))
    }


def load_sounds(paths: list[Path], split: str) -> list[Signal]:
    """The first 10 s of each file in `split`."""
    return [Signal(load_waveform(path, end=10.0)) for path in select_split(paths, split, by_file=True)]
