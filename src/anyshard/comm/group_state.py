"""What a rank keeps for each set of ranks that it makes calls with."""

from __future__ import annotations

import enum
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import xxhash

from anyshard.comm import votes
from anyshard.comm.connections import Connections, Kind
from anyshard.comm.history import History, JobHistory
from anyshard.comm.votes import Namer, Ranks
from anyshard.errors import AnyshardError
from anyshard.net.stores import JobStore


class Purpose(enum.Enum):
    """Whether a group carries calls or barriers.

    Barriers are numbered separately, so they still pair up after ranks disagree about their calls.
    """

    CALLS = "calls"
    BARRIERS = "barriers"


class Abortable(Protocol):
    """A transport that a failed call must be able to stop."""

    def wake(self) -> None:
        """Makes a wait inside it raise. Any thread may call it."""

    def abort(self) -> None:
        """Ends all transfers in flight, here and for the peers.

        The transport is unusable afterwards.
        """

    def close(self) -> None:
        """As `abort`, but lets the bytes that this rank has sent arrive."""


@dataclass
class JobState:
    """What all the groups of one job have in common."""

    rank: int
    connections: Connections | None  # None if there is no other rank to reach
    store: JobStore | None  # likewise
    backends: Mapping[str, str]
    name: Namer
    past: JobHistory
    histories: dict[int, History] = field(default_factory=lambda: defaultdict(History))
    spares: list[Any] = field(default_factory=list)  # staging memory that no move is using


@dataclass
class TrainingProgress:
    """What a group's ranks must have done equally often. A barrier that ends trouble resets it."""

    optimizer_steps: int = 0  # that changed shards of these ranks' units
    failed_forwards: int = 0
    restarts: int = 0  # of a step, by clearing gradients that were held back


class GroupState:
    """What this rank keeps for one group: its sorted `ranks`, call history and transports.

    Two ranks' calls pair up only if their groups have the same `ranks` and `name`.
    """

    def __init__(self, shared: JobState, ranks: Ranks, name: str, purpose: Purpose) -> None:
        self.shared, self.rank, self.ranks, self.name = shared, shared.rank, ranks, name
        self.index, self.rank_set = ranks.index(shared.rank), frozenset(ranks)
        self.key = xxhash.xxh3_64_intdigest(votes.encode([purpose.value, name, ranks]))
        self.steps = [  # of a vote: the distances, and the ranks to send to and to hear from
            (
                step,
                [ranks[(self.index + d) % len(ranks)] for d in step],
                [ranks[self.index - d] for d in step],
            )
            for step in votes.steps(len(ranks))
        ]
        self.purpose, self.is_for_barriers = purpose, purpose is Purpose.BARRIERS
        self.is_dry_run = shared.connections is None and len(ranks) > 1  # see `dry_run.py`
        self.progress = TrainingProgress()
        self.id, self.made_at = (self.rank_set, name), shared.past.failures
        self.history = shared.histories[self.key]
        self.is_independent = False  # its calls are the library's own, and run beside the program's
        self.cache: dict[Any, Any] = {}  # for the layers above
        self.transports: Abortable | None = None
        self.is_one_host: bool | None = None
        self.lock = threading.RLock()
        self.callers: set[threading.Thread] = set()  # that are in a call, or waiting to begin one

        # Of launches on an accelerator, by the numbers of their calls. See `watchdog.py`.
        self.last_vote = 0
        self.last_exposed = 0  # whose call returned before they were done
        self.failed_in = 0  # the last call whose failure ended the transports
        self.aborted: set[int] = set()
        self.shared_error: Callable[[], BaseException | None] = lambda: None  # a weak reference
        self.last_failure: AnyshardError | None = None  # that ended its transports
        self.is_broken = False  # whether they were aborted, and have yet to be replaced

    def tell_all(self, kind: Kind, number: int, payload: bytes) -> None:
        """Sends a frame to this rank's partners in votes, who pass it on to the whole group."""
        if (connections := self.shared.connections) is not None:
            voters = {peer for _, receivers, _ in self.steps for peer in receivers}
            for peer in voters | connections.peers() & self.rank_set:
                connections.send(peer, kind, self.key, number, payload)

    def retire_transports(self) -> None:
        transports, self.transports, self.is_one_host = self.transports, None, None
        if transports is not None:
            transports.abort()

    def release_transports(self) -> None:
        """Closes the transports of a group that is idle. Its next call makes new ones."""
        self.history.epoch += 1  # so that the others drop their ends too
        # A call of the library's own has seen all ranks' bytes arrive, and its peers may be gone.
        if self.transports is not None and not (self.is_independent or self.is_broken):
            self.transports.close()
            self.transports = None
        self.retire_transports()
