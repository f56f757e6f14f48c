"""Which thread is making a call, and whether another could be mistaken for it.

Threads have no identity across processes. But those that a program starts in the same way are of
one *kind* on every rank. Calls may have paired wrongly if one rank's caller is of a kind that is
also at work, and not the caller, on another rank.
"""

from __future__ import annotations

import re
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import thread as pool

import msgspec

from anyshard.comm.votes import Answer

MAIN = ""

_PATIENCE = 0.05  # seconds for a thread that has just finished its work to exit or go idle


class Callers(msgspec.Struct, array_like=True):
    own: str
    others: list[str]


def kind_of(thread: threading.Thread) -> str:
    """Its class and name, without numbers. Autograd's device threads act for the main one."""
    if thread is threading.main_thread() or thread.name.startswith("Dummy-"):
        return MAIN
    return f"{type(thread).__name__} {re.sub(r'[0-9]+', 'N', thread.name)!r}"


def busy_kinds(caller: threading.Thread, kinds: set[str]) -> list[str]:
    """Those of `kinds` of which a thread other than `caller` is at work."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        others = (thread for thread in threading.enumerate() if thread is not caller)
        found = {kind for t in others if (kind := kind_of(t)) in kinds and not _is_idle(t)}
        if not found or time.monotonic() > deadline:
            return sorted(found)
        time.sleep(_PATIENCE / 10)


def _is_idle(thread: threading.Thread) -> bool:
    """Whether it has ended, or belongs to a ThreadPoolExecutor and is waiting for a task."""
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is None or frame.f_code is pool._worker.__code__


def rivals(answers: Sequence[Answer[Callers]]) -> dict[str, list[int]]:
    """Each kind of thread that calls on some rank, with the other ranks that have one besides."""
    found: dict[str, list[int]] = {}
    for callers, ranks in answers:
        for kind in callers.others:
            calling = {rank for other, by in answers if other.own == kind for rank in by}
            if doubtful := [rank for rank in ranks if len(calling) > (rank in calling)]:
                found.setdefault(kind, []).extend(doubtful)
    return found
