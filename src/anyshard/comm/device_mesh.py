"""`DeviceMesh`: a mesh with a device, this rank's place in it, and process groups."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from anyshard.comm import world
from anyshard.comm.call import Ranks
from anyshard.comm.process_groups import BackendChoice, group_of
from anyshard.errors import InvalidValueError
from anyshard.geometry.from_torch import ForeignMesh, as_mesh
from anyshard.geometry.mesh import Axis, Grid, Mesh
from anyshard.runtime import devices, dtensor_private


class DeviceMesh(Mesh):
    """A `Mesh` of devices, with the methods of PyTorch's class of this name.

    Making one is collective among its ranks, as are `flatten` and `unflatten`: each rank joins the
    groups along its own axes, unless it has them already. Other ranks may make it too, and wait
    for nobody. Slicing never waits.

    Args:
        device_type: such as "cpu" or "cuda". None means the accelerator, else the CPU.
        mesh: a `Mesh`, or ranks as a nested list or a tensor.
        backend_override: a backend's name, its options or both, for each axis that needs its own.
    """

    _rank: int
    _device_type: str
    _groups: list[dist.ProcessGroup]
    _parent: DeviceMesh | None  # what this is a slice of
    _root: DeviceMesh | None  # what this was derived from in any way
    _flattened: dict[str, DeviceMesh]  # shared by all meshes derived from one

    def __init__(
        self,
        device_type: str | None,
        mesh: Any,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        backend_override: Mapping[Axis, Any] | Sequence[Any] | None = None,
    ) -> None:
        ranks = mesh if isinstance(mesh, Mesh) else Mesh(mesh)
        self._place(ranks.grid, mesh_dim_names or ranks.names, device_type)
        self._connect({}, self._backends(backend_override))

    def _place(self, grid: Grid, names: Sequence[str] | None, device_type: str | None) -> None:
        self._assign(grid, names)
        self._device_type = devices.checked_device_type(device_type)
        job = world.start(self._device_type)
        if max(self.ranks) >= job.size:
            job.check(tuple(sorted(self.ranks)))
        self._rank, self._groups, self._parent, self._flattened = job.rank, [], None, {}
        self._root = None

    def _backends(
        self, override: Mapping[Axis, Any] | Sequence[Any] | None
    ) -> dict[int, BackendChoice]:
        choices = override if isinstance(override, Mapping) else dict(enumerate(override or ()))
        backends = {self.axis(axis): BackendChoice.read(choice) for axis, choice in choices.items()}
        if len(backends) < len(choices):
            raise InvalidValueError(f"backend_override names an axis twice: {override}")
        return backends

    def _axis_ranks(self, axis: int) -> Ranks:
        return self.through(self._rank, axis).ranks

    def _connect(
        self, known: Mapping[Ranks, dist.ProcessGroup], backends: dict[int, BackendChoice]
    ) -> None:
        for axis in range(self.ndim if self._rank in self else 0):
            line = self._axis_ranks(axis)
            if axis in backends or line not in known:
                self._groups.append(
                    group_of(line, self._device_type, backends.get(axis, BackendChoice()))
                )
            else:
                self._groups.append(known[line])

    def _like(
        self, plain: Mesh, relatives: Iterable[DeviceMesh] = (), backend_override: Any = None
    ) -> DeviceMesh:
        """`plain` on this mesh's device, with the groups that this mesh and `relatives` have."""
        mesh = DeviceMesh.__new__(DeviceMesh)
        mesh._place(plain.grid, plain.names, self._device_type)
        mesh._flattened, mesh._root = self._flattened, self.root
        known = {m._axis_ranks(a): g for m in (*relatives, self) for a, g in enumerate(m._groups)}
        mesh._connect(known, mesh._backends(backend_override))
        return mesh

    @property
    def device_type(self) -> str:
        return self._device_type

    @property
    def root(self) -> DeviceMesh:
        """The mesh that this one was sliced, flattened or unflattened from, or else itself."""
        return self._root or self

    @property
    def mesh(self) -> torch.Tensor:
        """The ranks, as a CPU tensor."""
        return torch.tensor(self._array, dtype=torch.int, device="cpu")

    def get_rank(self) -> int:
        """This process's rank in the job."""
        return self._rank

    def get_coordinate(self) -> tuple[int, ...] | None:
        """This rank's index along each axis, or None if it is not in the mesh."""
        return self.coordinate(self._rank)

    def get_local_rank(self, mesh_dim: Axis | None = None) -> int:
        """This rank's index along one axis."""
        if alias := self._alias(mesh_dim):
            return alias.get_local_rank()
        return self._own_coordinate()[self._one_axis(mesh_dim)]

    def get_group(self, mesh_dim: Axis | None = None) -> dist.ProcessGroup:
        """This rank's group along one axis. A member's rank in it is its index along the axis."""
        self._own_coordinate()
        if alias := self._alias(mesh_dim):
            return alias.get_group()
        return self._groups[self._one_axis(mesh_dim)]

    def get_all_groups(self) -> list[dist.ProcessGroup]:
        return [self.get_group(axis) for axis in range(self.ndim)]

    def _alias(self, axis: Axis | None) -> DeviceMesh | None:
        """The mesh that `_flatten` made under this name, which is none of our axes."""
        return None if axis in (self._names or ()) else self._flattened.get(str(axis))

    def _one_axis(self, axis: Axis | None) -> int:
        if axis is None and self.ndim > 1:
            raise InvalidValueError(f"{self} has {self.ndim} axes: say which, with mesh_dim")
        return self.axis(axis or 0)

    def _own_coordinate(self) -> tuple[int, ...]:
        if (coordinate := self.get_coordinate()) is None:
            raise InvalidValueError(f"rank {self._rank} is not in {self}")
        return coordinate

    def __getitem__(self, axes: Axis | Iterable[Axis]) -> DeviceMesh:
        """The slice along these axes, in the order given, that contains this rank."""
        listed = [axes] if isinstance(axes, int | str) else list(axes)
        if any(map(self._alias, listed)):
            return DeviceMesh.concatenate([self._alias(axis) or self[axis] for axis in listed])
        is_whole = len(listed) == self.ndim  # then it is the same through every rank
        mesh = self._like(self.through(self.ranks[0] if is_whole else self._rank, listed))
        mesh._parent = self._parent or self
        return mesh

    def flatten(
        self,
        axes: Iterable[Axis] | None = None,
        name: str | None = None,
        backend_override: Any = None,
    ) -> DeviceMesh:
        """As `Mesh.flatten`. `backend_override` is for the new axis."""
        merged = self._axes(range(self.ndim) if axes is None else axes)
        override = None if backend_override is None else {min(merged): backend_override}
        return self._like(super().flatten(merged, name), (), override)

    def unflatten(
        self,
        axis: Axis,
        sizes: Sequence[int],
        names: Sequence[str] | None = None,
        backend_override: Mapping[Axis, Any] | None = None,
    ) -> DeviceMesh:
        """As `Mesh.unflatten`."""
        return self._like(super().unflatten(axis, sizes, names), (), backend_override)

    @staticmethod
    def concatenate(meshes: Sequence[Any]) -> DeviceMesh:
        """As `Mesh.concatenate`. It keeps the slices' groups, so it never waits."""
        parts = [as_device_mesh(mesh) for mesh in meshes]
        plain = Mesh.concatenate(parts)
        return parts[0]._like(plain, parts)

    # PyTorch's spellings.

    def _flatten(
        self, mesh_dim_name: str | None = None, backend_override: Any = None
    ) -> DeviceMesh:
        mesh = self.flatten(None, mesh_dim_name, backend_override)
        self._flattened.update(dict.fromkeys(mesh.names or (), mesh))
        return mesh

    def _unflatten(
        self,
        dim: Axis,
        mesh_sizes: Sequence[int],
        mesh_dim_names: Sequence[str],
        backend_override: Mapping[Axis, Any] | None = None,
    ) -> DeviceMesh:
        return self.unflatten(dim, mesh_sizes, mesh_dim_names, backend_override)

    _concatenate = concatenate

    @staticmethod
    def from_group(
        group: dist.ProcessGroup | Sequence[dist.ProcessGroup],
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> DeviceMesh:
        """A mesh on existing groups, one per axis. Several need `mesh`, the ranks. Never waits."""
        groups = [group] if isinstance(group, dist.ProcessGroup) else list(group)
        members = [dist.get_process_group_ranks(g) for g in groups]
        ranks = Mesh(members[0] if mesh is None else mesh, mesh_dim_names)
        result = DeviceMesh._on_groups(ranks, device_type, groups)
        lines = [result._axis_ranks(axis) for axis in range(result.ndim)]
        if list(map(set, lines)) != list(map(set, members)):
            raise InvalidValueError(
                f"the groups have ranks {members}, but this rank's axes of the mesh have {lines}"
            )
        return result

    @staticmethod
    def _on_groups(ranks: Mesh, device_type: str, groups: list[dist.ProcessGroup]) -> DeviceMesh:
        mesh = DeviceMesh.__new__(DeviceMesh)
        mesh._place(ranks.grid, ranks.names, device_type)
        mesh._groups = groups
        return mesh

    @staticmethod
    def from_torch(mesh: Any) -> DeviceMesh:
        """Our mesh for one of PyTorch's, with its groups. Never waits."""
        ranks, root = as_mesh(mesh), as_mesh(dtensor_private.root_mesh(mesh))
        if root.grid.table is not None:  # share the root's table, so that slices concatenate
            places = {rank: index for index, rank in enumerate(root.grid.table.tolist())}
            indices = np.array([places[rank] for rank in ranks.ranks]).reshape(ranks.shape)
            if grid := Grid.fit(indices, root.grid.table):
                ranks = Mesh.from_grid(grid, ranks.names)
        groups = [] if mesh.get_coordinate() is None else mesh.get_all_groups()
        result = DeviceMesh._on_groups(ranks, mesh.device_type, groups)
        result._torch = mesh
        if (whole := dtensor_private.root_mesh(mesh)) is not mesh:
            result._root = DeviceMesh.from_torch(whole)
        return result

    def to_torch(self) -> Any:
        """PyTorch's mesh for this one, with the same groups. Never waits."""
        return self._torch

    @cached_property
    def _torch(self) -> Any:
        with torch.device("cpu"):
            if self._rank not in self:
                return dtensor_private.mesh_without_groups(
                    self._device_type, self.mesh, self._names
                )
            if self._parent and self._parent.names and self._names:
                axes = [self._parent.axis(name) for name in self._names]
                if axes == sorted(axes):  # PyTorch composes only slices of one of its own meshes
                    return self._parent.to_torch()[self._names]
            if self.ndim == 1 and self._names is None:
                return dist.DeviceMesh.from_group(self._groups[0], self._device_type)
            names = self._names or tuple(f"axis{axis}" for axis in range(self.ndim))
            return dist.DeviceMesh.from_group(
                self._groups, self._device_type, self.mesh, mesh_dim_names=names
            )

    def __eq__(self, other: object) -> bool:
        same_device = getattr(other, "device_type", self._device_type) == self._device_type
        return same_device and super().__eq__(other)

    __hash__ = Mesh.__hash__

    def __repr__(self) -> str:
        names = f", mesh_dim_names={self._names}" if self._names else ""
        return f"DeviceMesh({self._device_type!r}, {self.describe_ranks()}{names})"


def init_device_mesh(
    device_type: str | None,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend_override: Mapping[Axis, Any] | None = None,
) -> DeviceMesh:
    """A mesh of ranks 0, 1, 2, ... in row-major order. Collective among them.

    It starts the default process group if there is none: from torchrun's environment, or as a
    world of one in a plain script. See `DeviceMesh` for the arguments.
    """
    mesh = Mesh.from_shape(mesh_shape, mesh_dim_names)
    return DeviceMesh(device_type, mesh, backend_override=backend_override)


def as_device_mesh(mesh: Any, device_type: str | None = None) -> DeviceMesh:
    """Any kind of mesh as a `DeviceMesh`. For a plain `Mesh` that is collective."""
    if isinstance(mesh, dist.DeviceMesh):
        return _from_torch(id(mesh), mesh)
    if isinstance(mesh := as_mesh(mesh), ForeignMesh):
        return DeviceMesh.from_torch(mesh.original)
    return mesh if isinstance(mesh, DeviceMesh) else DeviceMesh(device_type, mesh)


@lru_cache(maxsize=16)
def _from_torch(_: int, mesh: Any) -> DeviceMesh:
    """Converting takes time for each rank. The id tells apart equal meshes with other groups."""
    return DeviceMesh.from_torch(mesh)


def device_of(mesh: Mesh, like: torch.device) -> torch.device:
    """Where a tensor that is now on `like` belongs on `mesh`. Meta tensors stay meta."""
    kind = getattr(getattr(mesh, "original", mesh), "device_type", like.type)
    return like if like.type in (kind, "meta") else devices.current_device(kind)
