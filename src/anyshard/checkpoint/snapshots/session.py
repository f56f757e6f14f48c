"""`Session`: a group that has found its hosts and their snapshots, and takes further ones.

A slot is written again only when a later snapshot is whole on all its hosts, so a kill at any
instant leaves one. After any failure the ranks drop their session, and begin a new one.
"""

from __future__ import annotations

import logging
import os
import time
from concurrent import futures
from functools import partial
from typing import Any, NamedTuple

import torch

from anyshard.checkpoint.contents import PlainValues, StateToSave
from anyshard.checkpoint.snapshots import catalog, sealing
from anyshard.checkpoint.snapshots.capture import Copier
from anyshard.checkpoint.snapshots.catalog import Catalog, FoundSnapshot, SnapshotId
from anyshard.checkpoint.snapshots.hosts import Hosts
from anyshard.checkpoint.snapshots.plan import SnapshotPlan, signature_of
from anyshard.checkpoint.snapshots.reading import restore_copies
from anyshard.checkpoint.snapshots.slots import Slot, new_spares
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.errors import AnyshardError, CheckpointError, InvalidValueError
from anyshard.formats.snapshots.identity import Rollback, RunIdentity
from anyshard.formats.snapshots.local_folder import LocalFolder, manifest_name, seal_name
from anyshard.formats.storage import Location, as_place, is_url
from anyshard.geometry.box import as_int
from anyshard.move.checksums import host_checksum
from anyshard.move.host_staging import HostBuffer
from anyshard.runtime.threads import in_thread

log = logging.getLogger("anyshard")


class SnapshotOptions(NamedTuple):
    path: str  # of the run
    local: str
    copies: int
    keep: int


def checked_options(path: str, local: Location, copies: int, keep: int) -> SnapshotOptions:
    if is_url(folder := as_place(local)):
        raise InvalidValueError(f"local is a folder on each host, such as /dev/shm, not {folder}")
    if as_int(copies, "copies") < 1:
        raise InvalidValueError(f"copies must be at least 1: got {copies}")
    if as_int(keep, "keep_snapshots") < 2:
        raise InvalidValueError(
            f"keep_snapshots must be at least 2, so that one is whole during the next: got {keep}"
        )
    return SnapshotOptions(path, folder, int(copies), int(keep))


class _InFlight(NamedTuple):
    outcome: futures.Future[Any]
    snapshot: SnapshotId | None  # None while lost copies of an older one are being replaced


class Session:
    """Making one is collective."""

    def __init__(
        self, call: Call, group: Group, options: SnapshotOptions, identity: RunIdentity
    ) -> None:
        self.options, self.rollbacks = options, list(identity.rollbacks)
        folder = LocalFolder.of_run(options.local, options.path, identity.token)
        self.hosts = Hosts(call, folder, options.path)
        self.token = call.new_token()
        self.background = group.named(f"snapshots {self.token}")
        self.catalog = catalog.survey(call, self.hosts, self.rollbacks)
        # The whole snapshots that the run goes on from, the oldest first.
        self.whole = [each.id for each in reversed(self.catalog.snapshots) if not each.fault]
        # The clock puts new snapshots after those of hosts that are away for now.
        now = call.gather(time.time_ns() if call.index == 0 else 0, int)[0].value
        known = [each.id.serial for each in self.catalog.snapshots]
        known += [each.serial for each in self.rollbacks]
        self.next_serial: int = max(now, max(known, default=0) + 1)
        self.plan: SnapshotPlan | None = None
        self._slots: dict[str, Slot] = {}
        self._spares: dict[Any, torch.Tensor] = {}
        self._in_flight: _InFlight | None = None
        self._copier = Copier()
        self._last_taken: tuple[Slot, PlainValues, PlainValues] | None = None  # as this rank had it

    def survey(self, call: Call) -> Catalog:
        """Looks at the hosts' folders again. Collective."""
        self.catalog = catalog.survey(call, self.hosts, self.rollbacks)
        found = {each.id for each in self.catalog.snapshots if not each.fault}
        if not found.issuperset(self.whole):
            self.whole, self.plan = [each for each in self.whole if each in found], None
        return self.catalog

    def has_steps_after(self, step: int) -> bool:
        known = (*self.whole, *(each.id for each in self.catalog.snapshots))
        return any(each.step > step for each in known)

    def roll_back(self, rollback: Rollback, spared_step: int | None = None) -> None:
        """Forgets the snapshots that it abandons. Later ones will take their slots.

        One of `spared_step` keeps its slot until its turn comes.
        """
        self.rollbacks.append(rollback)
        self.whole = [
            each
            for each in self.whole
            if each.step == spared_step or not rollback.abandons(each.serial, each.step)
        ]

    def plan_for(self, call: Call, walked: StateToSave) -> None:
        """Collective. The snapshots of the last plan stay until later ones take their place."""
        self.plan, self._slots, self._spares, self._last_taken = None, {}, {}, None
        plan = SnapshotPlan(call, walked, self.hosts, self.options.copies, self.options.keep)
        with call.attempt():
            self._spares = new_spares(plan)
        self.plan = plan

    def take(self, call: Call, step: int, walked: StateToSave, shared: PlainValues) -> None:
        """Copies the state, and leaves the rest to a thread. Collective, after a vote."""
        plan, folder = self.plan, self.hosts.folder
        assert plan is not None and self._in_flight is None
        shards = plan.shards_of(call, walked)
        self.whole = self.whole[1 - self.options.keep :]
        slot = self._free_slot(call, plan)
        snapshot = SnapshotId(self.next_serial, step, slot.name)
        self.next_serial += 1
        try:
            if self.hosts.is_leader:
                folder.remove(manifest_name(slot.name))
            for file in plan.placement.kept:
                folder.remove(seal_name(slot.name, file))
            views = plan.views(shards, walked.own.shards)
            downloads = self._copier.capture(walked, plan.boxes, views, slot)
        except Exception as error:  # the other ranks are on their way to the background's vote
            failure = error
            self._start(lambda call: call.gather(None, error=failure), snapshot)
            return
        own = walked.own_values()
        self._last_taken = slot, walked.shared_values(), own
        captured = sealing.Captured(step, snapshot.serial, plan, slot, shared, own, downloads)
        self._start(partial(sealing.complete, hosts=self.hosts, snapshot=captured), snapshot)

    def has_taken(self, walked: StateToSave) -> bool:
        """Whether this rank's state is, bit for bit, that of its last snapshot. Not collective."""
        if (plan := self.plan) is None or self._last_taken is None or plan.has_partial_values:
            return False
        slot, *values = self._last_taken
        if plan.signature != signature_of(walked):
            return False
        if values != [walked.shared_values(), walked.own_values()]:
            return False
        views, staging = plan.views(walked.local.shards, walked.own.shards), HostBuffer()
        return all(
            host_checksum(view.detach(), staging) == host_checksum(slot.view(box), staging)
            for box, view in zip(plan.boxes, views, strict=True)
        )

    def _free_slot(self, call: Call, plan: SnapshotPlan) -> Slot:
        """A slot that holds none of `whole`. It takes votes only until each has been used once."""
        busy, folder = {each.slot for each in self.whole}, self.hosts.folder
        names = (f"{plan.token}-{number}" for number in range(self.options.keep))
        name = next(name for name in names if name not in busy)
        if name not in self._slots:
            stay = busy.union(self._slots)
            call.step(lambda: folder.remove_slots(but=stay) if self.hosts.is_leader else None)
            with call.attempt():
                slot = Slot(folder, name, plan, self._spares)
            self._slots[name] = slot
        return self._slots[name]

    def restore_copies(self, found: FoundSnapshot) -> None:
        """Starts to replace the lost copies of a snapshot that has been loaded. Collective."""
        hosts, copies = self.hosts, self.options.copies
        if any(hosts.further(have_it, copies) for have_it in found.file_hosts.values()):
            self._start(partial(restore_copies, hosts=hosts, found=found, copies=copies), None)

    def _start(self, body: Any, snapshot: SnapshotId | None) -> None:
        outcome = in_thread(partial(self.background.run, "snapshot", body), "snapshot")
        self._in_flight = _InFlight(outcome, snapshot)

    def wait(self, seconds: float | None = None) -> Exception | None:
        """Waits for what is in flight, which has deadlines of its own. Returns its failure."""
        if self._in_flight is None:
            return None
        outcome, snapshot = self._in_flight
        if not futures.wait([outcome], seconds).done:
            return None
        self._in_flight, error = None, outcome.exception()
        if snapshot is None:
            if error is not None:
                log.warning("the loaded snapshot's lost copies were not replaced: %s", error)
        elif error is not None:
            return _as_failure(error, snapshot.step)
        elif outcome.result():
            self.whole.append(snapshot)
        else:
            self._copier.may_overlap = False
            log.warning(
                "the snapshot of step %d is dropped: the program wrote to a parameter outside an "
                "optimizer's step while it was being copied. From now on the copy comes before "
                "the next forward",
                snapshot.step,
            )
        return None

    @property
    def is_busy(self) -> bool:
        return self._in_flight is not None

    def warn_of_few_hosts(self) -> None:
        count, copies = len(self.hosts.ranks), self.options.copies
        if count < copies and self.hosts.rank == self.hosts.ranks[0][0]:
            survives = f"the loss of {count - 1} of them" if count > 1 else "only their processes"
            local = os.path.dirname(self.hosts.folder.path)
            hosts = f"{count} hosts" if count > 1 else f"one host (they share {local})"
            log.warning("the ranks are on %s, so snapshots survive %s", hosts, survives)

    def close(self) -> None:
        self.hosts.close()
        if not self.is_busy:
            self.plan, self._slots, self._spares, self._last_taken = None, {}, {}, None
            self.background.close()


def _as_failure(error: BaseException, step: int) -> Exception:
    headline = f"the snapshot of step {step} has failed"
    if isinstance(error, AnyshardError):
        error.args = (f"{headline}: {error.args[0]}", *error.args[1:])
        return error
    failure = CheckpointError(f"{headline}: {error!r}")
    failure.__cause__ = error
    return failure
