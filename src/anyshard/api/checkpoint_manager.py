"""`CheckpointManager`: the numbered checkpoints of one run, and its end on SIGTERM."""

from __future__ import annotations

import logging
import os
import re
import signal
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from anyshard.api.load import load
from anyshard.checkpoint.loading.run import Loaded
from anyshard.checkpoint.save import SaveFuture, SaveRequest, save_later, save_now, wait_for_saves
from anyshard.comm.call import Call
from anyshard.comm.world import as_group
from anyshard.errors import CheckpointError, InvalidValueError, MissingFileError, NewerFormatError
from anyshard.formats import manifest
from anyshard.formats.storage import Location, as_place, is_url, storage_of
from anyshard.formats.transactions.base import OWN_FILE
from anyshard.formats.transactions.folder import HIDDEN_SUFFIX, LOCK, clear_hidden
from anyshard.geometry.box import as_int
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES
from anyshard.progress import Progress, checked
from anyshard.runtime.terminations import StopSignals

log = logging.getLogger("anyshard")

_STEP = re.compile(rf"step-(\d+)|\.step-(\d+){re.escape(HIDDEN_SUFFIX)}", re.ASCII)


class CheckpointManager:
    """The checkpoints of a run, as `step-00000100` and so on in a folder or under a URL.

    Args:
        keep: how many to keep, or None for all. One is deleted only once a later one is safe.
        group: the ranks of the run, as for `save`.
        signals: those that ask the run to stop. Until `close`, they no longer end the process.
        progress: as for `save` and `load`.
    """

    def __init__(
        self,
        path: Location,
        keep: int | None = 3,
        *,
        group: Any = None,
        signals: Iterable[int] = (signal.SIGTERM,),
        progress: Progress = False,
    ) -> None:
        if keep is not None and as_int(keep, "keep") < 1:
            raise InvalidValueError(f"keep must be at least 1, or None for all: got {keep}")
        self.path, self.keep = as_place(path), keep
        self._group, self._progress = group, checked(progress)
        self._stop_signals = StopSignals(signals)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for this process's saves, and gives the signals back."""
        wait_for_saves()
        self._stop_signals.close()

    def path_of(self, step: int) -> str:
        """Where a step's checkpoint is, for `load` or the command line."""
        if (number := as_int(step, "step")) < 0:
            raise InvalidValueError(f"a step cannot be negative: got {step}")
        return os.path.join(self.path, f"step-{number:08d}")

    def save(self, step: int, state: Any, *, max_buffer_bytes: int = DEFAULT_BUFFER_BYTES) -> None:
        """As `anyshard.save`, and then deletes the earlier steps beyond `keep`. Collective."""
        save_now(state, self._request("save", step, max_buffer_bytes))

    def async_save(
        self, step: int, state: Any, *, max_buffer_bytes: int = DEFAULT_BUFFER_BYTES
    ) -> SaveFuture:
        """As `save`, in the way of `anyshard.async_save`. Collective."""
        return save_later(state, self._request("async_save", step, max_buffer_bytes))

    def _request(self, label: str, step: int, cap: int) -> SaveRequest:
        with (group := as_group(self._group)).refusing(label):
            place, number = self.path_of(step), as_int(step, "step")
        return SaveRequest(place, group, cap, self._progress, lambda: self._prune(number))

    def steps(self) -> list[int]:
        """The steps whose checkpoints are whole, in ascending order. Not collective."""
        return [step for step in self._begun() if self._is_whole(step)]

    def load(self, into: Any = None, step: int | None = None, **options: Any) -> Loaded | None:
        """Loads the latest whole checkpoint, or that of `step`. None if there is none. Collective.

        `into` and `options` are those of `anyshard.load`.
        """
        group = as_group(self._group)
        wait_for_saves()
        chosen = group.run("load", self._latest) if step is None else step
        if step is None and chosen < 0:
            return None
        with group.refusing("load"):
            place = self.path_of(chosen)
        return load(place, into, group=self._group, **{"progress": self._progress, **options})

    def should_stop(self) -> bool:
        """Whether any rank has had one of the signals. All get the same answer. Collective."""
        answers = as_group(self._group).run(
            "should_stop", lambda call: call.gather(self._stop_signals.has_come, bool)
        )
        return any(answer.value for answer in answers)

    def _begun(self) -> list[int]:
        """The steps that have a folder, whole or not."""
        found = map(_STEP.fullmatch, storage_of(self.path).names(self.path))
        return sorted({int(match[1] or match[2]) for match in found if match})

    def _latest(self, call: Call) -> int:
        """On any host, or -1. Of the ranks that list the same steps, the first looks at them."""
        listings = call.step(self._begun, list[int])
        own: list[int] = next((steps for steps, ranks in listings if ranks[0] == call.rank), [])
        answers = call.step(lambda: next(filter(self._is_whole, reversed(own)), -1), int)
        return int(max(answer.value for answer in answers))

    def _is_whole(self, step: int) -> bool:
        """It raises if it can't tell, as when a store is out of reach."""
        place = self.path_of(step)
        try:
            listed, found = manifest.read_sizes(place), storage_of(place).sizes(place)
        except MissingFileError:
            return False
        except CheckpointError as error:
            if error.errno is not None or isinstance(error, NewerFormatError):
                raise
            log.warning("step %d is passed over: %s", step, error)
            return False
        if wrong := [name for name, size in listed.items() if found.get(name) != size]:
            log.warning("step %d is passed over: %s/%s is missing or cut", step, place, wrong[0])
        return not wrong

    def _prune(self, saved: int) -> None:
        """Later steps, from before a roll-back, neither count nor go."""
        try:
            room = float("inf") if self.keep is None else self.keep - 1
            for step in reversed([step for step in self._begun() if step < saved]):
                place = self.path_of(step)
                if room <= 0 or not storage_of(place).exists(os.path.join(place, manifest.NAME)):
                    _delete(place)
                elif self.keep is None:  # that save has cleared up what came before it
                    break
                elif self._is_whole(step):
                    room -= 1
        except CheckpointError as error:
            log.warning("step %d is saved, but older ones were not deleted: %s", saved, error)


def _delete(place: str) -> None:
    """Deletes a checkpoint, the manifest first, and the remains of saves. Other files stay."""
    storage, listing = storage_of(place), os.path.join(place, manifest.NAME)
    if os.path.islink(place):  # to another run's
        return storage.remove([place])
    storage.remove([listing])
    if storage.exists(listing):
        raise CheckpointError(f"cannot delete {listing}")
    own = (name for name in storage.names(place) if OWN_FILE.fullmatch(name) or name == LOCK)
    storage.remove(os.path.join(place, name) for name in own)
    if not is_url(place):
        parent, name = os.path.split(place)
        clear_hidden(os.path.join(parent, f".{name}{HIDDEN_SUFFIX}"))
        with suppress(OSError):
            os.rmdir(place)
