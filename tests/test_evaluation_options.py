"""Speakers for unit scores, confidence intervals, and options of `evaluate` that cannot apply."""

import numpy as np
import pytest
import soundfile
from helpers import get_times, write_textgrid

from findsylls import Syllabifier, evaluate, syllabify
from findsylls.evaluation.references import AnnotationOptions
from findsylls.io.tables import read_predictions


@pytest.fixture(scope="module")
def model():
    return Syllabifier.from_preset(pooler="mean")


@pytest.fixture
def syllables(speech, tagger, tmp_path, monkeypatch):
    """Two copies of a recording, in which each syllable has a label of its own."""
    monkeypatch.chdir(tmp_path)
    times = get_times(tagger(speech[:48_000])).round(3).tolist()
    intervals = [(start, end, f"s{index}") for index, (start, _, end) in enumerate(times)]
    for name in ("ana_1", "bo_1"):
        soundfile.write(f"{name}.wav", speech[:48_000], 16_000)
        write_textgrid(tmp_path / f"{name}.TextGrid", 3.0, syllables=intervals, words=[(0.1, 3.0, "a")])
    return intervals


def get_nearest_neighbour(source, model, speakers=None):
    report = evaluate(source, model, annotation_options=AnnotationOptions(speakers=speakers), resamples=0)
    score = report.to_dict()["units"]["nearest_neighbour"]
    assert (score is None) == any("scores across speakers are left out" in warning for warning in report.warnings)
    return score


@pytest.mark.parametrize(("speakers", "expected"), [(None, None), ("prefix", 1), ("file", 1), ("directory", None)])
def test_speakers_come_from_paths_only_on_request(speakers, expected, model, syllables):
    assert get_nearest_neighbour(".", model, speakers) == expected


def test_speakers_come_from_a_column(model, syllables, tmp_path):
    (tmp_path / "list.csv").write_text("file,speaker,site\nana_1.wav,7,x\nbo_1.wav,8,x\n")
    assert get_nearest_neighbour("list.csv", model) == 1 and get_nearest_neighbour("list.csv", model, "site") is None


def test_speakers_come_from_tiers_of_one_file(model, speech, syllables, tmp_path):
    soundfile.write("both.wav", np.tile(speech[:48_000], 2), 16_000)
    shifted = [(start + 3, end + 3, label) for start, end, label in syllables]
    write_textgrid(tmp_path / "both.TextGrid", 6.0, **{"Ana - syllables": syllables, "Bo - syllables": shifted})
    assert get_nearest_neighbour("both.wav", model) > 0.8


def test_one_file_has_no_confidence_interval(cli, syllables, tagger):
    assert evaluate("ana_1.wav", tagger).to_dict()["span"]["f1_interval"] is None
    status, out, err = cli("evaluate", "ana_1.wav", "--preset", "tagger", "--preset", "sbs")
    assert status == 0 and "interval" not in out and "no confidence interval" in err
    assert "95% interval" in cli("evaluate", ".")[1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--predictions p.csv --pooler mean", "--pooler with only --predictions"),
        ("--predictions p.csv --channel 1", "--channel with only --predictions"),
        ("--predictions p.csv --vowels a", "no annotation has a phone tier"),
        ("--regions", "no annotation has both syllables and nuclei"),
        ("--word-tier words", "--word-tier without --words"),
        ("--words --syllable-tier syllables", "--syllable-tier with --words"),
        ("--speakers prefix", "without a model that has embeddings or units"),
        ("--speakers name", "neither a column of the input"),
    ],
)
def test_inapplicable_option_is_an_error(options, expected, cli, syllables, tagger):
    syllabify(".", tagger).save("p.csv")
    status, _, err = cli("evaluate", ".", *options.split())
    assert status == 1 and expected in err


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("plot ana_1.wav --syllable-tier missing", "no tier matches 'missing'"),
        ("plot unannotated.wav --syllable-tier syllables", "tier options need an annotation"),
        ("finetune . --out model --vowels a", "no annotation has a phone tier"),
        ("segment . --within words --annotations missing", "--annotations missing: no such file"),
    ],
)
def test_annotation_option_is_not_ignored_by_other_commands(command, expected, cli, speech, syllables):
    soundfile.write("unannotated.wav", speech[:16_000], 16_000)
    status, _, err = cli(*command.split())
    assert status == 1 and expected in err


def test_total_rows_of_predictions_are_no_recordings(tmp_path):
    (path := tmp_path / "p.csv").write_text("file,start,end\ntotal.wav,1,2\ntotal.wav Total,1,2\nTotal,,1\n")
    assert [result.file for result in read_predictions(path)] == ["total.wav"]
