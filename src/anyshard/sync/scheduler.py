"""Decides which job serves which subscriber, from who has which version. No I/O.

The publisher serves the first job of each kind. The others queue for a job that has the version and
is idle, so their number doubles in each pull's time, and the publisher's traffic stays put. A job
in a queue gets that version even if a newer one comes, since those who have it wait for the queue.
"""

from __future__ import annotations

import math
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from anyshard.sync.protocol import Claim, Offer

LEASE = 5.0  # seconds for which a job keeps its place in a queue without asking again


@dataclass(eq=False)
class Wave:
    """The spread of one version among subscribers with the same targets.

    The dicts are ordered sets.
    """

    offer: Offer
    kind: str | None
    queue: dict[SubscriberRecord, float] = field(default_factory=dict)  # with when each last asked
    pulling: set[SubscriberRecord] = field(default_factory=set)
    idle: dict[SubscriberRecord, None] = field(default_factory=dict)  # they have it, and no reader

    @property
    def is_alive(self) -> bool:
        return bool(self.pulling or self.idle)


@dataclass(eq=False)
class SubscriberRecord:
    """A subscribing job, for as long as its first rank stays connected."""

    claim: Claim  # its latest
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    awaits: Wave | None = None
    pulls: Wave | None = None
    holds: Wave | None = None
    source: SubscriberRecord | None = None  # the relay that it is pulling from
    reader: SubscriberRecord | None = None  # that is pulling from it
    relay: SubscriberRecord | None = None  # that last served it, while the joint job to that lasts
    relay_joint_job: str = ""

    @property
    def is_needed(self) -> bool:
        """Whether other jobs are reading its targets, or waiting to."""
        wave = self.holds
        return bool(self.reader or (wave and wave.queue and wave is not self.awaits))


class SourceChoice(NamedTuple):
    """Who is to serve a subscriber."""

    offer: Offer
    relay: SubscriberRecord | None


class Scheduler:
    """The hub's queues of subscribers."""

    def __init__(self) -> None:
        self.versions: dict[str, int] = {}  # by name. A replica that has gone stays listed
        self.served: set[tuple[bool, str]] = set()  # the jobs that have the latest offer
        self.offer: Offer | None = None  # that the publisher can serve
        self._latest = 0  # its serial
        self._waves: dict[tuple[int, str | None], Wave] = {}
        self._kinds: Counter[str | None] = Counter()
        self._freed: list[SubscriberRecord] = []  # relays that may have been waiting to pull

    def open(self, offer: Offer) -> None:
        self.offer, self._latest, self.served = offer, offer.serial, set()
        self._waves = {k: w for k, w in self._waves.items() if w.is_alive or w.queue}

    def join(self, claim: Claim) -> SubscriberRecord:
        self._kinds[claim.kind] += 1
        return SubscriberRecord(claim)

    def leave(self, member: SubscriberRecord) -> None:
        self.renew(member, member.claim)
        self.release(member)
        self._unqueue(member)
        self._kinds[member.claim.kind] -= 1

    def renew(self, member: SubscriberRecord, claim: Claim) -> None:
        """Takes a job's next claim. Any pull that it hasn't finished has failed."""
        if member.source is not None and member.pulls is not None:  # it is still owed that version
            member.awaits, member.pulls.queue[member] = member.pulls, math.inf
        self._end_pull(member)
        self._kinds.update({claim.kind: 1})
        self._kinds.subtract({member.claim.kind: 1})
        member.claim, wave = claim, member.awaits
        if wave and (wave.kind != claim.kind or not (wave.is_alive or wave.offer == self.offer)):
            self._unqueue(member)

    def has_company(self, member: SubscriberRecord) -> bool:
        return member.claim.kind is not None and self._kinds[member.claim.kind] > 1

    def owe(self, member: SubscriberRecord, now: float) -> None:
        """Queues a job for the current offer, unless it is queued already."""
        if (wave := member.awaits) is None:
            assert self.offer is not None
            key = self.offer.serial, member.claim.kind
            wave = member.awaits = self._waves.setdefault(key, Wave(self.offer, key[1]))
        wave.queue[member] = now

    def choose(self, member: SubscriberRecord) -> SourceChoice | None:
        """Starts a queued job's pull, if it may begin now."""
        wave, insists = member.awaits, member.claim.insists
        assert wave is not None
        if member.is_needed and not insists:
            return None
        relay = member.relay if member.relay in wave.idle else None
        relay = relay or next((each for each in wave.idle if each is not member), None)
        is_coming = wave.kind is not None and bool(wave.pulling)
        if relay is None and (wave.offer != self.offer or (is_coming and not insists)):
            if insists:  # so it will ask for the newest
                self._unqueue(member)
            return None
        self.release(member)
        self._unqueue(member)
        if relay is not None:
            del wave.idle[relay]
            relay.reader = member
        wave.pulling.add(member)
        member.pulls, member.source = wave, relay
        return SourceChoice(wave.offer, relay)

    def finish(self, member: SubscriberRecord, holds: bool) -> None:
        """Counts a job whose pull has ended well. A replica that reconnects keeps its name."""
        claim, wave = member.claim, member.pulls
        self._end_pull(member)
        if wave is not None and holds:
            member.holds, wave.idle[member] = wave, None
        if wave is not None and wave.offer.serial == self._latest:
            self.served.add((claim.name is None, claim.name or claim.job))

    def release(self, relay: SubscriberRecord) -> None:
        """Stops using a job as a relay."""
        if relay.holds is not None:
            relay.holds.idle.pop(relay, None)
            relay.holds = None

    def is_busy(self) -> bool:
        """Whether any job is in a queue, or is pulling from a relay."""
        waves = self._waves.values()
        return any(w.queue or any(each.source for each in w.pulling) for w in waves)

    def expire(self, now: float) -> None:
        for wave in self._waves.values():
            for member in [each for each, asked in wave.queue.items() if asked < now - LEASE]:
                self._unqueue(member)

    def due(self) -> Iterator[SubscriberRecord]:
        """The queued jobs that should ask again: no more than can be served."""
        freed, self._freed = self._freed, []
        yield from (member for member in freed if member.awaits and not member.is_needed)
        for wave in self._waves.values():
            count = len(wave.idle) if wave.is_alive else 1 if wave.offer == self.offer else None
            yield from islice((each for each in wave.queue if not each.is_needed), count)

    def _end_pull(self, member: SubscriberRecord) -> None:
        if member.pulls is not None:
            member.pulls.pulling.discard(member)
        if (relay := member.source) is not None and relay.reader is member:
            relay.reader = None
            self._freed.append(relay)
            if relay.holds is not None:
                relay.holds.idle[relay] = None
        member.pulls = member.source = None

    def _unqueue(self, member: SubscriberRecord) -> None:
        if (wave := member.awaits) is not None:
            member.awaits = None
            del wave.queue[member]
            if not wave.queue and wave.offer != self.offer:
                self._freed += wave.idle
