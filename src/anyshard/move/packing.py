"""`Packer`: copies a schedule's chunks between local tensors and message buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from anyshard.geometry.layout import row_major_strides
from anyshard.move.bulk import AddressPlan, End, Side
from anyshard.move.dtypes import reduce_into
from anyshard.move.shards import Shards
from anyshard.planner.schedule import Chunk, Message, Move, second_leg
from anyshard.runtime import (
    memory,
    operator_private,
)

_MOST_FLAT_BYTES = 1 << 20  # of a message that is reduced as one tensor
_FUSED_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Packer:
    """This rank's sources and targets for some moves, with None where it holds no part of one."""

    def __init__(
        self,
        moves: Sequence[Move],
        sources: Sequence[Shards | None],
        targets: Sequence[Shards | None],
        plans: dict[Any, AddressPlan],
    ) -> None:
        """`plans` is a cache that the runs of one schedule share."""
        self.moves, self._given = moves, sources
        self._sides = Side(sources), Side(targets)
        self._sources: Sequence[Any] = self._sides[0].shards
        self._targets: Sequence[Any] = self._sides[1].shards
        self._plans = plans

    def second_leg(self) -> Packer:
        """The packer for a phase that moves reduced values from target to target."""
        return Packer(
            [second_leg(move) for move in self.moves], self._targets, self._targets, self._plans
        )

    def clear(self, move: int) -> None:
        if self._targets[move] is not None:
            for part in self._targets[move].parts:
                part.zero_()

    def mark_written(self) -> None:
        """Tells autograd about writes that PyTorch doesn't make."""
        self._sides[1].mark_written()

    def source(self, move: int) -> Shards:
        shards: Shards = self._sources[move]
        return shards

    def target(self, move: int) -> Shards:
        shards: Shards = self._targets[move]
        return shards

    def target_parts(self) -> list[torch.Tensor]:
        return [part for shards in self._targets if shards for part in shards.parts]

    def sources(self, chunks: Iterable[Chunk]) -> list[torch.Tensor]:
        return [self._sources[c.move].view(c.source, c.sizes) for c in chunks]

    def targets(self, chunks: Iterable[Chunk]) -> list[torch.Tensor]:
        pairs = ((c, self.moves[c.move].into) for c in chunks)
        return [self._targets[c.move].view(c.target, c.sizes, to and to[1].dims) for c, to in pairs]

    def slots(
        self, chunks: Iterable[Chunk], buffer: torch.Tensor | bytearray
    ) -> list[torch.Tensor]:
        """A view of each chunk in a message's bytes."""
        if isinstance(buffer, bytearray):
            buffer = torch.frombuffer(buffer, dtype=torch.uint8)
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
        if chunks and (rest := self._by_address(chunks, *self._sides)):
            copy_all(self.targets(rest), self.sources(rest))

    def pack(self, message: Message, buffer: torch.Tensor | bytearray, start: int = 0) -> None:
        """Copies the message's boxes into `buffer`, from its byte `start` on."""
        address = memory.host_address(buffer)
        if rest := self._by_address(message.chunks, self._sides[0], address and address + start):
            copy_all(self.slots(rest, buffer[start:] if start else buffer), self.sources(rest))

    def unpack(self, message: Message, buffer: torch.Tensor | bytearray, start: int = 0) -> None:
        address = memory.host_address(buffer)
        if rest := self._by_address(message.chunks, address and address + start, self._sides[1]):
            copy_all(self.targets(rest), self.slots(rest, buffer[start:] if start else buffer))

    def pack_targets(self, message: Message, buffer: torch.Tensor) -> None:
        """Packs the present contents of the targets that a message would overwrite."""
        copy_all(self.slots(message.chunks, buffer), self.targets(message.chunks))

    def reading(self, others: Mapping[int, Shards]) -> Packer:
        """A packer with other sources, each given by the `id` of the one that it stands for."""
        sources = [others.get(id(shards)) for shards in self._given]
        return Packer(self.moves, sources, self._targets, self._plans)

    def _by_address(self, chunks: Sequence[Chunk], source: End, target: End) -> Sequence[Chunk]:
        """Copies what can be copied by address, and returns the rest."""
        key = id(chunks), getattr(source, "key", None), getattr(target, "key", None)
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = AddressPlan(chunks, self.moves, source, target)
        return plan.copy(source, target)

    def reduce(
        self, message: Message, terms: Sequence[list[torch.Tensor]], reduction: tuple[str, int]
    ) -> None:
        """Combines the message's boxes from each contributor, in order."""
        for target, *column in zip(self.targets(message.chunks), *terms, strict=True):
            reduce_into(target, column, *reduction)

    def reduce_packed(
        self,
        message: Message,
        terms: Sequence[torch.Tensor | bytearray | None],
        reduction: tuple[str, int],
    ) -> None:
        """As `reduce`, from each contributor's packed message. None stands for this rank."""
        chunks, dtype = message.chunks, self.moves[message.chunks[0].move].dtype
        is_fine_grained = len(chunks) > 2 and message.nbytes <= _MOST_FLAT_BYTES
        if not (is_fine_grained and self._lands_on_host_as(chunks, dtype)):
            views = [self.sources(chunks) if t is None else self.slots(chunks, t) for t in terms]
            return self.reduce(message, views, reduction)
        # One operator on whole messages costs less than one on each box, despite two more copies.
        own, total = torch.empty((2, message.nbytes), dtype=torch.uint8, device="cpu").unbind()
        flat = []
        for term in terms:
            if term is None:
                self.pack(message, term := own)
            elif isinstance(term, bytearray):
                term = torch.frombuffer(term, dtype=torch.uint8)
            flat.append(term.view(dtype))
        reduce_into(total.view(dtype), flat, *reduction)
        self.unpack(message, total)

    def _lands_on_host_as(self, chunks: Sequence[Chunk], dtype: torch.dtype) -> bool:
        """Whether all the chunks travel in `dtype`, into plain host memory of that dtype."""
        moves, targets = self.moves, self._sides[1]
        for chunk in chunks:
            index = chunk.move
            if not (
                targets.addresses[index] and moves[index].dtype == targets.dtypes[index] == dtype
            ):
                return False
        return True

    def in_place(self, message: Message, sending: bool) -> torch.Tensor | None:
        """A message's only box in its local tensor, if it lies there just as it travels."""
        if len(message.chunks) > 1:
            return None
        (view,) = (self.sources if sending else self.targets)(message.chunks)
        if view.dtype != self.moves[message.chunks[0].move].dtype or not view.is_contiguous():
            return None
        return None if view.is_conj() or view.is_neg() else view


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies each source to its target.

    On an accelerator, one kernel serves each pair of dtypes.
    """
    if len(targets) > 1 and targets[0].is_cpu and not _any_has_lazy_bits(targets):
        operator_private.foreach_copy(list(targets), list(sources))
        return
    fused: dict[Any, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if _can_be_fused(target, source):
            some_targets, some_sources = fused.setdefault((target.dtype, source.dtype), ([], []))
            some_targets.append(target)
            some_sources.append(source)
        else:
            _copy_one(target, source)
    for some_targets, some_sources in fused.values():
        operator_private.foreach_copy(some_targets, some_sources)


def _any_has_lazy_bits(tensors: Sequence[torch.Tensor]) -> bool:
    return any(map(torch.Tensor.is_conj, tensors)) or any(map(torch.Tensor.is_neg, tensors))


def _can_be_fused(target: torch.Tensor, source: torch.Tensor) -> bool:
    if target.is_cpu or target.device != source.device or target.is_neg() or source.is_neg():
        return False
    # One strided view would put all of the list on PyTorch's slow path.
    is_dense = target.is_contiguous() and source.is_contiguous()
    return is_dense and target.dtype in _FUSED_DTYPES and source.dtype in _FUSED_DTYPES


def _copy_one(target: torch.Tensor, source: torch.Tensor) -> None:
    is_plain = memory.is_plain_memory(target) and memory.is_plain_memory(source)
    is_bytes = is_plain and target.dtype == source.dtype
    if is_bytes and memory.move_bytes(target.data_ptr(), source.data_ptr(), target.nbytes):
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(source)
