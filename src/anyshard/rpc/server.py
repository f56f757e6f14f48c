"""`Server`: runs the calls that other workers make."""

from __future__ import annotations

import asyncio
import math
import threading
from functools import partial
from types import CoroutineType, NoneType
from typing import TYPE_CHECKING, Any

from anyshard.errors import InvalidTypeError, PeerError
from anyshard.rpc import failures, functions, streams, wire
from anyshard.rpc.futures import Outcome
from anyshard.rpc.link import Arrival, Link
from anyshard.rpc.options import Options
from anyshard.runtime import torch_private

if TYPE_CHECKING:
    from anyshard.rpc.agent import Agent

QUEUED_MESSAGES = 4  # calls that wait for a thread may hold this many times the largest message


class Server:
    def __init__(self, agent: Agent, options: Options) -> None:
        self._agent, self._lock = agent, threading.Lock()
        self._limits = (options.max_queued_calls, QUEUED_MESSAGES * options.max_message_bytes)
        self._calls = self._bytes = 0
        self._order = threading.RLock()  # no method call may pass those that waited for the value

    def accept(self, link: Link, arrival: Arrival) -> None:
        """Queues a request, or refuses it. Doesn't wait."""
        agent, request = self._agent, arrival.envelope
        subject = None
        if request.function.startswith("."):
            subject = arrival.refs[0]._value if arrival.refs else None
            if subject is None:
                raise wire.MalformedError("a method call names no RRef of this worker's")
        kept = None
        if request.keeps:
            holder = None if link.rank == agent.rank else link.rank
            kept = agent.ledger.create((link.rank, request.id), holder)
        error = arrival.error or self._reserve(arrival.nbytes)
        if error is not None:
            self._fail(link, request.id, kept, error)
            return
        key, task = ("call", request.level), partial(self._serve, link, arrival, kept)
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

    def _serve(self, link: Link, arrival: Arrival, kept: Outcome | None) -> None:
        with self._lock:
            self._calls, self._bytes = self._calls - 1, self._bytes - arrival.nbytes
        id = arrival.envelope.id
        try:
            function, args, kwargs = self._prepare(link, arrival)
            result = function(*args, **kwargs)
            if type(result) is CoroutineType:
                result = asyncio.run(result)
            if getattr(function, functions.MARK, False):
                if not isinstance(result, torch_private.AnyFuture):
                    raise InvalidTypeError(
                        f"{function.__qualname__} is marked async_execution, so it must return a "
                        f"torch.futures.Future: it returned {type(result).__name__}"
                    )
                result.add_done_callback(lambda _: self._resume(link, id, kept, result))
            else:
                self._succeed(link, id, kept, result)
        except BaseException as error:
            self._fail(link, id, kept, error)

    def _prepare(self, link: Link, arrival: Arrival) -> tuple[Any, list[Any], dict[str, Any]]:
        name, exposed = arrival.envelope.function, self._agent.exposed
        if name == ".":
            return arrival.refs[0].local_value, [], {}
        is_method = name.startswith(".")
        if is_method:
            function = exposed.method(arrival.refs[0].local_value(), name[1:])
        else:
            function = exposed.function(name)
        parts, _ = self._agent.open(link, arrival)
        if type(parts) is not list or not parts or type(parts[0]) not in (dict, NoneType):
            link.drop(error := wire.MalformedError("a request has no arguments"))
            raise error
        return function, parts[1 + is_method :], parts[0] or {}

    def _resume(self, link: Link, id: int, kept: Outcome | None, future: Any) -> None:
        try:
            self._succeed(link, id, kept, future.wait())
        except BaseException as error:
            self._fail(link, id, kept, error)

    def _succeed(self, link: Link, id: int, kept: Outcome | None, result: Any) -> None:
        if kept is None:
            self._agent.send(link, link.replies, wire.Reply(id), result, math.inf)
        else:
            kept.marks = streams.mark(self._agent.accelerators)
            with self._order:
                kept.settle(result)
            link.tell(wire.Reply(id))

    def _fail(self, link: Link, id: int, kept: Outcome | None, error: BaseException) -> None:
        failure = failures.describe(error, self._agent.name)
        if kept is not None:  # the original's traceback would keep the arguments alive
            kept.settle(error=failures.rebuild(failure, self._agent.exposed))
        link.tell(wire.Reply(id, failure))
