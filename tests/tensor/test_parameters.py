"""A ShardedTensor as a parameter, beside an unsharded twin."""

import copy
import io
import math
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import anyshard as ash
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.tensors import ramp, scattered, sliced, world_mesh

three_ranks = on_devices(3, transports=["auto"])


def twins(device=DEVICE):
    """Uneven, empty, flat, scalar, sectioned, several boxes, a mesh of one, and plain."""
    mesh = ash.init_device_mesh(device, (3,))
    boxes = [(0, (0, 0), (1, 4)), (0, (2, 0), (2, 4)), (2, (1, 0), (1, 4)), (1, (1, 0), (1, 4))]
    shardings = {
        (5, 3): ash.Sharding(mesh, [ash.Shard(0)]),
        (1, 4): ash.Sharding(mesh, [ash.Shard(0)]),
        (3, 5): ash.Sharding(mesh, [ash.Flat([0, 2, 13])]),
        (): ash.Sharding(mesh, [ash.Flat()]),
        (2, 9): ash.Sharding(mesh, [ash.Shard(1, sections=[5, 4])]),
        (4, 4): ash.Sharding.from_boxes(boxes, mesh),
        (6,): ash.Sharding(mesh, [ash.Replicate()]),
        (7,): ash.Sharding(ash.Mesh([2, 1]), [ash.Shard(0)]),
        (2,): None,
    }
    torch.manual_seed(0)
    plain = nn.ParameterList(torch.randn(shape).to(device) for shape in shardings)
    return plain, nn.ParameterList(like(p.detach(), shardings[p.shape]) for p in plain)


def like(full, sharding):
    if sharding is None:
        return full.clone()
    return ash.distribute_tensor(full, sharding, src_data_rank=None)


def give_gradients(plain, sharded):
    for p, x in zip(plain, sharded, strict=True):
        p.grad = torch.randn_like(p)
        x.grad = like(p.grad, getattr(x, "sharding", None))


def assert_same(plain, sharded):
    for p, x in zip(plain, sharded, strict=True):
        if not isinstance(x, ash.ShardedTensor):
            torch.testing.assert_close(x, p)
            continue
        assert x.dtype == p.dtype and x.shape == p.shape
        for box, view in x._shards.boxes():
            torch.testing.assert_close(view, p.detach()[box.slices])


OPTIMIZERS = [
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    (optim.AdamW, {}),
    (optim.Adagrad, {"lr_decay": 0.1}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    *((kind, {}) for kind in (optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam)),
    *((kind, {}) for kind in (optim.RAdam, optim.Rprop)),
]


@three_ranks
@pytest.mark.parametrize("style", ["loop", "foreach", "fused"])
def test_optimizers(rank, style):
    for kind, options in OPTIMIZERS[: 3 + (DEVICE == "cpu") if style == "fused" else None]:
        plain, sharded = twins()
        flags = {style: True} if style != "loop" else {"foreach": False}
        optimizers = [kind(m.parameters(), 0.1, **options, **flags) for m in (plain, sharded)]
        for step in range(7 if kind is optim.RAdam else 3):
            give_gradients(plain, sharded)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            if step == 1:  # resume from a file
                torch.save(optimizers[1].state_dict(), file := io.BytesIO())
                optimizers[1] = kind(sharded.parameters(), 0.1, **options, **flags)
                optimizers[1].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert_same(plain, sharded)


@three_ranks
@pytest.mark.parametrize(
    "dtype, flags",
    [(torch.float32, {"fused": True}), (torch.cfloat, {"foreach": True}), (torch.cfloat, {})],
)
def test_strided_and_complex_parameters(rank, dtype, flags):
    mesh, full = world_mesh(device=DEVICE), ramp(6, 4, dtype=dtype).to(DEVICE)
    local = scattered(full.chunk(3)[rank])
    plain = [nn.Parameter(full.clone())]
    sharded = [nn.Parameter(ash.ShardedTensor.from_local(local, mesh, [ash.Shard(0)], (6, 4)))]
    torch.manual_seed(0)
    give_gradients(plain, sharded)
    for parameters in (plain, sharded):
        optim.Adam(parameters, 0.5, **flags).step()
    assert_same(plain, sharded)
    torch.testing.assert_close(local, plain[0].data.chunk(3)[rank])


@on_devices(3)
def test_clipping(rank):
    for order in (2, 1, math.inf):
        for foreach in (None, False):
            plain, sharded = twins()
            give_gradients(plain, sharded)
            norms = [
                nn.utils.clip_grad_norm_(model, 0.5, order, True, foreach)
                for model in (plain, sharded)
            ]
            assert norms[1].item() == pytest.approx(norms[0].item())
            assert_same([p.grad for p in plain], [x.grad for x in sharded])
            for model in (plain, sharded):
                nn.utils.clip_grad_value_(model, 0.01, foreach)
            assert_same([p.grad for p in plain], [x.grad for x in sharded])


@on_devices(4, transports=["auto"])
@pytest.mark.parametrize("kind", ["nested", "crossing", "disjoint", "overlapping", "pytorch"])
def test_clipping_and_loss_scaling_over_two_meshes(rank, kind):
    mesh = world_mesh((2, 2), ("dp", "tp"), DEVICE)
    meshes = {
        "nested": [mesh["dp"], mesh],
        "crossing": [mesh["dp"], mesh["tp"]],
        "disjoint": [ash.Mesh([0, 1]), ash.Mesh([3, 2])],
        "overlapping": [ash.Mesh([0, 1, 2]), ash.Mesh([1, 2, 3])],
        "pytorch": [mesh.to_torch()["dp"], mesh.to_torch()["tp"]],
    }[kind]
    plain = [nn.Parameter(ramp(*shape).to(DEVICE)) for shape in ((5, 2), (3,), (2,))]
    shardings = [*(ash.Sharding(m, [ash.Shard(0)] * m.ndim) for m in meshes), None]
    sharded = [nn.Parameter(like(p.detach(), s)) for p, s in zip(plain, shardings, strict=True)]
    torch.manual_seed(0)
    give_gradients(plain, sharded)
    expected, got = (nn.utils.clip_grad_norm_(ps, 0.1) for ps in (plain, sharded))
    torch.testing.assert_close(got.full_tensor(), expected)
    assert_same([p.grad for p in plain], [x.grad for x in sharded])

    scaler = torch.amp.GradScaler(DEVICE, 4.0)
    scaler.scale(torch.ones((), device=DEVICE))
    sharded[1].grad[2] = math.inf
    scaler.step(optim.SGD(sharded, 1))
    scaler.update()
    assert scaler.get_scale() == 2
    assert_same(plain, sharded)


@on_devices(3)
def test_all_ranks_skip_a_step_that_overflows_on_one(rank):
    for fused in (False, True):
        models = plain, sharded = twins()
        scalers = [torch.amp.GradScaler(DEVICE, 8.0) for _ in models]
        optimizers = [optim.Adam(model.parameters(), 0.1, fused=fused) for model in models]
        for step in range(3):
            give_gradients(plain, sharded)
            for model, scaler, optimizer in zip(models, scalers, optimizers, strict=True):
                scaler.scale(torch.ones((), device=DEVICE))
                if step == 1:
                    model[1].grad[0, 0] = math.nan  # one rank holds it
                scaler.step(optimizer)
                scaler.update()
            assert_same(plain, sharded)
        assert scalers[1].get_scale() == 4


@three_ranks
def test_state_dicts_load_sharded_or_whole(rank):
    plain, sharded = twins()
    other = copy.deepcopy(sharded)
    for source in (plain, sharded):
        for x in other:
            nn.init.zeros_(x)
        other.load_state_dict(source.state_dict())
        assert_same(plain, other)
    state = sharded.state_dict()
    state["0"] = state["0"].redistribute(placements=[ash.Shard(1)])
    with pytest.raises(RuntimeError, match=r"transfer\(\)"):
        other.load_state_dict(state)
    state["0"] = (sharded[0].detach() * 2).to_dtensor()
    other.load_state_dict(state)
    assert_same([plain[0] * 2], [other[0]])


@three_ranks
def test_conversions_keep_identity_ties_and_gradients(rank):
    plain, sharded = twins()
    give_gradients(plain, sharded)
    model = nn.ModuleList([sharded, nn.ParameterList([first := sharded[0]])])
    model.double()
    assert_same(plain.double(), sharded)
    assert_same([p.grad for p in plain], [x.grad for x in sharded])
    for convert in (model.float, model.double):
        convert().zero_grad()
        first.sum().backward()
        assert first.grad.sharding == first.sharding
    twin = copy.deepcopy(model)
    assert twin[0][0] is twin[1][0] is not first
    model.to("meta")
    assert first.is_meta and first.to_local().is_meta
    model.to_empty(device=DEVICE)
    assert model[0][0] is model[1][0] is first and first.to_local().device.type == DEVICE
    assert_same(plain, twin[0])


@three_ranks
def test_data_can_be_written_and_replaced(rank):
    full = ramp(4, 2).to(DEVICE)
    x = nn.Parameter(sliced(full.clone(), world_mesh(device=DEVICE), ash.Shard(0)))
    x.data.mul_(2)
    x.data = x.data.half() + 1
    assert_same([full.half() * 2 + 1], [x])
    x.data = -full
    nn.init.zeros_(x[:3])
    assert x.full_tensor().tolist() == [[0, 0]] * 3 + [[-7, -8]] and x.requires_grad
    with pytest.raises(ash.AnyshardError, match=r"\(2, 2\)"):
        x.data = full[:2]


@on_ranks(3, transports=["auto"])
def test_shared_memory_keeps_values_views_and_ties(rank):
    plain, sharded = twins("cpu")
    for x in twins("cpu")[1][:-1]:
        view, empty = x[...], x[None][:0]
        assert not x.is_shared()
        assert x.share_memory_() is x and x.is_shared() and view.is_shared() and empty.is_shared()
        assert all(part.is_shared() for part in x._shards.parts)
        addresses = [part.data_ptr() for part in x._shards.parts]
        assert [part.data_ptr() for part in x.share_memory_()._shards.parts] == addresses
        x.data.fill_(7)
        assert_same([torch.full(x.shape, 7.0)], [view])

    sharded.append(sharded[0])
    plain.append(plain[0])
    before, rows = list(sharded), sharded[0].detach()[1:4]
    optimizers = [optim.Adam(model.parameters()) for model in (plain, sharded)]
    for step in range(3):
        give_gradients(plain, sharded)
        if step == 1:
            assert sharded.share_memory() is sharded
            assert all(x.grad.is_shared() for x in sharded)
        for optimizer in optimizers:
            optimizer.step()
    assert list(map(id, sharded)) == list(map(id, before))
    assert all(x.is_shared() for x in sharded)
    assert_same([*plain, plain[0][1:4]], [*sharded, rows])


@on_ranks(2, transports=["auto"])
def test_files_that_the_first_release_saved_still_open(rank):
    mesh = world_mesh(names=("dp",))
    boxes = [(0, (0, 0), (1, 3)), (1, (1, 0), (2, 3)), (0, (3, 0), (2, 3))]
    shardings = {
        "parameter": ash.Sharding(mesh, [ash.Shard(0)]),
        "boxes": ash.Sharding.from_boxes(boxes, mesh),
        "flat": ash.Sharding(mesh, [ash.Flat()]),
        "sections": ash.Sharding(mesh, [ash.Shard(0, sections=[3, 2])]),
        "partial": ash.Sharding(mesh, [ash.Partial()]),
    }
    assert ash.ShardedTensor  # importing it lets torch.load accept the file
    saved = torch.load(Path(__file__).parents[1] / f"fixtures/tensors-v1/rank{rank}.pt")
    assert {name: x.sharding for name, x in saved.items()} == shardings
    for x in saved.values():
        assert type(x) is ash.ShardedTensor and torch.equal(x.full_tensor(), ramp(5, 3))
    parameter = saved["parameter"]
    assert isinstance(parameter, nn.Parameter) and parameter.requires_grad
    assert parameter.scale == 0.25 and not isinstance(saved["flat"], nn.Parameter)
