"""Migrations of stored configs, fingerprints and weights to the current format.

| Format | Change |
|---|---|
| 2 | Omits the weights of an unmodified hub encoder, and stores the constants of a model cast to half precision. |
| 3 | Stores every constructor argument, and `null` only where `None` is valid. Removes `TaggerHead(vowels=)`. |

Each migration is idempotent, so a fingerprint, which has no version of its own, is migrated whenever it is compared.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from findsylls.tagger import TaggerHead
from findsylls.tensors.digest import compute_digest

FORMAT_VERSION = 3

# Arguments that formats 1 and 2 omit or store as null, with the value that has the same behaviour.
# Add an entry for each new constructor argument, and never change one.
_ADDED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "CausalNetwork": {"memory": None},
    "LocalLevel": {"floor": 1e-6, "memory": 0.0},
    "MinCut": {"margin": 0.0},
    "Syllabifier": {"transcriber": None},
    "TagDecoder": {"chains": False, "shortest": 0.0, "speaking": 0.0, "outermost": False},
}


def migrate_config(config: Any, classes: Mapping[str, type[nn.Module]]) -> Any:
    """Return `config` with every nested stage migrated, including the fingerprints in a codebook's `source`.

    A subclass in `classes` is migrated like the class whose constructor it inherits.
    """
    if not isinstance(config, dict):
        return config
    config = {key: migrate_config(value, classes) for key, value in config.items()}
    name = str(config.get("stage"))
    if name in classes:
        name = classes[name].__init__.__qualname__.removesuffix(".__init__")
    config |= {key: value for key, value in _ADDED_ARGUMENTS.get(name, {}).items() if config.get(key) is None}
    if name == "TaggerHead" and config.pop("vowels", False):
        config["tracks"] += 1
    return config


def migrate_state_dict(tensors: dict[str, Tensor], model: nn.Module) -> None:
    """Merge the layer `vowel` of each format 2 `TaggerHead` into `linear`, as its last track, in place."""
    for key in list(tensors):
        prefix, separator, name = f".{key}".rpartition(".vowel.")
        if separator and isinstance(dict(model.named_modules()).get(prefix[1:]), TaggerHead):
            linear_key = f"{prefix}.linear.{name}"[1:]
            half_frames = tensors[linear_key].unflatten(0, (2, -1))
            tensors[linear_key] = torch.cat([half_frames, tensors.pop(key)[:, None]], 1).flatten(0, 1)


def migrate_fingerprint(fingerprint: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Migrate a stored fingerprint for comparison with that of `model`.

    Format 2 hashed a model without the layer `cue.vowel`. That digest is replaced if `model` reproduces it.
    """
    migrated = migrate_config(fingerprint, {type(module).__name__: type(module) for module in model.modules()})
    if (fingerprint.get("cue") or {}).get("vowels") is True and isinstance(getattr(model, "cue", None), TaggerHead):
        tensors = model.state_dict()
        keys = ("cue.linear.weight", "cue.linear.bias")
        without_vowel = {key: tensors[key].unflatten(0, (2, -1))[:, :-1] for key in keys}
        if compute_digest(tensors | without_vowel) == fingerprint["weights"]:
            migrated["weights"] = compute_digest(tensors)
    return migrated
