"""Holds off Python's cycle collector for a moment, where it would be slow or could deadlock."""

from __future__ import annotations

import gc
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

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

    It has two users: the diagnosis of a stall, and the checks that tell threads apart. They look
    into the frames only through `callers_of` and `locals_of`.
    """
    with _held_off():
        frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle with this frame would keep all their locals alive
    return frames


def callers_of(innermost: FrameType) -> list[FrameType]:
    """A frame of any thread, and then each that led to it."""
    frames = [innermost]
    with _held_off():
        while (caller := frames[-1].f_back) is not None:
            frames.append(caller)
    return frames


def locals_of(frame: FrameType) -> dict[str, Any]:
    with _held_off():
        return dict(frame.f_locals)


@contextmanager
def _held_off() -> Iterator[None]:
    """For looks at another thread's frames, within which Python 3.11 may start a collection.

    That can deadlock the interpreter. Or a finalizer lets the thread go on, and its frames are then
    read after they have been freed. A threshold of 0 holds even if someone enables the collector.
    """
    with _stacks_lock:
        thresholds = gc.get_threshold()
        try:
            gc.set_threshold(0)
            yield
        finally:
            gc.set_threshold(*thresholds)
