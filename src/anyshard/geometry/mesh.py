"""`Mesh`: ranks arranged along named axes, as a pure value."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from anyshard.errors import InvalidKeyError, InvalidTypeError, InvalidValueError, name_ranks
from anyshard.geometry.box import Shape, as_int, as_sizes
from anyshard.geometry.layout import IntArray, Layout, row_major_strides

Axis = int | str


class Grid(NamedTuple):
    """The rank at a coordinate is `table[offset + sum(axis(i) for each axis)]`.

    Most meshes need no table, and the sum is the rank. Slices of a mesh share its table.
    """

    axes: tuple[Layout, ...]
    offset: int = 0
    table: IntArray | None = None

    @staticmethod
    def fit(indices: IntArray, table: IntArray | None = None) -> Grid | None:
        """The grid that picks exactly these indices from `table`, if there is one."""
        offset = int(indices.flat[0])
        axes = []
        for axis in range(indices.ndim):
            line = np.moveaxis(indices, axis, 0).reshape(indices.shape[axis], -1)[:, 0]
            if (layout := Layout.fit(line - offset)) is None:
                return None
            axes.append(layout)
        grid = Grid(tuple(axes), offset, table)
        return grid if np.array_equal(grid.indices(), indices.ravel()) else None

    @staticmethod
    def of(ranks: IntArray) -> Grid:
        return Grid.fit(ranks) or Grid.dense(ranks.shape)._replace(table=ranks.ravel())

    @staticmethod
    def dense(shape: Shape) -> Grid:
        modes = zip(shape, row_major_strides(shape), strict=True)
        return Grid(tuple(Layout((size,), (stride,)) for size, stride in modes))

    def indices(self) -> IntArray:
        return self.offset + Layout.join(self.axes).offsets()


class Mesh:
    """Ranks arranged along named axes.

             tp
            0  1        Mesh([[0, 1], [2, 3]], names=("dp", "tp"))
        dp  2  3

    A mesh never changes, and equals any other with the same ranks, shape and names.
    """

    def __init__(self, ranks: Any, names: Sequence[str] | None = None) -> None:
        if hasattr(ranks, "mesh_dim_names"):  # another mesh, ours or PyTorch's
            ranks, names = (
                ranks if isinstance(ranks, Mesh) else ranks.mesh,
                names or ranks.mesh_dim_names,
            )
        self._assign(Grid.of(_rank_array(ranks)), names)

    @staticmethod
    def from_shape(shape: Sequence[int], names: Sequence[str] | None = None) -> Mesh:
        """Ranks 0, 1, 2, ... in row-major order."""
        sizes = as_sizes(shape, "a mesh's shape")
        if not sizes or 0 in sizes:
            raise InvalidValueError(f"a mesh needs an axis, and a rank on each: got shape {sizes}")
        return Mesh.from_grid(Grid.dense(sizes), names)

    @staticmethod
    def from_grid(grid: Grid, names: Sequence[str] | None = None) -> Mesh:
        mesh = Mesh.__new__(Mesh)
        mesh._assign(grid, names)
        return mesh

    def _assign(self, grid: Grid, names: Sequence[str] | None) -> None:
        if (layout := Layout.join(grid.axes)).overlaps():
            raise InvalidValueError(f"layout {layout} overlaps: it would put a rank in two places")
        self._grid = grid
        self._shape = tuple(axis.size for axis in grid.axes)
        self._names = _axis_names(names, self._shape)

    @property
    def grid(self) -> Grid:
        return self._grid

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def names(self) -> tuple[str, ...] | None:
        return self._names

    mesh_dim_names = names

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def size(self, mesh_dim: Axis | None = None) -> int:
        """The number of ranks in the mesh, or along one axis."""
        return math.prod(self._shape) if mesh_dim is None else self._shape[self.axis(mesh_dim)]

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """Every rank, in row-major order."""
        return tuple(self._array.ravel().tolist())

    def tolist(self) -> list[Any]:
        return list(self._array.tolist())

    @cached_property
    def _array(self) -> IntArray:
        indices, table = self._grid.indices(), self._grid.table
        return (indices if table is None else table[indices]).reshape(self._shape)

    @cached_property
    def _positions(self) -> dict[int, int]:
        return dict(zip(self.ranks, range(len(self.ranks)), strict=True))

    @cached_property
    def _strides(self) -> Shape:
        return row_major_strides(self._shape)

    @cached_property
    def digest(self) -> str:
        """Equal, in any process, for meshes with the same ranks and shape. Names don't count."""
        return xxhash.xxh3_128_hexdigest(repr(self._shape).encode() + self._array.tobytes())

    def axis(self, axis: Axis) -> int:
        """The index of an axis that is given by name or index."""
        if isinstance(axis, str):
            if axis not in (self._names or ()):
                raise InvalidKeyError(f"the mesh has no axis {axis!r}; its names are {self._names}")
            return (self._names or ()).index(axis)
        if not -self.ndim <= as_int(axis, "a mesh axis") < self.ndim:
            raise InvalidValueError(f"a mesh of shape {self._shape} has no axis {axis}")
        return axis % self.ndim

    def _axes(self, axes: Axis | Iterable[Axis]) -> list[int]:
        found = [self.axis(a) for a in ([axes] if isinstance(axes, int | str) else axes)]
        if not found or len(set(found)) < len(found):
            raise InvalidValueError(f"name at least one axis, and each only once: got {axes!r}")
        return found

    def coordinate(self, rank: int) -> Shape | None:
        """Where `rank` is, or None if it is not in the mesh."""
        if (position := self._positions.get(rank)) is None:
            return None
        return tuple(position // s % n for s, n in zip(self._strides, self._shape, strict=True))

    def rank_at(self, coordinate: Sequence[int]) -> int:
        if len(coordinate) != self.ndim or not all(
            0 <= i < n for i, n in zip(coordinate, self._shape, strict=True)
        ):
            raise InvalidValueError(f"{coordinate} is outside a mesh of shape {self._shape}")
        return self.ranks[sum(i * s for i, s in zip(coordinate, self._strides, strict=True))]

    def __contains__(self, rank: object) -> bool:
        return rank in self._positions

    __iter__ = None  # or Python would iterate through __getitem__; use `ranks`

    def __getitem__(self, axes: Axis | Iterable[Axis]) -> Mesh:
        """The slice along these axes, in the order given, through the mesh's first rank."""
        return self.through(self.ranks[0], axes)

    def through(self, rank: int, axes: Axis | Iterable[Axis]) -> Mesh:
        """The slice along these axes, in the order given, that contains `rank`."""
        kept = self._axes(axes)
        if (coordinate := self.coordinate(rank)) is None:
            raise InvalidValueError(f"rank {rank} is not in {self}, so no slice contains it")
        layouts, offset, table = self._grid
        offset += sum(layouts[a](i) for a, i in enumerate(coordinate) if a not in kept)
        names = self._names and [self._names[a] for a in kept]
        return Mesh.from_grid(Grid(tuple(layouts[a] for a in kept), offset, table), names)

    def slices(self, axes: Axis | Iterable[Axis]) -> list[Mesh]:
        """Every slice along these axes. Together they hold each rank once."""
        kept = self._axes(axes)
        positions = Layout.from_modes((self._shape[a], self._strides[a]) for a in kept)
        starts = positions.complement(self.size()).offsets()
        return [self.through(self.ranks[start], kept) for start in starts]

    def flatten(self, axes: Iterable[Axis] | None = None, name: str | None = None) -> Mesh:
        """This mesh with some axes (by default all) merged into one.

        They need not be adjacent. The new axis stands where the earliest of them stood, and the
        first one listed changes slowest along it.
        """
        merged = self._axes(range(self.ndim) if axes is None else axes)
        layouts, first = list(self._grid.axes), min(merged)
        layouts[first] = Layout.join(layouts[a] for a in merged).coalesce()
        kept = [a for a in range(self.ndim) if a == first or a not in merged]
        if self._names:
            name = name or "_".join(self._names[a] for a in merged)
            names = [name if a == first else self._names[a] for a in kept]
        else:
            names = [name] if name else []
        grid = self._grid._replace(axes=tuple(layouts[a] for a in kept))
        return Mesh.from_grid(grid, names or None)

    def unflatten(
        self, axis: Axis, sizes: Sequence[int], names: Sequence[str] | None = None
    ) -> Mesh:
        """This mesh with one axis split into several."""
        at, shape = self.axis(axis), as_sizes(sizes, "the new axes' sizes")
        if not shape or math.prod(shape) != self._shape[at]:
            raise InvalidValueError(
                f"axis {axis!r} has {self._shape[at]} ranks, which sizes {shape} do not multiply to"
            )
        if self._names:
            names = [*self._names[:at], *(names or ()), *self._names[at + 1 :]]
        layouts = self._grid.axes
        parts = [layouts[at].compose(inner) for inner in Grid.dense(shape).axes]
        found = [part for part in parts if part is not None]
        if len(found) == len(parts) and Layout.join(found).coalesce() == layouts[at].coalesce():
            grid = self._grid._replace(axes=(*layouts[:at], *found, *layouts[at + 1 :]))
        else:  # the sizes cut across the axis's modes, so list the ranks instead
            grid = Grid.of(self._array.reshape(*self._shape[:at], *shape, *self._shape[at + 1 :]))
        return Mesh.from_grid(grid, names)

    @staticmethod
    def concatenate(meshes: Sequence[Mesh]) -> Mesh:
        """The mesh with the axes of all these slices of one mesh, which cross in one rank."""
        grids = [mesh.grid for mesh in meshes]
        if not grids or any(not _same_table(grid.table, grids[0].table) for grid in grids):
            raise InvalidValueError(f"only slices of one mesh can be concatenated: got {meshes}")
        shared = set.intersection(*(set(grid.indices().tolist()) for grid in grids))
        if not shared or (len(shared) > 1 and len(grids) > 1):
            raise InvalidValueError(
                f"slices must cross in one rank to be concatenated, but {meshes} "
                f"{'overlap' if shared else 'share none'}"
            )
        cross = min(shared)
        offset = cross - sum(cross - grid.offset for grid in grids)
        grid = Grid(tuple(axis for grid in grids for axis in grid.axes), offset, grids[0].table)
        if offset < 0 or (grid.table is not None and grid.indices()[-1] >= len(grid.table)):
            raise InvalidValueError(f"{meshes} are not slices of one mesh")
        names = [name for mesh in meshes for name in mesh.names or ()]
        return Mesh.from_grid(grid, names or None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self.digest, self._names) == (other.digest, other.names)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Mesh:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.tolist(), self._names)

    def describe_ranks(self) -> str:
        """The ranks as text: a nested list, or a summary that still tells meshes apart."""
        if self.size() <= 64:
            return str(self.tolist())
        return f"<shape {self._shape} over {name_ranks(self.ranks)}, {self.digest[:8]}>"

    def __repr__(self) -> str:
        return f"Mesh({self.describe_ranks()}{f', names={self._names}' if self._names else ''})"


def _same_table(a: IntArray | None, b: IntArray | None) -> bool:
    return a is b or (a is not None and b is not None and np.array_equal(a, b))


def _rank_array(ranks: Any) -> IntArray:
    try:
        array = np.array(ranks.tolist() if hasattr(ranks, "tolist") else ranks, ndmin=1)
    except ValueError:
        raise InvalidValueError(f"a mesh's rows must be equally long: got {ranks!r}") from None
    if array.size == 0:
        raise InvalidValueError("a mesh needs at least one rank")
    if array.dtype.kind not in "iu":
        raise InvalidTypeError(f"a mesh is a nested list of integer ranks, not {ranks!r}")
    values, counts = np.unique(array, return_counts=True)
    if values[0] < 0:
        raise InvalidValueError(f"ranks start at 0, but the mesh lists rank {values[0]}")
    if counts.max() > 1:
        repeated = name_ranks(values[counts > 1].tolist())
        raise InvalidValueError(f"a mesh holds each rank once, but this one repeats {repeated}")
    return array.astype(np.int64)


def _axis_names(names: Sequence[str] | None, shape: Shape) -> tuple[str, ...] | None:
    if names is None:
        return None
    listed = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in listed):
        raise InvalidTypeError(f"axis names must be strings: got {listed}")
    if not len(set(listed)) == len(listed) == len(shape):
        raise InvalidValueError(
            f"a mesh of shape {shape} needs {len(shape)} different axis names: got {listed}"
        )
    return listed
