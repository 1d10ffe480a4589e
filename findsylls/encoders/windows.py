"""Windowed encoding of long recordings, for encoders with global self-attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from findsylls import SAMPLE_RATE, padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames
from findsylls.tensors.freezing import EvalWhenFrozen


class WindowedEncoder(EvalWhenFrozen):
    """Base class for `(waveform, lengths) -> Frames` encoders that process overlapping windows.

    Window k starts at frame `k * stride` of the item, and is encoded independently. It supplies the frames from the
    middle of its overlap with the previous window. A frame therefore depends on neither padding nor chunking.

    Args:
        window: in seconds. Adjacent windows overlap by a sixth of this.
        size: the number of samples that the first frame needs.
        hop: the number of samples between two frames.
        offset: the center of the first frame, in seconds.
    """

    def __init__(self, window: float, size: int, hop: int, offset: float) -> None:
        super().__init__()
        self.window, self.size, self.hop = window, size, hop
        self.rate, self.offset = SAMPLE_RATE / hop, offset
        self.window_frames = int(window * self.rate)
        if not 6 <= self.window_frames <= 600 * self.rate:
            raise ValueError(f"window={window} is outside the range from 6 frames to 600 seconds.")
        self.overlap = self.window_frames // 6
        self.stride = self.window_frames - self.overlap
        self.window_samples = self.window_frames * hop + max(size - hop, 0)
        self.chunk_alignment = self.stride * hop

    def encode(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        """(window, frame, channel) for windows of at least `size` samples, with zeros in their padding."""
        raise NotImplementedError

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        waveform = padded.fill_padding(padded.pad_to_length(waveform.float(), self.size), lengths)
        counts = dsp.count_frames(lengths, self.size, self.hop)
        if not padded.is_tracing() and waveform.size(1) <= self.window_samples:
            values = self.encode(waveform, lengths)
        else:
            values = self._encode_windowed(waveform, lengths, counts)
        return Frames(padded.fill_padding(values, counts), counts, self.rate, self.offset)

    def _encode_windowed(self, waveform: Tensor, lengths: Tensor, counts: Tensor) -> Tensor:
        total = (waveform.size(1) + self.hop - self.size) // self.hop
        windows = padded.sym_max((total + self.stride - self.overlap - 1) // self.stride, 1)
        starts = torch.arange(windows, device=lengths.device) * (self.stride * self.hop)
        window_lengths = (lengths[:, None] - starts).clamp(0, self.window_samples)
        if padded.is_tracing():
            samples = torch.arange(padded.sym_min(self.window_samples, waveform.size(1)), device=lengths.device)
            chunks = F.pad(waveform, [0, self.window_samples])[:, starts[:, None] + samples]
            values = self.encode(chunks.flatten(0, 1), window_lengths.flatten())
        else:
            values = self._encode_in_groups(waveform, window_lengths)

        frame = torch.arange(total, device=lengths.device)
        last = (counts[:, None] - self.overlap - 1).clamp(min=0) // self.stride
        window = ((frame - self.overlap // 2).clamp(min=0) // self.stride).minimum(last)
        row = window + windows * torch.arange(lengths.size(0), device=lengths.device)[:, None]
        return values[row, (frame - window * self.stride).clamp(max=values.size(1) - 1)]

    def _encode_in_groups(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        """Encode full windows in groups that bound memory, and the last, usually shorter, one separately."""
        step, full_count = self.stride * self.hop, lengths.size(1) - 1
        last = self.encode(waveform[:, full_count * step :][:, : self.window_samples], lengths[:, full_count])
        if full_count == 0:
            return last
        chunks = waveform.unfold(1, self.window_samples, step)[:, :full_count].flatten(0, 1)
        group = max(1, (4000 if waveform.is_cpu else 100_000) // self.window_frames)
        sizes = lengths[:, :full_count].flatten().split(group)
        outputs = torch.cat([self.encode(chunk, sizes[k]) for k, chunk in enumerate(chunks.split(group))])
        outputs = outputs.view(lengths.size(0), full_count, outputs.size(1), -1)
        return torch.cat([outputs, padded.pad_to_length(last, outputs.size(2))[:, None]], 1).flatten(0, 1)
