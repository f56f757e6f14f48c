"""Reads PyTorch's meshes and placements by their attributes, so that torch need not be loaded."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyshard.errors import InvalidTypeError, UnsupportedError
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Flat, Partial, Placement, Replicate, Shard, equivalent


class ForeignMesh(Mesh):
    """The ranks of one of PyTorch's meshes, which is kept for its device and its groups."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.original = original


class StridedShard(NamedTuple):
    """PyTorch's strided shard, as a file describes it. See `strided_order`."""

    dim: int
    split_factor: int


def as_mesh(mesh: Any) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    if hasattr(mesh, "mesh_dim_names") and hasattr(mesh, "device_type"):
        return ForeignMesh(mesh)
    raise InvalidTypeError(f"expected a Mesh or a DeviceMesh, not {mesh!r}")


def as_placement(placement: Any) -> Placement:
    """One of our four placements, from itself or from PyTorch's equivalent."""
    if isinstance(placement, Placement):
        if type(placement) not in (Replicate, Shard, Flat, Partial):
            raise InvalidTypeError(
                f"{type(placement).__qualname__} is an unknown subclass of a placement, so what it "
                "does to a tensor is unknown too. Use Replicate, Shard, Flat or Partial "
                "themselves, or Sharding.from_boxes for any other layout"
            )
        return placement
    if not isinstance(placement, StridedShard) and not type(placement).__module__.startswith(
        "torch."
    ):
        raise InvalidTypeError(
            f"expected Replicate(), Shard(dim), Flat() or Partial(), not {placement!r}"
            f" (a {type(placement).__qualname__})"
        )
    if hasattr(placement, "split_factor"):
        return Shard(placement.dim)
    if type(placement).__name__ == "Partial":
        return Partial(placement.reduce_op)  # which refuses a reduction that we lack
    if (ours := equivalent(placement)) is not None:
        return ours
    raise UnsupportedError(
        f"PyTorch's placement {placement!r} has no equivalent here; "
        "redistribute the DTensor to Shard or Replicate first"
    )


def strided_order(mesh: Mesh, placements: Sequence[Any]) -> tuple[int, ...] | None:
    """The order of axes that PyTorch's strided shards stand for, or None if there is none.

    A strided shard's split factor is the number of parts into which later axes have already cut
    its dim. FSDP over tensor parallelism is `[strided(0, factor=tp), Shard(0)]`: first tp, then dp.
    """
    order: list[int] = []
    for axis, placement in reversed(list(enumerate(placements))):
        dim = getattr(placement, "dim", None)
        factor = getattr(placement, "split_factor", 1)
        sizes = [mesh.shape[a] if getattr(placements[a], "dim", None) == dim else 1 for a in order]
        before = list(itertools.accumulate(sizes, operator.mul, initial=1))
        if factor not in before:
            return None
        order.insert(before.index(factor), axis)
    return tuple(order)
