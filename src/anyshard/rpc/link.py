"""`Link`: envelopes and their tensors to and from one worker, in order."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from anyshard.errors import InvalidValueError, PeerError, PeerTimeoutError
from anyshard.net.byte_stream import Lane, Lanes
from anyshard.net.secure_channel import Peer
from anyshard.rpc import tensors, wire
from anyshard.rpc.device_maps import DeviceMap, unmapped
from anyshard.rpc.meeting import Member
from anyshard.rpc.pool import Pool
from anyshard.rpc.worker import WorkerInfo
from anyshard.runtime import settings

if TYPE_CHECKING:
    from anyshard.rpc.rref import RRef

LANE_FROM_BYTES = 32 << 10
MAX_BACKLOG = 1 << 20  # messages behind one whose tensors are still coming


@dataclass(slots=True)
class Arrival:
    """An envelope with what came beside it. `error` says why its tensors didn't come."""

    envelope: Any
    nbytes: int = 0
    tensors: Sequence[torch.Tensor] = ()
    refs: Sequence[RRef[Any]] = ()
    error: Exception | None = None


class Route:
    """Where tensors land in one direction: in requests, or in the replies to the other side's."""

    def __init__(self, device_map: DeviceMap, caller: str, callee: str, is_reply: bool) -> None:
        self._map = device_map.inverse() if is_reply else device_map
        self._names = (caller, callee, is_reply)
        self._known: dict[torch.device, str] = {}
        self.targets = {"cpu", *(self.place(source) for source, _ in self._map.pairs)}

    def place(self, device: torch.device) -> str:
        if device not in self._known:
            if (target := self._map.resolve(device)) is None:
                raise unmapped(device, *self._names)
            self._known[device] = "meta" if device.type == "meta" else str(target)  # it has no data
        return self._known[device]


class Link:
    """`on_arrival` and, last, `on_gone` are called one at a time, and must not wait."""

    def __init__(
        self,
        peer: Peer,
        own: Member,
        other: Member,
        lanes: Lanes,
        pool: Pool,
        on_arrival: Callable[[Link, Arrival], None],
        on_gone: Callable[[Link], None],
    ) -> None:
        self.peer, self.rank, self.name = peer, other.rank, other.name
        self.info = WorkerInfo(other.name, other.rank)
        ours, theirs = own.device_map(other.name), other.device_map(own.name)
        self.requests = Route(ours, own.name, other.name, is_reply=False)
        self.replies = Route(theirs, other.name, own.name, is_reply=True)
        self.landings = {
            wire.Request: Route(theirs, other.name, own.name, is_reply=False).targets,
            wire.Reply: Route(ours, own.name, other.name, is_reply=True).targets,
        }
        self._own, self._other, self._lanes, self._pool = own, other, lanes, pool
        self._on_arrival, self._on_gone = on_arrival, on_gone
        self._limit = min(own.max_message_bytes, other.max_message_bytes)
        self._patience = settings.timeout()
        self._sending, self._next_dial = threading.Lock(), 0.0
        self._lane_out: Lane | None = None
        self._lane_in: Lane | None = None
        self._backlog: deque[tuple[Any, memoryview, int] | None] = deque()
        self._backlog_lock = threading.Lock()

    def lost(self) -> PeerError:
        return PeerError(
            f"{self.name} (rank {self.rank}) has gone: {self.peer.gone or 'it was cut off'}",
            [self.rank],
        )

    def tell(self, envelope: wire.Envelope) -> None:
        """Sends a note that has no tensors, without waiting. It is lost if the worker has gone."""
        with suppress(PeerError):
            self.peer.send(wire.pack(envelope), timeout=None)

    def send(
        self, envelope: wire.Request | wire.Reply, buffers: Sequence[memoryview], deadline: float
    ) -> None:
        """Returns when `buffers` have been copied, which waits for the worker if they are large."""
        head, nbytes = wire.pack(envelope), sum(map(len, buffers))
        if len(head) + nbytes + 32 > (limit := self._limit) or len(head) >= 1 << 32:
            raise InvalidValueError(
                f"a message of {len(head) + nbytes:,} bytes to {self.name} is over the limit of "
                f"{limit:,}: send it in parts, or raise Options(max_message_bytes=) on both workers"
            )
        if deadline == math.inf and isinstance(envelope, wire.Reply):
            deadline = time.monotonic() + self._patience
        try:
            if nbytes < LANE_FROM_BYTES or not self._by_lane(envelope, buffers, nbytes, deadline):
                self.peer.send(head, *buffers, timeout=deadline - time.monotonic())
        except TimeoutError:
            raise PeerTimeoutError(
                f"timed out while sending to {self.name}, which is too busy to read", [self.rank]
            ) from None
        except (PeerError, OSError):
            raise self.lost() from None

    def _by_lane(
        self, envelope: Any, buffers: Sequence[memoryview], nbytes: int, deadline: float
    ) -> bool:
        if not self._sending.acquire(timeout=max(min(deadline - time.monotonic(), 1e9), 0)):
            raise TimeoutError
        try:
            if self._lane_out is None and time.monotonic() >= self._next_dial:
                self._lane_out = self._lanes.dial(self.peer, self._other.local, self._other.plain)
                self._next_dial = 0 if self._lane_out else time.monotonic() + 60
            if (lane := self._lane_out) is None:
                return False
            payload = envelope.payload
            payload.lane, payload.is_waiting = lane.token, lane.write_at_once(buffers, nbytes)
            self.peer.send(wire.pack(envelope), timeout=deadline - time.monotonic())
            if not payload.is_waiting:
                lane.write(buffers, deadline)
            return True
        except BaseException:  # the stream is out of step: the next message opens a new lane
            if self._lane_out is not None:
                self._lane_out.close()
            self._lane_out = None
            raise
        finally:
            self._sending.release()

    def receive(self, message: memoryview) -> None:
        """On the channel's thread. Raises MalformedError."""
        envelope, rest = wire.unpack(message)
        payload, nbytes = getattr(envelope, "payload", None), 0
        if payload is not None:
            nbytes = tensors.size_on_wire(payload.tensors, self.landings[type(envelope)])
        has_lane = payload is not None and payload.lane
        if len(rest) != (0 if has_lane else nbytes) or nbytes > self._own.max_message_bytes:
            raise wire.MalformedError(f"tensors of {nbytes:,} bytes don't fit their message")
        item = (envelope, rest, len(message) - len(rest) + nbytes)
        if self._backlog or (has_lane and not self._is_at_hand(payload)):
            self._defer(item)
        else:
            self._land(*item)

    def end(self) -> None:
        """The peer has gone: says so after its last message."""
        self._defer(None)

    def close(self) -> None:
        for lane in filter(None, (self._lane_in, self._lane_out)):
            lane.close()
        self._lane_in = self._lane_out = None

    def drop(self, error: Exception) -> None:
        logging.getLogger("anyshard.rpc").warning("dropping %s: %s", self.name, error)
        self.peer.close(f"it was dropped for a message that it sent ({error})")

    def _is_at_hand(self, payload: Any) -> bool:
        return bool(payload.is_waiting and self._lane_in and self._lane_in.token == payload.lane)

    def _defer(self, item: tuple[Any, memoryview, int] | None) -> None:
        with self._backlog_lock:
            if item is not None and len(self._backlog) >= MAX_BACKLOG:
                raise wire.MalformedError("too many messages wait behind an unfinished one")
            self._backlog.append(item)
            if len(self._backlog) == 1:
                self._pool.submit((f"link {self.rank}", 0), self._catch_up)

    def _catch_up(self) -> None:
        while True:
            try:
                if (item := self._backlog[0]) is None:
                    self.close()
                    self._on_gone(self)
                else:
                    self._land(*item)
            except Exception as error:
                self.drop(error)
            with self._backlog_lock:
                self._backlog.popleft()
                if not self._backlog:
                    return

    def _land(self, envelope: Any, rest: memoryview, nbytes: int) -> None:
        arrival, payload = Arrival(envelope, nbytes), getattr(envelope, "payload", None)
        if payload is not None and payload.tensors:
            try:
                arrival.tensors, views = tensors.allocate(payload.tensors)
                if payload.lane:
                    waiting = sum(map(len, views)) if payload.is_waiting else 0
                    self._lane(payload.lane).read(views, time.monotonic() + self._patience, waiting)
                else:
                    tensors.fill(views, rest)
            except (OSError, RuntimeError) as error:  # the sender gave up, or memory ran out
                arrival.tensors = ()
                arrival.error = PeerError(
                    f"tensors from {self.name} did not reach {self._own.name}: {error}", [self.rank]
                )
                if payload.lane and self._lane_in is not None:
                    self._lane_in.close()  # it is out of step, and the sender will open another
        self._on_arrival(self, arrival)

    def _lane(self, token: bytes) -> Lane:
        lane = self._lane_in
        if lane is None or lane.token != token:
            if lane is not None:
                lane.close()
            lane = self._lane_in = self._lanes.claim(self.peer, token)
        return lane
