"""The job that this process belongs to: PyTorch's default process group, if there is one."""

from __future__ import annotations

import enum
import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from anyshard import settings
from anyshard.comm.call import Ranks
from anyshard.comm.deadlock_watch import DeadlockWatch
from anyshard.comm.job import Group, Job
from anyshard.errors import InvalidTypeError, InvalidValueError, explaining, name_ranks
from anyshard.geometry.from_torch import as_mesh
from anyshard.net import addresses
from anyshard.net.rendezvous import job_store
from anyshard.net.stores import host_of
from anyshard.runtime import (
    c10d_private,
    devices,
    interrupts,
)


class _Local(enum.Enum):
    LOCAL = "this process alone"


LOCAL = _Local.LOCAL

_lock = threading.Lock()
_named: dict[str, tuple[weakref.ref[Any], Group]] = {}  # process groups, until they are destroyed
_current: tuple[object, Job | None] = None, None  # the default group, and the job made for it


def current_job() -> Job:
    """The default group's ranks. Never waits for them. With no group, a job of one."""
    global _current
    group, (owner, job) = dist.group.WORLD, _current
    if job is not None and owner is group:
        return job
    with _lock:
        owner, job = _current
        if job is None or owner is not group:
            if job is not None:
                job.close()
                _named.clear()
            _current = group, (job := _join())
    return job


@explaining()
def _join() -> Job:
    if not dist.is_initialized():
        return Job(None, 0, 1)
    store = dist.PrefixStore("anyshard/main", c10d_private.default_store())
    backends = {
        device_type: library
        for device_type, backend in default_backends().items()
        for library in ("nccl", "xccl")
        if backend.startswith(library) and device_type != "cpu"  # such as nccl2 and nccl-legacy
    }
    is_fake = dist.get_backend() == "fake"
    job = Job(None if is_fake else store, dist.get_rank(), dist.get_world_size(), backends)
    if job.shared.connections is not None:
        interrupts.start_counting(job)
        job.component(DeadlockWatch).start()
    c10d_private.at_destruction(job.leave)
    return job


def default_backends() -> dict[str, str]:
    """The default group's backend for each device type."""
    return dict(entry.split(":") for entry in dist.get_backend_config().split(","))


def start(device_type: str) -> Job:
    """Starts the default group if need be, and selects this rank's device."""
    if not dist.is_initialized():
        start_default_group(device_type, *job_store())
    job = current_job()
    devices.claim_device(device_type, job.rank)
    job.component(DeadlockWatch).follow_current_stream()
    return job


@explaining()
def start_default_group(device_type: str, store: dist.Store, rank: int, size: int) -> None:
    """With the results of `job_store`. Collective."""
    backend = "gloo"
    if device_type != "cpu" and (own := devices.default_backend(device_type)) != "gloo":
        backend = f"cpu:gloo,{device_type}:{own}"
    with gloo_settings(addresses.job_host(host_of(store)), device_type):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def gloo_settings(host: str, device_type: str) -> AbstractContextManager[None]:
    """For making a group for the program, whose Gloo is to listen on `host`.

    Beside an accelerator's backend Gloo is seldom used, so it connects two ranks only once they
    talk. Otherwise each rank would have a socket for every other.
    """
    variables = addresses.gloo_variables(host)
    if device_type != "cpu":
        variables["TORCH_GLOO_LAZY_INIT"] = os.environ.get("TORCH_GLOO_LAZY_INIT", "1")
    return settings.temporarily(**variables)


def as_group(group: Any) -> Group:
    """What a `group=` argument stands for."""
    is_own = isinstance(group, dist.ProcessGroup) and group is not dist.group.WORLD
    name = str(group.group_name) if is_own and not group.group_name.startswith("anyshard") else ""
    job, ranks = current_job(), _ranks_of(group)
    found = job.group(ranks, name, is_own=len(ranks) < job.size)
    if name and name not in _named:
        for old, (reference, ours) in list(_named.items()):
            if (theirs := reference()) is None or not c10d_private.is_registered(theirs):
                _named.pop(old, None)
                ours.release()
        _named[name] = weakref.ref(group), found
    return found


def barrier(group: Any = None) -> None:
    """Waits for every rank of `group`, and puts them back in step. Collective.

    Call it after catching KeyboardInterrupt, or an error that not every rank met in the same call.
    Until then, calls that might pair with the wrong one on another rank raise `MismatchError`.
    A call that another rank is still in, and that this one has not made, raises there.

    `group` is the whole job by default, a mesh, a process group, or `LOCAL`.
    """
    as_group(group).barrier()


def _ranks_of(group: Any) -> Ranks:
    """The ranks that `group=` stands for, sorted. This rank must be among them."""
    job = current_job()
    if group is None:
        return job.everyone
    if group is LOCAL:
        return (job.rank,)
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
    if job.rank not in ranks:
        raise InvalidValueError(
            f"rank {job.rank} is not in the group ({name_ranks(ranks)}), so it must not call"
        )
    return tuple(sorted(ranks))
