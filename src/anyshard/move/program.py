"""`Program`: moves that the ranks have agreed on, compiled once and run again and again."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch

from anyshard.comm.call import Call
from anyshard.errors import AnyshardError
from anyshard.move.bulk import AddressPlan
from anyshard.move.executors import compile_phase, delta, small
from anyshard.move.executors.base import Run, Runner, Setting
from anyshard.move.executors.direct import CUDA_IPC
from anyshard.move.executors.native import AllReduces, InPlace
from anyshard.move.executors.small import SmallExchange
from anyshard.move.packing import Packer
from anyshard.move.shards import Shards
from anyshard.move.transports.base import Staging
from anyshard.move.transports.board import Board
from anyshard.move.transports.c10d import Collectives
from anyshard.move.transports.peers import PeerTransports
from anyshard.planner.schedule import (
    DEFAULT_BUFFER_BYTES,
    DEVICE_MESSAGE_BYTES,
    HOST_MESSAGE_BYTES,
    Move,
    SchedulePhase,
    schedule,
)
from anyshard.runtime import (
    devices,
    operator_private,
)
from anyshard.runtime.profiling import profiler_range

log = logging.getLogger("anyshard")

PARTLY_WRITTEN = "The targets may be partly written"

_MOST_COMPILED = 4  # for different caps and groups


class _Bytes(NamedTuple):
    bytes_sent: int
    bytes_received: int


class Traffic(_Bytes):
    """The bytes that this rank sent to, and received from, other ranks.

    `received_by` has the bytes that it received in each way, such as "mapped memory" or "nccl".
    """

    received_by: Mapping[str, int] = {}

    @staticmethod
    def total(parts: Sequence[Traffic]) -> Traffic:
        if len(parts) == 1:
            return parts[0]
        total = Traffic(sum(part[0] for part in parts), sum(part[1] for part in parts))
        total.received_by = dict(sum((Counter(part.received_by) for part in parts), Counter()))
        return total


class _Compiled(NamedTuple):
    zeroed: list[int]
    phases: list[tuple[Runner, SchedulePhase | None]]
    traffic: _Bytes
    plans: dict[Any, AddressPlan]
    may_send: bool  # from some rank to another, rather than only run collectives. Equal on all
    small: SmallExchange | None = None  # which then runs in place of the phases


class Program:
    """A list of moves. The first run compiles them into executors, which later runs reuse."""

    def __init__(self, moves: Sequence[Move]) -> None:
        self.moves = moves
        self._compiled: dict[tuple[int, int, bool, bool, bool], _Compiled] = {}

    def run(
        self,
        call: Call,
        sources: Sequence[Shards | None],
        targets: Sequence[Shards | None],
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        device: torch.device | None = None,
        is_dense: bool = False,
        deltas: delta.Deltas | None = None,
        may_be_small: bool = False,
    ) -> Traffic:
        """Moves `sources` into `targets`, which must not overlap them. Collective.

        The ranks must have agreed, in `call`, on the moves, the cap, and whether they all pass an
        accelerator as `device`, through which to send. With `is_dense`, they have also agreed that
        there is one move, whose tensors are contiguous and on that device. With `deltas`, which
        all pass or none, and which go with no `device`, only what the targets lack is sent. With
        `may_be_small`, on which they agree too, few bytes take the way of `executors/small.py`.
        """
        transports, spares = PeerTransports.of(call), call.group.shared.spares
        call.is_moving = True
        backend = None if deltas is not None else transports.collectives(call, device)
        may_be_small &= deltas is None and device is None
        compiled = self._compile(
            call, transports, max_buffer_bytes, backend, is_dense, may_be_small
        )
        if compiled.small is not None:
            return self._run_small(call, transports, compiled, sources, targets)
        try:
            staging = spares.pop()
        except IndexError:
            staging = Staging()
        watched: AbstractContextManager[Any] = nullcontext()
        if backend is not None:
            if compiled.may_send:
                backend.connect(call.channel)
            # The host reads host memory at once, and another job can't be told of a failure later.
            is_awaited = call.group.is_independent or any(s.parts[0].is_cpu for s in targets if s)
            watched = backend.launching(call.channel, is_awaited)
        run = Run(call, transports, backend or transports.gloo, staging, Counter(), Counter())
        packer = Packer(self.moves, sources, targets, compiled.plans)
        try:
            with (
                profiler_range(call.label),
                operator_private.inference_mode(True),
                watched,
            ):
                for move in compiled.zeroed:
                    packer.clear(move)
                for runner, phase in compiled.phases:
                    if deltas is not None and phase is not None and delta.accepts(phase):
                        delta.run(phase, run, packer, deltas)
                    else:
                        runner(run, packer.second_leg() if phase and phase.second_leg else packer)
            if any(compiled.traffic):
                call.channel.flush()
        except AnyshardError as error:
            error.args = (f"{error}. {PARTLY_WRITTEN}",)
            raise
        spares.append(staging)  # not after a failure, when a peer may still be using it
        call.is_moving = False
        traffic = Traffic(*compiled.traffic)
        if run.spared:
            traffic = Traffic(traffic[0] - run.spared["sent"], traffic[1] - run.spared["received"])
        log_move(call, *traffic, run.received)
        if device is not None and backend is None and run.received.keys() - {CUDA_IPC}:
            _warn_of_host_memory(transports.fallback_reason or "")
        traffic.received_by = {way: count for way, count in run.received.items() if count}
        return traffic

    def _run_small(
        self,
        call: Call,
        transports: PeerTransports,
        compiled: _Compiled,
        sources: Sequence[Shards | None],
        targets: Sequence[Shards | None],
    ) -> Traffic:
        assert compiled.small is not None
        packer = Packer(self.moves, sources, targets, compiled.plans)
        with profiler_range(call.label), operator_private.inference_mode(True):
            compiled.small.run(call, transports.board, packer)
        call.channel.flush()
        call.is_moving = False
        return _small_traffic(call, compiled)

    def post_early(
        self, call: Call, source: Shards, target: Shards, cap: int
    ) -> Callable[[], Traffic] | None:
        """Before the vote on one move of host memory: posts it, if it is small and has run before.

        If the vote shows that every rank has, they call the result in place of `run`.
        """
        transports = PeerTransports.of(call)
        compiled = self._compiled.get((transports.serial, cap, False, False, True))
        if compiled is None or (exchange := compiled.small) is None:
            return None
        if not exchange.can_post_early(board := transports.board):
            return None
        packer = Packer(self.moves, [source], [target], compiled.plans)
        with operator_private.inference_mode(True):
            exchange.post_early(board, packer)

        def finish() -> Traffic:
            with profiler_range(call.label), operator_private.inference_mode(True):
                exchange.finish(board, packer)
            return _small_traffic(call, compiled)

        return finish

    def _compile(
        self,
        call: Call,
        transports: PeerTransports,
        cap: int,
        backend: Collectives | None,
        is_dense: bool,
        may_be_small: bool,
    ) -> _Compiled:
        """Chooses the executors. It needs no vote, so ranks may compile in different runs."""
        key = transports.serial, cap, bool(backend), is_dense, may_be_small
        if (compiled := self._compiled.get(key)) is None:
            if len(self._compiled) >= _MOST_COMPILED:
                self._compiled.clear()
            if backend and is_dense and (only := InPlace.of(self.moves[0], call.rank)):
                traffic = _Bytes(only.nbytes, only.nbytes)
                compiled = _Compiled([], [(only.run, None)], traffic, {}, may_send=False)
            elif may_be_small and not backend and small.accepts(self.moves, call, cap):
                compiled = self._small(call)
            else:
                compiled = self._scheduled(call, transports, cap, backend)
            self._compiled[key] = compiled
        return compiled

    def _small(self, call: Call) -> _Compiled:
        plan = schedule(self.moves, call.rank, small.NO_LIMIT, small.NO_LIMIT)
        exchange = SmallExchange(plan, [rank for rank in call.ranks if rank != call.rank])
        traffic = _Bytes(*(sum(each.values()) for each in plan.traffic()))
        return _Compiled([], [], traffic, {}, may_send=True, small=exchange)

    def _scheduled(
        self, call: Call, transports: PeerTransports, cap: int, backend: Collectives | None
    ) -> _Compiled:
        size = HOST_MESSAGE_BYTES if backend is None else DEVICE_MESSAGE_BYTES
        is_native = bool(backend and backend.runs_collectives)
        sums = AllReduces(self.moves if is_native else (), call.rank, cap // 2)
        plan = schedule(self.moves, call.rank, cap, size, is_native, sums.moves)
        sent, received = plan.traffic()
        partners = frozenset(sent.keys() | received.keys())
        if backend is None:
            transports.connect_to(call, partners)
        same_host = partners.intersection(() if backend else transports.same_host)
        setting = Setting(
            call.rank, self.moves, same_host, same_host.intersection(transports.direct), is_native
        )
        phases: list[tuple[Runner, SchedulePhase | None]] = [
            (compile_phase(phase, setting), phase) for phase in plan.phases
        ]
        phases += [(sums.run, None)] if sums.moves else []
        traffic = _Bytes(*(sum(each.values()) + sums.nbytes for each in (sent, received)))
        return _Compiled(plan.zeroed, phases, traffic, {}, len(sums.moves) < len(self.moves))


def _small_traffic(call: Call, compiled: _Compiled) -> Traffic:
    traffic = Traffic(*compiled.traffic)
    if traffic.bytes_received:
        traffic.received_by = {Board.name: traffic.bytes_received}
    log_move(call, *traffic, [Board.name] if any(traffic) else [])
    return traffic


def log_move(call: Call, sent: int, received: int, ways: Iterable[str]) -> None:
    text = "rank %d: %s sent %d and received %d bytes by %s"
    log.debug(
        text, call.rank, call.label, sent, received, " and ".join(sorted(ways)) or "no transport"
    )


def agreed_device(device: torch.device | None, have_one: Sequence[bool]) -> torch.device | None:
    """This rank's accelerator, if the ranks' votes say that each of them has one."""
    if device is not None and not all(have_one):
        _warn_of_host_memory("some rank in the call has no tensor on an accelerator")
    return device if all(have_one) else None


@cache
def _warn_of_host_memory(reason: str) -> None:
    warnings.warn(
        f"anyshard is moving accelerator tensors through host memory, which is slow: {reason}",
        stacklevel=2,
    )


def accelerator_of(*sides: Iterable[Shards]) -> torch.device | None:
    """The first accelerator that any of the shards is on."""
    if devices.default_device_type() == "cpu":
        return None
    found = (shards.parts[0].device for side in sides for shards in side)
    return next(filter(devices.is_accelerator, found), None)
