"""The commands on models: finetune, export and presets."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import findsylls
from findsylls.cli.options import (
    Annotations,
    Channel,
    Device,
    ModelOptions,
    Overwrite,
    TierOptions,
    expand_option_groups,
    make_runtime_options,
)
from findsylls.cli.terminal import exit_on_errors, print_message, print_table
from findsylls.jobs.models import ModelSpec


@expand_option_groups
def finetune(
    directory: Annotated[Path, Argument(help="A directory, manifest or shard of recordings with annotations.")],
    *,
    out: Annotated[Path, Option(metavar="MODEL", help="A directory for the adapted model.")],
    preset: Annotated[
        str | None, Option(metavar="NAME", help="tagger, tagger-large or units.  [default: tagger]")
    ] = None,
    model: Annotated[str | None, Option(metavar="DIRECTORY", help="Start from this saved tagger.")] = None,
    steps: Annotated[int, Option(min=1, help="Optimizer steps; raise it for more data.")] = 300,
    overwrite: Overwrite = False,
    annotations: Annotations = None,
    tiers: TierOptions,
    channel: Channel = None,
    device: Device = None,
) -> None:
    """Adapt a tagger to your own annotations."""
    result = findsylls.finetune(
        directory,
        out,
        ModelSpec(preset, model),
        steps=steps,
        annotations=annotations,
        annotation_options=tiers.to_annotation_options(),
        channel=channel,
        overwrite=overwrite,
        runtime_options=make_runtime_options(device),
    )
    for warning in result.warnings:
        print_message(warning)
    print(
        f"F1 on {result.held_out_seconds:.0f} s that were held out, after training on {result.trained_seconds:.0f} s:"
    )
    rows = [
        [name, *(100 * f1 for f1 in scores.values())]
        for name, scores in (("before", result.before), ("after", result.after))
    ]
    print_table(["", *result.before], rows, 1)
    if result.verdict == "worse":
        exit_on_errors(
            [*result.errors, "the adapted model is worse, so it was not saved. Check the annotations, or add more."]
        )
    if result.verdict == "better":
        print_message(f"The adapted model is better, and is in {out}; use it with --model.")
    else:
        print_message(f"The adapted model is no better than before, on the held-out data. It is in {out}.")
    exit_on_errors(result.errors)


@expand_option_groups
def export(
    *,
    out: Annotated[Path, Option(metavar="FILE", help="FILE.onnx, FILE.pt2, or FILE.pt for TorchScript.")],
    model: ModelOptions,
) -> None:
    """Write a model as one file that runs without this package."""
    from findsylls.export import export as export_model

    export_model(model.to_model_spec(), out)
    loader = {".pt": "torch.jit.load", ".pt2": "torch.export.load", ".onnx": "onnxruntime"}[out.suffix.lower()]
    print_message(f"The model is in {out}; load it with {loader}.")


def presets() -> None:
    """List the presets with their sources, and the stages that can be named."""
    from findsylls.presets import PRESETS, frontends, recombine

    rows = [
        (name + " (default)" * (name == "tagger"), preset.weights, preset.description, preset.source)
        for name, preset in PRESETS.items()
    ]
    print_table(["preset", "weights", "description", "source"], rows, text_columns=4)
    print('\nA preset marked "never run" has been tested only on random weights, so its accuracy is unverified.\n')
    stages = {
        "--encoder, --features": [
            *frontends.ENVELOPES,
            *frontends.FEATURES,
            *frontends.CHECKPOINTS,
            "a hub id, directory or file",
        ],
        "--cue": recombine.CUES,
        "--segmenter": recombine.SEGMENTERS,
        "--pooler": recombine.POOLERS,
    }
    print_table(["option", "names"], [(option, ", ".join(names)) for option, names in stages.items()], text_columns=2)
