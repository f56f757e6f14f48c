"""`Packer`: copies a schedule's chunks between local tensors and message buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from anyshard.geometry.layout import row_major_strides
from anyshard.move.bulk import FEWEST_CHUNKS, Batches, Side
from anyshard.move.dtypes import ACCUMULATORS, as_bits, reduce_into
from anyshard.move.shards import Shards
from anyshard.planner.schedule import Chunk, Message, Move, second_leg
from anyshard.runtime import torch_private


class Packer:
    """The tensors of some moves. A rank passes None for those of which it holds nothing."""

    def __init__(
        self,
        moves: Sequence[Move],
        sources: Sequence[Shards | None],
        targets: Sequence[Shards | None],
        batches: dict[Any, Batches] | None = None,
    ) -> None:
        """`batches` is a cache that the runs of one schedule may share."""
        self.moves = moves
        self._sources: list[Any] = list(map(_copyable, sources))
        self._targets: list[Any] = list(map(_copyable, targets))
        self._sides = Side(self._sources), Side(self._targets)
        self._batches = {} if batches is None else batches

    def second_leg(self) -> Packer:
        """The packer for a phase that moves reduced values from target to target."""
        return Packer(
            [second_leg(move) for move in self.moves], self._targets, self._targets, self._batches
        )

    def clear(self, move: int) -> None:
        if self._targets[move] is not None:
            for part in self._targets[move].parts:
                part.zero_()

    def source(self, move: int) -> Shards:
        shards: Shards = self._sources[move]
        return shards

    def all_targets(self) -> Iterator[Shards]:
        return filter(None, self._targets)

    def sources(self, chunks: Iterable[Chunk]) -> list[torch.Tensor]:
        return [self._sources[c.move].view(c.source, c.sizes) for c in chunks]

    def targets(self, chunks: Iterable[Chunk]) -> list[torch.Tensor]:
        pairs = ((c, self.moves[c.move].into) for c in chunks)
        return [self._targets[c.move].view(c.target, c.sizes, to and to[1].dims) for c, to in pairs]

    def slots(self, chunks: Iterable[Chunk], buffer: torch.Tensor) -> list[torch.Tensor]:
        """A view of each chunk in a message's bytes."""
        typed: dict[Any, tuple[torch.Tensor, int]] = {}
        views = []
        for chunk in chunks:
            move = self.moves[chunk.move]
            if (entry := typed.get(move.dtype)) is None:
                whole = buffer[: len(buffer) - len(buffer) % move.itemsize].view(move.dtype)
                entry = typed[move.dtype] = whole, int(whole.storage_offset())
            offset = entry[1] + chunk.offset // move.itemsize
            views.append(entry[0].as_strided(chunk.sizes, row_major_strides(chunk.sizes), offset))
        return views

    def copy(self, chunks: Sequence[Chunk]) -> None:
        if chunks:
            chunks = self._in_bulk(chunks, *self._sides)
            copy_all(self.targets(chunks), self.sources(chunks))

    def pack(self, message: Message, buffer: torch.Tensor) -> None:
        chunks = self._in_bulk(message.chunks, self._sides[0], buffer)
        copy_all(self.slots(chunks, buffer), self.sources(chunks))

    def unpack(self, message: Message, buffer: torch.Tensor) -> None:
        chunks = self._in_bulk(message.chunks, buffer, self._sides[1])
        copy_all(self.targets(chunks), self.slots(chunks, buffer))

    def _in_bulk(self, chunks: Sequence[Chunk], *ends: Side | torch.Tensor) -> Sequence[Chunk]:
        """Copies what can be copied by address, and returns the rest."""
        if len(chunks) < FEWEST_CHUNKS:
            return chunks
        source, target = (end if isinstance(end, Side) else None for end in ends)
        key = id(chunks), source and source.dtypes, target and target.dtypes
        if (batches := self._batches.get(key)) is None:
            batches = self._batches[key] = Batches(chunks, self.moves, source, target)
        return batches.rest if batches.copy(*ends) else chunks

    def reduce(
        self, message: Message, terms: Sequence[list[torch.Tensor]], reduction: tuple[str, int]
    ) -> None:
        """Combines the message's boxes from each contributor, in order."""
        for target, *column in zip(self.targets(message.chunks), *terms, strict=True):
            reduce_into(target, column, *reduction)

    def in_place(self, message: Message, sending: bool) -> torch.Tensor | None:
        """A message's only box in its local tensor, if it lies there just as it travels."""
        if len(message.chunks) > 1:
            return None
        (view,) = (self.sources if sending else self.targets)(message.chunks)
        if view.dtype != self.moves[message.chunks[0].move].dtype or not view.is_contiguous():
            return None
        return None if view.is_conj() or view.is_neg() else view


def _copyable(shards: Shards | None) -> Shards | None:
    if shards is None or shards.parts[0].dtype in ACCUMULATORS:
        return shards
    return shards._replace(parts=[as_bits(part) for part in shards.parts])


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if len(targets) > 1 and targets[0].is_cpu:
        torch_private.foreach_copy(targets, sources)
    else:  # the fused accelerator kernels don't know every dtype
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
