"""Resuming a store after its corpus changed: no row is lost, stale or repeated."""

import json
import os
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from store_helpers import ProbeModel, encode_wav, make_samples, read_store, read_units, run_ranks, write_file, write_tar

from findsylls import InputError, tokenize
from findsylls.corpus.dataset import TokenDataset
from findsylls.store import matching
from findsylls.store.session import StoreSession


@pytest.fixture
def model():
    return ProbeModel()


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def resume(store, model):
    """A function that runs `tokenize`, and returns the counts of written, resumed, failed and computed items."""

    def run_tokenize(source, **options):
        model.call_count = 0
        result = tokenize(source, store, model, **options)
        return result.written, result.resumed, len(result.failures), model.call_count

    return run_tokenize


def write_corpus(directory, values=(1, 2, 3)):
    for index, value in enumerate(values):
        write_file(directory / f"{index}.wav", value)
    return directory


def downgrade_store(store, **replaced_columns):
    """Rewrite a store of one shard as format 2 had it."""
    (shard,) = store.glob("*.parquet")
    table = pq.read_table(shard).drop_columns("item_identity").sort_by("file")
    for name, values in replaced_columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values))
    header = json.loads(table.schema.metadata[b"findsylls"]) | {"format_version": 2}
    pq.write_table(table.replace_schema_metadata({"findsylls": json.dumps(header)}), shard)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_file_with_name_size_and_time_of_unmounted_file_gets_own_row(is_legacy, resume, store, tmp_path):
    english, german = write_file(tmp_path / "english/0.wav", 1), write_file(tmp_path / "german/0.wav", 2)
    for path in (english, german):
        os.utime(path, (1e9, 1e9))
    resume(english)
    if is_legacy:
        downgrade_store(store)
    shutil.rmtree(english.parent)
    assert resume(german) == (1, 0, 0, 1)
    assert read_units(store) == {"0.wav": 1, str(german): 2}


def test_store_moved_to_project_with_other_files_keeps_all_rows(model, tmp_path):
    tokenize(write_corpus(tmp_path / "old/audio"), tmp_path / "old/store", model)
    corpus = write_corpus(tmp_path / "new/audio", (4, 5, 6))
    store = (tmp_path / "old/store").rename(tmp_path / "new/store")
    shutil.rmtree(tmp_path / "old")
    assert tokenize(corpus, store, model)[:3] == (3, 0, [])
    assert sorted(read_units(store).values()) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("name", ["0.wav", "shard.tar"])
@pytest.mark.parametrize("damage", ["dangling link", "Git LFS pointer"])
def test_unreadable_input_keeps_its_row(damage, name, prune, resume, store, tmp_path):
    sources = [write_file(tmp_path / "0.wav", 1), write_tar(tmp_path / "shard.tar", [("a.wav", 2)])]
    resume(sources)
    expected = read_store(store)
    (tmp_path / name).unlink()
    if damage == "dangling link":
        (tmp_path / name).symlink_to(tmp_path / "absent")
    else:
        write_file(tmp_path / name, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 3244\n")
    assert resume(sources, prune=prune) == (0, 1, 1, 0)
    assert read_store(store) == expected


def test_row_that_is_not_an_input_changes_only_by_pruning(cli, tmp_path, store, clips):
    cli("tokenize", clips, "--out", store, "--preset", "sbs")
    expected = read_store(store)
    write_file(clips / "3.wav", 1)
    assert cli("tokenize", clips / "2.wav", "--out", store)[0] == 0 and read_store(store) == expected
    status, _, err = cli("tokenize", clips / "2.wav", "--out", store, "--prune")
    assert status == 0 and "6 rows were pruned" in err and read_store(store) == {"2.wav": expected["2.wav"]}


def test_copied_project_keeps_text_and_recomputes_nothing(model, tmp_path):
    old, new = write_corpus(tmp_path / "old"), tmp_path / "new"
    write_file(old / "first.csv", "file,text\n0.wav,zero\n1.wav,one\n")
    write_file(old / "second.csv", "file,text\n2.wav,two\n")
    tokenize(old / "first.csv", old / "store", model, columns=["text"])
    shutil.copytree(old, new, copy_function=shutil.copy)
    for source in (new / "second.csv", new / "first.csv", new / "*.wav"):
        tokenize(source, new / "store", model)
        rows = read_store(new / "store")
        assert {name: row["text"] for name, row in rows.items()} == {"0.wav": "zero", "1.wav": "one", "2.wav": "two"}
    assert model.call_count == 3


@pytest.mark.parametrize("action", ["none", "move", "copy"])
@pytest.mark.parametrize(
    ("before", "after", "expected", "computed_count"),
    [
        ("a,0.wav,0,0.1,old", "a,0.wav,0,0.1,new", ("a", 1, 0.1, "new"), 0),
        (",0.wav,,,old", ",0.wav,,,new", ("0.wav", 1, 0.1, "new"), 0),
        ("a,0.wav,0,0.1,x", "a,0.wav,0,0.05,x", ("a", 1, 0.05, "x"), 1),
        (",0.wav,0,0.1,x", ",0.wav,0.01,0.06,x", ("0-0.000-0.100", 1, 0.05, "x"), 1),
        ("a,0.wav,0,0.1,x", "a,3.wav,0,0.1,x", ("a", 4, 0.1, "x"), 1),
        ("a,0.wav,,,x", "a,1.wav,,,x", ("a", 2, 0.1, "x"), 0),
        (",0.wav,,,x", "a,0.wav,,,x", ("a", 1, 0.1, "x"), 0),
        (",0.wav,0,0.1,x", "a,0.wav,0,0.1,x", ("a", 1, 0.1, "x"), 0),
    ],
)
def test_corrected_manifest_row_has_one_current_row(
    before, after, expected, computed_count, action, resume, store, tmp_path
):
    directory = write_corpus(tmp_path / "corpus", (1, 2, 3, 4))
    lines = "id,file,start,end,text\ny,1.wav,,,y\nz,2.wav,,,z\n"
    resume(write_file(directory / "list.csv", lines + before), columns=["text"])
    if action != "none":
        directory = (shutil.move if action == "move" else shutil.copytree)(directory, tmp_path / "new")
    assert resume(write_file(directory / "list.csv", lines + after))[3] == computed_count
    actual = {(name, row["units"][0], row["duration"], row["text"]) for name, row in read_store(store).items()}
    if action == "copy" and expected[1] != 1:  # other audio does not replace a row whose original exists
        actual.remove(("a", 1, 0.1, "x"))
        expected = "a#2", *expected[1:]
    assert actual == {expected, ("y", 2, 0.1, "y"), ("z", 3, 0.1, "z")}


def test_file_edited_in_moved_directory_has_one_row(resume, store, tmp_path):
    resume(write_corpus(tmp_path / "old"))
    write_file((tmp_path / "old").rename(tmp_path / "new") / "1.wav", 7)
    assert resume(tmp_path / "new") == (1, 2, 0, 1)
    assert read_units(store) == {"0.wav": 1, "1.wav": 7, "2.wav": 3}


def test_swapped_renamed_and_duplicated_files_are_not_recomputed(resume, store, tmp_path):
    corpus = write_corpus(tmp_path / "corpus")
    run_ranks(corpus, store, ProbeModel(), 1)
    write_corpus(corpus, (2, 1))
    (corpus / "2.wav").rename(corpus / "renamed.wav")
    write_file(corpus / "copy.wav", 1)
    assert resume(corpus) == (3, 1, 0, 0)
    assert read_units(store) == {"0.wav": 2, "1.wav": 1, "2.wav": 3, "copy.wav": 1}


def test_reshuffled_archives_keep_their_rows(resume, store, tmp_path):
    for layout, counts in ((["ab", "cd"], (4, 0, 0, 4)), (["dac", "b"], (0, 4, 0, 0))):
        paths = [write_tar(tmp_path / f"{i}.tar", [(f"{x}.wav", ord(x)) for x in xs]) for i, xs in enumerate(layout)]
        assert resume(paths) == counts
        assert read_units(store) == {name: ord(name) for name in "abcd"}


@pytest.mark.parametrize("has_ids", [False, True])
def test_dataset_directory_saved_again_has_current_rows(has_ids, resume, store, tmp_path):
    import datasets

    for rows, counts in (([(1, "a"), (2, "b")], (2, 0, 0, 2)), ([(1, "new"), (3, "b")], (1, 1, 0, 1))):
        columns = {"audio": [{"bytes": encode_wav(value)} for value, _ in rows], "text": [text for _, text in rows]}
        datasets.Dataset.from_dict(columns | ({"id": ["x", "y"]} if has_ids else {})).save_to_disk(tmp_path / "saved")
        assert resume(tmp_path / "saved", columns=["text"]) == counts
        assert sorted((row["units"][0], row["text"]) for row in read_store(store).values()) == rows


@pytest.mark.parametrize("kind", ["manifests", "archives", "one manifest", "one archive", "pairs"])
def test_repeated_ids_become_distinct_and_are_kept(kind, model, store, tmp_path):
    entries = list(enumerate(["a", "a", "a#2", "a", "b"], 1))

    def make_source(selected):
        if kind == "pairs":
            return [(name, make_samples(value)) for value, name in selected]
        groups = {0: selected} if kind.startswith("one") else {entry[0]: [entry] for entry in selected}
        if "manifest" in kind:
            lines = {v: f"{name},{write_file(tmp_path / f'{v}.wav', v)}\n" for v, name in selected}
            texts = {key: "id,file\n" + "".join(lines[v] for v, _ in group) for key, group in groups.items()}
            return [write_file(tmp_path / f"{key}.csv", text) for key, text in texts.items()]
        for key, group in groups.items():
            audio = [{"bytes": encode_wav(value)} for value, _ in group]
            pq.write_table(pa.table({"id": [name for _, name in group], "audio": audio}), tmp_path / f"{key}.parquet")
        return [tmp_path / f"{key}.parquet" for key in groups]

    previous = {}
    for selected, world_size in ((entries[1::-1], 2), (entries, 3), (entries[::-1], 1), (entries, 2)):
        summary = run_ranks(make_source(selected), store, model, world_size)
        assert summary[:3] == (len(selected) - len(previous), len(previous), [])
        units = read_units(store)
        assert previous.items() <= units.items() and sorted(units.values()) == sorted(value for value, _ in selected)
        previous = units
    assert len(TokenDataset(store)) == model.call_count == 5


def test_id_that_is_a_stored_path_gets_own_row(resume, store, tmp_path):
    path = write_file(tmp_path / "0.wav", 1)
    items = [(str(path), make_samples(2)), ("0.wav", make_samples(3))]
    assert [resume(source)[:2] for source in (path, items, path, items)] == [(1, 0), (2, 0), (0, 1), (0, 2)]
    assert read_units(store) == {"0.wav": 1, str(path): 2, "0.wav#2": 3}


def test_changed_item_in_memory_replaces_its_row_when_pruning(resume, store):
    resume([("a", make_samples(1)), ("b", make_samples(2))])
    assert resume([("a", make_samples(3)), ("b", make_samples(2))], prune=True) == (1, 1, 0, 1)
    assert read_units(store) == {"a": 3, "b": 2}


def test_file_listed_twice_with_other_text_has_two_rows(resume, store, tmp_path):
    write_file(tmp_path / "0.wav", 1)
    for lines, counts in (("0.wav,x\n0.wav,y\n", (2, 0)), ("0.wav,y\n0.wav,x\n", (0, 2))):
        assert resume(write_file(tmp_path / "list.csv", "file,text\n" + lines), columns=["text"])[:2] == counts
        assert sorted(row["text"] for row in read_store(store).values()) == ["x", "y"]


@pytest.mark.parametrize("distinct_count", [1, 60])
def test_moved_files_with_one_name_are_matched_in_linear_time(distinct_count, resume, store, tmp_path, monkeypatch):
    for index in range(60):
        write_file(tmp_path / "old" / str(index) / "audio.wav", index % distinct_count)
    resume(tmp_path / "old")
    new, comparisons, commonprefix = (tmp_path / "old").rename(tmp_path / "new"), [], os.path.commonprefix
    monkeypatch.setattr(matching.os.path, "commonprefix", lambda paths: comparisons.append(1) or commonprefix(paths))
    assert resume(new) == (0, 60, 0, 0) and len(comparisons) <= 10 * 60
    assert all(row["file"] == str(new / row_id) for row_id, row in read_store(store).items())


@pytest.mark.parametrize("is_one_shard", [False, True])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["a\ud800", "b"], ["a\\ud800", "b"]),
        ([["\ud800"], {(1, 2): 3}], ['["\\ud800"]', "{(1, 2): 3}"]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([0.5, 2**60 + 1], ["0.5", str(2**60 + 1)]),
        ([2**70, 1], [str(2**70), "1"]),
        ([1, 0.5], [1.0, 0.5]),
        ([torch.tensor(7), np.int32(8)], [7, 8]),
        ([np.str_("a"), torch.tensor([1, 2])], ["a", "[1, 2]"]),
        ([{"x": np.float32(0.5)}, np.bool_(True)], ['{"x": 0.5}', "true"]),
    ],
)
def test_column_values_are_kept(values, expected, is_one_shard, resume, model, store):
    items = [{"id": index, "audio": make_samples(index), "value": value} for index, value in enumerate(values)]
    if is_one_shard:
        resume(items, columns=["value"])
    else:
        run_ranks(items, store, model, 2, columns=["value"])
    assert [row["value"] for _, row in sorted(read_store(store).items())] == expected
    assert resume(items) == (0, 2, 0, 0)


@pytest.mark.parametrize("format_name", ["torch", "numpy"])
def test_formatted_dataset_stores_plain_values(format_name, resume, store):
    import datasets

    dataset = datasets.Dataset.from_dict({"id": [3], "audio": [make_samples(1).tolist()], "speaker": [7]})
    resume(dataset.with_format(format_name), columns=["speaker"])
    assert [(row.id, row.metadata) for row in TokenDataset(store)] == [("3", {"speaker": 7})]


@pytest.mark.parametrize("prune", [False, True])
def test_open_dataset_keeps_reading_or_reports_change(prune, resume, store, tmp_path):
    resume(corpus := write_corpus(tmp_path / "corpus"))
    unread, reading = TokenDataset(store), TokenDataset(store, cache_bytes=0)
    expected = [row.units.tolist() for row in reading]
    resume(write_file(corpus / "new.wav", 4))
    assert [row.units.tolist() for row in TokenDataset(store)].count([4]) == 1
    resume(corpus / "new.wav" if prune else write_corpus(corpus, (5, 6)), prune=prune)
    assert [row.units.tolist() for row in reading] == expected
    with pytest.raises(InputError, match="store changed"):
        unread[0]


@pytest.mark.parametrize("model_options", [[], ["--preset", "sbs"]])
def test_store_resumes_with_its_own_settings(model_options, cli, clips, store, tmp_path):
    settings = ["--preset", "sbs", "--no-embeddings", "--channel", "1", "--column", "text"]
    cli("tokenize", write_file(tmp_path / "list.csv", "file,text\nclips/3.wav,x"), "--out", store, *settings)
    assert cli("tokenize", clips, "--out", store, *model_options)[0] == 0
    rows = read_store(store)
    assert len(rows) == 7 and rows["3.wav"]["text"] == "x" and "embeddings" not in rows["4.wav"]
    assert "embeddings was False and is now True" in cli("tokenize", clips, "--out", store, "--embeddings")[2]


@pytest.mark.parametrize("uri", ["file:///store", "s3://bucket/store", "hf://datasets/a/b"])
def test_uri_is_refused_before_any_write(uri, cli, clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("tokenize", clips, "--out", uri, "--preset", "sbs")
    assert status == 1 and "not a URI" in err and list(tmp_path.iterdir()) == [clips]


@pytest.mark.parametrize(("action", "computed_count"), [("none", 0), ("move", 0), ("copy", 3)])
def test_format_2_store_resumes_and_gains_digests(action, computed_count, resume, store, tmp_path):
    corpus = write_corpus(tmp_path / "corpus")
    for path in corpus.iterdir():
        os.utime(path, (1e9 + 0.5, 1e9 + 0.5))
    resume(corpus)
    downgrade_store(store)
    if action != "none":
        corpus = shutil.copytree(corpus, tmp_path / "new", copy_function=getattr(shutil, action))
    assert resume(corpus) == (0, 3, 0, computed_count)
    assert resume(shutil.copytree(corpus, tmp_path / "again", copy_function=shutil.copy)) == (0, 3, 0, 0)
    assert read_units(store) == {"0.wav": 1, "1.wav": 2, "2.wav": 3}


def test_format_2_store_with_repeated_ids_resumes_whole(resume, store, tmp_path):
    paths = [write_tar(tmp_path / f"{value}.tar", [("a.wav", value)]) for value in (1, 2)]
    resume(paths)
    downgrade_store(store, id=["a", "a"])
    assert len(TokenDataset(store)) == 2
    for source in (paths[:1], paths[::-1], paths):
        assert resume(source) == (0, len(source), 0, 0)
        assert read_units(store) == {"a": 1, "a#2": 2}


def test_format_2_row_is_replaced_if_only_its_units_changed(resume, store, tmp_path):
    resume(write_file(tmp_path / "0.wav", 1))
    downgrade_store(store)
    os.utime(write_file(tmp_path / "0.wav", 3), (1e9, 1e9))  # the same nucleus
    assert resume(tmp_path / "0.wav") == (1, 0, 0, 1) and read_units(store) == {"0.wav": 3}


def test_interrupted_replacement_is_not_computed_again(resume, store, tmp_path, monkeypatch):
    resume(corpus := write_corpus(tmp_path / "corpus"))
    os.utime(write_file(corpus / "1.wav", 7), (1e9, 1e9))
    with monkeypatch.context() as context, pytest.raises(SystemExit):
        context.setattr(StoreSession, "commit", lambda *_: sys.exit())
        resume(corpus)
    assert read_units(store)["1.wav"] == 2
    assert resume(corpus) == (1, 2, 0, 0) and read_units(store)["1.wav"] == 7
    assert not list(store.glob("__run__/staged/*"))


def test_format_2_store_with_colliding_suffixes_resumes_whole(resume, store, tmp_path):
    members = [("a.wav", 1), ("b.wav", 2), ("a.wav", 3), ("a#2.wav", 4)]
    resume(archive := write_tar(tmp_path / "shard.tar", members))
    (shard,) = store.glob("*.parquet")
    downgrade_store(store, id=[name.replace("#2#2", "#2") for name in pq.read_table(shard)["id"].to_pylist()])
    assert resume(archive)[:3] == (0, 4, 0) and sorted(read_units(store).values()) == [1, 2, 3, 4]


@pytest.mark.parametrize("is_archive", [False, True])
def test_corpora_that_share_most_files_keep_their_own_rows(is_archive, resume, store, tmp_path):
    for speaker, values in (("first", (1, 2, 3)), ("second", (1, 2, 4))):
        members = [(f"{index}.wav", value) for index, value in enumerate(values)]
        path = tmp_path / speaker
        resume(write_tar(path.with_suffix(".tar"), members) if is_archive else write_corpus(path, values))
    assert sorted(read_units(store).values()) == [1, 2, 3, 4]


def test_corpus_that_shares_most_files_with_unmounted_one_keeps_its_rows(resume, store, tmp_path):
    first = write_corpus(tmp_path / "first", (1, 2, 3))
    for path in first.iterdir():
        os.utime(path, (1e9, 1e9))
    resume(first)
    first.rename(tmp_path / "unmounted")
    resume(write_corpus(tmp_path / "second", (1, 2, 4)))
    assert sorted(read_units(store).values()) == [1, 2, 3, 4]


def test_list_of_paths_keeps_ids_and_text_of_manifest(resume, store, tmp_path):
    write_corpus(tmp_path)
    manifest = write_file(tmp_path / "list.csv", "id,file,text\na,0.wav,zero\na,1.wav,one\n,2.wav,two\n")
    paths = write_file(tmp_path / "paths.txt", "1.wav\n2.wav\n")
    for seconds, source in enumerate((manifest, paths, paths, manifest)):
        for path in tmp_path.glob("*.wav"):
            os.utime(path, (seconds, seconds))
        resume(source, columns=["text"])
        texts = {row_id: row["text"] for row_id, row in read_store(store).items()}
        assert texts == {"a": "zero", "a#2": "one", "2.wav": "two"}


def test_item_in_memory_without_columns_keeps_stored_text(resume, store):
    resume([{"id": "a", "audio": make_samples(1), "text": "one"}], columns=["text"])
    assert resume([("a", make_samples(1))]) == (0, 1, 0, 0)
    assert read_store(store)["a"]["text"] == "one"


def test_column_removed_from_manifest_row_becomes_null(resume, store, tmp_path):
    write_corpus(tmp_path)
    resume(write_file(tmp_path / "list.jsonl", '{"file": "0.wav", "text": "zero"}'), columns=["text"])
    resume(write_file(tmp_path / "list.jsonl", '{"file": "0.wav"}'))
    assert read_store(store)["0.wav"]["text"] is None


@pytest.mark.parametrize(("value", "text"), [(1, "corrected"), (7, "German"), (7, "corrected")])
def test_manifest_updates_own_row_of_shared_file(value, text, resume, store, tmp_path):
    write_file(tmp_path / "0.wav", 1)
    manifests = [write_file(tmp_path / f"{n}.csv", f"id,file,text\na,0.wav,{n}\n") for n in ("English", "German")]
    resume(manifests, columns=["text"])
    write_file(tmp_path / "0.wav", value)
    resume(write_file(manifests[1], f"id,file,text\na,0.wav,{text}\n"))
    actual = {row_id: (row["units"][0], row["text"]) for row_id, row in read_store(store).items()}
    assert actual == {"a": (1, "English"), "a#2": (value, text)}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("0.wav,x", "copy.wav,corrected", [1]),
        ("0.wav,x\n1.wav,y", "2.wav,x\n1.wav,y", [2, 3]),
        ("0.wav,x\n1.wav,x", "2.wav,x\n1.wav,x", [1, 2, 3]),  # the text identifies no row
        ("0.wav,x\n1.wav,y", "2.wav,x\n3.wav,y", [1, 2, 3, 4]),  # another speaker reads the same prompts
    ],
)
def test_corrected_path_without_id_is_matched_by_audio_or_unique_text(before, after, expected, resume, store, tmp_path):
    write_file(write_corpus(tmp_path, (1, 2, 3, 4)) / "copy.wav", 1)
    for lines in (before, after, after):
        resume(write_file(tmp_path / "list.csv", f"file,text\n{lines}\n"), columns=["text"])
    assert sorted(read_units(store).values()) == expected


def test_copied_format_2_store_keeps_one_row_for_file_without_syllables(clips, store, tmp_path):
    write_file(clips / "silence.wav", 0)
    tokenize(clips, store, "sbs")
    expected = read_store(store)
    downgrade_store(store)
    tokenize(shutil.copytree(clips, tmp_path / "copy", copy_function=shutil.copy), store)
    assert expected["silence.wav"]["start"] == [] and read_store(store).keys() == expected.keys()
