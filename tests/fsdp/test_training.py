"""`fully_shard` on ordinary and awkward models, against an unsharded copy."""

import dataclasses
import gc
import threading
import time
import types
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import anyshard as ash
from anyshard.fsdp.coordinator import current_coordinator
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.runtime import (
    autograd_private,
)
from tests.support import simgpu
from tests.support.jobs import DEVICE, in_both_modes, on_ranks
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
    sgd,
    shard,
    squared,
    train,
    whole,
)

AUTO = ["auto"]


@in_both_modes(1, 2, 3, 4)
def test_training_matches_the_unsharded_model(rank):
    train(*pair(), optimizer=partial(torch.optim.AdamW, eps=1e-3))
    train(*pair(reshard_after_forward=False))
    train(*pair(reshard_after_forward=True))
    train(*pair(root=False, make=lambda: Net().requires_grad_(False)), loss=of_the_input)


def of_the_input(model, rank, step):
    model(x := batch(rank, step).requires_grad_()).sum().backward()
    return x.grad.sum().requires_grad_()


class Awkward(nn.Module):
    """Scalar, empty, tied, frozen, integer, complex, sparse, unused and mixed-dtype parameters."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 5), nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList([Block(), Block().requires_grad_(False), Block()])
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[0].norm.requires_grad_(False)
        self.scale, self.empty = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(0, 3))
        self.count = nn.Parameter(torch.arange(5), requires_grad=False)
        self.phase = nn.Parameter(torch.randn(5, dtype=torch.complex64))
        self.double_, self.unused = nn.Linear(5, 5).double(), nn.Linear(2, 2)
        self.strided = nn.Parameter(torch.randn(5, 5).t())
        self.rnn = nn.GRU(5, 5)

    def forward(self, x):
        x = self.embed(x.abs().sum(-1).long() % 7) * self.scale + self.empty.sum() + self.count
        x = self.double_((x * self.phase.conj()).abs().double()).float() @ self.strided
        for block in (*self.blocks, self.blocks[0]):
            x = block(x)
        return self.head(self.rnn(x)[0])


def shard_ends_too(model):
    ash.fully_shard(model.embed)
    shard(model, root=False)
    ash.fully_shard(model.head)
    ash.fully_shard(model.rnn)
    ash.fully_shard(model)


@in_both_modes(1, 2, 3, 4)
def test_awkward_parameters(rank):
    for sharder in (shard, shard_ends_too):
        model, reference = pair(Awkward, sharder)
        train(model, reference, steps=2, rtol=1e-4, atol=1e-5)
        assert model.head.weight is model.embed.weight and model.unused.weight.grad is None


class Sharing(Block):
    """Uses a module that its parent and its siblings use too."""

    def forward(self, x):
        return super().forward(self.shared(x))


def sharing():
    model = Net(Sharing)
    for block in model.blocks:
        block.shared = model.first
    return model


@in_both_modes(2, transports=AUTO)
def test_a_module_that_several_units_share(rank):
    def loss(model, rank, step):
        return model(batch(rank, step), call=lambda b, x: model.first(b(x))).square().mean()

    for policy in (None, False):
        train(*pair(sharing, reshard_after_forward=policy), loss)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(5, 5).bfloat16(), nn.LayerNorm(5)

    def forward(self, x):
        return self.norm(self.linear(x.bfloat16()).float())[..., 0]


@in_both_modes(2)
def test_bfloat16_and_float32_in_one_unit(rank):
    train(*pair(Mixed), rtol=0.03, atol=0.03)


@in_both_modes(2)
def test_parameters_that_only_some_ranks_use(rank):
    class Three(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Parameter(torch.ones(2)) for _ in range(3))

        def forward(self):
            return (self.b * 10 if rank else self.a + self.a).sum()

    model = ash.fully_shard(Three())
    model().backward()
    assert (whole(model.a.grad).tolist(), whole(model.b.grad).tolist()) == ([1, 1], [5, 5])
    assert model.c.grad is None


class Checkpointed(Block):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return x + checkpoint(self.mlp, x, use_reentrant=self.reentrant)


def count_gathers(model, loss):
    with mock.patch.object(
        UnitPlan, "gather", autospec=True, side_effect=UnitPlan.gather
    ) as gather:
        loss(model, dist.get_rank(), 0).backward()
    return gather.call_count


@pytest.mark.parametrize("reentrant", [False, True])
@in_both_modes(1, 2, transports=AUTO)
def test_activation_checkpointing(rank, reentrant):
    run = partial(checkpoint, use_reentrant=reentrant)

    def each(model, rank, step):
        return model(batch(rank, step), call=run).square().mean()

    def everything(model, rank, step):
        return run(model, batch(rank, step).requires_grad_()).square().mean()

    def twice(model, rank, step):
        return model(batch(rank, step), call=lambda b, x: run(lambda y: b(b(y)), x)).sum()

    for loss in (each, everything, twice):
        train(*pair(), loss)
    train(*(inside := pair(lambda: Net(partial(Checkpointed, reentrant)))))
    train(*inside, each)
    train(*(outside := pair()), each)
    assert count_gathers(outside[0], each) == count_gathers(inside[0], squared) == 1 + 2 * 3


@in_both_modes(2, transports=AUTO)
def test_checkpointing_still_saves_memory_and_may_be_selective(rank):
    model, reference = pair()
    hidden = []
    model.blocks[0].down.register_forward_pre_hook(
        lambda _, args: hidden.append(weakref.ref(args[0].untyped_storage()))
    )
    losses = [model(batch(rank), call=partial(checkpoint, use_reentrant=False)), model(batch(rank))]
    assert [ref() is None for ref in hidden] == [True, False] and losses
    model.reshard()

    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    run = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    train(model, reference, lambda m, rank, step: m(batch(rank, step), call=run).square().mean())

    def inside(block, x):
        return x + run(lambda y: block.mlp(y) * block.up.bias.data.sum(), x)

    train(*pair(lambda: Net(type("Selective", (Block,), {"forward": inside}))), steps=2)


@dataclasses.dataclass(frozen=True)
class Result:
    values: dict


class Leaky(Block):
    """Gradients come back by routes other than its output."""

    def forward(self, x):
        self.extra = self.up(x).square().mean()
        return types.SimpleNamespace(x=super().forward(x), row=self.down.weight[0])


class Boxed(Block):
    def forward(self, x):
        return Result({"x": [super().forward(x)], "bias": self.down.bias})


@in_both_modes(1, 2, transports=AUTO)
def test_gradients_by_any_route(rank):
    def leaks(model, rank, step):
        y = model(batch(rank, step), call=lambda b, x: (out := b(x)).x * out.row.sum())
        return y.square().mean() * (step != 1) + sum(block.extra for block in model.blocks)

    def only_extra(model, rank, step):
        model(batch(rank, step), call=lambda b, x: b(x).x)
        return model.blocks[1].extra

    def unbox(block, x):
        values = block(x).values
        return values["x"][0] * values["bias"]

    def in_place(model, rank, step):
        def add(block, h):
            y = block(h)
            y += h
            return y

        return model(batch(rank, step), call=add).square().mean()

    train(*pair(lambda: Net(Leaky)), leaks)
    train(*pair(lambda: Net(Leaky)), only_extra)
    train(*pair(lambda: Net(Boxed)), lambda m, r, s: m(batch(r, s), call=unbox).square().mean())
    train(*pair(lambda: Net(partial(nn.Linear, 5, 5))), in_place)


@in_both_modes(1, 2, transports=AUTO)
def test_forwards_and_backwards_in_any_order(rank):
    def several(model, rank, step):
        return squared(model, rank, step) * squared(model, rank, step + 10)

    def crossed(model, rank, step):
        first, second = squared(model, rank, step), squared(model, rank, step + 10)
        first.backward(retain_graph=True)
        second.backward()
        return first

    def evaluated(model, rank, step):
        with torch.inference_mode():
            before = squared(model, rank, 5)
        loss = squared(model, rank, step)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert squared(model, rank, 5) == before
        squared(model, rank, 6)  # never differentiated
        return loss

    def penalised(model, rank, step):
        y = model(x := batch(rank, step).requires_grad_())
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return slope.square().mean() + y.mean()

    def autocast(model, rank, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            return squared(model, rank, step).float()

    for loss in (several, crossed, evaluated, penalised):
        for policy in (None, False):
            train(*pair(reshard_after_forward=policy), loss)
    train(*pair(), autocast, rtol=0.02, atol=0.02)


@in_both_modes(2, 3, transports=AUTO)
def test_gradient_accumulation(rank):
    def accumulate(model, rank, step, defer):
        sync = getattr(model, "set_requires_gradient_sync", lambda _: None)
        sync(not defer)
        for micro in (10, 20):
            squared(model, rank, step + micro).backward()
        if defer and isinstance(model, ash.FSDPModule):
            with pytest.raises(ValueError, match="is held back"):
                model.last.bias.grad.norm()
        sync(True)
        return model(batch(rank, step), path=[0, 2]).square().mean()  # misses a unit

    for defer in (False, True):
        train(*pair(), partial(accumulate, defer=defer))
    model, reference = pair(reshard_after_forward=False)
    model.set_reshard_after_backward(False)
    train(model, reference, optimizer=partial(torch.optim.AdamW, fused=True, eps=1e-3))
    state = model.state_dict()
    # A write to a DTensor shows only by a copy-on-write trap, which the simulator's memory can't
    # have. Such shards must be taken to have changed.
    is_blind = is_dtensor_mode() and simgpu.is_active()
    assert [count_gathers(model, squared) for _ in range(2)] == [4, 4 if is_blind else 0]
    ash.transfer(reference, into=state)
    assert count_gathers(model, squared) == 4


class Fail(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ZeroDivisionError


@in_both_modes(1, 2)
def test_a_step_after_an_exception_on_every_rank(rank):
    model, reference = pair()

    def in_forward(block, x, error):
        if block is model.blocks[1]:
            raise error
        return block(x)

    def in_backward(block, x):
        return Fail.apply(block(x)) if block is model.blocks[0] else block(x)

    for error in (ZeroDivisionError, KeyboardInterrupt):
        with pytest.raises(error):
            model(batch(rank), call=partial(in_forward, error=error))
        assert not any(map(is_whole, (model, *model.blocks)))
        train(model, reference, steps=1)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(3, device=DEVICE))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            model(batch(rank), call=in_backward).sum().backward()
        assert not any(map(is_whole, (model, *model.blocks)))
        train(model, reference, steps=2)


@on_ranks(1)
def test_parameters_wait_for_the_thread_that_clears_up_a_failed_backward(rank):
    """On an accelerator, autograd's own thread may be the last to let go of a backward."""
    model, _ = pair()
    callbacks, has_begun = [], threading.Event()

    def slowly():
        has_begun.set()
        time.sleep(0.2)

    with mock.patch.object(autograd_private, "after_backward", callbacks.append):
        output = model(batch(rank), call=lambda block, x: Fail.apply(block(x)))
        with pytest.raises(ZeroDivisionError):
            output.sum().backward()
    with mock.patch.object(current_coordinator().spares, "clear", slowly):
        (thread := threading.Thread(target=callbacks.clear)).start()
        assert has_begun.wait(10)
        found = list(map(is_whole, (model, *model.blocks)))
        thread.join()
    assert not any(found)


@in_both_modes(2, transports=AUTO)
def test_retrying_or_starting_afresh_after_an_exception(rank):
    for afresh in (False, True):
        model, reference = pair()
        model.set_requires_gradient_sync(False)
        backward(model, rank, 0, squared)
        with pytest.raises(RuntimeError):
            model(torch.ones(3, device=DEVICE))
        if afresh:
            sgd(model.parameters()).zero_grad()
        model.set_requires_gradient_sync(True)
        backward(model, rank, 0, squared)
        reference_backward(reference, 0, lambda *args, n=2 - afresh: n * squared(*args))
        assert_same_gradients(model, reference)

    loss = squared(model, rank, 0)
    with pytest.raises(ZeroDivisionError):
        (loss + model(Fail.apply(batch(rank).requires_grad_())).sum()).backward(retain_graph=True)
    model.zero_grad()
    loss.backward()
    assert_same_gradients(model, reference)


@in_both_modes(2, transports=AUTO)
def test_a_write_to_what_backward_needs_is_an_error(rank):
    model, _ = pair()
    loss = squared(model, rank, 0)
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"inplace operation: .*'up.weight' of 'blocks.1'"):
        loss.backward()
    loss = model(batch(rank), call=lambda block, x: block(x).exp().add_(1)).sum()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@in_both_modes(2, transports=AUTO)
def test_gradient_hooks_and_autograd_grad(rank):
    model, reference = pair()
    reference_backward(reference, 0, squared)
    shards = list(model.parameters())
    found = torch.autograd.grad(squared(model, rank, 0), shards)
    expected = [whole(p.grad) for p in reference.parameters()]
    torch.testing.assert_close(list(map(whole, found)), expected)
    assert all(p.grad is None for p in model.parameters())
    squared(model, rank, 0).backward(inputs=[chosen := model.blocks[1].up.weight])
    assert [p is chosen for p in model.parameters() if p.grad is not None] == [True]

    model.zero_grad()
    seen = []
    chosen.register_hook(lambda gradient: gradient * 2)
    model.first.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    backward(model, rank, 0, squared)
    reference.blocks[1].up.weight.grad *= 2
    assert_same_gradients(model, reference)
    torch.testing.assert_close(list(map(whole, seen)), [whole(reference.first.bias.grad)])


@in_both_modes(2, transports=AUTO)
def test_writes_to_whole_parameters_reach_the_shards(rank):
    def clamp(block, args):
        with torch.no_grad():
            block.up.weight.clamp_(-0.1, 0.1)

    model, reference = pair()
    for each in (model, reference):
        each.blocks[0].register_forward_pre_hook(clamp)
        squared(each, rank, 0)
        nn.init.ones_(each.last.weight)
    model.reshard()
    assert_same(model, reference)


@in_both_modes(2, transports=["c10d"])  # on which units are always gathered ahead of time
def test_only_the_units_in_use_are_whole(rank):
    model, _ = pair(lambda: Net(depth=6))
    gc.collect()
    gathered = current_coordinator().gathered_units
    others, counts, storages = len(gathered()), [], []

    def look(block, args):
        storages.append(weakref.ref(block.up.weight.untyped_storage()))
        counts.append(len(gathered()) - others)
        args[0].register_hook(lambda _: counts.append(len(gathered()) - others))

    for block in model.blocks:
        block.register_forward_pre_hook(look)
    for _ in range(2):
        counts.clear()
        loss = squared(model, rank, 0)
        assert is_whole(model) and not any(ref() for ref in storages)
        loss.backward()
    assert counts[:6] == [3, 3, 3, 3, 3, 2]  # the root, this block, and the next one
    assert max(counts) == 3 and len(gathered()) == others and not is_whole(model)

    squared(model, rank, 0)
    alive = weakref.ref(model)
    del model, block, loss
    gc.collect()
    assert alive() is None and len(gathered()) == others
