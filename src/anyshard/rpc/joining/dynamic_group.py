"""Joining a group in which workers come and go.

The rendezvous holds a list of the workers' addresses. A worker adds its own, and greets those
before it in the list. It answers nobody until it has joined, and waits only for earlier workers, so
no wait is circular.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from functools import partial

from anyshard.errors import (
    AnyshardError,
    InvalidValueError,
    MismatchError,
    PeerError,
    list_problems,
)
from anyshard.net.addresses import Address
from anyshard.net.rendezvous import Rendezvous, StalledError
from anyshard.net.secure_channel import SILENCE, Peer
from anyshard.rpc import worker
from anyshard.rpc.connection import Connection
from anyshard.rpc.joining.checks import device_problems, newcomer_problems
from anyshard.rpc.joining.fixed_group import HOW_TO_GROW, running_fixed_group
from anyshard.rpc.joining.membership import Membership, log
from anyshard.rpc.options import Options
from anyshard.rpc.worker import WorkerSetup

MAX_WORKERS = 8192
_POLL_SECONDS = 0.25  # between looks for a new rank 0


class DynamicGroup(Membership):
    def __init__(self, secret: str | bytes | None, options: Options, timeout: float) -> None:
        super().__init__(secret, options, timeout)
        self._has_joined = False
        self._rank_0_has_gone = threading.Event()
        self._rendezvous: Rendezvous | None = None  # None where it is another process's store
        self._list_lock = threading.Lock()
        self._watcher: threading.Thread | None = None

    def _join(self, rendezvous: Rendezvous) -> None:
        own = self._own
        if own.rank == 0 or not rendezvous.is_rank_0s:
            self._rendezvous = rendezvous
        if problems := device_problems(own, {own.name: own}, is_complete=False):
            raise MismatchError(list_problems("this worker can't start RPC:", problems))
        fixed = running_fixed_group(rendezvous) if rendezvous.is_in_files else None
        if fixed and (leader := self._dial(self.deadline, Address.parse(fixed[0]))):
            leader.close()
            raise MismatchError(
                f"a fixed group of {fixed[1]} runs at this init_method. {HOW_TO_GROW}"
            )
        self._connect_to_self()
        earlier = self._register(rendezvous, self.deadline)
        worker.install(self._agent)
        self._exchange_ready(earlier, self.deadline)
        with self._lock:
            self._has_joined = True
            self._admit_waiting()
        if own.rank == 0 and rendezvous.is_rank_0s:
            time.sleep(3 * _POLL_SECONDS)  # for the workers of an earlier rank 0 to find this one
        elif rendezvous.is_rank_0s:
            self._watcher = threading.Thread(
                target=self._follow_rank_0, name="anyshard-rpc-membership", daemon=True
            )
            self._watcher.start()

    def close(self) -> None:
        super().close()
        self._rank_0_has_gone.set()  # wakes the watcher
        if self._rendezvous is not None:
            self._unregister(self._own.key)
        with self._list_lock:
            if self._rendezvous is not None:
                self._rendezvous.close()
            self._rendezvous = None
        if self._watcher is not None:
            self._watcher.join(1)

    @property
    def _own_line(self) -> str:
        return f"{self._own.key} {self._own.address}"

    def _register(self, rendezvous: Rendezvous, deadline: float) -> list[Connection]:
        """Adds this worker to the list, and connects to those before it that it doesn't know."""
        known, line = self._agent.members.connections, self._own_line
        lines = rendezvous.change_list(lambda old: old if line in old else [*old, line])
        if len(lines) > MAX_WORKERS:
            raise PeerError(f"the group has {MAX_WORKERS:,} workers already, which is the limit")
        earlier = _addresses(lines[: lines.index(line)])
        strangers = {key: address for key, address in earlier.items() if key not in known}
        reached = self._connect_to(strangers, deadline)
        if gone := strangers.keys() - {connection.key for connection in reached}:
            rendezvous.change_list(lambda old: _without(old, gone))
        return reached

    def _unregister(self, key: int) -> None:
        """Takes a worker off the list, unless this one has been taken off it by the others."""
        with suppress(AnyshardError, RuntimeError), self._list_lock:  # no thread starts at exit
            if self._rendezvous is not None:
                self._rendezvous.change_list(
                    lambda old: _without(old, {key}) if self._own_line in old else old
                )

    def _follow_rank_0(self) -> None:
        """The list is in rank 0's store. If rank 0 exits, registers with its replacement."""
        pause = _POLL_SECONDS
        while self._rank_0_has_gone.wait() and not self._is_closed.wait(pause):
            self._rank_0_has_gone.clear()
            try:
                self._reregister()
                pause = _POLL_SECONDS
            except MismatchError as error:
                log.error("%s. So it can't meet the new rank 0, nor any later worker", error)
                return
            except AnyshardError as error:
                pause = SILENCE if isinstance(error, StalledError) else _POLL_SECONDS
            has_rank_0 = any(other.rank == 0 for other in self._agent.members.all())
            if self._is_closed.is_set() or not has_rank_0:
                self._rank_0_has_gone.set()

    def _reregister(self) -> None:
        is_local, now = self.channel.keys.is_local, time.monotonic()
        rendezvous = Rendezvous(self._init_method, self._own.rank, is_local, now)
        listed = _addresses(rendezvous.change_list(lambda old: old))
        lost = {gone.key for gone in self._agent.members.departed.copy()}
        # If the list has workers that this one has lost, it is the old list: they dropped this one.
        if listed and lost.isdisjoint(listed):
            deadline = time.monotonic() + self._timeout
            self._exchange_ready(self._register(rendezvous, deadline), deadline)

    def _on_newcomer(self, peer: Peer, setup: WorkerSetup) -> None:
        if problems := newcomer_problems(self._own, setup):
            self._send_greeting(peer, setup.key, problems=problems)
        else:
            self._waiting[peer] = setup
            self._admit_waiting()

    def _on_departure(self, gone: Connection) -> None:
        if gone.rank == 0:
            self._rank_0_has_gone.set()
        # The lowest member tidies up. A worker that is refused closes connections to living ones.
        if self._has_joined and all(other.rank >= self._own.rank for other in self._alive()):
            self._agent.pool.submit(("release", -1), partial(self._unregister, gone.key))
        with self._lock:
            self._admit_waiting()

    def _admit_waiting(self) -> None:
        """A worker that has restarted waits until its old process is known to have gone."""
        if not self._has_joined:
            return
        for peer, setup in list(self._waiting.items()):
            if not any(o.name == setup.name or o.rank == setup.rank for o in self._alive()):
                del self._waiting[peer]
                self._admit(peer, setup)

    def _alive(self) -> list[Connection]:
        connections = self._agent.members.connections.copy().values()
        return [other for other in connections if other.peer.gone is None]


def _without(lines: list[str], keys: set[int]) -> list[str]:
    prefixes = tuple(f"{key} " for key in keys)
    return [line for line in lines if not line.startswith(prefixes)]


def _addresses(lines: list[str]) -> dict[int, Address]:
    found = {}
    for key, _, address in (line.partition(" ") for line in lines):
        with suppress(ValueError, InvalidValueError):
            found[int(key)] = Address.parse(address)
    return found
