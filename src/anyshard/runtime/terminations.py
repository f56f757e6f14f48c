"""Notes a signal that asks the process to end, so that it can save first."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from anyshard.errors import InvalidValueError

_theirs: dict[int, Any] = {}  # the handlers that ours stands in front of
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
    if callable(theirs) and not (listeners and number == signal.SIGINT):
        theirs(number, frame)
    elif not listeners and theirs != signal.SIG_IGN:  # as in a forked child
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
