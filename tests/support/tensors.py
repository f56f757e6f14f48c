"""Helpers for tests that run on ranks."""

import math
import random

import numpy as np
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.geometry.partition import partition
from anyshard.move.shards import Shards
from tests.support import oracle, simgpu


def world_mesh(shape=None, names=None, device="cpu"):
    return ash.init_device_mesh(device, shape or (dist.get_world_size(),), mesh_dim_names=names)


def ramp(*shape, dtype=torch.float32):
    return torch.arange(1, 1 + torch.Size(shape).numel()).reshape(shape).to(dtype)


def slow_one(device):
    """A 1 that a GPU computes long after the host has gone on, so that a missing wait would show.

    The simulated accelerator reports a missing wait however short the work is.
    """
    width = 16 if simgpu.is_active() else 4096
    busy = torch.ones(width, width, device=device)
    for _ in range(20):
        busy = busy @ busy / width
    return busy[0, 0]


def sliced(full, mesh, *placements):
    return ash.distribute_tensor(full, mesh, placements, src_data_rank=None)


def scattered(tensor):
    """Equal values with awkward strides and an offset."""
    if tensor.ndim == 0:
        return torch.stack([tensor, tensor])[1]
    backing = tensor.new_zeros([2 * size + 1 for size in reversed(tensor.shape)])
    view = backing[(slice(1, None, 2),) * tensor.ndim].permute(*reversed(range(tensor.ndim)))
    return view.copy_(tensor)


def from_oracle(full, sharding, dtype=torch.float32, device="cpu", strided=False):
    """The ShardedTensor for a numpy array, built without any of the library's data movement."""
    rank = dist.get_rank()
    arrays = oracle.dense_terms(full, sharding, rank) or [[]]
    parts = [torch.tensor(array, dtype=dtype, device=device) for array in arrays]
    holding = partition(sharding, full.shape).holding(rank)
    shards = Shards([scattered(part) if strided else part for part in parts], holding)
    return ash.ShardedTensor(full.shape, sharding, shards)


def assert_holds(x, full):
    """Checks, by PyTorch's own collectives, that `x` stands for the numpy array `full`."""
    rank, parts = dist.get_rank(), [None] * dist.get_world_size()
    own = [part.double().cpu().numpy() for part in x._shards.parts]
    if x.sharding.is_partial:
        dist.all_gather_object(parts, own)
        own = oracle.reduce_terms(parts, x.sharding, rank)
    for got, expected in zip(own, oracle.dense_parts(full, x.sharding, rank), strict=False):
        assert got.shape == expected.shape and (got == expected).all(), (x, got, expected)


def bits(tensor):
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).tolist()


def random_moves(seed, count, device="cpu"):
    """Reshards and transfers between random shardings, checked against the oracle."""
    rng, world = random.Random(seed), dist.get_world_size()
    sources, targets, fulls = {}, {}, {}
    for i in range(count):
        shape, src, dst = oracle.random_move(rng, world)
        fulls[i] = (np.arange(math.prod(shape)) % 199.0 + 1).reshape(shape)
        old, new = (rng.choice([torch.float32, torch.float64, torch.float16]) for _ in range(2))
        sources[i] = from_oracle(fulls[i], src, old, device, strided=rng.random() < 0.5)
        targets[i] = from_oracle(np.full(shape, -7.0), dst, new, device, rng.random() < 0.5)
        cap = rng.choice([128 * world, 1 << 20])
        assert_holds(ash.reshard(sources[i], dst, max_buffer_bytes=cap), fulls[i])
    ash.transfer(sources, into=targets, max_buffer_bytes=rng.choice([1024, 1 << 20]))
    for i, full in fulls.items():
        assert_holds(targets[i], full)
