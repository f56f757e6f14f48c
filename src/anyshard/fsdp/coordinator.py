"""`Coordinator`: runs the gathers and reductions that ranks ask for, whatever path each took.

Every request is one collective call. It starts with a vote (`agreement.py`), unless the ranks have
agreed to repeat an earlier pass (`replay.py`). At the end of a forward or a backward, a rank goes
on voting, and so serving, until all are there. Nobody can therefore change a shard that another
rank still needs. A rank that has run a step's last micro-batch is *ahead* of those that still hold
gradients back, and serves them until they have run their last too.
"""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from anyshard.comm.call import Call, Ranks
from anyshard.comm.job import Job
from anyshard.comm.world import current_job
from anyshard.errors import InvalidValueError, MismatchError
from anyshard.fsdp import agreement
from anyshard.fsdp.agreement import BackwardFailure, PassEnd, UnitRequest
from anyshard.fsdp.buffer import UnitBuffer
from anyshard.fsdp.plan_entry import Gradients, PlanEntry
from anyshard.fsdp.replay import Action, RecordedOrders, UnitStep
from anyshard.fsdp.replay_pass import ReplayPass
from anyshard.fsdp.replicas import compare_replicas
from anyshard.fsdp.runner import CallRunner, Operands, Ticket
from anyshard.fsdp.slots import OriginalParamSpec
from anyshard.fsdp.spans import Activity, Spans
from anyshard.fsdp.unit_moves import PostForwardShard, connect_neighbours
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.weak_link import NO_LINK, WeakLink
from anyshard.fsdp.writes import WriteLog
from anyshard.runtime import autograd_private
from anyshard.tensor.base import ShardWrites
from anyshard.tensor.local import layout_key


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
        self._runner = runner = CallRunner(job)
        self.lock, self.wait, self.drain = runner.lock, runner.wait, runner.drain
        self.failure = BackwardFailure.NONE  # of the last backward, until the ranks have met again
        self.is_in_forward = False
        self.spares, self.shard_writes = runner.spares, job.component(ShardWrites)
        self.span = job.component(Spans).of
        # The units that have a buffer, by the `id` of its storage, and of any that extensions add.
        self.gathered: dict[int, WeakLink[Any]] = {}
        # The units for which `unshard(async_op=True)` has given a handle that nobody has waited on.
        self.awaiting_handles: weakref.WeakSet[Participant] = weakref.WeakSet()
        self.managed_modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # of any unit
        # The units that may have gradients to reduce, by their ranks and number.
        self.holding_back: weakref.WeakValueDictionary[tuple[Ranks, int], Any]
        self.holding_back = weakref.WeakValueDictionary()
        self._with_ranks_ahead: set[Ranks] = set()  # some of which are waiting for this one
        # The ranks whose reductions this one has served while it was in no backward itself.
        self._served_backwards: set[Ranks] = set()
        self._ranks_by_layout: dict[Hashable, Ranks] = {}  # of the units that have such shards
        self._numbers: dict[Ranks, Iterator[int]] = defaultdict(itertools.count)
        self._units_by_number: weakref.WeakValueDictionary[tuple[Ranks, int], Participant]
        self._units_by_number = weakref.WeakValueDictionary()
        self._units_by_shard: dict[int, WeakLink[Any]] = {}  # by an id, which may be a former one
        self._has_extensions: bool | None = None  # whether any unit has; None if not looked into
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
        units: dict[Any, None] = {}
        for key, link in list(self.gathered.items()):
            if (unit := link.get()) is not None:
                units[unit] = None
            elif self.gathered.get(key) is link:  # the model was freed with its buffer
                del self.gathered[key]
        return list(units)

    def original_of(self, shard: torch.Tensor) -> OriginalParamSpec | None:
        """What a shard of any of the units was before it was sharded. None if no unit has it."""
        entry = self._entry_of(shard, self._units_by_shard.get(id(shard), NO_LINK).get())
        return None if entry is None else entry.slots[0].original

    @staticmethod
    def _entry_of(shard: torch.Tensor, unit: Participant | None) -> PlanEntry | None:
        entries = () if unit is None else unit.plan.entries
        return next((entry for entry in entries if entry.parameter is shard), None)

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

    def reduce(self, unit: Participant, gradients: Gradients, is_final: bool = False) -> None:
        """Starts to add the ranks' mean gradients to the shards' `.grad`. One runs at a time.

        With `is_final`, the ranks also vote on whether the gradient hooks may run at once.
        """
        scattered = unit.plan.scattered
        used = tuple(sorted(gradients.keys() | scattered.asked))
        scattered.asked.clear()
        if is_final and self._pass is not None:
            self._pass.is_replayable = False
        request = _request(Action.REDUCE, unit, used, is_final=is_final)
        self._ask_to_reduce(unit, request, gradients)

    def scatter(self, unit: Participant, gradients: Gradients) -> None:
        """As `reduce`, but the sum over replicas is left to a later one. See `scattered.py`."""
        unit.plan.scattered.asked.update(gradients)
        self._ask_to_reduce(unit, _request(Action.SCATTER, unit, (*gradients,)), gradients)

    def _ask_to_reduce(self, unit: Participant, request: UnitRequest, gradients: Gradients) -> None:
        in_background = self.overlaps(unit) and not request.is_final
        own = Operands(unit.plan, gradients=gradients)
        with self.span(Activity.REDUCE, unit):
            self.wait(self._last_reduction)
            self._last_reduction = self._ask(unit.ranks, request, own, in_background)

    def reusable(self, ranks: Ranks, root: Participant, units: Sequence[Participant]) -> set[int]:
        """The numbers of those of these gathered units that every rank may use again. Collective.

        A rank can only tell whether its own shards have changed.
        """
        numbers = tuple(unit.number for unit in units)
        if len(ranks) == 1:
            return set(numbers)
        self._end_pass(is_cut_short=True)
        request = UnitRequest(Action.REUSE, title=root.title, detail=numbers)
        votes = self._vote(ranks, request, None).requests
        if any(vote.action is not Action.REUSE for vote in votes):
            return set()
        return set(numbers).intersection(*(vote.detail for vote in votes))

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

    def end_forward(
        self, rank_sets: Sequence[Ranks], root: Participant, unchecked: Sequence[Participant]
    ) -> None:
        """Ends the forward of `root`, and compares the replicas of the `unchecked` units."""
        requests = {}
        for ranks in rank_sets:
            numbers = tuple(unit.number for unit in unchecked if unit.ranks == ranks)
            end = self._pass_end(ranks)._replace(unchecked=numbers)
            number = root.number if root.ranks == ranks else -1
            requests[ranks] = UnitRequest(Action.END_FORWARD, number, root.title, end=end)
        with self.span(Activity.END_FORWARD, root):
            self._serve_until_done(requests, self._failure_among(rank_sets), is_forward=True)

    def join_served_backward(self) -> None:
        """As a backward begins: what this rank has served of the others' belongs to it."""
        self._served_backwards.clear()
        self._runner.sink.is_holding = bool(self.failure)

    def end_backward(self, rank_sets: Sequence[Ranks], holding_back: Container[Ranks]) -> None:
        """Ends a backward. The units of the sets `holding_back` will have more in this step."""
        failure, requests = self._failure_among(rank_sets), {}
        for ranks in rank_sets:
            end = self._pass_end(ranks)._replace(holds_back=ranks in holding_back)
            requests[ranks] = UnitRequest(Action.END_BACKWARD, failure=failure, end=end)
        self._serve_until_done(requests, failure)

    def _pass_end(self, ranks: Ranks) -> PassEnd:
        progress = self.job.group(ranks).progress
        return PassEnd(progress.failed_forwards, progress.restarts, ranks in self._write_logs)

    def _failure_among(self, rank_sets: Sequence[Ranks]) -> BackwardFailure:
        # A retry could complete the sums of only one set.
        return BackwardFailure.LATE if self.failure and len(rank_sets) > 1 else self.failure

    def _serve_until_done(
        self, requests: dict[Ranks, UnitRequest], failure: BackwardFailure, is_forward: bool = False
    ) -> None:
        """Joins other ranks' gathers and reductions until every rank has ended the pass.

        After a failed backward, it drops what has been reduced since; unless the other ranks have
        not failed, and this one's retry can go on from there. A forward also drops what it has
        served of a backward that never ended: that failed here before it had reached a unit.
        """
        self._end_pass()
        can_go_on, last_votes = False, {}
        for ranks, request in requests.items():
            votes = [request] if len(ranks) == 1 else self._serve(ranks, request, failure)
            can_go_on, last_votes[ranks] = _have_only_some_failed(votes), votes
        self._runner.sink.collect()
        has_served = not self._served_backwards.isdisjoint(requests)
        self._served_backwards -= requests.keys()
        if (failure and not can_go_on) or (has_served and is_forward):
            self._runner.abandon(is_holding=False)
        self.failure = BackwardFailure.NONE
        self._runner.sink.is_holding = bool(self._served_backwards)
        for ranks, votes in last_votes.items():
            self._compare_after_pass(ranks, votes)

    def _serve(
        self, ranks: Ranks, request: UnitRequest, failure: BackwardFailure
    ) -> list[UnitRequest]:
        """Votes until this rank may leave the pass, and returns the last votes."""
        self._with_ranks_ahead.discard(ranks)
        while True:
            votes = self._vote(ranks, request, None).requests
            behind = [vote for vote in votes if not vote.is_ahead]
            if len({vote.task for vote in behind}) > 1 or behind[0].end is None:
                continue
            if failure:
                return votes
            if _have_only_some_failed(votes):  # the others go on serving while those retry
                continue
            will_go_on = behind[0].action is Action.END_FORWARD or any(
                vote.end.holds_back for vote in behind if vote.end
            )
            if not _has_run_its_last(request) or not will_go_on:
                if will_go_on and any(_has_run_its_last(vote) for vote in votes):
                    self._with_ranks_ahead.add(ranks)
                return votes
            self._compare_after_pass(ranks, votes)
            request = request._replace(end=self._pass_end(ranks)._replace(is_ahead=True))

    def _compare_after_pass(self, ranks: Ranks, votes: list[UnitRequest]) -> None:
        """Compares what any rank has asked for at the end of a pass. Collective if one has."""
        ends = [vote.end for vote in votes if vote.end is not None]
        if any(end.has_writes for end in ends):
            self._compare_writes(ranks)
        if numbers := sorted({number for end in ends for number in end.unchecked}):
            units = (self._units_by_number.get((ranks, number)) for number in numbers)
            plans = [unit.plan for unit in units if unit is not None]
            self._runner.run(ranks, lambda call: compare_replicas(call, plans))
            for plan in plans:
                plan.has_unchecked_replicas = False

    def tell_ranks_ahead(self, ranks: Ranks, error: Exception) -> None:
        """Has the ranks that are waiting for this one's last backward raise `error`, if any are."""
        if ranks in self._with_ranks_ahead:
            self._with_ranks_ahead.remove(ranks)
            self._runner.run(ranks, lambda call: call.gather(None, error=error))

    def note_plan(self, unit: Participant) -> None:
        self._ranks_by_layout.update(
            dict.fromkeys(map(layout_key, unit.plan.parameters), unit.ranks)
        )
        self._has_extensions, link = None, WeakLink(unit)
        for shard in unit.plan.parameters:
            other = self._units_by_shard.get(id(shard), NO_LINK).get()
            if other is not None and other is not unit and self._entry_of(shard, other):
                other.plan.tied.add(id(shard))
                unit.plan.tied.add(id(shard))
            else:
                self._units_by_shard[id(shard)] = link

    def _may_use_background(self) -> bool:
        """Not with extensions: any call may turn out to serve another rank's gather of one."""
        if self._has_extensions is None:
            units = list(self._units_by_number.values())
            self._has_extensions = any(unit.plan.extensions for unit in units)
        return not self._has_extensions

    def count_step(self, shards: Sequence[torch.Tensor]) -> None:
        """Counts an optimizer's step for the ranks of these shards. Every vote compares that."""
        for ranks in set(map(self._ranks_by_layout.get, set(map(layout_key, shards)))):
            if ranks is not None:
                self.job.group(ranks).progress.optimizer_steps += 1

    def count_failed_forward(self, rank_sets: Sequence[Ranks]) -> None:
        for ranks in rank_sets:
            self.job.group(ranks).progress.failed_forwards += 1

    def count_restart(self, rank_sets: Sequence[Ranks]) -> None:
        for ranks in rank_sets:
            self.job.group(ranks).progress.restarts += 1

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

    def deliver_complete_gradients(self) -> None:
        self._runner.sink.deliver_complete(self.job.phase)

    def deliver_gradients(self) -> None:
        self._last_reduction = None
        self._runner.sink.deliver(self.job.phase, bool(self._with_ranks_ahead))

    def _ask(
        self, ranks: Ranks, request: UnitRequest, own: Operands, in_background: bool
    ) -> Ticket | None:
        """Has one step run: as part of a replay if possible, and otherwise after a vote.

        Returns a ticket if the step runs in the background, which only happens on CPUs.
        """
        if len(ranks) == 1 and not own.plan.on_meta:  # there is nobody to agree with
            self._runner.run_alone(request.step, own, request.is_final)
            return None
        in_background = in_background and own.plan.accelerator is None and len(ranks) > 1
        in_background = in_background and self._may_use_background()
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

    def _vote(self, ranks: Ranks, request: UnitRequest, own: Operands | None) -> _VoteOutcome:
        return self._runner.run(ranks, self._round(ranks, request, own))

    def _round(
        self, ranks: Ranks, request: UnitRequest, own: Operands | None
    ) -> Callable[[Call], _VoteOutcome]:
        """The call that votes on `request`, and then does what any rank asked for."""
        current = self._pass if self._pass and self._pass.ranks == ranks else None
        runner, sink = self._runner, self._runner.sink
        collectives = current.own_collectives if current else None
        is_in_backward = autograd_private.in_backward()

        def plan_of(number: int) -> UnitPlan | None:
            if own is not None and number == request.number:
                return own.plan
            return getattr(self._units_by_number.get((ranks, number)), "plan", None)

        def body(call: Call) -> _VoteOutcome:
            if own is not None and own.plan.on_meta:
                call.gather(None, error=agreement.on_meta(request, own.plan))
            votes: agreement.Votes = [(request, [call.rank])]
            if len(ranks) > 1:
                with runner.naming(call, request):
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
                operands = own if (step.action, step.number) == request.task else None
                if operands is None and step.action is not Action.GATHER and not is_in_backward:
                    self._served_backwards.add(ranks)
                    sink.is_holding = True
                collect = runner.launch(call, step, operands or Operands(plan), collectives, sink)
                if collect is not None and step.action is Action.DIFFERENTIATE:
                    return outcome._replace(returned=collect())
                if collect is not None:
                    is_final = all(v.is_final and v.number == step.number for v, _ in votes)
                    sink.add(plan, step.detail, collect, is_final=is_final)
                if current is not None:
                    current.steps.append(step)
            return outcome

        return body


def _have_only_some_failed(votes: list[UnitRequest]) -> bool:
    return len({bool(vote.failure) for vote in votes}) > 1


def _has_run_its_last(vote: UnitRequest) -> bool:
    """Whether the rank is ending a backward that leaves it no gradients to reduce later."""
    return vote.action is Action.END_BACKWARD and not (vote.end and vote.end.holds_back)


def _request(
    action: Action,
    unit: Participant,
    detail: tuple[int, ...],
    neighbours: int = 0,
    is_final: bool = False,
) -> UnitRequest:
    digest = unit.plan.digest
    return UnitRequest(
        action, unit.number, unit.title, digest, detail, neighbours=neighbours, is_final=is_final
    )


def current_coordinator() -> Coordinator:
    return current_job().component(Coordinator)
