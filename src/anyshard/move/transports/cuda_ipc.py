"""CUDA IPC: lets a rank map the GPU memory of another on its host, and keep it mapped.

Opening a handle costs far more than a copy, so a storage is exported once, under a number. The
reader lets go when a later offer says that the storage has been freed, or when the group's
transports end. Until then PyTorch keeps the memory from being used again.
"""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from typing import NamedTuple

import msgspec
import torch

from anyshard.runtime import (
    devices,
    ipc_private,
)

_DEVICE_TYPE = "cuda"


class ExportedDeviceMemory(msgspec.Struct, array_like=True):
    """A storage, as an offer names it."""

    number: int
    gpu: str = ""  # these two only the first time
    handle: ipc_private.IpcHandle | None = None
    withdrawn: list[int] = []  # earlier exports to the same reader


class _Export(NamedTuple):
    number: int
    address: int
    storage: weakref.ref[torch.UntypedStorage]


class CudaIpcExports:
    """The GPU storages that this rank has exported, and those of peers that it has attached."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._exported: dict[int, dict[int, _Export]] = defaultdict(
            dict
        )  # by reader and storage's id
        self._attached: dict[tuple[int, int], torch.Tensor] = {}  # by lender and number

    def can_lend(self, view: torch.Tensor) -> bool:
        return view.device.type == _DEVICE_TYPE and not (view.is_conj() or view.is_neg())

    def export(
        self, peer: int, storages: list[torch.UntypedStorage]
    ) -> list[ExportedDeviceMemory] | None:
        """Exports each storage, or returns None if one can't be.

        The caller must send all the records.
        """
        known = self._exported[peer]
        shared_export = {
            key: each for key, each in known.items() if _address(each.storage()) == each.address
        }
        withdrawn = [each.number for key, each in known.items() if key not in shared_export]
        exports: list[ExportedDeviceMemory] = []
        for storage in storages:
            if id(storage) in shared_export:
                exports.append(ExportedDeviceMemory(shared_export[id(storage)].number))
                continue
            try:
                handle = ipc_private.ipc_handle(storage)
            except RuntimeError:  # memory from an allocator that IPC can't serve
                for unsent in filter(None, (exported.handle for exported in exports)):
                    ipc_private.release_ipc_handle(unsent)
                return None
            number = next(self._numbers)
            shared_export[id(storage)] = _Export(number, storage.data_ptr(), weakref.ref(storage))
            exports.append(
                ExportedDeviceMemory(number, devices.unique_name(storage.device), handle)
            )
        self._exported[peer], exports[0].withdrawn = shared_export, withdrawn
        return exports

    def attach(self, peer: int, exports: list[ExportedDeviceMemory]) -> bool:
        """Takes in an offer's exports. Returns whether they can all be read."""
        for exported in exports:
            for number in exported.withdrawn:
                self._attached.pop((peer, number), None)
            if exported.handle is not None:
                device = devices.named(_DEVICE_TYPE, exported.gpu)
                if (data := ipc_private.open_ipc_handle(exported.handle, device)) is not None:
                    self._attached[peer, exported.number] = data
        return all((peer, exported.number) in self._attached for exported in exports)

    def attached(self, peer: int, exported: ExportedDeviceMemory) -> torch.Tensor:
        return self._attached[peer, exported.number]

    def devices(self) -> set[torch.device]:
        """The devices on which this rank has attached a peer's memory."""
        return {data.device for data in self._attached.values()}

    def clear(self) -> None:
        self._attached.clear()


def _address(storage: torch.UntypedStorage | None) -> int | None:
    return None if storage is None else storage.data_ptr()
