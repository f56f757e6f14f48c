"""Slices and the other views, which share the memory of the tensor's parts.

A view that leaves the sharded dims alone keeps the placements. Any other has explicit boxes.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from anyshard.errors import UnsupportedError
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.partition import NOTHING, partition
from anyshard.geometry.placements import Flat, Shard
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.runtime import (
    operator_private,
)
from anyshard.tensor.base import Args, Kwargs, ShapeError, ShardedBase, fit, handles, unsupported
from anyshard.tensor.sharded import ShardedTensor


class _Change(NamedTuple):
    """A view that replaces dims `start:stop` with dims of `sizes`. `picks` is a slice's indices."""

    start: int
    stop: int
    sizes: Shape
    picks: range | None = None

    def shape(self, old: Sequence[int], middle: Shape | None = None) -> Shape:
        return (*old[: self.start], *(self.sizes if middle is None else middle), *old[self.stop :])

    def box(self, old: Box) -> Box:
        offsets, sizes = (0,) * len(self.sizes), self.sizes
        if (picks := self.picks) is not None:
            ends = old.offsets[self.start], old.ends[self.start]
            first, last = (
                len(range(picks.start, min(end, picks.stop), picks.step)) for end in ends
            )
            offsets, sizes = (first,), (last - first,)
        return Box(self.shape(old.offsets, offsets), self.shape(old.sizes, sizes))


def _changed(
    x: ShardedTensor, change: _Change, local: Callable[[Box, torch.Tensor], torch.Tensor]
) -> ShardedTensor:
    """The view of `x` for `change`. `local(box, tensor)` makes that view of one local tensor."""
    shape, origin = change.shape(x.shape), x._sharding
    if (sharding := _sharding(id(origin.mesh), origin, x.shape, change)) is None:
        raise unsupported(f"A view of shape {shape}", x)
    holding, parts = fit(sharding, shape)[1], []
    if not sharding.placements:
        parts = [local(box, view) for box, view in x._shards.boxes() if change.box(box).numel]
    elif holding is not NOTHING:
        parts = [local(Box.whole(x.shape), x._shards.parts[0])]
    if not parts:  # an empty tensor of the view's dtype, on the same storage like any view
        part = x._shards.parts[0]
        empty = local(Box.whole(x.shape), part.new_empty(()).expand(x.shape)).new_empty(0)
        parts = [empty.set_(part.untyped_storage(), 0, (0,), (1,))]
    return x._view(shape, sharding, Shards(parts, holding))


@lru_cache(maxsize=4096)
def _sharding(_: int, old: Sharding, shape: Shape, change: _Change) -> Sharding | None:
    """The view's sharding, or None if it has none.

    The first argument keeps apart meshes that are equal but have different groups.
    """
    start, stop, sizes, picks = change
    if old.placements and not any(
        isinstance(p, Flat) or (isinstance(p, Shard) and start <= p.dim % len(shape) < stop)
        for p in old.placements
    ):
        shift = len(sizes) - (stop - start)
        return old.with_placements(
            [
                dataclasses.replace(p, dim=p.dim + shift if p.dim >= stop else p.dim)
                if isinstance(p, Shard)
                else p
                for p in partition(old, shape).placements
            ]
        )
    if old.is_partial or (picks is None and math.prod(shape[start:stop]) > 1):
        return None
    held = partition(old, shape)
    boxes = [(r, change.box(piece.box)) for r in old.mesh.ranks for piece in held.holding(r).pieces]
    return Sharding.from_boxes([(rank, *box) for rank, box in boxes if box.numel], old.mesh)


def checked_dim(dim: int, ndim: int) -> int:
    if not -max(ndim, 1) <= dim < max(ndim, 1):
        raise ShapeError(f"dim {dim} is out of range: expected {-ndim} to {ndim - 1}")
    return dim % max(ndim, 1)


def _dim_to_cut(func: Any, x: ShardedTensor, dim: int) -> int:
    if not x.ndim:
        raise ShapeError(f"{func} needs a tensor with at least one dim: got {x}")
    return checked_dim(dim, x.ndim)


def _same(x: ShardedTensor) -> ShardedTensor:
    return x._view(x.shape, x._sharding, x._shards)


def _sliced(x: ShardedTensor, dim: int, picks: range) -> ShardedTensor:
    if len(picks) == x.shape[dim]:
        return _same(x)
    change = _Change(dim, dim + 1, (len(picks),), picks)

    def local(box: Box, tensor: torch.Tensor) -> torch.Tensor:
        kept = picks[change.box(box).slices[dim]]
        first = max(kept.start - box.offsets[dim], 0)
        return tensor[
            (slice(None),) * dim + (slice(first, first + len(kept) * kept.step, kept.step),)
        ]

    return _changed(x, change, local)


def _reshaped(x: ShardedTensor, start: int, stop: int, sizes: Shape) -> ShardedTensor:
    change = _Change(start, stop, sizes)
    return _changed(x, change, lambda _, tensor: tensor.view(change.shape(tensor.shape)))


def squeezed(x: ShardedTensor, dims: Sequence[int]) -> ShardedTensor:
    """`x` without these dims, which have size 1."""
    for dim in sorted(dims, reverse=True):
        x = _reshaped(x, dim, dim + 1, ())
    return x


def expanded(x: ShardedTensor, shape: Sequence[int]) -> ShardedTensor:
    added = len(shape) - x.ndim
    if (
        added < 0
        or any(n < 0 for n in shape[:added])
        or any(
            n not in (-1, m) and (m != 1 or n < 0)
            for n, m in zip(shape[added:], x.shape, strict=True)
        )
    ):
        raise ShapeError(f"{x} cannot be expanded to shape {tuple(shape)}")
    x = _reshaped(x, 0, 0, (1,) * added) if added else _same(x)
    for dim, size in enumerate(shape):
        if size not in (-1, x.shape[dim]):
            x = _stretched(x, _Change(dim, dim + 1, (size,)))
    return x


def _stretched(x: ShardedTensor, change: _Change) -> ShardedTensor:
    return _changed(x, change, lambda _, tensor: tensor.expand(change.shape(tensor.shape)))


@handles("detach", "alias", "lift_fresh")
def _alias(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    return _same(args[0])


@handles("_conj", "_neg_view")
def _lazy(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    x: ShardedTensor = args[0]
    ShardedBase._has_lazy_parts = True
    return x._view(x.shape, x._sharding, x._shards._replace(parts=[*map(func, x._shards.parts)]))


@handles("slice")
def _slice(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    x, dim, start, end, step = operator_private.named_arguments(func, args, kwargs).values()
    dim = _dim_to_cut(func, x, dim)
    if step < 1:
        raise ShapeError(f"a slice's step must be positive, not {step}")
    return _sliced(x, dim, range(x.shape[dim])[start:end:step])


@handles("select")
def _select(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    x, dim, index = args
    dim = _dim_to_cut(func, x, dim)
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise ShapeError(f"index {index} is out of range for dim {dim} of {x}")
    index %= x.shape[dim]
    return squeezed(_sliced(x, dim, range(index, index + 1)), [dim])


@handles("unbind")
def _unbind(func: Any, args: Args, kwargs: Kwargs) -> list[ShardedTensor]:
    x, dim = operator_private.named_arguments(func, args, kwargs).values()
    return [_select(func, (x, dim, i), {}) for i in range(x.shape[_dim_to_cut(func, x, dim)])]


@handles("split", "split_with_sizes")
def _split(func: Any, args: Args, kwargs: Kwargs) -> list[ShardedTensor]:
    x, sizes, dim = operator_private.named_arguments(func, args, kwargs).values()
    dim = _dim_to_cut(func, x, dim)
    pieces = torch.empty((), device="cpu").expand(x.shape[dim]).split(sizes)
    cuts = itertools.accumulate(map(len, pieces), initial=0)
    return [_sliced(x, dim, range(*ends)) for ends in itertools.pairwise(cuts)]


@handles("unsqueeze")
def _unsqueeze(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    dim = checked_dim(args[1], args[0].ndim + 1)
    return _reshaped(args[0], dim, dim, (1,))


@handles("squeeze")
def _squeeze(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    x, dims = args[0], args[1] if len(args) > 1 else range(args[0].ndim)
    asked = {checked_dim(dim, x.ndim) for dim in ([dims] if isinstance(dims, int) else dims)}
    ones = [dim for dim, size in enumerate(x.shape) if size == 1 and dim in asked]
    return squeezed(_same(x), ones)


@handles("expand")
def _expand(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    return expanded(args[0], args[1])


@handles("view", "_unsafe_view")
def _view(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    x, wanted = args
    if isinstance(wanted, torch.dtype):
        raise unsupported(func)
    old, new = x.shape, torch.empty((), device="cpu").expand(x.shape).view(wanted).shape
    if old == new:
        return _same(x)
    start = _common(old, new)
    tail = _common(old[start:][::-1], new[start:][::-1])
    if not x.numel():  # then equal ends say nothing about the dims between them
        start = tail = 0
    return _reshaped(x, start, len(old) - tail, tuple(new[start : len(new) - tail]))


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    return next(
        (i for i, (m, n) in enumerate(zip(a, b, strict=False)) if m != n), min(len(a), len(b))
    )


@handles("view_as_real")
def _view_as_real(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    (x,) = args
    if any(part.is_conj() for part in x._shards.parts):
        raise UnsupportedError(
            f"{x} is a conjugate view, whose real and imaginary parts have no view; clone() it"
        )
    return _changed(x, _Change(x.ndim, x.ndim, (2,)), lambda _, tensor: func(tensor))


@handles("view_as_complex")
def _view_as_complex(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    x = args[0]
    if x.shape[-1:] != (2,):
        raise ShapeError(f"view_as_complex needs a last dim of size 2: got {x}")

    def local(_: Box, tensor: torch.Tensor) -> torch.Tensor:
        is_stand_in = not any(tensor.stride())
        return torch.view_as_complex(tensor.new_empty(2) if is_stand_in else tensor)

    return _changed(x, _Change(x.ndim - 1, x.ndim, ()), local)
