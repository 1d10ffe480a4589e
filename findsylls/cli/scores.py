"""The evaluate command."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import findsylls
from findsylls.cli.options import (
    Annotations,
    Channel,
    Device,
    Inputs,
    StageOptions,
    TierOptions,
    expand_option_groups,
    make_runtime_options,
)
from findsylls.cli.terminal import exit_on_errors, print_message, print_table
from findsylls.jobs.models import ModelSpec


@expand_option_groups
def evaluate(
    paths: Inputs,
    *,
    preset: Annotated[list[str] | None, Option(metavar="NAME", help="Repeat it to compare presets.")] = None,
    model: Annotated[list[str] | None, Option(metavar="DIRECTORY", help="A saved model; may be repeated.")] = None,
    predictions: Annotated[
        list[Path] | None, Option(metavar="FILE.csv", help="Any tool's predictions; may be repeated.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
    per_file: Annotated[Path | None, Option(metavar="FILE.csv", help="Write each file's counts here.")] = None,
    audit: Annotated[bool, Option("--audit", help="List the worst files, and where errors fall.")] = False,
    error_tiers: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Write a copy of each annotation here, with a tier of the errors."),
    ] = None,
    annotations: Annotations = None,
    tolerance: Annotated[float, Option(min=0, help="In seconds.")] = 0.05,
    shift: Annotated[float, Option(help="Seconds added to every prediction.")] = 0.0,
    inside_speech: Annotated[bool, Option("--inside-speech", help="Score no boundary at or in a pause.")] = False,
    regions: Annotated[bool, Option("--regions", help="Accept a boundary anywhere between two nuclei.")] = False,
    words: Annotated[bool, Option("--words", help="Score against words instead of syllables.")] = False,
    resamples: Annotated[int, Option(min=0, help="For the bootstrap intervals.")] = 1000,
    speakers: Annotated[
        str | None,
        Option(metavar="SOURCE", help="For unit scores: prefix, directory, file, or a column of the manifest."),
    ] = None,
    tiers: TierOptions,
    stages: StageOptions,
    channel: Channel = None,
    device: Device = None,
) -> None:
    """Score presets, models or predictions against annotations."""
    from findsylls.evaluation.matching import ScoringOptions
    from findsylls.jobs.runtime import reject_options

    specs = [ModelSpec(name, None, stages.get_changes()) for name in preset or []]
    specs += [ModelSpec(None, source, stages.get_changes()) for source in model or []]
    if predictions and not specs:
        reject_options("with only --predictions", {f"--{name}": True for name in stages.get_changes()})
    report = findsylls.evaluate(
        paths,
        specs or ([] if predictions else [ModelSpec(changes=stages.get_changes())]),
        predictions=predictions or (),
        annotations=annotations,
        annotation_options=replace(tiers.to_annotation_options(words), speakers=speakers),
        scoring_options=ScoringOptions(tolerance, shift, inside_speech, regions),
        resamples=resamples,
        audit=audit,
        channel=channel,
        per_file=per_file,
        error_tiers=error_tiers,
        runtime_options=make_runtime_options(device),
    )
    for warning in report.warnings:
        print_message(warning)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        for summary in report.summarize():
            _print_summary(summary, report.systems[0].name)
    exit_on_errors(report.errors)


def _print_summary(summary: dict[str, Any], baseline: str) -> None:
    from findsylls.evaluation.letter_errors import RATE_NAMES
    from findsylls.evaluation.matching import LEVELS

    rate_headers = {key: header for key, header in zip(RATE_NAMES, ("LER", "unit LER"), strict=True) if key in summary}

    def build_row(name: str, scores: dict[str, Any]) -> list[Any]:
        cells = [
            scores[level] and 100 * scores[level][key] for level in LEVELS for key in ("precision", "recall", "f1")
        ]
        rates = [scores[key] and 100 * scores[key] for key in rate_headers]
        return [name, scores.get("files"), *cells, scores.get("tokens_per_second"), *rates]

    def format_intervals(key: str, sign: str) -> str:
        levels = [(level, summary[level]) for level in LEVELS if (summary[level] or {}).get(f"{key}_interval")]
        return ", ".join(
            "{} {:{s}.1f} [{:{s}.1f}, {:{s}.1f}]".format(
                level, *(100 * x for x in (scores[key], *scores[f"{key}_interval"])), s=sign
            )
            for level, scores in levels
        )

    speed = f" ({summary['speed']:,.0f} times real time, with decoding)" if summary["speed"] else ""
    print(f"{summary['name']}{speed}")
    rows = [build_row(name, scores) for name, scores in summary["sets"].items()]
    if len(rows) > 1:
        rows += [build_row("pooled", summary), build_row("mean of sets", summary["mean_of_sets"])]
    level_headers = [name for level in LEVELS for name in (f"{level} P", "R", "F1")]
    print_table(["set", "files", *level_headers, "tok/s", *rate_headers.values()], rows, 1)
    if text := format_intervals("f1", ""):
        print(f"pooled F1 [95% interval]: {text}")
    if text := format_intervals("f1_gain", "+"):
        print(f"gain over {baseline}: {text}")
    if "units" in summary:
        print()
        _print_units({"pooled": summary} | (summary["sets"] if len(rows) > 1 else {}))
    for name, entries in summary.get("audit", {}).items():
        if entries:
            print()
            print_table([name.replace("_", " "), *list(entries[0])[1:]], [list(entry.values()) for entry in entries], 2)
    if (worst := summary.get("audit", {}).get("worst_files")) and worst[0]["errors"]:
        print(f"\nthe first errors in {worst[0]['file']} (--json and --error-tiers give all):")
        file_errors = [error for error in summary["error_times"] if error["file"] == worst[0]["file"]]
        print_table(
            ["error", "context", "time"],
            [[e["kind"].replace("_", " "), e["context"], e["time"]] for e in file_errors[:20]],
            text_columns=2,
        )
    print()


def _print_units(groups: dict[str, dict[str, Any]]) -> None:
    def format_cell(units: dict[str, Any], name: str) -> str:
        chance = f" ({units[f'{name}_shuffled']:.3f})" if f"{name}_shuffled" in units else ""
        return "" if units[name] is None else f"{units[name]:.3f}{chance}"

    names = [name for name in groups["pooled"]["units"] if not name.endswith("_shuffled")]
    rows = [
        [name.replace("_", " "), *(format_cell(scores["units"], name) for scores in groups.values())] for name in names
    ]
    print_table(["units (shuffled)", *groups], rows)
