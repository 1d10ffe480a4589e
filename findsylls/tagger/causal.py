"""The network of the default preset. Its lookahead is a third of a second, so it can stream."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.tagger.network import MelNetwork
from findsylls.tensors import dsp
from findsylls.tensors.linear import Linear


class CausalNetwork(MelNetwork):
    """Convolutions over log-mel bands, most of them at 25 Hz: `(waveform, lengths) -> Frames` of `channels` at 50 Hz.

    Every layer is causal, and the output is delayed by `lag` frames. `forward_step` continues from a cache, and
    `forward` is a single step over the zero-padded recording.

    Args:
        dilations: of the blocks at 25 Hz. A block of dilation 1 is centered, which adds 40 ms to the lag.
        memory: seconds for which the network keeps the speaker's level and running maxima of its own features, by
            which it ignores a background voice during a long pause. With `None`, it keeps the level for 3 s.
    """

    streamable = True

    def __init__(
        self,
        channels: int = 128,
        width: int = 224,
        dilations: Sequence[int] = (1, 1, 2, 1, 4, 1, 8, 1, 16, 1),
        bands: int = 64,
        memory: float | None = None,
    ) -> None:
        super().__init__(bands)
        self.channels, self.width, self.dilations = channels, width, list(dilations)
        self.memory = memory
        self.stride = 4  # spectra in a step
        self.levels = RelativeLevels(bands, 300 if memory is None else round(100 * memory))
        self.stem = Linear(4 * (bands + 2), channels)
        self.fine = nn.ModuleList(CausalBlock(channels, 1) for _ in range(2))
        self.inlet = Linear(2 * channels, width)
        self.blocks = nn.ModuleList(CausalBlock(width, dilation) for dilation in dilations)
        if memory is not None:
            self.blocks.insert(len(self.blocks) // 2, RunningMaxBlock(width, round(100 * memory / self.stride)))
        self.norm = nn.LayerNorm(width)
        self.outlet = Linear(width, 2 * channels)
        self.lag = self.levels.lag // 2 + len(self.fine) + 2 * self.dilations.count(1)
        # Each block reads twice its dilation in steps of 40 ms; `memory` applies to the levels and then to the maxima.
        history = 0.08 * sum(dilations) + (3.0 if memory is None else 2.0 * memory)
        self.receptive_field_seconds = (history, self.levels.warmup_frames / 100)

    def forward_bands(self, energy: Tensor, counts: Tensor) -> Tensor:
        size = energy.size(1)
        steps = (size + 2 * self.lag + self.stride - 1) // self.stride
        energy = F.pad(padded.fill_padding(energy, counts), [0, 0, 0, self.stride * steps - size])
        values = self.forward_step(energy, self.init_cache(energy))[0]
        return padded.fill_padding(values.narrow(1, self.lag, size // 2), counts // 2)

    def init_cache(self, energy: Tensor) -> list[Tensor]:
        """Return the initial cache, given at least `levels.warmup_frames` spectra or the whole recording."""
        batch, dtype = energy.size(0), self.stem.weight.dtype
        cache = self.levels.init_cache(energy)
        cache.append(energy.new_zeros([batch, 2, self.bands + 2], dtype=dtype))
        for block in self.fine:
            cache.append(energy.new_zeros([batch] + block.cache_shape, dtype=dtype))  # type: ignore[operator]
        for block in self.blocks:
            cache.append(energy.new_zeros([batch] + block.cache_shape, dtype=dtype))  # type: ignore[operator]
        return cache

    def forward_step(self, energy: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Map (batch, `stride` * step, band) mel energies to two frames per step, and return the updated cache."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this exact test)
            if dsp.is_autocast_enabled(energy) and not self.training:  # half precision would move boundaries
                with torch.autocast(energy.device.type, enabled=False):
                    return self.forward_step(energy, cache)
        cache = [tensor for tensor in cache]  # noqa: C416 (TorchScript copies a list no other way)
        batch, steps = energy.size(0), energy.size(1) // self.stride
        features = _prepend_cache(self.levels(energy, cache).to(self.stem.weight.dtype), cache)
        pairs = features.view(batch, 2 * steps + 1, -1)
        hidden = self.stem(torch.cat([pairs[:, :-1], pairs[:, 1:]], 2))
        for block in self.fine:
            hidden = block(hidden, cache)
        hidden = self.inlet(hidden.reshape(batch, steps, 2 * self.channels))
        for block in self.blocks:
            hidden = block(hidden, cache)
        return self.outlet(self.norm(hidden)).view(batch, 2 * steps, self.outlet.out_features // 2), cache


class RelativeLevels(nn.Module):
    """Gain-invariant log-mel energies, with two more channels: the prominence, and the slope of the level.

    Bands are relative to the maximum of the last second, so a transient affects only nearby frames. Prominence is the
    energy relative to the loudest sustained sound in the last `far` spectra, which is low for background voices.
    """

    def __init__(self, bands: int, far: int) -> None:
        super().__init__()
        self.bands = bands
        self.lag, self.near, self.far, self.sustained = 4, 100, far, 8  # all in spectra
        self.warmup_frames = 160  # the initial level comes from these, as a recording may open with a background voice

    def init_cache(self, energy: Tensor) -> list[Tensor]:
        batch = energy.size(0)
        warmup = F.pad(energy.sum(2), [0, self.warmup_frames]).narrow(1, 0, self.warmup_frames)
        loudest = self._compute_running_min(warmup).amax(1, True)
        return [
            energy.new_zeros([batch, self.near + self.lag + 1]),
            loudest.expand(batch, self.far + self.sustained),
            energy.new_zeros([batch, self.lag, self.bands]),
        ]

    def forward(self, energy: Tensor, cache: list[Tensor]) -> Tensor:
        size, history = energy.size(1), self.near + self.lag
        near = padded.running_max(_prepend_cache(energy.amax(2), cache), history, 0)[:, history:].clamp(min=1e-11)
        sustained = self._compute_running_min(_prepend_cache(energy.sum(2), cache))
        far = padded.running_max(sustained, self.far, 0)[:, self.far + 1 :]
        energy = _prepend_cache(energy, cache).narrow(1, 0, size)
        prominence = (energy.sum(2) / far.clamp(min=1e-11)).clamp(max=100.0)
        slope = (near[:, 1:] / near[:, :-1]).log().clamp(-3.0, 3.0)
        levels = torch.cat([energy / near[:, 1:, None], prominence[..., None]], 2)
        return torch.cat([(levels + 1e-6).log() / 4 + 2, slope[..., None]], 2)

    def _compute_running_min(self, total: Tensor) -> Tensor:
        return -padded.running_max(-total, self.sustained - 1, 0)[:, self.sustained - 1 :]


class CausalBlock(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.dilation, self.cache_shape = dilation, [2 * dilation, channels]
        self.norm = nn.LayerNorm(channels)
        self.taps = Linear(3 * channels, channels)
        self.mix = Linear(channels, channels)

    def forward(self, hidden: Tensor, cache: list[Tensor]) -> Tensor:
        size, extended = hidden.size(1), _prepend_cache(hidden, cache)
        normalized = self.norm(extended)
        update = self.taps(torch.cat([normalized.narrow(1, tap * self.dilation, size) for tap in range(3)], 2))
        return (extended.narrow(1, 1, size) if self.dilation == 1 else hidden) + self.mix(F.gelu(update))


class RunningMaxBlock(nn.Module):
    """Adds a projection of the maxima of `features` learned features over the last `steps` steps."""

    def __init__(self, channels: int, steps: int, features: int = 32) -> None:
        super().__init__()
        self.steps, self.cache_shape = steps, [steps, features]
        self.norm = nn.LayerNorm(channels)
        self.down, self.up = nn.Linear(channels, features), nn.Linear(features, channels)

    def forward(self, hidden: Tensor, cache: list[Tensor]) -> Tensor:
        features = _prepend_cache(self.down(self.norm(hidden)).relu(), cache).transpose(1, 2)
        maxima = padded.running_max(features.flatten(0, 1), self.steps, 0).view_as(features)
        return hidden + self.up(maxima.narrow(2, self.steps, hidden.size(1)).transpose(1, 2))


def _prepend_cache(inputs: Tensor, cache: list[Tensor]) -> Tensor:
    """Prepend a layer's cached frames to `inputs`. `cache` is a queue: pop this step's entry, push the next's."""
    cached = cache.pop(0)
    extended = torch.cat([cached, inputs], 1)
    cache.append(extended.narrow(1, inputs.size(1), cached.size(1)))
    return extended
