"""How one rank numbers a group's calls, and what it remembers of those that failed. No I/O.

Calls pair by their numbers. That is right as long as every rank's program has taken the same way,
which an exception on only some ranks puts in doubt. So each vote compares a digest of the failures,
and ranks whose digests differ can make no more calls until a barrier starts a new generation.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import xxhash

from anyshard.errors import name_ranks

_GENERATION_SHIFT = 32
_moments = itertools.count(1)  # orders the failures and barriers of all threads


class History:
    """The calls of one group, as this rank has seen them."""

    def __init__(self) -> None:
        self.number = 0  # of the last call that was begun
        self.settled = 0  # up to this call, another rank's failure is no news
        self.digest = 0
        self.failures_above = 0  # see `GroupStatus`
        self.desync_reason = ""  # why this rank may have skipped a call
        self.epoch = 0  # counts failures that may have left a transport in mid-message
        self._is_open = False
        self._failed_at = 0

    def start_generation(self, generation: int, began_at: float = math.inf) -> None:
        """Restarts the numbering of calls after a barrier, once for each generation.

        A failure after `began_at` still counts. A thread's call fails so when a barrier of the main
        thread overtakes it, and the other ranks may be making that call in the new generation.
        """
        if generation > self.number >> _GENERATION_SHIFT:
            self.number = self.settled = generation << _GENERATION_SHIFT
            self.epoch += self._is_open
            self.digest, self._is_open = 0, False
            self.desync_reason = (
                "a call failed after the last barrier" if self._failed_at > began_at else ""
            )

    def is_recent(self, number: int) -> bool:
        """Whether no barrier has started a generation since that call."""
        return number >> _GENERATION_SHIFT >= self.number >> _GENERATION_SHIFT

    def catch_up(self, abandoned: int) -> None:
        """Skips ahead so that this rank's next barrier pairs with the other ranks' next one.

        `abandoned` is the latest that another rank is known to have left.
        """
        self.digest, self._is_open = 0, False
        self.number = self.settled = max(self.number, abandoned)

    def apply_status(self, status: GroupStatus) -> None:
        self.start_generation(status.generation, status.began_at)
        self.failures_above, self.desync_reason = (
            status.failures_above,
            self.desync_reason or status.desync_reason,
        )

    def begin(self) -> None:
        if self._is_open:
            self.desync_reason = "an earlier call was cut off"
            self.epoch += 1
        self.number += 1
        self._is_open = True

    def succeed(self) -> None:
        self._is_open = False

    def fail(self, label: str) -> None:
        """Records a failed call.

        `label` is empty if a vote has shown that all ranks were in that call.
        """
        self.digest = xxhash.xxh3_64_intdigest(f"{self.digest} {self.number} {label}".encode())
        self.settled, self._is_open, self._failed_at = self.number, False, next(_moments)

    def pass_over(self, number: int) -> None:
        """Counts as failed a call that other ranks made while this one was in another."""
        self.start_generation(number >> _GENERATION_SHIFT)
        if number > self.number:
            self.number = number
            self.fail("")


class _Reset(NamedTuple):
    """This rank's failures at the time of a barrier that put the ranks back in step."""

    generation: int
    interrupts: int
    failures: int
    moment: int = 0


class _FailedCall(NamedTuple):
    serial: int
    was_abandoned: bool  # otherwise all the ranks refused the call, as for bad input
    was_a_death: bool


class GroupStatus(NamedTuple):
    """How earlier failures and barriers, in any group, affect one group's next call."""

    generation: int
    failures_above: int  # in groups that contain it. All its ranks were in those, so must agree
    desync_reason: str
    began_at: int  # the moment at which this rank came to the barrier that started the generation


GroupId = tuple[frozenset[int], str]  # its ranks and its name


class JobHistory:
    """The barriers and failures of all groups, since an error in one can skip calls in others."""

    def __init__(self, interrupts: int) -> None:
        self.failures = 0
        self._start = _Reset(0, interrupts, 0)
        self._resets: dict[GroupId, _Reset] = {}
        self._arrivals: dict[GroupId, _Reset] = {}  # at the barriers that are under way
        self._failed: dict[GroupId, list[_FailedCall]] = {}
        self._statuses: dict[tuple[GroupId, bool, int | None], GroupStatus] = {}

    def note_failure(self, group: GroupId | None, was_abandoned: bool, was_a_death: bool) -> None:
        """Records a failure.

        `group` is None if it can't change which calls the main program makes.
        """
        self.failures += 1
        if group is not None:
            failure = _FailedCall(self.failures, was_abandoned, was_a_death)
            self._failed.setdefault(group, []).append(failure)
        self._statuses = {}

    def barrier_vote(self, group: GroupId, interrupts: int) -> tuple[int, bool]:
        """This rank's barrier vote: the latest generation, and whether anything failed since."""
        last = self._resets.get(group, self._start)
        latest = max(self._resets.values(), default=self._start).generation
        now = self._arrivals[group] = _Reset(latest, interrupts, self.failures, next(_moments))
        return latest, (now.interrupts, now.failures) != (last.interrupts, last.failures)

    def note_barrier(self, group: GroupId, votes: list[tuple[int, bool]], interrupts: int) -> None:
        arrival = self._arrivals.pop(group)
        if any(has_had_trouble for _, has_had_trouble in votes):
            generation = 1 + max(latest for latest, _ in votes)
            self._resets[group] = arrival._replace(generation=generation, interrupts=interrupts)
            self._statuses = {}

    def forget(self, group: GroupId) -> None:
        self._resets.pop(group, None)
        self._statuses = {}

    def status(
        self, group: GroupId, made_at: int, is_independent: bool, interrupts: int | None
    ) -> GroupStatus:
        """The group's status, which is cached until the job's history changes.

        Args:
            made_at: how many failures there had been when this rank first used the group.
            is_apart: whether its calls run beside the main program's, whose failures don't count.
            interrupts: how often Ctrl-C has struck, or None if that is of no concern to the caller.
        """
        known = self._statuses
        if (found := known.get(key := (group, is_independent, interrupts))) is None:
            found = known[key] = self._work_out(group, made_at, is_independent, interrupts)
        return found

    def _work_out(
        self, group: GroupId, made_at: int, is_independent: bool, interrupts: int | None
    ) -> GroupStatus:
        ranks, name = group
        covering = [
            reset
            for (others, other_name), reset in list(self._resets.items())
            if ranks <= others and (other_name == name or not (other_name or is_independent))
        ]
        reset, above, desync_reason = max(covering, default=self._start), 0, ""
        if not (is_independent):
            for other, failures in list(self._failed.items()):
                recent = [
                    each for each in failures if each.serial > reset.failures and other != group
                ]
                if ranks <= other[0]:
                    above += len(recent)
                # Some of this group's ranks were not there, and have gone on without a break. But
                # the survivors of a death may start afresh on a new group.
                elif any(
                    f.was_abandoned and not (f.was_a_death and f.serial <= made_at) for f in recent
                ):
                    desync_reason = (
                        f"a call among {name_ranks(other[0])} failed, which the others don't know"
                    )
        if interrupts not in (None, reset.interrupts):
            desync_reason = "Ctrl-C may have made it skip a call"
        return GroupStatus(reset.generation, above, desync_reason, reset.moment)
