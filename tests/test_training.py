"""Targets, augmentation and the optimizer. Augmented audio and its targets must stay aligned."""

import numpy as np
import pytest
import torch

from findsylls import padded
from findsylls.evaluation.references import Reference
from findsylls.io.tiers import Interval
from findsylls.training.augment import sample_time_warp
from findsylls.training.corpus import ROW_HOP, ConcatenatedAudio, Example, split_annotated
from findsylls.training.crops import CropSampler
from findsylls.training.optimizer import MuonAdamW
from findsylls.training.targets import BOUNDARY, NUCLEUS, SPEECH, compute_tracks


def make_tone_bursts(seconds, seed):
    """Each syllable is a 1 kHz tone between silences, so the energy shows exactly where the labels must lie."""
    rng = np.random.default_rng(seed)
    edges = 0.1 + rng.uniform(0.12, 0.3, 2 * int(seconds)).cumsum().reshape(-1, 2)
    times = np.arange(int((edges[-1, 1] + 0.1) * 16_000)) / 16_000
    audio = np.sin(2000 * np.pi * times) * (np.searchsorted(edges.ravel(), times) % 2)
    spans = [Interval(start, end, "a") for start, end in edges.tolist()]
    return Example(torch.tensor(audio).float(), Reference(0.0, len(times) / 16_000, spans, spans))


@pytest.fixture(scope="module")
def corpus():
    return ConcatenatedAudio.from_examples(make_tone_bursts(4 + seed % 3, seed) for seed in range(12))


def measure_edge_errors(crops):
    """For each edge of the speech target, the signed distance in spectra to the nearest edge of the tone's energy."""
    errors = []
    for spectra, speech in zip(crops.inputs, crops.tracks[..., SPEECH], strict=True):
        energy = spectra[:, 16:40].sum(1)  # 640 to 1,600 Hz covers every speed
        is_loud = energy > 0.5 * padded.running_max(energy[None], 40, 40)[0]
        actual, expected = ((track[1:] != track[:-1]).nonzero()[:, 0] for track in (is_loud, speech > 0.5))
        if len(actual):
            distances = actual - expected[:, None]
            errors += distances.gather(1, distances.abs().argmin(1, keepdim=True))[:, 0].tolist()
    return np.array(errors)


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize(("clean_probability", "expected_share"), [(1.0, 0.97), (0.0, 0.85)])
def test_augmented_audio_and_targets_stay_aligned(corpus, isolated, clean_probability, expected_share):
    """Reverberation and loud noise move some edges of the energy, so fewer match in augmented crops."""
    errors = measure_edge_errors(CropSampler(corpus, clean_probability=clean_probability).sample(48, 320, isolated))
    is_close = np.abs(errors) <= 1
    assert len(errors) > 300 and is_close.mean() >= expected_share
    assert abs(errors[is_close].mean()) < 0.15  # no bias of even 2 ms


def test_rows_point_at_the_targets_of_the_crop(corpus):
    crops = CropSampler(corpus, sounds=corpus).sample(32, 800)
    is_speech, is_pause = crops.tracks[..., SPEECH] == 1, (crops.tracks[..., SPEECH] == 0) & (crops.rows >= 0)
    assert (crops.rows[is_speech] >= 0).all() and corpus.tracks[crops.rows[is_speech], SPEECH].all()
    assert is_pause.any() and not corpus.tracks[crops.rows[is_pause], SPEECH].any()


def test_an_isolated_crop_holds_one_segment_and_then_padding(corpus):
    crops = CropSampler(corpus, clean_probability=1.0).sample(16, 400, isolated=True)
    for rows, tracks, length in zip(crops.rows, crops.tracks, crops.lengths, strict=True):
        first, count = corpus.segments[torch.searchsorted(corpus.segments[:, 0].contiguous(), rows[0], right=True) - 1]
        assert rows[0] - first <= 3 and 0 <= first + count - rows[length - 1] <= 5
        assert tracks[length:].isnan().all() and not tracks[:length, SPEECH].isnan().any()


def test_a_time_warp_advances_at_its_tempo_within_the_source():
    vowels = (torch.arange(480) % 20 < 9).float().repeat(200, 1)
    positions, tempo = sample_time_warp(vowels, 320)
    assert (positions.diff() > 0).all() and positions.min() >= 0 and positions.max() < 480
    assert (positions.diff() / tempo[:, :-1] - 1).abs().median() < 0.02


def test_the_nucleus_target_of_a_long_vowel_is_flat():
    spans = [Interval(0.5, 0.6, ""), Interval(1.0, 5.0, "")]
    tracks = compute_tracks(Reference(0.0, 6.0, spans, spans), np.array([0.55, 0.575, 1.0, 1.1, 3.0, 4.9]))
    np.testing.assert_allclose(tracks[:, NUCLEUS], [1, np.exp(-0.5), np.exp(-2), 1, 1, 1], atol=1e-6)
    assert tracks[2, BOUNDARY] == 1 and tracks[4, BOUNDARY] == 0


def test_long_unannotated_intervals_are_left_out_and_short_ones_have_no_targets():
    spans = [Interval(0.2, 0.4, ""), Interval(9.2, 9.4, "")]
    reference = Reference(0.0, 10.0, spans, skipped=np.array([[0.5, 0.75], [1.0, 9.0]]))
    corpus = ConcatenatedAudio.from_examples(split_annotated(Example(torch.randn(160_000), reference)))
    assert corpus.segments[:, 1].tolist() == [16_000 // ROW_HOP] * 2
    assert corpus.tracks[:, SPEECH].isnan().sum() == 4000 // ROW_HOP


def test_a_teacher_fills_unknown_targets_and_blends_known_ones(tagger, speech):
    corpus = ConcatenatedAudio.from_examples([Example(speech[:64_000], Reference(0.0, 4.0, syllables=[]))])
    (batch,) = corpus.iterate_segments(corpus.segments, 60)
    predicted = tagger.cue(tagger.frontend(batch.waveform, batch.lengths))
    corpus.blend_tracks(batch, predicted, 0.25)
    times = predicted.offset + np.arange(predicted.values.size(1)) / predicted.rate
    for track, weight in ((NUCLEUS, 1.0), (SPEECH, 0.25)):
        expected = weight * np.interp(np.arange(800) / 200, times, predicted.values[0, :, track])
        np.testing.assert_allclose(corpus.tracks[:800, track], expected, atol=1e-3)


@pytest.mark.parametrize("use_muon", [False, True])
def test_the_optimizer_agrees_with_torch(use_muon):
    actual = [torch.nn.Parameter(torch.randn(shape)) for shape in [(6, 9), (6, 9), (9, 4)]]
    expected = [torch.nn.Parameter(weight.detach().clone()) for weight in actual]
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        MuonAdamW([{"params": actual, "use_muon": use_muon, **options}], 0.01),
        torch.optim.Muon(expected, adjust_lr_fn="match_rms_adamw", **options)
        if use_muon
        else torch.optim.AdamW(expected, betas=(0.9, 0.98), **options),
    ]
    for _ in range(5):
        for weight, other in zip(actual, expected, strict=True):
            weight.grad = other.grad = torch.randn_like(weight)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 if use_muon else 1e-6)  # torch's Muon is bfloat16
