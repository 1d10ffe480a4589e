"""The command line, beside the Python interfaces; and scoring."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import torch
from praatio import textgrid

from benchmarks.common import measure_time, pad_batch, print_header, print_row
from benchmarks.speed.workload import COMMAND, Workload, make_batches, measure_speed
from findsylls import Syllabifier, evaluate, syllabify


def measure_commands(workload: Workload) -> None:
    """Whole processes on all cores. findsylls 3.3.0 runs SBS."""

    def measure_baseline_command(*arguments: object) -> tuple[float | None, float | None]:
        if workload.options.baseline is None:
            return None, None
        executable = Path(workload.options.baseline).with_name("findsylls")
        return workload.measure_process("env", "-u", "PYTHONPATH", executable, *arguments, run_count=workload.scale(2))

    measure = partial(workload.measure_process, run_count=workload.scale(3))
    print_header("Command", "Seconds", "Peak MB", "3.3.0: seconds", "3.3.0: MB")
    print_row("`import torch`", *measure(sys.executable, "-c", "import torch"), None, None)
    print_row("`--help`", *measure(*COMMAND, "--help"), *measure_baseline_command("--help"))
    directory, seconds = workload.link_corpus(1)
    inputs = {"one clip": workload.paths[:1], f"{seconds / 60:.0f} minutes of clips": sorted(directory.iterdir())}
    for seconds in map(workload.scale, (360, 3600, 36_000)):
        inputs[f"one file of {seconds / 60:.3g} minutes"] = [workload.write_recording(seconds)]
    for index, (label, paths) in enumerate(inputs.items()):
        is_longest = index == len(inputs) - 1  # run once, and not with 3.3.0, whose memory grows with the duration
        for name in ("paper-sbs", "tagger"):
            arguments = (*COMMAND, "segment", *paths, "--preset", name, "--out", f"segment-{index}-{name}.csv")
            costs, baseline = workload.measure_process(*arguments) if is_longest else measure(*arguments), (None, None)
            if name == "paper-sbs" and not is_longest:
                baseline = measure_baseline_command("segment", "--envelope", "sbs", "--out", "baseline.json", *paths)
            print_row(f"`segment`, {label}, `{name}`", *costs, *baseline)


def measure_interfaces(workload: Workload) -> None:
    """Times real time. Module and exported file: one thread, in memory. The others: all cores, with decoding."""
    from findsylls.export import export

    durations, (corpus, corpus_seconds) = (1, 10, workload.scale(600)), workload.link_corpus(4.3)
    sources, source_seconds = [*map(workload.write_recording, durations), corpus], (*durations, corpus_seconds)
    inputs = [[pad_batch([workload.make_waveform(seconds)])] for seconds in durations]
    inputs.append(make_batches(workload.clips * 10))
    print_header("Preset", "Interface", *(f"{n} s" for n in durations), f"{corpus_seconds / 3600:.2g} h of clips")
    for name in ("tagger", "sbs"):
        model = Syllabifier.from_preset(name, pooler="mean")
        export(model, path := workload.directory / f"{name}-pooled.pt")
        for label, module in (("module", model), ("exported file", torch.jit.load(path))):
            print_row(f"`{name}`", label, *(measure_speed(module, batches) for batches in inputs))
        torch.set_num_threads(max(workload.thread_count // 2, 1))
        times = [measure_time(partial(workload.run_trainer, model, source)) for source in sources]
        torch.set_num_threads(1)
        print_row(f"`{name}`", "`trainer.predict`", *np.divide(source_seconds, times))
        for command in ("segment", "rate"):
            times = [
                workload.measure_process(*COMMAND, command, source, "--preset", name, "--out", f"{command}.csv")[0]
                for source in sources
            ]
            print_row(f"`{name}`", f"`findsylls {command}`", *np.divide(source_seconds, times))


def write_long_annotation(directory: Path, seconds: int) -> Path:
    """Write a TextGrid with four syllables a second. Returns a predictions file that is 10 ms later."""
    directory.mkdir()
    times = np.arange(0, seconds, 0.25)[:, None] + [0, 0.1, 0.2]
    annotation = textgrid.Textgrid()
    annotation.addTier(textgrid.IntervalTier("syllables", [(a, b, "s") for a, _, b in times.tolist()], 0, seconds))
    annotation.addTier(textgrid.PointTier("nuclei", [(time, "n") for time in times[:, 1].tolist()], 0, seconds))
    annotation.save(str(directory / "long.TextGrid"), "long_textgrid", includeBlankSpaces=True)
    predictions = pandas.DataFrame(times + 0.01, columns=["start", "nucleus", "end"]).assign(file="long.wav")
    predictions.to_csv(path := directory.with_suffix(".csv"), index=False)
    return path


def measure_scoring(workload: Workload) -> None:
    """`evaluate` on a predictions file, with reading it and the annotations; one thread; times real time."""

    def score(source: Path | list[Path], predictions: Path, repeat_count: int = 1) -> None:
        for _ in range(repeat_count):
            evaluate(source, predictions=predictions, resamples=0)

    syllabify(workload.paths, "paper-sbs").save(predictions := workload.directory / "scored.csv")
    print_header("Input", "Times real time", "3.3.0")
    print_row(
        "the corpus",
        workload.seconds / measure_time(partial(score, workload.paths, predictions)),
        workload.measure_baseline("score", predictions, convert=lambda seconds: workload.seconds / seconds),
    )
    for hours in (1, 10):
        seconds, directory = workload.scale(3600 * hours), workload.directory / f"annotation-{hours}"
        predictions = write_long_annotation(directory, seconds)
        repeat_count = 10 // hours  # equal work in each timing, so that both sizes include garbage collection
        speed = repeat_count * seconds / measure_time(partial(score, directory, predictions, repeat_count))
        print_row(f"one TextGrid of {seconds / 3600:g} h", speed, None)
