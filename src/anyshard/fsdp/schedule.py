"""`Forward`: when a forward gathers and reshards each unit; and what `backward.py` shares with it.

Only memory and speed depend on the guesses made here. A unit that was resharded too early is
gathered again on demand, and the coordinator reconciles ranks that guessed differently.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from anyshard.comm.call import Ranks
from anyshard.comm.job import Job
from anyshard.errors import MismatchError
from anyshard.fsdp.dtensor_checks import DTensorChecks
from anyshard.fsdp.unit import KeptBy, Unit
from anyshard.fsdp.weak_link import NO_LINK, WeakLink
from anyshard.runtime import autograd_private
from anyshard.runtime.phase import Phase


class RunningPasses:
    """A job's forward and backward, while they run. A backward may run within a forward."""

    def __init__(self, job: Job) -> None:
        self.forward: Forward | None = None
        self.backward: Any = None  # a `Backward`
        self.last_forward_thread = threading.main_thread().ident
        self.failed_backwards: set[int] = set()  # autograd's numbers for the last one that failed


def passes_of(unit: Unit) -> RunningPasses:
    return unit.coordinator.job.component(RunningPasses)


class Prefetcher:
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


def rank_sets_of(units: Iterable[Unit]) -> list[Ranks]:
    """The sets of ranks of these units, in an order that all ranks share."""
    return sorted({unit.ranks for unit in units}, key=lambda ranks: (len(ranks), ranks))


def begin_pass(root: Unit, *kind: Hashable) -> None:
    """Tells the coordinator what the pass is like, so that it can replay an earlier one."""
    if len(root.ranks) > 1:
        replay_keys = hash(tuple(map(Unit.replay_key, root.tree())))
        root.coordinator.begin_pass(root, (*kind, replay_keys))


class Forward:
    """One forward pass. It lasts as long as the outermost call of a sharded module."""

    def __init__(self, root: Unit) -> None:
        self.root, self._passes = root, passes_of(root)
        self.first_node = autograd_private.next_node_number()
        self.kept: set[Unit] = set()  # gathered: for the backward, or else for the next forward
        self.last_ended: WeakLink[Unit] = NO_LINK
        self._last_begun: Unit | None = None
        self._units: dict[Unit, None] = {}  # a set that keeps its order
        self._prefetcher = Prefetcher()
        self._dtensor_checks: list[DTensorChecks] = []
        self._left_over: list[Unit] = []  # that the last forward has left gathered
        if (backward := self._passes.backward) is not None:
            backward.clear_up()  # not under the lock, which autograd's thread may need
        with root.coordinator.lock:
            if self._passes.backward is not None:  # another thread's, or one around this forward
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
            self.root.coordinator.count_restart(rank_sets_of(self._units))
        if self.root.has_left_units or self._left_over:
            self.root.has_left_units = False
            self._reshard_unless_all_reuse()
        begin_pass(self.root, "forward", torch.is_grad_enabled())
        if torch.is_grad_enabled():
            self._dtensor_checks = [unit.plan.dtensor_checks for unit in self._units]
            for checks in self._dtensor_checks:
                checks.start()

    def _reshard_unless_all_reuse(self) -> None:
        """Keeps only those of the last forward's buffers whose shards no rank has changed."""
        for ranks in rank_sets_of(self._units):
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
        rank_sets = rank_sets_of(self.root.tree())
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
