"""Backward passes across workers.

The worker that begins one first finds what it reaches: it walks its own graph, asks the senders of
the tensors that it meets to walk on, and so forth. So nobody waits for the gradient of a result
that the loss doesn't use. Then each worker that was reached runs PyTorch's engine, in which every
node runs once, with its whole gradient. Gradients go straight from worker to worker.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch

from anyshard.errors import PeerError, PeerTimeoutError
from anyshard.rpc import contexts, wire, worker
from anyshard.rpc.autograd import graph
from anyshard.rpc.autograd.leaves import Harvest, watch_ddp
from anyshard.rpc.connection import Arrival, Connection
from anyshard.rpc.contexts import Context, Contexts
from anyshard.rpc.exposure import expose, name_of
from anyshard.rpc.failures import also_runtime
from anyshard.rpc.members import Members
from anyshard.rpc.pool import freeing_place
from anyshard.rpc.worker import StateError

MAX_PASSES = 1 << 16  # that a worker takes part in at one time

Asked = list[tuple[int, list[int]]]  # messages' numbers, each with the indices of some tensors
Reached = list[tuple[int, int, list[int]]]  # the same, after their sender's key


class _Agent(Protocol):
    key: int
    name: str
    rank: int
    members: Members
    contexts: Contexts
    numbers: Iterator[int]

    def seconds(self, timeout: Any) -> float: ...
    def open(self, sender: Connection, arrival: Arrival) -> tuple[Any, object]: ...
    def send(self, to: Connection, envelope: wire.Carrier, value: Any, deadline: float) -> None: ...
    @property
    def call(self) -> Any: ...
    @property
    def call_async(self) -> Any: ...


class _Pass:
    """One worker's part of a backward pass."""

    def __init__(self, agent: _Agent, id: wire.Id, context: Context) -> None:
        self.context, self.failure = context, ""
        self._agent, self._id, self._walk = agent, id, graph.Walk()
        self._changed = threading.Condition()
        self._sent: dict[int, graph.Sent] = {}  # the messages that gradients will come for
        self._handles: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._arrivals: dict[int, Arrival] = {}
        self._gradients: dict[int, list[torch.Tensor | None]] = {}

    def walk(self, edges: Iterable[graph.Edge]) -> Reached:
        return [(by.key, number, some) for (by, number), some in self._walk.extend(edges).items()]

    def walk_on(self, asked: Asked) -> Reached:
        edges = []
        for number, indices in asked:
            if (sent := self._agent.contexts.sent.get(number)) is None:
                raise StateError(
                    f"the graph reaches a tensor that {self._agent.name} sent in a context that "
                    "has ended; detach() what you keep from one context for the next"
                )
            self._sent[number], handles = sent, [sent.handles[index] for index in indices]
            self._handles[number] += handles
            edges += [(handle.grad_fn, 0) for handle in handles]
        return self.walk(edges)

    def run(self, roots: Sequence[torch.Tensor], retain_graph: bool) -> None:
        last, outer = graph.chain_of_waits(self._handles), graph.here.runner
        harvest = Harvest(self._walk.leaves)
        self.capture, graph.here.runner = harvest.capture, self
        try:
            # On this thread alone, so that a wait holds up neither a device nor another pass.
            with torch.autograd.set_multithreading_enabled(False), harvest.gathering():
                everything = [*roots, *([] if last is None else [last])]
                torch.autograd.backward(everything, retain_graph=retain_graph)
        finally:
            graph.here.runner = outer
        harvest.add_to(self.context)

    def deliver(self, sender: Connection, arrival: Arrival) -> None:
        number = arrival.envelope.number
        if (sent := self._sent.get(number)) is None or sent.receiver is not sender:
            raise wire.MalformedError("gradients came that nobody had asked for")
        with self._changed:
            self._arrivals[number] = arrival
            self._changed.notify()

    def abort(self, reason: str) -> None:
        with self._changed:
            self.failure = self.failure or reason
            self._changed.notify()

    def await_gradients(self, number: int) -> None:
        sender, handles = self._sent[number]
        seconds = self._agent.seconds(None)
        with freeing_place(), self._changed:
            self._changed.wait_for(
                lambda: self.failure or number in self._arrivals,
                min(seconds, threading.TIMEOUT_MAX),
            )
            arrival = self._arrivals.pop(number, None)
        if self.failure:
            raise PeerError(f"the backward pass was given up: {self.failure}")
        if arrival is None:
            raise PeerTimeoutError(
                f"{self._agent.name} timed out after {seconds:g} s, waiting for gradients from "
                f"{sender.name}. To wait longer, pass Options(rpc_timeout=)",
                [sender.rank],
            )
        if arrival.error is not None:
            raise arrival.error
        gradients, _ = self._agent.open(sender, arrival)
        if type(gradients) is not list or len(gradients) != len(handles):
            sender.drop(error := wire.MalformedError("gradients don't match what was sent"))
            raise error
        self._gradients[number] = gradients

    def gradient(self, number: int, index: int) -> torch.Tensor | None:
        gradients = self._gradients[number]
        found, gradients[index] = gradients[index], None
        return found

    def send_gradients(self, to: Connection, number: int, gradients: graph.Gradients) -> None:
        envelope = wire.Gradients(self._id, number, wire.Payload(None, []))
        plain = [None if each is None else each.detach() for each in gradients]
        self._agent.send(to, envelope, plain, time.monotonic() + self._agent.seconds(None))


class Passes:
    """All that this worker takes part in."""

    def __init__(self, agent: _Agent) -> None:
        self._agent = agent
        self._running: dict[wire.Id, _Pass] = {}
        watch_ddp()

    def __len__(self) -> int:
        return len(self._running)

    def backward(self, context: Context, roots: Sequence[torch.Tensor], retain_graph: bool) -> None:
        _check(roots)
        id, others = (self._agent.key, next(self._agent.numbers)), set[Connection]()
        own = self.part(id, context)
        try:
            with contexts.entered(context):
                self._explore(id, own, own.walk((r.grad_fn, r.output_nr) for r in roots), others)
                self._run(id, own, roots, retain_graph, others)
        except BaseException as error:
            _tell_of(error, id, others)
            raise also_runtime(error) from None
        finally:
            self._running.pop(id, None)

    def backward_of(self, ref: Any, context_id: int, retain_graph: bool) -> None:
        """What `RRef.backward` does."""
        if not ref.is_owner():
            if context_id == -1:
                raise StateError(f"only its owner, {ref.owner_name()}, can do without a context id")
            with contexts.entered(self._agent.contexts.get(context_id)):
                args, seconds = (ref, context_id, retain_graph), self._agent.seconds(None)
                self._agent.call(ref._owner, _OF_VALUE, args, {}, seconds)
        elif not isinstance(root := ref.local_value(), torch.Tensor):
            raise StateError(f"backward() needs an RRef of a tensor, not a {type(root).__name__}")
        elif context_id == -1:
            torch.autograd.backward(root, retain_graph=retain_graph)
        else:
            self.backward(self._agent.contexts.get(context_id), [root], retain_graph)

    def _explore(self, id: wire.Id, own: _Pass, reached: Reached, others: set[Connection]) -> None:
        agent = self._agent
        while reached:
            asked: dict[int, Asked] = defaultdict(list)
            for key, number, indices in reached:
                asked[key].append((number, indices))
            here = asked.pop(agent.key, [])
            calls = [(agent.members.with_key(key), (id, some)) for key, some in asked.items()]
            others.update(callee for callee, _ in calls)
            futures = [self._start(callee, _WALK_ON, args) for callee, args in calls[1:]]
            reached = own.walk_on(here)
            for callee, args in calls[:1]:  # the quicker way, for the usual single one
                reached += agent.call(callee, _WALK_ON, args, {}, agent.seconds(None))
            for future in futures:
                reached += future.wait()

    def _run(
        self,
        id: wire.Id,
        own: _Pass,
        roots: Sequence[torch.Tensor],
        retain_graph: bool,
        others: set[Connection],
    ) -> None:
        errors: list[Exception] = []

        def fail(error: Exception) -> None:
            errors.append(error)
            if errors[0] is error:
                own.abort(repr(error))
                _tell_of(error, id, others)

        def look_at(future: Any) -> None:
            try:
                future.value()
            except Exception as error:
                fail(error)

        futures = [self._start(each, _RUN, (id, retain_graph)) for each in others]
        for future in futures:
            future.add_done_callback(look_at)
        try:
            own.run(roots, retain_graph)
        except Exception as error:
            fail(error)
        for future in futures:  # so that nothing is left running
            with suppress(Exception):
                future.wait()
            look_at(future)
        if errors:
            raise errors[0]

    def _start(self, callee: Connection, function: str, args: Any) -> Any:
        return self._agent.call_async(callee, function, args, {}, self._agent.seconds(None), True)

    def part(self, id: wire.Id, context: Context | None) -> _Pass:
        if id not in self._running:
            if len(self._running) >= MAX_PASSES:
                raise PeerError(f"{self._agent.name} is in {MAX_PASSES:,} backward passes already")
            if context is not None:
                self._running[id] = _Pass(self._agent, id, context)
            if context is None or context.is_over:
                self._running.pop(id, None)
                raise StateError("the backward pass was given up: its context has ended")
        return self._running[id]

    def run_part(self, id: wire.Id, retain_graph: bool) -> None:
        try:
            self.part(id, None).run([], retain_graph)
        finally:
            self._running.pop(id, None)

    def deliver(self, sender: Connection, arrival: Arrival) -> None:
        if (found := self._running.get(arrival.envelope.backward)) is not None:
            found.deliver(sender, arrival)

    def abort(self, id: wire.Id, reason: str) -> None:
        if (found := self._running.pop(id, None)) is not None:
            found.abort(reason)

    def abort_all(self, reason: str, context: Context | None = None) -> None:
        for id, each in self._running.copy().items():
            if context in (None, each.context):
                self.abort(id, reason)

    def forget(self, gone: Connection) -> None:
        for id in [id for id in self._running.copy() if id[0] == gone.key]:
            self.abort(id, str(gone.lost()))


def _check(roots: Sequence[torch.Tensor]) -> None:
    if not roots:
        raise StateError("backward needs at least one root")
    for root in roots:
        if root.grad_fn is None or root.numel() != 1:
            why = "has no graph" if root.grad_fn is None else f"has shape {tuple(root.shape)}"
            raise StateError(f"a root must be a scalar that autograd has computed: one {why}")


def _tell_of(error: BaseException, id: wire.Id, others: Iterable[Connection]) -> None:
    reason = f"{error!r:.{wire.MAX_REASON // 10}}".encode(errors="replace").decode()
    for each in others:
        each.tell(wire.Abort(id, reason))


@expose
def _walk_on(id: wire.Id, asked: Asked) -> Any:
    return worker.running().passes.part(id, contexts.current()).walk_on(asked)


@expose
def _run(id: wire.Id, retain_graph: bool) -> None:
    worker.running().passes.run_part(id, retain_graph)


@expose
def _of_value(ref: Any, context_id: int, retain_graph: bool) -> None:
    worker.running().passes.backward_of(ref, context_id, retain_graph)


_WALK_ON, _RUN, _OF_VALUE = map(name_of, (_walk_on, _run, _of_value))
