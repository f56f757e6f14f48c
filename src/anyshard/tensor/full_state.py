"""Makes PyTorch's ways to and from a full state dict work on ShardedTensors.

They know DTensors by their class, and would take a ShardedTensor for a plain, whole tensor. They
pass over a DTensor with no dims too, since FSDP2 has no such parameters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from anyshard.comm.device_mesh import as_device_mesh
from anyshard.comm.world import current_job
from anyshard.errors import InvalidValueError
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Placement
from anyshard.runtime import dtensor_patches
from anyshard.tensor.base import ShapeError
from anyshard.tensor.dtensor import is_dtensor, their_placements
from anyshard.tensor.sharded import ShardedTensor, distribute_tensor

State = dict[str, Any]


def _gathering(gather: Callable[..., State]) -> Callable[..., State]:
    @functools.wraps(gather)
    def wrapper(state: State, **options: Any) -> State:
        receivers, to_cpu = options.get("ranks_only", ()), options.get("cpu_offload", False)

        def made_whole(x: Any) -> Any:
            if not isinstance(x, ShardedTensor):
                return x
            whole = _whole(x, receivers)
            return whole.cpu() if to_cpu and whole is not None else whole

        return gather(_mapped(made_whole, state), **options)

    return wrapper


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, each) for each in value)
    return function(value)


def _is_scalar_dtensor(x: Any) -> bool:
    return is_dtensor(x) and not x.ndim


def _whole(x: ShardedTensor, receivers: Sequence[int]) -> torch.Tensor | None:
    """All of `x` on the `receivers`, or on every rank if there are none. Collective."""
    rank, mesh = current_job().rank, x.sharding.mesh
    is_receiver = not receivers or rank in receivers
    if is_receiver and rank not in mesh:
        raise InvalidValueError(
            f"rank {rank} is outside the mesh of {x}, so PyTorch's full state dict can't have "
            "its values; use anyshard.full_state_dict"
        )
    if len(receivers) == 1 and receivers[0] in mesh:
        return x.gather(receivers[0])
    whole = x.full_tensor().detach()
    return whole if is_receiver else None


class _Targets(State):
    """A state dict whose ShardedTensors PyTorch replaces with whole tensors, which are then cut."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._sharded = {
            k: x for k, x in state.items() if isinstance(x, ShardedTensor) or _is_scalar_dtensor(x)
        }

    def shard(self, keys: Iterable[str]) -> None:
        for key in keys:
            old, whole = self._sharded.get(key), self.get(key)
            if old is None or not isinstance(whole, torch.Tensor):
                continue
            if isinstance(whole, ShardedTensor) or is_dtensor(whole):
                continue
            if whole.shape != old.shape:
                raise ShapeError(
                    f"the full state dict's {key!r} has shape {tuple(whole.shape)}, but is to be "
                    f"loaded into {old}"
                )
            self[key] = _filled(old, whole.detach())

    def finish(self, state: State) -> None:
        self.shard(self._sharded)
        state.clear()
        state.update(self)


def _filled(old: Any, whole: torch.Tensor) -> torch.Tensor:
    """`old` with these values, or a new tensor like it if it is on the meta device."""
    with torch.no_grad():
        target = ShardedTensor.from_dtensor(old) if is_dtensor(old) else old
        if old.is_meta:
            new = distribute_tensor(whole, target.sharding, src_data_rank=None)
            return new.to_dtensor() if is_dtensor(old) else new
        target.copy_(whole)
    return old  # type: ignore[no-any-return]


def _broadcasting(broadcast: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(broadcast)
    def wrapper(full: State, local: State, *args: Any, **kwargs: Any) -> None:
        broadcast(full, targets := _Targets(local), *args, **kwargs)
        targets.finish(local)

    return wrapper


def _on_arrival(arrival: Callable[..., None]) -> Callable[..., None]:
    """Cuts each tensor as it comes, so that no rank holds all of them whole."""

    @functools.wraps(arrival)
    def wrapper(local: State, keys: list[str], *args: Any, **kwargs: Any) -> None:
        arrival(local, keys, *args, **kwargs)
        if isinstance(local, _Targets):
            local.shard(keys)

    return wrapper


def _distributing(distribute: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(distribute)
    def wrapper(full: State, local: State, *args: Any, **kwargs: Any) -> None:
        targets = _Targets(local)
        for key, value in full.items():
            distribute({key: value}, targets, *args, **kwargs)
            targets.shard([key])
        targets.finish(local)

    return wrapper


def _copying_scalars(allocate: Callable[..., State]) -> Callable[..., State]:
    """Otherwise a save in the background would read a scalar DTensor while training changes it."""

    def own(x: Any) -> Any:
        return x.detach().to("cpu", copy=True) if _is_scalar_dtensor(x) else x

    @functools.wraps(allocate)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> State:
        return allocate(_mapped(own, state), *args, **kwargs)

    return wrapper


def _taking_ours(theirs: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """With our placements, as a ShardedTensor gives them, the result is a ShardedTensor too."""

    def wrapper(
        tensor: torch.Tensor, device_mesh: Any = None, placements: Any = None, **options: Any
    ) -> torch.Tensor:
        is_ours = isinstance(device_mesh, Mesh)
        if any(isinstance(placement, Placement) for placement in placements or ()):
            return distribute_tensor(tensor, device_mesh, placements, **options)
        mesh = as_device_mesh(device_mesh).to_torch() if is_ours else device_mesh
        return theirs(tensor, mesh, placements, **options)

    return wrapper


def _converting_placements(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(make)
    def wrapper(*args: Any, **kwargs: Any) -> torch.Tensor:
        if "placements" in kwargs:
            kwargs["placements"] = their_placements(kwargs["placements"])
        return make(*args, **kwargs)

    return wrapper


dtensor_patches.wrap_factories(_converting_placements)
dtensor_patches.wrap_full_state_dicts(_gathering, _broadcasting, _on_arrival, _distributing)
dtensor_patches.wrap_staging(_copying_scalars)
dtensor_patches.wrap_distribute_tensor(_taking_ours)
