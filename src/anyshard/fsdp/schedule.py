"""`Forward` and `Backward`: when a pass gathers, reshards and reduces each unit.

Autograd comes back through `BackwardEntry`, and hands over a unit's gradients through `receiver`.

Only memory and speed depend on the guesses made here. A unit that was resharded too early is
gathered again on demand, and the coordinator reconciles ranks that guessed differently.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from anyshard.comm import threads
from anyshard.comm.call import Ranks
from anyshard.comm.job import Job
from anyshard.errors import MismatchError, UnsupportedError
from anyshard.fsdp import binding
from anyshard.fsdp.binding import Receiver
from anyshard.fsdp.dtensor_checks import DTensorChecks
from anyshard.fsdp.plan_entry import Gradients
from anyshard.fsdp.spans import Activity
from anyshard.fsdp.unit import KeptBy, Unit
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.weak_link import NO_LINK, WeakLink
from anyshard.runtime import autograd_private, compile_private, operator_private
from anyshard.runtime.phase import Phase


class RunningPasses:
    """A job's forward and backward, while they run. A backward may run within a forward."""

    def __init__(self, job: Job) -> None:
        self.forward: Forward | None = None
        self.backward: Backward | None = None
        self.last_forward_thread = threading.main_thread().ident
        self.failed_backwards: set[int] = set()  # autograd's numbers for the last one that failed


def passes_of(unit: Unit) -> RunningPasses:
    return unit.coordinator.job.component(RunningPasses)


class _Prefetcher:
    """Gathers the next unit while the present one computes."""

    def __init__(self) -> None:
        self._guess: Unit | None = None

    def prefetch(self, unit: Unit, chosen: Sequence[WeakLink[Unit]], guess: Unit | None) -> None:
        """Starts to gather what follows `unit`: the units the user has `chosen`, or `guess`."""
        if self._guess is unit:
            self._guess = None
        if chosen:
            for other in _alive(chosen):
                other.start_unshard()
        elif guess is not None and guess.is_sharded and guess.coordinator.overlaps(guess):
            self.drop_guess()
            self._guess = guess
            guess.start_unshard()

    def drop_guess(self) -> None:
        """Reshards the prefetched unit if it turned out not to be the next one."""
        guess, self._guess = self._guess, None
        if guess is not None and not guess.depth and guess.kept_by is KeptBy.NOBODY:
            guess.reshard()


def _alive(links: Sequence[WeakLink[Unit]]) -> list[Unit]:
    units = (link.get() for link in links)
    return [unit for unit in units if unit is not None]


def _rank_sets(units: Iterable[Unit]) -> list[Ranks]:
    """The sets of ranks of these units, in an order that all ranks share."""
    return sorted({unit.ranks for unit in units}, key=lambda ranks: (len(ranks), ranks))


def _begin_pass(root: Unit, *kind: Hashable) -> None:
    if len(root.ranks) > 1:
        replay_keys = hash(tuple(map(Unit.replay_key, root.tree())))
        root.coordinator.begin_pass(root, (*kind, replay_keys))


class Forward:
    """One forward pass. It lasts as long as the outermost call of a sharded module."""

    def __init__(self, root: Unit) -> None:
        self.root, self._passes = root, passes_of(root)
        self.kept: set[Unit] = set()  # gathered: for the backward, or else for the next forward
        self.last_ended: WeakLink[Unit] = NO_LINK
        self._last_begun: Unit | None = None
        self._units: dict[Unit, None] = {}  # a set that keeps its order
        self._prefetcher = _Prefetcher()
        self._dtensor_checks: list[DTensorChecks] = []
        self._left_over: list[Unit] = []  # that the last forward has left gathered
        with root.coordinator.lock:
            if self._passes.backward is not None:  # it has failed
                self._passes.backward.abandon()
            for unit in root.tree():  # which finds a unit's children only after it is refreshed
                self._units[unit] = None
                if unit.kept_by is KeptBy.FORWARD:
                    self._left_over.append(unit)
                unit.refresh()
            root.coordinator.settle_writes()
            self._phase = root.coordinator.job.phase.enter(Phase.FORWARD)
            self._passes.forward = self
            self._passes.last_forward_thread = threading.get_ident()
            root.coordinator.is_in_forward = True

    def start(self) -> None:
        restarted = [unit for unit in self._units if unit.take_restart()]
        if restarted:
            self.root.coordinator.count_restart(_rank_sets(self._units))
        if self.root.has_left_units or self._left_over:
            self.root.has_left_units = False
            self._reshard_unless_all_reuse()
        _begin_pass(self.root, "forward", torch.is_grad_enabled())
        if torch.is_grad_enabled():
            self._dtensor_checks = [unit.plan.dtensor_checks for unit in self._units]
            for checks in self._dtensor_checks:
                checks.start()

    def _reshard_unless_all_reuse(self) -> None:
        """Keeps only those of the last forward's buffers whose shards no rank has changed."""
        for ranks in _rank_sets(self._units):
            units = [u for u in self._left_over if u.ranks == ranks and not u.is_sharded]
            reusable = self.root.coordinator.reusable(ranks, self.root, units)
            for unit in units:
                if unit.number not in reusable:
                    unit.reshard()

    def reach(self, unit: Unit) -> None:
        """Gathers `unit`, whose module is being called, and prefetches the next."""
        chosen = unit.settings.forward_prefetch
        for other in (unit, *_alive(chosen)) if chosen else (unit,):
            if other not in self._units:
                self._units[other] = None
                if other.kept_by is KeptBy.FORWARD:  # on which the ranks have not voted
                    other.reshard()
                other.refresh()
        if self._last_begun is not None:
            self._last_begun.next_in_forward = unit.link
        self._last_begun = unit
        guess, unit.next_in_forward = unit.next_in_forward.get(), NO_LINK
        unit.reshard_if_outdated()
        unit.unshard()
        self._prefetcher.prefetch(unit, chosen, guess if guess in self._units else None)

    def end(self, has_failed: bool) -> None:
        coordinator = self.root.coordinator
        self._passes.forward, coordinator.is_in_forward = None, False
        coordinator.job.phase.leave(self._phase)
        coordinator.spares.clear()
        for checks in self._dtensor_checks:
            checks.stop()
        for unit in self._units:
            self._leave(unit)
        rank_sets = _rank_sets(self.root.tree())
        if has_failed:
            if not isinstance(sys.exception(), MismatchError):  # which the other ranks have too
                coordinator.count_failed_forward(rank_sets)
            return self._abandon()
        try:
            is_training = torch.is_grad_enabled()
            unchecked = [u for u in self._units if is_training and u.plan.has_unchecked_replicas]
            coordinator.end_forward(rank_sets, self.root, unchecked)
        except BaseException:
            self._abandon()
            raise

    def _leave(self, unit: Unit) -> None:
        unit.leave_forward()
        if unit in self.kept and unit.is_bound_for_inference and unit.has_checksums:
            self.root.has_left_units = True
            return unit.flush_writes(is_quick=True)  # all else is as after the last forward
        unit.refuse_late_writes()
        if unit.is_sharded:
            return
        if unit not in self.kept and unit.kept_by is KeptBy.NOBODY:
            return unit.reshard()
        is_inference = not torch.is_grad_enabled() and unit.kept_by is not KeptBy.PIPELINE
        unit.flush_writes(is_quick=is_inference)
        if is_inference and unit.kept_by is not KeptBy.USER:
            self.root.has_left_units = True
            unit.keep_for_next_forward()
            if unit.settings.reshard_after_forward is not False:  # the root, by default
                return unit.unbind()
        if unit.tracker is not None:
            unit.tracker.track_dtensors()
        if is_inference:  # no backward follows, so the program has the parameters now
            unit.checksum_buffer(can_wait=unit.kept_by is KeptBy.FORWARD)

    def _abandon(self) -> None:
        self.root.coordinator.abandon(backward=False)
        for unit in self._units:
            unit.reshard()
            unit.show_held_back()


class Backward:
    """One backward pass. It lasts from when autograd first reaches a unit until autograd is done.

    An accelerator's nodes run on a thread of autograd's, which finishes the one that it is in even
    if `backward` has raised meanwhile. The coordinator's lock keeps that apart from what follows.
    """

    def __init__(self, first: Unit) -> None:
        self._coordinator, self._passes = first.coordinator, passes_of(first)
        self._prefetcher = _Prefetcher()
        self._roots: dict[Unit, None] = {}  # these two are sets that keep their order
        self._open: dict[Unit, None] = {}
        self._numbers: set[int] = set()  # autograd's: of this backward, and of any within it
        self._unit_among_inputs = ""  # the title of one whose unsharded parameters are `inputs`
        self._has_returned_gradients = False  # to `torch.autograd.grad`
        self._is_abandoned = self._has_hooks = False
        self.has_final_reduction = False  # just now, so that gradient hooks may be able to run
        # The thread that is waiting in `backward()`. Autograd's own threads can't tell which that
        # is.
        self.caller: int | None = threading.get_ident()
        if threads.is_autograds(threading.current_thread()):
            self.caller = self._passes.last_forward_thread
        self._phase = self._coordinator.job.phase.enter(Phase.BACKWARD)
        self._passes.backward = self

    @staticmethod
    def reaching(unit: Unit) -> Backward:
        """The running backward, which begins now if `unit` is the first that it reaches."""
        passes, number = passes_of(unit), autograd_private.backward_number()
        if number in passes.failed_backwards:
            raise MismatchError(
                "this backward has been given up: it has failed, or another thread has used the "
                "model meanwhile. Call zero_grad(), and run the forward again"
            )
        backward = passes.backward
        if backward is None:
            if compile_private.in_compiled_autograd():
                raise UnsupportedError(
                    f"compiled autograd cannot run the backward of {unit.root.title}, whose ranks "
                    "must agree on each gather. Turn it off, and compile the blocks instead"
                )
            backward = Backward(unit)
            backward._begin_in_autograd(unit.root, number)
        backward._numbers.add(number)
        backward._roots[unit.root] = None
        return backward

    def _begin_in_autograd(self, root: Unit, number: int) -> None:
        self._numbers.add(number)
        ending = partial(self._end)
        autograd_private.after_backward(ending)
        weakref.finalize(ending, self.abandon)  # autograd drops it uncalled if the backward fails
        fills_every_grad = autograd_private.backward_fills_every_grad()
        shards = [shard for unit in root.tree() for shard in unit.plan.parameters]
        self._has_hooks = autograd_private.any_has_gradient_hooks(shards)
        self._begin(root, (fills_every_grad, self._has_hooks))
        if fills_every_grad:
            return
        for unit in root.tree():
            is_tracked = unit.tracker is not None and unit.kept_by is not KeptBy.PIPELINE
            if is_tracked and unit.tracker and binding.is_asked_for(unit.tracker.latest()):
                self._unit_among_inputs = unit.title

    def _begin(self, root: Unit, kind: Hashable) -> None:
        if root.coordinator.failure:  # a retry, with no forward since the failure
            root.coordinator.end_backward(_rank_sets(root.tree()), holding_back=())
        _begin_pass(root, "backward", kind)

    @staticmethod
    def without_autograd(root: Unit) -> None:
        """Does only what the end of a backward does."""
        backward = Backward(root)
        backward._roots[root] = None
        try:
            backward._begin(root, "only reductions")
            backward._end()
        finally:
            backward.abandon()

    def open(self, unit: Unit, comes_next: Unit | None) -> None:
        """Unshards `unit`, and closes the open units that are not around it or inside it."""
        if unit in self._open and not (unit.is_sharded and unit.slots):
            return
        with operator_private.outside_modes():
            for other in list(self._open):
                # Nothing says when autograd is done with a pipeline's leaves, so those stay open.
                is_in_use = other.depth or other.kept_by is KeptBy.PIPELINE
                if not (is_in_use or other.contains(unit) or unit.contains(other)):
                    self._close(other)
            if not unit.depth:
                unit.flush_writes()
            unit.unshard()
            self._open[unit] = None
            self.prefetch(unit, comes_next)
            if not unit.depth:  # for checkpoints inside the unit, each with a backward of its own
                unit.bind(receiver(unit, is_last=False))
            unit.enter_backward()

    def prefetch(self, unit: Unit, guess: Unit | None) -> None:
        if guess is not None and (guess in self._open or not guess.settings.unshards_in_backward):
            guess = None
        self._prefetcher.prefetch(unit, unit.settings.backward_prefetch, guess)

    def receive(self, unit: Unit, gradients: Gradients, is_last: bool) -> Gradients:
        """Takes unsharded gradients. Returns sharded ones only to `torch.autograd.grad`."""
        returned = {}
        shards = unit.plan.parameters  # which may have been frozen since the forward
        gradients = {i: _plain(each) for i, each in gradients.items() if shards[i].requires_grad}
        if autograd_private.backward_fills_every_grad():
            unit.pending_grads.add(gradients, copy=not unit.settings.syncs_gradients)
            if not is_last or unit.holds_back:  # or they are reduced below
                self._coordinator.holding_back[unit.ranks, unit.number] = unit
        elif torch.is_grad_enabled():
            raise UnsupportedError(
                f"the sharded gradients of {unit.title} cannot be differentiated again; "
                "use create_graph=True only for the gradients of activations"
            )
        else:
            returned = unit.coordinator.differentiate(unit, gradients)
            self._has_returned_gradients = True
        if is_last:
            has_hooks = self._has_hooks and autograd_private.any_has_gradient_hooks(shards)
            self._close(unit, is_final=has_hooks and binding.has_all_gradients(unit.plan))
        return returned

    def _close(self, unit: Unit, is_final: bool = False) -> None:
        """Reshards `unit`, and starts to reduce its gradients. See `Coordinator.reduce`."""
        self._open.pop(unit, None)
        unit.leave_backward()
        unit.pending_grads.drop_cleared()
        if not unit.depth:
            if unit.settings.reshard_after_backward:
                unit.reshard_and_stop_keeping(recycle=True)
            elif unit.kept_by is not KeptBy.PIPELINE:
                unit.unbind()
                unit.keep_for_user()
                if self._has_hooks:  # which may write to the shards before the backward ends
                    unit.watch_shards()
        pending = unit.pending_grads
        if unit.defers_all_reduce:
            if pending.has_unsharded:
                unit.coordinator.scatter(unit, pending.take())
        elif pending and unit.settings.syncs_gradients:
            if unit.settings.reduces_unused:
                pending.add_zeros()
            unit.coordinator.reduce(unit, pending.take(), is_final)
            self.has_final_reduction = is_final

    def _units(self) -> list[Unit]:
        return [unit for root in self._roots for unit in root.tree()]

    def _end(self) -> None:
        if self._is_abandoned:
            raise MismatchError(
                "another thread used the model during this backward, so its gradients are lost. "
                "Call zero_grad(), and run the forward and the backward on one thread"
            )
        try:
            self._prefetcher.drop_guess()
            units = self._units()
            # Units that this backward missed may have gradients from earlier ones.
            for _, unit in sorted(self._coordinator.holding_back.items()):
                if unit.pending_grads and unit.settings.syncs_gradients:
                    units.append(unit)
            for unit in units:
                if not unit.is_sharded or unit.pending_grads or unit.in_backward:
                    self._close(unit)
                unit.drop_post_forward_shard()
            holding_back = {unit.ranks for unit in units if unit.holds_back}
            with self._coordinator.span(Activity.END_BACKWARD, units[0]):
                self._coordinator.end_backward(_rank_sets(units), holding_back)
        except BaseException:
            self.abandon()
            raise
        for unit in units:
            unit.watch_shards()
            unit.show_held_back()
        self._leave()
        self._coordinator.deliver_gradients()
        if self._unit_among_inputs and self._has_returned_gradients:
            raise UnsupportedError(
                "the inputs of this backward include unsharded parameters of "
                f"{self._unit_among_inputs}, whose gradients would not be averaged. Take "
                "parameters() before the forward"
            )

    def abandon(self) -> None:
        """After a failure, drops the gradients that have not reached the shards."""
        with self._coordinator.lock:
            if self._passes.backward is not self or self._is_abandoned:
                return
            self._is_abandoned, self._passes.failed_backwards = True, self._numbers
            try:
                self._coordinator.abandon(backward=True)
                for unit in self._units():
                    unit.leave_backward()
                    unit.pending_grads.lose()
                    if not unit.depth:
                        unit.reshard()
            finally:
                self._leave()  # only now, so that other threads wait for the lock

    def _leave(self) -> None:
        self._coordinator.spares.clear()
        self._coordinator.job.phase.leave(self._phase)
        self._passes.backward = None


def _plain(gradient: torch.Tensor) -> torch.Tensor:
    """The gradient as a dense tensor with no graph and no conjugate bit."""
    if gradient.requires_grad or gradient.layout != torch.strided or gradient.is_conj():
        return gradient.detach().to_dense().resolve_conj()
    return gradient


def clear_up_failure(unit: Unit) -> None:
    """Reshards the units after a backward that raised, unless autograd's thread has done so.

    The thread that called `backward()` can only get here, outside autograd, once that has returned.
    """
    backward = passes_of(unit).backward
    if backward is None or autograd_private.in_backward():
        return
    if backward.caller == threading.get_ident():
        backward.abandon()


def receiver(unit: Unit, is_last: bool) -> Receiver:
    """The function to which autograd gives the unit's unsharded gradients.

    It holds the unit weakly: the garbage collector cannot see a cycle through autograd's graph.
    """
    reference = weakref.ref(unit)

    def receive(plan: UnitPlan, gradients: Gradients) -> Gradients:
        if (unit := reference()) is None:
            return {}
        unit.check_plan(plan)
        with unit.coordinator.lock:
            backward = Backward.reaching(unit)
            returned = backward.receive(unit, gradients, is_last)
        if backward.has_final_reduction:  # not under the lock, as hooks may run on other threads
            backward.has_final_reduction = False
            unit.coordinator.deliver_complete_gradients()
        return returned

    return receive


class BackwardEntry:
    """Gathers a unit again when autograd reaches one of its calls, and prefetches the next."""

    def __init__(self, unit: Unit) -> None:
        self._unit = weakref.ref(unit)
        self.comes_next = unit.next_in_backward  # a backward goes through the units in reverse

    def open(self, unit: Unit) -> None:
        is_ready = unit.tracker is not None or not unit.slots
        if unit.kept_by is KeptBy.PIPELINE and not unit.settings.syncs_gradients and is_ready:
            return  # a pipeline's backward, which needs nothing from the other ranks
        comes_next = self.comes_next.get() if unit is self._unit() else None
        with unit.coordinator.lock:
            Backward.reaching(unit).open(unit, comes_next)

    def reach_output(self, _: Any) -> None:
        if (unit := self._unit()) is None:
            return
        if unit.settings.unshards_in_backward:
            self.open(unit)
        elif unit.kept_by is not KeptBy.PIPELINE:
            with unit.coordinator.lock, operator_private.outside_modes():
                Backward.reaching(unit).prefetch(unit, self.comes_next.get())
