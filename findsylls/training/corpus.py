"""Annotated audio, concatenated on one device so that a batch of crops is a single indexing operation."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import SAMPLE_RATE, padded
from findsylls.evaluation.references import Reference
from findsylls.tensors.batch import Frames
from findsylls.training.targets import compute_tracks

SPEECH_RMS = 0.05  # the level of every segment
ROW_HOP = 80  # samples between two rows of targets
_MAX_SEGMENT_SECONDS = 60


class Example(NamedTuple):
    """Only the audio from `reference.start` to `reference.end` is used."""

    waveform: Tensor
    reference: Reference


class SegmentBatch(NamedTuple):
    """Whole segments without augmentation, as a model's input."""

    waveform: Tensor
    lengths: Tensor
    first_rows: Tensor

    def locate_rows(self, step: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """Every `step`th row of the corpus in each segment: (batch, row) indices, seconds from its start, and mask."""
        first = self.first_rows[:, None]
        offsets = -first % step + torch.arange(0, self.waveform.size(1) // ROW_HOP, step, device=first.device)
        return first + offsets, offsets * (ROW_HOP / SAMPLE_RATE), offsets * ROW_HOP < self.lengths[:, None]


class ConcatenatedAudio(nn.Module):
    """A circular buffer of audio segments and their targets. `to(device)` moves it.

    Args:
        audio: (sample,), in float16.
        tracks: (row, track) from `compute_tracks`, one row every `ROW_HOP` samples.
        segments: (segment, 2), the first row and the row count of each. The rows between them are silence.
    """

    audio: Tensor
    tracks: Tensor
    segments: Tensor

    def __init__(self, audio: Tensor, tracks: Tensor, segments: Tensor) -> None:
        super().__init__()
        for name, tensor in {"audio": audio, "tracks": tracks, "segments": segments}.items():
            self.register_buffer(name, tensor, persistent=False)

    @classmethod
    def from_examples(cls, examples: Iterable[Example], seed: int = 0) -> Self:
        """One segment for each example. A fifth of them are followed by silence."""
        generator, parts = np.random.default_rng(seed), []
        for waveform, reference in examples:
            first = max(0, round(reference.start * SAMPLE_RATE))
            row_count = max(0, int(min(len(waveform), reference.end * SAMPLE_RATE)) - first) // ROW_HOP
            audio = waveform[first : first + row_count * ROW_HOP].float()
            audio = audio - audio.mean()
            audio = SPEECH_RMS * audio / audio.square().mean().sqrt().clamp(min=1e-9)
            tracks = torch.from_numpy(compute_tracks(reference, (first + ROW_HOP * np.arange(row_count)) / SAMPLE_RATE))
            gap = int(generator.integers(generator.choice([1, 200, 1000], p=[0.8, 0.18, 0.02])))
            audio, tracks = F.pad(audio, [0, gap * ROW_HOP]), F.pad(tracks, [0, 0, 0, gap])
            parts.append(cls(audio.half(), tracks.half(), torch.tensor([[0, row_count]])))
        return cls.concatenate(parts)

    @classmethod
    def concatenate(cls, parts: Sequence["ConcatenatedAudio"]) -> Self:
        offsets = np.cumsum([0, *(len(part.tracks) for part in parts[:-1])]).tolist()
        segments = [
            part.segments + part.segments.new_tensor([offset, 0]) for part, offset in zip(parts, offsets, strict=True)
        ]
        audio, tracks = torch.cat([part.audio for part in parts]), torch.cat([part.tracks for part in parts])
        return cls(audio, tracks, torch.cat(segments))

    def read_audio(self, first: Tensor, offsets: Tensor) -> Tensor:
        """(batch, sample): the audio at fractional `offsets` from the (batch, 1) samples `first`."""
        return _interpolate(self.audio, first, offsets)

    def read_tracks(self, first: Tensor, offsets: Tensor) -> Tensor:
        """(batch, frame, track): the targets at the same positions as `read_audio`."""
        return _interpolate(self.tracks, first // ROW_HOP, (first % ROW_HOP + offsets) / ROW_HOP)

    def find_rows(self, first: Tensor, offsets: Tensor) -> Tensor:
        """The nearest rows to the same positions as `read_audio`."""
        return (first + offsets.long() + ROW_HOP // 2) // ROW_HOP % len(self.tracks)

    def iterate_segments(self, segments: Tensor, batch_seconds: float) -> Iterator[SegmentBatch]:
        """Some rows of `self.segments`, in batches of similar length."""
        segments = segments[segments[:, 1] > 0]
        segments = segments[segments[:, 1].argsort(descending=True)]
        while len(segments):
            size = int(segments[0, 1]) * ROW_HOP
            batch, segments = segments.tensor_split([max(1, int(batch_seconds * SAMPLE_RATE / size))])
            index = batch[:, :1] * ROW_HOP + torch.arange(size, device=segments.device)
            lengths = batch[:, 1] * ROW_HOP
            waveform = padded.fill_padding(self.audio[index % len(self.audio)].float(), lengths)
            yield SegmentBatch(waveform, lengths, batch[:, 0])

    def blend_tracks(self, batch: SegmentBatch, predicted: Frames, weight: float) -> None:
        """Distillation: move the targets towards a teacher's tracks by `weight`, and replace those that are NaN."""
        rows, times, mask = batch.locate_rows()
        soft = interpolate_frames(predicted, times)[mask]
        labels = self.tracks[rows[mask], : soft.size(1)].float()
        self.tracks[rows[mask], : soft.size(1)] = torch.where(labels.isnan(), soft, labels.lerp(soft, weight)).half()


def interpolate_frames(frames: Frames, times: Tensor) -> Tensor:
    """(batch, time, channel): the frames at (batch, time) seconds, held constant beyond their ends."""
    position = ((times - frames.offset) * frames.rate).minimum(frames.lengths[:, None] - 1).clamp(min=0)
    values = padded.pad_to_length(frames.values.float(), 1)
    before, after = padded.gather(values, position.long()), padded.gather(values, position.long() + 1)
    return before.lerp(after, position.frac()[..., None])


def split_annotated(example: Example) -> Iterator[Example]:
    """The annotated parts of a recording, each at most a minute long.

    Unannotated intervals of up to a second stay as context, without targets.
    """
    reference = example.reference
    gaps = reference.skipped[np.ptp(reference.skipped, axis=1) > 1]
    edges = [reference.start, *gaps.ravel().tolist(), reference.end]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        for part_start in np.arange(start, end, _MAX_SEGMENT_SECONDS).tolist():
            part_end = min(part_start + _MAX_SEGMENT_SECONDS, end)
            yield example._replace(reference=reference._replace(start=part_start, end=part_end))


def _interpolate(buffer: Tensor, first: Tensor, offsets: Tensor) -> Tensor:
    """Linear interpolation. The integer and fractional parts stay separate, since float32 cannot hold their sum."""
    index = (first + offsets.long()) % len(buffer)
    fraction = offsets.frac() if buffer.dim() == 1 else offsets.frac()[..., None]
    return torch.lerp(buffer[index].float(), buffer[(index + 1).clamp_(max=len(buffer) - 1)].float(), fraction)
