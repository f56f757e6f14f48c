"""Results that come later, and that keep accelerator work in order as they change threads.

Tensors travel through host memory, by blocking copies on the current stream of each end.
"""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from anyshard.errors import InvalidTypeError
from anyshard.rpc import contexts, pool
from anyshard.rpc.failures import also_runtime
from anyshard.rpc.unhandled_errors import UnretrievedError
from anyshard.rpc.worker import StateError
from anyshard.runtime import (
    rpc_private,
)

T = TypeVar("T")
S = TypeVar("S")

StreamEvents = Sequence[tuple[torch.Stream, torch.Event]]

_lock = threading.RLock()


def record_events(devices: Iterable[torch.device]) -> StreamEvents:
    """An event on each device's current stream."""
    return [(each, each.record_event()) for each in map(torch.accelerator.current_stream, devices)]


def wait_events(events: StreamEvents, *values: Any) -> None:
    """Makes the current streams wait for `events`, after which `values` were made.

    If those are other streams, the values' memory is not used again before they are done with it.
    """
    readers = {}
    for stream, event in events:
        if (current := torch.accelerator.current_stream(stream.device)) != stream:
            current.wait_event(event)
            readers[stream.device] = current
    if readers:
        for tensor in _dense_tensors(values):
            if tensor.device in readers:
                tensor.record_stream(readers[tensor.device])


def _dense_tensors(value: Any) -> Iterator[torch.Tensor]:
    """Those in containers, dataclasses and modules, at any depth."""
    pending, seen = [value], {}
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen[id(each)] = each
        if type(each) in (torch.Tensor, torch.nn.Parameter):
            if each.layout is torch.strided:
                yield each
        elif isinstance(each, list | tuple | set | frozenset | deque):
            pending.extend(each)
        elif isinstance(each, dict):
            pending.extend(each.values())
        elif isinstance(each, torch.nn.Module):
            pending.extend(vars(each).values())
        elif dataclasses.is_dataclass(type(each)):
            pending.extend(getattr(each, field.name, None) for field in dataclasses.fields(each))


class Outcome:
    """A value or an error, set once. With a `label`, an error that nobody sees is logged."""

    __slots__ = (
        *("__weakref__", "_callbacks", "_gate", "_unretrieved"),
        *("error", "events", "is_done", "label", "value"),
    )

    def __init__(self) -> None:
        self.is_done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.events: StreamEvents = ()
        self.label: tuple[str, str] | None = None  # a function, and the worker that runs it
        self._unretrieved: UnretrievedError | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._gate = threading.Lock()
        self._gate.acquire()

    def settle(self, value: Any = None, error: BaseException | None = None) -> bool:
        """Sets the value or the error, and runs the callbacks. False if one was set already."""
        with _lock:
            if self.is_done:
                return False
            if error is not None and self.label and not isinstance(error, StateError):
                self._unretrieved = UnretrievedError(*self.label, error)
            self.value, self.error, self.is_done = value, error, True
        self._gate.release()
        while self._callbacks:
            _run_logged(self._callbacks.pop(0))
        return True

    def when_done(self, callback: Callable[[], object]) -> None:
        with _lock:
            if not self.is_done:
                self._callbacks.append(callback)
                return
        _run_logged(callback)

    def wait(self, deadline: float = math.inf) -> bool:
        """False if `deadline` passed. It wakes now and then, in case Ctrl-C hit another thread."""
        while not self.is_done and (left := deadline - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, 0.5)):
                self._gate.release()
        return self.is_done

    def result(self) -> Any:
        if self.error is not None:
            self.dismiss()
            raise _fresh(self.error)
        return self.value

    def dismiss(self) -> None:
        """Says that somebody has seen to the error, if there is or will be one."""
        with _lock:
            self.label = None
            if self._unretrieved is not None:
                self._unretrieved.dismiss()


def _fresh(error: BaseException) -> BaseException:
    """A copy to raise. The original would gain a traceback, and so keep its waiters' locals."""
    with suppress(Exception):
        duplicate = copy.copy(error)
        if type(duplicate) is type(error) and str(duplicate) == str(error):
            duplicate.__cause__ = error.__cause__
            return duplicate.with_traceback(error.__traceback__)
    return error


def _run_logged(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        logging.getLogger("anyshard.rpc").exception("a future's callback failed")


def _raise_fresh(outcome: weakref.ref[Outcome], error: BaseException) -> None:
    if (found := outcome()) is not None:
        found.dismiss()
    raise _fresh(error)


class Future(torch.futures.Future[T]):
    """A `torch.futures.Future` that can be awaited and interrupted, and keeps exception types."""

    def __init__(self, accelerators: Sequence[torch.device] = (), level: int = -1) -> None:
        super().__init__()
        self._outcome, self._accelerators, self._level = Outcome(), accelerators, level
        self._landed: Sequence[torch.Tensor] = ()  # the reply's tensors on accelerators

    def done(self) -> bool:
        return self._outcome.is_done

    def wait(self) -> T:
        """The result, or its error. The call's timeout is the deadline."""
        if not self._outcome.is_done:
            with nullcontext() if self._level == pool.next_level() else pool.freeing_place():
                self._outcome.wait()
        return self.value()

    def value(self) -> T:
        if not self._outcome.is_done:
            raise StateError("the future is not done: call wait(), or check done() first")
        wait_events(self._outcome.events, self._landed, self._outcome.value)
        result: T = self._outcome.result()
        return result

    def then(self, callback: Callable[[Any], S]) -> Future[S]:
        """A future of `callback(self)`, which runs once this one is done."""
        if not callable(callback):
            raise InvalidTypeError(f"then takes a function of the future: got {callback!r}")
        following: Future[S] = Future(self._accelerators, self._level)
        following._outcome.label = "a future's callback", ""

        def run() -> None:
            try:
                wait_events(self._outcome.events, self._landed, self._outcome.value)
                result = callback(self)
            except BaseException as error:
                following.set_exception(also_runtime(error))
            else:
                following.set_result(result)

        self._outcome.when_done(partial(contexts.carrier(), run))
        return following

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._outcome.when_done(partial(contexts.carrier(), partial(callback, self)))

    def set_result(self, result: T) -> None:
        self._finish(result, None)

    def set_exception(self, result: Any) -> None:
        if not isinstance(result, BaseException):
            raise InvalidTypeError(f"set_exception takes an exception: got {result!r}")
        self._finish(None, result)

    def _finish(self, value: Any, error: BaseException | None) -> None:
        if self._outcome.is_done:
            raise StateError("the future has a result already")
        if error is not None:
            rpc_private.raise_on_wait(self, partial(_raise_fresh, weakref.ref(self._outcome)))
            # The collector can't see what PyTorch holds, so that must not lead back to frames.
            value = copy.copy(error) if _fresh(error) is not error else RuntimeError(repr(error))
        elif self._accelerators:
            self._outcome.events = record_events(self._accelerators)
        self._outcome._callbacks.insert(0, partial(super().set_result, value))
        self._outcome.settle(value, error)

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            loop, event = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(event.set)

            self._outcome.when_done(wake)
            yield from event.wait().__await__()
        return self.value()
