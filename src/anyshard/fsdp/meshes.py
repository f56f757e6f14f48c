"""Reads `fully_shard`'s `mesh` and `dp_mesh_dims`, and the meshes that it gives to parameters."""

from __future__ import annotations

from typing import Any, NamedTuple

from anyshard.comm import world
from anyshard.comm.device_mesh import DeviceMesh, as_device_mesh, init_device_mesh
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.runtime import devices, dtensor_private


class DataParallel(NamedTuple):
    """The ranks over which a parameter is sharded, and its gradient is averaged."""

    mesh: DeviceMesh
    is_sharded: bool = True  # along the last axis; otherwise every rank has a replica
    names: tuple[str, ...] = ()  # of the axes that these were in a larger mesh, by `dp_mesh_dims`
    has_other_axes: bool = False  # whether that mesh has more ranks


def data_parallel(mesh: Any, dp_mesh_dims: Any) -> DataParallel:
    if dp_mesh_dims is None:
        return DataParallel(_checked(mesh))
    if not hasattr(dp_mesh_dims, "shard_names"):
        raise InvalidTypeError(f"dp_mesh_dims must be a DataParallelMeshDims, not {dp_mesh_dims!r}")
    groups = [tuple(dp_mesh_dims.replicate_names), tuple(dp_mesh_dims.shard_names)]
    names, known = (*groups[0], *groups[1]), getattr(mesh, "mesh_dim_names", None) or ()
    if not names or len(set(names)) < len(names) or not set(names) <= set(known):
        raise InvalidValueError(
            f"dp_mesh_dims names the axes {names}, but the mesh has {tuple(known)}. Pass a mesh "
            "with mesh_dim_names, and name each of its data-parallel axes once"
        )
    lines = [dtensor_private.merged_axes(mesh, group) for group in groups if group]
    ours = _checked(dtensor_private.joined_meshes(lines))
    return DataParallel(ours, bool(groups[1]), names, mesh.size() > ours.size())


def from_mesh_info(info: Any) -> DataParallel:
    """Reads the `mesh_info` of a `ShardPlacementResult`, which `shard_placement_fn` may return."""
    dims = getattr(info, "dp_mesh_dims", None)
    mesh, names = _checked(info.mesh), (*dims.replicate_names, *dims.shard_names) if dims else ()
    if info.shard_mesh_dim not in (None, mesh.ndim - 1):
        raise InvalidValueError(
            f"its mesh_info shards along axis {info.shard_mesh_dim} of {mesh}; put that axis last"
        )
    has_others = (getattr(info, "spmd_mesh", None) or mesh).size() > mesh.size()
    return DataParallel(mesh, info.shard_mesh_dim is not None, names, has_others)


def _checked(given: Any) -> DeviceMesh:
    if given is None:
        return init_device_mesh(None, (world.start(devices.default_device_type()).size,))
    mesh = as_device_mesh(given)
    if mesh.ndim > 2:
        raise InvalidValueError(
            f"fully_shard takes a mesh with one axis, or two (replicate, shard): got {mesh}. "
            "Slice or flatten it, or pass dp_mesh_dims"
        )
    if mesh.get_coordinate() is None:
        raise InvalidValueError(f"rank {mesh.get_rank()} is not in {mesh}, so it must not call")
    return mesh
