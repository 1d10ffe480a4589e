"""Every job takes every kind of input, and gives the same result for the same audio."""

import json
import tarfile

import numpy as np
import pytest
import soundfile
import soxr
import torch
from helpers import get_times, read_rows, write_textgrid

from findsylls import InputError, finetune, rates, syllabify, tokenize
from findsylls.corpus.dataset import TokenDataset
from findsylls.io.tables import read_predictions
from findsylls.io.textgrid import read_textgrid

SEGMENTS = {"a": (0.0, 3.0), "b": (2.5, 6.5)}


@pytest.fixture
def segments(speech):
    return {name: speech[int(start * 16_000) : int(end * 16_000)] for name, (start, end) in SEGMENTS.items()}


@pytest.fixture
def manifest(speech, tmp_path):
    soundfile.write(tmp_path / "long.wav", speech, 16_000)
    rows = "".join(f"{name},long.wav,{start},{end}\n" for name, (start, end) in SEGMENTS.items())
    (tmp_path / "list.csv").write_text("id,file,start,end\n" + rows)
    return tmp_path / "list.csv"


@pytest.fixture(params=["manifest", "tar", "pairs", "dicts"])
def source(request, manifest, segments, tmp_path):
    if request.param == "tar":
        with tarfile.open(tmp_path / "shard.tar", "w") as archive:
            for name, audio in segments.items():
                soundfile.write(tmp_path / f"{name}.flac", audio, 16_000)
                archive.add(tmp_path / f"{name}.flac", f"{name}.flac")
        return tmp_path / "shard.tar"
    dicts = [{"id": name, "audio": audio.numpy()} for name, audio in segments.items()]
    return {"manifest": manifest, "pairs": list(segments.items()), "dicts": dicts}[request.param]


def test_jobs_agree_on_each_kind_of_input(source, segments, tagger, tmp_path):
    expected = {name: get_times(tagger(audio)) for name, audio in segments.items()}
    tokenize(source, tmp_path / "store", tagger, embeddings=False)
    stored = sorted(TokenDataset(tmp_path / "store"), key=lambda row: row.id)
    for results in (list(syllabify(source, tagger)), list(syllabify(source, tagger, channel="each")), stored):
        assert [result.id for result in results] == ["a", "b"]
        for result in results:
            np.testing.assert_allclose(result.times, expected[result.id], atol=2e-4)
    assert rates(source, tagger).to_pandas().syllables.tolist() == [len(times) for times in expected.values()]
    assert [path.name for path in syllabify(source, tagger).save(tmp_path / "grids")] == ["a.TextGrid", "b.TextGrid"]


def test_syllabify_takes_one_waveform_at_any_rate(speech, tagger):
    (result,) = syllabify(speech[::2], tagger, sample_rate=8000)
    np.testing.assert_allclose(result.times, get_times(tagger(speech[::2], sample_rate=8000)), atol=2e-4)
    with pytest.raises(InputError, match=r"float samples of shape \(time,\)"):
        list(syllabify(torch.zeros(2, 99), tagger))
    with pytest.raises(InputError, match="needs files"):
        syllabify(speech, tagger, within="words")


def test_job_runs_in_eval_mode_and_restores_mode(speech, tagger):
    model = tagger.replace(readout=torch.nn.Identity())
    modes = []
    with model.register_forward_pre_hook(lambda module, _: modes.append(module.readout.training)):
        list(syllabify(speech[:16_000], model))
    assert modes == [False] and model.readout.training and not tagger.frontend.training


def test_outputs_of_segments_have_id_and_offset(cli, manifest, segments, tagger, tmp_path):
    for command, name in 2 * [("segment", "a.csv"), ("segment", "a.jsonl"), ("rate", "rates.csv")]:
        assert cli(command, manifest, "--out", tmp_path / name)[0] == 0  # the second run replaces the first one's file
    for rows in (read_rows(tmp_path / "a.csv"), read_rows(tmp_path / "rates.csv")):
        assert {(row["id"], row["offset"]) for row in rows} == {("a", "0.0"), ("b", "2.5")}
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[1])["offset"] == 2.5
    assert "also an input" in cli("segment", manifest, "--out", manifest)[2]

    nuclei = get_times(tagger(segments["b"]))[:, 1] + 2.5  # annotations and scores use the time of the file
    cli("segment", manifest, "--out", tmp_path / "grids")
    points = read_textgrid(tmp_path / "grids" / "b.TextGrid")[1].intervals
    np.testing.assert_allclose([point.start for point in points], nuclei, atol=2e-4)
    assert read_predictions(tmp_path / "a.csv")[0].times[-1, 1] == pytest.approx(nuclei[-1], abs=2e-4)


def test_item_id_cannot_leave_output_directory(speech, tagger, tmp_path):
    (path,) = syllabify([("../up/a.b", speech[:16_000])], tagger).save(tmp_path / "grids")
    assert path == tmp_path / "grids" / "_._up_a.b.TextGrid"


def test_tiers_are_cropped_to_segments(manifest, tagger, tmp_path):
    write_textgrid(tmp_path / "long.TextGrid", words=[(0.5, 1.0, "first"), (4.0, 4.5, "second"), (9.0, 9.5, "third")])
    first, second = syllabify(manifest, tagger, within="words")
    assert [{label.split()[0] for label in result.labels} for result in (first, second)] == [{"first"}, {"second"}]
    assert (second.times[0, 0], second.times[-1, 2]) == (1.5, 2.0)
    table = rates(manifest, tagger, tier="words").to_pandas()
    assert table[["id", "label", "start"]].values.tolist() == [["a", "first", 0.5], ["b", "second", 1.5]]


def test_unreadable_manifest_fails_alone(manifest, tagger, tmp_path):
    (tmp_path / "other.csv").write_text("no,header\n")
    results = syllabify([tmp_path / "other.csv", manifest], tagger, skip_errors=True)
    assert len(list(results)) == 2 and len(results.errors) == 1 and "other.csv" in results.errors[0]


@pytest.mark.parametrize(("kind", "seconds"), [("segments", 6.5), ("waveform", 12.0)])
def test_finetune_takes_segments_and_waveforms(kind, seconds, manifest, speech, tagger, tmp_path, monkeypatch):
    monkeypatch.setattr("findsylls.training.finetune.finetune_model", lambda model, *_, **__: model)
    times = get_times(tagger(speech[:192_000])).round(3).tolist()
    write_textgrid(tmp_path / "long.TextGrid", 12.0, syllables=[(start, end, "x") for start, _, end in times])
    waveform = {"id": "long", "audio": soxr.resample(speech.numpy(), 16_000, 24_000), "sample_rate": 24_000}
    result = finetune(manifest if kind == "segments" else [waveform], model=tagger, annotations=tmp_path)
    assert result.trained_seconds + result.held_out_seconds == pytest.approx(seconds, abs=0.3)
    assert result.before["boundary"] > 0.9 and not result.errors
