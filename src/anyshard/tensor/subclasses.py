"""Tensor subclasses that keep their data in inner tensors, such as torchao's weights.

Such a *wrapper* can be a parameter of `fully_shard` if it has FSDP2's all-gather extension. Its
shard is then a DTensor whose local tensor is a wrapper too.
"""

from __future__ import annotations

from typing import Any

import torch

_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_CACHED_SCALE = "_precomputed_scale"  # what torchao works out from a weight after each step


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not _NO_DISPATCH


def has_extension(tensor: torch.Tensor) -> bool:
    """Whether the tensor says for itself what an all-gather sends, and what it makes of that."""
    return hasattr(tensor, "fsdp_pre_all_gather")


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """A wrapper's tensors, by their attributes. It is empty if the wrapper does not list them."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold the data of a wrapper, or a plain tensor itself."""
    if not is_wrapper(tensor):
        return [tensor]
    return [plain for inner in inner_tensors(tensor).values() for plain in plain_tensors(inner)]


def master_weight(tensor: torch.Tensor) -> torch.Tensor | None:
    """The values of a wrapper that changes only how they are sent or multiplied, as float8's does.

    None for any other tensor.
    """
    if not has_extension(tensor):
        return None
    inner = [each for name, each in inner_tensors(tensor).items() if name != _CACHED_SCALE]
    if len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype):
        return inner[0]
    return None


def with_master_weight(wrapper: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A new wrapper like this one, on the device of `values` and with a copy of them."""
    new = torch.empty_like(wrapper.detach(), device=values.device)
    new.copy_(values.detach())
    return new


def drop_cached_scale(wrapper: torch.Tensor) -> None:
    """For when its values change. torchao then finds the scale again, at each gather."""
    if _CACHED_SCALE in vars(wrapper):
        setattr(wrapper, _CACHED_SCALE, None)


def chunk_of(wrapper: torch.Tensor, dim: int, count: int, index: int) -> torch.Tensor:
    """A copy of one of `count` chunks of a wrapper, by the operators that FSDP2 asks of it."""
    chunks = torch.chunk(wrapper, count, dim)
    if index >= len(chunks):
        return wrapper.new_zeros([0 if d == dim else n for d, n in enumerate(wrapper.shape)])
    copy = wrapper.new_zeros(chunks[index].shape)  # clone() would quantise NF4 again
    copy.copy_(chunks[index])
    return copy
