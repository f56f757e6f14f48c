"""`Pass`: notes the steps of one forward or backward, and takes a script's steps if it has one."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from anyshard.comm.call import Call, Ranks
from anyshard.errors import MismatchError, PeerError, name_ranks
from anyshard.fsdp.deadlock_watch import LABEL, OwnCollectives
from anyshard.fsdp.replay import GATHER, Replay, Script, Scripts, Step, Unused
from anyshard.fsdp.rounds import Request
from anyshard.fsdp.runner import Operands, Runner, Ticket
from anyshard.fsdp.unit_plan import UnitPlan


class _Loan:
    """What this rank has for a step, should it only take part.

    After an exception the steps that are left wait for the next call, and the program may delete
    or convert its model meanwhile.
    """

    def __init__(self, operands: Operands) -> None:
        self.post_forward_shard = operands.post_forward_shard
        self._plan, self.stand_in = weakref.ref(operands.plan), operands.plan.stand_in

    def plan(self) -> UnitPlan | None:
        plan = self._plan()
        return plan if plan is not None and plan.is_current(plan.options) else None


class _Report(NamedTuple):
    """A rank's vote at the end of a script."""

    unused: Unused
    is_abandoned: bool
    has_lent_zeros: bool


class Pass:
    def __init__(self, runner: Runner, ranks: Ranks, scripts: Scripts, key: Hashable) -> None:
        self.ranks, self.own_collectives = ranks, OwnCollectives(ranks)
        self.steps: list[Step] = []  # that the ranks have taken
        self.is_fit = True  # to be repeated
        self.is_abandoned = False
        self._runner, self._group = runner, runner.job.group(ranks)
        self._scripts, self._key = scripts, key
        self._has_begun = self._was_followed = self._has_lent_zeros = False
        self._replay: Replay | None = None
        self._to_lend: deque[_Loan] = deque()  # for each step that is left
        self._epoch = 0  # of the group's transports, which a failure replaces
        self._refusal: MismatchError | None = None

    def offer(self, operands_for: Callable[[Step], Operands | None]) -> Script | None:
        """At the first request, a script for which this rank has all that it takes."""
        has_begun, self._has_begun = self._has_begun, True
        if has_begun or (script := self._scripts.trusted(self._key)) is None:
            return None
        self._to_lend = deque(map(_Loan, filter(None, map(operands_for, script.steps))))
        return script if len(self._to_lend) == len(script.steps) else None

    def follow(self, script: Script) -> None:
        """Once all the ranks have offered it."""
        self._replay, self._epoch = Replay(script), self._group.epoch

    def advance_to(self, request: Request) -> bool:
        """Takes the steps before the one that serves `request`; or if there is none, all."""
        if (replay := self._replay) is None:
            return False
        if (position := replay.find(request.step)) is None:
            self._leave_script()
            return False
        while replay.position < position:
            self.take_step()
        return True

    def take_step(
        self, request: Request | None = None, own: Operands | None = None, ahead: bool = False
    ) -> Ticket | None:
        """Takes the script's next step, with no vote: for `request`, or only for other ranks."""
        runner, replay = self._runner, self._replay
        assert replay is not None
        position, sink = replay.position, runner.sink
        step, lent = replay.take(request and request.step), self._to_lend.popleft()
        if own is None:
            own = Operands((plan := lent.plan()) or lent.stand_in())
            self._has_lent_zeros |= plan is None and step.verb == GATHER
        operands = own._replace(post_forward_shard=lent.post_forward_shard)
        unused = replay.unused.get(position, ())
        self.steps.append(step)

        def body(call: Call) -> None:
            self._check(call)
            with runner.waiting(call, request):
                land = runner.launch(call, step, operands, self.own_collectives)
            if land is not None:
                unsure = step.detail if unused is None else unused
                sink.add(operands.plan, step.detail, land, position, unsure)

        if ahead:
            return runner.submit(self.ranks, body)
        runner.run(self.ranks, body)
        return None

    def _check(self, call: Call) -> None:
        if call.group.history.epoch != self._epoch:
            failure = self._refusal or call.group.last_failure
            raise copy.copy(failure) or PeerError(f"an earlier step of {LABEL} has failed")

    def _leave_script(self) -> None:
        """Takes the steps that are left. A vote then settles what no rank had any use for."""
        if (replay := self._replay) is None:
            return

        def settle(call: Call) -> list[Unused]:
            self._check(call)
            with self._runner.waiting(call, None):
                own = _Report(replay.unused, self.is_abandoned, self._has_lent_zeros)
                reports = call.gather(own, _Report)
            empty = [rank for report, ranks in reports if report.has_lent_zeros for rank in ranks]
            if empty and not all(report.is_abandoned for report, _ in reports):
                raise MismatchError(
                    f"{name_ranks(empty)} deleted or converted a model while other ranks were in "
                    "its forward or backward; run that again"
                )
            return [report.unused for report, _ in reports]

        try:
            if self.is_abandoned and self._group.epoch != self._epoch:
                return  # a step has failed, and the other ranks have been told
            while self._to_lend:
                self.take_step()
            unused = replay.unused_by_all(self._runner.run(self.ranks, settle))
        finally:
            self._replay = None
        self._runner.sink.settle(unused)
        self._was_followed, self.is_fit = True, self.is_fit and not unused

    def refuse(self, refusal: MismatchError) -> bool:
        """Makes the script's next step fail on every rank. False if there is no script."""
        if self._replay is not None:
            self._refusal = refusal
            self._group.leave(LABEL, refusal)
        return self._replay is not None

    def end(self) -> None:
        self._runner.drain()
        self._leave_script()
        # A rank that leaves a script waits for the others to finish it. So a pass in which they
        # wait for it in some other collective can't have one.
        if not self.is_abandoned:
            is_fit = self.is_fit and not self.own_collectives.have_run()
            self._scripts.note(self._key, self.steps, self._was_followed, is_fit)
