"""Copies thousands of small boxes at once, by address.

A view and a `copy_` cost microseconds each, far more than a small box's bytes. So boxes of one
shape are copied by one numpy indexing operation on their addresses. That is done only for
contiguous CPU tensors of exactly the expected shapes, in which every box is known to lie.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from anyshard.geometry.box import Shape
from anyshard.geometry.layout import IntArray, row_major_strides
from anyshard.move.shards import Shards
from anyshard.planner.schedule import Chunk, Move, Spot

FEWEST_CHUNKS = 32
_LARGEST_CHUNK = 4096  # elements
_STEP_BYTES = 128 << 10  # gathered at a time


class Side:
    """The sources or the targets of one run."""

    def __init__(self, shards: Sequence[Shards | None]) -> None:
        self.shards = shards
        self._is_marked = False

    def mark_written(self) -> None:
        """Tells autograd, as `copy_` would."""
        if not self._is_marked:
            torch.autograd.graph.increment_version([s.parts[0] for s in self.shards if s])
            self._is_marked = True

    @cached_property
    def addresses(self) -> IntArray:
        """Where each move's local tensor starts, or 0 if it can't be reached by address."""
        return np.fromiter(map(_address, self.shards), np.int64, len(self.shards))

    @cached_property
    def dtypes(self) -> Hashable:
        return hash(tuple(shards and shards.parts[0].dtype for shards in self.shards))


def _address(shards: Shards | None) -> int:
    if shards is None or len(shards.parts) > 1:
        return 0
    part = shards.parts[0]
    is_plain = part.is_cpu and part.is_contiguous() and not (part.is_conj() or part.is_neg())
    return part.data_ptr() if is_plain and part.shape == shards.holding.shapes[0] else 0


class _Form(NamedTuple):
    dtype: torch.dtype
    strides: Shape


class _Batch(NamedTuple):
    sizes: Shape
    forms: tuple[_Form, _Form]  # read, written
    moves: IntArray
    offsets: IntArray  # in bytes; a row for reading and a row for writing


class Batches:
    """Some chunks, sorted by shape. None for a side stands for a message's buffer."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        moves: Sequence[Move],
        source: Side | None,
        target: Side | None,
    ) -> None:
        groups: dict[Any, list[tuple[Chunk, int, int]]] = defaultdict(list)
        self._chunks = chunks  # so that nothing else takes its id
        self.rest: list[Chunk] = []  # what is better, or only, copied through views
        for chunk in chunks:
            if math.prod(chunk.sizes) > _LARGEST_CHUNK:
                self.rest.append(chunk)
                continue
            read, start = _place(chunk, moves[chunk.move], source, chunk.source)
            written, end = _place(chunk, moves[chunk.move], target, chunk.target)
            if target is not None and (into := moves[chunk.move].into):
                written = written._replace(strides=tuple(written.strides[d] for d in into[1].dims))
            groups[chunk.sizes, (read, written)].append((chunk, start, end))
        self._batches = []
        for (sizes, forms), rows in groups.items():
            if len(rows) < FEWEST_CHUNKS // 4:
                self.rest.extend(row[0] for row in rows)
            else:
                table = np.array([(chunk.move, start, end) for chunk, start, end in rows]).T
                self._batches.append(_Batch(sizes, forms, table[0], table[1:]))

    def copy(self, source: Side | torch.Tensor, target: Side | torch.Tensor) -> bool:
        """Copies all but `rest`; or nothing, and says so, if a tensor has no usable address."""
        bases = [[_bases(end, batch) for end in (source, target)] for batch in self._batches]
        if not all(base.all() for pair in bases for base in pair):
            return False
        for batch, (read, written) in zip(self._batches, bases, strict=True):
            _copy(batch, read + batch.offsets[0], written + batch.offsets[1])
        if isinstance(target, Side) and self._batches:
            target.mark_written()
        return True


def _bases(end: Side | torch.Tensor, batch: _Batch) -> IntArray:
    if isinstance(end, Side):
        return end.addresses[batch.moves]
    return np.array([end.data_ptr() if end.is_cpu else 0])


def _place(chunk: Chunk, move: Move, side: Side | None, spot: Spot | None) -> tuple[_Form, int]:
    if side is None:
        return _Form(move.dtype, row_major_strides(chunk.sizes)), chunk.offset
    shards = side.shards[chunk.move]
    assert shards is not None and spot is not None
    holding, dtype = shards.holding, shards.parts[0].dtype
    strides = row_major_strides(holding.shapes[spot[0]] if holding.frame is None else holding.frame)
    return _Form(dtype, strides), (
        sum(map(operator.mul, spot[1], strides)) - holding.start
    ) * dtype.itemsize


def _copy(batch: _Batch, starts: IntArray, ends: IntArray) -> None:
    sizes, (read, written) = batch.sizes, batch.forms
    dims, run = len(sizes), 1  # the last dims are one run of elements if they are so at both ends
    while dims and (
        sizes[dims - 1] == 1 or read.strides[dims - 1] == written.strides[dims - 1] == run
    ):
        dims -= 1
        run *= sizes[dims]
    source, starts = _window(starts, sizes[:dims], read, run)
    target, ends = _window(ends, sizes[:dims], written, run)
    step = max(
        _STEP_BYTES // (math.prod(sizes) * max(read.dtype.itemsize, written.dtype.itemsize)), 1
    )
    for first in range(0, len(starts), step):
        values = np.ascontiguousarray(source[starts[first : first + step]])
        if read.dtype != written.dtype:
            cast = torch.from_numpy(values.view(np.uint8)).view(read.dtype).to(written.dtype)
            values = cast.view(torch.uint8).numpy().view(target.dtype)
        target[ends[first : first + step]] = values


def _window(addresses: IntArray, sizes: Shape, form: _Form, run: int) -> tuple[Any, IntArray]:
    """An array whose row i is the box at the lowest address plus i, and the rows of `addresses`."""
    lowest, itemsize = int(addresses.min()), form.dtype.itemsize
    interface = {
        "version": 3,
        "data": (lowest, False),
        "typestr": f"|V{run * itemsize}",
        "shape": (int(addresses.max()) - lowest + 1, *sizes),
        "strides": (1, *(stride * itemsize for stride in form.strides[: len(sizes)])),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)), addresses - lowest
