"""Jobs on the null CUDA runtime, which anyshard starts itself, as under torchrun."""

import os
import socket

import torch
from torch import nn

import anyshard as ash
from tests.support import nullcuda
from tests.support.jobs import Job

MIB = 1 << 20


def cuda_job(size, first=0, **variables):
    """A job with no process group yet, on the devices from `first` on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def environment(rank):
        place = {"RANK": rank, "LOCAL_RANK": first + rank, "WORLD_SIZE": size}
        store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "LOCAL_WORLD_SIZE": size}
        variables.setdefault("NULL_SPLIT", 2)
        chosen = {name: each(rank) if callable(each) else each for name, each in variables.items()}
        return {name: str(value) for name, value in (place | store | chosen).items()}

    job = Job(size, backend=None, env=environment)
    job.run(_read_zeros)
    return job


def _read_zeros(rank):
    nullcuda.read_zeros()


def flat_mesh():
    mesh = ash.init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]),))
    assert torch.cuda.current_device() == int(os.environ["LOCAL_RANK"])
    return mesh


def rows(mesh, *local_shape):
    return ash.ShardedTensor.from_local(
        torch.empty(local_shape, device="cuda"), mesh, [ash.Shard(0)]
    )


def sharded_model(mesh, shard=ash.fully_shard, **options):
    with torch.device("cuda"):
        blocks = (nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64)) for _ in range(4))
        model = nn.Sequential(nn.Linear(64, 64), *blocks)
    for module in (*model[1:], model):
        shard(module, mesh=mesh, **options)
    return model


def loss_of(model):
    return model(torch.empty(4, 64, device="cuda")).float().sum()


def stepper(model):
    """A function that runs a whole training step."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step
