"""`Reach`: how this rank can get at each of the others in a group. Found out once, pair by pair."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import torch

from anyshard.comm.call import Call
from anyshard.comm.connections import Kind
from anyshard.move.transports.c10d import Accelerator, Backend, Gloo
from anyshard.runtime import devices, processes, settings

_serials = itertools.count()


class Reach:
    """A failed move retires it on every rank, since c10d's groups may be broken then."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.near: set[int] = set()  # the peers that can share memory with us
        self.direct: dict[int, processes.Process] = {}  # those of them that allow direct reads
        self.gloo: Gloo | None = None
        self._met: set[int] = set()
        self._on_device: dict[str, Backend | None] = {}

    @staticmethod
    def of(call: Call) -> Reach:
        if not isinstance(reach := call.group.transports, Reach):
            reach = call.group.transports = Reach()
        return reach

    def accelerator(self, call: Call, device: torch.device) -> Backend | None:
        """The backend between the ranks' accelerators, if they can have one. Collective."""
        if "backend" not in self._on_device:
            name = call.group.shared.backends.get(device.type)
            answers = call.gather((name, name and devices.identity(device)), tuple[str | None, ...])
            # Two ranks of one NCCL communicator cannot share a GPU.
            are_apart = len(answers) == len(call.ranks) > 1
            self._on_device["backend"] = None
            if name and are_apart and all(theirs == name for (theirs, _), _ in answers):
                backend = Accelerator(call.mail, call.new_store(), call.ranks, name, device)
                self._on_device["backend"] = backend
        return self._on_device["backend"]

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

    def _backends(self) -> list[Backend]:
        return [each for each in (self.gloo, *self._on_device.values()) if each is not None]

    def wake(self) -> None:
        for backend in self._backends():
            backend.wake()

    def abort(self) -> None:
        for backend in self._backends():
            backend.abort()
