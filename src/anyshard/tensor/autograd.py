"""The differentiable ways into and out of a `ShardedTensor`.

A ShardedTensor stands for its global value, and so does its gradient, whatever its sharding. The
gradient that a tensor receives has the tensor's own sharding, with replicas where that is partial.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from anyshard.comm.background import Work
from anyshard.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES
from anyshard.tensor import dtensor
from anyshard.tensor.base import ShardedBase, fit, with_mark_of
from anyshard.tensor.local import as_local
from anyshard.tensor.reshard import MoveTarget, move_to_sharding

T = TypeVar("T")
S = TypeVar("S", bound=ShardedBase)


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


def redistribute(
    x: S, mesh: Any, placements: Sequence[Any] | None, async_op: bool, cap: int
) -> Any:
    """`x` in another sharding, or with `async_op` a handle for that. Its gradient moves back."""
    shape, origin = x.shape, x._sharding

    def result(done: MoveTarget) -> S:
        moved = attach(
            [x],
            lambda: type(x)(shape, done.sharding, done.shards),
            lambda gradient: [conform(gradient, origin)],
        )
        return with_mark_of(x, moved)

    outcome = move_to_sharding(x, mesh, placements, async_op, cap)
    return outcome.map(result) if isinstance(outcome, Work) else result(outcome)


def conform(gradient: S, sharding: Sharding) -> S:
    """`gradient`, sharded as a tensor with `sharding` expects it."""
    if gradient._sharding == (wanted := sharding.reduced()):
        return gradient
    moved: S = redistribute(gradient, wanted, None, False, DEFAULT_BUFFER_BYTES)
    return moved


def wrap(cls: type[S], shape: Sequence[int], sharding: Sharding, shards: Shards) -> S:
    """A ShardedTensor on the user's own local tensors, to which its gradient flows."""
    shapes = [part.shape for part in shards.parts]
    if any(part.is_conj() or part.is_neg() for part in shards.parts):
        ShardedBase._has_lazy_parts = True

    def make() -> S:
        parts = [part.detach() if part.requires_grad else part for part in shards.parts]
        return cls(shape, sharding, shards._replace(parts=parts))

    def backward(gradient: S) -> list[torch.Tensor]:
        parts = local_parts(conform(gradient, sharding))
        count = _gradient_divisor(sharding)
        return [
            (p / count if count > 1 else p).reshape(s) for p, s in zip(parts, shapes, strict=True)
        ]

    return attach(shards.parts, make, backward)


def _gradient_divisor(sharding: Sharding) -> int:
    if {"max", "min"} & sharding.reduce_ops:
        raise UnsupportedError(f"the terms of {sharding} have no gradient; detach() them")
    return sharding.terms_averaged


def local_parts(
    x: ShardedBase, grad_placements: Sequence[Any] | None = None
) -> Sequence[torch.Tensor]:
    """This rank's parts of `x`, whose gradients flow back to it."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x._shards.parts
    cls, shape, own, parts = type(x), x.shape, x._sharding, x._shards.parts
    sharding, holding = fit(
        own.reduced() if grad_placements is None else own.with_placements(grad_placements), shape
    )
    if holding != x._shards.holding:
        raise InvalidValueError(f"grad_placements {sharding} must cut the tensor as {own} does")

    def backward(*gradients: torch.Tensor) -> list[ShardedBase]:
        # The gradient of a sum is expanded, and a ShardedTensor's parts must be writable.
        shards = Shards([gradient.contiguous() for gradient in gradients], holding)
        return [conform(wrap(cls, shape, sharding, shards), own)]

    return attach([x], lambda: tuple(part.detach() for part in parts), backward)


def from_dtensor(cls: type[S], theirs: Any) -> S:
    if not dtensor.is_dtensor(theirs):
        raise InvalidTypeError(f"expected a DTensor, not {type(theirs).__name__}")
    shape, _, sharding, shards = as_local(theirs, "the DTensor")
    assert sharding is not None
    return attach(
        [theirs],
        lambda: wrap(cls, shape, sharding, shards._replace(parts=[shards.parts[0].detach()])),
        lambda gradient: [to_dtensor(conform(gradient, sharding))],
    )


def to_dtensor(x: ShardedBase) -> Any:
    cls, sharding = type(x), x._sharding
    return attach(
        [x],
        lambda: dtensor.wrap(x),
        lambda gradient: [conform(from_dtensor(cls, gradient), sharding)],
    )
