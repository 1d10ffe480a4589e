"""Banded self-similarity and nucleus selection, shared by the feature segmenters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from findsylls import padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames, Syllables, build_syllables_from_spans


def compute_banded_products(values: Tensor, width: int) -> Tensor:
    """(batch, t, d): the dot product of frames t and t - d, for d below `width`. Meaningless where d > t."""
    size = values.size(1)
    step = 48 if values.is_cpu else 1024
    lag = torch.arange(width, device=values.device)
    blocks: list[Tensor] = []
    for first in range(0, size, step):
        earliest = max(first - width + 1, 0)
        products = dsp.matmul(values[:, first : first + step], values[:, earliest : first + step].transpose(1, 2))
        column = (padded.make_positions(products)[:, None] + (first - earliest) - lag).clamp(min=0)
        blocks.append(products.gather(2, column.expand(values.size(0), -1, -1)))
    return torch.cat(blocks, 1)


def reindex_by_start(table: Tensor) -> Tensor:
    """Re-index (batch, t, d) by the frame s = t - d: entry (s, d) is about frame s + d."""
    _, size, width = table.shape
    extended = F.pad(table, [0, 0, 0, width]).flatten(1)
    return extended.unfold(1, width * width, width)[:, :size, :: width + 1]


def unfold_lookahead(trace: Tensor, width: int) -> Tensor:
    """(batch, s, d): `trace[s + d]`, with zeros past the end."""
    return F.pad(trace, [0, width - 1]).unfold(1, width, 1)


def compute_block_sums(products: Tensor) -> Tensor:
    """From banded products, (batch, s, d): the sum over all pairs of the frames s ... s + d."""
    return reindex_by_start(2 * products.cumsum(2) - products[..., :1]).cumsum(2)


def build_syllables_with_nuclei(frames: Frames, values: Tensor, first: Tensor, last: Tensor, keep: Tensor) -> Syllables:
    """Syllables over frames [first, last), each with the frame nearest its mean direction as the nucleus."""
    directions = dsp.l2_normalize(values)
    first = first.minimum(frames.lengths[:, None])
    totals = padded.span_reduce(directions, first, torch.where(keep, last, first), "sum")
    ids = padded.assign_span_ids(first, last, values.size(1))
    score = padded.gather(totals, ids).mul_(directions).sum(2)
    # The tolerance makes ties, as in every two-frame segment, independent of rounding.
    best = padded.gather(padded.group_reduce(score, ids, first.size(1), "amax"), ids)
    nucleus = padded.group_argmax(score.minimum(best - 1e-5 * best.abs()), ids, first.size(1))
    return build_syllables_from_spans(frames, first, nucleus, last, keep)
