"""Chunking, batching and merging: a recording gives one result, however the model is called."""

import pickle

import numpy as np
import pytest
import soundfile
import torch
from helpers import add_codebook, build_preset, get_times

from findsylls import Frames, Stream, Syllabifier, syllabify
from findsylls.data.item import AudioItem
from findsylls.envelopes import RMS
from findsylls.inference.batching import iter_batches
from findsylls.inference.chunking import ChunkSchedule, concatenate_syllables
from findsylls.inference.loop import run_batch, run_inference
from findsylls.inference.merging import ResultMerger
from findsylls.io.results import Failure
from findsylls.segmenters import ConvexHull
from findsylls.tagger import TagDecoder


def make_item(audio, name="a"):
    return AudioItem(name, audio.numpy())


def list_chunks(model, audio):
    return [chunk for batch in iter_batches([make_item(audio)], model.declarations, 100) for chunk in batch.chunks]


@pytest.mark.parametrize("preset", ["tagger", "sbs", "theta"])
@pytest.mark.parametrize("extra_samples", [1, pytest.param(500_000, marks=pytest.mark.slow)])
def test_chunks_give_syllables_of_one_call(preset, extra_samples, long_speech):
    model = Syllabifier.from_preset(preset)
    audio = long_speech.repeat(2)[: ChunkSchedule(model.declarations).max_unchunked_size + extra_samples]
    (result,) = run_inference(model, [make_item(audio)])
    assert len(list_chunks(model, audio)) > 1 and result.duration == len(audio) / 16_000
    np.testing.assert_allclose(result.times, get_times(model(audio)), atol=2e-4)


@pytest.mark.parametrize(
    "options",
    [
        *({"name": f"paper-{name}"} for name in ("mermelstein", "sbs", "xie-niyogi", "de-jong-wempe")),
        *(pytest.param({"name": f"paper-{name}"}, marks=pytest.mark.slow) for name in ("theta", "zhang-glass")),
        {"encoder": "rms"},
        {"encoder": "mfcc", "segmenter": "greedy-cosine"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_normalizing_method_gets_statistics_of_whole_recording(options, speech, tmp_path):
    model = Syllabifier.from_preset(**options)
    audio = torch.cat([speech, speech.repeat(6) / 10])  # only the first chunk would contain the maximum
    soundfile.write(tmp_path / "a.wav", audio, 16_000, subtype="FLOAT")
    (result,) = syllabify(tmp_path / "a.wav", model)
    np.testing.assert_allclose(result.times, get_times(model(audio)), atol=2e-4)


def test_mfcc_embeddings_use_floor_of_whole_recording(speech):
    model = Syllabifier.from_preset("sbs", pooler="mean")
    audio = torch.cat([speech, speech.repeat(6) / 30])  # only the first chunk would contain the maximum
    (result,) = run_inference(model, [make_item(audio)])
    np.testing.assert_allclose(result.embeddings, model(audio).embeddings[0], atol=1e-3)


def test_normalizing_method_is_chunked_with_warning_beyond_limit(long_speech, monkeypatch, caplog):
    monkeypatch.setattr("findsylls.inference.chunking.MAX_WHOLE_RECORDING_SECONDS", 60)
    (result,) = run_inference(Syllabifier.from_preset("paper-sbs"), [make_item(long_speech)])
    assert caplog.text.count("its own statistics") == 1
    assert (np.diff(result.times.ravel()) >= 0).all() and result.times[-1, 2] > result.duration - 1


def test_chunks_respect_alignment_of_unusual_hop(long_speech):
    model, audio = Syllabifier(RMS(hop=441), ConvexHull(depth=0.01, floor=0.005)), long_speech.repeat(2)
    (result,) = run_inference(model, [make_item(audio)])
    assert len(list_chunks(model, audio)) > 1 and len(result.times) > 100
    np.testing.assert_allclose(result.times, get_times(model(audio)), atol=2e-4)


class ConstantTracks(torch.nn.Module):
    """A cue that ignores its frames, except for the first channel, which marks a vowel."""

    streamable = True

    def forward(self, frames):
        is_vowel = (frames.values[..., :1] > 1e-3).float()
        ripple = 0.8 + 0.1 * frames.values[..., 1:2]
        return frames._replace(values=torch.cat([is_vowel * ripple, 0.01 + 0 * ripple, is_vowel], 2))


class SampleFrames(torch.nn.Module):
    """Every 160th sample, and the one after it."""

    def forward(self, waveform, lengths):
        return Frames(waveform.unfold(1, 160, 160)[..., :2], lengths // 160, 100.0, 0.0)


@pytest.mark.parametrize("offset", [-12.0, -9.0, -5.0, -1.0, 2.0])
def test_sustained_vowel_stays_whole_across_chunk_boundary(offset):
    decoder = TagDecoder(chains=True, outermost=True)
    model = Syllabifier(SampleFrames(), decoder, ConstantTracks(), context=5.0)
    schedule = ChunkSchedule(model.declarations)
    start = round((schedule.get_commit_time(schedule.chunk_size) + offset) * 100)
    audio = torch.zeros(9000, 160)
    audio[start : start + 995, 0], audio[:, 1] = 1, torch.arange(9000).mul(np.pi / 5).sin()
    audio = audio.flatten()
    expected, stream = get_times(model(audio)), Stream(model, step=1.0)
    assert len(expected) == 1 and np.ptp(expected) > 9.9
    np.testing.assert_allclose(next(run_inference(model, [make_item(audio)])).times, expected, atol=2e-4)
    streamed = concatenate_syllables([*map(stream.push, audio.split(16_000)), stream.finish()])
    np.testing.assert_allclose(get_times(streamed), expected, atol=2e-4)


@pytest.mark.parametrize("context", [3.0, 5.0])
@pytest.mark.parametrize(("preset", "max_cost"), [("tagger", 1.31), ("units", 1.13)])
def test_overlap_cost_does_not_grow_with_context(preset, max_cost, context, tiny):
    schedule = ChunkSchedule(build_preset(preset, tiny).replace(context=context).declarations)
    assert schedule.chunk_size / schedule.get_chunk_start(schedule.get_commit_time(schedule.chunk_size)) <= max_cost


@pytest.mark.parametrize("kind", ["units", "features"])
@pytest.mark.slow
def test_windowed_encoder_gives_same_units_in_chunks_and_streams(kind, tiny, long_speech, speech):
    features = {"features": tiny["wav2vec2"][0], "layer": 1}
    model = build_preset("units", tiny) if kind == "units" else Syllabifier.from_preset(**features)
    model, audio = add_codebook(model, speech), torch.cat([long_speech, long_speech[5555:]])
    expected, stream = model(audio), Stream(model)
    streamed = concatenate_syllables([*map(stream.push, audio.split(33_333)), stream.finish()])
    (chunked,) = run_inference(model, [make_item(audio)])
    assert len(list_chunks(model, audio)) > 1 and expected.counts > 400
    for times, units in ((get_times(streamed), streamed.units[0]), (chunked.times, chunked.units)):
        assert (np.abs(times - get_times(expected)) <= [2e-4, 2e-3, 2e-4]).all()  # a frame on an edge may count or not
        assert units.tolist() == expected.units[0].tolist()


def test_stage_gets_no_empty_input_from_chunker(tagger, long_speech):
    class StrictFrontend(torch.nn.Module):
        def forward(self, waveform, lengths):
            assert waveform.size(1) >= 400
            return tagger.frontend(waveform, lengths)

    model = tagger.replace(frontend=StrictFrontend())
    stream = Stream(model, step=30)
    (result,) = run_inference(model, [make_item(long_speech)])
    assert len(result.times) == stream.push(long_speech).counts + stream.finish().counts


def test_batches_respect_size_limit_with_little_padding(tagger):
    sizes = np.random.default_rng(0).integers(8000, 200_000, 300)
    batches = list(iter_batches((make_item(torch.zeros(size)) for size in sizes), tagger.declarations, 60))
    assert sorted(chunk.position for batch in batches for chunk in batch.chunks) == list(range(300))
    assert max(batch.waveform.numel() for batch in batches) <= 60 * 16_000
    assert sum(batch.waveform.numel() for batch in batches) < 1.1 * sizes.sum() and len(batches) < 70


def test_chunks_of_long_recordings_share_batches(long_speech):
    declarations = Syllabifier.from_preset("sbs").declarations
    batches = list(iter_batches([make_item(long_speech)] * 4, declarations, 600))
    assert max(len(batch.chunks) for batch in batches) >= 4 and len(batches) <= 2


def test_pickled_batches_merge_in_any_order(long_speech, speech, tmp_path):
    model = Syllabifier.from_preset("sbs")
    soundfile.write(tmp_path / "late.wav", np.r_[long_speech, long_speech, np.nan], 16_000, subtype="FLOAT")
    soundfile.write(tmp_path / "stereo.wav", torch.stack([speech, speech], 1), 16_000)
    items = [
        make_item(long_speech),
        Failure("listed", "listed: no such file"),
        AudioItem("late", tmp_path / "late.wav"),  # it fails after its first chunk
        AudioItem("stereo", tmp_path / "stereo.wav", channel=2),
        AudioItem("segment", tmp_path / "stereo.wav", "id", 1.0, 3.0, metadata={"text": "words"}),
    ]
    expected = list(run_inference(model, items, threads=2))
    assert [outcome.file for outcome in expected] == [item.file for item in items]
    assert [isinstance(outcome, Failure) for outcome in expected] == [False, True, True, False, False]
    merger, actual = ResultMerger(), {}
    for batch in reversed(pickle.loads(pickle.dumps(list(iter_batches(items, model.declarations, 100))))):
        actual |= merger.add(batch, run_batch(model, batch))
    np.testing.assert_equal([tuple(actual[position]) for position in range(5)], list(map(tuple, expected)))
