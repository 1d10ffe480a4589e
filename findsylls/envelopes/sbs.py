"""Spectral band subtraction (Liberman 2020)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import SAMPLE_RATE, padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames


class SBS(nn.Module):
    """Spectral magnitude below `pivot` Hz minus that above it, smoothed: high in vowels, zero in fricatives.

    `(batch, time)` samples give `Frames` of one channel at 100 Hz. More `smoothing` gives fewer peaks.

    Args:
        low, high: the frequency range, in Hz.
        smoothing: points of the Hamming window that is run forwards and backwards over the 100 Hz trace.
        normalize: divide by the item's maximum.

    `weights`, one for each DFT bin in that band, is a frozen parameter; `requires_grad_()` makes it trainable.
    """

    window: Tensor
    taps: Tensor
    kernel: Tensor

    def __init__(
        self, pivot: float = 3000.0, low: float = 0.0, high: float = 8000.0, smoothing: int = 7, normalize: bool = True
    ) -> None:
        super().__init__()
        if smoothing < 1 or smoothing % 2 == 0:
            raise ValueError(f"smoothing must be an odd number of frames, not {smoothing}")
        self.pivot, self.low, self.high, self.smoothing, self.normalize = (pivot, low, high, smoothing, normalize)
        self.size, self.hop = 256, 160
        self.rate, self.offset = SAMPLE_RATE / self.hop, self.size / 2 / SAMPLE_RATE

        spacing = SAMPLE_RATE / self.size
        self.first, self.last = int(low / spacing) + 1, min(math.ceil(high / spacing), self.size // 2)
        weights = torch.where(torch.arange(self.first, self.last) * spacing < pivot, 1.0, -1.0)
        self.weights = nn.Parameter(weights, requires_grad=False)
        taps = torch.hamming_window(smoothing, periodic=False)
        taps /= taps.sum()
        two_pass_kernel = dsp.apply_fir_filter(F.pad(taps[None], [smoothing - 1] * 2), taps)[0]
        self.register_buffer("window", torch.hamming_window(self.size), persistent=False)
        self.register_buffer("taps", F.pad(taps, [smoothing // 2] * 2), persistent=False)
        self.register_buffer("kernel", two_pass_kernel, persistent=False)
        self.needs_whole_recording = normalize

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        frames, counts = dsp.frame_signal(waveform, lengths, self.size, self.hop)
        if frames.is_cpu and not padded.is_tracing() and int((frames.size(1) - counts).sum()) > 100 * frames.size(0):
            # With over a second of padding per item, a CPU is faster processing unpadded items one at a time.
            sizes: list[int] = counts.clamp(min=1).tolist()
            rows = [self._compute_trace(frames[row : row + 1, :size]) for row, size in enumerate(sizes)]
            trace = torch.cat([padded.pad_to_length(row, frames.size(1)) for row in rows])
        else:
            trace = self._compute_trace(frames)
        trace = padded.fill_padding(self._smooth_trace(trace, counts), counts)
        if self.normalize:
            trace = trace / trace.amax(1, keepdim=True).clamp(min=1e-12)
        return Frames(trace[..., None], counts, self.rate, self.offset)

    def _compute_trace(self, frames: Tensor) -> Tensor:
        return torch.cat([self._subtract_bands(block) for block in dsp.split_into_cache_blocks(frames)], 1)

    def _subtract_bands(self, frames: Tensor) -> Tensor:
        if self.first > 1:  # a frame's mean reaches only the two lowest bins of a Hamming window's DFT
            spectrum = torch.fft.rfft(frames * self.window)
        else:
            spectrum = torch.fft.rfft((frames - frames.mean(2, keepdim=True)).mul_(self.window))
        return dsp.matmul(dsp.compute_magnitude(spectrum[..., self.first : self.last]), self.weights).relu()

    def _smooth_trace(self, trace: Tensor, counts: Tensor) -> Tensor:
        radius = self.smoothing - 1
        index = torch.arange(-radius, trace.size(1) + radius, device=trace.device)
        nearest = torch.minimum(index, counts[:, None] - 1).clamp(min=0)
        reflected = padded.gather(trace, nearest + nearest - index).lerp(trace.gather(1, nearest), 2.0)
        smooth = dsp.apply_fir_filter(reflected, self.kernel)
        if padded.is_tracing() or int(counts.min()) <= 3 * self.smoothing:
            # The published method filters a trace that is too short to reflect in one zero-padded pass.
            single_pass = dsp.apply_fir_filter(F.pad(padded.fill_padding(trace, counts), [radius, radius]), self.taps)
            smooth = torch.where(counts[:, None] > 3 * self.smoothing, smooth, single_pass)
        return smooth
