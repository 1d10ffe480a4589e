"""The Lightning plugins of a distributed job. Lightning's own detection takes any SLURM allocation for a launch."""

import os
from datetime import timedelta

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy

from findsylls import InputError

RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
_COLLECTIVE_TIMEOUT = timedelta(days=30)  # a rank that has finished its share waits for the others


class ExplicitEnvironment(LightningEnvironment):
    """A cluster environment whose topology the caller states.

    Args:
        node_rank: the rank from the launcher. Without one, it is read from `NODE_RANK`.
        is_external: the launcher has started every process, so Lightning must start none.
    """

    def __init__(self, node_rank: int | None, is_external: bool) -> None:
        super().__init__()
        self._node_rank, self._is_external = node_rank, is_external
        if node_rank is not None:  # srun sets no address; these defaults are those of Lightning's SLURM environment
            nodes = os.environ.get("SLURM_STEP_NODELIST", os.environ.get("SLURM_NODELIST", "127.0.0.1"))
            os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
            job_id, step_id = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
            os.environ.setdefault("MASTER_PORT", str(15_000 + (job_id + 101 * step_id) % 10_000))

    @property
    def creates_processes_externally(self) -> bool:
        return self._is_external or super().creates_processes_externally

    def local_rank(self) -> int:
        return 0 if self._is_external else super().local_rank()

    def node_rank(self) -> int:
        return super().node_rank() if self._node_rank is None else self._node_rank


class PredictStrategy(DDPStrategy):
    """A short timeout while the ranks connect, and a long one afterwards."""

    def __init__(self) -> None:
        super().__init__(process_group_backend="gloo", timeout=RENDEZVOUS_TIMEOUT)

    def setup_distributed(self) -> None:
        try:
            super().setup_distributed()
        except torch.distributed.DistError as error:
            raise InputError(
                f"Rank {self.global_rank} could not connect to all {self.world_size} processes at "
                f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}; the timeout is "
                f"{RENDEZVOUS_TIMEOUT.total_seconds():.0f} s ({str(error).splitlines()[0]}). "
                "Every task must run this command."
            ) from error
        torch.distributed.group.WORLD.set_timeout(_COLLECTIVE_TIMEOUT)
