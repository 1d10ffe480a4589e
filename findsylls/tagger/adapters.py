"""A frontend that adapts a frozen Whisper encoder; recipes/tagger_large trains it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.encoders import TransformersEncoder
from findsylls.encoders.whisper import Whisper
from findsylls.encoders.windows import WindowedEncoder
from findsylls.tagger.network import ResidualBlock, compute_relative_levels
from findsylls.tensors import dsp
from findsylls.tensors.linear import Linear


class AdapterNetwork(WindowedEncoder):
    """Whisper's frozen encoder with a trained bottleneck adapter before each block (Houlsby et al. 2019).

    `(batch, time) -> Frames` of `channels` at 50 Hz. The blocks that `encoder.layers` lists are projected and added to
    a convolution over the log-mel bands, which keeps the timing. Residual convolutions follow.

    Args:
        rank: the width of each adapter's bottleneck.
        dilations: of the residual convolutions.
    """

    def __init__(
        self,
        encoder: TransformersEncoder,
        channels: int = 256,
        rank: int = 64,
        dilations: Sequence[int] = (1, 2),
        dropout: float = 0.1,
    ) -> None:
        super().__init__(encoder.window, 1, 320, 0.005)  # a frame lies between its two spectra
        if not isinstance(encoder.network, Whisper):
            raise ValueError(f"AdapterNetwork needs a Whisper encoder, not model_type={encoder.config['model_type']}.")
        self.encoder: Any = encoder
        self.channels, self.rank = channels, rank
        self.dilations, self.dropout = list(dilations), dropout
        self.adapters = nn.ModuleList(Adapter(encoder.width, rank, dropout) for _ in range(max(encoder.layers)))
        self.inlet = Linear(len(encoder.layers) * encoder.width, channels)
        self.stem = nn.Conv1d(encoder.network.mel.filters.size(1), channels, 6)
        self.blocks = nn.ModuleList(ResidualBlock(channels, dilation, dropout) for dilation in dilations)
        self.norm = nn.LayerNorm(channels)

    def encode(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        spectra, counts = self.encoder.network.compute_spectra(waveform, lengths)
        return self.forward_spectra(spectra, counts)

    def forward_spectra(self, spectra: Tensor, counts: Tensor) -> Tensor:
        """The values of the frames, from (batch, 2 * frame, bin) power spectra at 100 Hz."""
        energy = padded.fill_padding(self.encoder.network.mel.compute_bands(spectra), counts)
        levels = compute_relative_levels(energy, counts).to(self.stem.weight.dtype)
        hidden = dsp.convolve(levels, self.stem.weight, self.stem.bias, 2, 2, 1)
        hidden = hidden + self.inlet(F.dropout(self._run_encoder(energy, counts), self.dropout, self.training))
        mask = padded.make_mask(hidden, counts // 2)[..., None].to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return self.norm(hidden).float()

    def _run_encoder(self, energy: Tensor, counts: Tensor) -> Tensor:
        features, mask = self.encoder.network.compute_features(energy, counts)
        hidden, attention_mask = self.encoder.network.blocks.embed(features, mask)
        outputs = []
        for adapter, layer in zip(self.adapters, self.encoder.network.blocks.layers):  # noqa: B905 (TorchScript has no `strict`)
            hidden = layer(adapter(hidden), attention_mask)
            outputs.append(hidden)
        # Some frames have outlier norms, a hundred times the typical one, so each frame is normalized.
        normalized = [F.layer_norm(outputs[number - 1], [hidden.size(2)]) for number in self.encoder.layers]
        return torch.cat(normalized, 2).to(self.inlet.weight.dtype)


class Adapter(nn.Module):
    """A residual bottleneck, initialized to the identity. It keeps its dtype inside a half-precision encoder."""

    def __init__(self, width: int, rank: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.norm, self.down, self.up = nn.LayerNorm(width), Linear(width, rank), Linear(rank, width)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        bottleneck = F.gelu(self.down(self.norm(hidden.to(self.norm.weight.dtype))))
        return hidden + self.up(F.dropout(bottleneck, self.dropout, self.training)).to(hidden.dtype)
