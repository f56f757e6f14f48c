"""`Link`: a subscribing rank's connection to whichever publisher is at an address."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from anyshard import settings
from anyshard.comm.call import Call
from anyshard.errors import PeerError, PeerTimeoutError
from anyshard.runtime import collector
from anyshard.sync.hub_client import HubClient, HubStore
from anyshard.sync.joint_job import JointJob
from anyshard.sync.protocol import Claim, ClaimReply, Grant, Offer
from anyshard.sync.pull import Sides
from anyshard.sync.pull_runner import PullRunner
from anyshard.sync.relay import Relay

_SUCCESSION = 3.0  # seconds in which a new publisher may take a lost one's place unremarked


class Pulled(NamedTuple):
    """Identifies a publication, even across restarts of the publisher."""

    publisher: str
    offer: Offer


class Turn(NamedTuple):
    """A publication that the hub has granted, and that some job's ranks now wait to send."""

    publisher: str
    grant: Grant
    joint_job: PullRunner

    @property
    def is_relayed(self) -> bool:
        return self.grant.joint_job != self.grant.member

    @property
    def pulled(self) -> Pulled:
        return Pulled(self.publisher, self.grant.offer)


class _WaitVote(msgspec.Struct, array_like=True):
    """How the wait for a publication stands. The first rank's reply and clock decide."""

    publisher: str | None  # that this rank is connected to
    reply: ClaimReply
    is_late: bool
    is_lost: bool  # the publisher has gone, and no successor has come


class Link:
    """The connection to the hub.

    Methods that take a `call` are collective; only rank 0 asks the hub.
    """

    def __init__(self, address: str, secret: str | bytes | None, index: int, size: int) -> None:
        self.relay: Relay | None = None
        self._address, self._index, self._size = address, index, size
        self._news = threading.Event()
        self._joint_jobs: dict[str, JointJob] = {}  # to the publisher, and to the last relay
        self._dropped = ""  # the last joint job that the hub has dropped
        self._publisher: str | None = None  # whom all ranks were last connected to
        self.client = HubClient(secret, self._on_notice)

    @property
    def publisher_size(self) -> int:
        """How many ranks of the publisher's come before this job's in their joint job."""
        return self.client.publisher_size

    def tell_done(self, can_relay: bool) -> None:
        """Tells the hub that every rank has finished the pull."""
        if self._index == 0:
            with suppress(PeerError):  # the weights are here, whatever has become of the publisher
                self.client.ask("done", can_relay)

    def tell_version(self, name: str, pulled: Pulled) -> None:
        if self._index == 0 and self.client.publisher == pulled.publisher:
            self.client.tell("runs", name, pulled.offer.version)

    def give_up_relay(self, turn: Turn) -> None:
        """Has the hub drop the relay that was to serve this turn."""
        self.client.tell("spoil", turn.grant.joint_job)

    def has_news(self, call: Call, pulled: Pulled | None) -> bool:
        """Whether something other than `pulled` is on offer."""
        is_new = False
        if self._publisher is not None and self._publishers(call) != [self._publisher]:
            self.reset()
        if self._connect(call, 0) and self._index == 0:
            with suppress(PeerError):
                offer = self.client.ask("peek")
                is_new = offer is not None and Offer(*offer).serial != self._serial(pulled)
        return bool(call.gather(is_new, bool)[0].value)

    def describe(self, call: Call, seconds: float) -> ClaimReply:
        return self._await(call, seconds, lambda _: self.client.ask("describe"))

    def claim(
        self, call: Call, seconds: float, claim: Claim, pulled: Pulled | None
    ) -> Turn | ClaimReply:
        """Waits for a turn to pull a publication other than `pulled`.

        If the offer is not the one that the claim expects, it returns the offer instead.
        """

        def ask(insists: bool) -> Any:
            own = msgspec.structs.replace(claim, pulled=self._serial(pulled), insists=insists)
            return self.client.ask("claim", own)

        reply = self._await(call, seconds, ask)
        return reply if reply.grant is None else self._take(call, reply.grant, bool(claim.kind))

    def _await(self, call: Call, seconds: float, ask: Callable[[bool], Any]) -> ClaimReply:
        """Waits in short steps, in which the ranks see each other's failures.

        A job that has to queue for a relay does so for half of `seconds`, whatever is left of them.
        """
        deadline, give_up, patience = time.monotonic() + seconds, math.inf, math.inf
        while True:
            collector.limit_pause()
            pause = max(min(settings.pause(), deadline - time.monotonic()), 0)
            had_one, reply = self._publisher is not None, ClaimReply()
            self._news.clear()
            if is_connected := self._connect(call, pause):
                give_up = math.inf
                if self._index == 0:
                    with suppress(PeerError):
                        reply = msgspec.convert(ask(time.monotonic() >= patience), ClaimReply)
            now = time.monotonic()
            own = _WaitVote(self.client.publisher, reply, now >= deadline, now >= give_up)
            votes: list[_WaitVote] = [vote for vote, _ in call.gather(own, _WaitVote)]
            first = votes[0]
            if is_connected and any(vote.publisher != self._publisher for vote in votes):
                self.reset()
                give_up = min(time.monotonic() + _SUCCESSION, deadline)
                if had_one:  # look for a successor at least once
                    continue
            elif first.reply.grant is not None or first.reply.version is not None:
                return first.reply
            if first.reply.is_queued:
                patience = min(patience, now + seconds / 2)
                pause = max(min(settings.pause(), patience - now), 0)
            elif first.is_lost:
                raise PeerError(
                    f"the publisher at {self._address} has died or closed; "
                    "call again to wait for its successor"
                )
            elif first.is_late:
                what = "published nothing new" if is_connected else "did not answer"
                raise PeerTimeoutError(
                    f"the publisher at {self._address} {what} within {seconds:g} s"
                )
            if self._publisher is not None and self._index == 0:
                self._news.wait(pause)

    def _take(self, call: Call, grant: Grant, relays: bool) -> Turn:
        """Takes up a grant, with a new joint job if it is the first from that job."""
        assert self._publisher is not None
        is_relayed = grant.joint_job != grant.member
        try:
            with call.attempt():
                if self.relay is not None:
                    self.relay.stop()  # its tensors are about to change
                elif relays:
                    self.relay = Relay(self.client, self._address, self._index, grant.member)
                    self.client.ask("enlist", grant.member, grant.joint_job)
                if grant.joint_job not in self._joint_jobs:
                    if is_relayed:
                        for name in self._joint_jobs.keys() - {grant.member}:
                            self._joint_jobs.pop(name).close()
                    senders = self._size if is_relayed else self.client.publisher_size
                    store, sides = (
                        HubStore(self.client, grant.joint_job),
                        Sides(senders, self._size),
                    )
                    joint_job = JointJob(store, self._address, sides, senders + self._index)
                    self._joint_jobs[grant.joint_job] = joint_job
        except BaseException:
            self.reset()
            raise
        if self._dropped == grant.joint_job:
            self._joint_jobs[grant.joint_job].interrupt("the relay has gone")
        return Turn(self._publisher, grant, self._joint_jobs[grant.joint_job])

    def _connect(self, call: Call, seconds: float) -> bool:
        """Tries for `seconds` to connect all ranks to one publisher, unless they have been."""
        if self._publisher is not None:
            return True
        with call.attempt():
            try:
                if self.client.publisher is None:
                    self.client.connect(self._address, seconds)
            except PeerError as error:
                if isinstance(error, PermissionError):
                    raise
        publishers = self._publishers(call)
        self._publisher = publishers[0] if len(publishers) == 1 else None
        return self._publisher is not None

    def _publishers(self, call: Call) -> list[str | None]:
        """The distinct publishers that the ranks are connected to, with None for none."""
        return [publisher for publisher, _ in call.gather(self.client.publisher, str | None)]

    def _serial(self, pulled: Pulled | None) -> int | None:
        """A publication's serial number, or None if it came from an earlier publisher."""
        return pulled.offer.serial if pulled and pulled.publisher == self._publisher else None

    def _on_notice(self, notice: str, *arguments: Any) -> None:
        if notice == "drop":
            self._dropped = arguments[0]
        for name, joint_job in list(self._joint_jobs.items()):
            if notice == "gone" or name == self._dropped:
                joint_job.interrupt(arguments[0] if notice == "gone" else "the relay has gone")
        if (relay := self.relay) is not None:
            relay.server.on_notice(notice, *arguments)
        self._news.set()

    def reset(self) -> None:
        """Drops the connection, which makes the other jobs drop their ends of the joint jobs."""
        joint_jobs, relay = self._joint_jobs, self.relay
        self._joint_jobs, self.relay, self._publisher = {}, None, None
        self.client.hang_up()
        for joint_job in joint_jobs.values():
            joint_job.close()
        if relay is not None:
            relay.server.close()

    def close(self) -> None:
        self.reset()
        self.client.close()
