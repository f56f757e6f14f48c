"""Backward passes across workers.

The worker that begins one first finds what it reaches: it walks its own graph, asks the senders of
the tensors that it meets to walk on, and so forth. So nobody waits for the gradient of a result
that the loss doesn't use. Then each worker that was reached runs PyTorch's engine, in which every
node runs once, with its whole gradient. Gradients go straight from worker to worker.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol, cast

import torch

from anyshard.errors import PeerError, PeerTimeoutError
from anyshard.rpc import contexts, wire, worker
from anyshard.rpc.autograd import graph
from anyshard.rpc.autograd.leaves import LeafGradients
from anyshard.rpc.connection import Arrival, Connection
from anyshard.rpc.contexts import Context, Contexts
from anyshard.rpc.exposure import expose, name_of
from anyshard.rpc.failures import also_runtime
from anyshard.rpc.pool import freeing_place
from anyshard.rpc.worker import StateError
from anyshard.rpc.worker_table import WorkerTable

MAX_PASSES = 1 << 16  # that a worker takes part in at one time
_REMEMBERED = 1024

Asked = list[tuple[int, int]]  # tensors that a worker has sent: a message's number, and an index


class _PassAgent(Protocol):
    key: int
    name: str
    rank: int
    members: WorkerTable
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

    def __init__(self, agent: _PassAgent, id: wire.Id, context: Context) -> None:
        self.context, self.failure, self.has_begun = context, "", False
        self.walk = graph.Walk()
        self._agent, self._id, self._changed = agent, id, threading.Condition()
        self._handles: dict[int, list[torch.Tensor]] = defaultdict(list)  # by message
        self._arrivals: dict[int, Arrival] = {}
        self._gradients: dict[int, list[torch.Tensor | None]] = {}

    def walk_on(self, asked: Asked) -> graph.Reached:
        edges = []
        for number, index in asked:
            self._handles[number].append(handle := self._sent(number).handles[index])
            edges.append((handle.grad_fn, 0))
        return self.walk.extend(edges)

    def _sent(self, number: int) -> graph.Sent:
        if (sent := self._agent.contexts.sent.get(number)) is None:
            raise StateError(
                f"the graph reaches a tensor that {self._agent.name} sent in a context that has "
                "ended; detach() what you keep from one context for the next"
            )
        return cast(graph.Sent, sent)

    def run(self, roots: Sequence[torch.Tensor], retain_graph: bool) -> None:
        last, outer = graph.chain_of_waits(self._handles), graph.here.runner
        leaf_gradients = LeafGradients(self.walk.leaves, self.context)
        self.capture, graph.here.runner = leaf_gradients.capture, self
        try:
            # On this thread alone, so that a wait holds up neither a device nor another pass.
            with torch.autograd.set_multithreading_enabled(False), leaf_gradients.gathering():
                everything = [*roots, *([] if last is None else [last])]
                torch.autograd.backward(everything, retain_graph=retain_graph)
        finally:
            graph.here.runner = outer
        leaf_gradients.commit()

    def deliver(self, arrival: Arrival) -> None:
        with self._changed:
            self._arrivals[arrival.envelope.number] = arrival
            self._changed.notify()

    def abort(self, reason: str) -> None:
        with self._changed:
            self.failure = self.failure or reason
            self._changed.notify()

    def await_gradients(self, number: int) -> None:
        sender, _, handles = self._sent(number)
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
    """The backward passes that this worker takes part in."""

    def __init__(self, agent: _PassAgent) -> None:
        self._agent, self._lock = agent, threading.Lock()
        self._running: dict[wire.Id, _Pass] = {}
        self._aborted: OrderedDict[wire.Id, str] = OrderedDict()  # for messages that come late

    def __len__(self) -> int:
        return len(self._running)

    def backward(self, context: Context, roots: Sequence[torch.Tensor], retain_graph: bool) -> None:
        _check(roots)
        id = self._agent.key, next(self._agent.numbers)
        others: dict[Connection, Asked] = defaultdict(
            list
        )  # each with what it has yet to walk from
        own = self.part(id, context)
        try:
            with contexts.entered(context):
                reached = own.walk.extend((root.grad_fn, root.output_nr) for root in roots)
                self._explore(id, own, reached, others)
                self._run(id, own, roots, retain_graph, others)
        except BaseException as error:
            _tell_of(error, id, others)
            raise also_runtime(error) from error.__cause__
        finally:
            self.abort(id, "it is over")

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

    def _explore(
        self, id: wire.Id, own: _Pass, reached: graph.Reached, others: dict[Connection, Asked]
    ) -> None:
        agent, seen = self._agent, set[wire.Place]()
        while reached:
            asked, further = defaultdict(list), graph.Reached()
            for (key, number, index), leads_to in reached.items():
                if key == agent.key:
                    further |= own.walk_on([(number, index)])
                elif leads_to is None:
                    asked[agent.members.with_key(key)].append((number, index))
                else:
                    others[agent.members.with_key(key)].append((number, index))
                    further.update((place, further.get(place)) for place in leads_to)
            futures = []
            for callee, some in asked.items():
                others.setdefault(callee, [])
                futures.append(self._start(callee, _WALK_ON, (id, some)))
            for future in futures:
                further |= future.wait()
            seen.update(reached)
            reached = {place: leads_to for place, leads_to in further.items() if place not in seen}

    def _run(
        self,
        id: wire.Id,
        own: _Pass,
        roots: Sequence[torch.Tensor],
        retain_graph: bool,
        others: dict[Connection, Asked],
    ) -> None:
        errors: list[Any] = []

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

        futures = [self._start(to, _RUN, (id, asked, retain_graph)) for to, asked in others.items()]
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
        try:
            if errors:
                raise errors[0]
        finally:  # their tracebacks lead back here, and would keep the graph until a collection
            errors[:] = [None] if errors else []

    def _start(self, callee: Connection, function: str, args: Any) -> Any:
        return self._agent.call_async(callee, function, args, {}, self._agent.seconds(None), True)

    def part(self, id: wire.Id, context: Context | None) -> _Pass:
        """This worker's part of a pass. It is created by the first call or gradients to arrive."""
        with self._lock:
            if (reason := self._aborted.get(id)) or context is None or context.is_over:
                raise StateError(f"the backward pass was given up: {reason or 'its context ended'}")
            if id not in self._running:
                if len(self._running) >= MAX_PASSES:
                    raise PeerError(f"{self._agent.name} is in {MAX_PASSES:,} backward passes")
                self._running[id] = _Pass(self._agent, id, context)
            return self._running[id]

    def run_part(self, id: wire.Id, asked: Asked, retain_graph: bool) -> None:
        try:
            own = self.part(id, context := contexts.current())
            own.context = context or own.context  # gradients may have come for another's tensors
            own.walk_on(asked)
            own.run([], retain_graph)
        finally:
            self.abort(id, "it is over")

    def deliver(self, sender: Connection, arrival: Arrival) -> None:
        if (sent := self._agent.contexts.sent.get(arrival.envelope.number)) is not None:
            if sent.receiver is not sender:
                raise wire.MalformedError("gradients came for what another worker was sent")
            with suppress(StateError):
                self.part(arrival.envelope.backward, sent.context).deliver(arrival)

    def abort(self, id: wire.Id, reason: str) -> None:
        with self._lock:
            found, self._aborted[id] = self._running.pop(id, None), self._aborted.get(id, reason)
            if len(self._aborted) > _REMEMBERED:
                self._aborted.popitem(last=False)
        if found is not None:
            found.abort(reason)

    def abort_all(self, reason: str, context: Context | None = None) -> None:
        with self._lock:
            running = self._running.copy()
        for id, each in running.items():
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
def _run(id: wire.Id, asked: Asked, retain_graph: bool) -> None:
    worker.running().passes.run_part(id, asked, retain_graph)


@expose
def _of_value(ref: Any, context_id: int, retain_graph: bool) -> None:
    worker.running().passes.backward_of(ref, context_id, retain_graph)


_WALK_ON, _RUN, _OF_VALUE = map(name_of, (_walk_on, _run, _of_value))
