"""A round: the ranks vote on what each wants done to a unit, and all of them do all of it.

A rank takes part in a gather that it didn't ask for and drops the result. It gives zeros to a
reduction that it didn't ask for, and keeps its shard of the sum; its own terms follow when it asks
in its turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from anyshard.comm.call import Call
from anyshard.errors import InvalidValueError, MismatchError, list_problems, name_ranks
from anyshard.fsdp.replay import GATHER, REDUCE, Step
from anyshard.fsdp.unit_plan import UnitPlan

DIFFERENTIATE = "return to torch.autograd.grad the gradients of"
KEEP_WRITES = "keep what it wrote to"
END_FORWARD, END_BACKWARD = "end the forward of", "end the backward"
# As titles of END_BACKWARD. A rank whose backward failed before any reduction has done no harm: if
# the others finish theirs, its next attempt completes the sum.
FAILED, FAILED_EARLY = "that has failed", "that has failed early"


class Request(NamedTuple):
    """A rank's vote: what it is about to do, and to which unit."""

    verb: str
    number: int = -1
    title: str = ""
    digest: str = ""
    detail: tuple[int, ...] = ()  # as in `Step`
    script: str = ""  # the digest of one that it offers to follow from here on

    @property
    def step(self) -> Step:
        return Step(self.verb, self.number, self.digest, self.detail)

    def __str__(self) -> str:
        return f"{self.verb} {self.title}".strip()


Votes = list[tuple[Request, list[int]]]


def on_meta(request: Request, plan: UnitPlan) -> InvalidValueError:
    return InvalidValueError(
        f"{request.title} has parameters on the meta device, such as {plan.on_meta[0]!r}. Call "
        "anyshard.materialize(model), or to_empty() and then initialise or load them"
    )


def agreed_steps(
    call: Call, votes: Votes, plan_of: Callable[[int], UnitPlan | None]
) -> list[tuple[Step, UnitPlan]]:
    """What all the ranks now do, in order. Collective, if the votes differ."""
    tasks: dict[tuple[str, int], list[Request]] = {}
    for vote, _ in votes:
        tasks.setdefault((vote.verb, vote.number), []).append(vote)
    verbs = {verb for verb, _ in tasks}
    if KEEP_WRITES in verbs:
        if len(votes) > 1:
            raise _mismatch(
                "ranks wrote different things to unsharded parameters, of which each keeps only a "
                "part. Write the same values on every rank, and then call reshard() on every rank",
                votes,
            )
        return []
    is_split = len(tasks) > 1 or {FAILED, ""} <= {vote.title for vote, _ in votes}
    if is_split and (DIFFERENTIATE in verbs or not verbs & {GATHER, REDUCE}):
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
    for (verb, number), asked in sorted(tasks.items()):
        if verb not in (END_FORWARD, END_BACKWARD) and (plan := plans[number]) is not None:
            detail = tuple(sorted({index for vote in asked for index in vote.detail}))
            if verb == GATHER and len(votes) > 1:
                detail = ()  # from the shards, which are all that every rank is sure to have
            steps.append((Step(verb, number, plan.digest, detail), plan))
    return steps


def _mismatch(headline: str, votes: Votes) -> MismatchError:
    lines = [f"{name_ranks(ranks)}: about to {request}" for request, ranks in votes]
    return MismatchError(list_problems(f"{headline}:", lines))
