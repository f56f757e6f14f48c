"""`Connection`: sends and receives one other worker's messages and their tensors, in order."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from anyshard import settings
from anyshard.errors import InvalidValueError, PeerError, PeerTimeoutError, TooManyFilesError
from anyshard.net.byte_stream import ByteStream, StreamEndpoint
from anyshard.net.peer import Ending
from anyshard.net.secure_channel import Peer
from anyshard.rpc import wire
from anyshard.rpc.device_maps import DeviceRoute
from anyshard.rpc.pool import Pool
from anyshard.rpc.worker import WorkerInfo, WorkerSetup
from anyshard.runtime.memory import Recycler

STREAM_FROM_BYTES = 32 << 10
MAX_BACKLOG = 1 << 20  # messages behind one whose tensors are still coming


@dataclass(slots=True)
class Arrival:
    """A received message with its tensors. `error` says why they did not come, if so."""

    envelope: Any
    nbytes: int = 0
    tensors: Sequence[torch.Tensor] = ()
    refs: Sequence[Any] = ()  # RRefs, which the agent fills in
    error: Exception | None = None


class Connection:
    """The link to one worker.

    Small tensors go inside the channel, and large ones in a `ByteStream`.

    `on_arrival` and, last, `on_gone` are called one at a time, and must not wait.
    """

    def __init__(
        self,
        peer: Peer,
        own: WorkerSetup,
        other: WorkerSetup,
        endpoint: StreamEndpoint,
        pool: Pool,
        recycler: Recycler,
        on_arrival: Callable[[Connection, Arrival], None],
        on_gone: Callable[[Connection], None],
    ) -> None:
        self.peer, self.rank, self.key, self.name = peer, other.rank, other.key, other.name
        self.is_ready = False  # it has said that it may be called
        self.has_ended = False  # its last message has been delivered
        self.info = WorkerInfo(other.name, other.rank)
        ours, theirs = own.device_map(other.name), other.device_map(own.name)
        self.requests = DeviceRoute(ours, own.name, other.name, is_reply=False)
        self.replies = DeviceRoute(theirs, other.name, own.name, is_reply=True)
        self.landings = {  # the devices here that this worker's tensors may name
            wire.Request: DeviceRoute(theirs, other.name, own.name, is_reply=False).targets,
            wire.Reply: DeviceRoute(ours, own.name, other.name, is_reply=True).targets,
            wire.Gradients: {"cpu"},
        }
        self._own, self._other, self._endpoint, self._pool = own, other, endpoint, pool
        self._on_arrival, self._on_gone, self._recycler = on_arrival, on_gone, recycler
        self._limit = min(own.max_message_bytes, other.max_message_bytes)
        self._stream_timeout = settings.timeout()
        self._sending, self._next_dial = threading.Lock(), 0.0
        self._stream_out: ByteStream | None = None
        self._stream_in: ByteStream | None = None
        self._failed_token = b""  # of our stream, if the other side has given up on it
        self._backlog: deque[tuple[Any, memoryview, int] | None] = deque()
        self._backlog_lock = threading.Lock()

    def lost(self) -> PeerError:
        """The error that says that this worker has gone."""
        return PeerError(
            f"{self.name} (rank {self.rank}) has gone: {self.peer.gone or 'it was cut off'}",
            [self.rank],
        )

    def tell(self, envelope: wire.Envelope) -> None:
        """Sends a note that has no tensors, without waiting. It is lost if the worker has gone."""
        with suppress(PeerError):
            self.peer.send(wire.pack(envelope), timeout=None)

    def send(self, envelope: wire.Carrier, buffers: Sequence[memoryview], deadline: float) -> None:
        """Returns when `buffers` have been copied, which waits for the worker if they are large."""
        head, nbytes = wire.pack(envelope), sum(map(len, buffers))
        if len(head) + nbytes + 32 > (limit := self._limit) or len(head) >= 1 << 32:
            raise InvalidValueError(
                f"a message of {len(head) + nbytes:,} bytes to {self.name} is over the limit of "
                f"{limit:,}: send it in parts, or raise Options(max_message_bytes=) on both workers"
            )
        if deadline == math.inf and not isinstance(envelope, wire.Request):
            deadline = time.monotonic() + self._stream_timeout
        try:
            is_small = nbytes < STREAM_FROM_BYTES
            if is_small or not self._by_stream(envelope, buffers, nbytes, deadline):
                self.peer.send(head, *buffers, timeout=deadline - time.monotonic())
        except TimeoutError:
            raise PeerTimeoutError(
                f"timed out while sending to {self.name}, which is too busy to read", [self.rank]
            ) from None
        except TooManyFilesError:
            raise
        except (PeerError, OSError):
            raise self.lost() from None

    def _by_stream(
        self, envelope: Any, buffers: Sequence[memoryview], nbytes: int, deadline: float
    ) -> bool:
        """Sends the message with its tensors in a byte stream. False if there is no stream."""
        if not self._sending.acquire(timeout=max(min(deadline - time.monotonic(), 1e9), 0)):
            raise TimeoutError
        try:
            old = self._stream_out  # word of its failure may still be on the way
            if old is not None and (old.token == self._failed_token or old.is_cut()):
                self._close_stream_out()
            if self._stream_out is None and time.monotonic() >= self._next_dial:
                other = self._other
                is_trusted = self._own.trusts_network and other.trusts_network
                self._stream_out = self._endpoint.dial(
                    self.peer, other.unix_address, other.tcp_address, is_trusted
                )
                self._next_dial = 0 if self._stream_out else time.monotonic() + 60
            if (stream := self._stream_out) is None:
                return False
            payload = envelope.payload
            payload.key = stream.key
            payload.stream, payload.is_waiting = stream.token, stream.write_at_once(buffers, nbytes)
            self.peer.send(wire.pack(envelope), timeout=deadline - time.monotonic())
            if not payload.is_waiting:
                try:
                    stream.write(buffers, deadline)
                except ConnectionError:  # the receiver will say why, unless it has gone
                    self._close_stream_out()
            return True
        except BaseException:  # the stream is out of step: the next message opens a new one
            self._close_stream_out()
            raise
        finally:
            self._sending.release()

    def _close_stream_out(self) -> None:
        if (stream := self._stream_out) is not None:
            stream.close()
        self._stream_out = None

    def receive(self, message: memoryview) -> None:
        """Takes a message, on the channel's thread. Raises MalformedError."""
        envelope, rest = wire.unpack(message)
        payload, nbytes = getattr(envelope, "payload", None), 0
        if payload is not None:
            nbytes = wire.size_on_wire(payload.tensors, self.landings[type(envelope)])
        elif type(envelope) is wire.StreamFailed:
            self._failed_token = envelope.token
        has_stream = payload is not None and payload.stream
        if len(rest) != (0 if has_stream else nbytes) or nbytes > self._own.max_message_bytes:
            raise wire.MalformedError(f"tensors of {nbytes:,} bytes don't fit their message")
        item = (envelope, rest, len(message) - len(rest) + nbytes)
        if self._backlog or (has_stream and not self._is_ready(payload)):
            self._defer(item)
        else:
            self._deliver(*item)

    def end(self) -> None:
        """Has `on_gone` called, after the last message has been delivered."""
        self._defer(None)

    def close(self) -> None:
        for stream in filter(None, (self._stream_in, self._stream_out)):
            stream.close()
        self._stream_in = self._stream_out = None

    def drop(self, error: Exception) -> None:
        logging.getLogger("anyshard.rpc").warning("dropping %s: %s", self.name, error)
        self.peer.close(f"it was dropped for a message that it sent ({error})", Ending.DROPPED)

    def _is_ready(self, payload: Any) -> bool:
        """Whether its tensors can be read from the open stream without waiting."""
        stream = self._stream_in
        return bool(payload.is_waiting and stream and stream.token == payload.stream)

    def _defer(self, item: tuple[Any, memoryview, int] | None) -> None:
        """Queues a message for a pool thread, which may wait for its tensors. None is the end."""
        with self._backlog_lock:
            if item is not None and len(self._backlog) >= MAX_BACKLOG:
                raise wire.MalformedError("too many messages wait behind an unfinished one")
            self._backlog.append(item)
            if len(self._backlog) == 1:
                self._pool.submit((f"connection {self.key}", 0), self._deliver_backlog)

    def _deliver_backlog(self) -> None:
        while True:
            try:
                if (item := self._backlog[0]) is None:
                    self.close()
                    self.has_ended = True
                    self._on_gone(self)
                else:
                    self._deliver(*item)
            except Exception as error:
                self.drop(error)
            with self._backlog_lock:
                self._backlog.popleft()
                if not self._backlog:
                    return

    def _deliver(self, envelope: Any, rest: memoryview, nbytes: int) -> None:
        arrival, payload = Arrival(envelope, nbytes), getattr(envelope, "payload", None)
        if payload is not None and payload.tensors:
            try:
                arrival.tensors, views = wire.allocate(payload.tensors, self._recycler)
                if payload.stream:
                    waiting = sum(map(len, views)) if payload.is_waiting else 0
                    stream = self._incoming_stream(payload.stream, payload.key)
                    stream.read(views, time.monotonic() + self._stream_timeout, waiting)
                else:
                    wire.fill(views, rest)
            except (OSError, RuntimeError) as error:  # the sender gave up, or memory ran out
                arrival.tensors = ()
                text = f"tensors from {self.name} did not reach {self._own.name}: {error}"
                is_shortage = isinstance(error, TooManyFilesError)
                arrival.error = (
                    TooManyFilesError(text) if is_shortage else PeerError(text, [self.rank])
                )
                if payload.stream:  # it is out of step, and the sender must open another
                    self.tell(wire.StreamFailed(payload.stream))
                    if self._stream_in is not None:
                        self._stream_in.close()
        self._on_arrival(self, arrival)

    def _incoming_stream(self, token: bytes, key: bytes) -> ByteStream:
        stream = self._stream_in
        if stream is None or stream.token != token:
            if stream is not None:
                stream.close()
            stream = self._stream_in = self._endpoint.claim(self.peer, token, key)
        return stream
