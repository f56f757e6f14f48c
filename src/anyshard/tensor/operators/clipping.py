"""The total norm that `clip_grad_norm_` takes of gradients on accelerators.

PyTorch asks for each gradient's norm and then for the norm of those. Each would have to be made
whole, whereas only one number for each mesh needs to cross the ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anyshard.comm.world import current_job
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import ACCUMULATORS
from anyshard.runtime import devices, patches, torch_private
from anyshard.tensor.operators import align, collectives
from anyshard.tensor.sharded import ShardedTensor


def _in_one_sum(total_norm: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(total_norm)
    def wrapper(tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not (isinstance(tensors, list) and float(norm_type) == 2 and _are_usual(tensors)):
            return total_norm(tensors, norm_type, *args, **kwargs)
        with torch.no_grad():
            norm = _total_norm(tensors)
        is_checked = args[0] if args else kwargs.get("error_if_nonfinite")
        return total_norm([norm], norm_type, *args, **kwargs) if is_checked else norm

    return wrapper


def _are_usual(tensors: Sequence[Any]) -> bool:
    if not tensors or not all(type(x) is ShardedTensor for x in tensors):
        return False
    shardings, rank = {x._sharding for x in tensors}, current_job().rank
    device, *others = {x.device for x in tensors}
    return (
        devices.is_accelerator(device)
        and not others
        and all(s.placements and rank in s.mesh and not s.is_partial for s in shardings)
        and not collectives.ranks_joining([s.mesh for s in shardings])
    )


@functools.lru_cache(maxsize=1024)
def _is_counted_here(sharding: Sharding, rank: int) -> bool:
    """Of a shard's replicas, the first counts it."""
    place = sharding.mesh.coordinate(rank) or ()
    return not any(i for i, p in zip(place, sharding.placements, strict=True) if p.is_replicate())


def _total_norm(tensors: Sequence[ShardedTensor]) -> ShardedTensor:
    job, device = current_job(), tensors[0].device
    dtype = functools.reduce(torch.promote_types, {x.dtype.to_real() for x in tensors})
    parts: dict[Mesh, dict[torch.dtype, list[torch.Tensor]]] = {}
    for x in tensors:
        by_dtype = parts.setdefault(x._sharding.mesh, {})
        if _is_counted_here(x._sharding, job.rank):
            by_dtype.setdefault(x.dtype, []).append(x._shards.parts[0])
    sums = []
    for mesh, by_dtype in parts.items():
        norms = [
            norm
            for kind, some in by_dtype.items()
            for norm in torch_private.foreach_norm(some, 2, ACCUMULATORS[kind])
        ]
        # Where other ranks repeat the sum, it is made wide enough for its order not to show.
        wide = ACCUMULATORS[dtype] if mesh.size() == job.size else torch.float64
        stacked = (
            torch.stack(norms).to(wide) if norms else torch.zeros(1, dtype=wide, device=device)
        )
        sums.append(collectives.sum_over(stacked.dot(stacked), tuple(sorted(mesh.ranks))))
    total = functools.reduce(torch.add, sums).sqrt().to(dtype)
    return align.replicated(total, max(parts, key=Mesh.size))


patches.wrap_total_norm(_in_one_sum)
