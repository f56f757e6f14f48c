"""Training that loses a step or two when a host goes, and takes in hosts that come.

    torchrun --nnodes=1:8 --nproc-per-node=2 --max-restarts=100 --rdzv-backend=c10d \\
        --rdzv-endpoint=$FIRST_HOST:29400 --rdzv-conf=last_call_timeout=2 examples/elastic.py RUN

Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 too. RUN is a folder or a URL that the hosts share.
"""

import argparse
import os
import signal
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import anyshard as ash

parser = argparse.ArgumentParser()
parser.add_argument("path")
parser.add_argument("--snapshots", default="/dev/shm", help="a folder on each host")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--pause", type=float, default=0, help="seconds to wait in each step")
parser.add_argument("--kill-at", type=int, help="a step in which the first attempt loses a rank")
args = parser.parse_args()

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
mesh = ash.init_device_mesh(None, (size,))
torch.manual_seed(0)
inputs = torch.randn(200, 16)
dataset = TensorDataset(inputs, inputs.flip(1).sin())
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))
ash.fully_shard(model, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

sampler = ash.ElasticSampler(len(dataset), batch_size=10, seed=0)
loader = DataLoader(dataset, batch_sampler=sampler)
state = {"model": model, "optim": optimizer, "data": sampler}

# torchrun restarts a job by SIGTERM. With a snapshot at every step, that may simply end it.
with ash.CheckpointManager(args.path, local=args.snapshots, signals=()) as run:
    loaded = run.load(into=state)
    if rank == 0:
        origin = f"the {loaded.source} of step {loaded.step}" if loaded else "the start"
        print(f"{size} ranks go on from {origin}", flush=True)
    while sampler.epoch < args.epochs:
        for (x, y), weight in sampler.batches(loader):
            loss = nn.functional.mse_loss(model(x.to(mesh.device_type)), y.to(mesh.device_type))
            (loss * weight).backward()
            if sampler.step == args.kill_at and rank == size - 1 and loaded is None:
                print(f"rank {rank} is killed in step {sampler.step}", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            optimizer.zero_grad()
            run.snapshot(sampler.step, state)
            time.sleep(args.pause)
        run.save(sampler.step, state)

with torch.no_grad():
    x, y = (each.to(mesh.device_type) for each in dataset.tensors)
    loss = nn.functional.mse_loss(model(x), y)
if rank == 0:
    print(f"after {sampler.step} steps the loss is {loss:.6f}", flush=True)
