"""Audio formats, damaged files and acoustic conditions, for every recommended preset."""

import io
import os
import re
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from conftest import SAMPLE
from helpers import compute_agreement, get_times, load_released_tagger
from scipy import signal

from findsylls import InputError, Syllabifier, load_audio, syllabify
from findsylls.io.audio import read_blocks

RATE = 16_000


@pytest.fixture(
    scope="module",
    params=["tagger", "sbs", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tagger-large", "theta"))],
)
def find_times(request):
    model = (
        request.getfixturevalue("large") if request.param == "tagger-large" else Syllabifier.from_preset(request.param)
    )
    return lambda samples: get_times(model(torch.as_tensor(samples).float()))


@pytest.fixture(scope="module")
def voice(speech):
    return speech.numpy()


def write_audio(path, samples, rate=RATE, **options):
    samples = soxr.resample(samples, RATE, rate)
    codec = {".m4a": "aac", ".mp4": "aac", ".webm": "libopus"}.get(path.suffix.lower())
    if codec is None:
        soundfile.write(path, samples, rate, **options)
        return path
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


LOSSLESS = [
    *(("a.wav", RATE, {"subtype": subtype}) for subtype in ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
    *(("a.Wav", rate, {}) for rate in (22_050, 44_100, 96_000)),
    ("a.FLAC", 48_000, {}),
    ("a.WAV", RATE, {"format": "NIST"}),
    ("a.aiff", RATE, {}),
]
LOSSY = [
    ("a.wav", RATE, {"subtype": "PCM_U8"}),
    ("a.wav", RATE, {"subtype": "ULAW"}),
    ("a.wav", 8000, {}),
    ("a.mp3", 44_100, {}),
    ("a.ogg", 44_100, {}),
    ("a.opus", 48_000, {"format": "OGG", "subtype": "OPUS"}),
    ("a.M4A", 44_100, {}),
    ("a.mp4", 48_000, {}),
    ("a.webm", 48_000, {}),
]


@pytest.mark.parametrize(("name", "rate", "options"), LOSSLESS + LOSSY, ids=str)
def test_every_format_gives_same_syllables(name, rate, options, find_times, voice, tmp_path):
    min_agreement, tolerance = (0.9, 0.05) if (name, rate, options) in LOSSY else (0.95, 0.02)
    assert (
        compute_agreement(
            find_times(load_audio(write_audio(tmp_path / name, voice, rate, **options))), find_times(voice), tolerance
        )
        >= min_agreement
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x / 100,
        lambda x: x + 0.25,
        lambda x: np.c_[x, -x],
        lambda x: np.c_[0 * x, x],
        lambda x: np.pad(x, (0, 80_000)),
    ],
    ids=["quiet", "offset", "inverted", "one channel silent", "trailing zeros"],
)
def test_level_and_channels_do_not_matter(change, find_times, voice, tmp_path):
    assert (
        compute_agreement(
            find_times(load_audio(write_audio(tmp_path / "a.wav", change(voice)))), find_times(voice), 0.02
        )
        >= 0.95
    )


def compute_nucleus_recall(actual, expected):
    return (np.abs(expected[:, None, 1] - actual[:, 1]).min(1) <= 0.05).mean()


@pytest.mark.parametrize("cutoff", [150, 4000])
def test_transient_does_not_mask_quiet_speech(cutoff, find_times, voice):
    transient = signal.sosfilt(
        signal.butter(2, cutoff, fs=RATE, output="sos"), np.random.default_rng(0).normal(size=1600)
    )
    transient *= np.exp(-np.arange(1600) / 400)
    quiet = voice / 50
    quiet[80_000:81_600] += transient / np.abs(transient).max()
    assert compute_nucleus_recall(find_times(quiet), find_times(voice)) >= 0.9


def test_a_second_speaker_30_db_lower(find_times, voice):
    second = find_times(voice) + len(voice) / RATE
    assert compute_nucleus_recall(find_times(np.r_[voice, voice / 31.6]), second) >= 0.9


@pytest.mark.parametrize("hiss", [0, 1e-3])
def test_no_syllable_reaches_into_a_pause(hiss, find_times, voice):
    samples = np.r_[voice, np.zeros(5 * RATE), voice]
    actual = find_times(samples + hiss * np.random.default_rng(0).normal(size=len(samples)))
    pause = len(voice) / RATE
    assert len(actual) > 80 and ((actual[:, 2] <= pause) | (actual[:, 0] >= pause + 5)).all()


def test_non_speech_has_no_syllables(find_times, voice):
    time, random = np.arange(20 * RATE) / RATE, np.random.default_rng(1)
    hums = [
        sum(0.1 / k * np.sin(2 * np.pi * k * mains * time) for k in range(1, n)) for mains in (50, 60) for n in (2, 9)
    ]
    noises = [level * random.normal(size=size) for level, size in ((0.1, 60 * RATE), (1e-3, 5 * RATE), (0.1, RATE))]
    for samples in (0 * time, 0 * time + 0.1, *hums, *noises, voice[:0], voice[8000:8160]):
        assert len(find_times(samples)) == 0


def test_the_sample_is_read_exactly(speech):
    assert load_audio(SAMPLE).equal(speech)


def test_channel_can_be_selected(voice, tmp_path):
    path = write_audio(tmp_path / "a.wav", np.c_[voice, voice[::-1]], subtype="FLOAT")
    np.testing.assert_allclose(load_audio(path, channel=2), voice[::-1], atol=1e-6)
    with pytest.raises(InputError, match="a.wav.*no channel 3"):
        load_audio(path, channel=3)


@pytest.mark.parametrize("name", ["a.mp3", "a.flac", "a.m4a"])
def test_blockwise_decoding_equals_one_pass(name, voice, tmp_path):
    path = write_audio(tmp_path / name, np.tile(voice, 3), 44_100)
    with av.open(path) as container:
        resampler = av.AudioResampler("flt")
        frames = [packed.to_ndarray()[0] for frame in container.decode() for packed in resampler.resample(frame)]
    blocks = list(read_blocks(path))
    assert sum(len(block) > RATE for block in blocks) > 1
    np.testing.assert_allclose(np.concatenate(blocks), soxr.resample(np.concatenate(frames), 44_100, RATE), atol=1e-5)


@pytest.mark.parametrize(("name", "rate", "options"), LOSSLESS[-4:] + LOSSY[3:], ids=str)
def test_a_truncated_file_is_an_error(name, rate, options, voice, tmp_path):
    path = write_audio(tmp_path / name, voice, rate, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name}.*truncated"):
        load_audio(path)


@pytest.mark.parametrize("name", ["a.wav", "a.mp3", "a.m4a"])
@pytest.mark.parametrize("content", [b"", b"not a recording" * 50])
def test_a_file_that_is_not_audio_is_an_error(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*not audio"):
        load_audio(tmp_path / name)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_samples_that_are_not_finite_are_an_error(value, voice, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.r_[voice, value], RATE, subtype="FLOAT")
    with pytest.raises(InputError, match="a.wav.*NaN or infinite"):
        load_audio(tmp_path / "a.wav")


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0, 50_000])
def test_wav_with_incomplete_header_is_read_completely(size, voice, tmp_path):
    data, declared_size = write_audio(tmp_path / "a.wav", voice).read_bytes(), size.to_bytes(4, "little")
    (tmp_path / "b.wav").write_bytes(data[:4] + declared_size + data[8:40] + declared_size + data[44:])
    assert load_audio(tmp_path / "b.wav").equal(load_audio(tmp_path / "a.wav"))


def test_wav_chunk_after_data_is_not_decoded(voice, tmp_path):
    data = write_audio(tmp_path / "a.wav", voice).read_bytes()
    (tmp_path / "a.wav").write_bytes(data + b"LIST" + (9000).to_bytes(4, "little") + bytes(range(250)) * 36)
    assert len(load_audio(tmp_path / "a.wav")) == len(voice)


@pytest.mark.parametrize(
    ("name", "seconds", "syllables"),
    [
        ("vbr_no_tag.mp3", 2.72, 14),
        *((name, 6.95, 21) for name in ("joined.mp3", "chained.opus", "ratechange.mp3", "ratechange.aac")),
        ("gap.webm", 8.9, 21),
        ("late.mp4", 5.4, 14),
        *((name, 3.4, 14) for name in ("twotracks.mp4", "webm_as.wav", "cbr_trailing.mp3", "alac.caf", "size0.wav")),
    ],
)
def test_irregular_containers_are_decoded(name, seconds, syllables, shared, caplog):
    """The counts are those of the released default on FFmpeg's own decoding."""
    audio = load_audio(shared / "inputs" / "audio" / name)
    times = get_times(load_released_tagger()(audio))
    assert len(audio) / RATE == pytest.approx(seconds, abs=0.06) and len(times) == syllables
    assert name != "late.mp4" or times[0, 1] == pytest.approx(2.75, abs=0.02)
    assert name != "gap.webm" or (times[1:, 0] - times[:-1, 2]).max() > 2
    assert ("2 audio tracks" in caplog.text) == (name == "twotracks.mp4")


@pytest.mark.parametrize("name", ["a.flac", "a.ogg", "a.mp3"])
def test_concatenated_files_with_different_channel_counts_are_read(name, voice, tmp_path):
    first = write_audio(tmp_path / name, voice[:64_000]).read_bytes()
    second = write_audio(tmp_path / name, np.c_[voice, voice]).read_bytes()
    (tmp_path / name).write_bytes(first + second)
    assert len(load_audio(tmp_path / name)) == pytest.approx(64_000 + len(voice), abs=4000)


def test_vorbis_with_duplicated_headers_is_read(voice, tmp_path):
    content = write_audio(tmp_path / "a.ogg", voice).read_bytes()
    _, second, third = (match.start() for match in list(re.finditer(b"OggS", content))[:3])
    duplicate, checksum = bytearray(content[:second]), 0
    duplicate[5], duplicate[18], duplicate[22:26] = 0, 2, bytes(4)  # no longer a first page, but the third
    for byte in duplicate:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = checksum << 1 ^ 0x104C11DB7 * (checksum >> 31)
    duplicate[22:26] = checksum.to_bytes(4, "little")
    (tmp_path / "b.ogg").write_bytes(content[:third] + duplicate + content[second:])
    with pytest.raises(av.InvalidDataError):
        av.open(tmp_path / "b.ogg")
    np.testing.assert_allclose(
        load_audio(tmp_path / "b.ogg")[: len(voice)], soundfile.read(tmp_path / "a.ogg")[0], atol=1e-4
    )


def write_with_video(path, voice, codec):
    with av.open(path, "w") as container:
        audio_stream, video_stream = container.add_stream(codec, RATE, layout="mono"), container.add_stream("mjpeg", 1)
        video_stream.codec_context.width = video_stream.codec_context.height = 16
        video_stream.codec_context.pix_fmt = "yuvj420p"
        for second in range(12):
            if not second or path.suffix != ".mp3":
                container.mux(video_stream.encode(av.VideoFrame(16, 16, "yuvj420p")))
            frame = av.AudioFrame.from_ndarray(voice[None, second * RATE : (second + 1) * RATE], "fltp", "mono")
            frame.rate, frame.pts = RATE, second * RATE
            container.mux(audio_stream.encode(frame))
        container.mux([*audio_stream.encode(None), *video_stream.encode(None)])


@pytest.mark.parametrize("name", ["a.mkv", "a.mp3", "a.rf64", "a.w64", "a.caf"])
def test_truncation_is_detected_with_video_and_in_64_bit_formats(name, voice, tmp_path):
    path = tmp_path / name
    if name in ("a.mkv", "a.mp3"):
        write_with_video(path, voice, "flac" if name == "a.mkv" else "libmp3lame")
    else:
        write_audio(path, voice[: 12 * RATE])
    assert len(load_audio(path)) == pytest.approx(12 * RATE, abs=600)  # an MP3 frame
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 1])
    with pytest.raises(InputError, match=f"{name}.*truncated"):
        load_audio(path)


@pytest.mark.parametrize(
    "playlist",
    ["#EXTM3U\n#EXT-X-TARGETDURATION:20\n#EXTINF:12,\n{}\n#EXT-X-ENDLIST\n", "ffconcat version 1.0\nfile {}\n"],
)
def test_a_playlist_is_refused(playlist, voice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.m4a").write_text(playlist.format(write_audio(tmp_path / "b.mp3", voice).name))
    with pytest.raises(InputError, match="a.m4a.*not audio"):
        load_audio(tmp_path / "a.m4a")


def test_directory_with_fifo_link_cycle_and_invalid_rate(voice, tagger, tmp_path):
    write_audio(tmp_path / "a.m4a", voice).rename(tmp_path / "book.m4b")
    soundfile.write(tmp_path / "slow.wav", voice, 1)
    os.mkfifo(tmp_path / "pipe.wav")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "loop").symlink_to(tmp_path)
    for source in (tmp_path, f"{tmp_path}/**/*"):
        results = syllabify(source, tagger, skip_errors=True)
        assert [Path(result.file).name for result in results] == ["book.m4b"]
        assert re.search(
            r"pipe.wav: not a regular file.*slow.wav: unsupported sample rate 1 Hz", " ".join(results.errors)
        )


@pytest.mark.parametrize("name", ["a.flac", "a.m4a", "a.mp3"])
def test_interval_equals_slice_of_recording(name, voice, tmp_path):
    path = write_audio(tmp_path / name, voice)
    actual, expected = load_audio(path, start=5.3, end=7.0), load_audio(path)[84_800:112_000]
    assert (actual - expected).norm() <= 0.05 * expected.norm()  # AAC fills some bands with synthetic noise


def test_near_silence_and_room_tone_have_no_syllables(find_times, voice, shared):
    assert len(find_times(load_audio(shared / "inputs" / "audio" / "near_silence.flac"))) == 0
    tone = load_audio(shared / "inputs" / "annotations" / "clean" / "a.flac")[:10_000].numpy()
    nuclei = find_times(np.r_[voice, np.tile(tone, 8), voice])[:, 1] - len(voice) / RATE
    assert not ((nuclei > 0) & (nuclei < 5)).any()


@pytest.mark.parametrize("attenuation_db", [15, 25, 40])
def test_crosstalk_is_removed_from_each_channel(attenuation_db, voice, tagger, tmp_path):
    first, second = np.r_[voice, 0 * voice], np.r_[0 * voice, voice] / 3
    crosstalk_gain = 10 ** (-attenuation_db / 20)
    path = write_audio(
        tmp_path / "a.wav", np.c_[first + crosstalk_gain * second, second + crosstalk_gain * first], subtype="FLOAT"
    )
    expected = get_times(tagger(voice))
    left, right = syllabify(path, tagger, channel="each")
    assert compute_agreement(left.times, expected, 0.02) >= 0.95
    assert len(right.times) == pytest.approx(len(expected), abs=3) and right.times[0, 1] > len(voice) / RATE
    np.testing.assert_allclose(next(iter(syllabify(path, tagger, channel=2))).times, right.times, atol=2e-4)


def test_one_speaker_is_found_on_both_microphones(voice, tagger, tmp_path):
    hiss = 1e-4 * np.random.default_rng(0).normal(size=len(voice))
    path = write_audio(tmp_path / "a.wav", np.c_[voice, np.roll(voice, 40) / 10 + hiss], subtype="FLOAT")
    assert [len(result.times) for result in syllabify(path, tagger, channel="each")] == pytest.approx([56, 56], abs=2)


@pytest.mark.parametrize(("gain", "is_ambiguous"), [(1.0, False), (4.0, True)])
def test_close_crosstalk_is_removed_or_reported(gain, is_ambiguous, voice, tagger, tmp_path, caplog):
    first, second = np.r_[voice, 0 * voice], np.r_[0 * voice, voice]
    channels = np.c_[gain * (first + 0.355 * np.roll(second, 50)), second + 0.355 * np.roll(first, 50)] / 8  # 9 dB
    left, right = syllabify(write_audio(tmp_path / "a.wav", channels, subtype="FLOAT"), tagger, channel="each")
    assert [len(left.times), len(right.times)] == pytest.approx([112 if is_ambiguous else 56, 56], abs=3)
    assert ("channel 1 seems to have two speakers" in caplog.text) == bool(caplog.text) == is_ambiguous


def test_mix_track_keeps_both_speakers(voice, tagger, tmp_path, caplog):
    first, second = np.r_[voice, 0 * voice], np.r_[0 * voice, voice]
    channels = np.c_[(first + second) / 3, first + second / 20, second + first / 20]
    results = syllabify(write_audio(tmp_path / "a.wav", channels, subtype="FLOAT"), tagger, channel="each")
    assert [len(result.times) for result in results] == pytest.approx([112, 56, 56], abs=3)
    assert len(caplog.records) == 1 and "channel 1 seems to be a mix" in caplog.text
    list(syllabify(write_audio(tmp_path / "b.wav", channels[:, :2], subtype="FLOAT"), tagger, channel=1))
    assert "left out as crosstalk, although they are as loud" in caplog.text


@pytest.mark.parametrize("channel", [None, 2])
@pytest.mark.parametrize("is_timecode", [True, False])
def test_speech_is_found_beside_timecode_or_tone(channel, is_timecode, voice, tagger, tmp_path):
    speech = np.r_[voice, voice / 30]
    transitions = np.c_[np.ones(len(speech)), np.random.default_rng(0).integers(2, size=len(speech))].ravel()
    timecode = (np.cumsum(transitions) % 2 - 0.5).repeat(4)[: len(speech)]  # biphase mark code at 2,000 bits a second
    other = timecode if is_timecode else np.sin(2 * np.pi * 1000 * np.arange(len(speech)) / RATE) / 2
    (result,) = syllabify(
        write_audio(tmp_path / "a.wav", np.c_[other, speech], subtype="FLOAT"), tagger, channel=channel
    )
    assert compute_agreement(result.times, get_times(tagger(speech)), 0.02) >= 0.95


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.rf64", "a.w64", "a.m4a"])
def test_concatenated_containers_are_reported(name, voice, tmp_path):
    path = write_audio(tmp_path / name, voice[:32_001])
    assert len(load_audio(path)) >= 32_001
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(InputError, match="concatenated"):
        load_audio(path)


@pytest.mark.parametrize("subtype", ["GSM610", "G721_32"])
def test_interval_of_unseekable_codec_equals_slice(subtype, voice, tmp_path):
    path = write_audio(tmp_path / "a.wav", voice, subtype=subtype)
    assert torch.equal(load_audio(path, start=5.3, end=7.0), load_audio(path)[84_800:112_000])


def test_file_name_outside_terminal_encoding_is_printed(cli, voice, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert cli("segment", write_audio(tmp_path / "故事.wav", voice[:32_000]))[0] == 0
    assert rb"\u6545\u4e8b.wav" in terminal.buffer.getvalue()


def test_crosstalk_is_removed_from_segment_as_from_file(voice, tagger, tmp_path):
    first, second = np.r_[voice, 0 * voice, voice], np.r_[0 * voice, voice, 0 * voice]
    samples = np.c_[first + second / 10, second + first / 10]
    write_audio(tmp_path / "long.wav", samples, subtype="FLOAT")
    write_audio(tmp_path / "part.wav", samples[5 * RATE : 24 * RATE], subtype="FLOAT")
    (tmp_path / "list.csv").write_text("file,start,end\nlong.wav,5,24\nlong.wav,0,3\n")
    (expected,), (unfiltered,) = (syllabify(tmp_path / "part.wav", tagger, channel=number) for number in (1, None))
    assert 0 < len(expected.times) < 0.7 * len(unfiltered.times)
    np.testing.assert_allclose(next(iter(syllabify(tmp_path / "list.csv", tagger, channel=1))).times, expected.times)
