"""Uses of the private PyTorch names that distributed autograd and RPC's profiling need."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import profiler

LeafNode: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def set_node_number(node: Any, number: int) -> None:
    """Of the nodes that are ready, autograd runs the one with the highest number."""
    node._set_sequence_nr(number)


def has_accumulation_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor that need not be coalesced."""
    return tensor._indices(), tensor._values()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def end_with(span: profiler.record_function, future: torch.futures.Future[Any]) -> None:
    """Has an open span end when `future` is done, and not at the end of its block."""
    span._call_end_callbacks_on_future(future)
