"""Stage configs: the class name and constructor arguments of a stage, as JSON.

A stage stores each constructor argument in an attribute of the same name. A config can instantiate only this
package's stages and the classes that the caller lists.
"""

import inspect
import json
from collections.abc import Iterable
from typing import Any

from torch import nn

from findsylls import InputError, codebook, cues, encoders, envelopes, features, poolers, segmenters, tagger

StageConfig = dict[str, Any]
StageClasses = dict[str, type[nn.Module]]

# The JSON types that each annotation accepts. Other annotations are not checked.
_JSON_TYPES: dict[Any, Any] = {
    int: (int, float),
    float: (int, float),
    bool: int,
    str: str,
    nn.Module: (),
    nn.Module | None: type(None),
    **{kind | None: (int, float, type(None)) for kind in (int, float, bool)},
}


def get_constructor_arguments(stage: nn.Module) -> dict[str, Any]:
    """Return the arguments by name. One that the stage does not store is `Ellipsis`.

    The attribute `NAME_argument` holds an argument whose own name is taken by a derived property.
    """
    return {
        name: getattr(stage, f"{name}_argument", getattr(stage, name, ...)) for name in _get_parameters(type(stage))
    }


def get_config(stage: nn.Module, strict: bool = True) -> StageConfig:
    """Return the config of `stage`. Unless `strict`, an argument that is not JSON is replaced by its type's name."""

    def encode_value(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return get_config(value, strict)
        if strict:
            raise make_unserializable_error(stage)
        return type(value).__name__

    config = {"stage": type(stage).__name__, **get_constructor_arguments(stage)}
    return json.loads(json.dumps(config, default=encode_value))


def make_unserializable_error(stage: nn.Module) -> InputError:
    return InputError(
        f"{type(stage).__name__} cannot be saved: its constructor must take only named arguments, each a JSON value or "
        "a stage, and store each in an attribute of the same name."
    )


def get_stage_classes(custom_classes: Iterable[type[nn.Module]] = ()) -> StageClasses:
    modules = (codebook, cues, encoders, envelopes, features, poolers, segmenters, tagger)
    builtin_classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {cls.__name__: cls for cls in (*builtin_classes, *custom_classes) if issubclass(cls, nn.Module)}


def get_stage_class(config: StageConfig, classes: StageClasses) -> type[nn.Module]:
    if (name := config.get("stage")) not in classes:
        raise InputError(f"The model has a stage {name} that is not in findsylls: pass its class in `stages`.")
    return classes[name]


def build_stage(config: StageConfig, classes: StageClasses) -> nn.Module:
    """Instantiate a config of the current format, with freshly initialized weights."""
    cls = get_stage_class(config, classes)
    parameters = _get_parameters(cls)
    arguments = {name: value for name, value in config.items() if name != "stage"}
    # A user's class has no migrations, so the defaults of its constructor apply.
    required = parameters if cls.__init__.__module__.startswith("findsylls.") else {}
    if missing := required.keys() - arguments:
        raise InputError(f"{cls.__name__} lacks the key {min(missing)!r}.")
    if unknown := arguments.keys() - parameters:
        raise InputError(f"{cls.__name__} has the unknown key {min(unknown)!r}.")
    for name, value in arguments.items():
        if isinstance(value, dict) and "stage" in value:
            arguments[name] = build_stage(value, classes)
        elif not _matches_annotation(value, parameters[name]):
            raise InputError(f"{cls.__name__} cannot take {value!r} as {name!r}.")
    return cls(**arguments)


def _get_parameters(cls: type[nn.Module]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(cls).parameters.items()
    return {name: p for name, p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _matches_annotation(value: Any, parameter: inspect.Parameter) -> bool:
    """Check a JSON value's type, since most constructors would store an invalid value and fail only in `forward`."""
    if value is None and parameter.default is None:
        return True
    json_types = next((types for kind, types in _JSON_TYPES.items() if kind == parameter.annotation), object)
    return isinstance(value, json_types) and value == value  # rejects NaN
