"""The frames of one call: sending them, waiting for them, and giving up."""

from __future__ import annotations

import heapq
import os
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec
import torch

from anyshard.comm import votes
from anyshard.comm.blame import DeadlockError, FailureReport, RankFailure, WaitSite
from anyshard.comm.connections import GRACE, Connections, Kind
from anyshard.comm.group_state import GroupState
from anyshard.errors import MismatchError
from anyshard.runtime import collector, interrupts
from anyshard.runtime.threads import in_thread

T = TypeVar("T")

_SPIN = 2e-4  # seconds of polling before a wait sleeps, as waking up costs more than a small move
_SLOW = 0.1  # seconds after which a rank tells its neighbours which call it is in

_decode_failure = msgspec.msgpack.Decoder(RankFailure).decode
_decode_site = msgspec.msgpack.Decoder(WaitSite).decode


class Stall(NamedTuple):
    """A wait for other ranks that is under way."""

    awaited: Collection[int]
    since: float


class CallChannel:
    """Sends and receives the frames of one call.

    Each frame carries its group and its call's number, so no call reads another's.
    """

    def __init__(
        self, group: GroupState, connections: Connections, label: str, timeout: float, thread: str
    ) -> None:
        """`thread` is the kind of thread that makes the call."""
        self.connections, self.timeout = connections, timeout
        self.report: FailureReport | None = None  # once this rank has given up
        # The ranks of each launch on an accelerator, whose hosts may then be in later calls.
        self.launched_among: list[Collection[int]] | None = None
        self.group, self.label, self.thread = group, label, thread
        self.stall: Stall | None = None  # only for a wait that is slow, or may be
        self.number, self._box = group.history.number, connections.mailboxes[group.key]
        self.is_programs_barrier = False
        self._told: set[tuple[int, tuple[int, int] | None]] = set()

    def send(self, peer: int, kind: Kind, payload: Any = b"") -> None:
        self.connections.send(peer, kind, self.group.key, self.number, payload)

    def receive(self, peers: Collection[int], kind: Kind) -> dict[int, bytearray]:
        """The next frame of this kind from each peer. Raises if one of them won't send it."""
        connections, frames, number = self.connections, self._box.frames, self.number
        payloads: dict[int, bytearray] = {}
        started = None
        while True:
            news, missing = connections.news, []
            for peer in peers:
                if peer not in payloads:
                    queue = frames[peer, kind]
                    while queue and queue[0].call < number:
                        queue.popleft()
                    if queue and queue[0].call == number:
                        payloads[peer] = queue.popleft().payload
                    else:
                        missing.append(peer)
            if not missing and connections.unsent:
                unsent = self.group.rank_set.intersection(list(connections.unsent))
                missing = list(filter(connections.has_backlog, unsent))
            interrupts.deliver()
            if self.is_given_up():
                self.give_up(missing)
            if not missing:
                self.stall = None
                if started is not None:
                    connections.seconds_waited += time.monotonic() - started
                return payloads
            started = started or time.monotonic()
            if (waited := time.monotonic() - started) < _SPIN:
                connections.pump(0, news)
                if connections.news == news:
                    os.sched_yield()
                continue
            # Another thread may have read a peer's last frame, and then its end, since we looked.
            if self.have_left(missing) and connections.news == news:
                self.give_up(missing)
            self._check_on(missing, waited)
            connections.pump(min(0.001 + waited / 20, 0.1) if connections.unsent else 0.05, news)

    def flush(self) -> None:
        """Waits until this rank's frames are out, since nothing sends them after the call."""
        if self.connections.unsent:
            self.receive((), Kind.DATA)

    def attached(self, peer: int, number: int) -> torch.Tensor:
        """The shared memory that `peer` has exported under this number."""
        if (found := self.connections.mappings.attached(peer, number)) is None:
            self.give_up([peer], ConnectionResetError("its memory has been withdrawn"))
        return found

    def wait_until(self, done: Callable[[], bool], peers: Collection[int]) -> None:
        """Polls for the end of c10d work that needs `peers`."""
        started, left_at = time.monotonic(), None
        while not done():
            now = time.monotonic()
            interrupts.deliver()
            # A peer may finish its side and exit a moment before ours is seen to be done.
            if left_at is None and self.have_left(peers):
                left_at = now
            if self.is_given_up() or (left_at and now - left_at > 2 * GRACE):
                self.give_up(peers)
            self._check_on(peers, now - started)
            self.connections.pump(0 if now - started < 0.02 else 0.001, self.connections.news)
        self.stall = None

    def watch(self, peers: Collection[int], blocking: Callable[[], T]) -> T:
        """Runs a function that blocks in c10d until `peers` join, and raises if one dies first."""
        outcome = in_thread(blocking, "connect")
        others = [rank for rank in peers if rank != self.group.rank]
        self.wait_until(outcome.done, others)
        try:
            return outcome.result()
        except RuntimeError as error:
            self.give_up(others, error)

    def _endings(self, kind: Kind) -> list[tuple[int, bytearray]]:
        """The reports of peers that have left this call, or an earlier one that succeeded here."""
        found, settled = [], self.group.history.settled
        for peer, queue in list(self._box.endings.items()):
            while queue and queue[0].call <= settled:
                queue.popleft()
            found += [
                (peer, f.payload) for f in list(queue) if f.kind == kind and f.call <= self.number
            ]
        return found

    def _failures(self, peers: Collection[int]) -> dict[int, RankFailure]:
        """Those of `peers` that have raised, or have gone on without this call."""
        failures = {peer: _decode_failure(data) for peer, data in self._endings(Kind.FAILED)}
        # A peer that has done its part may be in the next call; but a barrier is only a vote.
        latest = self.number if self.group.is_for_barriers else self.number + 1
        for peer in peers:
            votes_ahead = self._box.frames.get((peer, Kind.VOTE))
            has_gone_on = votes_ahead and votes_ahead[0].call > latest
            if has_gone_on and peer not in failures and self.launched_among is None:
                failures[peer] = RankFailure(
                    f"it has gone on to a later call. {votes.CALL_BARRIER}"
                )
        return {peer: failures[peer] for peer in peers if peer in failures}

    def have_left(self, peers: Collection[int]) -> bool:
        return any(map(self.connections.is_dead, peers)) or bool(self._failures(peers))

    def is_given_up(self) -> bool:
        """Whether a peer has stopped waiting in this call, or in an earlier one."""
        return bool(self._box.endings and self._endings(Kind.GAVE_UP))

    def is_overdue(self, awaited: Collection[int], waited: float) -> bool:
        """Whether the deadline has passed.

        In a long wait it also connects to peers, to notice a death.
        """
        if waited > _SLOW:
            # Where all wait for all, each rank watches a few, and tells the rest what it sees.
            rank = self.group.rank
            for peer in heapq.nsmallest(votes.RADIX, awaited, key=lambda p: (p < rank, p)):
                self.connections.watch_for_death(peer)
        stop = self.connections.stop
        return waited > self.timeout or (stop is not None and time.monotonic() > stop[0])

    def _check_on(self, awaited: Collection[int], waited: float) -> None:
        collector.limit_pause()
        if self.is_overdue(awaited, waited):
            self.give_up(awaited, has_timed_out=True)
        if waited > _SLOW:
            self.stall = Stall(awaited, time.monotonic() - waited)
            self._look_for_a_deadlock(awaited, waited)

    def _look_for_a_deadlock(self, awaited: Collection[int], waited: float) -> None:
        """Ends the deadlock of two ranks that wait for each other in calls of different groups.

        A rank that hears of a call which it has not begun says that it holds that call up. If the
        other has not begun this rank's call either, it raises. A barrier lets the other call fail.
        """
        group = self.group
        name, histories = group.shared.name, group.shared.histories
        own = WaitSite(
            *(group.rank, group.key, self.number, self.label),
            *(group.name, name(group.ranks), not self.thread, self.is_programs_barrier),
        )
        if not self._told:
            for peer in filter(self.connections.has_sent_to, self.connections.peers()):
                if peer in group.rank_set:
                    self._tell_site(peer, own)
        if waited > self.timeout / 3:  # so that the late ones say where they are
            for peer in sorted(awaited)[: votes.RADIX]:
                self._tell_site(peer, own)
        for (peer, key), frame in list(self.connections.waiting.items()):
            if key in histories and histories[key].number >= frame.call:
                self.connections.waiting.pop((peer, key), None)
                if histories[key].settled == frame.call:  # it had no connection to be told on
                    failure = votes.encode(RankFailure("it has left"))
                    self.connections.send(peer, Kind.FAILED, key, frame.call, failure)
                continue
            their = _decode_site(frame.payload)
            if peer not in group.rank_set or not own.excludes(their):
                continue
            is_barrier = own.is_barrier or their.is_barrier
            if their.holds_up == (own.group, own.number) and own.is_barrier <= their.is_barrier:
                self.give_up(awaited, deadlocked_calls=[own, their])
            if is_barrier or waited > GRACE:  # by then, a call that fails anyway has failed
                self._tell_site(peer, msgspec.structs.replace(own, holds_up=(key, frame.call)))

    def _tell_site(self, peer: int, place: WaitSite) -> None:
        if (peer, place.holds_up) not in self._told:
            self._told |= {(peer, place.holds_up), (peer, None)}
            self.send(peer, Kind.WAITING, votes.encode(place))

    def give_up(
        self,
        awaited: Collection[int],
        cause: Exception | None = None,
        has_timed_out: bool = False,
        deadlocked_calls: Iterable[WaitSite] = (),
    ) -> NoReturn:
        """Leaves the call, finds out from the others who is to blame, and raises."""
        connections, shared = self.connections, self.group.shared
        report = self.report = FailureReport(shared.rank, awaited, has_timed_out)
        report.deadlocked_calls, report.broken = list(deadlocked_calls), str(cause or "")[:2000]
        told, merged, deadline = b"", set(), time.monotonic() + GRACE
        while True:
            news = connections.news
            for _, message in self._endings(Kind.GAVE_UP):
                if id(message) not in merged:
                    merged.add(id(message))
                    report.merge(message)
            report.failed |= self._failures(silent := report.silent)
            for peer in silent:
                if peer not in report.failed and connections.is_dead(peer):
                    report.add_death(peer)
                if (
                    late := connections.late.get((peer, self.group.key))
                ) and late.call == self.number:
                    report.places[peer] = late.payload.decode(errors="replace")
            if told != (told := report.encode()):
                self.group.tell_all(Kind.GAVE_UP, self.number, told)
            if report.is_conclusive or time.monotonic() > deadline:
                break
            interrupts.deliver()
            connections.pump(0.02, news)
        if report.deadlocked_calls and not any(
            place.is_barrier for place in report.deadlocked_calls
        ):
            for place in report.deadlocked_calls:  # both calls fail, and count on the ranks of both
                shared.histories[place.group].pass_over(place.number)
                if place.rank != shared.rank:
                    connections.send(place.rank, Kind.GAVE_UP, place.group, place.number, told)
        stop = connections.stop and connections.stop[1]
        error = report.verdict(self.label, self.timeout, shared.name, stop)
        if not report.dead and self._has_missed_a_failure(report):
            advice = f"That was an earlier call, which ended well here. {votes.CALL_BARRIER}"
            error.args = (f"{error}. {advice}",)
        raise error from cause

    def _has_missed_a_failure(self, report: FailureReport) -> bool:
        """Whether the failure that ends this call happened in an earlier one."""
        if self.group.rank in report.failed:  # this rank's own, which the others now report back
            return True
        frames = [frame for queue in list(self._box.endings.values()) for frame in list(queue)]
        return any(self.group.history.settled < frame.call < self.number for frame in frames)

    def abandon(self, error: BaseException) -> None:
        """Tells the other ranks that this one has raised, so that they don't wait for it."""
        if self.report is None:
            text = f"{type(error).__name__}: {error}".removesuffix(": ")
            text = text[:2000].encode(errors="replace").decode()  # it may hold lone surrogates
            is_deadlock = isinstance(error, DeadlockError)
            failure = RankFailure(text, is_deadlock or type(error) is MismatchError, is_deadlock)
            self.group.tell_all(Kind.FAILED, self.number, votes.encode(failure))
