"""Every use of a private PyTorch name. `tests/test_private.py` fails when one of them changes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.autograd import profiler
from torch.distributed import distributed_c10d as c10d

T = TypeVar("T", bound=torch.Tensor)

disabled_torch_function: Any = torch._C._disabled_torch_function_impl
foreach_copy: Callable[[list[torch.Tensor], list[torch.Tensor]], Any] = torch._foreach_copy_


def wrapper_tensor(
    cls: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> T:
    """A tensor of class `cls` with no storage, whose operators go to `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def profiler_range(name: str) -> AbstractContextManager[Any]:
    """A named range, if a profiler is running: `record_function` costs 10 us even when none is."""
    return torch.profiler.record_function(name) if profiler._is_profiler_enabled else nullcontext()


def default_store() -> dist.Store:
    return c10d._get_default_store()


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
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            list(ranks),
            dist.Backend(backend),
            store,
            c10d.GroupName(name),
            backend_options=options,
            timeout=c10d._get_default_timeout(dist.Backend(backend)),
            group_desc="anyshard_mesh",
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    assert isinstance(group, dist.ProcessGroup)
    return group


def is_registered(group: dist.ProcessGroup) -> bool:
    """False once the group has been destroyed."""
    return group in c10d._world.pg_map


def standalone_group(
    backend: str,
    device: torch.device,
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    host: str | None = None,
) -> dist.ProcessGroup:
    """A Gloo, NCCL or XCCL group that needs no default group, and that c10d does not list."""
    made_by = getattr(
        c10d, "ProcessGroupGloo" if backend == "gloo" else f"ProcessGroup{backend.upper()}"
    )
    if backend == "gloo" and host is not None:
        options = made_by._Options()
        options._devices, options._timeout = [made_by.create_device(hostname=host)], timeout
        engine = made_by(store, rank, size, options)
    elif backend == "gloo":
        engine = made_by(store, rank, size, timeout=timeout)
    else:
        options = made_by.Options()
        options._timeout = timeout
        # This setting, read only here, makes a failure an exception from `wait`. Without it, NCCL's
        # watchdog thread would end the process.
        with _variable("TORCH_NCCL_BLOCKING_WAIT", "1"):
            engine = made_by(store, rank, size, options)
    kind = dist.Backend.backend_type_map[backend]
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, engine)
    return group


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def batched(group: Any, device: torch.device, launch: Callable[[], object]) -> Any:
    """Runs the sends and receives that `launch` starts as one batch, and returns its work."""
    group._start_coalescing(device)
    launch()
    return group._end_coalescing(device)


def all_gather_single(group: Any, whole: torch.Tensor, own: torch.Tensor) -> Any:
    return group._allgather_base(whole, own)


def reduce_scatter_single(group: Any, own: torch.Tensor, whole: torch.Tensor) -> Any:
    return group._reduce_scatter_base(own, whole)


def root_mesh(mesh: Any) -> Any:
    """The PyTorch mesh that `mesh` was sliced from, or itself."""
    return mesh._get_root_mesh()


def mesh_without_groups(device_type: str, ranks: torch.Tensor, names: Any) -> Any:
    """A PyTorch mesh for a rank that is outside it."""
    return dist.DeviceMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False)


def strided_shard(dim: int, split_factor: int) -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=split_factor)


def dtensor_local(dtensor: Any) -> torch.Tensor:
    """A DTensor's own local tensor; `to_local()` gives a view of it, and costs more."""
    local: torch.Tensor = dtensor._local_tensor
    return local
