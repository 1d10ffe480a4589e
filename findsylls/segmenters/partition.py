"""Segmenters that partition the frames by dynamic programming, with one shared recurrence."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.segmenters import similarity
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames, Syllables, get_values


class _Partition(nn.Module):
    """Splits items longer than `piece` seconds into chunks, and partitions each with `find_edges`."""

    covers_pauses = True
    needs_whole_recording = True

    def __init__(self, min_frames: int, max_frames: int, piece: float) -> None:
        super().__init__()
        if not 1 <= min_frames <= max_frames:
            raise ValueError(f"Expected 1 <= min_frames <= max_frames, not {min_frames} and {max_frames}.")
        self.min_frames, self.max_frames, self.piece = min_frames, max_frames, piece

    def find_edges(self, values: Tensor, lengths: Tensor, rate: float) -> Tensor:
        """(batch, edge): the sorted edges of each row's segments, 0 and its length included. They may repeat."""
        raise NotImplementedError

    def forward(self, frames: Frames) -> Syllables:
        values = get_values(frames).detach()
        size = values.size(1)
        lengths = frames.lengths * (padded.is_nonconstant(values, frames.lengths) & (frames.lengths >= self.min_frames))
        max_length = int(self.piece * frames.rate)
        if size <= max_length:
            edges = self.find_edges(values, lengths, frames.rate)
        else:
            cuts = _cut_at_pauses(values, lengths, max_length)
            edges = self._find_chunk_edges(values, cuts[:, :-1], cuts.diff(), frames.rate)
        first, last, keep = _build_segments(edges, size)
        return similarity.build_syllables_with_nuclei(frames, values, first, last, keep)

    def _find_chunk_edges(self, values: Tensor, first: Tensor, sizes: Tensor, rate: float) -> Tensor:
        """(batch, edge): the concatenated edges of each row's (batch, chunk) chunks, partitioned independently."""
        steps = torch.arange(max(int(sizes.max()), 1), device=values.device)
        chunks = padded.gather(values, (first[..., None] + steps).flatten(1)).view(-1, len(steps), values.size(2))
        chunks *= padded.make_mask(chunks, sizes.flatten())[..., None]
        return (self.find_edges(chunks, sizes.flatten(), rate) + first.reshape(-1, 1)).view(values.size(0), -1)

    def _compute_totals(self, cost: Tensor, steps: int, at_most: bool) -> tuple[Tensor, list[Tensor]]:
        """Minimum costs of 0 ... `steps` segments that end at each frame, from the (batch, start, length - 1) `cost`.

        Returns the cost as (batch, choice, end), longest choice first, and the totals. Those are left-padded by
        the longest segment, so that each step is one banded minimum over all ends and items.
        """
        batch, size, longest = cost.shape
        length = torch.arange(longest, self.min_frames - 1, -1, device=cost.device)[:, None]
        start = torch.arange(size + 1, device=cost.device) - length
        index = (start.clamp(0, size - 1) * longest + length - 1).flatten()
        by_end = cost.flatten(1).gather(1, index.expand(batch, -1)).view(batch, len(length), size + 1)

        table = cost.new_full([steps + 1, batch, longest + size + 1], float("inf"))
        table[: steps + 1 if at_most else 1, :, longest] = 0
        before = table.unfold(2, size + 1, 1)[:, :, : len(length), 1:].unbind(0)
        after, choices = table[:, :, longest + 1 :].unbind(0), by_end[..., 1:]
        for step in range(steps):
            after[step + 1].copy_((before[step] + choices).amin(1))
        return by_end, list(table.unbind(0))

    def _trace_back(self, by_end: Tensor, totals: list[Tensor], lengths: Tensor, segments: Tensor) -> Tensor:
        """(batch, trial, edge): the best edges for each of the (batch, trial) numbers of `segments`."""
        choices = by_end.size(1)
        longest = choices + self.min_frames - 1
        cost = by_end.transpose(1, 2)
        active = (segments >= torch.arange(len(totals), device=segments.device)[:, None, None]).long().unbind(0)
        end = lengths[:, None].expand_as(segments)
        edges = [end]
        for step in range(len(totals) - 1, 0, -1):
            index = end[..., None].expand(-1, -1, choices)
            choice = (totals[step - 1].unfold(1, choices, 1).gather(1, index) + cost.gather(1, index)).argmin(2)
            end = end.addcmul(choice - longest, active[step]).clamp_(min=0)
            edges.append(end)
        return torch.stack(edges, 2).flip(2)


class MinCut(_Partition):
    """Normalized minimum cut of the self-similarity matrix into K segments (Peng et al. 2023), then merging.

    `(batch, frame, channel)` frames give `Syllables`. Raise `merge_threshold` for more syllables.

    Silence is segmented like speech. Items longer than `piece` seconds are first cut at pauses.

    Args:
        seconds_per_syllable: sets K from the duration, rounded up (or down, without `round_up`).
        merge_threshold: merge the most similar neighbours while their cosine reaches this; `None` disables merging.
        cosine: compare frames by cosine rather than by dot product.
        min_frames, max_frames: the lengths that a segment may have before merging.
        margin: seconds added to the frames' duration, to recover that of the audio.
    """

    merge_threshold: float | None

    def __init__(
        self,
        seconds_per_syllable: float = 0.2,
        merge_threshold: float | None = 0.3,
        cosine: bool = False,
        round_up: bool = True,
        min_frames: int = 3,
        max_frames: int = 49,
        piece: float = 24.0,
        margin: float = 0.0,
    ) -> None:
        super().__init__(min_frames, max_frames, piece)
        self.margin = margin
        self.seconds_per_syllable, self.merge_threshold = seconds_per_syllable, merge_threshold
        self.cosine, self.round_up = cosine, round_up

    def find_edges(self, values: Tensor, lengths: Tensor, rate: float) -> Tensor:
        target = (lengths + self.margin * rate) / (rate * self.seconds_per_syllable)
        segments = ((target - 1e-4).ceil() if self.round_up else (target + 1e-4).floor()).long()
        segments = segments.clamp((lengths + self.max_frames - 1) // self.max_frames, lengths // self.min_frames)
        cost = self._compute_cost(dsp.l2_normalize(values) if self.cosine else values, lengths)
        by_end, totals = self._compute_totals(cost, int(segments.max()), False)
        edges = self._trace_back(by_end, totals, lengths, segments[:, None])[:, 0]
        threshold = self.merge_threshold
        return edges if threshold is None else _merge_segments(values, edges, segments, threshold)

    def _compute_cost(self, values: Tensor, lengths: Tensor) -> Tensor:
        shift = 1e-7 - _find_min_product(values, lengths)[:, None]
        rows = dsp.matmul(values, values.sum(1)[..., None])[..., 0] + shift * lengths[:, None]
        products = similarity.compute_banded_products(values, self.max_frames) + shift[..., None]
        inner = similarity.compute_block_sums(products) / 2
        volume = similarity.unfold_lookahead(rows, self.max_frames).cumsum(2)
        # (V - A) / (V - A/2), minus the constant 1 per segment, which avoids float32 cancellation.
        return -inner / (volume - inner).clamp(min=1e-20)


class KnockoutMinCut(MinCut):
    """SD-HuBERT's segmenter (Cho et al. 2023): MinCut inside each run of frames with a high norm in a later block.

    The input is two concatenated blocks: the features, then the block whose norm must exceed `norm_threshold`.
    """

    covers_pauses = False

    def __init__(
        self, norm_threshold: float = 2.0, seconds_per_syllable: float = 0.2, merge_threshold: float = 0.3
    ) -> None:
        super().__init__(seconds_per_syllable, merge_threshold, min_frames=1, max_frames=150)
        self.norm_threshold = norm_threshold

    def forward(self, frames: Frames) -> Syllables:
        values, gate = get_values(frames).detach().chunk(2, 2)
        kept = torch.linalg.vector_norm(gate, dim=2) > self.norm_threshold
        kept &= padded.is_nonconstant(values, frames.lengths)[:, None]
        start, end, counts = padded.find_runs(kept)
        mask = padded.make_mask(start, counts)
        edges = self._find_chunk_edges(values, start * mask, (end - start) * mask, frames.rate)
        first, last, keep = _build_segments(edges, values.size(1))
        return similarity.build_syllables_with_nuclei(frames, values, first, last, keep & padded.gather(kept, first))


class LeastSquares(_Partition):
    """SyllableLM's segmenter (Baade et al. 2024): a minimum-variance partition, whose size `threshold` sets.

    `(batch, frame, channel)` frames give `Syllables`. Lower `threshold` for more syllables. `min_frames`, `max_frames`
    and `piece` are as in `MinCut`.

    Args:
        threshold: the number of segments is the largest at which the `quantile` of their variances stays above it.
        relative: `threshold` is a fraction of the item's variance. SyllableLM's values (0.0033 for its
            8.33 Hz model) are absolute and suit only its checkpoints.
        max_rate: the maximum number of segments per second; the minimum is a third of that.
    """

    def __init__(
        self,
        threshold: float = 0.55,
        relative: bool = True,
        quantile: float = 0.75,
        max_rate: float = 10.0,
        min_frames: int = 3,
        max_frames: int = 35,
        piece: float = 24.0,
    ) -> None:
        super().__init__(min_frames, max_frames, piece)
        self.threshold, self.relative, self.quantile, self.max_rate = threshold, relative, quantile, max_rate

    def find_edges(self, values: Tensor, lengths: Tensor, rate: float) -> Tensor:
        centered = padded.fill_padding(values - padded.mean(values, lengths), lengths)
        products = similarity.compute_banded_products(centered, self.max_frames)
        energy = products[..., 0]
        size = torch.arange(1, self.max_frames + 1, device=values.device)
        total_energy = similarity.unfold_lookahead(energy, self.max_frames).cumsum(2)
        cost = total_energy - similarity.compute_block_sums(products) / size
        scale = padded.mean(energy, lengths) if self.relative else torch.full_like(energy[:, :1], values.size(2))

        feasible = (lengths + self.max_frames - 1) // self.max_frames
        high = (lengths * self.max_rate / rate + 1e-4).long().maximum(feasible)
        low = (high // 3).maximum(feasible)
        trials = torch.arange(max(int(high.max()), 1) + 1, device=values.device).expand(len(lengths), -1)
        by_end, totals = self._compute_totals(cost, trials.size(1) - 1, True)
        edges = self._trace_back(by_end, totals, lengths, trials)

        sizes = edges.diff()
        index = edges[..., :-1] * self.max_frames + sizes - 1
        variance = padded.gather(cost.flatten(1), index.flatten(1)).view_as(sizes) / sizes
        ordered = torch.where(sizes > 0, variance, 1e30).flatten(0, 1).sort(dim=1).values
        variance_quantile = padded.quantile(ordered, (sizes > 0).sum(2).flatten(), self.quantile).view(trials.shape)
        exceeds_threshold = variance_quantile > self.threshold * scale

        # The published bisection. The variance is not monotonic in the count, so another search would differ.
        best = low
        while bool((low <= high).any()):
            middle = (low + high) // 2
            higher = padded.gather(exceeds_threshold, middle[:, None])[:, 0]
            best = torch.where(higher & (low <= high), middle, best)
            low, high = (torch.where(higher, low.maximum(middle + 1), low), torch.where(higher, high, middle - 1))
        return padded.gather(edges, best[:, None])[:, 0]


def _build_segments(edges: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first and last frames between distinct (batch, edge) `edges`, and the mask of valid ones."""
    is_edge = torch.zeros(edges.size(0), size + 1, dtype=torch.bool, device=edges.device).scatter_(1, edges, True)
    first, counts = padded.find_nonzero(is_edge, edges.size(1))
    return first, padded.shift(first, -1, size + 1.0), padded.make_mask(first, counts - 1)


def _find_min_product(values: Tensor, lengths: Tensor) -> Tensor:
    """The minimum dot product of any two frames of each row, computed over the lower triangle in blocks."""
    penalty = torch.where(padded.make_mask(values, lengths), 0.0, float("inf"))
    lowest = values[:, 0].square().sum(1)
    step = 128 if values.is_cpu else 1024
    for first in range(0, values.size(1), step):
        products = dsp.matmul(values[:, first : first + step], values[:, : first + step].transpose(1, 2))
        block_min = products.add_(penalty[:, None, : first + step]).amin(2) + penalty[:, first : first + step]
        lowest = lowest.minimum(block_min.amin(1))
    return lowest


def _merge_segments(values: Tensor, edges: Tensor, segments: Tensor, threshold: float) -> Tensor:
    """Merge the most similar neighbours, one pair in each row at a time, while at least three segments remain."""
    sums = padded.span_reduce(values, edges[:, :-1], edges[:, 1:], "sum")
    products = dsp.matmul(sums, sums.transpose(1, 2))
    # Each of the original segments belongs to a group, and the products of groups are sums of theirs.
    group = padded.make_positions(sums).repeat(len(sums), 1)
    number = padded.make_positions(sums)
    for step in range(sums.size(1) - 2):
        member = (group[:, None] == number[:, None]).float()
        group_products = dsp.matmul(member, products)
        energy = (group_products * member).sum(2)
        cosine = (group_products[:, :-1] * member[:, 1:]).sum(2) * (energy[:, :-1] * energy[:, 1:] + 1e-20).rsqrt()
        best, pair = padded.fill_padding(cosine, segments - 1, -2.0).max(1)
        merges = (best >= threshold) & (segments > 2)
        # On an accelerator, a host synchronization costs more than many idle iterations.
        if (merges.is_cpu or step in (15, 31, 63)) and not bool(merges.any()):
            break
        group = group.add(merges[:, None] & (group > pair[:, None]), alpha=-1)
        segments = segments.add(merges, alpha=-1)
    merged = F.pad(group.diff() == 0, [1, 1])[:, : edges.size(1)]
    return torch.where(merged, 0, edges).cummax(1).values


def _cut_at_pauses(values: Tensor, lengths: Tensor, max_length: int) -> Tensor:
    """(batch, cut): 0, then the frame of least change near each even division of a row, then its length."""
    change = torch.linalg.vector_norm(values.diff(dim=1), dim=2)
    change = F.avg_pool1d(change, 11, 1, 5)
    chunk_counts = ((lengths + max_length - 1) // max_length).clamp(min=1)[:, None]
    number = torch.arange(int(chunk_counts.max()) + 1, device=values.device)
    even = lengths[:, None] * number.minimum(chunk_counts) // chunk_counts
    nearby = even[..., None] + torch.arange(-(max_length // 8), max_length // 8 + 1, device=values.device)
    cuts = even - max_length // 8 + padded.gather(change, nearby.flatten(1)).view_as(nearby).argmin(2)
    return torch.where((number > 0) & (number < chunk_counts), cuts, even)
