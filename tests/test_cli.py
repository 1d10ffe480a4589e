"""segment, evaluate, rate, plot, finetune, export and presets, as a user calls them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from conftest import SAMPLE
from helpers import add_codebook, build_tiny_large_tagger, compute_agreement, get_times, read_rows, write_textgrid

from findsylls import InputError, Syllabifier, evaluate, finetune, rates, syllabify
from findsylls.io.tables import read_predictions
from findsylls.io.textgrid import read_textgrid
from findsylls.presets import PRESETS

NAMES = ["a/s1", "b/s1", "сказка", "故事", '=sum, "x"\ny', "take [1]"]


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def corpus(tmp_path, speech, tagger):
    """Different excerpts with special characters in their names, each annotated with the tagger's own syllables."""
    for index, name in enumerate(NAMES):
        path = tmp_path / "corpus" / f"{name}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        clip = speech[28_000 * index :][: 40_000 + 999 * index]
        soundfile.write(path, clip, 16_000)
        times = get_times(tagger(clip)).round(4).clip(max=len(clip) / 16_000).tolist()
        syllables = [(start, end, f"=s{index}") for index, (start, _, end) in enumerate(times)]
        phones = [(nucleus - 0.005, nucleus + 0.005, "a") for _, nucleus, _ in times]
        write_textgrid(path.with_suffix(".TextGrid"), len(clip) / 16_000, syllables=syllables, phones=phones)
    (tmp_path / "corpus" / "._x.wav").write_bytes(b"resource fork")
    return tmp_path / "corpus"


def get_f1_scores(report):
    return [report[level] and report[level]["f1"] for level in ("nucleus", "boundary", "span")]


def test_csv_jsonl_and_terminal_have_model_times(cli, tagger, speech, tmp_path):
    expected = get_times(tagger(speech))
    assert cli("segment", SAMPLE, "--out", "new/a.csv", "--device", "cpu")[0] == 0
    rows = read_rows(tmp_path / "new" / "a.csv")
    assert list(rows[0]) == ["file", "start", "nucleus", "end", "confidence", "vowel_start", "vowel_end"]
    np.testing.assert_allclose([[float(row[key]) for key in list(row)[1:4]] for row in rows], expected, atol=1e-4)
    cli("segment", SAMPLE, "--out", "a.jsonl", "--device", "cpu")
    np.testing.assert_allclose(json.loads((tmp_path / "a.jsonl").read_text())["end"], expected[:, 2], atol=1e-4)
    assert len(cli("segment", SAMPLE, "--device", "cpu")[1].splitlines()) == 1 + len(expected)


def test_bad_files_do_not_affect_others(cli, corpus, tmp_path, speech):
    (corpus / "broken.wav").write_text("not audio")
    soundfile.write(corpus / "empty.wav", np.zeros(0), 16_000)
    soundfile.write(corpus / "late.wav", np.r_[speech.repeat(8), np.nan], 16_000, subtype="FLOAT")
    status, _, err = cli("segment", "corpus", "missing.wav", "corpus/**/s1.wav", "--out", "a.csv")
    assert status == 1 and all(
        text in err for text in ("broken.wav: not audio", "late.wav: it contains NaN", "missing.wav: no such")
    )
    rows = read_rows(tmp_path / "a.csv")
    assert {row["file"] for row in rows} == {f"corpus/{name}.wav" for name in [*NAMES, "empty"]}
    assert len({tuple(row.values()) for row in rows}) == len(rows)
    before = (tmp_path / "a.csv").read_bytes()
    assert cli("segment", "corpus/broken.wav", "--out", "a.csv")[0] == 1 and (tmp_path / "a.csv").read_bytes() == before


def test_long_file_gives_result_of_one_call(cli, tagger, speech, tmp_path):
    soundfile.write(tmp_path / "long.flac", speech.repeat(8), 16_000)
    cli("segment", "long.flac", "--out", "a.jsonl", "--device", "cpu")
    actual = json.loads((tmp_path / "a.jsonl").read_text())
    np.testing.assert_allclose(actual["nucleus"], get_times(tagger(speech.repeat(8)))[:, 1], atol=2e-4)
    assert actual["duration"] == 8 * len(speech) / 16_000


def test_an_unknown_kind_of_output_is_refused(cli, corpus):
    before = (corpus / "故事.TextGrid").read_bytes()
    for out in ("a.xlsx", corpus / "故事.TextGrid"):
        assert "--out is FILE.csv" in cli("segment", SAMPLE, "--out", out)[2]
    assert (corpus / "故事.TextGrid").read_bytes() == before


def test_each_recording_gets_a_textgrid_that_praat_opens(cli, corpus, tmp_path, praat):
    shutil.copy(SAMPLE, corpus / "a" / "s1.flac")
    soundfile.write(corpus / "empty.wav", np.zeros(0), 16_000)
    assert cli("segment", corpus, "--out", "grids")[0] == 0
    annotations = {
        str(path.relative_to(tmp_path / "grids").with_suffix("")): path
        for path in (tmp_path / "grids").rglob("*.TextGrid")
    }
    assert set(annotations) == {*NAMES[1:], "a/s1.wav", "a/s1.flac", "empty"}
    script = """
        Read from file: "a.TextGrid"
        intervals = Count intervals where: 1, "is not equal to", ""
        points = Get number of points: 2
        writeInfo: intervals, " ", points
    """
    (tmp_path / "count.praat").write_text(script)
    for name, path in annotations.items():
        shutil.copy(path, tmp_path / "a.TextGrid")
        points = len(read_textgrid(path)[1].intervals)
        assert praat("count.praat").split() == [str(points)] * 2 and (points > 0) == (name != "empty")


def test_existing_textgrids_are_not_modified(cli, corpus):
    before = {path: path.read_bytes() for path in corpus.rglob("*.TextGrid")}
    for _ in range(2):
        status, _, err = cli("segment", corpus, "--out", corpus)
        assert status == 0 and "s1.findsylls.TextGrid" in err
    assert all(path.read_bytes() == data for path, data in before.items())
    assert len(list(corpus.rglob("*.TextGrid"))) == 2 * len(NAMES)


def test_evaluate_pairs_each_file_with_its_annotation(cli, corpus, tmp_path):
    shutil.copy(SAMPLE, corpus / "unpaired.flac")
    status, out, err = cli("evaluate", corpus, "--json", "--per-file", "files.csv")
    report = json.loads(out)
    assert status == 0 and get_f1_scores(report) == [1, 1, 1] and report["files"] == len(NAMES)
    assert "unpaired.flac" in err and report["unpaired"] == [str(corpus / "unpaired.flac")]
    assert [row["span_f1"] for row in read_rows(tmp_path / "files.csv")] == ["1.0"] * len(NAMES)

    for annotation in list(corpus.rglob("*.TextGrid")):
        target = tmp_path / "aligned" / annotation.relative_to(corpus).with_stem(annotation.stem + "_aligned")
        target.parent.mkdir(parents=True, exist_ok=True)
        annotation.rename(target)
    for arguments in ([corpus, "--annotations", "aligned"], [tmp_path]):
        report = json.loads(cli("evaluate", *arguments, "--json")[1])
        assert get_f1_scores(report) == [1, 1, 1] and report["files"] == len(NAMES)


def test_evaluate_finds_annotations_of_explicit_files(cli, corpus):
    first, second = sorted(path for path in corpus.rglob("*.wav") if not path.name.startswith("."))[:2]
    for named in ([first, second], [first, second, second.with_suffix(".TextGrid")]):
        report = json.loads(cli("evaluate", *named, "--json")[1])
        assert get_f1_scores(report) == [1, 1, 1] and report["files"] == 2 and not report["unpaired"]


def test_evaluate_compares_and_audits(cli, corpus):
    (corpus / "b" / "s1.TextGrid").write_text("damaged")
    arguments = ["evaluate", corpus, "--preset", "tagger", "--preset", "paper-theta", "--audit"]
    status, out, err = cli(*arguments, "--json")
    first, second = json.loads(out)["systems"]
    assert status == 1 and "s1.TextGrid" in err and second["files"] == len(NAMES) - 1
    low, high = second["span"]["f1_gain_interval"]
    assert low < second["span"]["f1"] - first["span"]["f1"] < high < 0
    assert sum(entry["errors"] for entry in second["audit"]["missed_nuclei"]) == second["nucleus"]["deletions"] > 0
    assert second["mean_of_sets"]["span"]["f1"] == pytest.approx(
        np.mean([s["span"]["f1"] for s in second["sets"].values()])
    )
    assert all(
        text in cli(*arguments)[1] for text in ("mean of sets", "gain over tagger", "worst files", "times real time")
    )


def test_spreadsheet_export_of_predictions_scores_the_same(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(corpus)
    cli("segment", ".", "--preset", "sbs", "--out", "../a.csv")
    monkeypatch.chdir(tmp_path)
    rows = read_rows(tmp_path / "a.csv")
    assert "'" + NAMES[4] + ".wav" in {row["file"] for row in rows}
    lines = [
        [f'"{row["file"].replace(chr(34), 2 * chr(34))}"', *(v.replace(".", ",") for v in list(row.values())[1:])]
        for row in rows
    ]
    text = "\r\n".join(
        ";".join(line) for line in [["Syllables"], ["File", "Start", "Nucleus", "End"], *lines[::-1], [""] * 4]
    )
    (tmp_path / "b.csv").write_bytes(text.encode("utf-8-sig"))
    direct = json.loads(cli("evaluate", corpus, "--preset", "sbs", "--json")[1])
    for name in ("a.csv", "b.csv"):
        report = json.loads(cli("evaluate", corpus, "--predictions", name, "--json")[1])
        assert get_f1_scores(report) == get_f1_scores(direct) and report["files"] == len(NAMES)


@pytest.mark.parametrize(
    "row", ["x.wav,0.1,0.2", "x.wav,0.3,0.2,0.1", "x.wav,0,1,0,2,0,3", ",0.1,0.2,0.3", "x.wav,1,nan,2"]
)
def test_a_bad_prediction_names_its_line(row, cli, corpus, tmp_path):
    (tmp_path / "a.csv").write_text(f"file,start,nucleus,end\n{row}\n")
    status, _, err = cli("evaluate", corpus, "--predictions", "a.csv")
    assert status == 1 and "a.csv, line 2" in err


def test_a_level_without_a_reference_is_not_scored(cli, tmp_path):
    shutil.copy(SAMPLE, tmp_path / "a.flac")
    write_textgrid(tmp_path / "a.TextGrid", syllables=[(0.2, 0.4, "ev")])
    assert json.loads(cli("evaluate", ".", "--json")[1])["nucleus"] is None
    assert cli("evaluate", ".")[0] == 0


def test_rate_by_file_and_by_interval(cli, corpus, tmp_path):
    cli("rate", corpus, "--out", "files.csv")
    assert cli("rate", corpus, "--tier", "syllables", "--out", "intervals.csv")[0] == 0
    files, intervals = read_rows(tmp_path / "files.csv"), read_rows(tmp_path / "intervals.csv")
    assert sum(int(row["syllables"]) for row in files) == len(intervals)
    assert {row["syllables"] for row in intervals} == {"1"} and intervals[0]["label"] == "'=s0"
    assert float(files[0]["speech_rate"]) == pytest.approx(
        int(files[0]["syllables"]) / float(files[0]["end"]), abs=1e-3
    )
    assert "the tiers are 'syllables', 'phones'" in cli("rate", corpus, "--tier", "turns")[2]


@pytest.mark.slow
def test_plot_marks_hits_and_errors(cli, corpus, tmp_path):
    from matplotlib.image import imread

    def has_error_pixels(*arguments):
        assert cli("plot", corpus / "故事.wav", "--out", "a.png", "--start", 0.2, *arguments)[0] == 0
        below_the_legend = imread(tmp_path / "a.png")[100:, :, :3]
        return (np.abs(below_the_legend - [0.835, 0.369, 0]).max(2) < 0.01).any()

    assert (
        not has_error_pixels()
        and has_error_pixels("--preset", "paper-theta")
        and has_error_pixels("--encoder", "mfcc", "--segmenter", "mincut")
    )
    assert "Cannot show" in cli("plot", SAMPLE, "--start", 99)[2]


@pytest.mark.slow
def test_finetune_learns_shifted_boundaries(cli, tagger, speech, tmp_path):
    """These annotations put every edge 60 ms earlier than the shipped model does, and have no phones."""
    shutil.copy(SAMPLE, tmp_path / "a.flac")
    syllables = [(start - 0.06, end - 0.06, "x") for start, _, end in get_times(tagger(speech)).round(3).tolist()]
    write_textgrid(tmp_path / "a.TextGrid", len(speech) / 16_000, syllables=syllables)
    status, out, err = cli("finetune", ".", "--out", "mine", "--steps", 60)
    assert status == 0 and re.search(r"held out(.|\n)*before.*\nafter", out) and "is better" in err
    before, after = json.loads(cli("evaluate", ".", "--preset", "tagger", "--model", "mine", "--json")[1])["systems"]
    assert after["boundary"]["f1"] > before["boundary"]["f1"] + 0.3
    assert Syllabifier.from_pretrained("mine")(speech).counts == pytest.approx(len(syllables), abs=4)


@pytest.mark.slow
def test_finetune_adapts_the_large_head_and_keeps_the_units(tiny, speech, tmp_path):
    model = add_codebook(build_tiny_large_tagger(tiny), speech)
    shutil.copy(SAMPLE, tmp_path / "a.flac")
    syllables = [(start - 0.06, end - 0.06, "x") for start, _, end in get_times(model(speech)).round(3).tolist()]
    write_textgrid(tmp_path / "a.TextGrid", len(speech) / 16_000, syllables=syllables)
    result = finetune(tmp_path, "mine", model, steps=300)
    assert result.verdict == "better" and result.after["boundary"] > result.before["boundary"] + 0.2
    adapted = Syllabifier.from_pretrained("mine")
    assert adapted.get_embedding_source() == model.get_embedding_source() and adapted.codebook.size == 6


def test_a_worse_model_is_not_saved(cli, corpus, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "findsylls.training.finetune.finetune_model", lambda *_, **__: Syllabifier.from_preset("paper-theta")
    )
    status, _, err = cli("finetune", corpus, "--out", "mine")
    assert status == 1 and "worse" in err and not (tmp_path / "mine").exists()


def test_python_api_matches_commands(cli, corpus, tagger):
    results = list(syllabify(corpus))
    assert [result.file for result in results] == sorted(str(corpus / f"{name}.wav") for name in NAMES)
    assert (
        len(syllabify(corpus).to_pandas())
        == rates(corpus).to_pandas().syllables.sum()
        == sum(len(r.times) for r in results)
    )
    report, printed = evaluate(corpus, "sbs"), json.loads(cli("evaluate", corpus, "--preset", "sbs", "--json")[1])
    assert report.to_dict() | {"speed": 0, "systems": 0} == printed | {"speed": 0, "systems": 0}
    assert report.to_pandas().span_hits.sum() == printed["span"]["hits"]
    (corpus / "0.wav").write_text("not audio")
    results = []
    with pytest.raises(InputError, match="0.wav: not audio"):
        results.extend(syllabify(corpus, tagger))
    assert len(results) == len(NAMES)


def test_export_and_presets(cli, tagger, speech):
    assert cli("export", "--pooler", "mean", "--out", "a.pt")[0] == 0
    out = torch.jit.load("a.pt")(speech)
    torch.testing.assert_close(out.end, tagger(speech).end)
    assert out.embeddings.size(2) == 128
    listing = cli("presets")[1]
    assert all(name in listing and preset.source in listing for name, preset in PRESETS.items())
    assert sum("Table 2" in preset.source for preset in PRESETS.values()) == 10
    assert "not available" in cli("segment", SAMPLE, "--device", "cuda:99")[2]


def test_commands_match_cpu_on_accelerator(cli, corpus, tmp_path, speech, accelerator):
    soundfile.write(corpus / "long.wav", speech.repeat(5).numpy(), 16_000)  # over a minute, so it is chunked
    for device in ("cpu", accelerator):
        assert cli("segment", corpus, "--device", device, "--out", f"{device}.csv")[0] == 0
    expected, actual = (read_predictions(tmp_path / f"{device}.csv") for device in ("cpu", accelerator))
    assert max(result.times.max() for result in actual) > 60
    for result, reference in zip(actual, expected, strict=True):
        assert compute_agreement(result.times, reference.times, 0.002) >= 0.95
    assert min(get_f1_scores(json.loads(cli("evaluate", corpus, "--device", accelerator, "--json")[1]))) > 0.95
    assert cli("plot", corpus / "a" / "s1.wav", "--device", accelerator)[0] == 0


def test_output_of_segment_is_a_reference_only_once_edited(cli, corpus, tmp_path):
    for name in ("new", "corrected"):
        shutil.copy(SAMPLE, corpus / f"{name}.flac")
    (corpus / "a" / "s1.TextGrid").rename(corpus / "a" / "s1_aligned.TextGrid")
    cli("segment", corpus, "--preset", "paper-theta", "--out", corpus)
    annotation = corpus / "corrected.TextGrid"
    edge = read_textgrid(annotation)[0].intervals[3].start
    annotation.write_text(annotation.read_text().replace(f"= {edge} ", f"= {round(edge + 0.012, 3)} "))

    _, _, err = cli("evaluate", corpus, "--per-file", "files.csv")
    scores = {Path(row["file"]).name: float(row["span_f1"]) for row in read_rows(tmp_path / "files.csv")}
    assert f"unedited output of `segment`, skipped: {corpus / 'new.TextGrid'}" in err and "new.flac" not in scores
    assert scores.pop("corrected.flac") < 0.9 and set(scores.values()) == {1}

    cli("segment", corpus, "--out", "grids")
    _, out, err = cli("evaluate", corpus, "--annotations", "grids", "--json")
    assert get_f1_scores(json.loads(out)) == [1, 1, 1] and "Every TextGrid is unedited" in err
