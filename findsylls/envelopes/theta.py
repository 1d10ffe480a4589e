"""The theta oscillator (Räsänen, Doyle and Frank 2018)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.envelopes.gammatone import GammatoneBank
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames


class Theta(nn.Module):
    """Each band envelope drives a damped oscillator; the strongest bands are multiplied.

    `(batch, time)` samples give `Frames` of one channel. Raise `frequency` if fast syllables merge. `bank` replaces the
    published 20 bands.

    Args:
        frequency, quality: the oscillator's center in Hz, and its Q (0.5 is critical damping).
        strongest: the number of bands that are combined in each frame.
        stride: keep every `stride`-th frame of the 1 kHz trace.
        normalize: give the published min-max of the log product. Otherwise give the bands' geometric mean,
            an amplitude that is proportional to the input's gain and invariant to its DC offset.
    """

    impulse: Tensor

    def __init__(
        self,
        frequency: float = 5.0,
        quality: float = 0.5,
        strongest: int = 10,
        stride: int = 1,
        normalize: bool = True,
        bank: GammatoneBank | None = None,
    ) -> None:
        super().__init__()
        self.frequency, self.quality, self.strongest = frequency, quality, strongest
        self.stride, self.normalize, self.bank = stride, normalize, bank or GammatoneBank()
        impulse = _compute_impulse_response(2 * math.pi * frequency / self.bank.rate, quality)
        self.delay = impulse.index(max(impulse))
        self.register_buffer("impulse", torch.tensor(impulse), persistent=False)
        self.chunk_alignment, self.needs_whole_recording = stride * self.bank.decimation, normalize

    def forward(self, waveform: Tensor, lengths: Tensor) -> Frames:
        if not self.normalize:
            waveform = waveform - padded.mean(waveform, lengths)
        frames = self.bank(waveform, lengths)
        counts = (frames.lengths + self.stride - 1) // self.stride
        if self.normalize:
            output = self._apply_oscillator(frames.values)
            minimum = padded.fill_padding(output.amin(1), counts, 1e30).amin(1)
            output = output - minimum[:, None, None] + 1e-5
        else:
            # With a loud out-of-band sound, such as hum, the bands contain only rounding errors, so add a floor.
            windows, _ = dsp.frame_signal(F.pad(padded.fill_padding(waveform, lengths).abs(), [0, 15]), lengths, 16, 16)
            # The response to a constant measures the attenuation at the item's ends, which is divided out.
            constant = padded.make_mask(windows, frames.lengths)[..., None].float()
            bands = frames.values + 0.02 * windows.mean(2, keepdim=True)
            output = self._apply_oscillator(torch.cat([bands, constant], 2))
            output = output[:, :-1] / output[:, -1:].clamp(min=0.1)
        strongest = output.transpose(1, 2).topk(self.strongest, dim=2, sorted=False).values
        level = strongest.clamp(min=1e-12).log().mean(2)
        trace = padded.min_max(level, counts) if self.normalize else padded.fill_padding(level.exp(), counts)
        return Frames(trace[..., None], counts, frames.rate / self.stride, 0.0)

    def _apply_oscillator(self, bands: Tensor) -> Tensor:
        """(batch, frame, band) -> (batch, band, kept frame)"""
        bands = bands.transpose(1, 2)
        size = dsp.get_fft_size(bands.size(2) + self.impulse.size(0))
        response = torch.fft.rfft(self.impulse.float(), size)
        output = torch.fft.irfft(torch.fft.rfft(bands, size) * response, size)
        return output.index_select(2, torch.arange(0, bands.size(2), self.stride, device=bands.device) + self.delay)


def _compute_impulse_response(step: float, quality: float) -> list[float]:
    """Semi-implicit Euler steps of `step` radians, until the oscillation has decayed."""
    position, velocity = step**2, step**2
    response = [position]
    while len(response) < 10 or max(abs(position), abs(velocity) / step) > 1e-7 * step:
        velocity -= step / quality * velocity + step**2 * position
        position += velocity
        response.append(position)
        if len(response) > 100_000 or abs(position) > 1e3:
            raise ValueError(f"The oscillator's response does not decay with quality={quality} at this frequency.")
    return response
