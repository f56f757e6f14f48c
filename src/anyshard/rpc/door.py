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
from anyshard.net.addresses import Address
from anyshard.net.rendezvous import Rendezvous, StalledError
from anyshard.net.secure_channel import SILENCE, AuthenticationError, Peer, check_listener
from anyshard.rpc import wire
from anyshard.rpc.agent import Agent
from anyshard.rpc.connection import Connection
from anyshard.rpc.futures import Outcome
from anyshard.rpc.handshake import GROWING, device_problems, fixed_group, open_channel
from anyshard.rpc.options import Options
from anyshard.rpc.worker import WorkerSetup

_LOOK_EVERY = 0.25  # seconds between looks for a new rank 0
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
        self._is_unhosted = threading.Event()  # rank 0 has gone
        self._agent: Any = None
        self._kept: Rendezvous | None = None  # unless it is rank 0's store, and this is another
        self._listing = threading.Lock()
        self._keeper: threading.Thread | None = None
        self.channel = open_channel(self._on_event, secret, options)

    def join(
        self, agent: Agent, own: WorkerSetup, rendezvous: Rendezvous, install: Callable[[], None]
    ) -> None:
        """Returns when every worker can call this one. `install` is called just before any can."""
        self._agent, self._own = agent, own
        self._kept = rendezvous if own.rank == 0 or not rendezvous.is_rank_0s else None
        if problems := device_problems(own, {own.name: own}, is_complete=False):
            raise MismatchError(list_problems("this worker can't start RPC:", problems))
        fixed = fixed_group(rendezvous) if rendezvous.is_in_files else None
        if fixed and (leader := self._dial(self.deadline, Address.parse(fixed[0]))):
            leader.close()
            raise MismatchError(f"a fixed group of {fixed[1]} runs at this init_method. {GROWING}")
        peer = self.channel.connect(own.address, 10)
        agent.members.show(agent.members.add(peer, own))
        peer.send(msgspec.msgpack.encode(_Greeting(own, own.key)))
        self._meet_all(rendezvous, self.deadline, install)
        with self._lock:
            self._is_open = True
            self._let_in()
        if own.rank == 0 and rendezvous.is_rank_0s:
            time.sleep(3 * _LOOK_EVERY)  # for the workers of an earlier rank 0 to find this one
        elif rendezvous.is_rank_0s:
            self._keeper = threading.Thread(None, self._keep, "anyshard-rpc-door", daemon=True)
            self._keeper.start()

    def close(self) -> None:
        self._is_closed.set()
        self._is_unhosted.set()
        self._forget(None)
        with self._listing:
            if self._kept is not None:
                self._kept.close()
            self._kept = None
        if self._keeper is not None:
            self._keeper.join(1)

    def _forget(self, key: int | None) -> None:
        """Strikes off a worker, or this one. One that is itself off the list has no say."""
        with suppress(AnyshardError, RuntimeError), self._listing:  # at exit, no thread may start
            if self._kept is not None:
                line, start = self._line, f"{self._own.key if key is None else key} "
                self._kept.change_list(
                    lambda old: [
                        each for each in old if line not in old or not each.startswith(start)
                    ]
                )

    @property
    def _line(self) -> str:
        return f"{self._own.key} {self._own.address}"

    def _rendezvous(self) -> Rendezvous:
        is_local = self.channel.keys.is_local
        return Rendezvous(self._method, self._own.rank, is_local, time.monotonic())

    def _meet_all(self, rendezvous: Rendezvous, deadline: float, then: Callable[[], None]) -> None:
        members, line = self._agent.members, self._line
        lines = rendezvous.change_list(lambda old: old if line in old else [*old, line])
        if len(lines) > MAX_WORKERS:
            raise PeerError(f"the group has {MAX_WORKERS:,} workers already, which is the limit")
        earlier = _entries(lines[: lines.index(line)])
        strangers = {key: at for key, at in earlier.items() if key not in members.connections}
        threads = ThreadPoolExecutor(16, "anyshard-rpc-dial")
        try:
            peers = list(threads.map(partial(self._dial, deadline), strangers.values()))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        try:
            met = self._greet(dict(zip(strangers, peers, strict=True)), deadline)
        except AnyshardError:
            for peer in filter(None, peers):
                peer.close()
            raise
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

    def _dial(self, deadline: float, address: Address) -> Peer | None:
        """None if that worker has gone. One that is only busy has a ZeroMQ that answers."""
        give_up = time.monotonic() + SILENCE
        while time.monotonic() < give_up and not self._is_closed.is_set():
            try:
                return self.channel.connect(str(address), 0)
            except AuthenticationError as error:
                raise AuthenticationError(
                    f"{error}. If no worker of this job is there, a dead one's port has gone to "
                    "another job: with file://, delete its line in the .rpc-workers file"
                ) from None
            except PeerTimeoutError:
                try:
                    check_listener(address, 2)
                    give_up = time.monotonic() + SILENCE
                except ConnectionRefusedError:
                    return None
                except OSError:
                    time.sleep(0.1)
            if time.monotonic() > deadline:
                raise self._late(f"the worker at {address}")
        log.warning("the worker at %s doesn't answer, so it is taken to have gone", address)
        return None

    def _late(self, other: str) -> PeerTimeoutError:
        return PeerTimeoutError(
            f"init_rpc timed out after {self._timeout:g} s: {other} never let {self._own.name} in"
        )

    def _keep(self) -> None:
        """Rank 0 takes the list with it when it goes. Then each worker signs the next one's."""
        pause = _LOOK_EVERY
        while self._is_unhosted.wait() and not self._is_closed.wait(pause):
            self._is_unhosted.clear()
            try:
                self._sign_anew()
                pause = _LOOK_EVERY
            except MismatchError as error:
                log.error("%s. So it can't meet the new rank 0, nor any later worker", error)
                return
            except AnyshardError as error:
                pause = SILENCE if isinstance(error, StalledError) else _LOOK_EVERY
            if self._is_closed.is_set() or all(each.rank for each in self._agent.members.all()):
                self._is_unhosted.set()

    def _sign_anew(self) -> None:
        """A list with workers that this one has lost is no new one: they have lost it, too."""
        rendezvous, lost = self._rendezvous(), self._agent.members.departed.copy()
        listed = _entries(rendezvous.change_list(lambda old: old))
        if listed and listed.keys().isdisjoint(each.key for each in lost):
            self._meet_all(rendezvous, time.monotonic() + self._timeout, lambda: None)

    def _on_departure(self, gone: Connection) -> None:
        """The lowest rank that is left looks after the list."""
        if gone.rank == 0:
            self._is_unhosted.set()
        here = self._agent.members.connections.copy().values()
        if all(each.peer.gone or each.rank >= self._own.rank for each in here):
            self._agent.pool.submit(("release", -1), partial(self._forget, gone.key))
        with self._lock:
            self._let_in()

    def _on_event(self, peer: Peer, message: memoryview | None) -> None:
        if self._agent is None:
            peer.close()
        elif (known := self._agent.members.by_peer.get(peer)) is not None:
            self._agent.on_event(peer, message)
            if message is None:
                self._on_departure(known)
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
