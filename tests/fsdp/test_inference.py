"""Forwards without gradients use the last one's buffers again, until a shard changes."""

from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard.fsdp.unit_moves import UnitMover
from tests.support import simgpu
from tests.support.jobs import DEVICE, in_both_modes
from tests.support.training import assert_same, batch, is_whole, pair, train

AUTO = ["auto"]


def can_trap_writes():
    """The simulator's memory can't be made copy-on-write. `tests/cuda` counts on CUDA's."""
    return DEVICE == "cpu" or not simgpu.is_active()


def gathers_of_a_forward(model, reference, rank):
    spy = mock.patch.object(UnitMover, "gather", autospec=True, side_effect=UnitMover.gather)
    with torch.no_grad(), spy as gather:
        torch.testing.assert_close(model(batch(rank)), reference(batch(rank)))
    return gather.call_count


@pytest.mark.parametrize(("policy", "warm"), [(False, 0), (None, 3), (True, 4)])
@in_both_modes(2, transports=("auto", "c10d"))
def test_decoding_gathers_only_what_the_policy_drops(rank, policy, warm):
    model, reference = pair(reshard_after_forward=policy)
    for _ in range(2):
        counts = [gathers_of_a_forward(model, reference, rank) for _ in range(4)]
        assert counts == [4, *[warm if can_trap_writes() else 4] * 3]
        assert is_whole(model) == (policy is False)
        model.state_dict()
        train(model, reference, steps=1)


@in_both_modes(2, transports=AUTO)
def test_a_write_to_a_shard_on_one_rank_reaches_the_next_forward_on_all(rank):
    model, reference = pair(reshard_after_forward=False)
    shard, dense = model.blocks[1].up.weight, reference.blocks[1].up.weight
    writes = [lambda local: local.add_(1), lambda local: local.data.add_(1)]
    for write in writes:
        for _ in range(2):
            gathers_of_a_forward(model, reference, rank)
        with torch.no_grad():
            dense[4:] += 1
            if rank == 1:
                write(shard.to_local())
        assert gathers_of_a_forward(model, reference, rank) >= 1
    if rank == 0:
        model.blocks[0].reshard()
    assert gathers_of_a_forward(model, reference, rank) == (1 if can_trap_writes() else 4)

    with torch.no_grad():
        dense[4:] += 1
        if rank == 1:
            shard.to_local().add_(1)
    model.blocks[1].unshard()
    torch.testing.assert_close(model.blocks[1].up.weight, dense)


@in_both_modes(2, transports=AUTO)
def test_writes_between_tokens_reach_the_shards(rank):
    model, reference = pair(reshard_after_forward=False)
    for write in (lambda p: p.data.mul_(2), lambda p: torch.flatten(p).data.add_(1)):
        for _ in range(2):
            gathers_of_a_forward(model, reference, rank)
        for each in (model, reference):
            write(each.blocks[1].up.weight)
        gathers_of_a_forward(model, reference, rank)
        torch.testing.assert_close(ash.full_state_dict(model, None), reference.cpu().state_dict())
        reference.to(batch(0).device)
    train(model, reference, steps=1)
    assert_same(model, reference)
