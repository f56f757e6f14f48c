"""`Reach`: how this rank can get at each of the others in a group. Found out once, pair by pair."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import torch

from anyshard import settings
from anyshard.comm import flights
from anyshard.comm.call import Call
from anyshard.comm.connections import Kind
from anyshard.comm.members import Members
from anyshard.move.transports.c10d import Accelerator, Gloo
from anyshard.move.transports.device_loans import DeviceLoans
from anyshard.runtime import devices, processes

_serials = itertools.count()


class Reach:
    """A failed move retires it on every rank, since c10d's groups may be broken then."""

    def __init__(self, members: Members) -> None:
        self.serial = next(_serials)
        self.near: set[int] = set()  # the peers that can share memory with us
        self.direct: dict[int, processes.Process] = {}  # those of them that allow direct reads
        self.gloo: Gloo | None = None
        self.device_loans = DeviceLoans()
        self.obstacle: str | None = None  # why there is no backend; None until that is looked into
        self._members = members
        self._met: set[int] = set()
        self._accelerator: Accelerator | None = None

    @staticmethod
    def of(call: Call) -> Reach:
        if not isinstance(reach := call.group.transports, Reach):
            reach = call.group.transports = Reach(call.group)
        return reach

    def accelerator(self, call: Call, device: torch.device) -> Accelerator | None:
        """The backend between the ranks' accelerators, if they can have one. Collective."""
        if self.obstacle is None:
            name = call.group.shared.backends.get(device.type)
            answers = call.gather((name, name and devices.identity(device)), tuple[str | None, ...])
            if not name or any(theirs != name for (theirs, _), _ in answers):
                self.obstacle = f"the default process group has no NCCL or XCCL for {device.type}"
            elif sharing := next((ranks for _, ranks in answers if len(ranks) > 1), None):
                self.obstacle = (
                    f"{call.group.shared.name(sharing)} share an accelerator, which NCCL refuses. "
                    "Give each its own, or set ANYSHARD_CUDA_IPC=1"
                )
            else:
                if len(call.ranks) > 1:
                    store = call.new_store()
                    self._accelerator = Accelerator(call.mail, store, call.ranks, name, device)
                self.obstacle = ""
        return self._accelerator

    def meet(self, call: Call, partners: Collection[int]) -> None:
        """Readies the ways through host memory to `partners`. Collective, after a vote."""
        if not call.is_one_host() and self.gloo is None:
            self.gloo = Gloo(call.mail, call.new_store(), call.ranks)
        if self._met.issuperset(partners):
            return
        mail, new = call.mail, set(partners) - self._met
        badge = processes.badge() if settings.transport() == "auto" else b""
        for peer in new:
            mail.send(peer, Kind.MEET, badge)
        for peer, theirs in mail.receive(new, Kind.MEET).items():
            if (sock := mail.connections.local_socket(peer)) is not None:
                self.near.add(peer)
                if badge and theirs:
                    self.direct[peer] = processes.Process(sock, bytes(theirs))
        if far := new - self.near:
            assert self.gloo is not None
            self.gloo.meet(mail, far)
        self._met |= new

    def wake(self) -> None:
        if self.gloo is not None:
            self.gloo.wake()

    def abort(self) -> None:
        self.device_loans.clear()
        if self.gloo is not None:
            self.gloo.abort()
        if self._accelerator is not None:
            flights.retire(self._members, self._accelerator.abort)
