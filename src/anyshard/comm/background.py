"""Calls made with `async_op=True`: their handles, and the thread that runs them."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Generic, TypeVar

from anyshard import patches
from anyshard.errors import PeerTimeoutError
from anyshard.runtime import interrupts

T = TypeVar("T")
U = TypeVar("U")

_GRACE_AT_EXIT = 5.0  # seconds for calls that nobody waited for


class Work(Generic[T]):
    """A call that runs in the background. Leave its tensors alone until `wait` has returned."""

    def __init__(
        self, future: futures.Future[Any], finish: Callable[[Any], T] = lambda x: x
    ) -> None:
        self._future, self._finish = future, finish
        self._result: list[T] = []

    def wait(self, timeout: float | timedelta | None = None) -> T:
        """The call's result, or its error. With no `timeout`, the call's own deadline applies."""
        seconds = in_seconds(timeout)
        if not self._future.done() and not futures.wait([self._future], seconds).done:
            raise still_running(seconds or 0)
        if not self._result:
            self._result.append(self._finish(self._future.result()))
        return self._result[0]

    def is_completed(self) -> bool:
        return self._future.done()

    def map(self, function: Callable[[T], U]) -> Work[U]:
        """A handle whose `wait` passes this one's result through `function`."""
        return _Mapped(self, function)


class _Submitted(Work[T]):
    def __init__(self, future: futures.Future[T], worker: BackgroundWorker) -> None:
        super().__init__(future)
        self._worker = worker

    def wait(self, timeout: float | timedelta | None = None) -> T:
        if timeout is None and not self._future.done():
            with self._worker.awaited():
                futures.wait([self._future])
        return super().wait(timeout)


class _Mapped(Work[U]):
    def __init__(self, work: Work[T], function: Callable[[T], U]) -> None:
        super().__init__(work._future, lambda _: function(work.wait()))
        self._work = work

    def wait(self, timeout: float | timedelta | None = None) -> U:
        self._work.wait(timeout)
        return super().wait()

    def is_completed(self) -> bool:
        return self._work.is_completed()


def in_seconds(timeout: float | timedelta | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def still_running(seconds: float) -> PeerTimeoutError:
    return PeerTimeoutError(f"the call is still running after {seconds:g} s; wait again")


class BackgroundWorker:
    """Runs jobs in order, on a thread that starts with the first.

    An executor would keep a process that has raised alive until its calls' deadlines. This one
    calls `interrupt` at exit, and then waits: a thread left inside torch aborts the process.
    """

    def __init__(self, interrupt: Callable[[str], None]) -> None:
        self._interrupt = interrupt
        self._jobs: queue.SimpleQueue[tuple[futures.Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._idle = threading.Condition()
        self._pending = 0
        self.waiters: set[int] = set()  # the threads that can do nothing until a job has ended

    @contextmanager
    def awaited(self) -> Iterator[None]:
        try:
            self.waiters.add(threading.get_ident())
            yield
        finally:
            self.waiters.discard(threading.get_ident())

    def submit(self, job: Callable[[], T]) -> Work[T]:
        future: futures.Future[T] = futures.Future()
        # Ctrl-C in the middle could count a job that no thread will run.
        with interrupts.deferred(), self._idle:
            self._pending += 1
            self._jobs.put((future, job))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="anyshard", daemon=True)
                self._thread.start()
                patches.AT_EXIT.install(self.close)
        return _Submitted(future, self)

    def drain(self, seconds: float | None = None) -> bool:
        """Waits for the jobs so far, which have deadlines. False if `seconds` pass first."""
        if not self._pending:
            return True
        with self.awaited(), self._idle:
            return self._idle.wait_for(lambda: not self._pending, seconds)

    def close(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            if not self.drain(_GRACE_AT_EXIT):
                self._interrupt("this process is leaving the job")
            self._jobs.put(None)
            self._thread.join()
        patches.AT_EXIT.remove(self.close)

    def _serve(self) -> None:
        while (entry := self._jobs.get()) is not None:
            try:
                entry[0].set_result(entry[1]())
            except BaseException as error:
                entry[0].set_exception(error)
            del entry  # and with it the job's tensors
            with self._idle:
                self._pending -= 1
                self._idle.notify_all()
