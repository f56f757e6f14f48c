"""`PeerTransports`: how this rank can get at each of the others in a group.

Found out once, pair by pair.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple

import torch

from anyshard import settings
from anyshard.comm import watchdog
from anyshard.comm.call import Answer, Call
from anyshard.comm.connections import Kind
from anyshard.comm.group_state import GroupState
from anyshard.comm.votes import ranks_by_value
from anyshard.move.transports.accelerator import Accelerator
from anyshard.move.transports.board import Board
from anyshard.move.transports.c10d import Collectives, Gloo, GlooCollectives
from anyshard.move.transports.cuda_ipc import CudaIpcExports
from anyshard.move.transports.dry import DryCollectives
from anyshard.runtime import c10d_private, devices, processes

_serials = itertools.count()


class _DeviceVote(NamedTuple):
    backend: str
    version: str
    accelerator: str


class PeerTransports:
    """A group's transports.

    After a failed move every rank makes a new one, as c10d's may be broken.
    """

    def __init__(self, group: GroupState) -> None:
        self.serial = next(_serials)
        self.same_host: set[int] = set()  # the peers that can share memory with us
        self.direct: dict[int, processes.Process] = {}  # those of them that allow direct reads
        self.gloo: Gloo | None = None
        self.cuda_ipc = CudaIpcExports()
        self.fallback_reason: str | None = (
            None  # why there is no backend; None until that is looked into
        )
        self._group = group
        self._connected_to: set[int] = set()
        self._accelerator: Accelerator | None = None
        self._is_forced = settings.transport() == "collectives" and len(group.ranks) > 1
        self._forced: GlooCollectives | None = None

    @cached_property
    def board(self) -> Board:
        return Board([rank for rank in self._group.ranks if rank != self._group.rank])

    @staticmethod
    def of(call: Call) -> PeerTransports:
        if not isinstance(transports := call.group.transports, PeerTransports):
            transports = call.group.transports = PeerTransports(call.group)
        return transports

    def collectives(self, call: Call, device: torch.device | None) -> Collectives | None:
        """The backend for tensors on `device`, which is None for the host. Collective."""
        if self._group.is_dry_run:
            return DryCollectives(device or devices.CPU)
        if device is not None:
            return self.accelerator(call, device)
        if self._is_forced and self._forced is None:
            self._forced = GlooCollectives(call)
        return self._forced

    def accelerator(self, call: Call, device: torch.device) -> Accelerator | None:
        """The backend between the ranks' accelerators, if they can have one. Collective."""
        if self.fallback_reason is None:
            name = call.group.shared.backends.get(device.type)
            own = name and _DeviceVote(
                name, c10d_private.library_version(name), devices.identity(device)
            )
            reason = _obstacle(call, device, call.gather(own, _DeviceVote | None))
            if name and not reason and len(call.ranks) > 1:
                self._accelerator = Accelerator(call, name, device)
            self.fallback_reason = reason
        return self._accelerator

    def connect_to(self, call: Call, partners: Collection[int]) -> None:
        """Sets up shared memory or Gloo connections to `partners`. Collective, after a vote."""
        if not call.is_one_host() and self.gloo is None:
            self.gloo = Gloo(call)
        if self._connected_to.issuperset(partners):
            return
        channel, new = call.channel, set(partners) - self._connected_to
        process_token = processes.process_token() if settings.transport() == "auto" else b""
        for peer in new:
            channel.send(peer, Kind.MEET, process_token)
        for peer, theirs in channel.receive(new, Kind.MEET).items():
            if (sock := channel.connections.local_socket(peer)) is not None:
                self.same_host.add(peer)
                if process_token and theirs:
                    self.direct[peer] = processes.Process(sock, bytes(theirs))
        if far := new - self.same_host:
            assert self.gloo is not None
            self.gloo.connect_to(channel, far)
        self._connected_to |= new

    def wake(self) -> None:
        if self.gloo is not None:
            self.gloo.wake()

    def abort(self) -> None:
        self._end(is_orderly=False)

    def close(self) -> None:
        self._end(is_orderly=True)

    def _end(self, is_orderly: bool) -> None:
        self.cuda_ipc.clear()
        for gloo in filter(None, (self.gloo, self._forced)):
            gloo.abort()
        if self._accelerator is not None:
            watchdog.retire(self._group, self._accelerator, is_orderly)


def _obstacle(call: Call, device: torch.device, votes: list[Answer[Any]]) -> str:
    """Why the ranks can't have a communicator. It is empty if they can."""
    name = call.group.shared.name
    if not all(vote for vote, _ in votes) or len({vote.backend for vote, _ in votes}) > 1:
        return f"the default process group has no NCCL or XCCL for {device.type}"
    if sharing := next((ranks for _, ranks in votes if len(ranks) > 1), None):
        return (
            f"{name(sharing)} share an accelerator, which NCCL refuses. "
            "Give each its own, or set ANYSHARD_CUDA_IPC=1"
        )
    versions = ranks_by_value((vote.version, ranks) for vote, ranks in votes)
    if len(versions) > 1:
        sides = ", and ".join(f"{version} on {name(ranks)}" for version, ranks in versions.items())
        return f"NCCL connects only equal releases, but it is {sides}. Install the same PyTorch"
    return ""
