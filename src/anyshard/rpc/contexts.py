"""The contexts of distributed autograd: what each worker keeps for one, and for how long.

A context belongs to the worker that opened it. Another worker gets a part of it with the first call
that is made in it, and tells the owner. When the context ends, the owner tells all of those, and
any that come later. So no part outlives it, whoever dies.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from anyshard.errors import InvalidTypeError, PeerError
from anyshard.rpc import wire
from anyshard.rpc.connection import Connection
from anyshard.rpc.worker import StateError
from anyshard.rpc.worker_table import WorkerTable

MAX_CONTEXTS = 1 << 16  # that a worker has a part of at one time
_SHIFT = 48


class Context:
    """One worker's part of a distributed autograd context: its gradients and recorded sends."""

    def __init__(self, id: wire.Id) -> None:
        self.id, self.is_over = id, False
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}  # replaced, and never changed
        self.events: Any = ()  # after which those are ready
        self.numbers: list[int] = []  # of its messages that gradients can come back for
        self.members: set[Connection] = set()  # on the owner
        self.lock = threading.Lock()

    @property
    def number(self) -> int:
        """The id that programs know the context by."""
        return self.id[0] << _SHIFT | self.id[1]


_current = ContextVar[Context | None]("anyshard.rpc.context", default=None)
current = _current.get


@contextmanager
def entered(context: Context | None) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def carrier() -> Callable[[Callable[[], object]], object]:
    """A function that runs a task in the context and the grad mode that hold now, on any thread."""
    if (context := current()) is None:
        return operator.call
    has_grad = torch.is_grad_enabled()

    def run(task: Callable[[], object]) -> object:
        with entered(context), torch.set_grad_enabled(has_grad):
            return task()

    return run


class _ContextAgent(Protocol):
    key: int
    name: str
    rank: int
    members: WorkerTable
    numbers: Iterator[int]

    @property
    def pool(self) -> Any: ...
    @property
    def passes(self) -> Any: ...


class Contexts:
    """The contexts that are open on this worker."""

    def __init__(self, agent: _ContextAgent) -> None:
        self.sent: dict[int, Any] = {}  # each message's `graph.Sent`, by its number
        self._agent, self._lock = agent, threading.Lock()
        self._open: dict[wire.Id, Context] = {}

    def __len__(self) -> int:
        return len(self._open)

    def begin(self) -> Context:
        return self.enter((self._agent.key, next(self._agent.numbers)), is_new=True)

    def enter(self, id: wire.Id, is_new: bool = False) -> Context:
        """This worker's part of the context that a call is made in. It may be over already."""
        agent = self._agent
        with self._lock:
            if (context := self._open.get(id)) is not None:
                return context
            context, owner = Context(id), agent.members.with_key(id[0])
            if owner.has_ended or (owner.key == agent.key and not is_new):
                context.is_over = True
                return context
            if len(self._open) >= MAX_CONTEXTS:
                text = f"{agent.name} has {MAX_CONTEXTS:,} autograd contexts open; leave some"
                raise PeerError(text, [agent.rank])
            self._open[id] = context
        if not is_new:
            owner.tell(wire.Entered(id[1]))
        return context

    def get(self, number: Any) -> Context:
        if type(number) is not int:
            raise InvalidTypeError(f"a context's id is the integer that it gave: got {number!r}")
        if (context := self._open.get(divmod(number, 1 << _SHIFT))) is None:
            raise StateError(
                f"{self._agent.name} has no autograd context {number}: it has ended, or no call "
                "was made here in it"
            )
        return context

    def keep_sent(self, context: Context, number: int, sent: Any) -> None:
        with self._lock:
            if not context.is_over:
                context.numbers.append(number)
                self.sent[number] = sent

    def on_entered(self, member: Connection, number: int) -> None:
        with self._lock:
            if (context := self._open.get((self._agent.key, number))) is not None:
                context.members.add(member)
                return
        member.tell(wire.Ended(number))

    def end(self, id: wire.Id) -> None:
        with self._lock:
            if (context := self._open.pop(id, None)) is None:
                return
            context.is_over = True
            spent = [context.gradients, *map(self.sent.pop, context.numbers)]
            context.gradients = {}
        for member in context.members:
            member.tell(wire.Ended(id[1]))
        self._agent.passes.abort_all("its context has ended", context)
        if id[0] != self._agent.key and any(spent):  # the channel's thread must not free a graph
            self._agent.pool.submit(("release", -1), spent.clear)

    def forget(self, gone: Connection) -> None:
        with self._lock:
            orphans = [id for id in self._open if id[0] == gone.key]
        for id in orphans:
            self.end(id)

    def close(self) -> None:
        for id in list(self._open):
            self.end(id)
