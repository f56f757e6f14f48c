"""`CheckpointManager`: the checkpoints and snapshots of one run, and its end on SIGTERM."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from anyshard.api.load import load, load_through
from anyshard.checkpoint import resume
from anyshard.checkpoint.loading.run import Loaded
from anyshard.checkpoint.pending_saves import SaveFuture, raise_unseen_failures, wait_for_saves
from anyshard.checkpoint.save import SaveRequest, save_later, save_now
from anyshard.checkpoint.snapshots.recovery import Recovery
from anyshard.checkpoint.snapshots.series import SnapshotSeries
from anyshard.checkpoint.snapshots.session import checked_options
from anyshard.comm.call import Call
from anyshard.comm.world import as_group, current_job
from anyshard.errors import CheckpointError, InvalidValueError, MissingFileError
from anyshard.formats import manifest
from anyshard.formats.run_folder import Resumed, RunFolder, step_number
from anyshard.formats.snapshots import identity
from anyshard.formats.snapshots.identity import Rollback
from anyshard.formats.snapshots.local_folder import DEFAULT_LOCAL
from anyshard.formats.storage import Location, as_place
from anyshard.geometry.box import as_int
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES
from anyshard.progress import Progress, checked
from anyshard.runtime.terminations import StopSignals

log = logging.getLogger("anyshard")


class CheckpointManager:
    """The checkpoints of a run, as `step-00000100` and so on in a folder or under a URL.

    Args:
        keep: how many to keep, or None for all. One is deleted only once a later one is safe.
        keep_every: steps that are multiples of this are kept for good, besides the last `keep`.
        local: the folder for snapshots on each host. The default is in memory. Ranks that see
            different folders count as different hosts.
        copies: on how many hosts each part of a snapshot lies. One less may be lost at a time.
        keep_snapshots: how many snapshots a host has room for, with the one being written.
        group: the ranks of the run, as for `save`.
        signals: those that ask the run to stop. Until `close`, they no longer end the process.
        progress: as for `save` and `load`.
    """

    def __init__(
        self,
        path: Location,
        keep: int | None = 3,
        *,
        keep_every: int | None = None,
        local: Location = DEFAULT_LOCAL,
        copies: int = 2,
        keep_snapshots: int = 2,
        group: Any = None,
        signals: Iterable[int] = (signal.SIGTERM,),
        progress: Progress = False,
    ) -> None:
        if keep is not None and as_int(keep, "keep") < 1:
            raise InvalidValueError(f"keep must be at least 1, or None for all: got {keep}")
        if keep_every is not None and as_int(keep_every, "keep_every") < 1:
            raise InvalidValueError(f"keep_every must be at least 1, or None: got {keep_every}")
        self.path, self.keep, self.keep_every = as_place(path), keep, keep_every
        self._folder = RunFolder(self.path)
        self._snapshots = SnapshotSeries(checked_options(self.path, local, copies, keep_snapshots))
        self._resumed_from: Resumed | None = None  # until the next save has committed
        self._owner = object()  # of this manager's saves, which must not keep it alive
        self._group, self._progress = group, checked(progress)
        if dist.is_initialized():
            current_job()  # from now on, this rank can tell the others of a save that it skips
        self._stop_signals = StopSignals(signals)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Exception) and self._stop_signals.is_unheard():
            log.error("the run has failed, and a signal will now end it", exc_info=error)
        try:
            self._close(has_failed=_is_failure(error))
        except CheckpointError as failure:
            if not isinstance(error, Exception):
                raise
            error.add_note(str(failure))  # the block's own error may be the cause

    def close(self) -> None:
        """Waits for this process's saves, removes the snapshots, and gives the signals back.

        It is collective only if the manager has taken a snapshot. Snapshots stay for a restart if
        any rank has died, closes during an exception, or has had a signal and not saved since.

        It raises if an `async_save` or a snapshot has failed, and the program has not seen that. A
        signal that `should_stop` has not reported takes effect now.
        """
        self._close(has_failed=_is_failure(sys.exception()))

    def _close(self, has_failed: bool) -> None:
        try:
            wait_for_saves()
            raise_unseen_failures(self._owner)
        except BaseException:
            has_failed = True
            raise
        finally:
            try:
                # An `atexit` handler can't tell whether the program has ended well.
                is_at_exit = not threading.main_thread().is_alive()
                self._snapshots.close(has_failed, self._stop_signals.has_come or is_at_exit)
            finally:
                self._stop_signals.close()

    def path_of(self, step: int) -> str:
        """Where a step's checkpoint is, for `load` or the command line."""
        return self._folder.path_of(step_number(step))

    def snapshot(self, step: int, state: Any) -> None:
        """Copies what `save` would store into `local`, and returns once the state may change.

        Copies go to other hosts in the background. If that fails, the next `snapshot`, `snapshots`
        or `close` raises. As after a save, the run now goes on from this step. Collective.
        """
        self._snapshots.take(as_group(self._group), step, state)

    def snapshots(self) -> list[int]:
        """Waits for the snapshot in flight. The steps of the whole ones, ascending. Collective."""
        session = self._snapshots.surveyed(as_group(self._group), "snapshots")
        return [] if session is None else session.catalog.whole_steps()

    def save(self, step: int, state: Any, *, max_buffer_bytes: int = DEFAULT_BUFFER_BYTES) -> None:
        """As `anyshard.save`, and then deletes the earlier steps beyond `keep`. Collective.

        The run now goes on from this step. Any steps after it, or after the one that the run was
        resumed from, count as abandoned.
        """
        save_now(state, self._request("save", step, state, max_buffer_bytes))
        self._snapshots.note_save(step_number(step))

    def async_save(
        self, step: int, state: Any, *, max_buffer_bytes: int = DEFAULT_BUFFER_BYTES
    ) -> SaveFuture:
        """As `save`, in the way of `anyshard.async_save`. Collective."""
        future = save_later(state, self._request("async_save", step, state, max_buffer_bytes))
        self._snapshots.note_save(step_number(step), future)
        return future

    def _request(self, label: str, step: int, state: Any, cap: int) -> SaveRequest:
        with (group := as_group(self._group)).refusing(label):
            place, number = self.path_of(step), as_int(step, "step")
        self._snapshots.compare_before_save(group, number, state)
        return SaveRequest(
            place,
            group,
            cap,
            self._progress,
            committing=partial(self._committing, number, self._snapshots.rollback_for(number)),
            then=partial(self._prune, number),
            owner=self._owner,
        )

    @contextmanager
    def _committing(self, step: int, rollback: Rollback | None) -> Iterator[None]:
        with self._folder.abandoning(self._resumed_from, step):
            if rollback is not None:
                identity.write_rollback(self.path, rollback)
            yield
        self._resumed_from = None

    def _prune(self, saved: int) -> None:
        try:
            self._folder.prune(saved, self.keep, self.keep_every)
        except CheckpointError as error:
            log.warning("step %d is saved, but older ones were not deleted: %s", saved, error)

    def delete(self, step: int) -> None:
        """Deletes a step's checkpoint and snapshot, whole or damaged. Collective.

        Other files in its folder stay.
        """
        group = as_group(self._group)
        wait_for_saves()
        with group.refusing("delete"):
            place, number = self.path_of(step), as_int(step, "step")
        had_snapshot = self._snapshots.delete(group, number)

        def body(call: Call) -> None:
            call.agree({"path": ascii(place)})
            listings = call.step(self._folder.numbers, list[int])
            if not had_snapshot and not any(number in numbers for numbers, _ in listings):
                call.gather(None, error=MissingFileError(f"there is no checkpoint at {place}"))
            deleters = [ranks[0] for numbers, ranks in listings if number in numbers]
            call.step(lambda: self._folder.delete(number) if call.rank in deleters else None)

        group.run("delete", body)

    def steps(self) -> list[int]:
        """The steps whose checkpoints are whole, abandoned or not, ascending. Not collective."""
        found = list(self._folder.newest_first())[::-1]
        for step in found:
            if step.fault:
                log.warning("step %d is passed over: %s", step.number, step.fault)
        return [step.number for step in found if not step.fault]

    def latest(self) -> int | None:
        """The checkpoint that `load` would try first, or None if none is whole. Not collective."""
        chosen, _ = resume.latest_of(resume.survey(self._folder, {}))
        return None if chosen is None else chosen.number

    def load(self, into: Any = None, step: int | None = None, **options: Any) -> Loaded | None:
        """Loads the step that the run goes on from, or else `step`. Collective.

        That is a snapshot or a checkpoint, whichever is later; the result's `step` and `source` say
        which. Without `step`, it falls back past damaged steps, and logs them. It returns None only
        if the run has neither kind, and raises if all that it has are damaged. `into` and `options`
        are those of `anyshard.load`.
        """
        group = as_group(self._group)
        wait_for_saves()
        options = {"progress": self._progress, **options}
        session = self._snapshots.surveyed(group, "load", is_forgiving=True)
        recovery = Recovery(
            session, group, partial(load_through, into=into, group=group, **options)
        )

        def load_checkpoint(number: int) -> Loaded:
            # By its manifest, since other weights may have been put beside the checkpoint.
            place = os.path.join(self.path_of(number), manifest.NAME)
            loaded = load(place, into, group=self._group, **options)
            loaded.step = number
            return loaded

        if step is None:
            loaded = resume.load_latest(self._folder, group, load_checkpoint, recovery.load_from)
        else:
            with group.refusing("load"):
                number = step_number(step)
            loaded = recovery.load_step(number, load_checkpoint)
        if loaded is None:
            recovery.refuse_fresh_start()
            return None
        assert loaded.step is not None
        is_only_for_values = isinstance(into, dict) and not into
        recovery.finish(loaded, is_resuming=not is_only_for_values)
        if step is None or not is_only_for_values:
            self._resumed_from = Resumed(loaded.step, loaded.source == "checkpoint")
            self._snapshots.note_load(self._resumed_from, is_chosen=step is not None)
        if group.index == 0:
            log.info("loaded the %s of step %d of %s", loaded.source, loaded.step, self.path)
        return loaded

    def should_stop(self) -> bool:
        """Whether any rank has had one of the signals. All get the same answer. Collective."""
        answers = as_group(self._group).run(
            "should_stop", lambda call: call.gather(self._stop_signals.has_come, bool)
        )
        if has_come := any(answer.value for answer in answers):
            self._stop_signals.note_heard()
        return has_come


def _is_failure(error: BaseException | None) -> bool:
    """Whether the exception ends the run before its time. `sys.exit(0)` doesn't."""
    return bool(error.code) if isinstance(error, SystemExit) else error is not None
