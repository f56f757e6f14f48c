"""Arithmetic on strided memory: its span, its contiguous runs, and the merging of copies."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anyshard.geometry.box import Shape


class Copy(NamedTuple):
    """Elements that lie at two places. Offsets and strides count elements, and come in pairs."""

    sizes: Shape
    offsets: tuple[int, int]
    strides: tuple[Shape, Shape]


def span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a strided box's first to its last, with the gaps."""
    if 0 in sizes:
        return 0
    return sum(map(operator.mul, sizes, strides)) - sum(strides) + 1


def trailing_run(sizes: Shape, strides: Shape, unit: int = 1) -> tuple[int, int]:
    """The first of the trailing dims that form one contiguous run, and the length of that run.

    The length is in the unit of `strides`, of which one element takes `unit`.
    """
    dim, run = len(sizes), unit
    while dim and (sizes[dim - 1] == 1 or strides[dim - 1] == run):
        dim -= 1
        run *= sizes[dim]
    return dim, run


def merged(copies: Iterable[Copy]) -> list[Copy]:
    """Fewer copies that do the same. Copies of one shape that are evenly spaced become one."""
    alike: dict[tuple[Shape, tuple[Shape, Shape]], list[tuple[int, int]]] = {}
    for copy in _joined(map(_collapsed, copies)):
        alike.setdefault((copy.sizes, copy.strides), []).append(copy.offsets)
    found = []
    for (sizes, (first, second)), offsets in alike.items():
        for start, count, (a, b) in _progressions(sorted(offsets)):
            found.append(_collapsed(Copy((count, *sizes), start, ((a, *first), (b, *second)))))
    return found


def _collapsed(copy: Copy) -> Copy:
    """The same copy with as few dims as possible, but at least one."""
    dims: list[tuple[int, int, int]] = []
    for size, a, b in zip(copy.sizes, *copy.strides, strict=True):
        if dims and dims[-1][1:] == (size * a, size * b):
            dims[-1] = dims[-1][0] * size, a, b
        elif size != 1:
            dims.append((size, a, b))
    sizes, first, second = zip(*dims or [(1, 1, 1)], strict=True)
    return Copy(sizes, copy.offsets, (first, second))


def _joined(copies: Iterable[Copy]) -> list[Copy]:
    """Joins the unbroken runs that follow each other at both places."""
    found: list[Copy] = []
    for copy in sorted(copies, key=lambda copy: copy.offsets):
        last = found[-1] if found else None
        if (
            last is not None
            and last.strides == copy.strides == ((1,), (1,))
            and copy.offsets == (last.offsets[0] + last.sizes[0], last.offsets[1] + last.sizes[0])
        ):
            found[-1] = last._replace(sizes=(last.sizes[0] + copy.sizes[0],))
        else:
            found.append(copy)
    return found


def _progressions(
    offsets: list[tuple[int, int]],
) -> list[tuple[tuple[int, int], int, tuple[int, int]]]:
    """Sorted offsets as runs with a first, a count and a step. No step is negative."""
    runs: list[tuple[tuple[int, int], int, tuple[int, int]]] = []
    for before, now in zip([None, *offsets], offsets, strict=False):
        step = (now[0] - before[0], now[1] - before[1]) if before else (-1, -1)
        if min(step) >= 0 and (runs[-1][1] == 1 or runs[-1][2] == step):
            runs[-1] = runs[-1][0], runs[-1][1] + 1, step
        else:
            runs.append((now, 1, (0, 0)))
    return runs
