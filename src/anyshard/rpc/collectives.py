"""`all_gather` and `barrier`. The workers meet at the one whose name comes first."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from operator import xor
from typing import Any

import xxhash

from anyshard.errors import InvalidValueError, MismatchError, PeerError, PeerTimeoutError, first_few
from anyshard.rpc import contexts, worker
from anyshard.rpc.connection import Connection
from anyshard.rpc.exposure import expose, name_of
from anyshard.rpc.functions import async_execution
from anyshard.rpc.futures import Future
from anyshard.rpc.worker import StateError

MAX_ROUNDS = 4096  # that some have come to and others not, at one worker
_GRACE = 2.0  # seconds for word of who is missing to arrive


def all_gather(
    obj: Any, worker_names: Iterable[Any] | None = None, timeout: float = -1.0
) -> dict[str, Any]:
    """Collective among `worker_names`, by default all. Returns each one's `obj`, by its name."""
    agent = worker.running()
    seconds = agent.seconds(timeout)
    if isinstance(worker_names, str):
        raise InvalidValueError(f"worker_names must be a list of names: got {worker_names!r}")
    found = agent.members.all() if worker_names is None else set(map(agent.find, worker_names))
    keys = sorted(each.key for each in found)
    if agent.key not in keys:
        raise InvalidValueError(f"worker_names must include this worker, {agent.name}")
    leader, turn = min(found, key=lambda each: each.name), agent.gatherings.next_turn(keys)
    past = agent.gatherings.count_pairs(agent.key, keys) if agent.members.is_dynamic else 0
    try:
        with contexts.entered(None):
            args = keys, turn, agent.key, (obj, past), seconds
            gathered: dict[str, Any] = agent.call(leader, _COME, args, {}, seconds + _GRACE)
    except _OutOfStepError:
        agent.gatherings.forget_pairs(keys)
        raise
    return gathered


def barrier(worker_names: Iterable[Any] | None = None, timeout: float = -1.0) -> None:
    """Collective among `worker_names`, by default all. Returns when all of them have called it."""
    all_gather(None, worker_names, timeout)


class _OutOfStepError(MismatchError):
    pass


class _GatherRound:
    def __init__(self, keys: list[int]) -> None:
        self.keys, self.values = keys, dict[int, Any]()
        self.future: Future[dict[str, Any]] = Future()
        self.timer: threading.Timer | None = None

    def end(self, outcome: Any) -> None:
        """Ends the round.

        A failed one is kept, so that a late worker fails too and stays in step.
        """
        if self.timer is not None:
            self.timer.cancel()
        with suppress(StateError):
            is_error = isinstance(outcome, Exception)
            (self.future.set_exception if is_error else self.future.set_result)(outcome)


class Gatherings:
    """The `all_gather` rounds that this worker leads, and its call count with each worker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turns: Counter[frozenset[int]] = Counter()  # this worker's calls, for each set
        self._pairs: Counter[int] = Counter()  # and those that have included each other worker
        self._rounds: dict[tuple[str, int], _GatherRound] = {}

    def next_turn(self, keys: list[int]) -> int:
        with self._lock:
            self._turns[among := frozenset(keys)] += 1
            return self._turns[among]

    def count_pairs(self, own: int, keys: list[int]) -> int:
        """The XOR of all the workers' results is 0 if each two agree on their calls so far.

        They may not, when one has called before a worker came or went, and the other after.
        """
        with self._lock:
            self._pairs.update(keys)
            pairs = [(*sorted((own, key)), self._pairs[key]) for key in keys if key != own]
        return reduce(xor, (xxhash.xxh3_64_intdigest(str(each).encode()) >> 1 for each in pairs), 0)

    def forget_pairs(self, keys: list[int]) -> None:
        with self._lock:
            for key in keys:
                del self._pairs[key]

    def come(self, keys: list[int], turn: int, key: int, value: Any, seconds: float) -> Any:
        members, name = worker.running().members, (_name(keys), turn)
        with self._lock:
            if is_first := name not in self._rounds:
                self._make_room()
                self._rounds[name] = _GatherRound(keys)
            this = self._rounds[name]
            this.values[key] = (None, 0) if this.future.done() else value
            if is_last := len(this.values) == len(keys):
                del self._rounds[name]
            elif is_first and seconds != math.inf:
                this.timer = threading.Timer(seconds, _time_out, (this, members, seconds))
                this.timer.name, this.timer.daemon = "anyshard-rpc-gather", True
                this.timer.start()
        for each in map(members.with_key, keys if is_first else ()):
            if each.has_ended:
                this.end(each.lost())
        if is_last and reduce(xor, (past for _, past in this.values.values())):
            text = "a worker came or went between two workers' calls of all_gather or barrier"
            this.end(_OutOfStepError(f"{text}, so this is not the same call on all of them"))
        elif is_last:
            this.end({members.with_key(each).name: this.values[each][0] for each in keys})
        return this.future

    def _make_room(self) -> None:
        if len(self._rounds) >= MAX_ROUNDS:
            failed = next((k for k, each in self._rounds.items() if each.future.done()), None)
            if failed is None:
                raise PeerError(f"{MAX_ROUNDS:,} calls of all_gather are waiting at one worker")
            del self._rounds[failed]

    def forget(self, gone: Connection) -> None:
        with self._lock:
            del self._pairs[gone.key]
            self._turns = Counter({k: n for k, n in self._turns.items() if gone.key not in k})
            lacking = [r for r in self._rounds.values() if gone.key in set(r.keys) - set(r.values)]
        for each in lacking:
            each.end(gone.lost())


def _name(keys: list[int]) -> str:
    return xxhash.xxh3_128_hexdigest(str(keys).encode())


def _time_out(this: _GatherRound, members: Any, seconds: float) -> None:
    missing = [members.with_key(key) for key in this.keys if key not in this.values]
    names = first_few([worker.name for worker in missing], 8)
    text = f"all_gather or barrier timed out after {seconds:g} s, waiting for {names}"
    this.end(PeerTimeoutError(text, [each.rank for each in missing]))


@expose
@async_execution
def _come(keys: list[int], turn: int, key: int, value: Any, seconds: float) -> Any:
    return worker.running().gatherings.come(keys, turn, key, value, seconds)


_COME = name_of(_come)
