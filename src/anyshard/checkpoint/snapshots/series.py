"""`SnapshotSeries`: the snapshots of one `CheckpointManager`, from the first to their removal."""

from __future__ import annotations

import logging
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from anyshard import patches
from anyshard.checkpoint.contents import PlainValues, StateToSave
from anyshard.checkpoint.resume import on_all_ranks
from anyshard.checkpoint.save import refuse_in_signal_handler
from anyshard.checkpoint.snapshots.plan import signature_of
from anyshard.checkpoint.snapshots.session import Session, SnapshotOptions
from anyshard.comm.call import Answer, Call
from anyshard.comm.job import Group
from anyshard.errors import AnyshardError, CheckpointError, PeerError
from anyshard.formats.run_folder import Resumed, RunFolder, step_number
from anyshard.formats.snapshots import identity
from anyshard.formats.snapshots.identity import Rollback, RunIdentity
from anyshard.runtime import collector
from anyshard.runtime.profiling import profiled

log = logging.getLogger("anyshard")

T = TypeVar("T")

_BEFORE_ALL_STEPS = -1
_SECONDS_AFTER_FAILURE = 10.0  # that a process which is ending gives the snapshot in flight

_open: weakref.WeakSet[SnapshotSeries] = weakref.WeakSet()


class SnapshotSeries:
    """It touches no file and sends nothing until the run has a snapshot."""

    def __init__(self, options: SnapshotOptions) -> None:
        self._options = options
        self._session: Session | None = None
        self._last_step: int | None = None  # that the program has loaded, saved or snapshotted
        self._resumed: Resumed | None = None  # by a load since the last save or snapshot
        self._has_gone_back = False  # whether that load was of a step that the program chose
        self._has_taken_one = False
        self._is_outdated = False  # whether the save that is beginning differs from its snapshot
        self._failure: Exception | None = None  # of the background, until the program has seen it
        self._last_save: tuple[int, Future[None] | None] | None = None

    # Finding the run's hosts.

    def _wait(self, seconds: float | None = None) -> None:
        if self._session is not None:
            self._failure = self._session.wait(seconds) or self._failure

    def _run(self, group: Group, label: str, body: Callable[[Call], T]) -> T:
        """Runs a call after the snapshot in flight. If that failed anywhere, all ranks raise."""
        self._wait()
        failure, self._failure = self._failure, None

        def checked_body(call: Call) -> T:
            if failure is not None:
                call.gather(None, error=failure)
            return body(call)

        try:
            return group.run(label, checked_body)
        except BaseException:
            self._skip_closing_vote()  # a rank that failed before the call still has its session
            self._drop_session()
            raise

    def _skip_closing_vote(self) -> None:
        """Tells the other ranks not to wait for this one in `close`, and to keep the snapshots."""
        if self._session is not None and self._has_taken_one and not self._session.is_busy:
            self._session.background.leave("close", PeerError("the run has failed"))

    def _drop_session(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None

    def _terms(self) -> dict[str, str]:
        path, _, copies, keep = self._options
        return {"path": ascii(path), "copies": str(copies), "keep_snapshots": str(keep)}

    def _start_session(self, call: Call, group: Group, may_create: bool) -> Session | None:
        """Collective. It is None if the run has never had a snapshot, unless `may_create`."""
        self._drop_session()
        path = self._options.path
        answers = call.step(lambda: identity.read(path), RunIdentity)
        token = next((known.token for known, _ in answers if known.token), "")
        if not token and not may_create:
            return None
        token = token or call.new_token()
        rollbacks = sorted({each for known, _ in answers for each in known.rollbacks})
        session = self._session = Session(call, group, self._options, RunIdentity(token, rollbacks))
        if may_create and any(not known.token for known, _ in answers):
            # The first rank goes first. The others then write only where `path` is not shared.
            call.step(lambda: None if call.index else identity.write_token(path, token))
            call.step(
                lambda: identity.write_token(path, token) if session.hosts.is_leader else None
            )
        _open.add(self)
        patches.AT_EXIT.install(_end_all)
        patches.AFTER_FORK.install(_open.clear)
        return session

    def surveyed(self, group: Group, label: str, is_forgiving: bool = False) -> Session | None:
        """The session, with a fresh catalog, or None if the run has no snapshots. Collective.

        With `is_forgiving`, a snapshot that has failed is logged rather than raised.
        """
        self._wait()
        if is_forgiving and self._failure is not None:
            log.error("%s", self._failure)
            self._failure = None
            self._drop_session()

        def body(call: Call) -> Session | None:
            tokens = call.agree(self._terms(), self._session and self._session.token, str | None)
            if self._session is None or len(tokens) > 1:
                return self._start_session(call, group, may_create=False)
            self._session.survey(call)
            return self._session

        return self._run(group, label, body)

    # Taking them.

    @profiled("snapshot")
    @collector.paused()
    def take(self, group: Group, step: int, state: Any) -> None:
        refuse_in_signal_handler(group, "snapshot")
        group.require_real_ranks("snapshot")
        with group.refusing("snapshot"):
            number = step_number(step)
            walked = StateToSave(state, group, is_checkpoint=True, may_wait=False)
            signature = signature_of(walked)

        def body(call: Call) -> None:
            session, own = self._session, walked.shared_values()
            is_planned = bool(session and session.plan and session.plan.signature == signature)
            answers = call.agree_on_large(
                {**self._terms(), "step": str(number)},
                (session and session.token, is_planned, own),
                tuple[str | None, bool, PlainValues],
            )
            if session is None or len({token for (token, _, _), _ in answers}) > 1:
                session = self._start_session(call, group, may_create=True)
                assert session is not None
            if not all(is_planned for (_, is_planned, _), _ in answers):
                session.plan_for(call, walked)
            assert session.plan is not None
            said = [Answer(values, ranks) for (_, _, values), ranks in answers]
            shared = walked.merge_values(call, said, session.plan.tensors)
            self._leave_later_steps(call, session, number)
            if not self._has_taken_one:
                session.warn_of_few_hosts()
            session.take(call, number, walked, shared)
            self._has_taken_one = True

        self._run(group, "snapshot", body)

    def _leave_later_steps(self, call: Call, session: Session, step: int) -> None:
        """If the run has gone back, marks what came after as abandoned, as a save does."""
        if (back_to := self._branch_point(step)) is not None:
            rollback = self._rollback_to(back_to)

            def mark() -> None:
                if rollback is not None:
                    identity.write_rollback(self._options.path, rollback)
                folder = RunFolder(self._options.path)
                with folder.abandoning(self._resumed, back_to, is_checkpoint=False):
                    pass

            call.step(lambda: None if call.index else mark())
            if rollback is not None:
                session.roll_back(rollback)
        self._last_step, self._resumed = step, None

    def _branch_point(self, step: int) -> int | None:
        """The last step that stays the run's when it stores `step`. None if it is just going on."""
        if self._last_step is None:
            return step
        if self._resumed is not None or step < self._last_step:
            return min(step, self._last_step)
        return None

    def _rollback_to(self, step: int) -> Rollback | None:
        """What the run's folder must record, if there may be snapshots after `step`."""
        if self._session is None:
            return Rollback(time.time_ns(), step)
        self._wait()
        if self._has_gone_back or self._session.has_steps_after(step):
            return Rollback(self._session.next_serial, step)
        return None

    def note_load(self, resumed: Resumed, is_chosen: bool) -> None:
        """The run goes on from there. `is_chosen` says that the program asked for that one."""
        self._last_step, self._resumed, self._has_gone_back = resumed.step, resumed, is_chosen

    def compare_before_save(self, group: Group, step: int, state: Any) -> None:
        """If the step has just had a snapshot, finds out whether the save's state is the same.

        The snapshot is quicker to load, so it stays unless the state has changed. Collective.
        """
        self._is_outdated = False
        if not (self._has_taken_one and self._resumed is None and self._last_step == step):
            return
        refuse_in_signal_handler(group, "save")
        self._wait()
        with group.refusing("save"):
            walked = StateToSave(state, group, is_checkpoint=True)
            is_same = self._session is not None and self._session.has_taken(walked)
        self._is_outdated = not on_all_ranks(group, is_same, "save")

    def rollback_for(self, step: int) -> Rollback | None:
        """What a save of `step` must record when it commits, so that no older snapshot wins."""
        # Snapshots that the program has neither loaded nor taken are of an earlier attempt.
        back_to = _BEFORE_ALL_STEPS if self._last_step is None else self._branch_point(step)
        if back_to is None:
            return self._rollback_to(step - 1) if self._is_outdated else None
        # A step that is loaded, changed and saved again must not lose to its old snapshot.
        return self._rollback_to(min(back_to, step - 1))

    def note_save(self, step: int, pending: Future[None] | None = None) -> None:
        """The run goes on from this checkpoint, which is safe once `pending` has succeeded."""
        if self._session is not None and (rollback := self.rollback_for(step)) is not None:
            # Until the checkpoint is safe, the snapshot that it replaces may be all there is.
            is_replacing = self._last_step == step
            spared = step if is_replacing and pending is not None else None
            self._session.roll_back(rollback, spared)
        self._last_step, self._resumed, self._last_save = step, None, (step, pending)

    def delete(self, group: Group, step: int) -> bool:
        """Removes the snapshots of a step, and says whether there were any. Collective."""
        if (session := self.surveyed(group, "delete")) is None:
            return False
        slots = {each.id.slot for each in session.catalog.snapshots if each.id.step == step}
        folder, self._last_save = session.hosts.folder, None  # which may be the one that goes

        def remove() -> None:
            if session.hosts.is_leader:
                folder.remove_slots(but=set(folder.slots()) - slots)

        if slots:
            session.plan = None  # whose slots may be mappings of the files that go
        group.step("delete", remove)
        return bool(slots) and self.surveyed(group, "delete") is not None

    # Ending.

    def close(self, has_failed: bool, may_resume: bool) -> None:
        """Removes the snapshots if every rank has come to the end of the run.

        Args:
            has_failed: whether an exception is ending this rank's part.
            may_resume: whether the run may be unfinished all the same, as after a stop signal.
        """
        if (session := self._session) is None:
            return
        self._wait(_SECONDS_AFTER_FAILURE if has_failed else None)
        failure, self._failure = self._failure, None
        try:
            if has_failed or failure is not None:
                self._skip_closing_vote()
            elif self._has_taken_one:
                is_done = self._is_covered(session) or not may_resume
                self._remove_if(session, _is_over_on_all_ranks(session.background, is_done))
            else:
                self._remove_if(session, self._is_covered(session))
        finally:
            self._drop_session()
        if isinstance(failure, PeerError) or (failure is not None and has_failed):
            log.error("%s", failure)
        elif failure is not None:
            raise CheckpointError(str(failure)) from failure

    def _is_covered(self, session: Session) -> bool:
        """Whether nothing would be lost with the snapshots."""
        if self._last_save is None:
            return not session.hosts.folder.slots()
        step, pending = self._last_save
        is_safe = pending is None or (pending.done() and Future.exception(pending) is None)
        return is_safe and all(each.step <= step for each in session.whole)

    def _remove_if(self, session: Session, is_due: bool) -> None:
        if is_due and session.hosts.is_leader:
            session.hosts.folder.remove_all()

    def end_at_exit(self) -> None:
        """For a manager that was never closed. Nothing tells whether `sys.exit` was a failure."""
        if (session := self._session) is None:
            return
        self._wait(_SECONDS_AFTER_FAILURE)
        if self._failure is not None:
            log.error("%s", self._failure)
        if hasattr(sys, "last_value") or session.is_busy:  # an exception has ended the program
            return
        self._remove_if(session, is_covered := self._is_covered(session))
        if self._has_taken_one and not is_covered and session.hosts.is_leader:
            log.warning(
                "%s is kept, since its CheckpointManager was not closed. If the run is over, "
                "remove it with `anyshard snapshots --clear`",
                session.hosts.folder.path,
            )


def _is_over_on_all_ranks(group: Group, is_over: bool) -> bool:
    """False too if a rank has failed or died."""
    with suppress(AnyshardError):
        return on_all_ranks(group, is_over, "close")
    return False


def _end_all() -> None:
    for series in list(_open):
        series.end_at_exit()
