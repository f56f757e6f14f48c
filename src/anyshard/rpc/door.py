"""`Door`: how workers join a group that has no fixed size.

The rendezvous holds a list of the workers' addresses. A worker adds its own, and then greets those
before it in the list, so that each pair has one connection. When all know it, it tells them that
it is ready, and only then can it be called: so whoever gets one of its RRefs knows its owner. It
answers nobody until it has joined, and waits only for earlier workers, so no wait is circular.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from anyshard.errors import (
    AnyshardError,
    InvalidValueError,
    MismatchError,
    PeerError,
    PeerTimeoutError,
    list_problems,
)
from anyshard.net import sockets
from anyshard.net.addresses import Address
from anyshard.net.rendezvous import Rendezvous
from anyshard.net.secure_channel import SILENCE, Channel, Peer
from anyshard.rpc import wire
from anyshard.rpc.agent import Agent
from anyshard.rpc.connection import Connection
from anyshard.rpc.futures import Outcome
from anyshard.rpc.handshake import GROWING, device_problems, fixed_group
from anyshard.rpc.options import Options
from anyshard.rpc.worker import WorkerSetup

MAX_WORKERS = 8192
MAX_GREETING_BYTES = 1 << 20

log = logging.getLogger("anyshard.rpc")


class _Greeting(msgspec.Struct):
    setup: WorkerSetup
    to: int  # a key, since another worker may have got that one's port
    problems: list[str] = []


class Door:
    def __init__(self, secret: str | bytes | None, options: Options, timeout: float) -> None:
        self.deadline, self._timeout = time.monotonic() + timeout, timeout
        self._method, self._lock = options.init_method, threading.RLock()
        self._dialled: dict[Peer, Outcome] = {}
        self._waiting: dict[Peer, WorkerSetup] = {}  # callers that can't be let in yet
        self._is_open, self._is_closed = False, threading.Event()
        self._agent: Any = None
        self._hosted: Rendezvous | None = None  # kept by rank 0, which may be a store's server
        self._listing = threading.Lock()
        self._keeper: threading.Thread | None = None
        self.channel = Channel(
            self._on_event,
            lambda peer: self._on_event(peer, None),
            secret=secret,
            max_message_bytes=options.max_message_bytes,
            takes_shortcuts=True,
        )

    def join(
        self, agent: Agent, own: WorkerSetup, rendezvous: Rendezvous, install: Callable[[], None]
    ) -> None:
        """Returns when every worker can call this one. `install` is called just before any can."""
        self._agent, self._own = agent, own
        self._hosted = rendezvous if own.rank == 0 or rendezvous.is_in_files else None
        if problems := device_problems(own, {own.name: own}, is_complete=False):
            raise MismatchError(list_problems("this worker can't start RPC:", problems))
        if (fixed := fixed_group(rendezvous)) and (leader := self._dial(Address.parse(fixed[0]))):
            leader.close()
            raise MismatchError(f"a fixed group of {fixed[1]} runs at this init_method. {GROWING}")
        peer = self.channel.connect(own.address, 10)
        agent.members.show(agent.members.add(peer, own))
        peer.send(msgspec.msgpack.encode(_Greeting(own, own.key)))
        self._meet_all(rendezvous, self.deadline, install)
        with self._lock:
            self._is_open = True
            self._let_in()
        if own.rank != 0 and not rendezvous.is_in_files:
            self._keeper = threading.Thread(None, self._keep, "anyshard-rpc-door", daemon=True)
            self._keeper.start()

    def close(self) -> None:
        """A worker takes itself off a list in a file. Rank 0 looks after one in a store."""
        self._is_closed.set()
        if self._agent is not None:
            with self._agent.members.changed:
                self._agent.members.changed.notify_all()
        if self._hosted is not None:
            self._forget(self._own.key)
            with self._listing:
                self._hosted.close()
        if self._keeper is not None:
            self._keeper.join(1)

    def _forget(self, key: int) -> None:
        with suppress(AnyshardError), self._listing:
            if self._hosted is not None and not self._hosted.is_closed:
                self._strike_off(self._hosted, {key})

    def _rendezvous(self) -> Rendezvous:
        is_local = self.channel.keys.is_local
        return Rendezvous(self._method, self._own.rank, is_local, time.monotonic())

    def _meet_all(self, rendezvous: Rendezvous, deadline: float, then: Callable[[], None]) -> None:
        members, line = self._agent.members, f"{self._own.key} {self._own.address}"
        lines = rendezvous.change_list(lambda old: old if line in old else [*old, line])
        if len(lines) > MAX_WORKERS:
            raise PeerError(f"the group has {MAX_WORKERS:,} workers already, which is the limit")
        earlier = _entries(lines[: lines.index(line)])
        strangers = {key: at for key, at in earlier.items() if key not in members.connections}
        threads = ThreadPoolExecutor(16, "anyshard-rpc-dial")
        try:
            peers = list(threads.map(self._dial, strangers.values()))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        met = self._greet(dict(zip(strangers, peers, strict=True)), deadline)
        if gone := strangers.keys() - {each.key for each in met}:
            self._strike_off(rendezvous, gone)
        then()
        for each in met:
            each.tell(wire.Ready(False))
        for each in met:
            with members.changed:
                while not (members.is_shown(each) or each.has_ended):
                    if not members.changed.wait(deadline - time.monotonic()):
                        raise self._late(each.name)

    def _strike_off(self, rendezvous: Rendezvous, keys: set[int]) -> None:
        starts = tuple(f"{key} " for key in keys)
        rendezvous.change_list(lambda old: [line for line in old if not line.startswith(starts)])

    def _greet(self, peers: dict[int, Peer | None], deadline: float) -> list[Connection]:
        """The connections to those that are still there."""
        answers = {}
        for key, peer in peers.items():
            with suppress(PeerError), self._lock:
                if peer is not None:
                    peer.send(msgspec.msgpack.encode(_Greeting(self._own, key)))
                    answers[peer] = self._dialled[peer] = Outcome()
        for peer, answer in answers.items():
            while not answer.wait(min(time.monotonic() + 0.05, deadline)):
                for each in answers.values():  # the others may be waiting for a namesake to go
                    each.result()
                if time.monotonic() > deadline:
                    raise self._late(f"the worker at {peer.name}")
        return [found for answer in answers.values() if (found := answer.result())]

    def _dial(self, address: Address) -> Peer | None:
        give_up = time.monotonic() + SILENCE
        while time.monotonic() < give_up and not self._is_closed.is_set():
            try:
                return self.channel.connect(str(address), 0)
            except PeerTimeoutError:
                try:
                    sockets.dial_tcp(address).close()
                except ConnectionRefusedError:
                    return None
                except OSError:
                    time.sleep(0.1)
        log.warning("the worker at %s doesn't answer, so it is taken to have gone", address)
        return None

    def _late(self, other: str) -> PeerTimeoutError:
        return PeerTimeoutError(
            f"init_rpc timed out after {self._timeout:g} s: {other} never let {self._own.name} in"
        )

    def _keep(self) -> None:
        """Rank 0 may take the list with it. Then each worker signs the next one's."""
        members = self._agent.members

        def is_hosted() -> bool:
            return any(each.rank == 0 for each in members.all())

        while not self._is_closed.is_set():
            with members.changed:
                members.changed.wait_for(lambda: self._is_closed.is_set() or not is_hosted())
            while not self._is_closed.wait(0.25):
                was_hosted = is_hosted()  # and then this is its list
                with suppress(AnyshardError):
                    self._meet_all(
                        self._rendezvous(), time.monotonic() + self._timeout, lambda: None
                    )
                    if was_hosted:
                        break

    def _on_event(self, peer: Peer, message: memoryview | None) -> None:
        if self._agent is None:
            peer.close()
        elif (known := self._agent.members.by_peer.get(peer)) is not None:
            self._agent.on_event(peer, message)
            if message is None:
                if self._own.rank == 0 and "closed" in str(peer.gone):
                    self._agent.pool.submit(("release", -1), partial(self._forget, known.key))
                with self._lock:
                    self._let_in()
        else:
            with self._lock:
                self._on_stranger(peer, message)

    def _on_stranger(self, peer: Peer, message: memoryview | None) -> None:
        members, greeting = self._agent.members, None
        if message is not None and len(message) <= MAX_GREETING_BYTES:
            with suppress(msgspec.DecodeError):
                greeting = msgspec.msgpack.decode(message, type=_Greeting)
        answer = self._dialled.pop(peer, None)
        self._waiting.pop(peer, None)
        if greeting is None or greeting.to != self._own.key:
            peer.close()
            if answer is not None:
                answer.settle(None)
        elif answer is not None and greeting.problems:
            headline = f"{self._own.name} can't join:"
            answer.settle(error=MismatchError(list_problems(headline, greeting.problems)))
            peer.close()
        elif answer is not None:
            answer.settle(members.add(peer, greeting.setup))
        elif greeting.setup.key == self._own.key:
            members.by_peer[peer] = members.connections[self._own.key]
        elif problems := _problems(self._own, greeting.setup):
            peer.send(msgspec.msgpack.encode(_Greeting(self._own, greeting.setup.key, problems)))
        else:
            self._waiting[peer] = greeting.setup
            self._let_in()

    def _let_in(self) -> None:
        """A worker that has restarted waits until its old self is known to have gone."""
        members = self._agent.members
        for peer, setup in list(self._waiting.items()) if self._is_open else ():
            here = (each for each in members.connections.copy().values() if not each.peer.gone)
            if not any(each.name == setup.name or each.rank == setup.rank for each in here):
                del self._waiting[peer]
                with suppress(PeerError), members.changed:
                    members.add(peer, setup)
                    peer.send(msgspec.msgpack.encode(_Greeting(self._own, setup.key)))


def _entries(lines: list[str]) -> dict[int, Address]:
    found = {}
    for key, _, address in (line.partition(" ") for line in lines):
        with suppress(ValueError, InvalidValueError):
            found[int(key)] = Address.parse(address)
    return found


def _problems(own: WorkerSetup, other: WorkerSetup) -> list[str]:
    found = [
        f"a running worker has the {what} {getattr(own, what)!r}"
        for what in ("name", "rank")
        if getattr(own, what) == getattr(other, what)
    ]
    return found or [
        *device_problems(own, {other.name: other}, is_complete=False),
        *device_problems(other, {own.name: own}, is_complete=False),
    ]
