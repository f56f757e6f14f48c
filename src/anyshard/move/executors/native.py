"""Runs moves as the collectives of NCCL or XCCL, on the current stream.

Each rank's message in a round is padded to the round's largest, so shards need not be even.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from anyshard.comm.call import Ranks
from anyshard.geometry.box import Box
from anyshard.geometry.partition import partition
from anyshard.geometry.placements import Flat, Shard
from anyshard.move.executors.base import Run, Setting
from anyshard.move.fused import Fused
from anyshard.move.packing import Packer, copy_all
from anyshard.move.rows import Rows, divide, launch_sum, summed_as
from anyshard.move.transports.c10d import Collectives, Operation
from anyshard.planner.batches import batches
from anyshard.planner.routes import Router
from anyshard.planner.schedule import Move, Round, SchedulePhase, aligned, lay_out

_REDUCIBLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_LARGE_BOX = 1 << 20  # bytes


def accepts(phase: SchedulePhase, setting: Setting) -> bool:
    if phase.kind == "reduce_scatter":  # the backend's max and min may drop a NaN
        is_sum = phase.reduction[0] == "sum" and setting.moves[phase.moves[0]].dtype in _REDUCIBLE
        return setting.runs_collectives and is_sum
    if phase.kind == "exchange":  # large boxes are better staged, which can send them in place
        sizes = [m.nbytes / len(m.chunks) for s in phase.rounds for m in (*s.sends, *s.receives)]
        return setting.runs_collectives and sum(sizes) < _LARGE_BOX * len(sizes)
    return setting.runs_collectives and phase.kind != "reduce"


def _backend(run: Run) -> Collectives:
    assert isinstance(run.backend, Collectives)
    return run.backend


class _BufferedRound(NamedTuple):
    """A round, with its messages' places in a buffer of `size` bytes."""

    size: int
    pack: Fused
    unpack: Fused
    operations: Sequence[tuple[bool, int, int, int]] = ()  # is a send, peer, start and stop


class Native:
    """Each round of a phase is one all-gather, reduce-scatter, or batch of sends and receives."""

    def __init__(self, phase: SchedulePhase, setting: Setting) -> None:
        self._phase, self._rank = phase, setting.rank
        self._row = {rank: index for index, rank in enumerate(phase.ranks)}
        moves = [setting.moves[index] for index in phase.moves]
        self._itemsize = moves[0].itemsize
        self._summed_as = summed_as(moves[0].dtype, any(move.cast for move in moves))
        lay, self._launch = {
            "all_gather": (self._lay_out_rows, self._all_gather),
            "reduce_scatter": (self._lay_out_rows, self._reduce_scatter),
        }.get(phase.kind, (self._lay_out_messages, self._exchange))
        self._steps = list(map(lay, phase.rounds))
        self._received = sum(
            m.nbytes * (len(m.peers) - (self._rank in m.peers))
            for step in phase.rounds
            for m in step.receives
        )

    def run(self, run: Run, packer: Packer) -> None:
        packer.copy(self._phase.copies)
        for planned, step in zip(self._phase.rounds, self._steps, strict=True):
            packer.copy(planned.copies)
            self._launch(run, packer, step)
        run.received[_backend(run).name] += self._received

    def _lay_out_rows(self, step: Round) -> _BufferedRound:
        size = aligned(max(message.nbytes for message in (*step.sends, *step.receives)))
        start = {rank: row * size for rank, row in self._row.items()}
        if self._phase.kind == "all_gather":
            packed = [(message, start[self._rank]) for message in step.sends]
            landed = [(message, start[message.peers[0]]) for message in step.receives]
        else:
            landed = [(message, start[self._rank]) for message in step.receives]
            packed = [(m, start[peer]) for m in step.sends for peer in m.peers] + landed
        return _BufferedRound(size * len(start), Fused(packed, True), Fused(landed, False))

    def _lay_out_messages(self, step: Round) -> _BufferedRound:
        messages = [*step.receives, *sorted(step.sends, key=lambda message: message.peers)]
        starts, size = lay_out(message.nbytes for message in messages)
        placed, count = list(zip(messages, starts, strict=True)), len(step.receives)
        operations = [
            (index >= count, peer, start, start + message.nbytes)
            for index, (message, start) in enumerate(placed)
            for peer in message.peers
        ]
        return _BufferedRound(
            size, Fused(placed[count:], True), Fused(placed[:count], False), operations
        )

    def _new_rows(self, run: Run, step: _BufferedRound, dtype: torch.dtype, itemsize: int) -> Rows:
        ranks = self._phase.ranks
        width = step.size // len(ranks) // itemsize
        return Rows(ranks, self._rank, width, dtype, _backend(run).device)

    def _all_gather(self, run: Run, packer: Packer, step: _BufferedRound) -> None:
        rows = self._new_rows(run, step, torch.uint8, 1)
        step.pack.run(packer, rows.flat)
        rows.all_gather(_backend(run), run.call.channel)
        step.unpack.run(packer, rows.flat)

    def _reduce_scatter(self, run: Run, packer: Packer, step: _BufferedRound) -> None:
        rows = self._new_rows(run, step, self._summed_as, self._itemsize)
        rows.data.zero_()  # for its padding
        step.pack.run(packer, rows.flat)
        total, divisor = rows.own, self._phase.reduction[1]
        scattered = rows.ranks, rows.flat
        divide(total, launch_sum(_backend(run), run.call.channel, total, divisor, scattered))
        step.unpack.run(packer, rows.flat)

    def _exchange(self, run: Run, packer: Packer, step: _BufferedRound) -> None:
        backend, channel = _backend(run), run.call.channel
        buffer = torch.empty(step.size, dtype=torch.uint8, device=backend.device)
        step.pack.run(packer, buffer)
        operations = [Operation(way, peer, buffer[a:b]) for way, peer, a, b in step.operations]
        backend.finish(
            channel, backend.launch(channel, operations), [each.peer for each in operations]
        )
        step.unpack.run(packer, buffer)


class AllReduces:
    """The moves that only sum terms onto replicas. They need no schedule, and share buffers."""

    def __init__(self, moves: Sequence[Move], rank: int, nbytes: int) -> None:
        self.moves: set[int] = set()
        pieces: dict[tuple[Ranks, torch.dtype, int], list[tuple[int, Box]]] = {}
        for index, move in enumerate(moves):
            if (router := _as_all_reduce(move)) is not None:
                self.moves.add(index)
                if rank in (mesh := router.src.mesh):
                    ranks = mesh.through(rank, router.summed).ranks
                    dtype = summed_as(move.dtype, move.cast)
                    whole = Box.whole(router.src.holding(rank).shapes[0])
                    cuts = whole.cut(max(nbytes // dtype.itemsize, 1)) if whole.numel else ()
                    key = ranks, dtype, router.reduction[1]
                    pieces.setdefault(key, []).extend((index, box) for box in cuts)
        self._batches = [
            (*key, batch)
            for key, listed in pieces.items()
            for batch in batches(listed, lambda each: each[1].numel, nbytes // key[1].itemsize)
            if batch
        ]
        # A ring sends and receives all but a rank's own share, twice.
        self.nbytes = sum(
            2 * box.numel * dtype.itemsize * (len(ranks) - 1) // len(ranks)
            for ranks, dtype, _, batch in self._batches
            for _, box in batch
        )

    def run(self, run: Run, packer: Packer) -> None:
        backend = _backend(run)
        for ranks, dtype, divisor, batch in self._batches:
            sizes = [math.prod(box.sizes) for _, box in batch]
            buffer = torch.empty(sum(sizes), dtype=dtype, device=backend.device)
            slots = [s.view(b.sizes) for s, (_, b) in zip(buffer.split(sizes), batch, strict=True)]
            copy_all(slots, [packer.source(move).parts[0][box.slices] for move, box in batch])
            divide(buffer, launch_sum(backend, run.call.channel, buffer, divisor, replicas=ranks))
            copy_all([packer.target(move).parts[0][box.slices] for move, box in batch], slots)
        run.received[backend.name] += self.nbytes


class InPlace(NamedTuple):
    """A move that is one collective on the tensors themselves, if they are contiguous."""

    kind: str
    ranks: Ranks
    divisor: int
    nbytes: int  # sent, and received

    @staticmethod
    def of(move: Move, rank: int) -> InPlace | None:
        """The single collective that does this move, or None on every rank if there is none."""
        ends = partition(move.src, move.shape), partition(move.dst, move.shape)
        router = Router(*ends, move.cast)
        if move.cast or move.into or not router.crossed or rank not in (mesh := ends[0].mesh):
            return None
        if any(ends[0].placements[axis] != ends[1].placements[axis] for axis in router.pinned):
            return None
        is_sum = router.reduction[0] == "sum" and move.dtype in _REDUCIBLE
        is_sum &= summed_as(move.dtype) == move.dtype
        ranks, (axis, *more) = mesh.through(rank, router.crossed).ranks, router.crossed
        split = ends[not router.is_all_gather].placements
        cuts = [a for a, p in enumerate(split) if isinstance(p, Flat) or p.is_shard(0)]
        is_even = not more and cuts == [axis] and split[axis] == Shard(0)
        is_even = is_even and move.shape[0] % len(ranks) == 0
        if router.is_all_reduce and is_sum:
            kind = "all_reduce"
        elif is_even and (router.is_all_gather or (router.is_reduce_scatter and is_sum)):
            kind = "all_gather" if router.is_all_gather else "reduce_scatter"
        else:
            return None
        whole = math.prod(ends[router.is_all_gather].holding(rank).shapes[0]) * move.itemsize
        nbytes = whole * (1 + (kind == "all_reduce")) * (len(ranks) - 1) // len(ranks)
        return InPlace(kind, ranks, router.reduction[1], nbytes)

    def run(self, run: Run, packer: Packer) -> None:
        backend, channel = _backend(run), run.call.channel
        ends = packer.source(0).parts[0], packer.target(0).parts[0]
        source, target = (end.as_strided((end.numel(),), (1,)) for end in ends)
        if not source.numel():
            return
        if self.kind == "all_gather":
            backend.all_gather(
                channel, self.ranks, target.view(torch.uint8), source.view(torch.uint8)
            )
        elif self.kind == "reduce_scatter":
            divide(target, launch_sum(backend, channel, target, self.divisor, (self.ranks, source)))
        else:
            target.copy_(source)
            divide(target, launch_sum(backend, channel, target, self.divisor, replicas=self.ranks))
        run.received[backend.name] += self.nbytes


def _as_all_reduce(move: Move) -> Router | None:
    if not move.src.is_partial or move.into or move.dtype not in _REDUCIBLE:
        return None
    router = Router(partition(move.src, move.shape), partition(move.dst, move.shape), move.cast)
    return router if router.is_all_reduce and router.reduction[0] == "sum" else None
