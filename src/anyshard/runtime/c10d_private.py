"""The private PyTorch names behind process groups and their collectives."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from anyshard import settings
from anyshard.private_names import private

_C10D = "torch.distributed.distributed_c10d"
_registry = private(f"{_C10D}:_world")
_new_group = private(f"{_C10D}:_new_process_group_helper")
_default_timeout = private(f"{_C10D}:_get_default_timeout")
_storage_at = private("torch._C:_construct_storage_from_data_pointer")
default_store: Callable[[], dist.Store] = private(f"{_C10D}:_get_default_store")

Counters = dict[tuple[str, str], Callable[[], int]]


def registered_group(
    ranks: Sequence[int], backend: str, options: Any, store: dist.Store, name: str
) -> dist.ProcessGroup:
    """A group that c10d knows, made by its members alone under a name that they choose.

    `dist.new_group` can't do this: it names groups by counting them, so all ranks must make all.
    """
    world: Any = dist.group.WORLD
    bound = world.bound_device_id
    world.bound_device_id = None  # or c10d splits the world's communicator, which needs every rank
    try:
        group, _ = _new_group(
            len(ranks),
            ranks.index(dist.get_rank()),
            list(ranks),
            dist.Backend(backend),
            store,
            c10d.GroupName(name),
            backend_options=options,
            timeout=_default_timeout(dist.Backend(backend)),
            group_desc="anyshard_mesh",
        )
    finally:
        world.bound_device_id = bound
    _registry.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    assert isinstance(group, dist.ProcessGroup)
    return group


def is_registered(group: dist.ProcessGroup) -> bool:
    """False once the group has been destroyed."""
    return group in _registry.pg_map


def standalone_group(
    backend: str,
    device: torch.device,
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    host: str = "127.0.0.1",
    is_lazy: bool = False,
    name: str = "",
    members: Sequence[int] = (),
) -> dist.ProcessGroup:
    """A Gloo, NCCL or XCCL group that needs no default group, and that c10d does not list.

    `name` and `members` are for PyTorch's flight recorder.
    """
    made_by, group = getattr(c10d, _class_name(backend)), dist.ProcessGroup(store, rank, size)
    if backend == "gloo":
        # A lazy device connects two ranks when they first talk, not every pair at once.
        interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        options = made_by._Options()
        options._timeout = timeout
        options._devices = [
            made_by.create_device(interface=each, lazy_init=is_lazy) for each in interfaces
        ] or [made_by.create_device(hostname=host, lazy_init=is_lazy)]
        engine = made_by(store, rank, size, options)
    else:
        options = made_by.Options()
        options._timeout, options.group_name = timeout, name
        options.global_ranks_in_group = list(members)
        if hasattr(options, "lazy_init"):  # the rewritten backend, which has taken the old name
            options.lazy_init = True  # or it would connect before it can be aborted
            group.bound_device_id = device  # or it would guess its device from the rank
        # This setting, read only here, does without NCCL's watchdog, which would end the process at
        # a failure. It also makes a work's `wait` block the host: see `follow`.
        with settings.temporarily(TORCH_NCCL_BLOCKING_WAIT="1"):
            engine = made_by(store, rank, size, options)
    kind = dist.Backend.backend_type_map[backend]
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, engine)
    return group


def _class_name(backend: str) -> str:
    return "ProcessGroupGloo" if backend == "gloo" else f"ProcessGroup{backend.upper()}"


def library_version(backend: str) -> str:
    """The release of NCCL that this process has loaded, which may not be that of PyTorch's build.

    It is empty for another backend.
    """
    read = getattr(getattr(c10d, _class_name(backend), None), "get_runtime_nccl_version", tuple)
    return ".".join(map(str, read()))


def batched(group: Any, device: torch.device, launch: Callable[[], object]) -> Any:
    """Runs the sends and receives that `launch` starts as one batch, and returns its work."""
    group._start_coalescing(device)
    try:
        launch()
    except BaseException:
        # An open batch belongs to the thread, and would hold back all its later collectives.
        with suppress(RuntimeError):
            if (work := group._end_coalescing(device)) is not None:
                follow(work)
        raise
    return group._end_coalescing(device)


def unrecorded(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a contiguous tensor, on a storage that neither owns them nor can be recorded.

    c10d records what it sends and receives on a stream of its own, and the allocator can't use that
    memory again until the device has caught up. The caller must keep `tensor` until `follow`.
    """
    if tensor.is_cuda and torch.cuda.get_allocator_backend() != "native":
        return tensor  # cudaMallocAsync's allocator refuses a storage that it has not made
    storage = _storage_at(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return tensor.new_empty(0, dtype=torch.uint8).set_(storage, 0, (tensor.nbytes,), (1,))


def follow(work: Any) -> None:
    """Has the current stream wait for a work of a `standalone_group`, and the host not."""
    try:
        work.block_current_stream()
    except RuntimeError:  # a backend without it
        work.wait()


def _in_stream(options: Any, op: Any = None) -> Any:
    """Options with which an accelerator runs a collective on the current stream, like a kernel."""
    options.asyncOp = False
    if op is not None:
        options.reduceOp = op
    return options


def all_gather_single(group: Any, whole: torch.Tensor, own: torch.Tensor) -> Any:
    return group._allgather_base(whole, own, _in_stream(c10d.AllgatherOptions()))


def reduce_scatter_single(group: Any, own: torch.Tensor, whole: torch.Tensor, op: Any) -> Any:
    return group._reduce_scatter_base(own, whole, _in_stream(c10d.ReduceScatterOptions(), op))


def all_reduce_single(group: Any, tensor: torch.Tensor, op: Any) -> Any:
    return group.allreduce([tensor], _in_stream(c10d.AllreduceOptions(), op))


class _Marker(list[Any]):
    """An empty list that can be watched."""


def at_destruction(callback: Callable[[], None]) -> None:
    """Has `dist.destroy_process_group()` call `callback`, when it clears c10d's registry."""
    marker = _registry.tags_to_pg.setdefault("anyshard", _Marker())
    weakref.finalize(marker, callback).atexit = False


def operations_so_far() -> int:
    """How many operations this rank has started on the default group; 0 if that doesn't count."""
    group: Any = torch.distributed.group.WORLD
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def operation_counters(among: Callable[[Any], bool] = lambda ranks: True) -> Counters:
    """Functions that tell how many operations this rank has started on each of c10d's groups.

    They are keyed by the group's name and device type. `among` chooses groups by their ranks.
    """
    counters: Counters = {}
    for group, name in list(_registry.pg_names.items()):
        if not among(_registry.pg_group_ranks.get(group, ())):
            continue
        for device in group._device_types:
            with suppress(RuntimeError):  # not every backend counts
                backend = group._get_backend(device)
                backend._get_sequence_number_for_group()
                counters[name, device.type] = backend._get_sequence_number_for_group
    return counters
