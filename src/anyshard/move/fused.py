"""`Fused`: packs or unpacks all the messages of a round, in a few kernels for each tensor."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.strided import Copy, merged
from anyshard.move.packing import Packer, copy_all
from anyshard.move.rows import strided_views
from anyshard.planner.schedule import Chunk, Message


class Fused:
    """The merged copies of one round.

    `placed` has each message and its byte offset in the buffer.
    """

    def __init__(self, placed: Iterable[tuple[Message, int]], is_packing: bool) -> None:
        self._is_packing = is_packing
        self._chunks: dict[tuple[int, int], list[Chunk]] = {}  # by move and local tensor
        self._copies: dict[tuple[int, int], tuple[Shape, list[Copy]]] = {}  # for the last strides
        for message, start in placed:
            for chunk in message.chunks:
                spot = chunk.source if is_packing else chunk.target
                assert spot is not None
                moved = chunk._replace(offset=start + chunk.offset)
                self._chunks.setdefault((chunk.move, spot[0]), []).append(moved)

    def run(self, packer: Packer, buffer: torch.Tensor) -> None:
        """Runs the copies. `buffer` holds bytes, or floats if each element is to be cast to one."""
        views: list[torch.Tensor] = []
        slots: list[torch.Tensor] = []
        for move, part in self._chunks:
            tensor = (packer.source if self._is_packing else packer.target)(move).parts[part]
            typed = buffer.view(packer.moves[move].dtype) if buffer.dtype == torch.uint8 else buffer
            copies = self._merged(packer, (move, part), tensor)
            views += strided_views(copies, tensor, 0)
            slots += strided_views(copies, typed, 1)
        if self._is_packing:
            copy_all(slots, views)
        else:
            copy_all(views, slots)

    def _merged(self, packer: Packer, key: tuple[int, int], tensor: torch.Tensor) -> list[Copy]:
        if key not in self._copies or self._copies[key][0] != tensor.stride():
            chunks, itemsize = self._chunks[key], packer.moves[key[0]].itemsize
            views = (packer.sources if self._is_packing else packer.targets)(chunks)
            copies = (
                Copy(
                    chunk.sizes,
                    (
                        int(view.storage_offset() - tensor.storage_offset()),
                        chunk.offset // itemsize,
                    ),
                    (view.stride(), row_major_strides(chunk.sizes)),
                )
                for chunk, view in zip(chunks, views, strict=True)
            )
            self._copies[key] = tensor.stride(), merged(copies)
        return self._copies[key][1]
