"""CUDA IPC: lets a rank map the GPU memory of another on its host, and keep it mapped.

Opening a handle costs far more than a copy, so a storage is lent once, under a number. The reader
lets go when a later offer says that the storage has been freed, or when the group's transports end.
Until then PyTorch keeps the memory from being used again.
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


class DeviceLoan(msgspec.Struct, array_like=True):
    """A storage, as an offer names it."""

    number: int
    gpu: str = ""  # these two only the first time
    handle: ipc_private.IpcHandle | None = None
    withdrawn: list[int] = []  # earlier loans to the same reader


class _Lent(NamedTuple):
    number: int
    address: int
    storage: weakref.ref[torch.UntypedStorage]


class CudaIpcExports:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._lent: dict[int, dict[int, _Lent]] = defaultdict(dict)  # by reader and storage's id
        self._borrowed: dict[tuple[int, int], torch.Tensor] = {}  # by lender and number

    def can_lend(self, view: torch.Tensor) -> bool:
        return view.device.type == _DEVICE_TYPE and not (view.is_conj() or view.is_neg())

    def lend(self, peer: int, storages: list[torch.UntypedStorage]) -> list[DeviceLoan] | None:
        """A loan of each storage, all of which must be sent. None if some can't be shared."""
        known = self._lent[peer]
        lent = {
            key: each for key, each in known.items() if _address(each.storage()) == each.address
        }
        withdrawn = [each.number for key, each in known.items() if key not in lent]
        loans: list[DeviceLoan] = []
        for storage in storages:
            if id(storage) in lent:
                loans.append(DeviceLoan(lent[id(storage)].number))
                continue
            try:
                handle = ipc_private.ipc_handle(storage)
            except RuntimeError:  # memory from an allocator that IPC can't serve
                for unsent in filter(None, (loan.handle for loan in loans)):
                    ipc_private.release_ipc_handle(unsent)
                return None
            number = next(self._numbers)
            lent[id(storage)] = _Lent(number, storage.data_ptr(), weakref.ref(storage))
            loans.append(DeviceLoan(number, devices.unique_name(storage.device), handle))
        self._lent[peer], loans[0].withdrawn = lent, withdrawn
        return loans

    def borrow(self, peer: int, loans: list[DeviceLoan]) -> bool:
        """Takes in an offer's loans. Returns whether they can all be read."""
        for loan in loans:
            for number in loan.withdrawn:
                self._borrowed.pop((peer, number), None)
            if loan.handle is not None:
                device = devices.named(_DEVICE_TYPE, loan.gpu)
                if (data := ipc_private.open_ipc_handle(loan.handle, device)) is not None:
                    self._borrowed[peer, loan.number] = data
        return all((peer, loan.number) in self._borrowed for loan in loans)

    def borrowed(self, peer: int, loan: DeviceLoan) -> torch.Tensor:
        return self._borrowed[peer, loan.number]

    def devices(self) -> set[torch.device]:
        """Those on which there is borrowed memory."""
        return {data.device for data in self._borrowed.values()}

    def clear(self) -> None:
        self._borrowed.clear()


def _address(storage: torch.UntypedStorage | None) -> int | None:
    return None if storage is None else storage.data_ptr()
