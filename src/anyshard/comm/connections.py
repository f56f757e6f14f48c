"""A rank's control connections, and the frames that have arrived on them.

They are plain sockets, apart from c10d, because a wait here can watch many ranks at once, sees a
death at once, and breaks nothing by timing out. A rank connects only to those that it talks to.
Each direction of a pair has a connection of its own, so sending never waits for a busy peer.

Any thread may send. Of those that wait, one reads the sockets for all.
"""

from __future__ import annotations

import os
import secrets
import select
import socket
import struct
import threading
import time
from collections import defaultdict, deque
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from anyshard.errors import PeerError, TooManyFilesError
from anyshard.net import forks, stores
from anyshard.net.directory import Directory
from anyshard.net.frames import LOST_FILE, MAX_FRAME_BYTES, Frame, FrameReader, FrameWriter
from anyshard.net.mappings import ExportedMemory, Mappings
from anyshard.net.stores import JobStore

GRACE = 1.0  # seconds for a rank's last words to arrive

_GREETING = struct.Struct("<16sI")  # the listener's token, the caller's rank


class Kind(IntEnum):
    """The type of a control frame."""

    # Frames that belong to a call, and are read in order.
    VOTE = 1
    MEET = 2
    DATA = 3
    FILLED = 4
    EMPTIED = 5
    OFFER = 6
    READ = 7
    UNCHANGED = 8
    BASE = 9  # the digest of what the sender has where a message will land
    PATCH = 10
    # Frames that end a call.
    FAILED = 11  # the sender raised; the payload is its error
    GAVE_UP = 12  # the sender stopped waiting; the payload is its `FailureReport`
    # Frames that belong to no call.
    WAITING = 13  # the payload is the sender's `WaitSite`
    MAP = 14
    UNMAP = 15
    ABORTED = 16  # the sender has aborted what its accelerator had of this call and later ones
    LATE = 17  # the sender has yet to begin this call; the payload says where its program is


class Mailbox:
    """The frames that have arrived for one group."""

    def __init__(self) -> None:
        self.frames: dict[tuple[int, int], deque[Frame]] = defaultdict(deque)  # by peer and kind
        self.endings: dict[int, deque[Frame]] = defaultdict(deque)  # by peer


class Connections:
    """This rank's control sockets to the other ranks of its job, opened as they are needed."""

    def __init__(self, store: JobStore, rank: int, host: str) -> None:
        self.rank, self.host = rank, host
        self._directory = Directory(store, rank, host)
        self.start = self._directory.own.start
        self.mailboxes: dict[int, Mailbox] = defaultdict(Mailbox)  # by group
        self.waiting: dict[tuple[int, int], Frame] = {}  # the last such frame, by peer and group
        self.aborted: dict[int, list[Frame]] = {}  # such frames, by group
        self.late: dict[tuple[int, int], Frame] = {}  # the last such frame, by peer and group
        self.mappings = Mappings()
        self.unsent: set[int] = set()  # peers that are not connected yet, or have a backlog
        self.seconds_waited = 0.0  # for other ranks' frames, in all
        self.news = 0  # goes up whenever the sockets have been read
        self.stop: tuple[float, str] | None = None  # when to give up on every call, and why
        self._writers: dict[int, FrameWriter] = defaultdict(FrameWriter)
        self._readers: dict[int, FrameReader] = {}
        self._ended: set[int] = set()
        self._poll = select.epoll()
        self._watched: dict[int, FrameReader | socket.socket | int] = {}  # an outlet, as its peer
        self._lock = threading.RLock()
        self._reading = threading.Lock()
        self._arrived = threading.Condition()
        self._sleepers = 0
        for listener in self._directory.listeners:
            self._watch(listener, listener)
        forks.close_in_child(self)

    def interrupt(self, reason: str) -> None:
        """Ends every wait from now on, once the frames that are under way have arrived."""
        self.stop = self.stop or (time.monotonic() + GRACE / 2, reason)

    def peers(self) -> set[int]:
        """The ranks with which there is a connection, either way."""
        with self._lock:
            return {*self._writers, *self._readers}

    def has_sent_to(self, peer: int) -> bool:
        return (writer := self._writers.get(peer)) is not None and writer.is_used

    def local_socket(self, peer: int) -> socket.socket | None:
        """The Unix socket from `peer`, which has sent a frame, if it can share memory."""
        reader = self._readers.get(peer)
        return reader.sock if reader is not None and reader.is_local else None

    def send(self, peer: int, kind: int, group: int, call: int, payload: Any = b"") -> None:
        """Queues a frame for a peer, and never blocks.

        A dead peer is noticed in the next wait for it.
        """
        with self._lock:
            if (writer := self._writers[peer]).broken_at is None:
                writer.put(kind, group, call, payload)
                self._flush(peer)

    def export(self, peer: int, storage: torch.UntypedStorage) -> ExportedMemory | None:
        """Has `peer` map `storage` before it reads our next frame, if that is in shared memory."""
        with self._lock:
            if (
                exported := self.mappings.export(storage)
            ) is not None and peer not in exported.sent_to:
                if (writer := self._writers[peer]).broken_at is None:
                    writer.put(Kind.MAP, 0, exported.number, b"", (exported.fd, storage))
                    self.unsent.add(peer)
                exported.peers.add(peer)
                exported.sent_to.add(peer)
            return exported

    def withdraw_freed(self) -> None:
        """Has the peers unmap the storages that have been freed here."""
        with self._lock:
            while self.mappings.freed:
                exported = self.mappings.freed.popleft()
                for peer in exported.peers:
                    self.send(peer, Kind.UNMAP, 0, exported.number)

    def last_ending(self, group: int) -> int:
        """The latest of a group's calls that a peer has left, as far as word has arrived."""
        self.pump(0, self.news)
        queues = list(self.mailboxes[group].endings.values())
        return max((frame.call for queue in queues for frame in list(queue)), default=0)

    def has_backlog(self, peer: int) -> bool:
        return (writer := self._writers.get(peer)) is not None and bool(writer.backlog)

    def is_dead(self, peer: int) -> bool:
        if peer in self._readers:  # everything that it sent comes before the end of this stream
            return peer in self._ended
        broken_at = self._writers.get(peer, FrameWriter()).broken_at
        return broken_at is not None and time.monotonic() - broken_at > GRACE / 2

    def watch_for_death(self, peer: int) -> None:
        """Connects to `peer` if need be, so that the connection's end will reveal its death."""
        if peer not in self._writers and peer not in self._readers:
            with self._lock:
                self._flush(peer)

    def pump(self, seconds: float, news: int) -> None:
        """Waits up to `seconds` for frames, unless some have come since `self.news` was `news`."""
        if self._reading.locked():
            with self._arrived:
                self._sleepers += 1
                if self.news == news and self._reading.locked():
                    self._arrived.wait(seconds)
                self._sleepers -= 1
            return
        with self._reading:
            if self.news == news:
                self._read_sockets(seconds)
        if self._sleepers:
            with self._arrived:
                self._arrived.notify_all()

    def _read_sockets(self, seconds: float) -> None:
        events = self._poll.poll(seconds, 64)
        if not (events or self.unsent):
            return
        with self._lock:
            for fd, _ in events:
                source = self._watched.get(fd)
                if isinstance(source, FrameReader):
                    self._read(source)
                elif isinstance(source, int):  # nothing is sent back to an outlet: it has closed
                    self._break(source)
                elif source is not None and (sock := self._directory.accept(source)):
                    self._watch(sock, FrameReader(sock, _GREETING.size))
            self.news += 1
            for peer in list(self.unsent):
                self._flush(peer)

    def _watch(self, sock: socket.socket, source: FrameReader | socket.socket | int) -> None:
        self._watched[sock.fileno()] = source
        self._poll.register(sock, select.EPOLLIN)

    def _unwatch(self, sock: socket.socket) -> None:
        if self._watched.pop(sock.fileno(), None) is not None:
            self._poll.unregister(sock)

    def _flush(self, peer: int) -> None:
        writer = self._writers[peer]
        self.unsent.add(peer)
        try:
            if writer.sock is None and writer.broken_at is None:
                self._connect(peer, writer)
            writer.flush()
        except dist.DistError:
            self.interrupt(stores.LOST)
        except PeerError as error:
            self.interrupt(str(error))
        except TooManyFilesError:  # our trouble, not the peer's
            raise
        except OSError:
            self._break(peer)
        if writer.broken_at is not None or (writer.sock is not None and not writer.backlog):
            self.unsent.discard(peer)

    def _connect(self, peer: int, writer: FrameWriter) -> None:
        if (found := self._directory.dial(peer)) is not None:
            sock, token = found
            writer.open(sock, _GREETING.pack(token, self.rank))
            self._watch(sock, peer)

    def _break(self, peer: int) -> None:
        writer = self._writers[peer]
        if writer.sock is not None:
            self._unwatch(writer.sock)
        writer.close()
        writer.broken_at = time.monotonic()
        self.unsent.discard(peer)

    def _read(self, reader: FrameReader) -> None:
        try:
            reader.fill()
            while frame := reader.peek():
                if (peer := reader.peer) is not None and frame.kind < Kind.FAILED:
                    reader.move_to(self.mailboxes[frame.group].frames[peer, frame.kind], frame)
                elif peer is not None and frame.kind < Kind.WAITING:
                    reader.move_to(self.mailboxes[frame.group].endings[peer], frame)
                else:
                    reader.move_to(deque(), frame)
                    self._take_notice(reader, frame)
        except OSError:
            self._unwatch(reader.sock)
            reader.close()
            if reader.peer is not None:
                self._ended.add(reader.peer)
                self.mappings.drop(reader.peer)

    def _take_notice(self, reader: FrameReader, frame: Frame) -> None:
        if reader.peer is None:
            self._greet(reader, frame)
        elif frame.kind == Kind.WAITING:
            self.waiting[reader.peer, frame.group] = frame
        elif frame.kind == Kind.LATE:
            self.late[reader.peer, frame.group] = frame
        elif frame.kind == Kind.ABORTED:
            self.aborted[frame.group] = [*self.aborted.get(frame.group, ()), frame]
        elif frame.fd is not None:
            self.mappings.attach(reader.peer, frame.call, frame.fd)
        else:
            self.mappings.drop(reader.peer, frame.call)

    def _greet(self, reader: FrameReader, frame: Frame) -> None:
        if frame.fd not in (None, LOST_FILE):
            os.close(frame.fd or 0)
        token, peer = _GREETING.unpack(frame.payload.ljust(_GREETING.size))
        if not secrets.compare_digest(token, self._directory.own.token) or peer in self._readers:
            raise ConnectionAbortedError
        reader.peer, reader.limit = peer, MAX_FRAME_BYTES
        self._readers[peer] = reader
        if peer in self._writers and not self._writers[peer].is_used:  # it only kept an eye on it
            self._break(peer)
            del self._writers[peer]

    def close(self) -> None:
        """Closes every socket. It takes no lock, because it also runs in a forked child."""
        for source in list(self._watched.values()):
            if not isinstance(source, int):
                source.close()
        for writer in list(self._writers.values()):
            writer.close()
        self._watched.clear()
        self._poll.close()
        self.mappings.clear()
