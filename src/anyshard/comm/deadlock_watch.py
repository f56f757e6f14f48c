"""Ends a deadlock between an anyshard call and a collective of the program's own.

A rank that skips a call may go on to block in, say, `dist.barrier`, while the others wait for it in
the call. To them it looks like a rank that is merely slow, which must not be an error. So a rank
that waits for long posts a notice in the store, for each rank that it waits for. A thread on each
rank looks out for the pair of facts that prove a deadlock: this rank is blocked in c10d, and a rank
that is waiting in a call which this one has not begun has started fewer operations than it on a
group that they share. The thread then fails that call.

An accelerator's collectives don't block the host, so there both ranks may have launched both, in
different orders. If the accelerators then stand still, the thread aborts ours.
"""

from __future__ import annotations

import logging
import random
import threading
import time
import weakref
from collections.abc import Collection, Iterator

import msgspec
import torch
import torch.distributed as dist

from anyshard.comm import watchdog
from anyshard.comm.blame import DeadlockError
from anyshard.comm.call import Call, CallingThread, Ranks
from anyshard.comm.call_channel import CallChannel
from anyshard.comm.group_state import GroupState, Purpose
from anyshard.comm.job import Job
from anyshard.comm.own_collectives import Block, BlockFinder, Counts, OwnCollectives
from anyshard.comm.whereabouts import answer_waiting_ranks
from anyshard.errors import MismatchError
from anyshard.runtime import devices
from anyshard.runtime.threads import start_thread

_TICK = 1.0  # seconds
_ADVICE = (
    "Make the same anyshard calls, and call the same sharded modules, on every rank between two "
    "collectives of your own"
)

log = logging.getLogger("anyshard")


class _StallNotice(msgspec.Struct, array_like=True):
    """What a rank that is held up in a call tells the ranks that it waits for, at each tick."""

    written_at: float
    writer: int
    ranks: Ranks
    group_name: str
    purpose: Purpose
    call: int
    label: str
    thread: str  # the kind that made the call
    started: Counts  # so far; or on an accelerator, before the launch that is stuck

    @staticmethod
    def of(channel: CallChannel, started: Counts) -> _StallNotice:
        group = channel.group
        place = group.ranks, group.name, group.purpose
        call = channel.number, channel.label, channel.thread
        return _StallNotice(time.time(), group.rank, *place, *call, started)


class DeadlockWatch:
    """A thread that compares where this rank waits with where the other ranks of its job wait."""

    def __init__(self, job: Job) -> None:
        self._job, self._finder = job, BlockFinder()
        self._launches: dict[tuple[GroupState, int], tuple[OwnCollectives, list[int]]] = {}
        self._last_read: bytes | None = None  # None if this rank was not held up at the last tick

    def start(self) -> None:
        reference = weakref.ref(self)
        start_thread(lambda: _watch_loop(reference), "deadlock-watch")
        self.follow_current_stream()

    def follow_current_stream(self) -> None:
        """Takes the current stream for the one that the program computes on, if it has begun to."""
        if self._finder.stream is None and devices.is_accelerator_in_use():
            self._finder.stream = torch.accelerator.current_stream()

    def note_launch(self, call: Call, collectives: OwnCollectives | None) -> None:
        """Records how many collectives of its own the program has launched before this call's."""
        collectives = collectives or OwnCollectives(call.ranks)
        self._launches[call.group, call.channel.number] = collectives, collectives.numbers()
        self.follow_current_stream()

    def is_job_over(self) -> bool:
        return self._job.has_left

    def tick(self) -> None:
        """Posts notices if this rank waits for others, and reads its own if it is held up."""
        answer_waiting_ranks(self._job.shared)
        stuck = list(self._stuck_launches())
        for group, notice in stuck:
            _, neighbours, _ = group.steps[0]
            self._post(notice, neighbours)
        for channel, awaited in self._job.stalled_calls(_TICK):
            self._post(_StallNotice.of(channel, OwnCollectives().named()), awaited)
        blocks = self._finder.look()
        before, self._last_read = self._last_read, self._read() if blocks or stuck else None
        # Only a notice that was written while this rank was held up says anything.
        if before is not None and self._last_read and self._last_read != before:
            theirs = msgspec.msgpack.decode(self._last_read, type=_StallNotice)
            same_call = [(g, own) for g, own in stuck if _is_one_call(own, theirs)]
            if same_call:
                self._compare_orders(*same_call[0], theirs)
            elif theirs.thread in blocks:
                self._fail_if_deadlocked(theirs, blocks[theirs.thread])

    def _store(self) -> dist.Store:
        notes = self._job.notes()
        assert notes is not None
        return notes

    def _post(self, notice: _StallNotice, receivers: Collection[int]) -> None:
        data = msgspec.msgpack.encode(notice)
        for rank in list(receivers)[:8]:
            self._store().set(f"stall/{rank}", data)  # type: ignore[arg-type]

    def _read(self) -> bytes:
        key = f"stall/{self._job.rank}"
        return self._store().get(key) if self._store().check([key]) else b""

    def _stuck_launches(self) -> Iterator[tuple[GroupState, _StallNotice]]:
        """Each group's oldest pending collective, if that has made no progress for a tick."""
        for group in {group for group, _ in list(self._launches)}:
            first, oldest = group.history.number, next(iter(watchdog.pending(group)), None)
            first = first if oldest is None else oldest.channel.number
            for key in list(self._launches):
                if key[0] is group and key[1] < first:
                    del self._launches[key]
            launch = self._launches.get((group, first))
            if oldest and launch and time.monotonic() - oldest.since > _TICK:
                collectives, numbers = launch
                yield group, _StallNotice.of(oldest.channel, collectives.named(numbers))

    def _compare_orders(self, group: GroupState, own: _StallNotice, theirs: _StallNotice) -> None:
        if any(kind != "cpu" and a != b for _, kind, a, b in _paired(own.started, theirs)):
            text = (
                f"rank {group.rank} and another have launched a collective of {own.label} and "
                f"one of the program's own in different orders, and are stuck. {_ADVICE}"
            )
            watchdog.abort(group, MismatchError(text))

    def _fail_if_deadlocked(self, theirs: _StallNotice, block: Block) -> None:
        group = self._job.state_of(theirs.ranks, theirs.group_name, theirs.purpose)
        pairs = _paired(OwnCollectives().named(), theirs)
        is_ahead = any(a > b for name, _, a, b in pairs if block.group in (None, name))
        is_waiting_for_them = is_ahead if block.peer is None else block.peer == theirs.writer
        if is_waiting_for_them and group.history.number < theirs.call and not group.callers:
            error = DeadlockError(
                f"it is blocked in {block.place}, which waits for the ranks that are waiting "
                f"here. {_ADVICE}"
            )
            log.error("rank %d has skipped %s: %s", self._job.rank, theirs.label, error)
            caller = CallingThread(threading.current_thread(), theirs.thread, False)
            self._job.skip_call(group, theirs.label, error, caller)
            self._last_read = None


def _is_one_call(a: _StallNotice, b: _StallNotice) -> bool:
    return (a.ranks, a.group_name, a.call) == (b.ranks, b.group_name, b.call)


def _paired(own: Counts, notice: _StallNotice) -> Iterator[tuple[str, str, int, int]]:
    """Each group and device type that both ranks have, with this rank's count and the other's."""
    for name, counts in own.items():
        for kind, theirs in notice.started.get(name, {}).items():
            yield name, kind, counts.get(kind, theirs), theirs


def _watch_loop(reference: weakref.ref[DeadlockWatch]) -> None:
    # Uneven ticks keep one rank's notice from always overwriting another's just before it is read.
    has_logged, jitter = False, random.Random()
    while True:
        time.sleep(_TICK * jitter.uniform(0.8, 1.2))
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
