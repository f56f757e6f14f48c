"""The total norm that `clip_grad_norm_` takes of gradients.

PyTorch asks for each gradient's norm and then for the norm of those. Each would have to be made
whole, whereas only one number for each mesh needs to cross the ranks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anyshard.comm.world import current_job
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import ACCUMULATORS
from anyshard.runtime import (
    devices,
    operator_private,
)
from anyshard.tensor.operators import align, collectives
from anyshard.tensor.operators.reductions import Norm
from anyshard.tensor.sharded import ShardedTensor

_Batches = dict[tuple[torch.dtype, torch.device], list[torch.Tensor]]


def norm_in_one_sum(theirs: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wraps PyTorch's total norm, so that ShardedTensors on an accelerator take one all-reduce."""

    def wrapper(tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not (isinstance(tensors, list) and float(norm_type) == 2 and _are_usual(tensors)):
            return theirs(tensors, norm_type, *args, **kwargs)
        mesh = max((x._sharding.mesh for x in tensors), key=Mesh.size)
        with torch.no_grad():
            norm = align.replicated(total_norm(tensors, 2), mesh)
        is_checked = args[0] if args else kwargs.get("error_if_nonfinite")
        return theirs([norm], norm_type, *args, **kwargs) if is_checked else norm

    return wrapper


def _are_usual(tensors: Sequence[Any]) -> bool:
    if not tensors or not all(type(x) is ShardedTensor for x in tensors):
        return False
    device, *others = {x.device for x in tensors}
    return devices.is_accelerator(device) and not others and have_one_sum_per_mesh(tensors)


def have_one_sum_per_mesh(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether `total_norm` takes these tensors."""
    shardings, rank = _shardings(tensors), current_job().rank
    return not shardings or (
        all(s.placements and rank in s.mesh and not s.is_partial for s in shardings)
        and not collectives.ranks_joining([s.mesh for s in shardings])
    )


def _shardings(tensors: Sequence[torch.Tensor]) -> set[Sharding]:
    return {x._sharding for x in tensors if isinstance(x, ShardedTensor)}


@functools.lru_cache(maxsize=1024)
def _is_counted_here(sharding: Sharding, rank: int) -> bool:
    """Whether this rank adds its shard to the norm. Of replicas, only the first does."""
    place = sharding.mesh.coordinate(rank) or ()
    return not any(i for i, p in zip(place, sharding.placements, strict=True) if p.is_replicate())


def total_norm(tensors: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """The norm, of a positive order, of ShardedTensors and plain ones together. Collective."""
    job, device = current_job(), tensors[0].device
    dtype = functools.reduce(torch.promote_types, {x.dtype.to_real() for x in tensors})
    parts: dict[Mesh | None, _Batches] = {}
    for x in tensors:
        mesh, part, is_counted = None, x, True
        if isinstance(x, ShardedTensor):
            mesh, part = x._sharding.mesh, x._shards.parts[0]
            is_counted = _is_counted_here(x._sharding, job.rank)
        batches = parts.setdefault(mesh, {})
        if is_counted and part.numel():
            batches.setdefault((part.dtype, part.device), []).append(part)
    terms = []
    for mesh, batches in parts.items():
        ranks = (job.rank,) if mesh is None else tuple(sorted(mesh.ranks))
        # Where other ranks repeat the sum, it is made wide enough for its order not to show.
        wide = ACCUMULATORS[dtype] if len(ranks) == job.size and order == 2 else torch.float64
        norms = _norms(batches, order, device).to(wide)
        if order == math.inf:
            terms.append(collectives.all_reduce(norms.max(), ranks, "max"))
        else:
            term = norms.dot(norms) if order == 2 else Norm(order).power(norms).sum()
            terms.append(collectives.sum_over(term, ranks))
    total = functools.reduce(torch.maximum if order == math.inf else torch.add, terms)
    return (total.sqrt() if order == 2 else Norm(order).root(total)).to(dtype)


def _norms(batches: _Batches, order: float, device: torch.device) -> torch.Tensor:
    """Each tensor's norm in one vector, or a zero if there are none."""
    norms: list[torch.Tensor] = []
    for (dtype, home), some in batches.items():
        found = operator_private.foreach_norm(some, order, ACCUMULATORS[dtype])
        norms += found if home == device else torch.stack(found).to(device).unbind()
    return torch.stack(norms) if norms else torch.zeros(1, device=device)
