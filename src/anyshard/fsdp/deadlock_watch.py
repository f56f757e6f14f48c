"""Ends a deadlock between `fully_shard` and a collective of the program's own.

A rank that skips a unit may go on to block in, say, `dist.all_reduce`, while the others wait for
its vote. To them it looks like a rank that is merely slow, which must not be an error. So a thread
on each rank looks out for the pair of facts that prove a deadlock: this rank is blocked in c10d,
and a rank that is waiting for a vote has started fewer operations than it on a group that they
share. The thread then casts the missing vote, as a refusal.
"""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from anyshard.comm.call import Ranks
from anyshard.comm.job import Job
from anyshard.errors import AnyshardError, MismatchError
from anyshard.runtime import devices, patches, torch_private

LABEL = "fully_shard"

_TICK = 1.0  # seconds

log = logging.getLogger("anyshard")


class _Notice(msgspec.Struct, array_like=True):
    """What a rank that is waiting for votes writes to the store, at each tick."""

    written_at: float
    started: dict[str, int]  # operations, by the name of the process group


class _Wait(NamedTuple):
    """This rank's wait for the votes of `ranks`."""

    ranks: Ranks
    since: float


class _Block(NamedTuple):
    """Where this rank is blocked in a collective of the program's own."""

    place: str
    group: str | None = None  # its name, if that is known


class DeadlockWatch:
    def __init__(self, job: Job) -> None:
        self.is_busy: Callable[[], bool] = lambda: False  # with a request of this rank's own
        self._job = job
        self._store: dist.Store | None = None
        self._wait: _Wait | None = None
        self._notices: dict[Ranks, bytes] = {}  # the last that was read for each set of ranks
        self._places: set[tuple[int, int, int]] = set()  # where threads were at the last tick
        self._stream: torch.Stream | None = None

    @contextmanager
    def waiting(self, ranks: Ranks) -> Iterator[None]:
        """Marks the time for which this rank waits for the votes of `ranks`."""
        if len(ranks) > 1 and ranks not in self._notices:
            self._watch(ranks)
        self._wait = _Wait(ranks, time.monotonic())
        try:
            yield
        finally:
            self._wait = None

    def _watch(self, ranks: Ranks) -> None:
        self._notices[ranks] = b""
        if self._store is None:
            store: Any = torch_private.default_store()
            self._store = dist.PrefixStore("anyshard/deadlock-watch", store.clone())
            if (kind := devices.default_device_type()) != "cpu" and _is_in_use(kind):
                self._stream = torch.accelerator.current_stream()
            name = "anyshard-deadlock-watch"
            threading.Thread(
                target=_watch_loop, args=(weakref.ref(self),), name=name, daemon=True
            ).start()

    def tick(self) -> None:
        """Writes a notice if this rank waits for votes. If it is blocked, reads the others'."""
        assert self._store is not None
        if (wait := self._wait) is not None:
            if time.monotonic() - wait.since > _TICK:
                notice = _Notice(time.time(), torch_private.collectives_started())
                self._store.set(str(hash(wait.ranks)), msgspec.msgpack.encode(notice))  # type: ignore[arg-type]
            self._places = set()
            return
        block = None if self.is_busy() else self._find_block()
        for ranks, before in list(self._notices.items()):
            key, now = str(hash(ranks)), b""
            if block is not None:
                now = self._store.get(key) if self._store.check([key]) else b"none"
            self._notices[ranks] = now
            # Only a notice that was written while this rank was blocked says anything.
            is_new = before and now != before
            if block and is_new and _is_behind(now, block.group) and not self.is_busy():
                self._refuse(ranks, block.place)

    def _find_block(self) -> _Block | None:
        """Where a thread has been waiting for c10d since the last tick."""
        others = patches.other_stacks()
        frames = {(t, id(frame), frame.f_lasti): frame for t, frame in others.items()}
        still = {place[0]: frame for place, frame in frames.items() if place in self._places}
        self._places = set(frames)
        for frame in still.values():
            code = frame.f_code
            if code.co_filename == c10d.__file__ and code.co_name not in ("send", "recv"):
                group = frame.f_locals.get("group") or dist.group.WORLD
                name = getattr(group, "group_name", None)
                return _Block(f"torch.distributed.{code.co_name}", name)
        if (main := still.get(threading.main_thread().ident or 0)) is None:
            return None
        if {"wait", "wait_tensor"} & set(main.f_code.co_names):
            return _Block(f"a wait in {main.f_code.co_name}()")
        # An accelerator's collective holds up the stream, and the host at its next look at a value.
        if self._stream is not None and not self._stream.query():
            return _Block("a collective on its accelerator")
        return None

    def _refuse(self, ranks: Ranks, place: str) -> None:
        refusal = MismatchError(
            f"it is blocked in {place}, which waits for the ranks that are waiting here. Call the "
            "same sharded modules on every rank between two collectives of your own"
        )
        log.error("rank %d skipped a sharded module: %s", self._job.rank, refusal)
        with suppress(AnyshardError):
            self._job.group(ranks).run(LABEL, lambda call: call.gather(None, error=refusal))
        self._notices[ranks] = b""


def _is_in_use(device_type: str) -> bool:
    return bool(getattr(torch.get_device_module(device_type), "is_initialized", lambda: True)())


def _is_behind(notice: bytes, group: str | None) -> bool:
    """Whether the notice's writer has yet to start something that this rank has started."""
    theirs = msgspec.msgpack.decode(notice, type=_Notice).started
    own = torch_private.collectives_started()
    return any(theirs.get(name, n) < n for name, n in own.items() if group in (None, name))


def _watch_loop(watch: weakref.ref[DeadlockWatch]) -> None:
    with suppress(RuntimeError):  # the store has gone, and the job with it
        while True:
            time.sleep(_TICK)
            if (alive := watch()) is None:
                return
            alive.tick()
            del alive
