"""Which thread is making a call, and whether another could be mistaken for it.

Threads have no identity across processes. But those that a program starts in the same way are of
one *kind* on every rank. Calls may have paired wrongly if one rank's caller is of a kind that is
also at work, and not the caller, on another rank.
"""

from __future__ import annotations

import operator
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import thread as pool

import msgspec

from anyshard.comm.votes import Answer
from anyshard.runtime import patches, torch_private

MAIN = ""

_FOREIGN = "thread that the threading module did not start"
_PATIENCE = 0.05  # seconds for a thread that has just finished its work to exit or go idle
_places: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()


class Callers(msgspec.Struct, array_like=True):
    """What a rank says about its threads."""

    own: str  # the caller's kind
    others: list[str]  # kinds of which another thread may be calling on the group
    identity: tuple[str, int] | None = None  # the caller's name, and its place among its kind


def own_kind(thread: threading.Thread) -> str:
    """The kind of the running `thread`. Autograd's device threads act for the main one."""
    if thread is threading.main_thread():
        return MAIN
    if thread.name.startswith("Dummy-") and torch_private.in_backward():
        return MAIN
    return _kind(thread) or repr(thread.name)


def _kind(thread: threading.Thread) -> str | None:
    """Its class and name without numbers, and in a pool its task. None if it is not at work."""
    if thread is threading.main_thread():
        return MAIN
    is_alive, task = _activity(thread)
    kind = f"{type(thread).__name__} {re.sub(r'[0-9]+', 'N', thread.name)!r}"
    if isinstance(thread, threading._DummyThread):
        kind = _FOREIGN
    return None if not is_alive or task == "" else kind + (f" running {task}" if task else "")


def _activity(thread: threading.Thread) -> tuple[bool, str | None]:
    """Whether it runs Python code; and in a ThreadPoolExecutor, its task's function or else ""."""
    is_running, codes = thread.ident == threading.get_ident(), []
    frame = sys._getframe(1) if is_running else patches.other_stacks().get(thread.ident or 0)
    while frame is not None:
        codes.append(frame.f_code)
        frame = frame.f_back
    if pool._worker.__code__ not in codes:
        return bool(codes), None
    inner = codes[: codes.index(pool._worker.__code__)]
    return True, inner[-2].co_qualname if len(inner) > 1 else ""


def on_a_shared_group(caller: threading.Thread, kind: str, kinds: set[str]) -> Callers:
    """Any thread of one of the callers' `kinds` might be about to use the group."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        known = threading.enumerate()
        at_work = _kinds(known, but=caller)
        # `threading` learns of a foreign thread only when that first asks for its own name.
        if _FOREIGN in kinds and patches.other_stacks().keys() - {t.ident for t in known}:
            at_work.add(_FOREIGN)
        others = kinds & at_work
        if not others or time.monotonic() > deadline:
            return Callers(kind, sorted(others))
        time.sleep(_PATIENCE / 10)


def on_its_own_group(
    caller: threading.Thread, kind: str, calling: Iterable[threading.Thread]
) -> Callers:
    """Other threads are expected to have other groups, so only those `calling` on this one count.

    A thread that is not in a pool also says which of its kind it is, in two ways that can each
    differ between ranks by chance.
    """
    identity = None
    if kind != MAIN and _activity(caller)[1] is None:
        if caller not in _places:
            alike = [t for t in threading.enumerate() if t is caller or _kind(t) == kind]
            _places[caller] = alike.index(caller)
        identity = caller.name, _places[caller]
    return Callers(kind, sorted(_kinds(calling, but=caller)), identity)


def _kinds(threads: Iterable[threading.Thread], but: threading.Thread) -> set[str]:
    return {kind for t in threads if t is not but and (kind := _kind(t)) is not None}


def rivals(answers: Sequence[Answer[Callers]]) -> dict[str, list[int]]:
    """Each kind of thread that calls on some rank, with the other ranks that have one besides."""
    found: dict[str, set[int]] = {}
    for callers, ranks in answers:
        for kind in callers.others:
            calling = {rank for other, by in answers if other.own == kind for rank in by}
            if doubtful := [rank for rank in ranks if len(calling) > (rank in calling)]:
                found.setdefault(kind, set()).update(doubtful)
        first = next(other for other, _ in answers if other.own == callers.own).identity
        if first and callers.identity and all(map(operator.ne, first, callers.identity)):
            found.setdefault(callers.own, set()).update(ranks)
    return {kind: sorted(ranks) for kind, ranks in found.items()}
