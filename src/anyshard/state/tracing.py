"""Finds out which boxes go where in another's function, by running it on tensors with no data.

Slicing, joining, stacking and reordering are followed. Anything else raises `UntraceableError`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.rules import View

_COPIES = ("clone", "contiguous", "detach", "to")
_JOINS = ("cat", "concat", "concatenate", "stack")
_RESHAPES = ("flatten", "reshape", "view")


class UntraceableError(Exception):
    """The function computes new values, or moves them in a way that boxes can't express."""


class Traced(torch.Tensor):
    """A tensor whose elements lie in `whole` as those of `window` do in its storage."""

    whole: View
    window: torch.Tensor

    @staticmethod
    def of(view: View, dtype: torch.dtype, window: torch.Tensor | None = None) -> Traced:
        if window is None:
            window = torch.empty(view.shape, dtype=dtype, device="meta")
        traced = window.as_subclass(Traced)
        traced.whole, traced.window = view, window
        return traced

    def boxes(self, shape: Shape | None = None) -> View:
        """What it is made of, after a reshape to `shape` if that is given."""
        return boxes_under(
            self.whole, self.window, tuple(self.window.shape if shape is None else shape)
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _JOINS:
            return _joined(name == "stack", *args, **kwargs)
        first, *rest = args
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_in_place or not isinstance(first, Traced) or any(map(torch.is_tensor, rest)):
            raise UntraceableError(name)
        if name in _COPIES:
            if func(first.window, *rest, **kwargs).is_floating_point() < first.is_floating_point():
                raise UntraceableError("a cast to integers")
            return first
        if name == "view" and any(
            isinstance(each, torch.dtype) for each in (*rest, *kwargs.values())
        ):
            raise UntraceableError("a view as another dtype")
        result = (torch.Tensor.reshape if name == "view" else func)(first.window, *rest, **kwargs)

        def follow(out: Any) -> Any:
            if not isinstance(out, torch.Tensor):
                return out
            if out.untyped_storage() is first.window.untyped_storage():
                return Traced.of(first.whole, out.dtype, out)
            if name not in _RESHAPES:
                raise UntraceableError(name)
            return Traced.of(first.boxes(out.shape), out.dtype)

        return (
            type(result)(map(follow, result)) if type(result) in (list, tuple) else follow(result)
        )


def _joined(is_stack: bool, tensors: Sequence[Any], dim: int = 0) -> Traced:
    if not all(isinstance(tensor, Traced) for tensor in tensors):
        raise UntraceableError("a join with new values")
    views = [tensor.boxes() for tensor in tensors]
    views = [view.unsqueezed(dim) for view in views] if is_stack else views
    return Traced.of(View.joined(views, dim), tensors[0].window.dtype)


def boxes_under(whole: View, window: torch.Tensor, shape: Shape) -> View:
    """The elements that lie in `whole` as those of `window` do in its storage, in `shape`."""
    if shape == whole.shape and window.is_contiguous():
        return whole
    if 0 in shape:
        return View(shape, ())
    strides = row_major_strides(whole.shape)
    picks = [np.array([at]) for at in np.unravel_index(int(window.storage_offset()), whole.shape)]
    homes: list[int] = []  # for each dim of the result that is longer than 1, its dim in `whole`
    factors = (pair for pair in zip(window.shape, window.stride(), strict=True) if pair[0] > 1)
    for size in (size for size in shape if size > 1):
        first = None
        while size > 1:
            count, stride = next(factors)
            dim = next((d for d, step in enumerate(strides) if step <= stride), None)
            if dim is None or dim in homes or first not in (None, dim):
                raise UntraceableError("a reshape that mixes dims")
            if size % count or stride % strides[dim]:
                raise UntraceableError("a reshape that mixes dims")
            steps = np.arange(count) * (stride // strides[dim])
            picks[dim], size, first = np.add.outer(picks[dim], steps).ravel(), size // count, dim
        homes += [] if first is None else [first]
    for dim, indices in enumerate(picks):
        whole = _picked(whole, dim, indices)
    for dim in reversed(range(len(picks))):
        whole = whole if dim in homes else whole.squeezed(dim)
    whole = whole.permuted([sorted(homes).index(dim) for dim in homes])
    for dim in (dim for dim, size in enumerate(shape) if size == 1):
        whole = whole.unsqueezed(dim)
    return whole


def _picked(view: View, dim: int, indices: Any) -> View:
    if indices.max() >= view.shape[dim]:
        raise UntraceableError("a reshape that mixes dims")
    cuts = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1), len(indices)]
    runs = [(int(indices[a]), int(indices[b - 1]) + 1) for a, b in itertools.pairwise(cuts)]
    if runs == [(0, view.shape[dim])]:
        return view
    return View.joined([view.narrowed(dim, *run) for run in runs], dim)
