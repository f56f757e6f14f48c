"""Operators that treat each element alone. None of them communicates."""

from __future__ import annotations

from typing import Any

import torch

from anyshard.errors import UnsupportedError
from anyshard.move.shards import Shards
from anyshard.tensor import private
from anyshard.tensor.operators.table import handles
from anyshard.tensor.sharded import Handler, ShardedTensor

# Elementwise operators that PyTorch does not tag as pointwise.
_UNTAGGED = {
    *("_to_copy", "copy", "fill", "zero", "empty_like", "zeros_like", "ones_like", "full_like"),
    *("complex", "polar", "floor_divide", "hardswish", "_conj", "_neg_view", "__ilshift__"),
    *("__irshift__", "__lshift__", "__rshift__", "elu_backward", "hardshrink_backward"),
    *("hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "leaky_relu_backward"),
    *("mish_backward", "softplus_backward", "softshrink_backward"),
}


def _is_elementwise(name: str) -> bool:
    if name in _UNTAGGED:
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    tags = {tag for overload in overloads for tag in overload.tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def handler(func: Any, name: str) -> Handler | None:
    if not (_is_elementwise(name) or _is_elementwise(name.removesuffix("_"))):
        return None
    written = [position for position, _ in private.written_arguments(func)]
    if written not in ([], [0]) or name == "frexp":
        return _general
    run, is_in_place = private.direct(func), bool(written)

    def alike(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The common case: one part, of tensors that are sharded alike. Else the general one."""
        first = args[0]
        if type(first) is not ShardedTensor:
            return _general(func, args, kwargs)
        sharding, (parts, holding), shape = first._sharding, first._shards, first.shape
        if len(parts) > 1 or sharding.is_partial or not shape:
            return _general(func, args, kwargs)
        local = [parts[0]]
        for arg in args[1:]:
            if type(arg) is ShardedTensor:
                other = arg._sharding
                if (other is not sharding and other != sharding) or arg.shape != shape:
                    return _general(func, args, kwargs)
                arg = arg._shards.parts[0]
            elif isinstance(arg, torch.Tensor) and (arg.ndim or type(arg) is not torch.Tensor):
                return _general(func, args, kwargs)
            local.append(arg)
        result = run(*local, **kwargs)
        return first if is_in_place else ShardedTensor(shape, sharding, Shards([result], holding))

    return alike


def _general(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    first = next(tensor for tensor in tensors if isinstance(tensor, ShardedTensor))
    for tensor in tensors:
        if not isinstance(tensor, ShardedTensor):
            if tensor.ndim:
                raise UnsupportedError(f"{func} mixes plain and sharded tensors; use transfer()")
        elif (tensor.shape, tensor.sharding) != (first.shape, first.sharding):
            raise UnsupportedError(f"{func} got {first} and {tensor}; reshard() one to match")
    name = private.operator_name(func).removeprefix("aten::")
    if first.sharding.is_partial and name not in ("clone", "empty_like", "zeros_like", "zero_"):
        raise UnsupportedError(f"{func} needs whole values; reshard() {first} first")

    def local(value: Any, index: int) -> Any:
        return value._shards.parts[index] if isinstance(value, ShardedTensor) else value

    parts = [
        func(*(local(a, i) for a in args), **{k: local(v, i) for k, v in kwargs.items()})
        for i in range(len(first._shards.parts))
    ]
    if private.written_arguments(func):
        return kwargs.get("out", args[0])
    return ShardedTensor(first.shape, first.sharding, first._shards._replace(parts=parts))


@handles("detach", "alias")
def _alias(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ShardedTensor:
    x: ShardedTensor = args[0]
    return x._view(x.shape, x._sharding, x._shards)
