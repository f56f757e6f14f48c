"""Makes PyTorch's ways to and from a full state dict work on ShardedTensors.

They know DTensors by their class, and would take a ShardedTensor for a plain, whole tensor. They
pass over a DTensor with no dims too, since FSDP2 has no such parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from anyshard import patches
from anyshard.comm.device_mesh import as_device_mesh
from anyshard.comm.world import current_job
from anyshard.errors import InvalidValueError
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Placement
from anyshard.runtime.containers import map_leaves
from anyshard.tensor.base import ShapeError
from anyshard.tensor.dtensor import is_dtensor, their_placements
from anyshard.tensor.sharded import ShardedTensor, distribute_tensor

State = dict[str, Any]


# The method by which a sharded module registers its shards, in place of any unsharded parameters.
REGISTER_SHARDS = "_anyshard_register_shards"


def preparing_the_model(start: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `start(model, optimizers, ..., options=)`, with which each of PyTorch's calls begins.

    They match `named_parameters()` with what the optimizer holds, so the shards must be registered.
    """

    def wrapper(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        for module in model.modules():
            if hasattr(type(module), REGISTER_SHARDS):
                getattr(module, REGISTER_SHARDS)()
        is_full = getattr(kwargs.get("options"), "full_state_dict", False)
        if is_full and any(map(_is_unknown_to_pytorch, (*model.parameters(), *model.buffers()))):
            patches.FULL_STATE_DICTS.install(*full_state_wrappers())
        return start(model, *args, **kwargs)

    return wrapper


def full_state_wrappers() -> tuple[Callable[..., Any], ...]:
    """A wrapper for each target of `patches.FULL_STATE_DICTS`."""
    return _gathering, _broadcasting, _on_arrival, _distributing


def _is_unknown_to_pytorch(x: Any) -> bool:
    return isinstance(x, ShardedTensor) or _is_scalar_dtensor(x)


def _gathering(gather: Callable[..., State]) -> Callable[..., State]:
    def wrapper(state: State, **options: Any) -> State:
        receivers, to_cpu = options.get("ranks_only", ()), options.get("cpu_offload", False)

        def made_whole(x: Any) -> Any:
            if not isinstance(x, ShardedTensor):
                return x
            whole = _whole(x, receivers)
            return whole.cpu() if to_cpu and whole is not None else whole

        return gather(map_leaves(made_whole, state), **options)

    return wrapper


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
        self._sharded = {key: x for key, x in state.items() if _is_unknown_to_pytorch(x)}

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
    def wrapper(full: State, local: State, *args: Any, **kwargs: Any) -> None:
        broadcast(full, targets := _Targets(local), *args, **kwargs)
        targets.finish(local)

    return wrapper


def _on_arrival(arrival: Callable[..., None]) -> Callable[..., None]:
    """Cuts each tensor as it comes, so that no rank holds all of them whole."""

    def wrapper(local: State, keys: list[str], *args: Any, **kwargs: Any) -> None:
        arrival(local, keys, *args, **kwargs)
        if isinstance(local, _Targets):
            local.shard(keys)

    return wrapper


def _distributing(distribute: Callable[..., None]) -> Callable[..., None]:
    def wrapper(full: State, local: State, *args: Any, **kwargs: Any) -> None:
        targets = _Targets(local)
        for key, value in full.items():
            distribute({key: value}, targets, *args, **kwargs)
            targets.shard([key])
        targets.finish(local)

    return wrapper


def copying_scalars(allocate: Callable[..., State]) -> Callable[..., State]:
    """Makes staging copy scalar DTensors, or a background save would read them as they change."""

    def own(x: Any) -> Any:
        return x.detach().to("cpu", copy=True) if _is_scalar_dtensor(x) else x

    def wrapper(state: State, *args: Any, **kwargs: Any) -> State:
        return allocate(map_leaves(own, state), *args, **kwargs)

    return wrapper


def taking_our_layouts(theirs: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wraps `distribute_tensor` so that our placements give a ShardedTensor."""

    def wrapper(
        tensor: torch.Tensor, device_mesh: Any = None, placements: Any = None, **options: Any
    ) -> torch.Tensor:
        is_ours = isinstance(device_mesh, Mesh)
        if any(isinstance(placement, Placement) for placement in placements or ()):
            return distribute_tensor(tensor, device_mesh, placements, **options)
        mesh = as_device_mesh(device_mesh).to_torch() if is_ours else device_mesh
        return theirs(tensor, mesh, placements, **options)

    return wrapper


def converting_placements(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def wrapper(*args: Any, **kwargs: Any) -> torch.Tensor:
        if "placements" in kwargs:
            kwargs["placements"] = their_placements(kwargs["placements"])
        return make(*args, **kwargs)

    return wrapper
