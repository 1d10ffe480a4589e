"""Saving and loading of models, and the overwrite protection of every output."""

import json
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from conftest import SAMPLE
from helpers import add_codebook, assert_equal, make_consecutive_intervals, write_textgrid
from torch import nn

from findsylls import InputError, Syllabifier, cues, tokenize


def test_model_loads_by_hub_id(tagger, speech, tmp_path, monkeypatch):
    tagger.save_pretrained(tmp_path / "someone" / "model")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name, **_: tmp_path / repository / name)
    assert_equal(Syllabifier.from_pretrained("someone/model")(speech), tagger(speech))


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda config, tensors: tensors.pop("frontend.stem.bias"), "stem.bias"),
        (lambda config, tensors: tensors["frontend.stem.bias"].fill_(torch.nan), "stem.bias contains NaN"),
        (lambda config, tensors: config.update(format_version=4), "newer findsylls"),
        (lambda config, tensors: config["model"]["segmenter"].pop("threshold"), "lacks the key 'threshold'"),
        (lambda config, tensors: config["model"]["segmenter"].update(treshold=1), "unknown key 'treshold'"),
        (lambda config, tensors: config["model"]["segmenter"].update(threshold="high"), "cannot take 'high'"),
        (lambda config, tensors: config["model"].update(segmenter=None), "cannot take None as 'segmenter'"),
        (lambda config, tensors: config["model"].update(context=-1), "context=-1 is outside"),
        (lambda config, tensors: config["model"]["frontend"].update(channels=10**9), "channels=1000000000 exceeds"),
    ],
)
def test_corrupt_model_is_rejected(corrupt, reason, tagger, tmp_path):
    tagger.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    corrupt(config, tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=reason):
        Syllabifier.from_pretrained(tmp_path)


@pytest.mark.parametrize("change", ["trained", "bfloat16", "float64"])
def test_modified_model_with_codebook_round_trips(change, speech, tmp_path):
    model = add_codebook(Syllabifier.from_preset(pooler="mean"), speech)
    if change == "trained":
        model.frontend.stem.bias += 0.01
    else:
        model.to(getattr(torch, change))
    model.save_pretrained(tmp_path)
    loaded = Syllabifier.from_pretrained(tmp_path)
    assert loaded(speech).units.equal(model(speech).units) and loaded(speech).counts > 40
    assert loaded.replace(pooler=loaded.pooler).codebook is loaded.codebook


def test_saving_rejects_unserializable_stage(tagger, tmp_path):
    class Doubling(cues.LocalCosine):
        def __init__(self, radius=1):
            super().__init__(2 * radius)

    for readout in (nn.Sequential(cues.Standardize()), Doubling()):
        with pytest.raises(InputError, match=f"{type(readout).__name__} cannot be saved"):
            tagger.replace(readout=readout).save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_hub_encoder_is_stored_only_if_modified(units, speech, tmp_path):
    expected = units(speech[:40_000])
    units.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size < 20e6
    loaded = Syllabifier.from_pretrained(tmp_path)
    assert_equal(loaded(speech[:40_000]), expected)
    loaded.frontend.encoder.network.blocks.conv1.bias += 0.1
    loaded.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size > 80e6
    assert_equal(Syllabifier.from_pretrained(tmp_path)(speech[:40_000]), loaded(speech[:40_000]))


def test_mismatched_local_encoder_is_rejected(tiny):
    with pytest.raises(InputError, match="whisper: "):
        Syllabifier.from_preset("units", encoder=tiny["whisper"][0])


def test_offline_tokenize_suggests_alternatives(cli, tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    status, _, err = cli("tokenize", SAMPLE, "--out", tmp_path / "store")
    assert status == 1 and "hf download openai/whisper-base" in err and "--preset tagger" in err
    assert not (tmp_path / "store").exists()


@pytest.fixture
def snapshot_files(tmp_path, monkeypatch, tagger):
    monkeypatch.chdir(tmp_path)
    write_textgrid(tmp_path / "corpus" / "a.TextGrid", syllables=make_consecutive_intervals("ba" * 15))
    shutil.copy(SAMPLE, "corpus/a.flac")
    for name in ("theirs.csv", "theirs.jsonl", "theirs.png", "theirs.onnx"):
        (tmp_path / name).write_text("file,start,end,note\r\na.flac,0,1,mine\r\n")
    torch.save({"weight": torch.zeros(1)}, "theirs.pt")
    (tmp_path / "foreign").mkdir()
    safetensors.torch.save_file({"weight": torch.zeros(1)}, "foreign/model.safetensors")
    tagger.save_pretrained("model")
    tokenize("corpus", "store", "sbs")
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_outputs_never_overwrite_foreign_files(cli, snapshot_files, monkeypatch):
    before = snapshot_files()
    monkeypatch.setattr(Syllabifier, "forward", lambda *_: pytest.fail("inference ran before the output check"))
    files = [
        "corpus/a.flac",
        "corpus/a.TextGrid",
        "theirs.csv",
        "theirs.jsonl",
        "theirs.png",
        "theirs.pt",
        "theirs.onnx",
    ]
    directories = ["store", "store/__run__/model", "model"]
    for command, outputs in {
        "segment corpus --out": [*files, *directories, "store/a.csv"],
        "rate corpus --out": [*files, *directories],
        "evaluate corpus --per-file": [*files, *directories],
        "evaluate corpus --error-tiers": [*files, *directories],
        "plot corpus/a.flac --out": [*files, *directories],
        "export --out": [*files, *directories],
        "tokenize corpus --preset sbs --out": [*files, "corpus", "model", "foreign", "store/inner"],
        "fit-units store --units 2 --out": [*files, *directories, "foreign"],
        "fit-units store --units 2 --overwrite --out": ["store", "store/__run__/model", "foreign"],
        "finetune corpus --out": [*files, *directories, "corpus", "foreign"],
        "finetune corpus --model model --overwrite --out": ["model"],
    }.items():
        for out in outputs:
            status, _, err = cli(*command.split(), out)
            assert status == 1 and out.split("/")[0] in err, (command, out, err)
    assert snapshot_files() == before


@pytest.mark.slow
def test_command_overwrites_its_previous_output(cli, snapshot_files):
    for command in (
        *(f"segment corpus --out a.{suffix}" for suffix in ("csv", "jsonl")),
        *(f"plot corpus/a.flac --end 1 --out a.{suffix}" for suffix in ("png", "pdf", "svg", "jpg")),
        "rate corpus --tier syllables --out rates.csv",
        "evaluate corpus --per-file scores.csv",
        "fit-units store --units 2 --overwrite --out model",
    ):
        assert [cli(*command.split())[0] for _ in range(2)] == [0, 0], command
    assert "not an unchanged output of this command" in cli("rate", "corpus", "--out", "a.csv")[2]


@pytest.mark.parametrize(
    "command",
    [
        "evaluate corpus --resamples 10000000000",
        "evaluate corpus --tolerance nan",
        "evaluate corpus --shift inf",
        "rate corpus --min-pause nan",
        "plot corpus/a.flac --end 1e30",
        "fit-units store --units 1000000000000 --out new",
        "tokenize corpus --preset sbs --devices 100000 --out new",
        "tokenize corpus --preset sbs --nodes 2 --out new",
        "finetune corpus --steps 1000000000000 --out new",
    ],
)
def test_out_of_range_option_is_rejected(command, cli, snapshot_files):
    status, _, err = cli(*command.split())
    assert status in (1, 2) and "error: " in err.lower()


def test_failed_write_keeps_previous_plot(cli, snapshot_files):
    cli("plot", "corpus/a.flac", "--end", 1)
    before, limits = snapshot_files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        assert cli("plot", "corpus/a.flac", "--end", 2)[0] == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot_files() == before


SIGTERM_SCRIPT = """
import os, signal, sys
from unittest.mock import patch
from findsylls.cli import main
patch(sys.argv.pop(1), lambda *_: os.kill(os.getpid(), signal.SIGTERM)).start()
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "lightning.LightningModule.on_train_batch_end finetune corpus --overwrite --out model",
        "findsylls.store.session.StoreSession.add tokenize corpus --preset sbs --out new-store",
    ],
)
def test_sigterm_stops_command_with_nonzero_status(command, snapshot_files, tmp_path):
    before = (tmp_path / "model" / "model.safetensors").read_bytes()
    process = subprocess.run([sys.executable, "-c", SIGTERM_SCRIPT, *command.split()], timeout=300)
    assert (
        process.returncode == 128 + signal.SIGTERM and (tmp_path / "model" / "model.safetensors").read_bytes() == before
    )
