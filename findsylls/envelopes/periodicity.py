"""Periodicity (Xie and Niyogi 2006)."""

import torch
from torch import Tensor, nn

from findsylls import SAMPLE_RATE, padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames


class Periodicity(nn.Module):
    """The highest peak of the normalized autocorrelation: about 0.9 in vowels and 0.45 in obstruents.

    `(batch, time)` samples give `Frames` of one channel. Widen the lags from `shortest` to `longest` for high or low
    voices, and `window` with them.

    All arguments are in samples. The default lags cover pitches from 67 to 400 Hz.
    """

    overlap: Tensor

    def __init__(self, window: int = 400, hop: int = 160, shortest: int = 40, longest: int = 240) -> None:
        super().__init__()
        self.window, self.hop, self.shortest, self.longest = window, hop, shortest, longest
        self.rate, self.offset = SAMPLE_RATE / hop, window / 2 / SAMPLE_RATE
        self.register_buffer("overlap", 1 - torch.arange(shortest, longest + 1) / window, persistent=False)
        self.chunk_alignment = hop

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        frames, counts = dsp.frame_signal(waveform, lengths, self.window, self.hop)
        trace = torch.cat([self._find_highest_peak(block) for block in dsp.split_into_cache_blocks(frames)], 1)
        return Frames(padded.fill_padding(trace, counts)[..., None], counts, self.rate, self.offset)

    def _find_highest_peak(self, frames: Tensor) -> Tensor:
        size = self.window + self.longest
        correlation = torch.fft.irfft(dsp.compute_power(torch.fft.rfft(frames, size)), size)
        lags = correlation[..., self.shortest : self.longest + 1] / self.overlap
        # 1 where the curve rises; arithmetic on these is several times faster than boolean masks on a CPU.
        rises = lags.detach().diff().sign_().relu_()
        not_peak = 1 - (rises[..., :-1] - rises[..., 1:]).relu_()
        peak = (lags[..., 1:-1] - 1e30 * not_peak).amax(2)
        return torch.where(peak > -1e29, peak, lags.amax(2)) / correlation[..., 0].clamp(min=1e-20)
