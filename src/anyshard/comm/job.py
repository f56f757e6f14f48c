"""`Job`: this process's way to the others of a job. `Group`: some of them, to make calls with."""

from __future__ import annotations

import copy
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from anyshard import settings
from anyshard.comm import damage, flights, threads
from anyshard.comm.background import Work, Worker
from anyshard.comm.blame import BARRIER
from anyshard.comm.call import Call, Caller
from anyshard.comm.connections import Connections
from anyshard.comm.history import JobHistory
from anyshard.comm.launched import Launched, Watch
from anyshard.comm.mail import Mail
from anyshard.comm.members import Members, Shared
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
from anyshard.runtime import interrupts

T = TypeVar("T")


class Job:
    """Needs a store and no more.

    Args:
        store: shared by the job's processes, under a prefix that nothing else uses. With None,
            only calls that involve no other rank work.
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
        connections = None
        if store is not None and size > 1:
            # A store's connection serves one request at a time, so each use gets a clone.
            connections = Connections(store.clone(), rank, host or addresses.job_host())
            interrupts.watch()
        past = JobHistory(interrupts.count())
        self.shared = Shared(rank, connections, store, dict(backends or {}), name, past)
        self._members: dict[tuple[Ranks, str, str], Members] = {}
        self._workers: dict[Members | None, Worker] = {None: Worker(self.interrupt)}
        self.launched = Launched()
        # A group that is making calls with no votes, and what brings those to an end.
        self.series: tuple[Members, Callable[[], None]] | None = None
        self._notes: dist.Store | None = None
        self._clock = 0
        self._is_closed = False

    def group(self, ranks: Ranks, name: str = "", is_own: bool = False) -> Group:
        """The group of `ranks`, which are sorted and include this rank.

        Groups with different names have separate calls. Those, and any that the caller says
        `is_own`, may be used by one thread while other threads use others.
        """
        return Group(self, self._members_of(ranks, name), is_own or bool(name))

    def _members_of(self, ranks: Ranks, name: str, purpose: str = "calls") -> Members:
        if (members := self._members.get(key := (ranks, name, purpose))) is None:
            self.check(ranks)
            members = self._members.setdefault(key, Members(self.shared, ranks, name, purpose))
        return members

    def check(self, ranks: Ranks) -> None:
        if ranks[-1] >= self.size:
            strangers = name_ranks(rank for rank in ranks if rank >= self.size)
            raise InvalidValueError(
                f"the job has {self.size} rank(s), so it has no {strangers}. "
                "Start it with torchrun and call init_device_mesh first, or use a smaller mesh"
            )

    def notes(self) -> dist.Store | None:
        """A store for notes between ranks, which a restart of the job finds empty."""
        if self._notes is None and (connections := self.shared.connections) is not None:
            self._notes = dist.PrefixStore(f"notes/{connections.start}", self.shared.store.clone())
        return self._notes

    def _worker(self, members: Members, caller: Caller) -> Worker:
        """The main thread's calls keep one order. So do those on a group that is a thread's own."""
        key = members if caller.kind and caller.has_own_group else None
        return self._workers.get(key) or self._workers.setdefault(key, Worker(self.interrupt))

    def _run(
        self,
        members: Members,
        label: str,
        body: Callable[[Call], T],
        caller: Caller,
        is_foreground: bool,
        timeout: float | None = None,
    ) -> T:
        if len(members.ranks) == 1:
            _raise_damage(members, label)
            return body(Call(members, label, caller, None))
        if (connections := self.shared.connections) is None:
            raise UnsupportedError(f"{label} needs other ranks, and the fake backend has none")
        timeout = settings.timeout() if timeout is None else timeout
        was_held = False
        try:
            members.callers.add(caller.thread)
            with members.lock:
                was_held = interrupts.hold(True)
                if self._is_closed:
                    raise PeerError(f"the connections for {label} have been closed")
                self._begin(members, label, caller, connections)
                mail = Mail(members, connections, label, timeout, not caller.kind)
                call = Call(members, label, caller, mail, self._clock + 1 if is_foreground else 0)
                try:
                    _raise_damage(members, label)
                    if connections.mappings.freed:
                        connections.withdraw_freed()
                    result = body(call)
                except BaseException as error:
                    self._fail(call, caller, clearer := explained(error))
                    if clearer is error:
                        raise
                    raise clearer from error
                finally:
                    if is_foreground and call.has_met and not (members.name and call.has_threads):
                        self._clock = self.stamps[members.ranks] = call.clock
                members.history.succeed()
                return result
        except BaseException:  # a signal's handler can raise around `_fail`; barriers must know
            self.shared.past.note_failure(None, False, False)
            raise
        finally:
            members.callers.discard(caller.thread)
            interrupts.hold(was_held)

    def _begin(
        self, members: Members, label: str, caller: Caller, connections: Connections
    ) -> None:
        history, epoch = members.history, members.history.epoch
        if label.endswith(BARRIER):
            history.catch_up(connections.last_ending(members.key))
        else:
            count = None if (is_apart := _is_apart(members, caller)) else interrupts.count()
            history.take_on(self.shared.past.standing(members.id, members.made_at, is_apart, count))
        history.begin()
        if connections.aborted:
            flights.listen(members)
        if members.is_broken:
            history.epoch, members.is_broken = history.epoch + 1, False
        if history.epoch != epoch:
            members.retire_transports()

    def _fail(self, call: Call, caller: Caller, error: BaseException) -> None:
        members, mail = call.group, call.mail
        report = mail.report
        is_crossed = report is not None and bool(report.crossed)
        is_contained = is_crossed or _is_apart(members, caller) or call.label.endswith(BARRIER)
        # What the ranks work out from a vote, all of them raise. After any other error, some may
        # be waiting in c10d, and only the end of its connections wakes them.
        is_shared = isinstance(error, AnyshardError) and not isinstance(error, PeerError | OSError)
        is_refusal = is_shared or (isinstance(error, CheckpointError) and error is call.verdict)
        self.shared.past.note_failure(
            None if is_contained else members.id,
            report is not None or not is_refusal,
            bool(report and report.dead),
        )
        with suppress(AnyshardError):  # such as a lack of descriptors, which `error` is about
            mail.abandon(error)
        if call.is_moving or not (is_shared or error is call.verdict):
            members.history.epoch += 1
            members.failed_in = mail.number
            members.last_failure = _without_traceback(error, call)
            members.retire_transports()
            mail.connections.mappings.send_again(members.rank_set)
        # Last, so that the call counts as cut off if a signal's handler raises above.
        members.history.fail("" if call.has_met or is_crossed else call.label)

    def _barrier(self, members: Members, label: str, caller: Caller) -> None:
        own, past = self._members_of(members.ranks, members.name, BARRIER), self.shared.past
        timeout = settings.timeout()
        halfway, mail = time.monotonic() + timeout / 2, None

        def body(call: Call) -> None:
            nonlocal mail
            mail, count = call.mail, interrupts.count()
            answers = call.gather(past.barrier_vote(members.id, count), tuple[int, bool])
            past.note_barrier(members.id, [vote for vote, _ in answers], count)

        while True:
            try:
                with members.lock:
                    return self._run(own, label, body, caller, True, timeout)
            except PeerError:
                # A rank that has left this barrier may yet come to its next one.
                is_hopeless = (
                    not (mail and mail.report) or mail.report.dead or mail.connections.stop
                )
                if is_hopeless or time.monotonic() > halfway:
                    raise

    def interrupt(self, reason: str) -> None:
        """Makes every call that waits, now or later, raise. Any thread may call it."""
        if self.shared.connections is not None:
            self.shared.connections.interrupt(reason)
        for members in list(self._members.values()):
            if (transports := members.transports) is not None:
                transports.wake()

    def _release(self, members: Members) -> None:
        """Frees a group's threads, c10d groups and plans. It can still be used."""
        if (worker := self._workers.pop(members, None)) is not None:
            worker.close()
        with members.lock:
            members.history.epoch += 1  # so that the others drop their ends too
            members.retire_transports()
            members.cache.clear()

    def _forget(self, members: Members) -> None:
        self._release(members)
        self._members.pop((members.ranks, members.name, "calls"), None)
        self._members.pop((members.ranks, members.name, BARRIER), None)
        self.shared.past.forget(members.id)
        self.shared.histories.pop(members.key, None)
        if (connections := self.shared.connections) is not None:
            connections.mailboxes.pop(members.key, None)
            for peer in connections.peers():
                connections.waiting.pop((peer, members.key), None)

    def drop_communicators(self) -> None:
        """Ends the c10d groups of the program's calls, once those are done."""
        for members in list(self._members.values()):
            if members.transports is not None and not members.is_apart:
                self._workers[None].drain()
                self._release(members)
                flights.close(members)

    def close(self) -> None:
        """Waits for the calls that are running."""
        for worker in list(self._workers.values()):
            worker.close()
        self._is_closed = True
        for members in list(self._members.values()):
            with members.lock:
                members.retire_transports()
            flights.close(members)
        self.shared.spares.clear()
        if self.shared.connections is not None:
            self.shared.connections.close()


def _without_traceback(error: BaseException, call: Call) -> AnyshardError:
    if isinstance(error, AnyshardError):
        return copy.copy(error)
    return PeerError(f"rank {call.rank} failed during {call.label}: {error!r}", [call.rank])


def _raise_damage(members: Members, label: str) -> None:
    if not (members.is_apart or label.endswith(BARRIER)) and (error := damage.take_news()):
        raise error


def _is_apart(members: Members, caller: Caller) -> bool:
    """Whether a call runs beside the main program's, and keeps no order with those."""
    return members.is_apart or bool(caller.kind and caller.has_own_group)


class Group:
    """Ranks that make collective calls together: one at a time, and in one order on all."""

    def __init__(self, job: Job, members: Members, is_own: bool) -> None:
        self.job, self._members, self._is_own = job, members, is_own
        self.rank, self.ranks, self.index = members.rank, members.ranks, members.index
        self.name, self.cache = members.name, members.cache

    def named(self, name: str) -> Group:
        """The same ranks, for calls that the library makes beside the program's."""
        group = self.job.group(self.ranks, name)
        group._members.is_apart = True
        return group

    @property
    def epoch(self) -> int:
        """Goes up when a failure has ended the group's transports."""
        return self._members.history.epoch

    def _caller(self) -> Caller:
        thread = threading.current_thread()
        return Caller(thread, threads.own_kind(thread), self._is_own)

    def _take_turn(self, drains: bool = True) -> Caller:
        """Sees to it that a call comes after those that this thread has started before."""
        caller = self._caller()
        if (series := self.job.series) is not None:
            members, end = series
            ours = self._members
            is_in_order = not (ours.name or _is_apart(ours, caller))
            if members is ours or (is_in_order and members.rank_set <= ours.rank_set):
                end()
        if drains and len(self.ranks) > 1:
            self.job._worker(self._members, caller).drain()
        return caller

    def before_next_call(self, callback: Callable[[], None] | None) -> None:
        """Has `callback` run before each call that includes these ranks, until None is passed."""
        self.job.series = callback and (self._members, callback)

    def run(self, label: str, body: Callable[[Call], T]) -> T:
        """Runs `body` as a call, after those that this thread has started in the background."""
        caller = self._take_turn()
        if not _is_apart(self._members, caller):
            self.job.launched.join()
        return self.job._run(self._members, label, body, caller, True)

    def note_escape(self) -> None:
        self._members.note_escape()

    def alone(self, label: str) -> Call:
        """For a group of one: a call that can be used again and again."""
        assert len(self.ranks) == 1
        return Call(self._members, label, self._caller(), None)

    def submit(self, label: str, body: Callable[[Call], T]) -> Work[T]:
        """As `run`, on a background thread. It must launch nothing on an accelerator."""
        caller = self._take_turn(drains=False)
        return self.job._worker(self._members, caller).submit(
            lambda: self.job._run(self._members, label, body, caller, False)
        )

    def launch(
        self,
        label: str,
        body: Callable[[Call], T],
        async_op: bool,
        device: torch.device | None = None,
        sources: Watch | None = None,
    ) -> T | Work[T]:
        """Runs a call that takes `async_op`. On an accelerator, that means on a side stream."""
        if not async_op:
            return self.run(label, body)
        if device is None:
            return self.submit(label, body)
        caller = self._take_turn()
        return self.job.launched.add(
            lambda wrapped: self.job._run(self._members, label, wrapped, caller, False),
            *(body, device, sources),
        )

    def note_shared(self, error: MismatchError) -> None:
        """Every rank has raised it, so none will come to a call that it keeps this one from."""
        self._members.shared_error = weakref.ref(error)

    def refuse(self, label: str, error: Exception, async_op: bool = False) -> Work[Any]:
        """Joins a call only to make it raise on every rank: here at once, or from `wait`."""
        if error is self._members.shared_error():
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
        """Passes over the next call without waiting. Ranks that make it raise, with `reason`."""

        def body(call: Call) -> None:
            call.is_moving = True  # others may be in a transport, if the call has no vote
            raise reason

        with suppress(AnyshardError):
            self.job._run(self._members, label, body, self._caller(), False)

    def barrier(self, within: str = "") -> None:
        """Waits for all the ranks, fails calls that some are still in, and puts them in step."""
        with suppress(AnyshardError):  # whatever is left of earlier calls, it is over now
            self._take_turn()
        caller = self._take_turn()
        if len(self.ranks) > 1:
            label = f"the start of {within}, which is a {BARRIER}" if within else BARRIER
            self.job._barrier(self._members, label, caller)
        if not within:
            flights.catch_up()
            damage.acknowledge()

    def release(self) -> None:
        """Frees what is kept for a group that will probably not be used again."""
        self.job._release(self._members)

    def close(self) -> None:
        """Forgets a named group that has had its last call."""
        self.job._forget(self._members)
