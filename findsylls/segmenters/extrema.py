"""Peaks and valleys of a trace, without a loop over frames or items.

Billauer's detector alternates between seeking a peak and seeking a valley, and resets its state at each event.
So the frame at which a search ends depends only on the frame at which it starts. That map is computed for
every start at once, and the chain of searches from frame 0 is followed by pointer doubling.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from findsylls import padded


def find_extrema(trace: Tensor, lengths: Tensor, delta: float, lookahead: int) -> tuple[Tensor, Tensor, Tensor]:
    """The (batch, event) positions of the extrema, with masks for the peaks and the valleys among them.

    Peaks and valleys alternate. The method discards the first event, so column 0 is in neither mask.
    """
    batch, size = trace.shape
    signed = torch.stack([trace, -trace], 1).detach()
    visited = padded.make_positions(trace) < (lengths - lookahead).view(batch, 1, 1)
    ends = _search_ends(signed, visited, delta, lookahead).flatten(1)

    # Node s is "seek a peak from frame s" and node `width + s` is "seek a valley from frame s".
    width = size + 1
    resume = (ends + 1).clamp_(max=size)
    resume[:, :width].add_(width)
    first = (ends[:, :1] > ends[:, width : width + 1]) * width
    nodes = padded.traverse_chains(first, resume, width)

    seeks_valley = nodes >= width
    end = ends.gather(1, nodes)
    is_event = end < size
    is_event[:, 0] = False

    # The searches tile the trace, and each one's extremum is its highest or lowest frame.
    search = ends.new_zeros(batch, width).scatter_(1, (end + 1).clamp_(max=size), 1)[:, :size].cumsum(1)
    heights = trace.detach() * torch.where(seeks_valley, -1.0, 1.0).gather(1, search)
    position = padded.group_argmax(heights, search, nodes.size(1))
    return position, is_event & ~seeks_valley, is_event & seeks_valley


def find_prominent_peaks(trace: Tensor, inside: Tensor, prominence: float) -> Tensor:
    """Mask of the peaks that stand `prominence` above the higher of their two bases, as SciPy defines it.

    Each run of frames that are `inside` is a trace of its own. A plateau counts at its middle.
    """
    high = torch.where(inside, trace.detach(), float("inf"))
    bidirectional = torch.cat([high, high.flip(1)])
    higher_index = find_latest_above(bidirectional, bidirectional)
    base = find_latest_above(-bidirectional, prominence * (1 - 1e-6) - bidirectional)
    from_left, from_right = (base > higher_index).chunk(2)

    frame = padded.make_positions(high)
    first = (frame * (high != padded.shift(high, 1, float("inf")))).cummax(1).values
    last = torch.where(high != padded.shift(high, -1, float("inf")), frame, high.size(1))
    last = last.flip(1).cummin(1).values.flip(1)
    return inside & from_left & from_right.flip(1) & (frame == (first + last) // 2)


def find_latest_above(trace: Tensor, threshold: Tensor) -> Tensor:
    """For each frame, one more than the latest earlier frame that exceeds its `threshold`; 0 if there is none."""
    # Binary search over a sparse table of maxima. The leading infinite frame stops every search, and separates the
    # rows, so that they can be flattened, which makes each operation cheaper.
    rows = F.pad(trace, [1, 0], value=float("inf"))
    maxima = [rows.flatten()]
    span = 1
    while 2 * span < trace.size(1):
        maxima.append(torch.maximum(maxima[-1], maxima[-1].roll(span, 0)))
        span *= 2
    threshold = F.pad(threshold.clamp(max=1e38), [0, 1]).flatten()
    latest = torch.arange(rows.numel(), device=trace.device)
    for _ in range(len(maxima)):
        latest.add_(maxima.pop().index_select(0, latest) <= threshold, alpha=-span)
        span = span // 2
    latest = latest.view_as(rows)
    return latest[:, :-1] - latest[:, :1]


def _search_ends(signed: Tensor, visited: Tensor, delta: float, lookahead: int) -> Tensor:
    """(batch, kind, start 0...size): the first frame that confirms an extremum; `size` if none does."""
    trace = signed.flatten(0, 1)
    threshold = trace + delta
    if lookahead > 1:
        threshold = torch.maximum(threshold, padded.running_max(trace, 0, lookahead - 1))

    # Frame j confirms a peak for every start up to the latest frame above its threshold.
    latest_start = (find_latest_above(trace, threshold).view_as(signed) * visited).cummax(2).values
    # `latest_start` is sorted, so the first frame that exceeds a start is the count of those that do not.
    histogram = latest_start.new_zeros(latest_start.size(0), 2, latest_start.size(2) + 1)
    return histogram.scatter_add_(2, latest_start, torch.ones_like(latest_start)).cumsum(2)
