"""Each reader gives the items and samples that the format's own library loads."""

import gzip
import io
import json
import tarfile
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import torch

from findsylls import InputError, syllabify
from findsylls.data import archives
from findsylls.data.discovery import CorpusIndex
from findsylls.data.loading import load_items
from findsylls.io.results import Failure

RATE = 16_000


@pytest.fixture
def voice(speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", speech[: 6 * RATE], RATE)
    return speech[: 6 * RATE].numpy()


def encode_flac(samples):
    soundfile.write(data := io.BytesIO(), samples, RATE, format="FLAC")
    return data.getvalue()


def decode_samples(data):
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def load_corpus(source):
    """The samples and the metadata of each item by id, and the messages of the failures."""
    corpus = CorpusIndex(source)
    samples, metadata, errors = {}, {}, [failure.message for failure in corpus.failures]
    for _, item, blocks, _ in load_items(corpus.iter_items()):
        if isinstance(item, Failure):
            errors.append(item.message)
            continue
        assert (name := item.id or item.file) not in samples
        samples[name], metadata[name] = np.concatenate(list(blocks)), item.metadata
    return SimpleNamespace(samples=samples, metadata=metadata, errors=errors)


def assert_samples(source, expected):
    corpus = load_corpus(source)
    assert not corpus.errors and corpus.samples.keys() == expected.keys() and expected
    for name, samples in expected.items():
        np.testing.assert_allclose(corpus.samples[name], samples, atol=1e-4)
    return corpus


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def make_table(kind, rows):
    """`rows` with the audio of a.wav, in one of the tabular formats."""
    frame = pd.DataFrame([{"path": "a.wav"} | row for row in rows])
    if kind in ("csv", "jsonl", "json", "parquet"):
        {
            "csv": lambda path: frame.to_csv(path, index=False),
            "jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
            "json": lambda path: frame.to_json(path, orient="records", indent=2),
            "parquet": frame.to_parquet,
        }[kind](f"table.{kind}")
        return f"table.{kind}"
    samples = soundfile.read("a.wav", dtype="float32")[0]
    if kind == "dicts":
        return [row | {"audio": samples.T} for row in rows]
    frame["audio"] = [{"bytes": encode_flac(samples), "path": "a.flac"}] * len(rows)
    frame.to_parquet("shard.parquet")
    if kind == "shard":
        return "shard.parquet"
    from datasets import Audio, Dataset

    return Dataset.from_parquet("shard.parquet", cache_dir="cache").cast_column("audio", Audio())


TABLES = ["csv", "jsonl", "json", "parquet", "shard", "dataset", "dicts"]


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    "names",
    ["start,end", "start_time,end_time", "start,stop", "start (s),end (s)", "Begin Time (s),endTime", "onset,offset"],
)
def test_segment_columns_work_in_every_table(kind, names, voice):
    start, end = names.split(",")
    source = make_table(kind, [{"id": "x", start: 0.5, end: 2.0}, {"id": "y", start: 3, end: 4.25}])
    assert_samples(source, {"x": voice[8000:32_000], "y": voice[48_000:68_000]})


@pytest.mark.parametrize("kind", TABLES)
def test_channel_column_works_in_every_table(kind, voice):
    soundfile.write("a.wav", np.c_[voice, voice[::-1]], RATE)
    source = make_table(kind, [{"id": "x", "channel": 1}, {"id": "y", "channel": 2}])
    assert_samples(source, {"x": voice, "y": voice[::-1]})


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"start_ms": 500, "end_ms": 900}, "unrecognized time columns start_ms, end_ms"),
        ({"start": 0.5, "end_sample": 9000}, "unrecognized time columns end_sample"),
        ({"start": 0.5, "duration_ms": 900}, "unrecognized time columns duration_ms"),
        ({"start": 0.5, "dur": 0.9}, "unrecognized time columns dur"),
        ({"beg": 0.5, "end": 0.9}, "unrecognized time columns beg"),
        ({"channel": 0}, "channels count from 1"),
    ],
)
def test_ambiguous_column_fails_its_table_once(kind, row, cause, voice):
    corpus = load_corpus(make_table(kind, [row, row]))
    assert not corpus.samples and len(corpus.errors) == 1 and cause in corpus.errors[0]


@pytest.mark.parametrize("kind", TABLES)
def test_clip_that_keeps_its_original_times_is_read_whole(kind, voice):
    row = {"id": "x", "begin_time": 120.5, "end_time": 126.5, "channel": "BBC", "start_word": "The"}
    assert_samples(make_table(kind, [row]), {"x": voice})


def test_rows_without_ids_keep_their_channels_and_sample_rate(voice):
    soundfile.write("a.wav", np.c_[voice, voice[::-1]], RATE)
    expected = {"a-channel-1": voice, "a-channel-2": voice[::-1]}
    assert_samples(make_table("csv", [{"channel": "A"}, {"channel": "B"}]), expected)
    pd.DataFrame({"wav": [voice], "sr": [8000], "start": [1.0], "end": [2.0]}).to_parquet("arrays.parquet")
    assert_samples("arrays.parquet", {"arrays/0": voice[8000:16_000]})


@pytest.fixture
def cuts(voice):
    from lhotse import AudioSource, CutSet, Recording, SupervisionSegment
    from lhotse.utils import fastcopy

    soundfile.write("b.wav", voice[::-1], RATE)
    mono = Recording.from_file("a.wav")
    sources = [AudioSource("file", [index], name) for index, name in enumerate(["a.wav", "b.wav"])]
    pair = Recording("pair", sources, RATE, len(voice), 6.0)
    turns = [
        SupervisionSegment(text, "a", start, 0.5, text=text, speaker=speaker)
        for text, start, speaker in [("second", 1.0, "Bo"), ("first", 0.0, "Ana"), ("third", 1.5, "Ana")]
    ]
    return CutSet.from_cuts(
        [
            fastcopy(mono.to_cut().truncate(offset=1.0, duration=2.5), id="talk.1", supervisions=turns),
            fastcopy(pair.to_cut().truncate(offset=0.5, duration=3.0), id="talk.2"),
            fastcopy(pair.to_cut().with_channels(1), id="talk.3"),
        ]
    )


@pytest.mark.parametrize("name", ["cuts.json", "cuts.json.gz", "cuts.jsonl.gz", "shar", "shar/*", "shar/cuts.*"])
def test_lhotse_cuts(name, cuts, tmp_path):
    from lhotse import CutSet

    if name.startswith("shar"):
        (tmp_path / "shar").mkdir()
        cuts.to_shar("shar", fields={"recording": "flac"}, shard_size=2)
    else:
        cuts.to_file(name)
    loaded = CutSet.from_shar(in_dir="shar") if name.startswith("shar") else CutSet.from_file(name)
    metadata = assert_samples(name, {cut.id: cut.load_audio().mean(0) for cut in loaded}).metadata["talk.1"]
    assert (metadata["text"], metadata["speaker"]) == ("first second third", "Ana, Bo")


def test_lhotse_recording_with_a_file_for_each_channel(cuts, voice, tagger):
    from lhotse import RecordingSet, SupervisionSegment, SupervisionSet

    recording = cuts["talk.2"].recording
    RecordingSet.from_recordings([recording]).to_file("recordings.json")
    SupervisionSet.from_segments([SupervisionSegment("s", "pair", 1, 2, channel=1)]).to_file("supervisions.json")
    assert_samples("supervisions.json", {"s": recording.load_audio(1, 1, 2)[0]})
    soundfile.write("stereo.wav", recording.load_audio().T, RATE)
    actual, expected = (list(syllabify(name, tagger, channel="each")) for name in ("recordings.json", "stereo.wav"))
    assert len(actual) == 2 and [row.times.tolist() for row in actual] == [row.times.tolist() for row in expected]


def test_lhotse_resampled_cut_is_read_and_other_transforms_are_reported(voice):
    from lhotse import CutSet, Recording

    soundfile.write("high.wav", soxr.resample(voice, RATE, 44_100), 44_100)
    cut = Recording.from_file("high.wav").to_cut().truncate(offset=1.0, duration=3.0).resample(RATE)
    CutSet.from_cuts([cut, cut.perturb_volume(2), cut.pad(5)]).to_file("cuts.jsonl")
    corpus, expected = load_corpus("cuts.jsonl"), cut.load_audio()[0]
    assert np.linalg.norm(corpus.samples[cut.id] - expected) < 0.1 * np.linalg.norm(expected)  # other filters
    assert len(corpus.errors) == 2 and all("save_audios" in error for error in corpus.errors)


def test_webdataset_shards(voice):
    import webdataset

    with webdataset.ShardWriter("shard-%02d.tar", maxcount=2, verbose=0) as writer:
        for index in range(3):
            writer.write({"__key__": f"dir/{index}", "flac": encode_flac(voice[index::4]), "txt": f"text {index}"})
        pair = {"near.flac": encode_flac(voice), "far.flac": encode_flac(voice / 2), "far.txt": "faint"}
        writer.write({"__key__": "pair", "json": {"room": 3}} | pair)
    expected = {
        sample["__key__"] + ("." + field).removesuffix(".flac"): decode_samples(data)
        for sample in webdataset.WebDataset("shard-{00..01}.tar", shardshuffle=False)
        for field, data in sample.items()
        if field.endswith("flac")
    }
    metadata = assert_samples("shard-{00..01}.tar", expected).metadata
    assert metadata["dir/1"]["text"] == "text 1" and metadata["pair.far"]["text"] == "faint"
    assert metadata["pair.near"] == {"id": "pair.near", "room": 3}


@pytest.mark.parametrize("max_bytes", [1 << 28, 100_000])
def test_dotted_names_in_tar_give_a_row_each(max_bytes, voice, monkeypatch):
    monkeypatch.setattr(archives, "_MAX_SAMPLE_BYTES", max_bytes)
    expected = {f"talk.{index}": voice[index * 100 :] for index in range(4)}
    members = {
        f"{name}.{kind}": encode_flac(expected[name]) if kind == "flac" else name.encode()
        for name in expected
        for kind in ("flac", "txt")
    }
    write_tar("shard.tar", members)
    assert {name: row["text"] for name, row in assert_samples("shard.tar", expected).metadata.items()} == {
        name: name for name in expected
    }


@pytest.mark.parametrize("source", [".", "*", "list.txt", "lists/*.txt", "lists/{0..1}.txt"])
def test_every_shard_is_read(source, voice, tmp_path):
    write_tar("0.tar", {"x.flac": encode_flac(voice)})
    write_tar("1.tar.gz", {"y.flac": encode_flac(voice)})
    write_tar("notes.tar", {"notes.txt": b"no audio"})
    pd.DataFrame({"file": ["a.wav"], "start": [1.0]}).to_parquet("results.parquet")
    (tmp_path / "lists").mkdir()
    (tmp_path / "list.txt").write_text("lists/0.txt\nlists/1.txt\nlist.txt\n")
    (tmp_path / "lists" / "0.txt").write_text("0.tar\na.wav\n")
    (tmp_path / "lists" / "1.txt").write_bytes(b"../1.tar*\n")
    assert_samples(source, dict.fromkeys(["x", "y", "a.wav"], voice))


def test_missing_shard_of_brace_pattern_and_empty_manifest_are_reported(voice, tmp_path):
    write_tar("0.tar", {"x.flac": encode_flac(voice)})
    (tmp_path / "empty.jsonl.gz").write_bytes(gzip.compress(b""))
    errors = load_corpus(["{0..1}.tar", "empty.jsonl.gz"]).errors
    assert errors == ["1.tar: no such file", "empty.jsonl.gz: the manifest has no rows."]


def test_tables_among_named_recordings_add_no_items(cli, voice, tmp_path):
    assert cli("segment", "a.wav", "--out", "syllables.csv")[0] == 0
    (tmp_path / "a.txt").write_text("A transcript\nof two lines.\n")
    (tmp_path / "a.json").write_text(json.dumps({"speaker": "Ana", "age": 30}, indent=2))
    (tmp_path / "metadata.csv").write_text("id,file_name\nfirst,a.wav\n")
    names = sorted(path.name for path in tmp_path.glob("[!.]*"))
    status, output, errors = cli("segment", *names)
    assert (status, output) == (1, cli("segment", "a.wav")[1])
    assert [line.split(": ")[1] for line in errors.splitlines()] == [name for name in names if name != "a.wav"]


@pytest.fixture
def dataset(voice):
    from datasets import Audio, Dataset

    columns = {
        name: [{"bytes": encode_flac(samples), "path": None}]
        for name, samples in [("prompt", voice / 2), ("audio", voice)]
    }
    return Dataset.from_dict({"id": ["x"]} | columns).cast_column("prompt", Audio()).cast_column("audio", Audio())


def test_column_named_audio_is_read_among_several(dataset, voice):
    from datasets import Audio

    dataset.save_to_disk("saved")
    dataset.to_parquet("shard.parquet")
    row = dataset.remove_columns("prompt").cast_column("audio", Audio(decode=False))[0]
    for source in (dataset, dataset.to_iterable_dataset(), "saved", "shard.parquet"):
        assert assert_samples(source, {"x": decode_samples(row["audio"]["bytes"])}).metadata == {"x": {"id": "x"}}
    assert "prompt, answer all contain audio" in load_corpus(dataset.rename_column("audio", "answer")).errors[0]
    assert_samples(dataset.remove_columns("audio"), {"x": voice / 2})


def test_one_split_is_read_and_several_are_named(dataset, voice):
    from datasets import DatasetDict

    (single := DatasetDict(train=dataset)).save_to_disk("single")
    (several := DatasetDict(train=dataset, test=dataset)).save_to_disk("several")
    for source in (single, "single", "several/test"):
        assert_samples(source, {"x": voice})
    assert "several/train, several/test" in load_corpus("several").errors[0]
    with pytest.raises(InputError, match="splits train, test"):
        load_corpus(several)


def test_stream_is_read_after_each_transformation(dataset, voice):
    from datasets import Audio

    dataset = dataset.remove_columns("prompt")
    encoded = dataset.cast_column("audio", Audio(decode=False)).to_iterable_dataset()
    for stream in (dataset.to_iterable_dataset().shuffle(), encoded.map(lambda _: {"n": 1}), encoded.filter(bool)):
        assert_samples(stream, {"x": voice})


def test_stream_of_decoders_and_urls(dataset, voice, tmp_path):
    """After `map`, the audio is a torchcodec decoder. The mocks have the attributes that are used."""
    with zipfile.ZipFile("clips.zip", "w") as archive:
        archive.writestr("x.flac", encode_flac(voice))
    decoded = SimpleNamespace(data=torch.from_numpy(voice).expand(2, -1), sample_rate=RATE)
    for attributes in (
        {},
        {"_hf_encoded": {"bytes": encode_flac(voice), "path": None}},
        {"_hf_encoded": {"bytes": None, "path": f"zip://x.flac::{tmp_path}/clips.zip"}},
    ):
        decoder = SimpleNamespace(get_all_samples=lambda: decoded, **attributes)
        stream = dataset.select_columns("id").to_iterable_dataset().map(lambda _, audio=decoder: {"audio": audio})
        assert_samples(stream, {"x": voice})


def test_nan_offset_and_empty_segment_fail_only_their_rows(voice, tmp_path):
    rows = [{"offset": float("nan"), "duration": 1.0}, {"id": "x", "start": float("nan"), "end": float("nan")}]
    (tmp_path / "list.jsonl").write_text("\n".join(json.dumps({"path": "a.wav"} | row) for row in rows))
    corpus = load_corpus(["list.jsonl", make_table("csv", [{"start": 1.0, "duration": 0.0}])])
    assert corpus.errors == [
        "list.jsonl, line 1: expected offset in seconds, not NaN.",
        "table.csv, line 2: expected 0 <= start < end, not start=1.0 and end=1.0.",
    ]
    assert list(corpus.samples) == ["x"] and len(corpus.samples["x"]) == len(voice)


@pytest.mark.parametrize("cause", ["truncated header", "bad checksum"])
def test_tar_with_corrupt_header_is_reported(cause, voice, tmp_path):
    write_tar("shard.tar", dict.fromkeys(["x.flac", "y.flac", "z.flac"], encode_flac(voice)))
    data = (tmp_path / "shard.tar").read_bytes()
    data = data[: data.index(b"z.flac") + 100] if cause == "truncated header" else data.replace(b"z.flac", b"Z.flac")
    (tmp_path / "shard.tar").write_bytes(data)
    corpus = load_corpus("shard.tar")
    assert "x" in corpus.samples and len(corpus.errors) == 1 and cause in corpus.errors[0]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_concatenated_tars_are_read_whole(suffix, voice, tmp_path):
    for name in "xy":
        write_tar(name + suffix, {f"{name}.flac": encode_flac(voice)})
    (tmp_path / f"all{suffix}").write_bytes(b"".join((tmp_path / (name + suffix)).read_bytes() for name in "xy"))
    assert_samples(f"all{suffix}", dict.fromkeys("xy", voice))


@pytest.mark.parametrize(("suffix", "separator"), [(".csv.gz", ","), (".tsv.gz", "\t")])
def test_compressed_table_is_read(suffix, separator, voice):
    pd.DataFrame([{"id": "x", "path": "a.wav", "duration_ms": 6000}]).to_csv(
        f"list{suffix}", sep=separator, index=False
    )
    assert_samples(f"list{suffix}", {"x": voice})


def test_tar_of_zeros_is_reported(voice, tmp_path):
    (tmp_path / "shard.tar").write_bytes(bytes(20_480))
    assert load_corpus("shard.tar").errors == ["shard.tar: the shard has no members."]


@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_read_exactly_the_rows_of_a_stream(world_size):
    from datasets import Dataset, interleave_datasets

    table = Dataset.from_dict({"id": list(map(str, range(12))), "audio": [[0.0] * 8] * 12})
    stream, other = table.to_iterable_dataset(4), table.select(range(7)).to_iterable_dataset(3)
    for source in (
        stream.take(5).map(dict),
        stream.skip(5),
        stream.shuffle(seed=1).take(5),
        interleave_datasets([stream, other]),
    ):
        shares = [CorpusIndex(source).iter_dataset_items(rank, world_size) for rank in range(world_size)]
        assert sorted(item.corpus_id for share in shares for item in share) == sorted(row["id"] for row in source)
