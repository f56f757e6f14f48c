"""`PlanEntry`: what a unit's plan knows of one parameter."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch

from anyshard.fsdp.slots import ParamSlot
from anyshard.geometry.box import Shape
from anyshard.geometry.partition import RankBoxes
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.tensor.base import OWNER
from anyshard.tensor.local import as_local, local_part
from anyshard.tensor.sharded import ShardedTensor
from anyshard.tensor.subclasses import has_extension

Gradients = dict[int, torch.Tensor]  # by the index of the entry


@lru_cache(maxsize=256)
def _replicated_axes(sharding: Sharding) -> tuple[int, ...]:
    axes = enumerate(zip(sharding.placements, sharding.mesh.shape, strict=True))
    return tuple(axis for axis, (placement, size) in axes if placement.is_replicate() and size > 1)


class MovedTensor(NamedTuple):
    """What gathers and reductions need to know of one tensor."""

    shape: Shape  # when unsharded
    shard_dtype: torch.dtype
    dtype: torch.dtype  # when unsharded
    reduce_dtype: torch.dtype
    sharding: Sharding  # over the unit's mesh


class PlanEntry(NamedTuple):
    """One parameter. Under tensor parallelism, its unsharded form is a DTensor's local tensor."""

    parameter: torch.Tensor  # the shard: a ShardedTensor or a DTensor
    slots: list[ParamSlot]
    shape: Shape  # when unsharded
    dtype: torch.dtype  # when unsharded
    reduce_dtype: torch.dtype
    sharding: Sharding  # over the unit's mesh
    holding: RankBoxes  # of the shard

    @property
    def moved(self) -> MovedTensor:
        dtypes = self.parameter.dtype, self.dtype, self.reduce_dtype
        return MovedTensor(self.shape, *dtypes, self.sharding)

    @property
    def description(self) -> str:
        """The parameter and its unit, as errors name them."""
        return str(vars(self.parameter).get(OWNER, self.slots[0].name))

    @property
    def replicated_axes(self) -> tuple[int, ...]:
        """The axes of the unit's mesh along which several ranks have the same shard."""
        return _replicated_axes(self.sharding)

    def part(self) -> torch.Tensor:
        """The tensor with this rank's elements of the shard. It is plain, or has an extension."""
        if type(self.parameter) is ShardedTensor:  # the quick way, as each step comes here often
            return self.parameter._shards.parts[0]
        part = local_part(self.parameter)
        if type(part) is torch.Tensor and part.shape == self.holding.shapes[0]:
            return part
        if has_extension(part):
            return part
        # A DTensor's local tensor may be a collective's result, or be empty in another shape.
        return as_local(self.parameter, self.description).shards.parts[0]

    def shards(self) -> Shards:
        return Shards([self.part()], self.holding)
