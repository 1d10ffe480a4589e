"""The benchmarks' measures on cases with known results, and each script at a small size."""

import re
import runpy
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import ROOT

from benchmarks import style_signals
from benchmarks.common import SPLITS, compute_agreement, get_speaker, select_split
from benchmarks.speaking_styles import StyleBenchmark, compute_count_error, is_covered_by_one_syllable
from benchmarks.speed.workload import make_batches
from findsylls import SAMPLE_RATE, Syllabifier


@pytest.fixture
def run_module(monkeypatch, capsys):
    """Run a command line of `python -m` in this process, and return its standard output."""

    def run(command):
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.setattr(sys, "argv", command.split())
        monkeypatch.delitem(sys.modules, sys.argv[0], raising=False)
        thread_count = torch.get_num_threads()
        try:
            runpy.run_module(sys.argv[0], run_name="__main__")
        finally:
            torch.set_num_threads(thread_count)
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def corpus(shared, praat):
    return shared / "corpus"


def test_splits_partition_the_speakers(dev):
    paths = sorted(dev.glob("*/*.flac"))
    selection, test = (select_split(paths, split) for split in SPLITS)
    assert sorted(selection + test) == select_split(paths, "all") == paths
    assert set(map(get_speaker, selection)).isdisjoint(map(get_speaker, test))
    assert Counter(path.parent.name for path in test)["de-emodb"] == 58  # a changed split would leak tuned speakers


def test_count_errors_do_not_cancel():
    assert compute_count_error([4, 16], [5, 15]) == 10


@pytest.mark.parametrize(
    ("times", "expected"),
    [([], False), ([[0, 1, 10.5]], True), ([[0, 1, 9.5]], False), ([[1, 2, 10.9], [10.9, 11, 11.1]], False)],
)
def test_vowel_coverage_needs_one_syllable_over_nine_tenths(times, expected):
    assert is_covered_by_one_syllable(np.reshape(times, (-1, 3)), 1, 11) == expected


def test_agreement_counts_insertions_and_shifts():
    times = np.array([[0, 0.1, 0.2], [1, 1.1, 1.2]])
    assert compute_agreement([times[:1]], [times], 0.02) == 0.5
    assert compute_agreement([times + [0, 0, 0.03]], [times], 0.02) == 0


def test_speed_batches_hold_every_clip_within_the_limit():
    batches = make_batches([torch.ones(seconds * SAMPLE_RATE) for seconds in (1, 5, 2, 2, 1)], 4)
    assert [(lengths // SAMPLE_RATE).tolist() for _, lengths in batches] == [[5], [2, 2], [1, 1]]


def test_batched_predictions_equal_single_calls(tagger, speech, tmp_path):
    clips = [speech[start:end] for start, end in ((0, 40_000), (0, 16_000), (50_000, 92_000), (0, 40_000))]
    actual = StyleBenchmark(tagger, tmp_path).predict_times([clip.numpy() for clip in clips])
    for times, clip in zip(actual, clips, strict=True):
        np.testing.assert_allclose(times[:, 1], tagger(clip).nucleus[0], atol=1e-3)


def test_repetitions_have_the_stated_rate(corpus):
    syllable = next(style_signals.iter_open_syllables(corpus, "test"))
    for rate in (3, 9):
        signal = style_signals.repeat_syllable(syllable, rate, np.random.default_rng(0))
        levels = style_signals.compute_levels(signal.waveform)[30:-30]
        spectrum = np.abs(np.fft.rfft(10 ** (levels / 20) - np.mean(10 ** (levels / 20)), 1000))
        assert spectrum[20:].argmax() / 10 + 2 == pytest.approx(rate, rel=0.1)
        assert signal.syllable_count == pytest.approx(rate * len(levels) / 100, abs=1)


@pytest.mark.parametrize("split", SPLITS)
def test_sustained_vowels_have_a_steady_level(corpus, split):
    for signals in style_signals.build_sustained_vowels(corpus, split, 2).values():
        assert [np.ptp(signal.interval) for signal in signals] == pytest.approx([2, 10])
        for signal in signals:
            start, end = (style_signals.to_samples(time) for time in np.add(signal.interval, (0.05, -0.05)))
            assert np.ptp(style_signals.compute_levels(signal.waveform[start:end])) < 6


def test_background_voice_is_25_db_lower_and_fills_the_pause(corpus):
    ((signal,),) = style_signals.build_background_voice(corpus, "test", 1).values()
    start, end = map(style_signals.to_samples, signal.interval)
    speech_rms = np.delete(signal.original, slice(start, end)).std()
    assert end - start == 6 * SAMPLE_RATE and not signal.original[start:end].any()
    assert 20 * np.log10((signal.waveform - signal.original).std() / speech_rms) == pytest.approx(-25, abs=0.1)
    assert 20 * np.log10(signal.waveform[start:end].std() / speech_rms) == pytest.approx(-25, abs=3)


@pytest.mark.slow
def test_style_table_is_the_same_from_the_cache(corpus, run_module, tmp_path, monkeypatch):
    Syllabifier.from_preset("sbs").save_pretrained(tmp_path / "model")
    command = (
        f"benchmarks.speaking_styles {corpus} --split test --size 2 --cache {tmp_path} --model sbs {tmp_path}/model"
    )
    table = run_module(command)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert len({row[0] for row in rows}) == 8 and all(row[-2] == row[-1] != "nan" for row in rows)
    monkeypatch.setenv("PATH", "")  # Praat cannot run
    assert run_module(command) == table


@pytest.mark.slow
def test_accuracy_prints_every_default_section(shared, run_module):
    output = run_module(f"benchmarks.accuracy {shared}/corpus --split all --every 16")
    assert re.findall("## (.*)", output) == ["sets", "degradations", "pauses", "rhythm", "words", "units"]
    assert re.search(r"mean of sets \| 9\d\.\d \| 8\d\.\d", output) and "nan" not in output


@pytest.mark.slow
def test_speed_compares_models(dev, run_module):
    output = run_module(f"benchmarks.speed {dev} --scale 0.02 --sections models streaming scoring --models sbs tagger")
    assert len(re.findall(r"`sbs` \| [\d,.]+ \| 1.00 \|\n.*`tagger` \| [\d,.]+ \| [\d.]+ \|", output)) == 3
    assert re.search(r"\| 32 \| 0.32 \| \d", output) and re.search(r"the corpus \| \d", output)


@pytest.mark.slow
def test_gpu_benchmark_can_replace_the_encoder_with_random_weights(speech):
    from benchmarks.gpu import build_units_with_random_encoder, predict_times

    model = build_units_with_random_encoder()
    assert model.frontend(speech[None, :16_000], torch.tensor([16_000])).values.isfinite().all()
    assert [times.shape[1] for times in predict_times(model, [speech[:16_000].numpy()] * 2)] == [3, 3]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "benchmarks.paper_results recordings --out paper --presets tagger paper-sbs paper-sylber "
            "--weights sylber ./missing.ckpt",
            r"tagger \| 100.0(.|\n)*Not run: paper-sylber",
        ),
        ("recipes.envelopes.search recordings sbs --every 1 --trials 1", r"F1 \[0\.\d+ .*'pivot': 2000"),
        (
            "recipes.syllable_lm recordings --work lm --preset tagger --units 8 --epochs 1",
            r"held-out loss: \d(.|\n)*unigram baseline: \d",
        ),
    ],
    ids=lambda value: value.split()[0],
)
def test_script_prints_results(command, expected, workspace, run_module):
    assert re.search(expected, run_module(command))
