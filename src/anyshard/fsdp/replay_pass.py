"""`ReplayPass`: records the steps of a forward or backward, or repeats an earlier one's."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from anyshard.comm.call import Call, Ranks
from anyshard.comm.own_collectives import OwnCollectives
from anyshard.errors import MismatchError, PeerError, name_ranks
from anyshard.fsdp.agreement import UnitRequest
from anyshard.fsdp.replay import Action, RecordedOrder, RecordedOrders, Replay, UnitStep, Unused
from anyshard.fsdp.runner import LABEL, CallRunner, Operands, Ticket
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.runtime import interrupts


class _StepOperands:
    """The tensors with which this rank joins a step that only other ranks need.

    After an exception the steps that are left wait for the next call, and the program may delete
    or convert its model meanwhile.
    """

    def __init__(self, operands: Operands) -> None:
        self.post_forward_shard = operands.post_forward_shard
        self._plan, self.stand_in = weakref.ref(operands.plan), operands.plan.stand_in

    def plan(self) -> UnitPlan | None:
        plan = self._plan()
        return plan if plan is not None and plan.is_current(plan.options) else None


class _ReplayReport(NamedTuple):
    """A rank's vote at the end of a recorded order."""

    unused: Unused
    is_abandoned: bool
    has_sent_zeros: bool


class ReplayPass:
    """The steps that one running pass has taken, and the recorded order that it follows, if any."""

    def __init__(
        self, runner: CallRunner, ranks: Ranks, recorded_orders: RecordedOrders, key: Hashable
    ) -> None:
        self.ranks, self.own_collectives = ranks, OwnCollectives(ranks)
        self.steps: list[UnitStep] = []  # that the ranks have taken
        # Whether a later pass may repeat these steps. Not if this one had another collective among
        # its ranks, had units with other ranks, or was cut short.
        self.is_replayable = True
        self.is_abandoned = False
        self._runner, self._group = runner, runner.job.group(ranks)
        self._orders, self._key = recorded_orders, key
        self._has_begun = self._was_followed = self._has_sent_zeros = False
        self._replay: Replay | None = None
        self._steps_left: deque[_StepOperands] = deque()  # for each step that is left
        self._epoch = 0  # of the group's transports, which a failure replaces

    def offer(self, operands_for: Callable[[UnitStep], Operands | None]) -> RecordedOrder | None:
        """The order that this rank proposes in its first vote, if it can take every step."""
        has_begun, self._has_begun = self._has_begun, True
        if has_begun or (order := self._orders.trusted(self._key)) is None:
            return None
        self._steps_left = deque(map(_StepOperands, filter(None, map(operands_for, order.steps))))
        return order if len(self._steps_left) == len(order.steps) else None

    def follow(self, order: RecordedOrder) -> None:
        """Starts to replay the order, once all ranks have proposed it."""
        self._replay, self._epoch = Replay(order), self._group.epoch

    def advance_to(self, request: UnitRequest) -> bool:
        """Takes the steps before the one that serves `request`; or if there is none, all."""
        if (replay := self._replay) is None:
            return False
        if (position := replay.find(request.step)) is None:
            self._leave_order()
            return False
        while replay.position < position:
            self.take_step()
        return True

    def take_step(
        self,
        request: UnitRequest | None = None,
        own: Operands | None = None,
        in_background: bool = False,
    ) -> Ticket | None:
        """Takes the next recorded step, with no vote: for `request`, or only for other ranks."""
        # Ctrl-C must not come between moving past the step and giving its call a number.
        with interrupts.deferred():
            return self._take_step(request, own, in_background)

    def _take_step(
        self, request: UnitRequest | None, own: Operands | None, in_background: bool
    ) -> Ticket | None:
        runner, replay = self._runner, self._replay
        assert replay is not None
        position, sink = replay.position, runner.sink
        step, step_operands = replay.steps[position], self._steps_left.popleft()
        if own is None:
            plan = step_operands.plan()
            own = Operands(plan or step_operands.stand_in())
            self._has_sent_zeros |= plan is None and step.action is Action.GATHER
        wanted = request and request.step
        if step.action is Action.REDUCE and (scattered := own.plan.scattered.asked):
            # The step takes those along, whether or not this rank has come to ask for it.
            needed = scattered.union(wanted.detail if wanted else ())
            wanted = step._replace(detail=tuple(i for i in step.detail if i in needed))
        replay.take(wanted)
        operands = Operands(own.plan, step_operands.post_forward_shard, own.buffer, own.gradients)
        unused = replay.unused.get(position, ())
        self.steps.append(step)

        def body(call: Call) -> None:
            self._check(call)
            with runner.naming(call, request):
                collect = runner.launch(call, step, operands, self.own_collectives, sink)
            if collect is not None:
                unsure = step.detail if unused is None else unused
                sink.add(operands.plan, step.detail, collect, position, unsure)

        if in_background:
            return runner.submit(self.ranks, body)
        runner.run(self.ranks, body)
        return None

    def _check(self, call: Call) -> None:
        if call.group.history.epoch != self._epoch:
            failure = call.group.last_failure
            raise copy.copy(failure) or PeerError(f"an earlier step of {LABEL} has failed")

    def _leave_order(self) -> None:
        """Takes the remaining steps, and then votes on which results no rank needed."""
        if (replay := self._replay) is None:
            return

        def settle(call: Call) -> list[Unused]:
            self._check(call)
            own = _ReplayReport(replay.unused, self.is_abandoned, self._has_sent_zeros)
            reports = call.gather(own, _ReplayReport)
            empty = [rank for report, ranks in reports if report.has_sent_zeros for rank in ranks]
            if empty and not all(report.is_abandoned for report, _ in reports):
                raise MismatchError(
                    f"{name_ranks(empty)} deleted or converted a model while other ranks were in "
                    "its forward or backward; run that again"
                )
            return [report.unused for report, _ in reports]

        try:
            if self.is_abandoned and self._group.epoch != self._epoch:
                return  # a step has failed, and the other ranks have been told
            while self._steps_left:
                self.take_step()
            unused = replay.unused_by_all(self._runner.run(self.ranks, settle))
        finally:
            self._replay = None
        self._runner.sink.settle(unused)
        self._was_followed, self.is_replayable = True, self.is_replayable and not unused

    def end(self) -> None:
        self._runner.drain()
        self._leave_order()
        # A rank that leaves a recorded order waits for the others to finish it. So a pass in which
        # they wait for it in some other collective can't have one.
        if not self.is_abandoned:
            is_replayable = self.is_replayable and not self.own_collectives.have_run()
            self._orders.note(self._key, self.steps, self._was_followed, is_replayable)
