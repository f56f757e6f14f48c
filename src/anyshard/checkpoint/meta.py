"""Gives memory to the meta tensors that a load fills."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch

from anyshard.comm.device_mesh import device_of
from anyshard.errors import InvalidValueError
from anyshard.runtime import devices, memory
from anyshard.state.describe import LocalState
from anyshard.state.walk import name_key
from anyshard.tensor.local import as_local
from anyshard.tensor.materialize import become, materialize


def initialise_buffers(modules: Iterable[torch.nn.Module], asked: LocalState) -> None:
    """Buffers that are not persistent are in no checkpoint, so they get their initial values."""
    known = {id(leaf.value) for leaf in asked.leaves.values()}
    for module in modules:
        if any(buffer.is_meta and id(buffer) not in known for buffer in module.buffers()):
            try:
                materialize(module)
            except InvalidValueError as error:
                raise InvalidValueError(
                    "the checkpoint is loaded, but it cannot have buffers that are not persistent. "
                    f"When materialize(model) ran for them, {error}"
                ) from None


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
            new = torch.empty_like(leaf.value, device=default if home.type == "meta" else home)
            for part in as_local(new, key).shards.parts:
                memory.prefer_huge_pages(part)
        old = leaf.value
        new = torch.nn.Parameter(new, False) if isinstance(old, torch.nn.Parameter) else new
        vars(new).update(vars(old) | vars(new))
        become(old, new.requires_grad_(old.requires_grad), name_key(key))
    return True
