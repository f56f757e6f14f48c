"""The collectives behind reductions. Every rank gets the same bits."""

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
from anyshard.tensor.base import fit
from anyshard.tensor.operators import align
from anyshard.tensor.sharded import ShardedTensor

_FEW = 4096  # elements; up to here each rank gets all terms, which takes one step and keeps NaNs
_FOLDS = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


def all_gather(term: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """The terms of `ranks`, stacked. Collective."""
    shape = (len(ranks), *term.shape)
    sharding, holding = fit(_on(ranks, Shard(0)), shape)
    return ShardedTensor(shape, sharding, Shards([term[None]], holding)).full_tensor()


def all_reduce(term: torch.Tensor, ranks: Ranks, op: str) -> torch.Tensor:
    """The sum, prod, max or min of the terms of `ranks`. Collective."""
    if len(ranks) == 1 or term.is_meta:
        return term
    if op == "prod" or term.numel() <= _FEW:
        return _FOLDS[op](all_gather(term, ranks), 0).to(term.dtype)  # type: ignore[operator,no-any-return]
    return _reduced(term, ranks, op)


def sum_over(term: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """As `all_reduce`, but never by gathering: on NCCL it is one all-reduce. Collective."""
    return term if len(ranks) == 1 else _reduced(term, ranks, "sum")


def _reduced(term: torch.Tensor, ranks: Ranks, op: str) -> torch.Tensor:
    sharding, holding = fit(_on(ranks, Partial(op)), term.shape)
    return ShardedTensor(term.shape, sharding, Shards([term], holding)).full_tensor()


@lru_cache(maxsize=256)
def _on(ranks: Ranks, placement: Shard | Partial) -> Sharding:
    return Sharding(Mesh(list(ranks)), [placement])


@lru_cache(maxsize=1024)
def ranks_along(mesh: Mesh, rank: int, axes: tuple[int, ...]) -> Ranks:
    """The ranks that differ from `rank` only on these axes."""
    return tuple(sorted(mesh.through(rank, axes).ranks)) if axes else (rank,)


def ranks_joining(meshes: Sequence[Mesh]) -> Ranks:
    """The ranks that must exchange values so that each has one from every mesh.

    There are none if the meshes have the same ranks, or are slices of one mesh: every rank is then
    in all the meshes that it names.
    """
    sets = {frozenset(mesh.ranks) for mesh in meshes}
    reaches = set(map(align.reach, meshes))
    if len(sets) == 1 or len(reaches) == 1:
        return ()
    union = frozenset().union(*sets)
    return tuple(sorted(union if union in sets else union.union(*reaches)))


def relay_groups(meshes: Sequence[Mesh]) -> list[Ranks]:
    """The groups that pass a result on until every mesh has it: this rank's, in order."""
    found = dict.fromkeys([*(tuple(sorted(mesh.ranks)) for mesh in meshes), ranks_joining(meshes)])
    return [ranks for ranks in found if current_job().rank in ranks]
