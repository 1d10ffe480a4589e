"""Poolers: `(Frames, Syllables) -> (batch, syllable, channel)`. They work at any frame rate."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.tensors.batch import Frames, Syllables, get_frame_spans, get_values, seconds_to_frame_index


class MeanPooler(nn.Module):
    """The mean of each syllable's frames. It suits most uses, but discards the order of the frames."""

    streamable = True

    def forward(self, frames: Frames, syllables: Syllables) -> Tensor:
        first, last = _get_nonempty_spans(frames, syllables)
        return padded.span_reduce(_get_contiguous_values(frames), first, last, "mean")


class MaxPooler(nn.Module):
    """Each channel's largest value in the syllable, which preserves short events that a mean averages out."""

    streamable = True

    def forward(self, frames: Frames, syllables: Syllables) -> Tensor:
        first, last = _get_nonempty_spans(frames, syllables)
        if padded.is_tracing():
            return _gather_spans(frames, first, last, -1e30).amax(2) * (last > first)[..., None]
        return padded.span_reduce(_get_contiguous_values(frames), first, last, "max")


class MedianPooler(nn.Module):
    """Each channel's median, which is robust to boundary errors. An even count gives the mean of the middle two."""

    streamable = True

    def forward(self, frames: Frames, syllables: Syllables) -> Tensor:
        values = _get_contiguous_values(frames)
        first, last = _get_nonempty_spans(frames, syllables)
        if padded.is_tracing():
            middle = torch.stack([last - first - 1, last - first], 2).clamp(min=0) // 2
            ordered = _gather_spans(frames, first, last, 1e30).sort(2).values
            index = middle[..., None].expand(-1, -1, -1, values.size(2))
            return ordered.gather(2, index).mean(2) * (last > first)[..., None]
        sizes = (last - first).flatten()
        starts = (first + values.size(1) * torch.arange(len(values), device=values.device)[:, None]).flatten()
        medians = values.new_zeros(len(sizes), values.size(2))
        # Syllables are grouped by length, so that no padding is sorted.
        distinct: list[int] = torch.unique(sizes[sizes > 0]).tolist()
        for size in distinct:
            rows = (sizes == size).nonzero()[:, 0]
            index = starts[rows, None] + torch.arange(size, device=values.device)
            lower = values.flatten(0, 1)[index].topk(size // 2 + 1, dim=1, largest=False).values
            medians[rows] = lower[:, (size - 1) // 2 :].mean(1)
        return medians.view(first.size(0), first.size(1), values.size(2))


class OnsetNucleusCoda(nn.Module):
    """Three concatenated frames: 30% of the way to the nucleus, at it, and 70% of the way on to the end."""

    streamable = True

    def forward(self, frames: Frames, syllables: Syllables) -> Tensor:
        nucleus = syllables.nucleus
        times = torch.stack([syllables.start.lerp(nucleus, 0.3), nucleus, nucleus.lerp(syllables.end, 0.7)], 2)
        index = seconds_to_frame_index(times, frames).minimum(frames.lengths[:, None, None] - 1)
        values = padded.gather_groups(_get_contiguous_values(frames), index).flatten(2)
        return padded.fill_padding(values, syllables.counts * (frames.lengths > 0))


def _gather_spans(frames: Frames, first: Tensor, last: Tensor, fill: float) -> Tensor:
    """(batch, syllable, frame, channel), padded with `fill`. Slower than a ragged reduction, but exportable."""
    values = _get_contiguous_values(frames)
    max_length = F.pad(last - first, [0, 1]).max()
    offsets = (padded.make_positions(values) <= max_length).nonzero()[:, 0]
    padded.assume_nonzero(offsets.size(0))
    index = first[..., None] + offsets
    return torch.where((index < last[..., None])[..., None], padded.gather_groups(values, index), fill)


def _get_contiguous_values(frames: Frames) -> Tensor:
    return get_values(frames).contiguous()


def _get_nonempty_spans(frames: Frames, syllables: Syllables) -> tuple[Tensor, Tensor]:
    """As `get_frame_spans`, but a syllable that is too short to contain a frame gets the one at its start."""
    first, last = get_frame_spans(syllables, frames)
    mask = padded.make_mask(first, syllables.counts * (frames.lengths > 0))
    first = torch.where(mask, first.minimum(frames.lengths[:, None] - 1), first)
    return first, last.maximum(first + mask)
