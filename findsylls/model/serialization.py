"""Saving and loading of models and stages, as `config.json` and `model.safetensors`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from findsylls import InputError
from findsylls.encoders import TransformersEncoder
from findsylls.io.atomic import atomic_write
from findsylls.io.download import fetch_file
from findsylls.io.outputs import CONFIG_NAME, WEIGHTS_NAME, check_model_directory
from findsylls.model.config import (
    StageClasses,
    StageConfig,
    build_stage,
    get_config,
    get_constructor_arguments,
    get_stage_classes,
    make_unserializable_error,
)
from findsylls.model.migrations import FORMAT_VERSION, migrate_config, migrate_state_dict


def save_module(model: nn.Module, directory: str | Path, config: StageConfig | None = None) -> None:
    """`write_module`, unless `directory` has files of those names that are not a saved model."""
    check_model_directory(Path(directory), overwrite=True)
    write_module(model, Path(directory), config)


def write_module(model: nn.Module, directory: Path, config: StageConfig | None = None) -> None:
    """Verify that `model` can be rebuilt from its config, then write both files atomically."""
    config = config or get_config(model)
    tensors = _collect_tensors(model)
    _check_finite(tensors)
    _check_rebuildable(model, get_stage_classes(map(type, model.modules())))
    for prefix, encoder in _find_encoders(model).items():
        if encoder.has_published_weights():
            tensors = {name: t for name, t in tensors.items() if not name.startswith(prefix)}
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    content = {"format_version": FORMAT_VERSION, "model": config}
    with atomic_write(directory / CONFIG_NAME) as config_path, atomic_write(directory / WEIGHTS_NAME) as weights_path:
        config_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        weights_path.write_bytes(safetensors.torch.save(tensors))


def read_config(source: str | Path, classes: StageClasses | None = None) -> StageConfig:
    """Read the config in a directory or hub repository, migrated to the current format."""
    path = fetch_file(source, CONFIG_NAME)
    try:
        content = json.loads(path.read_bytes())
        version, config = content["format_version"], dict(content["model"])
        if version in range(1, FORMAT_VERSION):
            config = migrate_config(config, classes or {})
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: not a findsylls model ({error!r}).") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path}: format version {version!r} needs a newer findsylls.")
    return config


def load_module(
    source: str | Path, config: StageConfig, classes: StageClasses, encoder: str | Path | None = None
) -> Any:
    """Build `config` with the weights in `source`. `encoder` is a local copy of a hub encoder that it references."""
    path = fetch_file(source, WEIGHTS_NAME)
    with _wrap_errors(path):
        tensors = safetensors.torch.load(path.read_bytes())  # no mmap: the file may be replaced while in use
        _check_finite(tensors)
    with _wrap_errors(path.with_name(CONFIG_NAME)), _use_isolated_cpu():
        _check_config_limits(config)
        model = build_stage(config, classes)
    for prefix, stage in _find_encoders(model).items():
        if not any(name.startswith(prefix) for name in tensors):
            with _use_isolated_cpu():
                tensors |= {prefix + name: t for name, t in stage.load_published_weights(encoder).items()}
    with _wrap_errors(path):
        migrate_state_dict(tensors, model)
        _assign_tensors(model, tensors)
    return model.requires_grad_(False).eval()


def load_stage(source: str | Path) -> Any:
    return load_module(source, read_config(source), get_stage_classes())


def _find_encoders(model: nn.Module) -> dict[str, TransformersEncoder]:
    """Map the state-dict key prefix of each `TransformersEncoder` to that encoder."""
    modules = model.named_modules()
    return {f"{name}.".lstrip("."): module for name, module in modules if isinstance(module, TransformersEncoder)}


def _collect_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, plus half-precision constants, which a constructor would recompute in float32."""
    buffers = model.named_buffers(remove_duplicate=False)
    return {name: b for name, b in buffers if b.dtype in (torch.float16, torch.bfloat16)} | model.state_dict()


def _assign_tensors(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    constants = dict(model.named_buffers(remove_duplicate=False)).keys() - model.state_dict().keys()
    for name in constants & tensors.keys():
        parent_name, _, buffer_name = name.rpartition(".")
        setattr(model.get_submodule(parent_name), buffer_name, tensors.pop(name))
    model.load_state_dict(tensors, assign=True)


def _check_finite(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise InputError(f"the tensor {name} contains NaN or infinity.")


def _check_config_limits(value: Any, key: str = "") -> None:
    """Reject huge numbers, for which a constructor would exhaust the memory before any shape check."""
    if isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else ((key, child) for child in value):
            _check_config_limits(child, name)
    elif isinstance(value, int | float) and 1e6 < abs(value) < 1e29:  # stages use 1e30 for "unlimited"
        raise InputError(f"{key}={value} exceeds the maximum of 1000000.")


def _check_rebuildable(parent: nn.Module, classes: StageClasses) -> None:
    """Rebuild each stage argument of `parent`, depth first, so that an error names the innermost stage."""

    def get_structure(module: nn.Module) -> Any:
        types = [(name, type(child).__qualname__) for name, child in module.named_modules(remove_duplicate=False)]
        return get_config(module), types, {name: tensor.shape for name, tensor in module.state_dict().items()}

    for stage in (value for value in get_constructor_arguments(parent).values() if isinstance(value, nn.Module)):
        _check_rebuildable(stage, classes)
        try:
            with _use_isolated_cpu():
                is_equal = get_structure(build_stage(get_config(stage), classes)) == get_structure(stage)
        except Exception as error:  # a user's constructor may raise anything
            raise make_unserializable_error(stage) from error
        if not is_equal:
            raise make_unserializable_error(stage)


@contextmanager
def _use_isolated_cpu() -> Iterator[None]:
    """Allocate on the CPU, even under a meta-device context, and restore the caller's RNG state."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        yield


@contextmanager
def _wrap_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: {error}") from error
