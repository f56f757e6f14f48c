"""Copies boxes by address.

A view and a `copy_` cost microseconds each, far more than a small box's bytes. So a box that is one
run of bytes is copied with `memmove`, a small one of long rows as a numpy array, and many boxes of
one shape by one numpy indexing operation on their addresses. That is done only for contiguous CPU
tensors of exactly the expected shapes, in which every box is known to lie.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from anyshard.geometry import strided
from anyshard.geometry.box import Shape
from anyshard.geometry.box_map import pick
from anyshard.geometry.layout import IntArray, row_major_strides
from anyshard.move.dtypes import ACCUMULATORS, as_bits
from anyshard.move.shards import Shards
from anyshard.planner.schedule import Chunk, Move, Spot
from anyshard.runtime import memory

_FEWEST_IN_BATCH = 8
_LARGEST_IN_BATCH = 4096  # elements
_LARGEST_STRIDED = 256 << 10  # bytes; beyond that, what views cost doesn't matter
_SHORTEST_RUN = 32  # bytes
_STEP_BYTES = 128 << 10  # gathered at a time


class Side:
    """The sources or the targets of one run."""

    def __init__(self, shards: Sequence[Shards | None]) -> None:
        self.shards = list(shards)
        self.dtypes: list[torch.dtype | None] = []
        self.addresses: list[int] = []  # 0 where there is none to go by
        for index, each in enumerate(shards):
            if each is None:
                self.dtypes.append(None)
                self.addresses.append(0)
                continue
            parts, holding = each
            if (dtype := parts[0].dtype) not in ACCUMULATORS:  # which `copy_` may not take
                parts = [as_bits(part) for part in parts]
                self.shards[index], dtype = Shards(parts, holding), parts[0].dtype
            self.dtypes.append(dtype)
            self.addresses.append(_address(parts[0], holding.shapes[0]) if len(parts) == 1 else 0)
        self.key = hash(tuple(self.dtypes))
        self._is_marked = False

    def mark_written(self) -> None:
        """Raises the tensors' version counters, as `copy_` would."""
        if not self._is_marked:
            torch.autograd.graph.increment_version([p for s in self.shards if s for p in s.parts])
            self._is_marked = True


def _address(part: torch.Tensor, shape: Shape) -> int:
    if not (part.shape == shape and memory.is_plain_memory(part)):
        return 0
    # A view of freed memory has its offset for an address, and nothing is mapped that low.
    address = part.data_ptr()
    return address if address > part.storage_offset() * part.itemsize else 0


End = Side | int  # a number is the address of a message's buffer, or 0 if that is on a device


class _BoxStrides(NamedTuple):
    """The layout of a box in memory, at its source or its target."""

    dtype: torch.dtype
    strides: Shape


class _CopyBatch(NamedTuple):
    sizes: Shape
    forms: tuple[_BoxStrides, _BoxStrides]  # read, written
    moves: IntArray
    offsets: IntArray  # in bytes; a row for reading and a row for writing


class _ByteRun(NamedTuple):
    chunk: Chunk
    read: int  # offsets in bytes
    written: int
    nbytes: int


class _StridedRuns(NamedTuple):
    """A box of one dtype at both ends, as an array of runs of bytes."""

    chunk: Chunk
    read: int  # offsets in bytes
    written: int
    sizes: Shape
    run: np.dtype[np.void]
    read_strides: Shape  # in bytes
    written_strides: Shape


class AddressPlan:
    """How to copy some chunks, worked out once for the dtypes of their ends."""

    def __init__(
        self, chunks: Sequence[Chunk], moves: Sequence[Move], source: End, target: End
    ) -> None:
        self._chunks = chunks  # so that nothing else takes its id
        self._rest: list[Chunk] = []  # what is better, or only, copied through views
        self._runs: list[_ByteRun] = []
        self._strided: list[_StridedRuns] = []
        self._batches: list[_CopyBatch] = []
        sides = [end.shards if isinstance(end, Side) else None for end in (source, target)]
        old, new = (end.dtypes if isinstance(end, Side) else None for end in (source, target))
        alike: dict[Any, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            index = chunk.move
            alike[id(moves[index]), chunk[1:4], old and old[index], new and new[index]].append(
                chunk
            )
        groups: dict[Any, list[tuple[Chunk, int, int]]] = {}
        for some in alike.values():
            first, move = some[0], moves[some[0].move]
            read, start = _place(first, move, sides[0], first.source)
            written, end = _place(first, move, sides[1], first.target)
            if sides[1] is not None and move.into:
                written = written._replace(strides=pick(written.strides, move.into[1].dims, 1))
            offsets = [chunk.offset for chunk in some]
            starts, ends = (offsets if at is None else [at] * len(some) for at in (start, end))
            groups.setdefault((first.sizes, read, written), []).extend(
                zip(some, starts, ends, strict=True)
            )
        for (sizes, read, written), rows in groups.items():
            self._add(sizes, read, written, rows)

    def _add(
        self,
        sizes: Shape,
        read: _BoxStrides,
        written: _BoxStrides,
        rows: list[tuple[Chunk, int, int]],
    ) -> None:
        numel = math.prod(sizes)
        if len(rows) >= _FEWEST_IN_BATCH and numel <= _LARGEST_IN_BATCH:
            chunks, starts, ends = zip(*rows, strict=True)
            table = np.array([[chunk.move for chunk in chunks], starts, ends])
            self._batches.append(_CopyBatch(sizes, (read, written), table[0], table[1:]))
            return
        (dims, run), itemsize = _longest_run(sizes, read, written), read.dtype.itemsize
        is_worth_it = numel * itemsize <= _LARGEST_STRIDED and run * itemsize >= _SHORTEST_RUN
        if read.dtype == written.dtype and run == numel:
            self._runs.extend(_ByteRun(*row, numel * itemsize) for row in rows)
        elif read.dtype == written.dtype and is_worth_it:
            steps = [
                tuple(step * itemsize for step in end.strides[:dims]) for end in (read, written)
            ]
            kind = np.dtype((np.void, run * itemsize))
            self._strided.extend(_StridedRuns(*row, sizes[:dims], kind, *steps) for row in rows)
        else:
            self._rest.extend(row[0] for row in rows)

    def copy(self, source: End, target: End) -> Sequence[Chunk]:
        """Copies what it can, and returns the other chunks."""
        rest = self._rest
        if self._batches:
            tables = [np.array(e.addresses) if isinstance(e, Side) else e for e in (source, target)]
            bases = [[_bases(table, batch) for table in tables] for batch in self._batches]
            if not all(base.all() for pair in bases for base in pair):
                return self._chunks
            for batch, (read, written) in zip(self._batches, bases, strict=True):
                _copy(batch, read + batch.offsets[0], written + batch.offsets[1])
        left = []
        for chunk, start, end, nbytes in self._runs:
            old = source if isinstance(source, int) else source.addresses[chunk.move]
            new = target if isinstance(target, int) else target.addresses[chunk.move]
            if not (old and new and memory.move_bytes(new + end, old + start, nbytes)):
                left.append(chunk)
        for chunk, start, end, sizes, run, old_strides, new_strides in self._strided:
            old = source if isinstance(source, int) else source.addresses[chunk.move]
            new = target if isinstance(target, int) else target.addresses[chunk.move]
            if old and new:
                values = memory.array_at(old + start, sizes, run, old_strides)
                memory.array_at(new + end, sizes, run, new_strides)[...] = values
            else:
                left.append(chunk)
        if isinstance(target, Side) and len(rest) + len(left) < len(self._chunks):
            target.mark_written()
        return [*rest, *left] if left else rest


def _bases(table: IntArray | int, batch: _CopyBatch) -> IntArray:
    return np.array([table]) if isinstance(table, int) else table[batch.moves]


def _place(
    chunk: Chunk, move: Move, side: Sequence[Shards | None] | None, spot: Spot | None
) -> tuple[_BoxStrides, int | None]:
    """A chunk's layout at its source or target, and its byte offset unless that is a message."""
    if side is None:
        return _BoxStrides(move.dtype, row_major_strides(chunk.sizes)), None
    shards = side[chunk.move]
    assert shards is not None and spot is not None
    holding, dtype = shards.holding, shards.parts[0].dtype
    strides = row_major_strides(holding.shapes[spot[0]] if holding.frame is None else holding.frame)
    offset = sum(map(operator.mul, spot[1], strides)) - holding.start
    return _BoxStrides(dtype, strides), offset * dtype.itemsize


def _longest_run(sizes: Shape, read: _BoxStrides, written: _BoxStrides) -> tuple[int, int]:
    """The dim from which on a box is one run of elements at both ends, and that run's length."""
    return max(
        strided.trailing_run(sizes, read.strides), strided.trailing_run(sizes, written.strides)
    )


def _copy(batch: _CopyBatch, starts: IntArray, ends: IntArray) -> None:
    sizes, (read, written) = batch.sizes, batch.forms
    dims, run = _longest_run(sizes, read, written)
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


def _window(addresses: IntArray, sizes: Shape, form: _BoxStrides, run: int) -> tuple[Any, IntArray]:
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
