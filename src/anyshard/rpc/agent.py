"""`Agent`: one worker's calls to others, and its shutdown."""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from anyshard.errors import InvalidTypeError, InvalidValueError, PeerError, PeerTimeoutError
from anyshard.net.byte_stream import StreamEndpoint
from anyshard.net.secure_channel import Peer
from anyshard.rpc import wire
from anyshard.rpc.connection import Arrival, Connection
from anyshard.rpc.exposure import Exposed
from anyshard.rpc.futures import Future, Outcome
from anyshard.rpc.handshake import Handshake
from anyshard.rpc.options import Options, seconds
from anyshard.rpc.pool import Pool, next_level
from anyshard.rpc.rref import RRef, RRefCounts, TimerQueue
from anyshard.rpc.serialize import Decoder, Encoder, decode_error
from anyshard.rpc.server import CallServer
from anyshard.rpc.worker import StateError, WorkerInfo, WorkerSetup
from anyshard.runtime.devices import is_accelerator

DEATH_GRACE = 3.0  # how long `shutdown` serves the survivors once a worker has gone

Finish = Callable[[Arrival | None, Exception | None], object]


@dataclass(slots=True)
class _Pending:
    """A call whose reply has not come."""

    callee: Connection
    function: str
    timeout: float
    deadline: float
    finish: Finish  # is called once, and doesn't wait


class Agent:
    """This process's worker. Calls start here, and requests go on to its `CallServer`."""

    def __init__(
        self,
        own: WorkerSetup,
        handshake: Handshake,
        outgoing: dict[int, Peer],
        endpoint: StreamEndpoint,
        exposed: Exposed,
        options: Options,
    ) -> None:
        self.rank, self.name, self.exposed = own.rank, own.name, exposed
        self.rpc_timeout = options.rpc_timeout
        self.pool = Pool(options.num_worker_threads)
        self.connections = [
            Connection(
                outgoing[m.rank], own, m, endpoint, self.pool, self._on_arrival, self._on_gone
            )
            for m in handshake.members
        ]
        self.departed: list[Connection] = []
        self.numbers: Iterator[int] = itertools.count()  # for calls and RRefs
        self.rrefs, self._server = RRefCounts(self), CallServer(self, options)
        self.timer_queue: TimerQueue = queue.SimpleQueue()
        landings = {d for each in self.connections for ds in each.landings.values() for d in ds}
        devices = map(torch.device, sorted(landings | set(own.listed_devices)))
        self.accelerators = list(filter(is_accelerator, devices))
        self._channel, self._endpoint = handshake.channel, endpoint
        self._by_peer = {peer: self.connections[rank] for peer, rank in handshake.peers.items()}
        self._by_name = {each.name: each for each in self.connections}
        self._default_timeout = seconds(options.rpc_timeout)
        self._lock = threading.RLock()
        self._pending: dict[int, _Pending] = {}
        self._calls, self._next_deadline, self._is_closed = 0, math.inf, False
        self._idle: list[list[int]] = [[] for _ in self.connections]  # each rank's Idle reports
        self._progress = threading.Event()
        self._timer = threading.Thread(
            target=self._run_timer, name="anyshard-rpc-timer", daemon=True
        )
        self._timer.start()

    def find(self, to: str | int | WorkerInfo) -> Connection:
        """The connection to the worker with this name or rank."""
        key = to.name if isinstance(to, WorkerInfo) else to
        if isinstance(key, str) and key in self._by_name:
            return self._by_name[key]
        if isinstance(key, bool) or not isinstance(key, (str, int)):
            raise InvalidTypeError(f"a worker is a name, a rank or a WorkerInfo: got {to!r}")
        if isinstance(key, int) and 0 <= key < len(self.connections):
            return self.connections[key]
        names = ", ".join(list(self._by_name)[:16]) + ", ..." * (len(self.connections) > 16)
        raise UnknownWorkerError(f"there is no worker {key!r}: the workers are {names}")

    def seconds(self, timeout: Any) -> float:
        """A call's `timeout=`, where -1 and None stand for the default."""
        return self._default_timeout if timeout is None or timeout == -1 else seconds(timeout)

    def call(
        self, callee: Connection, function: str, args: Any, kwargs: Any, timeout: float
    ) -> Any:
        outcome, id = Outcome(), next(self.numbers)
        self._start(callee, id, function, args, kwargs, timeout, outcome.settle)
        try:
            outcome.wait()
        except BaseException:  # Ctrl-C: shutdown need not wait for this reply
            self._finish(id, None, None)
            raise
        return self._result(callee, outcome.result())[0]

    def call_async(
        self, callee: Connection, function: str, args: Any, kwargs: Any, timeout: float
    ) -> Future[Any]:
        level = next_level()
        future: Future[Any] = Future(self.accelerators, level)

        def finish(arrival: Arrival | None, error: Exception | None) -> None:
            task = partial(self._complete, future, callee, arrival, error)
            if self._is_closed:
                task()
            else:
                self.pool.submit(("reply", level), task)

        self._start(
            callee, next(self.numbers), function, args, kwargs, timeout, finish, defers=True
        )
        return future

    def call_remote(
        self, callee: Connection, function: str, args: Any, kwargs: Any, timeout: float
    ) -> RRef[Any]:
        id = (self.rank, next(self.numbers))
        ref = RRef._handle(
            self, callee, id, self.rrefs.create(id) if callee.rank == id[0] else None
        )
        creation = ref._creation = Outcome()
        value = ref._value  # an owner's handle is not counted: this keeps the value's place

        def finish(arrival: Arrival | None, error: Exception | None, _: Any = value) -> None:
            creation.settle(None, error or (self._error_of(arrival) if arrival else None))

        self._start(callee, id[1], function, args, kwargs, timeout, finish, defers=True, keeps=True)
        return ref

    def send(
        self, to: Connection, envelope: wire.Request | wire.Reply, value: Any, deadline: float
    ) -> None:
        """Sends `value` as the payload of a request or reply."""
        route = to.requests if type(envelope) is wire.Request else to.replies
        encoder = Encoder(route.place)
        payload = envelope.payload = wire.Payload(encoder.encode(value), encoder.specs)
        if encoder.refs:
            payload.refs = self.rrefs.pin(encoder.refs, to.rank)
        try:
            to.send(envelope, encoder.buffers, deadline)
        except Exception:
            self.rrefs.unpin(ref.pin for ref in payload.refs)
            raise

    def open(self, sender: Connection, arrival: Arrival) -> tuple[Any, Sequence[torch.Tensor]]:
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
            sender.drop(error)
            raise

    def on_event(self, peer: Peer, message: memoryview | None) -> None:
        if (connection := self._by_peer.get(peer)) is None:
            peer.close()  # workers can't join later
        elif message is not None:
            connection.receive(message)
        elif peer is connection.peer:
            connection.end()

    def await_all(self, timeout: float) -> None:
        """Collective. Serves until all workers are in `shutdown`, and no call is under way.

        In each round every worker, once idle, reports how many calls it has made and served.
        Two rounds with the same counts show that nothing was in flight between them.
        """
        deadline, previous = time.monotonic() + timeout, None
        for round_ in itertools.count():
            self._await(partial(self._busy, round_, True), round_, deadline, timeout)
            for each in self.connections:
                each.tell(wire.Idle(self._calls))
            self._await(partial(self._busy, round_, False), round_, deadline, timeout)
            reports = [each[round_] for each in self._idle]
            if reports == previous:
                return
            previous = reports

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        self.timer_queue.put(None)
        self._channel.close()
        for id in list(self._pending):
            self._finish(id, None, StateError("RPC was shut down before the reply came"))
        self.rrefs.close()
        self.pool.close(grace=1.0)
        self._timer.join(5)
        for each in self.connections:
            each.close()
        self._endpoint.close()

    def _start(
        self,
        callee: Connection,
        id: int,
        function: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        timeout: float,
        finish: Finish,
        defers: bool = False,
        keeps: bool = False,
    ) -> None:
        """Sends a request. With `defers`, a PeerError goes to `finish` instead of being raised."""
        deadline = time.monotonic() + timeout
        try:
            with self._lock:
                if self._is_closed:
                    raise StateError("RPC has been shut down")
                self._pending[id] = _Pending(callee, function, timeout, deadline, finish)
                self._calls += 1
                if deadline < self._next_deadline:
                    self._next_deadline = deadline
                    self.timer_queue.put(None)
            request = wire.Request(id, next_level(), function, keeps, _NO_PAYLOAD)
            self.send(callee, request, [kwargs or None, *args], deadline)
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
        return arrival.error or (decode_error(failure, self.exposed) if failure else None)

    def _result(self, callee: Connection, arrival: Arrival) -> tuple[Any, Sequence[torch.Tensor]]:
        if arrival.error is not None or arrival.envelope.failure is not None:
            raise self._error_of(arrival)  # type: ignore[misc]
        return (None, ()) if arrival.envelope.payload is None else self.open(callee, arrival)

    def _complete(
        self,
        future: Future[Any],
        callee: Connection,
        arrival: Arrival | None,
        error: Exception | None,
    ) -> None:
        value = None
        if arrival is not None and (error := self._error_of(arrival)) is None:
            try:
                value, future._landed = self._result(callee, arrival)
            except Exception as problem:
                error = problem
        with suppress(StateError):  # the user has completed it
            future._finish(value, error)

    def _on_arrival(self, sender: Connection, arrival: Arrival) -> None:
        envelope = arrival.envelope
        if (payload := getattr(envelope, "payload", None)) is not None and payload.refs:
            arrival.refs = self.rrefs.receive(sender, payload.refs)
        if type(envelope) is wire.Request:
            with self._lock:
                self._calls += 1
                self._server.accept(sender, arrival)
        elif type(envelope) is wire.Reply:
            pending = self._pending.get(envelope.id)
            if pending is not None and pending.callee is sender:
                self._finish(envelope.id, arrival, None)
        else:
            self._on_note(sender, envelope)

    def _on_note(self, sender: Connection, envelope: wire.Envelope) -> None:
        match envelope:
            case wire.Hold():
                self.rrefs.hold(sender, envelope)
            case wire.Unpin():
                self.rrefs.unpin(envelope.pins)
            case wire.Drop():
                self.rrefs.drop(sender, envelope.ids)
            case wire.Idle():
                if len(self._idle[sender.rank]) > len(self._idle[self.rank]) + 2:
                    raise wire.MalformedError("it is rounds ahead in shutdown")
                self._idle[sender.rank].append(envelope.calls)
                self._progress.set()

    def _on_gone(self, gone: Connection) -> None:
        self.departed.append(gone)
        self.rrefs.forget(gone)
        for id, pending in self._pending.copy().items():
            if pending.callee is gone:
                self._finish(id, None, gone.lost())
        self._progress.set()

    def _run_timer(self) -> None:
        """Times calls out, and tells owners of the handles that were dropped."""
        while not self._is_closed:
            dropped = defaultdict(list)
            with suppress(queue.Empty):
                wait = min(max(self._next_deadline - time.monotonic(), 0.005), 60)
                for count in range(4096):
                    if handle := self.timer_queue.get(timeout=0 if count else wait):
                        dropped[handle[0]].append(handle[1])
            for owner, ids in dropped.items():
                owner.tell(wire.Drop(ids))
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
                    f"the call of {what} on {call.callee.name} timed out after "
                    f"{call.timeout:.3g} s. It may still run there. "
                    "To wait longer, pass timeout= or Options(rpc_timeout=)"
                )
                self._finish(id, None, PeerTimeoutError(message, [call.callee.rank]))

    def _busy(self, round_: int, is_own_turn: bool) -> list[Connection]:
        """Whom to wait for: our callees and ourselves, or else those who have yet to report."""
        if not is_own_turn:
            return [each for each in self.connections if len(self._idle[each.rank]) <= round_]
        with self._lock:
            called = {pending.callee for pending in self._pending.copy().values()}
            return list(called) or [self.connections[self.rank]] * bool(self.pool.unfinished)

    def _await(
        self, busy: Callable[[], list[Connection]], round_: int, deadline: float, timeout: float
    ) -> None:
        """Waits until `busy()` is empty. Raises if a worker is lost, or at `deadline`."""
        give_up_at, pause = math.inf, 0.001
        while True:
            self._progress.clear()
            if self._is_closed:
                raise StateError("another thread stopped RPC while shutdown was waiting")
            gone = self.departed.copy()  # first: a worker's last report comes before it goes
            if not (waiting := busy()):
                return
            lost = [
                each
                for each in gone
                if len(self._idle[each.rank]) <= round_ or "closed" not in str(each.peer.gone)
            ]
            if lost:
                give_up_at = min(give_up_at, time.monotonic() + DEATH_GRACE)
                if set(waiting) <= set(gone) or time.monotonic() > give_up_at:
                    reasons = "; ".join(str(each.lost()) for each in lost[:8])
                    raise PeerError(
                        f"shutdown could not wait for every worker: {reasons}",
                        [each.rank for each in lost],
                    )
            if time.monotonic() > deadline:
                raise PeerTimeoutError(
                    f"shutdown timed out after {timeout:g} s, waiting for "
                    + ", ".join(each.name for each in waiting[:8]),
                    [each.rank for each in waiting],
                )
            self._progress.wait(pause := min(2 * pause, 0.1))


class UnknownWorkerError(InvalidValueError, RuntimeError):
    """PyTorch raises RuntimeError for this."""


_NO_PAYLOAD = wire.Payload(None, [])
