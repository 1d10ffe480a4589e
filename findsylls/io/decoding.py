"""Audio decoding, with the format detected from the content. FFmpeg reads all; libsndfile is faster on WAV and FLAC."""

import logging
import mmap
import os
import re
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

_BLOCK_SECONDS = 30
_SAMPLE_RATES = range(4000, 768_001)
_MIN_GAP_SECONDS = 0.06  # a longer gap in the timestamps is filled with silence
_MAX_GAP_SECONDS = 6 * 3600
# Formats without timestamps. FFmpeg derives them by counting samples, which is wrong after a change of rate.
_FORMATS_WITHOUT_TIMESTAMPS = {"mp3", "aac", "amr", "ac3", "eac3", "wav", "flac"}
_CONCATENATED_MESSAGE = "several files are concatenated byte by byte; concatenate their audio in an editor instead"


class AudioBlock(NamedTuple):
    samples: np.ndarray  # (time, channel), float32
    rate: int


def decode_audio(file: BinaryIO, name: str, start: float = 0.0) -> Iterator[AudioBlock]:
    """Yield blocks from `start` seconds on. Raises `ValueError` with the cause if the file is damaged."""
    import soundfile

    if not os.fstat(file.fileno()).st_size:
        raise ValueError("not audio, but an empty file")
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        _check_single_container(content)
        is_wav = content[:4] == b"RIFF" and content[8:12] == b"WAVE"
        use_libsndfile = _has_complete_wav_header(content) if is_wav else _is_single_flac(content)
        if content[:4] == b"OggS":
            _check_last_ogg_page(content)
            # FFmpeg stops where a chained stream changes its rate or channels, so each link is decoded as a file.
            first_pages = [match.start() for match in re.finditer(rb"OggS\0\x02", content)]
            if link_starts := [page for page in first_pages if _is_link_start(content, page)]:
                return _decode_chained_ogg(file, name, start, [0, *link_starts, len(content)])
            use_libsndfile = content[28:35] == b"\x01vorbis" and not _can_ffmpeg_open(file)
    file.seek(0)
    try:
        sound_file = soundfile.SoundFile(file.fileno(), closefd=False) if use_libsndfile else None
    except soundfile.LibsndfileError:
        sound_file = None  # a WAV file may contain any codec
    if sound_file is not None and sound_file.format != "MP3" and not sound_file.subtype.startswith("MPEG"):
        return _decode_with_libsndfile(sound_file, start)
    file.seek(0)
    return _decode_with_ffmpeg(file, name, start, {"ignore_length": "1"} if is_wav and not use_libsndfile else {})


def _check_single_container(content: mmap.mmap) -> None:
    """FFmpeg stops at the end of the first AIFF, RF64, Wave64 or MP4 container, and ignores any that follows."""
    if content[4:8] == b"ftyp":
        offset, boxes = 0, []
        while size := int.from_bytes(content[offset : offset + 4]):
            boxes.append(content[offset + 4 : offset + 8])
            offset += max(int.from_bytes(content[offset + 8 : offset + 16]) if size == 1 else size, 8)
            offset = min(offset, len(content))
        is_concatenated = boxes.count(b"moov") > 1 and b"moof" not in boxes  # fragments are all read
    else:
        end = {
            b"FORM": 8 + int.from_bytes(content[4:8]),
            b"RF64": 8 + int.from_bytes(content[20:28], "little"),
            b"riff": int.from_bytes(content[16:24], "little"),
        }.get(content[:4], 0)
        is_concatenated = 16 < end < len(content) and content[:4] in content[end - 8 : end + 12]
    if is_concatenated:
        raise ValueError(_CONCATENATED_MESSAGE)


def _has_complete_wav_header(content: mmap.mmap) -> bool:
    """Whether the samples end where the header says. Both decoders trust the header without a warning."""
    offset = 12
    while offset + 8 <= len(content) and content[offset : offset + 4] != b"data":
        offset += 8 + (int.from_bytes(content[offset + 4 : offset + 8], "little") + 1) // 2 * 2
    declared = int.from_bytes(content[offset + 4 : offset + 8], "little")
    missing = offset + 8 + declared - len(content)
    if missing > 8 and declared < 0x7FFF0000:  # programs that write to a pipe state a huge size
        raise ValueError(f"truncated: {max(declared - missing, 0)} of {declared} bytes of audio are present")
    if missing >= -8:
        return missing <= 8
    end = offset + 8 + declared
    if content.find(b"WAVEfmt ", end) >= 0:
        raise ValueError(_CONCATENATED_MESSAGE)
    chunk = re.match(rb"(?s)\0?[A-Za-z_][\w ]{3}(.{4})", content[end : end + 9])
    if chunk and int.from_bytes(chunk[1], "little") <= -missing:
        return True
    return re.match(rb"\0?(ID3|TAG|APETAGEX)", content[end : end + 9]) is not None


def _is_single_flac(content: mmap.mmap) -> bool:
    """libsndfile stops at the stated length, so that must be known, and no second file may follow."""
    declares_length = content[:4] == b"fLaC" and any(content[22:26])
    return declares_length and all(content.find(b"fLaC" + flag + b"\0\0\x22", 4) < 0 for flag in (b"\0", b"\x80"))


def _check_last_ogg_page(content: mmap.mmap) -> None:
    """Ogg states no length, so an incomplete last page is the only sign of truncation."""
    page = content[content.rfind(b"OggS") :][: 1 << 16]
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise ValueError("truncated: the Ogg stream stops inside a page")


def _can_ffmpeg_open(file: BinaryIO) -> bool:
    """FFmpeg rejects Vorbis with duplicated headers, which some programs write. libsndfile skips the duplicate."""
    import av

    file.seek(0)
    try:
        with open(file.fileno(), "rb", closefd=False) as unnamed_file, av.open(unnamed_file, "r", format="ogg"):
            return True
    except av.FFmpegError:
        return False


def _is_link_start(content: mmap.mmap, page: int) -> bool:
    """Whether a beginning-of-stream page follows a data page, and so starts a chained stream, not a multiplexed one."""
    previous_page = content.rfind(b"OggS\0", 0, page)
    return previous_page >= 0 and not content[previous_page + 5] & 2


def _decode_chained_ogg(file: BinaryIO, name: str, start: float, link_offsets: list[int]) -> Iterator[AudioBlock]:
    for first, last in pairwise(link_offsets):
        file.seek(first)
        with tempfile.TemporaryFile(buffering=0) as link:
            link.writelines(file.read(min(1 << 24, last - offset)) for offset in range(first, last, 1 << 24))
            link.seek(0)
            for samples, rate in _decode_with_ffmpeg(link, name, 0.0, {}):
                if len(rest := samples[max(round(start * rate), 0) :]):
                    yield AudioBlock(rest, rate)
                start -= len(samples) / rate


def _check_sample_rate(rate: int) -> None:
    if rate not in _SAMPLE_RATES:
        raise ValueError(
            f"unsupported sample rate {rate} Hz; expected {_SAMPLE_RATES[0]:,} to {_SAMPLE_RATES[-1]:,} Hz"
        )


def _decode_with_libsndfile(sound_file: Any, start: float) -> Iterator[AudioBlock]:
    from soundfile import LibsndfileError

    is_seekable = sound_file.seekable()  # GSM and some ADPCM codecs are not
    sound_file.seekable = lambda: False  # otherwise soundfile seeks after each read, which is slow in FLAC
    rate, position = sound_file.samplerate, min(round(start * sound_file.samplerate), sound_file.frames)
    with sound_file:
        _check_sample_rate(rate)
        try:
            if not is_seekable:
                for offset in range(0, position, rate):
                    sound_file.read(min(rate, position - offset), "float32")
            elif position:
                sound_file.seek(position)
            while position < sound_file.frames:
                size = min(sound_file.frames - position, _BLOCK_SECONDS * rate * 2 // max(sound_file.channels, 2))
                if not len(samples := sound_file.read(size, "float32", always_2d=True)):
                    if sound_file.format == "OGG":  # its last timestamp may overshoot, and its pages were complete
                        return
                    raise ValueError(
                        f"truncated: {position / rate:.2f} s of {sound_file.frames / rate:.2f} s are present"
                    )
                position += len(samples)
                yield AudioBlock(samples, rate)
        except LibsndfileError as error:
            raise ValueError(f"truncated or damaged ({error.error_string})") from error


def _decode_with_ffmpeg(file: BinaryIO, name: str, start: float, options: dict[str, str]) -> Iterator[AudioBlock]:
    import av

    # With no protocol allowed, a playlist can open nothing. With no name, FFmpeg cannot guess from the suffix.
    options = options | {"protocol_whitelist": "none"}
    try:
        with (
            open(file.fileno(), "rb", closefd=False) as unnamed_file,
            av.open(unnamed_file, "r", options=options) as container,
        ):
            yield from _align_timestamps(
                container, _select_track(container, name), start, os.fstat(file.fileno()).st_size
            )
    except (av.FFmpegError, OSError) as error:
        raise ValueError(f"not audio, or truncated or damaged ({error.strerror})") from error


def _select_track(container: Any, name: str) -> Any:
    tracks = container.streams.audio
    if not tracks or container.format.name in ("hls", "concat", "dash"):
        raise ValueError("not audio: it has no audio track")
    track = next((entry for entry in tracks if entry.disposition & type(entry.disposition).default), tracks[0])
    if track.codec_context is None:
        raise ValueError("FFmpeg does not support its audio codec")
    if len(tracks) > 1:
        number = tracks.index(track) + 1
        logging.getLogger("findsylls").warning(
            f"{name}: it has {len(tracks)} audio tracks; track {number}, its default, is read."
        )
    return track


def _align_timestamps(container: Any, track: Any, start: float, size: int) -> Iterator[AudioBlock]:
    """Decode on a player's timeline: time 0 is the start of the video, and gaps in the timestamps become silence."""
    import av

    has_timestamps, has_video = container.format.name not in _FORMATS_WITHOUT_TIMESTAMPS, bool(container.streams.video)
    zero_timestamp = (
        (container.start_time or 0) / av.time_base if has_timestamps and has_video else None
    )  # the timestamp of time 0
    should_seek = (
        start > 2 and container.format.name.startswith(("mov", "matroska")) and track.codec_context.name != "opus"
    )
    if should_seek:
        zero_timestamp = (container.start_time or 0) / av.time_base
        container.seek(int((zero_timestamp + start - 1) / track.time_base), stream=track)
    position, frame_format = 0.0, None
    resampler: Any = None

    def resample_frame(frame: Any) -> Iterator[AudioBlock]:
        for packed in resampler.resample(frame) if resampler else ():
            yield AudioBlock(packed.to_ndarray().reshape(packed.samples, -1), packed.rate)

    for frame in _decode_frames(container, track, size):
        rate, channels = frame.rate, frame.layout.nb_channels
        gap = 0.0
        if has_timestamps and frame.time is not None:
            gap = 0.0 if zero_timestamp is None else frame.time - zero_timestamp - position
            if zero_timestamp is None or gap < -1:  # in concatenated files the timestamps restart
                zero_timestamp, gap = frame.time - position, 0.0
            if gap > _MAX_GAP_SECONDS and not should_seek:
                raise ValueError(f"damaged: its timestamps jump by {gap / 3600:.0f} hours")
        gap = gap if gap > (_MIN_GAP_SECONDS if position else 0.001) else 0.0
        if gap or frame_format != (rate, frame.layout.name, frame.format.name):
            yield from resample_frame(None)
            _check_sample_rate(rate)
            frame_format = rate, frame.layout.name, frame.format.name
            resampler = av.AudioResampler("flt", frame_size=_BLOCK_SECONDS * rate * 2 // max(channels, 2))
            silence = max(0, round((position + gap - max(position, start)) * rate))
            for first in range(0, silence, _BLOCK_SECONDS * rate):
                yield AudioBlock(np.zeros((min(silence - first, _BLOCK_SECONDS * rate), channels), np.float32), rate)
        skip_count = round((start - position - gap) * rate)
        position += gap + frame.samples / rate
        frame.pts = None
        if skip_count <= 0:
            yield from resample_frame(frame)
        elif skip_count < frame.samples:
            (packed,) = av.AudioResampler("flt").resample(frame)
            yield AudioBlock(packed.to_ndarray().reshape(packed.samples, -1)[skip_count:], rate)
    yield from resample_frame(None)


def _decode_frames(container: Any, track: Any, size: int) -> Iterator[Any]:
    """Skip invalid packets, such as tags between concatenated files, and check the duration against the header."""
    import av

    decoded_seconds = last_timestamp = max_frame_seconds = 0.0
    valid_count = invalid_count = 0
    first_byte, last = None, None
    for packet in container.demux():
        if packet.pts is not None:
            last_timestamp = max(last_timestamp, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream_index == track.index:
            if packet.size:
                first_byte, last = packet.pos if first_byte is None else first_byte, packet
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                invalid_count += 1
                continue
            valid_count += 1
            for frame in frames:
                decoded_seconds, max_frame_seconds = (
                    decoded_seconds + frame.samples / frame.rate,
                    max(max_frame_seconds, frame.samples / frame.rate),
                )
                yield frame
    if invalid_count > 0.1 * valid_count + 3 or (invalid_count and not decoded_seconds):
        raise ValueError(
            f"not audio, or damaged: {invalid_count} of its {valid_count + invalid_count} packets cannot be decoded"
        )

    declared = (container.duration or 0) / av.time_base
    # Where no header gives the length, FFmpeg estimates it from the size and the bit rate.
    is_estimated = abs(declared * (track.codec_context.bit_rate or 0) / 8 - (size - (first_byte or 0))) < 0.01 * size
    if declared > max(decoded_seconds, last_timestamp) + 0.25 + max_frame_seconds and not is_estimated:
        raise ValueError(f"truncated: {max(decoded_seconds, last_timestamp):.2f} s of {declared:.2f} s are present")
    if last is not None and last.is_corrupt and container.format.name.startswith(("w64", "caf", "mov", "avi")):
        raise ValueError(f"truncated: it stops after {decoded_seconds:.2f} s, inside a packet")
