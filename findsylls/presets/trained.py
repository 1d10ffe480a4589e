"""The presets that this project trained. checkpoints/README.md is their model card."""

from pathlib import Path

from findsylls.model.serialization import load_stage
from findsylls.model.syllabifier import Syllabifier

# A wheel carries the weights inside the package; a checkout keeps them beside it.
_PACKAGE = Path(__file__).parents[1]
_CHECKPOINTS = _PACKAGE / "checkpoints" if (_PACKAGE / "checkpoints").is_dir() else _PACKAGE.parent / "checkpoints"


def tagger() -> Syllabifier:
    return Syllabifier.from_pretrained(_CHECKPOINTS / "tagger")


def tagger_large(encoder: str | Path | None = None, precision: str | None = None) -> Syllabifier:
    return _apply_precision(Syllabifier.from_pretrained(_CHECKPOINTS / "tagger-large", encoder=encoder), precision)


def units(encoder: str | Path | None = None, precision: str | None = None) -> Syllabifier:
    stages = {role: load_stage(_CHECKPOINTS / "units" / role) for role in ("pooler", "codebook")}
    return _apply_precision(tagger_large(encoder).replace(**stages), precision)


def _apply_precision(model: Syllabifier, precision: str | None) -> Syllabifier:
    if precision is not None:
        model.get_submodule("frontend.encoder").set_precision(precision)  # type: ignore[operator]
    return model
