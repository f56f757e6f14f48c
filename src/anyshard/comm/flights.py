"""Collectives that an accelerator has been given and has not finished, and their watcher.

The host does not wait for them, so a thread keeps their deadline. It launches nothing. If a peer
dies or is too late, it aborts the communicator, which frees the accelerator but leaves garbage in
the results. The program may have computed with those by then, so `damage` makes that loud.
"""

from __future__ import annotations

import atexit
import copy
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from anyshard.comm import damage
from anyshard.comm.connections import GRACE
from anyshard.comm.mail import Mail
from anyshard.comm.members import Members
from anyshard.errors import AnyshardError, PeerError
from anyshard.runtime import devices, patches, torch_private

_TICK = 0.1  # seconds

_lock = threading.Condition()
_flying: dict[Members, list[Flight]] = {}  # in the order of launch
_groups: weakref.WeakSet[Members] = weakref.WeakSet()  # whose results may be garbage
_retired: list[tuple[Members, Callable[[], None]]] = []  # aborts that wait for flights to land
_threads: list[threading.Thread] = []


class Flight:
    """What one call has launched on one stream."""

    def __init__(self, mail: Mail, device: torch.device, abort: Callable[[], None]) -> None:
        self.mail, self.device, self.abort = mail, device, abort
        self.since = time.monotonic()  # when it was launched, or the one before it landed
        self.is_launched = False
        self.event: torch.Event | None = None  # at its end
        self.is_exposed = False  # whether the program can get at its results before they are done
        self.doubted_at: float | None = None  # since a peer has left that it may be waiting for
        self.error: AnyshardError | None = None
        self.fault = ""  # what the accelerator said, if it could not be polled
        self.held: Any = None  # memory that it uses on a side stream, until `join`
        self.is_over = threading.Event()

    def has_landed(self) -> bool:
        try:
            return self.is_launched and (self.event is None or self.event.query())
        except RuntimeError as error:
            self.fault = str(error).partition("\n")[0]
            return False

    def is_stranded(self) -> bool:
        """Whether a call has failed since, before a vote could show that all ranks launched it."""
        return self.mail.members.last_vote <= self.mail.number <= self.mail.members.failed_in

    def join(self, *streams: torch.Stream) -> None:
        """Has `streams` wait for it. If its memory was allocated on one, that may then be freed."""
        assert self.event is not None
        for stream in streams:
            stream.wait_event(self.event)
        self.held = None

    def wait(self) -> None:
        """Has the host wait until it has landed, or has been aborted."""
        if self.event is not None:
            self.event.synchronize()


@contextmanager
def launching(
    mail: Mail, device: torch.device, abort: Callable[[], None], is_awaited: bool
) -> Iterator[Flight]:
    """Watches what the block launches, on the stream that is current at its end.

    With `is_awaited`, the host then waits for it. Otherwise the program gets results that are not
    there yet.
    """
    flight, members, mail.launched_among = Flight(mail, device, abort), mail.members, []
    with _lock:
        if not members.is_apart:  # whose calls wait for their flights
            _groups.add(members)
        _flying.setdefault(members, []).append(flight)
        _wake_watcher()
    try:
        yield flight
    except RuntimeError as error:
        if flight.error is None and isinstance(error, dist.DistError):
            mail.give_up(members.rank_set - {members.rank}, error)
        if flight.error is None:
            raise
    finally:
        flight.event, flight.is_launched = devices.record_event(device), True
    if is_awaited:
        flight.wait()
        _forget(members, {flight} if flight.error is None else set())
    elif flight.error is None:
        flight.is_exposed, members.last_exposed = True, mail.number
    if flight.error is not None:
        raise copy.copy(flight.error)


def retire(members: Members, abort: Callable[[], None]) -> None:
    """Calls `abort` once the group's flights have landed, or have no hope to."""
    with _lock:
        if is_flying := not all(flight.has_landed() for flight in _flying.get(members, ())):
            _retired.append((members, abort))
    if not is_flying:
        _in_a_thread(abort).join(5 * GRACE)


def pending(members: Members | None = None) -> list[Flight]:
    """The flights of one group, or of all, that the watcher has not seen the end of."""
    with _lock:
        return [f for key, some in _flying.items() if members in (None, key) for f in some]


def close(members: Members) -> None:
    """Waits for the group's flights and its retired communicators, and stops looking at it."""
    with _lock:
        _lock.wait_for(
            lambda: members not in _flying and all(each is not members for each, _ in _retired),
            max((flight.mail.timeout for flight in pending(members)), default=0) + 5 * GRACE,
        )
        _groups.discard(members)


def listen(members: Members) -> None:
    """Aborts the group's flights if another rank has aborted its own."""
    if error := damage.heard_by(members):
        abort(members, error)


def catch_up() -> None:
    """Learns of aborts elsewhere, and waits for the fate of doubted flights: seconds at most."""
    with _lock:
        groups = list(_groups)
    for members in groups:
        if (connections := members.shared.connections) is not None:
            connections.pump(0, connections.news)
        listen(members)
        for flight in pending(members):
            if flight.doubted_at is not None or flight.is_stranded():
                flight.is_over.wait(flight.mail.timeout)


def require_sound(action: str, tensors: Iterable[tuple[str, Iterable[torch.Tensor]]]) -> None:
    """Waits for the accelerator's collectives, and raises unless `tensors` can be trusted."""
    for flight in pending():
        flight.wait()
    catch_up()
    damage.refuse_to_keep(action, tensors)


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    with _lock:
        for members in _groups:  # a hook may be stepping in the middle of a backward
            members.note_escape()
    catch_up()
    damage.refuse_to_step(optimizer)


def _wake_watcher() -> None:
    if not (_threads and _threads[0].is_alive()):
        _threads[:] = [threading.Thread(target=_watch, name="anyshard-watcher", daemon=True)]
        _threads[0].start()
        _install_hooks()
    _lock.notify_all()


@cache
def _install_hooks() -> None:
    atexit.register(_leave)
    patches.before_optimizer_steps(torch_private.uncompiled(_before_optimizer_step))


def _leave() -> None:
    """At exit: peers need this rank's part, and a thread left inside torch aborts the process."""
    if not _threads[0].is_alive():  # in a forked child
        return
    with _lock:
        # Each flight has its deadline; but a program that has crashed is not kept that long.
        _lock.wait_for(lambda: not _flying, 5 * GRACE if hasattr(sys, "last_value") else None)
        for some in _flying.values():
            some[0].mail.connections.interrupt("this process is leaving the job")
        _lock.wait_for(lambda: not (_flying or _retired), 5 * GRACE)


def _watch() -> None:
    while True:
        with _lock:
            _lock.notify_all()
            _lock.wait_for(lambda: bool(_flying or _retired))
        time.sleep(_TICK)
        for members in list(_flying):
            try:
                _look_after(members)
            except Exception as error:  # this thread must go on, since it keeps every deadline
                abort(members, PeerError(f"rank {members.rank} could not watch its peers: {error}"))
        for entry in list(_retired):
            if not any(flight.abort == entry[1] for flight in pending(entry[0])):
                _in_a_thread(entry[1]).join(GRACE)
                _retired.remove(entry)


def _look_after(members: Members) -> None:
    flights = pending(members)
    for device in {flight.device for flight in flights}:
        devices.prepare_to_poll(device)
    landed = {flight for flight in flights if flight.has_landed()}
    if len(landed) < len(flights):
        oldest = next(flight for flight in flights if flight not in landed)
        if landed:
            oldest.since = time.monotonic()
        try:
            _check(oldest)
        except AnyshardError as error:
            return abort(members, error)
    _forget(members, landed)


def _check(flight: Flight) -> None:
    """Raises if the flight will not land."""
    mail, members, now = flight.mail, flight.mail.members, time.monotonic()
    if flight.fault:
        raise PeerError(f"rank {members.rank} lost its accelerator: {flight.fault}", [members.rank])
    if now - flight.since < _TICK:
        return
    peers = set().union(*mail.launched_among or ()) - {members.rank}
    mail.connections.pump(0, mail.connections.news)
    if error := damage.heard_by(members):
        raise error
    is_stranded = flight.is_stranded()
    if flight.doubted_at is None and (is_stranded or mail.have_left(peers)):
        flight.doubted_at = now
    # A peer may finish its side and leave a moment before ours is seen to be done.
    is_hopeless = flight.doubted_at is not None and now - flight.doubted_at > 2 * GRACE
    if is_hopeless and is_stranded and members.last_failure is not None:
        raise copy.copy(members.last_failure)
    if is_hopeless or mail.is_given_up() or mail.is_overdue(peers, now - flight.since):
        flight.doubted_at = now
        mail.give_up(peers, has_timed_out=now - flight.since > mail.timeout)


def abort(members: Members, error: AnyshardError) -> None:
    """Ends the group's flights. The damage is known before any wait for them can return."""
    flights = pending(members)
    unfinished = [flight for flight in flights if not flight.has_landed()]
    for flight in unfinished:
        flight.error = error
    if unfinished:
        is_exposed = any(flight.is_exposed for flight in unfinished)
        damage.declare(members, unfinished[0].mail.number, error, is_exposed)
    for each in {flight.abort for flight in unfinished}:
        _in_a_thread(each)
    _forget(members, set(flights))


def _in_a_thread(abort: Callable[[], None]) -> threading.Thread:
    """NCCL's abort may itself wait, for another communicator's or for a launch that connects."""
    (thread := threading.Thread(target=abort, name="anyshard-abort", daemon=True)).start()
    return thread


def _forget(members: Members, flights: Set[Flight]) -> None:
    with _lock:
        if rest := [flight for flight in _flying.get(members, ()) if flight not in flights]:
            _flying[members] = rest
        else:
            _flying.pop(members, None)
        _lock.notify_all()
    for flight in flights:
        flight.is_over.set()
