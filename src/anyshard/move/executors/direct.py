"""The direct read: a rank copies boxes straight out of the tensors of another on its host.

A source in shared memory is mapped. Any other is read with `process_vm_readv`, if the kernel allows
that and its runs of bytes are long. Tensors may lie elsewhere at each run, so a pair says three
things, however much it moves:

1. OFFER: where the sender's boxes lie, and whether it can read its peer's memory in turn.
2. READ: the receiver is done.
3. UNCHANGED: the sender was still in the call, and its sources had not been freed, moved or written
   to. Without this word the receiver raises, so it never returns bytes that it read too late.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import torch

from anyshard.comm import votes
from anyshard.comm.connections import Kind
from anyshard.geometry.box import Shape
from anyshard.move.aliases import SourceWatch
from anyshard.move.dtypes import dtype_name, named_dtype
from anyshard.move.executors.base import Run, Setting
from anyshard.move.packing import Packer, copy_all
from anyshard.planner.schedule import Message, Phase, lay_out
from anyshard.runtime.processes import Region

MAPPED, READV = "mapped memory", "process_vm_readv"

SMALLEST_BOX = 32 << 10  # on average, in bytes; smaller ones cost more to describe than to stage
SHORTEST_RUN = 4 << 10  # on average; the kernel pins the sender's pages anew for each run
_SHORTEST_OWN_RUN = 256


class _Source(msgspec.Struct, array_like=True):
    """Where a box lies in its sender."""

    loan: int  # the number of the shared memory that it is in, or 0
    start: int  # in elements of that memory; else an address
    strides: Shape
    dtype: str


class _Offer(msgspec.Struct, array_like=True):
    can_read: bool
    messages: list[list[_Source] | None]  # one for each of the pair's large messages


_decode_offer = msgspec.msgpack.Decoder(_Offer).decode

_Messages = dict[int, list[tuple[int, Message]]]  # by peer, each with the index of its round


class Direct(NamedTuple):
    """The messages that may be read directly. Both ends of a pair list the same ones."""

    sends: _Messages
    receives: _Messages

    @staticmethod
    def compile(phase: Phase, setting: Setting) -> Direct | None:
        found = Direct({}, {})
        for index, step in enumerate(phase.rounds if setting.near else ()):
            for table, messages in zip(found, (step.sends, step.receives), strict=True):
                for message in messages:
                    if message.nbytes >= SMALLEST_BOX * len(message.chunks):
                        for peer in setting.near.intersection(message.peers):
                            table.setdefault(peer, []).append((index, message))
        return found if any(found) else None

    def begin(self, run: Run, packer: Packer) -> Reads:
        return Reads(self, run, packer)


class Reads:
    """The direct reads of one run of a phase. Making it exchanges the offers."""

    def __init__(self, direct: Direct, run: Run, packer: Packer) -> None:
        self._run, self._packer, self._mail = run, packer, run.call.mail
        self._lent: set[tuple[int, int]] = set()  # by round and peer, as is the next
        self._sources: dict[tuple[int, int], list[_Source]] = {}
        offered = {c.move for each in direct.sends.values() for _, m in each for c in m.chunks}
        self._watch = SourceWatch((None, packer.source(move)) for move in offered)
        own: dict[int, _Offer] = {}
        views: dict[int, list[torch.Tensor]] = {}  # of a message that goes to several peers
        for peer in direct.sends.keys() | direct.receives.keys():
            is_wanted = peer in direct.receives and run.reach.reads_directly
            own[peer] = _Offer(is_wanted and run.reach.near[peer].is_readable(), [])
            for _, message in direct.sends.get(peer, ()):
                if id(message) not in views:
                    views[id(message)] = packer.sources(message.chunks)
                own[peer].messages.append(self._describe(peer, message, views[id(message)]))
            self._mail.send(peer, Kind.OFFER, votes.encode(own[peer]))
        for peer, payload in self._mail.receive(own, Kind.OFFER).items():
            theirs = _decode_offer(payload)
            for index, sources in _taken(direct.sends.get(peer, ()), own[peer], theirs):
                self._lent.add((index, peer))
                run.received[MAPPED if sources[0].loan else READV] += 0
            for index, sources in _taken(direct.receives.get(peer, ()), theirs, own[peer]):
                self._sources[index, peer] = sources

    def _describe(
        self, peer: int, message: Message, views: list[torch.Tensor]
    ) -> list[_Source] | None:
        """Where a message's boxes lie, or None if staging it is the better way."""
        if not self._run.reach.reads_directly or not all(map(_is_plain, views)):
            return None
        connections, sources = self._mail.connections, []
        storages = [view.untyped_storage() for view in views]
        if all(map(connections.mappings.can_lend, storages)):
            for view, storage in zip(views, storages, strict=True):
                loan = connections.lend(peer, storage)
                assert loan is not None
                start = int(view.storage_offset())
                sources.append(_Source(loan.number, start, view.stride(), dtype_name(view.dtype)))
            return sources
        if not self._are_long(message, views, SHORTEST_RUN):
            return None
        return [_Source(0, view.data_ptr(), view.stride(), "") for view in views]

    def _are_long(self, message: Message, views: list[torch.Tensor], shortest: int) -> bool:
        """Whether the views hold the bytes as they travel, in runs of about `shortest` or more."""
        moves, runs = self._packer.moves, 0
        for chunk, view in zip(message.chunks, views, strict=True):
            if view.dtype != moves[chunk.move].dtype:
                return False
            runs += math.prod(Region.of(0, chunk.sizes, view.stride(), view.itemsize).sizes)
        return runs * shortest <= message.nbytes

    def left_over(
        self, index: int, sends: list[Message], receives: list[tuple[int, Message]]
    ) -> tuple[list[Message], list[tuple[int, Message]]]:
        """What a transport must still carry in a round."""
        staged = [
            message._replace(peers=peers)
            for message in sends
            if (peers := tuple(peer for peer in message.peers if (index, peer) not in self._lent))
        ]
        return staged, [entry for entry in receives if (index, entry[0]) not in self._sources]

    def copy(self, index: int, message: Message) -> None:
        """Reads a message into its targets, if it is one of those to be read."""
        (peer,) = message.peers
        if (sources := self._sources.get((index, peer))) is None:
            return
        targets = self._packer.targets(message.chunks)
        if sources[0].loan:
            copy_all(targets, self._mapped(peer, message, sources))
        elif all(map(_is_plain, targets)) and self._are_long(message, targets, _SHORTEST_OWN_RUN):
            self._read(peer, message, sources, targets)
            torch.autograd.graph.increment_version(targets)
        else:
            buffer = self._run.staging.buffer(READV, 0, message.nbytes)
            self._read(peer, message, sources, slots := self._packer.slots(message.chunks, buffer))
            copy_all(targets, slots)

    def terms(self, index: int, message: Message) -> dict[int, list[torch.Tensor]]:
        """The boxes of each contributor to a reduction that is read directly."""
        offered = {p: found for p in message.peers if (found := self._sources.get((index, p)))}
        terms = {
            p: self._mapped(p, message, found) for p, found in offered.items() if found[0].loan
        }
        if unmapped := [peer for peer in offered if peer not in terms]:
            starts, size = lay_out(message.nbytes for _ in unmapped)
            buffer = self._run.staging.buffer(READV, 0, size)
            for peer, start in zip(unmapped, starts, strict=True):
                terms[peer] = self._packer.slots(message.chunks, buffer[start:size])
                self._read(peer, message, offered[peer], terms[peer])
        return terms

    def _mapped(self, peer: int, message: Message, sources: list[_Source]) -> list[torch.Tensor]:
        self._run.received[MAPPED] += message.nbytes
        views = []
        for chunk, source in zip(message.chunks, sources, strict=True):
            data, dtype = self._mail.borrowed(peer, source.loan), named_dtype(source.dtype)
            whole = data[: len(data) - len(data) % dtype.itemsize].view(dtype)
            views.append(whole.as_strided(chunk.sizes, source.strides, source.start))
        return views

    def _read(
        self, peer: int, message: Message, sources: list[_Source], views: list[torch.Tensor]
    ) -> None:
        self._run.received[READV] += message.nbytes
        own, theirs = [], []
        for chunk, source, view in zip(message.chunks, sources, views, strict=True):
            own.append(Region.of(view.data_ptr(), chunk.sizes, view.stride(), view.itemsize))
            theirs.append(Region.of(source.start, chunk.sizes, source.strides, view.itemsize))
        try:
            self._run.reach.near[peer].read(own, theirs)
        except OSError as error:
            self._mail.give_up([peer], error)

    def finish(self) -> None:
        """Raises on both ends of a pair unless all that was read was the call's own data."""
        senders, readers = {p for _, p in self._sources}, {p for _, p in self._lent}
        for peer in senders:
            self._mail.send(peer, Kind.READ)
        if readers:
            self._mail.receive(readers, Kind.READ)
            self._watch.check(self._packer.all_targets())
        for peer in readers:
            self._mail.send(peer, Kind.UNCHANGED)
        self._mail.receive(senders, Kind.UNCHANGED)


def _is_plain(view: torch.Tensor) -> bool:
    return view.is_cpu and not (view.is_conj() or view.is_neg())


def _taken(
    messages: Sequence[tuple[int, Message]], sender: _Offer, receiver: _Offer
) -> list[tuple[int, list[_Source]]]:
    """The rounds in which a pair's message is read directly, with its boxes."""
    return [
        (index, sources)
        for (index, _), sources in zip(messages, sender.messages, strict=True)
        if sources is not None and (sources[0].loan or receiver.can_read)
    ]
