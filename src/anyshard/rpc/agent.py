"""`Agent`: one worker's calls to others, and what it does with the messages that arrive."""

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

from anyshard.errors import PeerError, PeerTimeoutError
from anyshard.net.byte_stream import StreamEndpoint
from anyshard.net.secure_channel import Channel, Peer
from anyshard.rpc import contexts, wire
from anyshard.rpc.autograd import graph
from anyshard.rpc.autograd.passes import Passes
from anyshard.rpc.closing import Closing
from anyshard.rpc.collectives import Gatherings
from anyshard.rpc.connection import Arrival, Connection
from anyshard.rpc.contexts import Context, Contexts
from anyshard.rpc.exposure import Exposed, spelled
from anyshard.rpc.failures import raised_for
from anyshard.rpc.futures import Future, Outcome
from anyshard.rpc.options import Options, seconds
from anyshard.rpc.pool import Pool, next_level
from anyshard.rpc.profiling import profiled
from anyshard.rpc.rref import RRef, RRefCounts, TimerQueue
from anyshard.rpc.serialize import Decoder, Encoder
from anyshard.rpc.server import CallServer
from anyshard.rpc.unhandled_errors import report_unretrieved
from anyshard.rpc.worker import StateError, WorkerInfo, WorkerSetup
from anyshard.rpc.worker_table import WorkerTable
from anyshard.runtime import (
    operator_private,
)
from anyshard.runtime.memory import Recycler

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
        channel: Channel,
        endpoint: StreamEndpoint,
        exposed: Exposed,
        options: Options,
    ) -> None:
        self.rank, self.key, self.name, self.exposed = own.rank, own.key, own.name, exposed
        self.pool, recycler = Pool(options.num_worker_threads), Recycler()
        self.members = WorkerTable(
            own,
            lambda peer, other: Connection(
                peer, own, other, endpoint, self.pool, recycler, self._on_arrival, self._on_gone
            ),
        )
        self.find, self.accelerators = self.members.find, self.members.accelerators
        self.numbers: Iterator[int] = itertools.count()  # for all that needs an id
        self.rrefs, self.contexts = RRefCounts(self), Contexts(self)
        self.passes, self.gatherings = Passes(self), Gatherings()
        self.closing, self._server = Closing(self), CallServer(self, options)
        self.timer_queue: TimerQueue = queue.SimpleQueue()
        self.calls, self.is_closed = 0, False  # the calls that it has made or taken
        self.set_rpc_timeout(options.rpc_timeout)
        self._channel, self._endpoint = channel, endpoint
        self._lock = threading.RLock()
        self._pending: dict[int, _Pending] = {}
        self._next_deadline = math.inf
        self._timer = threading.Thread(
            target=self._run_timer, name="anyshard-rpc-timer", daemon=True
        )
        self._timer.start()

    def set_rpc_timeout(self, timeout: float) -> None:
        self.rpc_timeout, self._default_timeout = timeout, seconds(timeout)

    def get_worker_infos(self) -> list[WorkerInfo]:
        return [each.info for each in self.members.all()]

    def seconds(self, timeout: Any) -> float:
        """A call's `timeout=`, where -1 and None stand for the default."""
        return self._default_timeout if timeout is None or timeout == -1 else seconds(timeout)

    def way(self, kind: str) -> Callable[..., Any]:
        """How a program's `rpc_sync`, `rpc_async` or `remote` is made."""
        call: Any = getattr(self, _WAYS[kind])
        return profiled(kind, self.name, call) if operator_private.is_profiling() else call

    def call(
        self, callee: Connection, function: str, args: Any, kwargs: Any, timeout: float
    ) -> Any:
        outcome, id = Outcome(), next(self.numbers)
        request = wire.Request(id, next_level(), function, False, _NO_PAYLOAD)
        self._start(callee, request, args, kwargs, timeout, outcome.settle)
        try:
            outcome.wait()
        except BaseException:  # Ctrl-C: shutdown need not wait for this reply
            self._finish(id, None, None)
            raise
        return self._result(callee, outcome.result())[0]

    def call_async(
        self,
        callee: Connection,
        function: str,
        args: Any,
        kwargs: Any,
        timeout: float,
        is_awaited: bool = False,
    ) -> Future[Any]:
        """With `is_awaited`, the caller answers for an error, and neither worker logs it."""
        level, id = next_level(), next(self.numbers)
        future: Future[Any] = Future(self.accelerators, level)
        in_context = contexts.carrier()  # for callbacks that PyTorch chains to the future
        future._outcome.label = None if is_awaited else (function, callee.name)

        def finish(arrival: Arrival | None, error: Exception | None) -> None:
            task = partial(self._complete, future, callee, arrival, error)
            if self.is_closed:
                task()
            else:
                self.pool.submit(("reply", level), partial(in_context, task))

        request = wire.Request(id, level, function, False, _NO_PAYLOAD, is_awaited)
        self._start(callee, request, args, kwargs, timeout, finish, defers=True)
        return future

    def call_remote(
        self, callee: Connection, function: str, args: Any, kwargs: Any, timeout: float
    ) -> RRef[Any]:
        id = (self.key, next(self.numbers))
        ref = RRef._handle(self, callee, id, self.rrefs.create(id) if callee.key == id[0] else None)
        creation = ref._creation = Outcome()
        creation.label = function, callee.name
        value = ref._value  # an owner's handle is not counted: this keeps the value's place

        def finish(arrival: Arrival | None, error: Exception | None, _: Any = value) -> None:
            creation.settle(None, error or (self._error_of(arrival) if arrival else None))

        request = wire.Request(id[1], next_level(), function, True, _NO_PAYLOAD, False)
        self._start(callee, request, args, kwargs, timeout, finish, defers=True)
        return ref

    def send(
        self,
        to: Connection,
        envelope: wire.Carrier,
        value: Any,
        deadline: float,
        context: Context | None = None,
    ) -> None:
        """Sends `value` as the payload. With a `context`, gradients can come back for it."""
        kind = type(envelope)
        route = to.requests if kind is wire.Request else to.replies
        if kind is wire.Gradients:
            encoder = Encoder(_on_the_cpu, tracks=True)
        else:
            encoder = Encoder(route.place, tracks=context is not None)
        payload = envelope.payload = wire.Payload(encoder.encode(value), encoder.specs)
        if context is not None and encoder.tracked:
            payload.tracked, payload.number = encoder.tracked_trees, next(self.numbers)
            sent = graph.mark_sent(to, context, payload.number, encoder.tracked)
            payload.leads_to = graph.foresee(sent) if kind is wire.Reply else None
            self.contexts.keep_sent(context, payload.number, sent)
        if encoder.refs:
            payload.refs = self.rrefs.pin(encoder.refs, to.key)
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
            decoder = Decoder(tensors, arrival.refs, self.exposed)
            if payload.tracked:
                graph.mark_received(sender, payload, decoder.take_tracked(payload.tracked))
            value = decoder.decode(payload.tree)
            if self.contexts and type(arrival.envelope) is wire.Reply and not contexts.current():
                graph.cut_off.update(dict.fromkeys(decoder.leaves()))
            return value, landed
        except wire.MalformedError as error:
            sender.drop(error)
            raise

    def on_event(self, peer: Peer, message: memoryview | None) -> None:
        if (connection := self.members.by_peer.get(peer)) is None:
            peer.close()
        elif message is not None:
            connection.receive(message)
        elif peer is connection.peer:
            connection.end()

    def awaited(self) -> list[Connection]:
        """Whom a shutdown must wait for: this worker's callees, or else itself, or nobody."""
        with self._lock:
            called = {pending.callee for pending in self._pending.copy().values()}
            if not called and self.pool.unfinished:
                return [self.members.connections[self.key]]
            return list(called)

    def owes_replies(self) -> bool:
        waiting = [caller for caller, _ in self._server.deferred.copy() if not caller.has_ended]
        return bool(waiting) or self._channel.has_unsent()

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
        self.timer_queue.put(None)
        self._channel.close()
        report_unretrieved()
        for id in list(self._pending):
            self._finish(id, None, StateError("RPC was shut down before the reply came"))
        self.rrefs.close()
        self.contexts.close()
        self.passes.abort_all("RPC was shut down")
        self.pool.close(grace=1.0)
        self._timer.join(5)
        for each in self.members.connections.copy().values():
            each.close()
        self._endpoint.close()

    def _start(
        self,
        callee: Connection,
        request: wire.Request,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        timeout: float,
        finish: Finish,
        defers: bool = False,
    ) -> None:
        """Sends a request. With `defers`, a PeerError goes to `finish` instead of being raised."""
        id, deadline = request.id, time.monotonic() + timeout
        if (context := contexts.current()) is not None:
            request.context, request.has_grad = context.id, torch.is_grad_enabled()
            if request.has_grad and graph.here.runner is not None:
                raise StateError(
                    "a call can't be recorded during a backward pass. A checkpoint must lie within "
                    "one worker, since another's random numbers would differ the second time"
                )
        try:
            with self._lock:
                if self.is_closed:
                    raise StateError("RPC has been shut down")
                self._pending[id] = _Pending(callee, request.function, timeout, deadline, finish)
                self.calls += 1
                if deadline < self._next_deadline:
                    self._next_deadline = deadline
                    self.timer_queue.put(None)
            tracking = context if request.has_grad else None
            self.send(callee, request, [kwargs or None, *args], deadline, tracking)
        except BaseException as error:
            if defers and isinstance(error, PeerError):
                self._finish(id, None, type(error)(str(error), error.ranks))
            else:
                self._pending.pop(id, None)
                raise

    def _finish(self, id: int, arrival: Arrival | None, error: Exception | None) -> None:
        with self._lock:  # so that the call is never seen as neither pending nor running
            pending = self._pending.pop(id, None)
            if pending is not None and not self.is_closed:
                pending.finish(arrival, error)
                return
        if pending is not None:
            pending.finish(arrival, error)

    def _error_of(self, arrival: Arrival) -> Exception | None:
        failure = arrival.envelope.failure
        return arrival.error or (raised_for(failure, self.exposed) if failure else None)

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
                self.calls += 1
                self._server.accept(sender, arrival)
        elif type(envelope) is wire.Reply:
            pending = self._pending.get(envelope.id)
            if pending is not None and pending.callee is sender:
                self._finish(envelope.id, arrival, None)
        elif type(envelope) is wire.Gradients:
            self.passes.deliver(sender, arrival)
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
                self.closing.on_idle(sender, envelope)
            case wire.Entered():
                self.contexts.on_entered(sender, envelope.number)
            case wire.Ended():
                self.contexts.end((sender.key, envelope.number))
            case wire.Abort():
                self.passes.abort(envelope.backward, envelope.reason)
            case wire.Ready():
                sender.is_ready = True
                self.members.show(sender)
                if envelope.wants_answer:
                    sender.tell(wire.Ready(wants_answer=False))

    def _on_gone(self, gone: Connection) -> None:
        self.members.remove(gone)
        self.rrefs.forget(gone)
        self.contexts.forget(gone)
        self.passes.forget(gone)
        self.gatherings.forget(gone)
        for id, pending in self._pending.copy().items():
            if pending.callee is gone:
                self._finish(id, None, gone.lost())
        self.closing.progress.set()

    def _run_timer(self) -> None:
        """Times calls out, and tells owners of the handles that were dropped."""
        while not self.is_closed:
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
                message = (
                    f"the call of {spelled(call.function)} on {call.callee.name} timed out after "
                    f"{call.timeout:.3g} s. It may still run there. "
                    "To wait longer, pass timeout= or Options(rpc_timeout=)"
                )
                self._finish(id, None, PeerTimeoutError(message, [call.callee.rank]))


def _on_the_cpu(device: torch.device) -> str:
    return "cpu"


_WAYS = {"rpc_sync": "call", "rpc_async": "call_async", "rpc_remote": "call_remote"}
_NO_PAYLOAD = wire.Payload(None, [])
