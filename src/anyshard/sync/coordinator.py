"""The hub, on the publisher's first rank, which decides who is served what; and its clients.

Every rank of every job has one authenticated connection to it. Requests are
`[number, name, *arguments]` and replies `[number, value]`; a notice is a reply with no number.
The hub also holds the store through which each pair of jobs finds its direct connections.
"""

from __future__ import annotations

import itertools
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist

from anyshard import settings
from anyshard.errors import MismatchError, PeerError, PeerTimeoutError
from anyshard.net.secure_channel import Channel, Peer

PROTOCOL = 2
_LATER = object()  # in place of a reply that is not ready


class Offer(NamedTuple):
    """A publication that subscribers may claim."""

    serial: int  # counts publications, since versions may repeat or fall
    version: int


class Grant(NamedTuple):
    """The hub's answer to a claim: the publisher's ranks now wait to send `offer`."""

    bridge: str
    offer: Offer


@dataclass
class _PullStore:
    """The key-value store through which the ranks of one bridge find each other."""

    values: dict[str, bytes] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    waiting: dict[str, list[tuple[Peer, int]]] = field(default_factory=lambda: defaultdict(list))


class Hub:
    """Listens at `address` for the `size` ranks of its own job, and for subscribers."""

    def __init__(self, address: str, secret: str | bytes | None, size: int) -> None:
        self._identity, self._size = secrets.token_hex(8), size
        self._changed = threading.Condition()
        self._ranks: list[Peer] = []  # the publisher's own
        self._bridges: dict[Peer, str] = {}  # by each subscribing job's first rank
        self._stores: dict[str, _PullStore] = {}
        self._offer: Offer | None = None
        self._latest = 0  # the last offer's serial, which outlives the offer
        self._served: set[str] = set()
        self._refusal: MismatchError | None = None
        self._channel = Channel(self._on_message, self._on_gone, secret=secret)
        try:
            self.address = self._channel.listen(address)
        except BaseException:
            self._channel.close()
            raise

    def open(self, offer: Offer) -> None:
        """Starts granting `offer`, and tells the subscribers."""
        with self._changed:
            self._offer, self._served, self._refusal = offer, set(), None
            self._latest = offer.serial
            _notify(list(self._bridges), "news")

    def retire(self) -> None:
        """Stops granting the offer. The ranks hear of this after every grant that was made."""
        with self._changed:
            if self._offer is not None:
                _notify(self._ranks, "retire", self._offer.serial)
                self._offer = None

    def report(self, serial: int, job: str, error: Exception | None) -> None:
        """Records how serving a job ended."""
        with self._changed:
            if serial == self._latest and error is None:
                self._served.add(job)
            elif serial == self._latest and isinstance(error, MismatchError):
                self._refusal = error
            self._changed.notify_all()

    def progress(self, wanted: int, seconds: float) -> tuple[int, MismatchError | None]:
        """How many jobs have the last offer, and why one could not. Waits a little for either."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._served) >= wanted or self._refusal, seconds)
            return len(self._served), self._refusal

    def close(self) -> None:
        self._channel.close()

    def _on_message(self, peer: Peer, data: memoryview) -> None:
        number, name, *arguments = msgspec.msgpack.decode(data)
        with self._changed:
            reply = getattr(self, f"_answer_{name}")(peer, number, *arguments)
        if reply is not _LATER:
            _send(peer, number, reply)

    def _on_gone(self, peer: Peer) -> None:
        with self._changed:
            if peer in self._ranks:  # nothing can be served now, and subscribers should know
                self._channel.close()
            elif bridge := self._bridges.pop(peer, None):
                for waiters in self._stores.pop(bridge).waiting.values():
                    for waiter, number in waiters:
                        _send(waiter, number, None)
                _notify(self._ranks, "drop", bridge)

    def _answer_hello(self, peer: Peer, _: int) -> list[Any]:
        return [PROTOCOL, self._identity, self._size]

    def _answer_enlist(self, peer: Peer, _: int) -> None:
        self._ranks.append(peer)

    def _answer_peek(self, peer: Peer, _: int) -> Offer | None:
        return self._offer

    def _answer_claim(self, peer: Peer, _: int, job: str, size: int, pulled: int | None) -> Any:
        if peer not in self._bridges:
            self._bridges[peer] = secrets.token_hex(8)
            self._stores[self._bridges[peer]] = _PullStore()
        if self._offer is None or self._offer.serial == pulled:
            return None
        _notify(self._ranks, "serve", self._bridges[peer], job, size, self._offer.serial)
        return Grant(self._bridges[peer], self._offer)

    def _store(self, bridge: str) -> _PullStore:
        """An empty one for a dropped bridge, whose ranks are about to hear of that."""
        return self._stores.get(bridge) or _PullStore()

    def _answer_set(self, peer: Peer, _: int, bridge: str, key: str, value: bytes) -> None:
        self._store(bridge).values[key] = value
        for waiter, number in self._store(bridge).waiting.pop(key, []):
            _send(waiter, number, value)

    def _answer_get(self, peer: Peer, number: int, bridge: str, key: str) -> Any:
        if bridge not in self._stores:
            return None
        if key not in (store := self._stores[bridge]).values:
            store.waiting[key].append((peer, number))
        return store.values.get(key, _LATER)

    def _answer_check(self, peer: Peer, _: int, bridge: str, keys: list[str]) -> bool:
        return all(key in self._store(bridge).values for key in keys)

    def _answer_add(self, peer: Peer, _: int, bridge: str, key: str, amount: int) -> int:
        counts = self._store(bridge).counts
        counts[key] += amount
        return counts[key]


def _send(peer: Peer, number: int | None, value: Any) -> None:
    with suppress(PeerError):  # `_on_gone` follows
        peer.send(msgspec.msgpack.encode([number, value]))


def _notify(peers: list[Peer], *notice: Any) -> None:
    for peer in peers:
        _send(peer, None, notice)


class HubClient:
    """One rank's connection to the hub.

    `on_notice(name, *arguments)` is called on the channel's thread for each of the hub's notices,
    and with "gone" when the hub is lost.
    """

    def __init__(self, secret: str | bytes | None, on_notice: Callable[..., object]) -> None:
        self.publisher: str | None = None  # while connected; a restarted publisher has another
        self.publisher_size = 0
        self._on_notice = on_notice
        self._peer: Peer | None = None
        self._numbers = itertools.count()
        self._pending: dict[int, futures.Future[Any]] = {}
        self._channel = Channel(self._on_message, self._on_gone, secret=secret)

    def connect(self, address: str, timeout: float) -> None:
        self._peer = self._channel.connect(address, timeout)
        self._peer.name = f"the publisher at {address}"
        protocol, *greeting = self.ask("hello")
        if protocol != PROTOCOL:
            self.hang_up()
            raise MismatchError(
                f"the publisher at {address} speaks protocol {protocol}, and this process "
                f"{PROTOCOL}: install one release of anyshard in both jobs"
            )
        self.publisher, self.publisher_size = greeting

    def ask(self, name: str, *arguments: Any) -> Any:
        if (peer := self._peer) is None:
            raise PeerError("the publisher has gone")
        number = next(self._numbers)
        reply = self._pending[number] = futures.Future()
        try:
            peer.send(msgspec.msgpack.encode([number, name, *arguments]))
            if not futures.wait([reply], seconds := settings.timeout()).done:
                raise PeerTimeoutError(f"{peer.name} did not answer within {seconds:g} s")
            return reply.result()
        finally:
            self._pending.pop(number, None)

    def peek(self) -> Offer | None:
        """What is on offer now."""
        reply = self.ask("peek")
        return None if reply is None else msgspec.convert(reply, Offer)

    def claim(self, job: str, size: int, pulled: int | None) -> Grant | None:
        """Asks that a job be served, unless the offer has the serial that it has `pulled`."""
        reply = self.ask("claim", job, size, pulled)
        return None if reply is None else msgspec.convert(reply, Grant)

    def hang_up(self) -> None:
        if (peer := self._peer) is not None:
            self._fail("the connection to the publisher was closed")
            peer.close()

    def close(self) -> None:
        self.hang_up()
        self._channel.close()

    def _on_message(self, peer: Peer, data: memoryview) -> None:
        number, value = msgspec.msgpack.decode(data)
        if number is None:
            self._on_notice(*value)
        elif (reply := self._pending.pop(number, None)) is not None:
            reply.set_result(value)

    def _on_gone(self, peer: Peer) -> None:
        if peer is self._peer:
            self._fail(reason := f"{peer.name} has gone: {peer.gone}")
            self._on_notice("gone", reason)

    def _fail(self, reason: str) -> None:
        self._peer = self.publisher = None
        for number in list(self._pending):
            if (reply := self._pending.pop(number, None)) is not None:
                reply.set_exception(PeerError(reason))


class HubStore(dist.Store):
    """A c10d store kept by the hub, with the methods that we, Gloo and NCCL use.

    Unlike TCPStore, it is authenticated.
    """

    def __init__(self, client: HubClient, bridge: str) -> None:
        super().__init__()
        self._client, self._bridge = client, bridge

    def set(self, key: str, value: str | bytes) -> None:
        self._client.ask(
            "set", self._bridge, key, value.encode() if isinstance(value, str) else value
        )

    def get(self, key: str) -> bytes:
        value: bytes | None = self._client.ask("get", self._bridge, key)
        if value is None:
            raise PeerError("the subscriber has gone")
        return value

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return bool(self._client.ask("check", self._bridge, keys))

    def add(self, key: str, value: int) -> int:
        return int(self._client.ask("add", self._bridge, key, value))

    def clone(self) -> HubStore:
        return self
