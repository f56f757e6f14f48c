"""`Backward`: when a backward gathers, reshards and reduces each unit.

Autograd comes back through `BackwardEntry`, and hands over a unit's gradients through `receiver`.
A compiled function may call `backward()`, so what autograd calls is marked as `never_compiled`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch

from anyshard.comm import threads
from anyshard.errors import MismatchError, UnsupportedError
from anyshard.fsdp import binding
from anyshard.fsdp.binding import Receiver
from anyshard.fsdp.device_thread import DeviceThread
from anyshard.fsdp.plan_entry import Gradients
from anyshard.fsdp.schedule import Prefetcher, RunningPasses, begin_pass, passes_of, rank_sets_of
from anyshard.fsdp.spans import Activity
from anyshard.fsdp.unit import KeptBy, Unit
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.runtime import autograd_private, compile_private, operator_private
from anyshard.runtime.phase import Phase


class Backward:
    """One backward pass, from when autograd first reaches a unit until autograd is done."""

    def __init__(self, first: Unit) -> None:
        self._coordinator, self._passes = first.coordinator, passes_of(first)
        self._prefetcher = Prefetcher()
        self._roots: dict[Unit, None] = {}  # these two are sets that keep their order
        self._open: dict[Unit, None] = {}
        self._numbers: set[int] = set()  # autograd's: of this backward, and of any within it
        self._unit_among_inputs = ""  # the title of one whose unsharded parameters are `inputs`
        self._has_returned_gradients = False  # to `torch.autograd.grad`
        self._is_abandoned = self._has_hooks = False
        self.has_final_reduction = False  # just now, so that gradient hooks may be able to run
        self._ending: weakref.ref[Any] | None = None  # which autograd holds until it is done
        self._device_thread: DeviceThread | None = None
        self._caller: int | None = threading.get_ident()
        if threads.is_autograds(threading.current_thread()):
            self._caller = self._passes.last_forward_thread
        self._phase = self._coordinator.job.phase.enter(Phase.BACKWARD)
        self._passes.backward = self

    @staticmethod
    def reaching(unit: Unit) -> Backward:
        """The running backward, which begins now if `unit` is the first that it reaches."""
        passes, number = passes_of(unit), autograd_private.backward_number()
        if number in passes.failed_backwards or _comes_after_failure(passes):
            raise MismatchError(
                "this backward has been given up: it has failed, or another thread has used the "
                "model meanwhile. Call zero_grad(), and run the forward again"
            )
        backward: Backward | None = passes.backward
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
        if backward._device_thread is None:
            backward._note_device_thread()
        return backward

    def _note_device_thread(self) -> None:
        if self._ending is not None and threads.is_autograds(threading.current_thread()):
            self._device_thread = DeviceThread(self._ending, self._caller, self.clear_up)
            threads.device_backward.thread = self._device_thread

    def _end_with_autograd(self) -> weakref.ref[Any]:
        """Has autograd call `_end`. If the backward fails, it drops that callback uncalled."""
        ending = partial(self._end)
        autograd_private.after_backward(ending)
        weakref.finalize(ending, self.abandon)
        return weakref.ref(ending)

    def _begin_in_autograd(self, root: Unit, number: int) -> None:
        self._numbers.add(number)
        self._ending = self._end_with_autograd()
        self._note_device_thread()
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
            root.coordinator.end_backward(rank_sets_of(root.tree()), holding_back=())
        root.coordinator.join_served_backward()
        begin_pass(root, "backward", kind)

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

    @compile_private.never_compiled
    def _end(self) -> None:
        if self._is_abandoned or (self._device_thread and self._device_thread.is_cut_off):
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
                self._coordinator.end_backward(rank_sets_of(units), holding_back)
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

    @compile_private.never_compiled
    def clear_up(self) -> None:
        """Abandons this backward if it has failed, once autograd's threads have left it.

        The thread that called `backward()` is outside autograd only when that has returned.
        """
        if autograd_private.in_backward():
            return
        if (device_thread := self._device_thread) is None:
            if self._caller == threading.get_ident():
                self.abandon()
            return
        has_lock = self._coordinator.lock._is_owned()  # type: ignore[attr-defined]
        if not has_lock and device_thread.is_left_behind():  # its node may need the lock
            device_thread.wait()
            self.abandon()

    @compile_private.never_compiled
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
        self._passes.backward = threads.device_backward.thread = self._device_thread = None


def _comes_after_failure(passes: RunningPasses) -> bool:
    """Whether an accelerator's thread brings a backward that has raised into the next forward."""
    if passes.backward is not None or passes.forward is None:
        return False
    if not autograd_private.is_running_node_before(passes.forward.first_node):
        return False
    is_on_device_thread = threads.is_autograds(threading.current_thread())
    return is_on_device_thread and not threads.calling_backward()


def _plain(gradient: torch.Tensor) -> torch.Tensor:
    """The gradient as a dense tensor with no graph and no conjugate bit."""
    if gradient.requires_grad or gradient.layout != torch.strided or gradient.is_conj():
        return gradient.detach().to_dense().resolve_conj()
    return gradient


def clear_up_failure(unit: Unit) -> None:
    """Reshards the units after a backward that raised, unless autograd's thread has done so."""
    if (backward := passes_of(unit).backward) is not None:
        backward.clear_up()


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

    @compile_private.never_compiled
    def reach_output(self, _: Any) -> None:
        if (unit := self._unit()) is None:
            return
        if unit.settings.unshards_in_backward:
            self.open(unit)
        elif unit.kept_by is not KeptBy.PIPELINE:
            with unit.coordinator.lock, operator_private.outside_modes():
                Backward.reaching(unit).prefetch(unit, self.comes_next.get())
