"""The inputs of the speed benchmarks, and runners for subprocesses and Lightning."""

import argparse
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks.common import measure_time, pad_batch
from findsylls import SAMPLE_RATE, Syllabifier, load_audio

COMMAND = (sys.executable, "-m", "findsylls")
# A child process inherits its parent's peak memory, so a small launcher runs the measured command.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""

type Batch = tuple[torch.Tensor, torch.Tensor]  # waveform, lengths


def get_total_seconds(batches: Iterable[Batch]) -> float:
    return sum(int(lengths.sum()) for _, lengths in batches) / SAMPLE_RATE


def make_batches(clips: Sequence[torch.Tensor], max_seconds: float = 100) -> list[Batch]:
    """Batches of similar lengths, each of at most `max_seconds` with padding. With 0, each clip is a batch."""
    queue, batches = sorted(clips, key=len, reverse=True), []
    while queue:
        batch_size = max(1, int(max_seconds * SAMPLE_RATE / len(queue[0])))
        batches.append(pad_batch(queue[:batch_size]))
        del queue[:batch_size]
    return batches


def measure_speed(model: Callable[..., object], batches: Sequence[Batch], max_seconds: float = 3.0) -> float:
    """Seconds of audio for each second of wall time."""
    return get_total_seconds(batches) / measure_time(lambda: [model(*batch) for batch in batches], max_seconds)


class Workload:
    """The corpus in memory, files derived from it in `directory`, and the command line's `options`."""

    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options, self.directory, self.device = options, directory, torch.device(options.device)
        self.paths = sorted(options.corpus.resolve().glob("*/*.flac"))[:: round(1 / options.scale)]
        self.clips = [load_audio(path) for path in self.paths]
        self.seconds = sum(map(len, self.clips)) / SAMPLE_RATE
        self.thread_count = torch.get_num_threads()

    def scale(self, amount: float) -> int:
        return max(1, round(amount * self.options.scale))

    @cached_property
    def concatenated_clips(self) -> np.ndarray:
        """In reverse order, so that no length or chunk boundary is one that was tuned on."""
        return torch.cat(self.clips[::-1]).numpy()

    def make_waveform(self, seconds: int) -> torch.Tensor:
        return torch.from_numpy(np.resize(self.concatenated_clips, seconds * SAMPLE_RATE))

    def write_recording(self, seconds: int) -> Path:
        path, sample_count = self.directory / f"{seconds}s.flac", seconds * SAMPLE_RATE
        if not path.exists():
            with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1) as file:
                for start in range(0, sample_count, len(self.concatenated_clips)):
                    file.write(self.concatenated_clips[: sample_count - start])
        return path

    def link_corpus(self, hours: float) -> tuple[Path, float]:
        """A directory of links to the clips, of `hours` times the scale, and its duration in seconds."""
        directory = self.directory / f"{hours}h"
        if not directory.exists():
            directory.mkdir()
            order = np.random.default_rng(0).permutation(self.scale(len(self.paths) * hours * 3600 / self.seconds))
            for name, index in enumerate(order):
                (directory / f"{name}.flac").symlink_to(self.paths[index % len(self.paths)])
        return directory, sum(soundfile.info(path).duration for path in directory.iterdir())

    def measure_process(self, *command: object, run_count: int = 1) -> tuple[float, float]:
        """Wall seconds and peak megabytes of the fastest of `run_count` processes."""
        arguments = [sys.executable, "-c", LAUNCHER, *map(str, command)]
        outputs = [subprocess.check_output(arguments, cwd=self.directory).split() for _ in range(run_count)]
        return min((float(seconds), float(megabytes)) for seconds, megabytes in outputs)

    def measure_baseline(self, task: str, *paths: Path, convert: Callable[[float], float]) -> float | None:
        """`convert` of the seconds that findsylls 3.3.0 takes for a task of baseline.py; None without `--baseline`."""
        if self.options.baseline is None:
            return None
        threads = {} if task == "embed" else {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        command = [self.options.baseline, "-I", Path(__file__).resolve().with_name("baseline.py"), task, *paths]
        output = subprocess.check_output(command, cwd=self.directory, env=os.environ | threads)
        return convert(float(output.split()[-1]))

    def run_trainer(self, model: Syllabifier, source: Path) -> None:
        """`trainer.predict` into a new token store."""
        from lightning import Trainer

        from findsylls.corpus.predict import Predictor, Recordings, StoreWriter

        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        shutil.rmtree(self.directory / "store", ignore_errors=True)
        writer = StoreWriter(self.directory / "store")
        trainer = Trainer(
            accelerator=self.device.type, devices=1, logger=False, enable_progress_bar=False, callbacks=[writer]
        )
        trainer.predict(Predictor(model), datamodule=Recordings(source), return_predictions=False)
