"""Classical methods that find nuclei only. Both read a trace and, as a second channel, periodicity."""

import math

import torch
from torch import Tensor, nn

from findsylls import padded
from findsylls.segmenters.peaks import PeakDetect
from findsylls.tensors import dsp
from findsylls.tensors.batch import (
    Frames,
    Syllables,
    build_syllables,
    get_trace_and_voicing,
    make_trace_frames,
    seconds_to_frame_index,
)


class RhythmGuided(nn.Module):
    """Zhang and Glass (2009): a sinusoid fitted to the strong peaks selects which weak peaks are accepted.

    `(batch, frame, 1 or 2)` frames give `Syllables`.

    Boundaries are the midpoints between nuclei.

    Args:
        strong, weak: the `delta` of the two peak detectors, on the min-max scaled trace.
        period: the expected period in seconds; the fit searches within 10% of its frequency.
        voicing: nuclei with less periodicity are removed.
    """

    needs_whole_recording = True

    def __init__(self, strong: float = 0.3, weak: float = 0.08, period: float = 0.2, voicing: float = 0.4) -> None:
        super().__init__()
        self.strong, self.weak, self.period, self.voicing = strong, weak, period, voicing
        self.strict, self.lenient = PeakDetect(strong), PeakDetect(weak)

    def forward(self, frames: Frames) -> Syllables:
        trace, periodicity = get_trace_and_voicing(frames)
        size = trace.size(1)
        scaled = make_trace_frames(frames, padded.min_max(trace, frames.lengths))
        strong = _get_nucleus_frames(self.strict(scaled), frames)
        weak = _get_nucleus_frames(self.lenient(scaled), frames)
        is_strong = strong < size

        # Each crest covers half a period to either side, and accepts its nearest weak peak if it has no strong one.
        frequency, phase = self._fit_sinusoid(strong, is_strong, frames.rate)
        crests = int(1.2 * size / (self.period * frames.rate)) + 3
        cycle = weak * frequency + phase + 1
        crest = torch.where(weak < size, cycle.round().long(), crests)
        strong_crest = torch.where(is_strong, (strong * frequency + phase + 1).round().long(), crests)
        is_empty = padded.group_reduce(is_strong.float(), strong_crest, crests, "sum") == 0
        nearest = padded.group_argmax(-(cycle - crest).abs(), crest, crests)
        is_accepted = is_empty & (nearest < weak.size(1)) & (is_strong.sum(1, keepdim=True) >= 2)
        selected = torch.cat([strong, torch.where(is_accepted, padded.gather(weak, nearest), size)], 1)

        is_nucleus = trace.new_zeros([len(trace), size + 1], dtype=torch.bool).scatter_(1, selected, True)
        nucleus, counts = padded.find_nonzero(is_nucleus[:, :size] & (periodicity >= self.voicing))
        following = padded.shift(nucleus, -1, float(size))
        end = torch.where(following < size, (nucleus + following) / 2, frames.lengths[:, None] - 1)
        return build_syllables(frames, padded.shift(end, 1, 0.0), nucleus, end, padded.make_mask(nucleus, counts), None)

    def _fit_sinusoid(self, peak: Tensor, mask: Tensor, rate: float) -> tuple[Tensor, Tensor]:
        """Cycles per frame and phase in cycles that minimize the sum of (1 - cosine)², by grid search."""
        frequency = torch.linspace(0.9, 1.1, 129, device=peak.device) / (self.period * rate)
        phase = torch.arange(64, device=peak.device) / 64
        angle, turn = 2 * math.pi * frequency[:, None] * peak[:, None], 2 * math.pi * phase
        # (1 - cos x)² = 1.5 - 2 cos x + 0.5 cos 2x, so four sums over the peaks suffice for every phase.
        sums = torch.stack([angle.cos(), angle.sin(), (2 * angle).cos(), (2 * angle).sin()], 2)
        basis = torch.stack([-2 * turn.cos(), 2 * turn.sin(), 0.5 * (2 * turn).cos(), -0.5 * (2 * turn).sin()])
        best = dsp.matmul((sums * mask[:, None, None]).sum(3), basis).flatten(1).argmin(1, keepdim=True)
        return frequency[best // 64], phase[best % 64]


class IntensityPeaks(nn.Module):
    """De Jong and Wempe (2009): voiced peaks of intensity in dB that a dip follows.

    `(batch, frame, 1 or 2)` frames give `Syllables`.

    The method has no boundaries. Here they are the dips between nuclei, clipped to the sounding interval.

    Args:
        silence: dB below the 0.99 quantile at which silence begins.
        dip: dB by which a peak must stand above the lowest point before the next one.
        min_pause, min_sounding: shorter silent and sounding intervals are ignored, in seconds.
        voicing: the minimum periodicity of a nucleus.
    """

    needs_whole_recording = True

    def __init__(
        self,
        silence: float = 25.0,
        dip: float = 2.0,
        min_pause: float = 0.3,
        min_sounding: float = 0.1,
        voicing: float = 0.25,
    ) -> None:
        super().__init__()
        self.silence, self.dip, self.voicing = silence, dip, voicing
        self.min_pause, self.min_sounding = min_pause, min_sounding

    def forward(self, frames: Frames) -> Syllables:
        trace, periodicity = get_trace_and_voicing(frames)
        size, lengths = trace.size(1), frames.lengths
        loud = padded.make_mask(trace, lengths) & (trace > padded.quantile(trace, lengths, 0.99) - self.silence)
        bounded = padded.fill_padding(trace, lengths, 1e30)
        is_peak = (bounded > padded.shift(bounded, 1, 1e30)) & (bounded >= padded.shift(bounded, -1, 1e30))
        peak, counts = padded.find_nonzero(loud & is_peak)
        valley = padded.span_argmax(-trace, peak, padded.shift(peak, -1, float(size)))
        depth = padded.gather(trace, peak) - padded.gather(trace, valley)
        dips = padded.make_mask(peak, counts - 1) & (depth > self.dip)

        sounding = _keep_long_runs(loud, self.min_sounding * frames.rate)
        pause = _keep_long_runs(~sounding & padded.make_mask(trace, lengths), self.min_pause * frames.rate)
        first, last, _ = padded.find_runs(~pause & padded.make_mask(trace, lengths))
        index, counts = padded.find_nonzero(dips & padded.gather(~pause & (periodicity >= self.voicing), peak))
        mask = padded.make_mask(index, counts)
        nucleus = torch.where(mask, padded.gather(peak, index), size)

        interval = padded.gather(padded.assign_span_ids(first, last, size), nucleus)
        following = padded.shift(nucleus, -1, float(size))
        valley = torch.where(following < size, padded.span_argmax(-trace, nucleus, following), size)
        start = padded.shift(valley, 1, 0.0).maximum(padded.gather(first, interval))
        return build_syllables(frames, start, nucleus, valley.minimum(padded.gather(last, interval) - 1), mask, None)


def _get_nucleus_frames(syllables: Syllables, frames: Frames) -> Tensor:
    """The frame of each nucleus, with the number of frames as padding."""
    index = seconds_to_frame_index(padded.pad_to_length(syllables.nucleus, 1), frames)
    return torch.where(padded.make_mask(index, syllables.counts), index, max(frames.values.size(1), 1))


def _keep_long_runs(mask: Tensor, min_length: float) -> Tensor:
    first, last, _ = padded.find_runs(mask)
    ids = padded.assign_span_ids(first, last, mask.size(1))
    return mask & padded.gather(last - first >= min_length, ids)
