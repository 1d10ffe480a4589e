"""Channel-wise concatenation of two envelopes."""

import torch
from torch import Tensor, nn

from findsylls import padded
from findsylls.tensors.batch import Frames, seconds_to_frame_index


class Stack(nn.Module):
    """The channels of `first`, then those of the nearest frame of `second`, at the frame rate of `first`.

    `(batch, time)` samples give `Frames` of all their channels. Use it to add periodicity to a loudness envelope.
    """

    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        main, other = self.first(waveform, lengths), self.second(waveform, lengths)
        nearest = seconds_to_frame_index(padded.make_positions(main.values) / main.rate + main.offset, other)
        aligned = padded.gather(other.values, nearest.minimum(other.lengths[:, None] - 1))
        values = padded.fill_padding(torch.cat([main.values, aligned], 2), main.lengths)
        return Frames(values, main.lengths, main.rate, main.offset)
