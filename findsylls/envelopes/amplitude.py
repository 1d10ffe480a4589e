"""Broadband amplitude envelopes."""

import math

import torch
from torch import Tensor, nn

from findsylls import SAMPLE_RATE, padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames


class RMS(nn.Module):
    """Root mean square in a rectangular window. `window` and `hop` are in samples.

    `(batch, time)` samples give `Frames` of one channel. A longer window attenuates more consonants. Without
    `center`, the first window begins at time 0.

    With `db`, 0 is the item's loudest frame.
    """

    def __init__(self, window: int = 1024, hop: int = 256, center: bool = True, db: bool = False) -> None:
        super().__init__()
        self.window, self.hop, self.center, self.db = window, hop, center, db
        self.rate = SAMPLE_RATE / hop
        self.offset = 0.0 if center else window / 2 / SAMPLE_RATE
        self.chunk_alignment, self.needs_whole_recording = hop, db

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        if self.center:
            frames, counts = dsp.frame_signal_centered(waveform, lengths, self.window, self.hop)
        else:
            frames, counts = dsp.frame_signal(waveform, lengths, self.window, self.hop)
        trace = padded.fill_padding(torch.linalg.vector_norm(frames, dim=2), counts) / math.sqrt(self.window)
        if self.db:
            trace = dsp.power_to_db(trace.square())
            trace = padded.fill_padding(trace - trace.amax(1, keepdim=True), counts)
        return Frames(trace[..., None], counts, self.rate, self.offset)


class Intensity(nn.Module):
    """Praat's intensity in dB: variance under a near-Gaussian window twice `duration` seconds long.

    `(batch, time)` samples give `Frames` of one channel, `hop` samples apart. Lengthen `duration` for low voices, whose
    pitch periods would otherwise cause ripple.
    """

    weights: Tensor

    def __init__(self, duration: float = 0.064, hop: int = 256) -> None:
        super().__init__()
        self.duration, self.hop = duration, hop
        self.rate = SAMPLE_RATE / hop
        weights = torch.kaiser_window(2 * round(duration * SAMPLE_RATE), periodic=False, beta=20.0)
        self.register_buffer("weights", weights / weights.sum(), persistent=False)
        self.chunk_alignment = hop

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        frames, counts = dsp.frame_signal_centered(waveform, lengths, self.weights.size(0), self.hop)
        blocks = dsp.split_into_cache_blocks(frames)
        variances = [dsp.matmul((block - block.mean(2, keepdim=True)).square(), self.weights) for block in blocks]
        trace = padded.fill_padding(dsp.power_to_db(torch.cat(variances, 1)), counts)
        return Frames(trace[..., None], counts, self.rate, 0.0)


class LowPass(nn.Module):
    """The rectified signal through a Butterworth low-pass, forwards and backwards.

    `(batch, time)` samples give `Frames` of one channel. Raise `cutoff` (Hz) for fast speech; a higher `order` cuts
    more steeply and rings more.

    The filter acts in the frequency domain, because its recursion is unstable in float32.
    """

    def __init__(self, cutoff: float = 5.0, order: int = 4) -> None:
        super().__init__()
        self.cutoff, self.order = cutoff, order
        self.rate = float(SAMPLE_RATE)
        self.decay_samples = round(1.5 * order / cutoff * SAMPLE_RATE)  # the response has fallen below 1e-6
        self.receptive_field_seconds = (self.decay_samples / SAMPLE_RATE, self.decay_samples / SAMPLE_RATE)

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        rectified = padded.fill_padding(padded.pad_to_length(waveform.float(), 1), lengths).abs()
        size = dsp.get_fft_size(rectified.size(1) + self.decay_samples)
        spectrum = torch.fft.rfft(rectified, size)
        relative = (padded.make_positions(spectrum) * self.rate / self.cutoff / size).clamp(max=100.0)
        trace = torch.fft.irfft(spectrum / (1 + relative ** (2 * self.order)), size)[:, : rectified.size(1)]
        return Frames(padded.fill_padding(trace, lengths)[..., None], lengths, self.rate, 0.0)


class Hilbert(nn.Module):
    """Magnitude of the analytic signal, as from one FFT of each item at its own length.

    `(batch, time)` samples give `Frames` of one channel, at the rate of the samples.
    """

    needs_whole_recording = True

    def __init__(self) -> None:
        super().__init__()
        self.rate = float(SAMPLE_RATE)

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        signal = padded.fill_padding(padded.pad_to_length(waveform.float(), 1), lengths)
        size = dsp.get_fft_size(2 * signal.size(1))
        kernel = _make_circular_hilbert_kernel(lengths.clamp(min=1)[:, None], size)
        quadrature = torch.fft.irfft(torch.fft.rfft(signal, size) * torch.fft.rfft(kernel), size)
        trace = (signal.square() + quadrature[:, : signal.size(1)].square() + 1e-36).sqrt()
        return Frames(padded.fill_padding(trace, lengths)[..., None], lengths, self.rate, 0.0)


def _make_circular_hilbert_kernel(period: Tensor, size: int) -> Tensor:
    """The closed form of each item's circular transform, so that one FFT size suits all lengths."""
    lag = (torch.arange(size, device=period.device) + size // 2) % size - size // 2
    lag = (lag + period // 2) % period - period // 2
    odd_lag, odd_period = lag % 2 == 1, period % 2
    tangent = torch.tan(math.pi * lag / (period * (1 + odd_period)))
    return torch.where(odd_lag, (2 - odd_period) / tangent, -odd_period * tangent) / period
