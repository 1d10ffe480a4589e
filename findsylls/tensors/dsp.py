"""Signal-processing steps that several stages share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from findsylls import padded


def count_frames(lengths: Tensor, size: int, hop: int) -> Tensor:
    """The number of complete frames in each row."""
    return ((lengths - (size - hop)) // hop).clamp_(min=0)


def frame_signal(waveform: Tensor, lengths: Tensor, size: int, hop: int) -> tuple[Tensor, Tensor]:
    """A (batch, frame, size) view, and the frame count of each row."""
    return unfold_signal(padded.pad_to_length(waveform.float(), size), size, hop), count_frames(lengths, size, hop)


def unfold_signal(waveform: Tensor, size: int, hop: int) -> Tensor:
    """`Tensor.unfold`. ONNX has no views, so an exported graph gathers blocks instead of single samples."""
    if not padded.is_tracing():
        return waveform.unfold(1, size, hop)
    block = math.gcd(size, hop)
    blocks = waveform.size(1) // block
    starts = torch.arange((waveform.size(1) - size) // hop + 1, device=waveform.device) * (hop // block)
    index = starts[:, None] + torch.arange(size // block, device=waveform.device)
    blocked = F.pad(waveform, [0, blocks * block - waveform.size(1)]).unflatten(1, [blocks, block])
    return blocked.index_select(1, index.flatten()).reshape(waveform.size(0), starts.size(0), size)


def frame_signal_centered(waveform: Tensor, lengths: Tensor, size: int, hop: int) -> tuple[Tensor, Tensor]:
    """As `frame_signal`, with frame i centered on sample i * hop and zeros beyond the ends."""
    extended = F.pad(waveform, [size // 2, size // 2])
    # Masking costs as much as an FFT, and only the half window after each item is ever read.
    tail_index = lengths[:, None] + size // 2 + torch.arange(size // 2, device=lengths.device)
    extended = extended.scatter_(1, tail_index, 0.0)
    return frame_signal(extended, torch.where(lengths > 0, lengths + size, 0), size, hop)


def split_into_cache_blocks(frames: Tensor) -> list[Tensor]:
    """Split (batch, frame, ...) along the frame axis into blocks that fit in the CPU cache."""
    budget = 262_144
    if padded.is_tracing() or not frames.is_cpu or frames.numel() <= budget:
        return [frames]
    return frames.split(max(1, budget // (frames.size(0) * frames.size(2))), 1)


def compute_power(spectrum: Tensor) -> Tensor:
    real, imaginary = torch.view_as_real(spectrum).square().unbind(-1)
    return real + imaginary


def compute_magnitude(spectrum: Tensor) -> Tensor:
    """Three times as fast as `abs` on a CPU."""
    energy = compute_power(spectrum)
    return (energy + 1e-36).sqrt() if energy.requires_grad else energy.sqrt_()  # a finite gradient at zero


def get_fft_size(size: int) -> int:
    """A size at or above `size` with enough factors of two to be fast."""
    return (size + 1023) // 1024 * 1024


def apply_fir_filter(trace: Tensor, kernel: Tensor) -> Tensor:
    """Correlate (batch, frame) with a short kernel; the result is shorter by its length less one."""
    return matmul(trace.unfold(1, kernel.size(0), 1), kernel)


def power_to_db(energy: Tensor) -> Tensor:
    return 10 * energy.clamp(min=1e-20).log10()


def is_autocast_enabled(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """A float32 product even under autocast, whose rounding would move boundaries."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this exact test)
        if is_autocast_enabled(left):
            with torch.autocast(left.device.type, enabled=False):
                return left.float() @ right.float()
    return left.float() @ right.float()


def convolve(frames: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int) -> Tensor:
    """`conv1d` on (batch, frame, channel) with no transposed copies: 2-d kernels accept that layout."""
    image = frames[:, None].permute(0, 3, 1, 2)
    kernel = weight.transpose(1, 2)[:, None].permute(0, 3, 1, 2)
    return F.conv2d(image, kernel, bias, [1, stride], [0, padding], [1, dilation])[:, :, 0].transpose(1, 2)


def l2_normalize(values: Tensor) -> Tensor:
    return values * (torch.linalg.vector_norm(values, dim=-1, keepdim=True).square() + 1e-8).rsqrt()


def cosine_similarity(left: Tensor, right: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(left, dim=-1) * torch.linalg.vector_norm(right, dim=-1)
    return (left * right).sum(-1) / (norms + 1e-8)
