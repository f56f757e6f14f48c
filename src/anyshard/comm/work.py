"""`Work`: the handle of a call made with `async_op=True`."""

from __future__ import annotations

from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any, Generic, TypeVar

from anyshard.errors import PeerTimeoutError

T = TypeVar("T")
U = TypeVar("U")


class Work(Generic[T]):
    """A call that runs in the background. Leave its tensors alone until `wait` has returned."""

    def __init__(
        self, future: futures.Future[Any], finish: Callable[[Any], T] = lambda x: x
    ) -> None:
        self._future, self._finish = future, finish
        self._result: list[T] = []

    def wait(self, timeout: float | timedelta | None = None) -> T:
        """The call's result, or its error. With no `timeout`, the call's own deadline applies."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not self._future.done() and not futures.wait([self._future], seconds).done:
            raise PeerTimeoutError(f"the call is still running after {seconds:g} s; wait again")
        if not self._result:
            self._result.append(self._finish(self._future.result()))
        return self._result[0]

    def is_completed(self) -> bool:
        return self._future.done()

    def map(self, function: Callable[[T], U]) -> Work[U]:
        """A handle whose `wait` passes this one's result through `function`."""
        return Work(self._future, lambda _: function(self.wait()))
