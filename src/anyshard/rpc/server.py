"""`CallServer`: runs the calls that other workers make."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
from functools import partial
from types import BuiltinFunctionType, CoroutineType, NoneType
from typing import Any, NamedTuple, Protocol

import torch

from anyshard.errors import InvalidTypeError, PeerError
from anyshard.rpc import contexts, functions, profiling, wire
from anyshard.rpc.closing import Closing
from anyshard.rpc.connection import Arrival, Connection
from anyshard.rpc.contexts import Context, Contexts
from anyshard.rpc.exposure import Exposed, spelled
from anyshard.rpc.failures import also_runtime, encode_error, raised_for
from anyshard.rpc.futures import Outcome, record_events
from anyshard.rpc.options import Options
from anyshard.rpc.pool import Pool
from anyshard.rpc.rref import RRefCounts
from anyshard.runtime import (
    operator_private,
    rpc_private,
)

QUEUED_MESSAGES = 4  # calls that wait for a thread may hold this many times the largest message


class _ServerAgent(Protocol):
    """What a server needs of this process's `Agent`."""

    rank: int
    key: int
    name: str
    exposed: Exposed
    accelerators: list[torch.device]
    pool: Pool
    rrefs: RRefCounts
    contexts: Contexts
    closing: Closing

    def send(
        self, to: Connection, envelope: wire.Reply, value: Any, deadline: float, context: Any
    ) -> None: ...
    def open(self, sender: Connection, arrival: Arrival) -> tuple[Any, object]: ...


class _IncomingCall(NamedTuple):
    """What it takes to answer a request."""

    caller: Connection
    id: int
    kept: Outcome | None  # takes a result that stays here
    logged_as: str | None  # the function, if the caller may never look at its error
    tracking: Context | None = None


class CallServer:
    """Runs incoming requests on the pool, and sends their replies."""

    def __init__(self, agent: _ServerAgent, options: Options) -> None:
        self._agent, self._lock = agent, threading.Lock()
        self._limits = (options.max_queued_calls, QUEUED_MESSAGES * options.max_message_bytes)
        self._calls = self._bytes = 0
        self.deferred: set[tuple[Connection, int]] = set()  # calls that wait for their futures
        self._order = threading.RLock()  # no method call may pass those that waited for the value

    def accept(self, caller: Connection, arrival: Arrival) -> None:
        """Queues a request, or refuses it. Doesn't wait."""
        agent, request = self._agent, arrival.envelope
        subject = None  # the value whose method is called
        if request.function.startswith("."):
            subject = arrival.refs[0]._value if arrival.refs else None
            if subject is None:
                raise wire.MalformedError("a method call names no RRef of this worker's")
        kept = None
        if request.keeps:
            holder = None if caller.key == agent.key else caller.key
            kept = agent.rrefs.create((caller.key, request.id), holder)
        call = _IncomingCall(
            caller, request.id, kept, None if request.is_awaited else request.function
        )
        task = partial(self._serve, call, arrival)
        try:
            if arrival.error is not None:
                raise arrival.error
            if request.context is not None:
                context = agent.contexts.enter(request.context)
                task = partial(self._serve_in, context, call, arrival)
            self._reserve(arrival)
        except (PeerError, OSError) as error:
            self._fail(call, error)
            return
        key = "call", request.level
        if subject is None:
            agent.pool.submit(key, task)
        else:  # no thread waits for a value that is still being made
            with self._order:
                subject.when_done(partial(agent.pool.submit, key, task))

    def _reserve(self, arrival: Arrival) -> None:
        agent, nbytes = self._agent, arrival.nbytes
        if agent.closing.is_leaving and not arrival.envelope.level:
            raise PeerError(f"{agent.name} is leaving, so the call did not run", [agent.rank])
        with self._lock:
            if self._calls < self._limits[0] and self._bytes + nbytes <= self._limits[1]:
                self._calls, self._bytes = self._calls + 1, self._bytes + nbytes
                return
        raise PeerError(
            f"{self._agent.name}'s queue is full, with {self._calls:,} calls of {self._bytes:,} "
            "bytes, so the call did not run. Wait for some replies first, or raise its "
            "Options(max_queued_calls=, max_message_bytes=)",
            [self._agent.rank],
        )

    def _serve_in(self, context: Context, call: _IncomingCall, arrival: Arrival) -> None:
        has_grad = arrival.envelope.has_grad
        with contexts.entered(context), torch.set_grad_enabled(has_grad):
            self._serve(call._replace(tracking=context if has_grad else None), arrival)

    def _serve(self, call: _IncomingCall, arrival: Arrival) -> None:
        with self._lock:
            self._calls, self._bytes = self._calls - 1, self._bytes - arrival.nbytes
        function = None
        try:
            function, args, kwargs = self._prepare(call.caller, arrival)
            if operator_private.is_profiling():
                names = arrival.envelope.function, call.caller.name, self._agent.name
                with profiling.span("rpc_serve", *names):
                    result = function(*args, **kwargs)
            else:
                result = function(*args, **kwargs)
            if type(result) is CoroutineType:
                result = asyncio.run(result)
            if getattr(function, functions.MARK, False):
                if not isinstance(result, rpc_private.AnyFuture):
                    text = (
                        f"{function.__qualname__} is marked async_execution, so it must return a "
                        f"torch.futures.Future: it returned {type(result).__name__}"
                    )
                    raise also_runtime(InvalidTypeError(text))
                self.deferred.add((call.caller, call.id))
                result.add_done_callback(lambda _: self._resume(call, result))
            else:
                self._succeed(call, result)
        except BaseException as error:
            is_operator = type(function) is BuiltinFunctionType  # PyTorch runs those in C++
            self._fail(call, also_runtime(error) if is_operator else error)

    def _prepare(
        self, caller: Connection, arrival: Arrival
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        name, exposed = arrival.envelope.function, self._agent.exposed
        if name == ".":
            return arrival.refs[0].local_value, [], {}
        is_method = name.startswith(".")
        if is_method:
            function = exposed.method(arrival.refs[0].local_value(), name[1:])
        else:
            function = exposed.function(name)
        parts, _ = self._agent.open(caller, arrival)
        if type(parts) is not list or not parts or type(parts[0]) not in (dict, NoneType):
            caller.drop(error := wire.MalformedError("a request has no arguments"))
            raise error
        return function, parts[1 + is_method :], parts[0] or {}

    def _resume(self, call: _IncomingCall, future: Any) -> None:
        try:
            self._succeed(call, future.wait())
        except BaseException as error:
            self._fail(call, error)
        finally:
            self.deferred.discard((call.caller, call.id))

    def _succeed(self, call: _IncomingCall, result: Any) -> None:
        if call.kept is None:
            self._agent.send(call.caller, wire.Reply(call.id), result, math.inf, call.tracking)
        else:
            call.kept.events = record_events(self._agent.accelerators)
            with self._order:
                call.kept.settle(result)
            call.caller.tell(wire.Reply(call.id))

    def _fail(self, call: _IncomingCall, error: BaseException) -> None:
        failure = encode_error(error, self._agent.name)
        if call.logged_as is not None:  # at once, since its future may be kept for ever
            text = "%s, which %s called asynchronously, failed. %s"
            names = spelled(call.logged_as), call.caller.name
            logging.getLogger("anyshard.rpc").warning(text, *names, failure.traceback)
        if call.kept is not None:  # the original's traceback would keep the arguments alive
            call.kept.settle(error=raised_for(failure, self._agent.exposed))
        call.caller.tell(wire.Reply(call.id, failure))
