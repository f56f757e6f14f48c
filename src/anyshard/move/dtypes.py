"""How each dtype travels, is cast and is reduced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anyshard.errors import InvalidTypeError
from anyshard.geometry.box import Shape
from anyshard.geometry.placements import Partial
from anyshard.geometry.sharding import Sharding
from anyshard.planner.schedule import Move

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXACT = (torch.float32, torch.float64, torch.complex64, torch.complex128, torch.int8, torch.bool)
_WIDENED = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
    **dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), torch.int64),
    **{
        dtype: torch.float32
        for name, dtype in vars(torch).items()
        if name.startswith("float8") and isinstance(dtype, torch.dtype)
    },
}
ACCUMULATORS = {**{dtype: dtype for dtype in (*_EXACT, *_INTEGERS.values())}, **_WIDENED}
"""The dtype in which each is reduced. Dtypes that are missing here are bits with no arithmetic."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise InvalidTypeError(f"this PyTorch has no dtype {name!r}")
    return dtype


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view that `copy_` can handle, for dtypes such as packed 4-bit floats."""
    return tensor if tensor.dtype in ACCUMULATORS else tensor.view(_INTEGERS[tensor.itemsize])


def make_move(
    shape: Shape, src: Sharding, dst: Sharding, src_dtype: torch.dtype, dst_dtype: torch.dtype
) -> Move:
    """The planner's description of a move, or a refusal if it has no right result.

    A cast that does not widen the data is made before sending, except that terms are reduced first.
    """
    cast = src_dtype != dst_dtype
    known = src_dtype in ACCUMULATORS and dst_dtype in ACCUMULATORS
    if cast and (not known or (src_dtype.is_complex and not dst_dtype.is_complex)):
        raise InvalidTypeError(
            f"{dtype_name(src_dtype)} cannot be cast to {dtype_name(dst_dtype)}; convert it first"
        )
    check_reducible(src, src_dtype)
    check_reducible(dst, dst_dtype)
    sent = src_dtype if src.is_partial else min(dst_dtype, src_dtype, key=lambda d: d.itemsize)
    scratch = 0
    if src.is_partial and (cast or ACCUMULATORS[sent] != sent):
        scratch = 2 * ACCUMULATORS[sent].itemsize
    if not known:
        sent = _INTEGERS[sent.itemsize]
    reduced_as = (dst_dtype.itemsize, dst_dtype) if cast and src.is_partial else None
    return Move(shape, src, dst, sent.itemsize, sent, cast, scratch, reduced_as)


def check_reducible(sharding: Sharding, dtype: torch.dtype) -> None:
    for placement in sharding.placements:
        if not isinstance(placement, Partial):
            continue
        whole = not (dtype.is_floating_point or dtype.is_complex)
        unordered = dtype.is_complex or dtype == torch.uint64  # torch has no uint64 comparison
        refused = {"sum": False, "avg": whole}.get(placement.reduce_op, unordered)
        if refused or dtype not in ACCUMULATORS:
            raise InvalidTypeError(
                f"{placement} is not defined for {dtype_name(dtype)}; cast the tensor first"
            )


_COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def reduce_into(target: torch.Tensor, terms: Sequence[torch.Tensor], op: str, divisor: int) -> None:
    """Combines `terms` from left to right, and rounds to the target's dtype only at the end."""
    combine, dtype = _COMBINE[op], ACCUMULATORS[terms[0].dtype]
    ready = all(t.dtype == target.dtype and t.device == target.device for t in terms)
    # One operation on 16-bit floats is computed in float32 and rounded once, too.
    once = len(terms) == 2 and divisor == 1 and target.dtype in (torch.float16, torch.bfloat16)
    if ready and (dtype == target.dtype or once) and len(terms) > 1:
        total, rest = combine(terms[0], terms[1], out=target), terms[2:]
    elif dtype == target.dtype:
        total, rest = target.copy_(terms[0]), terms[1:]
    else:
        total, rest = terms[0].to(target.device, dtype, copy=True), terms[1:]
    for term in rest:
        combine(total, term.to(total.device, total.dtype), out=total)
    if divisor > 1:
        total.div_(divisor)
    if total is not target:
        target.copy_(total)
