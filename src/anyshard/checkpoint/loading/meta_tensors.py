"""Gives memory to the meta tensors that a load fills."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping

import torch

from anyshard.comm.device_mesh import device_of
from anyshard.errors import InvalidValueError
from anyshard.runtime import devices, memory
from anyshard.state.describe import LocalState
from anyshard.state.walk import name_key
from anyshard.tensor.local import LocalTensor, as_local
from anyshard.tensor.materialize import initialise_emptied, materialize_some
from anyshard.tensor.meta import become, empty_sharded_like, with_attributes_of
from anyshard.tensor.sharded import ShardedTensor


def initialise_rest(
    modules: Iterable[torch.nn.Module], asked: LocalState, optional: Iterable[torch.Tensor]
) -> None:
    """Gives initial values to `optional`, and to the buffers that are in no checkpoint."""
    known = {id(leaf.value) for leaf in asked.leaves.values()}
    wanted = {id(tensor) for tensor in optional if tensor.is_meta}
    for module in modules:
        own = {id(b) for b in module.buffers() if b.is_meta and id(b) not in known}
        try:
            if own or wanted:
                materialize_some(module, own | wanted)
            initialise_emptied(module)
        except InvalidValueError as error:
            raise InvalidValueError(
                "the checkpoint is loaded, but it cannot have buffers that are not persistent. "
                f"When materialize(model) ran for them, {error}"
            ) from None


class PlaceholderTensors:
    """Meta tensors below load hooks. Only the hooks know which get values, so all get memory."""

    def __init__(self) -> None:
        self._made: dict[str, torch.Tensor] = {}

    def allocate(self, local: LocalState, tensors: Mapping[str, torch.Tensor]) -> bool:
        self._made = {key: tensor for key, tensor in tensors.items() if tensor.is_meta}
        if not allocate(local, self._made):
            return False
        for key, tensor in self._made.items():
            for part in as_local(tensor, key).shards.parts:
                part.detach().fill_(torch.nan if part.is_floating_point() else 0)
        return True

    def unset(self, sourced: Container[str]) -> list[str]:
        """Those with no source of their own that are still as `allocate` left them, here."""
        known = {id(tensor) for key, tensor in self._made.items() if key in sourced}
        return [
            key
            for key, tensor in self._made.items()
            if id(tensor) not in known
            if any(part.isnan().any() for part in as_local(tensor, key).shards.parts)
        ]

    def put_back(self, keys: Iterable[str]) -> None:
        for key in keys:
            if (tensor := self._made.get(key)) is not None and not tensor.is_meta:
                _replace(tensor, torch.empty_like(tensor.detach(), device="meta"), key)


def allocate(local: LocalState, keys: Collection[str]) -> bool:
    """Allocates those of `keys` that are on the meta device, in place, and says if any was."""
    wanted = {local.ties.get(key, key) for key in keys if local.leaves[key].value.is_meta}
    if not wanted:
        return False
    homes = [
        device_of(tensor.sharding.mesh, devices.CPU) if tensor.sharding else tensor.device
        for tensor in local.tensors.values()
    ]
    default = next(
        filter(devices.is_accelerator, [*homes, torch.get_default_device()]), devices.CPU
    )
    for (key, leaf), home in zip(local.leaves.items(), homes, strict=True):
        if (owner := local.ties.get(key, key)) not in wanted or not leaf.value.is_meta:
            continue
        if owner != key:  # another object on the same memory
            new = local.leaves[owner].value.detach()
        else:
            new = _empty_like(
                leaf.value, local.tensors[key], default if home.type == "meta" else home
            )
        _replace(leaf.value, new, key)
    return True


def _empty_like(tensor: torch.Tensor, local: LocalTensor, device: torch.device) -> torch.Tensor:
    if type(tensor) is ShardedTensor:
        return empty_sharded_like(local, device)
    for part in as_local(new := torch.empty_like(tensor, device=device), "a target").shards.parts:
        memory.prefer_huge_pages(part)
    return new


def _replace(old: torch.Tensor, new: torch.Tensor, key: str) -> None:
    new = with_attributes_of(old, new)
    become(old, new.requires_grad_(old.requires_grad), name_key(key))
