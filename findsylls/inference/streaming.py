"""Syllables from live audio."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from findsylls import SAMPLE_RATE
from findsylls.inference.chunking import (
    ChunkMerger,
    ChunkSchedule,
    StreamBuffer,
    concatenate_syllables,
    unbatch_syllables,
)
from findsylls.inference.incremental import IncrementalEngine, supports_incremental
from findsylls.model.syllabifier import Syllabifier
from findsylls.tensors.batch import Syllables

_MAX_STEP_SECONDS = 30  # a larger push is split, which bounds memory


class Streams[Name: Hashable]:
    """Many concurrent streams, each under a name of your choice. With the default preset they share each batch.

    A stream starts with its first push, and its times count from there. Otherwise it behaves like a `Stream`.

    >>> from findsylls import load_audio
    >>> streams, speech = Streams(Syllabifier.from_preset()), load_audio("samples/speech.flac")
    >>> sorted(streams.push({"caller": speech[:64_000], "agent": speech[:8000]}))
    ['caller']
    >>> bool(streams.finish("agent").counts)
    True
    """

    def __init__(self, model: Syllabifier, step: float = 0.08, sample_rate: int = SAMPLE_RATE) -> None:
        if not float(sample_rate).is_integer():
            raise ValueError(f"Expected a whole number of hertz, not sample_rate={sample_rate}.")
        sample_rate = int(sample_rate)
        self.model, self.sample_rate = model, sample_rate
        self._empty = ChunkMerger().merge(_run_model(model, np.zeros(sample_rate, np.float32), sample_rate), 0.0, 0.0)
        self._engine: Any = (IncrementalEngine if supports_incremental(model) else BufferedEngine)(model, sample_rate)
        self._step_size = min(max(1, round(step * sample_rate)), _MAX_STEP_SECONDS * sample_rate)
        self._states: dict[Any, Any] = {}  # by `Name`, which pdoc cannot resolve here
        self._pending_counts: dict[Any, int] = {}  # samples pushed since the last step

    def push(self, pieces: Mapping[Name, Any]) -> dict[Name, Syllables]:
        """Append (time,) float samples to the named streams; return the new syllables of every stream that has any.

        Invalid samples raise a `ValueError` that names their streams. The other streams keep their samples, and their
        next push or `finish` returns the syllables, so do not push those samples again.
        """
        arrays, errors = {}, []
        for name, samples in pieces.items():
            try:
                arrays[name] = _validate_samples(samples)
            except (TypeError, ValueError) as error:
                errors.append(str(error) if name is None else f"Stream {name!r}: {error}")
        if errors:
            for name, samples in arrays.items():
                self._append_samples(name, samples)
            raise ValueError(" ".join(errors) + " The other streams' samples were accepted." * bool(arrays))
        outputs: dict[Name, list[Syllables]] = {}
        block_size = _MAX_STEP_SECONDS * self.sample_rate
        for offset in range(0, max(map(len, arrays.values()), default=0), block_size):
            for name, samples in arrays.items():
                self._append_samples(name, samples[offset : offset + block_size])
            if max(self._pending_counts.values()) >= self._step_size:
                names, self._pending_counts = list(self._pending_counts), {}
                states = [self._states[name] for name in names]
                for name, syllables in zip(names, self._run_step(states, False), strict=True):
                    if syllables.start.size(1):
                        outputs.setdefault(name, []).append(syllables)
        return {name: parts[0] if len(parts) == 1 else concatenate_syllables(parts) for name, parts in outputs.items()}

    def finish(self, name: Name) -> Syllables:
        """End a stream and release its state; return its remaining syllables."""
        self._pending_counts.pop(name, None)
        return self._run_step([self._states.pop(name)], True)[0] if name in self._states else self._empty

    def _append_samples(self, name: Name, samples: np.ndarray) -> None:
        if name not in self._states:
            self._states[name] = self._engine.create_state()
        self._states[name].audio = np.concatenate([self._states[name].audio, samples])
        self._pending_counts[name] = self._pending_counts.get(name, 0) + len(samples)

    @torch.no_grad()
    def _run_step(self, states: list[Any], is_final: bool) -> list[Syllables]:
        return [self._empty if output is None else output for output in self._engine.forward_step(states, is_final)]


class Stream:
    """Push audio as it arrives, and receive each syllable once it can no longer change.

    With the default preset that is about half a second after its end. With any model it is at most
    `model.context + step` seconds after its nucleus, plus the size of a push. `model.context` includes the wait for
    an encoder's window, which makes the units equal to those of one call.
    Results are a batch of one on the CPU, in float64 seconds from the start of the stream.

    >>> from findsylls import load_audio
    >>> model, speech = Syllabifier.from_preset(), load_audio("samples/speech.flac")
    >>> stream = Stream(model)
    >>> bool(stream.push(speech).counts + stream.finish().counts == model(speech).counts)
    True

    Args:
        step: seconds of new audio between two runs of the model. A longer step needs less computation.
        sample_rate: of the pushed audio.
    """

    def __init__(self, model: Syllabifier, step: float = 0.08, sample_rate: int = SAMPLE_RATE) -> None:
        self._streams: Streams[None] = Streams(model, step, sample_rate)
        self.model, self.sample_rate = model, self._streams.sample_rate
        self._is_finished = False

    def push(self, samples: Any) -> Syllables:
        """Append (time,) float samples; return the syllables that they complete."""
        if self._is_finished:
            raise RuntimeError("This stream is finished; create a new one.")
        return self._streams.push({None: samples}).get(None, self._streams._empty)

    def finish(self) -> Syllables:
        """End the stream; return the remaining syllables."""
        self._is_finished = True
        return self._streams.finish(None)


class BufferedEngine:
    """Streams any model, by running it on the buffered context at each step."""

    def __init__(self, model: Syllabifier, sample_rate: int) -> None:
        self.model, self.sample_rate = model, sample_rate
        self._schedule = ChunkSchedule(model.declarations, sample_rate)

    def create_state(self) -> StreamBuffer:
        return StreamBuffer()

    def forward_step(self, states: list[StreamBuffer], is_final: bool) -> list[Syllables | None]:
        return [self._run_buffer(state, is_final) for state in states]

    def _run_buffer(self, state: StreamBuffer, is_final: bool) -> Syllables | None:
        commit_time = math.inf if is_final else self._schedule.get_commit_time(state.start_sample + len(state.audio))
        if commit_time <= state.merger.committed_until or not len(state.audio):
            return None
        chunk = _run_model(self.model, state.audio, self.sample_rate)
        syllables = state.merger.merge(chunk, state.start_sample / self.sample_rate, commit_time)
        if not is_final:
            state.discard_before(max(state.start_sample, self._schedule.get_chunk_start(commit_time)))
        return syllables


@torch.no_grad()
def _run_model(model: Syllabifier, audio: np.ndarray, sample_rate: int) -> Syllables:
    return unbatch_syllables(model(torch.from_numpy(audio).to(model.device), sample_rate=sample_rate))[0]


def _validate_samples(samples: Any) -> np.ndarray:
    if isinstance(samples, torch.Tensor):
        samples = (samples.float() if samples.is_floating_point() else samples).numpy(force=True)
    array = np.asarray(samples)
    if array.ndim != 1 or array.dtype.kind != "f" or not np.isfinite(array).all():
        raise ValueError(f"Expected finite float samples of shape (time,), not {array.dtype} {list(array.shape)}.")
    return array.astype(np.float32, copy=False)
