"""`anyshard.clip_grad_norm_`, against PyTorch's on the whole gradients."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import anyshard as ash
from tests.support import simgpu
from tests.support.jobs import DEVICE, on_accelerators, on_devices, on_ranks
from tests.support.tensors import ramp, sliced, world_mesh

ORDERS = (2, 1, 3.5, "inf", 0, -math.inf)


def with_gradient(gradient):
    parameter = nn.Parameter(torch.zeros_like(gradient))
    parameter.grad = gradient
    return parameter


def gradients(stage, meshes):
    """Gradients of every kind, and their values."""
    ours, values = [], []
    for mesh in meshes:
        for shape, placement in (
            ((5, 3), ash.Shard(0)),
            ((1,), ash.Shard(0)),
            ((2,), ash.Partial()),
        ):
            value = ramp(*shape).to(DEVICE) - 4.5 * stage
            x = sliced(value, mesh, *[ash.Replicate()] * (mesh.ndim - 1), placement)
            ours += [x, x.clone().to_dtensor()]
            values += [value, value.clone()]
    plain = ramp(3).to(DEVICE) + stage
    return [*ours, plain], [*values, plain.clone()]


def check(stages, stage, meshes, order, pp_mesh=None, foreach=None):
    """`stages` are those that have gradients."""
    dense = {each: list(map(with_gradient, gradients(each, meshes)[1])) for each in stages}
    expected = nn.utils.clip_grad_norm_([p for some in dense.values() for p in some], 0.1, order)
    own = list(map(with_gradient, gradients(stage, meshes)[0])) if stage in stages else []
    norm = ash.clip_grad_norm_(iter(own), 0.1, order, True, foreach, pp_mesh=pp_mesh)
    assert type(norm) is torch.Tensor
    torch.testing.assert_close(norm.cpu(), expected.cpu())
    got = ash.full_state_dict(dict(enumerate(p.grad for p in own)), rank=None, group=meshes[0])
    torch.testing.assert_close(list(got.values()), [p.grad.cpu() for p in dense.get(stage, ())])


@on_devices(2, transports=["auto"])
def test_one_stage_with_every_kind_of_gradient(rank):
    grid = world_mesh((2, 1), ("a", "b"), DEVICE)
    for order, foreach in zip(ORDERS, (None, True, False) * 2, strict=True):
        check([0], 0, [grid["a"], grid, grid["b"]], order, foreach=foreach)
    assert ash.clip_grad_norm_([nn.Parameter(torch.ones(1))], 1.0) == 0


@on_devices(2, transports=["auto"])
def test_stages_share_one_norm(rank):
    grid = world_mesh((2, 1), ("pp", "dp"), DEVICE)
    kinds = [grid["pp"], init_device_mesh(DEVICE, (2,)), grid.get_group("pp")]
    for order, pp_mesh in zip(ORDERS, kinds * 2, strict=True):
        for stages in ([0, 1], [1]):
            check(stages, rank, [grid["dp"]], order, pp_mesh)
    for order in (2, "inf"):
        p = with_gradient(torch.tensor([math.nan if rank else 5], device=DEVICE, dtype=torch.half))
        with pytest.raises(RuntimeError, match="is nan"):
            ash.clip_grad_norm_(p, 1.0, order, error_if_nonfinite=True, pp_mesh=grid["pp"])
        assert rank or p.grad.item() == 5
    with pytest.raises(ash.AnyshardError, match="one axis"):
        ash.clip_grad_norm_(p, 1.0, pp_mesh=grid)


@pytest.mark.integration
@on_ranks(4, transports=["auto"])
def test_stages_that_are_sharded(rank):
    grid = world_mesh((2, 2), ("pp", "dp"), DEVICE)
    for order in ORDERS:
        for stages in ([0, 1], [0]):
            check(stages, rank // 2, [grid["dp"]], order, grid["pp"])


@pytest.mark.skipif(not simgpu.is_active(), reason="only the simulator counts these")
@on_accelerators(4)
def test_the_host_does_not_wait(rank):
    grid = world_mesh((2, 2), ("pp", "dp"), DEVICE)
    parameters = list(map(with_gradient, gradients(rank // 2, [grid["dp"]])[0]))
    for order in (2, "inf"):
        for own in (parameters, parameters if rank < 2 else []):
            ash.clip_grad_norm_(own, 1.0, order, pp_mesh=grid["pp"])
            with simgpu.measure() as used:
                ash.clip_grad_norm_(own, 1.0, order, pp_mesh=grid["pp"])
            assert not used.waits and not used.copies
