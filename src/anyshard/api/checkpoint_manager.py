"""`CheckpointManager`: the numbered checkpoints of one run, and its end on SIGTERM."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from anyshard.api.load import load
from anyshard.checkpoint import resume
from anyshard.checkpoint.loading.run import Loaded
from anyshard.checkpoint.pending_saves import SaveFuture, raise_unseen_failures, wait_for_saves
from anyshard.checkpoint.save import SaveRequest, save_later, save_now
from anyshard.comm.call import Call
from anyshard.comm.world import as_group, current_job
from anyshard.errors import CheckpointError, InvalidValueError, MissingFileError
from anyshard.formats import manifest
from anyshard.formats.run_folder import RunFolder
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
        self._resumed_from: int | None = None  # until the next save has committed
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
            self.close()
        except CheckpointError as failure:
            if not isinstance(error, Exception):
                raise
            error.add_note(str(failure))  # the block's own error may be the cause

    def close(self) -> None:
        """Waits for this process's saves, and gives the signals back. Not collective.

        It raises if an `async_save` has failed, and the program has not seen that. A signal that
        `should_stop` has not reported takes effect now.
        """
        try:
            wait_for_saves()
            raise_unseen_failures(self._owner)
        finally:
            self._stop_signals.close()

    def path_of(self, step: int) -> str:
        """Where a step's checkpoint is, for `load` or the command line."""
        if (number := as_int(step, "step")) < 0:
            raise InvalidValueError(f"a step cannot be negative: got {step}")
        return self._folder.path_of(number)

    def save(self, step: int, state: Any, *, max_buffer_bytes: int = DEFAULT_BUFFER_BYTES) -> None:
        """As `anyshard.save`, and then deletes the earlier steps beyond `keep`. Collective.

        The run now goes on from this step. Any steps after it, or after the one that the run was
        resumed from, count as abandoned.
        """
        save_now(state, self._request("save", step, max_buffer_bytes))

    def async_save(
        self, step: int, state: Any, *, max_buffer_bytes: int = DEFAULT_BUFFER_BYTES
    ) -> SaveFuture:
        """As `save`, in the way of `anyshard.async_save`. Collective."""
        return save_later(state, self._request("async_save", step, max_buffer_bytes))

    def _request(self, label: str, step: int, cap: int) -> SaveRequest:
        with (group := as_group(self._group)).refusing(label):
            place, number = self.path_of(step), as_int(step, "step")
        return SaveRequest(
            place,
            group,
            cap,
            self._progress,
            committing=partial(self._committing, number),
            then=partial(self._prune, number),
            owner=self._owner,
        )

    @contextmanager
    def _committing(self, step: int) -> Iterator[None]:
        with self._folder.abandoning(self._resumed_from, step):
            yield
        self._resumed_from = None

    def _prune(self, saved: int) -> None:
        try:
            self._folder.prune(saved, self.keep, self.keep_every)
        except CheckpointError as error:
            log.warning("step %d is saved, but older ones were not deleted: %s", saved, error)

    def delete(self, step: int) -> None:
        """Deletes a step's checkpoint, whole or damaged. Other files in its folder stay.

        Collective.
        """
        group = as_group(self._group)
        wait_for_saves()
        with group.refusing("delete"):
            place, number = self.path_of(step), as_int(step, "step")

        def body(call: Call) -> None:
            call.agree({"path": ascii(place)})
            listings = call.step(self._folder.numbers, list[int])
            if not any(number in numbers for numbers, _ in listings):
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
        """The step that `load` would try first, or None if none is whole. Not collective."""
        chosen, _ = resume.latest_of(resume.survey(self._folder, {}))
        return None if chosen is None else chosen.number

    def load(self, into: Any = None, step: int | None = None, **options: Any) -> Loaded | None:
        """Loads the step that the run goes on from, or else `step`. Collective.

        Without `step`, it falls back past damaged steps, and logs them. It returns None only if
        the run has no checkpoint, and raises if all that it has are damaged. `into` and `options`
        are those of `anyshard.load`.
        """
        group = as_group(self._group)
        wait_for_saves()

        def load_step(number: int) -> Loaded:
            with group.refusing("load"):
                # By its manifest, since other weights may have been put beside the checkpoint.
                place = os.path.join(self.path_of(number), manifest.NAME)
            return load(place, into, group=self._group, **{"progress": self._progress, **options})

        if step is not None:
            loaded = load_step(step)
            is_only_for_values = isinstance(into, dict) and not into
            if not is_only_for_values:
                self._resumed_from = as_int(step, "step")
            return loaded
        if (found := resume.load_latest(self._folder, group, load_step)) is None:
            return None
        self._resumed_from, loaded = found
        return loaded

    def should_stop(self) -> bool:
        """Whether any rank has had one of the signals. All get the same answer. Collective."""
        answers = as_group(self._group).run(
            "should_stop", lambda call: call.gather(self._stop_signals.has_come, bool)
        )
        if has_come := any(answer.value for answer in answers):
            self._stop_signals.note_heard()
        return has_come
