"""Watches the collectives that are queued on an accelerator, and aborts those that cannot finish.

The host does not wait for them, so a thread keeps their deadline. It launches nothing. If a peer
dies or is too late, it aborts the communicators, which frees the accelerator but leaves garbage in
the results. The program may have computed with those by then, so `abort_state` makes that loud.

Behind the thread stands a `Backstop`, which the thread restarts at each tick. It ends the process
if the thread can't run, or if an abort does not free the accelerator.
"""

from __future__ import annotations

import copy
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist

from anyshard import patches
from anyshard.comm import abort_state
from anyshard.comm.call_channel import CallChannel
from anyshard.comm.connections import GRACE
from anyshard.comm.group_state import GroupState
from anyshard.comm.pending import TICK, Communicators, PendingCollective
from anyshard.errors import AnyshardError, PeerError
from anyshard.runtime import devices
from anyshard.runtime.backstop import Backstop
from anyshard.runtime.threads import join_all, start_thread

BACKSTOP_MARGIN = 20.0  # seconds beyond the deadline
_LAST_WORDS = (
    "anyshard is ending this process: a collective on its accelerator has not been seen to finish "
    "within ANYSHARD_TIMEOUT, and either Python can't run or an abort has not helped. Another rank "
    "has probably died; see its log"
)


class _Retired(NamedTuple):
    """Communicators that `end` will close or abort, once their pending collectives have landed."""

    group: GroupState
    communicators: Communicators
    end: Callable[[], None]


class _Watched:
    """All that the thread watches. A process has one, since its jobs share the accelerator."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.pending: dict[GroupState, list[PendingCollective]] = {}  # in the order of launch
        self.aborted: list[PendingCollective] = []  # that the accelerator has yet to get past
        self.retired: list[_Retired] = []
        self.groups: weakref.WeakSet[GroupState] = weakref.WeakSet()  # that may get garbage
        self.watcher: threading.Thread | None = None
        self.enders: list[threading.Thread] = []  # that close or abort communicators
        self.is_leaving = False


_watched = _Watched()


@cache
def _backstop() -> Backstop:
    return Backstop(_LAST_WORDS)


@contextmanager
def launching(
    channel: CallChannel, communicators: Communicators, is_awaited: bool
) -> Iterator[PendingCollective]:
    """Watches what the block launches, on the stream that is current at its end.

    With `is_awaited`, the host then waits for it. Otherwise the program gets results that are not
    there yet.
    """
    collective, group = PendingCollective(channel, communicators), channel.group
    channel.launched_among = channel.launched_among or []
    with _watched.changed:
        _wake_watcher(channel.timeout)
        if not group.is_independent:  # whose calls wait for their pending collectives
            _watched.groups.add(group)
        _watched.pending.setdefault(group, []).append(collective)
    try:
        yield collective
    except RuntimeError as error:
        if collective.error is None and isinstance(error, dist.DistError):
            channel.give_up(group.rank_set - {group.rank}, error)
        if collective.error is None:
            raise
    finally:
        collective.note_launched()
    if is_awaited:
        collective.wait()
        _forget(group, {collective} if collective.error is None else set())
    elif collective.error is None:
        collective.is_exposed, group.last_exposed = True, channel.number
    if collective.error is not None:
        raise copy.copy(collective.error)


def retire(group: GroupState, communicators: Communicators, is_orderly: bool) -> None:
    """Closes or aborts communicators, once the group's pending collectives have ended."""
    end = communicators.close if is_orderly else communicators.abort
    with _watched.changed:
        if not all(collective.is_completed() for collective in _watched.pending.get(group, ())):
            _watched.retired.append(_Retired(group, communicators, end))
            return
    _start_ending(end).join(5 * GRACE)


def pending(group: GroupState | None = None) -> list[PendingCollective]:
    """The pending collectives of one group, or of all groups."""
    with _watched.changed:
        if group is not None:
            return list(_watched.pending.get(group, ()))
        return [collective for some in _watched.pending.values() for collective in some]


def close(group: GroupState) -> None:
    """Waits for the group's pending collectives and old communicators, and stops watching it."""

    def is_idle() -> bool:
        is_retiring = any(each.group is group for each in _watched.retired)
        return group not in _watched.pending and not is_retiring

    with _watched.changed:
        timeout = max((collective.channel.timeout for collective in pending(group)), default=0)
        _watched.changed.wait_for(is_idle, timeout + 5 * GRACE)
        _watched.groups.discard(group)


def listen(group: GroupState) -> None:
    """Aborts the group's pending collectives if another rank has aborted its own."""
    if error := abort_state.read_notices(group):
        abort(group, error)


def catch_up() -> None:
    """Reads other ranks' aborts, and waits a few seconds for orphaned collectives to end."""
    with _watched.changed:
        groups = list(_watched.groups)
    for group in groups:
        if (connections := group.shared.connections) is not None:
            connections.pump(0, connections.news)
        listen(group)
        for collective in pending(group):
            if collective.doubted_at is not None or collective.is_orphaned():
                collective.is_over.wait(collective.channel.timeout)


def check_not_aborted(action: str) -> None:
    """Waits for the accelerator's collectives, and raises if one of them has left garbage."""
    for collective in pending():
        collective.wait()
    catch_up()
    abort_state.flag.check(action)


class _StepGuard:
    """Keeps optimizers from stepping after an abort. See `patches.OptimizerHooks`."""

    def before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        catch_up()
        abort_state.flag.check_step(optimizer)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        pass


def _wake_watcher(timeout: float) -> None:
    if not _backstop().is_running:  # here, since the watcher may never get the GIL again
        _backstop().restart(timeout + BACKSTOP_MARGIN)
    if _watched.watcher is None or not _watched.watcher.is_alive():
        _watched.is_leaving = False
        _watched.watcher = start_thread(_watch, "watcher")
        _install_hooks()
    _watched.changed.notify_all()


@cache
def _install_hooks() -> None:
    patches.AT_EXIT.install(_leave)
    patches.OPTIMIZER_HOOKS.install(abort_state.flag, _StepGuard())


def _leave() -> None:
    """At exit, waits for pending collectives, closes the communicators, and ends our threads.

    Peers need the collectives. A thread that is inside PyTorch when Python ends would crash it.
    """
    watcher, changed = _watched.watcher, _watched.changed
    if watcher is None or not watcher.is_alive():  # as in a forked child
        return
    has_crashed = hasattr(sys, "last_value")
    with changed:
        # Each pending collective has its deadline, but a crashed program is not kept that long.
        changed.wait_for(lambda: not _watched.pending, 5 * GRACE if has_crashed else None)
        for some in _watched.pending.values():
            some[0].channel.connections.interrupt("this process is leaving the job")
        changed.wait_for(lambda: not (_watched.pending or _watched.retired), 5 * GRACE)
        groups = list(_watched.groups)
    for group in groups:
        if not group.callers:
            group.release_transports()
    with changed:
        _watched.is_leaving = True
        changed.notify_all()
    join_all([watcher, *_watched.enders], 5 * GRACE)


def _has_work() -> bool:
    return bool(_watched.pending or _watched.retired or _watched.aborted)


def _watch() -> None:
    while True:
        with _watched.changed:
            _restart_backstop()
            _watched.changed.notify_all()
            _watched.changed.wait_for(
                lambda: _has_work() or _backstop().is_running or _watched.is_leaving
            )
            if _watched.is_leaving:
                return
        time.sleep(TICK)
        _tick()


def _restart_backstop() -> None:
    if _watched.aborted:  # it runs on until the accelerator is free
        return
    if collectives := pending():
        timeout = max(collective.channel.timeout for collective in collectives)
        _backstop().restart(timeout + BACKSTOP_MARGIN)
    else:
        _backstop().stop()


def _tick() -> None:
    for group in list(_watched.pending):
        try:
            _look_after(group)
        except Exception as error:  # this thread must go on, since it keeps every deadline
            abort(group, PeerError(f"rank {group.rank} could not watch its peers: {error}"))
    for collective in list(_watched.aborted):
        if collective.is_completed() or collective.fault:
            _watched.aborted.remove(collective)
    for retired in list(_watched.retired):
        if all(each.communicators is not retired.communicators for each in pending(retired.group)):
            _start_ending(retired.end).join(GRACE)
            _watched.retired.remove(retired)


def _look_after(group: GroupState) -> None:
    collectives = pending(group)
    for device in {collective.communicators.device for collective in collectives}:
        devices.prepare_to_poll(device)
    completed = {collective for collective in collectives if collective.is_completed()}
    if len(completed) < len(collectives):
        oldest = next(collective for collective in collectives if collective not in completed)
        if completed:
            oldest.since = time.monotonic()
        try:
            oldest.check()
        except AnyshardError as error:
            return abort(group, error)
    _forget(group, completed)


def abort(group: GroupState, error: AnyshardError) -> None:
    """Aborts the group's pending collectives.

    The abort flag is set before any wait for them returns.
    """
    collectives = pending(group)
    unfinished = [collective for collective in collectives if not collective.is_completed()]
    for collective in unfinished:
        collective.error = error
    if unfinished:
        is_exposed = any(collective.is_exposed for collective in unfinished)
        abort_state.declare(group, unfinished[0].channel.number, error, is_exposed)
    for communicators in {collective.communicators for collective in unfinished}:
        _start_ending(communicators.abort)
    _watched.aborted.extend(unfinished)
    _forget(group, set(collectives))


def _start_ending(end: Callable[[], None]) -> threading.Thread:
    """Runs `end` on a new thread, since NCCL may wait for the device or for a connection."""
    thread = start_thread(end, "abort")
    with _watched.changed:
        _watched.enders = [*filter(threading.Thread.is_alive, _watched.enders), thread]
    return thread


def _forget(group: GroupState, collectives: Set[PendingCollective]) -> None:
    with _watched.changed:
        if rest := [each for each in pending(group) if each not in collectives]:
            _watched.pending[group] = rest
        else:
            _watched.pending.pop(group, None)
        _watched.changed.notify_all()
    for collective in collectives:
        collective.is_over.set()
