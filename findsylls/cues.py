"""Cues: `Frames -> Frames`. Most turn features into a one-channel trace for a peak picker."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames, get_trace, get_values, make_trace_frames


class LocalCosine(nn.Module):
    """Each frame's cosine to the mean of the `radius` frames on either side, min-max scaled.

    `(batch, frame, channel)` frames give `(batch, frame, 1)`. A larger radius gives fewer dips.
    """

    needs_whole_recording = True

    def __init__(self, radius: int = 5) -> None:
        super().__init__()
        self.radius = radius

    def forward(self, frames: Frames) -> Frames:
        values = get_values(frames)
        neighbours = F.pad(values, [0, 0, self.radius, self.radius]).unfold(1, 2 * self.radius + 1, 1).sum(3) - values
        lengths = frames.lengths * padded.is_nonconstant(values, frames.lengths)
        return make_trace_frames(frames, padded.min_max(dsp.cosine_similarity(values, neighbours), lengths))


class FeatSSM(nn.Module):
    """Each frame's mean cosine to all frames, min-max scaled: one dot product with the mean direction.

    `(batch, frame, channel)` frames give `(batch, frame, 1)`.
    """

    needs_whole_recording = True

    def forward(self, frames: Frames) -> Frames:
        directions = dsp.l2_normalize(get_values(frames))
        similarity = dsp.matmul(directions, directions.sum(1)[..., None])[..., 0]
        return make_trace_frames(frames, padded.min_max(similarity, frames.lengths))


class CLSAttention(nn.Module):
    """The largest weight that any head's CLS query gives a frame, min-max scaled. Channels are heads.

    `(batch, frame, channel)` frames give `(batch, frame, 1)`.
    """

    needs_whole_recording = True

    def forward(self, frames: Frames) -> Frames:
        return make_trace_frames(frames, padded.min_max(get_values(frames).amax(2), frames.lengths))


class FeatureNorm(nn.Module):
    """Each frame's L2 norm, averaged over `smoothing` frames.

    `(batch, frame, channel)` frames give `(batch, frame, 1)`. More smoothing gives fewer peaks.

    `scale` is "min-max", for `PeakDetect`, or "z-score", as ZeroSyl has it.
    """

    needs_whole_recording = True

    def __init__(self, scale: str = "min-max", smoothing: int = 3) -> None:
        super().__init__()
        if scale not in ("min-max", "z-score"):
            raise ValueError(f"scale must be 'min-max' or 'z-score', not {scale!r}.")
        self.scale, self.smoothing = scale, smoothing

    def forward(self, frames: Frames) -> Frames:
        norm = torch.linalg.vector_norm(get_values(frames), dim=2)
        norm = norm - norm[:, :1]  # a constant trace becomes exactly zero
        if self.scale == "z-score":
            norm = padded.standardize(norm, frames.lengths, 1e-12)
        index = torch.arange(norm.size(1) + self.smoothing - 1, device=norm.device) - self.smoothing // 2
        norm = padded.gather(norm, index.minimum(frames.lengths[:, None] - 1)).unfold(1, self.smoothing, 1).mean(2)
        if self.scale == "min-max":
            norm = padded.min_max(norm, frames.lengths)
        return make_trace_frames(frames, padded.fill_padding(norm, frames.lengths))


class MinMax(nn.Module):
    """Min-max scale each item's `(batch, frame, 1)` trace to [0, 1]."""

    needs_whole_recording = True

    def forward(self, frames: Frames) -> Frames:
        return make_trace_frames(frames, padded.min_max(get_trace(frames), frames.lengths))


class Standardize(nn.Module):
    """Z-score each channel of `(batch, frame, channel)` frames over the item.

    Raw frames of most encoders all have cosines near 1. After standardization, one threshold suits any features.
    """

    needs_whole_recording = True

    def forward(self, frames: Frames) -> Frames:
        values = get_values(frames)
        values = padded.standardize(values - values[:, :1], frames.lengths, 1e-8)  # constants become exactly 0
        return Frames(values, frames.lengths, frames.rate, frames.offset)


class LocalLevel(nn.Module):
    """Subtract the noise floor from a `(batch, frame, 1)` amplitude envelope, and scale it by the local level.

    Args:
        window: in seconds. Longer stationary sound is noise, and the peaks within this range set the level.
        noise_margin: the multiple of the noise floor to subtract.
        depth: the minimum level, as a fraction of the maximum within `window`.
        fullness: `depth` does not apply next to an interval with this mean-to-maximum ratio, which indicates speech.
        exponent: compresses the result, which raises weak syllables relative to strong ones.
        floor: the absolute minimum level, in the envelope's unit, so that near-silence is not amplified.
        memory: the minimum level, as a fraction of the sustained sound in the last two windows, so that room noise is
            not detected as quiet speech. Lower it if a quiet speaker is missed.
    """

    def __init__(
        self,
        window: float = 1.2,
        noise_margin: float = 2.0,
        depth: float = 0.2,
        fullness: float = 0.25,
        exponent: float = 0.5,
        floor: float = 1e-6,
        memory: float = 0.0,
    ) -> None:
        super().__init__()
        self.floor, self.memory = floor, memory
        self.window, self.noise_margin, self.depth = window, noise_margin, depth
        self.fullness, self.exponent = fullness, exponent
        self.receptive_field_seconds = (3.0 * window, 2.0 * window)

    def forward(self, frames: Frames) -> Frames:
        trace, lengths = get_trace(frames), frames.lengths
        radius = max(int(self.window * frames.rate / 2), 1)
        noise = _dilate_trace(-_dilate_trace(-trace, lengths, radius), lengths, radius)
        excess = (trace - self.noise_margin * noise).relu()
        # A morphological closing follows a change of speaker exactly, and does not widen a transient.
        loudest = _dilate_trace(trace, lengths, radius)
        closing = -_dilate_trace(-loudest, lengths, radius)

        # A sound far below a nearby maximum is a breath, unless the interval before or after it is as dense as speech.
        # Then it is another speaker, or the maximum was a transient.
        extended = F.pad(excess, [radius, radius])
        side_max = padded.running_max(extended, 0, radius)[:, :-radius].clamp(min=1e-12)
        fullness = F.avg_pool1d(extended, radius + 1, 1) / side_max
        sustained = side_max * (self.fullness / fullness.clamp(1e-3, self.fullness)) ** 6
        min_level = self.depth * _dilate_trace(loudest, lengths, radius)
        min_level = min_level.minimum(sustained[:, :-radius]).minimum(sustained[:, radius:])
        if self.memory > 0:
            smoothed = F.avg_pool1d(padded.fill_padding(excess, lengths), radius // 6 * 2 + 1, 1, radius // 6)
            recent = padded.running_max(padded.fill_padding(smoothed, lengths), 4 * radius, 2 * radius - radius // 6)
            min_level = min_level.maximum(self.memory * recent)
        level = closing.maximum(min_level).clamp(min=self.floor)
        scaled = (excess / level + 1e-6) ** self.exponent - 1e-6**self.exponent
        return make_trace_frames(frames, padded.fill_padding(scaled, lengths))


class Channels(nn.Module):
    """Select the channels [first, last), then apply the stage `then`, if given.

    With it, the cue and the pooler read different channels of one encoder pass.
    """

    def __init__(self, first: int, last: int, then: nn.Module | None = None) -> None:
        super().__init__()
        self.first, self.last, self.then = first, last, then

    def forward(self, frames: Frames) -> Frames:
        frames = Frames(frames.values[..., self.first : self.last], frames.lengths, frames.rate, frames.offset)
        if self.then is not None:
            frames = self.then(frames)
        return frames


def _dilate_trace(trace: Tensor, lengths: Tensor, radius: int) -> Tensor:
    return padded.running_max(padded.fill_padding(trace, lengths, -1e30), radius, radius)
