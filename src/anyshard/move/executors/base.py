"""What an executor is given: when a phase is compiled, and each time that it runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from anyshard.comm.call import Call
from anyshard.move.packing import Packer
from anyshard.move.transports.base import Staging
from anyshard.move.transports.c10d import C10dGroups
from anyshard.move.transports.peers import PeerTransports
from anyshard.planner.schedule import Move


class Setting(NamedTuple):
    """Everything that the choice of an executor may depend on. It is the same for every run."""

    rank: int
    moves: Sequence[Move]
    same_host: frozenset[int]  # the partners that can share memory with this rank
    direct: frozenset[int]  # those of them that allow direct reads
    runs_collectives: bool


class Run(NamedTuple):
    """One run of a compiled move."""

    call: Call
    transports: PeerTransports
    backend: C10dGroups | None  # for the partners that are not near
    staging: Staging
    received: Counter[str]  # bytes, by what carried them. What only carried sends has 0
    spared: Counter[str]  # of the schedule's bytes, those that need not be "sent" or "received"


class Covered(NamedTuple):
    """The part of a phase that an executor has done, and the next executor may skip."""

    sent_to: Set[int] = frozenset()
    received_from: Set[int] = frozenset()
    has_own: bool = False  # the copies within this rank


Runner = Callable[[Run, Packer], None]
