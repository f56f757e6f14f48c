"""`Closing`: how a graceful shutdown finds that nothing is left to do."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from anyshard.errors import PeerError, PeerTimeoutError
from anyshard.net.peer import Ending
from anyshard.rpc import wire
from anyshard.rpc.connection import Connection
from anyshard.rpc.worker import StateError
from anyshard.rpc.worker_table import WorkerTable

DEATH_GRACE = 3.0  # how long `shutdown` serves the survivors once a worker has gone


class _ClosingAgent(Protocol):
    key: int
    calls: int
    is_closed: bool
    members: WorkerTable

    def awaited(self) -> list[Connection]: ...
    def owes_replies(self) -> bool: ...
    def seconds(self, timeout: None) -> float: ...


class Closing:
    """One worker's side of a graceful shutdown."""

    def __init__(self, agent: _ClosingAgent) -> None:
        self.is_leaving = False  # so calls that are no part of a running one are refused
        self.progress = threading.Event()
        self._agent = agent
        self._idle: dict[int, list[int]] = defaultdict(list)  # each worker's Idle reports

    def on_idle(self, sender: Connection, note: wire.Idle) -> None:
        if len(self._idle[sender.key]) > len(self._idle[self._agent.key]) + 2:
            raise wire.MalformedError("it is rounds ahead in shutdown")
        self._idle[sender.key].append(note.calls)
        self.progress.set()

    def await_own(self, timeout: float) -> None:
        """Serves until this worker's calls are done, and those that it has taken."""
        self.is_leaving, agent, start = True, self._agent, time.monotonic()

        def busy() -> list[Connection]:
            """A future may never be done, but by `rpc_timeout` its caller has given up."""
            is_owing = time.monotonic() < start + agent.seconds(None) and agent.owes_replies()
            awaited = agent.awaited()
            if is_owing and not awaited:
                return [agent.members.connections[agent.key]]
            return awaited

        self._await(busy, None, start + timeout, timeout)

    def await_all(self, timeout: float) -> None:
        """Collective. Serves until all workers are in `shutdown`, and no call is under way.

        In each round every worker, once idle, reports how many calls it has made and served.
        Two rounds with the same counts show that nothing was in flight between them.
        """
        deadline, previous, everyone = time.monotonic() + timeout, None, self._agent.members.all()
        for round_ in itertools.count():
            self._await(self._agent.awaited, round_, deadline, timeout)
            note = wire.Idle(self._agent.calls)  # one count for all, or they would stop apart
            for each in everyone:
                each.tell(note)
            self._await(partial(self._silent, everyone, round_), round_, deadline, timeout)
            reports = [self._idle[each.key][round_] for each in everyone]
            if reports == previous:
                return
            previous = reports

    def _silent(self, workers: list[Connection], round_: int) -> list[Connection]:
        return [each for each in workers if len(self._idle[each.key]) <= round_]

    def _await(
        self,
        busy: Callable[[], list[Connection]],
        round_: int | None,
        deadline: float,
        timeout: float,
    ) -> None:
        """Waits until `busy()` is empty. Raises at `deadline`, or if a round has lost a worker."""
        give_up_at, pause = math.inf, 0.001
        while True:
            self.progress.clear()
            if self._agent.is_closed:
                raise StateError("another thread stopped RPC while shutdown was waiting")
            # First, since a worker's last report comes before it goes.
            gone = self._agent.members.departed.copy()
            if not (waiting := busy()):
                return
            lost = [
                each
                for each in gone
                if round_ is not None
                if len(self._idle[each.key]) <= round_ or each.peer.ending is not Ending.CLOSED
            ]
            if lost:
                give_up_at = min(give_up_at, time.monotonic() + DEATH_GRACE)
                if set(waiting) <= set(gone) or time.monotonic() > give_up_at:
                    reasons = "; ".join(str(each.lost()) for each in lost[:8])
                    raise PeerError(
                        f"shutdown could not wait for every worker: {reasons}",
                        [each.rank for each in lost],
                    )
            if time.monotonic() > deadline:
                raise PeerTimeoutError(
                    f"shutdown timed out after {timeout:g} s, waiting for "
                    + ", ".join(each.name for each in waiting[:8]),
                    [each.rank for each in waiting],
                )
            self.progress.wait(pause := min(2 * pause, 0.1))
