"""`Coordinator`: runs the gathers and reductions that ranks ask for, whatever path each took.

Every request is one collective call, which starts with a vote. If the ranks have asked for
different things, all of them do each of those things, in one order. A rank takes part in a gather
that it didn't ask for and drops the result. It gives zeros to a reduction that it didn't ask for,
and keeps its shard of the sum; its own terms follow when it asks in its turn.

At the end of a forward or a backward, a rank goes on voting, and so serving, until all are there.
Nobody can therefore change a shard that another rank still needs.
"""

from __future__ import annotations

import itertools
import os
import socket
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from anyshard.comm.background import Work
from anyshard.comm.call import Call, Ranks
from anyshard.comm.job import Job
from anyshard.comm.world import current_job
from anyshard.errors import (
    InvalidValueError,
    MismatchError,
    PeerError,
    list_problems,
    name_ranks,
)
from anyshard.fsdp.deadlock_watch import LABEL, DeadlockWatch
from anyshard.fsdp.unit_plan import Gradients, PostForwardShard, UnitBuffer, UnitPlan
from anyshard.runtime import settings, torch_private
from anyshard.tensor.sharded import ShardedTensor

GATHER, REDUCE = "gather", "reduce the gradients of"
DIFFERENTIATE = "return to torch.autograd.grad the gradients of"
END_FORWARD, END_BACKWARD = "end the forward of", "end the backward"


class Participant(Protocol):
    """What the coordinator needs of a unit."""

    ranks: Ranks
    number: int  # the same on each of its ranks
    plan: UnitPlan

    @property
    def title(self) -> str: ...


class _UnitRequest(NamedTuple):
    """A rank's vote: what it is about to do, and to which unit."""

    verb: str
    number: int = -1
    title: str = ""
    digest: str = ""
    detail: tuple[int, ...] = ()  # the entries that have gradients, or a post-forward `count`

    @property
    def task(self) -> tuple[str, int]:
        """Equal for requests that one gather or reduction can serve."""
        return self.verb, self.number

    def __str__(self) -> str:
        return f"{self.verb} {self.title}".strip()


class _Cores(NamedTuple):
    """A rank's vote on whether its host has a core to spare."""

    host: str
    usable: list[int]
    threads: int


class _Operands(NamedTuple):
    """The tensors that go with this rank's request."""

    plan: UnitPlan | None = None
    buffer: UnitBuffer | None = None
    post_forward_shard: PostForwardShard | None = None
    gradients: Gradients | None = None


class _Outcome(NamedTuple):
    is_unanimous: bool
    reduced: list[tuple[UnitPlan, Gradients]]


Ticket = Work[_Outcome]


class Coordinator:
    """One for each job. Its calls keep their order with the program's other anyshard calls."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._watch = DeadlockWatch(job)
        self._numbers: dict[Ranks, Iterator[int]] = defaultdict(itertools.count)
        self._units_by_number: weakref.WeakValueDictionary[tuple[Ranks, int], Participant]
        self._units_by_number = weakref.WeakValueDictionary()
        self._tickets: deque[Ticket] = deque()
        self._last_reduction: Ticket | None = None
        self._is_crowded: dict[Ranks, bool] = {}
        self._hooked: dict[int, tuple[ShardedTensor, torch.Tensor]] = {}
        self.is_recovering = False  # others may yet ask to reduce for a backward that failed

    def enroll(self, unit: Participant) -> int:
        """Gives a new unit the number by which its ranks name it in votes."""
        number = next(self._numbers[unit.ranks])
        self._units_by_number[unit.ranks, number] = unit
        return number

    def overlaps(self, unit: Participant) -> bool:
        """Whether it pays to move the unit's data in the background. All its ranks say the same."""
        return unit.plan.accelerator is not None or not self._is_crowded.get(unit.ranks, False)

    def gather(
        self, unit: Participant, buffer: UnitBuffer, kept: PostForwardShard | None, ahead: bool
    ) -> Ticket | None:
        """Fills `buffer`. With `ahead`, does so in the background and returns a ticket."""
        request = self._request(GATHER, unit, () if kept is None else (kept.count,))
        own = _Operands(unit.plan, buffer, kept)
        if ahead:
            return self._submit(unit.ranks, request, own)
        self._add_reduced(self._run(unit.ranks, request, own))
        return None

    def reduce(self, unit: Participant, gradients: Gradients) -> None:
        """Starts to add the ranks' mean gradients to the shards' `.grad`. One runs at a time."""
        self.wait(self._last_reduction)
        request = self._request(REDUCE, unit, tuple(gradients))
        own = _Operands(unit.plan, gradients=gradients)
        if self.overlaps(unit):
            self._last_reduction = self._submit(unit.ranks, request, own)
        else:
            self._add_reduced(self._run(unit.ranks, request, own))

    def differentiate(self, unit: Participant, gradients: Gradients) -> Gradients:
        """The sharded means of unsharded gradients. Every rank must be asking for the same."""
        request = self._request(DIFFERENTIATE, unit, tuple(gradients))
        outcome = self._run(unit.ranks, request, _Operands(unit.plan, gradients=gradients))
        ((_, parts),) = outcome.reduced
        return {index: unit.plan.as_gradient(index, part) for index, part in parts.items()}

    def serve_until_done(self, ranks: Ranks, root: Participant | None) -> None:
        """Serves `ranks` until all have ended the forward of `root`, or with None, the backward."""
        request = _UnitRequest(END_BACKWARD)
        if root is not None:
            request = _UnitRequest(
                END_FORWARD, root.number if root.ranks == ranks else -1, root.title
            )
        while not (outcome := self._run(ranks, request, _Operands())).is_unanimous:
            self._add_reduced(outcome)
        self.is_recovering = False

    def wait(self, ticket: Ticket | None) -> None:
        """Waits for a request in the background, and for those before it."""
        while ticket in self._tickets:
            self._add_reduced(self._tickets.popleft().wait())
        if ticket is not None:
            ticket.wait()

    def drain(self) -> None:
        """Waits for every request that is running in the background."""
        while self._tickets:
            self.wait(self._tickets[-1])

    def abandon(self, backward: bool) -> None:
        """Forgets what is under way. It still runs, since other ranks may be counting on it."""
        self._tickets.clear()
        self._hooked.clear()
        self._last_reduction = None
        self.is_recovering |= backward

    def run_gradient_hooks(self) -> None:
        """Gives parameters with hooks their gradients through autograd, which runs them."""
        pairs, self._hooked, self._last_reduction = list(self._hooked.values()), {}, None
        if pairs:
            parameters, gradients = zip(*pairs, strict=True)
            torch.autograd.backward(parameters, gradients)

    def _request(self, verb: str, unit: Participant, detail: tuple[int, ...]) -> _UnitRequest:
        return _UnitRequest(verb, unit.number, unit.title, unit.plan.digest, detail)

    def _run(self, ranks: Ranks, request: _UnitRequest, own: _Operands) -> _Outcome:
        self.drain()
        self._watch.is_busy = lambda: True
        try:
            return self.job.group(ranks).run(LABEL, lambda call: self._round(call, request, own))
        finally:
            self._watch.is_busy = lambda: False

    def _submit(self, ranks: Ranks, request: _UnitRequest, own: _Operands) -> Ticket:
        assert own.plan is not None
        ticket = self.job.group(ranks).submit(
            LABEL, lambda call: self._round(call, request, own), own.plan.accelerator
        )
        self._tickets.append(ticket)
        self._watch.is_busy = lambda: not ticket.is_completed()
        return ticket

    def _add_reduced(self, outcome: _Outcome) -> None:
        """Adds the gradients that a round reduced to the shards' `.grad`."""
        for plan, parts in outcome.reduced if not self.is_recovering else ():
            for index, part in parts.items():
                self._accumulate(plan.entries[index].parameter, plan.as_gradient(index, part))
        outcome.reduced.clear()

    @torch.no_grad()
    def _accumulate(self, parameter: ShardedTensor, gradient: torch.Tensor) -> None:
        if torch_private.has_gradient_hooks(parameter):
            if id(parameter) in self._hooked:
                _, earlier = self._hooked[id(parameter)]
                gradient.add_(earlier)
            self._hooked[id(parameter)] = parameter, gradient
        elif parameter.grad is None:
            parameter.grad = gradient
        else:
            parameter.grad.add_(gradient)

    def _round(self, call: Call, request: _UnitRequest, own: _Operands) -> _Outcome:
        """Votes, then runs each gather and reduction that any rank asked for. On any thread."""
        votes = self._vote(call, request, own.plan)
        if call.ranks not in self._is_crowded:
            self._is_crowded[call.ranks] = _is_crowded(call)
        tasks: dict[tuple[str, int], list[_UnitRequest]] = {}
        for vote, _ in votes:
            tasks.setdefault(vote.task, []).append(vote)
        verbs = {verb for verb, _ in tasks}
        if len(tasks) > 1 and (DIFFERENTIATE in verbs or not verbs & {GATHER, REDUCE}):
            raise _mismatch("ranks have taken paths that cannot be reconciled", votes)
        plans = self._plans(call, votes, own) if len(votes) > 1 else {request.number: own.plan}
        outcome = _Outcome(len(tasks) == 1, [])
        for (verb, number), asked in sorted(tasks.items()):
            if verb in (END_FORWARD, END_BACKWARD):
                continue
            plan, mine = plans[number], own if (verb, number) == request.task else _Operands()
            assert plan is not None
            if verb == GATHER:
                kept = mine.post_forward_shard if len(votes) == 1 else None
                (kept or plan).gather(call, mine.buffer or plan.allocate())
            else:
                used = tuple(sorted({index for vote in asked for index in vote.detail}))
                parts = plan.reduce(call, used, mine.gradients or {})
                outcome.reduced.append((plan, parts))
        return outcome

    def _vote(
        self, call: Call, request: _UnitRequest, plan: UnitPlan | None
    ) -> list[tuple[_UnitRequest, list[int]]]:
        refusal = None
        if plan is not None and plan.on_meta:
            refusal = InvalidValueError(
                f"{request.title} has parameters on the meta device, such as "
                f"{plan.on_meta[0]!r}. Call anyshard.materialize(model), or to_empty() and "
                "then initialise or load them"
            )
        try:
            with self._watch.waiting(call.ranks):
                answers = call.gather(request, _UnitRequest, error=refusal)
        except (MismatchError, PeerError) as error:
            error.args = (f"rank {call.rank} could not {request}: {error}",)
            raise
        return list(answers)

    def _plans(
        self, call: Call, votes: list[tuple[_UnitRequest, list[int]]], own: _Operands
    ) -> dict[int, UnitPlan | None]:
        """The plan of each unit that was voted for. All ranks raise unless their plans agree."""
        plans: dict[int, UnitPlan | None] = {}
        is_known = True
        for vote, ranks in votes:
            if vote.digest:
                unit = self._units_by_number.get((call.ranks, vote.number))
                plan = own.plan if call.rank in ranks else getattr(unit, "plan", None)
                plans[vote.number] = plan
                is_known &= bool(plan and plan.digest == vote.digest and not plan.on_meta)
        if not all(answer.value for answer in call.gather(is_known, bool)):
            raise _mismatch(
                "ranks disagree about a unit's parameters, placements or policies. Each must call "
                "fully_shard on the same modules, in the same order",
                votes,
            )
        return plans


def _is_crowded(call: Call) -> bool:
    """Whether the ranks share memory and keep every core busy. Collective.

    Moving data is then all work and no waiting. A thread could only take turns with the compute,
    and a unit that was gathered ahead of time would have left the cache when its turn came.
    """
    own = None
    if hasattr(os, "sched_getaffinity") and settings.shared_memory_allowed():
        own = _Cores(socket.gethostname(), sorted(os.sched_getaffinity(0)), torch.get_num_threads())
    answers = call.gather(own, _Cores | None)
    if not all(vote for vote, _ in answers) or len({vote.host for vote, _ in answers}) > 1:
        return False
    cores = {core for vote, _ in answers for core in vote.usable}
    return len(cores) <= sum(vote.threads * len(ranks) for vote, ranks in answers)


def _mismatch(headline: str, votes: list[tuple[_UnitRequest, list[int]]]) -> MismatchError:
    lines = [f"{name_ranks(ranks)}: about to {request}" for request, ranks in votes]
    return MismatchError(list_problems(f"{headline}:", lines))


_current: list[Coordinator] = []


def current_coordinator() -> Coordinator:
    if not _current or _current[0].job is not current_job():
        _current[:] = [Coordinator(current_job())]
    return _current[0]
