"""`CallRunner`: makes training's calls, now or in the background, and launches their steps.

On an accelerator everything is launched from the thread that asks. On the host, work that may
overlap with the compute goes to a background thread.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from anyshard.comm.background import Work
from anyshard.comm.call import Call, Ranks
from anyshard.comm.deadlock_watch import DeadlockWatch
from anyshard.comm.job import Job
from anyshard.comm.own_collectives import OwnCollectives
from anyshard.errors import MismatchError, PeerError
from anyshard.fsdp.agreement import UnitRequest
from anyshard.fsdp.buffer import SpareBuffers, UnitBuffer
from anyshard.fsdp.gradients import GradientSink
from anyshard.fsdp.plan_entry import Gradients
from anyshard.fsdp.replay import Action, UnitStep
from anyshard.fsdp.unit_moves import PostForwardShard
from anyshard.fsdp.unit_plan import UnitPlan

T = TypeVar("T")

Ticket = Work[int]  # its result is how many reductions the sink had been given by its end

LABEL = "fully_shard"  # of training's calls


class Operands(msgspec.Struct):
    """This rank's tensors for one gather or reduction.

    `buffer` and `gradients` are None on a rank that joins the collective only for the others' sake.
    """

    plan: UnitPlan
    post_forward_shard: PostForwardShard | None = None
    buffer: UnitBuffer | None = None
    gradients: Gradients | None = None


class CallRunner:
    """Runs a job's gathers and reductions as calls, in the foreground or on a background thread."""

    def __init__(self, job: Job) -> None:
        self.job, self.lock = job, threading.RLock()
        self.sink, self.spares = GradientSink(), SpareBuffers()
        self.is_calling = False  # so a call that begins now is one of these
        self._watch = job.component(DeadlockWatch)
        self._alone = job.group((job.rank,)).alone(LABEL)
        self._tickets: deque[Ticket] = deque()

    def run(self, ranks: Ranks, body: Callable[[Call], T]) -> T:
        self.drain()
        with self.lock:
            self.is_calling = True
            try:
                return self.job.group(ranks).run(LABEL, body)
            finally:
                self.is_calling = False

    def run_alone(self, step: UnitStep, own: Operands, is_final: bool) -> None:
        """Takes a step of a unit that has only this rank."""
        if (collect := self.launch(self._alone, step, own, None, self.sink)) is not None:
            self.sink.add(own.plan, step.detail, collect, is_final=is_final)

    def submit(self, ranks: Ranks, body: Callable[[Call], Any]) -> Ticket:
        sink = self.sink

        def run_and_count(call: Call) -> int:
            body(call)
            return sink.added

        self.is_calling = True
        try:
            self._tickets.append(ticket := self.job.group(ranks).submit(LABEL, run_and_count))
        finally:
            self.is_calling = False
        return ticket

    def wait(self, ticket: Ticket | None) -> None:
        """Waits for a call in the background, and for those before it.

        A later reduction is not collected even if it has ended. Collecting runs the all-reduce
        hook, which must come at the same point among the program's collectives on every rank.
        """
        while ticket in self._tickets:
            self.sink.collect_first(self._tickets.popleft().wait())
        if ticket is not None:
            ticket.wait()

    def drain(self) -> None:
        """Waits for every call that is running in the background."""
        while self._tickets:
            self.wait(self._tickets[-1])

    def abandon(self, is_holding: bool) -> None:
        """Stops tracking the background calls.

        They still run, since other ranks may wait for them.
        """
        sink, self.sink = self.sink, GradientSink(is_holding)
        sink.drop()
        self._tickets.clear()

    @contextmanager
    def naming(self, call: Call, request: UnitRequest | None) -> Iterator[None]:
        """For a block that waits for other ranks to begin `call`. Its errors name the step."""
        try:
            yield
        except (MismatchError, PeerError) as error:
            if request is not None:
                error.args = (f"rank {call.rank} could not {request}: {error}",)
            raise

    def launch(
        self,
        call: Call,
        step: UnitStep,
        own: Operands,
        collectives: OwnCollectives | None,
        sink: GradientSink,
    ) -> Callable[[], Gradients] | None:
        """Starts one step's data movement.

        For a whole reduction, it returns a function that gives the result. `sink` is that of the
        pass which asked for the step.
        """
        if own.plan.accelerator is not None and len(call.ranks) > 1 and not call.group.is_dry_run:
            self._watch.note_launch(call, collectives)
        if step.action is not Action.GATHER:
            if len(call.ranks) == 1 or not call.is_in_background:
                self.sink.make_room(own.plan.options.reductions_in_flight)
            return _launch_reduction(call, step, own.plan, own.gradients or {}, sink)
        source = own.post_forward_shard if step.detail else own.plan
        assert source is not None
        buffer = own.buffer or own.plan.allocate(self.spares)
        source.gather(call, buffer)
        if own.buffer is None:
            buffer.discard()
        return None


def _launch_reduction(
    call: Call, step: UnitStep, plan: UnitPlan, gradients: Gradients, sink: GradientSink
) -> Callable[[], Gradients] | None:
    if step.action is Action.SCATTER:
        sink.add_scatter(plan, plan.mover.scatter(call, step.detail, gradients))
        return None
    if step.action is Action.REDUCE and not sink.is_dropped:
        plan.scattered.move_into(gradients, plan.entries, step.detail)
    return plan.mover.reduce(call, step.detail, gradients)
