"""`CopyPlan`: which of a loader's copies a pull does directly, and which tensors the loader gets.

A pull first moves the boxes and sets the fills, and then runs the loader on the streamed tensors.
A tensor is placed by boxes only if that order can't show, and a second trace, with just the
streamed tensors, has to find that the loader then does all the rest. Otherwise all are streamed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from anyshard.state.describe import GlobalTensor
from anyshard.sync.loader_tracing.box_copies import BoxCopy
from anyshard.sync.loader_tracing.regions import Region, meeting
from anyshard.sync.loader_tracing.trace import Event, LoaderTrace

Offered = Mapping[str, GlobalTensor]


class CopyPlan(NamedTuple):
    """One rank's plan for doing its loader's work."""

    placements: list[BoxCopy]
    fills: list[tuple[torch.Tensor, Any]]  # parts of targets, each with a number
    streamed: list[str]
    needs_loader: bool  # it has more to do, even if nothing is streamed
    written: list[Region] | None  # all that it writes to, if the trace came to its end
    fallback_reason: str | None = None  # why everything is streamed
    error: Exception | None = None  # that it raised in the trace
    read: frozenset[str] = frozenset()  # the tensors that it uses, if the trace came to its end
    replaced: Sequence[Region] = ()  # the tensors that it puts others in place of
    uses_threads: bool = False


@runtime_checkable
class PlanValidator(Protocol):
    """A loader that is told when it is traced, and may refuse a plan before anything moves.

    It answers for what it leaves out, and does nothing in Python that a pull has to repeat.
    """

    def begin_trace(self) -> None: ...

    def validate(self, copy_plan: CopyPlan, shares: Mapping[str, float], unread: list[str]) -> None:
        """Raises to refuse.

        `shares` has the tensors of which the ranks together take only a part, each with that part
        as a fraction. `unread` has those that no rank reads.
        """


def plan_copies(run_trace: Callable[[Offered], LoaderTrace], offered: Offered) -> CopyPlan:
    whole = run_trace(offered)
    written = None if whole.fallback_reason else [r for event in whole.events for r in event.writes]
    read = frozenset(whole.kept).union(*(event.keys for event in whole.events))
    uses = read, whole.replaced, whole.uses_threads
    if (fallback_reason := whole.fallback_reason) is None:
        verdict = _CopyOrder(whole)
        effects, fallback_reason = verdict.effects(whole), verdict.fallback_reason
        needs_loader = bool(effects or whole.rebound or verdict.streamed)
        streamed = [key for key in offered if key in verdict.streamed]
        if fallback_reason is None and needs_loader and len(streamed) < len(offered):
            part = run_trace({key: offered[key] for key in streamed})
            if part.fallback_reason or (verdict.effects(part), part.rebound) != (
                effects,
                whole.rebound,
            ):
                fallback_reason = (
                    "it computes on some tensors, and acts otherwise if it gets only those"
                )
        if fallback_reason is None:
            placements, fills = verdict.placements(), verdict.fills()
            return CopyPlan(placements, fills, streamed, needs_loader, written, None, None, *uses)
    return CopyPlan([], [], list(offered), True, written, fallback_reason, whole.error, *uses)


def _reads(needs: Collection[str | Region]) -> list[Region]:
    return [need for need in needs if isinstance(need, Region)]


class _CopyOrder:
    """Which of a trace's copies and fills can be done ahead of everything else."""

    def __init__(self, trace: LoaderTrace) -> None:
        events = self._events = trace.events
        self._order = {event: number for number, event in enumerate(events)}
        self._writers: dict[Region, list[Event]] = {}
        self._readers: dict[Region, list[Event]] = {}
        for event in events:
            for region in event.writes:
                self._writers.setdefault(region, []).append(event)
            for region in _reads(event.needs):
                self._readers.setdefault(region, []).append(event)
        self._meeting = meeting([*self._writers, *self._readers, *_reads(trace.looked_at)])
        self._written = {r for r in self._meeting if self._around(r, self._writers)}
        self.fallback_reason = None
        if self._written.intersection(trace.looked_at):
            self.fallback_reason = "it looks at values that it loads"
        self._replaced = self._find_replaced()
        simple = [e for e in events if e.placements is not None or e.fill is not None]
        self._ahead = {e for e in simple if e in self._replaced or self._can_go_ahead(e)}
        self.streamed = set(trace.kept)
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
        """Streams every tensor that the loader uses for more than the copies done ahead."""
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

    def effects(self, trace: LoaderTrace) -> Sequence[Hashable]:
        """What a trace does besides what is done ahead. A fill may be done twice."""
        return [
            event.signature
            for event in trace.events
            if self._has_effect(event) and event not in self._ahead
            if event.fill is None or event.signature not in self._done
        ]

    def placements(self) -> list[BoxCopy]:
        ahead = (e for e in self._events if e in self._ahead and e not in self._replaced)
        return [placement for event in ahead for placement in event.placements or ()]

    def fills(self) -> list[tuple[torch.Tensor, Any]]:
        return [e.fill for e in self._events if e in self._ahead and e.fill is not None]
