"""Manifest, archive and dataset formats. Each has the same three segments of the sample, and one invalid item."""

import gzip
import io
import json
import tarfile

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import torch
from helpers import compute_agreement, get_times, write_textgrid

from findsylls import InputError, evaluate, rates, syllabify, tokenize
from findsylls.corpus.dataset import TokenDataset
from findsylls.data import loading
from findsylls.plot import plot_file

SEGMENTS = {"a": (0.0, 3.0), "b": (2.5, 6.5), "c": (7.0, 12.0)}
RATE = 24_000


@pytest.fixture
def audio(speech, tmp_path):
    soundfile.write(tmp_path / "long.wav", samples := soxr.resample(speech.numpy(), 16_000, RATE), RATE)
    return samples


def get_segment(audio, name):
    return audio[round(SEGMENTS[name][0] * RATE) : round(SEGMENTS[name][1] * RATE)]


def encode_flac(samples):
    soundfile.write(data := io.BytesIO(), samples, RATE, format="FLAC")
    return data.getvalue()


def write_lines(path, rows):
    text = "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def make_lhotse_recording(source="long.wav", kind="file"):
    return {"id": "long", "sources": [{"type": kind, "channels": [0], "source": source}], "sampling_rate": RATE}


def write_nemo(directory, _):
    rows = [
        {"audio_filepath": "long.wav", "id": name, "offset": start, "duration": end - start, "text": 2 * name}
        for name, (start, end) in SEGMENTS.items()
    ]
    return write_lines(directory / "manifest.json", [*rows, "{broken"])


def write_lhotse_cuts(directory, _):
    cuts = [
        {
            "id": name,
            "start": start,
            "duration": end - start,
            "channel": 0,
            "supervisions": [{"text": 2 * name}],
            "recording": make_lhotse_recording(),
        }
        for name, (start, end) in SEGMENTS.items()
    ]
    return write_lines(
        directory / "cuts.jsonl.gz",
        [*cuts, cuts[0] | {"id": "bad", "recording": make_lhotse_recording(f"touch {directory}/ran", "command")}],
    )


def write_lhotse_supervisions(directory, _):
    write_lines(directory / "x_recordings.jsonl", [make_lhotse_recording()])
    rows = [
        {"id": name, "recording_id": "long", "start": start, "duration": end - start, "channel": 0, "text": 2 * name}
        for name, (start, end) in SEGMENTS.items()
    ]
    return write_lines(directory / "x_supervisions.jsonl", [*rows, rows[0] | {"id": "bad", "recording_id": "gone"}])


def write_kaldi(directory, _):
    write_lines(
        directory / "segments",
        [*(f"{name} long {start} {end}" for name, (start, end) in SEGMENTS.items()), "bad piped 0 1"],
    )
    write_lines(directory / "text", [f"{name} {2 * name}" for name in SEGMENTS])
    return write_lines(directory / "wav.scp", [f"long {directory}/long.wav", f"piped touch {directory}/ran |"])


def write_csv_with_ends(directory, _):
    rows = [
        f"{name};long.wav;{start};{end};{2 * name}".replace(".0", ",0").replace(".5", ",5")
        for name, (start, end) in SEGMENTS.items()
    ]
    return write_lines(directory / "list.csv", ["id;file;start;end;text", *rows, "bad;long.wav;40;41;"])


def write_csv_with_offsets(directory, _):
    rows = [f"{name},long.wav,{start},{end - start},{2 * name}" for name, (start, end) in SEGMENTS.items()]
    return write_lines(directory / "list.csv", ["id,path,offset,duration,text", *rows[::-1], "bad,long.wav,3,-1,"])


def write_webdataset(directory, audio):
    members = {"bad.flac": b"no audio"}
    for name in SEGMENTS:
        members |= {
            f"{name}.flac": encode_flac(get_segment(audio, name)),
            f"{name}.json": json.dumps({"text": 2 * name}).encode(),
        }
    with tarfile.open(directory / "shard-0.tar", "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return directory / "shard-*.tar"


def write_parquet(directory, audio):
    audio = [
        {"bytes": data, "path": "x.flac"}
        for data in (*(encode_flac(get_segment(audio, name)) for name in SEGMENTS), b"no audio")
    ]
    pd.DataFrame({"id": [*SEGMENTS, "bad"], "audio": audio, "text": ["aa", "bb", "cc", ""]}).to_parquet(
        directory / "train.parquet"
    )
    return directory / "train.parquet"


def make_hf_dataset(directory, audio):
    import datasets

    return datasets.Dataset.from_parquet(
        str(write_parquet(directory, audio)), cache_dir=directory / "cache"
    ).cast_column("audio", datasets.Audio())


def make_hf_iterable_dataset(directory, audio):
    return make_hf_dataset(directory, audio).to_iterable_dataset()


def write_hf_dataset(directory, audio):
    make_hf_dataset(directory, audio).save_to_disk(directory / "saved")
    return directory / "saved"


def make_torch_dataset(_, audio):
    class Items(list, torch.utils.data.Dataset):
        pass

    return Items(
        [
            *({"id": name, "audio": get_segment(audio, name), "text": 2 * name} for name in SEGMENTS),
            {"id": "bad", "audio": np.zeros((2, 2))},
        ]
    )


@pytest.mark.parametrize(
    "make_source",
    [
        *(
            write_nemo,
            write_lhotse_cuts,
            write_lhotse_supervisions,
            write_kaldi,
            write_csv_with_ends,
            write_csv_with_offsets,
            write_webdataset,
            write_parquet,
        ),
        *(make_hf_dataset, make_hf_iterable_dataset, write_hf_dataset, make_torch_dataset),
    ],
)
def test_each_format_yields_its_items_and_reports_invalid_item(make_source, audio, speech, tagger, tmp_path):
    source = make_source(tmp_path, audio)
    for expected in ((3, 0), (0, 3)):
        result = tokenize(source, tmp_path / "store", tagger, columns=["text"], sample_rate=RATE)
        assert result[:2] == expected and len(result.failures) == 1
    rows = {row.id: row for row in TokenDataset(tmp_path / "store")}
    assert rows.keys() == SEGMENTS.keys() and not (tmp_path / "ran").exists()
    for name, (start, end) in SEGMENTS.items():
        assert rows[name].metadata == {"text": 2 * name} and rows[name].duration == pytest.approx(end - start)
        expected_times = get_times(tagger(speech[int(start * 16_000) : int(end * 16_000)]))
        assert compute_agreement(rows[name].times, expected_times, 0.02) >= 0.9


def test_fairseq_and_quoted_sentences(cli, audio, shared, tmp_path):
    write_lines(tmp_path / "train.tsv", [str(tmp_path), f"long.wav\t{len(audio)}"])
    manifests = shared / "inputs" / "manifests"
    for source, rows in (
        (tmp_path / "train.tsv", 1),
        (manifests / "quote_inside.tsv", 2),
        (manifests / "quote_open.tsv", 4),
    ):
        assert (
            cli("tokenize", source, "--preset", "sbs", "--column", "sentence", "--out", tmp_path / source.stem)[0] == 0
        )
        assert len(TokenDataset(tmp_path / source.stem)) == rows
    assert '"Go on," she said.' in pd.read_parquet(tmp_path / "quote_inside").sentence.tolist()


def test_segments_of_one_file_share_a_decoding_pass(speech, tagger, tmp_path, monkeypatch):
    audio, opened, read = speech.repeat(8), [], loading.read_blocks
    soundfile.write(tmp_path / "long.flac", audio, 16_000)
    monkeypatch.setattr(
        loading, "read_blocks", lambda *arguments, **options: opened.append(1) or read(*arguments, **options)
    )
    spans = [(0, 95), *((start, start + 9) for start in range(1, 90, 7))]  # they overlap, and one is long
    manifest = write_lines(
        tmp_path / "list.csv", ["file,start,end", *(f"long.flac,{start},{end}" for start, end in spans)]
    )
    tokenize(manifest, tmp_path / "store", tagger)
    rows = sorted(TokenDataset(tmp_path / "store"), key=lambda row: row.offset)
    assert opened == [1]
    for row, (start, end) in zip(rows, spans, strict=True):
        np.testing.assert_allclose(row.times, get_times(tagger(audio[start * 16_000 : end * 16_000])), atol=2e-4)


def test_segment_with_changed_bounds_is_recomputed(audio, tagger, tmp_path):
    for end, counts in ((3, (2, 0)), (4, (1, 1))):
        manifest = write_lines(tmp_path / "list.csv", ["id,file,start,end", f"a,long.wav,0,{end}", "b,long.wav,5,6"])
        assert tokenize(manifest, tmp_path / "store", tagger)[:2] == counts
    assert sorted(row.duration for row in TokenDataset(tmp_path / "store")) == [1, 4]


def test_column_has_one_type_in_all_shards(audio, tagger, tmp_path):
    for name, value in (("a", None), ("b", 19), ("c", "p225")):
        row = {"audio_filepath": "long.wav", "id": name, "duration": 1, "speaker": value}
        tokenize(write_lines(tmp_path / "a.jsonl", [row]), tmp_path / "store", tagger, columns=["speaker"])
    assert pd.read_parquet(tmp_path / "store").sort_values("id").speaker.fillna("").tolist() == ["", "19", "p225"]


@pytest.fixture
def annotated_segments(audio, speech, tagger, tmp_path, monkeypatch):
    """The model's own syllables as references: one file for `long.wav`, and one for each segment under `by_id`."""
    ranges = {"long": (0.0, 12.0)} | {f"by_id/{name}": bounds for name, bounds in SEGMENTS.items()}
    for name, (start, end) in ranges.items():
        times = get_times(tagger(speech[int(start * 16_000) : int(end * 16_000)])).round(3).tolist()
        write_textgrid(tmp_path / f"{name}.TextGrid", syllables=[(first, last, "s") for first, _, last in times])
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("make_source", [write_nemo, write_kaldi, write_csv_with_offsets])
def test_evaluate_scores_only_listed_segments(make_source, annotated_segments, audio, tagger):
    source = make_source(annotated_segments, audio)
    report = evaluate(source, tagger, resamples=0)
    scores = report.to_dict()
    assert report.references[0].skipped[0].tolist() == [6.5, 7.0] and len(report.errors) == 1
    assert scores["files"] == 1 and scores["span"]["f1"] > 0.85
    assert (np.diff(report.results[0][0].times[:, 1]) > 0).all()  # the overlap of two segments counts once


def test_predictions_for_segments_score_like_the_model(annotated_segments, tagger):
    manifest = write_lines(annotated_segments / "last.csv", ["file,start,end", "long.wav,7,12"])
    syllabify(manifest, tagger).save("p.csv")
    from_model, from_table = evaluate(manifest, tagger, predictions="p.csv").to_dict()["systems"]
    assert from_model["span"].items() <= from_table["span"].items() and from_table["span"]["f1"] > 0.85


@pytest.mark.parametrize("make_source", [write_webdataset, write_parquet, make_torch_dataset])
def test_evaluate_pairs_other_audio_by_id(make_source, annotated_segments, audio, tagger):
    source = make_source(annotated_segments, audio)
    report = evaluate(source, tagger, annotations=annotated_segments / "by_id", sample_rate=RATE)
    assert report.to_pandas().file.tolist() == list(SEGMENTS) and report.to_dict()["span"]["f1"] > 0.9


def test_evaluate_rejects_inputs_that_cannot_be_paired(annotated_segments, speech, tagger):
    with pytest.raises(InputError, match="needs `annotations`"):
        evaluate([speech], tagger)
    write_lines(annotated_segments / "segments", ["a long 0 3 0", "b long 0 3 1"])
    manifest = write_lines(annotated_segments / "wav.scp", ["long long.wav"])
    with pytest.raises(InputError, match="long.wav: several channels"):
        evaluate(manifest, tagger)


def test_rates_of_waveforms_use_their_sample_rate(audio, tagger):
    table = rates([("a", get_segment(audio, "a"))], tagger, sample_rate=RATE).to_pandas()
    assert (table.file.tolist(), table.end.tolist()) == (["a"], [3.0])


@pytest.mark.parametrize(("make_source", "limits"), [(write_nemo, (3.5, 6.5)), (write_webdataset, (1.0, 4.0))])
def test_plot_selects_item_by_id(make_source, limits, audio, tagger, tmp_path):
    source = make_source(tmp_path, audio)
    assert plot_file(source, model=tagger, item_id="b", start=1.0).axes[0].get_xlim() == pytest.approx(limits)
    for item_id, message in ((None, "several items"), ("z", "No item has the id 'z'")):
        with pytest.raises(InputError, match=message):
            plot_file(source, model=tagger, item_id=item_id)
