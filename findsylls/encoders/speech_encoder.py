"""HuBERT, wav2vec 2.0, WavLM, Sylber and VG-HuBERT, on torchaudio's transformer layers."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.models.wav2vec2.components import EncoderLayer, FeedForward, SelfAttention
from torchaudio.models.wav2vec2.wavlm_attention import WavLMSelfAttention

from findsylls import SAMPLE_RATE, InputError, padded
from findsylls.encoders.checkpoints import read_checkpoint
from findsylls.encoders.convolutions import Convolutions
from findsylls.encoders.windows import WindowedEncoder
from findsylls.tensors import dsp
from findsylls.tensors.linear import convert_linear_layers
from findsylls.tensors.precision import get_dtype


class SpeechEncoder(WindowedEncoder):
    """The output of one transformer block: `(batch, time) -> Frames` of `width` channels at 50 Hz.

    Blocks past the last one read are never built. Unlike `TransformersEncoder`, it reads the checkpoints that
    syllable papers publish, batches these models exactly, and can be scripted.

    Args:
        architecture: sizes and options, as `from_pretrained` infers them from a checkpoint.
        layer: the block to read, counting from 1.
        second_layer: another block, whose channels are appended. `cues.Channels` selects either.
        attention_layer: the block whose CLS attention is appended, as one channel for each head.
        normalize: z-score each window's waveform first.
        margin: zeros to add at each end, in samples.
        window: longer items are encoded in overlapping windows of this many seconds.
        precision: "float32", "bfloat16" or "float16", for the network's weights. Frames are float32.
    """

    __jit_ignored_attributes__ = ["architecture", "second_layer", "attention_layer"]

    def __init__(
        self,
        architecture: dict[str, Any],
        layer: int = 9,
        second_layer: int | None = None,
        attention_layer: int | None = None,
        normalize: bool = False,
        margin: int = 0,
        window: float = 30.0,
        precision: str = "float32",
    ) -> None:
        convolutions = Convolutions(**architecture["convolutions"])
        size, hop = convolutions.size, convolutions.hop
        super().__init__(window, size - 2 * margin, hop, (size / 2 - margin) / SAMPLE_RATE)
        layers = [number for number in (layer, second_layer, attention_layer) if number is not None]
        if not 1 <= min(layers) <= max(layers) <= architecture["blocks"]:
            raise InputError(f"This encoder's layers are 1 to {architecture['blocks']}, not {layers}.")
        self.architecture, self.layer, self.second_layer = architecture, layer, second_layer
        self.normalize, self.margin, self.precision = normalize, margin, precision
        self.second_block, self.token_after_norm = second_layer or 0, architecture["family"] == "sd-hubert"
        self.set_attention_layer(attention_layer)
        self.width, self.heads, self.pre_norm = (architecture["width"], architecture["heads"], architecture["pre_norm"])
        self.depth, self.relative = architecture["blocks"], architecture["relative_positions"] is not None

        self.convolutions = convolutions
        channels = architecture["convolutions"]["channels"][-1]
        self.projection_norm = nn.LayerNorm(channels) if architecture["projection_norm"] else nn.Identity()
        self.projection = nn.Linear(channels, self.width)
        kernel, groups = architecture["position_kernel"], architecture["position_groups"]
        self.position = nn.Conv1d(self.width, self.width, kernel, padding=kernel // 2, groups=groups)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, self.width)) if architecture["cls_token"] else None
        self.norm = nn.LayerNorm(self.width)
        self.blocks: Any = nn.ModuleList(_build_block(architecture, index) for index in range(max(layers)))
        convert_linear_layers(self).to(get_dtype(precision))

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        layer: int = 9,
        filename: str | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> "SpeechEncoder":
        """Load a hub id, a directory or a checkpoint file, frozen. `filename` selects a file within the first two."""
        checkpoint = read_checkpoint(source, filename, revision)
        options.setdefault("normalize", checkpoint.normalize)
        with torch.device("meta"):
            encoder = cls(checkpoint.architecture, layer, **options)
        encoder.load_state_dict(checkpoint.get_state_dict(encoder.state_dict()), assign=True)
        return encoder.requires_grad_(False).eval()

    def set_attention_layer(self, layer: int | None) -> None:
        """Set `attention_layer`, which must be one of the built blocks."""
        if layer is not None and not self.architecture["cls_token"]:
            raise InputError("CLS attention needs an encoder with a CLS token, such as VG-HuBERT; this has none.")
        self.attention_layer, self.attention_block = layer, layer or 0

    def encode(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        has_signal = padded.is_nonconstant(waveform, lengths)
        if self.normalize:
            waveform = padded.standardize(waveform, lengths, 1e-7)
        values = self._run_network(F.pad(waveform, [self.margin, self.margin]), lengths + 2 * self.margin)
        # Digital silence gives zeros; the position convolution would give it edge artifacts.
        return values * has_signal[:, None, None]

    def _run_network(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        counts = dsp.count_frames(lengths, self.convolutions.size, self.convolutions.hop)
        hidden = self.projection(self.projection_norm(self.convolutions(waveform, lengths)))
        hidden = padded.fill_padding(hidden, counts)
        position = self.position(hidden.transpose(1, 2))[..., : hidden.size(1)]
        hidden = hidden + F.gelu(position).transpose(1, 2)
        if not self.pre_norm:
            hidden = self.norm(hidden)
        skip = 0
        if self.cls_token is not None:
            token = self.cls_token if self.pre_norm or self.token_after_norm else self.norm(self.cls_token)
            hidden, skip = torch.cat([token.expand(hidden.size(0), -1, -1).to(hidden.dtype), hidden], 1), 1

        batch, size, _ = hidden.shape
        padding = ~padded.make_mask(hidden, (counts + skip).clamp(min=1))
        key_mask = hidden.new_zeros(batch, size).masked_fill(padding, -float("inf"))
        mask: Tensor | None = None  # torchaudio's SelfAttention reads `mask`, and its WavLM attention `key_mask`
        if not self.relative and (not padding.is_cpu or padded.is_tracing() or bool(padding.any())):
            mask = key_mask[:, None, None].expand(batch, 1, size, size)

        bias: Tensor | None = None
        outputs: dict[int, Tensor] = {}
        for index, block in enumerate(self.blocks):
            if hasattr(block.attention, "q_proj"):  # noqa: SIM102 (TorchScript resolves this test when compiling)
                if self.attention_block == index + 1:
                    normed = block.layer_norm(hidden) if self.pre_norm else hidden
                    query, keys = block.attention.q_proj(normed[:, :1]), block.attention.k_proj(normed)
                    outputs[2] = _compute_cls_attention(query, keys, padding, self.heads)
            hidden, bias = block(hidden, mask, bias, key_mask)
            if self.pre_norm and index + 1 == self.depth:
                hidden = self.norm(hidden)
            if self.layer == index + 1:
                outputs[0] = hidden
            if self.second_block == index + 1:
                outputs[1] = hidden
        return torch.cat([outputs[key][:, skip:].float() for key in sorted(outputs.keys())], 2)


def _compute_cls_attention(query: Tensor, keys: Tensor, padding: Tensor, heads: int) -> Tensor:
    """(batch, key, head): the CLS query's row of each attention map."""
    scores = (query.float() * keys.float()).unflatten(2, [heads, -1]).sum(3) * (query.size(2) / heads) ** -0.5
    return scores.masked_fill(padding[..., None], -float("inf")).softmax(1)


def _build_block(architecture: dict[str, Any], index: int) -> EncoderLayer:
    width, heads, relative = architecture["width"], architecture["heads"], architecture["relative_positions"]
    if relative is None:
        attention = SelfAttention(width, heads)
    else:
        attention = WavLMSelfAttention(width, heads, has_relative_attention_bias=index == 0, **relative)
    return EncoderLayer(attention, 0.0, architecture["pre_norm"], FeedForward(width, architecture["inner"], 0.0, 0.0))
