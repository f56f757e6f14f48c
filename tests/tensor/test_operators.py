"""Operators on ShardedTensors under random shardings, against the same on dense tensors."""

import copy
import io
import math
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.runtime import (
    c10d_private,
    dtensor_private,
    module_private,
    operator_private,
)
from tests.support import oracle
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.operators import check
from tests.support.tensors import from_oracle, ramp, sliced, world_mesh

some_ranks = on_devices(1, 4, transports=["auto"])


def cases(seed, count, partial=False, dtype=torch.float64):
    """Random generators, dense tensors on the CPU, and the same sharded at random on DEVICE."""
    rng = random.Random(seed)
    for _ in range(count):
        shape = oracle.random_shape(rng)
        mesh = oracle.random_mesh(rng, dist.get_world_size())
        sharding = oracle.random_sharding(rng, shape, mesh, partial)
        full = np.array([rng.randint(-9, 9) for _ in range(math.prod(shape))], float).reshape(shape)
        x = from_oracle(full, sharding, dtype, DEVICE, strided=rng.random() < 0.3)
        yield rng, torch.tensor(full, dtype=dtype), x


def both(function, dense, x, *rest):
    """Checks that `function` has the same result, or fails, on both."""
    moved = [each.to(x.device) if torch.is_tensor(each) else each for each in rest]
    try:
        expected = function(dense, *rest)
    except (RuntimeError, IndexError):
        with pytest.raises((RuntimeError, IndexError)):
            function(x, *moved)
    else:
        check(function(x, *moved), expected, (function.__code__.co_firstlineno, x, rest))


def broadcastable(rng, shape):
    kept = shape[rng.randint(0, len(shape)) :]
    return (
        ramp(*[rng.choice([size, 1]) for size in kept], dtype=torch.float64)
        if kept
        else torch.tensor(3.0)
    )


@some_ranks
def test_elementwise(rank):
    for rng, dense, x in cases(1, 80):
        plain = broadcastable(rng, dense.shape)
        for function in (
            lambda t, p: (t * 2 + t.sin()) / (1 + t.abs()),
            lambda t, p: 2 - t * p,
            lambda t, p: p + t,
            lambda t, p: torch.where(t > 0, t, p),
            lambda t, p: t.float() * torch.tensor(0.5, dtype=torch.float64),
            lambda t, p: t.clamp(min=p).to(torch.int16) // 2,
            lambda t, p: (t.long() << 1) & 6,
            lambda t, p: t.clone().mul_(p).lerp_(t, 0.25).masked_fill_(t < 0, 7),
            lambda t, p: torch.maximum(t, p, out=torch.empty_like(t)),
            lambda t, p: torch.empty_like(t).copy_(p),
            lambda t, p: torch.zeros_like(t).fill_(torch.tensor(4.0)) + t.new_ones(t.shape),
            lambda t, p: t.frexp(),
            lambda t, p: torch.view_as_real(torch.complex(t, t + 1).conj() * 2j),
            lambda t, p: torch.nn.functional.gelu(t).isfinite(),
            lambda t, p: t + torch.ones(2, *t.shape, device=t.device),
            lambda t, p: torch._foreach_addcmul([t, t], [t, t], [t, t], [2, 3]),
            lambda t, p: torch._foreach_maximum([t], 2) + torch._foreach_pow(2, [t]),
        ):
            both(function, dense, x, plain)
        with torch.inference_mode():
            both(lambda t: t.detach().to(torch.float32).square().contiguous(), dense, x)


@some_ranks
def test_operands_in_other_shardings_give_the_result_or_an_error_on_every_rank(rank):
    outcomes = []
    for rng, dense, x in cases(2, 120):
        other = broadcastable(rng, dense.shape).double()
        sharding = oracle.random_sharding(rng, tuple(other.shape), x.sharding.mesh, partial=False)
        try:
            check(x * from_oracle(other.numpy(), sharding, torch.float64, DEVICE), dense * other)
            outcomes.append(True)
        except NotImplementedError as error:
            assert "reshard()" in str(error)
            outcomes.append(False)
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), outcomes)
    assert everyones == [outcomes] * len(everyones) and sum(outcomes) > 50


@some_ranks
def test_reductions(rank):
    for rng, dense, x in cases(3, 36):
        dims = rng.sample(range(-dense.ndim, 0), rng.randint(min(1, dense.ndim), dense.ndim)) or [0]
        functions = (
            lambda t, d, k: (t.sum(), t.sum(d, k), t.int().sum(d), t.half().sum(d)),
            lambda t, d, k: (t.mean(), t.mean(d, k), (t / t).nansum(d)),
            lambda t, d, k: (t.max(), t.amin(d, k), (t / t).max(), t.int().amax(d)),
            lambda t, d, k: (*t.max(d[0], k), t.argmin(), (t / t).argmax(d[0], k)),
            lambda t, d, k: (t.sign().prod(), t.prod(d[0], k), *t.aminmax()),
            lambda t, d, k: ((t > 7).any(), (t > -8).all(d, k), t.count_nonzero(d)),
            lambda t, d, k: (t.norm(), t.norm(1, d, k), t.norm(0), t.bfloat16().norm(3)),
            lambda t, d, k: (t.norm(math.inf), t.norm(-math.inf, d), t.norm(-1)),
            lambda t, d, k: (t.var(d, correction=0), *torch.std_mean(t), t.logsumexp(d, k)),
            lambda t, d, k: t - t.mean(d, keepdim=True),
            lambda t, d, k: torch._foreach_norm([t, t * 2, t.float()], 2 + k),
        )
        for function in functions:
            both(function, dense, x, dims, rng.random() < 0.5)
        if rank in x.sharding.mesh:
            assert torch.equal(x, dense.to(DEVICE)) and torch.allclose(x, x + 1e-12)
            assert torch.equal(x, dense.to(DEVICE) + 1) == (not dense.numel())


@on_devices(2)
def test_a_large_reduction_and_reading_a_result_on_one_rank(rank):
    dense = ramp(3, 5000, dtype=torch.float64)
    x = sliced(dense, world_mesh(device=DEVICE), ash.Shard(0))
    check([x.sum(0), x.amax(0), x[0].dot(x[0])], [dense.sum(0), dense[2], dense[0].dot(dense[0])])
    peak = x.max()
    if rank == 1:
        assert (float(peak), peak.tolist(), f"{peak:.1f}") == (15000, 15000, "15000.0")
        assert (
            peak > 1
            and "15000" in repr(peak)
            and torch.ones(2, device=DEVICE).mul_(peak).sum() == 30000
        )
    assert peak.full_tensor() == 15000


@on_devices(4, transports=["auto"])
def test_terms_take_linear_operators_and_refuse_others(rank):
    seen = set()
    for _, dense, x in cases(4, 250, partial=True):
        if not (ops := {p.reduce_op for p in x.placements if p.is_partial()}):
            continue
        seen |= ops
        both(lambda t: (t.clone(), t.float(), torch.ones_like(t), t.clone().fill_(3)), dense, x)
        check(torch.empty_like(x).copy_(dense), dense)
        refused = [torch.exp, torch.norm, torch.Tensor.int, lambda t: t + 1, lambda t: t * t]
        for function in (lambda t: -(t * 3 + t) / 2, lambda t: (t.sum(), t.mean(0))):
            if ops <= {"sum", "avg"}:
                both(function, dense, x)
            else:
                refused.append(function)
        for function in refused:
            with pytest.raises(ash.AnyshardError, match="redistribute"):
                function(x)
    assert len(seen) == 4


def random_index(rng, shape):
    def one(size):
        ends = [rng.choice([None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        choices = [slice(*ends, rng.randint(1, 3)), slice(None)]
        return rng.choice([*choices, rng.randrange(-size, size)] if size else choices)

    index = [one(size) for size in shape[: rng.randint(0, len(shape))]]
    index.insert(
        rng.randint(0, len(index)), rng.choice([None, ...]) if len(index) == len(shape) else None
    )
    return tuple(index)


@some_ranks
def test_writes_through_views_reach_the_tensor(rank):
    for rng, dense, x in cases(5, 120):
        index = random_index(rng, dense.shape)
        check(x[index], dense[index], index)
        values = ramp(*dense[index].shape) if dense[index].ndim else 5.0
        lists = tuple(torch.tensor([size - 1, -size]) for size in dense.shape[:2] if size > 1)
        for tensor in (dense, x):
            device = tensor.device
            tensor[index] = values.to(device) if torch.is_tensor(values) else values
            tensor.data[index].mul_(2).squeeze().add_(1)
            tensor[tensor < -5] = 0
            if len(lists) == 2:
                tensor[lists] = 8
                tensor[:, lists[1]] = ramp(2, *dense.shape[2:]).double().to(device)
                tensor.index_fill_(0, lists[0][:1].to(device), -3)
            if dense.ndim == 3 and dense.numel():
                row = ramp(dense.shape[1]).double().to(device)
                tensor[torch.tensor([0]), :, torch.tensor([-1])] = row
            for piece in tensor.chunk(2, -1)[1:] if dense.ndim else ():
                piece.neg_()
        check(x, dense, index)


@on_devices(1, 2, transports=["auto"])
def test_other_operators_say_what_to_use(rank):
    x = sliced(ramp(4, 4), world_mesh(device=DEVICE), ash.Shard(0))
    for function in (
        lambda: x @ x,
        lambda: ramp(4, 4).to(DEVICE) @ x,
        lambda: x.cumsum(0),
        lambda: x.sort(),
        lambda: x.softmax(0),
        lambda: x.view(-1),
        lambda: x.median(),
        lambda: x[x > 1],
        lambda: torch.cat([x, x]),
        lambda: torch.stack([x, x]),
        lambda: torch.zeros(4, 4, device=DEVICE).copy_(x),
        lambda: x[0, 0].item(),
        x.tolist,
        x.numpy,
    ):
        with pytest.raises(ash.AnyshardError, match=r"to_dtensor\(\).*full_tensor\(\)"):
            function()
    with pytest.raises(ash.AnyshardError, match="whole tensor"):
        x.add_(torch.ones(2, 4, device=DEVICE))


@on_devices(3, transports=["auto"])
@pytest.mark.parametrize("placement", [ash.Shard(0), ash.Flat(), ash.Replicate()], ids=str)
def test_gradients_arrive_sharded_like_their_tensor(rank, placement):
    mesh = world_mesh(device=DEVICE)
    for loss in (
        lambda w, b: w.sum() + b.sum(),
        lambda w, b: (w * b).tanh().mean(),
        lambda w, b: w.norm() * b.square().sum() + w.amax(1).sum() + w.var(),
    ):
        dense = [(ramp(4, 3) / 9).requires_grad_(), ramp(3).requires_grad_()]
        ours = [sliced(dense[0], mesh, placement), sliced(dense[1], mesh, ash.Replicate())]
        for tensors in (dense, ours, dense, ours):
            loss(*tensors).backward()
        for p, x in zip(dense, ours, strict=True):
            assert x.grad.sharding == x.sharding
            check(x.grad, p.grad)


@on_devices(4, transports=["auto"])
def test_copies_and_files_hold_the_ranks_own_parts(rank):
    for _, dense, x in cases(6, 30, partial=True):
        x = torch.nn.Parameter(x)
        x.note = "kept"
        torch.save(x, file := io.BytesIO())
        twins = copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue()))
        x.data.zero_()
        for twin in twins:
            assert isinstance(twin, torch.nn.Parameter) and twin.requires_grad
            assert (twin.sharding, twin.note) == (x.sharding, "kept")
            check(twin.detach(), dense)
    torch.save(sliced(ramp(8), world_mesh(device=DEVICE), ash.Shard(0)), file := io.BytesIO())
    dist.all_gather_object(files := [None] * 4, file.getvalue())
    with pytest.raises(ash.AnyshardError, match=f"rank {rank} cannot load what rank {3 - rank}"):
        torch.load(io.BytesIO(files[3 - rank]))


@on_ranks(2, transports=["auto"])
def test_each_private_name_does_what_we_rely_on(rank):
    add, x = torch.ops.aten.add, sliced(ramp(2), world_mesh(), ash.Shard(0))
    assert operator_private.operator_name(add.out) == "aten::add"
    assert operator_private.written_arguments(add.out) == [(3, "out")]
    assert operator_private.named_arguments(add.Tensor, (1, 2), {}) == {
        "self": 1,
        "other": 2,
        "alpha": 1,
    }
    assert operator_private.direct(add.Tensor)(ramp(1), 1) == 2
    assert operator_private.foreach_norm([ramp(2)], 1) == (3,)
    assert torch.utils._foreach_utils._has_foreach_support([x], x.device)

    before = c10d_private.operations_so_far()
    dist.barrier()
    assert c10d_private.operations_so_far() > before

    state, words = operator_private.cpu_generator_state()
    assert words[0] == 0 and words[1] == 1  # how the Mersenne Twister expands the seed 0
    words.copy_(torch.Generator().manual_seed(5).get_state().view(torch.int64)[3:627])
    draws = [
        torch.rand(700, generator=g)
        for g in (torch.Generator().set_state(state), torch.Generator().manual_seed(5))
    ]
    assert torch.equal(*draws)

    norm = torch.nn.BatchNorm1d(2)
    assert ["weight" in slots for slots in module_private.tensor_slots(norm)] == [True, False]
    assert dtensor_private.dtensor_maker(x.to_dtensor())(torch.ones(1)).full_tensor().tolist() == [
        1,
        1,
    ]


def assigned(t, index, value):
    t[index] = value
    return t


@on_devices(1, 3, transports=["auto"])
def test_complex_values_keep_their_imaginary_part(rank):
    first = torch.tensor([0])
    for rng, dense, x in cases(11, 25):
        dense, x = (torch.complex(t / 4, 1 - t / 8) for t in (dense, x))
        dim = rng.randrange(max(dense.ndim, 1))
        for function in (
            lambda t, d: t.logsumexp(d),
            lambda t, d: (t * 400).logsumexp(d, keepdim=True).real,
            lambda t, d: t.conj().logsumexp(d),
            lambda t, d: (t.sum(d), t.mean(d), t.prod(d), t.norm(dim=d), t.count_nonzero(d)),
            lambda t, d: torch.var_mean(t, d, correction=0) if t.numel() else t,
            lambda t, d: t.clone().index_fill_(d, first, 2j) if t.numel() else t,
            lambda t, d: t.abs().index_fill_(d, first, torch.tensor(2j)),
            lambda t, d: t.abs().index_fill_(d, first, 2j),
            lambda t, d: t.abs().index_put_((first,), torch.tensor(2j)),
            lambda t, d: torch.prod(t, d, out=t.abs().sum(d)),
            lambda t, d: torch.sum(t.abs(), d, out=t.abs().sum(d).long()),
            lambda t, d: t.conj().clone().imag,
        ):
            both(function, dense, x, dim)
        with pytest.raises(ash.AnyshardError, match="complex128, but out is"):
            torch.logsumexp(x, dim, out=x.abs().sum(dim))
    with pytest.raises(ash.AnyshardError, match="clone"):
        torch.imag(sliced(torch.ones(3) * 1j, world_mesh(device=DEVICE), ash.Shard(0)).conj())


@on_devices(1, 3, transports=["auto"])
def test_a_tensor_with_no_dims_gives_the_result_or_says_why_not(rank):
    dense, index = torch.tensor(3.0), torch.tensor([0])
    for sharding in (
        ash.Sharding(world_mesh(device=DEVICE), [ash.Replicate()]),
        ash.Sharding(world_mesh(device=DEVICE), [ash.Flat()]),
        ash.Sharding.replicated([0]),
    ):
        x = ash.distribute_tensor(dense, sharding, src_data_rank=None)
        for function in (
            lambda t: t.clone().index_fill_(0, index, 5),
            lambda t: t.clone().index_fill_(-1, index - 1, torch.tensor(5.0)),
            lambda t: t.clone().index_fill_(0, index[0], 5),
            lambda t: t.clone().index_fill_(0, index[:0], 5),
            lambda t: assigned(t.clone(), ..., 5),
            lambda t: (t.sum(0), t.logsumexp(-1), *t.max(0), t.squeeze(0), t[None], t.expand(2)),
        ):
            check(function(x), function(dense))
        for function in (
            lambda t: t.index_fill_(0, index + 1, 5),
            lambda t: t.index_fill_(1, index, 5),
            lambda t: t.index_fill_(0, index[None], 5),
            lambda t: t.index_put_((index,), torch.tensor(5.0)),
            lambda t: t[None].index_put_((index, index), torch.tensor(5.0)),
            lambda t: t[:],
            lambda t: t.select(0, 0),
            lambda t: t.split(1),
            lambda t: t.unbind(),
            lambda t: t.expand(-1),
        ):
            with pytest.raises(ash.AnyshardError) as caught:
                function(x)
            assert isinstance(caught.value, IndexError) and isinstance(caught.value, RuntimeError)
