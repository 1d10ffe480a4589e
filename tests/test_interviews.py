"""Segmenting within a transcription, correcting the result, measuring by speaker, and plotting."""

import re
import shutil

import numpy as np
import pytest
import soundfile
from conftest import SAMPLE
from helpers import make_consecutive_intervals, read_rows, write_textgrid
from matplotlib.collections import PathCollection
from pympi.Elan import Eaf

from findsylls import Syllabifier, evaluate, rates, syllabify
from findsylls.annotations.tier_selection import get_speech_intervals
from findsylls.annotations.within import constrain_to_words
from findsylls.evaluation.references import AnnotationOptions, read_reference
from findsylls.io.annotation import read_tiers
from findsylls.io.results import Result
from findsylls.io.tiers import Interval
from findsylls.plot import plot_file

TURNS = {
    "Ana - turns": [(0.1, 1.5, 'she said "so"'), (7.0, 9.0, "and so on")],
    "Bo - turns": [(2.0, 6.5, "he said this")],
}


@pytest.fixture
def interview(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_textgrid(tmp_path / "in" / "a.TextGrid", 12.0, **TURNS, notes=[(3.0, "=cough")])
    shutil.copy(SAMPLE, tmp_path / "in" / "a.flac")
    return tmp_path / "in"


def read_tiers_by_name(path):
    return {tier.name: tier for tier in read_tiers(path)}


def test_each_speaker_gets_tiers_in_annotation_copy(cli, interview, praat, tmp_path):
    original = (interview / "a.TextGrid").read_bytes()
    assert cli("segment", "in", "--within", "* - turns", "--out", "in")[0] == 0
    assert (interview / "a.TextGrid").read_bytes() == original
    tiers = read_tiers_by_name(interview / "a.findsylls.TextGrid")
    assert list(tiers)[3:] == [
        f"{speaker} - {level}" for speaker in ("Ana", "Bo") for level in ("syllables", "nuclei", "vowels")
    ]
    assert all(
        get_speech_intervals(tiers[name]) == get_speech_intervals(tier)
        for name, tier in read_tiers_by_name(interview / "a.TextGrid").items()
    )
    for speaker in ("Ana", "Bo"):
        turns, syllables = TURNS[f"{speaker} - turns"], get_speech_intervals(tiers[f"{speaker} - syllables"])
        assert len(syllables) > 10 and all(
            any(turn[0] <= start < end <= turn[1] for turn in turns) for start, end, _ in syllables
        )
    (tmp_path / "count.praat").write_text(
        'Read from file: "in/a.findsylls.TextGrid"\nn = Get number of tiers\nwriteInfo: n'
    )
    assert praat("count.praat").strip() == "9"


def test_missing_tier_or_annotation_fails_only_its_file(cli, interview):
    shutil.copy(SAMPLE, interview / "b.flac")
    status, out, err = cli("segment", "in", "--within", "Bo - turns")
    assert status == 1 and "b.flac: no annotation file" in err and "in/a.flac" in out
    assert "the tiers are 'Ana - turns'" in cli("segment", "in/a.flac", "--within", "words")[2]


def test_each_word_is_tiled_by_at_least_one_syllable():
    times = np.array([[0.02, 0.1, 0.21], [0.21, 0.3, 0.43], [0.7, 0.8, 0.9], [1.4, 1.5, 1.6]])
    words = [Interval(0.0, 0.4, "tiger"), Interval(0.4, 0.5, "a"), Interval(0.6, 1.0, "cat")]
    result = constrain_to_words(Result("a", 2.0, times, vowels=times[:, 1:]), words)
    assert result.labels.tolist() == ["tiger 1/2", "tiger 2/2", "a 1/1", "cat 1/1"]
    np.testing.assert_allclose(result.times, [[0, 0.1, 0.21], [0.21, 0.3, 0.4], [0.4, 0.45, 0.5], [0.6, 0.8, 1.0]])
    np.testing.assert_allclose(result.vowels, [[0.1, 0.21], [0.3, 0.4], [0.435, 0.465], [0.8, 0.9]])


def test_vowel_across_word_boundary_gives_syllable_in_each_word():
    times = np.array([[0.0, 0.12, 0.3], [0.3, 0.4, 0.5]])
    words = [Interval(0.0, 0.18, "la"), Interval(0.18, 0.5, "una")]
    result = constrain_to_words(Result("a", 1.0, times, vowels=np.array([[0.06, 0.26], [0.36, 0.48]])), words)
    assert result.labels.tolist() == ["la 1/1", "una 1/2", "una 2/2"]
    np.testing.assert_allclose(result.times, [[0, 0.12, 0.18], [0.18, 0.22, 0.3], [0.3, 0.4, 0.5]])
    np.testing.assert_allclose(result.vowels, [[0.06, 0.18], [0.18, 0.26], [0.36, 0.48]])


def test_output_tiers_become_reference_only_after_edit(shared, tagger, tmp_path):
    shutil.copytree(shared / "inputs" / "annotations" / "clean", directory := tmp_path / "in")
    expected = evaluate(directory, tagger).to_dict()["span"]
    (copy,) = syllabify(directory, tagger, within="words").save(directory)
    assert evaluate(directory, tagger).to_dict()["span"] == expected
    edge = get_speech_intervals(read_tiers_by_name(copy)["syllables (findsylls)"])[1].end
    copy.write_text(copy.read_text().replace(f"= {edge} ", f"= {round(edge - 0.01, 2)} "))
    assert evaluate(directory, tagger).to_dict()["tiers"][0]["names"][0] == "syllables (findsylls)"


def test_unedited_flag_survives_praat_round_trip(interview, praat, tagger, tmp_path):
    (annotation,) = syllabify(interview, tagger).save("out")
    (tmp_path / "save.praat").write_text('Read from file: "out/a.TextGrid"\nSave as binary file: "out/a.TextGrid"')
    praat("save.praat")
    assert [tier.unedited for tier in read_tiers(annotation)] == [True] * 3


def test_each_channel_is_a_speaker(cli, speech, tmp_path):
    first, second = np.r_[speech, 0 * speech], np.r_[0 * speech, speech]
    soundfile.write(tmp_path / "a.wav", np.c_[first + second / 100, second + first / 100], 16_000)
    assert cli("segment", tmp_path / "a.wav", "--each-channel", "--out", tmp_path)[0] == 0
    tiers = read_tiers_by_name(tmp_path / "a.TextGrid")
    counts = [len(get_speech_intervals(tiers[f"channel {number} - syllables"])) for number in (1, 2)]
    assert counts == pytest.approx([56, 56], abs=2)
    assert rates(tmp_path / "a.wav", channel="each").to_pandas().syllables.tolist() == counts


def test_syllable_tier_is_measured_without_model(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Syllabifier, "forward", lambda *_: pytest.fail("a model ran"))
    tiers = {
        "A - syllables": [(0.0, 0.2, "a"), (0.2, 0.6, "b"), (1.0, 1.2, "c"), (3.0, 3.2, "d")],
        "A - vowels": [(0.1, 0.2, "1"), (0.3, 0.6, "2"), (1.1, 1.2, "3"), (3.1, 3.2, "4")],
        "B - syllables": [(2.0, 2.5, "e")],
    }
    write_textgrid(tmp_path / "a.TextGrid", **tiers)
    assert cli("rate", tmp_path, "--syllable-tier", "*syllables", "--out", tmp_path / "a.csv")[0] == 0
    first, second = read_rows(tmp_path / "a.csv")
    # The time from 1.2 to 3.0 s is B's turn, not a pause of A.
    expected = {
        "speaker": "A",
        "syllables": "4",
        "pauses": "1",
        "pause_time": "0.4",
        "articulation_rate": "4.0",
        "percent_v": "60.0",
    }
    assert first.items() >= expected.items() and (second["speaker"], second["percent_v"]) == ("B", "")


def test_rows_for_intervals_and_for_speakers(interview):
    intervals, speakers = (rates(interview, tier="*turns", by_speaker=pooled).to_pandas() for pooled in (False, True))
    assert intervals.speaker.tolist() == ["Ana", "Ana", "Bo"] and speakers.speaker.tolist() == ["Ana", "Bo"]
    assert speakers.syllables.tolist() == intervals.groupby("speaker").syllables.sum().tolist()
    assert speakers.speech_rate[0] == pytest.approx(speakers.syllables[0] / 3.4, abs=1e-3)
    write_textgrid(interview / "a.TextGrid", speakers=[(0.1, 1.5, "Ana"), (2.0, 6.5, "Bo"), (7.0, 9.0, "Ana")])
    assert rates(interview, tier="speakers", by_speaker=True).to_pandas().equals(speakers)


def test_elan_files_are_read_and_written(cli, interview, tmp_path):
    expected = rates(interview, tier="*turns")
    document = Eaf()
    document.add_linguistic_type("gloss", "Symbolic_Association", False)
    for name, turns in TURNS.items():
        document.add_tier(name)
        for start, end, label in turns:
            document.add_annotation(name, round(1000 * start), round(1000 * end), label)
    document.add_tier("translation", "gloss", "Bo - turns")
    document.add_ref_annotation("translation", "Bo - turns", 3000, "il a dit ça")
    document.to_file(str(interview / "a.eaf"))
    (interview / "a.TextGrid").unlink()
    assert rates(interview, tier="*turns") == expected

    assert cli("segment", "in", "--within", "*turns", "--elan", "--out", "out")[0] == 0
    written = Eaf(str(tmp_path / "out" / "a.eaf"))
    assert written.get_annotation_data_for_tier("translation") == [(2000, 6500, "il a dit ça", "he said this")]
    assert read_tiers_by_name(tmp_path / "out" / "a.eaf")["Bo - syllables"].unedited
    measured = rates("out", annotation_options=AnnotationOptions(syllable_tier="Bo - syllables")).to_pandas()
    assert measured.syllables.tolist() == expected.to_pandas().syllables.tolist()[2:]
    assert len(read_reference(tmp_path / "out" / "a.eaf").syllables) == expected.to_pandas().syllables.sum()
    (interview / "a.eaf").write_text("<not elan")
    assert "a.eaf: not a valid ELAN file" in cli("rate", "in", "--tier", "*turns")[2]


def test_error_tier_has_audit_times(shared, tagger, tmp_path):
    report = evaluate(shared / "inputs" / "annotations" / "clean", tagger, audit=True, error_tiers=tmp_path).to_dict()
    expected = sum(report[level][kind] for level in ("nucleus", "boundary") for kind in ("insertions", "deletions"))
    points = read_tiers_by_name(tmp_path / "a.errors.TextGrid")["errors"].intervals
    assert [point.start for point in points] == [error["time"] for error in report["error_times"]]
    assert len(points) == expected and all(
        re.match("(missed|inserted) (nucleus|boundary)", point.label) for point in points
    )


def test_plot_labels_do_not_overlap(interview, tagger):
    write_textgrid(
        interview / "a.TextGrid",
        words=make_consecutive_intervals(["a", "$unfortunately$"] * 30, 0.15),
        syllables=make_consecutive_intervals(["S T R EH NG TH"] * 90),
    )
    for end in (1.0, 4.0, 10.0):
        figure = plot_file(interview / "a.flac", model=tagger, end=end)
        figure.draw_without_rendering()
        assert [axis.get_ylabel() for axis in figure.axes[-2:]] == ["reference", "words"] and figure.axes[-1].texts
        for axis in figure.axes[-2:]:
            boxes = [text.get_window_extent() for text in axis.texts]
            assert all(left.x1 <= right.x0 for left, right in zip(boxes, boxes[1:], strict=False))


def test_plot_decodes_only_needed_interval(speech, tagger, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.r_[np.nan, speech.repeat(16), np.nan], 16_000, subtype="FLOAT")
    assert plot_file(tmp_path / "a.wav", model=tagger, start=100).axes[0].get_xlim() == (100, 110)


@pytest.mark.parametrize("preset", ["tagger", "paper-mermelstein"])
def test_plot_shows_same_nuclei_as_syllabify(preset, speech, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.r_[speech, speech.repeat(6) / 4], 16_000)  # the loudest part is far away
    (result,) = syllabify(tmp_path / "a.wav", preset)
    axis = plot_file(tmp_path / "a.wav", model=preset, start=70, end=75).axes[-1]
    (markers,) = (collection for collection in axis.collections if isinstance(collection, PathCollection))
    actual, expected = (
        times[(times > 70) & (times < 75)] for times in (markers.get_offsets()[:, 0], result.times[:, 1])
    )
    assert len(expected) > 5
    np.testing.assert_allclose(actual, expected, atol=2e-4)
