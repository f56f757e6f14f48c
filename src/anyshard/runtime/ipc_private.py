"""The private PyTorch names by which processes share a tensor's memory."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

IpcHandle = tuple[bytes, int, int, bytes, int, bytes, bool]


def shared_fd(storage: torch.UntypedStorage) -> int | None:
    """The file behind a CPU storage after `share_memory_()`. The storage keeps it open."""
    if not storage.is_shared():
        return None
    try:
        fd: int = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:  # shared by a file's name
        return None
    return fd if fd >= 0 else None


def ipc_handle(storage: torch.UntypedStorage) -> IpcHandle:
    """What one other process needs to map a CUDA storage, which stays valid until it lets go."""
    handle: IpcHandle = storage._share_cuda_()[1:]
    return handle


def open_ipc_handle(handle: IpcHandle, device: torch.device | None) -> torch.Tensor | None:
    """The bytes of the storage, which is on `device`. None if they are out of reach."""
    storages: Any = torch.UntypedStorage
    if device is not None:
        with suppress(RuntimeError):
            data = torch.empty(0, dtype=torch.uint8, device=device)
            return data.set_(storages._new_shared_cuda(device.index, *handle))
    release_ipc_handle(handle)
    return None


def release_ipc_handle(handle: IpcHandle) -> None:
    """For a handle that will not be opened, which would otherwise hold its memory for good."""
    storages: Any = torch.UntypedStorage
    with suppress(RuntimeError, AttributeError):  # as in a build without CUDA
        storages._release_ipc_counter_cuda(*handle[3:5])
