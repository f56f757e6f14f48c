"""Operators that treat each element alone. None of them communicates."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from anyshard.errors import UnsupportedError
from anyshard.geometry.box import Shape
from anyshard.move.shards import Shards
from anyshard.runtime import (
    operator_private,
)
from anyshard.tensor import dtensor, outside_use
from anyshard.tensor.base import (
    Args,
    Handler,
    Kwargs,
    ShapeError,
    handles_family,
    is_whole,
    name_of,
    whole_value,
)
from anyshard.tensor.operators import align
from anyshard.tensor.operators.views import expanded
from anyshard.tensor.sharded import ShardedTensor

# Elementwise operators that PyTorch does not tag as pointwise.
_UNTAGGED = {
    *("_to_copy", "copy", "fill", "zero", "empty_like", "zeros_like", "ones_like", "full_like"),
    *("complex", "polar", "floor_divide", "hardswish", "_pin_memory", "__ilshift__"),
    *("__irshift__", "__lshift__", "__rshift__", "elu_backward", "hardshrink_backward"),
    *("hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "leaky_relu_backward"),
    *("mish_backward", "softplus_backward", "softshrink_backward"),
}
_NUMBERS = {int, float, bool}


def _is_elementwise(name: str) -> bool:
    if name in _UNTAGGED:
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    tags = {tag for overload in overloads for tag in overload.tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


@handles_family
def _elementwise(func: Any, name: str) -> Handler | None:
    if not (_is_elementwise(name) or _is_elementwise(name.removesuffix("_"))):
        return None
    written = [position for position, _ in operator_private.written_arguments(func)]
    if written not in ([], [0]) or name == "frexp":  # it has out=, or two results
        return _general_write if written else _general
    run, is_in_place = operator_private.direct(func), bool(written)
    general = _general_write if is_in_place else _general

    def alike(func: Any, args: Args, kwargs: Kwargs) -> Any:
        """The fast path, for operands that are sharded alike and have one part each."""
        first = args[0]
        if type(first) is not ShardedTensor or not (alignment := first._alignment):
            return general(func, args, kwargs)
        local = []
        for arg in args:
            if type(arg) is ShardedTensor:
                if arg._alignment != alignment:
                    return general(func, args, kwargs)
                arg = arg._shards[0][0]
            elif type(arg) not in _NUMBERS and (
                not align.is_scalar(arg) or (is_in_place and outside_use.is_derived(first))
            ):
                return general(func, args, kwargs)
            local.append(arg)
        result = run(*local, **kwargs)
        return first if is_in_place else first._with_part(result)

    return alike


def _general(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Handles broadcasting, plain operands, mixed shardings, several parts, Partial and `out=`."""
    values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    written = [
        at if at < len(args) else name for at, name in operator_private.written_arguments(func)
    ]
    targets = [values[key] for key in written]
    tensors = {
        key: ShardedTensor.from_dtensor(value.detach()) if dtensor.is_dtensor(value) else value
        for key, value in values.items()
        if isinstance(value, torch.Tensor)
    }

    def run(local: dict[Any, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        given = values | local
        result = func(*(given[i] for i in range(len(args))), **{k: given[k] for k in kwargs})
        return result if isinstance(result, tuple) else (result,)

    results: list[Any] = targets
    if any(not isinstance(tensors[key], ShardedTensor) for key in written):
        what = f"{func} into a plain tensor"
        run({key: whole_value(tensor, what) for key, tensor in tensors.items()})
        return targets[0] if len(targets) == 1 else tuple(targets)

    lead = _lead(func, list(tensors.values()), [tensors[key] for key in written])
    sharding, is_fill = lead._sharding, False
    if any(map(_is_partial, tensors.values())):
        is_fill = _check_terms(func, lead, values | tensors)
    parts = {key: align.parts_for(tensor, lead) for key, tensor in tensors.items()}
    outputs = [run({k: p[i] for k, p in parts.items()}) for i in range(len(lead._shards.parts))]
    if not written:
        holding, results = lead._shards.holding, []
        for local in map(list, zip(*outputs, strict=True)):
            if not lead.ndim:  # under Flat, or outside the mesh, a scalar's part has one dim
                local = [local[0].expand(holding.shapes[0]).contiguous()]
            kept = sharding.reduced() if is_fill else sharding
            results.append(ShardedTensor(lead.shape, kept, Shards(local, holding)))
    elif is_fill:
        align.blank_other_terms(lead)
    if len({t._sharding for t in tensors.values() if isinstance(t, ShardedTensor)}) > 1 or any(
        t.shape != lead.shape for t in tensors.values()
    ):
        for tensor in tensors.values():
            align.keep_gradient_sharded(tensor)
    return results[0] if len(results) == 1 else tuple(results)


_general_write = outside_use.watching(_general)  # operators that return new tensors all are


def _lead(func: Any, tensors: list[torch.Tensor], targets: list[Any]) -> ShardedTensor:
    """The operand, broadcast if need be, that the result is sharded like."""
    shape = _broadcast(func, tensors)
    for target in targets:
        if target.shape != shape or target._sharding != targets[0]._sharding:
            raise ShapeError(
                f"{func} cannot write a result of shape {shape} to {target}; the shapes are "
                f"{[tuple(tensor.shape) for tensor in tensors]}. A plain operand stands for a "
                "whole tensor, not for this rank's part"
            )
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    order = sorted(sharded, key=lambda x: (not _is_partial(x), is_whole(x), x.shape != shape))
    for candidate in targets[:1] or order:
        lead: Any = candidate if candidate.shape == shape else expanded(candidate, shape)
        if all(x is candidate or align.serves(x, lead._sharding, lead.shape) for x in sharded):
            assert isinstance(lead, ShardedTensor)
            return lead
    raise UnsupportedError(
        f"{func} needs elements that other ranks hold: it got {' and '.join(map(str, sharded))}. "
        "Make them match with reshard(), or copy with transfer(); or use to_dtensor() or "
        "full_tensor()"
    )


def _broadcast(func: Any, tensors: list[torch.Tensor]) -> Shape:
    shapes = [tuple(tensor.shape) for tensor in tensors]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"{func} got shapes that don't broadcast: {shapes}. A ShardedTensor's shape is the "
            "whole tensor's, and a plain operand stands for a whole tensor too"
        ) from None


def _is_partial(value: Any) -> bool:
    return isinstance(value, ShardedTensor) and value._sharding.is_partial


def _check_terms(func: Any, lead: ShardedTensor, values: dict[Any, Any]) -> bool:
    """Raises unless `func` works on a Partial term by term. True if it overwrites the terms."""
    name, first, second = name_of(func).removesuffix("_"), values[0], values.get(1)
    if "out" not in values:
        if name in ("empty_like", "zeros_like", "zero", "clone", "_pin_memory"):
            return False
        if name in ("ones_like", "full_like", "fill", "copy") and not _is_partial(second):
            return True
        terms = [value for value in values.values() if _is_partial(value)]
        if all(term._sharding == lead._sharding for term in terms):
            if name in ("copy", "_to_copy"):
                dtypes = {term.dtype for term in terms} | {values.get("dtype") or first.dtype}
                if len(dtypes) == 1 or all(dtype.is_floating_point for dtype in dtypes):
                    return False
            elif not any(p.is_partial("max") or p.is_partial("min") for p in lead.placements):
                is_linear = {
                    "neg": True,
                    "add": len(terms) == 2,
                    "sub": len(terms) == 2,
                    "mul": len(terms) == 1,
                    "div": not _is_partial(second) and not values.get("rounding_mode"),
                }.get(name)
                if is_linear and all(term.dtype != torch.bool for term in terms):
                    return False
    raise UnsupportedError(
        f"{func} needs whole values, but {next(filter(_is_partial, values.values()))} holds terms "
        "that are still to be reduced. Use redistribute() first, or to_dtensor() or full_tensor()"
    )
