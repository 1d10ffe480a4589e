import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import simulated
import torch
from helpers import get_times, write_textgrid
from tiny_checkpoints import write_checkpoints, write_whisper

from findsylls import Syllabifier
from findsylls.cli import main
from findsylls.io.download import DownloadError, fetch_file

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "samples" / "speech.flac"
SHARED = Path(os.environ.get("FINDSYLLS_SHARED", ROOT.parent / "shared"))


def skip_or_fail(reason):
    """Skip for a missing resource, except in CI, which must have them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        skip_or_fail(f"the reference data is not in {SHARED} (set FINDSYLLS_SHARED)")
    return SHARED


@pytest.fixture(scope="session")
def dev(shared):
    return shared / "corpus" / "dev"


@pytest.fixture(scope="session")
def praat():
    """A function that runs a Praat script and returns its stdout."""
    if not shutil.which("praat"):
        skip_or_fail("Praat is not installed")
    return lambda *arguments: subprocess.check_output(["praat", "--no-pref-files", "--run", *arguments], text=True)


@pytest.fixture(scope="session")
def speech():
    """The sample recording, stored as an array, since a GPU machine may have no audio decoder."""
    return torch.from_numpy(np.load(ROOT / "tests" / "speech.npy") / np.float32(32_768))


@pytest.fixture(scope="session")
def long_speech(speech):
    """About 90 s, with a quiet part and a pause."""
    pause = 1e-4 * torch.randn(50_000, generator=torch.Generator().manual_seed(0))
    return torch.cat([speech, speech[3000:] / 20, pause, *[speech[: -777 * index] for index in range(1, 6)]])


@pytest.fixture
def clips(tmp_path, speech):
    """A directory of seven recordings, from 0 to 4.5 s long."""
    import soundfile

    (tmp_path / "clips").mkdir()
    for index in range(7):
        soundfile.write(tmp_path / "clips" / f"{index}.wav", speech[9000 * index :][: 12_000 * index], 16_000)
    return tmp_path / "clips"


@pytest.fixture(scope="session")
def tagger():
    return Syllabifier.from_preset()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Small random encoders in each published layout: name -> (path, the transformers model with those weights)."""
    directory = tmp_path_factory.mktemp("checkpoints")
    return write_checkpoints(directory) | write_whisper(directory)


@pytest.fixture(scope="session")
def units():
    try:
        return Syllabifier.from_preset("units")
    except DownloadError as error:
        skip_or_fail(str(error))


@pytest.fixture(scope="session")
def large(units):
    return units.replace(pooler=None, codebook=None)


@pytest.fixture(scope="session")
def wav2vec2():
    name = "facebook/wav2vec2-base-960h"
    try:
        fetch_file(name, "model.safetensors")
    except DownloadError as error:
        skip_or_fail(str(error))
    return name


@pytest.fixture(params=[simulated.DEVICE_TYPE, "cuda", "mps"])
def accelerator(request, monkeypatch):
    if request.param == simulated.DEVICE_TYPE:
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda _=None: False)  # it rejects this device type
        with simulated.SimulatedDeviceMode():
            yield request.param
        return
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"no {request.param} device")
    # cuDNN's default, TF32, is too imprecise for a comparison with the CPU.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs the command line in this process, and returns the exit status, stdout and stderr."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["findsylls", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        code = exit_info.value.code
        return (1, out, err + code) if isinstance(code, str) else (code, out, err)

    return run_command


@pytest.fixture
def workspace(tmp_path, monkeypatch, tagger, speech):
    """The working directory that the docs assume: the sample, and annotated speech in `recordings`."""
    import soundfile

    shutil.copytree(SAMPLE.parent, tmp_path / "samples")
    (tmp_path / "recordings").mkdir()
    for index, name in enumerate(["story", "interview", "ba-1"]):  # the recipes hold out speaker ba
        clip = speech[1111 * index :]
        soundfile.write(tmp_path / "recordings" / f"{name}.wav", clip, 16_000)
        times = get_times(tagger(clip)).round(3).tolist()
        write_textgrid(
            tmp_path / "recordings" / f"{name}.TextGrid",
            utterances=[(0.0, 12.0, "all")],
            words=[(times[k][0], times[k + 1][2], f"w{k}") for k in range(0, len(times) - 1, 2)],
            syllables=[(start, end, f"s{k % 9}") for k, (start, _, end) in enumerate(times)],
            phones=[(nucleus - 0.005, nucleus + 0.005, "a") for _, nucleus, _ in times],
        )
    monkeypatch.chdir(tmp_path)
    return tmp_path
