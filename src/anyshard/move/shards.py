"""`Shards`: a rank's plain local tensors for one global tensor, and views of boxes in them."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from anyshard.geometry.box import Box, Shape
from anyshard.geometry.box_map import pick
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.partition import RankBoxes
from anyshard.move.dtypes import as_bits
from anyshard.planner.schedule import Spot
from anyshard.runtime import memory


class Shards(NamedTuple):
    """The local tensors (`parts`) of one global tensor, and their boxes (`holding`)."""

    parts: Sequence[torch.Tensor]
    holding: RankBoxes

    @staticmethod
    def empty(holding: RankBoxes, dtype: torch.dtype, device: torch.device) -> Shards:
        return Shards([memory.empty(shape, dtype, device) for shape in holding.shapes], holding)

    def view(self, spot: Spot, sizes: Shape, dims: Shape | None = None) -> torch.Tensor:
        """The box at `spot`, whatever the strides, with `sizes` along `dims` or else all dims."""
        part, index = spot
        tensor, frame = self.parts[part], self.holding.frame
        strides, offset = tensor.stride(), tensor.storage_offset()
        if frame is not None:
            offset -= self.holding.start * strides[0]
            strides = tuple(stride * strides[0] for stride in row_major_strides(frame))
        offset += sum(map(operator.mul, index, strides))
        if dims is not None:
            strides = pick(strides, dims, 1)
        return tensor.as_strided(sizes, strides, offset)

    def fill_from(self, whole: torch.Tensor) -> None:
        """Copies this rank's boxes out of the whole tensor, which has their dtype."""
        pieces = self.holding.pieces
        if len(pieces) == 1 and self.holding.shapes == (pieces[0].box.sizes,):  # as is usual
            as_bits(self.parts[0]).copy_(as_bits(whole)[pieces[0].box.slices])
            return
        for box, view in self.boxes():
            as_bits(view).copy_(as_bits(whole)[box.slices])

    def boxes(self) -> Iterator[tuple[Box, torch.Tensor]]:
        """Each box that this rank holds, with a view of its elements."""
        for box, part, shift in self.holding.pieces:
            yield box, self.view((part, box.shifted(shift).offsets), box.sizes)
