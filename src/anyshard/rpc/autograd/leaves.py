"""How a backward pass takes the leaves' gradients for its context, and leaves `.grad` alone."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from anyshard import patches
from anyshard.errors import UnsupportedError
from anyshard.rpc.autograd import graph
from anyshard.rpc.contexts import Context
from anyshard.rpc.futures import record_events, wait_events
from anyshard.rpc.worker import StateError
from anyshard.runtime import (
    devices,
    rpc_private,
    tensor_private,
)

_HOOKED = "anyshard.rpc"

_ddp_modules: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_borrowed: set[torch.Tensor] = set()  # leaves whose `.grad` a pass is using
_lock = threading.Lock()


def start_noting_ddp_modules() -> None:
    """DDP averages what it finds in `.grad`, by hooks that Python can't see. So each is noted."""
    patches.DDP_FORWARD.install(_noting_module)


def undo_patches() -> None:
    patches.DDP_FORWARD.undo()
    patches.NESTED_BACKWARD.undo()


def _noting_module(forward: Callable[..., Any]) -> Callable[..., Any]:
    def noted_forward(module: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        _ddp_modules.add(module)
        return forward(module, *args, **kwargs)

    return noted_forward


def _refusing_nested_backward(run_engine: Callable[..., Any]) -> Callable[..., Any]:
    def run_unless_nested(*args: Any, **kwargs: Any) -> Any:
        runner = graph.here.runner
        if runner is not None and kwargs.get("accumulate_grad"):  # not `torch.autograd.grad`
            if runner.has_begun:
                raise UnsupportedError(
                    "a backward() within a backward pass hides its leaves from distributed "
                    "autograd. If it is a checkpoint's, pass use_reentrant=False"
                )
            runner.has_begun = True
        return run_engine(*args, **kwargs)

    return run_unless_nested


def _intercept(leaf: torch.Tensor, gradients: graph.Gradients) -> graph.Gradients | None:
    runner = graph.here.runner
    return (None,) if runner is not None and runner.capture(leaf, gradients[0]) else None


class LeafGradients:
    """The gradients of one pass on one worker.

    Most are taken just before they would be accumulated, so passes can share leaves. A leaf with
    hooks that read `.grad` has the context's gradient there for the length of the pass. FSDP's are
    left to FSDP.
    """

    def __init__(self, nodes: Sequence[Any], context: Context) -> None:
        self._context, self._found = context, dict[torch.Tensor, torch.Tensor]()
        self._taken: set[torch.Tensor] = set()
        self._by_grad: set[torch.Tensor] = set()
        leaves = {node.variable: node for node in nodes}
        of_fsdp2 = rpc_private.fsdp2_unsharded_parameters()
        patches.NESTED_BACKWARD.install(_refusing_nested_backward)
        with _lock:
            for module in list(_ddp_modules):
                trained = {leaf for leaf in module.parameters() if leaf.requires_grad}
                if not trained.isdisjoint(leaves):
                    self._by_grad |= trained  # all of them, since another rank may use others
            for leaf, node in leaves.items():
                if leaf in self._by_grad or leaf in of_fsdp2 or rpc_private.is_flat_parameter(leaf):
                    continue
                if rpc_private.has_accumulation_hooks(node):
                    self._by_grad.add(leaf)
                    continue
                self._taken.add(leaf)
                if _HOOKED not in node.metadata:
                    node.register_prehook(partial(_intercept, leaf))
                    node.metadata[_HOOKED] = True
        if graph.cut_off and any(leaf in graph.cut_off for leaf in leaves):
            warnings.warn(
                "gradients stop at the result of a call that was made outside their context, as on "
                "another thread. To take the context there, use contextvars.copy_context().run",
                stacklevel=1,
            )

    def capture(self, leaf: torch.Tensor, gradient: torch.Tensor | None) -> bool:
        if leaf not in self._taken:
            return False
        if gradient is not None:
            self._found[leaf] = gradient.data
        return True

    @contextmanager
    def gathering(self) -> Iterator[None]:
        with _lock:
            if not _borrowed.isdisjoint(self._by_grad):
                raise StateError(
                    "two backward passes at once reach a parameter that DDP or a hook reads the "
                    ".grad of; run them in turn"
                )
            _borrowed.update(self._by_grad)
        before = {leaf: leaf.grad for leaf in self._by_grad}
        try:
            so_far, events = self._context.gradients, self._context.events
            wait_events(events if before else (), so_far)
            for leaf in before:
                leaf.grad = so_far[leaf].clone() if leaf in so_far else None
            yield
            self._found |= {leaf: leaf.grad for leaf in before if leaf.grad is not None}
        finally:
            for leaf, old in before.items():
                leaf.grad = old
            _borrowed.difference_update(before)

    @torch.no_grad()
    def commit(self) -> None:
        context = self._context
        with context.lock:
            total = dict(context.gradients)
            wait_events(context.events, total)
            for leaf, new in self._found.items():
                if (old := total.get(leaf)) is None or leaf in self._by_grad:
                    total[leaf] = _own(leaf, new)
                else:  # a dense tensor can't be added to a sparse one
                    total[leaf] = old + new if old.layout == torch.strided else new + old
            if not context.is_over:
                context.gradients = total
                context.events = record_events(
                    filter(devices.is_accelerator, {leaf.device for leaf in total})
                )


def _own(leaf: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """As `.grad` would be: laid out like its leaf, in memory that nothing else uses."""
    if type(gradient) is not torch.Tensor or {leaf.layout, gradient.layout} != {torch.strided}:
        return gradient.clone()
    is_plain = gradient.stride() == leaf.stride() and not (gradient.is_conj() or gradient.is_neg())
    if is_plain and tensor_private.is_sole_user(gradient):
        return gradient
    return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
