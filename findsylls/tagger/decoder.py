"""The decoder from a tagger's probability tracks to syllables."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.tensors.batch import Frames, Syllables, build_syllables, get_values


class _Nuclei(NamedTuple):
    """(batch, syllable) frame indices, padded with the frame count."""

    first: Tensor  # where the search for the start begins
    peak: Tensor
    last: Tensor  # where the search for the end begins


class TagDecoder(nn.Module):
    """Decodes (batch, frame, track) probabilities of nucleus, boundary, speech and optionally vowel into syllables.

    Peaks of the nucleus track are the candidates. Two adjacent candidates are linked unless there is evidence of a
    boundary between them, and the weaker is dropped. Each edge is a weighted mean of the frames between two nuclei.

    Args:
        threshold: the minimum nucleus probability. Lower values give more syllables, and more false positives.
        separation: the minimum evidence that separates two candidates: the maximum boundary probability between them,
            plus a quarter of the relative dip in the nucleus track. Raise it if long vowels are split.
        pause: the speech probability below which a frame is a pause.
        sharpness: the exponent of the boundary probability in an edge's weights.
        blur: the radius of the moving average over the boundary track, in seconds.
        reach: the maximum distance from a nucleus to its edges, in seconds. Candidates link across half of it.
        chains: keep only the strongest of each chain of linked candidates, so that a sustained vowel is one syllable.
            Otherwise each candidate is compared only with its two neighbours.
        shortest: the minimum duration in seconds. Shorter syllables are dropped, and the edges are recomputed.
        speaking: the minimum speech probability at a nucleus, which rejects music and background voices.
        outermost: with `chains`, search for the edges from a chain's first and last candidates, not from its strongest.
            A stream can then emit a syllable before the next vowel has ended.
    """

    streamable = True

    def __init__(
        self,
        threshold: float = 0.3,
        separation: float = 0.375,
        pause: float = 0.4,
        sharpness: float = 3.2,
        blur: float = 0.02,
        reach: float = 0.7,
        chains: bool = False,
        shortest: float = 0.0,
        speaking: float = 0.0,
        outermost: bool = False,
    ) -> None:
        super().__init__()
        self.threshold, self.separation, self.pause = threshold, separation, pause
        self.sharpness, self.blur, self.reach = sharpness, blur, reach
        self.chains, self.shortest, self.speaking = chains, shortest, speaking
        self.outermost = outermost
        self._uses_chain_ends = chains and outermost
        self.history_seconds = 2.1 * reach  # beyond it, a nucleus cannot affect the next one's edges
        self.min_pause_seconds = 0.05  # closer syllables share a boundary
        self.max_pause_frames = 3  # how far an edge may extend into a pause

    def forward(self, frames: Frames) -> Syllables:
        tracks = _get_tracks(frames)
        nucleus, speech = _smooth_track(tracks[..., 0], 1), tracks[..., 2]
        reach = int(self.reach * frames.rate)
        candidates = self._find_candidates(nucleus, speech, frames.rate)
        nuclei = self._select_nuclei(candidates, nucleus, tracks[..., 1], frames.rate)
        boundary = self._compute_boundary_track(tracks, nucleus, frames.rate)
        start, end = self._find_edges(boundary, speech, frames.lengths, nuclei, reach)
        size = nucleus.size(1)
        if self.shortest > 0:
            keep = (nuclei.peak < size) & (end - start >= self.shortest * frames.rate)
            kept = [_select_peaks(field, keep, size) for field in [nuclei.first, nuclei.peak, nuclei.last]]
            nuclei = _Nuclei(kept[0], kept[1], kept[2])
            start, end = self._find_edges(boundary, speech, frames.lengths, nuclei, reach)
        peak, mask = nuclei.peak, nuclei.peak < size

        # Adjacent syllables average the same frames, so their edges differ only by rounding.
        previous = padded.shift(end, 1, -1e9)
        midpoint, touching = (start + previous) / 2, start - previous < self.min_pause_seconds * frames.rate
        start = torch.where(touching, midpoint, start)
        end = torch.where(padded.shift(touching & mask, -1, 0.0), padded.shift(midpoint, -1, 0.0), end)

        positions, count = padded.make_positions(nucleus), peak.size(1)
        ids = _find_preceding_peak(peak, nucleus.size(1))
        ids = torch.where((ids >= 0) & (positions < padded.gather(end, ids)), ids, ids + 1)
        offsets = positions - padded.gather(peak, ids)
        inside = (positions > padded.gather(start, ids)) & (positions < padded.gather(end, ids))
        if not self._uses_chain_ends:  # a chain can be longer than `reach`
            inside = inside & (offsets.abs() <= reach)
        center = (peak + _compute_centroid(nucleus * inside, offsets, ids, count)).minimum(end)
        center = center.maximum(start.minimum(end))
        vowel: Tensor | None = None
        if tracks.size(2) == 4:
            # On each side of the nucleus, the vowel's length is the sum of the vowel track on that side.
            vowel_mass = (2 * tracks[..., 3] - 0.5).clamp(0, 1) * inside
            after_center = (positions - padded.gather(center, ids) + 0.5).clamp(0, 1)
            before = _sum_groups(vowel_mass * (1 - after_center), ids, count)
            after = _sum_groups(vowel_mass * after_center, ids, count)
            vowel_start = (center - before.clamp(min=1)).maximum(start)
            vowel = torch.stack([vowel_start, (center + after.clamp(min=1)).minimum(end)])
        return build_syllables(frames, start, center, end, mask & (end > start), padded.gather(nucleus, peak), vowel)

    def get_commit_time(self, frames: Frames) -> Tensor:
        """Return (batch,) times in seconds. No later frames can change a syllable that ends before that time."""
        tracks, reach = _get_tracks(frames), int(self.reach * frames.rate)
        nucleus, boundary, speech = _smooth_track(tracks[..., 0], 1), tracks[..., 1], tracks[..., 2]
        final_length = frames.lengths[:, None] - max(_get_peak_radius(frames.rate) + 1, int(self.blur * frames.rate))
        positions = padded.make_positions(nucleus)
        candidates = self._find_candidates(nucleus, speech, frames.rate) & (positions < final_length)
        nuclei = self._select_nuclei(candidates, nucleus, boundary, frames.rate)
        peak, mask = nuclei.first, nuclei.first < nucleus.size(1)

        # Check whether a future candidate, which must exceed the threshold, could still link to the last one.
        last = torch.where(candidates, positions, -3 * reach).amax(1, keepdim=True)
        after_last = (positions >= last) & (positions < final_length)
        dip = (1 - torch.where(after_last, nucleus, 1.0).amin(1, keepdim=True) / self.threshold).relu()
        evidence = (boundary * after_last).amax(1, keepdim=True) + dip / 4
        is_chain_closed = (evidence >= self.separation) | (final_length - last > reach // 2)
        is_final = mask & (is_chain_closed | padded.shift(mask, -1, 0.0) | self._uses_chain_ends)
        if self.shortest > 0:
            # Future frames can only add later positions for an end, or reveal a pause, which sharpens the weights.
            final_boundary = self._compute_boundary_track(tracks, nucleus, frames.rate) * (positions < final_length)
            extended_lengths = frames.lengths + reach
            soft, sharp = (
                self._find_edges(final_boundary, speech, extended_lengths, nuclei, reach, pause)
                for pause in (False, True)
            )
            is_final &= soft[1].minimum(sharp[1]) - soft[0].maximum(sharp[0]) >= self.shortest * frames.rate
        # No edge search crosses a final nucleus or a pause.
        pause_frames = ((speech < self.pause) & after_last).sum(1, keepdim=True)
        is_paused = pause_frames > 2 * self.max_pause_frames + self.min_pause_seconds * frames.rate
        is_paused |= final_length - last > self.history_seconds * frames.rate
        last_final = torch.where(is_final, peak, 0).amax(1, keepdim=True)
        frame = torch.where(is_chain_closed & is_paused, final_length, last_final)
        return (frame[:, 0] - 0.25) / frames.rate + frames.offset

    def _compute_boundary_track(self, tracks: Tensor, nucleus: Tensor, rate: float) -> Tensor:
        """Smooth the boundary track, and attenuate it under nuclei, where the tail of the opposite edge may lie."""
        return _smooth_track(tracks[..., 1], int(self.blur * rate)) * (1 - 0.8 * nucleus)

    def _find_edges(
        self,
        boundary: Tensor,
        speech: Tensor,
        lengths: Tensor,
        nuclei: _Nuclei,
        reach: int,
        assume_pause: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the starts and ends, searching outwards from each nucleus up to its neighbour or a pause.

        The batch is doubled: its first half finds the next nucleus's start, and its second the previous one's end.
        `assume_pause` overrides whether each edge borders a pause, for frames whose future is unknown.
        """
        batch, count, positions = boundary.size(0), nuclei.peak.size(1), padded.make_positions(boundary)
        preceding = _find_preceding_peak(nuclei.first, boundary.size(1))
        between = (preceding < 0) | (positions > padded.gather(nuclei.last, preceding))
        between = between & (positions < lengths[:, None])
        ids = torch.cat([preceding + 1, torch.where(preceding < 0, count, preceding)])
        anchors = torch.cat([nuclei.first, nuclei.last])
        anchor = padded.gather(anchors, ids)
        inside = between.repeat(2, 1) & ((positions - anchor).abs() <= reach)
        is_pause = (speech < self.pause).long()
        pause_total = is_pause.cumsum(1)
        pause_total = torch.cat([pause_total - is_pause, pause_total])
        pause_frames = (pause_total - padded.gather(pause_total, anchor)).abs()  # pause frames since the anchor
        weight = boundary.repeat(2, 1) * (inside & (pause_frames <= self.max_pause_frames))
        is_outer_frame = (positions == 0) | (positions == lengths[:, None] - 1)
        is_truncated = is_outer_frame.repeat(2, 1) & inside & (pause_frames == 0)
        weight = torch.where(is_truncated, weight.clamp(min=0.3), weight)  # the recording starts or ends in speech
        # Next to a pause the track has a long tail that would bias the mean, so the exponent is doubled.
        borders_pause = padded.gather(_sum_groups(((pause_frames > 0) & inside).float(), ids, count), ids) > 0
        if assume_pause is not None:
            borders_pause = torch.full_like(borders_pause, float(assume_pause))
        relative = weight / padded.gather(padded.group_reduce(weight, ids, count, "amax"), ids).clamp(min=1e-12)
        # This is several times faster than `pow`.
        weight = (relative.clamp(1e-4, 1.0).log() * (self.sharpness * (1 + borders_pause.float()))).exp() * (weight > 0)
        edges = anchors + _compute_centroid(weight, positions - anchor, ids, count)
        return edges[:batch], edges[batch:]

    def _find_candidates(self, nucleus: Tensor, speech: Tensor, rate: float) -> Tensor:
        radius = _get_peak_radius(rate)
        preceding_max = padded.shift(padded.running_max(nucleus, max(radius - 1, 0), 0), 1, 0.0)
        is_peak = (nucleus > preceding_max) & (nucleus >= padded.running_max(nucleus, 0, radius))
        return is_peak & (nucleus > self.threshold) & (speech >= self.speaking)

    def _select_nuclei(self, candidates: Tensor, nucleus: Tensor, boundary: Tensor, rate: float) -> _Nuclei:
        size, max_link_frames = nucleus.size(1), int(self.reach * rate) // 2
        capacity = size // (_get_peak_radius(rate) + 1) + 2
        peak, counts = padded.find_nonzero(candidates, capacity)
        mask = padded.make_mask(peak, counts)
        height = padded.gather(nucleus, peak) * mask
        following = torch.where(padded.make_mask(peak, counts - 1), padded.shift(peak, -1, 0.0), size)
        between = padded.assign_span_ids(peak, following, size)
        barrier = padded.group_reduce(boundary, between, peak.size(1), "amax")
        lower_height = height.minimum(padded.shift(height, -1, 0.0)).clamp(min=0.01)
        dip = 1 - padded.group_reduce(nucleus, between, peak.size(1), "amin") / lower_height
        linked = (barrier + dip / 4 < self.separation) & (following - peak <= max_link_frames)
        if self.chains:
            chain = (~padded.shift(linked, 1, 0.0)).cumsum(1) - 1
            keep = padded.gather(padded.group_argmax(height, chain, peak.size(1)), chain) == padded.make_positions(peak)
        else:
            weaker = height < padded.shift(height, -1, 0.0)
            keep = ~(linked & weaker) & ~padded.shift(linked & ~weaker, 1, 0.0)
        strongest = _select_peaks(peak, mask & keep, size)
        if not self._uses_chain_ends:
            return _Nuclei(strongest, strongest, strongest)
        first, last = mask & ~padded.shift(linked, 1, 0.0), mask & ~(linked & (following < size))
        return _Nuclei(_select_peaks(peak, first, size), strongest, _select_peaks(peak, last, size))


def _get_tracks(frames: Frames) -> Tensor:
    if frames.values.size(2) not in (3, 4):
        raise ValueError(f"TagDecoder expects 3 or 4 tracks, not {frames.values.size(2)} channels.")
    return get_values(frames).detach()


def _get_peak_radius(rate: float) -> int:
    """Candidates are more than this many frames apart."""
    return int(0.03 * rate)


def _select_peaks(peak: Tensor, keep: Tensor, size: int) -> Tensor:
    index, counts = padded.find_nonzero(keep, peak.size(1))
    return torch.where(padded.make_mask(index, counts), padded.gather(peak, index), size)


def _find_preceding_peak(peak: Tensor, size: int) -> Tensor:
    """For each of `size` frames, the index of the last peak at or before it, or -1."""
    return peak.new_zeros(peak.size(0), size + 1).scatter(1, peak, 1)[:, :size].cumsum(1) - 1


def _sum_groups(values: Tensor, ids: Tensor, count: int) -> Tensor:
    return values.new_zeros(values.size(0), count + 1).scatter_add(1, ids, values)[:, :count]


def _compute_centroid(weight: Tensor, offsets: Tensor, ids: Tensor, count: int) -> Tensor:
    return _sum_groups(weight * offsets, ids, count) / _sum_groups(weight, ids, count).clamp(min=1e-12)


def _smooth_track(track: Tensor, radius: int) -> Tensor:
    return F.avg_pool1d(track[:, None], 2 * radius + 1, 1, radius)[:, 0]
