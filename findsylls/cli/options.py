"""Options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from findsylls.jobs.models import ModelSpec

if TYPE_CHECKING:
    from findsylls.evaluation.references import AnnotationOptions
    from findsylls.jobs.runtime import RuntimeOptions


def _make_option(help: str, metavar: str = "NAME") -> Any:
    return Option(help=help, metavar=metavar, show_default=False)


Inputs = Annotated[
    list[str], Argument(metavar="PATH...", help="Recordings, directories, globs, manifests, or Parquet or tar shards.")
]
Channel = Annotated[int | None, Option(min=1, help="Read only this channel (1 is left).", show_default=False)]
Device = Annotated[str | None, _make_option("cpu, cuda, cuda:1, mps...  [default: CUDA, else MPS, else CPU]")]
Annotations = Annotated[
    Path | None, _make_option("Where the annotations are, if not beside the recordings.", "DIRECTORY")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a saved model that is in --out.")]


@dataclass
class StageOptions:
    encoder: Annotated[
        str | None,
        _make_option("What to segment: an envelope, features, or a speech model's hub id, directory or file."),
    ] = None
    layer: Annotated[int | None, _make_option("The encoder's block, counting from 1.", "N")] = None
    cue: Annotated[
        str | None, _make_option("Turns features into a trace. `findsylls presets` lists all the names.")
    ] = None
    segmenter: Annotated[str | None, _make_option("Segments the trace or the features.")] = None
    pooler: Annotated[str | None, _make_option("Makes each syllable's embedding, such as `mean`.")] = None
    features: Annotated[
        str | None, _make_option("What the pooler reads, if not the model's own frames; as --encoder.")
    ] = None
    precision: Annotated[str | None, _make_option("Of the encoder: float32, bfloat16 or float16.")] = None
    revision: Annotated[str | None, _make_option("Of the hub id in --encoder or --features.")] = None

    def get_changes(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass
class ModelOptions:
    preset: Annotated[str | None, _make_option("See `findsylls presets`.")] = None
    model: Annotated[str | None, _make_option("A saved model: a directory or a hub id.", "DIRECTORY")] = None
    stages: StageOptions = field(default_factory=StageOptions)

    def to_model_spec(self) -> ModelSpec:
        return ModelSpec(self.preset, self.model, self.stages.get_changes())


@dataclass
class TierOptions:
    syllable_tier: Annotated[str | None, _make_option("A name, number or pattern, if it is not detected.")] = None
    phone_tier: Annotated[str | None, _make_option("As --syllable-tier, for phones.")] = None
    word_tier: Annotated[str | None, _make_option("As --syllable-tier, for words.")] = None
    vowels: Annotated[str | None, _make_option("The nucleus labels, as a list or a file of them.", "LIST")] = None
    reviewed: Annotated[
        bool, Option("--reviewed", help="Output of `segment` was checked to its end, also after the last edit.")
    ] = False

    def to_annotation_options(self, words: bool = False) -> "AnnotationOptions":
        from findsylls.evaluation.references import AnnotationOptions, split_labels
        from findsylls.io.text import read_text

        vowels = self.vowels
        if vowels and len(vowels) < 250 and Path(vowels).is_file():
            vowels = read_text(Path(vowels))
        return AnnotationOptions(
            self.syllable_tier,
            self.phone_tier,
            self.word_tier,
            split_labels(vowels) if vowels else None,
            words,
            reviewed=self.reviewed,
        )


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take the dataclasses above. Typer sees their fields as options."""

    def flatten_parameter(name: str, annotation: Any, default: Any) -> list[inspect.Parameter]:
        if isinstance(annotation, type) and is_dataclass(annotation):
            return [option for f in fields(annotation) for option in flatten_parameter(f.name, f.type, f.default)]
        return [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)]

    def build_argument(name: str, annotation: Any, values: dict[str, Any]) -> Any:
        if isinstance(annotation, type) and is_dataclass(annotation):
            return annotation(**{f.name: build_argument(f.name, f.type, values) for f in fields(annotation)})
        return values[name]

    parameters = inspect.signature(command).parameters.values()
    options = [option for p in parameters for option in flatten_parameter(p.name, p.annotation, p.default)]

    @wraps(command)
    def run_command(**values: Any) -> None:
        command(**{p.name: build_argument(p.name, p.annotation, values) for p in parameters})

    run_command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in options}
    return run_command


def make_runtime_options(device: str | None) -> "RuntimeOptions":
    """A command has exclusive use of its process and of the terminal."""
    from findsylls.jobs.runtime import RuntimeOptions

    return RuntimeOptions(device, progress=True, exclusive_process=True)
