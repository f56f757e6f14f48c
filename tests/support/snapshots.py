"""Runs that take snapshots, on ranks whose hosts are folders."""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist

import anyshard as ash
from tests.support.jobs import DEVICE, select_device
from tests.support.tensors import ramp, sliced


def manager(folder, host, **options):
    folder = Path(folder)
    local = folder / f"host{host}"
    return ash.CheckpointManager(folder / "run", local=local, signals=(), **options)


def abandon(run):
    """Ends a manager as a crash would, once its snapshot has landed."""
    run.snapshots()
    try:
        raise RuntimeError("the run has crashed")
    except RuntimeError:
        run.close()


def on_first_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def lose_host(folder, host):
    on_first_rank(lambda: shutil.rmtree(Path(folder) / f"host{host}"))


def data_files(folder, host):
    return sorted((Path(folder) / f"host{host}").glob("*/*/*.data"))


def data_bytes(folder, host):
    return sum(map(os.path.getsize, data_files(folder, host)))


def state_at(step, ranks, dim=0, rows=64):
    """Two tensors and a value that all depend on the step."""
    select_device(dist.get_rank())
    mesh = ash.DeviceMesh(DEVICE, list(ranks))
    weight = sliced((ramp(rows, 48) + step).to(DEVICE), mesh, ash.Shard(dim))
    return {"weight": weight, "plain": torch.full((3,), float(step), device=DEVICE), "step": step}


def assert_loads(run, step, ranks, source="snapshot", dim=0, rows=64, ask=None):
    into, expected = state_at(-7, ranks, dim, rows), state_at(step, ranks, dim, rows)
    loaded = run.load(into=into, step=ask)
    assert (loaded.step, loaded["step"], loaded.source) == (step, step, source)
    assert torch.equal(into["weight"].to_local(), expected["weight"].to_local())
    assert torch.equal(into["plain"], expected["plain"])
