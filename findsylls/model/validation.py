"""Validation and resampling of a model's input, to a (batch, time) tensor at 16 kHz with lengths."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torchaudio.functional import resample as sinc_resample

from findsylls import SAMPLE_RATE, padded
from findsylls.tensors import dsp


def convert_to_tensors(waveform: Any, lengths: Any) -> tuple[Tensor, Tensor | None]:
    """Convert arrays and lists. A scalar `lengths` that is no tensor is rejected as a misplaced sample rate."""
    waveform = torch.as_tensor(waveform)
    if isinstance(lengths, Real) and waveform.dim() and lengths != waveform.size(-1):
        raise ValueError(
            f"The second argument is `lengths`, and {lengths} is not the waveform's {waveform.size(-1)} samples. "
            f"If it is the sample rate, pass `sample_rate={lengths}`; if it is a length, pass it in a tensor."
        )
    return waveform, None if lengths is None else torch.as_tensor(lengths)


def validate_batch(waveform: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    if not waveform.is_floating_point():
        raise TypeError("Expected float samples in [-1, 1], not integers: divide 16-bit samples by 32768.")
    if padded.is_tracing():  # an exported graph cannot raise errors
        assert lengths is not None
        return waveform, lengths
    if waveform.dim() == 1:
        waveform = waveform[None]
    elif waveform.dim() == 3 and waveform.size(1) == 1:
        waveform = waveform[:, 0]
    if waveform.dim() != 2 or waveform.size(0) == 0 or (waveform.size(0) > 64 and waveform.size(1) <= 8):
        raise ValueError(f"Expected mono audio as (batch, time) or (time,), not shape {list(waveform.shape)}.")
    batch, size = waveform.shape
    waveform = waveform.float()
    if lengths is None:
        lengths = torch.full([batch], size, dtype=torch.long, device=waveform.device)
    elif lengths.is_floating_point() or lengths.numel() != batch:
        raise ValueError(f"Expected lengths to be {batch} integer sample counts, one for each item.")
    lengths = lengths.to(waveform.device, torch.long).flatten()
    out_of_range = ((lengths < 0) | (lengths > size)).any()
    # A single host synchronization checks both the lengths and the samples of a valid batch.
    if not math.isfinite(float(waveform.detach().sum() / ~out_of_range)):
        if bool(out_of_range):
            raise ValueError(f"Expected lengths from 0 to the waveform's {size} samples.")
        waveform = padded.fill_padding(waveform, lengths)
        if not bool(waveform.isfinite().all()):
            raise ValueError("Expected finite samples, but the waveform contains NaN or infinity.")
    return waveform, lengths


def check_sample_rate(rate: int, target: int = SAMPLE_RATE) -> None:
    """Reject a `rate` that is out of range, or whose ratio to `target` would need a huge resampling filter."""
    divisor = math.gcd(rate, target)
    if rate < 4000 or rate > 768_000 or (rate // divisor) * (target // divisor) > 2_000_000:
        raise ValueError(
            f"Unsupported sample rate {rate}: expected a standard rate from 4,000 to 768,000 Hz. Resample first."
        )


def resample(waveform: Tensor, lengths: Tensor, rate: int, target: int) -> tuple[Tensor, Tensor]:
    """Resample on the waveform's device. The filter extends at most 5 ms to each side."""
    check_sample_rate(rate, target)
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this exact test)
        if dsp.is_autocast_enabled(waveform):
            with torch.autocast(waveform.device.type, enabled=False):
                return resample(waveform, lengths, rate, target)
    waveform = padded.fill_padding(padded.pad_to_length(waveform, 1), lengths)
    waveform = sinc_resample(waveform, rate, target, lowpass_filter_width=18, rolloff=0.97)
    return waveform, ((lengths * target + rate - 1) // rate).clamp(max=waveform.size(1))


def has_signal_after(waveform: Tensor, length: int) -> bool:
    """Whether the samples after `length` are anything but constant padding."""
    tail = waveform[..., max(length, 0) :].nan_to_num()
    return bool((tail != tail[..., :1]).any())
