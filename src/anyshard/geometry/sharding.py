"""`Sharding`: how a tensor is spread over ranks, as a pure value."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from anyshard.errors import InvalidTypeError, InvalidValueError, UnsupportedError, name_ranks
from anyshard.geometry.box import Box, Shape, Tiling, as_int, as_sizes
from anyshard.geometry.from_torch import as_mesh, as_placement, strided_order
from anyshard.geometry.mesh import Axis, Mesh
from anyshard.geometry.placements import Flat, Partial, Placement, Replicate, Shard, even_cuts

_PLACEMENTS = {kind.__name__: kind for kind in (Replicate, Shard, Flat, Partial)}


class _Ordered(tuple[Placement, ...]):
    """Placements that don't apply from left to right, with the order of all their axes."""

    order: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class Sharding:
    """One placement for each axis of a mesh, or explicit boxes (see `from_boxes`).

    Placements apply from left to right, each to what the ones before it left on a rank.
    `order` lists the axes in another order: with `order=("tp", "dp")`, dp splits tp's shards.
    """

    def __init__(
        self, mesh: Any, placements: Sequence[Any], *, order: Sequence[Axis] | None = None
    ) -> None:
        self._mesh = as_mesh(mesh)
        if not isinstance(placements, Sequence):
            raise InvalidTypeError(f"placements come in a list, one per axis: got {placements!r}")
        self._placements = tuple(map(as_placement, placements))
        if len(placements) != self._mesh.ndim:
            raise InvalidValueError(
                f"a mesh of shape {self._mesh.shape} needs {self._mesh.ndim} placement(s), "
                f"one per axis: got {list(placements)}"
            )
        if order is None and isinstance(placements, _Ordered):
            order = placements.order
        if order is None and (order := strided_order(self._mesh, placements)) is None:
            raise UnsupportedError(
                f"the split factors in {list(placements)} fit no order of the mesh's axes; "
                "use Shard(dim, sections=...)"
            )
        axes = [self._mesh.axis(axis) for axis in order]
        if sorted(axes) != list(range(self._mesh.ndim)):
            raise InvalidValueError(f"order must list each axis of the mesh once: got {order}")
        self._order = tuple(a for a in axes if isinstance(self._placements[a], Shard | Flat))
        self._check()

    def _check(self) -> None:
        for placement, count in zip(self._placements, self._mesh.shape, strict=True):
            listed = getattr(placement, "sizes", getattr(placement, "offsets", None))
            if listed is not None and len(listed) != count:
                raise InvalidValueError(
                    f"{placement} lists {len(listed)} ranks, but its mesh axis has {count}"
                )
        flat = [isinstance(self._placements[axis], Flat) for axis in self._order]
        if flat != sorted(flat):
            raise InvalidValueError(
                f"{list(self._placements)}: a flat range has no dims left to shard. "
                "Apply Flat last, with Sharding(..., order=...) if need be"
            )
        kinds = {p.reduce_op for p in self._placements if isinstance(p, Partial)}
        if len(kinds) > 1 and kinds != {"sum", "avg"}:
            raise InvalidValueError(
                f"{list(self._placements)}: the result would depend on the order of "
                f"{sorted(kinds)}; reduce one of them first"
            )

    @staticmethod
    def from_boxes(
        boxes: Iterable[tuple[int, Sequence[int], Sequence[int]]], mesh: Any = None
    ) -> Sharding:
        """The sharding in which each `(rank, offsets, sizes)` gives a box to a rank.

        A rank may hold several boxes, and ranks that hold the same box are replicas. `mesh`
        names the ranks that take part, if some of them hold nothing, and their device.
        """
        return BoxSharding(boxes, mesh)

    @staticmethod
    def replicated(ranks: Iterable[int]) -> Sharding:
        """The whole tensor on each of `ranks`."""
        return Sharding(Mesh(list(ranks)), [Replicate()])

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement per mesh axis. Explicit boxes have none."""
        return self._placements

    @cached_property
    def ordered_placements(self) -> tuple[Placement, ...]:
        """Equal to `placements`, but a sharding that is made from these has this one's order."""
        if list(self._order) == sorted(self._order):
            return self._placements
        ordered = _Ordered(self._placements)
        ordered.order = (*self._order, *(a for a in range(len(ordered)) if a not in self._order))
        return ordered

    @property
    def order(self) -> tuple[int, ...]:
        """The axes that split the tensor, in the order in which they do."""
        return self._order

    @cached_property
    def is_partial(self) -> bool:
        return any(isinstance(placement, Partial) for placement in self._placements)

    @cached_property
    def reduce_ops(self) -> frozenset[str]:
        """The operations of its `Partial` placements."""
        return frozenset(p.reduce_op for p in self._placements if isinstance(p, Partial))

    @cached_property
    def terms_averaged(self) -> int:
        """What the sum of the ranks' terms is divided by, for its `Partial("avg")` placements."""
        axes = [axis for axis, p in enumerate(self._placements) if p.is_partial("avg")]
        return math.prod(self.mesh.shape[axis] for axis in axes)

    @cached_property
    def replicated_on_its_mesh(self) -> Sharding:
        return Sharding(self._mesh, [Replicate()] * self._mesh.ndim)

    def with_placements(self, placements: Sequence[Placement]) -> Sharding:
        """Other placements on this mesh. Axes that did not split before split last."""
        rest = [axis for axis in range(self._mesh.ndim) if axis not in self._order]
        return Sharding(self._mesh, placements, order=[*self._order, *rest])

    @cached_property
    def replica_axes(self) -> tuple[int, ...]:
        """The axes of the mesh along which several ranks hold the same boxes."""
        sizes = self._mesh.shape
        return tuple(a for a, p in enumerate(self.placements) if p.is_replicate() and sizes[a] > 1)

    def reduced(self) -> Sharding:
        """This sharding with `Replicate` in place of every `Partial`."""
        if not self.is_partial:
            return self
        return self.with_placements([Replicate() if p.is_partial() else p for p in self.placements])

    def without_replicas(self) -> Sharding:
        """A sharding in which just one of each element's replicas holds it.

        A rank's boxes keep their positions in its list, so they still match its local tensors.
        """
        shape = self._mesh.shape
        spread = [
            Flat() if p.is_replicate() and n > 1 else p
            for p, n in zip(self.placements, shape, strict=True)
        ]
        return self.with_placements(spread)

    def renumbered(self, ranks: Mapping[int, int]) -> Sharding:
        """This sharding with other numbers for its ranks."""
        mesh = Mesh(np.reshape([ranks[rank] for rank in self._mesh.ranks], self._mesh.shape))
        return self._on(mesh, ranks)

    def _on(self, mesh: Mesh, ranks: Mapping[int, int]) -> Sharding:
        return Sharding.from_data([mesh.tolist(), None, *self._layout_data()])

    def to_data(self) -> list[Any]:
        """Lists, strings and integers from which `from_data` rebuilds an equal sharding."""
        return [self._mesh.tolist(), self._mesh.names, *self._layout_data()]

    def _layout_data(self) -> list[Any]:
        placements: list[Any] = list(self._placements)
        return [[[type(p).__name__, dataclasses.asdict(p)] for p in placements], self._order]

    @staticmethod
    def from_data(data: Sequence[Any]) -> Sharding:
        mesh = Mesh(data[0], data[1])
        if len(data) == 3:
            return BoxSharding(data[2], mesh)
        placements = [_PLACEMENTS[kind](**fields) for kind, fields in data[2]]
        rest = [axis for axis in range(mesh.ndim) if axis not in data[3]]
        return Sharding(mesh, placements, order=[*data[3], *rest])

    @cached_property
    def digest(self) -> str:
        """Equal, in any process, for equal shardings. Axis names and devices don't count."""
        return xxhash.xxh3_128_hexdigest(f"{self._mesh.digest}{self._layout_data()}".encode())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sharding) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Sharding:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding.from_data, (self.to_data(),)

    def __str__(self) -> str:
        order = "" if list(self._order) == sorted(self._order) else f" in order {self._order}"
        return f"{list(self._placements)}{order} on {self._mesh.describe_ranks()}"

    def __repr__(self) -> str:
        return f"Sharding({self})"


class BoxSharding(Sharding):
    """Explicit boxes. `Sharding.from_boxes` makes these."""

    def __init__(
        self, boxes: Iterable[tuple[int, Sequence[int], Sequence[int]]], mesh: Any = None
    ) -> None:
        self._placements, self._order = (), ()
        self.boxes_by_rank: dict[int, list[Box]] = {}
        self.holders: dict[Box, list[int]] = {}
        for rank, box in sorted(map(_read_box, boxes), key=lambda entry: entry[0]):
            if box.numel and rank in self.holders.setdefault(box, [])[-1:]:
                raise InvalidValueError(f"rank {rank} is given the box {box} twice")
            self.boxes_by_rank.setdefault(rank, []).append(box)
            if box.numel:
                self.holders[box].append(rank)
        if mesh is None and not self.boxes_by_rank:
            raise InvalidValueError("a sharding needs at least one box, or a mesh")
        self._mesh = Mesh(list(self.boxes_by_rank)) if mesh is None else as_mesh(mesh)
        if strangers := [rank for rank in self.boxes_by_rank if rank not in self._mesh]:
            raise InvalidValueError(f"boxes are given to {name_ranks(strangers)}, outside {mesh}")
        ndims = {len(box.sizes) for own in self.boxes_by_rank.values() for box in own}
        if len(ndims) > 1:
            raise InvalidValueError(f"the boxes have different numbers of dims: {sorted(ndims)}")
        self.tiling = Tiling(list(self.holders), max(ndims, default=0))
        if pair := self.tiling.overlap():
            a, b = (self.tiling.boxes[index] for index in pair)
            raise InvalidValueError(
                f"the boxes {a} of {name_ranks(self.holders[a])} and {b} of "
                f"{name_ranks(self.holders[b])} overlap in {a.intersect(b)}; "
                "boxes must be equal (replicas) or disjoint"
            )
        if self.holders:
            self._check_covers(tuple(map(max, zip(*(b.ends for b in self.holders), strict=True))))

    def check_shape(self, shape: Shape) -> None:
        for rank, boxes in self.boxes_by_rank.items():
            for box in boxes:
                if len(box.sizes) != len(shape) or any(map(int.__gt__, box.ends, shape)):
                    raise InvalidValueError(
                        f"the box {box} of rank {rank} reaches outside a tensor of shape {shape}"
                    )
        self._check_covers(shape)

    def _check_covers(self, shape: Shape) -> None:
        whole = Box.whole(shape)
        if whole.numel and (gap := self.tiling.gap(whole) if self.holders else whole):
            raise InvalidValueError(
                f"the boxes leave a gap: no rank holds {gap} of {whole}; add a box for it"
            )

    def without_replicas(self) -> Sharding:
        keeper = {box: ranks[i % len(ranks)] for i, (box, ranks) in enumerate(self.holders.items())}
        return BoxSharding(
            (  # an empty box keeps the place of one that goes
                (
                    rank,
                    box.offsets,
                    box.sizes
                    if keeper.get(box, rank) == rank or not box.sizes
                    else (0,) * len(box.sizes),
                )
                for rank, boxes in self.boxes_by_rank.items()
                for box in boxes
            ),
            self._mesh,
        )

    def _on(self, mesh: Mesh, ranks: Mapping[int, int]) -> Sharding:
        return BoxSharding([(ranks[r], at, sizes) for r, at, sizes in self._layout_data()[0]], mesh)

    def _layout_data(self) -> list[Any]:
        return [[[rank, *box] for rank, boxes in self.boxes_by_rank.items() for box in boxes]]

    def __str__(self) -> str:
        boxes = [f"{rank}: {box}" for rank, own in self.boxes_by_rank.items() for box in own]
        more = [f"... {len(boxes)} in all, {self.digest[:8]}"] if len(boxes) > 16 else []
        return f"boxes {{{', '.join(boxes[:16] + more)}}} on {self._mesh.describe_ranks()}"


def _read_box(entry: Any) -> tuple[int, Box]:
    if not isinstance(entry, Sequence) or len(entry) != 3:
        raise InvalidTypeError(f"a box is given as (rank, offsets, sizes), not {entry!r}")
    box = Box(as_sizes(entry[1], "a box's offsets"), as_sizes(entry[2], "a box's sizes"))
    if len(box.offsets) != len(box.sizes):
        raise InvalidValueError(f"a box needs one offset for each size: got {entry!r}")
    return as_int(entry[0], "a box's rank"), box


def with_strided_shards(mesh: Mesh, placements: Sequence[Any], shape: Shape) -> Sharding:
    """The sharding of a DTensor of this shape, whose placements may have split factors."""
    converted = list(placements)
    for placement in placements:
        as_placement(placement)  # refuses those that we don't know
    if strided_order(mesh, placements) is None:  # then a split factor counts sections
        for axis, placement in enumerate(placements):
            if hasattr(placement, "split_factor"):
                if any(getattr(p, "dim", None) == placement.dim for p in placements[:axis]):
                    break
                cuts = even_cuts(shape[placement.dim], placement.split_factor)
                sections = [stop - start for start, stop in itertools.pairwise(cuts)]
                converted[axis] = Shard(placement.dim, sections=sections)
    return Sharding(mesh, converted)
