"""Band envelopes of a gammatone filter bank, at 1 kHz."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import SAMPLE_RATE, padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames

_DECIMATION = 16
_FFT_SIZE = 8192  # fixed, so that the frequency responses are constants
_HISTORY = 1280  # samples in the lowest band's impulse response
_LOOKAHEAD = 256  # the Hilbert transform is non-causal


class GammatoneBank(nn.Module):
    """One channel for each of `bands` fourth-order filters, spaced geometrically from `low` to `high` Hz.

    `(batch, time)` samples give `Frames` of `bands` channels at 1 kHz. Fewer bands are faster.

    A band's analytic signal is a short inverse FFT over that band alone, so nothing is filtered at 16 kHz.
    """

    def __init__(self, bands: int = 20, low: float = 50.0, high: float = 7500.0) -> None:
        super().__init__()
        self.bands, self.low, self.high = bands, low, high
        self.decimation, self.block, self.history = _DECIMATION, _FFT_SIZE, _HISTORY
        self.hop = _FFT_SIZE - _HISTORY - _LOOKAHEAD
        self.rate = SAMPLE_RATE / _DECIMATION
        centers = low * (high / low) ** torch.linspace(0, 1, bands, dtype=torch.float64, device="cpu")
        bandwidth = _compute_bandwidth(centers)
        self.delay = float((3 / (2 * math.pi * bandwidth)).mean())  # the mean group delay, in seconds
        oversampling = 2 ** ((bandwidth > 140).long() + (bandwidth > 300))
        self.groups = nn.ModuleList(_BandGroup(centers[oversampling == k], k) for k in oversampling.unique().tolist())

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        signal = padded.fill_padding(padded.pad_to_length(waveform.float(), 1), lengths)
        blocks = F.pad(signal, [self.history, self.block - self.history - 1]).unfold(1, self.block, self.hop)
        first, last = self.history // self.decimation, (self.history + self.hop) // self.decimation
        outputs: list[Tensor] = []
        for chunk in dsp.split_into_cache_blocks(blocks):
            spectrum = torch.fft.rfft(chunk)
            outputs.append(torch.cat([group(spectrum)[..., first:last] for group in self.groups], 2))
        bands = torch.cat(outputs, 1).transpose(1, 2).flatten(2)  # (batch, band, frame)
        bands = bands.index_select(2, torch.arange((signal.size(1) - 1) // self.decimation + 1, device=bands.device))
        counts = (lengths + self.decimation - 1) // self.decimation
        return Frames(padded.fill_padding(bands.transpose(1, 2), counts), counts, self.rate, 0.0)


class Gammatone(nn.Module):
    """The sum of the band envelopes; with `equalize`, each band is first divided by its own maximum.

    `(batch, time)` samples give `Frames` of one channel at 1 kHz. `bank` replaces the published 20 bands.
    """

    def __init__(self, bank: GammatoneBank | None = None, equalize: bool = False) -> None:
        super().__init__()
        self.bank, self.equalize = bank or GammatoneBank(), equalize
        self.needs_whole_recording = equalize

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        frames = self.bank(waveform, lengths)
        bands = frames.values
        if self.equalize:
            bands = bands / bands.amax(1, keepdim=True).clamp(min=1e-12)
        return Frames(bands.sum(2, keepdim=True), frames.lengths, frames.rate, -self.bank.delay)


class _BandGroup(nn.Module):
    """The bands whose spectra fit into `oversampling` kilohertz."""

    bins: Tensor
    response: Tensor

    def __init__(self, centers: Tensor, oversampling: int) -> None:
        super().__init__()
        self.oversampling = oversampling
        width = oversampling * _FFT_SIZE // _DECIMATION
        lowest = (centers * _FFT_SIZE / SAMPLE_RATE - width / 2).round().clamp(0, _FFT_SIZE // 2 - width)
        bins = lowest[:, None] + torch.arange(width, device=centers.device)
        angle = 2 * math.pi * bins / _FFT_SIZE
        gain = _compute_response(centers, 2 * math.pi * centers[:, None] / SAMPLE_RATE).abs()
        # The delay centers each average of `oversampling` samples on its frame.
        delay = torch.exp(-1j * angle * _DECIMATION * (oversampling - 1) / (2 * oversampling))
        analytic = torch.where(bins > 0, 2.0, 1.0) * width / _FFT_SIZE / oversampling
        response = (_compute_response(centers, angle) / gain * delay * analytic).to(torch.complex64)
        self.register_buffer("bins", bins.long().flatten(), persistent=False)
        self.register_buffer("response", torch.view_as_real(response).clone(), persistent=False)

    def forward(self, spectrum: Tensor) -> Tensor:
        """(batch, block, bin) -> (batch, block, band, frame)"""
        response = torch.view_as_complex(self.response.float())
        band_spectra = spectrum.gather(2, self.bins.expand(spectrum.size(0), spectrum.size(1), -1))
        oversampled = dsp.compute_magnitude(torch.fft.ifft(band_spectra.unflatten(2, response.shape) * response))
        decimated = oversampled[..., :: self.oversampling]
        for phase in range(1, self.oversampling):
            decimated = decimated + oversampled[..., phase :: self.oversampling]
        return decimated


def _compute_bandwidth(centers: Tensor) -> Tensor:
    return 1.019 * (24.7 + centers / 9.26449)


def _compute_response(centers: Tensor, angle: Tensor) -> Tensor:
    """Slaney's cascade of four sections, at (band, frequency) angles in radians per sample."""
    radius = torch.exp(-2 * math.pi * _compute_bandwidth(centers) / SAMPLE_RATE)[:, None]
    theta = 2 * math.pi * centers[:, None] / SAMPLE_RATE
    lag = radius * torch.exp(-1j * angle)
    response = (1 - 2 * theta.cos() * lag + lag**2) ** -4
    for slope in (1 + math.sqrt(2), -1 - math.sqrt(2), math.sqrt(2) - 1, 1 - math.sqrt(2)):
        response = response * (1 - (theta.cos() + slope * theta.sin()) * lag)
    return response
