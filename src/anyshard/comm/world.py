"""The job that this process belongs to: PyTorch's default process group, if there is one."""

from __future__ import annotations

import enum
import threading
from typing import Any

import torch.distributed as dist

from anyshard.comm.call import Ranks
from anyshard.comm.job import Group, Job
from anyshard.comm.launch import start_default_group
from anyshard.errors import InvalidTypeError, InvalidValueError, name_ranks
from anyshard.geometry.from_torch import as_mesh
from anyshard.runtime import devices, torch_private


class _Local(enum.Enum):
    LOCAL = "this process alone"


LOCAL = _Local.LOCAL

_lock = threading.Lock()
_channels: dict[str, tuple[object, Job]] = {}


def current_job(channel: str = "main") -> Job:
    """The default group's ranks. Never waits for them. With no group, a job of one.

    Each channel has connections of its own, so calls on one may run beside calls on another.
    """
    group = dist.group.WORLD
    with _lock:
        owner, peers = _channels.get(channel, (None, None))
        if peers is None or owner is not group:
            if peers is not None:
                peers.close()
            peers = _join(channel)
            _channels[channel] = group, peers
    return peers


def _join(channel: str) -> Job:
    if not dist.is_initialized():
        return Job(None, 0, 1)
    store = dist.PrefixStore(f"anyshard/{channel}", torch_private.default_store())
    backends = {d: b for d, b in default_backends().items() if b in ("nccl", "xccl") and d != "cpu"}
    is_fake = dist.get_backend() == "fake"
    return Job(None if is_fake else store, dist.get_rank(), dist.get_world_size(), backends)


def default_backends() -> dict[str, str]:
    """The default group's backend for each device type."""
    return dict(entry.split(":") for entry in dist.get_backend_config().split(","))


def start(device_type: str) -> Job:
    """Starts the default group if need be, and selects this rank's device."""
    if not dist.is_initialized():
        start_default_group(device_type)
    peers = current_job()
    devices.claim_device(device_type, peers.rank)
    return peers


def as_group(group: Any) -> Group:
    """What a `group=` argument stands for."""
    is_own = isinstance(group, dist.ProcessGroup) and group is not dist.group.WORLD
    name = str(group.group_name) if is_own and not group.group_name.startswith("anyshard") else ""
    return Group(current_job(), _ranks_of(group), name)


def _ranks_of(group: Any) -> Ranks:
    """The ranks that `group=` stands for, sorted. This rank must be among them."""
    peers = current_job()
    if group is None:
        return peers.everyone
    if group is LOCAL:
        return (peers.rank,)
    if isinstance(group, dist.ProcessGroup):
        ranks = dist.get_process_group_ranks(group)
    else:
        try:
            ranks = list(as_mesh(group).ranks)
        except InvalidTypeError:
            raise InvalidTypeError(
                "group must be a mesh, a process group that this rank is in, anyshard.LOCAL or "
                f"None, not {group!r}"
            ) from None
    if peers.rank not in ranks:
        raise InvalidValueError(
            f"rank {peers.rank} is not in the group ({name_ranks(ranks)}), so it must not call"
        )
    return tuple(sorted(ranks))
