"""Works out a tensor's shape and exact sharding from the shapes of the ranks' local parts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from anyshard.errors import InvalidValueError, MismatchError, list_problems, name_ranks
from anyshard.geometry.box import Shape
from anyshard.geometry.partition import partition
from anyshard.geometry.placements import Flat, Placement, Shard
from anyshard.geometry.sharding import BoxSharding, Sharding


def infer(sharding: Sharding, shapes: Mapping[int, Shape]) -> tuple[Shape, Sharding]:
    """The global shape, and `sharding` with explicit sizes added if the parts are uneven.

    `shapes` has every rank of the mesh, all with one number of dims.
    """
    mesh, ndim = sharding.mesh, len(shapes[sharding.mesh.ranks[0]])
    if isinstance(sharding, BoxSharding):
        ends = [box.ends for boxes in sharding.boxes_by_rank.values() for box in boxes]
        return _first_fit(tuple(map(max, zip(*ends, strict=True))), [sharding], shapes)
    if ndim != 1 and any(isinstance(p, Flat) for p in sharding.placements):
        raise InvalidValueError(f"under {sharding} a local part is 1-D, but these have {ndim} dims")
    local = np.array([shapes[rank] for rank in mesh.ranks], np.int64).reshape(*mesh.shape, ndim)
    extents, offsets = local.copy(), np.zeros_like(local)
    stated = list(sharding.placements)
    for axis in reversed(sharding.order):
        dim = getattr(stated[axis], "dim", 0)
        if not -ndim <= dim < ndim:
            raise InvalidValueError(f"{stated[axis]} names a dim that {ndim}-D parts do not have")
        lengths = extents[..., dim]
        sizes = np.moveaxis(lengths, axis, 0).reshape(mesh.shape[axis], -1)[:, 0].tolist()
        stated[axis] = _with_sizes(stated[axis], sizes)
        offsets[..., dim] += lengths.cumsum(axis) - lengths
        extents[..., dim] = lengths.sum(axis, keepdims=True)
    shape = tuple(extents.reshape(mesh.size(), ndim)[0].tolist())
    candidates = [sharding, sharding.with_placements(stated)]
    is_plain = all(
        p == Flat() or p == Shard(getattr(p, "dim", 0)) or p.is_replicate()
        for p in sharding.placements
    )
    if is_plain and (extents == shape).all():
        starts = offsets.reshape(mesh.size(), ndim).tolist()
        boxes = [
            (rank, start, shapes[rank]) for rank, start in zip(mesh.ranks, starts, strict=True)
        ]
        with suppress(InvalidValueError):
            candidates.append(Sharding.from_boxes(boxes, mesh))
    return _first_fit(shape, candidates, shapes)


def _with_sizes(placement: Placement, sizes: list[int]) -> Placement:
    if placement == Flat():
        return Flat([sum(sizes[:i]) for i in range(len(sizes))])
    if isinstance(placement, Shard) and placement.sizes is None and placement.sections is None:
        return dataclasses.replace(placement, sizes=sizes)
    return placement


def _first_fit(
    shape: Shape, candidates: list[Sharding], shapes: Mapping[int, Shape]
) -> tuple[Shape, Sharding]:
    for candidate in candidates:
        with suppress(InvalidValueError):
            found = partition(candidate, shape)
            holdings = ((found.holding(rank), local) for rank, local in shapes.items())
            if all(h.shapes == (s,) or (0 in s and not h.pieces) for h, s in holdings):
                return shape, candidate
    by_shape: dict[Shape, list[int]] = {}
    for rank, local in shapes.items():
        by_shape.setdefault(local, []).append(rank)
    lines = [f"{name_ranks(ranks)}: {local}" for local, ranks in by_shape.items()]
    raise MismatchError(
        list_problems(f"the local shapes do not make one tensor under {candidates[0]}:", lines)
    )
