"""The differentiable ways into and out of a `ShardedTensor`.

A ShardedTensor stands for its global value, and so does its gradient, whatever its sharding. The
gradient that a tensor receives has the tensor's own sharding, with replicas where that is partial.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from anyshard.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from anyshard.geometry.placements import Partial
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.tensor import dtensor
from anyshard.tensor.local import as_local
from anyshard.tensor.sharded import ShardedTensor, fit

T = TypeVar("T")


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[[], Any], backward: Any, *inputs: torch.Tensor) -> Any:
        ctx.rule = backward
        return make()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *ctx.rule(*gradients)


def attach(
    inputs: Sequence[torch.Tensor], make: Callable[[], T], backward: Callable[..., Sequence[Any]]
) -> T:
    """What `make` returns, recorded as computed from `inputs` if they need gradients."""
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in inputs):
        return make()
    result: T = _Attach.apply(make, backward, *inputs)  # type: ignore[no-untyped-call]
    return result


def conform(gradient: ShardedTensor, sharding: Sharding) -> ShardedTensor:
    """`gradient`, sharded as a tensor with `sharding` expects it."""
    wanted = sharding.reduced()
    result: ShardedTensor = (
        gradient if gradient.sharding == wanted else gradient.redistribute(wanted)
    )
    return result


def wrap(shape: Sequence[int], sharding: Sharding, shards: Shards) -> ShardedTensor:
    """A ShardedTensor on the user's own local tensors."""
    shapes = [part.shape for part in shards.parts]
    if any(part.is_conj() or part.is_neg() for part in shards.parts):
        ShardedTensor._has_lazy_parts = True

    def make() -> ShardedTensor:
        parts = [part.detach() if part.requires_grad else part for part in shards.parts]
        return ShardedTensor(shape, sharding, shards._replace(parts=parts))

    def backward(gradient: ShardedTensor) -> list[torch.Tensor]:
        parts = local_parts(conform(gradient, sharding))
        count = _terms_averaged(sharding)
        return [
            (p / count if count > 1 else p).reshape(s) for p, s in zip(parts, shapes, strict=True)
        ]

    return attach(shards.parts, make, backward)


def _terms_averaged(sharding: Sharding) -> int:
    ops = {a: p.reduce_op for a, p in enumerate(sharding.placements) if isinstance(p, Partial)}
    if {"max", "min"} & set(ops.values()):
        raise UnsupportedError(f"the terms of {sharding} have no gradient; detach() them")
    return math.prod(sharding.mesh.shape[axis] for axis, op in ops.items() if op == "avg")


def local_parts(
    x: ShardedTensor, grad_placements: Sequence[Any] | None = None
) -> Sequence[torch.Tensor]:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x._shards.parts
    shape, parts = x.shape, x._shards.parts
    own = x.sharding
    sharding, holding = fit(
        own.reduced() if grad_placements is None else own.with_placements(grad_placements), shape
    )
    if holding != x._shards.holding:
        raise InvalidValueError(f"grad_placements {sharding} must cut the tensor as {own} does")

    def backward(*gradients: torch.Tensor) -> list[ShardedTensor]:
        # The gradient of a sum is expanded, and a ShardedTensor's parts must be writable.
        shards = Shards([gradient.contiguous() for gradient in gradients], holding)
        return [conform(wrap(shape, sharding, shards), own)]

    return attach([x], lambda: tuple(part.detach() for part in parts), backward)


def from_dtensor(theirs: Any) -> ShardedTensor:
    if not dtensor.is_dtensor(theirs):
        raise InvalidTypeError(f"expected a DTensor, not {type(theirs).__name__}")
    shape, _, sharding, shards = as_local(theirs, "the DTensor")
    assert sharding is not None
    return attach(
        [theirs],
        lambda: wrap(shape, sharding, shards._replace(parts=[shards.parts[0].detach()])),
        lambda gradient: [to_dtensor(conform(gradient, sharding))],
    )


def to_dtensor(x: ShardedTensor) -> Any:
    sharding = x.sharding
    return attach(
        [x], lambda: dtensor.wrap(x), lambda gradient: [conform(from_dtensor(gradient), sharding)]
    )
