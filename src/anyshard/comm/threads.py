"""Which thread is making a call, and whether another could be mistaken for it.

Threads have no identity across processes. But those that a program starts in the same way are of
one *kind* on every rank. Calls may have paired wrongly if one rank's caller is of a kind that is
also at work, and not the caller, on another rank.
"""

from __future__ import annotations

import functools
import inspect
import operator
import re
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import thread as pool
from types import CodeType, FrameType
from typing import Any

import msgspec

from anyshard.comm.votes import Answer
from anyshard.runtime import (
    autograd_private,
    collector,
)

MAIN = ""

_FOREIGN = "thread that the threading module did not start"
_AUTOGRAD = ("torch.autograd", "torch.autograd.graph")  # the modules that start a backward
_PATIENCE = 0.05  # seconds for a thread that has just finished its work to exit or go idle
# For each caller outside a pool: how many older threads of its kind were at work at its first call.
_places: weakref.WeakKeyDictionary[threading.Thread, int | None] = weakref.WeakKeyDictionary()


class ThreadCensus(msgspec.Struct, array_like=True):
    """A rank's vote about its threads: the caller's kind, and the kinds of others that may call."""

    own: str  # the caller's kind
    others: list[str]  # kinds of which another thread may be calling on the group
    identity: tuple[str, int] | None = None  # the caller's name, and its place among its kind


class DeviceBackward:
    """Holds a `DeviceThread` while autograd's thread for an accelerator runs a sharded backward.

    That thread can outlast a backward that fails. So calls run its `before_call` first, and a
    ShardedTensor's operators and `.grad` its `before_gradient_use`. See `fsdp/device_thread.py`.
    """

    thread: Any = None


device_backward = DeviceBackward()


def is_native(thread: threading.Thread) -> bool:
    """Whether native code has started the thread, as autograd does for each accelerator."""
    return isinstance(thread, threading._DummyThread)


def is_autograds(thread: threading.Thread) -> bool:
    """Whether the running `thread` is one that autograd has started for an accelerator."""
    return is_native(thread) and autograd_private.in_backward()


def calling_backward() -> set[int]:
    """The idents of the program's other threads that are in `backward` or `torch.autograd.grad`."""
    stacks, found = collector.other_stacks(), set()
    for thread in threading.enumerate():
        if thread.ident in stacks and not is_native(thread):
            frames = collector.callers_of(stacks[thread.ident])
            if any(frame.f_globals.get("__name__") in _AUTOGRAD for frame in frames):
                found.add(thread.ident)
    return found


def is_in_signal_handler() -> bool:
    """Whether the caller was reached from a signal's handler, which runs like a further thread.

    Python records that nowhere. But it passes a handler the frame that it has interrupted, so a
    handler's frame has its own caller as an argument.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        # Reading a frame's locals keeps their values alive, so only likely frames are read. A
        # handler may have replaced itself already, and is then known by its parameter's name.
        code = frame.f_code
        if code in handlers or any("frame" in n for n in code.co_varnames[: code.co_argcount]):
            for value in frame.f_locals.values():
                if any(each is caller for each in (value if type(value) is tuple else (value,))):
                    return True
        frame = caller
    return False


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = handler.__call__
    return getattr(handler, "__code__", None)


def own_kind(thread: threading.Thread) -> str:
    """The kind of the running `thread`. Autograd's device threads act for the main one."""
    if thread is threading.main_thread():
        return MAIN
    if is_autograds(thread):
        return MAIN
    kind = _kind(thread, sys._getframe()) or repr(thread.name)
    if thread not in _places:  # now, since it may have ended when a background call of its begins
        known = threading.enumerate()
        older = _kinds(known[: known.index(thread)] if thread in known else (), but=thread)
        _places[thread] = older.count(kind) if _task(sys._getframe()) is None else None
    return kind


def kind_of_other(ident: int, frame: FrameType) -> str:
    """The kind of another thread. One that native code started is taken for autograd's."""
    thread = next((each for each in threading.enumerate() if each.ident == ident), None)
    if thread is None or is_native(thread):
        return MAIN
    return _kind(thread, frame) or MAIN


def _kind(thread: threading.Thread, frame: FrameType | None) -> str | None:
    """Its class and name without numbers, and in a pool its task. None if it is not at work."""
    if thread is threading.main_thread():
        return MAIN
    if frame is None or (task := _task(frame)) == "":
        return None
    kind = f"{type(thread).__name__} {re.sub(r'[0-9]+', 'N', thread.name)!r}"
    if is_native(thread):
        kind = _FOREIGN
    return f"{kind} running {task}" if task else kind


def _task(innermost: FrameType) -> str | None:
    """The function that a ThreadPoolExecutor's thread runs, or "" if idle. None for any other."""
    inner: list[str] = []
    for frame in collector.callers_of(innermost):
        if frame.f_code is pool._worker.__code__:
            return inner[-2] if len(inner) > 1 else ""
        inner.append(frame.f_code.co_qualname)
    return None


def _kinds(threads: Iterable[threading.Thread], but: threading.Thread) -> list[str]:
    """The kind of each of `threads` that is at work."""
    others = [thread for thread in threads if thread is not but]
    stacks = collector.other_stacks() if others else {}
    return [kind for t in others if (kind := _kind(t, stacks.get(t.ident or 0))) is not None]


def on_a_shared_group(caller: threading.Thread, kind: str, kinds: set[str]) -> ThreadCensus:
    """The census for a group that any thread may use: all threads of the callers' `kinds`."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        known = threading.enumerate()
        at_work = set(_kinds(known, but=caller))
        # `threading` learns of a foreign thread only when that first asks for its own name.
        if _FOREIGN in kinds and collector.other_stacks().keys() - {t.ident for t in known}:
            at_work.add(_FOREIGN)
        others = kinds & at_work
        if not others or time.monotonic() > deadline:
            return ThreadCensus(kind, sorted(others))
        time.sleep(_PATIENCE / 10)


def on_its_own_group(
    caller: threading.Thread, kind: str, calling: Iterable[threading.Thread]
) -> ThreadCensus:
    """The census for a group that one thread owns: only the threads now `calling` on it count.

    A thread that is not in a pool also gives its name and its place among its kind. Either can
    differ between ranks by chance, so it is taken for another thread only if both do.
    """
    place = None if kind == MAIN else _places[caller]
    identity = None if place is None else (caller.name, place)
    return ThreadCensus(kind, sorted(set(_kinds(calling, but=caller))), identity)


def rivals(answers: Sequence[Answer[ThreadCensus]]) -> dict[str, list[int]]:
    """For each kind of calling thread, the other ranks that run a second thread of that kind."""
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
