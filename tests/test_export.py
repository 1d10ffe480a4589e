"""Exported files match the eager model, in a process that never imports this package."""

import pickle
import subprocess
import sys

import pytest
import torch
from helpers import add_codebook, build_preset, pad_batch

from findsylls import InputError
from findsylls.export import export
from findsylls.presets import PRESETS
from findsylls.presets.recombine import POOLERS

CHECK_SCRIPT = """
import pathlib, pickle, sys
import numpy as np
batches, expected = pickle.loads(pathlib.Path("expected").read_bytes())
for name, outputs in expected.items():
    if name.endswith(".onnx"):
        import onnxruntime
        session = onnxruntime.InferenceSession(name)
        names = [output.name for output in session.get_outputs()]
        run = lambda waveform, lengths: dict(zip(names, session.run(None, {"waveform": waveform, "lengths": lengths})))
        assert "torch" not in sys.modules
    else:
        import torch
        model = torch.jit.load(name) if name.endswith(".pt") else torch.export.load(name).module()
        to_dict = dict if name.endswith(".pt2") else lambda out: out._asdict()
        run = lambda *batch: to_dict(model(*map(torch.from_numpy, batch)))
    for batch, fields in 2 * list(zip(batches, outputs)):  # TorchScript optimizes after the first calls
        actual = {field: value for field, value in run(*batch).items() if value is not None}
        assert actual.keys() == fields.keys(), name
        for field, value in fields.items():
            np.testing.assert_allclose(actual[field], value, atol=1e-3, rtol=1e-4, err_msg=f"{name}: {field}")
assert not {"findsylls", "torchaudio", "einops", "transformers"} & set(sys.modules)
"""


def assert_exports_match_eager(models, speech, directory):
    batches = [
        pad_batch([speech[:30_000], speech[:0], speech[50_000:91_001]], 0.0),
        pad_batch([speech[9000:26_000]]),
        pad_batch([speech.repeat(2)[:390_000], speech[:192_100]], 0.0),  # several windows
        pad_batch([torch.zeros(100)]),
    ]
    expected = {}
    for name, model in models.items():
        export(model, directory / name)
        outputs = [model(*batch)._asdict() for batch in batches]
        expected[name] = [{key: value.numpy() for key, value in out.items() if value is not None} for out in outputs]
    (directory / "expected").write_bytes(
        pickle.dumps(([[part.numpy() for part in batch] for batch in batches], expected))
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", CHECK_SCRIPT], cwd=directory, check=True)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_every_preset_exports_to_torchscript(tiny, speech, tmp_path):
    models = {
        f"{name}.pt": add_codebook(
            build_preset(name, tiny, pooler=list(POOLERS)[k % 4]), speech, collapse_silence=k % 3 == 1
        )
        for k, name in enumerate(PRESETS)
    }
    assert_exports_match_eager(models, speech, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_taggers_export_with_poolers_and_codebooks(suffix, tiny, speech, tmp_path):
    poolers = {"onnx": ["mean", "median"], "pt2": ["max", "onc"]}[suffix]
    models = {f"units.{suffix}": add_codebook(build_preset("units", tiny), speech)}
    for pooler in poolers:
        models[f"{pooler}.{suffix}"] = add_codebook(
            build_preset("tagger", tiny, pooler=pooler), speech, collapse_silence=pooler == poolers[0]
        )
    assert_exports_match_eager(models, speech, tmp_path)
    with pytest.raises(InputError, match="cannot be written as ONNX or .pt2"):
        export("paper-sbs", tmp_path / f"units.{suffix}")  # the overwrite check accepted the earlier export


def test_missing_torchscript_error_lists_alternatives(cli, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    status, _, err = cli("export", "--out", tmp_path / "a.pt")
    assert status == 1 and all(text in err for text in ("torchscript", ".onnx", ".pt2"))
