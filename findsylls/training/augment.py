"""Batched waveform and spectrogram augmentations. Each item has its own random parameters."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from findsylls import SAMPLE_RATE, padded
from findsylls.training.corpus import SPEECH_RMS


class BatchRandom:
    """Draws one value for each row of `batch`, as (batch, 1) on its device."""

    def __init__(self, batch: Tensor) -> None:
        self.row_count, self.device = len(batch), batch.device

    def uniform(self, low: float, high: float) -> Tensor:
        return torch.empty(self.row_count, 1, device=self.device).uniform_(low, high)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def gain(self, low_db: float, high_db: float) -> Tensor:
        return 10 ** (self.uniform(low_db, high_db) / 20)

    def bernoulli(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability

    def curve(self, knot_count: int, size: int) -> Tensor:
        """(batch, size): linear interpolation between normally distributed knots."""
        knots = torch.randn(self.row_count, 1, knot_count, device=self.device)
        return F.interpolate(knots, size, mode="linear", align_corners=True)[:, 0]

    def select_rows(self, probability: float) -> Tensor:
        """A random subset of the row indices. Its size is drawn on the host, so the device is not synchronized."""
        count = int(probability * self.row_count + float(torch.rand(())))
        return torch.randperm(self.row_count, device=self.device)[:count]


def sample_time_warp(vowels: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A varying tempo that also shortens or lengthens vowels; `vowels` is (batch, frame), and 1 inside one.

    Returns the fractional source frame for each of `size` output frames, and the tempo there.
    """
    random, frame_count, frame = BatchRandom(vowels), vowels.size(1), padded.make_positions(vowels)
    overall = torch.where(random.bernoulli(0.75), random.log_uniform(0.6, 1.45), 1.0)
    drift = random.curve(2 + frame_count // 14, frame_count) * random.uniform(0, 0.35)
    stress = random.curve(2 + frame_count // 17, frame_count) * random.bernoulli(0.5) * random.uniform(0, 1.2)
    durations = (drift + vowels * stress.clamp(-1.8, 0.7)).exp() / overall
    # In some items, the middle of one vowel is sustained for up to a second.
    interior = -padded.running_max(-vowels, 3, 3) * (frame < size // 2)
    sustained = interior * ((frame - (interior * torch.rand_like(interior)).argmax(1, keepdim=True)).abs() < 8)
    sustained /= sustained.sum(1, keepdim=True).clamp(min=1)
    durations += random.bernoulli(0.1) * random.log_uniform(15, 100) * sustained
    durations *= (size / durations.sum(1, keepdim=True)).clamp(min=1)  # the source must fill the output
    steps = torch.arange(size, device=vowels.device).repeat(len(vowels), 1).float()
    starts = durations.cumsum(1) - durations
    source = torch.searchsorted(starts, steps, right=True) - 1
    tempo = 1 / durations.gather(1, source)
    return source + (steps - starts.gather(1, source)) * tempo, tempo


def sample_turn(speech: Tensor) -> Tensor:
    """(batch, frame), true from a random pause in the first half to a later pause or the end.

    `speech` is 1 outside pauses. A row with no pause after speech in its first half is all false.
    """
    frame, frame_count = padded.make_positions(speech), speech.size(1)
    score = (speech < 0.01) * (speech.cumsum(1) > 30) * torch.rand_like(speech)
    start_score, start = (score * (frame < frame_count // 2)).max(1, keepdim=True)
    end_score, end = (score * (frame > start + BatchRandom(speech).uniform(100, 700))).max(1, keepdim=True)
    return (start_score > 0) & (frame >= start) & ((end_score == 0) | (frame < end))


def augment_waveform(audio: Tensor) -> None:
    """Add reverberation, noise, hum, transients, clipping and quantization to (batch, sample) audio, in place."""
    transforms = {
        _reverberate: 0.2,
        _add_noise: 0.55,
        _add_hum: 0.15,
        _add_transient: 0.2,
        _clip: 0.05,
        _quantize: 0.15,
    }
    for transform, probability in transforms.items():
        if len(rows := BatchRandom(audio).select_rows(probability)):
            audio[rows] = transform(audio[rows])


def apply_random_eq(spectra: Tensor) -> Tensor:
    """Simulate microphones, band limits and codecs on (batch, frame, bin) power spectra."""
    random, band_count = BatchRandom(spectra), 48
    hertz = torch.linspace(0, SAMPLE_RATE / 2, spectra.size(2), device=spectra.device)
    band = ((hertz / 700).log1p() / 2.53 * band_count).long()  # the mel scale
    response = (random.curve(7, band_count) * random.uniform(0, 2)).exp()[:, band]
    notch = random.bernoulli(0.2) & ((band - random.uniform(0, band_count)).abs() < random.uniform(0, band_count / 10))
    cutoff = torch.where(random.bernoulli(0.2), random.uniform(3400, 4000), random.uniform(5000, 20_000))
    highpass = 1 + (torch.where(random.bernoulli(0.2), random.uniform(50, 400), 1.0) / (hertz + 1)) ** 4
    response = response * torch.where(notch, 1e-4, 1.0) * torch.where(hertz < cutoff, 1.0, 1e-8) / highpass**2
    codec_noise = (
        torch.randn_like(spectra[..., :band_count]) * (random.bernoulli(0.3) * random.uniform(0, 0.7))[..., None]
    )
    return spectra * response[:, None] * codec_noise.exp()[..., band]


def warp_frequencies(spectra: Tensor) -> Tensor:
    """Move the formants of half of the items by a few percent each, as between speakers."""
    random, bin_count = BatchRandom(spectra), spectra.size(2)
    index = torch.arange(bin_count, device=spectra.device)
    source = (index * (1 + 0.04 * random.bernoulli(0.5) * random.curve(5, bin_count))).clamp(0, bin_count - 1)
    return spectra @ (1 - (source[:, None] - index[:, None]).abs()).relu()


def _get_times(audio: Tensor) -> Tensor:
    return padded.make_positions(audio) / SAMPLE_RATE


def _get_frequencies(audio: Tensor) -> Tensor:
    return torch.fft.rfftfreq(audio.size(1), 1 / SAMPLE_RATE, device=audio.device)


def _scale_to_speech(sound: Tensor, low_db: float, high_db: float) -> Tensor:
    """Give each row a random RMS, in dB relative to the speech."""
    rms = sound.norm(dim=1, keepdim=True) / math.sqrt(sound.size(1))
    return sound * (SPEECH_RMS * BatchRandom(sound).gain(low_db, high_db) / rms)


def _generate_noise(magnitudes: Tensor, size: int) -> Tensor:
    return torch.fft.irfft(torch.randn_like(magnitudes, dtype=torch.complex64) * magnitudes, size)


def _reverberate(audio: Tensor) -> Tensor:
    random, times = BatchRandom(audio), _get_times(audio)[:SAMPLE_RATE]
    response = torch.randn_like(audio[:, :SAMPLE_RATE]) * (-6.9 * times / random.uniform(0.1, 0.8)).exp()
    response *= random.gain(-18, 2) / response.norm(dim=1, keepdim=True)
    response[:, 0] = 1
    return torch.fft.irfft(torch.fft.rfft(audio) * torch.fft.rfft(response, audio.size(1)), audio.size(1))


def _add_noise(audio: Tensor) -> Tensor:
    random, hertz = BatchRandom(audio), _get_frequencies(audio)
    magnitudes = (hertz + 30) ** -random.uniform(0, 1.2) * random.curve(12, len(hertz)).exp()
    noise = _generate_noise(torch.where(random.bernoulli(0.35), 1.0, magnitudes), audio.size(1))
    return audio + _scale_to_speech(noise * (random.curve(14, audio.size(1)) * random.bernoulli(0.2)).exp(), -50, -3)


def _add_hum(audio: Tensor) -> Tensor:
    """Mains hum or a steady tone, with harmonics."""
    random = BatchRandom(audio)
    pitch = torch.where(random.bernoulli(0.6), random.uniform(48, 62), random.log_uniform(90, 2000))
    tone = (
        (2 * math.pi * pitch * _get_times(audio)).sin() * random.log_uniform(0.01, 30) + random.uniform(0, 1)
    ).tanh()
    return audio + _scale_to_speech(tone - tone.mean(1, keepdim=True), -40, -5)


def _add_transient(audio: Tensor) -> Tensor:
    """A knock or a click: noise with an abrupt onset and an exponential decay."""
    random = BatchRandom(audio)
    elapsed = _get_times(audio) - random.uniform(0, audio.size(1) / SAMPLE_RATE)
    envelope = (-elapsed.abs() / random.log_uniform(0.002, 0.08)).exp() * (elapsed >= 0)
    noise = _generate_noise(1 / (1 + (_get_frequencies(audio) / random.log_uniform(60, 8000)) ** 2), audio.size(1))
    return audio + envelope * _scale_to_speech(noise, -10, 40)


def _clip(audio: Tensor) -> Tensor:
    limit = audio.abs().amax(1, keepdim=True) * BatchRandom(audio).uniform(0.15, 0.8)
    return audio.clamp(-limit, limit)


def _quantize(audio: Tensor) -> Tensor:
    step = (audio.abs().amax(1, keepdim=True) + 1e-9) / BatchRandom(audio).log_uniform(24, 1000)
    return (audio / step).round() * step
