"""The convolutional feature extractor of HuBERT, wav2vec 2.0 and WavLM, invariant to padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.tensors import dsp


class Convolutions(nn.Module):
    """(batch, time) samples -> (batch, frame, channel).

    The base models normalize the first layer over all of time. Libraries include the padding in that, which
    changes every frame of a padded item; here the statistics come from valid samples only.
    """

    def __init__(
        self, channels: list[int], kernels: list[int], strides: list[int], bias: bool, layer_norm: bool
    ) -> None:
        super().__init__()
        shapes = zip([1, *channels], channels, kernels, strides, strict=False)
        layers = [_ConvLayer(*shape, bias, layer_norm or index == 0) for index, shape in enumerate(shapes)]
        self.first, self.rest = layers[0], nn.ModuleList(layers[1:])
        self.per_frame, self.kernel, self.stride = layer_norm, kernels[0], strides[0]
        self.size, self.hop = 1, 1  # in samples
        for kernel, stride in zip(kernels, strides, strict=True):
            self.size += (kernel - 1) * self.hop
            self.hop *= stride

    def forward(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        windows, counts = dsp.frame_signal(waveform, lengths, self.kernel, self.stride)
        weight = self.first.conv.weight[:, 0].t().float()
        if not self.per_frame:
            # The layer is linear, so its norm folds into one set of weights for each item.
            windows = padded.fill_padding(windows - padded.mean(windows, counts), counts)
            splits = windows.split(self._get_block_size(windows, 16), 1)
            energy = [dsp.matmul(block, weight).square().sum(1) for block in splits]
            variance = torch.stack(energy).sum(0) / counts.clamp(min=1)[:, None]
            weight = weight * (self.first.layer_norm.weight * (variance + 1e-5).rsqrt())[:, None]

        step, overlap = self._get_block_size(windows, 64), (self.size - self.kernel) // self.stride + 1
        blocks: list[Tensor] = []
        for first in range(0, windows.size(1) - overlap + 1, step):
            hidden = dsp.matmul(windows[:, first : first + step + overlap - self.hop // self.stride], weight)
            hidden = hidden.to(self.first.conv.weight.dtype)
            if self.per_frame:
                bias = self.first.conv.bias
                hidden = self.first.layer_norm(hidden if bias is None else hidden + bias)
            else:
                hidden = hidden.add_(self.first.layer_norm.bias)
            hidden = F.gelu(hidden)
            for layer in self.rest:
                hidden = layer(hidden)
            blocks.append(hidden)
        return torch.cat(blocks, 1)

    def _get_block_size(self, windows: Tensor, cpu_frames: int) -> int:
        """First-layer positions per block. That layer's output is large, and a CPU is faster if it fits in cache."""
        frames = cpu_frames if windows.is_cpu else 8192
        return max(frames // windows.size(0), 8) * (self.hop // self.stride)


class _ConvLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, bias: bool, normalized: bool) -> None:
        super().__init__()
        self.stride = stride
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride, bias=bias)
        self.layer_norm: Any = nn.LayerNorm(outputs) if normalized else nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        return F.gelu(self.layer_norm(dsp.convolve(hidden, self.conv.weight, self.conv.bias, self.stride, 0, 1)))
