"""What frameworks expect of a module that FSDP2 has sharded."""

import copy
import inspect
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed import fsdp as theirs
from torch.distributed._composable import checkpoint
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_common as common
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import anyshard as ash
from tests.support.jobs import DEVICE, in_both_modes
from tests.support.training import (
    Block,
    Net,
    assert_same_gradients,
    backward,
    batch,
    is_dtensor_mode,
    pair,
    reference_backward,
    shard,
    squared,
    train,
    whole,
)

AUTO = ["auto"]
REFUSED = {"set_custom_all_gather", "set_custom_reduce_scatter"}


def arguments(function):
    return [(p.name, p.kind) for p in inspect.signature(function).parameters.values()]


def test_every_argument_of_pytorchs_is_taken():
    assert set(arguments(theirs.fully_shard)) < set(arguments(ash.fully_shard))
    for name, method in vars(theirs.FSDPModule).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            ours = vars(ash.FSDPModule)[name]
            assert arguments(ours) == arguments(method) or "args" in dict(arguments(ours))


@in_both_modes(2, transports=AUTO)
def test_every_method_works_or_names_itself(rank):
    model, reference = pair()
    assert all(isinstance(each, theirs.FSDPModule) for each in (model, *model.blocks))
    assert isinstance(model.unshard(async_op=True), theirs.UnshardHandle)
    assert all(each._is_fsdp_managed_module for each in model.modules())
    assert type(type(model)()) is Net
    for function in (ash.fully_shard, theirs.fully_shard):
        assert function.state(model) is not None and function.state(model.first) is None
    event = torch.Event(DEVICE) if DEVICE != "cpu" else None
    values = {"modules": [], "factor": 2, "event": event, "max_input_buffers": 2, "backend": "NCCL"}
    values["hook"] = lambda gradients: None
    for name, method in vars(theirs.FSDPModule).items():
        if name.startswith("set_"):
            given = [values.get(n, True) for n, _ in arguments(method)[1:2]]
            try:
                getattr(model, name)(*given)
            except NotImplementedError as error:
                assert name in str(error)
            else:
                assert name not in REFUSED
    train(model, reference, steps=2)
    with pytest.raises(TypeError, match="enable"):
        model.set_force_sum_reduction_for_comms()

    with pytest.raises(NotImplementedError, match="reads 'gradient_divide_factor'"):
        theirs.FSDPModule.set_gradient_divide_factor(model, 1.0)
    assert model._get_name() == "Net" and repr(model).startswith("FSDPNet(")

    theirs.register_fsdp_forward_method(model.blocks[0], "mlp")
    with pytest.raises(NotImplementedError, match=r"anyshard\.register_fsdp_forward_method"):
        model.blocks[0].mlp(batch(rank))
    theirs.fully_shard(reference.blocks[0], mesh=init_device_mesh(DEVICE, (2,)))
    with pytest.raises(ValueError, match=r"PyTorch's fully_shard has been applied to 'blocks.0'"):
        ash.fully_shard(reference)


@in_both_modes(2, transports=AUTO)
def test_a_loop_over_pytorchs_class_sets_the_divide_factor(rank):
    model, reference = pair()
    for module in model.modules():
        if isinstance(module, theirs.FSDPModule):
            module.set_gradient_divide_factor(1.0)
    backward(model, rank, 0, squared)
    reference_backward(reference, 0, lambda *args: 2 * squared(*args))
    assert_same_gradients(model, reference)
    assert isinstance(model.first.weight.grad, DTensor) == is_dtensor_mode()

    model = ash.fully_shard(Net().to(DEVICE))
    model.set_reduce_scatter_unused_params(True)
    model(batch(rank), path=[]).sum().backward()
    assert not whole(model.blocks[0].up.weight.grad).any()


class Spread(nn.Module):
    """Its weight is a DTensor on a whole mesh, and each rank's batch is a shard of its input."""

    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh
        torch.manual_seed(0)
        self.full = torch.randn(8, 5).to(DEVICE)
        self.weight = nn.Parameter(distribute_tensor(self.full, mesh, self.along("tp")))

    def along(self, *names):
        return [Shard(0) if name in names else Replicate() for name in self.mesh.mesh_dim_names]

    def forward(self, x):
        x = DTensor.from_local(x, self.mesh, self.along("a", "b"))
        return nn.functional.linear(x, self.weight).square().to_local().sum()


@pytest.mark.skipif(not hasattr(theirs, "DataParallelMeshDims"), reason="a later PyTorch's")
@in_both_modes(4, transports=AUTO)
def test_dp_mesh_dims_give_fsdp2s_results(rank):
    meshes = {}  # FSDP2 tells equal meshes apart, and DTensor's cache does not
    for names, dims in [
        (("a", "tp"), {"shard": "a"}),
        (("tp", "a"), {"replicate": "a"}),
        (("a", "b"), {"shard": ("a", "b")}),
        (("a", "b"), {"replicate": "a", "shard": "b"}),
    ]:
        mesh = meshes.setdefault(names, init_device_mesh(DEVICE, (2, 2), mesh_dim_names=names))
        options = {"mesh": mesh, "dp_mesh_dims": theirs.DataParallelMeshDims(**dims)}
        model = ash.fully_shard(Spread(mesh), **options)
        places = range(4) if "b" in names else range(2)
        model(batch(rank if "b" in names else mesh.get_local_rank("a"))[0]).backward()
        weight = model.full.clone().requires_grad_()
        sum((batch(i)[0] @ weight.T).square().sum() / len(places) for i in places).backward()
        torch.testing.assert_close(whole(model.weight.grad), weight.grad.cpu())
        if "tp" in names:
            with pytest.raises(ValueError, match=r"'weight': it is a plain tensor"):
                ash.fully_shard(nn.Linear(2, 2), **options)
        if is_dtensor_mode() and "shard" in dims:
            peer = theirs.fully_shard(Spread(mesh), **options).weight
            assert (model.weight.placements, model.weight.device_mesh) == (
                peer.placements,
                peer.device_mesh,
            )
    train(*pair(**options), steps=1)
    with pytest.raises(ValueError, match=r"names the axes \('c',\), but the mesh has"):
        pair(mesh=mesh, dp_mesh_dims=theirs.DataParallelMeshDims("c"))


@pytest.mark.skipif(not hasattr(common, "ShardPlacementResult"), reason="a later PyTorch's")
@in_both_modes(4, transports=AUTO)
def test_parameters_on_meshes_of_their_own(rank):
    grid = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    hybrid = common.HSDPMeshInfo(grid, shard_mesh_dim=1, replicate_mesh_dim=0)

    def place(parameter):
        return common.ShardPlacementResult(Shard(1), hybrid) if parameter.ndim == 2 else None

    model, reference = pair(partial(Net, depth=2), shard_placement_fn=place)
    assert model.first.weight.to_local().shape == (5, 3 - rank % 2)
    assert model.first.bias.device_mesh.ndim == 1
    train(model, reference)
    model.unshard()
    torch.testing.assert_close(*([*each.first.parameters()] for each in (model, reference)))
    model.reshard()
    train(copy.deepcopy(model), reference, steps=1)

    # As experts are: each pair of ranks averages its own.
    experts = common.FSDPMeshInfo(grid["shard"], shard_mesh_dim=0)
    apart = common.ShardPlacementResult(None, experts)
    model, reference = pair(Block, shard_placement_fn=lambda p: apart if p.ndim == 2 else None)
    backward(model, rank, 0, squared)
    for name, ranks in [("up.weight", [rank & 2, rank | 1]), ("up.bias", range(4))]:
        mean = sum(squared(reference, each, 0) for each in ranks) / len(ranks)
        (expected,) = torch.autograd.grad(mean, reference.get_parameter(name))
        torch.testing.assert_close(whole(model.get_parameter(name).grad), expected.cpu())


@in_both_modes(2, transports=AUTO)
def test_gradients_can_be_reduced_after_the_last_backward(rank):
    model, reference = pair()
    model.set_manual_backward_finalization(True)
    model.set_requires_gradient_sync(False)
    backward(model, rank, 0, squared)
    model.set_requires_gradient_sync(True)
    model.finalize_backward(async_op=True).wait()
    reference_backward(reference, 0, squared)
    assert_same_gradients(model, reference)


@in_both_modes(2, transports=AUTO)
def test_saving_after_an_evaluation(rank, tmp_path):
    model, _ = pair(reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters())
    backward(model, rank, 0, squared)
    optimizer.step()
    with torch.no_grad():
        model(batch(rank))
    assert get_optimizer_state_dict(model, optimizer)["state"].keys() == model.state_dict().keys()
    ours = r"'first.weight' of Net is sharded.*anyshard.export"
    with pytest.raises(RuntimeError, match="invalid python storage" if is_dtensor_mode() else ours):
        safetensors.torch.save_file(model.state_dict(), tmp_path / str(rank))


@in_both_modes(2, transports=AUTO)
def test_pytorchs_functions_take_our_placements(rank):
    mesh = init_device_mesh(DEVICE, (2,))
    weight = ash.fully_shard(nn.Linear(2, 2), mesh=mesh).weight
    ones = torch.distributed.tensor.ones(6, 4, device_mesh=mesh, placements=[ash.Shard(0)])
    assert ones.to_local().shape == (3, 4)
    (weight.full_tensor(grad_placements=[ash.Partial("avg")]) * rank).sum().backward()
    assert whole(weight.grad).tolist() == [[0.5, 0.5]] * 2
    with pytest.raises(ValueError, match="several ranks of pp_mesh"):
        ash.clip_grad_norm_(weight, 1.0, pp_mesh=mesh)


@in_both_modes(2, transports=AUTO)
def test_some_parameters_may_keep_their_dtype(rank):
    policy = theirs.MixedPrecisionPolicy(torch.bfloat16)
    vars(policy)["param_dtype_override_fn"] = lambda p: p.dtype if p.ndim == 1 else None
    (model := Net()).last.weight.quant_storage = torch.float32
    shard(model, mp_policy=policy).unshard()
    assert model.first.weight.dtype == torch.bfloat16
    assert model.first.bias.dtype == model.last.weight.dtype == torch.float32


@in_both_modes(2, transports=AUTO)
def test_composable_checkpoints_in_either_order(rank):
    def before(model):
        for block in model.blocks:
            checkpoint(block)
        shard(model)

    def after(model):
        for block in shard(model).blocks:
            checkpoint(block)

    for sharder in (before, after, lambda model: checkpoint(shard(model))):
        model, reference = pair(sharder=sharder)
        calls = []
        model.blocks[0].norm.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        train(model, reference, steps=2)
        assert len(calls) == 4


@in_both_modes(2, transports=AUTO)
def test_transforms_of_torch_func(rank):
    def tangent(model, rank, step):
        return torch.func.jvp(model, (batch(rank, step),), (batch(rank, 9),))[1].square().mean()

    def mapped(model, rank, step):
        return torch.func.vmap(model)(batch(rank, step)).square().mean()

    def slope(model, rank, step):
        return torch.func.grad(lambda x: model(x).sum())(batch(rank, step)).square().mean()

    for loss in (tangent, mapped, slope):
        train(*pair(), lambda *args, loss=loss: loss(*args) + squared(*args), steps=2)
