"""What follows once an aborted collective has left garbage that the program may have used.

Nobody can say which tensors were computed from it. So the whole process is held to these rules:

| what | raises |
| --- | --- |
| a collective call | once, on all its ranks |
| an optimizer's step | until `barrier` or `load` |
| a save, export or publication | until `load` |

An aborted kernel can also pass its garbage on, so the ranks that had launched it are told.
"""

from __future__ import annotations

import copy
import logging
from dataclasses import dataclass

import msgspec

from anyshard.comm import votes
from anyshard.comm.connections import Kind
from anyshard.comm.members import Members
from anyshard.errors import AnyshardError

log = logging.getLogger("anyshard")

_ADVICE = (
    "The accelerator had not finished that call, so its results are garbage, and so is whatever "
    "was computed from them. Load a checkpoint, or restart from one"
)


@dataclass
class _Damage:
    error: AnyshardError
    is_reported: bool = False
    is_acknowledged: bool = False

    def as_error(self, prefix: str = "") -> AnyshardError:
        error = copy.copy(self.error)
        error.args = (f"{prefix}{self.error}. {_ADVICE}",)
        return error


class _Notice(msgspec.Struct, array_like=True):
    refusal: votes.Refusal
    ranks: list[int]  # that are to blame


_found: list[_Damage] = []  # one at most
_decode = msgspec.msgpack.Decoder(_Notice).decode


def declare(members: Members, number: int, error: AnyshardError, is_exposed: bool) -> None:
    """Says that the group's launches from call `number` on have failed, here and to the others."""
    members.last_failure, members.is_broken = copy.copy(error), True
    if is_exposed and (not _found or _found[0].is_acknowledged):
        _found[:] = [_Damage(error)]
        log.error("rank %d: %s", members.rank, _found[0].as_error())
    if number not in members.aborted:
        members.aborted.add(number)
        notice = _Notice(votes.Refusal.of(error), list(getattr(error, "ranks", ())))
        members.tell_all(Kind.ABORTED, number, votes.encode(notice))


def heard_by(members: Members) -> AnyshardError | None:
    """Takes in what other ranks have declared, and returns the error if any of it is new."""
    connections, error = members.shared.connections, None
    for frame in connections.aborted.pop(members.key, ()) if connections else ():
        if frame.call not in members.aborted and members.history.is_recent(frame.call):
            notice = _decode(frame.payload)
            error = notice.refusal.rebuilt(notice.refusal.text, notice.ranks)
            declare(members, frame.call, error, members.last_exposed >= frame.call)
    return error


def take_news() -> AnyshardError | None:
    """The error for a call to raise, if no call has yet."""
    if not _found or _found[0].is_reported:
        return None
    _found[0].is_reported = True
    return _found[0].as_error()


def refuse_to_step() -> None:
    if _found and not _found[0].is_acknowledged:
        raise _found[0].as_error("the optimizer cannot step: ")


def refuse_to_keep(action: str) -> None:
    if _found:
        _found[0].is_reported = True
        raise _found[0].as_error(f"{action} is refused: ")


def acknowledge() -> None:
    """After a barrier, by which the program says that it knows."""
    for each in _found:
        each.is_reported = each.is_acknowledged = True


def repair() -> None:
    """After a load, which has replaced the state."""
    _found.clear()
