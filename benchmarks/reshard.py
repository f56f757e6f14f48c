"""Moves between 2 ranks, beside DTensor, MPICH and one local pass over the same bytes."""

import statistics
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import tensor as dt

import anyshard as ash
from benchmarks.harness import (
    medians,
    mib,
    ms,
    on_mpi_ranks,
    on_ranks,
    peak_bytes,
    seconds,
    show,
    verdict,
)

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


def mpich_ways(name, local, out):
    """The ways in which an MPI programmer would make the move. The fastest counts."""
    from mpi4py import MPI

    comm, half = MPI.COMM_WORLD, SHAPE[0] // 2
    rank, peer, source, target = comm.rank, 1 - comm.rank, local.numpy(), out.numpy()
    spare = torch.empty_like(out)

    def swap(sent, received):
        comm.Sendrecv(sent, peer, recvbuf=received, source=peer)

    if name == "Shard(0) -> Shard(1)":
        columns = MPI.FLOAT.Create_vector(half, half, SHAPE[1]).Create_resized(0, 4 * half).Commit()
        rows = MPI.FLOAT.Create_contiguous(half * half).Commit()

        def packed():
            swap(spare[:half].copy_(local.chunk(2, 1)[peer]).numpy(), out.chunk(2)[peer].numpy())
            out.chunk(2)[rank].copy_(local.chunk(2, 1)[rank])

        return [lambda: comm.Alltoall([source, 1, columns], [target, 1, rows]), packed]
    if name == "Shard(0) -> Replicate":
        return [lambda: comm.Allgather(source, target)]

    def added():
        swap(local.chunk(2)[peer].numpy(), target)
        out.add_(local.chunk(2)[rank])

    return [lambda: comm.Reduce_scatter_block(source, target), added]


def existing_tensor(name, is_ours):
    """Seconds from ordinary memory, from shared memory, for one local pass, and for MPICH.

    With `is_ours`, anyshard has allocated the tensors, as `distribute_tensor` and `reshard` do.
    """
    old, new = MOVES[name]
    mesh = ash.init_device_mesh("cpu", (2,))
    torch.manual_seed(dist.get_rank())
    local = torch.randn(SHAPE if old.is_partial() else (SHAPE[0] // 2, SHAPE[1]))

    def allocated(values):
        return (
            ash.distribute_tensor(values, mesh, src_data_rank=None).to_local()
            if is_ours
            else values.clone()
        )

    x = ash.ShardedTensor.from_local(local := allocated(local), mesh, [old])
    shared, other = x.clone().share_memory_(), allocated(local)
    expected = x.to_dtensor().redistribute(placements=[new]).to_local()
    y = ash.ShardedTensor.from_local(out := allocated(expected), mesh, [new])

    def local_pass():
        """The same reads and writes, with a tensor of this rank's in place of the other's."""
        if old.is_partial():
            torch.add(local.chunk(2)[0], other.chunk(2)[0], out=out)
        else:
            for half, source in zip(out.chunk(2), (local, other), strict=True):
                half.copy_(source[:, : half.shape[1]])

    ways = [lambda: ash.transfer(x, into=y), lambda: ash.transfer(shared, into=y)]
    ways += mpich_ways(name, local, out)
    for way in ways:
        out.zero_()
        way()
        assert torch.equal(out, expected)
    limit, ordinary, mapped, *mpich = medians([local_pass, *ways], 41)
    return ordinary, mapped, limit, min(mpich)


def tiny_gather(calls=200):
    mesh = ash.init_device_mesh("cpu", (2,))
    x = ash.distribute_tensor(full := torch.arange(1024.0).reshape(32, 32), mesh, [ash.Shard(0)])
    ways = [x.full_tensor, x.to_dtensor().full_tensor]
    assert all(torch.equal(way(), full) for way in ways)
    loops = [lambda way=way: [way() for _ in range(calls)] for way in ways]
    return [took / calls for took in medians(loops, 11)]


def small_move(name, side, calls=100):
    """Seconds for one move of a square float32 tensor, in a loop: ours, and DTensor's."""
    old, new = MOVES[name]
    mesh = ash.init_device_mesh("cpu", (2,))
    torch.manual_seed(dist.get_rank())
    local = torch.randn(side if old.is_partial() else side // 2, side)
    x = ash.ShardedTensor.from_local(local, mesh, [old])
    d, target = x.to_dtensor(), ash.Sharding(mesh, [new])
    ways = [
        lambda: ash.reshard(x, target).to_local(),
        lambda: d.redistribute(placements=[new]).to_local(),
    ]
    assert torch.equal(ways[0](), ways[1]())

    def loop(way):
        for _ in range(calls):
            way()

    return [took / calls for took in medians([partial(loop, way) for way in ways], 9)]


def single_moves():
    return {(name, side): small_move(name, side) for side in (128, 512) for name in MOVES}


def show_single_moves():
    rows = []
    for (name, side), (ours, theirs) in on_ranks(2, single_moves).items():
        ratio, target = theirs / ours, 3 if side == 128 else 4
        times = [f"{each * 1e6:.0f} us" for each in (ours, theirs)]
        goal = f"{target}x: {verdict(ratio >= target)}"
        rows.append([name, f"{side * side // 256:,} KiB", *times, f"{ratio:.1f}x", goal])
    header = ["move", "size", "anyshard", "DTensor", "speed-up", "target"]
    show("One small move, in a loop", header, rows)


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

    transfer = ash.transfer  # imports it, which is no part of planning
    first = seconds(lambda: transfer(*few))
    times = medians([lambda: ash.transfer(*few), lambda: ash.transfer(*many), loop], 5, 1)
    expected = fulls.chunk(2, 2)[dist.get_rank()]
    for targets in (few[1].values(), many[1].values(), [target for _, target in theirs]):
        assert torch.equal(torch.stack([t.to_local() for t in targets]), expected[: len(targets)])
    return first, *times


def into_new_tensors():
    for transport, target in (("auto", 12), ("c10d", 3)):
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


def into_existing_tensors(is_ours):
    times = {name: on_mpi_ranks(2, existing_tensor, name, is_ours) for name in MOVES}
    rows = [
        [
            *(
                name,
                ms(limit),
                f"{ms(own)}, {own / limit:.2f}x",
                f"{ms(mapped)}, {mapped / limit:.2f}x",
            ),
            f"{ms(mpich)}: {mpich / own:.2f}x ours ({verdict(own <= mpich)})",
        ]
        for name, (own, mapped, limit, mpich) in times.items()
    ]
    means = [statistics.geometric_mean(t[i] / t[2] for t in times.values()) for i in (0, 1)]
    goals = [
        f"{m:.2f}x (at most {t}x: {verdict(m <= t)})"
        for m, t in zip(means, (1.55, 1.2), strict=True)
    ]
    header = ["move", "one local pass", "from ordinary memory", "from shared memory", "MPICH"]
    show(
        f"Into an existing tensor, allocated by {'anyshard' if is_ours else 'PyTorch'}",
        header,
        [*rows, ["geometric mean", "", *goals]],
    )


def small_moves():
    def faster(work, ours, peer, theirs, target):
        goal = f"{target}x: {verdict(theirs >= target * ours)}"
        return [
            work,
            f"{ours * 1e3:.3g} ms",
            f"{peer}: {theirs * 1e3:.4g} ms",
            f"{theirs / ours:.1f}x faster",
            goal,
        ]

    gather, theirs = on_ranks(2, tiny_gather)
    first, few, many, loop = on_ranks(2, small_tensors)
    c10d_first, _, _, c10d_loop = on_ranks(2, small_tensors, ANYSHARD_TRANSPORT="c10d")
    growth = f"{many / few:.1f}x as long", f"at most 12x: {verdict(many <= 12 * few)}"
    rows = [
        faster("full_tensor() of 32x32", gather, "DTensor", theirs, 5),
        faster("transfer of 2,000 of 32x32", few, "DTensor loop", loop, 20),
        faster("the same, planning included", first, "DTensor loop", loop, 25),
        faster("the same, with c10d", c10d_first, "DTensor loop", c10d_loop, 1),
        ["20,000 of 32x32", ms(many), f"2,000: {ms(few)}", *growth],
    ]
    show("Small tensors", ["work", "anyshard", "beside", "ratio", "target"], rows)


def main():
    show_single_moves()
    into_new_tensors()
    into_existing_tensors(is_ours=True)
    into_existing_tensors(is_ours=False)
    small_moves()
