"""What a program does to its model after sharding either reaches the shards, or is loud."""

import copy
import io
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import anyshard as ash
from anyshard.fsdp import write_tracker
from anyshard.move import checksums
from anyshard.runtime import tensor_private
from anyshard.tensor.base import OWNER
from tests.support.jobs import DEVICE, in_both_modes, on_ranks
from tests.support.training import (
    Block,
    Net,
    assert_same,
    assert_same_gradients,
    batch,
    is_dtensor_mode,
    is_whole,
    pair,
    reference_backward,
    sgd,
    shard,
    squared,
    train,
    whole,
)

AUTO = ["auto"]


def through_numpy(p):
    if p.is_cpu:
        p.detach().numpy()[...] *= 0.5


def assign(p):
    p.data = p.data * 0.5


def swap_and_restore(p):
    kept, p.data = p.data, torch.zeros_like(p)
    p.data = kept.mul_(0.5)


WRITES = [
    lambda p: p.data.mul_(0.5),
    lambda p: p.detach().mul_(0.5),
    lambda p: p.data.view(-1)[-1:].fill_(3),
    torch.no_grad()(lambda p: torch.mul(p, 0.5, out=p)),
    torch.no_grad()(lambda p: p.set_(p * 0.5)),
    lambda p: p.untyped_storage()[p.storage_offset() * 4 :][:4].fill_(0),
    lambda p: p.view(-1)[-1:].data.fill_(2),
    lambda p: p.ravel().data.mul_(0.5),
    lambda p: p.unflatten(0, (1, -1)).data.mul_(0.5),
    lambda p: torch.chunk(p.data, 2)[0].data.mul_(0.5),
    through_numpy,
    assign,
    swap_and_restore,
]


def evaluate(model, rank):
    with torch.no_grad():
        return squared(model, rank, 0)


@in_both_modes(2, transports=AUTO)
def test_writes_between_passes_by_any_route(rank):
    model, reference = pair(partial(Net, depth=1), reshard_after_forward=False)
    for number, write in enumerate(WRITES):
        if number % 2:
            evaluate(model, rank)
        else:
            model.unshard()
            model.blocks[0].unshard()
        for parameter in (*model.parameters(), *reference.parameters()):
            write(parameter)
        torch.testing.assert_close(evaluate(model, rank), evaluate(reference, rank))
        model.state_dict()
        assert_same(model, reference)

    evaluate(model, rank)
    dist.all_reduce(model.first.weight.requires_grad_(False))
    reference.first.weight.requires_grad_(False).mul_(2)
    model.state_dict()
    train(model, reference, steps=1)


@in_both_modes(2, transports=AUTO)
def test_writes_inside_forward_by_any_route(rank):
    def once(write, module, args):
        if module.__dict__.pop("is_due", False):
            write(module.weight)

    for policy in (None, False):
        model, reference = pair(partial(Net, depth=1), reshard_after_forward=policy)
        written = [m for each in (model, reference) for m in (each.first, each.blocks[0].up)]
        for write in WRITES:
            handles = [m.register_forward_pre_hook(partial(once, write)) for m in written]
            for module in written:
                module.is_due = True
            train(model, reference, steps=1)
            for handle in handles:
                handle.remove()


@in_both_modes(2)
def test_writes_to_parameters_that_units_share(rank):
    def make():
        model = Net(depth=2)
        model.blocks[1].up.weight = model.blocks[0].up.weight
        model.blocks[0].row = model.last.weight
        return model

    def clamp(block, _):
        block.up.weight.data.clamp_(-0.2, 0.2)
        block.row.data.clamp_(-0.1, 0.1)

    model, reference = pair(make, reshard_after_forward=False)
    evaluate(model, rank)
    for parameter in (*model.parameters(), *reference.parameters()):
        parameter.data.mul_(2)
    model.state_dict()
    assert_same(model, reference)
    for each in (model, reference):
        each.blocks[0].register_forward_pre_hook(clamp)
    train(model, reference)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@in_both_modes(2, transports=AUTO, accelerator=False)
def test_writes_inside_compiled_code(rank, backend):
    torch.compiler.reset()
    model, reference = pair(partial(Net, Clamped, 1))
    model.blocks[0].compile(backend=backend)
    train(model, reference)


class Clamped(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x) * self.norm.weight.detach()


class PassesViews(Net):
    """Hands views of its own parameters to compiled code."""

    def forward(self, x):
        x = self.project(x, self.first.weight.T, self.first.bias[None], self.last.weight.data)
        return self.last(self.blocks[0](x))


def project(x, weight, bias, frozen):
    return nn.functional.layer_norm(x, (5,), bias[0]) @ weight + bias * frozen


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.integration)]
)
@in_both_modes(2, transports=AUTO, accelerator=False)
def test_compiled_code_takes_unsharded_parameters_and_their_views_in_one_graph(rank, backend):
    torch.compiler.reset()
    model, reference = pair(partial(PassesViews, Clamped, 1))
    model.project = torch.compile(project, backend=backend, fullgraph=True)
    model.blocks[0].compile(backend=backend, fullgraph=True)
    reference.project = project
    train(model, reference, steps=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(model, reference, steps=2)


def use_every_override(weight, x):
    views = [weight.T, weight.mT, weight.t(), weight.view(5, 5), weight.reshape(5, 5)]
    views += [weight.transpose(0, 1), weight.permute(1, 0), weight.view_as(x), weight[1]]
    views += [weight.flatten()[:5], weight.unsqueeze(0)[0], weight.squeeze(), weight.diagonal()]
    views += [weight.narrow(0, 1, 1), weight.select(1, 2), *weight.chunk(5), *weight.unbind()]
    views += [*weight.split(1), weight.unflatten(0, (1, 5))[0], weight.detach(), weight.data]
    views += [weight.ravel()[:5], weight.expand(5, 5), weight.expand_as(x), weight.reshape_as(x)]
    views += [weight.movedim(0, 1), weight.moveaxis(0, 1), weight.unfold(0, 1, 1)[..., 0]]
    views += [weight.swapaxes(0, 1), weight.swapdims(0, 1), *weight.split_with_sizes([5])]
    views += [*weight.tensor_split(5), *weight.hsplit(5), *weight.vsplit(5)]
    scale = 2 if weight.requires_grad and not weight.is_complex() else 3
    return sum(view * x for view in views) * scale


@on_ranks(1)
def test_every_override_compiles(rank):
    torch.compiler.reset()
    model, reference = pair(partial(nn.Linear, 5, 5))
    model.unshard()
    compiled = torch.compile(use_every_override, backend="aot_eager", fullgraph=True)
    x = torch.rand(5, 5, device=DEVICE)
    for weight in (
        lambda layer: layer.weight,
        lambda layer: layer.weight.detach(),
        lambda layer: layer.weight.data,
    ):
        expected = use_every_override(weight(reference), x)
        torch.testing.assert_close(compiled(weight(model), x), expected)


class Repacking(nn.Module):
    """Reverses its weight's rows through a raw address, as a kernel would."""

    def __init__(self):
        super().__init__()
        self.weight, self.is_ready = nn.Parameter(torch.arange(8.0).view(4, 2)), False

    def forward(self):
        if not self.is_ready:
            unseen = tensor_private.get_data(self.weight)
            unseen.copy_(unseen.flip(0))
            self.is_ready = True
        return self.weight.sum()


@in_both_modes(1, 2, transports=AUTO)
def test_a_first_forward_that_only_reorders_its_weight(rank):
    model = ash.fully_shard(Repacking().to(DEVICE))
    model().backward()
    assert whole(model.weight).flatten().tolist() == [6, 7, 4, 5, 2, 3, 0, 1]


@in_both_modes(2, transports=AUTO)
def test_reading_data_in_a_warm_forward_takes_no_checksum(rank):
    model, reference = pair(partial(Net, depth=1))
    model.first.register_forward_hook(lambda layer, *_: layer.weight.data.norm() and None)
    train(model, reference, steps=1)
    with (
        mock.patch.object(checksums, "host_checksum") as on_host,
        mock.patch.object(write_tracker, "checksum") as of_one,
    ):
        squared(model, rank, 0).backward()
    assert not on_host.called and not of_one.called


@in_both_modes(2, transports=AUTO)
def test_collectives_on_data_reach_the_shards_in_any_forward(rank):
    model, reference = pair(partial(Net, depth=1))
    train(model, reference, steps=2)
    model.first.register_forward_pre_hook(lambda layer, _: dist.all_reduce(layer.weight.data))
    reference.first.weight.data.mul_(2)
    squared(model, rank, 0).backward()
    assert_same(model, reference)


@on_ranks(2, transports=AUTO)
def test_a_buffer_is_not_used_again_while_the_program_holds_its_storage(rank):
    model, reference = pair()
    held = []
    model.blocks[0].register_forward_hook(
        lambda block, *_: held.append(
            (block.up.weight.untyped_storage(), block.up.weight.storage_offset())
        )
    )
    evaluate(model, rank)
    storage, offset = held[0]
    assert torch.equal(torch.empty(0).set_(storage, offset, (7, 5)), reference.blocks[0].up.weight)


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.is_ready = nn.Parameter(torch.ones(4)), False

    def forward(self):
        if not self.is_ready:
            self.weight.data.fill_(3)
            self.is_ready = True
        return self.weight.sum()


@in_both_modes(1, 2, transports=AUTO)
def test_a_forward_that_initialises_its_weight(rank):
    model = ash.fully_shard(Lazy())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model().backward()
    optimizer.step()
    assert whole(model.weight).tolist() == pytest.approx([2.9] * 4)


@in_both_modes(2, transports=AUTO)
def test_writes_on_only_some_ranks_are_refused_and_undone(rank):
    model, reference = pair()
    train(model, reference, steps=2)

    def refused(name):
        return pytest.raises(ash.MismatchError, match=f"(?s)wrote different things.*{name}")

    def write(value, module, *_):
        if value is not None:
            module.weight.data.fill_(value)

    for value in (rank, 1 if rank else None):
        handle = model.blocks[1].up.register_forward_pre_hook(partial(write, value))
        with refused("'up.weight' of 'blocks.1'"):
            squared(model, rank, 0)
        handle.remove()
        model.unshard()
        write(value, model.first)
        with refused("'first.weight' of Net"):
            model.reshard()
            squared(model, rank, 0)
        assert_same(model, reference)

    model.unshard()
    write(1 if rank else None, model.first)
    with pytest.raises(ash.MismatchError):
        ash.full_state_dict(model)
    model.unshard()
    if rank == 0:
        assert model.first.weight.data.norm() > 0  # only a look
    model.reshard()
    train(model, reference, steps=2)


@in_both_modes(2, transports=AUTO)
def test_writes_that_cannot_be_kept_are_loud(rank):
    model, reference = pair()
    shard_of_bias = model.first.bias
    model.unshard()
    late = model.first.weight
    model.reshard()
    late.data.zero_()
    with pytest.raises(ValueError, match=r"copy of the parameter 'first.weight' of Net was"):
        squared(model, rank, 0)

    model.unshard()
    model.last.weight.data = torch.ones(2, 5, device=DEVICE)
    with pytest.raises(ValueError, match=r"shape of the parameter 'last.weight'.*to \(2, 5\)"):
        model.reshard()

    model.unshard()
    with torch.no_grad():
        model.first.bias.add_(1)
        shard_of_bias.mul_(1)
    with pytest.raises(ValueError, match=r"'first.bias' of Net was written.*so was its shard"):
        model.reshard()
    train(model, reference, steps=1)


@in_both_modes(2, transports=AUTO)
def test_writes_to_the_data_of_shards_that_are_kept_gathered(rank):
    model, reference = pair(reshard_after_forward=False)
    model.set_reshard_after_backward(False)
    # PyTorch passes over an assignment to a DTensor's `data`.
    for write in [WRITES[0]] if is_dtensor_mode() else [WRITES[0], assign]:
        squared(model, rank, 0).backward()
        for parameter in (*model.parameters(), *reference.parameters()):
            write(parameter)
        torch.testing.assert_close(evaluate(model, rank), evaluate(reference, rank))


class Normalising(Block):
    """Writes to its parameters in ways that leave no sign."""

    def forward(self, x):
        self.up.weight[1].data.mul_(0.9)
        self.down.weight.T.data.clamp_(-0.2, 0.2)
        return super().forward(x)


@in_both_modes(2, transports=AUTO)
def test_writes_through_views_and_lists(rank):
    model, reference = pair(partial(Net, Normalising, 1), reshard_after_forward=False)
    for _ in range(3):
        torch.testing.assert_close(evaluate(model, rank), evaluate(reference, rank))
    for each in (model, reference):
        each.first.weight[0].data.zero_()
    model.state_dict()
    assert_same(model, reference)

    model, reference = pair(reshard_after_forward=False)
    model.set_reshard_after_backward(False)
    for _ in range(2):
        squared(model, rank, 0).backward()
        for each in (model, reference):
            with torch.no_grad():
                torch._foreach_mul_(list(each.parameters()), 0.5)
        torch.testing.assert_close(squared(model, rank, 0), squared(reference, rank, 0))


@in_both_modes(2, transports=AUTO)
def test_a_parent_may_write_to_a_child_that_is_being_gathered(rank):
    def halve(block, x):
        with torch.no_grad():
            block.up.weight.mul_(0.5)
        return block(x)

    model, reference = pair()
    model.set_modules_to_forward_prefetch(model.blocks)
    torch.testing.assert_close(*(each(batch(rank), call=halve) for each in (model, reference)))


@in_both_modes(2, transports=AUTO)
def test_writes_in_a_narrower_dtype_warn(rank):
    model, _ = pair(mp_policy=ash.MixedPrecisionPolicy(torch.bfloat16))
    model.unshard()
    model.first.weight.data.mul_(0.5)
    with pytest.warns(UserWarning, match=r"'first.weight' of Net was written.*torch.bfloat16"):
        model.reshard()


@in_both_modes(2, transports=AUTO)
def test_parameters_that_are_kept_outside_their_modules(rank):
    def caching(block, x):
        return block(x) + vars(model).setdefault("kept", [model.first.bias])[0]

    model, _ = pair()
    optimizer = sgd(model.parameters())
    model(batch(rank), call=caching).sum().backward()
    optimizer.step()
    with pytest.raises(ash.MismatchError, match=r"'first.bias' of Net has changed since"):
        model(batch(rank), call=caching).sum().backward()

    model, _ = pair()
    loss = squared(model, rank, 0)
    with pytest.raises(NotImplementedError, match="include unsharded parameters of Net"):
        torch.autograd.grad(loss, list(model.parameters()))

    model.unshard()
    alias = model.first.weight.data
    with pytest.raises(ValueError, match="its data cannot be a shard"):
        model.first.weight.data = model.blocks[0].up.weight.data
    model.reshard()
    alias.zero_()
    with pytest.raises(ValueError, match=r"copy of the parameter 'first.weight' of Net was"):
        squared(model, rank, 0)


@in_both_modes(2, transports=AUTO)
def test_hooks_from_before_sharding_or_on_unsharded_parameters(rank):
    def sharder(model):
        model.first.weight.register_hook(lambda gradient: gradient * 2)
        shard(model, reshard_after_forward=False)
        evaluate(model, rank)
        model.last.weight.register_hook(lambda gradient: gradient * 2)
        model.state_dict()

    model, reference = pair(sharder=sharder)
    for module in (reference.first, reference.last):
        module.weight.register_hook(lambda gradient: gradient * 2)
    train(model, reference, steps=2)


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return None, (gradient * ctx.saved_tensors[0]).sum()


@in_both_modes(2, transports=AUTO)
def test_a_parent_cannot_write_its_batch_into_a_childs_shards(rank):
    def make():
        model = Net(depth=1)
        model.blocks[0].scale = nn.Parameter(torch.tensor(1.0))
        return model

    uses = [
        torch.no_grad()(lambda block, x: block.norm.bias.copy_(x.mean((0, 1)))),
        torch.no_grad()(lambda block, x: block.scale.copy_(x.std())),
        lambda block, x: block.norm.bias.new_zeros(5) + x,
        lambda block, x: Scaling.apply(x.detach().sum(), block.scale).backward(),
    ]
    if is_dtensor_mode():  # whose operators are PyTorch's, so only a gradient can be compared
        with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
            pair(make)[0](batch(rank), call=uses[0])
        uses = [lambda block, x: (x.detach().sum() * block.scale).backward()]
    for use in uses:
        with pytest.raises(RuntimeError, match=r"'blocks\.0'"):
            pair(make)[0](batch(rank), call=use)


@in_both_modes(1, 2, transports=AUTO)
def test_requires_grad_may_change_at_any_time(rank):
    def toggled(model, rank, step):
        loss = squared(model, rank, step)
        model.requires_grad_(False).requires_grad_(True)
        return loss

    def frozen_for_a_look(model, rank, step):
        for parameter in (held := list(model.parameters())):
            parameter.requires_grad = False
        evaluate(model, rank)
        for parameter in held if step else model.parameters():
            parameter.requires_grad = True
        loss = squared(model, rank, step)
        assert all(parameter.requires_grad for parameter in model.parameters())
        return loss

    def frozen_before_backward(model, rank, step):
        model.requires_grad_(True)
        loss = squared(model, rank, step)
        model.first.requires_grad_(False)
        model.last.bias.detach_()
        model.blocks[0].requires_grad_(False)
        return loss

    for policy in (None, False):
        for loss in (toggled, frozen_for_a_look, frozen_before_backward):
            train(*pair(partial(Net, depth=1), reshard_after_forward=policy), loss, steps=2)
    train(*pair(partial(Net, Critic, 1)), steps=2)


class Critic(Block):
    """It is frozen for one of its two uses."""

    def forward(self, x):
        weight = self.up.weight
        weight.requires_grad_(False)
        x = x + self.mlp(x) * weight.sum()
        weight.requires_grad_(True)
        return x + self.mlp(x) * weight.mean()


@in_both_modes(2, transports=AUTO)
def test_gradients_can_be_cleared_through_unsharded_parameters(rank):
    model, reference = pair()
    squared(model, rank, 1).backward()
    loss = squared(model, rank, 0)
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = None
    loss.backward()
    reference_backward(reference, 0, squared)
    assert_same_gradients(model, reference)


class Scaled(nn.Parameter):
    def scaled(self):
        return self * self.scale


class Tagged(torch.Tensor):
    pass


class WithAttributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = Scaled(torch.randn(5, 5)), nn.Parameter(torch.randn(5))
        self.gain = nn.Parameter(torch.randn(5).as_subclass(Tagged))
        self.weight.scale, self.bias.scale, self.bias.calls = 0.25, 2, 0

    def forward(self, x):
        assert isinstance(self.weight, Scaled) and isinstance(self.gain, Tagged)
        assert type(self.weight).__name__ == "Scaled"  # by which PEFT knows quantised weights
        assert all(isinstance(parameter, nn.Parameter) for parameter in self.parameters())
        self.bias.calls += 1
        y = x @ self.weight.scaled() + self.bias * self.bias.scale
        return (y * self.gain).as_subclass(torch.Tensor)


@in_both_modes(2, transports=AUTO)
def test_attributes_and_subclasses_survive(rank):
    def make():
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return Net(WithAttributes, 1)

    model, reference = shard(make()).double().float(), make()
    for step in range(2):
        squared(model, rank, step).backward()
        reference_backward(reference, step, squared)
        model.blocks[0].bias.scale = reference.blocks[0].bias.scale = 3
        found, expected = (whole(each.blocks[0].weight.grad) for each in (model, reference))
        torch.testing.assert_close(found, expected)
        model.zero_grad()
        reference.zero_grad()
    assert model.blocks[0].bias.calls == 2
    torch.testing.assert_close(evaluate(copy.deepcopy(model), rank), evaluate(reference, rank))

    model.unshard()
    torch.save(model.first.weight, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue())).requires_grad_(False)
    assert torch.equal(loaded, reference.first.weight) and model.first.weight.requires_grad


class KeepsItsWeight(torch.autograd.Function):
    """As the matrix product in bitsandbytes does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.tensors = None, weight.view(5, 5)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        _, weight = ctx.tensors
        return gradient @ weight.T, None


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 5), requires_grad=False)

    def forward(self, x):
        self.memory = weakref.ref(self.weight.untyped_storage())
        return KeepsItsWeight.apply(x, self.weight).tanh()


@in_both_modes(2, transports=AUTO)
def test_quantised_weights_are_freed_after_forward(rank):
    def sharder(model):
        model.blocks[0].weight.quant_storage = torch.float32
        shard(model)

    def loss(model, rank, step):
        value = squared(model, rank, step)
        assert model is reference or model.blocks[0].memory() is None
        return value

    model, reference = pair(partial(Net, Quantised, 1), sharder)
    train(model, reference, loss)


@in_both_modes(2, transports=AUTO)
def test_new_trainable_parameters_are_refused_until_they_are_sharded(rank):
    model, reference = pair()
    train(model, reference, steps=1)
    model.last = copy.deepcopy(reference.last)
    with pytest.raises(ValueError, match=r"'last.weight' of Net was added.*on the new Linear"):
        squared(model, rank, 0)
    ash.fully_shard(model.last)
    train(model, reference, steps=2)

    for each in (model, reference):
        each.blocks[1].up = nn.Sequential(each.blocks[1].up, nn.PReLU(1, device=DEVICE))
        each.blocks[1].up[1].requires_grad_(False)
    train(model, reference, steps=1)
    model.blocks[1].requires_grad_(True)
    with pytest.raises(ValueError, match=r"'up.1.weight' of 'blocks.1' \(Block\) was added"):
        squared(model, rank, 0)

    model = ash.fully_shard(nn.Linear(5, 1, bias=False))
    model.bias = nn.Parameter(torch.ones(1, device=DEVICE))
    with pytest.raises(ValueError, match="'bias' of Linear was added"):
        model(batch(rank))


@in_both_modes(2, transports=AUTO)
def test_modules_may_be_wrapped_removed_and_tied(rank):
    model, reference = pair()
    squared(model, rank, 0)
    model.reshard()
    for each in (model, reference):
        del each.blocks[2]
        each.first.bias = None
        each.blocks[0].up = checkpoint_wrapper(each.blocks[0].up)
        each.blocks[1].down.weight = each.blocks[0].down.weight
        each.first = nn.Sequential(each.first, again := nn.Linear(5, 5, bias=False))
        again.weight = each.first[0].weight
    train(model, reference)
    model.load_state_dict(reference.state_dict())
    assert not is_whole(model)


@in_both_modes(2, transports=AUTO)
def test_parameters_that_share_memory_are_refused(rank):
    block = Block()
    block.norm.bias.data = block.down.bias.data
    with pytest.raises(ValueError, match=r"'norm.bias' and 'down.bias' share their memory"):
        ash.fully_shard(block)


@in_both_modes(2, transports=AUTO)
def test_whole_tensors_and_either_kind_of_shard_can_be_assigned(rank):
    def make():
        model = Net()
        model.blocks[2].up.weight = model.blocks[0].up.weight
        model.blocks[0].down.bias = model.blocks[0].norm.bias
        return model

    _, reference = pair(make)
    for as_dtensor in (None, False, True):
        with torch.device("meta"):
            model = shard(make())
        source = copy.deepcopy(reference)
        if as_dtensor is not None:
            shard(source, as_dtensor=as_dtensor)
        model.load_state_dict(source.state_dict(), assign=True)
        assert getattr(model.blocks[1].norm.weight, OWNER).endswith("of 'blocks.1' (Block)")
        if isinstance(model.blocks[1].norm.weight, ash.ShardedTensor):
            with pytest.raises(ash.AnyshardError, match=r"'norm.weight' of 'blocks.1' \(Block\)"):
                batch(rank).mean() * model.blocks[1].norm.weight
        train(model, reference, steps=1)


@in_both_modes(2, transports=AUTO)
def test_a_tensor_parallel_parameter_is_tracked_too(rank):
    grid = init_device_mesh(DEVICE, (1, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    reference, x = (
        nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)).to(DEVICE),
        torch.ones(4, device=DEVICE),
    )
    model = copy.deepcopy(reference)
    parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    ash.fully_shard(model, mesh=grid["dp"], as_dtensor=is_dtensor_mode())
    for each in (model, reference):
        optimizer = sgd(list(each.parameters()))
        for write in (None, None, lambda p: p.data.mul_(0.5), assign, copy.deepcopy):
            if write is not None:
                getattr(each, "unshard", lambda: None)()
                write(each[0].weight)
            loss = each(x).square().sum()
            each[0].zero_grad()
            each[1].zero_grad()
            loss.backward()
            optimizer.step()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs)


@in_both_modes(2, transports=AUTO)
def test_a_write_to_a_shard_after_unshard_reaches_the_next_forward(rank):
    model, reference = pair()
    shards = list(model.parameters())
    model.unshard()
    for parameter in (*shards, *reference.parameters()):
        parameter.data.mul_(0.5)
    torch.testing.assert_close(evaluate(model, rank), evaluate(reference, rank))


@on_ranks(1)
def test_an_unsharded_scalar_formats_as_a_number(rank):
    model = ash.fully_shard(nn.Linear(1, 1))
    nn.init.ones_(model.bias)
    model.unshard()
    assert f"{model.bias[0]:.1f} {model.bias.data[0]:.1f}" == "1.0 1.0"


@on_ranks(2, transports=AUTO)
def test_a_tensor_parallel_unit_compiles(rank):
    grid = init_device_mesh(DEVICE, (1, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    reference, x = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)), torch.ones(2, 4)
    model = copy.deepcopy(reference)
    parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    model.forward = torch.compile(lambda x: model[1](model[0](x)), backend="aot_eager")
    ash.fully_shard(model, mesh=grid["dp"])
    for each in (model, reference) * 2:
        each(x).sum().backward()
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), reference[0].weight.grad)
