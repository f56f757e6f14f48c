"""Finds the boxes of a `View` that a strided window on it covers."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch

from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.rules import View


class UntraceableError(Exception):
    """The function computes new values, or moves them in a way that boxes can't express."""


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
