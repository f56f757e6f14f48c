"""Joining a group of `world_size` workers.

Rank 0 posts its address at the rendezvous, and the others greet it. It answers once all have come,
with either the group's problems or everyone's address. So all start, or all get the same error.
"""

from __future__ import annotations

import secrets
import threading
import time
from contextlib import suppress

from anyshard.errors import (
    AnyshardError,
    PeerError,
    PeerTimeoutError,
    name_ranks,
)
from anyshard.net import sockets
from anyshard.net.addresses import Address
from anyshard.net.rendezvous import Rendezvous
from anyshard.net.secure_channel import AuthenticationError, Peer
from anyshard.rpc import worker
from anyshard.rpc.connection import Connection
from anyshard.rpc.joining.checks import group_problems
from anyshard.rpc.joining.membership import Membership, log
from anyshard.rpc.options import Options
from anyshard.rpc.worker import WorkerSetup

REFUSAL_GRACE = 15.0  # how long rank 0 waits on, if all who came so far had another secret
HOW_TO_GROW = "For workers to join later, give them all Options(dynamic=True) and no world_size"
_ANSWER_GRACE = 2.0  # beyond the deadline, since rank 0 may be about to say who is missing


def running_fixed_group(rendezvous: Rendezvous) -> tuple[str, str] | None:
    """Rank 0's address and the size of a fixed group that has started there, and not shut down."""
    address, _, size = rendezvous.get("started").partition(" ")
    return (address, size) if size.isdecimal() else None


class FixedGroup(Membership):
    def __init__(self, secret: str | bytes | None, options: Options, timeout: float) -> None:
        super().__init__(secret, options, timeout)
        self._newcomer_came = threading.Event()
        self._marked: Rendezvous | None = None  # where this group is marked as started

    def close(self) -> None:
        super().close()
        if self._marked is not None:
            with suppress(AnyshardError):
                self._marked.set("started", "")

    def _join(self, rendezvous: Rendezvous) -> None:
        members = self._agent.members
        if self._own.rank == 0:
            self._admit_all(rendezvous)
        else:
            self._connect_to_lower_ranks(self._greet_rank_0(rendezvous))
        self._connect_to_self()
        self._wait_for_higher_ranks()
        for connection in members.connections.values():
            members.show(connection)
        worker.install(self._agent)
        others = [other for other in members.all() if other.rank != self._own.rank]
        self._exchange_ready(others, self.deadline)
        for other in others:
            if not other.is_ready:
                raise _lost(other.rank, other.peer)

    def _on_newcomer(self, peer: Peer, setup: WorkerSetup) -> None:
        if setup.key in self._agent.members.connections:
            peer.close()
        elif self._own.rank == 0:
            self._waiting[peer] = setup
            self._newcomer_came.set()
        else:  # rank 0 has checked it
            self._admit(peer, setup)

    def _on_departure(self, gone: Connection) -> None:
        """Nobody replaces a member of a fixed group."""

    def _admit_all(self, rendezvous: Rendezvous) -> None:
        """Rank 0's part: waits for all the others, and answers them."""
        own, self._job = self._own, secrets.token_hex(8)
        rendezvous.set("refused", "")
        rendezvous.set("started", "")
        rendezvous.set("address", f"{own.address} {self._job} .")
        try:
            joined, missing = self._wait_for_greetings(rendezvous)
            setups = sorted([own, *joined.values()], key=lambda setup: setup.rank)
            if missing:
                problems = [self._never_joined(missing, bool(rendezvous.get("refused")))]
            else:
                problems = group_problems(setups)
            if rendezvous.is_in_files and not problems:  # for whoever comes too late
                rendezvous.set("started", f"{own.address} {own.world_size}")
                self._marked = rendezvous
        finally:
            rendezvous.set("address", "")
            rendezvous.set("refused", "")
            rendezvous.close()  # before anyone goes on, perhaps to use its port again
        if problems:
            for peer, setup in joined.items():
                with suppress(PeerError):
                    self._send_greeting(peer, setup.key, problems=problems, missing=missing)
            raise self._refusal(problems, missing)
        with self._lock:
            for peer, setup in joined.items():
                if peer.gone is not None:
                    raise _lost(setup.rank, peer)
                lower = [other.address for other in setups[1 : setup.rank]]
                self._admit(peer, setup, addresses=lower)
                self._waiting.pop(peer, None)

    def _wait_for_greetings(
        self, rendezvous: Rendezvous
    ) -> tuple[dict[Peer, WorkerSetup], list[int]]:
        """The workers that have greeted rank 0, and the ranks that had not by the deadline."""
        size, refused_at = self._own.world_size or 0, None
        joined: dict[Peer, WorkerSetup] = {}
        while True:
            self._newcomer_came.clear()
            with self._lock:
                joined |= self._waiting
            for peer, setup in joined.items():
                if peer.gone is not None:
                    raise _lost(setup.rank, peer)
            if len(joined) + 1 >= size or any(s.world_size != size for s in joined.values()):
                return joined, []
            now = time.monotonic()
            if refused_at and not joined and now > min(refused_at + REFUSAL_GRACE, self.deadline):
                raise AuthenticationError(
                    f"no worker that came shares {self._own.name}'s secret, which is from "
                    f"{self.channel.keys.source}. Give all the same secret= or ANYSHARD_SECRET"
                )
            if now > self.deadline:
                return joined, sorted(set(range(1, size)) - {s.rank for s in joined.values()})
            sockets.require_descriptors(1)  # or ZeroMQ would leave callers unanswered, in silence
            if not self._newcomer_came.wait(0.1) and not refused_at and rendezvous.get("refused"):
                refused_at = time.monotonic()
                log.warning("a worker came with another secret")

    def _never_joined(self, ranks: list[int], was_any_refused: bool) -> str:
        cause = "never joined, or had another secret" if was_any_refused else "never joined"
        return (
            f"init_rpc timed out after {self._timeout:g} s: {name_ranks(ranks)} {cause}. "
            f"{HOW_TO_GROW}"
        )

    def _greet_rank_0(self, rendezvous: Rendezvous) -> list[str]:
        """Returns the addresses of the ranks between 0 and this one, once all ranks have come."""
        leader = self._dial_rank_0(rendezvous)
        rendezvous.close()
        self.deadline += _ANSWER_GRACE
        answers = self._greet({0: leader}, self.deadline)
        if not answers:
            raise _lost(0, leader)
        [(_, greeting)] = answers
        return greeting.addresses

    def _dial_rank_0(self, rendezvous: Rendezvous) -> Peer:
        while time.monotonic() <= self.deadline:
            post = rendezvous.get("address").split()
            if len(post) != 3:  # the final dot shows that a file was written in full
                time.sleep(0.02)
                continue
            try:
                leader = self.channel.connect(post[0], 0.2)
            except PeerTimeoutError:
                continue  # perhaps an earlier job's address
            except AuthenticationError:
                rendezvous.set("refused", "yes")
                raise
            self._job = post[1]
            return leader
        if running := running_fixed_group(rendezvous):
            raise PeerTimeoutError(
                f"a group of {running[1]} workers has started at this init_method without "
                f"{self._own.name}, and no other did within {self._timeout:g} s. {HOW_TO_GROW}",
                [0],
            )
        raise PeerTimeoutError(
            f"init_rpc timed out after {self._timeout:g} s: rank 0 never posted an address that "
            "answers",
            [0],
        )

    def _connect_to_lower_ranks(self, addresses: list[str]) -> None:
        by_rank = {rank: Address.parse(address) for rank, address in enumerate(addresses, 1)}
        reached = self._connect_to(by_rank, self.deadline)
        if unreached := sorted(by_rank.keys() - {other.rank for other in reached}):
            raise PeerError(
                f"{self._own.name} can't reach {name_ranks(unreached)}, at "
                f"{by_rank[unreached[0]]}. If it is alive, give it a reachable address with "
                "Options(host=)",
                unreached,
            )

    def _wait_for_higher_ranks(self) -> None:
        members, size = self._agent.members, self._own.world_size or 0
        with members.changed:
            while len(members.connections) < size:
                if members.departed:
                    raise _lost(members.departed[0].rank, members.departed[0].peer)
                if time.monotonic() > self.deadline:
                    absent = set(range(size)) - members.connections.keys()
                    raise PeerTimeoutError(
                        f"init_rpc timed out after {self._timeout:g} s: {name_ranks(absent)} never "
                        f"connected to {self._own.name}",
                        absent,
                    )
                sockets.require_descriptors(1)
                members.changed.wait(0.1)


def _lost(rank: int, peer: Peer) -> PeerError:
    return PeerError(f"rank {rank} went during init_rpc: {peer.gone}", [rank])
