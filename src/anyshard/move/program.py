"""`Program`: a list of moves that the ranks have agreed on, ready to run again and again."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from anyshard.comm.c10d import C10d
from anyshard.comm.call import Call
from anyshard.comm.transport import Incoming, Outgoing, Transport
from anyshard.move import collectives
from anyshard.move.bulk import Batches
from anyshard.move.packing import Packer
from anyshard.move.shards import Shards
from anyshard.planner.schedule import (
    DEFAULT_BUFFER_BYTES,
    DEVICE_MESSAGE_BYTES,
    HOST_MESSAGE_BYTES,
    Move,
    Phase,
    Round,
    Schedule,
    schedule,
)
from anyshard.runtime import devices, torch_private

log = logging.getLogger("anyshard")


class Traffic(NamedTuple):
    """The bytes that this rank sent to, and received from, other ranks."""

    bytes_sent: int
    bytes_received: int


class _Prepared(NamedTuple):
    schedule: Schedule
    partners: set[int]
    traffic: Traffic
    batches: dict[Any, Batches]


class Program:
    def __init__(self, moves: Sequence[Move]) -> None:
        self.moves = moves
        self._prepared: dict[tuple[int, ...], _Prepared] = {}

    def run(
        self,
        call: Call,
        sources: Sequence[Shards | None],
        targets: Sequence[Shards | None],
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        device: torch.device | None = None,
    ) -> Traffic:
        """Moves `sources` into `targets`, which must not overlap them. Collective.

        The ranks must have agreed, in `call`, on the moves, the cap, and whether they all pass an
        accelerator as `device`, through which to send.
        """
        peers = call.group.job
        accelerator = None if device is None else peers.accelerator(call, device)
        message_bytes = HOST_MESSAGE_BYTES if accelerator is None else DEVICE_MESSAGE_BYTES
        plan, partners, traffic, batches = self._prepare(call.rank, max_buffer_bytes, message_bytes)
        cargo = Packer(self.moves, sources, targets, batches)
        with (
            torch_private.profiler_range(f"anyshard::{call.label}"),
            peers.transport(call, partners, accelerator) as transport,
            torch.inference_mode(),
        ):
            for move in plan.zeroed:
                cargo.clear(move)
            for phase in plan.phases:
                carried = cargo.second_leg() if phase.second_leg else cargo
                _run_phase(phase, carried, transport, call.rank)
        way = transport.name if transport and partners else "no transport"
        log.debug(
            "rank %d: %s sent %d and received %d bytes by %s", call.rank, call.label, *traffic, way
        )
        return traffic

    def _prepare(self, *key: int) -> _Prepared:
        if key not in self._prepared:
            plan = schedule(self.moves, *key)
            sent, received = plan.traffic()
            traffic = Traffic(sum(sent.values()), sum(received.values()))
            if len(self._prepared) >= 4:
                self._prepared.clear()
            self._prepared[key] = _Prepared(plan, sent.keys() | received.keys(), traffic, {})
        return self._prepared[key]


def accelerator_of(*sides: Iterable[Shards]) -> torch.device | None:
    """The first accelerator that any of the shards is on."""
    if devices.default_device_type() == "cpu":
        return None
    found = (shards.parts[0].device for side in sides for shards in side)
    return next(filter(devices.is_accelerator, found), None)


def _run_phase(phase: Phase, cargo: Packer, transport: Transport | None, rank: int) -> None:
    if transport is None or not phase.rounds:
        cargo.copy(phase.copies)
        return
    if (
        isinstance(transport, C10d)
        and transport.runs_collectives
        and collectives.is_collective(phase, cargo)
    ):
        cargo.copy(phase.copies)
        for step in phase.rounds:
            cargo.copy(step.copies)
            collectives.run_round(phase, step, cargo, transport, rank)
        return
    for index, step in enumerate(phase.rounds):
        _start(step, cargo, transport, index % 2, rank)
        cargo.copy(step.copies)
        if index == 0:
            cargo.copy(phase.copies)
        else:
            _land(phase, phase.rounds[index - 1], cargo, transport, (index - 1) % 2)
    _land(phase, phase.rounds[-1], cargo, transport, (len(phase.rounds) - 1) % 2)
    transport.drain()


def _start(step: Round, cargo: Packer, transport: Transport, slot: int, rank: int) -> None:
    sends = [
        Outgoing(m.peers, m.nbytes, partial(cargo.pack, m), cargo.in_place(m, sending=True))
        for m in step.sends
    ]
    receives = [
        Incoming(peer, m.nbytes, cargo.in_place(m, sending=False) if len(m.peers) == 1 else None)
        for m in step.receives
        for peer in m.peers
        if peer != rank
    ]
    transport.start(slot, sends, receives)


def _land(phase: Phase, step: Round, cargo: Packer, transport: Transport, slot: int) -> None:
    buffers = transport.receive(slot)
    for message in step.receives:
        if len(message.peers) > 1:
            cargo.reduce(message, [buffers.get(peer) for peer in message.peers], phase.reduction)
        elif (buffer := buffers.get(message.peers[0])) is not None:
            cargo.unpack(message, buffer)
    transport.release(slot)
