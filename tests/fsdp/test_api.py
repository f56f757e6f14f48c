"""`fully_shard`'s arguments and methods, and how it composes with the rest of PyTorch."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp as theirs
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import anyshard as ash
from anyshard.fsdp.unit_moves import PostForwardShard, UnitMover
from anyshard.runtime import (
    autograd_private,
    c10d_private,
    tensor_private,
)
from anyshard.tensor.local import local_part
from tests.support import simgpu
from tests.support.jobs import DEVICE, in_both_modes, on_ranks
from tests.support.tensors import world_mesh
from tests.support.training import (
    Block,
    Net,
    assert_same,
    assert_same_gradients,
    backward,
    batch,
    is_dtensor_mode,
    is_whole,
    pair,
    reference_backward,
    shard,
    squared,
    train,
    whole,
)

AUTO = ["auto"]


@in_both_modes(3)
def test_placements(rank):
    last = ash.Shard(1, sizes=[0, 4, 1])
    for place in (
        lambda p: Shard(p.ndim - 1),
        lambda p: ash.Replicate() if p.ndim == 1 else None,
    ):
        train(*pair(shard_placement_fn=place), steps=2)
    for place in (
        lambda p: ash.Flat(),
        lambda p: ash.Shard(-1, sizes=[0, p.shape[-1] - 1, 1]),
        lambda p: ash.Shard(0, multiple_of=4),
        lambda p: ash.Shard(0, sections=[1, len(p) - 1]),
    ):
        if is_dtensor_mode():
            with pytest.raises(NotImplementedError, match=r"'norm.weight'.*as_dtensor=False"):
                pair(shard_placement_fn=place)
        else:
            model, reference = pair(shard_placement_fn=place)
            train(model, reference, steps=2)
            assert model.first.weight.placements[0] in (place(reference.first.weight), last)
    if not is_dtensor_mode():
        assert model.first.weight.placements == (ash.Shard(0, sections=[1, 4]),)


@in_both_modes(4)
def test_hybrid_partial_and_mixed_meshes(rank):
    mesh = ash.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    model, reference = pair(mesh=mesh)
    assert model.first.weight.placements == (ash.Replicate(), ash.Shard(0))
    train(model, reference)
    train(*pair(mesh=ash.DeviceMesh(DEVICE, [3, 1, 0, 2])), steps=1)
    train(*pair(mesh=mesh["shard"]), place=(rank % 2, 2), steps=2)
    train(*pair(sharder=lambda m: ash.fully_shard(shard(m, False, mesh=mesh))), steps=2)
    with mock.patch.object(
        PostForwardShard, "gather", autospec=True, side_effect=PostForwardShard.gather
    ) as spy:
        train(*pair(reshard_after_forward=2), steps=2)
    assert spy.call_count == 2 * 4


def parallel(model, mesh, **options):
    for block in model.blocks:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return shard(model, mesh=mesh["dp"], **options)


class EvenBlock(Block):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)


@in_both_modes(4, transports=AUTO)
def test_over_tensor_parallelism(rank):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    make, place = partial(Net, EvenBlock, 2), (rank // 2, 2)
    model, reference = pair(make, parallel, mesh=mesh)
    assert model.blocks[0].up.weight.to_local().shape == (2 - rank // 2, 5)
    train(model, reference, place=place)
    other = (lambda p: Shard(p.ndim - 1)) if is_dtensor_mode() else (lambda p: ash.Flat())
    train(*pair(make, parallel, mesh=mesh, shard_placement_fn=other), place=place)

    model, reference = pair(make, parallel, mesh=mesh)
    rows_by_dp_first = distribute_tensor(reference.blocks[0].up.weight, mesh, [Shard(0)] * 2)
    model.blocks[0].up.weight = nn.Parameter(rows_by_dp_first)
    with pytest.raises(ValueError, match=r"'up.weight' of 'blocks.0'.*must first be split as"):
        model(batch(rank))

    with torch.device("meta"):
        model = parallel(make(), mesh)
    torch.manual_seed(1)
    ash.materialize(model)
    reference.load_state_dict(ash.full_state_dict(model, rank=None))
    train(model, reference, place=place, steps=2)
    if is_dtensor_mode():  # PyTorch cannot clip DTensors on two meshes at once
        return
    norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (model, reference)]
    torch.testing.assert_close(*map(whole, norms))


class Buffered(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.ones(5))

    def reset_parameters(self):
        self.shift.fill_(1)

    def forward(self, x):
        return super().forward(x) + self.shift


def tied():
    model = Net(Buffered, 2)
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


@in_both_modes(1, 2, transports=AUTO)
def test_from_the_meta_device(rank):
    def by_hand(model):
        model.to_empty(device=DEVICE)
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()

    can_draw = not (is_dtensor_mode() and simgpu.is_active())  # DTensor needs CUDA's generator
    for initialise in (ash.materialize, *[by_hand] * can_draw):
        with torch.device("meta"):
            model = shard(tied())
        assert all(parameter.is_meta for parameter in model.parameters())
        with pytest.raises(ValueError, match=r"meta device, such as 'first.weight'.*materialize"):
            model(batch(rank))
        initialise(model)
        assert model.blocks[1].up.weight is model.blocks[0].up.weight
        (reference := tied().to(DEVICE)).load_state_dict(ash.full_state_dict(model, rank=None))
        train(model, reference, steps=2)


@in_both_modes(2)
def test_mixed_precision_and_offload_give_fsdp2s_results(rank):
    mesh = init_device_mesh(DEVICE, (2,))
    for dtypes in ((torch.bfloat16, torch.float32), (torch.bfloat16, None)):
        policy = theirs.MixedPrecisionPolicy(*dtypes)
        offload = theirs.CPUOffloadPolicy(pin_memory=False)
        model, peer = pair(mesh=mesh, mp_policy=policy, offload_policy=offload)
        for module in (*peer.blocks, peer):
            theirs.fully_shard(module, mesh=mesh, mp_policy=policy)
        losses = [backward(each, rank, 0, squared) for each in (model, peer)]
        torch.testing.assert_close(*losses, rtol=0, atol=0)
        assert model.first.weight.dtype == model.first.weight.grad.dtype == torch.float32
        assert_same_gradients(model, peer, rtol=1e-6 if dtypes[1] else 0.01, atol=1e-6)
    policy = ash.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float64)
    assert ash.fully_shard(Net(), mp_policy=policy)(batch(rank)).dtype == torch.float64
    policy = ash.MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
    with pytest.raises(RuntimeError, match="dtype"):
        pair(mp_policy=policy)[0](batch(rank))


@in_both_modes(2, transports=AUTO)
def test_lists_ignored_parameters_and_no_root(rank):
    def grouped(model):
        assert ash.fully_shard(group := [model.blocks[0], model.blocks[1]]) is group
        ash.fully_shard([model.blocks[2], model.last])
        ash.fully_shard(model)

    model, reference = pair(sharder=grouped)
    train(model, reference)
    with mock.patch.object(
        UnitMover, "reduce", autospec=True, side_effect=UnitMover.reduce
    ) as reduce:
        backward(model, rank, 0, squared)
    assert reduce.call_count == 3
    train(model, reference, lambda m, rank, step: m(batch(rank, step), path=[1, 1]).sum(), steps=2)
    train(*pair(sharder=lambda m: [ash.fully_shard(x) for x in (m.first, [*m.blocks], m.last)]))

    model, reference = pair(sharder=lambda model: None)
    ash.fully_shard(model.blocks[0], ignored_params={bias := model.blocks[0].up.bias})
    ash.fully_shard(model)
    assert model.blocks[0].up.bias is bias
    for each in (model, reference):
        backward(each, rank, 0, squared)
    torch.testing.assert_close(bias.grad, reference.blocks[0].up.bias.grad)


@in_both_modes(2)
def test_unshard_reshard_and_prefetch(rank):
    model, reference = pair()
    block = model.blocks[0]
    assert isinstance(block, ash.FSDPModule) and isinstance(block, Block)
    assert model.unshard() is None and is_whole(model) and not is_whole(block)
    block.unshard(async_op=True).wait()
    assert isinstance(block.up.weight, nn.Parameter) and block.up.weight.requires_grad
    assert torch.equal(block.up.weight, reference.blocks[0].up.weight)
    block.reshard()
    assert not is_whole(block)
    model.reshard()
    train(model, reference, steps=1)

    block.unshard(async_op=True)
    block.set_modules_to_forward_prefetch(model.blocks[1:])
    model.blocks[2].set_modules_to_backward_prefetch([model.blocks[1], block])
    train(model, reference)
    model.set_reshard_after_forward(False)
    with torch.no_grad():
        model(batch(rank))
    assert is_whole(block)
    model.zero_grad()
    reference.zero_grad()
    for each in (model, *model.blocks):
        each.set_gradient_divide_factor(8)
    backward(model, rank, 0, squared)
    reference_backward(reference, 0, lambda *args: squared(*args) / 4)
    assert_same_gradients(model, reference)


@in_both_modes(2, transports=AUTO)
def test_other_forward_methods(rank):
    model, reference = pair()
    for block in (*model.blocks, *reference.blocks):
        ash.register_fsdp_forward_method(block, "mlp")
    train(model, reference, lambda m, r, step: m(batch(r, step), call=lambda b, x: b.mlp(x)).sum())
    train(copy.deepcopy(model), reference)


@in_both_modes(2, transports=AUTO)
def test_state_dicts_are_the_live_shards_at_any_time(rank):
    model, reference = pair(reshard_after_forward=False)
    shards = dict(model.named_parameters())
    assert list(shards) == list(reference.state_dict())

    def check(*_):
        assert all(v is shards[k] for k, v in model.state_dict(keep_vars=True).items())

    hook = model.blocks[1].up.register_forward_hook(check)
    writes = [
        lambda state: ash.transfer(state, into=model),
        model.load_state_dict,
        lambda state: model.load_state_dict(
            shard(copy.deepcopy(reference)).state_dict(), assign=True
        ),
    ]
    for write in writes:
        model.unshard()
        squared(model, rank, 0)
        check()
        squared(model, rank, 0)
        reference.load_state_dict(Net().state_dict())
        write(reference.state_dict())
        hook.remove()
        assert_same(model, reference)
        train(model, reference, steps=1)


@in_both_modes(2, transports=AUTO)
def test_changes_after_sharding(rank):
    model, reference = pair()
    squared(model, rank, 0)
    twin = copy.deepcopy(model), copy.deepcopy(reference)
    for each in (model, reference):
        each.double().blocks[1].requires_grad_(False)
        each.first.bias.data.add_(1)
    train(model, reference, lambda m, rank, step: m(batch(rank, step).double()).square().mean())
    train(*twin)
    model.last.bias = nn.Parameter(torch.zeros(1))
    with pytest.raises(TypeError, match=r"'last.bias' of Net was replaced with a Parameter"):
        model(batch(rank))


@pytest.mark.parametrize("way", ["in place", "wrapped first", "wrapped after", "whole model"])
@in_both_modes(2, transports=AUTO)
def test_compiled_blocks(rank, way):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model, reference = pair(sharder=lambda model: None)
    for index, block in enumerate(model.blocks):
        if way == "in place":
            block.compile(backend=backend, fullgraph=True)
        elif way == "wrapped first":
            model.blocks[index] = torch.compile(block, backend=backend, fullgraph=True)
    shard(model)
    if way == "wrapped after":
        model.blocks = nn.ModuleList(torch.compile(b, backend=backend) for b in model.blocks)
    compiled = torch.compile(model, backend=backend) if way == "whole model" else model
    for step in range(3):
        count = len(graphs)
        backward(compiled, rank, step, squared)
        reference_backward(reference, step, squared, size=2)
        found = [whole(parameter.grad) for parameter in model.parameters()]
        torch.testing.assert_close(found, [whole(p.grad) for p in reference.parameters()])
        model.zero_grad()
        reference.zero_grad()
    assert any("tanh" in graph.code for graph in graphs) and count == len(graphs) <= 4


@in_both_modes(2, transports=AUTO)
def test_bad_arguments_change_nothing(rank):
    model = Net()
    cube = ash.init_device_mesh(DEVICE, (1, 1, 2))
    for kind, text, options in [
        (ValueError, "one axis, or two", {"mesh": cube}),
        (ValueError, "must divide 2", {"reshard_after_forward": 3}),
        (TypeError, "MixedPrecisionPolicy", {"mp_policy": torch.bfloat16}),
        (TypeError, "OffloadPolicy", {"offload_policy": True}),
        (ValueError, r"'first.bias'.*Shard\(1\)", {"shard_placement_fn": lambda p: Shard(1)}),
        (ValueError, "'first.weight'.*Partial", {"shard_placement_fn": lambda p: ash.Partial()}),
    ]:
        with pytest.raises(kind, match=text):
            ash.fully_shard(model, **options)
    with pytest.raises(ValueError, match="ModuleList has no forward"):
        ash.fully_shard(model.blocks)
    with pytest.raises(TypeError, match="a module or a list"):
        ash.fully_shard([])
    assert is_whole(model) and type(model) is Net
    with pytest.raises(ValueError, match="already"):
        ash.fully_shard(ash.fully_shard(model))
    with pytest.raises(ValueError, match="shard inner modules before"):
        ash.fully_shard(model.blocks[0])


@in_both_modes(2, transports=AUTO, accelerator=False)
def test_private_names_do_what_we_rely_on(rank):
    x, seen = torch.ones(2, requires_grad=True), []
    first = autograd_private.next_node_number()
    y = x * 2
    assert autograd_private.node_number(y.grad_fn) == first and not autograd_private.in_backward()

    def hook(_):
        seen.append((autograd_private.in_backward(), autograd_private.backward_fills_every_grad()))
        autograd_private.after_backward(lambda: seen.append("end"))

    y.register_hook(hook)
    assert autograd_private.has_gradient_hooks(y) and not autograd_private.has_gradient_hooks(x)
    y.sum().backward(retain_graph=True)
    torch.autograd.grad(y.sum(), x)
    assert seen == [(True, True), "end", (True, False), "end"]

    assert autograd_private.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, hook):
        assert autograd_private.saved_tensor_hooks() == (abs, hook)
    plain = torch.zeros(2)
    assert tensor_private.is_sole_user(plain) and tensor_private.version(plain.add_(1)) == 1
    view = plain[1:]
    assert not tensor_private.is_sole_user(plain) and tensor_private.version(view) == 1
    counters = c10d_private.operation_counters().values()
    before = sum(count() for count in counters)
    dist.all_reduce(plain)
    assert sum(count() for count in counters) > before


def tied_net():
    net = Net()
    net.blocks[1].up.weight = net.blocks[0].up.weight
    net.register_buffer("steps", torch.zeros(1))
    return net


@in_both_modes(2, accelerator=False)
@pytest.mark.parametrize("method", ["share_memory_", "share_memory"])
def test_training_goes_on_in_shared_memory(rank, method):
    model, reference = pair(tied_net)
    parameters = list(model.parameters())
    cut = (slice(None),) * is_dtensor_mode() + (slice(1, None),)  # DTensor would gather rows
    view = parameters[0][cut]

    def sharing(model, rank, step):
        loss = squared(model, rank, step)
        if step == 1 and isinstance(model, ash.FSDPModule):  # the root is unsharded now
            model.blocks[0].unshard(async_op=True)
            assert getattr(model, method)() is model
        return loss

    train(model, reference, sharing, steps=4)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert all(local_part(tensor).is_shared() for tensor in (*parameters, model.steps))
    torch.testing.assert_close(whole(view.detach()), reference.first.weight[cut])


@in_both_modes(2, transports=AUTO, accelerator=False)
def test_a_plain_parent_shares_the_memory_of_its_units(rank):
    model, reference = pair(root=False)
    model.blocks[0].unshard()
    model.share_memory()
    assert all(local_part(p).is_shared() for p in model.parameters()) and not is_whole(
        model.blocks[0]
    )
    train(model.blocks[0], reference.blocks[0])


@on_ranks(2, transports=["auto"])
def test_the_profiler_shows_which_unit_waited_and_why(rank):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for module in (*model, model):
        ash.fully_shard(module, mesh=world_mesh())
    model[0].set_modules_to_forward_prefetch([model[1]])
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(torch.ones(2))
    ranges = [event.name for event in profile.events() if event.name.endswith(")")]
    assert [name.partition(" (")[0] for name in ranges] == [
        "anyshard::gather now",
        "anyshard::prefetch",
        "anyshard::wait for prefetch",
        "anyshard::end forward",
    ]
    assert "'0'" in ranges[0] and "'1'" in ranges[1] and "'1'" in ranges[2]
