"""Lets a forward or backward skip the votes, by repeating the steps of an earlier one. No I/O.

A *step* is one gather or reduction. The ranks vote once that they have the same `RecordedOrder` of
steps, and then each takes all of them in order. A rank that has no use for a step still takes part:
it sends its shards, or zeros for gradients. A rank that wants something which isn't coming takes
the remaining steps at once. After the last step comes a vote, in which each rank says what it had
no use for, and from there on every request is voted on.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import xxhash

_MOST_ORDERS = 8  # for one outermost unit: training and evaluation, with and without reductions


class Action(enum.IntEnum):
    """What a rank is about to do. Where ranks want different things, they go in this order."""

    END_BACKWARD = enum.auto()
    END_FORWARD = enum.auto()
    GATHER = enum.auto()
    KEEP_WRITES = enum.auto()  # to unsharded parameters, if all ranks wrote the same
    REUSE = enum.auto()  # the buffers that the last forward has left, if all ranks still can
    SCATTER = enum.auto()  # reduce gradients, but not yet over the replicas
    REDUCE = enum.auto()
    DIFFERENTIATE = enum.auto()  # reduce gradients, and return them to `torch.autograd.grad`


class UnitStep(NamedTuple):
    """One gather or reduction of one unit."""

    action: Action
    number: int  # of the unit
    digest: str  # of its plan
    detail: tuple[int, ...]  # the entries that have gradients, or a post-forward `count`

    def serves(self, wanted: UnitStep) -> bool:
        """Whether taking this step gives a rank all that the `wanted` one would."""
        if self == wanted:
            return True
        if (self.action, self.number, self.digest) != (wanted.action, wanted.number, wanted.digest):
            return False
        if self.action is not Action.GATHER:
            return set(self.detail) >= set(wanted.detail)
        return not self.detail  # a gather from the shards does for one from post-forward shares


class RecordedOrder(NamedTuple):
    """The gathers and reductions of one earlier pass, in order."""

    steps: tuple[UnitStep, ...]
    digest: str
    is_trusted: bool  # to be what the next pass will want


class RecordedOrders:
    """A cache of earlier passes' steps, keyed by the state that determines their order."""

    def __init__(self) -> None:
        self._orders: dict[Hashable, RecordedOrder] = {}

    def trusted(self, key: Hashable) -> RecordedOrder | None:
        order = self._orders.get(key)
        return order if order is not None and order.is_trusted and order.steps else None

    def note(
        self, key: Hashable, steps: Sequence[UnitStep], was_followed: bool, is_replayable: bool
    ) -> None:
        """Records a pass's steps.

        After a wrong prediction, an order must occur twice to be replayed.
        """
        last, taken = self._orders.pop(key, None), tuple(steps)
        is_repeated = last is not None and last.steps == taken
        digest = (
            last.digest if last and is_repeated else xxhash.xxh3_64_hexdigest(repr(taken).encode())
        )
        is_trusted = is_replayable and (last is None or was_followed or is_repeated)
        self._orders[key] = RecordedOrder(taken, digest, is_trusted)
        if len(self._orders) > _MOST_ORDERS:
            del self._orders[next(iter(self._orders))]


Unused = dict[int, tuple[int, ...] | None]
"""By a step's position: the entries that a rank gave zeros for, or None if it only took part."""


class Replay:
    """One rank's position in a recorded order."""

    def __init__(self, order: RecordedOrder) -> None:
        self.steps, self.position = order.steps, 0
        self.unused: Unused = {}

    def find(self, wanted: UnitStep) -> int | None:
        """The position of the next step that does what is wanted."""
        ahead = range(self.position, len(self.steps))
        return next((position for position in ahead if self.steps[position].serves(wanted)), None)

    def take(self, wanted: UnitStep | None) -> None:
        """Advances by one step.

        `wanted` is what this rank needs of it, or None if it only takes part.
        """
        step = self.steps[self.position]
        if wanted is None:
            self.unused[self.position] = None
        elif step.action is not Action.GATHER and step.detail != wanted.detail:
            self.unused[self.position] = tuple(i for i in step.detail if i not in wanted.detail)
        self.position += 1

    def unused_by_all(self, reports: Sequence[Unused]) -> dict[int, set[int]]:
        """Combines the ranks' `unused`: for each step, the parameters that no rank needed."""
        unwanted = {}
        for position in set(reports[0]).intersection(*reports[1:]):
            zeros = [report[position] for report in reports]
            entries = set(self.steps[position].detail)
            for given in zeros:
                if given is not None:
                    entries &= set(given)
            if entries or all(given is None for given in zeros):
                unwanted[position] = entries
        return unwanted
