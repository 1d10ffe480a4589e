"""From the outputs of batches to one result or failure for each item. All state after the model is here."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from findsylls.inference.batching import Batch, Chunk, ItemSummary
from findsylls.inference.chunking import ChunkMerger, concatenate_syllables
from findsylls.io.results import Failure, Outcome, Result
from findsylls.tensors.batch import Syllables


class ResultMerger:
    """Collects the chunks of each item, from batches in any order."""

    def __init__(self) -> None:
        self._chunks: dict[int, list[tuple[Chunk, Syllables]]] = defaultdict(list)
        self._summaries: dict[int, ItemSummary] = {}

    def add(self, batch: Batch, outputs: Sequence[Syllables]) -> dict[int, Outcome]:
        """Add the output for each chunk of `batch`, and return the items that are now complete, by position."""
        for chunk, syllables in zip(batch.chunks, outputs, strict=True):
            self._chunks[chunk.position].append((chunk, syllables))
        self._summaries |= {summary.position: summary for summary in batch.summaries}
        outcomes = {}
        for position in [chunk.position for chunk in batch.chunks] + [entry.position for entry in batch.summaries]:
            summary = self._summaries.get(position)
            if summary and summary.chunk_count == len(self._chunks.get(position, ())):
                outcomes[position] = _merge_item(self._summaries.pop(position), self._chunks.pop(position, []))
        return outcomes


def build_result(file: str, sample_count: int, sample_rate: int, syllables: Syllables) -> Result:
    """Convert an unpadded item on the CPU."""

    def stack_times(*fields: Any) -> np.ndarray:
        # Rounded to 0.1 ms, as in output files, so that a score is the same from a file as from memory.
        times = np.stack([field.numpy()[0] for field in fields], 1).astype(float)
        return times.round(4).clip(max=sample_count * 10_000 // sample_rate / 10_000)

    fields = {name: getattr(syllables, name) for name in ("confidence", "embeddings", "units", "letters")}
    arrays = {name: field.numpy()[0] for name, field in fields.items() if field is not None}
    if syllables.vowel_start is not None:
        arrays["vowels"] = stack_times(syllables.vowel_start, syllables.vowel_end)
    times = stack_times(syllables.start, syllables.nucleus, syllables.end)
    return Result(file, sample_count / sample_rate, times, **arrays)


def _merge_item(summary: ItemSummary, chunks: list[tuple[Chunk, Syllables]]) -> Outcome:
    if isinstance(item := summary.item, Failure):
        return item
    syllables, merger = chunks[0][1], ChunkMerger()
    if len(chunks) > 1:
        syllables = concatenate_syllables(
            merger.merge(output, chunk.start_sample / item.sample_rate, chunk.commit_time)
            for chunk, output in sorted(chunks, key=lambda entry: entry[0])
        )
    result = build_result(item.file, summary.sample_count, item.sample_rate, syllables)._replace(
        speaker=item.speaker, id=item.id, offset=item.start, metadata=item.metadata, identity=item.identity
    )
    if summary.crosstalk is None:
        return result
    return result.select(summary.crosstalk.get_speaker_mask(result.times, item.label))
