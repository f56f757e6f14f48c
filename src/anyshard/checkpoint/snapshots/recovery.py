"""`Recovery`: one load's way through a run's snapshots, past those that turn out to be damaged."""

from __future__ import annotations

import logging
from collections.abc import Callable

from anyshard.checkpoint import resume
from anyshard.checkpoint.loading.run import Loaded
from anyshard.checkpoint.snapshots.catalog import FoundSnapshot
from anyshard.checkpoint.snapshots.reading import SnapshotReader
from anyshard.checkpoint.snapshots.session import Session
from anyshard.checkpoint.source import Opener
from anyshard.comm.job import Group
from anyshard.errors import CheckpointError, MissingFileError, first_few, list_problems

log = logging.getLogger("anyshard")


class Recovery:
    """Its methods are collective.

    Args:
        session: with a fresh catalog, or None if the run has never had a snapshot.
        load: fills the caller's state from what an `Opener` opens.
    """

    def __init__(
        self, session: Session | None, group: Group, load: Callable[[Opener], Loaded]
    ) -> None:
        self._session, self._group, self._load = session, group, load
        self._untried = list(session.catalog.snapshots) if session else []
        self._maybe_written: set[str] = set()  # the keys of the snapshots that failed halfway
        self._loaded: FoundSnapshot | None = None
        self._faults: list[str] = []  # of the snapshots that have been passed over
        for fault in session.catalog.unreadable if session else ():
            self._pass_over(f"a snapshot is passed over: {fault}")

    def load_from(self, lowest: int) -> Loaded | None:
        """Loads the newest sound snapshot of step `lowest` or later, if there is one."""
        return self._load_newest(lambda step: step >= lowest)

    def load_step(self, number: int, load_checkpoint: Callable[[int], Loaded]) -> Loaded:
        """Loads one step: its snapshot, or else its checkpoint."""
        if (loaded := self._load_newest(lambda step: step == number)) is not None:
            return loaded
        try:
            return load_checkpoint(number)
        except MissingFileError as error:
            if self._session is not None:
                steps = self._session.catalog.whole_steps()
                notes = self._faults or [
                    f"there are snapshots of {steps}; keep_snapshots= keeps more"
                ]
                error.args = (list_problems(f"{error}. Nor does a snapshot have it:", notes),)
            raise

    def refuse_fresh_start(self) -> None:
        """For a run with no checkpoint: raises if it has snapshots, and none could be loaded."""
        if self._faults:
            headline = (
                "the run has no checkpoint, and none of its snapshots can be loaded. Bring back "
                "its hosts, or to start afresh run `anyshard snapshots --clear` on each host, or "
                "use another path:"
            )
            raise CheckpointError(list_problems(headline, self._faults))

    def _load_newest(self, accepts: Callable[[int], bool]) -> Loaded | None:
        for found in [each for each in self._untried if accepts(each.id.step)]:
            self._untried.remove(found)
            if found.fault:
                self._pass_over(
                    f"the snapshot of step {found.id.step} is passed over: {found.fault}"
                )
            elif (loaded := self._try(found)) is not None:
                loaded.step, loaded.source, self._loaded = found.id.step, "snapshot", found
                return loaded
        return None

    def _try(self, found: FoundSnapshot) -> Loaded | None:
        session = self._session
        assert session is not None
        with SnapshotReader(session.hosts, found) as reader:
            try:
                loaded = self._load(reader.open)
            except CheckpointError as error:
                if not resume.on_all_ranks(self._group, resume.is_damage(error)):
                    raise
                self._maybe_written.update(reader.keys)
                session.whole = [each for each in session.whole if each != found.id]
                self._pass_over(f"{reader.location} is passed over: {error}")
                return None
        for damage in found.damage if self._group.index == 0 else ():
            log.warning("%s: %s. Another copy was sound", reader.location, damage)
        return loaded

    def _pass_over(self, fault: str) -> None:
        self._faults.append(fault)
        log.error("%s", fault)

    def finish(self, loaded: Loaded, is_resuming: bool) -> None:
        """Refuses a mix of two steps, and starts to replace the copies that were lost."""
        if mixed := [repr(key) for key in loaded.missing if key in self._maybe_written]:
            raise CheckpointError(
                f"a damaged snapshot may have filled {first_few(mixed, 8)}, which step "
                f"{loaded.step} lacks. Make the state anew, and load that step with step="
            )
        if self._session is not None and self._loaded is not None and is_resuming:
            self._session.restore_copies(self._loaded)
