"""Writes to chosen elements: by mask, by index, and along the diagonal."""

from __future__ import annotations

from typing import Any

import torch
import xxhash

from anyshard.errors import MismatchError
from anyshard.runtime import (
    operator_private,
)
from anyshard.tensor.base import Args, Kwargs, ShapeError, handles, unsupported, whole_value
from anyshard.tensor.operators import align
from anyshard.tensor.operators.shared_seed import value_of_first_rank
from anyshard.tensor.operators.views import checked_dim
from anyshard.tensor.sharded import ShardedTensor


@handles("eye")
def _eye(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    out: ShardedTensor = kwargs["out"]
    if out.shape != (args[0], args[-1]):
        raise ShapeError(f"an identity matrix of shape {(args[0], args[-1])} does not fit {out}")
    for box, view in out._shards.boxes():
        view.zero_().diagonal(box.offsets[0] - box.offsets[1]).fill_(1)
    align.blank_other_terms(out)
    return out


@handles("index_fill_")
def _index_fill(func: Any, args: Args, kwargs: Kwargs) -> Any:
    x, dim, index, value = args
    if index.ndim > 1:
        raise ShapeError(f"index_fill_ takes a vector of indices, not shape {tuple(index.shape)}")
    # PyTorch's own operator converts the value, and refuses one that the dtype cannot hold.
    cell = torch.empty(1, dtype=x.dtype, device=x.device)
    func(cell, 0, cell.new_zeros(1, dtype=torch.int64), whole_value(value, func))
    indices = [None] * checked_dim(dim, x.ndim) + [index]
    _put(func, x if x.ndim else x.unsqueeze(0), indices, cell[0], False)
    return x


@handles("index_put_", "_index_put_impl_")
def _index_put(func: Any, args: Args, kwargs: Kwargs) -> Any:
    x, indices, values, accumulate, *_ = operator_private.named_arguments(
        func, args, kwargs
    ).values()
    mask = indices[0] if len(indices) == 1 else None
    is_mask = mask is not None and mask.dtype == torch.bool and mask.shape == x.shape[: mask.ndim]
    if mask is not None and is_mask and values.numel() == 1 and not accumulate:
        mask = mask.to(x.device).view(mask.shape + (1,) * (x.ndim - mask.ndim))
        return x.masked_fill_(mask, values.view(()))
    return _put(func, x, indices, values, accumulate)


def _put(func: Any, x: Any, indices: list[Any], values: torch.Tensor, accumulate: bool) -> Any:
    """`x[indices] = values`, where each rank knows all the indices and all the values."""
    given = {dim: whole_value(i, func) for dim, i in enumerate(indices) if i is not None}
    is_integer = all(i.dtype in (torch.int32, torch.int64) for i in given.values())
    if not isinstance(x, ShardedTensor) or x.sharding.is_partial or not is_integer:
        raise unsupported(func, x if isinstance(x, ShardedTensor) else "a ShardedTensor")
    if not given or len(indices) > x.ndim:
        raise ShapeError(f"{func} got {len(indices)} indices for {x}")
    if values.dtype != x.dtype:
        raise ShapeError(f"{func} cannot write values of {values.dtype} to {x}")
    if x.is_meta:
        return x
    dims, lists = list(given), torch.broadcast_tensors(*(i.cpu() for i in given.values()))
    places = torch.stack(lists).long().view(len(dims), -1)
    sizes = places.new_tensor([x.shape[dim] for dim in dims])[:, None]
    if ((places < -sizes) | (places >= sizes)).any():
        raise ShapeError(f"an index is out of range for dims {dims} of {x}")
    places = torch.where(places < 0, places + sizes, places)
    digest = xxhash.xxh3_128_digest(places.numpy().tobytes())
    if value_of_first_rank(digest, x, "a write by index") != digest:
        raise MismatchError(
            f"this rank writes to other indices of {x} than the mesh's first rank does. If they "
            "are random, as in sparse_(), give all ranks the same seed"
        )

    # The indexed dims stand where they stood if they are adjacent, and otherwise in front.
    rest = [dim for dim in range(x.ndim) if dim not in given]
    at, count = dims[0] if dims[-1] - dims[0] < len(dims) else 0, lists[0].ndim
    others = [x.shape[dim] for dim in rest]
    values = whole_value(values, func).to(x.device)
    values = values.expand([*others[:at], *lists[0].shape, *others[at:]])
    values = values.movedim([*range(at, at + count)], [*range(count)])
    values = values.reshape(places.shape[1], *others)
    for box, view in x._shards.boxes():
        local = places - places.new_tensor([box.offsets[dim] for dim in dims])[:, None]
        ends = places.new_tensor([box.sizes[dim] for dim in dims])[:, None]
        inside = ((local >= 0) & (local < ends)).all(0)
        own = values[(slice(None), *(box.slices[dim] for dim in rest))][inside]
        view.permute(*dims, *rest).index_put_(tuple(local[:, inside]), own, accumulate)
    return x
