"""The publisher's first rank listens, and decides who is served which publication.

Every rank of every job has one authenticated connection to it. Requests are
`[number, name, *arguments]` and replies `[number, value]`; a notice is a reply with no number.
The hub also holds the store through which each pair of jobs finds its direct connections.
"""

from __future__ import annotations

import secrets
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from anyshard.errors import MismatchError, PeerError
from anyshard.net.secure_channel import Channel, Peer

PROTOCOL = 1
_LATER = object()  # in place of a reply that is not ready


class Offer(NamedTuple):
    serial: int  # counts publications, since versions may repeat or fall
    version: int


@dataclass
class _Shelf:
    """One bridge's store."""

    values: dict[str, bytes] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    waiting: dict[str, list[tuple[Peer, int]]] = field(default_factory=lambda: defaultdict(list))


class Hub:
    def __init__(self, address: str, secret: str | bytes | None, size: int) -> None:
        self._identity, self._size = secrets.token_hex(8), size
        self._changed = threading.Condition()
        self._ranks: list[Peer] = []  # the publisher's own
        self._bridges: dict[Peer, str] = {}  # by each subscribing job's first rank
        self._shelves: dict[str, _Shelf] = {}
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
        with self._changed:
            self._offer, self._served, self._refusal = offer, set(), None
            self._latest = offer.serial
            _notify(list(self._bridges), "news")

    def retire(self) -> None:
        """Grants the offer no more. Ranks hear of it after every grant that was made."""
        with self._changed:
            if self._offer is not None:
                _notify(self._ranks, "retire", self._offer.serial)
                self._offer = None

    def report(self, serial: int, job: str, error: Exception | None) -> None:
        """How serving a job ended."""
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
                for waiters in self._shelves.pop(bridge).waiting.values():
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
            self._shelves[self._bridges[peer]] = _Shelf()
        if self._offer is None or self._offer.serial == pulled:
            return None
        _notify(self._ranks, "serve", self._bridges[peer], job, size, self._offer.serial)
        return [self._bridges[peer], self._offer]

    def _shelf(self, bridge: str) -> _Shelf:
        return self._shelves.get(bridge) or _Shelf()  # a dropped bridge's ranks are about to hear

    def _answer_set(self, peer: Peer, _: int, bridge: str, key: str, value: bytes) -> None:
        self._shelf(bridge).values[key] = value
        for waiter, number in self._shelf(bridge).waiting.pop(key, []):
            _send(waiter, number, value)

    def _answer_get(self, peer: Peer, number: int, bridge: str, key: str) -> Any:
        if bridge not in self._shelves:
            return None
        if key not in (shelf := self._shelves[bridge]).values:
            shelf.waiting[key].append((peer, number))
        return shelf.values.get(key, _LATER)

    def _answer_check(self, peer: Peer, _: int, bridge: str, keys: list[str]) -> bool:
        return all(key in self._shelf(bridge).values for key in keys)

    def _answer_add(self, peer: Peer, _: int, bridge: str, key: str, amount: int) -> int:
        counts = self._shelf(bridge).counts
        counts[key] += amount
        return counts[key]


def _send(peer: Peer, number: int | None, value: Any) -> None:
    with suppress(PeerError):  # `_on_gone` follows
        peer.send(msgspec.msgpack.encode([number, value]))


def _notify(peers: list[Peer], *notice: Any) -> None:
    for peer in peers:
        _send(peer, None, notice)
