"""The hub runs on the publisher's first rank, and tells ranks which subscriber to serve.

It also holds the store through which each pair of jobs finds its direct connections.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from anyshard.errors import MismatchError, PeerError
from anyshard.net.secure_channel import Channel, Peer
from anyshard.sync.messages import Document
from anyshard.sync.protocol import PROTOCOL, Claim, ClaimReply, Grant, Offer
from anyshard.sync.scheduler import Scheduler, SourceChoice, SubscriberRecord

_LATER = object()  # in place of a reply that is not ready


@dataclass
class _PullStore:
    """The key-value store through which the ranks of one joint job find each other."""

    values: dict[str, bytes] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    waiting: dict[str, list[tuple[Peer, int]]] = field(default_factory=lambda: defaultdict(list))


class Hub:
    """Listens at `address` for the `size` ranks of its own job, and for subscribers."""

    def __init__(self, address: str, secret: str | bytes | None, size: int) -> None:
        self._identity, self._size = secrets.token_hex(8), size
        self._changed = threading.Condition()
        self._ranks: list[Peer] = []  # the publisher's own
        self._scheduler = Scheduler()
        self._members: dict[Peer, SubscriberRecord] = {}  # by each subscribing job's first rank
        self._leaders: dict[SubscriberRecord, Peer] = {}  # and back
        self._by_joint_job: dict[
            str, SubscriberRecord
        ] = {}  # whose it is, to the publisher or to a relay
        self._clients: dict[SubscriberRecord, set[SubscriberRecord]] = defaultdict(
            set
        )  # with a joint job to each relay
        self._rank_peers: dict[
            SubscriberRecord, list[Peer]
        ] = {}  # all the ranks of the jobs that relay
        self._crewed: dict[Peer, SubscriberRecord] = {}  # and back
        self._awaiting: set[Peer] = set()  # first ranks that want to hear of the next offer
        self._stores: dict[str, _PullStore] = {}
        self._offer: Offer | None = None  # that new claims can get
        self._expired_at = 0.0
        self._latest = 0  # the last offer's serial, which outlives the offer
        self._described, self._digest = ClaimReply(), ""
        self._refusal: MismatchError | None = None
        self._channel = Channel(self._on_message, self._on_gone, secret=secret)
        try:
            self.address = self._channel.listen(address)
        except BaseException:
            self._channel.close()
            raise

    def open(self, offer: Offer, summary: Document, values: bytes) -> None:
        """Starts granting `offer`, and tells the subscribers."""
        with self._changed:
            self._offer, self._latest, self._refusal = offer, offer.serial, None
            self._described = ClaimReply(version=offer.version, summary=summary.data, values=values)
            self._digest = summary.digest
            self._scheduler.open(offer)
            _notify(self._awaiting, "news")
            self._awaiting = set()

    def drain(self, seconds: float) -> bool:
        """Takes no new claims. Says whether the queues and relays are done, after a short wait."""
        with self._changed:
            self._offer = None
            self._expire()
            return self._changed.wait_for(lambda: not self._scheduler.is_busy(), seconds)

    def retire(self) -> None:
        """Stops granting the offer. The ranks hear of this after every grant that was made."""
        with self._changed:
            if self._scheduler.offer is not None:
                _notify(self._ranks, "retire", self._scheduler.offer.serial)
                self._offer = self._scheduler.offer = None

    def progress(self, wanted: int, seconds: float) -> tuple[int, MismatchError | None]:
        """How many jobs have the last offer, and why one could not. Waits a little for either."""
        scheduler = self._scheduler
        with self._changed:
            self._changed.wait_for(
                lambda: len(scheduler.served) >= wanted or self._refusal, seconds
            )
            return len(scheduler.served), self._refusal

    def close(self) -> None:
        self._channel.close()

    def _on_message(self, peer: Peer, data: memoryview) -> None:
        number, name, *arguments = msgspec.msgpack.decode(data)
        with self._changed:
            reply = getattr(self, f"_answer_{name}")(peer, number, *arguments)
        if reply is not _LATER and number is not None:
            _send(peer, number, reply)

    def _on_gone(self, peer: Peer) -> None:
        with self._changed:
            if peer in self._ranks:  # nothing can be served now, and subscribers should know
                self._channel.close()
                return
            self._awaiting.discard(peer)
            if (crewed := self._crewed.pop(peer, None)) is not None:
                self._release(crewed)
            if (member := self._members.pop(peer, None)) is not None:
                self._release(member)
                self._part(member)
                self._drop(member.token, self._ranks)
                self._scheduler.leave(member)
                for table in (self._leaders, self._rank_peers, self._clients):
                    table.pop(member, None)
                self._wake_the_queue()

    def _drop(self, joint_job: str, ranks: Iterable[Peer]) -> None:
        del self._by_joint_job[joint_job]
        for waiters in self._stores.pop(joint_job).waiting.values():
            for waiter, number in waiters:
                _send(waiter, number, None)
        _notify(ranks, "drop", joint_job)

    def _part(self, member: SubscriberRecord) -> None:
        """Drops the joint job between the publisher and a job's relay."""
        if (relay := member.relay) is not None:
            self._drop(
                member.relay_joint_job,
                self._rank_peers.get(relay, []) + self._rank_peers.get(member, []),
            )
            self._clients[relay].discard(member)
            member.relay = None

    def _release(self, relay: SubscriberRecord) -> None:
        """Sends no more jobs to a relay, and ends the pulls from it."""
        self._scheduler.release(relay)
        for member in list(self._clients.get(relay, ())):
            self._part(member)
        self._wake_the_queue()

    def _wake_the_queue(self) -> None:
        _notify({self._leaders[member] for member in self._scheduler.due()}, "news")
        self._changed.notify_all()

    def _expire(self) -> None:
        if (now := time.monotonic()) > self._expired_at + 1:
            self._expired_at = now
            self._scheduler.expire(now)

    def _answer_refuse(self, peer: Peer, _: int, serial: int, reason: str) -> None:
        """Records why a job could not be served, for the publisher to raise."""
        if serial == self._latest:
            self._refusal = self._refusal or MismatchError(reason)
            self._changed.notify_all()

    def _answer_hello(self, peer: Peer, _: int) -> list[Any]:
        return [PROTOCOL, self._identity, self._size]

    def _answer_enlist(self, peer: Peer, _: int, token: str | None, joint_job: str = "") -> None:
        """Registers a rank of the publisher, or of a relaying job, with the hub."""
        if token is None:
            self._ranks.append(peer)
        elif (member := self._by_joint_job.get(token)) is not None:
            self._rank_peers.setdefault(member, []).append(peer)
            self._crewed[peer] = member
            if joint_job not in self._stores:  # the rank was not there to hear of that
                _notify([peer], "drop", joint_job)

    def _answer_peek(self, peer: Peer, _: int) -> Offer | None:
        return self._offer

    def _answer_describe(self, peer: Peer, _: int) -> ClaimReply:
        self._awaiting.add(peer)
        return ClaimReply() if self._offer is None else self._described

    def _answer_subscribers(self, peer: Peer, _: int) -> dict[str, int]:
        return dict(self._scheduler.versions)

    def _answer_claim(self, peer: Peer, _: int, said: Any) -> ClaimReply:
        claim, scheduler = msgspec.convert(said, Claim), self._scheduler
        if (member := self._members.get(peer)) is None:
            member = self._members[peer] = scheduler.join(claim)
            self._leaders[member] = peer
            self._open_joint_job(member.token, member)
        if member.source is not None:
            self._release(member.source)  # which has failed it
        self._expire()
        scheduler.renew(member, claim)
        self._awaiting.add(peer)
        if member.awaits is None:
            if self._offer is None or self._offer.serial == claim.pulled:
                return ClaimReply()
            if claim.expects not in (None, self._digest):
                return self._described
        scheduler.owe(member, time.monotonic())
        if (choice := scheduler.choose(member)) is None:
            return ClaimReply(is_queued=True)
        return ClaimReply(self._grant(member, choice))

    def _open_joint_job(self, name: str, member: SubscriberRecord) -> None:
        self._stores[name], self._by_joint_job[name] = _PullStore(), member

    def _grant(self, member: SubscriberRecord, choice: SourceChoice) -> Grant:
        if member.reader is not None:
            self._part(member.reader)
        (offer, relay), joint_job, size = choice, member.token, member.claim.size
        if relay is None:
            _notify(self._ranks, "serve", joint_job, self._size, size, offer.serial)
        else:
            if member.relay is not relay:
                self._part(member)
                member.relay, member.relay_joint_job = relay, secrets.token_hex(8)
                self._clients[relay].add(member)
                self._open_joint_job(member.relay_joint_job, member)
            _notify(self._ranks, "forget", joint_job)
            joint_job = member.relay_joint_job
            _notify(self._rank_peers[relay], "serve", joint_job, size, size, offer.serial)
        return Grant(member.token, joint_job, offer, self._scheduler.has_company(member))

    def _answer_done(self, peer: Peer, _: int, holds: bool) -> None:
        member = self._members[peer]
        self._scheduler.finish(
            member, holds and len(self._rank_peers.get(member, ())) == member.claim.size
        )
        self._wake_the_queue()

    def _answer_runs(self, peer: Peer, _: int, name: str, version: int) -> None:
        self._scheduler.versions[name] = version

    def _answer_release(self, peer: Peer, _: int, token: str) -> None:
        """Sends no more jobs to a relay, and lets those that it has go on."""
        if (member := self._by_joint_job.get(token)) is not None:
            self._scheduler.release(member)
            self._wake_the_queue()

    def _answer_spoil(self, peer: Peer, _: int, joint_job: str) -> None:
        """Ends a pull from a relay, which either end has given up."""
        if (member := self._by_joint_job.get(joint_job)) is not None and member.relay is not None:
            self._release(member.relay)

    def _store(self, joint_job: str) -> _PullStore:
        """A joint job's store. A dropped one gets an empty store, until its ranks hear of that."""
        return self._stores.get(joint_job) or _PullStore()

    def _answer_set(self, peer: Peer, _: int, joint_job: str, key: str, value: bytes) -> None:
        self._store(joint_job).values[key] = value
        for waiter, number in self._store(joint_job).waiting.pop(key, []):
            _send(waiter, number, value)

    def _answer_delete(self, peer: Peer, _: int, joint_job: str, keys: list[str]) -> None:
        for key in keys:
            self._store(joint_job).values.pop(key, None)

    def _answer_get(self, peer: Peer, number: int, joint_job: str, key: str) -> Any:
        if joint_job not in self._stores:
            return None
        if key not in (store := self._stores[joint_job]).values:
            store.waiting[key].append((peer, number))
        return store.values.get(key, _LATER)

    def _answer_check(self, peer: Peer, _: int, joint_job: str, keys: list[str]) -> bool:
        return all(key in self._store(joint_job).values for key in keys)

    def _answer_add(self, peer: Peer, _: int, joint_job: str, key: str, amount: int) -> int:
        counts = self._store(joint_job).counts
        counts[key] += amount
        return counts[key]


def _send(peer: Peer, number: int | None, value: Any) -> None:
    with suppress(PeerError):  # `_on_gone` follows
        peer.send(msgspec.msgpack.encode([number, value]))


def _notify(peers: Iterable[Peer], *notice: Any) -> None:
    for peer in peers:
        _send(peer, None, notice)
