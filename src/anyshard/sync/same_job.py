"""Pulls by engines that run in the trainer's own processes.

Every rank is then both a source and a target, so a pull is a move within the job: it needs no hub
and no second set of connections, and on accelerators it goes through NCCL.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from anyshard.comm.call import Call
from anyshard.comm.world import as_group
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.move.shards import Shards
from anyshard.state.describe import PlanCache
from anyshard.sync.contents import Contents
from anyshard.sync.link import Pulled, Turn
from anyshard.sync.messages import Document
from anyshard.sync.protocol import Claim, ClaimReply, Grant, Offer
from anyshard.sync.pull import Sides
from anyshard.sync.pull_runner import Agreed, PullRunner


class SameJobPublisher:
    """As `Publisher`, for one `Subscriber` of the whole job, which takes this as its address."""

    def __init__(self) -> None:
        self.group = as_group(None)
        self.offer = Offer(serial=0, version=-1)
        self.summary: Document | None = None  # None while nothing is on offer
        self.sources: Mapping[str, Shards] = {}
        self._summaries = PlanCache[Document](1)

    @property
    def address(self) -> SameJobPublisher:
        return self

    def __str__(self) -> str:
        return "this job"

    @contextmanager
    def serving(self, state: Any, *, merge: bool = False) -> Iterator[None]:
        """Offers the live tensors as the next version, within the block. Collective."""
        contents = Contents(self.group, state, merge)
        summary = self.group.run("publish", lambda c: contents.summary(c, self._summaries, {}))
        self.offer = Offer(self.offer.serial + 1, self.offer.version + 1)
        self.summary, self.sources = summary, contents.local.shards
        try:
            with self.group.refusing("publish"):
                yield
            self.group.run("publish", lambda call: call.gather(None))
        finally:
            self.summary, self.sources = None, {}

    def close(self, *_: object) -> None:
        """It holds nothing between two publications."""

    __exit__ = close


class _SameJobRunner(PullRunner):
    def __init__(self, publisher: SameJobPublisher) -> None:
        group = publisher.group.named("pulls from this job")
        super().__init__(group, Sides(0, len(group.ranks)))
        self._publisher = publisher

    def open(
        self, documents: list[Document], sources: Mapping[str, Shards], device: torch.device | None
    ) -> Agreed:
        assert self._publisher.summary is not None
        known = dict([self._publisher.summary, *documents])

        def body(call: Call) -> Agreed:
            agreed = self._agree(call, tuple(known), known.__getitem__, self._publisher.sources)
            if agreed.plan.options.delta or agreed.plan.options.skip_unchanged:
                raise UnsupportedError("an engine in the trainer's processes takes no deltas")
            on_device = all(has for has, _ in call.gather(device is not None, bool))
            return agreed._replace(is_on_device=on_device)

        return self._run(body)

    def _ends(self, own: Mapping[str, Shards]) -> tuple[Mapping[str, Shards], Mapping[str, Shards]]:
        return self._publisher.sources, own

    def finish(self) -> None:
        pass


class SameJobLink:
    """As `Link`, to a `SameJobPublisher`. It has no hub to tell anything, and no relays."""

    relay, publisher_size = None, 0

    def __init__(self, publisher: SameJobPublisher) -> None:
        self._publisher, self._runner = publisher, _SameJobRunner(publisher)

    def has_news(self, call: Call, pulled: Pulled | None) -> bool:
        is_pulled = pulled is not None and pulled.offer == self._publisher.offer
        return self._publisher.summary is not None and not is_pulled

    def describe(self, call: Call, seconds: float) -> ClaimReply:
        if (summary := self._publisher.summary) is None:
            raise InvalidValueError(
                "this job's own engines update only while its trainer publishes"
            )
        return ClaimReply(version=self._publisher.offer.version, summary=summary.data, values=b"{}")

    def claim(
        self, call: Call, seconds: float, claim: Claim, pulled: Pulled | None
    ) -> Turn | ClaimReply:
        reply, publisher = self.describe(call, seconds), self._publisher
        if publisher.summary and claim.expects not in (None, publisher.summary.digest):
            return reply
        return Turn(str(publisher), Grant("", "", publisher.offer, False), self._runner)

    def _do_nothing(self, *_: object) -> None:
        pass

    tell_done = tell_version = give_up_relay = reset = close = _do_nothing
