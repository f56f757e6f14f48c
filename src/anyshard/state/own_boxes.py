"""PyTorch's `CheckpointableTensor`: a plain tensor whose attributes name its boxes of a whole.

Each rank knows only its own boxes, so the sharding comes about when the ranks describe their
states.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshard.comm.world import current_job
from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Box, Shape, as_sizes
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import NOTHING, Piece, RankBoxes
from anyshard.geometry.sharding import BoxSharding, Sharding
from anyshard.move.shards import Shards
from anyshard.tensor.local import LocalTensor, check_dense

MARK = "global_offsets"  # one of its attributes, which other tensors lack


class OwnBoxes(Sharding):
    """One rank's entries of a `BoxSharding`. It is only for describing a state."""

    def __init__(self, rank: int, boxes: Sequence[Any]) -> None:
        self._mesh, self._placements, self._order = Mesh([rank]), (), ()
        self.entries = [(rank, tuple(offsets), tuple(sizes)) for offsets, sizes in boxes]

    def _layout_data(self) -> list[Any]:
        return [self.entries]

    def to_data(self) -> list[Any]:
        return [self._mesh.ranks[0], [entry[1:] for entry in self.entries]]

    def __str__(self) -> str:
        return f"its own boxes {[entry[1:] for entry in self.entries[:4]]}"


def sharding_from(data: Sequence[Any]) -> Sharding:
    """`Sharding.from_data`, for these too."""
    return OwnBoxes(*data) if len(data) == 2 else Sharding.from_data(data)


def joined(parts: Sequence[OwnBoxes], shape: Shape) -> Sharding:
    """Raises if the ranks' boxes overlap, or leave a gap."""
    mesh = Mesh(sorted(part.mesh.ranks[0] for part in parts))
    sharding = BoxSharding([entry for part in parts for entry in part.entries], mesh)
    sharding.check_shape(shape)
    return sharding


def as_local(tensor: Any, what: str) -> LocalTensor:
    """Its boxes, as views of it. Whatever lies between them is padding."""
    check_dense(tensor, what)
    try:
        shape = as_sizes(tensor.global_shape, "global_shape")
        listed = zip(tensor.global_offsets, tensor.local_offsets, tensor.local_sizes, strict=True)
        places = [[as_sizes(each, "a box") for each in place] for place in listed]
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidValueError(f"{what} is not a whole CheckpointableTensor: {error}") from None
    boxes, parts = [], []
    for offsets, within, sizes in places:
        fits = len(offsets) == len(within) == len(sizes) == len(shape) == tensor.ndim
        if not fits or (part := tensor.detach()[Box(within, sizes).slices]).shape != sizes:
            raise InvalidValueError(
                f"{what} has the shape {tuple(tensor.shape)}, and so no box of {sizes} at {within}"
            )
        boxes.append(Box(offsets, sizes))
        parts.append(part)
    pieces = [
        Piece(box, n, tuple(-at for at in box.offsets)) for n, box in enumerate(boxes) if box.numel
    ]
    holding = RankBoxes(tuple(box.sizes for box in boxes), tuple(pieces)) if boxes else NOTHING
    shards = Shards(parts or [tensor.detach().new_empty(0)], holding)
    return LocalTensor(shape, tensor.dtype, OwnBoxes(current_job().rank, boxes), shards)
