"""Warm passes have no votes, and ranks may still take different paths through them."""

import contextlib
import gc
import random
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyshard as ash
from anyshard.comm import deadlock_watch
from anyshard.fsdp.replay import Replay
from tests.support.jobs import DEVICE, Job, accelerator_job, in_both_modes
from tests.support.training import (
    Block,
    Net,
    assert_same_gradients,
    batch,
    pair,
    reference_backward,
    train,
)


class Optional(Block):
    """Some of its parameters are used only on request."""

    is_normed = True

    def mlp(self, x):
        return self.down(self.up(self.norm(x) if self.is_normed else x).tanh())


def straying(model, rank, step, seed):
    """Three steps go the usual way. In the fourth, some ranks or all take another."""
    dice = random.Random(f"{seed} {step} {rank if (seed + step // 4) % 3 else 0}")
    is_odd = step % 4 == 3 and dice.random() < 0.8
    path = dice.choices(range(3), k=dice.randrange(5)) if is_odd and dice.random() < 0.7 else None

    def call(block, x):
        block.is_normed = not is_odd or dice.random() < 0.5
        if block.is_normed and is_odd and dice.random() < 0.2:
            return checkpoint(
                lambda y: setattr(block, "is_normed", True) or block(y), x, use_reentrant=True
            )
        return block(x)

    return model(batch(rank, step), path=path, call=call).square().mean()


def check_each_step(model, reference, loss, steps):
    for step in range(steps):
        model.zero_grad()
        reference.zero_grad()
        loss(model, dist.get_rank(), step).backward()
        reference_backward(reference, step, loss)
        assert_same_gradients(model, reference, rtol=1e-4, atol=1e-5)


@in_both_modes(4)
def test_ranks_that_leave_the_usual_path(rank):
    hybrid = ash.init_device_mesh(None, (2, 2))
    choices = [{}, {"reshard_after_forward": 2}, {"mesh": hybrid}]
    with mock.patch.object(Replay, "take", autospec=True, side_effect=Replay.take) as take:
        for seed, options in enumerate(choices):
            models = pair(partial(Net, Optional), **options)
            check_each_step(*models, partial(straying, seed=seed), steps=12)
    assert any(call.args[1] is None for call in take.call_args_list)


@in_both_modes(2)
def test_what_no_rank_uses_in_a_warm_step_has_no_gradient(rank):
    def loss(model, rank, step):
        model.blocks[0].is_normed = step != 2
        model.blocks[1].is_normed = step != 2 or rank == 1
        return model(batch(rank, step), path=[0, 1] if step == 2 else None).square().mean()

    model, reference = pair(partial(Net, Optional))
    check_each_step(model, reference, loss, steps=3)
    first, second, third = model.blocks
    assert first.norm.weight.grad is third.up.weight.grad is None
    assert second.norm.weight.grad is not None


@in_both_modes(2)
def test_other_calls_and_collectives_within_a_pass(rank):
    x = ash.distribute_tensor(torch.ones(4), ash.init_device_mesh(None, (2,)), [ash.Shard(0)])

    def loss(model, rank, step, other):
        def call(block, h):
            if isinstance(model, ash.FSDPModule) and block is model.blocks[2] and step >= 2:
                other()
            return block(h)

        path = [1, 0, 2] if rank and step == 5 else None
        return model(batch(rank, step), path=path, call=call).square().mean()

    for other in (
        x.full_tensor,
        ash.barrier,
        lambda: dist.all_reduce(torch.ones(1, device=DEVICE)),
    ):
        model, reference = pair()
        for block in model.blocks:  # or a rank would guess, and ask for one unit more
            block.set_modules_to_forward_prefetch([block])
        model.set_modules_to_forward_prefetch([model])
        check_each_step(model, reference, partial(loss, other=other), steps=7)


@in_both_modes(2, transports=["auto"])
def test_a_backward_that_fails_on_one_rank_is_loud_on_the_other(rank):
    def fail(gradient):
        if rank == 1 and next(attempts) == 0:
            raise ZeroDivisionError

    def call(block, x):
        if block is model.blocks[0]:
            x.register_hook(fail)
        return block(x)

    (model, reference), attempts = pair(), iter(range(2))
    train(model, reference, steps=2)
    loss = model(batch(rank), call=call).sum()
    if rank == 1:
        with pytest.raises(ZeroDivisionError):
            loss.backward(retain_graph=True)
    with pytest.raises(
        ash.MismatchError, match="rank 1: about to end the backward that has failed"
    ):
        loss.backward()
    train(model, reference, steps=2)


def fail_at(block):
    return lambda other, x: 1 / 0 if other is block else other(x)


@in_both_modes(4, transports=["auto"])
def test_a_barrier_of_all_recovers_a_warm_pass_of_one_row(rank):
    mesh = ash.init_device_mesh(None, (2, 2), mesh_dim_names=("pp", "dp"))["dp"]
    model, reference = pair(mesh=mesh)
    train(model, reference, place=(rank % 2, 2), steps=2)
    with contextlib.suppress(ZeroDivisionError, ash.MismatchError):
        model(batch(rank), call=fail_at(None if rank else model.blocks[1]))
    ash.barrier()
    model.reshard()
    train(model, reference, place=(rank % 2, 2), steps=2)


@pytest.mark.parametrize("failing", ["all", "one"])
@in_both_modes(2, transports=["auto"])
def test_a_model_can_be_dropped_after_a_failed_warm_pass(rank, failing):
    model, reference = pair()
    train(model, reference, steps=2)
    is_failing = failing == "all" or rank == 1
    is_refused = partial(pytest.raises, ash.MismatchError, match="rank 1 deleted or converted")
    with pytest.raises(ZeroDivisionError) if is_failing else is_refused():
        model(batch(rank), call=fail_at(model.blocks[0] if is_failing else None))
    shard = weakref.ref(model.blocks[2].up.weight.detach().to_local().untyped_storage())
    del model
    gc.collect()
    assert shard() is None or not is_failing
    if failing == "one":
        ash.barrier()
    train(*pair())


def skip_and_block(rank, is_rare):
    mock.patch.object(deadlock_watch, "_TICK", 0.1).start()
    model, reference = pair(lambda: Net(partial(nn.Linear, 5, 5), depth=4))

    def loss(model, rank, step, skips=False):
        def call(block, x):
            if (
                block is model.blocks[3]
                and isinstance(model, ash.FSDPModule)
                and (skips or not is_rare)
            ):
                dist.all_reduce(count := torch.ones(1, device=DEVICE))
                count.item()
            return block(x)

        return model(batch(rank, step), path=[3] if skips and rank else None, call=call).sum()

    train(model, reference, loss)
    try:
        loss(model, rank, 0, skips=True).backward()
    except ash.MismatchError as error:
        return str(error)


@pytest.mark.parametrize("is_rare", [True, False])
@pytest.mark.parametrize("kind", ["auto", "c10d", pytest.param("", marks=pytest.mark.accelerator)])
def test_a_rank_that_skips_in_a_warm_step_and_blocks_in_c10d_is_named(kind, is_rare):
    with Job(2, kind) if kind else accelerator_job(2) as job:
        job.start(skip_and_block, is_rare)
        (text,) = job.finish(ranks=[0], timeout=30)
    assert "between two collectives of your own" in text
