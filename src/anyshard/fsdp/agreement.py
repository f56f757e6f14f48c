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
from anyshard.errors import InvalidValueError, MismatchError, list_problems, name_ranks
from anyshard.fsdp.replay import Action, UnitStep
from anyshard.fsdp.unit_plan import UnitPlan

_WORDS = {  # for errors
    Action.END_BACKWARD: "end the backward",
    Action.END_FORWARD: "end the forward of",
    Action.GATHER: "gather",
    Action.KEEP_WRITES: "keep what it wrote to",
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

    @property
    def task(self) -> tuple[Action, int]:
        """A key that is equal for requests which a single gather or reduction can serve."""
        return self.action, self.number

    @property
    def step(self) -> UnitStep:
        return UnitStep(self.action, self.number, self.digest, self.detail)

    def __str__(self) -> str:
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
    if is_split and (
        Action.DIFFERENTIATE in actions or not actions & {Action.GATHER, Action.REDUCE}
    ):
        raise _mismatch("ranks have taken paths that cannot be reconciled", votes)
    plans = {vote.number: plan_of(vote.number) for vote, _ in votes if vote.digest}
    if len(votes) > 1:
        is_known = all(
            (plan := plans[vote.number]) and plan.digest == vote.digest and not plan.on_meta
            for vote, _ in votes
            if vote.digest
        )
        if not all(answer.value for answer in call.gather(is_known, bool)):
            raise _mismatch(
                "ranks disagree about a unit's parameters, placements or policies. Each must call "
                "fully_shard on the same modules, in the same order",
                votes,
            )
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


def _mismatch(headline: str, votes: Votes) -> MismatchError:
    lines = [f"{name_ranks(ranks)}: about to {request}" for request, ranks in votes]
    return MismatchError(list_problems(f"{headline}:", lines))
