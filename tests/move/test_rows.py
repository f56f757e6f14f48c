"""The path that GPUs take, forced over Gloo so that real CPU ranks run it."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.move.transports.c10d import GlooCollectives
from tests.support.jobs import NCCL_PATH, on_ranks
from tests.support.tensors import random_moves
from tests.support.training import pair, train


def counting(name):
    original = getattr(GlooCollectives, name)
    return mock.patch.object(GlooCollectives, name, autospec=True, side_effect=original)


@on_ranks(2, 4, transports=[NCCL_PATH])
def test_random_moves(rank):
    with counting("all_gather") as gathers, counting("reduce_scatter") as reductions:
        random_moves(seed=dist.get_world_size(), count=60)
    assert gathers.called and reductions.called


def mixed_placements(parameter):
    return {1: ash.Flat(), 2: ash.Shard(1)}[parameter.ndim]


CASES = {
    "plain": lambda: {},
    "as DTensors": lambda: {"as_dtensor": True},
    "other placements": lambda: {"shard_placement_fn": mixed_placements},
    "hybrid": lambda: {"mesh": ash.init_device_mesh("cpu", (2, 2))},
    "kept among neighbours": lambda: {"reshard_after_forward": 2},
}


@pytest.mark.parametrize("case", CASES)
@on_ranks(4, transports=[NCCL_PATH])
def test_training(rank, case):
    train(*pair(**CASES[case]()))


@on_ranks(2, transports=[NCCL_PATH])
def test_a_unit_takes_one_collective_for_each_gather_and_reduction(rank):
    model, _ = pair()
    with counting("all_gather") as gathers, counting("reduce_scatter") as reductions:
        model(torch.ones(5)).sum().backward()
    assert (gathers.call_count, reductions.call_count) == (4 + 3, 4)
