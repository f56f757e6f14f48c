"""Turns a tensor on the meta device into a real one, while the Python object stays the same."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anyshard.errors import InvalidValueError
from anyshard.move.shards import Shards
from anyshard.runtime import tensor_private
from anyshard.tensor.base import OWN_ATTRIBUTES
from anyshard.tensor.local import LocalTensor
from anyshard.tensor.sharded import ShardedTensor


def empty_sharded_like(local: LocalTensor, device: torch.device) -> ShardedTensor:
    """A ShardedTensor with this layout. It dispatches no operator, as a model has thousands."""
    assert local.sharding is not None
    shards = Shards.empty(local.shards.holding, local.dtype, device)
    return ShardedTensor(local.shape, local.sharding, shards)


def with_attributes_of(original: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A new `tensor`, with the user's attributes of `original`, and a parameter if that is one."""
    if isinstance(original, nn.Parameter):
        make = tensor_private.make_parameter if type(tensor) is ShardedTensor else nn.Parameter
        tensor = make(tensor, original.requires_grad)
    skipped = {*vars(tensor), *OWN_ATTRIBUTES}
    vars(tensor).update({k: v for k, v in vars(original).items() if k not in skipped})
    return tensor


class WithoutInitialisers(TorchFunctionMode):
    """Skips `torch.nn.init` on meta tensors, where it sets nothing and takes a third of a build."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = (kwargs or {}).get("tensor")
        if (
            getattr(func, "__module__", None) == "torch.nn.init"
            and tensor is not None
            and tensor.is_meta
        ):
            return tensor
        return func(*args, **(kwargs or {}))


def become(meta: torch.Tensor, real: torch.Tensor, name: str) -> None:
    """Gives a meta tensor the contents of `real`. The object stays, so ties and optimizers hold."""
    if type(real) in (torch.Tensor, nn.Parameter):
        real.__class__ = type(meta)  # which may be a subclass
    try:
        torch.utils.swap_tensors(meta, real)
    except RuntimeError as error:
        raise InvalidValueError(
            f"{name} cannot leave the meta device while a view of it, a weak reference to it or a "
            "graph that used it is alive; drop those first"
        ) from error
