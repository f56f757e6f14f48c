"""Moves between 2 ranks, beside DTensor."""

import statistics

import torch
import torch.distributed as dist
from torch.distributed import tensor as dt

import anyshard as ash
from benchmarks.harness import medians, mib, ms, on_ranks, peak_bytes, seconds, show, verdict

SHAPE = (4096, 4096)
MOVES = {
    "Shard(0) -> Shard(1)": (dt.Shard(0), dt.Shard(1)),
    "Shard(0) -> Replicate": (dt.Shard(0), dt.Replicate()),
    "Partial -> Shard(0)": (dt.Partial(), dt.Shard(0)),
}


def new_tensor(name):
    old, new = MOVES[name]
    mesh = ash.init_device_mesh("cpu", (2,))
    torch.manual_seed(dist.get_rank())
    local = torch.randn(SHAPE if old.is_partial() else (SHAPE[0] // 2, SHAPE[1]))
    x = ash.ShardedTensor.from_local(local, mesh, [old])
    d, target = x.to_dtensor(), ash.Sharding(mesh, [new])
    calls = [
        lambda: ash.reshard(x, target).to_local(),
        lambda: d.redistribute(placements=[new]).to_local(),
    ]
    peaks = [peak_bytes(call) for call in calls]  # of the first call, which makes the buffers
    assert torch.equal(calls[0](), calls[1]())
    return medians(calls), peaks, ash.plan(SHAPE, x.sharding, target).bytes_moved


def existing_tensor():
    mesh = ash.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    full = torch.randn(SHAPE)
    x = ash.distribute_tensor(full, mesh, [ash.Shard(0)])
    y = ash.distribute_tensor(torch.zeros(SHAPE), mesh, [ash.Shard(1)])
    spare = ash.reshard(x, x.sharding).to_local()  # allocated as the target is
    times = medians([lambda: ash.transfer(x, into=y), lambda: spare.copy_(x.to_local())], 41)
    assert torch.equal(y.full_tensor(), full)
    return times


def small_tensors():
    mesh = ash.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    fulls = torch.randn(20_000, 32, 32)

    def state(values, dim):
        sharding = ash.Sharding(mesh, [ash.Shard(dim)])
        return {
            f"layers.{i}.weight": ash.distribute_tensor(value, sharding, src_data_rank=None)
            for i, value in enumerate(values)
        }

    few = state(fulls[:2000], 0), state(torch.zeros_like(fulls[:2000]), 1)
    many = state(fulls, 0), state(torch.zeros_like(fulls), 1)
    theirs = [
        (x.to_dtensor(), y.clone().to_dtensor())
        for x, y in zip(*map(dict.values, few), strict=True)
    ]

    def loop():
        for source, target in theirs:
            target.to_local().copy_(source.redistribute(placements=target.placements).to_local())

    first = seconds(lambda: ash.transfer(*few))
    times = medians([lambda: ash.transfer(*few), lambda: ash.transfer(*many), loop], 5, 1)
    expected = fulls.chunk(2, 2)[dist.get_rank()]
    for targets in (few[1].values(), many[1].values(), [target for _, target in theirs]):
        assert torch.equal(torch.stack([t.to_local() for t in targets]), expected[: len(targets)])
    return first, *times


def main():
    for transport, target in (("auto", 8), ("c10d", 3)):
        rows, ratios = [], []
        for name in MOVES:
            (ours, theirs), peaks, moved = on_ranks(
                2, new_tensor, name, ANYSHARD_TRANSPORT=transport
            )
            ratios.append(theirs / ours)
            rows.append(
                [name, ms(ours), ms(theirs), f"{ratios[-1]:.1f}x", *map(mib, (moved, *peaks))]
            )
        mean = statistics.geometric_mean(ratios)
        rows.append(
            ["geometric mean", "", "", f"{mean:.1f}x (target {target}x: {verdict(mean >= target)})"]
        )
        header = ["move", "anyshard", "DTensor", "faster", "moved", "our peak", "DTensor's peak"]
        show(f"4096x4096 float32 into a new tensor, ANYSHARD_TRANSPORT={transport}", header, rows)

    move, copy = on_ranks(2, existing_tensor)
    first, few, many, loop = on_ranks(2, small_tensors)
    rows = [
        [
            "Shard(0) -> Shard(1), existing",
            ms(move),
            f"one copy: {ms(copy)}",
            f"{move / copy:.2f}x as long",
            f"at most 2x: {verdict(move <= 2 * copy)}",
        ],
        [
            "2,000 of 32x32",
            ms(few),
            f"DTensor loop: {ms(loop)}",
            f"{loop / few:.0f}x faster",
            f"20x: {verdict(loop >= 20 * few)}",
        ],
        ["the same, planning included", ms(first), "", f"{loop / first:.0f}x faster"],
        [
            "20,000 of 32x32",
            ms(many),
            f"2,000: {ms(few)}",
            f"{many / few:.1f}x as long",
            f"at most 12x: {verdict(many <= 12 * few)}",
        ],
    ]
    show("transfer", ["work", "anyshard", "beside", "ratio", "target"], rows)
