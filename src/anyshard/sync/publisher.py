"""`Publisher`: the training job's end of a weight sync."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch

from anyshard import patches, settings
from anyshard.comm.call import Call
from anyshard.comm.world import as_group
from anyshard.errors import InvalidValueError, MismatchError, PeerError, PeerTimeoutError
from anyshard.geometry.box import as_int
from anyshard.move.program import accelerator_of
from anyshard.net.addresses import Address, own_host
from anyshard.runtime import collector, devices
from anyshard.runtime.profiling import profiled
from anyshard.state.describe import PlanCache
from anyshard.sync.contents import Contents
from anyshard.sync.coordinator import Hub
from anyshard.sync.description import MAX_VALUE_BYTES, encode_values
from anyshard.sync.hub_client import HubClient
from anyshard.sync.messages import Document
from anyshard.sync.protocol import Offer
from anyshard.sync.server import Publication, PullServer, snapshot

log = logging.getLogger("anyshard")


class Publisher:
    """Serves a job's weights to any number of `Subscriber` jobs.

    Making it, `publish` and `close` are collective over `group`: the whole job by default, a mesh,
    a process group, or `LOCAL`. The group's first rank listens on `address`, such as
    "tcp://127.0.0.1:5600". Any address but loopback needs `secret` or `ANYSHARD_SECRET`.

    A pull through NCCL needs a communicator, which takes device memory. The first
    `kept_communicators` subscribing jobs keep theirs, and each other job makes one for every pull.
    """

    def __init__(
        self,
        address: str,
        *,
        group: Any = None,
        secret: str | bytes | None = None,
        kept_communicators: int = 4,
    ) -> None:
        self._group = as_group(group)
        self._group.require_real_ranks("Publisher")
        with self._group.refusing("Publisher"):
            self._kept_communicators = as_int(kept_communicators, "kept_communicators")
            if self._kept_communicators < 0:
                raise InvalidValueError(f"kept_communicators is a count: got {kept_communicators}")
        self._summaries = PlanCache[Document](1)
        self._hub: Hub | None = None
        self._client: HubClient | None = None
        self._server: PullServer | None = None
        self._values = b""  # of the offer, on the first rank
        self._left_out: list[str] = []
        self._snapshot: Publication | None = None
        self._offer = Offer(serial=0, version=-1)
        try:
            self._group.run("Publisher", lambda c: self._start(c, address, secret))
        except BaseException:
            self._shut()
            raise
        patches.AT_EXIT.install(
            self._shut
        )  # a thread that is still inside torch would abort the process

    def _start(self, call: Call, address: str, secret: str | bytes | None) -> None:
        reachable = None
        with call.attempt():
            if call.rank == call.ranks[0]:
                self._hub = Hub(address, secret, len(call.ranks))
                bound = Address.parse(self._hub.address)
                reachable = str(bound._replace(host=own_host()) if bound.is_wildcard else bound)
        self._address: str = call.gather(reachable, str | None)[0].value

        def on_failure(joint_job: str, serial: int, error: Exception) -> None:
            if isinstance(
                error, InvalidValueError if call.index else MismatchError | InvalidValueError
            ):
                client.tell("refuse", serial, str(error))

        with call.attempt():
            client = self._client = HubClient(secret, lambda *notice: server.on_notice(*notice))
            server = self._server = PullServer(
                client, self._address, call.index, on_failure, self._kept_communicators
            )
            client.connect(self._address, settings.timeout())
            client.ask("enlist", None)

    @property
    def address(self) -> str:
        """What subscribers connect to. If the port was given as 0, this has the real one."""
        return self._address

    @property
    def bytes_sent(self) -> int:
        """All that this rank has sent to subscribers, in pulls that have ended."""
        return self._open_server().bytes_sent

    @property
    def subscribers(self) -> dict[str, int]:
        """The version that each named subscriber last put to use, also if it has gone since."""
        self._open_server()
        assert self._client is not None
        versions: dict[str, int] = self._client.ask("subscribers")
        return versions

    @collector.paused()
    @profiled("publish")
    def publish(
        self,
        state: Any,
        version: int | None = None,
        *,
        merge: bool = False,
        wait_for: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Offers a module or a state dict as `version`, by default one more than the last.

        With `wait_for=n`, it serves the live tensors, and returns when n distinct jobs have loaded
        them and nobody is reading. It raises if a subscriber does not fit, or after `timeout`
        seconds (by default `ANYSHARD_TIMEOUT`). Without, it copies this rank's shards to host
        memory and returns, and the copy is served in the background until the next publication.
        The first rank's plain values in `state` are for `Subscriber.describe`.

        With `merge=True`, each PEFT model in `state` is offered as its base model with the active
        adapters merged in. Each pull computes LoRA's merge a block at a time, in float32 and within
        its cap. The trainer's own weights stay as they are.
        """
        server, contents = self._open_server(), Contents(self._group, state, merge)
        with self._group.refusing("publish"):
            number = self._number(version)
            if wait_for is not None and as_int(wait_for, "wait_for") < 1:
                raise InvalidValueError(f"wait_for counts jobs, from 1: got {wait_for}")
            deadline = time.monotonic() + settings.seconds(timeout)
            self._take_values(contents.state)

        def body(call: Call) -> None:
            live, spare = self._begin(call, contents, number, str(wait_for))
            if wait_for is None:
                ties = contents.local.ties
                own = {key: each for key, each in live.tensors.items() if key not in ties}
                copies, buffer = snapshot(own, spare)
                tensors = {key: copies[ties.get(key, key)] for key in live.tensors}
                self._snapshot = Publication(live.summary, tensors, None, buffer)
                self._open(call, server, self._snapshot)
            else:
                self._serve_live(call, server, live, wait_for, deadline)

        self._group.run("publish", body)

    @contextmanager
    def serving(
        self, state: Any, version: int | None = None, *, merge: bool = False
    ) -> Iterator[None]:
        """As `publish`, but serves the live tensors for as long as the block runs.

        The block is where a rank tells the engines to pull, and waits for their answers. It must
        leave the tensors as they are. If it raises on any rank, running pulls end, and every rank
        raises. Ranks wait for each other at its end, for up to `ANYSHARD_TIMEOUT`.
        """
        server, group = self._open_server(), self._group
        with collector.paused():
            contents = Contents(group, state, merge)
            with group.refusing("publish"):
                number = self._number(version)
                self._take_values(contents.state)
            live, _ = group.run("publish", lambda c: self._begin(c, contents, number, "a block"))

        def end(call: Call) -> None:
            call.gather(None)
            self._end_live(call, server, live, time.monotonic() + settings.timeout())

        with self._withdrawing(server, live):
            group.run("publish", lambda call: self._open(call, server, live))
            with group.refusing("publish"):
                yield
            group.run("publish", end)

    def _number(self, version: int | None) -> int:
        """The next publication's version. Raises if there can be none."""
        if lost := self._open_server().lost:
            raise PeerError(lost)
        return self._offer.version + 1 if version is None else as_int(version, "version")

    def _begin(
        self, call: Call, contents: Contents, version: int, wait_for: str
    ) -> tuple[Publication, torch.Tensor | None]:
        """The live tensors as the next publication, and the last snapshot's memory if it's free."""
        terms = {"version": str(version), "wait_for": wait_for}
        summary, shards = contents.summary(call, self._summaries, terms), contents.local.shards
        spare = self._retire_snapshot(self._open_server())
        self._offer = Offer(self._offer.serial + 1, version)
        return Publication(summary, shards, accelerator_of(shards.values())), spare

    def _take_values(self, state: Any) -> None:
        if self._hub is None:
            return
        self._values, left_out = encode_values(state)
        if left_out and left_out != self._left_out:
            text = (
                "these are not published, being neither tensors nor plain values within %d MiB: %s"
            )
            log.warning(text, MAX_VALUE_BYTES >> 20, left_out[:8])
        self._left_out = left_out

    def _retire_snapshot(self, server: PullServer) -> torch.Tensor | None:
        """Stops offering the last snapshot. Returns its memory, unless a pull is still reading."""
        old, self._snapshot = self._snapshot, None
        if old is None:
            return None
        if self._hub:
            self._hub.retire()
        server.await_retirement(old)
        return None if old.readers else old.buffer

    def _open(self, call: Call, server: PullServer, publication: Publication) -> None:
        if publication.device is not None:
            devices.synchronize(publication.device)
        server.add(self._offer.serial, publication)
        call.gather(None)
        if self._hub:
            self._hub.open(self._offer, publication.summary, self._values)

    def _serve_live(
        self, call: Call, server: PullServer, live: Publication, wanted: int, deadline: float
    ) -> None:
        hub, pause = self._hub, settings.pause()
        with self._withdrawing(server, live):
            self._open(call, server, live)
            is_over = False
            while not is_over:  # in short steps, in which the ranks see each other's failures
                collector.limit_pause()
                if hub:
                    served, refusal = hub.progress(wanted, min(pause, deadline - time.monotonic()))
                    is_over = served >= wanted or bool(refusal) or time.monotonic() >= deadline
                is_over = call.gather(is_over, bool)[0].value
            is_cut = not self._end_live(call, server, live, deadline)
        with call.attempt():
            served, refusal = hub.progress(wanted, 0) if hub else (wanted, None)
            if served < wanted:
                raise refusal or PeerTimeoutError(
                    f"only {served} of {wanted} job(s) pulled version {self._offer.version} "
                    f"from {self._address} in time"
                    f"{', and one was still reading' if is_cut else ''}; "
                    "see that they are running, or pass a longer timeout"
                )

    def _end_live(self, call: Call, server: PullServer, live: Publication, deadline: float) -> bool:
        """Stops offering the live tensors. Returns whether their readers finished in time."""
        self._let_relays_finish(call, deadline)
        if self._hub:
            self._hub.retire()
        server.await_retirement(live)
        return _let_finish(call, server, live, deadline)

    @contextmanager
    def _withdrawing(self, server: PullServer, live: Publication) -> Iterator[None]:
        """If the block raises, ends the pulls of the live tensors, which are about to change."""
        try:
            yield
        except BaseException:
            if self._hub:
                self._hub.retire()
            server.withdraw(live, "the publisher gave up")
            raise

    def _let_relays_finish(self, call: Call, deadline: float) -> None:
        """Jobs that have asked for the offer get it, from the publisher if their relay fails."""
        hub, is_over = self._hub, False
        while not is_over:
            collector.limit_pause()
            is_over = not hub or hub.drain(settings.pause()) or time.monotonic() >= deadline
            is_over = call.gather(is_over, bool)[0].value

    def _open_server(self) -> PullServer:
        if self._server is None:
            raise InvalidValueError("this Publisher is closed")
        return self._server

    def close(self) -> None:
        """Lets the pulls that are running finish, and stops listening."""
        if (server := self._server) is None:
            return

        def body(call: Call) -> None:
            call.gather(None)
            self._let_relays_finish(call, deadline := time.monotonic() + settings.timeout())
            self._retire_snapshot(server)
            _let_finish(call, server, None, deadline)

        try:
            self._group.run("Publisher.close", body)
        finally:
            self._shut()

    def _shut(self) -> None:
        patches.AT_EXIT.remove(self._shut)
        if self._client is not None:
            self._client.close()
        if self._server is not None:
            self._server.close()
        if self._hub is not None:
            self._hub.close()
        self._client = self._server = self._hub = self._snapshot = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        self._shut()  # after an exception, the other ranks may not come to close


class _ReadersVote(NamedTuple):
    has_readers: bool
    is_late: bool


def _let_finish(
    call: Call, server: PullServer, publication: Publication | None, deadline: float
) -> bool:
    """Waits until no rank has a reader. At the deadline, it ends the pulls and returns False."""
    while True:
        own = _ReadersVote((publication or server).readers > 0, time.monotonic() >= deadline)
        votes = [vote for vote, _ in call.gather(own, _ReadersVote)]
        if not any(vote.has_readers for vote in votes):
            return True
        if any(vote.is_late for vote in votes):
            server.withdraw(publication, "the publisher's timeout passed")
            return False
        server.await_readers(publication, settings.pause())
