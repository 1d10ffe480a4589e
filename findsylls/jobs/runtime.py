"""What every job needs around the inference loop: threads, progress and failure reports."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from findsylls import InputError
from findsylls.data.discovery import CorpusIndex
from findsylls.data.item import AudioItem
from findsylls.data.loading import select_channels
from findsylls.io.results import Failure, Outcome, Result

if TYPE_CHECKING:
    from findsylls.model.syllabifier import Syllabifier

_MAX_BATCH_THREADS = 4  # more would only contend for the GIL
_SMALL_MODEL_PARAMETERS = 5e6


@dataclass(frozen=True)
class RuntimeOptions:
    """How a job uses the machine.

    Attributes:
        device: by default CUDA, else MPS, else the CPU.
        progress: show a progress bar on a terminal.
        exclusive_process: the job may reconfigure torch's threads and the allocator while it runs, as a command
            does. Small models then run about twice as fast.
    """

    device: str | None = None
    progress: bool = False
    exclusive_process: bool = False


class PartialFailureError(InputError):
    """Some inputs failed, and all others were processed. `errors` has a message for each failure."""

    def __init__(self, errors: Sequence[str]) -> None:
        super().__init__("\n".join(errors))
        self.errors = list(errors)


def check_has_inputs(corpus: CorpusIndex) -> None:
    if not corpus:
        raise PartialFailureError(list(map(str, corpus.failures)) or ["no recordings were named."])


def reject_options(condition: str, options: dict[str, Any]) -> None:
    """Raise `InputError` if any of `options`, which have no effect under `condition`, is neither `None` nor false."""
    if names := [name for name, value in options.items() if value is not None and value is not False]:
        raise InputError(f"Cannot use {' or '.join(names)} {condition}.")


def run_items(
    model: "Syllabifier",
    items: Iterable[AudioItem | Failure],
    channel: int | str | None,
    runtime_options: RuntimeOptions,
    errors: list[str],
    item_count: int | None = None,
) -> Iterator[list[Result]]:
    """Yield each item's results in order: one, or with `channel="each"` one for each channel.

    The message of each failure is appended to `errors`. `item_count` is the total of the progress bar.
    """
    group_sizes: deque[int] = deque()

    def iter_channel_items() -> Iterator[AudioItem | Failure]:
        for group in select_channels(items, channel):
            group_sizes.append(len(group))
            yield from group

    outcomes = run_model(model, iter_channel_items(), runtime_options, None if channel == "each" else item_count)
    for first in outcomes:
        group = [first, *islice(outcomes, group_sizes.popleft() - 1)]
        errors += dict.fromkeys(outcome.message for outcome in group if isinstance(outcome, Failure))
        if results := [outcome for outcome in group if isinstance(outcome, Result)]:
            yield results


def run_model(
    model: "Syllabifier",
    items: Iterable[AudioItem | Failure],
    runtime_options: RuntimeOptions,
    item_count: int | None = None,
    **loop_options: Any,
) -> Iterator[Outcome]:
    """`run_inference` in eval mode, with the threads and the progress bar of `runtime_options`."""
    from findsylls.inference.loop import run_inference

    modes = {module: module.training for module in model.modules()}
    try:
        with (
            _show_progress(item_count, runtime_options.progress) as update_progress,
            limit_threads(model, 1, runtime_options) as share_count,
        ):
            threads = min(share_count, _MAX_BATCH_THREADS)
            yield from run_inference(
                model.eval(), items, threads=threads, batch_callback=update_progress, **loop_options
            )
    finally:
        for module, is_training in modes.items():
            module.training = is_training


@contextmanager
def limit_threads(model: "Syllabifier", threads: int, runtime_options: RuntimeOptions) -> Iterator[int]:
    """Limit each operation of a small CPU model to `threads`, and yield how many such shares the machine has.

    Its operations are too short to parallelize well, and torch's idle threads spin on cores that decoding needs.
    """
    import torch

    if not runtime_options.exclusive_process:
        yield 1
        return
    # glibc raises its mmap and trim thresholds once a large block is freed, which spares each batch its page faults.
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")
    previous = torch.get_num_threads()
    is_small = sum(weight.numel() for weight in model.parameters()) < _SMALL_MODEL_PARAMETERS
    torch.set_num_threads(max(threads, 1) if is_small and model.device.type == "cpu" else previous)
    try:
        yield previous // torch.get_num_threads()
    finally:
        torch.set_num_threads(previous)


@contextmanager
def suppress_lightning_logs() -> Iterator[None]:
    """Lightning's messages advise the author of the Trainer, who is not the job's caller."""
    import lightning  # noqa: F401 (it sets its own log levels when imported)

    levels = {logger: logger.level for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            for logger in levels:
                logger.setLevel(logging.ERROR)
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


@contextmanager
def _show_progress(item_count: int | None, is_enabled: bool) -> Iterator[Callable[[Any], None]]:
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), "items, {task.fields[minutes]:.0f} min of audio")
    console = Console(stderr=True)
    bar = progress.Progress(*columns, progress.TimeRemainingColumn(), console=console, transient=True)
    task = bar.add_task("", total=item_count, minutes=0.0)

    def update_progress(batch: Any) -> None:
        minutes = bar.tasks[0].fields["minutes"] + batch.decoded_seconds / 60
        bar.update(task, advance=len(batch.summaries), minutes=minutes)

    with bar if is_enabled and console.is_terminal else nullcontext():
        yield update_progress
