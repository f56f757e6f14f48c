"""Devices and streams. Everything that differs on an accelerator, through `torch.accelerator`."""

from __future__ import annotations

import ctypes
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch
import torch.distributed as dist

from anyshard.errors import InvalidValueError
from anyshard.runtime import launchers

CPU = torch.device("cpu")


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


@cache  # reading a device's type is slower than hashing the device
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


def prepare_to_poll(device: torch.device) -> None:
    """For a thread that only polls events on `device`.

    Otherwise CUDA would take memory on the first GPU for it, and a poll would spoil a CUDA graph
    that another thread is capturing.
    """
    select(device)
    if device.type == "cuda":
        with suppress(OSError):  # as on ROCm
            relaxed = ctypes.c_int(2)
            _cuda_driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))


@cache
def _cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_accelerator_in_use() -> bool:
    """Whether the program has begun to use an accelerator, rather than only has one."""
    kind = default_device_type()
    is_initialized = getattr(torch.get_device_module(kind), "is_initialized", lambda: True)
    return kind != "cpu" and bool(is_initialized())


def claim_device(device_type: str, rank: int) -> None:
    """Selects this rank's accelerator, unless the program has begun to use one."""
    if device_type != "cpu" and not is_accelerator_in_use():
        index = launchers.local_rank(rank) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)


def default_backend(device_type: str) -> str:
    return dist.Backend.default_device_backend_map.get(device_type, "gloo")


def unique_name(device: torch.device) -> str:
    """The same in every process, whatever index the accelerator has there."""
    properties = torch.get_device_module(device.type).get_device_properties(device.index)
    return str(getattr(properties, "uuid", None) or (socket.gethostname(), device.index))


@cache
def named(device_type: str, name: str) -> torch.device | None:
    """The accelerator with this `unique_name`, if this process can see it."""
    count = torch.accelerator.device_count() if device_type == default_device_type() else 0
    visible = (torch.device(device_type, index) for index in range(count))
    return next((device for device in visible if unique_name(device) == name), None)


def identity(device: torch.device) -> str:
    """Equal for two ranks that NCCL would find to be on the same accelerator."""
    return f"{os.environ.get('NCCL_HOSTID', '')}/{unique_name(device)}"


def is_capturing() -> bool:
    """Whether this thread's current stream is being captured in a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    """Waits for what the current stream has been given."""
    if is_accelerator(device):
        torch.accelerator.current_stream(device).synchronize()


def record_event(device: torch.device) -> torch.Event | None:
    """An event at the end of what the current stream has been given. None off an accelerator."""
    if not is_accelerator(device):
        return None
    return torch.accelerator.current_stream(device).record_event()


@cache
def _side_stream(device: torch.device, purpose: str) -> torch.Stream:
    """The stream on which one kind of communication runs beside the compute."""
    return torch.Stream(device, priority=-1)


def _follow(stream: torch.Stream, other: torch.Stream) -> None:
    stream.wait_stream(other)


@contextmanager
def on_side_stream(device: torch.device, purpose: str, after: str = "") -> Iterator[torch.Stream]:
    """Runs the block on a side stream, after what the current one has been given so far.

    `after` is the purpose of another side stream to follow.
    """
    index = torch.accelerator.current_device_index()
    current, stream = torch.accelerator.current_stream(device), _side_stream(device, purpose)
    _follow(stream, current)
    if after:
        _follow(stream, _side_stream(device, after))
    torch.accelerator.set_stream(stream)
    try:
        yield stream
    finally:
        torch.accelerator.set_stream(current)
        if index != device.index:
            torch.accelerator.set_device_index(index)
