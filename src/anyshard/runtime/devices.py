"""Devices and streams. Everything that differs on an accelerator, through `torch.accelerator`."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist

from anyshard.errors import InvalidValueError

CPU = torch.device("cpu")

_side_streams: dict[torch.device, torch.Stream] = {}


def default_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def checked_device_type(device_type: str | torch.device | None) -> str:
    if device_type is None:
        return default_device_type()
    if str(device_type) not in (known := {"cpu", default_device_type()}):
        raise InvalidValueError(
            f"device type {str(device_type)!r} is not available: choose from {sorted(known)}, "
            "with no index, or pass None"
        )
    return str(device_type)


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def current_device(device_type: str) -> torch.device:
    if device_type in ("cpu", "meta"):
        return torch.device(device_type)
    return torch.device(device_type, torch.accelerator.current_device_index())


def select(device: torch.device) -> None:
    """Makes `device` the current one in this thread."""
    if is_accelerator(device):
        torch.accelerator.set_device_index(device.index)


def claim_device(device_type: str, rank: int) -> None:
    """Selects this rank's accelerator, unless the program has begun to use one."""
    module = torch.get_device_module(device_type)
    if device_type != "cpu" and not getattr(module, "is_initialized", lambda: True)():
        index = int(os.environ.get("LOCAL_RANK", rank)) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)


def default_backend(device_type: str) -> str:
    return dist.Backend.default_device_backend_map.get(device_type, "gloo")


def identity(device: torch.device) -> str:
    """Equal for two ranks that NCCL would find to be on the same accelerator."""
    properties = torch.get_device_module(device.type).get_device_properties(device.index)
    unique = getattr(properties, "uuid", None) or (socket.gethostname(), device.index)
    return f"{os.environ.get('NCCL_HOSTID', '')}/{unique}"


def settle(device: torch.device) -> None:
    """Waits for what the current stream has been given."""
    if is_accelerator(device):
        torch.accelerator.current_stream(device).synchronize()


def side_stream(device: torch.device | None) -> Callable[[], AbstractContextManager[None]]:
    """A context for another thread. Its work follows the current stream's, and is done at exit."""
    if device is None:
        return nullcontext
    ready = torch.accelerator.current_stream(device).record_event()

    @contextmanager
    def context() -> Iterator[None]:
        torch.accelerator.set_device_index(device.index)
        if device not in _side_streams:
            _side_streams[device] = torch.Stream(device, priority=-1)
        stream = _side_streams[device]
        stream.wait_event(ready)
        try:
            with stream:
                yield
        finally:
            stream.synchronize()

    return context
