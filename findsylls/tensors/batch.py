"""`Frames` and `Syllables`, the types that stages exchange, and conversions between frames and seconds."""

from typing import NamedTuple

import torch
from torch import Tensor

from findsylls import padded
from findsylls.ipa import decode_letters


class Frames(NamedTuple):
    """A padded batch of signals at a constant rate: frame i is centered at `offset + i / rate` seconds."""

    values: Tensor  # (batch, frame, channel)
    lengths: Tensor  # (batch,)
    rate: float
    offset: float


class Syllables(NamedTuple):
    """A padded batch of syllables, in time order. Padding is zero.

    >>> times = torch.tensor([[0.1, 0.3], [0.2, 0.0]])
    >>> Syllables(times, times, times, counts=torch.tensor([2, 1])).mask.tolist()
    [[True, True], [True, False]]
    """

    start: Tensor  # (batch, syllable), seconds
    nucleus: Tensor
    end: Tensor
    counts: Tensor  # (batch,)
    confidence: Tensor | None = None  # (batch, syllable), from the taggers
    embeddings: Tensor | None = None  # (batch, syllable, channel), with a pooler
    units: Tensor | None = None  # (batch, syllable), with a codebook
    vowel_start: Tensor | None = None  # (batch, syllable), seconds, from the taggers
    vowel_end: Tensor | None = None
    letters: Tensor | None = None  # (batch, syllable, letter): zero-padded Unicode code points, with a transcriber

    @property
    def ipa(self) -> list[list[str]] | None:
        """`letters` as a list of strings for each item, without padding."""
        if self.letters is None:
            return None
        items = zip(self.letters.tolist(), self.counts.tolist(), strict=True)
        return [decode_letters(letters[:count]) for letters, count in items]

    @property
    def mask(self) -> Tensor:
        """(batch, syllable): true for valid syllables, false for padding."""
        return padded.make_mask(self.start, self.counts)

    @property
    def durations(self) -> Tensor:
        return self.end - self.start

    def spread(self, values: Tensor, frames: Frames, fill: float = 0) -> Tensor:
        """Repeat (batch, syllable, ...) `values` over the frames of each syllable; pauses get `fill`."""
        first, last = get_frame_spans(self, frames)
        first, last = padded.pad_to_length(first, 1), padded.pad_to_length(last, 1)
        ids = padded.assign_span_ids(first, last, frames.values.size(1))
        fill_row = values.new_full((values.size(0), 1, *values.shape[2:]), fill)
        return padded.gather(torch.cat([values, fill_row], 1), ids)


def replace_tokens(syllables: Syllables, embeddings: Tensor | None, units: Tensor | None) -> Syllables:
    """Equivalent to `_replace`, which TorchScript does not support."""
    start, nucleus, end, counts, confidence, _, _, vowel_start, vowel_end, letters = syllables
    return Syllables(start, nucleus, end, counts, confidence, embeddings, units, vowel_start, vowel_end, letters)


def replace_letters(syllables: Syllables, letters: Tensor) -> Syllables:
    start, nucleus, end, counts, confidence, embeddings, units, vowel_start, vowel_end, _ = syllables
    return Syllables(start, nucleus, end, counts, confidence, embeddings, units, vowel_start, vowel_end, letters)


def clip_to_duration(syllables: Syllables, duration: Tensor) -> Syllables:
    """Clamp every time to its item's (batch,) `duration`. Embeddings, units and letters are dropped."""
    start, nucleus, end, counts, confidence, _, _, vowel_start, vowel_end, _ = syllables
    limit = duration[:, None]
    start, nucleus, end = start.minimum(limit), nucleus.minimum(limit), end.minimum(limit)
    if vowel_start is not None and vowel_end is not None:
        vowel_start, vowel_end = vowel_start.minimum(limit), vowel_end.minimum(limit)
    return Syllables(start, nucleus, end, counts, confidence, None, None, vowel_start, vowel_end, None)


def make_trace_frames(frames: Frames, trace: Tensor) -> Frames:
    """Wrap a (batch, frame) `trace` as one channel, with the lengths, rate and offset of `frames`."""
    return Frames(trace[..., None], frames.lengths, frames.rate, frames.offset)


def get_values(frames: Frames) -> Tensor:
    """The values in float32, with zeros for padding and at least one frame."""
    return padded.fill_padding(padded.pad_to_length(frames.values.float(), 1), frames.lengths)


def get_trace(frames: Frames) -> Tensor:
    """As `get_values`, for stages that read one channel: (batch, frame)."""
    if frames.values.size(2) != 1:
        raise ValueError(f"This stage expects one channel, not {frames.values.size(2)}: put a cue before it.")
    return get_values(frames)[..., 0]


def get_trace_and_voicing(frames: Frames) -> tuple[Tensor, Tensor]:
    """For segmenters that take an optional second channel of periodicity. Without it, all frames are voiced."""
    if frames.values.size(2) == 2:
        values = get_values(frames).detach()
        return values[..., 0], values[..., 1]
    trace = get_trace(frames).detach()
    return trace, torch.ones_like(trace)


def seconds_to_frame_index(seconds: Tensor, frames: Frames) -> Tensor:
    """Return the nearest frame's index. Ties go to the later frame, with a tolerance for rounding errors."""
    return ((seconds - frames.offset) * (frames.rate * (1 + 5e-7)) + 0.5005).floor().long()


def get_frame_spans(syllables: Syllables, frames: Frames) -> tuple[Tensor, Tensor]:
    """The frames [first, last) of each syllable. Padding gets an empty span after the valid ones."""
    lengths = frames.lengths[:, None]
    mask = padded.make_mask(syllables.start, syllables.counts)
    # A start that was clipped to time 0 may lie past the middle of frame 0, which it still contains.
    first = torch.where(syllables.start > 0, seconds_to_frame_index(syllables.start, frames).clamp(min=0), 0)
    last = seconds_to_frame_index(syllables.end, frames).clamp(min=0)
    return torch.where(mask, first.minimum(lengths), lengths), torch.where(mask, last.minimum(lengths), lengths)


def build_syllables(
    frames: Frames,
    start: Tensor,
    nucleus: Tensor,
    end: Tensor,
    keep: Tensor,
    confidence: Tensor | None = None,
    vowel: Tensor | None = None,
) -> Syllables:
    """Convert (batch, candidate) fractional frame positions to the `Syllables` that the mask `keep` selects.

    `vowel` is (2, batch, candidate): the starts and the ends.
    """
    index, counts = padded.find_nonzero(keep, keep.size(1))
    index = padded.trim_padding(index, counts)
    positions = torch.stack([start, nucleus, end]).float()
    positions = positions if vowel is None else torch.cat([positions, vowel])
    mask, index = index < keep.size(1), index.clamp(max=keep.size(1) - 1)
    positions = positions.gather(2, index.expand(positions.size(0), -1, -1))
    times = torch.where(mask, (positions / frames.rate + frames.offset).clamp(min=0), 0.0)
    if confidence is not None:
        confidence = torch.where(mask, confidence.gather(1, index), 0.0)
    if vowel is None:
        return Syllables(times[0], times[1], times[2], counts, confidence, None, None, None, None, None)
    return Syllables(times[0], times[1], times[2], counts, confidence, None, None, times[3], times[4], None)


def build_syllables_from_spans(frames: Frames, first: Tensor, nucleus: Tensor, last: Tensor, keep: Tensor) -> Syllables:
    """As `build_syllables` for whole frames [first, last): an edge lies halfway between two frame centers."""
    return build_syllables(frames, first - 0.5, nucleus, last - 0.5, keep, None)
