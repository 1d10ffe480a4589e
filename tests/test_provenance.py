"""Outputs count as ours only while they are unchanged, and corrections are never lost."""

import math
import random
import re
import shutil
from pathlib import Path

import pytest
from conftest import SAMPLE
from helpers import write_textgrid

from findsylls import InputError, evaluate, rates, syllabify
from findsylls.annotations.pairing import find_annotations
from findsylls.evaluation.references import AnnotationOptions, read_reference
from findsylls.io.annotation import read_tiers, write_tiers
from findsylls.io.outputs import write_output_file
from findsylls.io.textgrid import serialize_textgrid
from findsylls.io.tiers import Interval, Tier

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(autouse=True)
def _copy_sample_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLE, "a.flac")


def replace_label(path, old, new):
    """Change the first label `old`, which is on the syllable tier, and no other byte."""
    path.write_text(re.sub(f'(text = "|VALUE>){old}(?=["<])', rf"\g<1>{new}", path.read_text(), count=1))


def write_output(offset=0.0, suffix=".TextGrid"):
    spans = [(offset + index, offset + index + 0.5) for index in range(8)]
    levels = {
        "syllables": [Interval(start, end, "s") for start, end in spans],
        "nuclei": [Interval(start + 0.25, start + 0.25, "n") for start, _ in spans],
        "vowels": [Interval(start + 0.125, end, "v") for start, end in spans],
        "ipa": [Interval(start, end, "pa") for start, end in spans[1:]],
    }
    tiers = [Tier(name, name == "nuclei", 0.0, offset + 9, entries, True) for name, entries in levels.items()]
    return write_tiers(Path(f"a{suffix}"), tiers, Path("a.flac"))


def save_like_editor(path, tiers):
    path.write_bytes(serialize_textgrid([tier._replace(unedited=False) for tier in tiers]))
    return read_tiers(path)


@pytest.mark.parametrize(
    "arguments",
    [
        ("segment", "--out", "o.csv"),
        ("segment", "--out", "o.jsonl"),
        ("rate", "--out", "o.csv"),
        ("plot", "--out", "o.svg"),
    ],
)
def test_only_unchanged_output_is_replaced(arguments, cli):
    path = Path(arguments[-1])
    assert [cli(*arguments, "a.flac", "--preset", preset)[0] for preset in ("sbs", "tagger")] == [0, 0]
    path.write_bytes(corrected := path.read_bytes().replace(b"1", b"2", 1))
    status, _, err = cli(*arguments, "a.flac")
    assert status == 1 and "not an unchanged output" in err and path.read_bytes() == corrected


def test_output_of_another_command_or_an_older_release_is_kept(cli):
    assert cli("rate", "a.flac", "--out", "rates.csv")[0] == 0
    shutil.copy(RELEASED / "0.2.0" / "outputs" / "a.csv", "old.csv")
    for path in map(Path, ("rates.csv", "old.csv")):
        expected = path.read_bytes()
        assert cli("segment", "a.flac", "--out", path)[0] == 1 and path.read_bytes() == expected


def test_correction_saved_during_a_job_is_kept():
    with pytest.raises(InputError, match="not an unchanged"), write_output_file(Path("o.csv"), "rates") as temporary:
        temporary.write_text("output")
        Path("o.csv").write_text("correction")
    assert Path("o.csv").read_text() == "correction"


@pytest.mark.parametrize("name", ["output.TextGrid", "0.2.0/outputs/a.TextGrid", "0.2.0/outputs/a.eaf"])
def test_annotations_of_older_releases_are_recognized(name):
    path = Path(shutil.copy(RELEASED / name, "."))
    assert all(tier.unedited for tier in read_tiers(path))
    replace_label(path, "2", "x")
    syllables = read_tiers(path)[0]
    assert not syllables.unedited and syllables.edited_until in (None, math.inf)  # all of it counts, as it did then


@pytest.mark.parametrize("offset", [0.0, 36_000.0])
def test_every_tier_is_unedited_after_praat_saves_it(offset, praat):
    path = write_output(offset)
    Path("save.praat").write_text('Read from file: "a.TextGrid"\nSave as short text file: "a.TextGrid"')
    praat("save.praat")
    assert [tier.unedited for tier in read_tiers(path)] == [True] * 4


@pytest.mark.parametrize("seed", range(30))
def test_any_edit_is_detected_and_located(seed):
    generator, path = random.Random(seed), write_output()
    tiers, level, index = read_tiers(path), generator.randrange(4), generator.randrange(1, 5)
    intervals = tiers[level].intervals
    (position,) = (position for position, entry in enumerate(intervals) if entry.label and int(entry.start) == index)
    start, end, label = intervals[position]
    edits = [[], [Interval(start, end, "x")], [Interval(start + 0.01, end + 0.01, label)]]
    intervals[position : position + 1] = generator.choice(edits)
    tiers[level].intervals[:] = [interval for interval in intervals if interval.label]
    edited = save_like_editor(path, tiers)
    assert [tier.unedited for tier in edited] == [level >= 2] * 2 + [level < 2] * 2
    assert level >= 2 or index <= edited[0].edited_until <= index + 1.5


def test_removing_or_reordering_tiers_does_not_make_syllables_a_reference():
    syllables, nuclei, *_ = read_tiers(path := write_output())
    assert [tier.unedited for tier in save_like_editor(path, [nuclei, syllables])] == [True, True]


@pytest.mark.parametrize("elan", [False, True])
def test_output_is_a_reference_up_to_its_last_edit(elan, cli, tagger):
    (path,) = syllabify("a.flac", tagger).save(".", elan=elan)
    replace_label(path, "3", "x")
    replace_label(path, "10", "y")
    report = evaluate(".", tagger, resamples=0)
    assert [syllable.label for syllable in report.references[0].syllables][-2:] == ["9", "y"]
    assert "only up to its last edit" in cli("evaluate", ".")[2]
    assert "only up to its last edit" in cli("plot", "a.flac", "--end", 1)[2]
    options = AnnotationOptions(reviewed=True)
    assert len(evaluate(".", tagger, annotation_options=options, resamples=0).references[0].syllables) == 56
    status, _, err = cli("evaluate", ".", "--reviewed")
    assert status == 0 and "last edit" not in err
    measured = rates("a.flac", annotation_options=AnnotationOptions(syllable_tier="syllables"))
    assert measured.to_pandas().syllables.tolist() == [56]


@pytest.mark.parametrize(("corrected", "other"), [(".eaf", ".TextGrid"), (".TextGrid", ".eaf")])
@pytest.mark.parametrize("is_other_an_output", [True, False])
def test_corrected_version_is_used_in_any_format(corrected, other, is_other_an_output, tagger):
    replace_label(path := write_output(suffix=corrected), "s", "x")
    if is_other_an_output:
        write_output(suffix=other)
    else:
        write_tiers(Path(f"a{other}"), [Tier("turns", False, 0.0, 9.0, [Interval(0.0, 9.0, "a b")])], Path("a.flac"))
    assert find_annotations([Path("a.flac")], None, corrected=True) == {Path("a.flac"): path}
    assert evaluate(".", tagger, resamples=0).files == [path]


def test_transcription_is_preferred_to_unedited_output(tagger):
    transcript = write_textgrid(Path("source/a.TextGrid"), turns=[(0.0, 3.0, "a b")])
    write_tiers(Path("a.eaf"), read_tiers(transcript), Path("a.flac"))
    write_output()
    (result,) = syllabify("a.flac", tagger, within="turns")
    assert 2.5 < result.times.max() <= 3.0


@pytest.mark.parametrize("path", [".", "a.flac"])
@pytest.mark.parametrize("is_corrected", [False, True])
def test_each_tier_is_read_from_a_version_that_has_it(path, is_corrected):
    write_textgrid(Path("a.TextGrid"), 9.0, utterances=[(0.0, 3.0, "a b"), (3.0, 8.0, "c d")])
    output = write_output(suffix=".eaf")
    if is_corrected:
        replace_label(output, "s", "x")
    if path == ".":
        Path("a.flac").unlink()
    table = rates(path, tier="utterances", annotation_options=AnnotationOptions(syllable_tier="syllables"))
    assert table.to_pandas().syllables.tolist() == [3, 5]


def test_ignored_corrections_are_reported(tagger, caplog):
    original = write_textgrid(Path("a.TextGrid"), 9.0, utterances=[(0.0, 3.0, "a b")])
    (copy,) = syllabify("a.flac", tagger, within="utterances").save(".")
    replace_label(copy, "a b", "a c")
    assert find_annotations([Path("a.flac")], None, corrected=True) == {Path("a.flac"): original}
    assert "tier 'utterances' differs" in caplog.text
    replace_label(copy, "1", "x")
    replace_label(write_output(suffix=".eaf"), "s", "x")
    find_annotations([Path("a.flac")], None, corrected=True)
    assert "which also has corrections" in caplog.text


def test_output_without_its_checksums_is_reported(tagger):
    (path,) = syllabify("a.flac", tagger).save(".")
    save_like_editor(path, read_tiers(path)[:1])
    assert "have no checksums" in evaluate(".", tagger, resamples=0).references[0].warnings[0]


@pytest.mark.parametrize("elan", [False, True])
def test_unedited_speaker_of_corrected_output_is_no_pause(elan, tagger):
    write_textgrid(Path("a.TextGrid"), speakers=[(0.1, 4.0, "A"), (4.3, 9.0, "B"), (9.0, 12.6, "A")])
    (path,) = syllabify("a.flac", tagger, within="speakers").save("out", elan=elan)
    replace_label(path, "25", "x")  # in the second turn of A
    for name in (None, "A - syllables", "B - syllables"):
        options = AnnotationOptions(syllable_tier=name)
        report = evaluate("a.flac", tagger, annotations="out", annotation_options=options, resamples=0)
        assert report.to_dict()["boundary"]["precision"] > 0.9 and 8 < report.references[0].syllables[-1].end < 12


def test_output_beside_its_transcription_is_unedited_or_reviewed(tagger):
    write_textgrid(Path("a.TextGrid"), utterances=[(0.1, 4.0, "some words")])
    (path,) = syllabify("a.flac", tagger, within="utterances").save(".")
    for reviewed in (False, True):
        report = evaluate(".", tagger, annotation_options=AnnotationOptions(reviewed=reviewed), resamples=0)
        assert report.files == [path] and not report.errors and report.corpus.all_unedited != reviewed


def test_shortened_syllable_is_an_error_even_if_it_is_the_last_edit(tagger):
    (path,) = syllabify("a.flac", tagger).save(".")
    tiers = read_tiers(path)
    (index,) = (index for index, interval in enumerate(tiers[0].intervals) if interval.label == "5")
    tiers[0].intervals[index] = tiers[0].intervals[index]._replace(end=tiers[0].intervals[index].end - 0.08)
    save_like_editor(path, tiers)
    scores = evaluate(".", tagger, resamples=0).to_dict()["span"]
    assert (scores["hits"], scores["substitutions"]) == (4, 1)


def test_edit_of_a_speakers_last_syllable_does_not_review_later_turns(tagger):
    write_textgrid(Path("a.TextGrid"), speakers=[(0.1, 1.2, "A"), (1.2, 12.6, "B")])
    (path,) = syllabify("a.flac", tagger, within="speakers").save("out")
    tiers = read_tiers(path)
    index = max(index for index, interval in enumerate(tiers[1].intervals) if interval.label)
    tiers[1].intervals[index] = tiers[1].intervals[index]._replace(label="x")
    save_like_editor(path, tiers)
    assert 1 < read_reference(path).end < 2


def test_corrected_output_of_older_release_is_reported_as_used_in_full():
    path = Path(shutil.copy(next((RELEASED / "0.2.0").rglob("*.TextGrid")), "old.TextGrid"))
    replace_label(path, "2", "x")
    assert any("used in full" in warning for warning in read_reference(path).warnings)
