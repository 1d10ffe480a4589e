"""Speed and memory, as Markdown tables. `make peer` installs findsylls 3.3.0 for `--baseline`."""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks.speed import commands, corpora, models, stages
from benchmarks.speed.workload import Workload

SECTIONS = {
    "models": models.compare_models,
    "presets": models.measure_presets,
    "large": models.measure_large_model,
    "exported": models.measure_exported_models,
    "streaming": models.measure_streaming,
    "untuned": stages.measure_untuned_inputs,
    "segmenters": stages.measure_segmenters,
    "encoder": stages.measure_encoder,
    "commands": commands.measure_commands,
    "interfaces": commands.measure_interfaces,
    "scoring": commands.measure_scoring,
    "formats": corpora.measure_formats,
    "dataset": corpora.measure_dataset,
    "tokenize": corpora.measure_tokenization,
    "units": corpora.measure_kmeans,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="its subdirectories have 16 kHz FLAC files with TextGrids")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument(
        "--models", nargs="+", default=["tagger", "tagger-large"], help="presets or directories, for the section models"
    )
    parser.add_argument("--baseline", type=os.path.abspath, help="a Python executable that has findsylls 3.3.0")
    parser.add_argument("--encoder", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--device", default="cpu", help="for the sections encoder and tokenize")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the amount of audio; from 0 to 1")
    args = parser.parse_args()
    if not 0 < args.scale <= 1:
        parser.error(f"--scale must be above 0 and at most 1, not {args.scale}")

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.empty(30 << 20, dtype=torch.uint8)  # raises glibc's mmap threshold, as the commands do, to avoid page faults
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        workload = Workload(args, Path(directory))
        for name in args.sections:
            print(f"\n## {name}\n\n{SECTIONS[name].__doc__}\n")
            torch.set_num_threads(1)
            SECTIONS[name](workload)


if __name__ == "__main__":
    main()
