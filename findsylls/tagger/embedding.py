"""The learned pooler of the preset `units`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames, Syllables


class SyllableEmbedding(nn.Module):
    """`(Frames, Syllables) -> (batch, syllable, channels)` L2-normalized embeddings of syllable identity.

    It pools the beginning, middle and end of each syllable, and applies an MLP with one hidden layer. Frames are
    linearly interpolated, so an embedding is continuous in its syllable's edges.

    Args:
        first, last: the range of input channels to read.
    """

    streamable = True
    weights: Tensor

    def __init__(self, first: int, last: int, hidden: int = 512, channels: int = 256) -> None:
        super().__init__()
        self.first, self.last, self.hidden, self.channels = first, last, hidden, channels
        self.expand = nn.Linear(3 * (last - first), hidden)
        self.project = nn.Linear(hidden, channels)
        distance = torch.linspace(0, 1, 16) - torch.tensor([[1 / 6], [1 / 2], [5 / 6]])
        self.register_buffer("weights", (-((distance / 0.2) ** 2)).softmax(1), persistent=False)

    def forward(self, frames: Frames, syllables: Syllables) -> Tensor:
        values = self.embed(self.pool_parts(frames, syllables.start, syllables.end))
        return torch.where(padded.make_mask(values, syllables.counts)[..., None], values, 0.0)

    def pool_parts(self, frames: Frames, start: Tensor, end: Tensor) -> Tensor:
        """(batch, syllable, 3 * channel): three Gaussian-weighted means of points from `start` to `end` seconds."""
        values = padded.pad_to_length(frames.values[..., self.first : self.last], 1)
        values = padded.fill_padding(values, frames.lengths)
        fraction = torch.linspace(0, 1, self.weights.size(1), device=start.device)
        position = (start[..., None] + (end - start)[..., None] * fraction - frames.offset) * frames.rate
        position = position.minimum(frames.lengths[:, None, None] - 1).clamp(min=0)
        floor = position.floor()
        index = torch.cat([floor, floor + 1], 2).long()
        weights = self.weights.float().repeat(1, 2) * torch.cat([floor + 1 - position, position - floor], 2)[:, :, None]
        return dsp.matmul(weights, padded.gather_groups(values, index)).flatten(2)

    def embed(self, parts: Tensor) -> Tensor:
        hidden = F.gelu(dsp.matmul(parts, self.expand.weight.t()) + self.expand.bias)
        return dsp.l2_normalize(dsp.matmul(hidden, self.project.weight.t()) + self.project.bias)
