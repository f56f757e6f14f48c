"""Conversion to and from PyTorch's DTensor. Nothing here copies or communicates."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from anyshard.comm import world
from anyshard.comm.device_mesh import as_device_mesh
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.geometry.box import Shape
from anyshard.geometry.from_torch import as_mesh
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.partition import RankBoxes, partition
from anyshard.geometry.placements import Partial, Placement, Replicate, Shard
from anyshard.geometry.sharding import BoxSharding, Sharding, with_strided_shards
from anyshard.move.shards import Shards
from anyshard.runtime import dtensor_private
from anyshard.tensor.base import ShardedBase


def is_dtensor(value: object) -> bool:
    # The module takes half a second to import, and nobody has a DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def sharding_of(dtensor: Any) -> Sharding:
    mesh, placements = dtensor.device_mesh, tuple(dtensor.placements)
    return _sharding((id(mesh), *map(type, placements)), mesh, placements, tuple(dtensor.shape))


def unwrap(dtensor: Any) -> tuple[Sharding, Shards]:
    """A DTensor's sharding, and its local tensor."""
    mesh, placements, shape, local = dtensor_private.read_fields(dtensor)
    kinds, rank = (id(mesh), *map(type, placements)), world.current_job().rank
    sharding, holding = _sharding_and_boxes(kinds, mesh, placements, shape, rank)
    if type(local) is not torch.Tensor and hasattr(local, "wait"):
        local = local.wait()  # the result of a collective that is still running
    if local.shape != holding.shapes[0]:
        if local.numel() or holding.pieces:
            raise InvalidValueError(
                f"a DTensor of shape {tuple(shape)} with {sharding} should hold "
                f"{holding.shapes[0]} on rank {rank}, but holds {tuple(local.shape)}. For uneven "
                "parts, use ShardedTensor.from_local"
            )
        local = local.new_empty(holding.shapes[0])
    return sharding, tuple.__new__(Shards, ([local], holding))  # a state may have 100,000


@lru_cache(maxsize=4096)
def _sharding_and_boxes(
    kinds: Any, mesh: Any, placements: tuple[Any, ...], shape: Shape, rank: int
) -> tuple[Sharding, RankBoxes]:
    sharding = _sharding(kinds, mesh, placements, tuple(shape))
    return sharding, partition(sharding, tuple(shape)).holding(rank)


@lru_cache(maxsize=4096)
def _sharding(_: Any, mesh: Any, placements: tuple[Any, ...], shape: Shape) -> Sharding:
    """A DTensor's sharding, cached.

    The first argument tells apart inputs that merely compare equal.
    """
    sharding = with_strided_shards(as_mesh(mesh), placements, shape)
    _check_order(mesh, sharding)
    return sharding


def _check_order(torch_mesh: Any, sharding: Sharding) -> None:
    """Raises unless mesh coordinates equal group ranks.

    DTensor slices by one and gathers by the other.
    """
    if (rank := world.current_job().rank) not in sharding.mesh:
        return
    for axis in sharding.order:
        line = list(sharding.mesh.through(rank, axis).ranks)
        if line != sorted(line) and line != dist.get_process_group_ranks(
            torch_mesh.get_group(axis)
        ):
            raise UnsupportedError(
                f"PyTorch's mesh lists ranks {line} along an axis but sorts its group, so a "
                "DTensor's shards there have no one order; use anyshard.DeviceMesh(...).to_torch()"
            )


def their_placements(placements: Any) -> Any:
    """The placements, with any of ours replaced by PyTorch's equivalent."""
    if not isinstance(placements, list | tuple):
        return placements
    return [_their_placement(p) if isinstance(p, Placement) else p for p in placements]


def _their_placement(placement: Placement) -> Any:
    from torch.distributed import tensor as theirs

    if isinstance(placement, Partial):
        return theirs.Partial(placement.reduce_op)
    if isinstance(placement, Shard) and placement == Shard(placement.dim):
        return theirs.Shard(placement.dim)
    if not isinstance(placement, Replicate):
        raise UnsupportedError(f"a DTensor cannot express {placement}")
    return theirs.Replicate()


def wrap(x: ShardedBase) -> Any:
    """A DTensor on the memory of `x`, outside autograd."""
    return from_part(x._shards.parts[0], x._sharding, x.shape)


def from_part(part: torch.Tensor, sharding: Sharding, shape: Sequence[int]) -> Any:
    """A DTensor of `shape` whose local tensor is on the memory of `part`, outside autograd."""
    from torch.distributed import tensor as theirs

    mesh = sharding.mesh
    placements: list[Any] = []
    for axis, placement in enumerate(sharding.placements):
        if isinstance(placement, Replicate | Partial):
            placements.append(_their_placement(placement))
        elif isinstance(placement, Shard) and placement == Shard(placement.dim):
            before = sharding.order[: sharding.order.index(axis)]
            jumped = [a for a in before if a > axis and sharding.placements[a] == placement]
            factor = math.prod(mesh.shape[a] for a in jumped)
            dim = placement.dim
            placements.append(
                dtensor_private.strided_shard(dim, factor) if factor > 1 else theirs.Shard(dim)
            )
    if isinstance(sharding, BoxSharding) or len(placements) < mesh.ndim:
        raise UnsupportedError(
            f"a DTensor cannot express {sharding}; redistribute() to plain Shard(dim), "
            "Replicate() or Partial() first"
        )
    torch_mesh = as_device_mesh(mesh, part.device.type.replace("meta", "cpu")).to_torch()
    _check_order(torch_mesh, sharding)
    with torch.no_grad():
        return theirs.DTensor.from_local(
            part,
            torch_mesh,
            placements,
            shape=torch.Size(shape),
            stride=row_major_strides(shape),
        )
