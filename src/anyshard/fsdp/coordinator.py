"""`Coordinator`: runs the gathers and reductions that ranks ask for, whatever path each took.

Every request is one collective call. It starts with a vote (`rounds.py`), unless the ranks have
agreed to repeat an earlier pass (`replay.py`). At the end of a forward or a backward, a rank goes
on voting, and so serving, until all are there. Nobody can therefore change a shard that another
rank still needs.

On an accelerator everything is launched from the thread that asks. On the host, work that may
overlap with the compute goes to a background thread.
"""

from __future__ import annotations

import copy
import itertools
import os
import socket
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from anyshard.comm.background import Work
from anyshard.comm.call import Call, Ranks
from anyshard.comm.job import Job
from anyshard.comm.world import current_job
from anyshard.errors import AnyshardError, MismatchError, PeerError
from anyshard.fsdp import rounds
from anyshard.fsdp.deadlock_watch import LABEL, DeadlockWatch, OwnCollectives
from anyshard.fsdp.gradients import GradientSink
from anyshard.fsdp.replay import GATHER, REDUCE, Replay, Script, Scripts, Step, Unused
from anyshard.fsdp.rounds import (
    DIFFERENTIATE,
    END_BACKWARD,
    END_FORWARD,
    FAILED,
    FAILED_EARLY,
    Request,
)
from anyshard.fsdp.unit_plan import Gradients, PostForwardShard, UnitBuffer, UnitPlan
from anyshard.runtime import settings

T = TypeVar("T")

Ticket = Work[Any]


class Participant(Protocol):
    """What the coordinator needs of a unit."""

    ranks: Ranks
    number: int  # the same on each of its ranks
    plan: UnitPlan
    post_forward_shard: PostForwardShard | None
    scripts: Scripts  # of the passes that began at it

    @property
    def title(self) -> str: ...


class _Operands(NamedTuple):
    """The tensors that go with a step on this rank."""

    plan: UnitPlan | None = None
    post_forward_shard: PostForwardShard | None = None
    buffer: UnitBuffer | None = None
    gradients: Gradients | None = None


class _Outcome(NamedTuple):
    requests: list[Request]  # each different vote
    follows_script: bool = False  # and so has done nothing yet
    returned: Gradients | None = None


@dataclass
class _Pass:
    """A forward or a backward, from its start to its end or to another call among its ranks."""

    ranks: Ranks
    scripts: Scripts
    key: Hashable
    own_collectives: OwnCollectives
    steps: list[Step] = field(default_factory=list)
    has_begun: bool = False
    is_fit: bool = True  # to be repeated
    is_abandoned: bool = False
    was_followed: bool = False
    replay: Replay | None = None
    to_lend: deque[_Operands] = field(default_factory=deque)  # for each step that is left
    epoch: int = 0  # of the group's transports, which a failure replaces
    refusal: AnyshardError | None = None


class Coordinator:
    """One for each job. Its calls keep their order with the program's other anyshard calls."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.lock = threading.RLock()
        self._failure = ""  # how the last backward failed, until the ranks have met again
        self._watch = DeadlockWatch(job, self._refuse)
        self._numbers: dict[Ranks, Iterator[int]] = defaultdict(itertools.count)
        self._units_by_number: weakref.WeakValueDictionary[tuple[Ranks, int], Participant]
        self._units_by_number = weakref.WeakValueDictionary()
        self._sink = GradientSink()
        self._tickets: deque[Ticket] = deque()
        self._last_reduction: Ticket | None = None
        self._overlaps: dict[tuple[Ranks, bool], bool] = {}  # also by whether on an accelerator
        self._pass: _Pass | None = None
        self._is_calling = self._has_reduced = False

    def enroll(self, unit: Participant) -> int:
        """Gives a new unit the number by which its ranks name it in votes."""
        number = next(self._numbers[unit.ranks])
        self._units_by_number[unit.ranks, number] = unit
        return number

    def overlaps(self, unit: Participant) -> bool:
        """Whether it pays to move the unit's data ahead of time. All its ranks say the same."""
        return self._overlaps.get((unit.ranks, unit.plan.accelerator is not None), False)

    # Requests.

    def gather(
        self, unit: Participant, buffer: UnitBuffer, kept: PostForwardShard | None, ahead: bool
    ) -> Ticket | None:
        """Has `buffer` filled. With `ahead`, it may do so in the background and return a ticket."""
        detail = () if kept is None else (kept.count,)
        return self._ask(unit, GATHER, detail, _Operands(unit.plan, kept, buffer), ahead)

    def reduce(self, unit: Participant, gradients: Gradients) -> None:
        """Starts to add the ranks' mean gradients to the shards' `.grad`. One runs at a time."""
        self.wait(self._last_reduction)
        own = _Operands(unit.plan, gradients=gradients)
        self._last_reduction = self._ask(unit, REDUCE, tuple(gradients), own, self.overlaps(unit))

    def differentiate(self, unit: Participant, gradients: Gradients) -> Gradients:
        """The sharded means of unsharded gradients. Every rank must be asking for the same."""
        self.end_pass()
        request = Request(DIFFERENTIATE, unit.number, unit.title, unit.plan.digest, (*gradients,))
        parts = self._vote(unit.ranks, request, _Operands(unit.plan, gradients=gradients)).returned
        results, download = unit.plan.as_gradients(parts or {})
        if download is not None:
            download.synchronize()
        return dict(results)

    def serve_until_done(self, rank_sets: Sequence[Ranks], root: Participant | None) -> None:
        """Serves each set until all have ended the forward of `root`, or with None, the backward.

        After a failed backward, it drops what has been reduced since; unless the other ranks have
        not failed, and this one's retry can go on from there.
        """
        self.end_pass()
        can_go_on = False
        for ranks in rank_sets:
            request = Request(END_BACKWARD, title=self._failure)
            if root is not None:
                request = Request(
                    END_FORWARD, root.number if root.ranks == ranks else -1, root.title
                )
            elif self._failure and len(rank_sets) > 1:
                request = request._replace(title=FAILED)
            while len(ranks) > 1:
                votes = self._vote(ranks, request, _Operands()).requests
                has_failed = {bool(vote.title) for vote in votes}
                if all(vote[:2] == request[:2] for vote in votes):
                    can_go_on = root is None and len(has_failed) > 1
                    if not can_go_on or self._failure:
                        break
        self._land()
        if self._failure and not can_go_on:
            self._sink, self._has_reduced = GradientSink(), False
        self._failure = ""

    @property
    def is_recovering(self) -> bool:
        """Whether others may yet ask to reduce for a backward that has failed."""
        return bool(self._failure)

    def wait(self, ticket: Ticket | None) -> None:
        """Waits for a request in the background, and for those before it."""
        while ticket in self._tickets:
            self._tickets.popleft().wait()
            self._land()
        if ticket is not None:
            ticket.wait()

    def drain(self) -> None:
        """Waits for every request that is running in the background."""
        while self._tickets:
            self.wait(self._tickets[-1])

    def abandon(self, backward: bool) -> None:
        """Forgets what is under way. It still runs, since other ranks may be counting on it."""
        sink, self._sink, self._last_reduction = self._sink, GradientSink(), None
        sink.drop()
        self._tickets.clear()
        if backward:
            self._failure = FAILED if self._failure or self._has_reduced else FAILED_EARLY
        if self._pass is not None:
            self._pass.is_abandoned = True

    def deliver_gradients(self) -> None:
        self._last_reduction, self._has_reduced = None, False
        self._sink.deliver()

    def _land(self) -> None:
        self._sink.land(not self.is_recovering)

    def _ask(
        self, unit: Participant, verb: str, detail: tuple[int, ...], own: _Operands, ahead: bool
    ) -> Ticket | None:
        ranks, request = (
            unit.ranks,
            Request(verb, unit.number, unit.title, unit.plan.digest, detail),
        )
        ahead = ahead and unit.plan.accelerator is None and len(ranks) > 1
        with self.lock:
            if (current := self._pass) is not None and current.ranks != ranks:
                current.is_fit &= len(ranks) == 1
            elif current is not None and current.is_abandoned:
                self.end_pass()
            elif current is not None:
                if not current.has_begun and (script := self._offer(current, request, own)):
                    outcome = self._vote(ranks, request._replace(script=script.digest), own)
                    if not outcome.follows_script:
                        return None
                    current.replay, current.epoch = Replay(script), self.job.group(ranks).epoch
                if (replay := current.replay) is not None:
                    if (position := replay.find(request.step)) is not None:
                        while replay.position < position:
                            self._take_step(current, None, None)
                        return self._take_step(current, request, own, ahead)
                    self._leave_script(current)
            if ahead:
                return self._submit(ranks, self._round(ranks, request, own))
            self._vote(ranks, request, own)
            return None

    # Passes, and their scripts.

    def begin_pass(self, root: Participant, key: Hashable) -> None:
        """Passes of `root` with equal keys are expected to make the same requests."""
        self.end_pass()
        if len(root.ranks) > 1:
            self._pass = _Pass(root.ranks, root.scripts, key, OwnCollectives(root.ranks))
            self.job.group(root.ranks).before_next_call(self._before_other_call)

    def end_pass(self) -> None:
        """Finishes the script, if there is one. Whatever is asked for after that is voted on."""
        with self.lock:
            if (current := self._pass) is None:
                return
            try:
                self.drain()
                self._leave_script(current)
            finally:
                self._pass = None
                self.job.group(current.ranks).before_next_call(None)
            if not current.is_abandoned:
                # A rank that left a script early would wait for the others to finish theirs, while
                # they waited for it in a collective of the program's own.
                is_fit = current.is_fit and not current.own_collectives.have_run()
                current.scripts.note(current.key, current.steps, current.was_followed, is_fit)

    def _before_other_call(self) -> None:
        with self.lock:
            if not self._is_calling:
                self.end_pass()

    def _offer(self, current: _Pass, request: Request, own: _Operands) -> Script | None:
        """The script for this pass, if this rank has all that it takes to follow it."""
        current.has_begun = True
        if (script := current.scripts.trusted(current.key)) is None:
            return None
        for step in script.steps:
            unit = self._units_by_number.get((current.ranks, step.number))
            if unit is None or unit.plan.digest != step.digest or unit.plan.on_meta:
                return None
            kept = None
            if step.verb == GATHER and step.detail:
                kept = own.post_forward_shard if request.step == step else unit.post_forward_shard
                if kept is None or (kept.count,) != step.detail:
                    return None
            current.to_lend.append(_Operands(unit.plan, kept))
        return script

    def _take_step(
        self, current: _Pass, request: Request | None, own: _Operands | None, ahead: bool = False
    ) -> Ticket | None:
        """Takes the script's next step, with no vote: for `request`, or only for other ranks."""
        replay = current.replay
        assert replay is not None
        position, sink = replay.position, self._sink
        step, lent = replay.take(request and request.step), current.to_lend.popleft()
        operands = (own or lent)._replace(post_forward_shard=lent.post_forward_shard)
        unsure = replay.unused.get(position, ())
        current.steps.append(step)

        def body(call: Call) -> None:
            if call.group.history.epoch != current.epoch:
                failure = current.refusal or call.group.last_failure
                raise copy.copy(failure) or PeerError(f"an earlier step of {LABEL} has failed")
            with self._watch.waiting(call), _explaining(call, request):
                land = self._perform(call, step, operands, sink, current.own_collectives)
            if land is not None and operands.plan is not None:
                entries = step.detail if unsure is None else unsure
                sink.add(operands.plan, step.detail, land, position, entries)

        if ahead:
            return self._submit(current.ranks, body)
        self._run(current.ranks, body)
        return None

    def _leave_script(self, current: _Pass) -> None:
        """Takes the steps that are left. A vote then settles what no rank had any use for."""
        if (replay := current.replay) is None:
            return
        try:
            if current.is_abandoned and self.job.group(current.ranks).epoch != current.epoch:
                return  # a step has failed, and the other ranks have been told
            while current.to_lend:
                self._take_step(current, None, None)

            def settle(call: Call) -> list[Unused]:
                if current.refusal is not None:
                    raise current.refusal
                with self._watch.waiting(call):
                    return [unused for unused, _ in call.gather(replay.unused, Unused)]

            unused = replay.unused_by_all(self._run(current.ranks, settle))
        finally:
            current.replay = None
        self._land()
        self._sink.settle(unused)
        current.was_followed, current.is_fit = True, current.is_fit and not unused

    def _refuse(self, ranks: Ranks, refusal: MismatchError) -> None:
        """Ends the call that other ranks are waiting in. The deadlock watch's thread calls it."""
        with self.lock:
            if (current := self._pass) is not None and current.ranks == ranks and current.replay:
                current.refusal = refusal
                self.job.group(ranks).leave(LABEL, refusal)
            else:
                self._run(ranks, lambda call: call.gather(None, error=refusal))

    # Calls.

    def _run(self, ranks: Ranks, body: Callable[[Call], T]) -> T:
        self.drain()
        with self.lock:
            self._is_calling, self._watch.is_busy = True, lambda: True
            try:
                return self.job.group(ranks).run(LABEL, body)
            finally:
                self._is_calling, self._watch.is_busy = False, lambda: False

    def _submit(self, ranks: Ranks, body: Callable[[Call], Any]) -> Ticket:
        self._is_calling = True
        try:
            self._tickets.append(ticket := self.job.group(ranks).submit(LABEL, body))
        finally:
            self._is_calling = False
        self._watch.is_busy = lambda: not ticket.is_completed()
        return ticket

    def _vote(self, ranks: Ranks, request: Request, own: _Operands) -> _Outcome:
        return self._run(ranks, self._round(ranks, request, own))

    def _round(self, ranks: Ranks, request: Request, own: _Operands) -> Callable[[Call], _Outcome]:
        """The call that votes on `request`, and then does what any rank asked for."""
        current = self._pass if self._pass and self._pass.ranks == ranks else None
        sink = self._sink

        def plan_of(number: int) -> UnitPlan | None:
            if own.plan is not None and number == request.number:
                return own.plan
            return getattr(self._units_by_number.get((ranks, number)), "plan", None)

        def body(call: Call) -> _Outcome:
            collectives = current.own_collectives if current else None
            if objection := rounds.objection(request, own.plan):
                call.gather(None, error=objection)
            votes: rounds.Votes = [(request, [call.rank])]
            if len(ranks) > 1:
                with self._watch.waiting(call), _explaining(call, request):
                    votes = list(call.gather(request, Request))
            if request.script and all(vote.script == request.script for vote, _ in votes):
                return _Outcome([], follows_script=True)
            outcome = _Outcome([vote for vote, _ in votes])
            for step, plan in rounds.agreed_steps(call, votes, plan_of):
                if (kind := (ranks, plan.accelerator is not None)) not in self._overlaps:
                    self._overlaps[kind] = plan.can_overlap(call) and not _is_crowded(call, plan)
                operands = own if step[:2] == request[:2] else _Operands(plan)
                land = self._perform(call, step, operands, sink, collectives)
                if land is not None and step.verb == DIFFERENTIATE:
                    return outcome._replace(returned=land())
                if land is not None:
                    sink.add(plan, step.detail, land)
                if current is not None:
                    current.steps.append(step)
            return outcome

        return body

    def _perform(
        self,
        call: Call,
        step: Step,
        own: _Operands,
        sink: GradientSink,
        collectives: OwnCollectives | None,
    ) -> Callable[[], Gradients] | None:
        """Launches a step. For a reduction, returns what gives its result."""
        plan = own.plan
        assert plan is not None
        if plan.accelerator is not None and len(call.ranks) > 1:
            self._watch.note_launch(call, collectives)
        if step.verb != GATHER:
            self._has_reduced = True
            if not call.is_in_background:  # so that only one reduction's buffer is in use
                sink.land(not self.is_recovering)
            return plan.reduce(call, step.detail, own.gradients or {})
        source = own.post_forward_shard if step.detail else plan
        assert source is not None
        source.gather(call, buffer := own.buffer or plan.allocate())
        if own.buffer is None:
            buffer.discard()
        return None


@contextmanager
def _explaining(call: Call, request: Request | None) -> Iterator[None]:
    """Adds to the errors of a block what this rank was trying to do."""
    try:
        yield
    except (MismatchError, PeerError) as error:
        if request is not None:
            error.args = (f"rank {call.rank} could not {request}: {error}",)
        raise


class _Cores(NamedTuple):
    """A rank's vote on whether its host has a core to spare."""

    host: str
    usable: list[int]
    threads: int


def _is_crowded(call: Call, plan: UnitPlan) -> bool:
    """Whether CPU ranks share memory and keep every core busy. Collective.

    Moving data is then all work and no waiting. A thread could only take turns with the compute,
    and a unit that was gathered ahead of time would have left the cache when its turn came.
    """
    if plan.accelerator is not None:
        return False
    own = None
    if hasattr(os, "sched_getaffinity") and settings.shared_memory_allowed():
        own = _Cores(socket.gethostname(), sorted(os.sched_getaffinity(0)), torch.get_num_threads())
    answers = call.gather(own, _Cores | None)
    if not all(vote for vote, _ in answers) or len({vote.host for vote, _ in answers}) > 1:
        return False
    cores = {core for vote, _ in answers for core in vote.usable}
    return len(cores) <= sum(vote.threads * len(ranks) for vote, ranks in answers)


_current: list[Coordinator] = []


def current_coordinator() -> Coordinator:
    if not _current or _current[0].job is not current_job():
        _current[:] = [Coordinator(current_job())]
    return _current[0]
