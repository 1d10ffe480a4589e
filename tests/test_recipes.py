"""The training recipes: derived examples, losses, and the whole chain at toy size."""

import itertools
import runpy
import shutil
import sys

import numpy as np
import pytest
import soundfile
import torch
from helpers import make_frames

from findsylls import Syllabifier, load_audio
from findsylls.annotations.intervals import contains_times, get_bounds
from findsylls.annotations.phones import Sonority
from findsylls.evaluation.references import Reference
from findsylls.io.tiers import Interval
from findsylls.model.serialization import load_stage
from findsylls.tagger import CTCTranscriber
from findsylls.training.corpus import Example
from findsylls.training.crops import Crops
from recipes.common import styles
from recipes.common.corpus import is_held_out
from recipes.common.losses import LetterLoss
from recipes.common.psola import Psola
from recipes.common.transcripts import ALPHABET, Transcripts


def make_pulse_train(pitch, size):
    phases = 2 * np.pi * pitch * np.arange(size) / 16_000 * np.arange(1, 9)[:, None]
    return np.cos(phases).mean(0)


@pytest.fixture(scope="module")
def example():
    """Syllables "tan", in which only the vowel is loud, so that the level shows where the nuclei must lie."""
    phones, time = [], 0.3
    for label, seconds in [("t", 0.06), ("a", 0.14), ("n", 0.07)] * 3 + [("t", 0.06), ("a", 0.08), ("n", 0.07)]:
        phones.append(Interval(time, time := round(time + seconds, 3), label))
    times = np.arange(round((time + 0.3) * 16_000)) / 16_000
    gains = sum(gain * contains_times(get_bounds(phones[k::3]), times) for k, gain in ((1, 1.0), (2, 0.05)))
    audio = gains * make_pulse_train(140, len(times)) + 1e-3 * np.random.default_rng(0).normal(size=len(times))
    syllables = [Interval(onset.start, coda.end, "tan") for onset, coda in zip(phones[::3], phones[2::3], strict=True)]
    classes = [Sonority.STOP, Sonority.NUCLEUS, Sonority.NASAL] * 4
    return Example(torch.tensor(audio).float(), Reference(0.0, times[-1], syllables, phones[1::3], phones, classes))


@pytest.mark.parametrize(
    "derive",
    [
        styles.trim_silence,
        styles.insert_pauses,
        styles.raise_pitch,
        styles.isolate_syllables,
        styles.make_citation_form,
        styles.sustain_vowel,
        styles.repeat_syllables,
    ],
)
def test_derived_audio_and_labels_stay_aligned(derive, example):
    for seed in range(5):
        waveform, reference = derive(example, np.random.default_rng(seed))
        energy, times = waveform.numpy() ** 2, np.arange(len(waveform)) / 16_000
        assert energy[contains_times(get_bounds(reference.nuclei), times)].sum() > 0.9 * energy.sum()
        assert len(reference.syllables) == len(reference.nuclei) and reference.end == len(waveform) / 16_000
        for syllable, vowel in zip(reference.syllables, reference.nuclei, strict=True):
            assert syllable.start <= vowel.start < vowel.end <= syllable.end <= reference.end + 1e-4
            assert energy[(vowel.start < times) & (times < vowel.end)].mean() > 0.2 * energy.mean()


def test_a_syllabic_nasal_replaces_a_short_vowel(example):
    waveform, reference = styles.make_syllabic_nasal(example, np.random.default_rng(0))
    nasal = reference.nuclei[-1]
    assert nasal.label == "n" and [phone.label for phone in reference.phones[-2:]] == ["t", "n"]
    assert waveform[round(nasal.start * 16_000) :].abs().max() < 0.2


@pytest.mark.parametrize("pitch", [90, 450])
def test_psola_gives_the_requested_pitch(pitch):
    audio = Psola(make_pulse_train(140, 8000)).synthesize(
        np.linspace(1000, 7000, 16_000), np.full(16_000, pitch), 0.0, np.random.default_rng(0)
    )
    correlation = np.correlate(audio[4000:8000], audio[4000:7700])
    period = 16_000 / pitch
    assert abs(20 + correlation[20 : int(1.5 * period)].argmax() - period) <= 1


def test_the_letter_loss_equals_a_sum_over_all_paths():
    """Two syllables of three and two frames; the last frame has no labels."""
    letters = torch.tensor([[ALPHABET.index(letter) for letter in word.ljust(10, "\0")] for word in ("pa", "i")])
    transcriber, values = CTCTranscriber(3), torch.randn(6, 3)
    loss = LetterLoss(transcriber, Transcripts(torch.tensor([[0, 12], [12, 20]]), letters), penalty=2.0)
    rows, tracks = torch.tensor([[*range(0, 20, 2), -1, -1]]), torch.ones(1, 12, 11)
    tracks[:, 10:] = torch.nan
    actual = loss(make_frames([values.numpy()]), Crops(None, torch.tensor([12]), tracks, rows))

    scores, paths = transcriber.linear(values).log_softmax(1), []
    for path in itertools.product("\0pai", repeat=5):
        if "".join(letter for letter, _ in itertools.groupby(path)).replace("\0", "") == "pai":
            misplaced = sum(letter not in ("\0pa" if frame < 3 else "\0i") for frame, letter in enumerate(path))
            paths.append(scores[range(5), list(map(ALPHABET.index, path))].sum() - 2.0 * misplaced)
    expected = -torch.stack(paths).logsumexp(0) / 6
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, transcriber.linear.weight) for value in (actual, expected)))


@pytest.fixture
def run_recipe(shared, tmp_path, monkeypatch):
    """Runs a recipe in this process, on a corpus of a few recordings."""
    source = shared / "corpus"
    for name in ("it-commonvoice", "en-learners"):
        directory, paths = tmp_path / "corpus" / "train" / name, sorted((source / "train" / name).glob("*.opus"))
        directory.mkdir(parents=True)
        shutil.copy(source / "train" / name / "vowels.txt", directory)
        for path in [*paths[:8], *list(filter(is_held_out, paths))[:2]]:
            shutil.copy(path, directory)
            shutil.copy(path.with_suffix(".TextGrid"), directory)
    (tmp_path / "corpus" / "unlabelled" / "en-learners").mkdir(parents=True)
    for path in sorted(source.glob("unlabelled/en-learners/*.opus"))[:3]:
        shutil.copy(path, tmp_path / "corpus" / "unlabelled" / "en-learners")
    for kind, number in itertools.product(("music", "human", "other"), range(2)):
        (directory := tmp_path / "sounds" / "train" / kind).mkdir(parents=True, exist_ok=True)
        soundfile.write(directory / f"{number}.wav", load_audio(min(source.glob("noise/rain/*"))).numpy(), 16_000)
    monkeypatch.chdir(tmp_path)

    def run(name, *options, steps=2, settings=()):
        arguments = f"corpus --aligned aligned --sounds sounds --cache cache --device cpu --out {name}".split()
        settings = [f"training.steps={steps}", "training.batch_spectra=160", *settings]
        monkeypatch.setattr(sys, "argv", [name, *arguments, *options, "--set", *settings])
        runpy.run_module(f"recipes.{name}.train", run_name="__main__")

    precision = torch.get_float32_matmul_precision()
    yield run
    torch.set_float32_matmul_precision(precision)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*found in sys.modules")
def test_the_whole_chain_runs_and_resumes(run_recipe, tiny, speech, tmp_path, capsys):
    encoder = [f"encoder.source='{tiny['whisper'][0]}'", "encoder.layers=[1, 2]"]
    run_recipe("teacher", settings=encoder)
    run_recipe("tagger_large", "--teacher", "teacher/model", settings=[*encoder, "search.threshold=[0.01]"])
    run_recipe("units_v2", "--teacher", "tagger_large/model", settings=["loss.unit_count=5"])
    stages = {role: load_stage(tmp_path / "units_v2" / "model" / role) for role in ("pooler", "codebook")}
    model = Syllabifier.from_pretrained("tagger_large/model").replace(**stages)
    output = model(speech)
    assert model.codebook.size == 5 and all(model.decode_units(output.units[0])) and all(output.ipa[0])
    assert output.counts > 0 and model.frontend.adapters[0].up.weight.any()

    run_recipe("tagger", "--teacher", "teacher/model")
    shutil.move("tagger/trained", "after-two-steps")
    capsys.readouterr()
    run_recipe("tagger", "--teacher", "teacher/model", steps=4)
    log = capsys.readouterr().out
    assert "step 3 of 4" in log and "step 1 of 4" not in log
    before, after = (Syllabifier.from_pretrained(name).frontend for name in ("after-two-steps", "tagger/model"))
    assert 0 < (before.inlet.weight - after.inlet.weight).abs().max() < 0.01
