"""`tokenize` in several processes, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import assert_store_matches, wait_until

from findsylls import InputError
from findsylls.corpus.dataset import TokenDataset
from findsylls.jobs.distributed import get_process_counts
from findsylls.store.writer import TokenStore

pytestmark = pytest.mark.slow
COMMAND = [sys.executable, "-m", "findsylls", "tokenize", "--preset", "sbs", "--device", "cpu"]
ALLOCATION = "SLURM_JOB_ID=7 SLURM_JOB_NAME=job SLURM_NODELIST=127.0.0.1"
SBATCH = f"{ALLOCATION} SLURM_NTASKS=4 SLURM_NNODES=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0"
SRUN = f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_NNODES=1 SLURM_PROCID={{0}} SLURM_LOCALID={{0}}"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def test_two_processes_on_one_machine(clips, tmp_path):
    def run_tokenize(source):
        arguments = [source, "--out", tmp_path / "store", "--devices", "2"]
        return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=180)

    assert run_tokenize(clips / "2.wav").returncode == 0  # fewer files than processes
    for name in ("x.flac", "y.flac"):
        (clips / name).write_text("not audio")
    soundfile.write(clips / "7.wav", np.zeros(100), 16_000)
    second = run_tokenize(clips)  # nine files, with an unreadable one for each process
    assert second.returncode == 1 and "7 recordings were added" in second.stderr
    assert second.stderr.count("not audio") == 2
    assert_store_matches(tmp_path / "store", clips)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch_tasks(command, variables, count=2):
    """Start `count` processes. In `variables`, `{0}` is the rank."""
    environment = os.environ | {"MASTER_PORT": find_free_port()}
    assignments = [dict(pair.split("=") for pair in variables.format(rank).split()) for rank in range(count)]
    return [subprocess.Popen(command, env=environment | own, stderr=subprocess.PIPE, text=True) for own in assignments]


def wait_for_tasks(tasks):
    try:
        messages = [task.communicate(timeout=300)[1] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    return [task.returncode for task in tasks], messages


def launch_two_nodes(launcher, clips, store):
    variables = {
        "manual": "MASTER_ADDR=127.0.0.1 NODE_RANK={0}",
        "torchrun": "MASTER_ADDR=127.0.0.1 RANK={0} GROUP_RANK={0} LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1",
        "SLURM": f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_NNODES=2 SLURM_PROCID={{0}} SLURM_LOCALID=0",
    }[launcher]
    return launch_tasks([*COMMAND, clips, "--out", store, *["--nodes", "2"] * (launcher == "manual")], variables)


def test_two_nodes_resume_after_one_is_killed(clips, tmp_path, speech):
    store = TokenStore(tmp_path / "store")
    soundfile.write(clips / "00.wav", speech.repeat(900), 16_000)  # three hours, for the second node
    first, second = launch_two_nodes("manual", clips, store.directory)
    wait_until(lambda: store.list_shards() or first.poll() is not None)  # the first has finished its share
    second.kill()
    assert first.wait(120) == 1 and "Another process has stopped" in first.stderr.read()
    assert 0 < len(TokenDataset(store.directory)) < 8
    (clips / "00.wav").unlink()
    for launcher in ("torchrun", "SLURM"):
        nodes = launch_two_nodes(launcher, clips, store.directory)
        messages = [node.communicate(timeout=120)[1] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], messages
        assert ["were added" in text for text in messages] == [True, False]
        assert_store_matches(store.directory, clips)
        for name in "ab":
            shutil.copy(clips / "2.wav", clips / f"{launcher}-{name}.wav")


@pytest.mark.parametrize(
    ("variables", "options", "task_count"),
    [(SBATCH, [], 1), (SBATCH, ["--devices", "2"], 1), (SRUN, [], 2)],
    ids=["sbatch", "sbatch with devices", "srun"],
)
def test_slurm_launch_stores_each_recording_once(variables, options, task_count, clips, tmp_path):
    command = [*COMMAND, clips, "--out", tmp_path / "store", *options]
    statuses, messages = wait_for_tasks(launch_tasks(command, variables, task_count))
    assert statuses == [0] * task_count, messages
    assert "".join(messages).count("were added") == 1
    assert_store_matches(tmp_path / "store", clips)


def test_torchrun_launch_stores_each_recording_once(clips, tmp_path):
    command = [*TORCHRUN, f"--master-port={find_free_port()}", *COMMAND[1:], clips, "--out", tmp_path / "store"]
    statuses, messages = wait_for_tasks(launch_tasks(command, "", 1))
    assert statuses == [0] and messages[0].count("were added") == 1, messages
    assert_store_matches(tmp_path / "store", clips)


def test_missing_rank_times_out(clips, tmp_path):
    program = "import findsylls.cli, findsylls.jobs.cluster as c; c.RENDEZVOUS_TIMEOUT /= 100; findsylls.cli.main()"
    command = [sys.executable, "-c", program, *COMMAND[3:], clips, "--out", tmp_path / "store"]
    statuses, (message,) = wait_for_tasks(launch_tasks(command, SRUN, 1))
    assert statuses == [1] and "could not connect to all 2 processes" in message and "Traceback" not in message


def test_process_counts_follow_the_launcher(monkeypatch):
    def get_counts(variables, devices=None, nodes=None):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.format(0).split()))
        return get_process_counts(devices, nodes)

    assert get_counts(f"{SBATCH} SLURM_STEP_ID=4294967290") == (1, 1)  # the shell of salloc
    assert get_counts(f"{SRUN} SLURM_NTASKS=3 SLURM_NNODES=2") == (2, 2)
    assert get_counts(f"{SRUN} SLURM_NNODES=2", devices=4) == (4, 2)  # each task starts its machine's processes
    with pytest.raises(InputError, match="do not match the 2 processes"):
        get_counts(SRUN, devices=3)


def test_each_rank_reads_its_own_part_of_a_data_set(tmp_path):
    program = Path(__file__).with_name("predict_datasets.py")
    command = [*TORCHRUN, f"--master-port={find_free_port()}", program, tmp_path]
    statuses, messages = wait_for_tasks(launch_tasks(command, "", 1))
    assert statuses == [0], messages
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name in first:
        assert sorted(first[name]["ids"] + second[name]["ids"], key=int) == list(map(str, range(60))), name
    assert first["stream"]["shards"] == [0, 2, 4] and second["stream"]["shards"] == [1, 3]
