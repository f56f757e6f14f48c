"""Runs a function on a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(function: Callable[[], T], purpose: str) -> Future[T]:
    """Starts `function` on a daemon thread, so that it cannot keep a failed process alive."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    start_thread(run, purpose)
    return outcome


def start_thread(function: Callable[[], object], purpose: str) -> threading.Thread:
    """Starts `function` on a daemon thread, which prints any exception."""
    thread = threading.Thread(target=function, name=f"anyshard-{purpose}", daemon=True)
    thread.start()
    return thread


def join_all(threads: Iterable[threading.Thread], seconds: float) -> bool:
    """Waits for the threads, for `seconds` in all. Returns whether they have ended."""
    deadline, have_ended = time.monotonic() + seconds, True
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
        have_ended &= not thread.is_alive()
    return have_ended
