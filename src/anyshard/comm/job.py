"""`Job` connects this process to the other ranks.

A `Group` is some of them, for collective calls.
"""

from __future__ import annotations

import copy
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from anyshard import settings
from anyshard.comm import abort_state, threads, watchdog
from anyshard.comm.background import BackgroundWorker, Work
from anyshard.comm.call import Call, CallingThread
from anyshard.comm.call_channel import CallChannel
from anyshard.comm.connections import Connections
from anyshard.comm.dry_run import DryChannel, needs_real_ranks
from anyshard.comm.group_state import GroupState, JobState, Purpose, TrainingProgress
from anyshard.comm.history import JobHistory
from anyshard.comm.stream_calls import SourceCheck, StreamCalls
from anyshard.comm.votes import Namer, Ranks
from anyshard.errors import (
    AnyshardError,
    CheckpointError,
    InvalidValueError,
    MismatchError,
    PeerError,
    UnsupportedError,
    explained,
    name_ranks,
)
from anyshard.net import addresses
from anyshard.net.stores import JobStore, host_of
from anyshard.runtime import devices, interrupts
from anyshard.runtime.phase import ProgramPhase

T = TypeVar("T")

_BarrierVote = tuple[tuple[int, bool], abort_state.AbortNotice | None]


class Job:
    """This process's rank among several that share a c10d store. It needs no process group.

    Args:
        store: shared by the job's processes, under a prefix that nothing else uses. With None,
            calls that involve other ranks are dry runs: see `dry_run.py`.
        backends: the c10d backend for each accelerator type, such as `{"cuda": "nccl"}`. Other
            accelerators' tensors are staged through the CPU.
        host: the address to listen on, if not the one that suits a torchrun job.
        name: how errors name ranks.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        backends: Mapping[str, str] | None = None,
        host: str | None = None,
        name: Namer = name_ranks,
    ) -> None:
        self.rank, self.size = rank, size
        self.everyone = tuple(range(size))
        self.stamps: dict[Ranks, int] = {}  # the clock of each set of ranks' last foreground call
        connections = job_store = None
        if store is not None and size > 1:
            job_store = JobStore(store)
            connections = Connections(job_store, rank, host or addresses.job_host(host_of(store)))
        past = JobHistory(interrupts.count())
        self.shared = JobState(rank, connections, job_store, dict(backends or {}), name, past)
        self._states: dict[tuple[Ranks, str, Purpose], GroupState] = {}
        self._workers: dict[GroupState | None, BackgroundWorker] = {
            None: BackgroundWorker(self.interrupt)
        }
        self._running: dict[GroupState, tuple[CallChannel, bool]] = {}  # and if in the foreground
        self.stream_calls = StreamCalls()
        # A group that is making calls with no votes, and what brings those to an end.
        self.series: tuple[GroupState, Callable[[], None]] | None = None
        self._notes: dist.Store | None = None
        self._clock = 0
        self._is_closed = False
        self.has_left = False  # since it was closed, or the default process group was destroyed
        self.phase = ProgramPhase()
        self._components: dict[Any, Any] = {}

    def component(self, kind: Callable[[Job], T]) -> T:
        """This job's one instance of a class from a layer above, such as training's coordinator."""
        if (instance := self._components.get(kind)) is None:
            instance = self._components.setdefault(kind, kind(self))
        return instance  # type: ignore[no-any-return]

    def group(self, ranks: Ranks, name: str = "", is_own: bool = False) -> Group:
        """The group of `ranks`, which are sorted and include this rank.

        Groups with different names have separate calls. Those, and any that the caller says
        `is_own`, may be used by one thread while other threads use others.
        """
        return Group(self, self.state_of(ranks, name), is_own or bool(name))

    def state_of(self, ranks: Ranks, name: str, purpose: Purpose = Purpose.CALLS) -> GroupState:
        if (state := self._states.get(key := (ranks, name, purpose))) is None:
            self.check(ranks)
            state = self._states.setdefault(key, GroupState(self.shared, ranks, name, purpose))
        return state

    def check(self, ranks: Ranks) -> None:
        if ranks[-1] >= self.size:
            strangers = name_ranks(rank for rank in ranks if rank >= self.size)
            raise InvalidValueError(
                f"the job has {self.size} rank(s), so it has no {strangers}. "
                "Start it with torchrun and call init_device_mesh first, or use a smaller mesh"
            )

    def notes(self) -> dist.Store | None:
        """A part of the store in which ranks leave notes for each other. A restart empties it.

        Never wait in it for a key: that would hold up the connection.
        """
        connections, store = self.shared.connections, self.shared.store
        if self._notes is None and connections is not None and store is not None:
            self._notes = dist.PrefixStore(f"notes/{connections.start}", store.quick)
        return self._notes

    def stalled_calls(self, seconds: float) -> list[tuple[CallChannel, Collection[int]]]:
        """The calls that have held the program up for this long, and whom each is waiting for."""
        found = []
        for state, (channel, is_foreground) in list(self._running.items()):
            stall, is_awaited = channel.stall, is_foreground or self._workers[None].waiters
            is_stalled = stall and time.monotonic() - stall.since > seconds
            if stall and is_stalled and is_awaited and not state.is_independent:
                found.append((channel, stall.awaited))
        return found

    def skip_call(
        self, state: GroupState, label: str, reason: AnyshardError, caller: CallingThread
    ) -> None:
        """Fails the group's next call without waiting. Ranks that do make it raise `reason`."""

        def body(call: Call) -> None:
            call.is_moving = True  # others may be in a transport, if the call has no vote
            raise reason

        with suppress(AnyshardError):
            self._run(state, label, body, caller, False)

    def _worker(self, state: GroupState, caller: CallingThread) -> BackgroundWorker:
        """The background worker for a call.

        The main thread's calls share one, to keep their order.
        """
        key = state if caller.kind and caller.has_own_group else None
        return self._workers.get(key) or self._workers.setdefault(
            key, BackgroundWorker(self.interrupt)
        )

    def _run(
        self,
        state: GroupState,
        label: str,
        body: Callable[[Call], T],
        caller: CallingThread,
        is_foreground: bool,
        timeout: float | None = None,
    ) -> T:
        if len(state.ranks) == 1:
            _raise_unreported_abort(state)
            return body(Call(state, label, caller, None))
        if (connections := self.shared.connections) is None:
            return body(Call(state, label, caller, cast(CallChannel, DryChannel(label))))
        timeout = settings.timeout() if timeout is None else timeout
        try:
            state.callers.add(caller.thread)
            with state.lock, interrupts.deferred():
                if self._is_closed:
                    raise PeerError(f"the connections for {label} have been closed")
                self._begin(state, caller, connections)
                channel = CallChannel(state, connections, label, timeout, caller.kind)
                call = Call(state, label, caller, channel, self._clock + 1 if is_foreground else 0)
                self._running[state] = channel, is_foreground
                try:
                    _raise_unreported_abort(state)
                    if connections.mappings.freed:
                        connections.withdraw_freed()
                    if devices.is_capturing():
                        call.gather(None, error=_cannot_capture(label))
                    result = body(call)
                except BaseException as error:
                    clearer = explained(error)
                    self._fail(call, caller, clearer)
                    if clearer is error:
                        raise
                    raise clearer from error
                finally:
                    del self._running[state]
                    if is_foreground and call.has_met and not (state.name and call.has_threads):
                        self._clock = self.stamps[state.ranks] = call.clock
                state.history.succeed()
                return result
        except BaseException:  # a signal's handler can raise around `_fail`; barriers must know
            self.shared.past.note_failure(None, False, False)
            raise
        finally:
            state.callers.discard(caller.thread)

    def _begin(self, state: GroupState, caller: CallingThread, connections: Connections) -> None:
        history, epoch = state.history, state.history.epoch
        if state.is_for_barriers:
            history.catch_up(connections.last_ending(state.key))
        else:
            count = (
                None if (is_independent := _is_independent(state, caller)) else interrupts.count()
            )
            history.apply_status(
                self.shared.past.status(state.id, state.made_at, is_independent, count)
            )
        history.begin()
        if connections.aborted:
            watchdog.listen(state)
        if state.is_broken:
            history.epoch, state.is_broken = history.epoch + 1, False
        if history.epoch != epoch:
            state.retire_transports()

    def _fail(self, call: Call, caller: CallingThread, error: BaseException) -> None:
        state, channel = call.group, call.channel
        report = channel.report
        is_deadlocked = report is not None and bool(report.deadlocked_calls)
        is_contained = is_deadlocked or _is_independent(state, caller) or state.is_for_barriers
        # What the ranks work out from a vote, all of them raise. After any other error, some may
        # be waiting in c10d, and only the end of its connections wakes them.
        is_shared = isinstance(error, AnyshardError) and not isinstance(error, PeerError | OSError)
        is_refusal = is_shared or (isinstance(error, CheckpointError) and error is call.verdict)
        self.shared.past.note_failure(
            None if is_contained else state.id,
            report is not None or not is_refusal,
            bool(report and report.dead),
        )
        with suppress(AnyshardError):  # such as a lack of descriptors, which `error` is about
            channel.abandon(error)
        if call.is_moving or not (is_shared or error is call.verdict):
            state.history.epoch += 1
            state.failed_in = channel.number
            state.last_failure = _without_traceback(error, call)
            state.retire_transports()
            channel.connections.mappings.send_again(state.rank_set)
            if self.shared.store is not None:
                self.shared.store.note_failure()
        # Last, so that the call counts as cut off if a signal's handler raises above.
        state.history.fail("" if call.has_met or is_deadlocked else call.label)

    def _barrier(self, state: GroupState, within: str, caller: CallingThread) -> None:
        label = f"the start of {within}, which is a barrier()" if within else "barrier()"
        own, past = self.state_of(state.ranks, state.name, Purpose.BARRIERS), self.shared.past
        caller, timeout = caller._replace(optimizer_steps=None), settings.timeout()
        halfway, channel = time.monotonic() + timeout / 2, None

        def body(call: Call) -> None:
            nonlocal channel
            channel, count = call.channel, interrupts.count()
            channel.is_programs_barrier = not within
            own_vote = past.barrier_vote(state.id, count), abort_state.flag.notice()
            answers = call.gather(own_vote, _BarrierVote)
            past.note_barrier(state.id, [history for (history, _), _ in answers], count)
            if any(has_had_trouble for ((_, has_had_trouble), _), _ in answers):
                for other in list(self._states.values()):
                    if other.rank_set <= state.rank_set and not _is_independent(state, caller):
                        other.progress = TrainingProgress()
            for (_, notice), _ in answers:
                # So that no rank steps while others can't.
                if notice is not None and not within and own_vote[1] is None:
                    abort_state.flag.set(notice.error(), self.rank)

        while True:
            try:
                with state.lock:
                    return self._run(own, label, body, caller, True, timeout)
            except PeerError:
                # A rank that has left this barrier may yet come to its next one.
                is_hopeless = (
                    not (channel and channel.report)
                    or channel.report.dead
                    or any(each.is_deadlock for each in channel.report.failed.values())
                    or channel.connections.stop
                )
                if is_hopeless or time.monotonic() > halfway:
                    raise

    def interrupt(self, reason: str) -> None:
        """Makes every call that waits, now or later, raise. Any thread may call it."""
        if self.shared.connections is not None:
            self.shared.connections.interrupt(reason)
        for state in list(self._states.values()):
            if (transports := state.transports) is not None:
                transports.wake()

    def _release(self, state: GroupState) -> None:
        """Frees a group's threads, c10d groups and plans. It can still be used."""
        if (worker := self._workers.pop(state, None)) is not None:
            worker.close()
        with state.lock:
            state.release_transports()
            state.cache.clear()

    def _forget(self, state: GroupState) -> None:
        self._release(state)
        self._states.pop((state.ranks, state.name, Purpose.CALLS), None)
        self._states.pop((state.ranks, state.name, Purpose.BARRIERS), None)
        self.shared.past.forget(state.id)
        self.shared.histories.pop(state.key, None)
        if (connections := self.shared.connections) is not None:
            connections.mailboxes.pop(state.key, None)
            for peer in connections.peers():
                connections.waiting.pop((peer, state.key), None)

    def leave(self) -> None:
        """When the default process group is destroyed: ends our own groups, once they are idle."""
        self.has_left = True
        interrupts.stop_counting(self)
        for state in list(self._states.values()):
            if state.transports is not None and not state.is_independent:
                self._workers[None].drain()
                self._release(state)
                watchdog.close(state)

    def close(self) -> None:
        """Waits for the calls that are running."""
        for worker in list(self._workers.values()):
            worker.close()
        self._is_closed = True
        self.has_left = True
        interrupts.stop_counting(self)
        for state in list(self._states.values()):
            with state.lock:
                state.release_transports()
            watchdog.close(state)
        self.shared.spares.clear()
        if self.shared.connections is not None:
            self.shared.connections.close()


def _without_traceback(error: BaseException, call: Call) -> AnyshardError:
    if isinstance(error, AnyshardError):
        return copy.copy(error)
    return PeerError(f"rank {call.rank} failed during {call.label}: {error!r}", [call.rank])


def _cannot_capture(label: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} cannot be captured in a CUDA graph: a replay would skip the ranks' agreement and "
        "the deadline. Capture only what lies between such calls, as block.compile() does"
    )


def _raise_unreported_abort(state: GroupState) -> None:
    if not (state.is_independent or state.is_for_barriers):
        abort_state.flag.raise_if_unreported()


def _is_independent(state: GroupState, caller: CallingThread) -> bool:
    """Whether a call runs beside the main program's, and keeps no order with those."""
    return state.is_independent or bool(caller.kind and caller.has_own_group)


class Group:
    """Ranks that make collective calls together: one at a time, and in one order on all."""

    def __init__(self, job: Job, state: GroupState, is_own: bool) -> None:
        self.job, self._state, self._is_own = job, state, is_own
        self.rank, self.ranks, self.index = state.rank, state.ranks, state.index
        self.name, self.cache = state.name, state.cache

    def named(self, name: str) -> Group:
        """The same ranks, for calls that the library makes beside the program's."""
        group = self.job.group(self.ranks, name)
        group._state.is_independent = True
        return group

    @property
    def progress(self) -> TrainingProgress:
        return self._state.progress

    @property
    def epoch(self) -> int:
        """A counter that goes up each time a failure closes the group's transports."""
        return self._state.history.epoch

    @property
    def is_dry_run(self) -> bool:
        return self._state.is_dry_run

    def require_real_ranks(self, label: str) -> None:
        """For calls whose results would outlast a dry run, or reach another job."""
        if self.is_dry_run:
            raise needs_real_ranks(label)

    def _caller(self) -> CallingThread:
        thread = threading.current_thread()
        kind = threads.own_kind(thread)
        steps = None if kind and self._is_own else self._state.progress.optimizer_steps
        return CallingThread(thread, kind, self._is_own, steps)

    def _take_turn(self, drains: bool = True) -> CallingThread:
        """Waits for this thread's background calls, so that calls keep their order."""
        caller = self._caller()
        device_thread = threads.device_backward.thread
        if device_thread is not None and not _is_independent(self._state, caller):
            device_thread.before_call()
        if (series := self.job.series) is not None:
            state, end = series
            ours = self._state
            is_in_order = not (ours.name or _is_independent(ours, caller))
            if state is ours or (is_in_order and state.rank_set <= ours.rank_set):
                end()
        if drains and len(self.ranks) > 1:
            self.job._worker(self._state, caller).drain()
        return caller

    def before_next_call(self, callback: Callable[[], None] | None) -> None:
        """Has `callback` run before each call that includes these ranks, until None is passed."""
        self.job.series = callback and (self._state, callback)

    def run(self, label: str, body: Callable[[Call], T]) -> T:
        """Runs `body` as a call, after those that this thread has started in the background."""
        caller = self._take_turn()
        if not _is_independent(self._state, caller):
            self.job.stream_calls.join()
        return self.job._run(self._state, label, body, caller, True)

    def alone(self, label: str) -> Call:
        """A reusable `Call` for a group of one rank, which needs no votes."""
        assert len(self.ranks) == 1
        return Call(self._state, label, self._caller(), None)

    def submit(self, label: str, body: Callable[[Call], T]) -> Work[T]:
        """As `run`, on a background thread. It must launch nothing on an accelerator."""
        caller = self._take_turn(drains=False)
        return self.job._worker(self._state, caller).submit(
            lambda: self.job._run(self._state, label, body, caller, False)
        )

    def launch(
        self,
        label: str,
        body: Callable[[Call], T],
        async_op: bool,
        device: torch.device | None = None,
        sources: SourceCheck | None = None,
    ) -> T | Work[T]:
        """Runs a call that takes `async_op`. On an accelerator, that means on a side stream."""
        if not async_op or devices.is_capturing():  # which `run` refuses
            return self.run(label, body)
        if device is None:
            return self.submit(label, body)
        caller = self._take_turn()
        return self.job.stream_calls.add(
            lambda wrapped: self.job._run(self._state, label, wrapped, caller, False),
            *(body, device, sources),
        )

    def note_shared(self, error: MismatchError) -> None:
        """Records that every rank has raised this error, and so skips the same calls."""
        self._state.shared_error = weakref.ref(error)

    def refuse(self, label: str, error: Exception, async_op: bool = False) -> Work[Any]:
        """Joins a call only to make it raise on every rank: here at once, or from `wait`."""
        if error is self._state.shared_error():
            raise error
        outcome = self.launch(label, lambda call: call.gather(None, error=error), async_op)
        assert isinstance(outcome, Work)
        return outcome

    @contextmanager
    def refusing(self, label: str) -> Iterator[None]:
        """For checks before a call. If the block raises, the call raises on every rank."""
        try:
            yield
        except Exception as error:
            self.refuse(label, error)

    def step(self, label: str, step: Callable[[], T]) -> T:
        """Runs `step`, which may make calls of its own. If it raises on any rank, all raise."""
        with self.refusing(label):
            result = step()
        self.run(label, lambda call: call.gather(None))
        return result

    def leave(self, label: str, reason: AnyshardError) -> None:
        """Skips the next call without waiting.

        Ranks that do make it raise an error with `reason`.
        """
        self.job.skip_call(self._state, label, reason, self._caller())

    def barrier(self, within: str = "") -> None:
        """Waits for all the ranks, fails calls that some are still in, and puts them in step."""
        with suppress(AnyshardError):  # whatever is left of earlier calls, it is over now
            self._take_turn()
        caller = self._take_turn()
        if len(self.ranks) > 1 and not self.is_dry_run:
            self.job._barrier(self._state, within, caller)
        if not within:
            watchdog.catch_up()
            abort_state.flag.mark_reported()

    def release(self) -> None:
        """Frees what is kept for a group that will probably not be used again."""
        self.job._release(self._state)

    def close(self) -> None:
        """Forgets a named group that has had its last call."""
        self.job._forget(self._state)
