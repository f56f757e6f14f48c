"""The private PyTorch names that RPC needs: for its futures, profiles and distributed autograd."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from anyshard.private_names import private

LeafNode: Any = private("torch._C:_functions.AccumulateGrad")
# What `then` and `collect_all` return, which is no `torch.futures.Future`.
AnyFuture: Any = private("torch._C:Future")


def raise_on_wait(future: torch.futures.Future[Any], check: Callable[[Any], None]) -> None:
    """Has PyTorch's own waits, such as `wait_all`, call `check` on the future's result."""
    future._set_unwrap_func(check)


def end_with(span: profiler.record_function, future: torch.futures.Future[Any]) -> None:
    """Has an open span end when `future` is done, and not at the end of its block."""
    span._call_end_callbacks_on_future(future)


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor that need not be coalesced."""
    return tensor._indices(), tensor._values()


def set_node_number(node: Any, number: int) -> None:
    """Of the nodes that are ready, autograd runs the one with the highest number."""
    node._set_sequence_nr(number)


def has_accumulation_hooks(node: Any) -> bool:
    """Whether Python code runs after a leaf's node has added to its `.grad`."""
    with node.register_hook(_nothing) as handle:
        return len(handle.hooks_dict_ref()) > 1 or bool(node.variable._post_accumulate_grad_hooks)


def _nothing(*_: Any) -> None:
    pass


def is_flat_parameter(leaf: torch.Tensor) -> bool:
    """Whether it is FSDP1's."""
    return getattr(leaf, "_is_flat_param", False)


def fsdp2_unsharded_parameters() -> set[torch.Tensor]:
    """Those of PyTorch's own `fully_shard`."""
    registry = sys.modules.get("torch.distributed._composable_state")
    found = set()
    if registry:
        for entry in list(registry._module_state_mapping.values()):
            if not type(state := entry()).__module__.startswith("torch."):  # as ours is not
                continue
            groups = getattr(state, "_fsdp_param_groups", None)
            for group in filter(None, groups or [getattr(state, "_fsdp_param_group", None)]):
                found |= {getattr(each, "_unsharded_param", None) for each in group.fsdp_params}
    return {each for each in found if each is not None}


def function_of(node: Any) -> Any:
    """The custom autograd Function that made a node, or None."""
    return getattr(type(node), "_forward_cls", None)
