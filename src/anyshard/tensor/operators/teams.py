"""The collectives behind reductions. Every rank of a team gets the same bits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch

from anyshard.comm.call import Ranks
from anyshard.comm.world import current_job
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Partial, Shard
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.tensor.operators import align
from anyshard.tensor.sharded import ShardedTensor, fit

_FEW = 4096  # elements; up to here each rank gets all terms, which takes one step and keeps NaNs
_FOLDS = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


def all_gather(term: torch.Tensor, team: Ranks) -> torch.Tensor:
    """The terms of the team's ranks, stacked. Collective."""
    shape = (len(team), *term.shape)
    sharding, holding = fit(_on(team, Shard(0)), shape)
    return ShardedTensor(shape, sharding, Shards([term[None]], holding)).full_tensor()


def all_reduce(term: torch.Tensor, team: Ranks, op: str) -> torch.Tensor:
    """The sum, prod, max or min of the terms of the team's ranks. Collective."""
    if len(team) == 1 or term.is_meta:
        return term
    if op == "prod" or term.numel() <= _FEW:
        return _FOLDS[op](all_gather(term, team), 0).to(term.dtype)  # type: ignore[operator,no-any-return]
    sharding, holding = fit(_on(team, Partial(op)), term.shape)
    return ShardedTensor(term.shape, sharding, Shards([term], holding)).full_tensor()


@lru_cache(maxsize=256)
def _on(team: Ranks, placement: Shard | Partial) -> Sharding:
    return Sharding(Mesh(list(team)), [placement])


@lru_cache(maxsize=1024)
def along(mesh: Mesh, rank: int, axes: tuple[int, ...]) -> Ranks:
    """The ranks that differ from `rank` only on these axes."""
    return tuple(sorted(mesh.through(rank, axes).ranks)) if axes else (rank,)


def bridge(meshes: Sequence[Mesh]) -> Ranks:
    """The ranks that must talk so that each knows a value from every mesh; none if each does.

    That needs no talk among slices of one mesh, since a rank is in all the slices that it takes.
    """
    sets = {frozenset(mesh.ranks) for mesh in meshes}
    reaches = set(map(align.reach, meshes))
    if len(sets) == 1 or len(reaches) == 1:
        return ()
    union = frozenset().union(*sets)
    return tuple(sorted(union if union in sets else union.union(*reaches)))


def spreading(meshes: Sequence[Mesh]) -> list[Ranks]:
    """The teams in which this rank passes a finding on, in turn, so that all meshes learn it."""
    found = dict.fromkeys([*(tuple(sorted(mesh.ranks)) for mesh in meshes), bridge(meshes)])
    return [team for team in found if current_job().rank in team]
