"""`RunFolder`: the numbered checkpoints of one run, and which of them the run goes on from.

A run that is rolled back leaves its later steps behind. Each of those gets a mark in its own
folder, so that it stays abandoned even if the step that replaced it is damaged or deleted. The
mark's name has the checksum of the step's manifest, so saving that step again ends the mark.
"""

from __future__ import annotations

import enum
import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from anyshard.errors import CheckpointError, InvalidValueError, MissingFileError, NewerFormatError
from anyshard.formats import manifest
from anyshard.formats.pytorch import DCP_METADATA
from anyshard.formats.storage import is_url, storage_of, write_whole
from anyshard.formats.transactions.base import OWN_FILE, WriteLocation
from anyshard.formats.transactions.folder import HIDDEN_SUFFIX, LOCK, clear_hidden
from anyshard.geometry.box import as_int

_STEP = re.compile(rf"step-(\d+)|\.step-(\d+){re.escape(HIDDEN_SUFFIX)}", re.ASCII)
_MARK = "anyshard-abandoned-"
_MARK_TEXT = b"The run was rolled back past this step. Delete this file to undo that.\n"
_DELETION_TOKEN = "0" * 16


class Condition(enum.Enum):
    """What a step's folder holds, as far as its listing and its manifest tell."""

    WHOLE = enum.auto()
    DAMAGED = enum.auto()  # the manifest is corrupt, or a file that it lists is missing or cut
    NO_MANIFEST = enum.auto()  # the save had finished, and the manifest has since been lost
    UNFINISHED = enum.auto()  # nothing, or a save or a deletion that has not ended


class Step(NamedTuple):
    """One step, as it was found."""

    number: int
    condition: Condition
    checksum: str = ""  # of the manifest, which differs for each save
    is_abandoned: bool = False
    fault: str = ""


class Resumed(NamedTuple):
    """What a run has loaded. A snapshot may have the number of an abandoned checkpoint."""

    step: int
    is_checkpoint: bool


def step_number(step: int) -> int:
    if (number := as_int(step, "step")) < 0:
        raise InvalidValueError(f"a step cannot be negative: got {step}")
    return number


class RunFolder:
    """A folder or URL with `step-00000100` and so on in it. Nothing here is collective.

    Other processes may save and delete steps at any time.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    def path_of(self, number: int) -> str:
        return os.path.join(self.path, f"step-{number:08d}")

    def numbers(self) -> list[int]:
        """The steps that have a folder, whole or not, in ascending order."""
        found = map(_STEP.fullmatch, storage_of(self.path).names(self.path))
        return sorted({int(match[1] or match[2]) for match in found if match})

    def newest_first(self) -> Iterator[Step]:
        """The steps that are checkpoints or once were, from the highest number down."""
        steps = map(self.examine, reversed(self.numbers()))
        return (step for step in steps if step.condition is not Condition.UNFINISHED)

    def examine(self, number: int) -> Step:
        """Looks at one step. It raises if it can't tell, as when a store is out of reach."""
        step, earlier = self._examine_once(number), None
        # A step that is saved or deleted between two reads seems damaged, but not twice alike.
        while step.fault and step != earlier:
            step, earlier = self._examine_once(number), step
        return step

    def _examine_once(self, number: int) -> Step:
        place = self.path_of(number)
        try:
            listed, checksum = manifest.read_listing(place)
        except MissingFileError:
            names = storage_of(place).names(place)
            own = [name for name in names if OWN_FILE.fullmatch(name)]
            if not own or any(name.endswith(".partial") for name in own):
                return Step(number, Condition.UNFINISHED)
            fault = f"{os.path.join(place, manifest.NAME)} is missing"
            return Step(number, Condition.NO_MANIFEST, fault=fault)
        except CheckpointError as error:
            if error.errno == errno.ENOTDIR:  # somebody's file, with the name of a step
                return Step(number, Condition.UNFINISHED)
            if error.errno is not None or isinstance(error, NewerFormatError):
                raise
            return Step(number, Condition.DAMAGED, fault=str(error))
        found, mark = storage_of(place).sizes(place), _mark_of(place, checksum)
        is_abandoned = (
            os.path.exists(mark) if os.path.islink(place) else os.path.basename(mark) in found
        )
        for name, size in listed.items():
            if found.get(name) != size:
                fault = f"{os.path.join(place, name)} is missing or cut"
                return Step(number, Condition.DAMAGED, checksum, is_abandoned, fault)
        return Step(number, Condition.WHOLE, checksum, is_abandoned)

    @contextmanager
    def abandoning(
        self, resumed: Resumed | None, step: int, is_checkpoint: bool = True
    ) -> Iterator[None]:
        """For the commit of `step`: marks the steps that the run has left as abandoned.

        Those are the other steps beyond `step` or `resumed`. The marks come first, and from the
        lowest step up. So after a kill at any moment, the run resumes from where it was, or from
        the step that it was rolled back to. Without `is_checkpoint`, `step` is a snapshot's.
        """
        after, marks = step if resumed is None else min(step, resumed.step), []
        # The checkpoints that the run goes on from. Each counts again if it was abandoned.
        current = {step} if is_checkpoint else set()
        if resumed is not None and resumed.is_checkpoint and resumed.step <= step:
            current.add(resumed.step)
        try:
            for number in self.numbers():
                if number <= after or number in current:
                    continue
                if (found := self.examine(number)).checksum and not found.is_abandoned:
                    marks.append(_mark_of(self.path_of(number), found.checksum))
                    write_whole(marks[-1], _MARK_TEXT)
            yield
        except Exception:
            storage_of(self.path).remove(reversed(marks))
            raise
        for number in current:
            with suppress(CheckpointError):  # the new step is safe, and comes first in any case
                storage_of(self.path).remove(_marks_of(self.path_of(number)))

    def misplaced(self) -> list[str]:
        """The checkpoints here that look like the run's, but that no step's path leads to."""
        storage = storage_of(self.path)
        names = storage.names(self.path)
        found = [self.path] if manifest.NAME in names else []
        for name in sorted(names):
            if (match := _STEP.fullmatch(name)) is None or match[1] is None:
                continue
            place = os.path.join(self.path, name)
            if storage.kind(place) == "folder":
                within = storage.names(place)
                is_misnamed = manifest.NAME in within and place != self.path_of(int(match[1]))
                if is_misnamed or DCP_METADATA in within:
                    found.append(place)
        return found

    def prune(self, saved: int, keep: int | None, keep_every: int | None) -> None:
        """Deletes the steps before `saved` that are not to be kept, and the remains of saves.

        Only whole steps that are not abandoned count towards `keep`. A step with no manifest is
        never deleted: somebody may have moved that file, or may want to put it back.
        """
        room = float("inf") if keep is None else keep - 1
        for number in reversed([number for number in self.numbers() if number < saved]):
            is_milestone = keep_every is not None and number % keep_every == 0
            if is_milestone and room <= 0:
                continue
            step = self.examine(number)
            if step.condition is Condition.NO_MANIFEST:
                continue
            if room <= 0 or step.condition is Condition.UNFINISHED:
                self.delete(number)
            elif keep is None:  # that save has cleared up what came before it
                break
            elif step.condition is Condition.WHOLE and not step.is_abandoned:
                room -= 1

    def delete(self, number: int) -> None:
        """Deletes a step's checkpoint, the manifest first, and the remains of its saves.

        Files that no save wrote stay.
        """
        place = self.path_of(number)
        storage, listing = storage_of(place), os.path.join(place, manifest.NAME)
        parent, name = os.path.split(place)
        if os.path.islink(place):  # to another run's step
            storage.remove([place, *_marks_of(place)])
            return
        if os.path.isfile(place):
            return
        # With a ticket, a deletion that is killed does not look like a manifest that was lost.
        ticket = WriteLocation(place, _DELETION_TOKEN).marker
        if storage.exists(listing):
            with suppress(CheckpointError):  # a full disk must not prevent a deletion
                write_whole(ticket, b"\n")
            storage.remove([listing])
            if storage.exists(listing):
                storage.remove([ticket])
                raise CheckpointError(f"cannot delete {listing}")
        own = [os.path.join(place, each) for each in storage.names(place) if _is_own(each)]
        storage.remove(file for file in own if not file.endswith(".partial"))
        storage.remove(file for file in own if file.endswith(".partial"))
        if not is_url(place):
            clear_hidden(os.path.join(parent, f".{name}{HIDDEN_SUFFIX}"))
            with suppress(OSError):
                os.rmdir(place)


def _is_own(name: str) -> bool:
    return bool(OWN_FILE.fullmatch(name)) or name == LOCK or name.startswith(_MARK)


def _mark_of(place: str, checksum: str) -> str:
    """The file that marks a step as abandoned. It lies beside a link to another run's step."""
    if os.path.islink(place):
        parent, name = os.path.split(place)
        return os.path.join(parent, f".{name}.{_MARK}{checksum}")
    return os.path.join(place, f"{_MARK}{checksum}")


def _marks_of(place: str) -> list[str]:
    """The marks that a step has, those of the saves that it has replaced included."""
    folder, start = os.path.split(_mark_of(place, checksum=""))
    names = storage_of(folder).names(folder)
    return [os.path.join(folder, name) for name in names if name.startswith(start)]
