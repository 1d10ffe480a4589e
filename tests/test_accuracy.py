"""Floors on real speech, as the mean over the sets of the development corpus."""

import json
from pathlib import Path

import numpy as np
import pytest
import soxr
import torch
from helpers import compute_agreement, get_times

import findsylls
from findsylls import Syllabifier, load_audio
from findsylls.evaluation.matching import ScoringOptions, align_level, compute_scores
from findsylls.evaluation.references import AnnotationOptions, read_reference
from recipes.common.synthesis import synthesize_vowel

FLOORS = {
    "tagger": (94.5, 84.3, 69),
    "sbs": (88, 67, 41),
    "theta": (88, 67, 41),
    # 1.5 below the paper's own package
    "paper-sbs": (83.9, 49.3, 26.5),
    "paper-theta": (74.9, 37.3, 12.8),
}


@pytest.fixture(scope="module")
def recordings(dev):
    paths = sorted(dev.glob("*/*.flac"))
    return [(path.parent.name, load_audio(path), read_reference(path.with_suffix(".TextGrid"))) for path in paths]


def limit_bandwidth(audio):
    return torch.from_numpy(soxr.resample(soxr.resample(audio.numpy(), 16_000, 8000), 8000, 16_000))


@pytest.mark.parametrize("name", FLOORS)
def test_f1(name, cli, dev):
    report = json.loads(cli("evaluate", dev, "--preset", name, "--json", "--resamples", 0)[1])
    assert report["files"] == 394
    actual = [100 * level["f1"] for level in report["mean_of_sets"].values()]
    assert (np.array(actual) >= FLOORS[name]).all(), actual
    assert name != "tagger" or report["sets"]["de-emodb"]["boundary"]["f1"] >= 0.855


def test_the_tagger_is_robust_to_noise_and_telephone_bandwidth(tagger, recordings):
    def compute_boundary_f1(transform):
        counts = {}
        for group, audio, reference in recordings:
            alignment = align_level("boundary", get_times(tagger(transform(audio))), reference, ScoringOptions())
            counts[group] = counts.get(group, 0) + alignment.get_counts()
        return compute_scores(list(counts.values()))["f1"].mean()

    clean = compute_boundary_f1(lambda audio: audio)
    assert compute_boundary_f1(lambda audio: audio + torch.randn_like(audio) * audio.std() / 10**0.5) >= clean - 0.06
    assert compute_boundary_f1(limit_bandwidth) >= clean - 0.06


@pytest.mark.parametrize("name", ["tagger", "sbs", "theta"])
def test_real_recordings_are_invariant_to_gain_and_bandwidth(name, recordings):
    model = Syllabifier.from_preset(name)
    quiet, narrow = [], []
    for first in range(6):
        audio = torch.cat([audio for _, audio, _ in recordings[first::6]])
        clean = get_times(model(audio))
        quiet.append(compute_agreement(get_times(model((audio * 327.68).round() / 32_768)), clean, 0.02))
        narrow.append(compute_agreement(get_times(model(limit_bandwidth(audio))), clean, 0.05))
    assert np.mean(quiet) >= 0.95 and np.mean(narrow) >= 0.9


@pytest.fixture(scope="module")
def praat_nuclei(praat, dev, tmp_path_factory):
    listing = tmp_path_factory.mktemp("praat") / "recordings.txt"
    listing.write_text("".join(f"{path.resolve()}\n" for path in sorted(dev.glob("*/*.flac"))))
    lines = praat(Path(__file__).with_name("nuclei.praat"), listing).splitlines()
    return [np.array(line.split(), float) for line in lines]


def test_de_jong_and_wempe_agrees_with_praat(recordings, praat_nuclei):
    model = Syllabifier.from_preset("paper-de-jong-wempe")
    actual = [get_times(model(audio))[:, 1] for _, audio, _ in recordings]
    pairs = zip(actual, praat_nuclei, strict=True)
    shared = sum(
        (np.abs(predicted[:, None] - reference_times) < 0.02).any(1).sum() for predicted, reference_times in pairs
    )
    assert shared >= 0.93 * sum(map(len, actual)) and shared >= 0.97 * sum(map(len, praat_nuclei))


def test_the_tagger_counts_better_than_praat(tagger, recordings, praat_nuclei):
    expected = np.array([len(reference.syllables) for _, _, reference in recordings])
    predicted = np.array([int(tagger(audio).counts) for _, audio, _ in recordings])
    assert np.abs(predicted - expected).mean() <= 0.55 * np.abs(list(map(len, praat_nuclei)) - expected).mean()


def test_the_shipped_units_meet_their_floors(units, dev):
    report = findsylls.evaluate(
        dev / "es-commonvoice", units, annotation_options=AnnotationOptions(speakers="prefix"), resamples=0
    ).to_dict()
    actual = [100 * report[level]["f1"] for level in ("nucleus", "boundary", "span")]
    assert (np.array(actual) >= (94, 88, 77)).all(), actual
    assert report["units"]["nearest_neighbour"] >= 0.74 and report["units"]["pair_f1"] >= 0.43


@pytest.fixture
def model(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("sets", "floor"), [(["es-commonvoice"], 0.4), (["en-librispeech", "en-commonvoice"], 0.4)])
def test_the_defaults_mean_pooled_frames_identify_syllables(sets, floor, dev):
    report = findsylls.evaluate(
        [dev / name for name in sets],
        Syllabifier.from_preset(pooler="mean"),
        annotation_options=AnnotationOptions(speakers="prefix"),
        resamples=0,
    )
    assert report.to_dict()["units"]["nearest_neighbour"] >= floor


@pytest.mark.parametrize("voice_count", [1, 5])
@pytest.mark.parametrize("model", ["large", "tagger"], indirect=True)
def test_the_taggers_ignore_background_voices(model, voice_count, recordings, shared):
    speech = torch.cat([audio for _, audio, _ in recordings[::40]])
    interferer = torch.cat([load_audio(path) for path in sorted(shared.glob("corpus/unlabelled/mul*/*.opus"))[:60]])
    background = sum(interferer[16_000 * 20 * k :][: len(speech)] for k in range(voice_count))
    mixed = speech + background * speech.std() / background.std() / 10 ** (25 / 20)
    assert int(model(mixed).counts) <= 1.05 * int(model(speech).counts)


@pytest.mark.parametrize("model", ["large", "tagger"], indirect=True)
def test_the_taggers_ignore_noises(model, shared):
    noises = [load_audio(path) for path in sorted(shared.glob("corpus/noise/*/5-*"))[::7]]  # never trained on
    assert len(noises) >= 5 and sum(int(model(noise).counts) for noise in noises) <= len(noises) / 5


def test_the_default_ignores_a_silent_telephone_line(tagger):
    steps = (0.15 * torch.randn(160_000)).round() * 8 / 32_768  # the smallest step of mu-law, a dozen times a second
    assert int(tagger(steps).counts) == 0


@pytest.mark.parametrize("model", ["large", "tagger"], indirect=True)
def test_the_taggers_give_one_syllable_for_a_sustained_vowel(model):
    rng = np.random.default_rng(11)
    assert [int(model(synthesize_vowel(rng).waveform).counts) for _ in range(20)] == [1] * 20


@pytest.mark.parametrize("model", ["large", "tagger"], indirect=True)
def test_the_taggers_exclude_short_pauses_between_words(model, dev):
    excluded_count = 0
    for path in sorted(dev.glob("en-commonvoice/*.flac"))[:8]:
        words = read_reference(path.with_suffix(".TextGrid"), AnnotationOptions(words=True)).syllables
        audio, pause_start = load_audio(path), words[len(words) // 2].start
        cut = round(pause_start * 16_000)
        out = model(torch.cat([audio[:cut], torch.zeros(2000), audio[cut:]]))
        excluded_count += int(
            (out.end.clamp(max=pause_start + 0.125) - out.start.clamp(min=pause_start)).relu().sum() < 0.06
        )
    assert excluded_count == 8
