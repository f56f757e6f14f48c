"""`Exchange`: how ranks ask each other for gathers and reductions, whatever path each has taken.

Every request is one call of the core, which starts with a vote. If the ranks have asked for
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
from anyshard.fsdp.buffers import Buffer
from anyshard.fsdp.layout import Gradients, Layout, Reserve
from anyshard.fsdp.stalls import LABEL, StallWatch
from anyshard.runtime import settings, torch_private
from anyshard.tensor.sharded import ShardedTensor

GATHER, REDUCE = "gather", "reduce the gradients of"
DIFFERENTIATE = "return to torch.autograd.grad the gradients of"
END_FORWARD, END_BACKWARD = "end the forward of", "end the backward"


class Member(Protocol):
    """What the exchange needs of a unit."""

    ranks: Ranks
    number: int  # the same on each of its ranks
    layout: Layout

    @property
    def title(self) -> str: ...


class _Request(NamedTuple):
    verb: str
    number: int = -1
    title: str = ""
    digest: str = ""
    detail: tuple[int, ...] = ()  # the entries that have gradients, or the size of a reserve

    def __str__(self) -> str:
        return f"{self.verb} {self.title}".strip()


class _Own(NamedTuple):
    """The tensors that go with this rank's request."""

    layout: Layout | None = None
    buffer: Buffer | None = None
    reserve: Reserve | None = None
    gradients: Gradients | None = None


class _Outcome(NamedTuple):
    is_unanimous: bool
    reduced: list[tuple[Layout, Gradients]]


Ticket = Work[_Outcome]


class Exchange:
    """One for each job. Its calls keep their order with the program's other anyshard calls."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._watch = StallWatch(job)
        self._numbers: dict[Ranks, Iterator[int]] = defaultdict(itertools.count)
        self._members: weakref.WeakValueDictionary[tuple[Ranks, int], Member]
        self._members = weakref.WeakValueDictionary()
        self._tickets: deque[Ticket] = deque()
        self._last_reduction: Ticket | None = None
        self._is_crowded: dict[Ranks, bool] = {}
        self._hooked: dict[int, tuple[ShardedTensor, torch.Tensor]] = {}
        self.is_recovering = False  # others may yet ask to reduce for a backward that failed

    def enrol(self, unit: Member) -> int:
        number = next(self._numbers[unit.ranks])
        self._members[unit.ranks, number] = unit
        return number

    def overlaps(self, unit: Member) -> bool:
        """Whether it pays to move the unit's data in the background. All its ranks say the same."""
        return unit.layout.accelerator is not None or not self._is_crowded.get(unit.ranks, False)

    def gather(
        self, unit: Member, buffer: Buffer, reserve: Reserve | None, ahead: bool
    ) -> Ticket | None:
        """Fills `buffer`: now, or if it is asked for `ahead` of time, once the ticket is done."""
        request = self._request(GATHER, unit, () if reserve is None else (reserve.count,))
        own = _Own(unit.layout, buffer, reserve)
        if ahead:
            return self._submit(unit.ranks, request, own)
        self._land(self._run(unit.ranks, request, own))
        return None

    def reduce(self, unit: Member, gradients: Gradients) -> None:
        """Starts to add the mean of whole gradients to the shards' `.grad`. One runs at a time."""
        self.wait(self._last_reduction)
        request = self._request(REDUCE, unit, tuple(gradients))
        own = _Own(unit.layout, gradients=gradients)
        if self.overlaps(unit):
            self._last_reduction = self._submit(unit.ranks, request, own)
        else:
            self._land(self._run(unit.ranks, request, own))

    def differentiate(self, unit: Member, gradients: Gradients) -> Gradients:
        """The sharded means of whole gradients. Every rank must be asking for the same."""
        request = self._request(DIFFERENTIATE, unit, tuple(gradients))
        outcome = self._run(unit.ranks, request, _Own(unit.layout, gradients=gradients))
        return {i: unit.layout.as_gradient(i, part) for i, part in outcome.reduced[0][1].items()}

    def meet(self, ranks: Ranks, root: Member | None) -> None:
        """Serves `ranks` until all have ended the forward of `root`, or with None, the backward."""
        request = _Request(END_BACKWARD)
        if root is not None:
            request = _Request(END_FORWARD, root.number if root.ranks == ranks else -1, root.title)
        while not (outcome := self._run(ranks, request, _Own())).is_unanimous:
            self._land(outcome)
        self.is_recovering = False

    def wait(self, ticket: Ticket | None) -> None:
        while ticket in self._tickets:
            self._land(self._tickets.popleft().wait())
        if ticket is not None:
            ticket.wait()

    def abandon(self, backward: bool) -> None:
        """Forgets what is under way. It still runs, since other ranks may be counting on it."""
        self._tickets.clear()
        self._hooked.clear()
        self._last_reduction = None
        self.is_recovering |= backward

    def run_gradient_hooks(self) -> None:
        """Parameters with hooks get their gradients from autograd, once they are complete."""
        pairs, self._hooked, self._last_reduction = list(self._hooked.values()), {}, None
        if pairs:
            torch.autograd.backward([pair[0] for pair in pairs], [pair[1] for pair in pairs])

    def _request(self, verb: str, unit: Member, detail: tuple[int, ...]) -> _Request:
        return _Request(verb, unit.number, unit.title, unit.layout.digest, detail)

    def _run(self, ranks: Ranks, request: _Request, own: _Own) -> _Outcome:
        while self._tickets:
            self.wait(self._tickets[-1])
        self._watch.is_busy = lambda: True
        try:
            return self.job.group(ranks).run(LABEL, lambda call: self._round(call, request, own))
        finally:
            self._watch.is_busy = lambda: False

    def _submit(self, ranks: Ranks, request: _Request, own: _Own) -> Ticket:
        assert own.layout is not None
        ticket = self.job.group(ranks).submit(
            LABEL, lambda call: self._round(call, request, own), own.layout.accelerator
        )
        self._tickets.append(ticket)
        self._watch.is_busy = lambda: not ticket.is_completed()
        return ticket

    def _land(self, outcome: _Outcome) -> None:
        for layout, parts in outcome.reduced if not self.is_recovering else ():
            for index, part in parts.items():
                self._accumulate(layout.entries[index].parameter, layout.as_gradient(index, part))
        outcome.reduced.clear()

    @torch.no_grad()
    def _accumulate(self, parameter: ShardedTensor, gradient: torch.Tensor) -> None:
        if torch_private.has_gradient_hooks(parameter):
            if id(parameter) in self._hooked:
                gradient.add_(self._hooked[id(parameter)][1])
            self._hooked[id(parameter)] = parameter, gradient
        elif parameter.grad is None:
            parameter.grad = gradient
        else:
            parameter.grad.add_(gradient)

    def _round(self, call: Call, request: _Request, own: _Own) -> _Outcome:
        """One vote, and all that it calls for. May run in the background."""
        votes = self._vote(call, request, own.layout)
        if call.ranks not in self._is_crowded:
            self._is_crowded[call.ranks] = _is_crowded(call)
        tasks: dict[tuple[str, int], list[_Request]] = {}
        for vote, _ in votes:
            tasks.setdefault(vote[:2], []).append(vote)
        verbs = {verb for verb, _ in tasks}
        if len(tasks) > 1 and (DIFFERENTIATE in verbs or not verbs & {GATHER, REDUCE}):
            raise _mismatch("ranks have taken paths that cannot be reconciled", votes)
        layouts = (
            self._layouts(call, votes, own) if len(votes) > 1 else {request.number: own.layout}
        )
        outcome = _Outcome(len(tasks) == 1, [])
        for (verb, number), asked in sorted(tasks.items()):
            if verb in (END_FORWARD, END_BACKWARD):
                continue
            layout, mine = layouts[number], own if (verb, number) == request[:2] else _Own()
            assert layout is not None
            if verb == GATHER:
                source = mine.reserve if mine.reserve and len(votes) == 1 else layout
                source.gather(call, mine.buffer or layout.allocate())
            else:
                used = tuple(sorted({index for vote in asked for index in vote.detail}))
                parts = layout.reduce(call, used, mine.gradients or {})
                outcome.reduced.append((layout, parts))
        return outcome

    def _vote(
        self, call: Call, request: _Request, layout: Layout | None
    ) -> list[tuple[_Request, list[int]]]:
        refusal = None
        if layout is not None and layout.on_meta:
            refusal = InvalidValueError(
                f"{request.title} has parameters on the meta device, such as "
                f"{layout.on_meta[0]!r}. Call anyshard.materialize(model), or to_empty() and "
                "then initialise or load them"
            )
        try:
            with self._watch.waiting(call.ranks):
                answers = call.gather(request, _Request, error=refusal)
        except (MismatchError, PeerError) as error:
            error.args = (f"rank {call.rank} could not {request}: {error}",)
            raise
        return list(answers)

    def _layouts(
        self, call: Call, votes: list[tuple[_Request, list[int]]], own: _Own
    ) -> dict[int, Layout | None]:
        """The layout of each unit that was voted for, once all ranks have found that they agree."""
        layouts: dict[int, Layout | None] = {}
        is_known = True
        for vote, ranks in votes:
            if vote.digest:
                unit = self._members.get((call.ranks, vote.number))
                layout = own.layout if call.rank in ranks else getattr(unit, "layout", None)
                layouts[vote.number] = layout
                is_known &= bool(layout and layout.digest == vote.digest and not layout.on_meta)
        if not all(answer.value for answer in call.gather(is_known)):
            raise _mismatch(
                "ranks disagree about a unit's parameters, placements or policies. Each must call "
                "fully_shard on the same modules, in the same order",
                votes,
            )
        return layouts


def _is_crowded(call: Call) -> bool:
    """Whether the ranks share memory and keep every core busy. Collective.

    Moving data is then all work and no waiting. A thread could only take turns with the compute,
    and a unit that was gathered ahead of time would have left the cache when its turn came.
    """
    if not (hasattr(os, "sched_getaffinity") and settings.shared_memory_allowed()):
        own = None
    else:
        own = socket.gethostname(), sorted(os.sched_getaffinity(0)), torch.get_num_threads()
    answers = call.gather(own)
    if not all(value for value, _ in answers) or len({value[0] for value, _ in answers}) > 1:
        return False
    cores = {core for value, _ in answers for core in value[1]}
    return len(cores) <= sum(int(value[2]) * len(ranks) for value, ranks in answers)


def _mismatch(headline: str, votes: list[tuple[_Request, list[int]]]) -> MismatchError:
    lines = [f"{name_ranks(ranks)}: about to {request}" for request, ranks in votes]
    return MismatchError(list_problems(f"{headline}:", lines))


_current: list[Exchange] = []


def current_exchange() -> Exchange:
    if not _current or _current[0].job is not current_job():
        _current[:] = [Exchange(current_job())]
    return _current[0]
