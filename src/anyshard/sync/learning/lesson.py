"""`Lesson`: how to do what a loader would, with as little as possible going through it.

A pull first moves the boxes and sets the fills, and then runs the loader on the streamed tensors.
A tensor is placed by boxes only if that order can't show, and a second rehearsal, with just the
streamed tensors, has to find that the loader then does all the rest. Otherwise all are streamed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from anyshard.state.describe import GlobalTensor
from anyshard.sync.learning.ghosts import Placement
from anyshard.sync.learning.regions import Region, meeting
from anyshard.sync.learning.rehearsal import Event, Rehearsal

Offered = Mapping[str, GlobalTensor]


class Lesson(NamedTuple):
    placements: list[Placement]
    fills: list[tuple[torch.Tensor, Any]]  # parts of targets, each with a number
    streamed: list[str]
    needs_loader: bool  # it has more to do, even if nothing is streamed
    written: list[Region] | None  # all that it writes to, if the rehearsal came to its end
    obstacle: str | None = None  # why everything is streamed
    error: Exception | None = None  # that it raised in the rehearsal


@runtime_checkable
class Examiner(Protocol):
    """A loader that hears of its rehearsals, and may refuse a lesson before anything moves."""

    def rehearsing(self) -> None: ...

    def examine(self, lesson: Lesson, cut_short: list[str]) -> None:
        """`cut_short` has the tensors of which all ranks together take some, but not all."""


def learn(rehearse: Callable[[Offered], Rehearsal], offered: Offered) -> Lesson:
    whole = rehearse(offered)
    written = None if whole.obstacle else [r for event in whole.events for r in event.writes]
    if (obstacle := whole.obstacle) is None:
        verdict = _Verdict(whole)
        effects, obstacle = verdict.effects(whole), verdict.obstacle
        needs_loader = bool(effects or whole.rebound or verdict.streamed)
        streamed = [key for key in offered if key in verdict.streamed]
        if obstacle is None and needs_loader and len(streamed) < len(offered):
            part = rehearse({key: offered[key] for key in streamed})
            if part.obstacle or (verdict.effects(part), part.rebound) != (effects, whole.rebound):
                obstacle = "it computes on some tensors, and acts otherwise if it gets only those"
        if obstacle is None:
            return Lesson(verdict.placements(), verdict.fills(), streamed, needs_loader, written)
    return Lesson([], [], list(offered), True, written, obstacle, whole.error)


def _reads(needs: Collection[str | Region]) -> list[Region]:
    return [need for need in needs if isinstance(need, Region)]


class _Verdict:
    """Which of a rehearsal's copies and fills can be done ahead of everything else."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        events = self._events = rehearsal.events
        self._order = {event: number for number, event in enumerate(events)}
        self._writers: dict[Region, list[Event]] = {}
        self._readers: dict[Region, list[Event]] = {}
        for event in events:
            for region in event.writes:
                self._writers.setdefault(region, []).append(event)
            for region in _reads(event.needs):
                self._readers.setdefault(region, []).append(event)
        self._meeting = meeting([*self._writers, *self._readers, *_reads(rehearsal.looked_at)])
        self._written = {r for r in self._meeting if self._around(r, self._writers)}
        self.obstacle = None
        if self._written.intersection(rehearsal.looked_at):
            self.obstacle = "it looks at values that it loads"
        self._replaced = self._find_replaced()
        simple = [e for e in events if e.placements is not None or e.fill is not None]
        self._ahead = {e for e in simple if e in self._replaced or self._can_go_ahead(e)}
        self.streamed = set(rehearsal.kept)
        self._spread()
        self._done = {e.signature for e in self._ahead}

    def _around(self, region: Region, table: Mapping[Region, list[Event]]) -> list[Event]:
        return [event for other in self._meeting[region] for event in table.get(other, ())]

    def _find_replaced(self) -> dict[Event, Event]:
        """Copies that a later one writes over exactly, as when tied weights are loaded twice."""
        found: dict[Event, Event] = {}
        for region, writers in self._writers.items():
            if all(e.placements is not None for e in writers) and not self._around(
                region, self._readers
            ):
                found |= dict.fromkeys(writers[:-1], writers[-1])
        return found

    def _can_go_ahead(self, event: Event) -> bool:
        (region,) = event.writes
        rivals = (e for e in self._around(region, self._writers) if e is not event)
        return all(self._replaced.get(rival) is event for rival in rivals) and all(
            self._order[reader] > self._order[event]
            for reader in self._around(region, self._readers)
        )

    def _spread(self) -> None:
        """Streams every tensor that something other than the copies ahead has to do with."""
        while True:
            count = len(self.streamed), len(self._ahead)
            for event in self._events:
                if event in self._ahead and not self.streamed.isdisjoint(event.keys):
                    self._ahead -= {event, self._replaced.get(event)}
                if event not in self._ahead and self._has_effect(event):
                    self.streamed |= event.keys or {event.during or ""} - {""}
            if count == (len(self.streamed), len(self._ahead)):
                return

    def _has_effect(self, event: Event) -> bool:
        return bool(event.writes or event.keys) or not self._written.isdisjoint(event.needs)

    def effects(self, rehearsal: Rehearsal) -> Sequence[Hashable]:
        """What a rehearsal does besides what is done ahead. A fill may be done twice."""
        return [
            event.signature
            for event in rehearsal.events
            if self._has_effect(event) and event not in self._ahead
            if event.fill is None or event.signature not in self._done
        ]

    def placements(self) -> list[Placement]:
        ahead = (e for e in self._events if e in self._ahead and e not in self._replaced)
        return [placement for event in ahead for placement in event.placements or ()]

    def fills(self) -> list[tuple[torch.Tensor, Any]]:
        return [e.fill for e in self._events if e in self._ahead and e.fill is not None]
