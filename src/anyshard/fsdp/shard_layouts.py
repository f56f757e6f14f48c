"""How a parameter of one shape is sharded. A model has few shapes, so the answers are cached."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from anyshard.comm.device_mesh import DeviceMesh, as_device_mesh
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.fsdp.slots import TensorParallel
from anyshard.geometry.box import Shape
from anyshard.geometry.partition import RankBoxes, partition
from anyshard.geometry.placements import Placement, Replicate, Shard
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.runtime import dtensor_private
from anyshard.tensor import dtensor
from anyshard.tensor.sharded import ShardedTensor, fit


class WholeParameter(NamedTuple):
    """A parameter before `fully_shard`. Tensor parallelism may have split it already."""

    shape: Shape
    dtype: torch.dtype
    local_shape: Shape
    sharding: Sharding | None


class ShardLayout(NamedTuple):
    local: Sharding  # of what this rank had, over the unit's mesh
    holding: RankBoxes  # under `local`
    wrap: Callable[[torch.Tensor], torch.Tensor]  # makes the shard from its part
    is_short: bool  # so the first rank's part has another shape


def is_dtensor_placement(placement: Placement) -> bool:
    return placement in (Replicate(), Shard(getattr(placement, "dim", 0)))


def shard_layout(
    whole: WholeParameter,
    parallel: TensorParallel | None,
    mesh: DeviceMesh,
    placement: Placement,
    as_dtensor: bool,
) -> ShardLayout:
    meshes = id(mesh), parallel and id(parallel.mesh)  # equal ones may have other groups
    return _shard_layout(meshes, whole, parallel, mesh, placement, as_dtensor)


@lru_cache(maxsize=256)
def _shard_layout(
    _: Any,
    whole: WholeParameter,
    parallel: TensorParallel | None,
    mesh: DeviceMesh,
    placement: Placement,
    as_dtensor: bool,
) -> ShardLayout:
    shape, dtype, local_shape, theirs = whole
    placements = [*[Replicate()] * (mesh.ndim - 1), placement]
    local, holding = fit(Sharding(mesh, placements), local_shape)
    overall, meshes = local, [mesh]
    if theirs is not None and parallel is not None:
        rest = [axis for axis in range(theirs.mesh.ndim) if axis not in parallel.data_axes]
        if rest:
            names = parallel.data_axes and tuple(parallel.mesh.mesh_dim_names[a] for a in rest)
            meshes.append(as_device_mesh(parallel.mesh[names] if names else parallel.mesh))
            inner = [*theirs.order, *(axis for axis in rest if axis not in theirs.order)]
            overall = Sharding(
                DeviceMesh.concatenate(meshes),
                [*local.placements, *(theirs.placements[axis] for axis in rest)],
                order=[*(mesh.ndim + rest.index(axis) for axis in inner), *range(mesh.ndim)],
            )
    boxes = fit(overall, shape)[1]
    if overall.is_partial or boxes.shapes != holding.shapes:
        raise InvalidValueError(f"{placement} does not apply to a part of {theirs}")
    is_short = boxes.shapes != partition(overall, shape).holding(overall.mesh.ranks[0]).shapes

    def wrap(part: torch.Tensor) -> ShardedTensor:
        return ShardedTensor(shape, overall, Shards([part], boxes))

    if not as_dtensor:
        return ShardLayout(local, holding, wrap, is_short)
    if not is_dtensor_placement(placement):
        raise UnsupportedError(f"a DTensor cannot express {placement}; use as_dtensor=False")
    like = dtensor.from_part(
        torch.empty(boxes.shapes[0], dtype=dtype, device="meta"), overall, shape
    )
    torch_mesh = like.device_mesh
    with suppress(RuntimeError, AssertionError):  # unless they are slices of one PyTorch mesh
        torch_mesh = dtensor_private.joined_meshes([each.to_torch() for each in meshes])
    return ShardLayout(local, holding, dtensor_private.dtensor_maker(like, torch_mesh), is_short)


class UnitLayout(NamedTuple):
    """How a unit's ranks split what tensor parallelism, if there is any, has left to this one."""

    shape: Shape
    sharding: Sharding
    holding: RankBoxes


@lru_cache(maxsize=256)
def unit_layout(
    _: int, shape: Shape, overall: Sharding, mesh: DeviceMesh, parallel: TensorParallel | None
) -> UnitLayout:
    """That of a shard with the sharding `overall`. The first argument is the id of `mesh`."""
    sharding = _data_parallel_part(overall, mesh, parallel)
    if tensor_parallel := overall.placements[mesh.ndim :]:
        gathered = overall.with_placements([*[Replicate()] * mesh.ndim, *tensor_parallel])
        (shape,) = fit(gathered, shape)[1].shapes
    return UnitLayout(shape, sharding, fit(sharding, shape)[1])


def _data_parallel_part(
    sharding: Sharding, mesh: DeviceMesh, parallel: TensorParallel | None
) -> Sharding:
    rest = [] if parallel is None else parallel.own_placements()
    if sharding.placements and not sharding.is_partial and sharding.mesh.ndim >= mesh.ndim:
        line = sharding.mesh.through(mesh.get_rank(), range(mesh.ndim)) if rest else sharding.mesh
        if line.digest == mesh.digest and not rest:
            order = [*sharding.order, *(a for a in range(mesh.ndim) if a not in sharding.order)]
            is_ours = isinstance(sharding.mesh, DeviceMesh)
            return sharding if is_ours else Sharding(mesh, sharding.placements, order=order)
        if line.digest == mesh.digest:
            _check_splits_last(sharding, mesh.ndim, rest)
            return Sharding(mesh, sharding.placements[: mesh.ndim])
    raise InvalidValueError(
        f"it is sharded as {sharding}, but its unit's mesh is {mesh.describe_ranks()}. "
        "Units that share a parameter need the same mesh"
    )


def _check_splits_last(sharding: Sharding, count: int, rest: Sequence[Any]) -> None:
    """Raises unless the first `count` mesh axes split what tensor parallelism (`rest`) has left."""
    dims = [getattr(placement, "dim", None) for placement in sharding.placements]
    order = [axis for axis in sharding.order if sharding.mesh.shape[axis] > 1]
    is_early = any(
        first < count <= second and dims[first] in (None, dims[second])
        for first, second in itertools.combinations(order, 2)
    )
    if is_early or dims[count:] != [getattr(placement, "dim", None) for placement in rest]:
        raise InvalidValueError(
            f"it is sharded as {sharding}, but must first be split as {list(rest)} for tensor "
            "parallelism, and then among the unit's ranks. Load whole tensors, or load with "
            "assign=False"
        )
