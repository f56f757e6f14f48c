"""Runs a phase round by round: pack, hand to a transport, then unpack or reduce.

Two rounds are in flight, so packing overlaps with delivery. The transport is chosen pair by pair.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import torch

from anyshard.move.executors.base import Covered, Run, Setting
from anyshard.move.packing import Packer
from anyshard.move.transports.base import Transport
from anyshard.move.transports.c10d import C10d
from anyshard.move.transports.shared_memory import Inline, SharedMemory
from anyshard.planner.schedule import Message, Round, SchedulePhase

_NOTHING = Covered()


class _StagingRoute(Enum):  # the slowest starts first
    FAR = 0
    NEAR = 1
    INLINE = 2


class _StagingLoad(NamedTuple):
    """What one transport carries in one round."""

    sends: list[Message]
    receives: list[tuple[int, Message]]

    def without(self, covered: Covered) -> _StagingLoad:
        sends = [
            message._replace(peers=peers)
            for message in self.sends
            if (peers := tuple(peer for peer in message.peers if peer not in covered.sent_to))
        ]
        return _StagingLoad(
            sends, [each for each in self.receives if each[0] not in covered.received_from]
        )


class StagedExecutor:
    """Moves what no other executor has, through staging buffers in host memory."""

    def __init__(self, phase: SchedulePhase, setting: Setting) -> None:
        self._phase, self._rank = phase, setting.rank
        senders = {peer for peers in phase.received for peer in peers} - {setting.rank}
        self._partners = set(phase.sent), senders
        rounds = [self._split(step, setting) for step in phase.rounds]
        self._ways = [way for way in _StagingRoute if any(any(loads[way]) for loads in rounds)]
        self._loads = [[loads[way] for way in self._ways] for loads in rounds]

    def _split(self, step: Round, setting: Setting) -> dict[_StagingRoute, _StagingLoad]:
        def way(peer: int, message: Message) -> _StagingRoute:
            if peer not in setting.same_host:
                return _StagingRoute.FAR
            is_only = step.number[0] == 0 and message.is_last
            return (
                _StagingRoute.INLINE
                if is_only and message.nbytes <= Inline.LARGEST_MESSAGE
                else _StagingRoute.NEAR
            )

        loads = {each: _StagingLoad([], []) for each in _StagingRoute}
        for message in step.sends:
            peers: dict[_StagingRoute, list[int]] = {}
            for peer in message.peers:
                peers.setdefault(way(peer, message), []).append(peer)
            for each, some in peers.items():
                loads[each].sends.append(message._replace(peers=tuple(some)))
        for message in step.receives:
            for peer in message.peers:
                if peer != self._rank:
                    loads[way(peer, message)].receives.append((peer, message))
        return loads

    def run(self, run: Run, packer: Packer, covered: Covered = _NOTHING) -> None:
        phase = self._phase
        if covered.has_own and covered[:2] == self._partners:
            return
        transports = [_transport(way, run, packer) for way in self._ways]
        for index, step in enumerate(phase.rounds):
            for transport, load in zip(transports, self._loads[index], strict=True):
                sends, receives = load if covered is _NOTHING else load.without(covered)
                if sends or receives:
                    run.received[transport.name] += sum([m.nbytes for _, m in receives])
                transport.start(index % 2, sends, receives)
            if not covered.has_own:
                packer.copy(step.copies)
                packer.copy(phase.copies if index == 0 else ())
            if index > 0:
                self._land(index - 1, packer, transports, covered)
        self._land(len(phase.rounds) - 1, packer, transports, covered)
        for transport in transports:
            transport.drain()

    def _land(
        self, index: int, packer: Packer, transports: list[Transport], covered: Covered
    ) -> None:
        buffers: dict[int, torch.Tensor | bytearray] = {}
        for transport in reversed(transports):
            buffers.update(transport.receive(index % 2))
        for message in self._phase.rounds[index].receives:
            peers = message.peers
            if len(peers) == 1:
                if peers[0] in buffers:
                    packer.unpack(message, buffers[peers[0]])
            elif covered.received_from.isdisjoint(peers):
                terms = [None if peer == self._rank else buffers[peer] for peer in peers]
                packer.reduce_packed(message, terms, self._phase.reduction)
        for transport in transports:
            transport.release(index % 2)


def _transport(way: _StagingRoute, run: Run, packer: Packer) -> Transport:
    if way is _StagingRoute.FAR:
        assert run.backend is not None
        return C10d(run.call.channel, packer, run.staging, run.backend)
    return (SharedMemory if way is _StagingRoute.NEAR else Inline)(
        run.call.channel, packer, run.staging
    )
