"""Finds the step that a run resumes from, and loads it, past steps that turn out to be damaged."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from anyshard import settings
from anyshard.checkpoint.loading.run import Loaded
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.errors import CheckpointError, NewerFormatError, first_few, list_problems
from anyshard.formats import manifest
from anyshard.formats.run_folder import Condition, RunFolder, Step

log = logging.getLogger("anyshard")

_DAMAGE_CODES = (None, errno.ENOENT, errno.EIO)  # unlike a lost link, or a lack of descriptors

_Save = tuple[int, str]  # a step's number and checksum


def load_latest(
    folder: RunFolder,
    group: Group,
    load: Callable[[int], Loaded],
    load_snapshot: Callable[[int], Loaded | None],
) -> Loaded | None:
    """Calls `load` with the latest step, and then with earlier ones while it finds damage.

    Before each, `load_snapshot` may load a snapshot of that step or a later one instead. The result
    is None if the run has no checkpoint at all. If it has some and none can be loaded, this raises.
    Collective.
    """
    faults: dict[_Save, str] = {}  # of the saves that have failed to load
    deadline = time.monotonic() + settings.timeout() / 2
    while True:
        chosen, damaged = group.run("load", partial(_choose, folder, faults))
        lowest = 0 if chosen is None or chosen.is_abandoned else chosen.number
        if (loaded := load_snapshot(lowest)) is not None:
            break
        if chosen is None:
            if not damaged:
                group.run("load", partial(_refuse_misplaced, folder))
                return None
            headline = (
                f"no step of {folder.path} can be resumed. Restore one, pass step=, or to start "
                "afresh delete them or use another folder:"
            )
            lines = [f"step {step.number}: {step.fault}" for step in damaged]
            raise CheckpointError(list_problems(headline, lines))
        try:
            loaded = load(chosen.number)
        except CheckpointError as error:
            # Another process may delete each step before it is read, and so without end.
            is_late = len(faults) > len(damaged) and time.monotonic() > deadline
            if not on_all_ranks(group, is_damage(error) and not is_late):
                raise
            faults[chosen.number, chosen.checksum] = str(error)
            continue
        if chosen.is_abandoned:
            log.warning("step %d was rolled back, but only such steps are left", chosen.number)
        break
    for step in (step for step in damaged if step.number > (loaded.step or 0)):
        level = logging.WARNING if step.condition is Condition.NO_MANIFEST else logging.ERROR
        log.log(level, "step %d is passed over for %d: %s", step.number, loaded.step, step.fault)
    if faults and loaded.missing:
        group.step("load", partial(_refuse_mixed, folder, faults, loaded.missing))
    return loaded


def is_damage(error: CheckpointError) -> bool:
    """Whether an earlier step may be tried instead."""
    return error.errno in _DAMAGE_CODES and not isinstance(error, NewerFormatError)


def _refuse_misplaced(folder: RunFolder, call: Call) -> None:
    """Raises if the run would start afresh beside checkpoints that were meant for it."""

    def check() -> None:
        if call.index == 0 and (places := folder.misplaced()):
            headline = (
                f"{folder.path} has no step such as {folder.path_of(10)}, but it has other "
                "checkpoints. Give the manager the folder that holds the steps; or give it a new "
                "folder, and read one of these with anyshard.load:"
            )
            raise CheckpointError(list_problems(headline, places))

    call.step(check)


def on_all_ranks(group: Group, is_true: bool, label: str = "load") -> bool:
    return all(value for value, _ in group.run(label, lambda call: call.gather(is_true, bool)))


def _choose(
    folder: RunFolder, faults: dict[_Save, str], call: Call
) -> tuple[Step | None, list[Step]]:
    """The step to load, on any host, and the later steps that are damaged. Collective.

    Of the ranks that list the same steps, only the first looks at them.
    """
    listings = call.step(folder.numbers, list[int])
    looks = any(ranks[0] == call.rank for _, ranks in listings)
    answers = call.step(lambda: survey(folder, faults) if looks else [], list[Step])
    steps = [step for found, _ in answers for step in found]
    abandoned = {(step.number, step.checksum) for step in steps if step.is_abandoned}
    return latest_of(
        [step._replace(is_abandoned=(step.number, step.checksum) in abandoned) for step in steps]
    )


def survey(folder: RunFolder, faults: dict[_Save, str]) -> list[Step]:
    """The steps from the highest down, as far as the first that the run can go on from."""
    earlier = None
    while True:
        numbers, steps = folder.numbers(), []
        for step in folder.newest_first():
            if fault := faults.get((step.number, step.checksum)):
                step = step._replace(condition=Condition.DAMAGED, fault=fault)
            steps.append(step)
            if step.condition is Condition.WHOLE and not step.is_abandoned:
                return steps
        # Another process may have saved a step since the listing, and deleted those in it.
        if earlier == (numbers, steps) and numbers == folder.numbers():
            return steps
        earlier = numbers, steps


def latest_of(steps: list[Step]) -> tuple[Step | None, list[Step]]:
    """The step that the run goes on from, and the later ones that are damaged.

    Abandoned steps count only if the run has no others, not even damaged ones.
    """
    current = [step for step in steps if not step.is_abandoned] or steps
    whole = [step for step in current if step.condition is Condition.WHOLE]
    chosen = max(whole, key=lambda step: step.number, default=None)
    later = [step for step in current if chosen is None or step.number > chosen.number]
    return chosen, later


def _refuse_mixed(folder: RunFolder, failed: Collection[_Save], missing: list[str]) -> None:
    """Raises if a load that failed may have written to tensors that the next one left alone."""
    for number, _ in failed:
        tensors: Collection[str] = ()
        with suppress(CheckpointError):
            tensors = manifest.read(folder.path_of(number)).tensors
        if mixed := [repr(key) for key in missing if key in tensors]:
            raise CheckpointError(
                f"step {number} is damaged, and may have filled {first_few(mixed, 8)}, which the "
                "step before it lacks. Make the state anew, and load an earlier step with step="
            )
