"""Seeded property tests of the batched algorithms against their sequential definitions."""

import numpy as np
import pytest
import reference
import torch
from helpers import get_times, make_block_features, make_frames, pad_batch
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks
from scipy.special import expit

from findsylls import segmenters
from findsylls.model.config import get_constructor_arguments
from findsylls.segmenters.extrema import find_extrema, find_prominent_peaks


def make_quantized_traces(seed, count=40):
    """Traces with few distinct values, exact in binary, so that ties and plateaus are frequent."""
    random = np.random.default_rng(seed)
    return [
        np.repeat(random.integers(0, 6, size) / 4, random.integers(1, 4, size))
        for size in random.integers(0, 70, count)
    ]


def assert_positions(actual, expected):
    for item, positions in enumerate(expected):
        np.testing.assert_allclose(
            get_times(actual, item), (np.reshape(positions, (-1, 3)) / 50).clip(min=0), atol=1e-5
        )
    assert sum(map(len, expected))


@pytest.mark.parametrize("delta", [0.0, 0.25, 0.6])
@pytest.mark.parametrize("lookahead", [1, 2, 7])
def test_extrema_match_reference(delta, lookahead):
    traces = [*make_quantized_traces(lookahead), *(np.arange(size) % 2 for size in (15, 16, 17, 32, 33))]
    for batch in (traces, *([trace] for trace in traces[-5:])):
        position, peak, valley = find_extrema(*pad_batch(batch), delta, lookahead)
        for row, trace in enumerate(batch):
            is_event = peak[row] | valley[row]
            events = list(zip(position[row, is_event].tolist(), peak[row, is_event].tolist(), strict=True))
            assert events == reference.find_extrema(trace, delta, lookahead)


@pytest.mark.parametrize("seed", range(4))
def test_peak_detect_options_match_reference(seed):
    traces = make_quantized_traces(seed)
    stage = segmenters.PeakDetect(0.25, 2, 0.06, 0.2, merge_distance=0.08, valley_ratio=0.5, min_height=0.75)
    assert_positions(
        stage(make_frames(traces)), [reference.detect_peaks(y, 0.25, 2, 3, 10, 4, 0.5, 0.75) for y in traces]
    )
    assert_positions(segmenters.PeakDetect()(make_frames(traces)), [reference.detect_peaks(y) for y in traces])


@pytest.mark.parametrize(
    ("stage", "channels"),
    [
        (segmenters.PeakFlanks(), 1),
        (segmenters.PeakFlanks(shift=-0.03, min_pause=0.05, onset=0.1, coda=0.1), 1),
        (segmenters.TagDecoder(), 3),
        (segmenters.ConvexHull(0.1, voicing=0.02, min_duration=0.02, margin=0.05), 2),
        (segmenters.RhythmGuided(), 2),
        (segmenters.IntensityPeaks(0.8, 0.1, min_pause=0.03, min_sounding=0.02), 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_times_are_sorted_on_noisy_input(stage, channels):
    random = np.random.default_rng(0)
    items = [random.random((size, channels)) ** random.integers(1, 5) for size in random.integers(1, 400, 100)]
    actual = stage(make_frames(items, rate=100.0))
    assert actual.counts.sum() > 100
    for item in range(len(items)):
        assert (np.diff(get_times(actual, item).ravel()) >= 0).all()


@pytest.mark.parametrize("prominence", [0.0, 0.3, 0.5, 1.0])
def test_prominent_peaks_match_scipy(prominence):
    traces = make_quantized_traces(0)
    values, lengths = pad_batch(traces)
    actual = find_prominent_peaks(values, torch.arange(values.size(1)) < lengths[:, None], prominence)
    for mask, trace in zip(actual, traces, strict=True):
        assert mask.nonzero()[:, 0].tolist() == find_peaks(trace, prominence=prominence)[0].tolist()


@pytest.mark.parametrize(
    ("noise", "threshold", "silence"), [(0.2, 0.8, 0.2), (0.6, 0.8, 0.1), (0.9, 0.5, 0.0), (0.5, -0.2, 0.0)]
)
def test_greedy_cosine_matches_reference(noise, threshold, silence):
    random = np.random.default_rng(1)
    items = [make_block_features(random, size, silence=silence, noise=noise) for size in random.integers(2, 170, 12)]
    actual = segmenters.GreedyCosine(threshold, 2.6)(make_frames(items))
    assert_positions(actual, [reference.segment_greedy_cosine(item.astype(float), threshold) for item in items])


@pytest.mark.parametrize(("noise", "threshold"), [(0.2, 0.8), (0.6, 0.8), (0.9, 0.5), (0.5, -0.2)])
def test_greedy_cosine_matches_reference_on_accelerator(noise, threshold, accelerator):
    random = np.random.default_rng(2)
    items = [make_block_features(random, size, silence=0.1, noise=noise) for size in random.integers(2, 170, 6)]
    frames = make_frames(items)
    frames = frames._replace(values=frames.values.to(accelerator), lengths=frames.lengths.to(accelerator))
    actual = segmenters.GreedyCosine(threshold, 2.6)(frames)
    assert_positions(actual, [reference.segment_greedy_cosine(item.astype(float), threshold) for item in items])


def assert_decoder_matches_reference(decoder, items):
    items = [item.astype(np.float32).astype(float) for item in items]
    actual = decoder(make_frames(items, rate=100.0))
    times = torch.stack([actual.start, actual.nucleus, actual.end, actual.vowel_start, actual.vowel_end], 2)
    assert actual.counts.any()
    for row, item in enumerate(items):
        expected = np.reshape(reference.decode_tags(item, 100, **get_constructor_arguments(decoder)), (-1, 5)) / 100
        np.testing.assert_allclose(times[row, : actual.counts[row]], expected, atol=2e-5)


@pytest.fixture(scope="module")
def tag_tracks(tagger, speech):
    """The default model's tracks for the sample, white noise, smooth tracks with long chains, and sparse nuclei."""
    random = np.random.default_rng(0)
    items = [tagger.cue(tagger.frontend(*pad_batch([speech]))).values[0].numpy()]
    items += [random.random((size, 4)) ** [1, 6, 0.3, 1] for size in random.integers(4, 200, 12)]
    for size in random.integers(300, 900, 8):
        logits = [gaussian_filter1d(random.normal(size=size), width) * width**0.5 for width in (2, 2, 12, 4)]
        items.append(expit(4 * np.transpose(logits) + [-0.5, -4, 1.5, 0]))
    sparse = random.random((900, 4)) * [0, 0.3, 0, 1] + [0, 0, 1, 0]  # nuclei seconds apart, without a pause
    sparse[[100, 200, 700], 0] = 1
    return [*items, sparse]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chains": True},
        {"shortest": 0.12},
        {"speaking": 0.75},
        {"reach": 3.0},
        {"chains": True, "outermost": True},
        {"chains": True, "outermost": True, "shortest": 0.12},
        {
            "threshold": 0.2,
            "separation": 0.3,
            "sharpness": 4.5,
            "blur": 0.03,
            "reach": 3.0,
            "chains": True,
            "shortest": 0.06,
        },
    ],
    ids=str,
)
def test_tag_decoder_matches_reference(options, tag_tracks):
    assert_decoder_matches_reference(segmenters.TagDecoder(**options), tag_tracks)
    if options:  # the last option must have an effect on these tracks
        frames = make_frames(tag_tracks, rate=100.0)
        first, second = (segmenters.TagDecoder(**dict(list(options.items())[:count]))(frames) for count in (-1, None))
        assert not first.end.equal(second.end)


def test_default_decoder_matches_reference(tagger, tag_tracks):
    assert_decoder_matches_reference(tagger.segmenter, tag_tracks)


def test_default_decoder_gives_one_syllable_for_sustained_vowel(tagger):
    """A vowel from 1 s to 11 s, whose nucleus probability fluctuates, is far longer than the decoder's `reach`."""
    time = np.arange(1200) / 100
    vowel = (time >= 1) & (time <= 11)
    nucleus = vowel * (0.6 + 0.1 * np.sin(2 * np.pi * 5.3 * time) + 0.01 * np.random.default_rng(0).random(1200))
    boundary = 0.9 * np.exp(-0.5 * ((time[:, None] - [0.97, 11.03]) / 0.02) ** 2).sum(1)
    tracks = np.stack([nucleus, boundary, (time >= 0.97) & (time <= 11.03), vowel], 1)
    actual = tagger.segmenter(make_frames([tracks], rate=100.0))
    assert actual.counts == 1
    times = torch.cat([actual.start, actual.vowel_start, actual.nucleus, actual.vowel_end, actual.end])[:, 0]
    np.testing.assert_allclose(times, [0.97, 1, 6, 11, 11.03], atol=0.03)
    assert_decoder_matches_reference(tagger.segmenter, [tracks])


def test_mincut_margin_changes_segment_count():
    item = make_block_features(np.random.default_rng(0), 100)  # 2.005 s of audio, just over ten times 0.2 s
    counts = [int(segmenters.MinCut(0.2, None, margin=margin)(make_frames([item])).counts) for margin in (0.0, 0.005)]
    assert counts == [10, 11]


def test_relative_norm_threshold_is_scale_invariant():
    item = make_block_features(np.random.default_rng(0), 200)
    actual = segmenters.GreedyCosine()(make_frames([item, item / 64]))
    np.testing.assert_array_equal(get_times(actual, 0), get_times(actual, 1))


def test_mincut_variants_match_reference():
    random = np.random.default_rng(2)
    items = [make_block_features(random, size).astype(float) for size in (97, 44, 70)]
    paper = segmenters.MinCut(0.22, None, cosine=True, round_up=False)
    assert_positions(
        paper(make_frames(items)), [reference.segment_min_cut(h, len(h) // 11, None, cosine=True) for h in items]
    )
    peng = segmenters.MinCut(merge_threshold=-0.1, min_frames=1, max_frames=150)
    assert_positions(
        peng(make_frames(items)), [reference.segment_min_cut(h, merge=-0.1, lengths=range(1, 151)) for h in items]
    )


@pytest.mark.parametrize("seconds", [0.01, 100.0])
def test_mincut_clamps_infeasible_segment_count(seconds):
    times = get_times(
        segmenters.MinCut(seconds, None)(make_frames([make_block_features(np.random.default_rng(0), 100)]))
    )
    assert len(times) == (33 if seconds < 1 else 3)
    assert times[0, 0] == 0 and times[-1, 2] == pytest.approx(1.99) and (times[1:, 0] == times[:-1, 2]).all()


def test_mincut_splits_long_item_at_pause():
    item = make_block_features(np.random.default_rng(0), 400, silence=0)
    item[215:226] = item[215]
    times = get_times(segmenters.MinCut(piece=5.0)(make_frames([item])))
    cut = next(round(50 * start + 0.5) for start in times[:, 0] if 218 < 50 * start < 222)
    half_syllables = segmenters.MinCut()(make_frames([item[:cut], item[cut:]]))
    np.testing.assert_allclose(
        times[:, 1], np.r_[get_times(half_syllables, 0)[:, 1], get_times(half_syllables, 1)[:, 1] + cut / 50], atol=1e-5
    )


def test_trace_segmenter_rejects_multichannel_input():
    with pytest.raises(ValueError, match="put a cue before it"):
        segmenters.PeakDetect()(make_frames([np.ones((9, 4))]))
