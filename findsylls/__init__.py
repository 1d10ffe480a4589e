"""Cut speech into syllables, embed them, tokenize them and score the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from findsylls.inference.streaming import Stream, Streams
    from findsylls.io.audio import load_audio
    from findsylls.jobs.evaluate import evaluate
    from findsylls.jobs.finetune import finetune
    from findsylls.jobs.measure import rates
    from findsylls.jobs.segment import syllabify
    from findsylls.jobs.tokenize import fit_units, import_units, tokenize
    from findsylls.model.syllabifier import Syllabifier
    from findsylls.tensors.batch import Frames, Syllables

__all__ = [
    "SAMPLE_RATE",
    "Frames",
    "InputError",
    "Stream",
    "Streams",
    "Syllabifier",
    "Syllables",
    "evaluate",
    "finetune",
    "fit_units",
    "import_units",
    "load_audio",
    "rates",
    "syllabify",
    "tokenize",
]

SAMPLE_RATE = 16_000


class InputError(ValueError):
    """A file, model or setting that cannot be used. The message names it and the cause."""


_DEFINING_MODULES = {
    "Frames": "tensors.batch",
    "Syllables": "tensors.batch",
    "Syllabifier": "model.syllabifier",
    "Stream": "inference.streaming",
    "Streams": "inference.streaming",
    "load_audio": "io.audio",
    "syllabify": "jobs.segment",
    "rates": "jobs.measure",
    "evaluate": "jobs.evaluate",
    "finetune": "jobs.finetune",
    "tokenize": "jobs.tokenize",
    "fit_units": "jobs.tokenize",
    "import_units": "jobs.tokenize",
}
_SUBMODULES = {
    "codebook",
    "cues",
    "encoders",
    "envelopes",
    "export",
    "features",
    "plot",
    "poolers",
    "presets",
    "segmenters",
    "tagger",
}


def __getattr__(name: str) -> Any:
    # Names are imported lazily, so that `findsylls --help` and scoring do not import torch.
    if name in _DEFINING_MODULES:
        return getattr(import_module(f"findsylls.{_DEFINING_MODULES[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"findsylls.{name}")
    raise AttributeError(f"module 'findsylls' has no attribute {name!r}")
