"""The inference loop. The Lightning adapters call the same steps: `load_batches`, `run_batch` and `ResultMerger`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import repeat
from threading import Lock

import torch

from findsylls import InputError
from findsylls.data.item import AudioItem
from findsylls.data.prefetch import prefetch_map
from findsylls.inference.batching import Batch, iter_batches
from findsylls.inference.chunking import unbatch_syllables
from findsylls.inference.merging import ResultMerger
from findsylls.io.results import Failure, Outcome
from findsylls.model.syllabifier import Syllabifier
from findsylls.tensors.batch import Syllables

_MAX_CONCURRENT_SECONDS = 600  # a longer row can take gigabytes, so only one runs at a time


def run_inference(
    model: Syllabifier,
    items: Iterable[AudioItem | Failure],
    *,
    batch_seconds: float | None = None,
    threads: int = 1,
    ordered: bool = True,
    batch_callback: Callable[[Batch], None] | None = None,
) -> Iterator[Outcome]:
    """Yield exactly one result or failure for each item.

    Args:
        threads: the number of batches that run at once.
        ordered: yield in the order of `items`. Otherwise each outcome is yielded as soon as it is complete.
        batch_callback: is called with each finished batch.
    """

    long_row_lock = Lock()

    def run_step(batch: Batch) -> tuple[Batch, list[Syllables]]:
        with long_row_lock if batch.waveform.size(1) > _MAX_CONCURRENT_SECONDS * batch.sample_rate else nullcontext():
            return batch, run_batch(model, batch)

    batches, merger = load_batches(model, items, batch_seconds), ResultMerger()
    pending: dict[int, Outcome] = {}
    next_position = 0
    for batch, outputs in map(run_step, batches) if threads == 1 else prefetch_map(run_step, batches, threads, threads):
        if batch_callback:
            batch_callback(batch)
        if not ordered:
            yield from merger.add(batch, outputs).values()
            continue
        pending |= merger.add(batch, outputs)
        while next_position in pending:
            yield pending.pop(next_position)
            next_position += 1


def load_batches(
    model: Syllabifier, items: Iterable[AudioItem | Failure], batch_seconds: float | None = None
) -> Iterator[Batch]:
    """Make batches in a thread, and upload them, while the model runs.

    The default `batch_seconds` fits the cache of a CPU, or saturates a GPU.
    """
    device = model.device
    batches = iter_batches(items, model.declarations, batch_seconds or (600.0 if device.type == "cuda" else 100.0))
    for batch in prefetch_map(lambda _: _upload_batch(next(batches, None), device), repeat(None), 1, 2):
        if batch is None:
            return
        if batch.waveform.is_cuda:
            batch.waveform.record_stream(torch.cuda.current_stream(device))
        yield batch


@torch.inference_mode()
def run_batch(model: Syllabifier, batch: Batch) -> list[Syllables]:
    """Return the output for each chunk, unpadded and on the CPU."""
    if not batch.chunks:
        return []
    waveform, lengths = batch.waveform.to(model.device), batch.lengths.to(model.device, non_blocking=True)
    return unbatch_syllables(model(waveform, lengths, batch.sample_rate))


def check_batch_seconds(batch_seconds: float | None) -> None:
    if batch_seconds is not None and not 0 < batch_seconds <= 36_000:
        raise InputError(f"The batch size must be above 0 and at most 36,000 seconds, not {batch_seconds}.")


def _upload_batch(batch: Batch | None, device: torch.device) -> Batch | None:
    """Copy from pinned memory on a separate CUDA stream, so that the copy overlaps with computation."""
    if batch is None or not batch.chunks or device.type != "cuda":
        return batch
    with torch.cuda.device(device), torch.cuda.stream(stream := torch.cuda.Stream(device)):
        waveform = batch.waveform.pin_memory().to(device, non_blocking=True)
    stream.synchronize()
    return batch._replace(waveform=waveform)
