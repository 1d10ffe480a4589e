"""Writing, resuming, moving and reading a token store."""

import pickle
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import assert_store_matches, get_times, read_rows, wait_until
from torch.utils.data import DataLoader

from findsylls import InputError, Syllabifier, fit_units, tokenize
from findsylls.corpus.dataset import TokenDataset, collate
from findsylls.data.discovery import CorpusIndex
from findsylls.inference.loop import run_inference
from findsylls.store.session import StoreOptions
from findsylls.store.writer import TokenStore


def test_store_opens_in_pandas_datasets_and_torch(cli, clips, tmp_path):
    import datasets

    store = tmp_path / "store"
    assert cli("tokenize", clips, "--out", store, "--preset", "tagger")[0] == 0
    assert_store_matches(store, clips, "tagger")
    table, channels = pd.read_parquet(store).sort_values("file"), Syllabifier.from_preset().frontend.channels
    assert table.duration.tolist() == [0.75 * index for index in range(7)]
    assert len(table.embeddings.iloc[3][0]) == channels
    for arguments in ({"path": str(store)}, {"path": "parquet", "data_dir": str(store)}):
        assert len(datasets.load_dataset(**arguments, split="train", cache_dir=tmp_path / "cache")) == 7
    batch = next(iter(DataLoader(TokenDataset(store), 7, shuffle=True, collate_fn=collate)))
    assert batch.embeddings.shape[::2] == (7, channels) and batch.mask.sum() == table.start.map(len).sum()


def test_resume_processes_only_new_changed_and_failed_files(cli, clips, tmp_path, monkeypatch, speech):
    store = tmp_path / "store"
    (clips / "7.wav").write_text("not audio")
    status, _, err = cli("tokenize", clips, "--out", store, "--preset", "sbs")
    assert status == 1 and "7.wav: not audio" in err
    assert [row["file"] for row in read_rows(store / "__run__" / "unreadable.csv")] == [str(clips / "7.wav")]

    soundfile.write(clips / "7.wav", speech.repeat(6), 16_000)  # long enough to be chunked
    soundfile.write(clips / "3.wav", speech[100_000:136_000], 16_000)  # the same size as before
    monkeypatch.chdir(clips)
    status, _, err = cli("tokenize", *sorted(Path().iterdir(), reverse=True), "--out", store, "--preset", "sbs")
    assert status == 0 and "2 recordings were added, 6 were already stored and 0 failed" in err
    assert not read_rows(store / "__run__" / "unreadable.csv")
    assert "0 recordings were added, 8 were" in cli("tokenize", clips, "--out", store, "--preset", "sbs")[2]
    rows = {Path(row.file).name: row for row in TokenDataset(store)}
    assert len(rows) == len(TokenDataset(store)) == 8
    expected = get_times(Syllabifier.from_preset("sbs")(speech[100_000:136_000]))
    np.testing.assert_allclose(rows["3.wav"].times, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "difference"),
    [
        (["--pooler", "max"], "pooler was MeanPooler and is now MaxPooler"),
        (["--channel", "1"], "channel was None and is now 1"),
    ],
)
def test_resume_refuses_other_settings(arguments, difference, cli, clips, tmp_path):
    cli("tokenize", clips / "3.wav", "--out", tmp_path / "store", "--preset", "tagger")
    status, _, err = cli("tokenize", clips, "--out", tmp_path / "store", *arguments)
    assert status == 1 and difference in err and len(TokenDataset(tmp_path / "store")) == 1


DELAYED_RUN = """
import sys, time
from lightning import Callback, Trainer
from findsylls import Syllabifier
from findsylls.corpus.predict import Predictor, Recordings, StoreWriter

class DelayCallback(Callback):
    def on_predict_batch_end(self, *_):
        time.sleep(0.5)

writer = StoreWriter(sys.argv[2], shard_bytes=1)
trainer = Trainer(accelerator="cpu", logger=False, callbacks=[writer, DelayCallback()])
trainer.predict(Predictor(Syllabifier.from_preset("sbs", pooler="mean")), datamodule=Recordings(sys.argv[1], seconds=1))
"""


@pytest.mark.slow
def test_killed_run_resumes(clips, tmp_path):
    store = TokenStore(tmp_path / "store")
    with subprocess.Popen([sys.executable, "-c", DELAYED_RUN, clips, store.directory], cwd=tmp_path) as process:
        wait_until(lambda: len(store.list_shards()) >= 2 or process.poll() is not None)
        process.kill()
    assert process.returncode == -signal.SIGKILL and 2 <= len(TokenDataset(store.directory)) < 7
    (store.directory / ".half-written.partial").write_bytes(b"PAR1")
    tokenize(sorted(clips.iterdir(), reverse=True), store.directory)
    assert_store_matches(store.directory, clips)
    assert not list(store.directory.glob(".*"))


def test_full_disk_loses_no_rows(clips, tmp_path):
    store = tmp_path / "store"
    tokenize(clips / "3.wav", store, "sbs")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            tokenize(clips, store)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(pd.read_parquet(store)) == 1
    tokenize(clips, store)
    assert_store_matches(store, clips)


def test_superseded_session_cannot_append(tagger, speech, tmp_path):
    old = TokenStore(tmp_path).start_session(tagger, StoreOptions(embeddings=False))
    for outcome in run_inference(tagger, old.iter_pending_items(CorpusIndex(speech[:8000]))):
        old.add(outcome)
    tokenize(speech[:8000], tmp_path, tagger, embeddings=False)
    with pytest.raises(InputError, match="taken over"):
        old.flush()
    assert len(TokenDataset(tmp_path)) == 1


@pytest.mark.parametrize(
    ("names", "is_copy"),
    [(["store", "clips"], False), (["store", "clips"], True), (["store"], False), (["clips"], False)],
)
def test_store_resumes_after_move(names, is_copy, clips, tmp_path):
    old, new = tmp_path / "old", tmp_path / "elsewhere" / "new"
    shutil.copytree(clips, old / "clips")
    tokenize(old / "clips", old / "store", "sbs")
    for name in names:
        shutil.copytree(old / name, new / name)
        if not is_copy:
            shutil.rmtree(old / name)
    store, corpus = ((new if name in names else old) / name for name in ("store", "clips"))
    assert tokenize(corpus, store)[:3] == (0, 7, [])  # without a model, the store's own is used
    assert_store_matches(store, corpus)
    assert sorted(row.id for row in TokenDataset(store)) == [f"{index}.wav" for index in range(7)]


def test_dataset_rows_do_not_depend_on_cache_or_order(clips, tmp_path):
    tokenize(clips, tmp_path / "store", "tagger")
    expected, uncached = list(TokenDataset(tmp_path / "store")), TokenDataset(tmp_path / "store", cache_bytes=0)
    for dataset in (uncached, pickle.loads(pickle.dumps(uncached))):
        for index in np.random.default_rng(0).permutation(7).tolist():
            np.testing.assert_equal(tuple(dataset[index]), tuple(expected[index]))
    assert TokenDataset(tmp_path / "store", embeddings=False)[-1].embeddings is None


def test_duplicated_or_corrupt_shard_is_refused(clips, tmp_path):
    store = TokenStore(tmp_path / "store")
    tokenize(clips, store.directory, "sbs")
    (shard,) = store.list_shards()
    copy = shutil.copy(shard, shard.with_name("part-copy.parquet"))
    for open_store in (TokenDataset, lambda path: tokenize(clips, path), lambda path: fit_units(path, 2)):
        with pytest.raises(InputError, match="repeats rows"):
            open_store(store.directory)
    copy.unlink()
    value = next(row for row in TokenDataset(store.directory) if len(row.times)).embeddings[0, 0].tobytes()
    shard.write_bytes(shard.read_bytes().replace(value, np.float32("nan").tobytes()))
    for read_store in (lambda path: list(TokenDataset(path)), lambda path: fit_units(path, 2)):
        with pytest.raises(InputError, match="NaN"):
            read_store(store.directory)


@pytest.mark.slow
def test_single_process_does_not_import_lightning(clips, tmp_path):
    code = "import sys, findsylls; findsylls.tokenize(*sys.argv[1:], 'sbs'); sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, clips, tmp_path / "store"]).returncode == 0
    assert_store_matches(tmp_path / "store", clips)
