"""How a backward pass takes the leaves' gradients for its context, and leaves `.grad` alone."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from anyshard.rpc.autograd import graph
from anyshard.rpc.contexts import Context
from anyshard.rpc.futures import record_events, wait_events
from anyshard.rpc.worker import StateError
from anyshard.runtime import autograd_private, devices, torch_private

_HOOKED = "anyshard.rpc"

_averaged = WeakIdKeyDictionary()  # DDP's modules, and their parameters
_borrowed: set[torch.Tensor] = set()  # leaves whose `.grad` a pass is using
_lock = threading.Lock()


@cache
def watch_ddp() -> None:
    """DDP averages what it finds in `.grad`, by hooks that Python can't see."""
    forward: Callable[..., Any] = DistributedDataParallel.forward

    @wraps(forward)
    def watched(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if self not in _averaged:
            _averaged.update(dict.fromkeys([self, *self.parameters()]))
        return forward(self, *args, **kwargs)

    DistributedDataParallel.forward = watched  # type: ignore[method-assign]


def _intercept(leaf: torch.Tensor, gradients: graph.Gradients) -> graph.Gradients | None:
    runner = graph.here.runner
    return (None,) if runner is not None and runner.capture(leaf, gradients[0]) else None


class Harvest:
    """The gradients of one pass on one worker.

    Most are taken just before they would be accumulated, so passes can share leaves. A leaf with
    hooks that read `.grad` gets an empty one for the length of the pass.
    """

    def __init__(self, nodes: Sequence[Any]) -> None:
        self._found: dict[torch.Tensor, torch.Tensor] = {}
        self._by_grad: set[torch.Tensor] = set()
        for node in nodes:
            leaf = node.variable
            if autograd_private.has_accumulation_hooks(leaf) or leaf in _averaged:
                self._by_grad.add(leaf)
            elif _HOOKED not in node.metadata:
                with _lock:
                    if _HOOKED not in node.metadata:
                        node.register_prehook(partial(_intercept, leaf))
                        node.metadata[_HOOKED] = True

    def capture(self, leaf: torch.Tensor, gradient: torch.Tensor | None) -> bool:
        if leaf in self._by_grad:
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
            for leaf in before:
                leaf.grad = None
            yield
            self._found |= {leaf: leaf.grad for leaf in before if leaf.grad is not None}
        finally:
            for leaf, old in before.items():
                leaf.grad = old
            _borrowed.difference_update(before)

    @torch.no_grad()
    def add_to(self, context: Context) -> None:
        with context.lock:
            total = dict(context.gradients)
            wait_events(context.events, total)
            for leaf, new in self._found.items():
                if (old := total.get(leaf)) is None:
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
    if is_plain and torch_private.is_sole_user(gradient):
        return gradient
    return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
