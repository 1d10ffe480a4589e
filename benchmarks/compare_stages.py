"""Mean F1 over sets for every cue and segmenter, on a speech encoder and on log-mel. Prints a Markdown table."""

import argparse
from pathlib import Path

import torch

from benchmarks.common import format_f1_scores, print_header, print_row
from findsylls import Frames, Syllabifier, evaluate

METHODS = [
    *((cue, segmenter) for cue in ("cosine", "ssm", "norm") for segmenter in ("peaks", "convex-hull", "prominence")),
    *((None, segmenter) for segmenter in ("greedy-cosine", "mincut", "least-squares")),
]


class CachedFrontend(torch.nn.Module):
    """Memoizes a frontend's output for each batch, so that all methods share one encoder pass."""

    def __init__(self, frontend: torch.nn.Module) -> None:
        super().__init__()
        self.frontend = frontend
        self.cache: dict[tuple[tuple[int, ...], float], Frames] = {}

    def forward(self, waveform: torch.Tensor, lengths: torch.Tensor) -> Frames:
        if (key := (tuple(lengths.tolist()), float(waveform.sum()))) not in self.cache:
            self.cache[key] = self.frontend(waveform, lengths)
        return self.cache[key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="recordings of up to a minute, with TextGrids")
    parser.add_argument("--encoder", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--layer", type=int, default=9)
    args = parser.parse_args()

    encoder_options = {"encoder": args.encoder, "layer": args.layer}
    options_by_column = {
        "encoder": encoder_options,
        "encoder, bfloat16": encoder_options | {"precision": "bfloat16"},
        "log-mel": {"encoder": "log-mel"},
    }
    frontends = [CachedFrontend(Syllabifier.from_preset(**options).frontend) for options in options_by_column.values()]

    print_header("Cue", "Segmenter", *options_by_column)
    for cue, segmenter in METHODS:
        cells = []
        for options, frontend in zip(options_by_column.values(), frontends, strict=True):
            model = Syllabifier.from_preset(**options, cue=cue, segmenter=segmenter).replace(frontend=frontend)
            cells.append(format_f1_scores(evaluate(args.corpus, model, resamples=0).to_dict()["mean_of_sets"]))
        print_row(cue, segmenter, *cells)


if __name__ == "__main__":
    main()
