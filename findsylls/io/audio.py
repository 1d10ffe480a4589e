"""Recordings as mono float samples at 16 kHz."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from findsylls import SAMPLE_RATE, InputError
from findsylls.io.decoding import AudioBlock, decode_audio
from findsylls.io.text import check_regular_file

if TYPE_CHECKING:
    from torch import Tensor

# The suffixes that directories and globs match. A file that is named explicitly may have any suffix.
_SUFFIXES = """
    .wav .wave .bwf .flac .mp3 .mp2 .mpga .ogg .oga .opus .spx .sph .nist .aif .aiff .aifc .au .snd .caf .w64 .rf64
    .wv .ape .tta .voc .m4a .m4b .m4r .aac .amr .awb .wma .ac3 .eac3 .mka .weba .dss
    .mp4 .m4v .mov .mkv .webm .3gp .3g2 .avi .wmv .asf .flv .ogv .mts .m2ts .mpg .mpeg .vob .mxf .dv
"""
AUDIO_SUFFIXES = frozenset(_SUFFIXES.split())
MAX_HOURS = 100


def load_audio(path: str | Path, channel: int | None = None, start: float = 0.0, end: float | None = None) -> "Tensor":
    """Load a recording, or its interval from `start` to `end` seconds, as a (time,) tensor at 16 kHz.

    `channel` counts from 1; by default all are mixed. A file that cannot be read raises `InputError`.

    >>> load_audio("samples/speech.flac", start=1.0, end=1.5).shape
    torch.Size([8000])
    """
    import torch

    blocks, sample_count = (
        [np.zeros(0, np.float32)],
        None if end is None else max(0, round((end - start) * SAMPLE_RATE)),
    )
    for block in read_blocks(path, channel, start=start):
        blocks.append(block)
        if sample_count is not None and sum(map(len, blocks)) >= sample_count:
            break
    return torch.from_numpy(np.concatenate(blocks)[:sample_count])


def read_blocks(
    path: str | Path,
    channel: int | None = None,
    data: bytes | None = None,
    start: float = 0.0,
    block_callback: Callable[[AudioBlock], None] | None = None,
    channel_files: Sequence[Path] = (),
) -> Iterator[np.ndarray]:
    """Yield a recording in consecutive blocks, in constant memory. Raises `InputError` if it is damaged.

    Args:
        data: the file's content, if it is not on disk; `path` is then only its name.
        block_callback: is called with each decoded block, before mixing and resampling.
        channel_files: further files of the same recording, whose channels follow those of `path`.
    """
    import soxr

    hours = 0.0
    with _open_audio(path, data) as file:
        decoded = decode_audio(file, str(path), start)
        if channel_files:
            decoded = _stack_channels([decoded, *(_decode_file(other, start) for other in channel_files)])
        for (rate, _), blocks in groupby(decoded, lambda block: (block.rate, block.samples.shape[1])):
            resampler = None if rate == SAMPLE_RATE else soxr.ResampleStream(rate, SAMPLE_RATE, 1)
            mixer = _ChannelMixer(channel)
            for block in blocks:
                mono = mixer(block.samples)
                if not np.isfinite(mono).all():
                    raise ValueError("it contains NaN or infinite samples")
                if (hours := hours + len(mono) / rate / 3600) > MAX_HOURS:
                    raise ValueError(f"its duration exceeds the maximum of {MAX_HOURS} hours")
                if block_callback:
                    block_callback(block)
                yield resampler.resample_chunk(mono) if resampler else mono
            if resampler:
                yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def count_channels(path: str | Path, data: bytes | None = None) -> int:
    with _open_audio(path, data) as file:
        return next((block.samples.shape[1] for block in decode_audio(file, str(path))), 1)


def _decode_file(path: Path, start: float) -> Iterator[AudioBlock]:
    with _open_audio(path, None) as file:
        yield from decode_audio(file, str(path), start)


def _stack_channels(streams: list[Iterator[AudioBlock]]) -> Iterator[AudioBlock]:
    """Join simultaneous recordings. One that ends before the others is padded with silence."""
    buffers = [next(stream, AudioBlock(np.zeros((0, 1), np.float32), 0)) for stream in streams]
    while sizes := [len(buffer.samples) for buffer in buffers if len(buffer.samples)]:
        if len(rates := {buffer.rate for buffer in buffers if len(buffer.samples)}) > 1:
            raise ValueError(f"the files of its channels have different sample rates, {sorted(rates)}")
        size = min(sizes)
        parts = [samples[:size] if len(samples) else np.pad(samples, ((0, size), (0, 0))) for samples, _ in buffers]
        yield AudioBlock(np.hstack(parts), rates.pop())
        rests = [AudioBlock(samples[size:], rate) for samples, rate in buffers]
        buffers = [
            rest if len(rest.samples) else next(stream, rest) for rest, stream in zip(rests, streams, strict=True)
        ]


@contextmanager
def _open_audio(path: str | Path, data: bytes | None) -> Iterator[BinaryIO]:
    if data is None:
        check_regular_file(Path(path))
    try:
        with Path(path).open("rb", buffering=0) if data is None else tempfile.TemporaryFile(buffering=0) as file:
            if data is not None:  # the decoders are much faster on a descriptor than through Python
                file.write(data)
            yield file
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


class _ChannelMixer:
    """Averages channels, after inverting those whose polarity is opposite to the loudest one's.

    A channel of timecode or of a test tone is left out once another channel varies in level like speech.
    """

    def __init__(self, channel: int | None) -> None:
        self.channel = channel
        self.scatter: np.ndarray | float = 0.0
        self.is_tone: np.ndarray | bool = False

    def __call__(self, block: np.ndarray) -> np.ndarray:
        channels = block.shape[1]
        if self.channel is not None and not 1 <= self.channel <= channels:
            raise ValueError(f"it has no channel {self.channel}; its channels are 1 to {channels}")
        if self.channel is not None or channels == 1:
            return np.ascontiguousarray(block[:, (self.channel or 1) - 1])
        with np.errstate(invalid="ignore"):  # the caller reports samples that are not finite
            sample = np.ascontiguousarray(block[::7].T, np.float64)
            sample -= sample.mean(1, keepdims=True)
            power = sample * sample
            kurtosis = np.einsum("it,it->i", power, power) * power.shape[1] / power.sum(1) ** 2
            # That of a square wave is 1, of a sinusoid 1.5, and of steady noise 3.
            self.is_tone = (kurtosis < 1.7) & (self.is_tone | (kurtosis > 4).any())
            scatter = self.scatter = self.scatter + np.einsum("it,jt->ij", sample, sample)
            energy = np.where(self.is_tone, 0, scatter.diagonal())
            inverted = scatter[energy.argmax()] < -0.5 * np.sqrt(energy * energy.max())
            weights = np.select([self.is_tone, inverted], [0, -1], 1).astype(np.float32) / channels
            return sum((block[:, i] * weights[i] for i in range(1, channels)), block[:, 0] * weights[0])
