"""What `srun` and `mpirun` tell a process about its place in the job."""

from __future__ import annotations

import os
from typing import NamedTuple


class _Variables(NamedTuple):
    launcher: str
    size: str
    rank: str
    local_rank: str


# MPI's come first, since within Slurm it starts its own helpers with srun. SLURM_NTASKS would not
# do: a batch script has that too, though it is one process.
_LAUNCHERS = (
    _Variables(
        "mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"
    ),
    _Variables("mpirun", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    _Variables("mpirun", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    _Variables("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)


class Task(NamedTuple):
    """One of several processes that a launcher has started together."""

    launcher: str
    size: int
    rank: int
    local_rank: int  # among those of its host


def own_task() -> Task | None:
    """This process's task, or None unless `srun` or `mpirun` has started several."""
    for launcher, *names in _LAUNCHERS:
        values = [os.environ.get(name, "") for name in names]
        if all(value.isdecimal() for value in values):
            task = Task(launcher, *map(int, values))
            return task if task.size > 1 else None
    return None


def local_rank(rank: int) -> int:
    """The number of `rank`, this process, on its host. It is `rank` if no launcher says."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    task, is_alone = own_task(), os.environ.get("WORLD_SIZE") == "1"
    return task.local_rank if task is not None and (task.rank == rank or is_alone) else rank
