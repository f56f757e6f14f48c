"""Snapshots beside torch.distributed.checkpoint (DCP): their cost, and the time to load one.

Each rank is a host of its own, with a folder in /dev/shm, and there are two copies. Ranks talk over
TCP on loopback, as hosts do, where a row says so. `python -m benchmarks kills` has the lost work.
"""

import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import anyshard as ash
from anyshard.net import sockets
from benchmarks.harness import medians, ms, on_ranks, show, verdict
from tests.support import s3

WIDTH, LAYERS = 1024, 16  # 64 MiB of weights, and 192 MiB with Adam's state
STEPS = 8
STATES = {"24 tensors of 8 MiB": (24, (1024, 2048)), "3,000 tensors of 16 KiB": (3000, (64, 64))}


def manager(folder, host=None):
    local = f"{folder}/host{dist.get_rank() if host is None else host}"
    return ash.CheckpointManager(f"{folder}/run", local=local, signals=())


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS))
    )


def sharded(model, shard=ash.fully_shard):
    for module in (*model, model):
        shard(module)
    return model


def step_times(folder, tokens, over_tcp):
    """Seconds for a step with no snapshot, and with one, including its background work."""
    model = sharded(new_model())
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(tokens, WIDTH)
    state, numbers = {"model": model, "optim": optimizer}, itertools.count()

    def train(run=None):
        for _ in range(STEPS):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if run:
                run.snapshot(next(numbers), state)
        if run:
            run.snapshots()

    train()
    dial = (lambda name: None) if over_tcp else sockets.dial_local
    with mock.patch.object(sockets, "dial_local", dial), manager(folder) as run:
        times = medians([train, lambda: train(run)], repeats=3, warmups=1)
        run.snapshot(next(numbers), state)
        expected = ash.fingerprint(model)
        nn.init.zeros_(model[0][0].weight)
        assert run.load(into=state).source == "snapshot" and ash.fingerprint(model) == expected
    return [each / STEPS for each in times]


def tensors(count, shape, is_blank=False):
    """DTensors, which both libraries take. Each row holds its own number plus the tensor's."""
    sharding = ash.Sharding(ash.init_device_mesh("cpu", (dist.get_world_size(),)), [ash.Shard(0)])
    rows = torch.arange(shape[0], dtype=torch.float32)[:, None].expand(shape)
    return {
        f"w{n}": ash.distribute_tensor(
            (rows + n) * (not is_blank), sharding, src_data_rank=None
        ).to_dtensor()
        for n in range(count)
    }


def blocked_times(folder, count, shape):
    state, numbers, group = tensors(count, shape), itertools.count(), dist.new_group()
    parts = [tensor.to_local() for tensor in state.values()]
    copies, pending = [part.clone() for part in parts], []

    def copy():
        for target, part in zip(copies, parts, strict=True):
            target.copy_(part)

    def theirs():
        pending.append(dcp.async_save(state, checkpoint_id=f"{folder}/dcp", process_group=group))

    def settle():
        run.snapshots()
        while pending:
            pending.pop().result()

    with manager(folder) as run:
        ours = lambda: run.snapshot(next(numbers), state)  # noqa: E731
        times = medians([ours, copy, theirs], repeats=7, warmups=2, between=settle)
        settle()
    return times


def write_all(folder, count, shape):
    state = tensors(count, shape)
    dcp.save(state, checkpoint_id=f"{folder}/dcp")
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "sync_files": False}
    dcp.save(state, storage_writer=FsspecWriter(f"s3://tests/{count}", **options))
    run = manager(folder)
    run.snapshot(1, state)
    run.snapshots()


def load_times(folder, count, shape):
    """Of 4 hosts, the second has been lost."""
    into, expected = tensors(count, shape, is_blank=True), tensors(count, shape)
    host, runs = [0, 2, 3][dist.get_rank()], []
    files = set(Path(f"{folder}/host{host}").rglob("*"))
    endpoint = os.environ["AWS_ENDPOINT_URL"]

    def ours():
        runs.append(manager(folder, host))
        runs[-1].load(into=into)

    def from_s3():
        dcp.load(into, storage_reader=FsspecReader(f"s3://tests/{count}", endpoint_url=endpoint))

    def reset():
        """Removes the copies that a load has replaced."""
        while runs:
            runs.pop().close()
        dist.barrier()
        for file in set(Path(f"{folder}/host{host}").rglob("*")) - files:
            file.unlink()

    loaders = [ours, lambda: dcp.load(into, checkpoint_id=f"{folder}/dcp"), from_s3]
    for loader in loaders:
        loader()
        for key, tensor in into.items():
            assert torch.equal(tensor.to_local(), expected[key].to_local())
            tensor.to_local().zero_()
    times = medians(loaders, repeats=3, warmups=0, between=reset)
    reset()
    return times


def in_memory(size, function, *args, **env):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        return on_ranks(size, function, folder, *args, **env)


def steps():
    rows = []
    for tokens, over_tcp in ((256, False), (256, True), (1024, True)):
        plain, taken = in_memory(2, step_times, tokens, over_tcp)
        label = f"{tokens} tokens a rank, over {'TCP' if over_tcp else 'a Unix socket'}"
        ratio = taken / plain
        rows.append((label, ms(plain), ms(taken), f"{ratio:.2f}x", verdict(ratio <= 1.15)))
    header = ("step", "plain", "with a snapshot", "ratio", "at most 1.15x")
    show("A training step on 2 ranks, with 96 MiB of state each", header, rows)


def blocked():
    rows = []
    for label, sizes in STATES.items():
        ours, copy, peer = in_memory(2, blocked_times, *sizes)
        ratios = f"{ours / copy:.2f}x {verdict(ours <= 1.5 * copy)}"
        rows.append((label, ms(ours), ms(copy), ratios, ms(peer), beside(ours, peer, 3)))
    header = ("state", "snapshot", "one copy", "at most 1.5x", "dcp.async_save", "3x shorter")
    show("How long a warm call blocks, on 2 ranks", header, rows)


def beside(ours, peer, target):
    return f"{peer / ours:.1f}x {verdict(peer >= target * ours)}"


def loads():
    rows = []
    s3.stay_on_loopback()
    with s3.Server() as server:
        for label, sizes in STATES.items():
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                on_ranks(4, write_all, folder, *sizes, **server.env)
                shutil.rmtree(f"{folder}/host1")
                ours, files, remote = on_ranks(3, load_times, folder, *sizes, **server.env)
            peers = ms(files), beside(ours, files, 3), ms(remote), beside(ours, remote, 10)
            rows.append((label, ms(ours), *peers))
    header = ("state", "snapshot", "DCP, cached files", "3x", "DCP, S3", "10x")
    show("From a new manager to the state in place, 4 ranks to 3", header, rows)


def main():
    steps()
    blocked()
    loads()
