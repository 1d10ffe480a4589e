"""Smoke tests of the code that depends on other libraries. `make test-newest` runs them on the newest releases."""

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import SAMPLE
from helpers import get_times

import findsylls
from findsylls.corpus.dataset import TokenDataset
from findsylls.export import export

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.slow
def test_segment_evaluate_plot_and_finetune_run(cli, shared, tmp_path):
    directory = shared / "inputs" / "annotations" / "clean"
    for command in (
        ["segment", directory, shared / "inputs" / "audio" / "late.mp4", "--elan", "--out", tmp_path / "tiers"],
        ["evaluate", directory, "--preset", "tagger", "--preset", "theta"],
        ["plot", directory / "a.flac", "--out", tmp_path / "a.png"],
        ["finetune", directory, "--steps", 2, "--out", tmp_path / "model"],
    ):
        assert cli(*command)[0] == 0, command
    assert findsylls.rates(SAMPLE, tmp_path / "model").to_pandas().syllables[0] == pytest.approx(56, abs=2)


def test_tokenize_default_writes_units(units, cli, speech, tmp_path):
    assert cli("tokenize", SAMPLE, "--out", tmp_path / "store")[0] == 0
    (row,) = TokenDataset(tmp_path / "store")
    assert row.units.tolist() == units(speech).units[0].tolist() and row.embeddings.shape == (len(row.units), 256)


@pytest.mark.slow
def test_default_model_exports(cli, tagger, speech, tmp_path):
    export(tagger, tmp_path / "a.onnx")
    inputs = {"waveform": speech[None].numpy(), "lengths": np.array([len(speech)])}
    (end,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["end"], inputs)
    np.testing.assert_allclose(end[0], get_times(tagger(speech))[:, 2], atol=1e-3)
    status, _, err = cli("export", "--out", tmp_path / "a.pt")
    assert status == 0 if hasattr(torch.jit, "script") else "torchscript" in err
