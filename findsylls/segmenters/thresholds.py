"""Segmenters that threshold a trace or its peaks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.segmenters.extrema import find_prominent_peaks
from findsylls.tensors.batch import (
    Frames,
    Syllables,
    build_syllables,
    build_syllables_from_spans,
    get_trace,
    get_trace_and_voicing,
    get_values,
)


class CLSThreshold(nn.Module):
    """Runs of frames that some head's CLS attention puts at or above its `quantile` (Peng and Harwath 2022).

    `(batch, frame, head)` frames give `Syllables`. A lower quantile gives longer runs.

    Channels are heads. One-frame runs are dropped unless there are no others.
    """

    needs_whole_recording = True

    def __init__(self, quantile: float = 0.9) -> None:
        super().__init__()
        self.quantile = quantile

    def forward(self, frames: Frames) -> Syllables:
        attention, lengths = get_values(frames).detach(), frames.lengths
        marked = (attention >= padded.quantile(attention, lengths, self.quantile)).any(2)
        marked &= padded.make_mask(marked, lengths * padded.is_nonconstant(attention, lengths))
        first, last, counts = padded.find_runs(marked)
        wide = last - first > 1
        keep = padded.make_mask(first, counts) & (wide | ~wide.any(1, keepdim=True))
        return build_syllables_from_spans(frames, first, padded.span_argmax(attention.sum(2), first, last), last, keep)


class BoundaryPeaks(nn.Module):
    """The trace's peaks are the boundaries, as in ZeroSyl; the nucleus is the lowest frame between.

    `(batch, frame, 1)` frames give `Syllables`. Lower `prominence` for more syllables.

    Args:
        prominence, height: the minimum values for a peak.
        edge_nucleus: put the nucleus on the segment's right edge (the last one's left), as the paper's
            CLS thresholding does.
    """

    covers_pauses = True

    def __init__(self, prominence: float = 0.45, height: float = -1e30, edge_nucleus: bool = False) -> None:
        super().__init__()
        self.prominence, self.height, self.edge_nucleus = prominence, height, edge_nucleus

    def forward(self, frames: Frames) -> Syllables:
        trace = get_trace(frames).detach()
        lengths = (frames.lengths * padded.is_nonconstant(trace, frames.lengths))[:, None]
        peaks = find_prominent_peaks(trace, padded.make_positions(trace) < lengths, self.prominence)
        peaks &= trace >= self.height
        peaks[:, 0] = True
        first, _ = padded.find_nonzero(peaks)
        last = padded.shift(first, -1, float(trace.size(1))).minimum(lengths)
        if self.edge_nucleus:
            nucleus = torch.where(last == lengths, first, last) - 0.5
        else:
            nucleus = padded.span_argmax(-trace, first, last).float()
        return build_syllables_from_spans(frames, first, nucleus, last, last > first)


class ConvexHull(nn.Module):
    """Mermelstein's (1975) method: split where the trace dips more than `depth` below its hull, recursively.

    `(batch, frame, 1 or 2)` frames give `Syllables`. Lower `depth` for more syllables.

    His hull rises to the maximum and then falls, so the splits are exactly the dips of that prominence.
    The nucleus is each segment's maximum.

    Args:
        depth: in the trace's unit, which is dB for `RMS(db=True)`.
        floor, voicing: only runs of frames at or above `floor` are segmented. With a second channel of
            periodicity, that must reach `voicing` too (Xie and Niyogi 2006).
        min_duration: shorter segments are dropped, in seconds.
        margin: seconds by which a run reaches past its outer frames' centers; half a window covers them fully.
    """

    def __init__(
        self,
        depth: float = 2.0,
        floor: float = -1e30,
        voicing: float = 0.4,
        min_duration: float = 0.05,
        margin: float = 0.0,
    ) -> None:
        super().__init__()
        self.depth, self.floor, self.voicing, self.min_duration = depth, floor, voicing, min_duration
        self.margin = margin

    def forward(self, frames: Frames) -> Syllables:
        trace, periodicity = get_trace_and_voicing(frames)
        inside = padded.make_mask(trace, frames.lengths * padded.is_nonconstant(trace, frames.lengths))
        inside &= (trace >= self.floor) & (periodicity >= self.voicing)
        start, end, counts = _split_runs(inside, find_prominent_peaks(-trace, inside, self.depth))
        keep = padded.make_mask(start, counts) & (end - start >= self.min_duration * frames.rate - 1e-4)
        # A segment's last frame can be its maximum only at the end of a run, where no other segment shares it.
        last = (end + 1).minimum(padded.shift(start, -1, float(trace.size(1))))
        nucleus, margin = padded.span_argmax(trace, start, last), self.margin * frames.rate
        before = ((start - padded.shift(end, 1, -1e9)) / 2).clamp(max=margin)
        after = ((torch.where(padded.make_mask(start, counts - 1), start.roll(-1, 1), 1e9) - end) / 2).clamp(max=margin)
        return build_syllables(frames, start - before, nucleus, end + after, keep, None)


def _split_runs(inside: Tensor, splits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """First and last frames, and the count, of the runs of `inside` cut at frames that both halves share."""
    start, counts = padded.find_nonzero(splits | (inside & ~F.pad(inside, [1, 0])[:, :-1]))
    return start, padded.find_nonzero(splits | (inside & ~F.pad(inside, [0, 1])[:, 1:]))[0], counts
