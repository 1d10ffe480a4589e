"""Classical features: `(waveform, lengths) -> Frames` at 50 Hz, with frame i at 0.02 i seconds."""

import torch
from torch import Tensor, nn
from torchaudio.functional import create_dct, melscale_fbanks

from findsylls import SAMPLE_RATE, padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames


class MelPower(nn.Module):
    """Energy in Slaney's area-normalized mel bands: (batch, frame, 400 samples) -> (batch, frame, band)."""

    window: Tensor
    filters: Tensor

    def __init__(self, bands: int, low: float = 0.0, high: float = 8000.0) -> None:
        super().__init__()
        self.size = 400
        with torch.device("cpu"):  # it cannot be computed on the meta device
            filters = melscale_fbanks(self.size // 2 + 1, low, high, bands, SAMPLE_RATE, "slaney", "slaney")
        self.register_buffer("window", torch.hann_window(self.size), persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        blocks = dsp.split_into_cache_blocks(frames)
        return torch.cat([self.compute_bands(self.compute_spectra(block)) for block in blocks], 1)

    def compute_spectra(self, frames: Tensor) -> Tensor:
        return dsp.compute_power(torch.fft.rfft(frames * self.window))

    def compute_bands(self, spectra: Tensor) -> Tensor:
        return dsp.matmul(spectra, self.filters)


class LogMel(nn.Module):
    """Mel bands in dB, floored 80 dB below the item's maximum. With `relative`, that maximum is 0.

    `(batch, time)` samples give `Frames` of `bands` channels, `hop` samples apart. `relative` makes the output
    gain-invariant.
    """

    needs_whole_recording = True  # for the floor, even without `relative`

    def __init__(self, bands: int = 80, hop: int = 320, relative: bool = True) -> None:
        super().__init__()
        self.bands, self.hop, self.relative = bands, hop, relative
        self.rate = SAMPLE_RATE / hop
        self.mel = MelPower(bands)
        self.chunk_alignment = hop

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        frames, counts = dsp.frame_signal_centered(waveform, lengths, self.mel.size, self.hop)
        level = dsp.power_to_db(padded.fill_padding(self.mel(frames), counts).clamp(min=1e-10))
        maximum = level.amax(dim=(1, 2), keepdim=True)
        level = level.maximum(maximum - 80)
        return Frames(padded.fill_padding(level - maximum if self.relative else level, counts), counts, self.rate, 0.0)


class MFCC(nn.Module):
    """The first `coefficients` of the orthonormal DCT of the log-mel spectrum, c0 included.

    `(batch, time)` samples give `Frames` of `coefficients` channels, `hop` samples apart. More coefficients and
    `bands` keep more spectral detail.
    """

    dct: Tensor

    def __init__(self, coefficients: int = 13, bands: int = 40, hop: int = 320) -> None:
        super().__init__()
        self.coefficients, self.bands, self.hop = coefficients, bands, hop
        self.log_mel = LogMel(bands, hop, relative=False)
        self.register_buffer("dct", create_dct(coefficients, bands, "ortho"), persistent=False)

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        frames = self.log_mel(waveform, lengths)
        return Frames(dsp.matmul(frames.values, self.dct), frames.lengths, frames.rate, frames.offset)
