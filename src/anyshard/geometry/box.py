"""Boxes: the rectangular regions of a tensor that ranks hold, send and receive."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshard.errors import InvalidTypeError, InvalidValueError

Shape = tuple[int, ...]


def as_int(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{what} must be an integer, not {value!r}") from None


def as_sizes(values: Iterable[Any], what: str) -> Shape:
    """`values` as a tuple of integers, none of them negative."""
    try:
        sizes = tuple(map(operator.index, values))
    except TypeError:
        raise InvalidTypeError(f"{what} must be a sequence of integers, not {values!r}") from None
    if sizes and min(sizes) < 0:
        raise InvalidValueError(f"{what} cannot be negative: {sizes}")
    return sizes


class Box(NamedTuple):
    """A rectangular region of a tensor: an offset and a size for each dim."""

    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def ends(self) -> Shape:
        return tuple(map(operator.add, self.offsets, self.sizes))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.offsets, self.ends))

    def shifted(self, by: Shape) -> Box:
        return Box(tuple(map(operator.add, self.offsets, by)), self.sizes)

    def relative_to(self, outer: Box) -> Box:
        """This box with its offsets counted from the corner of `outer`."""
        return Box(tuple(map(operator.sub, self.offsets, outer.offsets)), self.sizes)

    def with_range(self, dim: int, start: int, stop: int) -> Box:
        """This box with one dim's range replaced."""
        return Box(
            (*self.offsets[:dim], start, *self.offsets[dim + 1 :]),
            (*self.sizes[:dim], stop - start, *self.sizes[dim + 1 :]),
        )

    def intersect(self, other: Box) -> Box | None:
        """The elements in both boxes, or None if there are none."""
        offsets = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(map(operator.sub, map(min, self.ends, other.ends), offsets))
        return None if sizes and min(sizes) <= 0 else Box(offsets, sizes)

    def minus(self, hole: Box) -> Iterator[Box]:
        """Disjoint boxes that cover what is left without `hole`, which lies inside this box."""
        rest = self
        for dim, (start, stop) in enumerate(zip(hole.offsets, hole.ends, strict=True)):
            if start > rest.offsets[dim]:
                yield rest.with_range(dim, rest.offsets[dim], start)
            if stop < rest.ends[dim]:
                yield rest.with_range(dim, stop, rest.ends[dim])
            rest = rest.with_range(dim, start, stop)

    def cut(self, limit: int) -> Iterator[Box]:
        """This box in row-major order, as boxes of at most `limit` elements."""
        if self.numel <= limit:
            yield self
            return
        dim = next(d for d in range(len(self.sizes)) if math.prod(self.sizes[d + 1 :]) <= limit)
        step = limit // math.prod(self.sizes[dim + 1 :])
        ends = self.ends
        for lead in itertools.product(*map(range, self.offsets[:dim], ends[:dim])):
            row = Box((*lead, *self.offsets[dim:]), (1,) * dim + self.sizes[dim:])
            for start in range(self.offsets[dim], ends[dim], step):
                yield row.with_range(dim, start, min(start + step, ends[dim]))

    def stripes(self, count: int) -> list[Box]:
        """This box as at most `count` boxes of nearly equal size."""
        if count == 1 or self.numel <= 1:
            return [self]
        count = min(count, max(self.sizes))
        dim = next(d for d, size in enumerate(self.sizes) if size >= count)
        cuts = [self.offsets[dim] + self.sizes[dim] * i // count for i in range(count + 1)]
        return [self.with_range(dim, start, stop) for start, stop in itertools.pairwise(cuts)]

    def __str__(self) -> str:
        return f"[{', '.join(f'{s.start}:{s.stop}' for s in self.slices)}]"


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Elements `start` to `stop` of the flattened `shape`, as boxes in order.

    . . a a a
    b b b b b      shape (4, 5), range 2 to 17
    b b b b b
    c c . . .
    """
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])

    def within(index: int, first: int, last: int) -> Iterator[Box]:
        for box in boxes_of_range(shape[1:], first - index * row, last - index * row):
            yield Box((index, *box.offsets), (1, *box.sizes))

    first_whole, last_whole = -(-start // row), stop // row
    if first_whole > last_whole:
        yield from within(last_whole, start, stop)
        return
    yield from within(first_whole - 1, start, first_whole * row)
    if first_whole < last_whole:
        yield Box.whole(shape).with_range(0, first_whole, last_whole)
    yield from within(last_whole, last_whole * row, stop)


class Tiling:
    """Boxes of one tensor, none of them empty, that are meant to cover it exactly once."""

    def __init__(self, boxes: Sequence[Box], ndim: int) -> None:
        self.boxes = boxes
        self._starts = np.array([b.offsets for b in boxes], np.int64).reshape(len(boxes), ndim)
        self._stops = np.array([b.ends for b in boxes], np.int64).reshape(len(boxes), ndim)

    def touching(self, region: Box) -> list[int]:
        """The indices of the boxes that share elements with `region`."""
        hits = ((self._starts < region.ends) & (self._stops > region.offsets)).all(axis=1)
        return [int(index) for index in np.flatnonzero(hits)]

    def overlap(self) -> tuple[int, int] | None:
        """The indices of two boxes that share elements, if any do."""
        if len(self.boxes) < 2:
            return None
        if not self._starts.shape[1]:
            return 0, 1
        # Sweep along the dim with the most cuts, so that each box meets few others.
        dim = int(np.argmax([len(np.unique(column)) for column in self._starts.T]))
        order = np.argsort(self._starts[:, dim], kind="stable")
        starts, stops = self._starts[order], self._stops[order]
        for i, end in enumerate(np.searchsorted(starts[:, dim], stops[:, dim])):
            hits = ((starts[i + 1 : end] < stops[i]) & (stops[i + 1 : end] > starts[i])).all(axis=1)
            if hits.any():
                return int(order[i]), int(order[i + 1 + hits.argmax()])
        return None

    def gap(self, region: Box) -> Box | None:
        """A part of `region` that no box covers, if there is one. The boxes must not overlap."""
        if not self._has_gap(region):
            return None
        while inside := self.touching(region):
            hole = self.boxes[inside[len(inside) // 2]].intersect(region)
            assert hole is not None
            region = next(rest for rest in region.minus(hole) if self._has_gap(rest))
        return region

    def _has_gap(self, region: Box) -> bool:
        sizes = np.minimum(self._stops, region.ends) - np.maximum(self._starts, region.offsets)
        return bool(sizes.clip(min=0).prod(axis=1).sum() < region.numel)
