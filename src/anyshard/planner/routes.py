"""Routes for one tensor: which ranks supply each box that a rank wants.

A receiver and its senders each work their part out alone. They agree because both ask
`Router._suppliers`, which depends on nothing but the two shardings, the box and the receiver.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from anyshard.geometry.box import Box, Shape
from anyshard.geometry.box_map import BoxMap
from anyshard.geometry.partition import BoxPartition, Partition, Piece, partition
from anyshard.geometry.placements import Flat, Partial, Shard
from anyshard.geometry.sharding import Sharding

Ranks = tuple[int, ...]

_MOST_STRIPES = 8  # beyond this, more senders add messages but cannot fill a receiver's link more


class RoutedBox(NamedTuple):
    """A box on its way, with this rank's own pieces at either end where it has them."""

    box: Box
    source: Piece | None
    target: Piece | None


class Routes(NamedTuple):
    """What one rank sends, receives and copies.

    Both ends of a pair list their boxes in one order.
    """

    sends: dict[int, list[RoutedBox]]  # by receiver, never this rank
    receives: dict[
        Ranks, list[RoutedBox]
    ]  # by the ranks whose values are reduced, or the one sender


class Router:
    """Decides the routes from one sharding of a tensor to another.

    Each mesh axis has a role:

    - `pinned` (both ends on one mesh): nothing needs to cross it.
    - `summed`: the source is partial along it, so every rank along it contributes.
    - `spare`: the source is replicated along it, so the senders take turns.
    - `copied`: every rank of the target along it gets the same values.
    - `blank`: the target is a partial sum, so the first rank gets the values and the rest zeros.

    With a `box_map`, only its box moves. Boxes are then counted in the source.
    """

    def __init__(
        self, src: Partition, dst: Partition, cast: bool, box_map: BoxMap | None = None
    ) -> None:
        self.src, self.dst, self.box_map = src, dst, box_map
        self.same_mesh = bool(
            src.placements and dst.placements and src.mesh.digest == dst.mesh.digest
        )
        self._in_place_terms: list[int] = []
        self.pinned = self._find_pinned(cast) if self.same_mesh else []
        src_axes, dst_axes = (self._free_axes(end) for end in (src, dst))
        self.summed = [a for a in src_axes if src.placements[a].is_partial()]
        self.spare = [a for a in src_axes if src.placements[a].is_replicate()]
        self.blank = [a for a in dst_axes if dst.placements[a].is_partial("sum")]
        self.copied = [a for a in dst_axes if a not in (*dst.sharding.order, *self.blank)]
        self.crossed = src_axes if self.same_mesh and box_map is None else None

    def _free_axes(self, end: Partition) -> list[int]:
        axes = range(len(end.placements))
        return [a for a in axes if a not in self.pinned and end.mesh.shape[a] > 1]

    def _find_pinned(self, cast: bool) -> list[int]:
        src, dst = self.src, self.dst
        pinned = []
        for axis, (old, new) in enumerate(zip(src.placements, dst.placements, strict=True)):
            if old.is_replicate():
                keeps = new.is_replicate() or (new.is_partial() and not new.is_partial("sum"))
            else:
                # Casting each term is not casting their sum.
                keeps = old.is_partial() and old == new and not cast
            if axis in src.sharding.order and new.is_partial("sum"):
                self._in_place_terms.append(axis)  # a shard among zeros is a term of the sum
            if keeps or src.mesh.shape[axis] == 1 or axis in self._in_place_terms:
                pinned.append(axis)
        alike: list[int] = []
        if self.box_map is None:
            for axis in src.sharding.order:
                if axis not in pinned and src.placements[axis] == dst.placements[axis]:
                    earlier = _earlier_cuts(src, axis)
                    if earlier == _earlier_cuts(dst, axis) and set(earlier) <= set(alike):
                        alike.append(axis)
        return pinned + alike

    @property
    def reduction(self) -> tuple[str, int]:
        """How contributions combine ("sum", "max" or "min"), and what to divide the result by."""
        ops = {
            a: p.reduce_op for a in self.summed if isinstance(p := self.src.placements[a], Partial)
        }
        divisor = math.prod(self.src.mesh.shape[a] for a, op in ops.items() if op == "avg")
        return next((op for op in ops.values() if op != "avg"), "sum"), divisor

    @property
    def is_all_gather(self) -> bool:
        """Whether each rank sends the same boxes to every rank across the crossed axes."""
        return (
            bool(self.crossed)
            and self.crossed == self.copied
            and all(axis in self.src.sharding.order for axis in self.copied)
        )

    @property
    def is_reduce_scatter(self) -> bool:
        """Whether each rank contributes to everything that is wanted across the crossed axes.

        Not so if the result has replicas: separate collectives need not round alike.
        """
        shape, placements = self.src.mesh.shape, self.src.placements
        replicas = any(shape[a] > 1 and placements[a].is_replicate() for a in self.pinned)
        return bool(self.summed) and self.crossed == self.summed and not replicas

    @property
    def is_all_reduce(self) -> bool:
        """Whether the ranks across the crossed axes all want the sum of what they all have."""
        return self.is_reduce_scatter and self.copied == self.summed and not self._in_place_terms

    @property
    def is_all_to_all(self) -> bool:
        """Whether the crossed axes only change the dims that they split."""
        ends = [(self.src.placements[a], self.dst.placements[a]) for a in self.crossed or ()]
        return bool(ends) and all(
            isinstance(old, Shard) and isinstance(new, Shard) and old.dim != new.dim
            for old, new in ends
        )

    def starts_from_zeros(self, rank: int) -> bool:
        """Whether `rank` must clear its target, because nothing arrives for some of it."""
        place = self.dst.mesh.coordinate(rank)
        return place is not None and bool(self._in_place_terms or any(place[a] for a in self.blank))

    def routes(self, rank: int) -> Routes:
        routes = Routes(self._sends(rank), self._receives(rank))
        for cells in (*routes.sends.values(), *routes.receives.values()):
            cells.sort(key=lambda cell: cell.box)
        return routes

    def _receives(self, rank: int) -> dict[Ranks, list[RoutedBox]]:
        found: dict[Ranks, list[RoutedBox]] = {}
        place = self.dst.mesh.coordinate(rank)
        if place is None or any(place[axis] for axis in self.blank):
            return found
        pins = {axis: place[axis] for axis in self.pinned}
        own = self.src.holding(rank).pieces
        for piece in self.dst.holding(rank).pieces:
            wanted = self.box_map.to_source(piece.box) if self.box_map else piece.box
            if wanted:
                for origin, shared in self.src.touching(wanted, pins):
                    for box, senders in self._suppliers(origin, shared, rank):
                        source = (
                            next(p for p in own if p.box.intersect(box))
                            if rank in senders
                            else None
                        )
                        found.setdefault(senders, []).append(RoutedBox(box, source, piece))
        return found

    def elements_received(self, rank: int) -> int:
        """How many come from other ranks: what it wants of each term, less what it has."""
        place = self.dst.mesh.coordinate(rank)
        if place is None or any(place[axis] for axis in self.blank):
            return 0
        if self._in_place_terms or self.box_map:
            counts = (
                (by, cell.box.numel) for by, cells in self._receives(rank).items() for cell in cells
            )
            return sum((len(by) - (rank in by)) * count for by, count in counts)
        wanted, own = self.dst.holding(rank).pieces, self.src.holding(rank).pieces
        kept = (mine.box.intersect(piece.box) for piece in wanted for mine in own)
        terms = _count(self.src, self.summed)
        return terms * sum(p.box.numel for p in wanted) - sum(box.numel for box in kept if box)

    def _sends(self, rank: int) -> dict[int, list[RoutedBox]]:
        found: dict[int, list[RoutedBox]] = {}
        place = self.src.mesh.coordinate(rank)
        if place is None or self._everyone_has_it:
            return found
        pins = {axis: place[axis] for axis in self.pinned}
        for piece in self.src.holding(rank).pieces:
            if isinstance(self.src, BoxPartition):
                place = next(self.src.touching(piece.box, {}))[0]
            for destination, shared in self._wanting(piece.box, pins):
                for receiver in self.dst.holders(destination, self.copied):
                    for box, senders in self._suppliers(place, shared, receiver):
                        if rank in senders and receiver != rank:
                            found.setdefault(receiver, []).append(RoutedBox(box, piece, None))
        return found

    def _wanting(self, box: Box, pins: dict[int, int]) -> Iterable[tuple[Shape, Box]]:
        """The places in the target that want parts of a box of the source, and those parts."""
        if (box_map := self.box_map) is None:
            return self.dst.touching(box, pins)
        found = self.dst.touching(there, pins) if (there := box_map.to_target(box)) else ()
        return [(place, part) for place, shared in found if (part := box_map.to_source(shared))]

    @cached_property
    def _everyone_has_it(self) -> bool:
        whole = bool(self.src.placements) and self.spare == self._free_axes(self.src)
        return whole and (self.same_mesh or all(r in self.src.mesh for r in self.dst.mesh.ranks))

    def _suppliers(self, origin: Shape, box: Box, receiver: int) -> Iterator[tuple[Box, Ranks]]:
        """Who supplies `box`, which is held at `origin`, to `receiver`, stripe by stripe."""
        src = self.src
        if isinstance(src, BoxPartition):
            holders = src.holders(origin)
            if receiver in holders:
                yield box, (receiver,)
            else:
                for stripe, turn in self._turns(box, receiver, len(holders)):
                    yield stripe, (holders[turn],)
            return
        own = src.mesh.coordinate(receiver)
        if own is not None and all(own[axis] == origin[axis] for axis in src.sharding.order):
            yield box, tuple(src.holders(own, self.summed))
            return
        place = list(origin)
        for stripe, turn in self._turns(box, receiver, _count(src, self.spare)):
            for axis in reversed(self.spare):
                turn, place[axis] = divmod(turn, src.mesh.shape[axis])
            yield stripe, tuple(src.holders(place, self.summed))

    def _turns(self, box: Box, receiver: int, replicas: int) -> Iterable[tuple[Box, int]]:
        """Which replica sends which stripe. A box is striped where senders outnumber receivers."""
        if replicas == 1:
            return [(box, 0)]
        place = self.dst.mesh.coordinate(receiver)
        assert place is not None
        turn = 0
        for axis in self._turn_axes:
            turn = turn * self.dst.mesh.shape[axis] + place[axis]
        count = max(1, min(replicas, self._senders_per_receiver, _MOST_STRIPES))
        return [(s, (turn * count + i) % replicas) for i, s in enumerate(box.stripes(count))]

    @cached_property
    def _senders_per_receiver(self) -> int:
        senders = self.src.mesh.size() // _count(self.src, self.summed)
        return senders * _count(self.dst, self.blank) // self.dst.mesh.size()

    @cached_property
    def _turn_axes(self) -> list[int]:
        """The target's axes, ordered so that the receivers of one box get consecutive turns."""
        if not self.dst.placements:
            return list(range(self.dst.mesh.ndim))
        cut = {_cut_dim(self.src, axis) for axis in self.src.sharding.order}
        axes = [axis for axis in self._free_axes(self.dst) if axis not in self.blank]
        return sorted(axes, key=lambda a: a in self.copied or _cut_dim(self.dst, a) not in cut)


def _count(end: Partition, axes: Iterable[int]) -> int:
    return math.prod(end.mesh.shape[axis] for axis in axes)


def _cut_dim(end: Partition, axis: int) -> int:
    placement = end.placements[axis]
    return placement.dim if isinstance(placement, Shard) else 0


def _earlier_cuts(end: Partition, axis: int) -> list[int]:
    """The axes that decide what `axis` has to split."""
    order = end.sharding.order
    flat = isinstance(end.placements[axis], Flat)
    return [
        other
        for other in order[: order.index(axis)]
        if end.mesh.shape[other] > 1 and (flat or _cut_dim(end, other) == _cut_dim(end, axis))
    ]


@lru_cache(maxsize=4096)
def routers(
    shape: Shape, src: Sharding, dst: Sharding, cast: bool, into: tuple[Shape, BoxMap] | None = None
) -> tuple[Router, ...]:
    """The one or two legs from `src` to `dst`.

    A reduction onto replicas takes two: each replica reduces a range of its own, in its target,
    and then they swap ranges. That moves less, and makes their bits equal by construction.
    """
    if into is not None:  # replicas each reduce it, in the same order
        return (Router(partition(src, shape), partition(dst, into[0]), cast, into[1]),)
    source, target = partition(src, shape), partition(dst, shape)
    direct = Router(source, target, cast)
    if not (direct.summed and direct.copied):
        return (direct,)
    ranges = [Flat() if a in direct.copied else p for a, p in enumerate(dst.placements)]
    halfway = partition(dst.with_placements(ranges), shape)
    return Router(source, halfway, cast), Router(halfway, target, cast=False)
