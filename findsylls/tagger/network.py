"""The taggers' shared layers, the non-causal mel network, and the output head."""

import torch
import torch.nn.functional as F
from einops.layers.torch import Rearrange
from torch import Tensor, nn

from findsylls import SAMPLE_RATE, padded
from findsylls.features import MelPower
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames
from findsylls.tensors.freezing import EvalWhenFrozen


class MelNetwork(EvalWhenFrozen):
    """Base class that computes mel energies at 100 Hz. A subclass's `forward_bands` maps them to frames at 50 Hz."""

    def __init__(self, bands: int) -> None:
        super().__init__()
        # A DC offset stays in the two lowest bins of a Hann window's DFT, below the first band.
        self.mel = MelPower(bands, low=60.0, high=7600.0)
        self.bands, self.hop = bands, 160
        self.rate = SAMPLE_RATE / (2 * self.hop)
        self.offset = (self.mel.size + self.hop) / 2 / SAMPLE_RATE

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        waveform = padded.pad_to_length(waveform, self.mel.size + self.hop)
        windows, counts = dsp.frame_signal(waveform, lengths, self.mel.size, self.hop)
        return Frames(self.forward_bands(self.mel(windows), counts), counts // 2, self.rate, self.offset)

    def forward_spectra(self, spectra: Tensor, counts: Tensor) -> Tensor:
        """Compute frame values from power spectra at 100 Hz, on which training applies its time warp."""
        return self.forward_bands(self.mel.compute_bands(spectra), counts)

    def forward_bands(self, energy: Tensor, counts: Tensor) -> Tensor:
        raise NotImplementedError


class TaggerNetwork(MelNetwork):
    """Dilated convolutions over log-mel bands: `(waveform, lengths) -> Frames` of `channels` at 50 Hz.

    The receptive field is `sum(dilations) + 1` frames to each side, plus one earlier second for level normalization.
    """

    def __init__(
        self,
        channels: int = 128,
        dilations: tuple[int, ...] = (1, 2, 4, 8, 1, 2, 4, 8, 1, 2, 1),
        bands: int = 48,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(bands)
        self.channels, self.dilations, self.dropout = channels, list(dilations), dropout
        self.stem = nn.Conv1d(bands, channels, 6)
        self.blocks = nn.ModuleList(ResidualBlock(channels, dilation, dropout) for dilation in dilations)
        self.norm = nn.LayerNorm(channels)

    def forward_bands(self, energy: Tensor, counts: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this exact test)
            if dsp.is_autocast_enabled(energy):  # half precision would move boundaries
                with torch.autocast(energy.device.type, enabled=False):
                    return self.forward_bands(energy, counts)
        features = compute_relative_levels(padded.fill_padding(energy, counts), counts)
        hidden = dsp.convolve(features.to(self.stem.weight.dtype), self.stem.weight, self.stem.bias, 2, 2, 1)
        counts, size = counts // 2, hidden.size(1)
        hidden = padded.pad_to_length(hidden, _get_padded_size(hidden))
        mask = padded.make_mask(hidden, counts)[..., None].to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return (self.norm(hidden) * mask)[:, :size]


class TaggerHead(nn.Module):
    """A tagger's cue: (batch, frame, channels) -> `tracks` probabilities at twice the frame rate.

    The tracks are nucleus, boundary, speech and, if there are four, vowel.
    """

    streamable = True

    def __init__(self, channels: int = 128, tracks: int = 3) -> None:
        super().__init__()
        self.channels, self.tracks = channels, tracks
        self.linear = nn.Linear(channels, 2 * tracks)
        self.interleave = Rearrange("batch frame (half track) -> batch (frame half) track", half=2)

    def forward(self, frames: Frames) -> Frames:
        lengths = 2 * frames.lengths
        tracks = padded.fill_padding(self.compute_logits(frames.values).sigmoid(), lengths)
        return Frames(tracks, lengths, 2 * frames.rate, frames.offset - 0.25 / frames.rate)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.interleave(dsp.matmul(hidden, self.linear.weight.t()) + self.linear.bias)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.dilation, self.dropout = dilation, dropout
        self.norm = nn.LayerNorm(channels)
        self.taps = nn.Linear(3 * channels, channels)  # three concatenated frames, for a channels-last kernel

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        kernel = self.taps.weight.view(hidden.size(2), 3, -1).transpose(1, 2)
        update = dsp.convolve(self.norm(hidden) * mask, kernel, self.taps.bias, 1, self.dilation, self.dilation)
        return hidden + F.dropout(F.gelu(update), self.dropout, self.training)


def compute_relative_levels(energy: Tensor, counts: Tensor) -> Tensor:
    """Log-mel bands relative to the local maximum, so that gain cancels and a transient affects only nearby frames."""
    level = padded.running_max(energy.amax(2), 100, 20).clamp(min=1e-11)
    return padded.fill_padding((energy / level[..., None] + 1e-6).log() / 4 + 2, counts)


def _get_padded_size(hidden: Tensor) -> int:
    """Round the length up: oneDNN compiles a kernel for each shape, and uses a slow one for small inputs."""
    if padded.is_tracing():
        return 0
    return max((hidden.size(1) + 15) // 16 * 16, 176 if hidden.size(0) == 1 else 0)
