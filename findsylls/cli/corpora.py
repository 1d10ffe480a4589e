"""The commands that make and use a token store: tokenize, fit-units and import-units."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import findsylls
from findsylls.cli.options import (
    Channel,
    Device,
    Inputs,
    ModelOptions,
    Overwrite,
    expand_option_groups,
    make_runtime_options,
)
from findsylls.cli.terminal import exit_on_errors, print_message

ModelOut = Annotated[Path, Option(metavar="MODEL", help="A directory for the model with the new codebook.")]
Spherical = Annotated[bool, Option("--spherical", help="Assign by cosine.")]


@expand_option_groups
def tokenize(
    sources: Inputs,
    *,
    out: Annotated[Path, Option(metavar="DIRECTORY", help="The store. An unfinished one is resumed.")],
    model: ModelOptions,
    embeddings: Annotated[
        bool | None, Option(help="Store each syllable's embedding.  [default: the store's setting, or yes]")
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="Keep this column of the corpus; may be repeated.")
    ] = None,
    prune: Annotated[bool, Option("--prune", help="Remove the rows that are not among the inputs.")] = False,
    devices: Annotated[
        int | None, Option(min=1, help="Processes on this machine: one for each GPU, or several CPU ones.")
    ] = None,
    nodes: Annotated[int | None, Option(min=1, help="Machines.  [default: what SLURM or torchrun started]")] = None,
    batch_seconds: Annotated[float | None, Option(min=1, help="Audio in a batch.  [default: by device]")] = None,
    channel: Channel = None,
    device: Device = None,
) -> None:
    """Write syllables, embeddings and units to Parquet.

    A store is resumed with its own model and settings. The default for a new store downloads its encoder once.
    """
    result = findsylls.tokenize(
        sources,
        out,
        model.to_model_spec(),
        embeddings=embeddings,
        columns=column or (),
        prune=prune,
        devices=devices,
        nodes=nodes,
        batch_seconds=batch_seconds,
        channel=channel,
        runtime_options=make_runtime_options(device),
    )
    if result.rank == 0:
        print_message(
            f"{out}: {result.written} recordings were added, {result.resumed} were already stored and "
            f"{len(result.failures)} failed" + (f"; {result.pruned} rows were pruned" if prune else "")
        )
        exit_on_errors(failure.message for failure in result.failures)


def fit_units(
    store: Annotated[Path, Argument(metavar="DIRECTORY", help="A store that tokenize wrote.")],
    units: Annotated[int, Option(min=1, metavar="K", help="The number of units.")],
    out: ModelOut,
    spherical: Spherical = False,
    clusters: Annotated[
        int | None, Option(min=1, help="Fit this many clusters first, then merge them by Ward linkage.")
    ] = None,
    collapse_silence: Annotated[
        bool, Option("--collapse-silence", help="One unit for pauses; only for segmenters that cover them.")
    ] = False,
    passes: Annotated[int, Option(min=0, help="Refining passes over the whole store.")] = 1,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, show_default=False, metavar="N", help="[default: 0]")] = 0,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Cluster a store's embeddings into units."""
    model = findsylls.fit_units(
        store,
        units,
        out,
        spherical=spherical,
        clusters=clusters,
        collapse_silence=collapse_silence,
        passes=passes,
        seed=seed,
        overwrite=overwrite,
        device=device,
    )
    print_message(f"A model with {getattr(model.codebook, 'size', 0)} units is in {out}")


@expand_option_groups
def import_units(
    centroids: Annotated[Path, Argument(metavar="FILE", help="A (cluster, channel) array, as .npy or .pt.")],
    *,
    out: ModelOut,
    merge: Annotated[Path | None, Option(metavar="FILE", help="The coarser unit of each cluster.")] = None,
    silences: Annotated[Path | None, Option(metavar="FILE", help="Which clusters are silence.")] = None,
    spherical: Spherical = False,
    model: ModelOptions,
    overwrite: Overwrite = False,
) -> None:
    """Add a published codebook to a model."""
    imported = findsylls.import_units(
        centroids, model.to_model_spec(), out, merge=merge, silences=silences, spherical=spherical, overwrite=overwrite
    )
    print_message(f"A model with {getattr(imported.codebook, 'size', 0)} units is in {out}")
