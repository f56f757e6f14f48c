"""Ends a deadlock between `fully_shard` and a collective of the program's own.

A rank that skips a unit may go on to block in, say, `dist.all_reduce`, while the others wait for
its vote. To them it looks like a rank that is merely slow, which must not be an error. So a thread
on each rank looks out for the pair of facts that prove a deadlock: this rank is blocked in c10d,
and a rank that is waiting for a vote has started fewer operations than it on a group that they
share. The thread then casts the missing vote, as a refusal.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from anyshard.comm import devices
from anyshard.comm.call import Ranks
from anyshard.comm.peers import Peers
from anyshard.comm.private import default_store
from anyshard.errors import AnyshardError, MismatchError
from anyshard.fsdp import private

LABEL = "fully_shard"

_TICK = 1.0  # seconds
_C10D = os.path.dirname(dist.__file__)
_POINT_TO_POINT = ("send", "recv")

log = logging.getLogger("anyshard")


class _Notice(msgspec.Struct, array_like=True):
    """From a rank that is waiting for votes."""

    written_at: float
    started: dict[str, int]


class StallWatch:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._store: dist.Store | None = None
        self._vote: tuple[Ranks, float] | None = None
        self._teams: dict[Ranks, bytes] = {}  # each with the notice that was last read for it
        self._places: set[tuple[int, int, int]] = set()  # where threads were at the last tick
        self._stream: torch.Stream | None = None

    @contextmanager
    def waiting(self, ranks: Ranks) -> Iterator[None]:
        """Marks the time for which this rank waits for the votes of `ranks`."""
        if len(ranks) > 1 and ranks not in self._teams:
            self._watch(ranks)
        self._vote = ranks, time.monotonic()
        try:
            yield
        finally:
            self._vote = None

    def _watch(self, ranks: Ranks) -> None:
        self._teams[ranks] = b""
        if self._store is None:
            store: Any = default_store()
            self._store = dist.PrefixStore("anyshard/stalls", store.clone())
            if (kind := devices.default_device_type()) != "cpu" and _is_in_use(kind):
                self._stream = torch.accelerator.current_stream()
            name = "anyshard-stalls"
            threading.Thread(
                target=_patrol, args=(weakref.ref(self),), name=name, daemon=True
            ).start()

    def tick(self) -> None:
        assert self._store is not None
        if (vote := self._vote) is not None:
            if time.monotonic() - vote[1] > _TICK:
                notice = _Notice(time.time(), private.collectives_started())
                self._store.set(str(hash(vote[0])), msgspec.msgpack.encode(notice))  # type: ignore[arg-type]
            self._places = set()
            return
        place = self._blocked_in()
        for ranks, before in list(self._teams.items()):
            key, now = str(hash(ranks)), b""
            if place is not None:
                now = self._store.get(key) if self._store.check([key]) else b"none"
            self._teams[ranks] = now
            # Only a notice that was written while this rank was blocked says anything.
            if before and now not in (b"", before) and _is_behind(now) and self._vote is None:
                self._refuse(ranks, str(place))

    def _blocked_in(self) -> str | None:
        """The function in which a thread has been waiting for c10d since the last tick."""
        frames = {
            (thread, id(frame), frame.f_lasti): frame
            for thread, frame in sys._current_frames().items()
        }
        still = [frame for place, frame in frames.items() if place in self._places]
        is_main_still = any(p[0] == threading.main_thread().ident for p in self._places & {*frames})
        self._places = set(frames)
        for frame in filter(_is_in_collective, still):
            return f"torch.distributed's {frame.f_code.co_name}()"
        # An accelerator's collective holds up the stream, and the host at its next look at a value.
        if is_main_still and self._stream is not None and not self._stream.query():
            return "a collective on its accelerator"
        return None

    def _refuse(self, ranks: Ranks, place: str) -> None:
        refusal = MismatchError(
            f"it is blocked in {place}, which waits for the ranks that are waiting here. Call the "
            "same sharded modules on every rank between two collectives of your own"
        )
        log.error("rank %d skipped a sharded module: %s", self._peers.rank, refusal)
        with suppress(AnyshardError):
            self._peers.run(ranks, LABEL, lambda call: call.gather(None, refusal))
        self._teams[ranks] = b""


def _is_in_use(device_type: str) -> bool:
    return bool(getattr(torch.get_device_module(device_type), "is_initialized", lambda: True)())


def _is_in_collective(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_filename.startswith(_C10D) and code.co_name not in _POINT_TO_POINT


def _is_behind(data: bytes) -> bool:
    theirs = msgspec.msgpack.decode(data, type=_Notice).started
    return any(theirs.get(group, n) < n for group, n in private.collectives_started().items())


def _patrol(watch: weakref.ref[StallWatch]) -> None:
    with suppress(RuntimeError):  # the store has gone, and the job with it
        while True:
            time.sleep(_TICK)
            if (alive := watch()) is None:
                return
            alive.tick()
            del alive
