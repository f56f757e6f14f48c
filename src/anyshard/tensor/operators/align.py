"""Finds, with no communication, the elements of an operand that go with a rank's parts.

Whether that can be done is decided for all ranks at once, so all of them go on or all raise.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch

from anyshard.comm.world import current_job
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.from_torch import ForeignMesh, as_mesh
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import RankBoxes, partition
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.runtime import autograd_private, dtensor_private
from anyshard.tensor.base import as_sharding, fit, is_whole
from anyshard.tensor.local import as_local
from anyshard.tensor.sharded import ShardedTensor


def is_scalar(value: object) -> bool:
    """Whether `value` goes with every element as it is: a plain 0-dim tensor, or no tensor."""
    if isinstance(value, torch.Tensor):
        return type(value) is torch.Tensor and not value.ndim
    return True


def replicated(value: torch.Tensor, mesh: Mesh, shape: Shape | None = None) -> ShardedTensor:
    """`value` as a replica on `mesh`. A rank outside it gives only the dtype and device."""
    shape = value.shape if shape is None else shape
    rank = current_job().rank
    sharding, holding = _replicas(id(mesh), mesh, shape, rank)
    part = value if rank in mesh else value.new_empty(0)
    return ShardedTensor(shape, sharding, Shards([part], holding))


@lru_cache(maxsize=256)
def _replicas(_: int, mesh: Mesh, shape: Shape, rank: int) -> tuple[Sharding, RankBoxes]:
    """The replicated sharding, cached.

    The first argument tells apart equal meshes with other groups.
    """
    return fit(as_sharding(mesh, None), shape)


def reach(mesh: Mesh) -> frozenset[int]:
    """The ranks of the mesh that `mesh` was sliced from, or its own if it is no slice."""
    if isinstance(mesh, ForeignMesh):
        return _rank_set(as_mesh(dtensor_private.root_mesh(mesh.original)))
    return _rank_set(getattr(mesh, "root", mesh))


@lru_cache(maxsize=256)
def _rank_set(mesh: Mesh) -> frozenset[int]:
    return frozenset(mesh.ranks)


def serves(operand: torch.Tensor, sharding: Sharding, shape: Shape) -> bool:
    """Whether every rank has the elements of `operand` that go with its own part."""
    if not isinstance(operand, ShardedTensor):
        return True
    mesh = operand._sharding.mesh
    if is_whole(operand) and _rank_set(sharding.mesh) <= reach(mesh) and current_job().rank in mesh:
        return True
    return _covers(operand._sharding, operand.shape, sharding, shape)


@lru_cache(maxsize=4096)
def _covers(have: Sharding, have_shape: Shape, want: Sharding, want_shape: Shape) -> bool:
    if (have, have_shape) == (want, want_shape):
        return True
    owned, wanted = partition(have, have_shape), partition(want, want_shape)
    for rank in want.mesh.ranks:
        boxes = [_stretched(p.box, have_shape, want_shape) for p in owned.holding(rank).pieces]
        for piece in wanted.holding(rank).pieces:
            shared = filter(None, map(piece.box.intersect, boxes))
            if sum(box.numel for box in shared) < piece.box.numel:
                return False
    return True


def _stretched(box: Box, shape: Shape, to: Shape) -> Box:
    """Where `box`, of a tensor of `shape`, lies after broadcasting."""
    added = len(to) - len(shape)
    sizes = [
        own if size == full else full
        for own, size, full in zip(box.sizes, shape, to[added:], strict=True)
    ]
    return Box((0,) * added + box.offsets, (*to[:added], *sizes))


def parts_for(operand: torch.Tensor, lead: ShardedTensor) -> Sequence[torch.Tensor]:
    """For each part of `lead`, the elements of `operand` that go with it. See `serves`."""
    shape, (lead_parts, holding) = lead.shape, lead._shards
    if not operand.ndim:  # it must stay so, or it would promote dtypes differently
        return [scalar(operand)] * len(lead_parts)
    _, dtype, sharding, shards = as_local(operand, "an operand")
    if sharding == lead._sharding and operand.shape == shape:
        return shards.parts
    boxes = [(_stretched(box, operand.shape, shape), view) for box, view in shards.boxes()]

    def cut(box: Box, view: torch.Tensor, region: Box) -> torch.Tensor:
        return view.expand(box.sizes)[region.relative_to(box).slices]

    if len(holding.pieces) == 1 and holding.shapes == (holding.pieces[0].box.sizes,):
        wanted = holding.pieces[0].box
        for box, view in boxes:
            if box.intersect(wanted) == wanted:
                return [cut(box, view, wanted)]
    parts = [torch.empty(size, dtype=dtype, device=operand.device) for size in holding.shapes]
    for wanted, target in Shards(parts, holding).boxes():
        for box, view in boxes:
            if region := box.intersect(wanted):
                cut(wanted, target, region).copy_(cut(box, view, region))
    return parts


def scalar(x: torch.Tensor) -> torch.Tensor:
    """A view of the one element of a 0-dim tensor, or a stand-in where this rank lacks it."""
    if not isinstance(x, ShardedTensor):
        return x
    for part in x._shards.parts:
        if part.numel():
            return part.view(()) if part.ndim else part
    return x._shards.parts[0].new_ones(())


def blank_other_terms(x: ShardedTensor) -> None:
    """Zeroes all terms of a partial sum but the first, after a value was written to each."""
    sharding, rank = x._sharding, current_job().rank
    if sharding.is_partial and not partition(sharding, tuple(x.shape)).holds_values(rank):
        for part in x._shards.parts:
            part.zero_()


def keep_gradient_sharded(x: torch.Tensor) -> None:
    """Adds a hook that moves the gradient of `x` to the sharding of `x`."""
    if not (isinstance(x, ShardedTensor) and x.requires_grad and torch.is_grad_enabled()):
        return
    if not x.is_leaf or not x._has_gradient_hook:
        x._has_gradient_hook = True
        wanted = x._sharding.reduced()
        x.register_hook(lambda gradient: _conformed(gradient, wanted))  # type: ignore[no-untyped-call]
        if x.is_leaf:
            autograd_private.reconnect_gradient_hooks(x)


def _conformed(gradient: torch.Tensor | None, sharding: Sharding) -> torch.Tensor | None:
    if not isinstance(gradient, ShardedTensor):
        return gradient
    if gradient._sharding == sharding and all(p.is_contiguous() for p in gradient._shards.parts):
        return gradient
    if gradient._sharding.is_partial or not serves(gradient, sharding, gradient.shape):
        moved: ShardedTensor = gradient.redistribute(sharding)
        return moved
    shards = Shards.empty(fit(sharding, gradient.shape)[1], gradient.dtype, gradient.device)
    return ShardedTensor(gradient.shape, sharding, shards).copy_(gradient)
