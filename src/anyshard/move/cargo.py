"""`Cargo`: copies a schedule's chunks between local tensors and message buffers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch

from anyshard.comm import private
from anyshard.geometry.layout import row_major_strides
from anyshard.move.dtypes import ACCUMULATORS, as_bits, reduce_into
from anyshard.move.shards import Shards
from anyshard.planner.schedule import Chunk, Message, Move, second_leg

_strides = lru_cache(maxsize=4096)(row_major_strides)


class Cargo:
    """The tensors of some moves. A rank passes None for those of which it holds nothing."""

    def __init__(
        self,
        moves: Sequence[Move],
        sources: Sequence[Shards | None],
        targets: Sequence[Shards | None],
    ) -> None:
        self.moves = moves
        self._sources: list[Any] = list(map(_copyable, sources))
        self._targets: list[Any] = list(map(_copyable, targets))
        self._dims = [move.into and move.into[1].dims for move in moves]

    def second_leg(self) -> Cargo:
        """The cargo of a phase that moves reduced values from target to target."""
        return Cargo([second_leg(move) for move in self.moves], self._targets, self._targets)

    def clear(self, move: int) -> None:
        if self._targets[move] is not None:
            for part in self._targets[move].parts:
                part.zero_()

    def sources(self, chunks: Iterable[Chunk]) -> list[torch.Tensor]:
        return [self._sources[c.move].view(c.source, c.sizes) for c in chunks]

    def targets(self, chunks: Iterable[Chunk]) -> list[torch.Tensor]:
        return [self._targets[c.move].view(c.target, c.sizes, self._dims[c.move]) for c in chunks]

    def slots(self, message: Message, buffer: torch.Tensor) -> list[torch.Tensor]:
        """A view of each chunk in a message's bytes."""
        typed: dict[Any, tuple[torch.Tensor, int]] = {}
        views = []
        for chunk in message.chunks:
            move = self.moves[chunk.move]
            if (entry := typed.get(move.dtype)) is None:
                whole = buffer[: len(buffer) - len(buffer) % move.itemsize].view(move.dtype)
                entry = typed[move.dtype] = whole, int(whole.storage_offset())
            offset = entry[1] + chunk.offset // move.itemsize
            views.append(entry[0].as_strided(chunk.sizes, _strides(chunk.sizes), offset))
        return views

    def copy(self, chunks: Sequence[Chunk]) -> None:
        _copy(self.targets(chunks), self.sources(chunks))

    def pack(self, message: Message, buffer: torch.Tensor) -> None:
        _copy(self.slots(message, buffer), self.sources(message.chunks))

    def unpack(self, message: Message, buffer: torch.Tensor) -> None:
        _copy(self.targets(message.chunks), self.slots(message, buffer))

    def reduce(
        self, message: Message, buffers: Sequence[torch.Tensor | None], reduction: tuple[str, int]
    ) -> None:
        """Combines a buffer from each contributor. None stands for this rank's own values."""
        terms = [
            self.sources(message.chunks) if buffer is None else self.slots(message, buffer)
            for buffer in buffers
        ]
        for target, *column in zip(self.targets(message.chunks), *terms, strict=True):
            reduce_into(target, column, *reduction)

    def in_place(self, message: Message, sending: bool) -> torch.Tensor | None:
        """A message's bytes in its local tensor, if they lie there just as they travel."""
        if len(message.chunks) > 1:
            return None
        (view,) = (self.sources if sending else self.targets)(message.chunks)
        if view.dtype != self.moves[message.chunks[0].move].dtype or not view.is_contiguous():
            return None
        if view.is_conj() or view.is_neg():
            return None
        return view.as_strided((view.numel(),), (1,)).view(torch.uint8)


def _copyable(shards: Shards | None) -> Shards | None:
    if shards is None or shards.parts[0].dtype in ACCUMULATORS:
        return shards
    return shards._replace(parts=[as_bits(part) for part in shards.parts])


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if len(targets) > 1 and targets[0].is_cpu:
        private.foreach_copy(targets, sources)
    else:  # the fused accelerator kernels don't know every dtype
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
