"""Who has which version, and who serves whom. It does no I/O.

The publisher serves the first job of each kind. The others queue for a job that has the version and
is idle, so their number doubles in each pull's time, and the publisher's traffic stays put.
"""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field

from anyshard.sync.protocol import Claim, Offer


@dataclass(eq=False)
class Member:
    """A subscribing job, for as long as its first rank stays connected."""

    claim: Claim  # its latest
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    pulling: int | None = None  # the serial that it is being sent
    holds: int | None = None  # the serial that it can pass on
    kind: str | None = None  # of either
    relay: Member | None = None  # that last served it, while the bridge to that lasts
    relay_bridge: str = ""
    is_relayed: bool = False  # whether its latest pull is from `relay`


class Fleet:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.versions: dict[str, int] = {}  # by name. A replica that has gone stays listed
        self.served: set[tuple[bool, str]] = set()  # the jobs that have the latest offer
        self._latest = 0  # its serial

    def open(self, offer: Offer) -> None:
        self._latest, self.served = offer.serial, set()

    def join(self, claim: Claim) -> Member:
        member = Member(claim)
        self.members[member.token] = member
        return member

    def company(self, member: Member) -> list[Member]:
        """The other jobs that want what this one does."""
        kind = member.claim.kind
        return [
            m for m in self.members.values() if kind and m.claim.kind == kind and m is not member
        ]

    def readers(self, relay: Member) -> list[Member]:
        """The jobs that it is serving now."""
        found = (m for m in self.members.values() if m.relay is relay)
        return [m for m in found if m.is_relayed and m.pulling is not None]

    def choose(self, member: Member) -> tuple[bool, Member | None]:
        """Whether a job may pull the latest offer now, and from which relay, if from any."""
        claim = member.claim
        if self.readers(member) and not claim.insists:  # it would write what they are reading
            return False, None
        alike = [m for m in self.company(member) if m.kind == claim.kind]
        busy = {m.relay for m in alike if m.is_relayed and m.pulling is not None}
        idle = [m for m in alike if m.holds == self._latest and m not in busy]
        if idle:
            return True, member.relay if member.relay in idle else idle[0]
        is_coming = any(self._latest in (m.holds, m.pulling) for m in alike)
        return claim.insists or not is_coming, None

    def start(self, member: Member, is_relayed: bool) -> None:
        member.pulling, member.holds, member.kind = self._latest, None, member.claim.kind
        member.is_relayed = is_relayed

    def finish(self, member: Member, holds: bool) -> None:
        """Counts a job whose pull has ended well. A replica that reconnects keeps its name."""
        claim, serial, member.pulling = member.claim, member.pulling, None
        member.holds = serial if holds else None
        if serial == self._latest:
            self.served.add((claim.name is None, claim.name or claim.job))
