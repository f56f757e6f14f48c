"""Ranks that take different paths through the units: right gradients, or a prompt error."""

import os
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard as ash
from anyshard.comm import deadlock_watch
from tests.support.jobs import Job, accelerator_job, in_both_modes
from tests.support.training import Net, batch, is_dtensor_mode, pair, squared, train, whole
from tests.support.training_paths import wandering


def skipping(model, rank, step):
    return model(batch(rank, step), path=[0, 2] if rank == 1 else None).square().mean()


@in_both_modes(2, 3)
def test_different_paths_give_right_gradients(rank):
    def logged(model, rank, step):
        loss = skipping(model, rank, step)
        if isinstance(model, ash.FSDPModule):
            dist.all_reduce(loss.detach().clone())
        return loss

    train(*pair(), logged)
    train(*pair(), wandering, steps=8, rtol=1e-4, atol=1e-5)
    train(*pair(reshard_after_forward=bool(rank)), wandering)


@in_both_modes(2)
def test_paths_that_cannot_be_reconciled_are_named(rank):
    model, reference = pair(root=False)
    with pytest.raises(ash.MismatchError, match=r"rank 0: .* of Block\n.*rank 1: .* of Block"):
        model(batch(rank), path=[rank])

    model, reference = pair()
    loss = squared(model, rank, 0)
    with pytest.raises(ash.MismatchError, match=r"rank 0: about to end the backward\n.*rank 1: "):
        squared(model, rank, 1) if rank else loss.backward()
    with pytest.raises(ash.MismatchError, match="skipped a backward"):
        squared(model, rank, 2)
    ash.barrier()
    train(model, reference)

    if not is_dtensor_mode():  # whose full_tensor is a collective of the program's own
        with pytest.raises(ash.MismatchError, match="different calls") as caught:
            model.first.weight.full_tensor() if rank else model.blocks[1](batch(rank))
        assert rank or "could not gather 'blocks.1' (Block)" in str(caught.value)
        train(model, reference)

    with pytest.raises(
        ash.MismatchError, match=r"(?s)disagree.*'weight' - rank 0: \(2, 5\).*\(3, 5\)"
    ):
        ash.fully_shard(nn.Linear(5, 2 + rank))(batch(rank))


def blocked_in_its_own_collective(rank):
    mock.patch.object(deadlock_watch, "_TICK", 0.1).start()
    model, reference = pair()
    dist.all_reduce(count := torch.ones(1, device=model.last.bias.device))
    time.sleep(rank)  # merely slow
    train(model, reference, steps=1)
    if rank == 0:
        with pytest.raises(ash.MismatchError, match=r"'blocks.1'.*rank 1.*is blocked in"):
            model.blocks[1](batch(rank))
    dist.all_reduce(count)
    assert count.item() == 4
    train(model, reference, steps=2)

    model, reference = pair(as_dtensor=True)
    train(model, reference, steps=1)
    if rank == 0:
        with pytest.raises(ash.MismatchError, match=r"'blocks.1'.*rank 1.*is blocked in"):
            model.blocks[1](batch(rank))
    torch.testing.assert_close(whole(model.first.weight), whole(reference.first.weight))


def test_a_rank_that_skips_a_unit_and_blocks_in_c10d_is_named():
    with Job(2) as job:
        job.run(blocked_in_its_own_collective)


@pytest.mark.accelerator
def test_a_rank_that_blocks_in_the_accelerators_backend_is_named():
    with accelerator_job(2) as job:
        job.run(blocked_in_its_own_collective)


def killed_in_backward(rank):
    model, _ = pair(partial(Net, depth=4))

    def call(block, x):
        if rank == 1 and block is model.blocks[2]:
            x.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        return block(x)

    with pytest.raises(ash.PeerError, match="rank 1 died"):
        model(batch(rank), call=call).sum().backward()


@pytest.mark.parametrize("transport", ["auto", "c10d"])
def test_a_death_is_an_error(transport):
    with Job(2, transport) as job:
        job.start(killed_in_backward)
        job.finish(ranks=[0], timeout=30)
