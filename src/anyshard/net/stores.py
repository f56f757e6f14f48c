"""`JobStore`: the job's c10d store, through a few connections, with a deadline on each request.

The store's process has a socket for each connection of each rank, so they must be few. But one
connection serves one request at a time, and making a c10d group blocks in `get`. So a rank has one
connection for requests that are answered at once, and one for the groups that its main thread
makes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

import torch.distributed as dist

from anyshard import settings
from anyshard.errors import PeerError
from anyshard.runtime.threads import in_thread

T = TypeVar("T")

LOST = "the job's store, which is usually on rank 0, was lost"


class JobStore:
    """A rank's connections to `store`. Every method raises `PeerError` if that is lost."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._overdue: futures.Future[Any] | None = None  # a request that is still unanswered
        self._for_groups: dist.Store | None = None
        self.quick = self.ask(store.clone)  # never `get` a key here that may not be there yet

    def ask(self, request: Callable[[], T]) -> T:
        """The result of a request, within `ANYSHARD_TIMEOUT`."""
        if self._overdue is not None and not self._overdue.done():
            raise PeerError(LOST)
        answer = in_time(request, seconds := settings.timeout())
        if not answer.done():
            self._overdue = answer
            raise PeerError(f"{LOST}: it did not answer within {seconds:g} s")
        try:
            return answer.result()
        except dist.DistNetworkError as error:
            raise PeerError(LOST) from error

    def for_group(self, prefix: str, is_main_thread: bool) -> dist.Store:
        """A part of the store for a new c10d group.

        Other threads get connections of their own, since ranks may run them in different orders.
        """
        self.ask(lambda: self.quick.check([prefix]))  # a new connection would retry for minutes
        if not is_main_thread:
            return dist.PrefixStore(prefix, self.ask(self._store.clone))
        if self._for_groups is None:
            self._for_groups = self.ask(self._store.clone)
        return dist.PrefixStore(prefix, self._for_groups)

    def note_failure(self) -> None:
        """Gives later groups a new connection, since a failed one may still be waiting in `get`."""
        self._for_groups = None


def in_time(request: Callable[[], T], seconds: float) -> futures.Future[T]:
    """Waits for a request to a store, for `seconds` but at least 3. It may not be done by then.

    It runs on a thread, since c10d would wait for good if the server is frozen.
    """
    answer = in_thread(request, "store")
    futures.wait([answer], min(max(seconds, 3), threading.TIMEOUT_MAX))
    return answer


def host_of(store: Any) -> str | None:
    """The name by which this process reaches the store's host, if it has one."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None
