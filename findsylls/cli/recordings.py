"""The commands on recordings: segment, rate and plot."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from findsylls import InputError
from findsylls.cli.options import (
    Annotations,
    Channel,
    Device,
    Inputs,
    ModelOptions,
    TierOptions,
    expand_option_groups,
    make_runtime_options,
)
from findsylls.cli.terminal import exit_on_errors, print_message, print_table

EachChannel = Annotated[bool, Option("--each-channel", help="Treat each channel as a separate speaker.")]
TierKind = Annotated[
    str | None,
    Option(metavar="KIND", help="What those tiers contain: words, utterances, or turns whose labels are speakers."),
]


@expand_option_groups
def segment(
    paths: Inputs,
    *,
    out: Annotated[Path | None, Option(help="FILE.csv, FILE.jsonl, or a directory for TextGrids.")] = None,
    within: Annotated[
        list[str] | None,
        Option(metavar="TIER", help="Keep inside this tier's labelled intervals. A name or pattern; may be repeated."),
    ] = None,
    tier_kind: TierKind = None,
    annotations: Annotations = None,
    elan: Annotated[bool, Option("--elan", help="Write ELAN files instead of TextGrids.")] = False,
    each_channel: EachChannel = False,
    model: ModelOptions,
    channel: Channel = None,
    device: Device = None,
) -> None:
    """Find the syllables in recordings."""
    from findsylls import syllabify

    if elan and out is None:
        raise InputError("Cannot use --elan without --out.")
    results = syllabify(
        paths,
        model.to_model_spec(),
        within=within or (),
        tier_kind=tier_kind,
        annotations=annotations,
        channel=_select_channel(channel, each_channel),
        skip_errors=True,
        runtime_options=make_runtime_options(device),
    )
    if out is None:
        print_table(*results.to_table())
    elif (written := results.save(out, elan)) == [out]:
        print_message(f"The syllables are in {out}")
    elif written:
        for path in written:
            if ".findsylls" in path.stem:
                print_message(f"A file of that name is kept as it is; the new tiers are in {path}")
        print_message(f"{len(written)} {'ELAN files' if elan else 'TextGrids'} are in {out}")
    exit_on_errors(results.errors)


@expand_option_groups
def rate(
    paths: Inputs,
    *,
    out: Annotated[Path | None, Option(help="Write CSV here.", metavar="FILE.csv")] = None,
    tier: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Measure each labelled interval of this tier. A name or pattern; may be repeated."),
    ] = None,
    by_speaker: Annotated[
        bool, Option("--by-speaker", help="Pool those intervals into a row for each speaker.")
    ] = False,
    tier_kind: TierKind = None,
    syllable_tier: Annotated[str | None, Option(metavar="NAME", help="Measure this tier, and run no model.")] = None,
    phone_tier: Annotated[
        str | None, Option(metavar="NAME", help="With --syllable-tier: read the vowels from this tier.")
    ] = None,
    vowels: Annotated[
        str | None, Option(metavar="LIST", help="With --syllable-tier: the vowels, as a list or a file.")
    ] = None,
    annotations: Annotations = None,
    min_pause: Annotated[float, Option(min=0, help="The shortest pause, in seconds.")] = 0.3,
    each_channel: EachChannel = False,
    model: ModelOptions,
    channel: Channel = None,
    device: Device = None,
) -> None:
    """Measure speech rate, pauses and rhythm."""
    from findsylls import rates

    errors: list[str] = []
    table = rates(
        paths,
        model.to_model_spec(),
        tier=tier or (),
        by_speaker=by_speaker,
        tier_kind=tier_kind,
        annotation_options=TierOptions(syllable_tier, phone_tier, None, vowels).to_annotation_options(),
        annotations=annotations,
        min_pause=min_pause,
        channel=_select_channel(channel, each_channel),
        out=out,
        errors=errors,
        runtime_options=make_runtime_options(device),
    )
    if out is None:
        print_table(*table, text_columns=table.columns.index("start"))
    exit_on_errors(errors)


@expand_option_groups
def plot(
    path: Annotated[Path, Argument(help="A recording.")],
    *,
    out: Annotated[Path | None, Option(help="A .png, .pdf or .svg file.  [default: NAME.png, here]")] = None,
    item: Annotated[str | None, Option(metavar="ID", help="Which item, if the input has several.")] = None,
    start: Annotated[float, Option(help="In seconds.")] = 0.0,
    end: Annotated[float | None, Option(help="In seconds.  [default: ten after --start]")] = None,
    reference: Annotated[Path | None, Option(help="Its annotation.  [default: the one beside it]")] = None,
    model: ModelOptions,
    tiers: TierOptions,
    channel: Channel = None,
    device: Device = None,
) -> None:
    """Draw a recording with its syllables, and their errors."""
    from findsylls.plot import plot_file

    out = out or Path(f"{path.stem}.png")
    plot_file(
        path,
        out,
        model.to_model_spec(),
        item_id=item,
        start=start,
        end=end,
        reference=reference,
        annotation_options=tiers.to_annotation_options(),
        channel=channel,
        device=device,
    )
    print_message(f"The plot is in {out}")


def _select_channel(channel: int | None, each: bool) -> int | str | None:
    if each and channel:
        raise InputError("--each-channel reads all channels, so it cannot be combined with --channel.")
    return "each" if each else channel
