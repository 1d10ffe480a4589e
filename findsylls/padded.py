"""Operations on padded batches of variable-length rows. All are scriptable and stay on the input's device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def is_tracing() -> bool:
    """Whether `torch.export` or `torch.compile` is tracing, in which case code must not branch on sizes."""
    if torch.jit.is_scripting():
        return False
    return torch.compiler.is_compiling()


def sym_max(size: int, other: int) -> int:
    """`max` of two sizes, which stays symbolic in an exported graph."""
    if torch.jit.is_scripting():
        return max(size, other)
    return torch.sym_max(size, other)  # type: ignore[return-value]


def sym_min(size: int, other: int) -> int:
    if torch.jit.is_scripting():
        return min(size, other)
    return torch.sym_min(size, other)  # type: ignore[return-value]


def assume_nonzero(size: int) -> None:
    """Tell `torch.export` that a data-dependent size is never 0."""
    if not torch.jit.is_scripting():
        torch._check(size > 0)


def make_positions(rows: Tensor) -> Tensor:
    """0, 1, 2, ... along the second axis of `rows`."""
    return torch.arange(rows.size(1), device=rows.device)


def make_mask(rows: Tensor, lengths: Tensor) -> Tensor:
    """(batch, position): true where `rows` contains data rather than padding."""
    return make_positions(rows) < lengths[:, None]


def fill_padding(rows: Tensor, lengths: Tensor, value: float = 0.0) -> Tensor:
    """Set the padding of `rows` to `value`. If there is none, the result may be `rows` itself."""
    if rows.is_cpu and not is_tracing() and int(lengths.min()) >= rows.size(1):
        return rows
    mask = make_mask(rows, lengths)
    return torch.where(mask if rows.dim() == 2 else mask[..., None], rows, value)


def pad_to_length(rows: Tensor, size: int) -> Tensor:
    """Zero-pad the second axis to at least `size`, so that empty input needs no special case."""
    missing = size - rows.size(1)
    if missing <= 0:
        return rows
    return F.pad(rows, [0, missing] if rows.dim() == 2 else [0, 0, 0, missing])


def mean(rows: Tensor, lengths: Tensor) -> Tensor:
    """Mean over the valid positions of each row; the axis is kept."""
    count = lengths.clamp(min=1)[:, None]
    return fill_padding(rows, lengths).sum(1, keepdim=True) / (count if rows.dim() == 2 else count[..., None])


def standardize(rows: Tensor, lengths: Tensor, epsilon: float) -> Tensor:
    centered = fill_padding(rows - mean(rows, lengths), lengths)
    return centered * (mean(centered.square(), lengths) + epsilon).rsqrt()


def is_nonconstant(rows: Tensor, lengths: Tensor) -> Tensor:
    """(batch,): false for rows that are empty or constant, as digital silence is."""
    if rows.dim() == 3 and rows.is_cpu and not is_tracing():
        changing = fill_padding((rows[..., 0] - rows[:, :1, 0]).abs(), lengths).amax(1) > 0
        if bool(changing.all()):  # fast path: the first channel usually decides it
            return changing
    differs = rows.detach() - rows.detach()[:, :1]
    differs = differs.abs_() if rows.dim() == 2 else torch.linalg.vector_norm(differs, dim=2)
    return fill_padding(differs, lengths).amax(1) > 0


def min_max(trace: Tensor, lengths: Tensor) -> Tensor:
    """Map each row onto [0, 1]. A row that is flat but for rounding becomes zeros."""
    low = fill_padding(trace, lengths, 1e30).amin(1, keepdim=True)
    shifted = fill_padding(trace - low, lengths)
    span = shifted.amax(1, keepdim=True)
    return shifted / torch.where(span > 1e-6 * low.abs(), span, float("inf"))


def quantile(rows: Tensor, lengths: Tensor, q: float) -> Tensor:
    """Linearly interpolated quantile of each row's valid positions; the axis is kept."""
    ordered = fill_padding(rows, lengths, 1e30).sort(dim=1).values  # torch.quantile computes in float64
    rank = (q * (lengths[:, None] - 1)).clamp(min=0)
    below, above = gather(ordered, (rank + 1e-4).floor().long()), gather(ordered, (rank - 1e-4).ceil().long())
    return below.lerp(above, rank.frac() if rows.dim() == 2 else rank.frac()[..., None])


def shift(rows: Tensor, steps: int, value: float) -> Tensor:
    """Move (batch, position) rows `steps` to the right (left if negative), filling with `value`."""
    if steps >= 0:
        return F.pad(rows, [steps, 0], value=value)[:, : rows.size(1)]
    return F.pad(rows, [0, -steps], value=value)[:, -steps:]


def running_max(trace: Tensor, before: int, after: int) -> Tensor:
    """Maximum over [t - before, t + after], in a logarithmic number of passes."""
    size = before + after + 1
    covered = 1
    maxima = F.pad(trace, [before, after], value=-float("inf"))
    while covered < size:
        step = min(covered, size - covered)
        maxima = torch.maximum(maxima[:, step:], maxima[:, :-step])
        covered += step
    return maxima


def gather(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[b, index[b]]` for every b. Indices out of range are clamped."""
    index = index.clamp(0, rows.size(1) - 1)
    if rows.dim() == 2:
        return rows.gather(1, index)
    flat = index + rows.size(1) * torch.arange(rows.size(0), device=rows.device)[:, None]
    return rows.flatten(0, 1).index_select(0, flat.flatten()).view(index.size(0), index.size(1), rows.size(2))


def gather_groups(rows: Tensor, index: Tensor) -> Tensor:
    """`gather` for (batch, position, channel) rows and a (batch, group, member) index."""
    base = rows.size(1) * torch.arange(rows.size(0), device=rows.device)[:, None, None]
    return F.embedding(index.clamp(min=0).clamp(max=rows.size(1) - 1) + base, rows.flatten(0, 1))


def find_nonzero(mask: Tensor, capacity: int = 0) -> tuple[Tensor, Tensor]:
    """Return the indices of each row's true positions, in order, and their counts.

    The result has at least one column, and is padded with the width of `mask`, which keeps rows sorted. If `capacity`
    bounds the counts, an accelerator or an exported graph allocates that many columns and avoids a host
    synchronization.
    """
    cumulative = mask.cumsum(1)
    counts = cumulative[:, -1]
    if is_tracing() or (capacity > 0 and not mask.is_cpu):
        indices = torch.full([mask.size(0), capacity + 1], mask.size(1), device=mask.device)
        slots = torch.where(mask, cumulative - 1, capacity)
        return indices.scatter(1, slots, make_positions(mask).expand_as(slots))[:, :capacity], counts
    ranks = torch.arange(1, max(int(counts.max()), 1) + 1, device=mask.device)
    return torch.searchsorted(cumulative, ranks.expand(mask.size(0), -1).contiguous()), counts


def trim_padding(rows: Tensor, counts: Tensor) -> Tensor:
    """Drop the columns that are padding in every row."""
    if is_tracing():
        return rows.index_select(1, (make_positions(rows) < counts.max()).nonzero()[:, 0])
    return rows[:, : int(counts.max())]


def find_runs(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Start, end (excluded) and count of the runs of true positions."""
    before, after = F.pad(mask, [1, 0]), F.pad(mask, [0, 1])
    start, counts = find_nonzero(after & ~before)
    return start, find_nonzero(before & ~after)[0], counts


def assign_span_ids(start: Tensor, end: Tensor, size: int) -> Tensor:
    """For each of `size` positions, the index of the span [start, end) that contains it, or the number of spans.

    Spans are sorted and do not overlap.
    """
    start_counts = start.new_zeros(start.size(0), size + 1)
    ids = start_counts.scatter_add_(1, start.clamp(0, size), torch.ones_like(start))[:, :size].cumsum(1) - 1
    return torch.where((ids >= 0) & (make_positions(ids) < gather(end, ids)), ids, start.size(1))


def group_reduce(values: Tensor, ids: Tensor, groups: int, reduce: str) -> Tensor:
    """Reduce ("amax", "amin", "sum" or "mean") the values that share an id. The id `groups` is ignored."""
    out = values.new_zeros(values.size(0), groups + 1)
    return out.scatter_reduce(1, ids, values, reduce, include_self=False)[:, :groups]


def group_argmax(values: Tensor, ids: Tensor, groups: int) -> Tensor:
    """Earliest position of each group's largest value; the row's width for an empty group."""
    size = values.size(1)
    maxima = values.new_full([values.size(0), groups + 1], -float("inf")).scatter_reduce_(1, ids, values, "amax")
    candidates = torch.where(values == maxima.gather(1, ids), make_positions(values), size)
    return torch.full_like(maxima, size, dtype=torch.long).scatter_reduce_(1, ids, candidates, "amin")[:, :groups]


def span_argmax(values: Tensor, start: Tensor, end: Tensor) -> Tensor:
    return group_argmax(values, assign_span_ids(start, end, values.size(1)), start.size(1))


def range_reduce(rows: Tensor, first: Tensor, last: Tensor, mode: str) -> Tensor:
    """The "sum", "mean" or "max" of the (row, channel) `rows[first:last]` for each range; zeros if it is empty."""
    sizes = last - first
    offsets = sizes.cumsum(0) - sizes
    index = torch.repeat_interleave(first - offsets, sizes)
    index = index + torch.arange(index.size(0), device=index.device)
    return torch.embedding_bag(rows, index, offsets, False, ["sum", "mean", "max"].index(mode))[0]


def span_reduce(values: Tensor, start: Tensor, end: Tensor, mode: str) -> Tensor:
    """`range_reduce` for (batch, position, channel) values and (batch, span) spans."""
    if mode != "max" and (is_tracing() or not values.is_cpu):
        # Differences of cumulative sums need no host synchronization. Centering keeps them accurate in float32.
        center = values.mean(1, keepdim=True)
        ends = gather_groups(F.pad((values - center).cumsum(1), [0, 0, 1, 0]), torch.stack([start, end], 2))
        sizes = (end - start)[..., None]
        sums = ends[:, :, 1] - ends[:, :, 0] + center * sizes
        return sums if mode == "sum" else sums / sizes.clamp(min=1)
    base = values.size(1) * torch.arange(values.size(0), device=values.device)[:, None]
    reduced = range_reduce(values.flatten(0, 1), (base + start).flatten(), (base + end).flatten(), mode)
    return reduced.view(start.size(0), start.size(1), values.size(2))


def traverse_chains(first: Tensor, jump: Tensor, width: int) -> Tensor:
    """The nodes first, jump[first], jump[jump[first]], ... of each row, found by pointer doubling.

    Every chain must end in a node that is the last of a group of `width`, and stay among such nodes.
    """
    nodes = torch.cat([first, jump.gather(1, first)], 1)
    # No chain is longer than `width`. An accelerator runs every iteration, to avoid a host synchronization.
    while nodes.size(1) < 32 or (
        int((nodes[:, -1] % width).min()) < width - 1 if nodes.is_cpu else nodes.size(1) <= width
    ):
        jump = jump.gather(1, jump)
        nodes = torch.cat([nodes, jump.gather(1, nodes)], 1)
    return nodes
