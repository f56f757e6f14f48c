"""Runs a phase round by round: pack, hand to a transport, then unpack or reduce.

Two rounds are in flight, so packing overlaps with delivery. The transport is chosen pair by pair.
A message that its receiver reads directly skips the packing and the transport.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import torch

from anyshard.move.executors import direct
from anyshard.move.executors.base import Run, Setting
from anyshard.move.packing import Packer
from anyshard.move.transports.base import Transport
from anyshard.move.transports.c10d import C10d
from anyshard.move.transports.shared_memory import Inline, SharedMemory
from anyshard.planner.schedule import Message, Phase, Round


class _Way(Enum):  # the slowest starts first
    FAR = 0
    NEAR = 1
    INLINE = 2


class _Load(NamedTuple):
    """What one transport carries in one round."""

    sends: list[Message]
    receives: list[tuple[int, Message]]


class Staged:
    def __init__(self, phase: Phase, setting: Setting) -> None:
        self._phase, self._rank = phase, setting.rank
        self._direct = direct.Direct.compile(phase, setting)
        rounds = [self._split(step, setting) for step in phase.rounds]
        self._ways = [way for way in _Way if any(any(loads[way]) for loads in rounds)]
        self._loads = [[loads[way] for way in self._ways] for loads in rounds]

    def _split(self, step: Round, setting: Setting) -> dict[_Way, _Load]:
        def way(peer: int, message: Message) -> _Way:
            if peer not in setting.near:
                return _Way.FAR
            is_only = step.number[0] == 0 and message.is_last
            return (
                _Way.INLINE if is_only and message.nbytes <= Inline.LARGEST_MESSAGE else _Way.NEAR
            )

        loads = {each: _Load([], []) for each in _Way}
        for message in step.sends:
            peers: dict[_Way, list[int]] = {}
            for peer in message.peers:
                peers.setdefault(way(peer, message), []).append(peer)
            for each, some in peers.items():
                loads[each].sends.append(message._replace(peers=tuple(some)))
        for message in step.receives:
            for peer in message.peers:
                if peer != self._rank:
                    loads[way(peer, message)].receives.append((peer, message))
        return loads

    def run(self, run: Run, packer: Packer) -> None:
        phase = self._phase
        transports = [_transport(way, run, packer) for way in self._ways]
        reads = self._direct and self._direct.begin(run, packer)
        for index, step in enumerate(phase.rounds):
            for transport, (sends, receives) in zip(transports, self._loads[index], strict=True):
                if reads is not None:
                    sends, receives = reads.left_over(index, sends, receives)
                if sends or receives:
                    run.received[transport.name] += sum(message.nbytes for _, message in receives)
                transport.start(index % 2, sends, receives)
            packer.copy(step.copies)
            if index == 0:
                packer.copy(phase.copies)
            else:
                self._land(index - 1, packer, transports, reads)
        self._land(len(phase.rounds) - 1, packer, transports, reads)
        if reads is not None:
            reads.finish()
        for transport in transports:
            transport.drain()

    def _land(
        self, index: int, packer: Packer, transports: list[Transport], reads: direct.Reads | None
    ) -> None:
        buffers: dict[int, torch.Tensor] = {}
        for transport in reversed(transports):
            buffers |= transport.receive(index % 2)
        for message in self._phase.rounds[index].receives:
            if len(message.peers) > 1:
                terms = reads.terms(index, message) if reads else {}
                for peer in message.peers:
                    if peer == self._rank:
                        terms[peer] = packer.sources(message.chunks)
                    elif peer not in terms:
                        terms[peer] = packer.slots(message.chunks, buffers[peer])
                packer.reduce(message, [terms[p] for p in message.peers], self._phase.reduction)
            elif (buffer := buffers.get(message.peers[0])) is not None:
                packer.unpack(message, buffer)
            elif reads is not None:
                reads.copy(index, message)
        for transport in transports:
            transport.release(index % 2)


def _transport(way: _Way, run: Run, packer: Packer) -> Transport:
    if way is _Way.FAR:
        assert run.backend is not None
        return C10d(run.call.mail, packer, run.staging, run.backend)
    return (SharedMemory if way is _Way.NEAR else Inline)(run.call.mail, packer, run.staging)
