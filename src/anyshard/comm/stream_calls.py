"""Calls made with `async_op=True` on an accelerator.

NCCL needs one order of launches on all ranks, which only the program's own thread can keep. So
such a call is voted on and launched at once, on a side stream, and `wait` only orders streams.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch

from anyshard.comm import abort_state, watchdog
from anyshard.comm.background import Work, in_seconds, still_running
from anyshard.comm.call import Call
from anyshard.comm.pending import PendingCollective
from anyshard.errors import AnyshardError
from anyshard.runtime import devices

T = TypeVar("T")


class SourceCheck(Protocol):
    """Notices writes to a call's sources."""

    def check(self) -> None: ...
    def renew(self) -> None: ...


class _OnStream(Work[T]):
    def __init__(self, device: torch.device, sources: SourceCheck | None) -> None:
        super().__init__(Future())
        self._device, self._origin = device, torch.accelerator.current_stream(device)
        self.sources = sources
        self._held: Any = None  # its tensors, until the stream that they belong to has waited
        self._call: Call | None = None
        self._collectives: list[PendingCollective] = []
        self._error: AnyshardError | None = None

    def launch(self, run: Callable[[Callable[[Call], T]], T], body: Callable[[Call], T]) -> None:
        def noting(call: Call) -> T:
            self._call, self._held = call, body
            result = body(call)
            if len(call.ranks) > 1:
                self._collectives = [
                    f for f in watchdog.pending(call.group) if f.channel is call.channel
                ]
            return result

        with devices.on_side_stream(self._device, "moves") as stream:
            try:
                self._future.set_result(run(noting))
            except Exception as error:
                self._future.set_exception(error)
                self.sources = None
            finally:
                self._event = stream.record_event()

    def check_sources(self) -> None:
        """Raises, and tells all ranks, if a source was written to while it was being sent."""
        try:
            if self.sources is not None:
                self.sources.check()
        except AnyshardError as error:
            self.sources, self._error = None, error
            if self._collectives and self._call is not None:
                abort_state.declare(
                    self._call.group, self._call.channel.number, error, is_exposed=True
                )

    def join(self) -> None:
        """Has the current stream, and the one that it was started on, wait for it."""
        self.check_sources()
        for stream in {self._origin, torch.accelerator.current_stream(self._device)}:
            stream.wait_event(self._event)
        self._held = self.sources = None

    @property
    def is_joined(self) -> bool:
        return self._held is None

    def is_completed(self) -> bool:
        return self._event.query()

    def wait(self, timeout: float | timedelta | None = None) -> T:
        if (seconds := in_seconds(timeout)) is not None:
            deadline = time.monotonic() + seconds
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise still_running(seconds)
                time.sleep(0.001)
        self.join()
        for error in (self._error, *(collective.error for collective in self._collectives)):
            if error is not None:
                raise error
        return super().wait()


class StreamCalls:
    """A job's calls on side streams that nothing has waited for yet."""

    def __init__(self) -> None:
        self._works: list[_OnStream[Any]] = []

    def add(
        self,
        run: Callable[[Callable[[Call], T]], T],
        body: Callable[[Call], T],
        device: torch.device,
        sources: SourceCheck | None,
    ) -> Work[T]:
        """Has `run` make the call `body` on the side stream, after the earlier ones."""
        earlier = [work for work in self._works if not work.is_joined]
        for each in earlier:
            each.check_sources()
        work: _OnStream[T] = _OnStream(device, sources)
        try:
            work.launch(run, body)
        finally:
            self._works = [*earlier, work]
        for each in earlier:
            if each.sources is not None:
                each.sources.renew()
        return work

    def join(self) -> None:
        """Makes the current stream wait for every pending call."""
        while self._works:
            if not (work := self._works.pop(0)).is_joined:
                work.join()
