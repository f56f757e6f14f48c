"""The control connections between ranks, and every wait on them.

They are plain sockets, apart from c10d, because a wait here can watch many ranks at once, sees a
death at once, and breaks nothing by timing out. Each direction of a pair has a connection of its
own, so sending needs no handshake with a peer that is busy.
"""

from __future__ import annotations

import os
import secrets
import selectors
import socket
import struct
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from enum import IntEnum
from typing import NoReturn

import msgspec
import torch.distributed as dist

from anyshard.errors import PeerError, PeerTimeoutError
from anyshard.net.directory import Directory
from anyshard.net.frames import MAX_FRAME_BYTES, Frame, Inlet, Outlet
from anyshard.runtime import memory

_GREETING = struct.Struct("<16sI")  # the listener's token, the caller's rank
_GRACE = 1.0  # seconds for last words to arrive


class Kind(IntEnum):
    GREETING = 0
    VOTE = 1
    MEET = 2
    FILLED = 3
    EMPTIED = 4
    FAILED = 5  # this rank raised, and has left the call
    GAVE_UP = 6  # this rank stopped waiting; the payload is a _Report


class _Report(msgspec.Struct, array_like=True):
    """What is known about a call that cannot finish."""

    waits: dict[int, list[int]] = {}  # who was waiting for whom
    dead: set[int] = set()
    failed: dict[int, str] = {}

    def merge(self, other: _Report) -> None:
        self.waits |= other.waits
        self.dead |= other.dead
        self.failed |= other.failed

    @property
    def silent(self) -> set[int]:
        return {rank for ranks in self.waits.values() for rank in ranks} - self.waits.keys()


class Connections:
    """One rank's connections. One thread uses them at a time, for one collective call."""

    def __init__(
        self, store: dist.Store, rank: int, host: str, name: Callable[[Iterable[int]], str]
    ) -> None:
        self.rank, self.host, self.name = rank, host, name
        self.timeout = 0.0
        self._directory = Directory(store, rank, host)
        self.start = self._directory.own.start
        self._selector = selectors.DefaultSelector()
        for listener in self._directory.listeners:
            self._selector.register(listener, selectors.EVENT_READ)
        self._outlets: dict[int, Outlet] = defaultdict(Outlet)
        self._unsettled: set[int] = set()  # outlets that are not connected, or have a backlog
        self._inlets: dict[int, Inlet] = {}
        self._ended: set[int] = set()
        self._mail: dict[tuple[int, int], deque[Frame]] = defaultdict(deque)
        self._alarms: set[int] = set()  # ranks with a GAVE_UP in the mail
        self._calls: dict[int, int] = defaultdict(int)
        self._members: Collection[int] = ()
        self._label = ""
        self._stop: tuple[float, str] | None = None  # when to give up on every call, and why
        _EVERY.add(self)

    def begin(self, ranks: Collection[int], label: str, timeout: float) -> None:
        """Starts a call. Both ends of a pair count calls, so leftovers of old ones are dropped."""
        self._members, self._label, self.timeout = ranks, label, timeout
        for rank in ranks:
            self._calls[rank] += 1

    def interrupt(self, reason: str) -> None:
        """Ends every wait from now on, once frames under way have arrived. For any thread."""
        self._stop = self._stop or (time.monotonic() + _GRACE / 2, reason)

    def is_local(self, peer: int) -> bool:
        """Whether `peer`, with which frames have been exchanged, can share memory with us."""
        sock, inlet = self._outlets[peer].sock, self._inlets.get(peer)
        return bool(sock and sock.family == socket.AF_UNIX and inlet and inlet.is_local)

    def send(self, peer: int, kind: Kind, payload: bytes = b"", fd: int | None = None) -> None:
        """Never blocks or fails: a peer's death shows when we wait for it."""
        if (outlet := self._outlets[peer]).broken_at is None:
            outlet.put(Frame(kind, self._calls[peer], payload, None if fd is None else os.dup(fd)))
            self._settle(peer)

    def receive(self, peers: Iterable[int], kind: Kind) -> dict[int, Frame]:
        """The next frame of this kind from each peer."""
        frames: dict[int, Frame] = {}
        missing = set(peers)

        def awaited() -> set[int]:
            for peer in list(missing):
                if (frame := self._next(peer, kind)) is not None:
                    frames[peer] = frame
                    missing.remove(peer)
            # Our own frames must be out too: nothing sends them once the call has returned.
            return missing or {
                p for p in self._unsettled if self._outlets[p].backlog and p in self._members
            }

        self._wait(awaited)
        return frames

    def exchange(self, peers: Collection[int], kind: Kind) -> None:
        for peer in peers:
            self.send(peer, kind)
        self.receive(peers, kind)

    def wait_until(self, done: Callable[[], bool], peers: Collection[int]) -> None:
        """Polls for the end of c10d work that needs `peers`."""
        started = time.monotonic()
        left_at = None
        while not done():
            now = time.monotonic()
            # A peer may finish its side and exit a moment before ours is seen to be done.
            if left_at is None and any(map(self._has_left, peers)):
                left_at = now
            if self._must_stop(now - started) or (left_at and now - left_at > 2 * _GRACE):
                self.give_up(peers)
            self._pump(0 if now - started < 0.02 else 0.001)

    def _wait(self, awaited: Callable[[], Collection[int]]) -> None:
        """Returns when `awaited()` names no rank. Raises if one dies or the deadline passes."""
        started = time.monotonic()
        while (ranks := awaited()) or self._is_alarmed():
            memory.limit_pause()
            waited = time.monotonic() - started
            if self._must_stop(waited) or any(map(self._has_left, ranks)):
                self.give_up(ranks)
            self._pump(min(0.001 + waited / 20, 0.1) if self._unsettled else 0.1)

    def _must_stop(self, waited: float) -> bool:
        is_stopped = self._stop is not None and time.monotonic() > self._stop[0]
        return waited > self.timeout or is_stopped or self._is_alarmed()

    def _is_alarmed(self) -> bool:
        return any(self._peek(peer, Kind.GAVE_UP) for peer in self._alarms)

    def give_up(self, awaited: Collection[int], cause: Exception | None = None) -> NoReturn:
        """Leaves the call, finds out from the others who is to blame, and raises.

        A rank that we waited for may itself be waiting for a third. So everyone says whom they
        were waiting for, and the blame goes to those who are waited for and say nothing.
        """
        report, told = _Report({self.rank: sorted(awaited)}), 0
        deadline = time.monotonic() + _GRACE
        while True:
            for peer in [p for p in self._alarms if p in self._members]:
                while frame := self._next(peer, Kind.GAVE_UP):
                    report.merge(msgspec.msgpack.decode(frame.payload, type=_Report))
            for peer in report.silent:
                if frame := self._peek(peer, Kind.FAILED):
                    report.failed[peer] = frame.payload.decode(errors="replace")
                elif self._is_dead(peer):
                    report.dead.add(peer)
            if told < (told := len(report.waits) + len(report.dead) + len(report.failed)):
                self._tell_all(Kind.GAVE_UP, msgspec.msgpack.encode(report))
            known = report.failed or report.dead & report.silent
            if known or time.monotonic() > deadline:
                raise self._verdict(report, cause) from cause
            self._pump(0.02)

    def _verdict(self, report: _Report, cause: Exception | None) -> PeerError:
        during = f"during {self._label}"
        if report.failed:
            rank = min(report.failed)
            return PeerError(
                f"{self.name([rank])} failed {during}: {report.failed[rank]}", report.failed
            )
        if dead := report.dead & report.silent:
            text = f"{self.name(dead)} died or left the job {during}; its log may say why"
            return PeerError(text, dead)
        if self._stop is not None:
            return PeerError(f"{self._stop[1]} {during}", report.silent)
        advice = "Every rank involved must make the call; ANYSHARD_TIMEOUT sets how long they wait"
        if report.silent:
            text = f"{self.name(report.silent)} did not answer within {self.timeout:g} s {during}"
            return PeerTimeoutError(f"{text}. {advice}", report.silent)
        late = {rank for ranks in report.waits.values() for rank in ranks}
        if cause is not None:
            return PeerError(f"the link to {self.name(late)} failed {during}: {cause}", late)
        late = {self.rank} & late or late
        others = [rank for rank, ranks in report.waits.items() if late.intersection(ranks)]
        text = f"{self.name(others)} stopped waiting for {self.name(late)} {during}"
        return PeerTimeoutError(f"{text}. {advice}", late)

    def abandon(self, error: BaseException) -> None:
        """Tells the others that this rank has raised, in case they go on to wait for it."""
        self._tell_all(Kind.FAILED, f"{type(error).__name__}: {error}"[:2000].encode())

    def _tell_all(self, kind: Kind, payload: bytes) -> None:
        for peer in self._members:
            if peer != self.rank and (peer in self._outlets or peer in self._inlets):
                self.send(peer, kind, payload)

    def _peek(self, peer: int, kind: Kind) -> Frame | None:
        """The first such frame of the present call. Older ones are dropped, newer ones wait."""
        queue, call = self._mail[peer, kind], self._calls[peer]
        while queue and queue[0].call < call:
            queue.popleft().discard()
        return queue[0] if queue and queue[0].call == call and peer in self._members else None

    def _next(self, peer: int, kind: Kind) -> Frame | None:
        return self._peek(peer, kind) and self._mail[peer, kind].popleft()

    def _has_left(self, peer: int) -> bool:
        if peer not in self._outlets:  # connect, to see it die
            self._settle(peer)
        return self._is_dead(peer) or self._peek(peer, Kind.FAILED) is not None

    def _is_dead(self, peer: int) -> bool:
        if peer in self._inlets:  # everything that it sent comes before the end of this stream
            return peer in self._ended
        broken_at = self._outlets[peer].broken_at if peer in self._outlets else None
        return broken_at is not None and time.monotonic() - broken_at > _GRACE / 2

    def _settle(self, peer: int) -> None:
        outlet = self._outlets[peer]
        try:
            if outlet.sock is None and outlet.broken_at is None:
                self._connect(peer, outlet)
            outlet.flush()
        except dist.DistError:
            self.interrupt("the job's store, which is usually on rank 0, was lost")
        except PeerError as error:
            self.interrupt(str(error))
        except OSError:
            self._break(peer)
        if outlet.broken_at is None and (outlet.sock is None or outlet.backlog):
            self._unsettled.add(peer)
        else:
            self._unsettled.discard(peer)

    def _connect(self, peer: int, outlet: Outlet) -> None:
        if (found := self._directory.dial(peer)) is not None:
            outlet.sock, token = found
            outlet.put(Frame(Kind.GREETING, 0, _GREETING.pack(token, self.rank)), first=True)
            self._selector.register(outlet.sock, selectors.EVENT_READ, peer)

    def _break(self, peer: int) -> None:
        outlet = self._outlets[peer]
        if outlet.sock is not None:
            self._selector.unregister(outlet.sock)
        outlet.close()
        outlet.broken_at = time.monotonic()
        self._unsettled.discard(peer)

    def _pump(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if isinstance(key.data, Inlet):
                self._read(key.data)
            elif key.data is not None:  # nothing is ever sent back to an outlet: it has closed
                self._break(key.data)
            elif sock := self._directory.accept(key.fileobj):  # type: ignore[arg-type]
                self._selector.register(sock, selectors.EVENT_READ, Inlet(sock, _GREETING.size))
        for peer in list(self._unsettled):
            self._settle(peer)

    def _read(self, inlet: Inlet) -> None:
        try:
            inlet.fill()
            while frame := inlet.take():
                if inlet.peer is None:
                    self._greet(inlet, frame)
                    continue
                self._mail[inlet.peer, frame.kind].append(frame)
                if frame.kind == Kind.GAVE_UP:
                    self._alarms.add(inlet.peer)
        except OSError:
            self._selector.unregister(inlet.sock)
            inlet.close()
            if inlet.peer is not None:
                self._ended.add(inlet.peer)

    def _greet(self, inlet: Inlet, frame: Frame) -> None:
        frame.discard()
        token, peer = _GREETING.unpack(frame.payload.ljust(_GREETING.size))
        if not secrets.compare_digest(token, self._directory.own.token) or peer in self._inlets:
            raise ConnectionAbortedError
        inlet.peer, inlet.limit = peer, MAX_FRAME_BYTES
        self._inlets[peer] = inlet

    def close(self) -> None:
        for key in list((self._selector.get_map() or {}).values()):
            (key.data if isinstance(key.data, Inlet) else key.fileobj).close()  # type: ignore[union-attr]
        for outlet in self._outlets.values():
            outlet.close()
        self._selector.close()


_EVERY: weakref.WeakSet[Connections] = weakref.WeakSet()


def _close_all() -> None:
    for links in list(_EVERY):
        links.close()


# A forked data loader that kept these sockets open would hide its parent's death.
os.register_at_fork(after_in_child=_close_all)
