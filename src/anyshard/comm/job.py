"""`Job`: this process's way to the other processes of a job. It needs a store and no more."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from anyshard.comm.background import Work, Worker
from anyshard.comm.c10d import Accelerator, C10d, Gloo
from anyshard.comm.call import Call, Ranks
from anyshard.comm.connections import Connections, Kind
from anyshard.comm.shm import SharedMemory
from anyshard.comm.transport import Split, Transport
from anyshard.errors import InvalidValueError, PeerError, UnsupportedError, name_ranks
from anyshard.net.addresses import job_host
from anyshard.runtime import devices, settings

T = TypeVar("T")

PARTLY_WRITTEN = "The targets may be partly written"


@dataclass
class _Team:
    """The c10d transports of one set of ranks, which a failed move (a new epoch) retires."""

    epoch: int
    transports: dict[str, C10d | None]  # None where the ranks need, or can have, none


class Group:
    """Ranks that make calls together."""

    def __init__(self, job: Job, ranks: Ranks, channel: str) -> None:
        self.job, self.ranks, self.channel, self.rank = job, ranks, channel, job.rank
        self.index = ranks.index(job.rank)
        self.cache: dict[Any, Any] = job.plans.setdefault((ranks, channel), {})

    def on_channel(self, channel: str) -> Group:
        from anyshard.comm.world import current_job

        return current_job(channel).group(self.ranks)

    def _bound(self, body: Callable[[Call], T]) -> Callable[[Call], T]:
        def run(call: Call) -> T:
            call.group = self
            return body(call)

        return run

    def run(self, label: str, body: Callable[[Call], T]) -> T:
        return self.job.run(self.ranks, label, self._bound(body))

    def submit(
        self, label: str, body: Callable[[Call], T], device: torch.device | None = None
    ) -> Work[T]:
        return self.job.submit(self.ranks, label, self._bound(body), device)

    def launch(
        self,
        label: str,
        body: Callable[[Call], T],
        async_op: bool,
        device: torch.device | None = None,
    ) -> T | Work[T]:
        return self.submit(label, body, device) if async_op else self.run(label, body)

    def refuse(self, label: str, error: Exception, async_op: bool = False) -> Work[Any]:
        return self.job.refuse(self.ranks, label, error, async_op)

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

    def leave(self, label: str, reason: str) -> None:
        self.job.leave(self.ranks, label, reason)


class Job:
    """Runs collective calls, one at a time and in the order in which they were made.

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
        store: dist.Store | None,
        rank: int,
        size: int,
        backends: Mapping[str, str] | None = None,
        host: str | None = None,
        name: Callable[[Iterable[int]], str] = name_ranks,
    ) -> None:
        self.rank, self.size = rank, size
        self.everyone = tuple(range(size))
        self.plans: dict[Any, Any] = {}  # what the layers above keep for this job
        self.stamps: dict[Ranks, int] = {}  # the clock of each set of ranks' last `run`
        self._board: dist.Store | None = None
        self._store: Any = store
        self._backends = dict(backends or {})
        self._links: Connections | None = None
        if store is not None and size > 1:
            self._links = Connections(self._clone(), rank, host or job_host(), name)
        self._shared = None if self._links is None else SharedMemory(self._links)
        self._buffers: dict[int, torch.Tensor] = {}
        self._teams: dict[Ranks, _Team] = {}
        self._epoch = 0
        self._is_closed = False
        self._lock = threading.RLock()
        self._worker = Worker(self.interrupt)

    def group(self, ranks: Ranks) -> Group:
        """The group of `ranks`, which are sorted and include this rank."""
        return Group(self, ranks, "")

    def _clone(self) -> dist.Store:
        """A store's connection serves one request at a time, so each use gets its own."""
        clone: dist.Store = self._store.clone()
        return clone

    def run(self, ranks: Ranks, label: str, body: Callable[[Call], T]) -> T:
        """Runs `body` as a call among `ranks`, which are sorted and include this rank."""
        if len(ranks) > 1:
            self._worker.drain()
        return self._run(ranks, label, body, self.stamps)

    def submit(
        self,
        ranks: Ranks,
        label: str,
        body: Callable[[Call], T],
        device: torch.device | None = None,
    ) -> Work[T]:
        """As `run`, in the background: on a side stream of `device`, if that is an accelerator."""
        stream = devices.side_stream(device)

        def job() -> T:
            with stream():
                return self._run(ranks, label, body, {})

        return self._worker.submit(job)

    def launch(
        self,
        ranks: Ranks,
        label: str,
        body: Callable[[Call], T],
        async_op: bool,
        device: torch.device | None = None,
    ) -> T | Work[T]:
        return self.submit(ranks, label, body, device) if async_op else self.run(ranks, label, body)

    def refuse(
        self, ranks: Ranks, label: str, error: Exception, async_op: bool = False
    ) -> Work[Any]:
        """Joins a call only to make it raise on every rank: here at once, or from `wait`."""
        outcome = self.launch(ranks, label, lambda call: call.gather(None, error=error), async_op)
        assert isinstance(outcome, Work)
        return outcome

    def leave(self, ranks: Ranks, label: str, reason: str) -> None:
        """Passes over the next call without waiting. Ranks that make it raise, with `reason`."""
        if self._links is not None and len(ranks) > 1 and not self._is_closed:
            with self._lock:
                self._links.begin(ranks, label, 0)
                self._links.abandon(PeerError(reason))

    def check(self, ranks: Ranks) -> None:
        if ranks[-1] >= self.size:
            strangers = name_ranks(rank for rank in ranks if rank >= self.size)
            raise InvalidValueError(
                f"the job has {self.size} rank(s), so it has no {strangers}. "
                "Start it with torchrun and call init_device_mesh first, or use a smaller mesh"
            )

    def _run(
        self, ranks: Ranks, label: str, body: Callable[[Call], T], stamps: dict[Ranks, int]
    ) -> T:
        if ranks == (self.rank,):
            return body(Call(None, self.rank, ranks, label))
        self.check(ranks)
        if (links := self._links) is None:
            raise UnsupportedError(f"{label} needs other ranks, and the fake backend has none")
        with self._lock:
            if self._is_closed:
                raise PeerError(f"the connections for {label} have been closed")
            links.begin(ranks, label, settings.timeout())
            now = max(stamps.values(), default=0) + 1
            call = Call(links, self.rank, ranks, label, self._epoch, now)
            try:
                return body(call)
            except BaseException as error:
                links.abandon(error)
                raise
            finally:
                self._epoch = max(self._epoch, call.epoch)
                if call.clock is not None:
                    stamps[ranks] = call.clock

    def board(self) -> dist.Store | None:
        """A store for notes between ranks, which a restart of the job finds empty."""
        if self._board is None and self._links is not None:
            self._board = dist.PrefixStore(f"board/{self._links.start}", self._clone())
        return self._board

    def meeting_place(self, call: Call) -> tuple[Connections, dist.Store]:
        """For connecting a c10d group: the links to watch, and a store new to all. Collective."""
        assert self._links is not None
        nonce = call.gather(secrets.token_hex(8) if call.rank == call.ranks[0] else None)[0].value
        return self._links, dist.PrefixStore(nonce, self._clone())

    def accelerator(self, call: Call, device: torch.device) -> C10d | None:
        """The transport between the ranks' accelerators, if they can have one. Collective."""
        if self._links is None or len(call.ranks) == 1:
            return None
        transports = self._team(call).transports
        if "device" not in transports:
            backend = self._backends.get(device.type)
            with self._guard(call):
                answers = call.gather([backend, backend and devices.identity(device)])
            # Two ranks of one NCCL communicator cannot share a GPU.
            usable = len(answers) == len(call.ranks) and all(a.value[0] == backend for a in answers)
            transports["device"] = None
            if backend and usable:
                with self._guard(call):
                    place = self.meeting_place(call)
                    transports["device"] = Accelerator(*place, call.ranks, backend, device)
        return transports["device"]

    @contextmanager
    def transport(
        self, call: Call, partners: Collection[int], accelerator: C10d | None = None
    ) -> Iterator[Transport | None]:
        """The way to exchange data with `partners`. Every rank of the call enters, after a gather.

        A rank that is alone gets None.
        """
        if (links := self._links) is None or len(call.ranks) == 1:
            yield None
            return
        with self._guard(call):
            near: set[int] = set()
            if (far := accelerator) is None:
                far = self._gloo(call)
                if not call.is_direct:
                    links.exchange(partners, Kind.MEET)
                near = set(filter(self.is_local, partners))
            # c10d cannot be woken, so wait here for a peer that has not come this far.
            links.exchange([peer for peer in partners if peer not in near], Kind.MEET)
            assert self._shared is not None
            try:
                if far is None or len(near) == len(partners):
                    yield self._shared
                else:
                    yield Split(near, self._shared, far) if near else far
            except PeerError as error:
                error.args = (f"{error}. {PARTLY_WRITTEN}",)
                raise

    def is_local(self, peer: int) -> bool:
        """Whether `peer`, with which this rank has exchanged something, shares memory with it."""
        return self._links is not None and self._links.is_local(peer)

    def is_one_host(self, call: Call) -> bool:
        """Whether the ranks need no Gloo, as all can share memory. Collective, after a gather."""
        with self._guard(call):
            return self._gloo(call) is None

    def _gloo(self, call: Call) -> C10d | None:
        transports = self._team(call).transports
        if "host" not in transports:
            others = [rank for rank in call.ranks if rank != self.rank]
            is_local = call.is_direct and all(map(self.is_local, others))
            if all(answer.value for answer in call.gather(is_local)):
                transports["host"] = None
            else:
                transports["host"] = Gloo(*self.meeting_place(call), call.ranks, self._buffers)
        return transports["host"]

    def _team(self, call: Call) -> _Team:
        team = self._teams.get(call.ranks)
        if team is None or team.epoch != call.epoch:
            team = self._teams[call.ranks] = _Team(call.epoch, {})
        return team

    @contextmanager
    def _guard(self, call: Call) -> Iterator[None]:
        """After a failure, wakes the peers and makes everyone start afresh next time."""
        try:
            yield
        except BaseException:
            self._epoch = call.epoch + 1
            if self._shared is not None:
                self._shared.forget()
            self._buffers.clear()  # Gloo may still write to them
            for transport in self._teams.pop(call.ranks, _Team(0, {})).transports.values():
                if transport is not None:
                    transport.abort()
            raise

    def interrupt(self, reason: str) -> None:
        """Makes every call that waits, now or later, raise. Any thread may call it."""
        if self._links is not None:
            self._links.interrupt(reason)
        for transport in self._transports():
            if isinstance(transport, Gloo):  # the others poll the links
                transport.abort()

    def _transports(self) -> list[C10d]:
        teams = list(self._teams.values())
        return [each for team in teams for each in list(team.transports.values()) if each]

    def close(self) -> None:
        self._worker.close()
        with self._lock:
            for transport in self._transports():
                transport.abort()
            self._teams.clear()
            self._buffers.clear()
            self._shared = None
            if self._links is not None:
                self._links.close()
            self._is_closed = True
