"""`Forward` and `Backward`: when a pass gathers, releases and reduces each unit.

Autograd comes back through `BackwardEntry`, and hands over a unit's gradients through `receiver`.

Only memory and speed depend on the guesses made here. A unit that was released too early is
gathered again on demand, and the coordinator reconciles ranks that guessed differently.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch

from anyshard.comm.call import Ranks
from anyshard.errors import MismatchError, UnsupportedError
from anyshard.fsdp import binding, parameters
from anyshard.fsdp.binding import Receiver
from anyshard.fsdp.buffer import free_spares
from anyshard.fsdp.unit import Unit
from anyshard.fsdp.unit_plan import Gradients, UnitPlan
from anyshard.runtime import patches, torch_private

_with_pending_grads: weakref.WeakValueDictionary[tuple[Ranks, int], Unit] = (
    weakref.WeakValueDictionary()
)
"""The units that may have gradients to reduce, by their ranks and number."""


class _Pass:
    """What a forward and a backward share: fetching the next unit while this one computes."""

    def __init__(self) -> None:
        self._guess: Unit | None = None

    def prefetch(self, unit: Unit, chosen: list[Unit], guess: Unit | None) -> None:
        """Once `unit` is gathered, starts on the units that were `chosen`, or else `guess`."""
        if self._guess is unit:
            self._guess = None
        for other in chosen:
            other.fetch(ahead=True)
        if not chosen and guess and guess.buffer is None and guess.coordinator.overlaps(guess):
            self.drop_guess()
            self._guess = guess
            guess.fetch(ahead=True)

    def drop_guess(self) -> None:
        if self._guess is not None and not (self._guess.depth or self._guess.is_kept):
            self._guess.release()
        self._guess = None


def _rank_sets(units: Iterable[Unit]) -> list[Ranks]:
    """The sets of ranks of these units, in an order that all ranks share."""
    return sorted({unit.ranks for unit in units}, key=lambda ranks: (len(ranks), ranks))


def begin_pass(root: Unit, *kind: Hashable) -> None:
    if len(root.ranks) > 1:
        root.coordinator.begin_pass(root, (*kind, hash(tuple(map(Unit.expectation, root.tree())))))


class Forward(_Pass):
    """Lasts as long as the outermost call of a sharded module."""

    current: Forward | None = None

    def __init__(self, root: Unit) -> None:
        super().__init__()
        self.root = root
        self.units: dict[Unit, None] = {}
        self.kept_for_backward: set[Unit] = set()
        self.last_begun: Unit | None = None
        self.last_ended: Unit | None = None
        for unit in root.tree():  # which finds a unit's children only after it is refreshed
            self.units[unit] = None
            unit.refresh()
        root.coordinator.settle_writes()

    def begin(self, unit: Unit) -> None:
        for other in (unit, *unit.forward_prefetch):
            if other not in self.units:
                self.units[other] = None
                other.refresh()
        if self.last_begun is not None:
            self.last_begun.after = unit
        self.last_begun, guess = unit, unit.after
        unit.after = None
        unit.drop_if_outdated()
        unit.fetch()
        self.prefetch(unit, unit.forward_prefetch, guess if guess in self.units else None)

    def end(self, failed: bool) -> None:
        Forward.current = None
        free_spares()
        for unit in self.units:
            unit.uncalled.clear()
            unit.refuse_late_writes()
            if unit.buffer is not None and not (unit in self.kept_for_backward or unit.is_kept):
                unit.release()
            elif unit.buffer is not None:
                unit.keep_writes()
                if unit.watch is not None and not (torch.is_grad_enabled() or unit.is_held):
                    unit.watch.audit()  # no backward follows, so the program has it
        if failed:
            return self._abandon()
        try:
            self.root.coordinator.serve_until_done(_rank_sets(self.root.tree()), self.root)
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        self.root.coordinator.abandon(backward=False)
        for unit in self.units:
            unit.release()
            unit.pending_grads.note_failure(unit.plan)


class Backward(_Pass):
    """Lasts from the first time that autograd reaches a unit until autograd is done.

    An accelerator's nodes run on a thread of autograd's, which finishes the one that it is in even
    if `backward` has raised meanwhile. The coordinator's lock keeps that apart from what follows.
    """

    current: Backward | None = None

    def __init__(self, first: Unit) -> None:
        super().__init__()
        self._coordinator = first.coordinator
        self._roots: dict[Unit, None] = {}
        self._open: dict[Unit, None] = {}
        self._asked_for = ""  # a unit whose unsharded parameters are among the `inputs`
        self._has_returned = False  # sharded gradients, for such `inputs`
        self._is_abandoned = False

    @staticmethod
    def reaching(unit: Unit) -> Backward:
        """The running backward, which begins now if `unit` is the first that it reaches."""
        if Forward.current is not None and not _is_backward_running():
            raise MismatchError("this backward has failed, and the program has begun a forward")
        if (backward := Backward.current) is None:
            backward = Backward.current = Backward(unit)
            ending = partial(backward._end)
            torch_private.after_backward(ending)
            weakref.finalize(ending, backward.abandon)  # autograd drops it uncalled if it fails
            backward._begin(unit.root, fills_all := torch_private.backward_fills_every_grad())
            for each in () if fills_all else unit.root.tree():
                if each.watch and not each.is_held and binding.is_asked_for(each.watch.latest()):
                    backward._asked_for = each.title
        backward._roots[unit.root] = None
        return backward

    def _begin(self, root: Unit, kind: Hashable) -> None:
        if root.coordinator.failure:  # a retry, with no forward since the failure
            root.coordinator.serve_until_done(_rank_sets(root.tree()), None)
        begin_pass(root, "backward", kind)

    @staticmethod
    def without_autograd(root: Unit) -> None:
        backward = Backward.current = Backward(root)
        backward._roots[root] = None
        try:
            backward._begin(root, "only reductions")
            backward._end()
        finally:
            backward.abandon()

    def open(self, unit: Unit, before: Unit | None) -> None:
        """Unshards `unit`, and closes the open units that are not around it or inside it."""
        if unit in self._open and (unit.buffer is not None or not unit.slots):
            return
        with torch_private.outside_modes():
            for other in list(self._open):
                if not (other.depth or other.contains(unit) or unit.contains(other)):
                    self._close(other)
            if not unit.depth:
                unit.keep_writes()
            unit.fetch()
            self._open[unit] = None
            self.prefetch(unit, unit.backward_prefetch, None if before in self._open else before)
            if not unit.depth:  # for checkpoints inside the unit, each with a backward of its own
                unit.bind(receiver(unit, is_last=False))
            unit.is_open = True

    def receive(self, unit: Unit, gradients: Gradients, is_last: bool) -> Gradients:
        """Takes unsharded gradients. Returns sharded ones only to `torch.autograd.grad`."""
        returned = {}
        shards = unit.plan.parameters  # which may have been frozen since the forward
        gradients = {i: _plain(each) for i, each in gradients.items() if shards[i].requires_grad}
        if torch_private.backward_fills_every_grad():
            unit.pending_grads.add(unit.plan, gradients, copy=not unit.syncs_gradients)
            _with_pending_grads[unit.ranks, unit.number] = unit
        elif torch.is_grad_enabled():
            raise UnsupportedError(
                f"the sharded gradients of {unit.title} cannot be differentiated again; "
                "use create_graph=True only for the gradients of activations"
            )
        else:
            returned = unit.coordinator.differentiate(unit, gradients)
            self._has_returned = True
        if is_last:
            self._close(unit)
        return returned

    def _close(self, unit: Unit) -> None:
        """Reshards `unit`, and starts to reduce its gradients."""
        self._open.pop(unit, None)
        unit.is_open = False
        unit.collect_gradients()
        if unit.reshard_after_backward and not unit.depth:
            unit.release(recycle=True)
            unit.is_held = False
        elif not (unit.depth or unit.is_held):
            unit.unbind()
            unit.is_kept = unit.buffer is not None
        if unit.pending_grads and unit.syncs_gradients:
            if unit.reduces_unused:
                unit.pending_grads.add_zeros(unit.plan)
            unit.coordinator.reduce(unit, unit.pending_grads.take())

    def _units(self) -> list[Unit]:
        return [unit for root in self._roots for unit in root.tree()]

    def _end(self) -> None:
        try:
            self.drop_guess()
            # Units that this backward missed may have gradients from earlier ones.
            earlier = [
                u
                for _, u in sorted(_with_pending_grads.items())
                if u.pending_grads and u.syncs_gradients
            ]
            for unit in (*self._units(), *earlier):
                if unit.buffer is not None or unit.pending_grads or unit.is_open:
                    self._close(unit)
                unit.post_forward_shard = None
            self._coordinator.serve_until_done(_rank_sets((*self._units(), *earlier)), None)
        except BaseException:
            self.abandon()
            raise
        Backward.current = None
        free_spares()
        self._coordinator.deliver_gradients()
        parameters.refuse_gradients_of_originals()
        if self._asked_for and self._has_returned:
            raise UnsupportedError(
                f"the inputs of this backward include unsharded parameters of {self._asked_for}, "
                "whose gradients would not be averaged. Take parameters() before the forward"
            )

    def abandon(self) -> None:
        """After a failure, drops the gradients that have not reached the shards."""
        with self._coordinator.lock:
            if Backward.current is not self or self._is_abandoned:
                return
            self._is_abandoned = True
            try:
                free_spares()
                self._coordinator.abandon(backward=True)
                for unit in self._units():
                    unit.pending_grads.take()
                    unit.is_open = False
                    if not unit.depth:
                        unit.release()
            finally:
                Backward.current = None  # only now, so that other threads wait for the lock


def _plain(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.requires_grad or gradient.layout != torch.strided or gradient.is_conj():
        return gradient.detach().to_dense().resolve_conj()
    return gradient


def _is_backward_running() -> bool:
    return torch_private.is_backward_awaited(patches.other_stacks().values())


def clear_up_failure() -> None:
    """Reshards after a backward that has raised, if autograd's thread has yet to see to that."""
    backward = Backward.current
    if backward is not None and not torch_private.in_backward() and not _is_backward_running():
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
            return Backward.reaching(unit).receive(unit, gradients, is_last)

    return receive


class BackwardEntry:
    """Gathers a unit again when autograd reaches one of its calls, and prefetches the next."""

    def __init__(self, unit: Unit) -> None:
        self._unit = weakref.ref(unit)
        self._before = unit.before and weakref.ref(unit.before)

    def follows(self, before: Unit | None) -> None:
        self._before = before and weakref.ref(before)

    def open(self, unit: Unit) -> None:
        if unit.is_held and not unit.syncs_gradients and (unit.watch or not unit.slots):
            return  # a pipeline's backward, which needs nothing from the other ranks
        before = self._before() if self._before and unit is self._unit() else None
        with unit.coordinator.lock:
            Backward.reaching(unit).open(unit, before)

    def reach_output(self, _: Any) -> None:
        if (unit := self._unit()) is not None:
            self.open(unit)
