"""The few operators on whole, replicated tensors that clipping and initialisers need."""

from __future__ import annotations

import functools
from typing import Any

import torch

from anyshard.comm.world import current_job
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import NOTHING
from anyshard.tensor.base import Args, Kwargs, handles, is_whole, name_of, unsupported, whole_value
from anyshard.tensor.operators import align, collectives
from anyshard.tensor.sharded import ShardedTensor


@handles("_local_scalar_dense")
def _item(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return whole_value(args[0], "item()").item()


@handles("is_same_size")
def _is_same_size(func: Any, args: Args, kwargs: Kwargs) -> bool:
    return bool(args[0].shape == args[1].shape)


@handles("is_pinned")
def _is_pinned(func: Any, args: Args, kwargs: Kwargs) -> bool:
    return all(part.is_pinned() for part in args[0]._shards.parts)


def _value_or_zeros(x: torch.Tensor, func: Any) -> torch.Tensor:
    """The whole value, or a stand-in on a rank outside the mesh."""
    if not isinstance(x, ShardedTensor) or not is_whole(x):
        return whole_value(x, func)
    (part,), holding = x._shards
    return part.new_zeros(()).expand(x.shape) if holding is NOTHING else part


@handles("stack")
def _stack(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    """Stacks replicated tensors, such as norms. Collective if some rank lacks one of them."""
    tensors, *dim = args
    if kwargs:
        raise unsupported(func)
    values = [_value_or_zeros(x, func) for x in tensors]
    meshes = list(
        {
            id(x.sharding.mesh): x.sharding.mesh for x in tensors if isinstance(x, ShardedTensor)
        }.values()
    )
    mesh, rank = max(meshes, key=Mesh.size), current_job().rank
    ranks = collectives.ranks_joining(meshes)
    if ranks and len(ranks) > mesh.size():
        mesh = Mesh(list(ranks))
    if rank in ranks:
        is_held = [not isinstance(x, ShardedTensor) or rank in x.sharding.mesh for x in tensors]
        everyones = collectives.all_gather(torch.stack(values), ranks)
        holders = collectives.all_gather(torch.tensor(is_held, device="cpu"), ranks).int().argmax(0)
        values = [
            values[i] if is_held[i] else everyones[holder, i]
            for i, holder in enumerate(holders.tolist())
        ]
    return align.replicated(torch.stack(values, *dim), mesh)


@handles("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")
def _new(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A replica; or, of the tensor's own shape, a tensor sharded like it.

    `new_empty` always gives a replica, since `orthogonal_` asks it for the matrix to factorise.
    """
    x, shape, *rest = args
    kind = name_of(func).split("_")[1]
    if name_of(func) == "new_empty" or tuple(shape) != x.shape:
        held = shape if current_job().rank in x.sharding.mesh else [0] * len(shape)
        return align.replicated(
            func(x._shards.parts[0], held, *rest, **kwargs), x.sharding.mesh, tuple(shape)
        )
    like = functools.partial(getattr(torch, f"{kind}_like"), dtype=kwargs.get("dtype"))
    return like(x, *(rest if kind == "full" else ()), device=kwargs.get("device"))


@handles("linalg_qr", "diagonal_copy", "t_")
def _for_orthogonal(func: Any, args: Args, kwargs: Kwargs) -> Any:
    x, *rest = args
    if kwargs:
        raise unsupported(func)
    value, mesh = _value_or_zeros(x, func), x.sharding.mesh
    if name_of(func) == "t_":
        x.data = align.replicated(value.t(), mesh)
        return x
    result = func(value, *rest)
    if isinstance(result, tuple):
        return tuple(align.replicated(tensor, mesh) for tensor in result)
    return align.replicated(result, mesh)
