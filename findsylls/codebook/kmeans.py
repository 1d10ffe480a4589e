"""Out-of-core k-means for fitting a codebook."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, ward
from torch import Tensor

from findsylls import InputError
from findsylls.codebook.lookup import Codebook, find_nearest_centroid

Blocks = Callable[[], Iterable[np.ndarray | Tensor]]
_CHUNK_SIZE = 4096


@torch.no_grad()
def fit_codebook(
    blocks: Blocks,
    units: int,
    spherical: bool = False,
    clusters: int | None = None,
    collapse_silence: bool = False,
    passes: int = 1,
    source: dict[str, Any] | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Codebook:
    """Fit on a uniform sample, then refine with `passes` of Lloyd's algorithm over all vectors.

    Args:
        blocks: returns a new iterable of (vector, channel) blocks on each call, as `TokenStore.iter_embeddings` does.
        clusters: fit this many fine clusters, and merge them into `units` by Ward linkage.
        collapse_silence: give the smaller of the two main Ward branches one unit, as ZeroSyl does. Only for
            segmenters that cover pauses: with any other, that branch is speech.
        source: `Syllabifier.get_embedding_source()` of the model that computed the vectors.
    """
    clusters = clusters or units
    if not 1 <= units <= clusters:
        raise InputError(f"Expected from 1 unit up to the number of clusters ({clusters}), not {units}.")
    max_clusters = 30_000 if collapse_silence or units < clusters else 1_000_000  # Ward linkage is quadratic
    if clusters > max_clusters:
        raise InputError(f"clusters={clusters} exceeds the maximum of {max_clusters}.")
    if not 0 <= passes <= 1000:
        raise InputError(f"passes={passes} is outside the range 0 to 1000.")
    generator = torch.Generator().manual_seed(seed)
    sample_size = max(64 * clusters, 32_768)
    sample = _sample_reservoir(_iter_chunks(blocks, spherical), sample_size, 3 * clusters, generator).to(device)
    if len(sample) < clusters:
        raise InputError(f"{clusters} clusters need as many syllables, and there are only {len(sample)}.")

    centroids = _init_centroids(sample[: max(4 * clusters, 4096)], clusters, generator)
    for _ in range(10):
        centroids = _run_lloyd_step(sample.split(_CHUNK_SIZE), centroids, spherical)
    for _ in range(passes):
        centroids = _run_lloyd_step(_iter_chunks(blocks, spherical), centroids, spherical)

    unit_of, silence = _merge_clusters(centroids.cpu().numpy(), units, collapse_silence)
    codebook = Codebook(clusters, centroids.size(1), spherical, silence, source)
    codebook.load_state_dict({"centroids": centroids, "unit_of": torch.from_numpy(unit_of)})
    return codebook


def _iter_chunks(blocks: Blocks, spherical: bool) -> Iterator[Tensor]:
    for block in blocks():
        for first in range(0, len(block), _CHUNK_SIZE):
            rows = block[first : first + _CHUNK_SIZE]
            chunk = torch.asarray(rows, dtype=torch.float32, copy=True, requires_grad=False)
            yield F.normalize(chunk, dim=1) if spherical else chunk


def _sample_reservoir(chunks: Iterable[Tensor], size: int, min_size: int, generator: torch.Generator) -> Tensor:
    """A shuffled uniform sample of `size` vectors, capped at 256 MB but not below `min_size`."""
    reservoir, total_count = torch.zeros(0, 0), 0
    for chunk in chunks:
        if not total_count:
            reservoir = torch.empty(max(min(size, (64 << 20) // chunk.size(1)), min_size), chunk.size(1))
        order = total_count + torch.arange(len(chunk))
        drawn = (torch.rand(len(chunk), generator=generator, dtype=torch.float64) * (order + 1)).long()
        slots = torch.where(order < len(reservoir), order, drawn).numpy()
        kept = slots < len(reservoir)
        reservoir.numpy()[slots[kept]] = chunk.cpu().numpy()[kept]  # NumPy writes repeated slots in order
        total_count += len(chunk)
    return reservoir[torch.randperm(min(total_count, len(reservoir)), generator=generator)]


def _init_centroids(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++: of a few candidates drawn by squared distance, take the one that minimizes the inertia."""
    centered = points - points.mean(0)
    norms = centered.square().sum(1)
    draws = torch.rand(count, 2 + int(math.log(count)), generator=generator).to(points.device)
    closest = torch.full_like(norms, 4 * float(norms.max()))
    indices = []
    for draw in draws:
        total = closest.cumsum(0)
        candidates = torch.searchsorted(total, draw * total[-1]).clamp(max=len(points) - 1)
        distances = norms[candidates, None] + norms - 2 * centered[candidates] @ centered.T
        distances = distances.clamp(min=0).minimum(closest)
        best = distances.sum(1).argmin(keepdim=True)
        closest = distances[best][0]
        indices.append(candidates[best])
    return points[torch.cat(indices)]


def _run_lloyd_step(chunks: Iterable[Tensor], centroids: Tensor, spherical: bool) -> Tensor:
    sums, counts = (torch.zeros_like(centroids), torch.zeros(len(centroids), dtype=torch.long, device=centroids.device))
    for chunk in chunks:
        chunk = chunk.to(centroids.device)
        assignment = find_nearest_centroid(chunk, centroids, spherical)
        sums.index_add_(0, assignment, chunk)
        counts += assignment.bincount(minlength=len(centroids))
    means = torch.where(counts[:, None] > 0, sums / counts[:, None], centroids)
    return F.normalize(means, dim=1) if spherical else means


def _merge_clusters(centroids: np.ndarray, units: int, collapse_silence: bool) -> tuple[np.ndarray, int]:
    """Each cluster's unit, and the unit of silence, which comes last (-1 for none)."""
    unit_of = np.arange(len(centroids))
    if units == len(centroids) and not collapse_silence:
        return unit_of, -1
    if len(centroids) < 2:
        raise InputError("Collapsing silence needs at least 2 clusters.")
    tree = ward(centroids)
    if units < len(centroids):
        unit_of = fcluster(tree, units, "maxclust")
    if collapse_silence:
        branch = fcluster(tree, 2, "maxclust") - 1
        unit_of[branch == np.bincount(branch).argmin()] = len(centroids) + 1
    unit_of = np.unique(unit_of, return_inverse=True)[1]
    return unit_of, int(unit_of.max()) if collapse_silence else -1
