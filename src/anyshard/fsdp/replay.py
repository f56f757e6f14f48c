"""Lets a pass do without votes, by repeating the steps of the last one like it. No I/O.

The ranks vote once that they have the same `Script`, and then each takes all its steps in order.
A rank that has no use for a step still takes part: it lends its shards, or gives zeros. One that
wants something that isn't coming takes the remaining steps at once. After the last step comes a
vote, in which each says what it had no use for, and from there on every request is voted on.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import xxhash

GATHER, REDUCE = "gather", "reduce the gradients of"

_MOST_SCRIPTS = 8  # for one outermost unit: training and evaluation, with and without reductions


class Step(NamedTuple):
    verb: str
    number: int  # of the unit
    digest: str  # of its plan
    detail: tuple[int, ...]  # the entries that have gradients, or a post-forward `count`

    def serves(self, wanted: Step) -> bool:
        if self == wanted or self[:3] != wanted[:3]:
            return self == wanted
        return set(self.detail) >= set(wanted.detail) if self.verb == REDUCE else not self.detail


class Script(NamedTuple):
    steps: tuple[Step, ...]
    digest: str
    is_trusted: bool  # to be what the next pass will want


class Scripts:
    """What passes have done, by all that is known to decide that."""

    def __init__(self) -> None:
        self._scripts: dict[Hashable, Script] = {}

    def trusted(self, key: Hashable) -> Script | None:
        script = self._scripts.get(key)
        return script if script is not None and script.is_trusted and script.steps else None

    def note(self, key: Hashable, steps: Sequence[Step], was_followed: bool, is_fit: bool) -> None:
        """Keeps a pass's steps. Once a script has proved wrong, the next must occur twice."""
        last, taken = self._scripts.pop(key, None), tuple(steps)
        is_repeated = last is not None and last.steps == taken
        digest = (
            last.digest if last and is_repeated else xxhash.xxh3_64_hexdigest(repr(taken).encode())
        )
        is_trusted = is_fit and (last is None or was_followed or is_repeated)
        self._scripts[key] = Script(taken, digest, is_trusted)
        if len(self._scripts) > _MOST_SCRIPTS:
            del self._scripts[next(iter(self._scripts))]


Unused = dict[int, tuple[int, ...] | None]
"""By a step's position: the entries that a rank gave zeros for, or None if it only took part."""


class Replay:
    """One rank's place in a script."""

    def __init__(self, script: Script) -> None:
        self.steps, self.position = script.steps, 0
        self.unused: Unused = {}

    def find(self, wanted: Step) -> int | None:
        """The position of the next step that does what is wanted."""
        ahead = range(self.position, len(self.steps))
        return next((position for position in ahead if self.steps[position].serves(wanted)), None)

    def take(self, wanted: Step | None) -> Step:
        """Moves past the next step, which serves `wanted`, or with None only other ranks."""
        step = self.steps[self.position]
        if wanted is None:
            self.unused[self.position] = None
        elif step.verb == REDUCE and step.detail != wanted.detail:
            self.unused[self.position] = tuple(i for i in step.detail if i not in wanted.detail)
        self.position += 1
        return step

    def unused_by_all(self, reports: Sequence[Unused]) -> dict[int, set[int]]:
        """From all ranks' `unused`: each step that nobody wanted whole, and its unwanted part."""
        found = {}
        for position in set(reports[0]).intersection(*reports[1:]):
            entries = set(self.steps[position].detail)
            for report in reports:
                entries = entries if (own := report[position]) is None else entries & set(own)
            if entries or all(report[position] is None for report in reports):
                found[position] = entries
        return found
