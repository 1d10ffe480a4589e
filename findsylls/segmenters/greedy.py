"""Sylber's greedy cosine merge (Cho et al. 2024), without a loop over frames or items."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.segmenters import similarity
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames, Syllables, get_values


class GreedyCosine(nn.Module):
    """Frames join a running prototype while their cosine to it is high; a second pass refines the segments.

    `(batch, frame, channel)` frames give `Syllables`. Raise `merge_threshold` for more syllables.

    Args:
        merge_threshold: the minimum cosine at which a frame, or an adjacent segment, is merged.
        norm_threshold: frames of lower norm are silence. Sylber's 2.6 suits only its checkpoint, so the default
            is relative: 0.4 of the item's 0.95 quantile of norms, which is about the same there.
    """

    norm_threshold: float | None

    def __init__(self, merge_threshold: float = 0.8, norm_threshold: float | None = None) -> None:
        super().__init__()
        self.merge_threshold, self.norm_threshold = merge_threshold, norm_threshold
        self.needs_whole_recording = norm_threshold is None

    def forward(self, frames: Frames) -> Syllables:
        values = get_values(frames).detach()
        norm = torch.linalg.vector_norm(values, dim=2)
        threshold = self.norm_threshold
        speech = norm >= 0.4 * padded.quantile(norm, frames.lengths, 0.95) if threshold is None else norm >= threshold
        speech &= (norm > 0) & padded.is_nonconstant(values, frames.lengths)[:, None]

        is_start = self._run_first_pass(values, speech)
        first, counts = padded.find_nonzero(is_start)
        is_end = F.pad(speech, [1, 0]) & F.pad(is_start | ~speech, [0, 1], value=1.0)
        last, _ = padded.find_nonzero(is_end, first.size(1))
        first, last = self._run_second_pass(values, norm, first, last.clamp(max=values.size(1)))
        keep = padded.make_mask(first, counts) & (last > first)
        return similarity.build_syllables_with_nuclei(frames, values, first, last, keep)

    def _run_first_pass(self, values: Tensor, speech: Tensor) -> Tensor:
        """Mask of the frames that start a segment. Items with longer segments are retried with a wider band."""
        width = 32 if values.is_cpu else 128  # on an accelerator, a wide band is cheaper than a retry
        is_start, too_narrow = self._find_segment_starts(values, speech, width)
        rows = too_narrow.nonzero()[:, 0]
        while rows.numel() > 0:
            width *= 3
            wider, too_narrow = self._find_segment_starts(values.index_select(0, rows), speech[rows], width)
            is_start[rows] = wider
            rows = rows[too_narrow]
        return is_start

    def _find_segment_starts(self, values: Tensor, speech: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """A segment's end depends only on its start, so it is computed for all starts in parallel."""
        size = values.size(1)
        frame = padded.make_positions(speech)
        # The prototype's weight resets only at silence, as in the published code.
        run_length = (frame - ((frame + 1) * ~speech).cummax(1).values).float()[..., None]
        products = similarity.compute_banded_products(values, width)
        energy = similarity.unfold_lookahead(products[..., 0], width)
        # Up to scale, the prototype for frame s + d is run_length * h[s] + h[s] + ... + h[s + d - 1].
        dot = similarity.reindex_by_start(products.cumsum(2)) - energy
        dot.addcmul_(run_length, similarity.reindex_by_start(products))
        prototype = energy.add(dot, alpha=2).cumsum(2).addcmul_(run_length.square(), energy[..., :1])
        margin = dot[..., 1:].sub((prototype[..., :-1] * energy[..., 1:]).sqrt_(), alpha=self.merge_threshold)
        # An earlier mismatch gets a higher score. Arithmetic is faster here than boolean masks.
        first_mismatch = margin.clamp_(max=0).sign_().mul_(torch.arange(1.0 - width, 0, device=values.device))
        run_end = torch.where(speech, size, frame).flip(1).cummin(1).values.flip(1)
        length = (width - first_mismatch.amax(2).long()).minimum(run_end - frame).clamp(min=1)

        jump = F.pad(frame + length, [0, 1], value=float(size))
        nodes = padded.traverse_chains(torch.zeros_like(jump[:, :1]), jump, size + 1)
        is_start = torch.zeros_like(jump, dtype=torch.bool).scatter_(1, nodes, True)[:, :size] & speech
        return is_start, (is_start & (length == width)).any(1)

    def _run_second_pass(self, values: Tensor, norm: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        """Merge adjacent segments or move their shared edge.

        The published pass is sequential: each split depends on the start that the previous one chose. Here all splits
        are computed in parallel, and recomputed wherever that start changed, which converges to the same result.
        """
        touching = (last == padded.shift(first, -1, -1.0)) & (padded.shift(last - first, -1, 0.0) > 0)
        if not values.is_cpu:
            return self._run_second_pass_dense(values, norm, first, last, touching)
        base = values.size(1) * torch.arange(values.size(0), device=values.device)[:, None]
        rows, norm, is_split = values.flatten(0, 1), norm.flatten(), touching.flatten()
        start, end = (first + base).flatten(), (last + base).flatten()
        sums = padded.range_reduce(rows, start, end, "sum")
        stop = end.clone()

        split = is_split.nonzero()[:, 0]
        while split.numel() > 0:
            a, b, e = start[split], end[split], end[split + 1]
            left, right = padded.range_reduce(rows, a, b, "sum"), sums.index_select(0, split + 1)
            merges, discriminant, low, high = self._compare_segments(left, right, a, b, e)
            edge = torch.where(merges, a, _find_best_edge(rows, norm, discriminant, low, high))
            changed = edge != start[split + 1]
            stop[split] = edge
            start[split + 1] = edge
            split = (split + 1)[changed & is_split[split + 1]]
        return start.view_as(first) - base, stop.view_as(last) - base

    def _run_second_pass_dense(
        self, values: Tensor, norm: Tensor, first: Tensor, last: Tensor, touching: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`_run_second_pass` with every split in every iteration, for fewer host synchronizations."""
        first = first.minimum(last)
        following, frame = padded.shift(last, -1, 0.0), padded.make_positions(values)
        right = padded.span_reduce(values, last, following.maximum(last), "sum")
        directions = (values / norm.clamp(min=1e-12)[..., None]).transpose(1, 2)
        start, edge, rounds = first, last, 6
        while rounds > 0:
            before = start
            for _ in range(rounds):
                left = padded.span_reduce(values, start, last, "sum")
                merges, discriminant, low, high = self._compare_segments(left, right, start, last, following)
                within = (frame >= low[..., None]) & (frame < high[..., None] - 1)
                score = (dsp.matmul(discriminant, directions) * within).cumsum(2).masked_fill(~within, -1e30)
                gain, best = score.max(2)
                edge = torch.where(merges, start, torch.where(gain > 0, best + 1, low))
                before, start = start, torch.where(padded.shift(touching, 1, 0.0), edge.roll(1, 1), first)
            rounds = 4 * rounds if bool((start != before).any()) else 0
        return start, torch.where(touching, edge, last)

    def _compare_segments(
        self, left: Tensor, right: Tensor, a: Tensor, b: Tensor, e: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Given the sums over [a, b) and [b, e), return the merge mask, the discriminant, and the edge's range."""
        left, right = dsp.l2_normalize(left), dsp.l2_normalize(right)
        merges = (left * right).sum(-1) >= self.merge_threshold
        low, high = b - ((b - a) // 2).clamp(min=1), b + ((e - b) // 2).clamp(min=1)
        return merges, left - right, low, torch.where(merges, low + 1, high)


def _find_best_edge(rows: Tensor, norm: Tensor, discriminant: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The edge in [low, high) that maximizes the earlier frames' summed projection onto `discriminant`."""
    within = torch.arange(int((high - low).max()), device=low.device) < (high - low - 1)[:, None]
    split, step = within.nonzero().unbind(1)
    frame = low[split] + step
    score = torch.zeros_like(within, dtype=rows.dtype)
    score[split, step] = rows.index_select(0, frame).mul_(discriminant.index_select(0, split)).sum(1) / norm[frame]
    return low + F.pad(score.cumsum(1), [1, 0]).argmax(1)
