"""`Backstop`: ends the process, with a message, when Python can no longer keep a deadline.

A launch blocks once the accelerator's queue is full, and some launchers, such as Inductor's, hold
the GIL meanwhile. If that queue is stuck behind a collective, no Python thread ever runs again.

`faulthandler.dump_traceback_later` needs no GIL, but a process has only one such timer, and people
who hunt a hang want it for themselves. PyTorch's own watchdog needs the GIL to write its report.
So we use two POSIX timers, which call C functions on threads of the C library: one prints the
message, and the other exits a moment later.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any

_CLOCK_MONOTONIC, _SIGEV_THREAD = 1, 2
_EXIT_STATUS = 1

_Times = ctypes.c_long * 4  # a struct itimerspec: the period and the delay, in seconds and ns


class _Notification(ctypes.Structure):
    """A struct sigevent that asks for `function(argument)` on a new thread."""

    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("kind", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("padding", ctypes.c_char * 40),
    )


class Backstop:
    """A countdown to the end of this process. `message` must have no percent sign."""

    def __init__(self, message: str) -> None:
        self._library = ctypes.PyDLL("librt.so.1", use_errno=True)
        self._library.strdup.restype = ctypes.c_void_p
        text = self._library.strdup(message.encode())  # which outlives the interpreter
        self._printer = self._timer(self._library.warnx, text)
        self._killer = self._timer(self._library["_exit"], _EXIT_STATUS)
        self.is_running = False

    def _timer(self, function: Any, argument: int) -> ctypes.c_void_p:
        address, timer = ctypes.cast(function, ctypes.c_void_p), ctypes.c_void_p()
        notification = _Notification(argument, 0, _SIGEV_THREAD, address)
        if self._library.timer_create(
            _CLOCK_MONOTONIC, ctypes.byref(notification), ctypes.byref(timer)
        ):
            raise OSError(ctypes.get_errno(), "cannot make a timer; see ulimit -i")
        return timer

    def restart(self, seconds: float) -> None:
        """Counts down from `seconds`, whatever was left."""
        self._set(self._printer, math.ceil(seconds))
        self._set(self._killer, math.ceil(seconds) + 1)
        self.is_running = True

    def stop(self) -> None:
        self._set(self._printer, 0)
        self._set(self._killer, 0)
        self.is_running = False

    def _set(self, timer: ctypes.c_void_p, seconds: int) -> None:
        self._library.timer_settime(timer, 0, _Times(0, 0, seconds, 0), None)
