"""A training run that is killed at seeded instants, and started again at other sizes.

python -m tests.support.kills 200
"""

import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import anyshard as ash
from tests.support.jobs import Job
from tests.support.snapshots import manager

SAMPLES, BATCH = 50, 7  # which no number of ranks divides


def new_model(seed):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)) for _ in range(2)]
    return nn.Sequential(*blocks).double()


def train(model, optimizer, sampler, last_step, before=int, after=int):
    data = torch.randn(SAMPLES, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    while sampler.step < last_step:
        for indices, weight in sampler.batches():
            before(sampler.step)
            (weight * (model(data[indices]) - data[indices].flip(1)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            after(sampler.step)
            if sampler.step == last_step:
                return


def adam(model):
    # With a small epsilon, rounding would grow from step to step, in the unbroken run too.
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3, foreach=False)


def attempt(rank, folder, hosts, tensor_parallel, last_step):
    """Trains from the newest snapshot. Returns the weights, or None if a peer has died."""

    def note(*words):
        with open(folder / "log", "a") as log:
            print(*words, file=log)

    def snapshot(step):
        run.snapshot(step, state)
        note("taken", step)

    size = dist.get_world_size()
    model = new_model(seed=int((folder / "run").exists()))
    mesh = dist.init_device_mesh(
        "cpu", (size // tensor_parallel, tensor_parallel), mesh_dim_names=("dp", "tp")
    )
    for block in model if tensor_parallel > 1 else ():
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for module in (*model, model):
        ash.fully_shard(module, mesh=mesh["dp"])
    sampler = ash.ElasticSampler(SAMPLES, batch_size=BATCH, seed=3, group=mesh["dp"])
    state = {"model": model, "optim": adam(model), "data": sampler}
    dist.barrier()
    note("met", 0)
    try:
        with manager(folder, hosts[rank]) as run:
            if (loaded := run.load(into=state)) is None:
                run.save(0, state)
                snapshot(0)
            note(loaded.source if loaded else "fresh", sampler.step)
            train(model, state["optim"], sampler, last_step, lambda s: note("begun", s), snapshot)
            return ash.full_state_dict(model)
    except ash.PeerError:
        return None
    except RuntimeError as error:  # Gloo's, in the collectives of tensor parallelism
        if isinstance(error, ash.AnyshardError) or "gloo" not in str(error):
            raise
        return None


def entries(folder, kind=None):
    lines = [line.split() for line in (folder / "log").read_text().splitlines()]
    return [(word, int(step)) for word, step in lines if kind in (None, word)]


def await_entry(folder, kind, count, least=0):
    deadline = time.monotonic() + 60
    while sum(step >= least for _, step in entries(folder, kind)) < count:
        assert time.monotonic() < deadline, f"no {kind!r} in the log"
        time.sleep(0.001)


def kill_and_resume(folder, kills, seed):
    """Checks each resume, and the final weights. Returns how often what was redone."""
    chance, redone = random.Random(seed), Counter()
    hosts, next_host, may_lose_host, furthest = [0, 1, 2, 3], 4, True, 0
    for number in range(kills + 1):
        (folder / "log").write_text("")
        is_last, size = number == kills, len(hosts)
        tensor_parallel = 2 if size == 4 and number % 2 else 1
        with Job(size) as job:
            job.start(attempt, folder, hosts, tensor_parallel, furthest + (3 if is_last else 10**6))
            if is_last:
                weights = job.finish()[0]
            else:
                # The first kill comes once there is a snapshot. Others may fall within a load.
                if number and chance.random() < 0.3:
                    await_entry(folder, "met", size)
                else:
                    await_entry(folder, "taken", size * chance.randint(1, 3), least=1)
                time.sleep(0.1 * chance.random())
                victim, is_host = chance.randrange(size), chance.random() < 0.5
                for rank in range(size):
                    if rank == victim or (is_host and hosts[rank] == hosts[victim]):
                        job.processes[rank].kill()
                finish_as_a_launcher(job)
        for source, step in set(entries(folder)):
            if number and source in ("snapshot", "checkpoint", "fresh"):
                assert source == "snapshot" and step >= furthest - 2, (source, step, furthest)
                redone[max(furthest - step, 0)] += 1
        if begun := entries(folder, "begun"):
            furthest = max(step for _, step in begun)
        else:
            redone["killed while recovering"] += 1
        # By the first snapshot after a load, the copies of a lost host have been replaced.
        may_lose_host |= bool(entries(folder, "taken"))
        if not is_last:
            if is_host and may_lose_host:
                lost, may_lose_host = hosts[victim], False
                shutil.rmtree(folder / f"host{lost}", ignore_errors=True)
                hosts = [host for host in hosts if host != lost]
                redone["hosts lost"] += 1
            size = max(len(hosts), [3, 5, 4][number % 3])
            while len(hosts) < size:
                hosts.append(chance.choice([next_host, next_host, chance.choice(hosts)]))
                next_host += 1
            chance.shuffle(hosts)
    reference = new_model(0)
    sampler = ash.ElasticSampler(SAMPLES, batch_size=BATCH, seed=3)
    train(reference, adam(reference), sampler, furthest)
    torch.testing.assert_close(weights, reference.state_dict(), rtol=0, atol=1e-9)
    return redone


def finish_as_a_launcher(job):
    """Waits for every rank. One that has raised is ended, since others may be waiting for it."""
    waiting = list(range(len(job.pipes)))
    while waiting:
        ready = wait([job.pipes[rank] for rank in waiting], 30)
        assert ready, f"ranks {waiting} hung"
        waiting.remove(rank := job.pipes.index(ready[0]))
        job.finish([rank], may_die=True)
        job.processes[rank].kill()


if __name__ == "__main__":
    from tests.support import kills  # so that ranks can import its functions by name

    with tempfile.TemporaryDirectory() as scratch:
        print(kills.kill_and_resume(Path(scratch), int(sys.argv[1]), seed=1))
