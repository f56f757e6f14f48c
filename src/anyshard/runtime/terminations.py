"""Notes a signal that asks the process to end, so that it can save first."""

from __future__ import annotations

import os
import signal
import threading
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

from anyshard.errors import InvalidValueError

_theirs: dict[int, Any] = {}  # the handlers that ours stands in front of
_running: set[int] = set()
_notices: weakref.WeakSet[Notice] = weakref.WeakSet()


class Notice:
    """While it is open and alive, its signals set `has_come`, and run the program's handler."""

    def __init__(self, signals: Iterable[int]) -> None:
        self.has_come, self.signals, self.pid = False, set(signals), os.getpid()
        if self.signals and threading.current_thread() is not threading.main_thread():
            raise InvalidValueError("only the main thread can catch signals; pass signals=()")
        _notices.add(self)
        for number in self.signals:
            try:
                if signal.getsignal(number) is not _handle:
                    _theirs[number] = signal.signal(number, _handle)
            except (OSError, ValueError, TypeError) as error:
                raise InvalidValueError(
                    f"the signal {number!r} cannot be caught: {error}"
                ) from None

    def close(self) -> None:
        _notices.discard(self)
        for number in self.signals if threading.current_thread() is threading.main_thread() else ():
            if not _listeners(number) and signal.getsignal(number) is _handle:
                signal.signal(number, _theirs[number] or signal.SIG_DFL)


def _listeners(number: int) -> list[Notice]:
    return [each for each in _notices if number in each.signals and each.pid == os.getpid()]


def _handle(number: int, frame: Any) -> None:
    theirs = _theirs[number]
    for notice in (listeners := _listeners(number)):
        notice.has_come = True
    if number in _running:  # the program's handler has called what it replaced, which is this
        return
    if callable(theirs) and not (listeners and number == signal.SIGINT):
        _running.add(number)
        try:
            theirs(number, frame)
        finally:
            _running.discard(number)
    elif not listeners and theirs != signal.SIG_IGN:  # as in a forked child
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _shield_loader() -> None:
    """Has a DataLoader's new worker end only when its parent says so.

    Launchers signal whole process groups, and a worker's death raises in the training loop.
    """
    numbers = {number for notice in _notices for number in notice.signals}
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if not numbers or "torch.utils.data.dataloader" not in names:
        return
    parent = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo(numbers).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    threading.Thread(target=wait, name="anyshard-signals", daemon=True).start()


os.register_at_fork(after_in_child=_shield_loader)
