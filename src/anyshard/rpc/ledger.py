"""Who holds which RRef.

An owner counts each worker's handles, so it can forget those of a worker that dies. A handle that
is passed on stays pinned at the giver until the owner has counted the new one:

    giver --RRef--> receiver --Hold--> owner --Unpin--> giver

Messages between two workers keep their order, so a worker's Drop can't pass its own Hold.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from anyshard.errors import PeerError
from anyshard.rpc import wire
from anyshard.rpc.futures import Outcome
from anyshard.rpc.rref import RRef
from anyshard.rpc.worker import StateError

if TYPE_CHECKING:
    from anyshard.rpc.agent import Agent
    from anyshard.rpc.link import Link


class Ledger:
    """A value lives while a handle on its owner, or an entry in `_held`, refers to its Outcome."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._lock = agent, threading.RLock()
        self._values: weakref.WeakValueDictionary[wire.RefId, Outcome]
        self._values = weakref.WeakValueDictionary()
        self._unborn: weakref.WeakValueDictionary[wire.RefId, Outcome]  # held before it was made
        self._unborn = weakref.WeakValueDictionary()
        self._held: list[dict[wire.RefId, list[Outcome]]] = [{} for _ in agent.links]  # by rank
        self._pins: dict[int, tuple[int, RRef[Any]]] = {}  # with the receiver's rank
        self._numbers = itertools.count()

    def create(self, id: wire.RefId, holder: int | None = None) -> Outcome:
        """The place for a value that this worker owns."""
        with self._lock:
            value = self._values.setdefault(id, Outcome())
            self._unborn.pop(id, None)
            if holder is not None:
                self._held[holder].setdefault(id, []).append(value)
            return value

    def pin(self, refs: Sequence[RRef[Any]], receiver: int) -> list[wire.Ref]:
        if any(ref._agent is not self._agent for ref in refs):
            raise StateError("an RRef from before the last shutdown can't be sent")
        pinned = [wire.Ref(ref._owner.rank, ref._id, next(self._numbers)) for ref in refs]
        with self._lock:
            for ref, entry in zip(refs, pinned, strict=True):
                if ref._owner.peer.gone is None:
                    self._pins[entry.pin] = (receiver, ref)
        return pinned

    def unpin(self, pins: Iterable[int]) -> None:
        with self._lock:
            self._release([self._pins.pop(pin, None) for pin in pins])

    def receive(self, giver: Link, refs: Sequence[wire.Ref]) -> list[RRef[Any]]:
        agent, handles = self._agent, []
        by_owner = defaultdict(list)
        for ref in refs:
            self._check(ref.owner, ref.id[0])
            by_owner[ref.owner].append(ref)
        for owner, some in by_owner.items():
            if owner != agent.rank:
                agent.links[owner].tell(wire.Hold(giver.rank, some))
        for ref in refs:
            value = self._find(ref.id, giver) if ref.owner == agent.rank else None
            handles.append(RRef._handle(agent, agent.links[ref.owner], ref.id, value))
        if agent.rank in by_owner:
            giver.tell(wire.Unpin([ref.pin for ref in by_owner[agent.rank]]))
        return handles

    def hold(self, holder: Link, note: wire.Hold) -> None:
        self._check(note.giver, *(ref.id[0] for ref in note.refs))
        giver = self._agent.links[note.giver]
        with self._lock:
            for ref in note.refs:
                self._held[holder.rank].setdefault(ref.id, []).append(self._find(ref.id, giver))
        giver.tell(wire.Unpin([ref.pin for ref in note.refs]))

    def drop(self, holder: Link, ids: Iterable[wire.RefId]) -> None:
        released = []
        with self._lock:
            held = self._held[holder.rank]
            for id in ids:
                if id in held:
                    released.append(held[id].pop())
                    if not held[id]:
                        del held[id]
            self._release(released)

    def forget(self, link: Link) -> None:
        """A worker has gone, and with it its handles and the values that it had yet to ask for."""
        with self._lock:
            self._release([self._held[link.rank]])
            self._held[link.rank] = {}
            self.unpin(
                [n for n, (to, ref) in self._pins.items() if link.rank in (to, ref._owner.rank)]
            )
            orphans = [value for id, value in self._unborn.items() if id[0] == link.rank]
        for value in orphans:
            value.settle(error=link.lost())

    def close(self) -> None:
        with self._lock:
            held, pins = self._held, self._pins
            self._held, self._pins = [{} for _ in held], {}
            values = list(self._values.values())
        for value in values:
            value.settle(error=StateError("RPC was shut down before the RRef's value was made"))
        del held, pins

    def _find(self, id: wire.RefId, giver: Link) -> Outcome:
        with self._lock:
            if (value := self._values.get(id)) is None:
                value = self._values[id] = self._unborn[id] = Outcome()
                for link in (giver, self._agent.links[id[0]]):
                    if link in self._agent.departed:
                        error = f"the RRef's value was lost in passing: {link.lost()}"
                        value.settle(error=PeerError(error, [link.rank]))
            return value

    def _check(self, *ranks: int) -> None:
        if max(ranks) >= len(self._held):
            raise wire.MalformedError(f"an RRef names rank {max(ranks)}")

    def _release(self, things: list[Any]) -> None:
        """Lets go on another thread, where a value's finalizer may take its time."""
        if things:
            self._agent.pool.submit(("release", -1), things.clear)
