"""The one layer that turns a caller's name for a model into a model on a device."""

import inspect
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from findsylls import InputError

if TYPE_CHECKING:
    import torch

    from findsylls.model.syllabifier import Syllabifier

DEFAULT_TOKENIZE_PRESET = "units"


@dataclass(frozen=True)
class ModelSpec:
    """A preset or a saved model, with the `changes` that `Syllabifier.from_preset` takes. Nothing is loaded yet."""

    preset: str | None = None
    saved: str | Path | None = None
    changes: dict[str, Any] = field(default_factory=dict)

    def load(self) -> "Syllabifier":
        from findsylls.model.syllabifier import Syllabifier
        from findsylls.presets.recombine import add_pooler

        if self.saved is None:
            return Syllabifier.from_preset(self.preset, **self.changes)
        if self.preset or self.changes.keys() - {"pooler", "encoder"}:
            raise InputError(
                "--model cannot be combined with --preset, or with stages other than --pooler or --encoder."
            )
        model = Syllabifier.from_pretrained(self.saved, encoder=self.changes.get("encoder"))
        return add_pooler(model, self.changes["pooler"]) if "pooler" in self.changes else model


# A module, a preset's name, a saved model's directory or hub id, a `ModelSpec`, or `None` for the default.
ModelLike = Union["Syllabifier", str, Path, ModelSpec, None]


def to_model_spec(model: ModelLike) -> ModelSpec | None:
    """Return `None` for a model that is already built."""
    if isinstance(model, str):
        from findsylls.presets import PRESETS

        is_preset = model in PRESETS or not ("/" in model or Path(model).exists())
        return ModelSpec(model) if is_preset else ModelSpec(saved=model)
    if model is None or isinstance(model, Path):
        return ModelSpec(saved=model)
    return model if isinstance(model, ModelSpec) else None


def get_model_name(model: ModelLike) -> str:
    spec = to_model_spec(model)
    return "model" if spec is None else str(spec.preset or spec.saved or spec.changes.get("encoder", "tagger"))


def get_model_files(model: ModelLike) -> list[Any]:
    """The paths that a model is read from, which no output may replace."""
    spec = to_model_spec(model)
    return [] if spec is None else [spec.saved, spec.changes.get("encoder"), spec.changes.get("features")]


def load_model(model: ModelLike, device: "str | torch.device | None" = None) -> "Syllabifier":
    """Without a `device`, a named model goes to the best one, and a built model is not moved."""
    built: Any = model
    target = select_model_device(model, device)
    return (built if (spec := to_model_spec(model)) is None else spec.load()).to(target)


def load_token_model(model: ModelLike, embeddings: bool = True) -> "Syllabifier":
    """Load a model for a token store, without moving it. With `embeddings`, one without a pooler gets the mean."""
    from findsylls.presets import PRESETS
    from findsylls.presets.recombine import add_pooler

    spec = to_model_spec(model)
    if spec is not None and spec.saved is None:
        preset = PRESETS.get(spec.preset or "")
        if spec.preset is None and spec.changes.keys() <= {"precision"}:
            spec = replace(spec, preset=DEFAULT_TOKENIZE_PRESET)
        elif embeddings and preset and "embeddings" in inspect.signature(preset.constructor).parameters:
            spec = replace(spec, changes={"pooler": "mean"} | spec.changes)  # it builds extra layers for a pooler
    loaded = load_model(model) if spec is None else spec.load()
    return add_pooler(loaded, "mean") if loaded.pooler is None and embeddings else loaded


def select_model_device(model: Any, device: "str | torch.device | None") -> "torch.device":
    return model.device if device is None and to_model_spec(model) is None else select_device(device)


def select_device(name: "str | torch.device | None") -> "torch.device":
    import torch

    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {name!r} is not available here.") from error
