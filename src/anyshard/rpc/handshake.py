"""How the workers of a fixed group introduce themselves in `init_rpc`.

Each joins rank 0, which checks their names and device maps and sends everyone the roster. Then each
connects to the ranks below it, and to itself.
"""

from __future__ import annotations

import logging
import queue
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from anyshard.errors import (
    AnyshardError,
    MismatchError,
    PeerError,
    PeerTimeoutError,
    list_problems,
    name_ranks,
)
from anyshard.net import sockets
from anyshard.net.rendezvous import Rendezvous
from anyshard.net.secure_channel import AuthenticationError, Channel, Peer
from anyshard.rpc.options import Options
from anyshard.rpc.worker import WorkerSetup

REFUSAL_GRACE = 15.0  # how long rank 0 waits on, if all who came so far had another secret
GROWING = "For workers to join later, give them all Options(dynamic=True) and no world_size"


class _Join(msgspec.Struct, tag=True):
    job: str  # tells this start of RPC from an earlier one at the same rendezvous
    member: WorkerSetup


class _Roster(msgspec.Struct, tag=True):
    members: list[WorkerSetup]
    problems: list[str]
    missing: list[int] = []


class _Hello(msgspec.Struct, tag=True):
    job: str
    rank: int


def open_channel(
    on_event: Callable[[Peer, memoryview | None], None],
    secret: str | bytes | None,
    options: Options,
) -> Channel:
    """A worker's channel. `on_event` gets each message, and None when a peer has gone."""
    return Channel(
        on_event,
        lambda peer: on_event(peer, None),
        secret=secret,
        max_message_bytes=options.max_message_bytes,
        takes_shortcuts=True,
    )


def fixed_group(rendezvous: Rendezvous) -> tuple[str, str] | None:
    """Rank 0's address and the size of a fixed group that has started there, and not shut down."""
    address, _, size = rendezvous.get("started").partition(" ")
    return (address, size) if size.isdecimal() else None


def problems_of(members: list[WorkerSetup]) -> list[str]:
    """All that is wrong with these workers' names, ranks, sizes and device maps."""
    found = [
        f"{count} workers have the {what} {value!r}"
        for what in ("name", "rank")
        for value, count in Counter(getattr(member, what) for member in members).items()
        if count > 1
    ]
    by_name, first = {member.name: member for member in members}, members[0]
    for member in members:
        if member.world_size != first.world_size:
            found.append(
                f"{member.name} has world_size {member.world_size}, "
                f"but {first.name} has {first.world_size}"
            )
    return found or [line for member in members for line in device_problems(member, by_name)]


def device_problems(
    member: WorkerSetup, others: Mapping[str, WorkerSetup], is_complete: bool = True
) -> list[str]:
    """What is wrong with a worker's devices, and with its maps to `others`."""
    found = [
        f"{member.name} lists {device} in devices=, but has no such device"
        for device in set(member.listed_devices) - set(member.devices)
    ]
    for to in member.device_maps:
        if to in others:
            device_map = member.device_map(to)
            found += device_map.problems(member.name, member.devices, to, others[to].devices)
        elif is_complete:
            found.append(f"{member.name} has a device map for {to!r}, which is no worker's name")
    return found


class Handshake:
    """Opens the channel, and reads its messages until `hand_over`. `peers` has each one's rank."""

    def __init__(self, secret: str | bytes | None, options: Options, timeout: float) -> None:
        self.timeout, self.deadline = timeout, time.monotonic() + timeout
        self.members: list[WorkerSetup] = []
        self.peers: dict[Peer, int] = {}
        self._job = ""
        self._marked: Rendezvous | None = None
        self._greeted: set[int] = set()
        self._events: queue.SimpleQueue[tuple[Peer, memoryview | None]] = queue.SimpleQueue()
        self._early: list[tuple[Peer, memoryview | None]] = []
        self._lock = threading.Lock()
        self._handle: Callable[[Peer, memoryview | None], None] = lambda *e: self._events.put(e)
        self.channel = open_channel(self._on_event, secret, options)

    def run(self, own: WorkerSetup, rendezvous: Rendezvous) -> dict[int, Peer]:
        """Collective. Returns the connection on which to send to each rank."""
        roster = (
            self._admit_all(own, rendezvous)
            if own.rank == 0
            else self._join_rank_0(own, rendezvous)
        )
        if roster.missing:
            raise PeerTimeoutError(roster.problems[0], roster.missing)
        if roster.problems:
            raise MismatchError(list_problems("the workers can't start RPC:", roster.problems))
        self.members = roster.members
        outgoing: dict[int, Peer] = {}
        for member in self.members[min(own.rank, 1) : own.rank + 1]:
            try:
                peer = self.channel.connect(member.address, min(self.timeout, 10))
            except PeerError as error:
                raise PeerError(
                    f"{own.name} can't reach {member.name}: {error}. If it is alive, give it a "
                    "reachable address with Options(host=)",
                    [member.rank],
                ) from None
            peer.send(msgspec.msgpack.encode(_Hello(self._job, own.rank)))
            self.peers[peer], outgoing[member.rank] = member.rank, peer
        callers = {own.rank, *(range(own.rank, len(self.members)) if own.rank else ())}
        while awaited := callers - self._greeted:
            self._check_time(awaited, f"connected to {own.name}")
            stranger, _ = self._next_newcomer()
            if stranger is not None:
                stranger.close()
        for peer, rank in self.peers.items():
            outgoing.setdefault(rank, peer)
        return outgoing

    def hand_over(self, handle: Callable[[Peer, memoryview | None], None]) -> None:
        """Gives `handle` the events from now on, beginning with those that came early."""
        with self._lock:
            while not self._events.empty():
                self._early.append(self._events.get())
            for peer, message in self._early:
                try:
                    handle(peer, message)
                except ValueError as error:
                    peer.close(f"it was dropped for a message that it sent ({error})")
            self._handle, self._early = handle, []
            self.channel.on_message = handle

    def close(self) -> None:
        if self._marked is not None:
            with suppress(AnyshardError):
                self._marked.set("started", "")

    def _on_event(self, peer: Peer, message: memoryview | None) -> None:
        with self._lock:
            self._handle(peer, message)

    def _next_newcomer(self) -> tuple[Peer | None, _Join | _Roster | None]:
        """A newcomer's message, if one comes in a moment. Workers' calls are kept for the agent."""
        sockets.require_descriptors(1)  # or ZeroMQ would leave callers unanswered, in silence
        try:
            peer, message = self._events.get(timeout=0.1)
        except queue.Empty:
            return None, None
        if peer in self.peers:
            if message is None and not (self.members and "closed" in str(peer.gone)):
                rank = self.peers[peer]
                raise PeerError(f"rank {rank} went during init_rpc: {peer.gone}", [rank])
            self._early.append((peer, message))
            return None, None
        try:
            said = msgspec.msgpack.decode(message or b"", type=_Join | _Roster | _Hello)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return peer, None
        if not isinstance(said, _Hello):
            return peer, said
        if said.job != self._job or said.rank in self._greeted:
            return peer, None
        self._greeted.add(said.rank)
        self.peers[peer] = said.rank
        return None, None

    def _check_time(self, awaited: set[int], what: str) -> None:
        if time.monotonic() > self.deadline:
            raise PeerTimeoutError(
                f"init_rpc timed out after {self.timeout:g} s: {name_ranks(awaited)} never {what}",
                awaited,
            )

    def _admit_all(self, own: WorkerSetup, rendezvous: Rendezvous) -> _Roster:
        self._job = secrets.token_hex(8)
        rendezvous.set("refused", "")
        rendezvous.set("started", "")
        rendezvous.set("address", f"{own.address} {self._job} .")
        joined: dict[Peer, WorkerSetup] = {}
        try:
            roster = self._await_joins(own, rendezvous, joined)
            if rendezvous.is_in_files and not roster.problems:  # for whoever comes too late
                rendezvous.set("started", f"{own.address} {own.world_size}")
                self._marked = rendezvous
        finally:
            rendezvous.set("address", "")
            rendezvous.set("refused", "")
            rendezvous.close()  # before anyone goes on, perhaps to use its port again
        for peer in joined:
            with suppress(PeerError):
                peer.send(msgspec.msgpack.encode(roster))
        return roster

    def _await_joins(
        self, own: WorkerSetup, rendezvous: Rendezvous, joined: dict[Peer, WorkerSetup]
    ) -> _Roster:
        refused_at, size = 0.0, own.world_size or 0
        while len(joined) + 1 < size:
            peer, join = self._next_newcomer()
            if peer is not None and isinstance(join, _Join) and join.job == self._job:
                joined[peer], self.peers[peer] = join.member, join.member.rank
                if join.member.world_size != own.world_size:
                    break
            elif peer is not None:
                peer.close()
            elif not refused_at and rendezvous.get("refused"):
                refused_at = time.monotonic()
                logging.getLogger("anyshard.rpc").warning("a worker came with another secret")
            now = time.monotonic()
            if refused_at and not joined and now > min(refused_at + REFUSAL_GRACE, self.deadline):
                raise AuthenticationError(
                    f"no worker that came shares {own.name}'s secret, which is from "
                    f"{self.channel.keys.source}. Give all the same secret= or ANYSHARD_SECRET"
                )
            try:
                absent = set(range(1, size)) - set(self.peers.values())
                if absent:
                    self._check_time(
                        absent, "joined" + ", or had another secret" * bool(refused_at)
                    )
            except PeerTimeoutError as error:
                return _Roster([], [f"{error}. {GROWING}"], list(error.ranks))
        members = sorted([own, *joined.values()], key=lambda member: member.rank)
        return _Roster(members, problems_of(members))

    def _join_rank_0(self, own: WorkerSetup, rendezvous: Rendezvous) -> _Roster:
        leader = None
        while leader is None:
            if time.monotonic() > self.deadline and (found := fixed_group(rendezvous)):
                raise PeerTimeoutError(
                    f"a group of {found[1]} workers has started at this init_method without "
                    f"{own.name}, and no other did within {self.timeout:g} s. {GROWING}",
                    [0],
                )
            self._check_time({0}, "posted an address that answers")
            if len(post := rendezvous.get("address").split()) != 3:
                time.sleep(0.02)
                continue
            try:
                leader, self._job = self.channel.connect(post[0], 0.2), post[1]
            except PeerTimeoutError:
                pass  # perhaps an earlier job's address
            except AuthenticationError:
                rendezvous.set("refused", "yes")
                raise
        rendezvous.close()
        leader.send(msgspec.msgpack.encode(_Join(self._job, own)))
        self.deadline += 2  # rank 0 knows who is missing, and may be about to say so
        while True:
            self._check_time({0}, "sent the roster, so some worker has not joined")
            peer, message = self._next_newcomer()
            if peer is leader and isinstance(message, _Roster):
                self.peers[leader] = 0
                return message
            if peer is leader:
                raise PeerError(f"rank 0 went during init_rpc: {leader.gone}", [0])
