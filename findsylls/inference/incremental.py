"""The stream engine that computes each frame once, batched over streams. Every stage must declare `streamable`.

- A streamable frontend has the interface of `CausalNetwork`: `mel`, `init_cache`, `forward_step` and their constants.
- A streamable segmenter has `get_commit_time` and `history_seconds`, as `TagDecoder` does.
- Any other streamable stage reads only the frame, or the syllable, for which it gives an output.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from findsylls import SAMPLE_RATE
from findsylls.inference.chunking import StreamBuffer, unbatch_syllables
from findsylls.model import validation
from findsylls.model.declarations import is_streamable
from findsylls.model.syllabifier import Syllabifier
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames, Syllables, clip_to_duration, replace_letters

_RESAMPLER_RADIUS = 80  # samples at 16 kHz


def supports_incremental(model: Syllabifier) -> bool:
    return model.features is None and all(map(is_streamable, (model, *model.children())))


class StreamState(StreamBuffer):
    """The buffers of one stream: samples, mel frames, the network's cache and its output frames."""

    def __init__(self, network: Any, device: torch.device) -> None:
        super().__init__()
        self.mels, self.mel_count = torch.zeros(0, network.bands, device=device), 0  # the count includes consumed ones
        self.cache: Sequence[Tensor] = ()
        self.frames, self.first_frame = torch.zeros(0, network.channels, device=device), -network.lag
        self.last_starts = [0.0, 0.0]  # of the last two emitted syllables, on which the next start may depend
        self.decoded_until = -1.0

    def trim_frames(self, first_frame: int) -> None:
        """Discard the frames before `first_frame`, and those that the network's lag adds after the last mel frame."""
        skipped = min(max(first_frame - self.first_frame, 0), len(self.frames))
        self.frames = self.frames[skipped : self.mel_count // 2 - self.first_frame]
        self.first_frame += skipped


class IncrementalEngine:
    def __init__(self, model: Syllabifier, sample_rate: int) -> None:
        self.model, self.sample_rate = model, sample_rate
        self.network: Any = model.frontend
        self.decoder: Any = model.segmenter
        self._max_delay = max(model.context, 1.0)
        self._margin = 0 if sample_rate == SAMPLE_RATE else _RESAMPLER_RADIUS

    def create_state(self) -> StreamState:
        return StreamState(self.network, self.model.device)

    def forward_step(self, states: list[StreamState], is_final: bool) -> list[Syllables | None]:
        with torch.inference_mode():  # it lowers the overhead of these hundreds of small operations
            self._compute_mels(states, is_final)
            self._run_network(states, is_final)
            with_frames = [state for state in states if len(state.frames)]
            decoded = self._decode_frames(with_frames, is_final) if with_frames else []
        outputs = {state: self._emit_final(state, syllables, commit_time) for state, syllables, commit_time in decoded}
        return [outputs.get(state) for state in states]

    def _compute_mels(self, states: list[StreamState], is_final: bool) -> None:
        network, device, sample_rate = self.network, self.model.device, self.sample_rate
        rows = [torch.from_numpy(state.audio) for state in states]
        sizes = list(map(len, rows))
        if sample_rate != SAMPLE_RATE:
            batch, lengths = pad_sequence(rows, True).to(device), torch.tensor(sizes, device=device)
            batch, lengths = validation.resample(batch, lengths, sample_rate, SAMPLE_RATE)
            rows, sizes = list(batch), (lengths - self._margin * (not is_final)).clamp(min=0).tolist()
        rows = [
            row[state.mel_count * network.hop - state.start_sample * SAMPLE_RATE // sample_rate : size]
            for state, row, size in zip(states, rows, sizes, strict=True)
        ]
        windows, counts = dsp.frame_signal(
            pad_sequence(rows, True).to(device), torch.tensor(list(map(len, rows))), network.mel.size, network.hop
        )
        alignment = sample_rate // math.gcd(sample_rate, SAMPLE_RATE)  # a buffer starts on a sample of both rates
        for state, mels, count in zip(states, network.mel(windows), counts.tolist(), strict=True):
            state.mels, state.mel_count = torch.cat([state.mels, mels[:count]]), state.mel_count + count
            start_sample = max(state.mel_count * network.hop - self._margin, 0) * sample_rate // SAMPLE_RATE
            state.discard_before(start_sample // alignment * alignment)

    def _run_network(self, states: list[StreamState], is_final: bool) -> None:
        """Each batch has all streams with at least one step of mel frames, and as many steps as the shortest."""
        network = self.network
        for state in states:
            if is_final:
                state.mels = F.pad(state.mels, [0, 0, 0, 2 * network.lag + network.stride])
            if not state.cache and (is_final or len(state.mels) >= network.levels.warmup_frames):
                state.cache = network.init_cache(state.mels[None])
        while ready := [state for state in states if state.cache and len(state.mels) >= network.stride]:
            size = min(len(state.mels) for state in ready) // network.stride * network.stride
            cache = [torch.cat(rows) for rows in zip(*(state.cache for state in ready), strict=True)]
            batch, cache = network.forward_step(torch.stack([state.mels[:size] for state in ready]), cache)
            cache_rows = (tensor.unsqueeze(1).unbind() for tensor in cache)
            for state, frames, *state_cache in zip(ready, batch, *cache_rows, strict=True):
                state.mels, state.cache = state.mels[size:], state_cache
                state.frames = torch.cat([state.frames, frames])
                if state.first_frame < 0 or is_final:  # the lag gives frames before the start and after the end
                    state.trim_frames(0)

    def _decode_frames(self, states: list[StreamState], is_final: bool) -> list[tuple[StreamState, Syllables, float]]:
        """Return the syllables and the commit time of each stream whose commit time has advanced."""
        model, rate = self.model, self.network.rate
        lengths = torch.tensor([len(state.frames) for state in states], device=model.device)
        frames = Frames(pad_sequence([state.frames for state in states], True), lengths, rate, self.network.offset)
        tracks = frames if model.cue is None else model.cue(frames)
        times = [math.inf] * len(states) if is_final else self.decoder.get_commit_time(tracks).tolist()
        commit_times = [state.first_frame / rate + time for state, time in zip(states, times, strict=True)]
        rows = [
            row
            for row, state in enumerate(states)
            if max(commit_times[row], self._get_deadline(state)) > state.decoded_until + 1e-3
        ]
        if not rows:
            return []
        frames, tracks = (f._replace(values=f.values[rows], lengths=f.lengths[rows]) for f in (frames, tracks))
        durations = [self._get_duration(states[row]) - states[row].first_frame / rate for row in rows]
        syllables = clip_to_duration(self.decoder(tracks), torch.tensor(durations, device=model.device))
        if model.transcriber is not None:
            syllables = replace_letters(syllables, model.transcriber(frames, syllables))
        outputs = unbatch_syllables(model.add_tokens(frames, syllables))
        return [(states[row], output, commit_times[row]) for row, output in zip(rows, outputs, strict=True)]

    def _emit_final(self, state: StreamState, syllables: Syllables, commit_time: float) -> Syllables | None:
        """Return the syllables that are final and new, and discard the frames that no later syllable needs."""
        start_time, deadline, output = state.first_frame / self.network.rate, self._get_deadline(state), None
        final_ends = [start_time + end + 1e-4 for end in syllables.end[0].tolist() if start_time + end < commit_time]
        emit_until = max([deadline, *final_ends[-1:]])
        if syllables.start.size(1) and emit_until > state.merger.committed_until + 1e-4:
            output = state.merger.merge(syllables, start_time, emit_until)
            state.last_starts = [*state.last_starts, *output.start[0].tolist()][-2:]
        state.decoded_until = min(max(commit_time, deadline), self._get_duration(state))
        # A sustained vowel that is still pending may start before the decoder's history.
        spans = zip(syllables.start[0].tolist(), syllables.nucleus[0].tolist(), strict=True)
        pending_starts = [start_time + start for start, nucleus in spans if start_time + nucleus >= emit_until]
        needed_from = min([state.decoded_until - self.decoder.history_seconds, *pending_starts])
        state.trim_frames(int((max(state.last_starts[0], needed_from) - 0.1) * self.network.rate))
        return output

    def _get_duration(self, state: StreamState) -> float:
        return (state.start_sample + len(state.audio)) / self.sample_rate

    def _get_deadline(self, state: StreamState) -> float:
        """Earlier nuclei are emitted even if not final, which bounds the delay and the memory in an endless sound."""
        return self._get_duration(state) - self._max_delay
