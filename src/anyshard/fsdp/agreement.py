"""Ranks vote on the gather or reduction that each needs next, and then all run all of them.

A rank takes part in a gather that it didn't ask for and drops the result. It gives zeros to a
reduction that it didn't ask for, and keeps its shard of the sum; its own terms follow when it asks
in its turn.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

from anyshard.comm.call import Call
from anyshard.comm.votes import CALL_BARRIER, differences, ranks_by_value
from anyshard.errors import InvalidValueError, MismatchError, list_problems, name_ranks
from anyshard.fsdp.replay import Action, UnitStep
from anyshard.fsdp.unit_plan import UnitPlan

_WORDS = {  # for errors
    Action.END_BACKWARD: "end the backward",
    Action.END_FORWARD: "end the forward of",
    Action.GATHER: "gather",
    Action.KEEP_WRITES: "keep what it wrote to",
    Action.REUSE: "begin the forward of",
    Action.SCATTER: "reduce-scatter the gradients of",
    Action.REDUCE: "reduce the gradients of",
    Action.DIFFERENTIATE: "return to torch.autograd.grad the gradients of",
}


class BackwardFailure(enum.IntEnum):
    """How a rank's last backward failed."""

    NONE = 0
    # Before any reduction. That has done no harm: if the other ranks finish their backwards, this
    # one's next attempt completes the sum.
    EARLY = 1
    LATE = 2


class PassEnd(NamedTuple):
    """How things stand on a rank that is ending a pass."""

    failed_forwards: int
    restarts: int  # how often it has cleared gradients that were held back
    has_writes: bool = False  # to unsharded parameters, which the ranks have yet to compare
    unchecked: tuple[int, ...] = ()  # the units whose replicas they have yet to compare
    holds_back: bool = False  # so it has more micro-batches to run in this step
    is_ahead: bool = False  # it has run its last micro-batch, and serves those that have not


class UnitRequest(NamedTuple):
    """A rank's vote: what it is about to do, and to which unit."""

    action: Action
    number: int = -1
    title: str = ""
    digest: str = ""
    detail: tuple[int, ...] = ()  # as in `UnitStep`
    order: str = ""  # the digest of one that it offers to follow from here on
    failure: BackwardFailure = BackwardFailure.NONE  # only with END_BACKWARD
    neighbours: int = 0  # with GATHER: among how many ranks it will keep the unit after the forward
    end: PassEnd | None = None  # with END_FORWARD and END_BACKWARD
    is_final: bool = False  # with REDUCE: the unit has gradient hooks, and nothing more is coming

    @property
    def task(self) -> tuple[Action, int]:
        """A key that is equal for requests which a single gather or reduction can serve."""
        return self.action, self.number

    @property
    def step(self) -> UnitStep:
        return UnitStep(self.action, self.number, self.digest, self.detail)

    @property
    def is_ahead(self) -> bool:
        return self.end is not None and self.end.is_ahead

    def __str__(self) -> str:
        if self.is_ahead:
            return "end the step's last backward"
        if self.failure:
            when = " early" if self.failure is BackwardFailure.EARLY else ""
            return f"{_WORDS[self.action]} that has failed{when}"
        return f"{_WORDS[self.action]} {self.title}".strip()


Votes = list[tuple[UnitRequest, list[int]]]


def on_meta(request: UnitRequest, plan: UnitPlan) -> InvalidValueError:
    return InvalidValueError(
        f"{request.title} has parameters on the meta device, such as {plan.on_meta[0]!r}. Call "
        "anyshard.materialize(model), or to_empty() and then initialise or load them"
    )


def agreed_steps(
    call: Call, votes: Votes, plan_of: Callable[[int], UnitPlan | None]
) -> list[tuple[UnitStep, UnitPlan]]:
    """What all the ranks now do, in order. Collective, if the votes differ."""
    tasks: dict[tuple[Action, int], list[UnitRequest]] = {}
    for vote, _ in votes:
        if not vote.is_ahead and vote.action is not Action.REUSE:
            tasks.setdefault(vote.task, []).append(vote)
    actions = {action for action, _ in tasks}
    if Action.KEEP_WRITES in actions:
        if len(votes) > 1:
            raise _mismatch(
                "ranks wrote different things to unsharded parameters, of which each keeps only a "
                "part. Write the same values on every rank, and then call reshard() on every rank",
                votes,
            )
        return []
    failures = {vote.failure for vote, _ in votes if vote.action is Action.END_BACKWARD}
    is_split = len(tasks) > 1 or {BackwardFailure.LATE, BackwardFailure.NONE} <= failures
    is_split |= Action.DIFFERENTIATE in actions and any(vote.is_ahead for vote, _ in votes)
    are_all_ending = not actions & {Action.GATHER, Action.SCATTER, Action.REDUCE}
    if is_split and (Action.DIFFERENTIATE in actions or are_all_ending):
        if {Action.END_FORWARD, Action.END_BACKWARD} <= actions:
            call.group.history.desync_reason = "a rank has skipped a backward that others ran"
        raise _mismatch("ranks have taken paths that cannot be reconciled", votes)
    if are_all_ending and Action.END_FORWARD in actions:
        _compare_progress(votes)
    plans = {vote.number: plan_of(vote.number) for vote, _ in votes if vote.digest}
    if len(votes) > 1 and plans:
        is_known = all(
            (plan := plans[vote.number]) and plan.digest == vote.digest and not plan.on_meta
            for vote, _ in votes
            if vote.digest
        )
        if not all(answer.value for answer in call.gather(is_known, bool)):
            raise _different_plans(call, plans, votes)
    steps = []
    for (action, number), asked in sorted(tasks.items()):
        if (
            action not in (Action.END_FORWARD, Action.END_BACKWARD)
            and (plan := plans[number]) is not None
        ):
            detail = tuple(sorted({index for vote in asked for index in vote.detail}))
            if action is Action.GATHER and len(votes) > 1:
                detail = ()  # from the shards, which are all that every rank is sure to have
            steps.append((UnitStep(action, number, plan.digest, detail), plan))
    return steps


def _compare_progress(votes: Votes) -> None:
    """Raises if some ranks have left out a batch that others have not."""
    ends = [(vote.end, ranks) for vote, ranks in votes if vote.end]
    events = {
        "a forward has failed": [(end.failed_forwards, ranks) for end, ranks in ends],
        "held-back gradients were cleared": [(end.restarts, ranks) for end, ranks in ends],
    }
    for event, said in events.items():
        if len(counts := ranks_by_value(said)) > 1:
            headline = f"{event} on only some ranks, so they may have come to different batches"
            lines = [f"{name_ranks(ranks)}: {count} time(s)" for count, ranks in counts.items()]
            raise MismatchError(list_problems(f"{headline}. {CALL_BARRIER}:", lines))


def _different_plans(call: Call, plans: dict[int, UnitPlan | None], votes: Votes) -> MismatchError:
    """The error for ranks whose plans of the requested units differ. Collective."""
    own = {
        f"{key} of unit {number}" if len(plans) > 1 else key: words
        for number, plan in plans.items()
        for key, words in (plan.describe() if plan else {}).items()
    }
    headline = (
        "ranks disagree about a unit's parameters, placements or policies. Each must call "
        "fully_shard on the same modules, in the same order:"
    )
    lines = [f"{name_ranks(ranks)}: about to {request}" for request, ranks in votes]
    return MismatchError(
        list_problems(headline, lines + differences(call.gather(own, dict[str, str])))
    )


def _mismatch(headline: str, votes: Votes) -> MismatchError:
    lines = [f"{name_ranks(ranks)}: about to {request}" for request, ranks in votes]
    return MismatchError(list_problems(f"{headline}:", lines))
