"""Training, resharding, weight sync and checkpoints on GPUs, each beside PyTorch's own way.

With several GPUs each rank has one. With one, a job of one rank shows the cost on the host, and a
job of two shares the GPU and runs NCCL over loopback, which says little about a real link.
It takes about 20 GiB of the first GPU's memory.
"""

import copy
import os
import socket
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp as fsdp2
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import anyshard as ash
from benchmarks import harness
from benchmarks.harness import medians, mib, ms, show, verdict

on_ranks = partial(harness.on_ranks, BENCHMARK_ON_DEVICES="1", ANYSHARD_TIMEOUT="90")


def device():
    return torch.accelerator.current_accelerator().type


def whole_mesh():
    return init_device_mesh(device(), (dist.get_world_size(),))


def training(width, depth, tokens):
    """Each way's seconds for a step, and the most memory that the step adds."""
    torch.manual_seed(0)
    with torch.device(device()):
        layer = partial(
            nn.TransformerEncoderLayer, width, width // 64, 4 * width, 0, batch_first=True
        )
        model = nn.Sequential(nn.Linear(width, width), *(layer() for _ in range(depth)))
        torch.manual_seed(1 + dist.get_rank())
        x = torch.randn(2, tokens, width)
    mesh, policy = whole_mesh(), fsdp2.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    steps, losses = [], ([], [])

    def step(model, optimizer, losses):
        loss = (model(x).float() - x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    for shard, own in zip((ash.fully_shard, fsdp2.fully_shard), losses, strict=True):
        each = copy.deepcopy(model)
        for module in (*each[1:], each):
            shard(module, mesh=mesh, mp_policy=policy)
        steps.append(
            partial(step, each, torch.optim.AdamW(each.parameters(), 1e-4, fused=True), own)
        )
    times = medians(steps, repeats=9)
    peaks = list(map(added_memory, steps))
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)
    return times, peaks


def added_memory(function):
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    function()
    return torch.accelerator.max_memory_allocated() - before


def resharding(side):
    mesh, rows = whole_mesh(), []
    for old, new in [(Shard(0), Shard(1)), (Shard(0), Replicate()), (Partial(), Shard(0))]:
        shape = (side // mesh.size() if old.is_shard() else side, side)
        local = torch.randint(100, shape, device=device()).float()
        tensors = [kind.from_local(local, mesh, [old]) for kind in (ash.ShardedTensor, DTensor)]
        moves = [lambda x=x, new=new: x.redistribute(mesh, [new]).to_local() for x in tensors]
        assert torch.equal(*(move() for move in moves))
        rows.append((f"{old} -> {new}", medians(moves, repeats=7)))
    return rows


def weights(side, count, fill):
    return {
        f"layer{i}": torch.full((side, side), fill + i, dtype=torch.bfloat16, device=device())
        for i in range(count)
    }


def checkpoints(side, count, folder):
    mesh, rows = whole_mesh(), side // dist.get_world_size()
    states = [
        {
            k: kind.from_local(w[:rows].clone(), mesh, [Shard(0)])
            for k, w in weights(side, count, 1).items()
        }
        for kind in (ash.ShardedTensor, DTensor)
    ]
    ours, theirs = f"{folder}/ours", f"{folder}/theirs"
    saves = [partial(ash.save, states[0], ours), partial(dcp.save, states[1], checkpoint_id=theirs)]
    loads = [partial(ash.load, ours, states[0]), partial(dcp.load, states[1], checkpoint_id=theirs)]
    saving = medians(saves, repeats=3, warmups=1)
    for tensor in (t for state in states for t in state.values()):
        tensor.to_local().zero_()
    loading = medians(loads, repeats=3, warmups=1)
    for state in states:
        assert all(t.to_local().eq(1 + i).all() for i, t in enumerate(state.values()))
    return [("save", saving), ("load", loading)]


def between_ranks(sizes, side, folder):
    return training(*sizes), resharding(side) + checkpoints(side, 8, folder)


PULLS = 12


def publish(address, side, count):
    state = weights(side, count, 1)
    with ash.Publisher(address, secret="benchmark") as publisher:
        for _ in range(PULLS):
            publisher.publish(state, wait_for=1)


def subscribe(address, side, count):
    """Seconds for a pull, and for a copy of as many bytes in one kernel."""
    if device() == "cuda":  # so that nothing but IPC is timed
        warnings.filterwarnings("error", ".*through host memory")
    state = weights(side, count, 0)
    source, target = (torch.cat(list(state.values())) for _ in range(2))
    with ash.Subscriber(address, secret="benchmark") as subscriber:
        times = medians([partial(subscriber.pull, state), partial(target.copy_, source)], PULLS - 2)
    assert all(tensor.eq(1 + i).all() for i, tensor in enumerate(state.values()))
    return times


def weight_sync(side, count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        run = partial(pool.submit, on_ranks, 1, ANYSHARD_CUDA_IPC="1")
        jobs = [run(side_, address, side, count) for side_ in (publish, subscribe)]
        return [job.result() for job in jobs][1]


def compared(times):
    return [*map(ms, times), f"{times[1] / times[0]:.2f}x"]


def main():
    if not (count := torch.accelerator.device_count() if torch.accelerator.is_available() else 0):
        return print("There is no accelerator, so the GPU benchmarks are skipped.")
    is_real = hasattr(torch.get_device_module(), "get_device_name")
    print(f"{count} x {torch.get_device_module().get_device_name() if is_real else 'simulated'}")
    size, shrink = max(min(count, 8 if is_real else 2), 2), 1 if is_real else 32
    large, small = (
        (max(w // shrink, 64), 8, w // shrink) for w in (2048, 512)
    )  # width, depth, tokens
    sizes = large if count > 1 else small
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR")) as folder:
        step, rows = on_ranks(size, between_ranks, sizes, 4096 // shrink, folder)
    ordered = on_ranks(size, training, *sizes, NCCL_LAUNCH_ORDER_IMPLICIT="1")
    steps = {
        f"{size} ranks": step,
        f"{size} ranks, NCCL_LAUNCH_ORDER_IMPLICIT=1": ordered,
        "1 rank": on_ranks(1, training, *large),
    }
    show(
        "A transformer's step in bfloat16, with clipping and fused AdamW",
        ["job", "anyshard", "FSDP2", "speed-up", "no slower", "memory added", "by FSDP2"],
        [
            [k, *compared(t), verdict(t[0] <= t[1]), *map(mib, peaks)]
            for k, (t, peaks) in steps.items()
        ],
    )
    header = ["work", "anyshard", "DTensor or DCP", "speed-up"]
    show(f"Moves and checkpoints on {size} ranks", header, [[k, *compared(t)] for k, t in rows])
    pull, one_copy = weight_sync(side := 8192 // shrink, tensors := 32)
    ratio = pull / one_copy
    show(
        f"A pull of {mib(2 * side * side * tensors)} in {tensors} tensors, on one GPU, by CUDA IPC",
        ["pull", "one copy", "ratio", "at most 2x"],
        [[ms(pull), ms(one_copy), f"{ratio:.2f}", verdict(ratio <= 2)]],
    )
