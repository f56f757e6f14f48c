from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard import Flat, Partial, Replicate, Shard, ShardedTensor
from anyshard.comm import votes
from anyshard.comm.connections import Connections
from anyshard.move.transports import c10d
from tests.support.jobs import DEVICE, Job, on_accelerators, on_ranks
from tests.support.tensors import bits, ramp, random_moves, scattered, sliced, world_mesh

DTYPES = [
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2, torch.int16, torch.uint32),
    *(torch.uint64, torch.bool, torch.complex64, torch.complex128, torch.bfloat16, torch.float64),
]


@pytest.mark.parametrize("seed", range(3))
@on_ranks(1, 2, 3, 4)
def test_random_shardings(rank, seed):
    random_moves(seed, count=40)


@on_accelerators(2, 4)
def test_plans_that_are_collectives_run_as_collectives(rank):
    with (
        mock.patch.object(
            c10d.c10d_private, "all_gather_single", wraps=c10d.c10d_private.all_gather_single
        ) as gather,
        mock.patch.object(
            c10d.c10d_private,
            "reduce_scatter_single",
            wraps=c10d.c10d_private.reduce_scatter_single,
        ) as scatter,
    ):
        mesh, full = ash.init_device_mesh(None, (dist.get_world_size(),)), ramp(7, 3).to(DEVICE)
        x = ShardedTensor.from_local(full, mesh, [Partial("avg")], full.shape)
        assert torch.equal(x.redistribute(mesh, [Shard(1)]).full_tensor(), full)
        assert (gather.call_count, scatter.call_count) == (1, 1)
        random_moves(seed=7, count=120, device=DEVICE)


def many_ranks(rank):
    with mock.patch.object(votes, "RADIX", 2):
        random_moves(seed=1, count=15)


def test_ranks_that_are_too_many_to_talk_directly():
    with Job(5) as job:
        job.run(many_ranks)


@on_ranks(2)
def test_even_chunks_to_uneven_boxes_and_back(rank):
    full, mesh = ramp(1001), world_mesh()
    uneven = ash.Sharding.from_boxes([(0, [0], [101]), (1, [101], [900])])
    x = ash.reshard(sliced(full, mesh, Shard(0)), uneven)
    assert x.to_local().shape == ((101,), (900,))[rank]
    for tensor in (x, x.redistribute(mesh, [Shard(0)])):
        out = torch.zeros(1001) if rank == 0 else None
        assert tensor.gather(0, out=out) is out
        assert rank or torch.equal(out, full)


@on_ranks(2)
def test_slicing_locally_needs_no_communication(rank):
    mesh = world_mesh()
    for shape in [(1,), (1, 6), (12,), (12, 6), (25,), (25, 6)]:
        full = ramp(*shape)
        with mock.patch.object(Connections, "send", side_effect=AssertionError):
            x = sliced(full, mesh, Shard(0))
        assert torch.equal(x.to_local(), [*full.chunk(2), full[:0]][rank])
        assert (x.gather(0) is None) if rank else torch.equal(x.gather(0), full)


@on_ranks(4)
def test_between_disjoint_meshes(rank):
    first, second = ash.DeviceMesh("cpu", [0, 1]), ash.DeviceMesh("cpu", [2, 3])
    full = ramp(4, 2).to("meta" if rank else "cpu")
    x = ash.distribute_tensor(full, first, [Shard(0)]).redistribute(second, [Shard(0)])
    assert (x.shape, x.device_mesh) == ((4, 2), second)
    assert x.to_local().tolist() == [[], [], [[1, 2], [3, 4]], [[5, 6], [7, 8]]][rank]
    assert x.full_tensor().tolist() == (ramp(4, 2).tolist() if rank > 1 else [])


@on_ranks(4)
def test_only_the_ranks_involved_call(rank):
    if rank in (1, 3):
        x = ash.distribute_tensor(ramp(5) * rank, ash.DeviceMesh("cpu", [3, 1]), [Shard(0)])
        assert torch.equal(x.full_tensor(), ramp(5) * 3)


@on_ranks(4)
def test_a_reversed_mesh(rank):
    mesh = ash.DeviceMesh("cpu", [3, 2, 1, 0])
    x = sliced(torch.arange(8), mesh, Replicate()).redistribute(mesh, [Shard(0)])
    assert x.to_local().tolist() == [6 - 2 * rank, 7 - 2 * rank]
    assert x.full_tensor().tolist() == list(range(8))


@on_ranks(4)
def test_from_local_learns_the_sizes(rank):
    line, square = world_mesh(), world_mesh((2, 2))
    full = ramp(10, 2)
    for sizes in ([3, 3, 3, 1], [0, 6, 1, 3]):
        local = full.split(sizes)[rank]
        for mesh in (line, square):
            x = ShardedTensor.from_local(local, mesh, [Shard(0)] * mesh.ndim)
            assert x.shape == (10, 2) and torch.equal(x.full_tensor(), full)
            assert x.to_local().data_ptr() == local.data_ptr()
    x = ShardedTensor.from_local(ramp(10).split([1, 0, 7, 2])[rank], line, [Flat()])
    assert x.placements == (Flat([0, 1, 1, 8]),)
    with pytest.raises(ash.MismatchError, match=r"rank 3: \(2, 3\)"):
        ShardedTensor.from_local(ramp(2, 2 + (rank == 3)), line, [Shard(0)])
    with pytest.raises(ValueError, match=r"holds \(2,\) .* passed \(3,\)"):
        ShardedTensor.from_local(ramp(3), line, [Shard(0)], shape=(8,))


@on_ranks(3)
def test_from_local_shards(rank):
    full = ramp(4, 4, dtype=torch.int16)
    mine = [[((0, 0), full[:1]), ((2, 0), full[2:])], [], [((1, 0), full[1:2])]][rank]
    x = ShardedTensor.from_local_shards(mine, (4, 4))
    assert x.dtype == torch.int16 and torch.equal(x.full_tensor(), full)
    assert [(at, t.data_ptr()) for at, t in x.local_shards()] == [
        (at, t.data_ptr()) for at, t in mine
    ]
    if rank == 0:
        with pytest.raises(ash.AnyshardError, match="local_shards"):
            x.to_local()
    with pytest.raises(ValueError, match=r"gap.*\[1:2, 0:4\]"):
        ShardedTensor.from_local_shards(mine if rank == 0 else [], (4, 4))


@on_ranks(2)
def test_local_parts_of_fused_and_aligned_shards(rank):
    mesh = world_mesh()
    fused = sliced(torch.arange(8), mesh, Shard(0, sections=[4, 2, 2]))
    assert fused.to_local().tolist() == [[0, 1, 4, 6], [2, 3, 5, 7]][rank]
    assert sliced(ramp(12), mesh, Shard(-1, multiple_of=4)).to_local().numel() == [8, 4][rank]
    assert sliced(ramp(3, 3), mesh, Flat([0, 2])).to_local().shape == [(2,), (7,)][rank]


@pytest.mark.parametrize("other", [(6, 6), (6, 4), (2, 6)])
@on_ranks(2)
def test_distribute_tensor_refuses_different_shapes(rank, other):
    with pytest.raises(ash.MismatchError) as caught:
        ash.distribute_tensor(torch.ones(other if rank else (4, 6)), world_mesh(), [Shard(0)])
    assert f"rank 0: (4, 6); rank 1: {other}" in str(caught.value)


@on_ranks(2)
def test_distribute_tensor_from_one_rank_and_from_meta(rank):
    mesh = world_mesh()
    full = ramp(5, 3).requires_grad_()
    x = ash.distribute_tensor(full if rank else full.to("meta"), mesh, [Flat()], src_data_rank=1)
    assert x.is_leaf and x.requires_grad and torch.equal(x.full_tensor(), full)
    assert torch.equal(sliced(full, mesh, Partial()).full_tensor(), full)
    traced = ash.distribute_tensor(full.to("meta"), mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert traced.is_meta and traced.to_local().shape == (5, 2 - rank)


@on_ranks(2)
def test_every_dtype_keeps_its_bits_whatever_the_strides(rank):
    mesh, generator = world_mesh(), torch.Generator().manual_seed(0)
    for dtype in DTYPES:
        top = 2 if dtype == torch.bool else 256
        raw = torch.randint(top, (6, 4 * dtype.itemsize), dtype=torch.uint8, generator=generator)
        carrier = torch.uint8 if dtype.itemsize == 1 else dtype
        full = raw.view(carrier)
        for arrange in (torch.clone, scattered):
            local, out = arrange(full.chunk(2)[rank]), arrange(torch.zeros_like(full[:, :2]))
            x = ShardedTensor.from_local(local.view(dtype), mesh, [Shard(0)])
            ash.transfer(x, into=ShardedTensor.from_local(out.view(dtype), mesh, [Shard(1)]))
            assert bits(out) == bits(full.chunk(2, 1)[rank]), dtype
            assert bits(x.full_tensor()) == bits(full), dtype


@on_ranks(2)
def test_conjugate_views_send_their_values(rank):
    full = torch.complex(ramp(4), ramp(4))
    x = ShardedTensor.from_local(full.chunk(2)[rank].conj(), world_mesh(), [Shard(0)])
    assert torch.equal(x.full_tensor(), full.conj())


@on_ranks(3, 4)
def test_replicas_hold_equal_bits_after_a_reduction(rank):
    size = dist.get_world_size()
    terms = torch.randn(size, 50, 7, generator=torch.Generator().manual_seed(0)) * 1e3
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.bool):
        x = ShardedTensor.from_local(terms[rank].to(dtype), world_mesh(), [Partial()])
        total, everyones = x.full_tensor(), [None] * size
        dist.all_gather_object(everyones, bits(total))
        assert all(other == everyones[0] for other in everyones)
        torch.testing.assert_close(
            total, terms.to(dtype).double().sum(0).to(dtype), atol=1e-3, rtol=1e-5
        )
    with pytest.raises(TypeError, match=r"avg.*int64"):
        ShardedTensor.from_local(torch.arange(3), world_mesh(), [Partial("avg")])


@on_ranks(2)
def test_terms_are_reduced_before_they_are_cast(rank):
    x = ShardedTensor.from_local(torch.tensor([1000.5, -1000.0][rank]), world_mesh(), [Partial()])
    ash.transfer(x, into=(out := torch.zeros((), dtype=torch.bfloat16)))
    assert out.item() == 0.5


@on_ranks(4)
def test_gradients_flow_back_through_any_move(rank):
    line, weights = world_mesh(), ramp(5, 3)
    ends = [
        ash.Sharding(line, [Flat([0, 0, 4, 9])]),
        ash.Sharding(world_mesh((2, 2)), [Shard(1), Shard(0)]),
        ash.Sharding(ash.Mesh([3, 1]), [Shard(0)]),
    ]
    for end in ends:
        x = sliced(torch.ones(5, 3), line, Shard(0)).requires_grad_()
        own_weights = ash.distribute_tensor(weights, end, src_data_rank=None).to_local()
        for _ in range(2):
            (ash.reshard(x, end).to_local() * own_weights).sum().backward()
        assert x.grad.sharding == x.sharding and torch.equal(x.grad.full_tensor(), 2 * weights)
    for op, share in (("sum", 1), ("avg", 0.25)):
        local = torch.ones(5, 3, requires_grad=True)
        (
            ShardedTensor.from_local(local, line, [Partial(op)]).full_tensor() * weights
        ).sum().backward()
        assert torch.equal(local.grad, weights * share)


@on_ranks(2, transports=["auto"])
def test_dtensors_keywords_and_a_rank_with_no_boxes_in_backward(rank):
    mesh, local = world_mesh(), torch.ones(2, requires_grad=True)
    x = ShardedTensor.from_local(local, mesh, [Shard(0)], shape=(4,), run_check=True, stride=(1,))
    (x.full_tensor(grad_placements=[Partial()]) * (1 + rank)).sum().backward()
    assert local.grad.tolist() == [3, 3]
    assert x.redistribute(placements=[Flat()], forward_dtype=torch.half).dtype == torch.half
    x = ShardedTensor.from_local_shards([] if rank else [((0,), local)], (2,))
    (x.redistribute(mesh, [Shard(0)]).to_local() * (1 + rank)).sum().backward()
    assert local.grad.tolist() == [[4, 5], [3, 3]][rank]


@on_ranks(2)
def test_async_calls_keep_their_order(rank):
    mesh = world_mesh()
    xs = [sliced(ramp(9, 4) * i, mesh, Shard(0)).requires_grad_() for i in range(4)]
    works = [x.redistribute(mesh, [Replicate()], async_op=True) for x in xs]
    assert torch.equal(xs[1].full_tensor(), ramp(9, 4))
    for i, work in reversed(list(enumerate(works))):
        assert torch.equal(work.wait().to_local(), ramp(9, 4) * i)
        assert work.is_completed() and work.wait() is work.wait() and work.wait().requires_grad
    with pytest.raises(ValueError, match=r"Shard\(5\)"):
        xs[0].redistribute(mesh, [Shard(5 * rank)], async_op=True).wait()


@on_ranks(2)
def test_gather_checks_and_casts_its_output(rank):
    x = sliced(ramp(4, 3), world_mesh(), Shard(0))
    with pytest.raises(ValueError, match=r"\(4, 3\).*\(3, 4\)"):
        x.gather(1, torch.zeros(3, 4) if rank else None)
    out = x.gather(1, torch.zeros(3, 4, dtype=torch.float16).T if rank else None)
    assert out is None if rank == 0 else torch.equal(out.float(), ramp(4, 3))


@on_ranks(2, transports=["auto"])
def test_other_operators_say_what_to_do(rank):
    x = sliced(ramp(4, 4), world_mesh(), Shard(0))
    assert isinstance(x, torch.Tensor) and "Shard(0)" in repr(x)
    assert torch.equal(x.clone().full_tensor(), ramp(4, 4))
    with pytest.raises(ash.AnyshardError, match=r"to_dtensor\(\).*full_tensor\(\)"):
        x @ x


@on_ranks(2, transports=["auto"])
def test_the_default_device_and_grad_mode_do_not_matter(rank):
    mesh, full = world_mesh(), ramp(600, 3)
    for context in (torch.device("meta"), torch.inference_mode(), torch.autocast("cpu")):
        with context:
            x = ash.distribute_tensor(full, mesh, [Shard(1)])
            whole, digest = x.full_tensor(), ash.fingerprint(x)
        assert torch.equal(whole, full) and digest == ash.fingerprint(full)
