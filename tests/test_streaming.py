"""`Stream` and `Streams` give the syllables of one call, within the documented delay."""

import pickle

import numpy as np
import pytest
import soxr
import torch
from helpers import add_codebook, build_preset, get_times

from findsylls import Frames, Stream, Streams, Syllabifier
from findsylls.inference.chunking import ChunkMerger, concatenate_syllables
from findsylls.inference.incremental import supports_incremental
from findsylls.tagger import CausalNetwork, TagDecoder


def stream_blocks(model, blocks, **options):
    stream = Stream(model, **options)
    return concatenate_syllables([*map(stream.push, blocks), stream.finish()])


def measure_delays(stream, audio, block_size):
    """The seconds from each syllable's nucleus, and from its end, to the push that returns it."""
    after_nucleus, after_end = [], []
    for count, block in enumerate(audio.split(block_size), 1):
        output = stream.push(block)
        after_nucleus += (count * block_size / 16_000 - output.nucleus[0]).tolist()
        after_end += (count * block_size / 16_000 - output.end[0]).tolist()
    return after_nucleus, after_end


@pytest.mark.parametrize(("max_block_size", "seconds"), [(300, 6), (20_000, 30), (900_000, 70)])
def test_blocks_of_any_size_give_offline_syllables(max_block_size, seconds, long_speech):
    model, audio = Syllabifier.from_preset(pooler="mean"), long_speech[: seconds * 16_000]
    splits = np.cumsum(np.random.default_rng(0).integers(0, max_block_size, 4000))
    actual, expected = stream_blocks(model, np.split(audio.numpy(), splits[splits < len(audio)])), model(audio)
    np.testing.assert_allclose(get_times(actual), get_times(expected), atol=1e-4)
    torch.testing.assert_close(actual.confidence, expected.confidence, atol=1e-4, rtol=0)
    # Rounding can move an edge across the centre of a frame, which changes that syllable's mean.
    assert ((actual.embeddings - expected.embeddings).abs().amax(2) < 1e-3).float().mean() > 0.98


@pytest.mark.slow
def test_default_preset_has_short_delay(tagger, long_speech):
    audio = torch.cat([long_speech[:240_000], torch.zeros(64_000)])
    after_nucleus, after_end = measure_delays(Stream(tagger), audio, 320)
    assert len(after_end) > 50 and np.mean(after_end) <= 0.6 and max(after_nucleus) <= tagger.context + 0.08 + 0.02


def test_context_bounds_delay_of_windowed_encoder(tiny, long_speech):
    model = build_preset("units", tiny)
    after_nucleus, _ = measure_delays(Stream(model), long_speech[: 36 * 16_000], 1600)
    assert model.context - 1 < max(after_nucleus) <= model.context + 0.08 + 0.1


@pytest.mark.parametrize("preset", ["tagger", "sbs"])
def test_stream_state_does_not_grow(preset, speech):
    stream, sizes = Stream(Syllabifier.from_preset(preset), step=4.0), []
    for audio in (speech, speech, speech, speech, *torch.zeros(4, 160_000)):
        stream.push(audio)
        sizes.append(len(pickle.dumps(stream)))
    assert max(sizes[2:]) - sizes[1] < 100_000  # the bytes of 1.6 s of audio, or of 4 s of frames


def test_stream_computes_each_frame_once(speech):
    model, step_counts = Syllabifier.from_preset(), []
    stream = Stream(model)
    model.frontend.inlet.register_forward_hook(lambda _module, _input, output: step_counts.append(output.size(1)))
    for block in speech[:64_000].split(320):
        stream.push(block)
    assert abs(sum(step_counts) - 64_000 / 640) < 4


def test_concurrent_streams_share_batches_and_give_offline_results(long_speech, speech):
    model, batch_sizes = add_codebook(Syllabifier.from_preset(pooler="mean"), speech), []
    sizes = {"long": 120_000, "brief": 9000, "tiny": 100, "late": 60_001, "uneven": 150_000}
    audio = {name: long_speech[41_000 * index :][:size] for index, (name, size) in enumerate(sizes.items())}
    queues = {name: list(samples.split(777 if name == "uneven" else 320)) for name, samples in audio.items()}
    streams, outputs = Streams(model), {name: [] for name in audio}
    with model.frontend.inlet.register_forward_hook(lambda _module, _input, output: batch_sizes.append(len(output))):
        for tick in range(400):
            blocks = {name: queue.pop(0) for name, queue in queues.items() if queue and (name != "late" or tick > 50)}
            for name, syllables in streams.push(blocks).items():
                outputs[name].append(syllables)
            for name in blocks:
                if not queues[name]:
                    outputs[name].append(streams.finish(name))
    assert max(batch_sizes) == 3
    for name, samples in audio.items():
        actual, expected = concatenate_syllables(outputs[name]), model(samples)
        np.testing.assert_allclose(get_times(actual), get_times(expected), atol=1e-4)
        assert actual.units.tolist() == expected.units.tolist()
    restarted = concatenate_syllables([streams.push({"long": speech})["long"], streams.finish("long")])
    np.testing.assert_allclose(get_times(restarted), get_times(model(speech)), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"chains": True},
        {"chains": True, "shortest": 0.06, "reach": 3.0, "speaking": 0.8},
        {"chains": True, "outermost": True},
        {"chains": True, "outermost": True, "shortest": 0.09},
    ],
)
def test_later_frames_change_no_committed_syllable(settings):
    decoder, size = TagDecoder(**settings), 400
    knots = [torch.randn(200, 1, count) * 3 + shift for count, shift in ((70, -1), (80, -2), (25, 1.5), (60, 0))]
    tracks = torch.cat([torch.nn.functional.interpolate(row, size, mode="linear") for row in knots], 1).sigmoid().mT
    prefix = Frames(tracks, torch.randint(1, size, [200]), 100.0, 0.0)
    commit_times = decoder.get_commit_time(prefix)
    outputs = decoder(prefix), decoder(prefix._replace(lengths=torch.full([200], size)))
    for row, commit_time in enumerate(commit_times.tolist()):
        actual, expected = (times[times[:, 2] < commit_time] for times in (get_times(out, row) for out in outputs))
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (prefix.lengths / 100 - commit_times).median() < 0.3


class EnergyNetwork(CausalNetwork):
    """Gives the mel energy in every channel, with the lag of the default network."""

    def __init__(self):
        super().__init__(channels=3, width=4)

    def forward_step(self, energy, cache):
        return energy[:, ::2].sum(2, keepdim=True).expand(-1, -1, 3), cache


class EnergyTracks(torch.nn.Module):
    streamable = True

    def forward(self, frames):
        energy = frames.values[..., :1]
        level = energy / (energy + 1)
        return frames._replace(values=torch.cat([level, 0.01 + 0 * level, level], 2))


def test_sustained_vowel_stays_whole_in_incremental_stream():
    """The context must exceed half of the vowel's 10 s by the network's lag."""
    model = Syllabifier(EnergyNetwork(), TagDecoder(chains=True, outermost=True), EnergyTracks(), context=6.0)
    time = torch.arange(14 * 16_000) / 16_000
    tremolo = 1 + 0.2 * (2 * np.pi * 5 * time).sin()
    audio = 0.3 * (2 * np.pi * 200 * time).sin() * tremolo * ((time > 2) & (time < 12))
    expected = get_times(model(audio))
    assert supports_incremental(model) and len(expected) == 1 and np.ptp(expected) > 10
    np.testing.assert_allclose(get_times(stream_blocks(model, audio.split(3200))), expected, atol=1e-3)


def test_stream_calls_overridden_forward_of_streamable_stage(long_speech):
    model, audio = Syllabifier.from_preset(), long_speech[:160_000]

    class DelayedNetwork(type(model.frontend)):
        def forward(self, waveform, lengths):
            frames = super().forward(waveform, lengths)
            return frames._replace(offset=frames.offset + 0.01)

    model.frontend.__class__ = DelayedNetwork
    actual = stream_blocks(model, audio.split(4000), step=1.0)
    np.testing.assert_allclose(get_times(actual), get_times(model(audio)), atol=1e-4)


@pytest.mark.parametrize(("sample_rate", "step"), [(22_050, 2.0), (8000, 0.08), (48_000, 0.3)])
def test_stream_at_another_sample_rate(sample_rate, step, tagger, speech):
    audio = torch.from_numpy(soxr.resample(speech.numpy(), 16_000, sample_rate))
    actual = stream_blocks(tagger, audio.split(2777), step=step, sample_rate=sample_rate)
    np.testing.assert_allclose(get_times(actual), get_times(tagger(audio, sample_rate=sample_rate)), atol=1e-4)


def test_merger_keeps_times_exact_after_ten_hours(tagger, speech):
    output = tagger(speech)
    merged = ChunkMerger().merge(output, 36_000.0, np.inf)
    np.testing.assert_allclose(get_times(merged) - 36_000, get_times(output), atol=1e-4)


@pytest.mark.slow
def test_stream_keeps_times_exact_after_an_hour(tagger, speech):
    silence = torch.zeros(320_000)
    actual = stream_blocks(tagger, [*[silence] * 181, speech])
    np.testing.assert_allclose(get_times(actual) - 3600, get_times(tagger(torch.cat([silence, speech]))), atol=1e-4)


def test_invalid_push_is_refused_and_changes_nothing(tagger, speech):
    stream = Stream(tagger)
    for samples in (np.zeros(9, np.int16), np.zeros((9, 2)), np.full(9, np.nan)):
        with pytest.raises(ValueError, match="float samples"):
            stream.push(samples)
    assert stream.push(speech).counts + stream.finish().counts == tagger(speech).counts
    with pytest.raises(RuntimeError, match="finished"):
        stream.push(speech)


def test_sample_rate_may_be_a_float(tagger, speech):
    audio = soxr.resample(speech[:64_000].numpy(), 16_000, 44_100)
    streams = Stream(tagger, sample_rate=44_100.0), Stream(tagger, sample_rate=44_100)
    actual, expected = (get_times(concatenate_syllables([stream.push(audio), stream.finish()])) for stream in streams)
    assert len(expected) > 5 and np.array_equal(actual, expected)
    with pytest.raises(ValueError, match="sample_rate=44100.5"):
        Stream(tagger, sample_rate=44_100.5)


def test_invalid_samples_name_their_stream_and_others_lose_nothing(tagger, speech):
    streams, outputs = Streams(tagger), []
    for index, block in enumerate(speech[:96_000].split(16_000)):
        if index in (2, 5):
            with pytest.raises(ValueError, match="Stream 'faulty'.*finite"):
                streams.push({"faulty": block * torch.nan, "caller": block})
        elif "caller" in (output := streams.push({"faulty": block, "caller": block})):
            outputs.append(output["caller"])
    actual = concatenate_syllables([*outputs, streams.finish("caller")])
    np.testing.assert_allclose(get_times(actual), get_times(tagger(speech[:96_000])), atol=2e-4)
