"""The two ways to gather a unit's parameters and to reduce their gradients.

`BucketMoves` is for NCCL, XCCL and units of one rank: one collective and two fused copies are the
fewest launches. `PlannedMoves` is for the host, and for accelerators with no backend: ranks copy
just the boxes that they lack, where possible straight from each other's memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch

from anyshard.comm.call import Call, Ranks
from anyshard.fsdp.buffer import UnitBuffer
from anyshard.fsdp.plan_entry import Gradients, PlanEntry
from anyshard.fsdp.policies import UnitOptions
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Flat, Partial, Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move import buckets
from anyshard.move.dtypes import make_move
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from anyshard.move.transports.c10d import Collectives
from anyshard.move.transports.peers import PeerTransports
from anyshard.runtime import devices
from anyshard.tensor.base import fit
from anyshard.tensor.reshard import single_move

_MOST_REDUCTIONS = 16  # that are kept for a unit; there is one for each set of used parameters


class UnitMoves(Protocol):
    """The interface of a way to move a unit's data. A plan chooses one, once."""

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        """Starts to fill `buffer` from the shards.

        `buffer.wait()` waits for the end. Collective.
        """

    def reduce(self, call: Call, used: tuple[int, ...], own: Gradients) -> Callable[[], Gradients]:
        """Starts on the mean gradient of each `used` entry, and empties `own`. Collective.

        The result waits for the reduction, and gives this rank's shards of the means.
        """


def collectives_of(call: Call, device: torch.device) -> Collectives | None:
    """NCCL or XCCL, if the ranks of `call` can use it for tensors on `device`. Collective."""
    if len(call.ranks) == 1:
        return None
    return PeerTransports.of(call).collectives(call, _accelerator(device))


def _accelerator(device: torch.device) -> torch.device | None:
    return device if devices.is_accelerator(device) else None


class _Reductions(dict[tuple[int, ...], Any]):
    """A cache of reductions, by the entries that they reduce."""

    def get_or_make(self, used: tuple[int, ...], make: Callable[[tuple[int, ...]], Any]) -> Any:
        if used not in self:
            if len(self) >= _MOST_REDUCTIONS:
                self.clear()
            self[used] = make(used)
        return self[used]


class BucketMoves:
    """One NCCL or XCCL collective for the whole unit, on the row layout of `move/rows.py`."""

    def __init__(
        self,
        entries: Sequence[PlanEntry],
        specs: Sequence[buckets.TensorSpec],
        options: UnitOptions,
        device: torch.device,
    ) -> None:
        self._entries, self._specs, self._device = entries, specs, device
        self._rank, self._divisor = options.mesh.get_rank(), options.divisor
        self._gather = buckets.BucketGather(specs, self._rank, device)
        self._reductions = _Reductions()
        self._connected: Collectives | None = None

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        backend, parts = collectives_of(call, self._device), [e.part() for e in self._entries]
        if backend is not None and backend is not self._connected:
            buckets.connect(call, backend, self._specs)
            self._connected = backend
        buffer.finish_gather = self._gather.start(call, backend, parts)

    def reduce(self, call: Call, used: tuple[int, ...], own: Gradients) -> Callable[[], Gradients]:
        reduction: buckets.BucketReduction = self._reductions.get_or_make(used, self._reduction)
        finish = reduction.start(call, collectives_of(call, self._device), own)
        own.clear()
        return finish

    def _reduction(self, used: tuple[int, ...]) -> buckets.BucketReduction:
        return buckets.BucketReduction(self._specs, used, self._rank, self._device, self._divisor)


class PlannedMoves:
    """The planner's schedules, through shared memory or Gloo."""

    def __init__(
        self, entries: Sequence[PlanEntry], options: UnitOptions, device: torch.device
    ) -> None:
        self._entries, self._device, self._accelerator = entries, device, _accelerator(device)
        self._mesh, self._divisor = options.mesh, options.divisor
        self._reductions = _Reductions()

    @cached_property
    def _gather(self) -> Program:
        whole = Sharding(self._mesh, [Replicate()] * self._mesh.ndim)
        return Program(
            [
                make_move(e.shape, e.sharding, whole, e.parameter.dtype, e.dtype)
                for e in self._entries
            ]
        )

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        sources = [entry.shards() for entry in self._entries]
        targets = [
            Shards([tensor], entry.unsharded_holding)
            for tensor, entry in zip(buffer.tensors, self._entries, strict=True)
        ]
        self._gather.run(call, sources, targets, device=self._accelerator)

    def reduce(self, call: Call, used: tuple[int, ...], own: Gradients) -> Callable[[], Gradients]:
        sources, targets = [], []
        for index in used:
            entry, term = self._entries[index], own.pop(index, None)
            if term is None:
                zero = torch.zeros((), dtype=entry.reduce_dtype, device=self._device)
                term = zero.expand(entry.shape)
            sources.append(Shards([term.to(entry.reduce_dtype)], entry.unsharded_holding))
            targets.append(Shards.empty(entry.holding, entry.parameter.dtype, self._device))
        program: Program = self._reductions.get_or_make(used, self._reduction)
        program.run(call, sources, targets, device=self._accelerator)
        parts = {index: target.parts[0] for index, target in zip(used, targets, strict=True)}
        if self._divisor is not None:
            for part in parts.values():
                part.div_(self._divisor)
        return lambda: parts

    def _reduction(self, used: tuple[int, ...]) -> Program:
        op = "avg" if self._divisor is None else "sum"
        terms = Sharding(self._mesh, [Partial(op)] * self._mesh.ndim)
        entries = [self._entries[index] for index in used]
        return Program(
            [
                make_move(e.shape, terms, e.sharding, e.reduce_dtype, e.parameter.dtype)
                for e in entries
            ]
        )


def _groups_of_neighbours(options: UnitOptions, count: int) -> tuple[Mesh, Ranks]:
    """The unit's ranks in rows of `count`, and this rank's row."""
    ranks = options.mesh.ranks
    mesh = Mesh([list(ranks[start : start + count]) for start in range(0, len(ranks), count)])
    return mesh, mesh.through(options.mesh.get_rank(), [1]).ranks


def connect_neighbours(call: Call, options: UnitOptions, device: torch.device, count: int) -> None:
    """Makes the communicator that a `PostForwardShard` will need in the backward. Collective."""
    if backend := collectives_of(call, device):
        backend.connect(call.channel, _groups_of_neighbours(options, count)[1])


class PostForwardShard:
    """What a rank keeps after forward under `reshard_after_forward=count`.

    It is one `count`th of the buffer, so that `count` neighbours can gather it among themselves.
    """

    def __init__(self, options: UnitOptions, buffer: UnitBuffer, count: int) -> None:
        mesh, self._neighbours = _groups_of_neighbours(options, count)
        self.count, self._device, shape = count, buffer.bytes.device, (len(buffer.bytes),)
        split, holding = fit(Sharding(mesh, [Replicate(), Flat()]), shape)
        unsharded, self._unsharded = fit(Sharding(mesh, [Replicate(), Replicate()]), shape)
        self._program = single_move(shape, split, unsharded, torch.uint8, torch.uint8)
        share = buffer.bytes.narrow(0, holding.start, holding.shapes[0][0])
        self._shards = Shards([share.clone()], holding)

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        """Collective among all ranks of the unit, though data moves only between neighbours."""
        whole, share = buffer.allocated(), self._shards.parts[0]
        if backend := collectives_of(call, self._device):
            ranks = self._neighbours
            buffer.finish_gather = buckets.gather_equal_shares(call, backend, ranks, whole, share)
        else:
            target = Shards([whole], self._unsharded)
            self._program.run(call, [self._shards], [target], device=_accelerator(self._device))
