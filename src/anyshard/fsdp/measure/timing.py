"""`measure_time`: how long gathers, reductions and other ranks hold each rank up."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from anyshard.comm.job import Job
from anyshard.comm.world import as_group
from anyshard.fsdp.spans import Activity, Spans
from anyshard.runtime import devices

_REDUCTIONS = Activity.REDUCE, Activity.END_BACKWARD
_NOTABLE = 0.05  # of the time: by how much less a rank must be held up to count as the slowest
_MOST_ROWS = 16


class RankTimes(NamedTuple):
    """One rank's seconds. What overlaps with the compute counts only as `compute`."""

    gathers: float
    reductions: float
    waiting: float  # for other ranks
    compute: float  # all the rest, such as loading data and the optimizer's step


@dataclass
class TimeReport:
    """What `measure_time` has found, once its block has ended. It is the same on every rank."""

    ranks: dict[int, RankTimes] = field(default_factory=dict)

    @property
    def slowest_rank(self) -> int | None:
        """The rank that the others wait for, or None if none stands out."""
        if len(self.ranks) < 2:
            return None
        # Each rank is held up until the slowest comes, so that one is held up least.
        held_up = {rank: sum(times) - times.compute for rank, times in self.ranks.items()}
        slowest = min(held_up, key=held_up.__getitem__)
        usual = statistics.median(seconds for rank, seconds in held_up.items() if rank != slowest)
        return slowest if usual - held_up[slowest] > _NOTABLE * sum(self.ranks[slowest]) else None

    def __str__(self) -> str:
        by_compute = sorted(self.ranks, key=lambda rank: -self.ranks[rank].compute)
        lines = ["rank" + "".join(f"{name:>12}" for name in RankTimes._fields)]
        for rank in sorted(by_compute[:_MOST_ROWS]):
            lines.append(f"{rank:>4}" + "".join(f"{each:>10.3f} s" for each in self.ranks[rank]))
        if len(by_compute) > _MOST_ROWS:
            lines.append(f"and {len(by_compute) - _MOST_ROWS} ranks that compute for less time")
        slowest = self.slowest_rank
        lines.append(
            "No rank holds the others up."
            if slowest is None
            else f"The others wait for rank {slowest}."
        )
        return "\n".join(lines)


class _Span(NamedTuple):
    activity: Activity
    waiting: float
    start: Any  # a time on the host, or an accelerator's event
    end: Any


class _Stopwatch:
    """Adds up one rank's spans: by the host's clock, or by events on the stream that computes."""

    def __init__(self, job: Job) -> None:
        self._connections = job.shared.connections
        self._is_on_accelerator = devices.is_accelerator_in_use()
        self._spans: deque[_Span] = deque()
        self._gathers = self._reductions = self._waiting = 0.0
        self._start = self._now()

    def _now(self) -> Any:
        if not self._is_on_accelerator:
            return time.perf_counter()
        stream = torch.accelerator.current_stream()
        event = torch.Event(stream.device, enable_timing=True)
        event.record(stream)
        return event

    def _between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._is_on_accelerator else end - start)

    def _waited(self) -> float:
        return 0 if self._connections is None else self._connections.seconds_waited

    @contextmanager
    def observe(self, activity: Activity, title: str) -> Iterator[None]:
        start, waited = self._now(), self._waited()
        yield
        self._spans.append(_Span(activity, self._waited() - waited, start, self._now()))
        while self._spans and (not self._is_on_accelerator or self._spans[0].end.query()):
            self._count(self._spans.popleft())

    def _count(self, span: _Span) -> None:
        seconds = self._between(span.start, span.end)
        waiting = min(span.waiting, seconds)  # the rest of it has overlapped with the compute
        self._waiting += waiting
        if span.activity in _REDUCTIONS:
            self._reductions += seconds - waiting
        else:
            self._gathers += seconds - waiting

    def stop(self) -> RankTimes:
        end = self._now()
        if self._is_on_accelerator:
            devices.synchronize(end.device)
        while self._spans:
            self._count(self._spans.popleft())
        held_up = self._gathers, self._reductions, self._waiting
        return RankTimes(*held_up, self._between(self._start, end) - sum(held_up))


@contextmanager
def measure_time(group: Any = None) -> Iterator[TimeReport]:
    """Measures each rank's time in gathers, reductions and waiting, for the steps in a block.

    The report that it gives is filled when the block ends. Printing it shows a table, and names
    the rank that the others wait for.

    The block's start and end are collective over `group`: the whole job by default, a mesh or a
    process group.
    """
    ranks, report = as_group(group), TimeReport()
    ranks.run("measure_time", lambda call: call.gather(None))  # so that all start together
    stopwatch, observers = _Stopwatch(ranks.job), ranks.job.component(Spans).observers
    observers.append(stopwatch)
    try:
        yield report
    finally:
        observers.remove(stopwatch)
    own = stopwatch.stop()
    answers = ranks.run("measure_time", lambda call: call.gather(own, RankTimes))
    report.ranks = dict(sorted((rank, times) for times, some in answers for rank in some))
