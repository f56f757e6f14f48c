"""What subscribers and the hub say to each other.

Every rank of every job has one authenticated connection to the hub. Requests are
`[number, name, *arguments]` and replies `[number, value]`. A request with no number gets no reply,
and a reply with no number is a notice.
"""

from __future__ import annotations

from typing import NamedTuple

import msgspec

PROTOCOL = 6


class Offer(NamedTuple):
    """A publication that subscribers may claim."""

    serial: int  # counts publications, since versions may repeat or fall
    version: int


class Claim(msgspec.Struct):
    """A job's request to be served."""

    job: str
    name: str | None
    size: int
    pulled: int | None = None  # the serial that it doesn't want again
    expects: str | None = None  # the digest of the summary that it is ready for; None for any
    kind: str | None = None  # equal for jobs that can relay to each other
    insists: bool = False  # it has waited long enough for a relay


class Grant(NamedTuple):
    """The ranks of the publisher, or of a relay, now wait to send `offer`."""

    member: str  # what the hub calls the job. Its joint job to the publisher has this name too
    joint_job: str
    offer: Offer
    has_company: bool  # other jobs of its kind are connected


class ClaimReply(msgspec.Struct):
    """The hub's answer to a claim. It is empty if there is nothing new."""

    grant: Grant | None = None
    is_queued: bool = False  # for a relay
    # What is on offer, to a job that asked, or that expected something else.
    version: int | None = None
    summary: bytes = b""
    values: bytes = b""
