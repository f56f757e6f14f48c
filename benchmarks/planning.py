"""Meshes, plans and fingerprints, in one process."""

import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import anyshard as ash
from benchmarks.harness import medians, ms, seconds, show, verdict


def mesh_seconds(library):
    dist.init_process_group("fake", store=FakeStore(), rank=8200, world_size=131_072)
    start = time.perf_counter()
    mesh = library.init_device_mesh("cpu", (16, 1024, 8), mesh_dim_names=("pp", "dp", "tp"))
    groups = mesh.get_all_groups()
    elapsed = time.perf_counter() - start
    assert dist.get_process_group_ranks(groups[2]) == list(range(8200, 8208))
    dist.destroy_process_group()
    return elapsed


def plan_once(rows):
    """From nothing: a new shape each time, so that no cache helps."""
    mesh = ash.Mesh.from_shape((128, 128))
    src, dst = (ash.Sharding(mesh, [ash.Shard(a), ash.Shard(1 - a)]) for a in (0, 1))
    sent, _ = ash.plan((128 * rows, 16384), src, dst).schedule(130).traffic()
    assert sent == {257: rows * 128 * 4}


def main():
    torch.set_num_threads(1)
    runs = [[mesh_seconds(library) for library in (ash, device_mesh)] for _ in range(5)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    plan = statistics.median(seconds(lambda n=n: plan_once(n)) for n in range(128, 137))
    rows = [
        [
            "a 131,072-rank mesh and its groups",
            ms(ours),
            f"PyTorch: {ms(theirs)}, {theirs / ours:.0f}x",
            f"10x: {verdict(theirs >= 10 * ours)}",
        ],
        ["one rank's plan on a (128, 128) mesh", ms(plan), "", f"20 ms: {verdict(plan < 0.02)}"],
    ]
    command = [
        sys.executable,
        "-m",
        "anyshard",
        "plan",
        "4096x4096",
        "--mesh=8",
        "--from=S0",
        "--to=S1",
    ]
    (start,) = medians([lambda: subprocess.run(command, check=True, capture_output=True)], 5, 1)
    rows.append(["anyshard plan, start to end", ms(start), "", f"500 ms: {verdict(start < 0.5)}"])
    for dtype in (torch.float32, torch.bfloat16, torch.uint8):
        x = torch.randint(256, (4096, 16384), dtype=torch.uint8).view(dtype)
        assert (
            ash.fingerprint(x) == ash.fingerprint(x.T.contiguous().T) != ash.fingerprint(x.flip(0))
        )
        (took,) = medians([lambda x=x: ash.fingerprint(x)], 9)
        rate = x.nbytes / took / 1e9
        rows.append(
            [
                f"fingerprint, 64 MiB of {dtype}",
                ms(took),
                f"{rate:.2f} GB/s",
                f"1 GB/s: {verdict(rate >= 1)}",
            ]
        )
    show("One process, one thread", ["work", "anyshard", "", "target"], rows)
