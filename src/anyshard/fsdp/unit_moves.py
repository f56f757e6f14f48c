"""`UnitMover`, and its two ways to gather a unit's parameters and to reduce their gradients.

`BucketMoves` is for NCCL, XCCL and units of one rank: one collective and two fused copies are the
fewest launches. `PlannedMoves` is for the host, and for accelerators with no backend: ranks copy
just the boxes that they lack, where possible straight from each other's memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch

from anyshard.comm.call import Call, Ranks
from anyshard.fsdp.buffer import BufferLayout, UnitBuffer
from anyshard.fsdp.plan_entry import Gradients, MovedTensor
from anyshard.fsdp.policies import UnitOptions
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Flat, Partial, Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move import buckets
from anyshard.move.dtypes import make_move
from anyshard.move.program import Program
from anyshard.move.rows import summed_as
from anyshard.move.shards import Shards
from anyshard.move.transports.c10d import Collectives
from anyshard.move.transports.peers import PeerTransports
from anyshard.runtime import devices
from anyshard.tensor.base import fit
from anyshard.tensor.reshard import single_move

_MOST_REDUCTIONS = 16  # that are kept for a unit; there is one for each set of used parameters


class UnitMover:
    """Gathers and reduces a unit's tensors. It chooses a way at its first call."""

    def __init__(
        self, tensors: Sequence[MovedTensor], options: UnitOptions, device: torch.device
    ) -> None:
        self._tensors, self._options, self._device = tensors, options, device
        self._moves: BucketMoves | PlannedMoves | None = None

    @cached_property
    def _specs(self) -> list[buckets.TensorSpec]:
        rank = self._options.mesh.get_rank()
        return [_spec_of(tensor, rank) for tensor in self._tensors]

    @cached_property
    def layout(self) -> BufferLayout:
        return BufferLayout.of(self._specs, self._options.mesh.shape[-1])

    def _moves_for(self, call: Call) -> BucketMoves | PlannedMoves:
        if self._moves is None:
            if len(call.ranks) == 1 or collectives_of(call, self._device) is not None:
                self._moves = BucketMoves(self._specs, self._options, self._device)
            else:
                self._moves = PlannedMoves(self._tensors, self._options, self._device)
        return self._moves

    def gather(self, call: Call, parts: Sequence[torch.Tensor], buffer: UnitBuffer) -> None:
        """Starts to fill `buffer` from the ranks' `parts`. Collective.

        `buffer.wait()` waits for the end.
        """
        self._moves_for(call).gather(call, parts, buffer)

    def reduce(self, call: Call, used: tuple[int, ...], own: Gradients) -> Callable[[], Gradients]:
        """Starts on the mean gradient of each `used` tensor, and empties `own`. Collective.

        The result waits for the reduction, and gives this rank's shards of the means.
        """
        moves, hook = self._moves_for(call), self._options.all_reduce_hook
        if hook is None:
            return moves.reduce(call, used, own)
        if isinstance(moves, BucketMoves) and len(call.ranks) > 1 and _accelerator(self._device):
            return moves.reduce(call, used, own, hook)  # on a side stream
        # Not now, perhaps on a background thread: it must keep its order with the program's calls.
        finish = moves.reduce(call, used, own)
        return lambda: self._through_hook(hook, finish())

    def _through_hook(self, hook: buckets.ReductionHook, parts: Gradients) -> Gradients:
        """Gives `hook` the gradients as one flat tensor for each dtype, to change in place."""
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for index, part in parts.items():
            by_dtype.setdefault(self._tensors[index].reduce_dtype, []).append(part)
        for dtype, some in by_dtype.items():
            flat = torch.cat([part.reshape(-1) for part in some]).to(dtype)
            hook(flat)
            for part, new in zip(some, flat.split([part.numel() for part in some]), strict=True):
                part.copy_(new.view_as(part))
        return parts

    def scatter(self, call: Call, used: tuple[int, ...], own: Gradients) -> Callable[[], Gradients]:
        """As `reduce`, but it gives sums, over only the ranks that split each tensor."""
        return self._moves_for(call).scatter(call, used, own)


@lru_cache(maxsize=1024)
def _spec_of(tensor: MovedTensor, rank: int) -> buckets.TensorSpec:
    return buckets.TensorSpec(
        shape=tensor.shape,
        local_shape=fit(tensor.sharding, tensor.shape)[1].shapes[0],
        shard_dtype=tensor.shard_dtype,
        dtype=tensor.dtype,
        reduce_dtype=tensor.reduce_dtype,
        columns=buckets.columns_of(tensor.shape, tensor.sharding, rank),
    )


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
        self, specs: Sequence[buckets.TensorSpec], options: UnitOptions, device: torch.device
    ) -> None:
        self._specs, self._device = specs, device
        self._rank, self._divisor = options.mesh.get_rank(), options.divisor
        self._gather = buckets.BucketGather(specs, self._rank, device)
        self._reductions, self._scatters = _Reductions(), _Reductions()
        self._connected: Collectives | None = None

    def gather(self, call: Call, parts: Sequence[torch.Tensor], buffer: UnitBuffer) -> None:
        backend = collectives_of(call, self._device)
        if backend is not None and backend is not self._connected:
            buckets.connect(call, backend, self._specs)
            self._connected = backend
        buffer.finish_gather = self._gather.start(call, backend, parts)

    def reduce(
        self,
        call: Call,
        used: tuple[int, ...],
        own: Gradients,
        hook: buckets.ReductionHook | None = None,
    ) -> Callable[[], Gradients]:
        reduction: buckets.BucketReduction = self._reductions.get_or_make(used, self._reduction)
        finish = reduction.start(call, collectives_of(call, self._device), own, hook)
        own.clear()
        return finish

    def scatter(self, call: Call, used: tuple[int, ...], own: Gradients) -> Callable[[], Gradients]:
        reduction: buckets.BucketReduction = self._scatters.get_or_make(used, self._scatter)
        finish = reduction.start(call, collectives_of(call, self._device), own)
        own.clear()
        return finish

    def _reduction(self, used: tuple[int, ...]) -> buckets.BucketReduction:
        return buckets.BucketReduction(self._specs, used, self._rank, self._device, self._divisor)

    def _scatter(self, used: tuple[int, ...]) -> buckets.BucketReduction:
        specs = [
            spec._replace(
                shard_dtype=summed_as(spec.reduce_dtype),
                columns=spec.columns._replace(replicas=(self._rank,)),
            )
            for spec in self._specs
        ]
        return buckets.BucketReduction(specs, used, self._rank, self._device, divisor=1)


class PlannedMoves:
    """The planner's schedules, through shared memory or Gloo."""

    def __init__(
        self, tensors: Sequence[MovedTensor], options: UnitOptions, device: torch.device
    ) -> None:
        self._tensors, self._device, self._accelerator = tensors, device, _accelerator(device)
        self._mesh, self._divisor = options.mesh, options.divisor
        whole = Sharding(self._mesh, [Replicate()] * self._mesh.ndim)
        self._holdings = [fit(t.sharding, t.shape)[1] for t in tensors]
        self._whole_holdings = [fit(whole, t.shape)[1] for t in tensors]
        self._gather = Program(
            [make_move(t.shape, t.sharding, whole, t.shard_dtype, t.dtype) for t in tensors]
        )
        self._reductions, self._scatters = _Reductions(), _Reductions()

    def gather(self, call: Call, parts: Sequence[torch.Tensor], buffer: UnitBuffer) -> None:
        sources = [Shards([p], holding) for p, holding in zip(parts, self._holdings, strict=True)]
        targets = [
            Shards([tensor], holding)
            for tensor, holding in zip(buffer.tensors, self._whole_holdings, strict=True)
        ]
        self._gather.run(call, sources, targets, device=self._accelerator, may_be_small=True)

    def reduce(self, call: Call, used: tuple[int, ...], own: Gradients) -> Callable[[], Gradients]:
        dtypes = [self._tensors[index].shard_dtype for index in used]
        program = self._reductions.get_or_make(used, self._reduction)
        parts = self._sum(call, program, used, own, dtypes)
        if self._divisor is not None:
            for part in parts.values():
                part.div_(self._divisor)
        return lambda: parts

    def scatter(self, call: Call, used: tuple[int, ...], own: Gradients) -> Callable[[], Gradients]:
        dtypes = [summed_as(self._tensors[index].reduce_dtype) for index in used]
        parts = self._sum(call, self._scatters.get_or_make(used, self._scatter), used, own, dtypes)
        return lambda: parts

    def _sum(
        self,
        call: Call,
        program: Program,
        used: tuple[int, ...],
        own: Gradients,
        dtypes: Sequence[torch.dtype],
    ) -> Gradients:
        sources, targets = [], []
        for index, dtype in zip(used, dtypes, strict=True):
            tensor, term = self._tensors[index], own.pop(index, None)
            if term is None:
                zero = torch.zeros((), dtype=tensor.reduce_dtype, device=self._device)
                term = zero.expand(tensor.shape)
            elif term.dtype != tensor.reduce_dtype:
                term = term.to(tensor.reduce_dtype)
            sources.append(Shards([term], self._whole_holdings[index]))
            targets.append(Shards.empty(self._holdings[index], dtype, self._device))
        program.run(call, sources, targets, device=self._accelerator, may_be_small=True)
        return {index: target.parts[0] for index, target in zip(used, targets, strict=True)}

    def _reduction(self, used: tuple[int, ...]) -> Program:
        op = "avg" if self._divisor is None else "sum"
        terms = Sharding(self._mesh, [Partial(op)] * self._mesh.ndim)
        tensors = [self._tensors[index] for index in used]
        return Program(
            [make_move(t.shape, terms, t.sharding, t.reduce_dtype, t.shard_dtype) for t in tensors]
        )

    def _scatter(self, used: tuple[int, ...]) -> Program:
        terms, moves = Sharding(self._mesh, [Partial()] * self._mesh.ndim), []
        for tensor in (self._tensors[index] for index in used):
            placements = [Partial() if p.is_replicate() else p for p in tensor.sharding.placements]
            sums, dtype = tensor.sharding.with_placements(placements), tensor.reduce_dtype
            moves.append(make_move(tensor.shape, terms, sums, dtype, summed_as(dtype)))
        return Program(moves)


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
        self._shards, self._extended = Shards([share.clone()], holding), buffer.extended

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        """Collective among all ranks of the unit, though data moves only between neighbours."""
        if self._extended is not None:
            buffer.extend(self._extended)
        whole, share = buffer.allocated(), self._shards.parts[0]
        if backend := collectives_of(call, self._device):
            ranks = self._neighbours
            buffer.finish_gather = buckets.gather_equal_shares(call, backend, ranks, whole, share)
        else:
            target = Shards([whole], self._unsharded)
            self._program.run(call, [self._shards], [target], device=_accelerator(self._device))
