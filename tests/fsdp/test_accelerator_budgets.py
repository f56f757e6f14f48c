"""What a warm training step asks of the simulated accelerator, counted beside FSDP2."""

import contextlib
import copy
import itertools
import math
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import fsdp as fsdp2
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import anyshard as ash
from anyshard.comm.connections import Kind
from anyshard.comm.world import current_job
from anyshard.geometry.partition import partition
from anyshard.move import buckets, program
from anyshard.move.dtypes import make_move
from anyshard.move.shards import Shards
from anyshard.move.transports.accelerator import Accelerator
from anyshard.move.transports.peers import PeerTransports
from tests.support import simgpu
from tests.support.jobs import DEVICE, in_both_modes, on_accelerators
from tests.support.tensors import ramp, sliced
from tests.support.training import Net, assert_same_gradients, is_dtensor_mode, pair, squared

simulated = pytest.mark.skipif(not simgpu.is_active(), reason="only the simulator counts these")


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.up, self.down = nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def sharded(shard, model, mesh, layout, policy):
    if layout == "tensor parallel":
        for block in model[1:-1]:
            parallelize_module(
                block, mesh["b"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )
    data = {"1-D": mesh["all"], "hybrid": mesh["grid"], "tensor parallel": mesh["a"]}[layout]
    for module in (*model[1:-1], model):
        shard(module, mesh=data, mp_policy=policy)
    return model


def warm_step(model, x):
    # FSDP2's clipping and foreach can't mix meshes, so both take one group for each mesh.
    groups = {}
    for parameter in model.parameters():
        groups.setdefault(len(parameter.placements), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": g} for g in groups.values()], foreach=True, eps=1e-3)

    def step():
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        for group in groups.values():
            nn.utils.clip_grad_norm_(group, 1.0, foreach=True)
        optimizer.step()

    step()
    optimizer.zero_grad()
    with simgpu.measure() as used:
        step()
    return used


@simulated
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("layout", ["1-D", "hybrid", "tensor parallel"])
@in_both_modes(4, cpu=False)
def test_a_warm_step_beside_fsdp2(rank, layout, dtype):
    grid = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("a", "b"))
    mesh = {"all": init_device_mesh(DEVICE, (4,)), "grid": grid, "a": grid["a"], "b": grid["b"]}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 32), *(Wide() for _ in range(4)), nn.Linear(32, 3)).to(
        DEVICE
    )
    peer, policy = copy.deepcopy(model), fsdp2.MixedPrecisionPolicy(dtype)
    x = torch.randn(8, 5).add(rank // 2).to(DEVICE)
    ours = warm_step(sharded(ash.fully_shard, model, mesh, layout, policy), x)
    with simgpu.taking_reports("^freed"):
        theirs = warm_step(sharded(fsdp2.fully_shard, peer, mesh, layout, policy), x)
        assert_same_gradients(
            model, peer, rtol=0.05 if dtype else 1e-4, atol=0.01 if dtype else 1e-6
        )
    assert not ours.waits and not ours.copies
    assert len(ours.launches) <= len(theirs.launches)
    assert ours.collective_bytes <= theirs.collective_bytes
    assert ours.kernels.total() <= 1.1 * theirs.kernels.total(), (
        ours.kernels - theirs.kernels,
        theirs.kernels - ours.kernels,
    )
    assert ours.peak_bytes <= theirs.peak_bytes
    assert "anyshard" not in "".join(launch.thread for launch in ours.launches)


def frames_of_a_warm_step(rank, depth):
    model, _ = pair(lambda: Net(depth=depth))
    squared(model, rank, 0).backward()
    connections = current_job().shared.connections
    with mock.patch.object(connections, "send", wraps=connections.send) as send:
        squared(model, rank, 1).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    return Counter(c.args[1] for c in send.call_args_list if c.args[1] != Kind.WAITING)


@in_both_modes(2, transports=["c10d"])
def test_control_messages_are_the_same_for_any_number_of_units(rank):
    votes = {Kind.VOTE: 6 if is_dtensor_mode() else 7}  # DTensors are clipped through c10d
    assert frames_of_a_warm_step(rank, 4) == frames_of_a_warm_step(rank, 16) == votes


@simulated
@on_accelerators(3)
def test_a_unit_takes_one_collective_each_way(rank):
    policies = [
        ash.MixedPrecisionPolicy(*dtypes)
        for dtypes in (
            (),
            (torch.bfloat16,),
            (torch.bfloat16, torch.float32),
            (None, torch.bfloat16),
            (torch.half,),
        )
    ]
    placements = [ash.Shard(0), ash.Shard(-1), ash.Flat(), ash.Shard(0, multiple_of=4)]
    for policy, placement in zip(policies * 4, placements * 5, strict=True):
        model, _ = pair(
            lambda: Net(depth=0), mp_policy=policy, shard_placement_fn=lambda _, p=placement: p
        )
        squared(model, rank, 0).backward()
        with simgpu.measure() as used:
            squared(model, rank, 1).backward()
        assert [launch.name for launch in used.launches] == ["all_gather", "reduce_scatter"]


@simulated
@on_accelerators(4)
def test_hybrid_sharding_reduces_among_the_shards_first(rank):
    model, _ = pair(lambda: Net(depth=0), mesh=ash.init_device_mesh(DEVICE, (2, 2)))
    squared(model, rank, 0).backward()
    with simgpu.measure() as used:
        squared(model, rank, 1).backward()
    gather, scatter, across = used.launches
    assert (scatter.name, across.name) == ("reduce_scatter", "all_reduce")
    assert gather.size == scatter.size == across.size == 2 and 2 * across.nbytes == scatter.nbytes


@simulated
@on_accelerators(4)
def test_the_compute_does_not_wait_for_the_last_all_reduces_among_replicas(rank):
    model, _ = pair(lambda: Net(depth=5), mesh=ash.init_device_mesh(DEVICE, (2, 2)))
    squared(model, rank, 0).backward()
    events, launch, join = [], Accelerator.all_reduce, buckets.LaunchedReduction.__call__
    with (
        mock.patch.object(Accelerator, "all_reduce", lambda *a: events.append(1) or launch(*a)),
        mock.patch.object(
            buckets.LaunchedReduction, "__call__", lambda each: events.append(-1) or join(each)
        ),
    ):
        squared(model, rank, 1).backward()
    running = list(itertools.accumulate(events))
    assert running[:4] == [1, 2, 3, 2] and max(running) == 3 and running[-1] == 0


@simulated
@on_accelerators(2)
def test_sends_and_receives_keep_to_the_cap_however_far_the_host_is_ahead(rank):
    mesh, full = ash.init_device_mesh(DEVICE, (2,)), ramp(512, 510)
    source, target = sliced(full, mesh, ash.Shard(0)), sliced(full * 0, mesh, ash.Shard(1))
    ash.transfer(source, into=target)
    with simgpu.measure() as used:
        for _ in range(3):
            ash.transfer(source, into=target, max_buffer_bytes=1 << 16)
    assert len(used.launches) > 20 and used.peak_bytes <= 1 << 16
    assert torch.equal(target.full_tensor().cpu(), full)


@simulated
@pytest.mark.parametrize("async_op", [False, True])
@on_accelerators(3)
def test_a_move_is_one_launch_from_the_calling_thread_with_no_wait(rank, async_op):
    mesh, full = ash.init_device_mesh(DEVICE, (3,)), ramp(11, 7)
    terms = ash.ShardedTensor.from_local(
        (full * (rank - 0.5) / 1.5).to(DEVICE), mesh, [ash.Partial()]
    )
    rows = sliced(full, mesh, ash.Shard(0))
    rows.full_tensor()
    for source, placement, name in [
        (rows, ash.Replicate(), "all_gather"),
        (rows, ash.Shard(1), "send/recv"),
        (terms, ash.Shard(1), "reduce_scatter"),
        (terms, ash.Replicate(), "all_reduce"),
    ]:
        into = sliced(torch.zeros_like(full), mesh, placement)
        with simgpu.measure() as used:
            results = [
                source.redistribute(mesh, [placement], async_op=async_op),
                ash.transfer(source, into=into, async_op=async_op),
            ]
            moved, _ = [result.wait() for result in results] if async_op else results
        assert [(launch.name, launch.thread) for launch in used.launches] == [
            (name, "MainThread")
        ] * 2
        assert not used.waits, used.waits
        torch.testing.assert_close([x.full_tensor().cpu() for x in (moved, into)], [full] * 2)


@simulated
@on_accelerators(4)
def test_even_rows_are_gathered_and_reduced_with_no_copy(rank):
    mesh, full = ash.init_device_mesh(DEVICE, (2, 2)), ramp(6, 5)
    rows, whole, columns = ash.Shard(0), ash.Replicate(), ash.Shard(1)
    for old, new, kernels in [
        (rows, whole, 0),
        (ash.Partial(), rows, 0),
        (ash.Partial("avg"), whole, 1),
    ]:
        source = sliced(full, mesh, columns, whole).redistribute(mesh, [columns, old])
        source.redistribute(mesh, [columns, new])
        with simgpu.measure() as used:
            moved = source.redistribute(mesh, [columns, new])
        assert (used.kernels.total(), len(used.launches)) == (kernels, 1)
        assert used.peak_bytes == moved.to_local().nbytes
        assert torch.equal(moved.full_tensor().cpu(), full)


@on_accelerators(4)
def test_every_pair_of_even_placements(rank):
    mesh, full = ash.init_device_mesh(DEVICE, (2, 2)), ramp(4, 4)
    kinds = [ash.Shard(0), ash.Shard(1), ash.Replicate(), ash.Partial()]
    pairs = list(itertools.product(kinds, repeat=2))
    whole, results = sliced(full, mesh, ash.Replicate(), ash.Replicate()), []
    for old in pairs:
        source = whole.redistribute(mesh, old)
        results += [source.redistribute(mesh, new) for new in pairs]
    wholes = ash.full_state_dict(results, rank=None)
    assert len(wholes) == 256 and all(torch.equal(each, full) for each in wholes)
    column = sliced(full, ash.init_device_mesh(DEVICE, (4,)), ash.Shard(0))[:, 0]
    assert torch.equal(column.full_tensor().cpu(), full[:, 0])  # one element each, with a stride


class Launches(TorchDispatchMode):
    """Counts kernels, and stands in for a backend that counts its collectives."""

    name, runs_collectives, device, count = "nccl", True, torch.device("meta"), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view and "empty" not in str(func)
        return func(*args, **kwargs or {})

    def backend(self):
        def collective(*_):
            self.count += 1

        backend = mock.Mock(Accelerator, device=self.device, runs_collectives=True)
        backend.name, backend.launching = "nccl", lambda *_: contextlib.nullcontext()
        for name in ("all_gather", "reduce_scatter", "all_reduce", "launch"):
            setattr(backend, name, collective)
        return backend


LLAMA_70B_BLOCK = [
    *[(8192, 8192), (1024, 8192), (1024, 8192), (8192, 8192)],
    *[(28672, 8192), (28672, 8192), (8192, 28672), (8192,), (8192,)],
]


def launches_of_a_unit(size):
    sharding, meta = ash.Sharding(ash.Mesh(list(range(size))), [ash.Shard(0)]), Launches.device
    specs = [
        buckets.TensorSpec(
            *(shape, partition(sharding, shape).holding(1).shapes[0], torch.float32),
            *(torch.bfloat16, torch.float32, buckets.columns_of(shape, sharding, 1)),
        )
        for shape in LLAMA_70B_BLOCK
    ]
    shards = [torch.empty(spec.local_shape, device=meta) for spec in specs]
    wholes = [torch.empty(spec.shape, dtype=spec.dtype, device=meta) for spec in specs]
    target = buckets.WholeTensors(
        torch.empty(1 << 31, dtype=torch.uint8, device=meta), [0] * 9, wholes
    )
    with mock.patch.object(buckets, "_in_background", lambda *_: contextlib.nullcontext()):
        with Launches() as gather:
            buckets.BucketGather(specs, 1, meta).start(mock.Mock(), gather.backend(), shards)(
                target
            )
        with Launches() as reduction:
            reducer = buckets.BucketReduction(specs, range(9), 1, meta, None)
            reducer.start(mock.Mock(), reduction.backend(), dict(enumerate(wholes)))()
    return gather.count, reduction.count


@pytest.mark.parametrize("size", [8, 64, 1024])
def test_a_llama_70b_block_takes_the_same_launches_at_any_size(size):
    assert launches_of_a_unit(size) == (3, 2)


def launches_of_a_move(size, shape, old, new):
    ends = [ash.Sharding(ash.Mesh(list(range(size))), [placement]) for placement in (old, new)]
    shards = [
        [Shards.empty(partition(end, shape).holding(1), torch.float32, Launches.device)]
        for end in ends
    ]
    group = SimpleNamespace(shared=SimpleNamespace(spares=[]), is_independent=False)
    call = mock.Mock(rank=1, group=group, label="a move")
    with Launches() as launches:
        reach = mock.Mock(collectives=lambda *_: launches.backend(), direct={})
        with mock.patch.object(PeerTransports, "of", lambda _: reach):
            move = make_move(shape, *ends, torch.float32, torch.float32)
            program.Program([move]).run(call, *shards, device=Launches.device)
    return launches.count


@pytest.mark.parametrize("shape", [(8192, 8192), (2051, 1031)])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ash.Shard(0), ash.Replicate()),
        (ash.Shard(1), ash.Replicate()),
        (ash.Shard(0), ash.Shard(1)),
        (ash.Partial(), ash.Shard(0)),
        (ash.Partial("avg"), ash.Replicate()),
    ],
)
def test_a_collective_moves_launches_are_bounded_by_its_bytes_and_not_its_ranks(shape, old, new):
    rounds = math.prod(shape) * 4 // (64 << 20) + 1
    counts = [launches_of_a_move(size, shape, old, new) for size in (8, 64, 1024)]
    assert max(counts) <= 8 * rounds, counts
