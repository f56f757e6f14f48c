"""When a rank dies, the others go on in their own processes, on a mesh of their own.

    python examples/survivors.py

torchrun would end the survivors, so this file starts its own four ranks, and kills one. It also
holds the job's store, which must outlive any rank.
"""

import multiprocessing
import os
import signal
import socket
import tempfile

import torch
import torch.distributed as dist
from torch import nn

import anyshard as ash

RANKS, VICTIM, STEPS = 4, 0, 20


def train(ranks, folder):
    mesh = ash.DeviceMesh("cpu", ranks)
    ash.barrier(mesh)  # puts them in step after the failure
    torch.manual_seed(0)
    inputs = torch.randn(10 * STEPS, 16)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))
    ash.fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    sampler = ash.ElasticSampler(len(inputs), batch_size=10, group=mesh)
    state = {"model": model, "optim": optimizer, "data": sampler}

    local = f"{folder}/host{dist.get_rank()}"  # as if each rank had a host of its own
    with ash.CheckpointManager(f"{folder}/run", local=local, group=mesh) as run:
        if (loaded := run.load(into=state)) and dist.get_rank() == ranks[0]:
            print(f"ranks {ranks} go on from the {loaded.source} of step {loaded.step}", flush=True)
        for indices, weight in sampler.batches():
            loss = nn.functional.mse_loss(model(inputs[indices]), inputs[indices].sin())
            (loss * weight).backward()
            if (dist.get_rank(), sampler.step) == (VICTIM, STEPS // 2):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            optimizer.zero_grad()
            run.snapshot(sampler.step, state)
    if dist.get_rank() == ranks[0]:
        print(f"they have finished step {sampler.step}", flush=True)


def main_of_rank(rank, port, folder):
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    ranks = list(range(RANKS))
    while True:
        try:
            return train(ranks, folder)
        except ash.PeerError as error:
            ranks = [each for each in ranks if each not in error.ranks]


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            spawn.Process(target=main_of_rank, args=(rank, port, scratch)) for rank in range(RANKS)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    raise SystemExit(sum(process.exitcode != 0 for process in processes) != 1)
