"""Uses of the private PyTorch names by which a program's operators are watched and replaced."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

DispatchMode: Any = _python_dispatch.TorchDispatchMode
leaves, map_only = _pytree.tree_leaves, _pytree.tree_map_only
no_torch_function: Any = torch._C._disabled_torch_function_impl


def hollow(cls: type[torch.Tensor], like: torch.Tensor, device: torch.device) -> Any:
    """An instance of `cls` with no memory, and the sizes, strides and dtype of `like`."""
    make = torch.Tensor._make_wrapper_subclass
    offset = like.storage_offset()
    return make(cls, like.shape, like.stride(), offset, dtype=like.dtype, device=device)


def is_composite(func: Any) -> bool:
    """Whether an operator is only ever made of others. Modes see those under inference mode."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return func.namespace == "aten" and bool(func.has_kernel_for_dispatch_key(key))


def result_count(func: Any) -> int:
    return len(func._schema.returns)
