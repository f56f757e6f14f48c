"""Works out which ranks are to blame for a call that cannot finish. No I/O.

A rank that we waited for may itself be waiting for a third. So every rank that gives up tells its
neighbours whom it was waiting for, and passes on what it hears. The blame goes to the ranks that
are waited for and say nothing.
"""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from anyshard.comm import votes
from anyshard.comm.votes import Answer, Namer
from anyshard.errors import (
    AnyshardError,
    MismatchError,
    PeerError,
    PeerMismatchError,
    PeerTimeoutError,
    list_problems,
)

_MOST_PLACES = 4
_ADVICE = "Every rank involved must make the call; ANYSHARD_TIMEOUT sets how long they wait"


class WaitSite(msgspec.Struct, array_like=True, frozen=True):
    """The call in which a rank is waiting."""

    rank: int
    group: int
    number: int
    label: str
    group_name: str
    members: str  # as messages name them
    is_main: bool  # whether the main thread made it
    is_barrier: bool  # one that the program asked for, rather than the start of another call
    holds_up: tuple[int, int] | None = None  # the group and number of a call that it has not begun

    def excludes(self, other: WaitSite) -> bool:
        """Whether a rank that is waiting in one of the two calls is unable to make the other."""
        is_one_group = (self.group_name, self.members) == (other.group_name, other.members)
        return self.group != other.group and (is_one_group or (self.is_main and other.is_main))


class DeadlockError(MismatchError):
    """This rank cannot make a call, since it is blocked until the other ranks have left it."""


class RankFailure(msgspec.Struct, array_like=True, frozen=True):
    """The error with which a rank has left a call."""

    text: str
    is_mismatch: bool = False
    is_deadlock: bool = False  # so it is no use to wait for that rank's next try


class FailureReport:
    """What one rank knows about a failed call. Sets of ranks are bit masks, so it stays small."""

    def __init__(self, rank: int, awaited: Iterable[int], has_timed_out: bool = False) -> None:
        self.rank = rank
        self._reporting, self._awaited = 1 << rank, sum(1 << other for other in set(awaited))
        self._timed_out, self._dead = has_timed_out << rank, 0
        self.failed: dict[int, RankFailure] = {}  # ranks that raised, with their errors
        self.places: dict[int, str] = {}  # where late ranks have said that their programs are
        self.broken = ""  # what c10d or the kernel said, if a rank gave up because of that
        self.deadlocked_calls: list[
            WaitSite
        ] = []  # two calls, each of which waits for a rank in the other

    def encode(self) -> bytes:
        """The report as bytes, which stay the same until something new is known."""
        masks = self._reporting, self._awaited, self._timed_out, self._dead
        first = [(rank, self.failed[rank]) for rank in sorted(self.failed)[:8]]
        places = dict(sorted(self.places.items())[:_MOST_PLACES])
        return votes.encode(
            [
                list(map(votes.as_bytes, masks)),
                dict(first),
                self.broken,
                self.deadlocked_calls,
                places,
            ]
        )

    def merge(self, message: bytes | bytearray) -> None:
        masks, failed, broken, deadlocked_calls, places = _decode(message)
        self.places = places | self.places
        reporting, awaited, timed_out, dead = map(int.from_bytes, masks)
        self._reporting |= reporting
        self._awaited |= awaited
        self._timed_out |= timed_out
        self._dead |= dead
        self.failed |= failed
        self.broken, self.deadlocked_calls = (
            self.broken or broken,
            self.deadlocked_calls or deadlocked_calls,
        )

    def add_death(self, rank: int) -> None:
        self._dead |= 1 << rank

    @property
    def silent(self) -> list[int]:
        return votes.positions(self._awaited & ~self._reporting)

    @property
    def dead(self) -> list[int]:
        return votes.positions(self._dead & ~self._reporting)

    @property
    def is_conclusive(self) -> bool:
        """Whether blame can be assigned now. If not, more reports may clear some silent ranks."""
        return bool(self.failed or self.dead or self.deadlocked_calls)

    def verdict(
        self, label: str, timeout: float, name: Namer, stop: str | None = None
    ) -> AnyshardError:
        """The error to raise. `stop` is why this process ended the call, if it did."""
        during = f"during {label}"
        if self.failed:
            rank = min(self.failed)
            failure = self.failed[rank]
            kind = PeerMismatchError if failure.is_mismatch else PeerError
            return kind(f"{name([rank])} failed {during}: {failure.text}", self.failed)
        if dead := self.dead:
            return PeerError(
                f"{name(dead)} died or left the job {during}; its log may say why", dead
            )
        if self.deadlocked_calls:
            return _deadlock_error(self.deadlocked_calls)
        if stop is not None:
            return PeerError(f"{stop} {during}", self.silent)
        if silent := self.silent:
            text = f"{name(silent)} did not answer within {timeout:g} s {during}"
            known = [rank for rank in silent if rank in self.places][:_MOST_PLACES]
            places = "".join(f"\n  {name([rank])} is at {self.places[rank]}" for rank in known)
            return PeerTimeoutError(f"{text}. {_ADVICE}{places}", silent)
        awaited = votes.positions(self._awaited)
        if self.broken:
            return PeerError(f"the link to {name(awaited)} failed {during}: {self.broken}", awaited)
        late = votes.positions(self._awaited & ~self._timed_out) or awaited
        late = [self.rank] if self.rank in late else late
        others = votes.positions(self._timed_out or self._reporting)
        text = f"{name(others)} stopped waiting for {name(late)} {during}"
        return PeerTimeoutError(f"{text}. {_ADVICE}", late)


_decode = msgspec.msgpack.Decoder(
    tuple[list[bytes], dict[int, RankFailure], str, list[WaitSite], dict[int, str]]
).decode


def _deadlock_error(places: list[WaitSite]) -> MismatchError:
    sides: list[Answer[dict[str, str]]] = [
        Answer({"call": p.label, "group": p.group_name or "none", "members": p.members}, [p.rank])
        for p in sorted(places, key=lambda place: place.rank)
    ]
    lines = votes.differences(sides)
    if any(place.is_barrier for place in places):
        lines.append(votes.CALL_BARRIER)
    return MismatchError(list_problems(votes.DIFFERENT_CALLS, lines))
