"""Tokenizing in several processes or on several machines, through `trainer.predict`."""

import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from findsylls import InputError
from findsylls.jobs.runtime import RuntimeOptions, limit_threads, suppress_lightning_logs

if TYPE_CHECKING:
    from findsylls.model.syllabifier import Syllabifier

_MAX_SLURM_STEP_ID = 0xFFFFFFF0  # greater ids denote the batch script and the shell of `salloc`


class Launch(NamedTuple):
    """This process among those that torchrun or srun started."""

    rank: int
    local_rank: int
    world_size: int
    node_count: int


def get_launch() -> Launch | None:
    """`None` unless a launcher started several processes. A batch script has SLURM's variables, but is one process."""
    variables = os.environ
    if variables.keys() >= {"RANK", "WORLD_SIZE"}:
        size = int(variables["WORLD_SIZE"])
        node_count = max(size // int(variables.get("LOCAL_WORLD_SIZE", size)), 1)
        launch = Launch(int(variables["RANK"]), int(variables.get("LOCAL_RANK", 0)), size, node_count)
    elif "SLURM_PROCID" in variables and 0 <= int(variables.get("SLURM_STEP_ID", -1)) < _MAX_SLURM_STEP_ID:
        size = int(variables.get("SLURM_STEP_NUM_TASKS", variables.get("SLURM_NTASKS", 1)))
        node_count = int(variables.get("SLURM_STEP_NUM_NODES", variables.get("SLURM_NNODES", 1)))
        launch = Launch(int(variables["SLURM_PROCID"]), int(variables.get("SLURM_LOCALID", 0)), size, node_count)
    else:
        return None
    return launch if launch.world_size > 1 else None


def get_process_counts(devices: int | None, nodes: int | None) -> tuple[int, int]:
    """Fill in the processes per machine and the machines from the launcher's variables.

    The processes that a launcher started must share the work, or each would take the store over from the others.
    """
    if (launch := get_launch()) is None:
        return devices or 1, nodes or 1
    counts = devices or -(-launch.world_size // (nodes or launch.node_count)), nodes or launch.node_count
    is_task_per_node = "RANK" not in os.environ and launch.world_size == launch.node_count == counts[1]
    if (devices or nodes) and counts[0] * counts[1] != launch.world_size and not is_task_per_node:
        raise InputError(
            f"devices={counts[0]} and nodes={counts[1]} do not match the {launch.world_size} processes that the "
            "launcher started; omit both options."
        )
    return counts


def predict_distributed(
    model: "Syllabifier",
    recordings: Any,
    writer: Any,
    accelerator: str,
    devices: int,
    nodes: int,
    runtime_options: RuntimeOptions,
) -> int:
    """Run `model` on `Recordings` with a `StoreWriter`, and return this process's rank."""
    import torch
    from lightning import Trainer

    from findsylls.corpus.predict import Predictor
    from findsylls.jobs.cluster import ExplicitEnvironment, PredictStrategy

    launch = get_launch()
    max_devices = 4 * (os.cpu_count() or 1) if accelerator == "cpu" else torch.accelerator.device_count()
    # Lightning starts the processes of a machine, unless the launcher has started more than one for each.
    is_external = launch is not None and (devices == 1 or launch.world_size > nodes)
    if not is_external and (devices > max_devices or nodes > 10_000):
        raise InputError(
            f"devices={devices} and nodes={nodes} exceed the maximum of {max_devices} {accelerator} processes on "
            "each of 10,000 machines."
        )
    if nodes > 1 and launch is None and "MASTER_ADDR" not in os.environ:
        raise InputError("Several machines need torchrun or srun, or MASTER_ADDR, MASTER_PORT and NODE_RANK.")
    threads = torch.get_num_threads() // (2 * devices)
    device_option: int | list[int] = devices
    if launch is not None and is_external:
        # Each process is a node to Lightning, so machines may differ in their tasks, and a task may see only its GPU.
        device_option, nodes = 1 if accelerator == "cpu" else [launch.local_rank % max_devices], launch.world_size
    with suppress_lightning_logs(), limit_threads(model, threads, runtime_options):
        trainer = Trainer(
            accelerator=accelerator,
            devices=device_option,
            num_nodes=nodes,
            strategy=PredictStrategy(),
            plugins=[ExplicitEnvironment(launch and launch.rank, is_external)],
            callbacks=[writer],
            logger=False,
            enable_progress_bar=runtime_options.progress and sys.stderr.isatty(),
        )
        trainer.predict(Predictor(model), datamodule=recordings, return_predictions=False)
    torch.distributed.destroy_process_group()  # one of its threads that is still busy at exit aborts the process
    return trainer.global_rank
