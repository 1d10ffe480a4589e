"""Import of third-party codebooks from arrays."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from findsylls import InputError
from findsylls.codebook.lookup import Codebook

type Array = str | Path | np.ndarray | Tensor


def import_codebook(
    centroids: Array,
    merge: Array | None = None,
    silences: Array | None = None,
    spherical: bool = False,
    source: dict[str, Any] | None = None,
) -> Codebook:
    """A codebook from arrays, or from `.npy` or `.pt` files that each contain one. Nothing is unpickled.

    >>> codebook = import_codebook(torch.eye(4), silences=torch.tensor([True, False, True, False]))
    >>> codebook.unit_of.tolist(), codebook.silence
    ([2, 0, 2, 1], 2)

    Args:
        centroids: (cluster, channel).
        merge: (cluster,): the coarser unit of each cluster.
        silences: (cluster,) booleans. These clusters share the last unit, and the others keep their order.
        spherical: assign by cosine, as ZeroSyl's codebooks do, for both WavLM and Sylber features.
        source: `Syllabifier.get_embedding_source()` of the model that it is for, so that others are rejected.
    """
    vectors = _load_array(centroids).float()
    if vectors.dim() != 2 or not vectors.numel() or not vectors.isfinite().all():
        raise InputError(f"{_describe_array(centroids)}: expected finite centroids of shape (cluster, channel).")
    unit_of = torch.arange(len(vectors)) if merge is None else _load_cluster_values(merge, len(vectors)).long()
    silence = -1
    if silences is not None and (silent := _load_cluster_values(silences, len(vectors)).bool()).any():
        unit_of = unit_of.masked_fill(silent, int(unit_of.max()) + 1).unique(return_inverse=True)[1]
        silence = int(unit_of.max())
    codebook = Codebook(len(vectors), vectors.size(1), spherical, silence, source)
    codebook.load_state_dict({"centroids": F.normalize(vectors, dim=1) if spherical else vectors, "unit_of": unit_of})
    return codebook


def _load_cluster_values(array: Array, clusters: int) -> Tensor:
    values = _load_array(array)
    if values.shape != (clusters,) or values.is_floating_point() or (values < 0).any():
        raise InputError(
            f"{_describe_array(array)}: expected {clusters} non-negative integers or booleans, one for each centroid."
        )
    return values


def _load_array(array: Array) -> Tensor:
    if not isinstance(array, str | Path):
        return torch.as_tensor(array)
    try:
        values = np.load(array) if Path(array).suffix == ".npy" else torch.load(array, "cpu", weights_only=True)
        return torch.as_tensor(values)
    except (OSError, ValueError, TypeError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{array}: not a single numeric array ({type(error).__name__}); save the centroids alone as .npy."
        ) from error


def _describe_array(array: Array) -> str:
    return str(array) if isinstance(array, str | Path) else "the array"
