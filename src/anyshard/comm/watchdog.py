"""Watches the collectives that are queued on an accelerator, and aborts those that cannot finish.

The host does not wait for them, so a thread keeps their deadline. It launches nothing. If a peer
dies or is too late, it aborts the communicator, which frees the accelerator but leaves garbage in
the results. The program may have computed with those by then, so `abort_state` makes that loud.
"""

from __future__ import annotations

import copy
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Set
from concurrent import futures
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from anyshard import patches
from anyshard.comm import abort_state
from anyshard.comm.call_channel import CallChannel
from anyshard.comm.connections import GRACE
from anyshard.comm.group_state import GroupState
from anyshard.errors import AnyshardError, PeerError
from anyshard.runtime import (
    devices,
)
from anyshard.runtime.threads import in_thread

_TICK = 0.1  # seconds

_lock = threading.Condition()
_pending: dict[GroupState, list[PendingCollective]] = {}  # in the order of launch
_groups: weakref.WeakSet[GroupState] = weakref.WeakSet()  # whose results may be garbage
_retired: list[
    tuple[GroupState, Callable[[], None]]
] = []  # aborts that wait for pending collectives to land
_threads: list[threading.Thread] = []


class PendingCollective:
    """What one call has launched on one stream."""

    def __init__(
        self, channel: CallChannel, device: torch.device, abort: Callable[[], None]
    ) -> None:
        self.channel, self.device, self.abort = channel, device, abort
        self.since = time.monotonic()  # when it was launched, or the one before it landed
        self.is_launched = False
        self.event: torch.Event | None = None  # at its end
        self.is_exposed = False  # whether the program can get at its results before they are done
        self.doubted_at: float | None = None  # since a peer has left that it may be waiting for
        self.error: AnyshardError | None = None
        self.fault = ""  # what the accelerator said, if it could not be polled
        self.held: Any = None  # memory that it uses on a side stream, until `join`
        self.is_over = threading.Event()

    def is_completed(self) -> bool:
        try:
            return self.is_launched and (self.event is None or self.event.query())
        except RuntimeError as error:
            self.fault = str(error).partition("\n")[0]
            return False

    def is_orphaned(self) -> bool:
        """Whether a later call failed before any vote confirmed that every rank launched this one.

        It may then never finish.
        """
        return self.channel.group.last_vote <= self.channel.number <= self.channel.group.failed_in

    def join(self, *streams: torch.Stream) -> None:
        """Makes `streams` wait for the collective.

        Memory allocated on one of them may then be freed.
        """
        assert self.event is not None
        for stream in streams:
            stream.wait_event(self.event)
        self.held = None

    def wait(self) -> None:
        """Blocks the host until the collective has completed or has been aborted."""
        if self.event is not None:
            self.event.synchronize()


@contextmanager
def launching(
    channel: CallChannel, device: torch.device, abort: Callable[[], None], is_awaited: bool
) -> Iterator[PendingCollective]:
    """Watches what the block launches, on the stream that is current at its end.

    With `is_awaited`, the host then waits for it. Otherwise the program gets results that are not
    there yet.
    """
    collective, group, channel.launched_among = (
        PendingCollective(channel, device, abort),
        channel.group,
        [],
    )
    with _lock:
        if not group.is_independent:  # whose calls wait for their pending collectives
            _groups.add(group)
        _pending.setdefault(group, []).append(collective)
        _wake_watcher()
    try:
        yield collective
    except RuntimeError as error:
        if collective.error is None and isinstance(error, dist.DistError):
            channel.give_up(group.rank_set - {group.rank}, error)
        if collective.error is None:
            raise
    finally:
        collective.event, collective.is_launched = devices.record_event(device), True
    if is_awaited:
        collective.wait()
        _forget(group, {collective} if collective.error is None else set())
    elif collective.error is None:
        collective.is_exposed, group.last_exposed = True, channel.number
    if collective.error is not None:
        raise copy.copy(collective.error)


def retire(group: GroupState, abort: Callable[[], None]) -> None:
    """Calls `abort` on a communicator once the group's pending collectives have ended."""
    with _lock:
        if is_pending := not all(
            collective.is_completed() for collective in _pending.get(group, ())
        ):
            _retired.append((group, abort))
    if not is_pending:
        futures.wait([_start_abort(abort)], 5 * GRACE)


def pending(group: GroupState | None = None) -> list[PendingCollective]:
    """The pending collectives of one group, or of all groups."""
    with _lock:
        return [f for key, some in _pending.items() if group in (None, key) for f in some]


def close(group: GroupState) -> None:
    """Waits for the group's pending collectives and old communicators, and stops watching it."""
    with _lock:
        _lock.wait_for(
            lambda: group not in _pending and all(each is not group for each, _ in _retired),
            max((collective.channel.timeout for collective in pending(group)), default=0)
            + 5 * GRACE,
        )
        _groups.discard(group)


def listen(group: GroupState) -> None:
    """Aborts the group's pending collectives if another rank has aborted its own."""
    if error := abort_state.read_notices(group):
        abort(group, error)


def catch_up() -> None:
    """Reads other ranks' aborts, and waits a few seconds for orphaned collectives to end."""
    with _lock:
        groups = list(_groups)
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

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        catch_up()
        abort_state.flag.check_step(optimizer)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        pass


def _wake_watcher() -> None:
    if not (_threads and _threads[0].is_alive()):
        _threads[:] = [threading.Thread(target=_watch, name="anyshard-watcher", daemon=True)]
        _threads[0].start()
        _install_hooks()
    _lock.notify_all()


@cache
def _install_hooks() -> None:
    patches.AT_EXIT.install(_leave)
    patches.OPTIMIZER_HOOKS.install(abort_state.flag, _StepGuard())


def _leave() -> None:
    """Waits for pending collectives at exit.

    Peers need them, and a thread left in torch would crash.
    """
    if not _threads[0].is_alive():  # in a forked child
        return
    with _lock:
        # Each pending collective has its deadline; but a program that has crashed is not kept that
        # long.
        _lock.wait_for(lambda: not _pending, 5 * GRACE if hasattr(sys, "last_value") else None)
        for some in _pending.values():
            some[0].channel.connections.interrupt("this process is leaving the job")
        _lock.wait_for(lambda: not (_pending or _retired), 5 * GRACE)


def _watch() -> None:
    while True:
        with _lock:
            _lock.notify_all()
            _lock.wait_for(lambda: bool(_pending or _retired))
        time.sleep(_TICK)
        for group in list(_pending):
            try:
                _look_after(group)
            except Exception as error:  # this thread must go on, since it keeps every deadline
                abort(group, PeerError(f"rank {group.rank} could not watch its peers: {error}"))
        for entry in list(_retired):
            if not any(collective.abort == entry[1] for collective in pending(entry[0])):
                futures.wait([_start_abort(entry[1])], GRACE)
                _retired.remove(entry)


def _look_after(group: GroupState) -> None:
    collectives = pending(group)
    for device in {collective.device for collective in collectives}:
        devices.prepare_to_poll(device)
    completed = {collective for collective in collectives if collective.is_completed()}
    if len(completed) < len(collectives):
        oldest = next(collective for collective in collectives if collective not in completed)
        if completed:
            oldest.since = time.monotonic()
        try:
            _check(oldest)
        except AnyshardError as error:
            return abort(group, error)
    _forget(group, completed)


def _check(collective: PendingCollective) -> None:
    """Raises if the pending collective will not complete."""
    channel, group, now = collective.channel, collective.channel.group, time.monotonic()
    if collective.fault:
        raise PeerError(f"rank {group.rank} lost its accelerator: {collective.fault}", [group.rank])
    if now - collective.since < _TICK:
        return
    peers = set().union(*channel.launched_among or ()) - {group.rank}
    channel.connections.pump(0, channel.connections.news)
    if error := abort_state.read_notices(group):
        raise error
    is_orphaned = collective.is_orphaned()
    if collective.doubted_at is None and (is_orphaned or channel.have_left(peers)):
        collective.doubted_at = now
    # A peer may finish its side and leave a moment before ours is seen to be done.
    is_hopeless = collective.doubted_at is not None and now - collective.doubted_at > 2 * GRACE
    if is_hopeless and is_orphaned and group.last_failure is not None:
        raise copy.copy(group.last_failure)
    if is_hopeless or channel.is_given_up() or channel.is_overdue(peers, now - collective.since):
        collective.doubted_at = now
        channel.give_up(peers, has_timed_out=now - collective.since > channel.timeout)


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
    for each in {collective.abort for collective in unfinished}:
        _start_abort(each)
    _forget(group, set(collectives))


def _start_abort(abort: Callable[[], None]) -> futures.Future[None]:
    """Aborts on a new thread, since NCCL's abort may wait for another abort or for a connection."""
    return in_thread(abort, "abort")


def _forget(group: GroupState, collectives: Set[PendingCollective]) -> None:
    with _lock:
        if rest := [
            collective for collective in _pending.get(group, ()) if collective not in collectives
        ]:
            _pending[group] = rest
        else:
            _pending.pop(group, None)
        _lock.notify_all()
    for collective in collectives:
        collective.is_over.set()
