"""Syllables from the peaks and valleys of one trace."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.segmenters.extrema import find_extrema
from findsylls.tensors.batch import Frames, Syllables, build_syllables, get_trace


class PeakDetect(nn.Module):
    """The paper's detector: valleys are boundaries, and the highest peak between two is the nucleus.

    `(batch, frame, 1)` frames give `Syllables`. Lower `delta` for more syllables.

    Args:
        delta: how far the trace must fall from a peak, or rise from a valley, for it to count.
        lookahead: frames that must stay below a peak after that fall. The default is half `min_duration`.
        min_duration, max_duration: syllables outside these limits, in seconds, are dropped; those at either
            end of the trace may be longer.
        merge_distance: of a chain of valleys at most this many seconds apart, the lowest is kept.
        valley_ratio: drop a valley above this fraction of the higher peak beside it.
        min_height: drop a syllable whose peak is below this fraction of the trace's maximum.
    """

    lookahead: int | None
    max_duration: float | None
    valley_ratio: float | None

    def __init__(
        self,
        delta: float = 0.01,
        lookahead: int | None = None,
        min_duration: float = 0.05,
        max_duration: float | None = None,
        merge_distance: float = 0.05,
        valley_ratio: float | None = None,
        min_height: float = 0.0,
    ) -> None:
        super().__init__()
        if delta < 0 or (lookahead is not None and lookahead < 1):
            raise ValueError(f"delta must be at least 0 and lookahead at least 1, not {delta} and {lookahead}")
        self.delta, self.lookahead = float(delta), lookahead
        self.min_duration, self.max_duration = min_duration, max_duration
        self.merge_distance, self.valley_ratio, self.min_height = merge_distance, valley_ratio, min_height
        self.needs_whole_recording = min_height > 0

    def forward(self, frames: Frames) -> Syllables:
        trace = get_trace(frames).detach()
        last = frames.lengths[:, None] - 1
        lookahead = self.lookahead
        if lookahead is None:
            lookahead = max(1, int(self.min_duration / 2 * frames.rate + 1e-6))
        position, is_peak, is_valley = find_extrema(trace, frames.lengths, self.delta, lookahead)

        # The discarded first event and the unused last one are overwritten by the two ends of the trace.
        position[:, 0] = 0
        position[:, -1:] = last
        height = padded.gather(trace, position)
        ratio = self.valley_ratio
        if ratio is not None:
            peaks = height * is_peak
            is_valley &= height <= ratio * torch.maximum(peaks.roll(1, 1), peaks.roll(-1, 1))
        is_valley[:, 0] = True
        is_valley[:, -1] = True

        events = position.size(1)
        chain = self._group_valleys(position, is_valley, frames.rate)
        edges = padded.group_argmax(-height, torch.where(is_valley, chain, events), events)
        segment_ids = position.new_zeros(len(position), events + 1).scatter_(1, edges, 1)[:, :events].cumsum(1)
        top = padded.group_argmax(height, segment_ids * is_peak, events + 1)[:, 1:]  # group k + 1 follows edge k

        start = padded.gather(position, edges)
        end = start.roll(-1, 1)
        keep = (top < events) & (edges.roll(-1, 1) < events) & (end - start >= self.min_duration * frames.rate - 1e-4)
        max_duration = self.max_duration
        if max_duration is not None:
            keep &= (end - start <= max_duration * frames.rate + 1e-4) | (start == 0) | (end == last)
        if self.min_height > 0:
            keep &= padded.gather(height, top) >= self.min_height * trace.amax(1, keepdim=True)
        return build_syllables(frames, start, padded.gather(position, top), end, keep, None)

    def _group_valleys(self, position: Tensor, is_valley: Tensor, rate: float) -> Tensor:
        """Assign one id to each chain of valleys within `merge_distance` of each other."""
        previous = F.pad((position * is_valley).cummax(1).values[:, :-1], [1, 0])
        return (is_valley & (position - previous > self.merge_distance * rate + 1e-4)).cumsum(1)


class PeakFlanks(nn.Module):
    """Syllables that exclude pauses, for a trace in [0, 1] that is 0 in silence (see `cues.LocalLevel`).

    `(batch, frame, 1)` frames give `Syllables`. Lower `min_height` if weak syllables are missed.

    Edges come from where the trace crosses the flanks of its peaks. Noise moves a crossing far less than it
    moves the lowest point of a flat valley.

    Args:
        delta: as in `PeakDetect`.
        min_height: lower peaks are not syllables.
        fall, rise: the crossing levels, as fractions of the way from a valley up to the peak on each side.
        balance, shift: a boundary lies `balance` of the way from fall to rise, plus `shift` seconds.
        min_pause: if fall and rise are more seconds apart than this, there is a pause between them.
        onset, coda: seconds added for the consonants next to a pause, which are weak in the trace.
    """

    def __init__(
        self,
        delta: float = 0.05,
        min_height: float = 0.2,
        fall: float = 0.25,
        rise: float = 0.25,
        balance: float = 0.3,
        shift: float = 0.0,
        min_pause: float = 0.25,
        onset: float = 0.05,
        coda: float = 0.05,
    ) -> None:
        super().__init__()
        self.delta, self.min_height, self.fall, self.rise = float(delta), min_height, fall, rise
        self.balance, self.shift, self.min_pause, self.onset, self.coda = (balance, shift, min_pause, onset, coda)

    def forward(self, frames: Frames) -> Syllables:
        # Zeros around the trace let the detector confirm a peak at either end.
        trace = F.pad(get_trace(frames).detach(), [2, 2])
        size, rate = trace.size(1), frames.rate
        position, is_peak, _ = find_extrema(trace, frames.lengths + 4, self.delta, 1)
        # The detector never reports the frame that confirmed a valley, so it puts a one-frame spike a frame late.
        position = position.add(padded.gather(trace, position - 1) > padded.gather(trace, position), alpha=-1)
        index, counts = padded.find_nonzero(is_peak & (padded.gather(trace, position) >= self.min_height))
        mask = padded.make_mask(index, counts)
        peak = torch.where(mask, padded.gather(position, index), size)
        height = padded.gather(trace, peak)

        # Gap k lies before peak k.
        gaps = peak.size(1) + 1
        gap = padded.assign_span_ids(F.pad(peak, [1, 0]), F.pad(peak, [0, 1], value=float(size)), size)
        low = padded.group_reduce(trace, gap, gaps, "amin")
        below_fall = trace <= padded.gather(low + self.fall * (F.pad(height, [1, 0]) - low), gap)
        below_rise = trace <= padded.gather(low + self.rise * (F.pad(height, [0, 1]) - low), gap)
        frame = padded.make_positions(trace).float().expand_as(trace)
        fall = padded.group_reduce(frame, torch.where(below_fall, gap, gaps), gaps, "amin")
        rise = padded.group_reduce(frame, torch.where(below_rise, gap, gaps), gaps, "amax")

        number = padded.make_positions(low)
        pause = (rise - fall > self.min_pause * rate) | (number == 0) | (number >= counts[:, None])
        nucleus = _compute_peak_centroids(trace, peak, height, rise[:, :-1].long() + 1, fall[:, 1:].long(), mask)
        boundary = fall + self.balance * (rise - fall) + self.shift * rate
        boundary = boundary.maximum(F.pad(nucleus, [1, 0]) + 0.25).minimum(F.pad(nucleus, [0, 1]) - 0.25)
        start = torch.where(pause, rise - self.onset * rate, boundary)[:, :-1]
        next_rise = rise.where(number < counts[:, None], 1e9)
        end = torch.where(pause, (fall + self.coda * rate).minimum(next_rise), boundary)[:, 1:]
        start = start.maximum(padded.shift(end, 1, 0.0))
        return build_syllables(frames, start - 2, nucleus - 2, (end - 2).minimum(frames.lengths[:, None]), mask, None)


def _compute_peak_centroids(
    trace: Tensor, peak: Tensor, height: Tensor, first: Tensor, last: Tensor, mask: Tensor
) -> Tensor:
    """The center of mass of each peak's top third, which is more stable than its maximum."""
    size, peaks = trace.size(1), peak.size(1)
    ids = padded.assign_span_ids(torch.where(mask, first, size), last, size)
    weight = (trace - padded.gather(height, ids) * 2 / 3).relu()
    moment = weight * (padded.make_positions(trace) - padded.gather(peak, ids))
    total = padded.group_reduce(weight, ids, peaks, "sum").clamp(min=1e-12)
    return peak + padded.group_reduce(moment, ids, peaks, "sum") / total
