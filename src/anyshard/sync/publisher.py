"""`Publisher`: the training job's end of a weight sync, and the server behind each of its ranks."""

from __future__ import annotations

import atexit
import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from anyshard import settings
from anyshard.comm import flights
from anyshard.comm.call import Call
from anyshard.comm.world import as_group
from anyshard.errors import InvalidValueError, MismatchError, PeerError, PeerTimeoutError
from anyshard.geometry.box import as_int
from anyshard.move.program import accelerator_of
from anyshard.move.shards import Shards
from anyshard.net.addresses import Address, own_host
from anyshard.planner.schedule import lay_out
from anyshard.runtime import devices, patches, segments
from anyshard.state import staging
from anyshard.state.describe import LocalState, PlanCache
from anyshard.state.walk import flatten
from anyshard.sync.coordinator import Hub, HubClient, HubStore, Offer
from anyshard.sync.pull import Bridge, Document, Sides, summarise

log = logging.getLogger("anyshard")


@dataclass
class Publication:
    """One version of the weights, as this rank holds it."""

    summary: Document
    tensors: Mapping[str, Shards]
    device: torch.device | None
    buffer: torch.Tensor | None = None  # in which a snapshot's tensors lie
    readers: int = 0
    is_retired: bool = False


class Publisher:
    """Serves a job's weights to any number of `Subscriber` jobs.

    Making it, `publish` and `close` are collective over `group`: the whole job by default, a mesh,
    a process group, or `LOCAL`. The group's first rank listens on `address`, such as
    "tcp://127.0.0.1:5600". Any address but loopback needs `secret` or `ANYSHARD_SECRET`.
    """

    def __init__(
        self, address: str, *, group: Any = None, secret: str | bytes | None = None
    ) -> None:
        self._group = as_group(group)
        self._summaries = PlanCache[Document](1)
        self._hub: Hub | None = None
        self._server: PullServer | None = None
        self._snapshot: Publication | None = None
        self._offer = Offer(serial=0, version=-1)
        try:
            self._group.run("Publisher", lambda c: self._start(c, address, secret))
        except BaseException:
            self._shut()
            raise
        atexit.register(self._shut)  # a thread that is still inside torch would abort the process

    def _start(self, call: Call, address: str, secret: str | bytes | None) -> None:
        reachable = None
        with call.attempt():
            if call.rank == call.ranks[0]:
                self._hub = Hub(address, secret, len(call.ranks))
                bound = Address.parse(self._hub.address)
                reachable = str(bound._replace(host=own_host()) if bound.is_wildcard else bound)
        self._address: str = call.gather(reachable, str | None)[0].value
        report = self._hub.report if self._hub else lambda *_: None
        with call.attempt():
            self._server = PullServer(self._address, secret, call.index, report)

    @property
    def address(self) -> str:
        """What subscribers connect to. If the port was given as 0, this has the real one."""
        return self._address

    @property
    def bytes_sent(self) -> int:
        """All that this rank has sent to subscribers, in pulls that have ended."""
        return self._open_server().bytes_sent

    @patches.collector_paused()
    def publish(
        self,
        state: Any,
        version: int | None = None,
        *,
        wait_for: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Offers a module or a state dict as `version`, by default one more than the last.

        With `wait_for=n`, it serves the live tensors, and returns when n jobs have them and nobody
        is reading. It raises if a subscriber does not fit, or after `timeout` seconds (by default
        `ANYSHARD_TIMEOUT`). Without, it copies this rank's shards to host memory and returns, and
        the copy is served in the background until the next publication.
        """
        server = self._open_server()
        with self._group.refusing("publish"):
            if server.lost:
                raise PeerError(server.lost)
            number = self._offer.version + 1 if version is None else as_int(version, "version")
            if wait_for is not None and as_int(wait_for, "wait_for") < 1:
                raise InvalidValueError(f"wait_for counts jobs, from 1: got {wait_for}")
            deadline = time.monotonic() + settings.seconds(timeout)
            local = LocalState(flatten(state), "published state")
            if not isinstance(state, Mapping | list | tuple | torch.nn.Module):
                local.require_tensors()
            local.require_readable()
            flights.require_sound("publishing", local.parts())

        def body(call: Call) -> None:
            terms = {"version": str(number), "wait_for": str(wait_for)}
            summary, _ = self._summaries.agree(
                call, [local], partial(summarise, call, local), terms
            )
            spare = self._retire_snapshot(server)
            self._offer = Offer(self._offer.serial + 1, number)
            if wait_for is None:
                self._snapshot = _take_snapshot(summary, local, spare)
                self._open(call, server, self._snapshot)
            else:
                live = Publication(summary, local.shards, accelerator_of(local.shards.values()))
                self._serve_live(call, server, live, wait_for, deadline)

        self._group.run("publish", body)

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
            devices.settle(publication.device)
        server.add(self._offer.serial, publication)
        call.gather(None)
        if self._hub:
            self._hub.open(self._offer)

    def _serve_live(
        self, call: Call, server: PullServer, live: Publication, wanted: int, deadline: float
    ) -> None:
        hub, pause = self._hub, settings.pause()
        try:
            self._open(call, server, live)
            is_over = False
            while not is_over:  # in short steps, in which the ranks see each other's failures
                patches.limit_pause()
                if hub:
                    served, refusal = hub.progress(wanted, min(pause, deadline - time.monotonic()))
                    is_over = served >= wanted or bool(refusal) or time.monotonic() >= deadline
                is_over = call.gather(is_over, bool)[0].value
            if hub:
                hub.retire()
            server.await_retirement(live)
            is_cut = not _let_finish(call, server, live, deadline)
        except BaseException:
            if hub:
                hub.retire()
            server.withdraw(live, "the publisher gave up")  # its tensors are about to change
            raise
        with call.attempt():
            served, refusal = hub.progress(wanted, 0) if hub else (wanted, None)
            if served < wanted:
                raise refusal or PeerTimeoutError(
                    f"only {served} of {wanted} job(s) pulled version {self._offer.version} "
                    f"from {self._address} in time{', and one was still reading' * is_cut}; "
                    "see that they are running, or pass a longer timeout"
                )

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
            self._retire_snapshot(server)
            _let_finish(call, server, None, time.monotonic() + settings.timeout())

        try:
            self._group.run("Publisher.close", body)
        finally:
            self._shut()

    def _shut(self) -> None:
        atexit.unregister(self._shut)
        if self._server is not None:
            self._server.close()
        if self._hub is not None:
            self._hub.close()
        self._server = self._hub = self._snapshot = None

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


def _take_snapshot(summary: Document, local: LocalState, spare: torch.Tensor | None) -> Publication:
    """Copies this rank's shards to host memory that subscribers can map: `spare`, if that fits."""
    own = {key: shards for key, shards in local.shards.items() if key not in local.ties}
    parts = [part for shards in own.values() for part in shards.parts]
    starts, size = lay_out(part.nbytes for part in parts)
    buffer = (
        spare if spare is not None and len(spare) == size else segments.shared_if_possible(size)
    )
    copies = [
        staging.typed(buffer, at, p.shape, p.dtype) for at, p in zip(starts, parts, strict=True)
    ]
    with torch.inference_mode():
        for copy, part in zip(copies, parts, strict=True):
            if part.numel():
                staging.copy(copy, part)
    rest = iter(copies)
    own = {key: s._replace(parts=[next(rest) for _ in s.parts]) for key, s in own.items()}
    tensors = {key: own[local.ties.get(key, key)] for key in local.shards}
    return Publication(summary, tensors, None, buffer)


class PullServer:
    """Serves, on one rank and in the background, the pulls that the hub grants.

    Each pull has a thread, so a slow or dead subscriber holds up nobody else. Only pulls through
    NCCL take turns, in the hub's order, since every rank must launch them in one order.
    `report(serial, job, error)` is called when one ends.
    """

    def __init__(
        self,
        address: str,
        secret: str | bytes | None,
        rank: int,
        report: Callable[[int, str, Exception | None], None],
    ) -> None:
        self.bytes_sent = 0
        self.lost: str | None = None  # why the hub is out of reach
        self._address, self._rank, self._report = address, rank, report
        self._changed = threading.Condition()
        self._publications: dict[int, Publication] = {}
        self._bridges: dict[str, Bridge | None] = {}  # None until its first pull has made it
        self.readers = 0
        self._threads: list[threading.Thread] = []
        self._turns: list[threading.Event] = []
        self._client = HubClient(secret, self._on_notice)
        try:
            self._client.connect(address, settings.timeout())
            self._client.ask("enlist")
        except BaseException:
            self._client.close()
            raise

    def add(self, serial: int, publication: Publication) -> None:
        with self._changed:
            self._publications[serial] = publication

    def await_retirement(self, publication: Publication) -> None:
        """Waits until the hub has retired `publication`, which then gains no more readers."""
        with self._changed:
            self._changed.wait_for(lambda: publication.is_retired or self.lost, settings.timeout())
            self._retire(publication)

    def await_readers(self, publication: Publication | None, seconds: float | None) -> None:
        """Waits until nobody reads `publication`, or with None, any publication.

        Even with no `seconds` this ends, since each reader's waits have deadlines.
        """
        with self._changed:
            self._changed.wait_for(lambda: not (publication or self).readers, seconds)

    def withdraw(self, publication: Publication | None, reason: str) -> None:
        """Ends the pulls that are running, and serves `publication` no more."""
        with self._changed:
            if publication is not None:
                self._retire(publication)
            for name in list(self._bridges):
                self._drop(name, reason)
        self.await_readers(None, None)

    def close(self) -> None:
        self._client.close()
        self.withdraw(None, "the publisher was closed")
        self._publications.clear()
        for thread in self._threads:
            thread.join()

    def _retire(self, publication: Publication) -> None:
        publication.is_retired = True
        self._publications = {s: p for s, p in self._publications.items() if p is not publication}

    def _drop(self, name: str, reason: str) -> None:
        if (bridge := self._bridges.pop(name, None)) is not None:
            bridge.interrupt(reason)
            self._spawn(bridge.close)

    def _spawn(self, task: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=task, args=arguments, name="anyshard-serve", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _on_notice(self, notice: str, *arguments: Any) -> None:
        with self._changed:
            if notice == "serve" and (publication := self._publications.get(arguments[-1])):
                publication.readers += 1
                self.readers += 1
                self._bridges.setdefault(arguments[0], None)
                self._turns = [*(t for t in self._turns if not t.is_set()), threading.Event()]
                self._spawn(self._serve, publication, self._turns, *arguments)
            elif notice == "retire" and arguments[0] in self._publications:
                self._retire(self._publications[arguments[0]])
            elif notice == "drop":
                self._drop(arguments[0], "the subscriber has gone")
            elif notice == "gone":
                self.lost = arguments[0]
                for name in list(self._bridges):
                    self._drop(name, arguments[0])
            self._changed.notify_all()

    def _serve(
        self,
        publication: Publication,
        turns: list[threading.Event],
        name: str,
        job: str,
        size: int,
        serial: int,
    ) -> None:
        """`turns` has an event for the end of each earlier pull's launches, and then this one's."""
        failure, sent = None, 0
        try:
            bridge, device = self._bridge(name, size), publication.device
            devices.select(device or devices.CPU)
            agreed = bridge.open([publication.summary], publication.tensors, device)
            for earlier in turns[:-1] if agreed.has_backend else ():
                earlier.wait()  # each of its own waits has a deadline
            if not agreed.has_backend:
                turns[-1].set()
            for bucket in agreed.plan.buckets:
                sent += bridge.carry(agreed, bucket, publication.tensors, device).bytes_sent
        except Exception as error:  # a subscriber's trouble must not reach the training loop
            failure = error
            if self._rank == 0 or not isinstance(error, MismatchError | PeerError):
                log.warning("a subscriber was not served: %s", error)
        turns[-1].set()
        self._report(serial, job, failure)
        with self._changed:
            publication.readers -= 1
            self.readers -= 1
            self.bytes_sent += sent
            self._changed.notify_all()

    def _bridge(self, name: str, size: int) -> Bridge:
        if (bridge := self._bridges.get(name)) is not None:
            return bridge
        sides = Sides(self._client.publisher_size, size)
        bridge = Bridge(HubStore(self._client, name), self._address, sides, self._rank)
        with self._changed:
            if name in self._bridges:
                self._bridges[name] = bridge
                return bridge
        bridge.close()
        raise PeerError("the subscriber has gone")
