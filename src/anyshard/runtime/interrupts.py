"""Ctrl-C: counts it, and holds it back while a call's bookkeeping is half done.

A rank that catches KeyboardInterrupt may skip a collective call, and its next one would then pair
with the call that the others are still making. Only a signal handler can know that this happened.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # signal.getsignal costs as much as a small move
import _thread
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

_MAIN = threading.main_thread
_DEFAULT = _signal.default_int_handler
_MOST_RETRIES = 20  # after which Ctrl-C breaks into a finalizer that may be stuck


class _State:
    count = 0  # how often the program's handler has raised
    retries = 0
    is_held = False
    pending: Callable[[], None] | None = None


class _Handler:
    """Stands in front of the handler that the program has for SIGINT."""

    def __init__(self, theirs: Callable[[int, Any], object]) -> None:
        self._theirs = theirs

    def __call__(self, number: int, frame: Any) -> None:
        if _State.is_held and _State.pending is None:  # a second Ctrl-C gets through anywhere
            _State.pending = partial(self._run, number, frame)
        elif self._theirs is _DEFAULT and _State.retries < _MOST_RETRIES and _in_finalizer(frame):
            _State.retries += 1
            _thread.start_new_thread(_signal_again, (number,))
        else:
            _State.retries = 0
            self._run(number, frame)

    def _run(self, number: int, frame: Any) -> None:
        was_held, _State.is_held, _State.pending = _State.is_held, False, None
        try:
            self._theirs(number, frame)
        except BaseException:
            _State.count += 1
            raise
        finally:
            _State.is_held = was_held


def _in_finalizer(frame: Any) -> bool:
    """Whether Python would swallow an exception that was raised here, and so lose the Ctrl-C."""
    while frame is not None:
        is_weakrefs = frame.f_globals.get("__name__") in ("weakref", "_weakrefset")
        if is_weakrefs or frame.f_code.co_name == "__del__":
            return True
        frame = frame.f_back
    return False


def _signal_again(number: int) -> None:
    time.sleep(0.002)
    signal.pthread_kill(_MAIN().ident or 0, number)


def count() -> int:
    return _State.count


def watch() -> None:
    """Puts our handler in front of the program's, unless it is there already."""
    theirs = _signal.getsignal(_signal.SIGINT)
    if (
        type(theirs) is _Handler
        or not callable(theirs)
        or threading.current_thread() is not _MAIN()
    ):
        return
    # `asyncio.run` takes over only from Python's default handler, and later looks for its own.
    if getattr(getattr(theirs, "func", None), "__module__", "") != "asyncio.runners":
        signal.signal(signal.SIGINT, ours := _Handler(theirs))
        if theirs is signal.default_int_handler:
            signal.default_int_handler = ours  # type: ignore[assignment]


def hold(is_held: bool) -> bool:
    """Holds Ctrl-C back, or lets it in again. Returns the setting to go back to.

    Signals are handled only in the main thread, so it does nothing in any other.
    """
    if threading.get_ident() != _MAIN().ident:
        return False
    was_held, _State.is_held = _State.is_held, is_held
    if is_held:
        watch()
    elif _State.pending is not None:
        _State.pending()
    return was_held


def deliver() -> None:
    """Lets in a Ctrl-C that was held back. For places at which a call may fail anyway."""
    if _State.pending is not None and threading.get_ident() == _MAIN().ident:
        _State.pending()
