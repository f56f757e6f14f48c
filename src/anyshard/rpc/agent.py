"""`Agent`: one worker's calls to others, and its shutdown."""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from anyshard.errors import InvalidTypeError, InvalidValueError, PeerError, PeerTimeoutError
from anyshard.net.byte_stream import Lanes
from anyshard.net.secure_channel import Peer
from anyshard.rpc import failures, wire
from anyshard.rpc.exposure import Exposed
from anyshard.rpc.futures import Future, Outcome
from anyshard.rpc.ledger import Ledger
from anyshard.rpc.link import Arrival, Link, Route
from anyshard.rpc.meeting import Meeting, Member
from anyshard.rpc.options import Options, seconds
from anyshard.rpc.pool import Pool, next_level
from anyshard.rpc.rref import RRef
from anyshard.rpc.server import Server
from anyshard.rpc.values import Decoder, Encoder
from anyshard.rpc.worker import StateError, WorkerInfo
from anyshard.runtime.devices import is_accelerator

DEATH_GRACE = 3.0  # how long `shutdown` serves the survivors once a worker has gone

Finish = Callable[[Arrival | None, Exception | None], object]


@dataclass(slots=True)
class _Pending:
    link: Link
    function: str
    timeout: float
    deadline: float
    finish: Finish  # is called once, and doesn't wait


class Agent:
    def __init__(
        self,
        own: Member,
        meeting: Meeting,
        outgoing: dict[int, Peer],
        lanes: Lanes,
        exposed: Exposed,
        options: Options,
    ) -> None:
        self.rank, self.name, self.exposed = own.rank, own.name, exposed
        self.rpc_timeout = options.rpc_timeout
        self.pool = Pool(options.num_worker_threads)
        self.links = [
            Link(outgoing[m.rank], own, m, lanes, self.pool, self._on_arrival, self._on_gone)
            for m in meeting.members
        ]
        self.departed: list[Link] = []
        self.numbers = itertools.count()
        self.ledger, self._server = Ledger(self), Server(self, options)
        self.chores: queue.SimpleQueue[tuple[Link, wire.RefId] | None] = queue.SimpleQueue()
        landings = {d for link in self.links for ds in link.landings.values() for d in ds}
        devices = map(torch.device, sorted(landings | set(own.streams)))
        self.accelerators = list(filter(is_accelerator, devices))
        self._channel, self._lanes = meeting.channel, lanes
        self._by_peer = {peer: self.links[rank] for peer, rank in meeting.peers.items()}
        self._by_name = {link.name: link for link in self.links}
        self._default_timeout = seconds(options.rpc_timeout)
        self._lock = threading.RLock()
        self._pending: dict[int, _Pending] = {}
        self._calls, self._next_deadline, self._is_closed = 0, math.inf, False
        self._idle: list[list[int]] = [[] for _ in self.links]  # each rank's reports, in order
        self._news = threading.Event()
        self._janitor = threading.Thread(target=self._tidy, name="anyshard-rpc-timer", daemon=True)
        self._janitor.start()

    def link(self, to: str | int | WorkerInfo) -> Link:
        key = to.name if isinstance(to, WorkerInfo) else to
        if isinstance(key, str) and key in self._by_name:
            return self._by_name[key]
        if isinstance(key, bool) or not isinstance(key, (str, int)):
            raise InvalidTypeError(f"a worker is a name, a rank or a WorkerInfo: got {to!r}")
        if isinstance(key, int) and 0 <= key < len(self.links):
            return self.links[key]
        names = ", ".join(list(self._by_name)[:16]) + ", ..." * (len(self.links) > 16)
        raise UnknownWorkerError(f"there is no worker {key!r}: the workers are {names}")

    def seconds(self, timeout: Any) -> float:
        return self._default_timeout if timeout is None or timeout == -1 else seconds(timeout)

    def call(self, link: Link, function: str, args: Any, kwargs: Any, timeout: float) -> Any:
        outcome, id = Outcome(), next(self.numbers)
        self._start(link, id, function, args, kwargs, timeout, outcome.settle)
        try:
            outcome.wait()
        except BaseException:  # Ctrl-C: shutdown need not wait for this reply
            self._finish(id, None, None)
            raise
        return self._result(link, outcome.result())[0]

    def call_async(
        self, link: Link, function: str, args: Any, kwargs: Any, timeout: float
    ) -> Future[Any]:
        level = next_level()
        future: Future[Any] = Future(self.accelerators, level)

        def finish(arrival: Arrival | None, error: Exception | None) -> None:
            task = partial(self._complete, future, link, arrival, error)
            if self._is_closed:
                task()
            else:
                self.pool.submit(("reply", level), task)

        self._start(link, next(self.numbers), function, args, kwargs, timeout, finish, defers=True)
        return future

    def call_remote(
        self, link: Link, function: str, args: Any, kwargs: Any, timeout: float
    ) -> RRef[Any]:
        id = (self.rank, next(self.numbers))
        ref = RRef._handle(self, link, id, self.ledger.create(id) if link.rank == id[0] else None)
        creation = ref._creation = Outcome()
        value = ref._value  # an owner's handle is not counted: this keeps the value's place

        def finish(arrival: Arrival | None, error: Exception | None, _: Any = value) -> None:
            creation.settle(None, error or (self._error_of(arrival) if arrival else None))

        self._start(link, id[1], function, args, kwargs, timeout, finish, defers=True, keeps=True)
        return ref

    def send(self, link: Link, route: Route, envelope: Any, value: Any, deadline: float) -> None:
        """Sends `value` as the payload of a request or reply."""
        encoder = Encoder(route.place)
        payload = envelope.payload = wire.Payload(encoder.encode(value), encoder.specs)
        if encoder.refs:
            payload.refs = self.ledger.pin(encoder.refs, link.rank)
        try:
            link.send(envelope, encoder.buffers, deadline)
        except Exception:
            self.ledger.unpin(ref.pin for ref in payload.refs)
            raise

    def open(self, link: Link, arrival: Arrival) -> tuple[Any, Sequence[torch.Tensor]]:
        """A payload's value, and those of its tensors that are on accelerators."""
        payload, tensors, landed = arrival.envelope.payload, arrival.tensors, []
        if self.accelerators:
            tensors = list(tensors)
            for index, spec in enumerate(payload.tensors):
                if spec.device not in ("cpu", "meta"):
                    tensors[index] = tensors[index].to(spec.device)
                    landed.append(tensors[index])
        try:
            return Decoder(tensors, arrival.refs, self.exposed).decode(payload.tree), landed
        except wire.MalformedError as error:
            link.drop(error)
            raise

    def on_event(self, peer: Peer, message: memoryview | None) -> None:
        if (link := self._by_peer.get(peer)) is None:
            peer.close()  # workers can't join later
        elif message is not None:
            link.receive(message)
        elif peer is link.peer:
            link.end()

    def await_all(self, timeout: float) -> None:
        """Collective. Serves until every worker is here, and two rounds of reports show no call."""
        deadline, previous = time.monotonic() + timeout, None
        for round_ in itertools.count():
            self._await(partial(self._absent, round_, True), round_, deadline, timeout)
            for link in self.links:
                link.tell(wire.Idle(self._calls))
            self._await(partial(self._absent, round_, False), round_, deadline, timeout)
            reports = [each[round_] for each in self._idle]
            if reports == previous:
                return
            previous = reports

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        self.chores.put(None)
        self._channel.close()
        for id in list(self._pending):
            self._finish(id, None, StateError("RPC was shut down before the reply came"))
        self.ledger.close()
        self.pool.close(grace=1.0)
        self._janitor.join(5)
        for link in self.links:
            link.close()
        self._lanes.close()

    def _start(
        self,
        link: Link,
        id: int,
        function: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        timeout: float,
        finish: Finish,
        defers: bool = False,
        keeps: bool = False,
    ) -> None:
        """Sends a request. With `defers`, a fault of the callee's goes to `finish`."""
        deadline = time.monotonic() + timeout
        try:
            with self._lock:
                if self._is_closed:
                    raise StateError("RPC has been shut down")
                self._pending[id] = _Pending(link, function, timeout, deadline, finish)
                self._calls += 1
                if deadline < self._next_deadline:
                    self._next_deadline = deadline
                    self.chores.put(None)
            request = wire.Request(id, next_level(), function, keeps, _NO_PAYLOAD)
            self.send(link, link.requests, request, [kwargs or None, *args], deadline)
        except BaseException as error:
            if defers and isinstance(error, PeerError):
                self._finish(id, None, type(error)(str(error), error.ranks))
            else:
                self._pending.pop(id, None)
                raise

    def _finish(self, id: int, arrival: Arrival | None, error: Exception | None) -> None:
        with self._lock:  # so that the call is never seen as neither pending nor running
            pending = self._pending.pop(id, None)
            if pending is not None and not self._is_closed:
                pending.finish(arrival, error)
                return
        if pending is not None:
            pending.finish(arrival, error)

    def _error_of(self, arrival: Arrival) -> Exception | None:
        failure = arrival.envelope.failure
        return arrival.error or (failures.rebuild(failure, self.exposed) if failure else None)

    def _result(self, link: Link, arrival: Arrival) -> tuple[Any, Sequence[torch.Tensor]]:
        if arrival.error is not None or arrival.envelope.failure is not None:
            raise self._error_of(arrival)  # type: ignore[misc]
        return (None, ()) if arrival.envelope.payload is None else self.open(link, arrival)

    def _complete(
        self, future: Future[Any], link: Link, arrival: Arrival | None, error: Exception | None
    ) -> None:
        value = None
        if arrival is not None and (error := self._error_of(arrival)) is None:
            try:
                value, future._landed = self._result(link, arrival)
            except Exception as problem:
                error = problem
        with suppress(StateError):  # the user has completed it
            future._finish(value, error)

    def _on_arrival(self, link: Link, arrival: Arrival) -> None:
        envelope = arrival.envelope
        if (payload := getattr(envelope, "payload", None)) is not None and payload.refs:
            arrival.refs = self.ledger.receive(link, payload.refs)
        if type(envelope) is wire.Request:
            with self._lock:
                self._calls += 1
                self._server.accept(link, arrival)
        elif type(envelope) is wire.Reply:
            pending = self._pending.get(envelope.id)
            if pending is not None and pending.link is link:
                self._finish(envelope.id, arrival, None)
        else:
            self._on_note(link, envelope)

    def _on_note(self, link: Link, envelope: wire.Envelope) -> None:
        match envelope:
            case wire.Hold():
                self.ledger.hold(link, envelope)
            case wire.Unpin():
                self.ledger.unpin(envelope.pins)
            case wire.Drop():
                self.ledger.drop(link, envelope.ids)
            case wire.Idle():
                if len(self._idle[link.rank]) > len(self._idle[self.rank]) + 2:
                    raise wire.MalformedError("it is rounds ahead in shutdown")
                self._idle[link.rank].append(envelope.calls)
                self._news.set()

    def _on_gone(self, link: Link) -> None:
        self.departed.append(link)
        self.ledger.forget(link)
        for id, pending in self._pending.copy().items():
            if pending.link is link:
                self._finish(id, None, link.lost())
        self._news.set()

    def _tidy(self) -> None:
        """Times calls out, and tells owners of the handles that were dropped."""
        while not self._is_closed:
            dropped = defaultdict(list)
            with suppress(queue.Empty):
                wait = min(max(self._next_deadline - time.monotonic(), 0.005), 60)
                for count in range(4096):
                    if chore := self.chores.get(timeout=0 if count else wait):
                        dropped[chore[0]].append(chore[1])
            for link, ids in dropped.items():
                link.tell(wire.Drop(ids))
            if (now := time.monotonic()) >= self._next_deadline:
                self._expire(now)

    def _expire(self, now: float) -> None:
        with self._lock:
            calls = self._pending.copy()
            later = (call.deadline for call in calls.values() if call.deadline > now)
            self._next_deadline = min(later, default=math.inf)
        for id, call in calls.items():
            if call.deadline <= now:
                what = call.function.replace(":", ".").lstrip(".") or "to_here"
                message = (
                    f"the call of {what} on {call.link.name} timed out after {call.timeout:.3g} s. "
                    "It may still run there. To wait longer, pass timeout= or Options(rpc_timeout=)"
                )
                self._finish(id, None, PeerTimeoutError(message, [call.link.rank]))

    def _absent(self, round_: int, is_own_turn: bool) -> list[Link]:
        if not is_own_turn:
            return [link for link in self.links if len(self._idle[link.rank]) <= round_]
        with self._lock:
            called = {pending.link for pending in self._pending.copy().values()}
            return list(called) or [self.links[self.rank]] * bool(self.pool.unfinished)

    def _await(
        self, absent: Callable[[], list[Link]], round_: int, deadline: float, timeout: float
    ) -> None:
        give_up_at, pause = math.inf, 0.001
        while True:
            self._news.clear()
            if self._is_closed:
                raise StateError("another thread stopped RPC while shutdown was waiting")
            gone = self.departed.copy()  # first: a worker's last report comes before it goes
            if not (waiting := absent()):
                return
            lost = [
                link
                for link in gone
                if len(self._idle[link.rank]) <= round_ or "closed" not in str(link.peer.gone)
            ]
            if lost:
                give_up_at = min(give_up_at, time.monotonic() + DEATH_GRACE)
                if set(waiting) <= set(gone) or time.monotonic() > give_up_at:
                    reasons = "; ".join(str(link.lost()) for link in lost[:8])
                    raise PeerError(
                        f"shutdown could not wait for every worker: {reasons}",
                        [link.rank for link in lost],
                    )
            if time.monotonic() > deadline:
                raise PeerTimeoutError(
                    f"shutdown timed out after {timeout:g} s, waiting for "
                    + ", ".join(link.name for link in waiting[:8]),
                    [link.rank for link in waiting],
                )
            self._news.wait(pause := min(2 * pause, 0.1))


class UnknownWorkerError(InvalidValueError, RuntimeError):
    """PyTorch raises RuntimeError for this."""


_NO_PAYLOAD = wire.Payload(None, [])
