"""The protocol by which a worker joins a group.

1. The worker learns the addresses of the workers before it.
2. It connects to each, and they exchange greetings. So each pair has one connection.
3. It tells them all that it is ready. Nobody calls it sooner, so whoever receives one of its RRefs
   is already connected to the owner.
"""

from __future__ import annotations

import logging
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from anyshard.errors import (
    AnyshardError,
    MismatchError,
    PeerError,
    PeerTimeoutError,
    list_problems,
)
from anyshard.net.addresses import Address
from anyshard.net.rendezvous import Rendezvous
from anyshard.net.secure_channel import SILENCE, AuthenticationError, Channel, Peer, check_listener
from anyshard.rpc import wire
from anyshard.rpc.agent import Agent
from anyshard.rpc.connection import Connection
from anyshard.rpc.futures import Outcome
from anyshard.rpc.options import Options
from anyshard.rpc.worker import WorkerSetup

MAX_GREETING_BYTES = 1 << 20

log = logging.getLogger("anyshard.rpc")


class Greeting(msgspec.Struct):
    """The first message on a connection, and its answer."""

    setup: WorkerSetup  # of the sender
    to: int  # the receiver's key, since another worker may have taken over its port
    job: str = ""  # tells one start of a fixed group from another, whose keys are the same
    problems: list[str] = []  # in an answer: why the receiver is refused
    missing: list[int] = []  # with `problems`: the ranks that never came
    addresses: list[str] = []  # in rank 0's answer in a fixed group: those of ranks 1 and up


class Membership(ABC):
    """Owns a worker's channel, and handles the messages of peers that have not joined yet."""

    def __init__(self, secret: str | bytes | None, options: Options, timeout: float) -> None:
        self.deadline, self._timeout = time.monotonic() + timeout, timeout
        self._init_method, self._job = options.init_method, ""
        self._lock = threading.RLock()
        self._greeted: dict[Peer, Outcome] = {}  # the peers whose answers are awaited
        self._waiting: dict[Peer, WorkerSetup] = {}  # newcomers that can't be let in yet
        self._is_closed = threading.Event()
        self._agent: Any = None
        self.channel = Channel(
            self._on_event,
            lambda peer: self._on_event(peer, None),
            secret=secret,
            max_message_bytes=options.max_message_bytes,
            uses_unix_sockets=True,
        )

    def join(self, agent: Agent, own: WorkerSetup, rendezvous: Rendezvous) -> None:
        """Returns when this worker and every other in the group can call each other."""
        self._own, self._agent = own, agent
        self._join(rendezvous)

    def close(self) -> None:
        self._is_closed.set()

    @abstractmethod
    def _join(self, rendezvous: Rendezvous) -> None:
        """Takes the worker through the protocol, with the methods below."""

    @abstractmethod
    def _on_newcomer(self, peer: Peer, setup: WorkerSetup) -> None:
        """Admits a worker that has greeted this one, refuses it, or adds it to `_waiting`."""

    @abstractmethod
    def _on_departure(self, gone: Connection) -> None:
        """Called when the connection to a member has ended."""

    def _connect_to_self(self) -> None:
        members, peer = self._agent.members, self.channel.connect(self._own.address, 10)
        members.show(members.add(peer, self._own))
        self._send_greeting(peer, self._own.key)

    def _connect_to(self, addresses: dict[int, Address], deadline: float) -> list[Connection]:
        """Greets the workers with these keys. Returns the connections to those still alive."""
        threads = ThreadPoolExecutor(16, "anyshard-rpc-dial")
        try:
            peers = list(threads.map(partial(self._dial, deadline), addresses.values()))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        reached = {key: peer for key, peer in zip(addresses, peers, strict=True) if peer}
        try:
            return [connection for connection, _ in self._greet(reached, deadline)]
        except AnyshardError:
            for peer in reached.values():
                peer.close()
            raise

    def _greet(self, peers: dict[int, Peer], deadline: float) -> list[tuple[Connection, Greeting]]:
        """The connection to each peer that answers, and its answer. Raises if any refuses."""
        answers = {}
        for key, peer in peers.items():
            with suppress(PeerError), self._lock:
                self._send_greeting(peer, key)
                answers[peer] = self._greeted[peer] = Outcome()
        for peer, answer in answers.items():
            while not answer.wait(min(time.monotonic() + 0.05, deadline)):
                for other in answers.values():  # one may refuse while the rest hold their answers
                    other.result()
                if time.monotonic() > deadline:
                    raise self._timed_out(f"the worker at {peer.name}")
        results = [answer.result() for answer in answers.values()]
        return [result for result in results if result is not None]

    def _send_greeting(self, peer: Peer, to: int, **fields: Any) -> None:
        peer.send(msgspec.msgpack.encode(Greeting(self._own, to, self._job, **fields)))

    def _admit(self, peer: Peer, setup: WorkerSetup, **fields: Any) -> None:
        members = self._agent.members
        with suppress(PeerError), members.changed:
            members.add(peer, setup)
            self._send_greeting(peer, setup.key, **fields)

    def _exchange_ready(self, others: list[Connection], deadline: float) -> None:
        """Says that this worker is ready, and waits until each of `others` is, or has gone."""
        members = self._agent.members
        for other in others:
            other.tell(wire.Ready(wants_answer=members.is_dynamic))
        for other in others:
            with members.changed:
                while not (other.is_ready or other.has_ended):
                    if not members.changed.wait(deadline - time.monotonic()):
                        raise self._timed_out(other.name)

    def _dial(self, deadline: float, address: Address) -> Peer | None:
        """Connects, or returns None if the worker has gone. ZeroMQ answers for a busy one."""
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
                raise self._timed_out(f"the worker at {address}")
        log.warning("the worker at %s doesn't answer, so it is taken to have gone", address)
        return None

    def _timed_out(self, other: str) -> PeerTimeoutError:
        return PeerTimeoutError(
            f"init_rpc timed out after {self._timeout:g} s: {other} never let {self._own.name} in"
        )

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
        """Handles a greeting, an answer to one, or the loss of a peer that is no member."""
        members, greeting = self._agent.members, None
        if message is not None and len(message) <= MAX_GREETING_BYTES:
            try:
                greeting = msgspec.msgpack.decode(message, type=Greeting)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                log.warning(
                    "%s sent no greeting. Does it run another release? %s", peer.name, error
                )
        answer = self._greeted.pop(peer, None)
        self._waiting.pop(peer, None)
        if greeting is None or (greeting.to, greeting.job) != (self._own.key, self._job):
            peer.close()
            if answer is not None:
                answer.settle(None)
        elif answer is not None and greeting.problems:
            answer.settle(error=self._refusal(greeting.problems, greeting.missing))
            peer.close()
        elif answer is not None:
            answer.settle((members.add(peer, greeting.setup), greeting))
        elif greeting.setup == self._own:  # the other end of `_connect_to_self`
            members.by_peer[peer] = members.connections[self._own.key]
        else:
            self._on_newcomer(peer, greeting.setup)

    def _refusal(self, problems: list[str], missing: list[int]) -> AnyshardError:
        if missing:
            return PeerTimeoutError(problems[0], missing)
        return MismatchError(list_problems(f"{self._own.name} can't join:", problems))
