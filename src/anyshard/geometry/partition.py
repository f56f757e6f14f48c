"""A sharding applied to a shape: which boxes each rank holds, and who holds a given box.

All shard arithmetic is here. Neither question needs a list of every rank's boxes.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Box, Shape, boxes_of_range
from anyshard.geometry.placements import Flat, Placement, Shard, even_cuts
from anyshard.geometry.sharding import BoxSharding, Sharding


class Piece(NamedTuple):
    """A box of the global tensor, and where it lies in a rank's local tensors."""

    box: Box
    part: int  # which local tensor
    shift: Shape  # local index minus global index


class RankBoxes(NamedTuple):
    """What one rank holds.

    Pieces are never empty. A rank has one local tensor ("part") unless it has several explicit
    boxes. Under `Flat` that tensor is 1-D: the elements from `start` on of an imagined local
    tensor of shape `frame`, in which the pieces' shifts apply.
    """

    shapes: tuple[Shape, ...]
    pieces: tuple[Piece, ...]
    frame: Shape | None = None
    start: int = 0


NOTHING = RankBoxes(shapes=((0,),), pieces=())


class Partition(ABC):
    """A sharding applied to one shape. `partition` makes these, and caches them."""

    def __init__(self, sharding: Sharding, shape: Shape) -> None:
        self.sharding, self.mesh, self.shape = sharding, sharding.mesh, shape
        self.placements: tuple[Placement, ...] = ()
        self._holdings: dict[int, RankBoxes] = {}

    def holding(self, rank: int) -> RankBoxes:
        if (holding := self._holdings.get(rank)) is None:
            if len(self._holdings) > 64:
                self._holdings.clear()
            holding = self._holdings[rank] = self._holding(rank)
        return holding

    def holds_values(self, rank: int) -> bool:
        """Whether `rank` gets the values, rather than zeros, when the tensor is filled.

        Of the terms of a partial sum, only the first gets them.
        """
        place = zip(self.mesh.coordinate(rank) or (), self.placements, strict=False)
        return not any(index and placement.is_partial("sum") for index, placement in place)

    @abstractmethod
    def _holding(self, rank: int) -> RankBoxes: ...

    @abstractmethod
    def touching(self, region: Box, pins: Mapping[int, int]) -> Iterator[tuple[Shape, Box]]:
        """Each held box that meets `region`, cut to it, with a place that identifies its holders.

        For placements, the place is a mesh coordinate: 0 on axes that don't split, except that
        `pins` fixes it on some axes. For explicit boxes it is `(index of the box,)`.
        """

    @abstractmethod
    def holders(self, place: Sequence[int], axes: Collection[int] = ()) -> Iterable[int]:
        """The ranks at `place`: for placements, the one there and those along `axes` from it."""


@lru_cache(maxsize=4096)
def partition(sharding: Sharding, shape: Shape) -> Partition:
    """Applies `sharding` to `shape`, or refuses if they don't fit, whichever rank asks."""
    if isinstance(sharding, BoxSharding):
        return BoxPartition(sharding, tuple(shape))
    return GridPartition(sharding, tuple(shape))


class BoxPartition(Partition):
    """The partition of a sharding that lists explicit boxes."""

    def __init__(self, sharding: BoxSharding, shape: Shape) -> None:
        super().__init__(sharding, shape)
        sharding.check_shape(shape)
        self._boxes = sharding

    def _holding(self, rank: int) -> RankBoxes:
        if not (boxes := self._boxes.boxes_by_rank.get(rank)):
            return NOTHING
        pieces = tuple(
            Piece(box, part, tuple(map(operator.neg, box.offsets)))
            for part, box in enumerate(boxes)
            if box.numel
        )
        return RankBoxes(tuple(box.sizes for box in boxes), pieces)

    def touching(self, region: Box, pins: Mapping[int, int]) -> Iterator[tuple[Shape, Box]]:
        for index in self._boxes.tiling.touching(region):
            if shared := self._boxes.tiling.boxes[index].intersect(region):
                yield (index,), shared

    def holders(self, place: Sequence[int], axes: Collection[int] = ()) -> list[int]:
        return self._boxes.holders[self._boxes.tiling.boxes[place[0]]]


_Ranges = tuple[tuple[int, int], ...]  # ascending (start, stop) ranges of one global dim


class _Remainder(NamedTuple):
    """What is left after some placements: ranges of each dim, then maybe a flat range of those."""

    dims: tuple[_Ranges, ...]
    span: tuple[int, int] | None = None

    @property
    def frame(self) -> Shape:
        return tuple(map(_length, self.dims))

    def holding(self) -> RankBoxes:
        frame = self.frame
        shifted = [
            [(start, stop - start, _local(ranges, start) - start) for start, stop in ranges]
            for ranges in self.dims
        ]
        pieces = []
        for ranges in itertools.product(*shifted):  # one range of each dim
            offsets, sizes, shifts = zip(*ranges, strict=True) if ranges else ((), (), ())
            pieces.append(Piece(Box(offsets, sizes), 0, shifts))
        if self.span is None:
            return RankBoxes((frame,), tuple(pieces))
        kept = tuple(
            piece._replace(box=box)
            for local in boxes_of_range(frame, *self.span)
            for piece in pieces
            if (box := local.shifted(tuple(map(operator.neg, piece.shift))).intersect(piece.box))
        )
        return RankBoxes(((self.span[1] - self.span[0],),), kept, frame, self.span[0])


class GridPartition(Partition):
    """The partition of a sharding that has a placement for each mesh axis."""

    def __init__(self, sharding: Sharding, shape: Shape) -> None:
        super().__init__(sharding, shape)
        self.placements = tuple(map(self._normalised, sharding.placements))
        self._whole = _Remainder(tuple(((0, size),) if size else () for size in shape))
        # Stated lengths must fit every share that they apply to, not just this rank's.
        stated = [i for i, axis in enumerate(sharding.order) if _is_stated(self.placements[axis])]
        if stated:
            *earlier, last = sharding.order[: stated[-1] + 1]
            shares = {self._whole}
            for axis in earlier:
                count = self.mesh.shape[axis]
                shares = {self._child(share, axis, i) for share in shares for i in range(count)}
            for share in shares:
                self._cuts(share, last)

    def _normalised(self, placement: Placement) -> Placement:
        if not isinstance(placement, Shard):
            return placement
        if not -len(self.shape) <= placement.dim < len(self.shape):
            raise InvalidValueError(
                f"{placement} names a dim that a tensor of shape {self.shape} does not have; "
                "use another dim, Flat() or Replicate()"
            )
        if placement.dim >= 0:
            return placement
        return dataclasses.replace(placement, dim=placement.dim + len(self.shape))

    def _cuts(self, share: _Remainder, axis: int) -> list[Sequence[int]]:
        """For each section, the local positions between which the ranks of `axis` hold it."""
        placement, count = self.placements[axis], self.mesh.shape[axis]
        if isinstance(placement, Flat):
            start, stop = share.span or (0, math.prod(share.frame))
            if placement.offsets is None:
                return [even_cuts(stop - start, count)]
            if placement.offsets[-1] > stop - start:
                raise InvalidValueError(
                    f"{placement} reaches outside the {stop - start} elements that it splits "
                    f"(tensor shape {self.shape})"
                )
            return [(*placement.offsets, stop - start)]
        assert isinstance(placement, Shard)
        ranges = share.dims[placement.dim]
        length = _length(ranges)
        stated = placement.sizes if placement.sections is None else placement.sections
        if stated is None:
            return [even_cuts(length, count, placement.multiple_of)]
        bounds = list(itertools.accumulate(stated, initial=0))
        if placement.sections is not None and bounds[-1] == self.shape[placement.dim]:
            bounds = [_local(ranges, bound) for bound in bounds]  # sections of the global dim
        if bounds[-1] != length:
            raise InvalidValueError(
                f"{placement} adds up to {bounds[-1]}, but the length it splits is {length} "
                f"(tensor shape {self.shape})"
            )
        if placement.sections is None:
            return [bounds]
        return [
            [start + cut for cut in even_cuts(stop - start, count, placement.multiple_of)]
            for start, stop in itertools.pairwise(bounds)
        ]

    def _child(
        self, share: _Remainder, axis: int, index: int, cuts: list[Sequence[int]] | None = None
    ) -> _Remainder:
        kept = [(section[index], section[index + 1]) for section in cuts or self._cuts(share, axis)]
        placement = self.placements[axis]
        if isinstance(placement, Shard):
            dims = list(share.dims)
            dims[placement.dim] = tuple(_select(dims[placement.dim], kept))
            return _Remainder(tuple(dims))
        assert isinstance(placement, Flat)
        base = share.span[0] if share.span else 0
        return _Remainder(share.dims, (base + kept[0][0], base + kept[0][1]))

    def _holding(self, rank: int) -> RankBoxes:
        if (coordinate := self.mesh.coordinate(rank)) is None:
            return NOTHING
        share = self._whole
        for axis in self.sharding.order:
            share = self._child(share, axis, coordinate[axis])
        return share.holding()

    def touching(self, region: Box, pins: Mapping[int, int]) -> Iterator[tuple[Shape, Box]]:
        place = [pins.get(axis, 0) for axis in range(self.mesh.ndim)]

        def descend(share: _Remainder, axes: Shape) -> Iterator[tuple[Shape, Box]]:
            if not axes:
                for piece in share.holding().pieces:
                    if shared := piece.box.intersect(region):
                        yield tuple(place), shared
                return
            axis = axes[0]
            cuts = self._cuts(share, axis)
            for index in [pins[axis]] if axis in pins else self._near(share, axis, cuts, region):
                place[axis] = index
                yield from descend(self._child(share, axis, index, cuts), axes[1:])

        return descend(self._whole, self.sharding.order)

    def holders(self, place: Sequence[int], axes: Collection[int] = ()) -> Iterable[int]:
        spans = [range(n) if a in axes else (place[a],) for a, n in enumerate(self.mesh.shape)]
        return map(self.mesh.rank_at, itertools.product(*spans))

    def _near(
        self, share: _Remainder, axis: int, cuts: list[Sequence[int]], region: Box
    ) -> list[int]:
        """The indices along `axis` whose shares may meet `region`."""
        starts = list(map(_local, share.dims, region.offsets))
        stops = list(map(_local, share.dims, region.ends))
        if any(map(operator.ge, starts, stops)):
            return []
        if isinstance(placement := self.placements[axis], Shard):
            first, last = starts[placement.dim], stops[placement.dim] - 1
        else:
            assert isinstance(placement, Flat)
            first = last = 0
            for size, start, stop in zip(share.frame, starts, stops, strict=True):
                first, last = first * size + start, last * size + stop - 1
            base = share.span[0] if share.span else 0
            first, last = first - base, last - base
        found: set[int] = set()
        for section in cuts:
            low = max(bisect.bisect_right(section, first) - 1, 0)
            found.update(range(low, min(bisect.bisect_right(section, last), len(section) - 1)))
        return sorted(found)


def _is_stated(placement: Placement) -> bool:
    return any(getattr(placement, n, None) is not None for n in ("sizes", "sections", "offsets"))


def _length(ranges: _Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def _local(ranges: _Ranges, index: int) -> int:
    """How many of the positions in `ranges` lie before the global `index`."""
    return sum(min(stop, index) - start for start, stop in ranges if start < index)


def _select(ranges: _Ranges, kept: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The global ranges at the local positions `kept`."""
    for first, last in kept:
        position = 0
        for start, stop in ranges:
            low, high = max(first - position, 0), min(last - position, stop - start)
            if low < high:
                yield start + low, start + high
            position += stop - start
