"""Ctrl-C: counts it, and defers it while a call's bookkeeping is half done.

Ranks pair their collective calls by counting them. A rank that catches KeyboardInterrupt may have
skipped a call, and its next one would then pair with the call that the others are still making.

Catching the exception inside our calls is not enough, since Ctrl-C may strike between two of them.
Blocking the signal is no good either, since a long wait must stay interruptible. So we install a
handler that counts each Ctrl-C, and ranks refuse further calls until a barrier. Within a call the
handler only takes note, and the exception is raised at the next wait, where a call may fail anyway.

The handler replaces only Python's default one. A program that has set its own keeps it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # signal.getsignal costs as much as a small move
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from anyshard import patches


class _InterruptState:
    count = 0  # how often the handler has raised
    is_deferring = False
    is_pending = False  # a Ctrl-C has come, and has yet to be raised


_SIGINT = _signal.SIGINT
_FINALIZERS = (
    "__del__",
    "_finalizer",  # as anyshard's own are called
    "finalize.__call__",
    "WeakSet.__init__.<locals>._remove",
    "Dictionary.__init__.<locals>.remove",
)
_jobs: weakref.WeakSet[Any] = weakref.WeakSet()  # the open ones that have several ranks


def count() -> int:
    """How often Ctrl-C has raised KeyboardInterrupt through our handler."""
    return _InterruptState.count


def start_counting(job: object) -> None:
    """Keeps the handler installed until `stop_counting` is called for every job."""
    _jobs.add(job)
    _install()


def stop_counting(job: object) -> None:
    _jobs.discard(job)
    if not _jobs and _is_main_thread():
        patches.CTRL_C.undo()


def deliver() -> None:
    """Raises a Ctrl-C that was deferred. For places at which a call may fail anyway."""
    if _InterruptState.is_pending and _is_main_thread():
        _raise()


class deferred:
    """Within this block, Ctrl-C raises only at `deliver` or at the end.

    A second one raises at once.

    With `is_deferring=False`, it lets Ctrl-C in again for a part of such a block.
    """

    __slots__ = ("_is_deferring", "_was_deferring")

    def __init__(self, is_deferring: bool = True) -> None:
        self._is_deferring = is_deferring

    def __enter__(self) -> None:
        # Python handles signals only in the main thread.
        self._was_deferring = _InterruptState.is_deferring if _is_main_thread() else None
        if self._was_deferring is None:
            return
        if not self._is_deferring:
            deliver()
        elif not self._was_deferring and _signal.getsignal(_SIGINT) is not _handle and _jobs:
            _install()  # the program may have put Python's default back since the last call
        _InterruptState.is_deferring = self._is_deferring

    def __exit__(self, *_: object) -> None:
        if self._was_deferring is not None:
            _InterruptState.is_deferring = self._was_deferring
            if _InterruptState.is_pending and not self._was_deferring:
                _raise()


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _handle(number: int, frame: FrameType | None) -> None:
    if (_InterruptState.is_deferring or _is_in_finalizer(frame)) and not _InterruptState.is_pending:
        _InterruptState.is_pending = True
    else:
        _raise()


def _is_in_finalizer(frame: FrameType | None) -> bool:
    """Whether Python would print an exception that is raised in `frame`, and then drop it."""
    return frame is not None and frame.f_code.co_qualname.endswith(_FINALIZERS)


def _raise() -> None:
    _InterruptState.is_pending = False
    _InterruptState.count += 1
    raise KeyboardInterrupt


def _install() -> None:
    if _signal.getsignal(_SIGINT) is signal.default_int_handler and _is_main_thread():
        patches.CTRL_C.undo()  # if it was installed, it has been replaced since
        patches.CTRL_C.install(_replace_default_handler)


def _replace_default_handler() -> Callable[[], None]:
    def restore() -> None:
        if signal.getsignal(signal.SIGINT) is _handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, _handle)
    return restore
