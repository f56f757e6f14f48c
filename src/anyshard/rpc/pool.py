"""The threads that run calls.

A call that is made while serving another is one level deeper, and each level has threads of its
own. A call waits only for deeper ones, so calls that call back can't starve each other.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue

LEVELS = 1024  # levels wrap round after this: a chain of asynchronous calls may never end
MAX_WAITERS = 1024

Task = Callable[[], object]
Key = tuple[str, int]  # a kind of task, and its level


class _PoolThreadState(threading.local):
    pool: Pool | None = None
    key: Key = ("", -1)


_here = _PoolThreadState()


def next_level() -> int:
    """The level of a call that this thread makes."""
    return (_here.key[1] + 1) % LEVELS


def is_serving() -> bool:
    return _here.pool is not None


@contextmanager
def freeing_place() -> Iterator[None]:
    """Frees this thread's place in its level during a wait, which may be for a task there."""
    pool, key = _here.pool, _here.key
    if pool is None or not pool._give_way(key):
        yield
        return
    try:
        yield
    finally:
        with pool._lock:
            pool._waiters -= 1
            pool._groups.setdefault(key, _CallerQueue()).running += 1


@dataclass
class _CallerQueue:
    running: int = 0
    waiting: deque[Task] = field(default_factory=deque)


class Pool:
    """Runs up to `width` tasks of each key at a time, starting them in order."""

    def __init__(self, width: int) -> None:
        self.unfinished = 0
        self._width, self._waiters, self._is_closed = width, 0, False
        self._lock = threading.Lock()
        self._groups: dict[Key, _CallerQueue] = {}
        self._idle: list[SimpleQueue[tuple[Key, Task] | None]] = []
        self._threads: set[threading.Thread] = set()

    def submit(self, key: Key, task: Task) -> None:
        with self._lock:
            if self._is_closed:
                return
            self.unfinished += 1
            if (group := self._groups.get(key)) is None:
                group = self._groups[key] = _CallerQueue()
            group.waiting.append(task)
            self._dispatch(key, group)

    def close(self, grace: float) -> None:
        """Drops the tasks that haven't started, and waits a little for those that have."""
        with self._lock:
            self._is_closed = True
            dropped = [group.waiting.copy() for group in self._groups.values()]
            for group in self._groups.values():
                group.waiting.clear()
            for mailbox in self._idle:
                mailbox.put(None)
            threads = self._threads - {threading.current_thread()}
        del dropped  # outside the lock, as it may run users' finalizers
        deadline = time.monotonic() + grace
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _give_way(self, key: Key) -> bool:
        with self._lock:
            if self._waiters >= MAX_WAITERS:
                return False
            self._waiters += 1
            self._groups[key].running -= 1
            self._dispatch(key, self._groups[key])
            return True

    def _dispatch(self, key: Key, group: _CallerQueue) -> None:
        if group.waiting and group.running < self._width:
            if self._idle:
                mailbox = self._idle.pop()
            else:
                mailbox = SimpleQueue()
                thread = threading.Thread(None, self._work, "anyshard-rpc", (mailbox,), daemon=True)
                thread.start()
                self._threads.add(thread)
            group.running += 1
            mailbox.put((key, group.waiting.popleft()))

    def _work(self, mailbox: SimpleQueue[tuple[Key, Task] | None]) -> None:
        _here.pool = self
        while (job := mailbox.get()) is not None:
            key = _here.key = job[0]
            try:
                job[1]()
            except BaseException:
                logging.getLogger("anyshard.rpc").exception("an RPC task failed")
            del job
            with self._lock:
                self.unfinished -= 1
                group = self._groups[key]
                group.running -= 1
                if self._is_closed or (len(self._idle) > self._width and not group.waiting):
                    self._threads.discard(threading.current_thread())
                    return
                self._idle.append(mailbox)
                self._dispatch(key, group)
