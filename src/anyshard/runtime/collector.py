"""Holds off Python's cycle collector for a moment, where it would be slow or could deadlock."""

from __future__ import annotations

import gc
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_LONGEST_PAUSE = 2.0  # seconds

_paused_at: float | None = None
_stacks_lock = threading.RLock()


@contextmanager
def paused() -> Iterator[None]:
    """Turns the collector off until the end of the block, or until `limit_pause` ends the pause.

    Thousands of short-lived objects set off full collections, which can cost more than the move.
    """
    global _paused_at
    if not gc.isenabled():
        yield
        return
    gc.disable()
    _paused_at = time.monotonic()
    try:
        yield
    finally:
        _paused_at = None
        gc.enable()


def limit_pause() -> None:
    """Ends a pause that has lasted too long. Waits call it, as other threads may make garbage."""
    global _paused_at
    paused_at = _paused_at
    if paused_at is not None and time.monotonic() > paused_at + _LONGEST_PAUSE:
        _paused_at = None
        gc.enable()


def other_stacks() -> dict[int, FrameType]:
    """The innermost frame of every other thread, by the thread's ident.

    It has two users: the diagnosis of a stall, and the check that tells threads apart.

    Before Python 3.11.9, a collection within `_current_frames` can deadlock the interpreter. A
    threshold of 0 prevents one, even if another thread enables the collector meanwhile.
    """
    with _stacks_lock:
        thresholds = gc.get_threshold()
        try:
            gc.set_threshold(0)
            frames = sys._current_frames()
        finally:
            gc.set_threshold(*thresholds)
    del frames[threading.get_ident()]  # a cycle with this frame would keep all their locals alive
    return frames
