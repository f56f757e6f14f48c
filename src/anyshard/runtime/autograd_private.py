"""Uses of the private PyTorch names that distributed autograd and RPC's profiling need."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

LeafNode: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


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
    for entry in list(registry._module_state_mapping.values()) if registry else ():
        state = entry()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, groups or [getattr(state, "_fsdp_param_group", None)]):
            found |= {getattr(each, "_unsharded_param", None) for each in group.fsdp_params}
    return {each for each in found if each is not None}


def before_backward_calls(check: Callable[[], None]) -> None:
    """Has `check` run at the start of every `backward()`, but not of `torch.autograd.grad`."""
    run = torch.autograd._engine_run_backward

    def checked(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):
            check()
        return run(*args, **kwargs)

    torch.autograd._engine_run_backward = checked


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor that need not be coalesced."""
    return tensor._indices(), tensor._values()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def end_with(span: profiler.record_function, future: torch.futures.Future[Any]) -> None:
    """Has an open span end when `future` is done, and not at the end of its block."""
    span._call_end_callbacks_on_future(future)
