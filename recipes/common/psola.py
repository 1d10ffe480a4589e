"""Pitch-synchronous overlap-add (Moulines and Charpentier 1990): real speech with another pitch and timing."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, signal

from findsylls import SAMPLE_RATE

_HOP, _WINDOW = 160, 640  # of the pitch analysis, in samples
_MIN_PERIOD, _MAX_PERIOD = 30, 240
_UNVOICED_HOP = 80
_LOWPASS = signal.butter(2, 900, fs=SAMPLE_RATE)


class Psola:
    """The analysis of one waveform. Positions are in samples."""

    def __init__(self, audio: np.ndarray) -> None:
        self.audio = audio
        lowpassed = signal.filtfilt(*_LOWPASS, audio - audio.mean())
        self.periods, self.is_voiced = _estimate_periods(lowpassed)
        self.marks = self._find_marks(lowpassed * np.sign(np.sum(lowpassed**3)))

    def get_pitch(self, positions: np.ndarray) -> np.ndarray:
        """The fundamental frequency in Hz, interpolated across unvoiced intervals."""
        return SAMPLE_RATE / np.interp(positions / _HOP, np.arange(len(self.periods)), self.periods)

    def synthesize(
        self, positions: np.ndarray, pitch: np.ndarray, roughness: np.ndarray | float, rng: np.random.Generator
    ) -> np.ndarray:
        """One output sample for each source position, at `pitch` Hz where the source is voiced.

        `roughness` is the relative jitter of the periods; the shimmer is three times that.
        """
        size, roughness = len(positions), np.broadcast_to(roughness, positions.shape)
        cycles = np.cumsum(pitch) / SAMPLE_RATE
        epochs = np.interp(np.arange(0.5, cycles[-1]), cycles, np.arange(size))
        epochs = epochs[self.is_voiced_at(positions[epochs.astype(int)])]
        index = epochs.astype(int)
        # Dither varies the grain from period to period where the source is stretched, as a real voice varies.
        dithered = positions[index] + rng.uniform(0, 80) * rng.normal(size=len(index))
        nearest = np.searchsorted((self.marks[1:] + self.marks[:-1]) / 2, dithered)
        centres, periods = self.marks[nearest], SAMPLE_RATE / pitch[index]
        radii = np.minimum(SAMPLE_RATE / self.get_pitch(centres), rng.uniform(1, 3) * periods)
        jitter, shimmer = roughness[index] * rng.normal(size=(2, len(index)))
        voiced = self._overlap_add(centres, epochs + jitter * periods, radii, np.exp(3 * shimmer), size)
        # Overlapping grains change the level, so that of the source is restored.
        level = np.interp(positions, np.arange(len(self.audio)), _compute_level(self.audio))
        voiced *= np.minimum(level / (_compute_level(voiced) + 1e-9), 4)

        index = np.arange(0, size, _UNVOICED_HOP)
        # Evenly spaced repetitions of stretched noise would have a pitch.
        scatter = 40 * np.abs(np.gradient(positions)[index] - 1).clip(max=1) * rng.normal(size=len(index))
        gains, radii = ~self.is_voiced_at(positions[index]), np.full(len(index), _UNVOICED_HOP)
        return voiced + self._overlap_add((positions[index] + scatter).round(), index, radii, gains, size)

    def is_voiced_at(self, positions: np.ndarray) -> np.ndarray:
        return self.is_voiced[(positions / _HOP).round().astype(int).clip(0, len(self.is_voiced) - 1)]

    def _find_marks(self, lowpassed: np.ndarray) -> np.ndarray:
        """The largest peak of each period."""
        marks = [0]
        while True:
            period = int(self.periods[marks[-1] // _HOP])
            first = marks[-1] + period * 3 // 4
            if first >= len(lowpassed):
                return np.array(marks)
            marks.append(first + int(lowpassed[first : first + period * 6 // 10].argmax()))

    def _overlap_add(
        self, centres: np.ndarray, epochs: np.ndarray, radii: np.ndarray, gains: np.ndarray, size: int
    ) -> np.ndarray:
        """Copy a Hann-windowed grain from each of the source's `centres` to each of the output's `epochs`."""
        radius = int(radii.max(initial=1))
        targets = epochs.astype(int)[:, None] + np.arange(-radius, radius + 1)
        offsets = targets - epochs[:, None]
        windows = np.cos(np.pi / 2 * (offsets / radii[:, None]).clip(-1, 1).astype(np.float32)) ** 2
        grains = np.interp(centres[:, None] + offsets, np.arange(len(self.audio)), self.audio, 0, 0)
        weights = (grains * windows * gains[:, None]).ravel()
        return np.bincount(targets.clip(-1, size).ravel() + 1, weights, size + 2)[1:-1].astype(float)


def _estimate_periods(audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The period in samples and the voicing decision every `_HOP` samples, by normalized autocorrelation."""

    def autocorrelate(frames: np.ndarray) -> np.ndarray:
        return fft.irfft(np.abs(fft.rfft(frames, 1024)) ** 2)[..., : _MAX_PERIOD + 2]

    window = np.hanning(_WINDOW)
    frames = sliding_window_view(np.pad(audio, _WINDOW // 2), _WINDOW)[::_HOP]
    correlation = autocorrelate(frames * window) / autocorrelate(window)
    energy = correlation[:, 0] + 1e-20
    correlation = correlation / energy[:, None]
    lags = np.arange(_MIN_PERIOD, _MAX_PERIOD + 1)
    is_peak = (correlation[:, lags] > correlation[:, lags - 1]) & (correlation[:, lags] > correlation[:, lags + 1])
    scores = correlation[:, lags] * is_peak - 0.05 * np.log2(lags / _MIN_PERIOD)  # multiples of the period score less
    is_voiced = ndimage.median_filter((scores.max(1) > 0.42) & (energy > 3e-4 * energy.max()), 3)
    if not is_voiced.any():
        return np.full(len(frames), 100.0), is_voiced
    periods = ndimage.median_filter(lags[scores.argmax(1)][is_voiced], 5)
    return np.interp(np.arange(len(frames)), np.flatnonzero(is_voiced), periods), is_voiced


def _compute_level(audio: np.ndarray) -> np.ndarray:
    return np.sqrt(ndimage.uniform_filter1d(ndimage.uniform_filter1d(audio**2, 400), 240).clip(min=0))
