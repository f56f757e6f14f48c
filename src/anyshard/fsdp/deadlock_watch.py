"""Ends a deadlock between `fully_shard` and a collective of the program's own.

A rank that skips a unit may go on to block in, say, `dist.all_reduce`, while the others wait for
it in a gather. To them it looks like a rank that is merely slow, which must not be an error. So a
thread on each rank looks out for the pair of facts that prove a deadlock: this rank is blocked in
c10d, and a rank that is waiting in a call which this one has not begun has started fewer operations
than it on a group that they share. The thread then refuses that call.

An accelerator's collectives don't block the host, so there both ranks may have launched both, in
different orders. If the accelerators then stand still, the thread aborts ours.
"""

from __future__ import annotations

import logging
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from anyshard.comm import watchdog
from anyshard.comm.call import Call, Ranks
from anyshard.comm.group_state import GroupState
from anyshard.comm.job import Job
from anyshard.errors import AnyshardError, MismatchError
from anyshard.runtime import (
    c10d_private,
    collector,
    devices,
)

LABEL = "fully_shard"

_TICK = 1.0  # seconds
_FUNCTIONAL = str(Path(c10d.__file__).with_name("_functional_collectives.py"))

log = logging.getLogger("anyshard")


Counts = dict[str, dict[str, int]]  # operations started, by a group's name and device type


class OwnCollectives:
    """Counts the collectives that the program runs on groups which include some of `ranks`."""

    def __init__(self, ranks: Ranks | None = None) -> None:
        ours = set(ranks or ())
        self._counters = c10d_private.operation_counters(
            lambda theirs: ranks is None or len(ours.intersection(theirs)) > 1
        )
        self._at_first = self.numbers()

    def numbers(self) -> list[int]:
        return [count() for count in self._counters.values()]

    def named(self, numbers: list[int] | None = None) -> Counts:
        counts: Counts = {}
        for (name, kind), number in zip(self._counters, numbers or self._at_first, strict=True):
            counts.setdefault(name, {})[kind] = number
        return counts

    def have_run(self) -> bool:
        """Whether any has been started since this was made."""
        return self.numbers() != self._at_first


class _StallNotice(msgspec.Struct, array_like=True):
    """What a rank that is waiting in a call writes to the store, at each tick."""

    written_at: float
    call: int
    started: Counts  # so far; or on an accelerator, before the launch that is stuck


class _CurrentWait(NamedTuple):
    ranks: Ranks
    call: int
    since: float


class _Block(NamedTuple):
    """Where this rank is blocked in a collective of the program's own."""

    place: str
    group: str | None = None  # its name, if that is known


class DeadlockWatch:
    """A thread that compares where this rank waits with where the other ranks wait.

    On a deadlock it calls `refuse(ranks, error)`, which must fail the next call of those ranks.
    """

    def __init__(self, job: Job, refuse: Callable[[Ranks, MismatchError], None]) -> None:
        self.is_busy: Callable[[], bool] = lambda: False  # with a request of this rank's own
        self._job, self._refuse = job, refuse
        self._store: dist.Store | None = None
        self._wait: _CurrentWait | None = None
        self._groups: dict[Ranks, GroupState] = {}
        self._launches: dict[tuple[Ranks, int], tuple[OwnCollectives, list[int]]] = {}  # by call
        self._notices: dict[Ranks, bytes] = {}  # the last that was read for each set of ranks
        self._places: set[tuple[int, int, int]] = set()  # where threads were at the last tick
        self._stream: torch.Stream | None = None

    @contextmanager
    def waiting(self, call: Call) -> Iterator[None]:
        """Marks the time for which this rank may wait for the others to begin `call`."""
        if call.ranks not in self._groups:
            self._groups[call.ranks] = call.group
            self._start()
        self._wait = _CurrentWait(call.ranks, call.channel.number, time.monotonic())
        try:
            yield
        finally:
            self._wait = None

    def note_launch(self, call: Call, collectives: OwnCollectives | None) -> None:
        collectives = collectives or OwnCollectives(call.ranks)
        self._launches[call.ranks, call.channel.number] = collectives, collectives.numbers()

    def _start(self) -> None:
        if self._store is None:
            notes = self._job.notes()
            assert notes is not None
            self._store = dist.PrefixStore("deadlock-watch", notes)
            if (kind := devices.default_device_type()) != "cpu" and _is_in_use(kind):
                self._stream = torch.accelerator.current_stream()
            name = "anyshard-deadlock-watch"
            threading.Thread(
                target=_watch_loop, args=(weakref.ref(self),), name=name, daemon=True
            ).start()

    def is_job_over(self) -> bool:
        return self._job.has_left

    def tick(self) -> None:
        """Posts a notice if this rank waits for others, and reads theirs if blocked in c10d."""
        assert self._store is not None
        wait = self._wait
        block = None if wait is not None or self.is_busy() else self._find_block()
        if wait is not None:
            self._places = set()
        for ranks, group in list(self._groups.items()):
            key, before, now = str(hash(ranks)), self._notices.get(ranks), b""
            stuck = self._stuck_launch(group)
            if block is not None or stuck is not None:
                now = self._store.get(key) if self._store.check([key]) else b"none"
            own = stuck
            if (
                own is None
                and wait
                and wait.ranks == ranks
                and time.monotonic() - wait.since > _TICK
            ):
                own = _StallNotice(time.time(), wait.call, OwnCollectives().named())
            self._notices[ranks] = now
            # Only a notice that was written while this rank was held up says anything.
            if before and now not in (b"", b"none", before):
                self._judge(group, msgspec.msgpack.decode(now, type=_StallNotice), stuck, block)
            if own is not None:
                self._store.set(key, written := msgspec.msgpack.encode(own))  # type: ignore[arg-type]
                self._notices[ranks] = now and written

    def _stuck_launch(self, group: GroupState) -> _StallNotice | None:
        """The group's oldest pending collective, if it has made no progress since the last tick."""
        first = group.history.number
        oldest = next(iter(watchdog.pending(group)), None)
        first = first if oldest is None else oldest.channel.number
        for ranks, number in list(self._launches):
            if ranks == group.ranks and number < first:
                del self._launches[ranks, number]
        launch = self._launches.get((group.ranks, first))
        if oldest is None or launch is None or time.monotonic() - oldest.since < _TICK:
            return None
        return _StallNotice(time.time(), first, launch[0].named(launch[1]))

    def _judge(
        self,
        group: GroupState,
        theirs: _StallNotice,
        stuck: _StallNotice | None,
        block: _Block | None,
    ) -> None:
        advice = "Call the same sharded modules on every rank between two collectives of your own"
        if stuck is not None and stuck.call == theirs.call:
            if any(kind != "cpu" and a != b for _, kind, a, b in _paired(stuck.started, theirs)):
                text = (
                    f"rank {group.rank} and another have launched a collective of {LABEL} and "
                    f"one of the program's own in different orders, and are stuck. {advice}"
                )
                watchdog.abort(group, MismatchError(text))
        elif block is not None and group.history.number < theirs.call:
            pairs = _paired(OwnCollectives().named(), theirs)
            is_ahead = any(a > b for name, _, a, b in pairs if block.group in (None, name))
            if is_ahead and not self.is_busy():
                refusal = MismatchError(
                    f"it is blocked in {block.place}, which waits for the ranks that are waiting "
                    f"here. {advice}"
                )
                log.error("rank %d skipped a sharded module: %s", self._job.rank, refusal)
                with suppress(AnyshardError):
                    self._refuse(group.ranks, refusal)
                self._notices[group.ranks] = b""

    def _find_block(self) -> _Block | None:
        """Where a thread has been waiting for c10d since the last tick."""
        others = collector.other_stacks()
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
        for frame, _ in traceback.walk_stack(main):
            if frame.f_code.co_filename == _FUNCTIONAL:
                return _Block("a DTensor's collective")
        # An accelerator's collective holds up the stream, and the host at its next look at a value.
        if self._stream is None:
            return None
        devices.prepare_to_poll(self._stream.device)
        if not self._stream.query():
            return _Block("a collective on its accelerator")
        return None


def _is_in_use(device_type: str) -> bool:
    return bool(getattr(torch.get_device_module(device_type), "is_initialized", lambda: True)())


def _paired(own: Counts, notice: _StallNotice) -> Iterator[tuple[str, str, int, int]]:
    """Each group and device type that both ranks have, with this rank's count and the other's."""
    for name, counts in own.items():
        for kind, theirs in notice.started.get(name, {}).items():
            yield name, kind, counts.get(kind, theirs), theirs


def _watch_loop(reference: weakref.ref[DeadlockWatch]) -> None:
    has_logged = False
    while True:
        time.sleep(_TICK)
        watch = reference()
        if watch is None or watch.is_job_over():
            return
        try:
            watch.tick()
        except dist.DistNetworkError:  # the store has gone, and the job with it
            return
        except Exception:  # such as a group that was destroyed during the tick
            if not has_logged:
                log.warning("the watch for deadlocks has failed, and will try again", exc_info=True)
                has_logged = True
        del watch
