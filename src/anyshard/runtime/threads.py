"""Runs a function on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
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

    threading.Thread(target=run, name=f"anyshard-{purpose}", daemon=True).start()
    return outcome
