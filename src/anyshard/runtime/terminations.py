"""`StopSignals`: notes a signal that asks the process to end, so that a run can save first."""

from __future__ import annotations

import mmap
import multiprocessing.util
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.synchronize import Event
from typing import Any

from anyshard import patches
from anyshard.errors import InvalidValueError

_previous_handlers: dict[int, Any] = {}  # that ours stands in front of, by the signal's number
_running: set[int] = set()  # the signals whose previous handler is running
_open: weakref.WeakSet[StopSignals] = weakref.WeakSet()


class StopSignals:
    """While it is open and alive, its signals set `has_come`, and run the program's handler.

    What a signal would have done otherwise, such as end the process, is put off until `close`. It
    is dropped only if the program has heard that it should stop.
    """

    def __init__(self, signals: Iterable[int]) -> None:
        self.has_come, self.signals, self.pid = False, set(signals), os.getpid()
        self.put_off: set[int] = set()  # the signals that have come, and have had no effect yet
        self._is_heard = False
        if self.signals and threading.current_thread() is not threading.main_thread():
            raise InvalidValueError("only the main thread can catch signals; pass signals=()")
        # One byte that forked children share with this process. It turns 1 when they may be ended.
        self.is_closed = mmap.mmap(-1, 1)
        # At exit, multiprocessing runs this before it ends its daemons with SIGTERM.
        self._release_workers = multiprocessing.util.Finalize(
            self, self.is_closed.__setitem__, (0, 1), exitpriority=0
        )
        _open.add(self)
        for number in self.signals:
            patches.STOP_SIGNALS.install(lambda: _restore_all_handlers)
            patches.AFTER_FORK.install(_shield_loader_worker)
            _stand_in_front(number)

    def note_heard(self) -> None:
        """Records that the program has been told to stop, through this or any other listener."""
        for number in self.signals:
            for listener in _listeners(number):
                listener._is_heard = True

    def is_unheard(self) -> bool:
        """Whether `close` would let a signal take effect."""
        return bool(self.put_off) and not self._is_heard and self.pid == os.getpid()

    def close(self) -> None:
        # A handler that the program has put in front of ours has had its say already.
        caught = [number for number in self.signals if signal.getsignal(number) is _handle]
        _open.discard(self)
        self._release_workers()
        if threading.current_thread() is threading.main_thread():
            for number in self.signals:
                if not _listeners(number):
                    _restore_handler(number)
            if not any(other.signals for other in _open):
                patches.STOP_SIGNALS.undo()
        due = [number for number in caught if number in self.put_off] if self.is_unheard() else []
        self.put_off.clear()
        for number in due:
            os.kill(self.pid, number)  # a listener that is still open puts it off again


def _stand_in_front(number: int) -> None:
    try:
        if signal.getsignal(number) is not _handle:
            _previous_handlers[number] = signal.signal(number, _handle)
    except (OSError, ValueError, TypeError) as error:
        raise InvalidValueError(f"the signal {number!r} cannot be caught: {error}") from None


def _restore_handler(number: int) -> None:
    if signal.getsignal(number) is _handle:
        signal.signal(number, _previous_handlers[number] or signal.SIG_DFL)


def _restore_all_handlers() -> None:
    for number in _previous_handlers:
        _restore_handler(number)


def _listeners(number: int) -> list[StopSignals]:
    return [stop for stop in _open if number in stop.signals and stop.pid == os.getpid()]


def _handle(number: int, frame: Any) -> None:
    previous, listeners = _previous_handlers[number], _listeners(number)
    for listener in listeners:
        listener.has_come = True
    if number in _running:  # the program's handler has called what it replaced, which is this
        return
    would_interrupt_the_run = bool(listeners) and number == signal.SIGINT
    if callable(previous) and not would_interrupt_the_run:
        _running.add(number)
        try:
            previous(number, frame)
        finally:
            _running.discard(number)
    elif listeners:
        for listener in listeners:
            listener.put_off.add(number)
    elif previous != signal.SIG_IGN:  # as in a forked child
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _is_loader_done() -> bool:
    """In a DataLoader's worker: whether its loader has asked it to end, and may now signal it."""
    arguments = getattr(multiprocessing.current_process(), "_args", ())
    events: list[Any] = [each for each in arguments if isinstance(each, Event)]
    # `is_set` takes a lock, which the worker may have held when the signal came.
    return any(event._flag.get_value() for event in events)


def _shield_loader_worker() -> None:
    """Runs in each forked child. If that is a DataLoader's worker, it will ignore the signals.

    Launchers signal whole process groups, and a worker's death raises in the training loop. A
    worker begins by installing PyTorch's handlers, so ours follow that step. Unlike a signal mask,
    a handler does not pass to the programs that the worker starts.
    """
    parents = [stop for stop in _open if stop.signals and stop.pid == os.getppid()]

    def exit_once_closed(number: int, frame: Any) -> None:
        if _is_loader_done() or all(stop.is_closed[0] for stop in parents):
            os._exit(0)

    def followed_by_ours(install_pytorchs: Callable[[], None]) -> Callable[[], None]:
        def install_handlers() -> None:
            install_pytorchs()
            for number in {number for stop in parents for number in stop.signals}:
                signal.signal(number, exit_once_closed)

        return install_handlers

    if parents:
        patches.LOADER_WORKER_SIGNALS.try_install(followed_by_ours)
