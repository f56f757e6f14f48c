"""`Coordinator`: runs the gathers and reductions that ranks ask for, whatever path each took.

Every request is one collective call. It starts with a vote (`agreement.py`), unless the ranks have
agreed to repeat an earlier pass (`replay.py`). At the end of a forward or a backward, a rank goes
on voting, and so serving, until all are there. Nobody can therefore change a shard that another
rank still needs.
"""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from anyshard.comm.call import Call, Ranks
from anyshard.comm.job import Job
from anyshard.comm.world import current_job
from anyshard.errors import InvalidValueError, MismatchError
from anyshard.fsdp import agreement
from anyshard.fsdp.agreement import BackwardFailure, UnitRequest
from anyshard.fsdp.buffer import UnitBuffer
from anyshard.fsdp.plan_entry import Gradients
from anyshard.fsdp.replay import Action, RecordedOrders, UnitStep
from anyshard.fsdp.replay_pass import ReplayPass
from anyshard.fsdp.runner import CallRunner, Operands, Ticket
from anyshard.fsdp.slots import OriginalParamSpec
from anyshard.fsdp.unit_moves import PostForwardShard, connect_neighbours
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.weak_link import WeakLink
from anyshard.fsdp.writes import WriteLog
from anyshard.runtime import autograd_private
from anyshard.tensor.base import OWNER, ShardWrites


class Participant(Protocol):
    """What the coordinator needs of a unit."""

    ranks: Ranks
    number: int  # the same on each of its ranks
    plan: UnitPlan
    post_forward_shard: PostForwardShard | None
    recorded_orders: RecordedOrders  # of the passes that began at it

    @property
    def title(self) -> str: ...

    @property
    def neighbours(self) -> int: ...


class _VoteOutcome(NamedTuple):
    requests: list[UnitRequest]  # each different vote
    follows_order: bool = False  # and so has done nothing yet
    returned: Gradients | None = None


class Coordinator:
    """Orders a job's gathers and reductions, among themselves and with its other anyshard calls."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._runner = runner = CallRunner(job, self._refuse)
        self.lock, self.wait, self.drain = runner.lock, runner.wait, runner.drain
        self.failure = BackwardFailure.NONE  # of the last backward, until the ranks have met again
        self.is_in_forward = False
        self.spares, self.shard_writes = runner.spares, job.component(ShardWrites)
        # The units that have a buffer, by the `id` of its storage.
        self.gathered: dict[int, WeakLink[Any]] = {}
        # The units for which `unshard(async_op=True)` has given a handle that nobody has waited on.
        self.awaiting_handles: weakref.WeakSet[Participant] = weakref.WeakSet()
        self.managed_modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # of any unit
        self._numbers: dict[Ranks, Iterator[int]] = defaultdict(itertools.count)
        self._units_by_number: weakref.WeakValueDictionary[tuple[Ranks, int], Participant]
        self._units_by_number = weakref.WeakValueDictionary()
        self._last_reduction: Ticket | None = None
        self._overlaps: dict[tuple[Ranks, bool], bool] = {}  # also by whether on an accelerator
        self._pass: ReplayPass | None = None
        self._write_logs: dict[Ranks, WriteLog] = {}

    def enroll(self, unit: Participant) -> int:
        """Gives a new unit the number by which its ranks name it in votes."""
        number = next(self._numbers[unit.ranks])
        self._units_by_number[unit.ranks, number] = unit
        return number

    def gathered_units(self) -> list[Any]:
        """The units that have a buffer."""
        units = []
        for key, link in list(self.gathered.items()):
            if (unit := link.get()) is not None:
                units.append(unit)
            elif self.gathered.get(key) is link:  # the model was freed with its buffer
                del self.gathered[key]
        return units

    def original_of(self, shard: torch.Tensor) -> OriginalParamSpec | None:
        """What a shard of any of the units was before it was sharded. None if no unit has it."""
        if OWNER in vars(shard):
            for unit in self._units_by_number.values():
                for entry in unit.plan.entries:
                    if entry.parameter is shard:
                        return entry.slots[0].original
        return None

    def is_between_passes(self) -> bool:
        return not (self.is_in_forward or autograd_private.in_backward())

    def overlaps(self, unit: Participant) -> bool:
        """Whether prefetching this unit saves time. All its ranks give the same answer."""
        return self._overlaps.get((unit.ranks, unit.plan.accelerator is not None), False)

    def gather(
        self,
        unit: Participant,
        buffer: UnitBuffer,
        kept: PostForwardShard | None,
        in_background: bool,
    ) -> Ticket | None:
        """Starts the gather of a unit's parameters into `buffer`.

        With `in_background`, it may do so in the background and return a ticket.
        """
        detail = () if kept is None else (kept.count,)
        request = _request(Action.GATHER, unit, detail, unit.neighbours)
        return self._ask(unit.ranks, request, Operands(unit.plan, kept, buffer), in_background)

    def reduce(self, unit: Participant, gradients: Gradients) -> None:
        """Starts to add the ranks' mean gradients to the shards' `.grad`. One runs at a time."""
        self.wait(self._last_reduction)
        request, own = (
            _request(Action.REDUCE, unit, (*gradients,)),
            Operands(unit.plan, gradients=gradients),
        )
        self._last_reduction = self._ask(unit.ranks, request, own, self.overlaps(unit))

    def differentiate(self, unit: Participant, gradients: Gradients) -> Gradients:
        """The sharded means of unsharded gradients. Every rank must be asking for the same."""
        self._end_pass(is_cut_short=True)
        request = _request(Action.DIFFERENTIATE, unit, (*gradients,))
        parts = self._vote(unit.ranks, request, Operands(unit.plan, gradients=gradients)).returned
        results, download = unit.plan.as_gradients(parts or {})
        if download is not None:
            download.synchronize()
        return results

    def begin_pass(self, root: Participant, key: Hashable) -> None:
        """Starts a forward or backward of `root`.

        Passes with equal keys can replay each other's steps.
        """
        self._end_pass(is_cut_short=True)
        self._pass = ReplayPass(self._runner, root.ranks, root.recorded_orders, key)
        self.job.group(root.ranks).before_next_call(partial(self._end_pass, is_cut_short=True))

    def _end_pass(self, is_cut_short: bool = False) -> None:
        """Finishes the recorded order, if there is one.

        Whatever is asked for after that is voted on.
        """
        with self.lock:
            if (current := self._pass) is not None and not self._runner.is_calling:
                current.is_replayable &= not is_cut_short
                try:
                    current.end()
                finally:
                    self._pass = None
                    self.job.group(current.ranks).before_next_call(None)

    def serve_until_done(self, rank_sets: Sequence[Ranks], root: Participant | None) -> None:
        """Joins other ranks' gathers and reductions until every rank has ended the pass.

        The pass is the forward of `root`, or the backward if that is None.

        After a failed backward, it drops what has been reduced since; unless the other ranks have
        not failed, and this one's retry can go on from there.
        """
        self._end_pass()
        failure = self.failure
        if failure and len(rank_sets) > 1:  # a retry could complete the sums of only one set
            failure = BackwardFailure.LATE
        can_go_on, with_writes = False, []
        for ranks in rank_sets:
            request = self._request_to_end(ranks, root, failure)
            votes = [request]
            while len(ranks) > 1:
                votes = self._vote(ranks, request, None).requests
                if all(vote.task == request.task for vote in votes):
                    # If only some ranks have failed, the others go on serving while those retry.
                    can_go_on = len({bool(vote.failure) for vote in votes}) > 1
                    if failure or not can_go_on:
                        break
            if any(vote.detail for vote in votes):
                with_writes.append(ranks)
        self._runner.sink.collect()
        if failure and not can_go_on:
            self._runner.abandon(is_holding=False)
        self.failure, self._runner.sink.is_holding = BackwardFailure.NONE, False
        for ranks in with_writes:
            self._compare_writes(ranks)

    def _request_to_end(
        self, ranks: Ranks, root: Participant | None, failure: BackwardFailure
    ) -> UnitRequest:
        """The request by which this rank ends its pass. `detail` flags writes to compare."""
        detail = (1,) if ranks in self._write_logs else ()
        if root is None:
            return UnitRequest(Action.END_BACKWARD, detail=detail, failure=failure)
        number = root.number if root.ranks == ranks else -1
        return UnitRequest(Action.END_FORWARD, number, root.title, detail=detail)

    def write_log(self, ranks: Ranks) -> WriteLog:
        return self._write_logs.setdefault(ranks, WriteLog())

    def settle_writes(self) -> None:
        """Compares writes to unsharded parameters between passes.

        Collective if this rank made any.
        """
        for ranks in sorted(self._write_logs, key=lambda ranks: (len(ranks), ranks)):
            self._end_pass(is_cut_short=True)
            self._compare_writes(ranks)

    def _compare_writes(self, ranks: Ranks) -> None:
        log = self._write_logs.pop(ranks, None) or WriteLog()
        words, digest = log.summary()
        try:
            if len(ranks) > 1:
                self._vote(
                    ranks, UnitRequest(Action.KEEP_WRITES, title=words, detail=(digest,)), None
                )
            if log.problem:
                raise InvalidValueError(log.problem)
        except BaseException as error:
            log.undo()
            if isinstance(error, MismatchError):  # perhaps in the `state_dict` of a save
                self.job.group(ranks).note_shared(error)
            raise

    def abandon(self, backward: bool) -> None:
        """After an exception, forgets what is under way."""
        if backward:
            is_early = not (self.failure or self._runner.sink.has_had_any or self._last_reduction)
            self.failure = BackwardFailure.EARLY if is_early else BackwardFailure.LATE
        elif self.failure:
            self.failure = BackwardFailure.LATE
        self._runner.abandon(is_holding=bool(self.failure))
        self._last_reduction = None
        for log in self._write_logs.values():
            log.make_final()
        if self._pass is not None:
            self._pass.is_abandoned = True

    def deliver_gradients(self) -> None:
        self._last_reduction = None
        self._runner.sink.deliver(self.job.phase)

    def _ask(
        self, ranks: Ranks, request: UnitRequest, own: Operands, in_background: bool
    ) -> Ticket | None:
        """Has one step run: as part of a replay if possible, and otherwise after a vote.

        Returns a ticket if the step runs in the background, which only happens on CPUs.
        """
        if len(ranks) == 1 and not own.plan.on_meta:  # there is nobody to agree with
            self._runner.run_alone(request.step, own)
            return None
        in_background = in_background and own.plan.accelerator is None and len(ranks) > 1
        with self.lock:
            if (current := self._pass) is not None and current.is_abandoned:
                self._end_pass()
            elif current is not None and current.ranks != ranks:
                current.is_replayable = False
            elif current is not None:
                if order := current.offer(partial(self._operands_for, ranks, request, own)):
                    if not self._vote(
                        ranks, request._replace(order=order.digest), own
                    ).follows_order:
                        return None
                    current.follow(order)
                if current.advance_to(request):
                    return current.take_step(request, own, in_background)
            if in_background:
                return self._runner.submit(ranks, self._round(ranks, request, own))
            self._vote(ranks, request, own)
            return None

    def _operands_for(
        self, ranks: Ranks, request: UnitRequest, own: Operands, step: UnitStep
    ) -> Operands | None:
        """The tensors with which this rank would join a recorded step, if it has them.

        It is about to ask `request`.
        """
        unit = self._units_by_number.get((ranks, step.number))
        if unit is None or unit.plan.digest != step.digest or unit.plan.on_meta:
            return None
        if step.action is not Action.GATHER or not step.detail:
            return Operands(unit.plan)
        kept = own.post_forward_shard if request.step == step else unit.post_forward_shard
        return Operands(unit.plan, kept) if kept and (kept.count,) == step.detail else None

    def _refuse(self, ranks: Ranks, refusal: MismatchError) -> None:
        """Ends the call that other ranks are waiting in. The deadlock watch's thread calls it."""
        with self.lock:
            if not (self._pass and self._pass.ranks == ranks and self._pass.refuse(refusal)):
                self._runner.run(ranks, lambda call: call.gather(None, error=refusal))

    def _vote(self, ranks: Ranks, request: UnitRequest, own: Operands | None) -> _VoteOutcome:
        return self._runner.run(ranks, self._round(ranks, request, own))

    def _round(
        self, ranks: Ranks, request: UnitRequest, own: Operands | None
    ) -> Callable[[Call], _VoteOutcome]:
        """The call that votes on `request`, and then does what any rank asked for."""
        current = self._pass if self._pass and self._pass.ranks == ranks else None
        runner, sink = self._runner, self._runner.sink
        collectives = current.own_collectives if current else None

        def plan_of(number: int) -> UnitPlan | None:
            if own is not None and number == request.number:
                return own.plan
            return getattr(self._units_by_number.get((ranks, number)), "plan", None)

        def body(call: Call) -> _VoteOutcome:
            if own is not None and own.plan.on_meta:
                call.gather(None, error=agreement.on_meta(request, own.plan))
            votes: agreement.Votes = [(request, [call.rank])]
            if len(ranks) > 1:
                with runner.waiting(call, request):
                    votes = list(call.gather(request, UnitRequest))
            outcome = _VoteOutcome([vote for vote, _ in votes])
            if request.order and all(vote.order == request.order for vote, _ in votes):
                return outcome._replace(follows_order=True)
            for step, plan in agreement.agreed_steps(call, votes, plan_of):
                if (kind := (ranks, plan.accelerator is not None)) not in self._overlaps:
                    self._overlaps[kind] = plan.can_overlap(call)
                asked = {vote.neighbours for vote, _ in votes if vote.number == step.number}
                for count in sorted(asked - {0}):
                    connect_neighbours(call, plan.options, plan.device, count)
                operands = (
                    own if own and (step.action, step.number) == request.task else Operands(plan)
                )
                collect = runner.launch(call, step, operands, collectives)
                if collect is not None and step.action is Action.DIFFERENTIATE:
                    return outcome._replace(returned=collect())
                if collect is not None:
                    sink.add(plan, step.detail, collect)
                if current is not None:
                    current.steps.append(step)
            return outcome

        return body


def _request(
    action: Action, unit: Participant, detail: tuple[int, ...], neighbours: int = 0
) -> UnitRequest:
    digest = unit.plan.digest
    return UnitRequest(action, unit.number, unit.title, digest, detail, neighbours=neighbours)


def current_coordinator() -> Coordinator:
    return current_job().component(Coordinator)
