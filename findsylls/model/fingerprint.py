"""Fingerprints, by which codebooks and token stores detect that a model has changed."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from findsylls import InputError
from findsylls.model.config import get_config
from findsylls.model.migrations import migrate_config
from findsylls.tensors.digest import compute_digest


def compute_fingerprint(stage: nn.Module) -> dict[str, Any]:
    """Return the config of `stage`, with the digest of its state dict under the key `weights`."""
    return get_config(stage, strict=False) | {"weights": compute_digest(stage.state_dict())}


def check_fingerprints_match(stored: Any, current: Any, message: str, ignore: Collection[str] = ()) -> None:
    """Raise an `InputError` that lists every difference after `message`. Keys in `ignore` are skipped at any depth."""
    if differences := list(_iter_differences(migrate_config(stored, {}), migrate_config(current, {}), "", ignore)):
        raise InputError(f"{message}: {'; '.join(differences)}.")


def _iter_differences(stored: Any, current: Any, path: str, ignore: Collection[str]) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(current, dict) and stored.get("stage") == current.get("stage"):
        for key in stored | current:
            if key not in ignore:
                yield from _iter_differences(stored.get(key), current.get(key), f"{path}.{key}".lstrip("."), ignore)
    elif stored != current:
        old, new = (value.get("stage", value) if isinstance(value, dict) else value for value in (stored, current))
        yield f"{path} was {old} and is now {new}"
