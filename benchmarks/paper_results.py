"""The paper's Table 2 and Figure 1 from annotated corpora, for every preset whose weights are available."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.common import LEVELS, format_header, format_row
from findsylls import InputError, Syllabifier, evaluate
from findsylls.presets import PRESETS

# Figures 1b and 1c: the change in boundary F1 from the first preset to the second, which differs in one stage.
ABLATIONS = {
    "Sylber: peak detection for the cosine threshold": ("paper-sylber", "paper-sylber-cosine-peaks"),
    "VG-HuBERT: local cosine for featSSM": ("paper-vg-hubert-ssm-peaks", "paper-vg-hubert-cosine-peaks"),
}
METRICS = {"P": "precision", "R": "recall", "F1": "f1"}

type Summary = dict[str, Any]  # from `Report.to_dict`


def format_weighted_mean(summary: Summary, level: str, metric: str) -> str:
    """The paper's average: over corpora, weighted by their reference counts."""
    sets = [scores[level] for scores in summary["sets"].values() if scores[level]]
    weights = [scores["hits"] + scores["deletions"] + scores["substitutions"] for scores in sets]
    return f"{100 * np.average([scores[metric] for scores in sets], weights=weights):.1f}" if sets else ""


def format_table(summaries: dict[str, Summary]) -> str:
    lines = [format_header("Preset", *(f"{level} {label}" for level in LEVELS for label in METRICS), "Tok/s", "RTFx")]
    for name, summary in summaries.items():
        scores = [format_weighted_mean(summary, level, metric) for level in LEVELS for metric in METRICS.values()]
        lines.append(format_row(name, *scores, f"{summary['tokens_per_second']:.1f}", f"{summary['speed']:.0f}"))
    return "\n".join(lines) + "\n"


def draw_figure(summaries: dict[str, Summary]) -> Figure:
    set_names = [name for name, scores in next(iter(summaries.values()))["sets"].items() if scores["boundary"]]
    f1_by_preset = {
        preset: np.array([100 * summary["sets"][name]["boundary"]["f1"] for name in set_names])
        for preset, summary in summaries.items()
    }
    figure = Figure(figsize=(16, 5), layout="constrained")
    overview, *panels = figure.subplots(1, 3, width_ratios=[2.5, 1, 1])
    for index, (preset, values) in enumerate(f1_by_preset.items()):
        positions = np.arange(len(set_names)) + 0.8 * ((index + 0.5) / len(summaries) - 0.5)
        overview.bar(positions, values, 0.8 / len(summaries), label=preset, hatch="/" * (index // 10 * 3))
    overview.set_xticks(range(len(set_names)), set_names)
    overview.set(title="Boundary F1", ylim=(0, 100))
    figure.legend(loc="outside lower center", ncols=7, frameon=False)
    for panel, (title, (before, after)) in zip(panels, ABLATIONS.items(), strict=True):
        panel.set_title(title, size=10)
        if before in summaries and after in summaries:
            panel.barh(set_names, f1_by_preset[after] - f1_by_preset[before])
            panel.set_xlabel("change in boundary F1")
        else:
            panel.text(0.5, 0.5, "not run: no weights", ha="center")
            panel.set(xticks=[], yticks=[])
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+", help="one for each corpus, or their parent")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--presets", nargs="+", default=list(PRESETS))
    parser.add_argument(
        "--weights",
        nargs=2,
        action="append",
        default=[],
        metavar=("FAMILY", "PATH"),
        help="a local checkpoint for sylber, vg-hubert or zerosyl",
    )
    args = parser.parse_args()

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    summaries, messages = {}, []
    for name in args.presets:
        encoder = next((path for family, path in args.weights if family in name), None)
        try:
            report = evaluate(args.directories, Syllabifier.from_preset(name, encoder=encoder).to(device), resamples=0)
        except InputError as error:
            messages.append(f"Not run: {name}: {error}")
            continue
        summaries[name] = report.to_dict()
        messages += report.warnings + report.errors
    text = "".join(f"\n- {message}" for message in dict.fromkeys(messages))
    args.out.mkdir(parents=True, exist_ok=True)
    if summaries:
        draw_figure(summaries).savefig(args.out / "figure1.png", dpi=110)
        text = format_table(summaries) + text
    (args.out / "table2.md").write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
