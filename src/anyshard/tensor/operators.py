"""The operators that a `ShardedTensor` supports."""

from __future__ import annotations

from typing import Any

import torch

from anyshard.errors import UnsupportedError
from anyshard.tensor.sharded import ShardedTensor

aten = torch.ops.aten


def _on_parts(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ShardedTensor:
    """An operator that treats each element alone, on tensors that are sharded alike."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    first = tensors[0]
    for tensor in tensors:
        if not isinstance(tensor, ShardedTensor) or not isinstance(first, ShardedTensor):
            raise UnsupportedError(f"{func} mixes plain and sharded tensors; use transfer()")
        if (tensor.shape, tensor.sharding) != (first.shape, first.sharding):
            raise UnsupportedError(f"{func} got {first} and {tensor}; reshard() one to match")
    assert isinstance(first, ShardedTensor)
    if first.sharding.is_partial and func not in _KEEP_TERMS:
        raise UnsupportedError(f"{func} needs whole values; reshard() {first} first")
    parts = [
        func(*(a._shards.parts[i] if isinstance(a, ShardedTensor) else a for a in args), **kwargs)
        for i in range(len(first._shards.parts))
    ]
    if func in _IN_PLACE:
        return first
    return ShardedTensor(first.shape, first.sharding, first._shards._replace(parts=parts))


_KEEP_TERMS = (
    aten.detach.default,
    aten.clone.default,
    aten.empty_like.default,
    aten.zeros_like.default,
    aten.zero_.default,
)
_IN_PLACE = (aten.zero_.default, aten.add_.Tensor, aten.copy_.default)
_OTHERS = (aten.add.Tensor, aten.ones_like.default, aten._to_copy.default)
ShardedTensor._operators.update(dict.fromkeys((*_KEEP_TERMS, *_IN_PLACE, *_OTHERS), _on_parts))
