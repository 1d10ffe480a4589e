"""Whisper's encoder, on transformers' blocks, for windows of any length in a padded batch."""

import copy
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.features import MelPower
from findsylls.tensors import dsp
from findsylls.tensors.linear import convert_linear_layers


class Whisper(nn.Module):
    """The log-mel frontend and the blocks. transformers' `forward` requires exactly 30 s and ignores the mask."""

    def __init__(self, model: Any, layers: list[int], last: bool, normalize: bool) -> None:
        super().__init__()
        self.normalize = normalize
        self.mel = MelPower(model.config.num_mel_bins)
        self.blocks = _Blocks(model, layers, last)

    def forward(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        spectra, counts = self.compute_spectra(waveform, lengths)
        return self.forward_spectra(spectra, counts)

    def compute_spectra(self, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Power spectra every 10 ms from time 0, two for each frame, and their counts."""
        if self.normalize:
            waveform = padded.fill_padding(waveform - padded.mean(waveform, lengths), lengths)
        pairs = dsp.unfold_signal(F.pad(waveform, [200, 359]), 560, 320)
        windows = torch.stack([pairs[..., :400], pairs[..., 160:]], 2)
        return self.mel.compute_spectra(windows).flatten(1, 2), (lengths + 319) // 320 * 2

    def forward_spectra(self, spectra: Tensor, counts: Tensor) -> Tensor:
        features, mask = self.compute_features(padded.fill_padding(self.mel.compute_bands(spectra), counts), counts)
        return self.blocks(features, mask)

    def compute_features(self, energy: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The log-mel input of the blocks and its mask, from mel energies with zeros in the padding."""
        level = energy.clamp(min=1e-20).log10()
        loudest = level.amax(2)
        if self.normalize:
            # A loudness-weighted mean level, which is robust to silence and to transients.
            weight = padded.fill_padding((loudest * 0.5756).exp(), counts)  # the fourth root of the energy
            mean_level = (weight * loudest).sum(1) / weight.sum(1).clamp(min=1e-20)
            level = (level - mean_level.clamp(min=-11)[:, None, None]).clamp(min=-5.5) - 0.5
        else:
            level = level.clamp(min=-10).maximum(loudest.amax(1)[:, None, None] - 8)
        mask = padded.make_mask(level, counts)
        return (level / 4 + 1) * mask[..., None], mask


class _Blocks(nn.Module):
    def __init__(self, model: Any, layers: list[int], last: bool) -> None:
        super().__init__()
        self.output_layers = layers
        self.conv1, self.conv2, self.embed_positions = model.conv1, model.conv2, model.embed_positions
        self.layers = convert_linear_layers(nn.ModuleList(model.layers[: max(layers)]))
        self.layer_norm = model.layer_norm if last else nn.Identity()
        self.masked_score = -1e4  # fits float16, and is finite, so that an empty item gives no NaN

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        hidden, attention_mask = self.embed(features, mask)
        outputs = []
        for layer in self.layers:
            hidden = layer(hidden, attention_mask)
            outputs.append(hidden)
        outputs[-1] = self.layer_norm(hidden)
        return torch.cat([outputs[number - 1].float() for number in self.output_layers], 2)

    def embed(self, features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The input of the first block, and the additive attention mask."""
        hidden = dsp.convolve(features.to(self.conv1.weight.dtype), self.conv1.weight, self.conv1.bias, 1, 1, 1)
        hidden = dsp.convolve(F.gelu(hidden) * mask[..., None], self.conv2.weight, self.conv2.bias, 2, 1, 1)
        hidden = F.gelu(hidden) + self.embed_positions.weight[: hidden.size(1)]
        return hidden, (~mask[:, None, None, ::2]).to(hidden.dtype) * self.masked_score

    def __prepare_scriptable__(self) -> "_Blocks":
        """transformers' layers cannot be scripted, but they have no branches, so a trace of each is exact."""
        traced = copy.copy(self)
        traced._modules = dict(self._modules)
        weight = self.conv2.weight
        example = weight.new_zeros(2, 4, weight.size(0)), weight.new_zeros(2, 1, 1, 4)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            traced.layers = nn.ModuleList(torch.jit.trace(layer, example, check_trace=False) for layer in self.layers)
        return traced
