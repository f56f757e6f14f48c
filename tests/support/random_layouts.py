"""Tensors in random shardings, for tests of rules."""

import torch
import torch.distributed as dist

import anyshard as ash
from anyshard import Replicate
from tests.support import oracle
from tests.support.jobs import DEVICE
from tests.support.tensors import bits, world_mesh


def anyhow(rng, fulls):
    def sharded(full):
        mesh = oracle.random_mesh(rng, dist.get_world_size())
        sharding = oracle.random_sharding(rng, tuple(full.shape), mesh, partial=False)
        return ash.distribute_tensor(full.to(DEVICE), sharding, src_data_rank=None)

    return {key: sharded(full) for key, full in fulls.items()}


def blank(fulls):
    return {key: torch.ones(full.shape).to(full.dtype) for key, full in fulls.items()}


def assert_same(state, fulls):
    assert state.keys() == fulls.keys()
    for key, full in fulls.items():
        own = state[key]
        if isinstance(own, ash.ShardedTensor):
            own = ash.reshard(
                own, ash.Sharding(world_mesh(device=DEVICE), [Replicate()])
            ).to_local()
        assert (own.shape, own.dtype, bits(own.cpu())) == (full.shape, full.dtype, bits(full)), key
