"""*Spans*: the stretches in which the program is held up by a unit's gather or reduction.

Each is a range in PyTorch's profiler, and is what `measure_time` and `track_memory` observe.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from anyshard.runtime.operator_private import is_profiling
from anyshard.runtime.profiling import NO_RANGE, profiler_range


class Activity(enum.Enum):
    PREFETCH = "prefetch"
    WAIT_FOR_PREFETCH = "wait for prefetch"
    GATHER = "gather now"
    REDUCE = "reduce"
    END_FORWARD = "end forward"  # in which a rank serves the others, until all are there
    END_BACKWARD = "end backward"  # likewise, and the last reductions end


class Observer(Protocol):
    def observe(self, activity: Activity, title: str) -> AbstractContextManager[Any]:
        """For the block of one span of the unit with this title."""


class Titled(Protocol):
    @property
    def title(self) -> str: ...


class Spans:
    """A job's observers."""

    def __init__(self, job: object) -> None:
        self.observers: list[Observer] = []

    def of(self, activity: Activity, unit: Titled) -> AbstractContextManager[Any]:
        """For the block of one span. It costs next to nothing while nobody is looking."""
        return (
            self._observed(activity, unit.title) if self.observers or is_profiling() else NO_RANGE
        )

    @contextmanager
    def _observed(self, activity: Activity, title: str) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(profiler_range(f"{activity.value} ({title})"))
            for observer in self.observers:
                stack.enter_context(observer.observe(activity, title))
            yield
