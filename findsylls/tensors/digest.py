"""A short digest of named tensors."""

import hashlib
from collections.abc import Mapping

from torch import Tensor


def compute_digest(tensors: Mapping[str, Tensor]) -> str:
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hasher.update(name.encode())
        hasher.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return hasher.hexdigest()[:16]
