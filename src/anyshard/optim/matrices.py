"""Cuts a parameter into the matrices that this rank has a share of."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch

from anyshard.geometry.box import Shape
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Placement, Replicate, Shard
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.optim.owners import MatrixLayout
from anyshard.tensor.base import fit


class Split(NamedTuple):
    """How a parameter falls into matrices, all of one layout."""

    layout: MatrixLayout  # its mesh has the ranks that share these matrices
    is_by_expert: bool  # so there is one for each index in dim 0 of the local tensor

    def pieces(self, shards: Shards) -> list[list[torch.Tensor]]:
        """This rank's local tensors of each matrix, as views."""
        if not self.is_by_expert:
            return [list(shards.parts)]
        return [[expert] for expert in shards.parts[0].unbind()]


@lru_cache(maxsize=1024)
def split_of(shape: Shape, sharding: Sharding | None, rank: int) -> Split:
    """A plain tensor is this rank's alone. Experts stay among the ranks that have them."""
    if sharding is None:
        sharding = Sharding.replicated([rank])
    whole = Split(MatrixLayout(shape, sharding), is_by_expert=False)
    if len(shape) == 2 or not sharding.placements:
        return whole
    if not all(p in (Replicate(), Shard(0), Shard(1), Shard(2)) for p in sharding.placements):
        return whole
    axes = [axis for axis, p in enumerate(sharding.placements) if p != Shard(0)]
    placements: list[Placement] = []
    for placement in (sharding.placements[axis] for axis in axes):
        placements.append(Shard(placement.dim - 1) if isinstance(placement, Shard) else placement)
    if not axes:
        return Split(MatrixLayout(shape[1:], Sharding.replicated([rank])), is_by_expert=True)
    mesh = Mesh(sharding.mesh.through(rank, axes).tolist())
    order = dict.fromkeys(
        [*(axes.index(a) for a in sharding.order if a in axes), *range(len(axes))]
    )
    inner, _ = fit(Sharding(mesh, placements, order=list(order)), shape[1:])
    return Split(MatrixLayout(shape[1:], inner), is_by_expert=True)
