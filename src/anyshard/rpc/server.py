"""`CallServer`: runs the calls that other workers make."""

from __future__ import annotations

import asyncio
import math
import threading
from functools import partial
from types import CoroutineType, NoneType
from typing import Any, Protocol

import torch

from anyshard.errors import InvalidTypeError, PeerError
from anyshard.rpc import functions, wire
from anyshard.rpc.connection import Arrival, Connection
from anyshard.rpc.exposure import Exposed
from anyshard.rpc.futures import Outcome, record_events
from anyshard.rpc.options import Options
from anyshard.rpc.pool import Pool
from anyshard.rpc.rref import RRefCounts
from anyshard.rpc.serialize import decode_error, encode_error
from anyshard.runtime import torch_private

QUEUED_MESSAGES = 4  # calls that wait for a thread may hold this many times the largest message


class _Worker(Protocol):
    """What a server needs of this process's `Agent`."""

    rank: int
    name: str
    exposed: Exposed
    accelerators: list[torch.device]
    pool: Pool
    rrefs: RRefCounts

    def send(self, to: Connection, envelope: wire.Reply, value: Any, deadline: float) -> None: ...
    def open(self, sender: Connection, arrival: Arrival) -> tuple[Any, object]: ...


class CallServer:
    def __init__(self, agent: _Worker, options: Options) -> None:
        self._agent, self._lock = agent, threading.Lock()
        self._limits = (options.max_queued_calls, QUEUED_MESSAGES * options.max_message_bytes)
        self._calls = self._bytes = 0
        self._order = threading.RLock()  # no method call may pass those that waited for the value

    def accept(self, caller: Connection, arrival: Arrival) -> None:
        """Queues a request, or refuses it. Doesn't wait.

        `subject` is the value whose method is called, and `kept` takes a result that stays here.
        """
        agent, request = self._agent, arrival.envelope
        subject = None
        if request.function.startswith("."):
            subject = arrival.refs[0]._value if arrival.refs else None
            if subject is None:
                raise wire.MalformedError("a method call names no RRef of this worker's")
        kept = None
        if request.keeps:
            holder = None if caller.rank == agent.rank else caller.rank
            kept = agent.rrefs.create((caller.rank, request.id), holder)
        error = arrival.error or self._reserve(arrival.nbytes)
        if error is not None:
            self._fail(caller, request.id, kept, error)
            return
        key, task = ("call", request.level), partial(self._serve, caller, arrival, kept)
        if subject is None:
            agent.pool.submit(key, task)
        else:  # no thread waits for a value that is still being made
            with self._order:
                subject.when_done(partial(agent.pool.submit, key, task))

    def _reserve(self, nbytes: int) -> PeerError | None:
        with self._lock:
            if self._calls < self._limits[0] and self._bytes + nbytes <= self._limits[1]:
                self._calls, self._bytes = self._calls + 1, self._bytes + nbytes
                return None
        return PeerError(
            f"{self._agent.name}'s queue is full, with {self._calls:,} calls of {self._bytes:,} "
            "bytes, so the call did not run. Wait for some replies first, or raise its "
            "Options(max_queued_calls=, max_message_bytes=)",
            [self._agent.rank],
        )

    def _serve(self, caller: Connection, arrival: Arrival, kept: Outcome | None) -> None:
        with self._lock:
            self._calls, self._bytes = self._calls - 1, self._bytes - arrival.nbytes
        id = arrival.envelope.id
        try:
            function, args, kwargs = self._prepare(caller, arrival)
            result = function(*args, **kwargs)
            if type(result) is CoroutineType:
                result = asyncio.run(result)
            if getattr(function, functions.MARK, False):
                if not isinstance(result, torch_private.AnyFuture):
                    raise InvalidTypeError(
                        f"{function.__qualname__} is marked async_execution, so it must return a "
                        f"torch.futures.Future: it returned {type(result).__name__}"
                    )
                result.add_done_callback(lambda _: self._resume(caller, id, kept, result))
            else:
                self._succeed(caller, id, kept, result)
        except BaseException as error:
            self._fail(caller, id, kept, error)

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

    def _resume(self, caller: Connection, id: int, kept: Outcome | None, future: Any) -> None:
        try:
            self._succeed(caller, id, kept, future.wait())
        except BaseException as error:
            self._fail(caller, id, kept, error)

    def _succeed(self, caller: Connection, id: int, kept: Outcome | None, result: Any) -> None:
        if kept is None:
            self._agent.send(caller, wire.Reply(id), result, math.inf)
        else:
            kept.events = record_events(self._agent.accelerators)
            with self._order:
                kept.settle(result)
            caller.tell(wire.Reply(id))

    def _fail(
        self, caller: Connection, id: int, kept: Outcome | None, error: BaseException
    ) -> None:
        failure = encode_error(error, self._agent.name)
        if kept is not None:  # the original's traceback would keep the arguments alive
            kept.settle(error=decode_error(failure, self._agent.exposed))
        caller.tell(wire.Reply(id, failure))
