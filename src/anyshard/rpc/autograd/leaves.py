"""How a backward pass takes the leaves' gradients for its context, and leaves `.grad` alone."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from anyshard.errors import UnsupportedError
from anyshard.rpc.autograd import graph
from anyshard.rpc.contexts import Context
from anyshard.rpc.futures import record_events, wait_events
from anyshard.rpc.worker import StateError
from anyshard.runtime import autograd_private, devices, patches, torch_private

_HOOKED = "anyshard.rpc"

_replicated: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_borrowed: set[torch.Tensor] = set()  # leaves whose `.grad` a pass is using
_lock = threading.Lock()


@cache
def _start_watching() -> None:
    """DDP averages what it finds in `.grad`, by hooks that Python can't see. So each is noted."""

    def noting(method: Callable[..., None]) -> Callable[..., None]:
        @wraps(method)
        def noted(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            _replicated.add(self)

        return noted

    for name in ("__init__", "__setstate__"):
        setattr(DistributedDataParallel, name, noting(getattr(DistributedDataParallel, name)))
    everything = patches.all_objects()
    _replicated.update(each for each in everything if DistributedDataParallel in type(each).__mro__)
    autograd_private.before_backward_calls(_refuse_nesting)


def _refuse_nesting() -> None:
    if (runner := graph.here.runner) is not None:
        if runner.has_begun:
            raise UnsupportedError(
                "a backward() within a backward pass hides its leaves from distributed autograd. "
                "If it is a checkpoint's, pass use_reentrant=False"
            )
        runner.has_begun = True


def _intercept(leaf: torch.Tensor, gradients: graph.Gradients) -> graph.Gradients | None:
    runner = graph.here.runner
    return (None,) if runner is not None and runner.capture(leaf, gradients[0]) else None


class Harvest:
    """The gradients of one pass on one worker.

    Most are taken just before they would be accumulated, so passes can share leaves. A leaf with
    hooks that read `.grad` has the context's gradient there for the length of the pass. FSDP's are
    left to FSDP.
    """

    def __init__(self, nodes: Sequence[Any], context: Context) -> None:
        self._context, self._found = context, dict[torch.Tensor, torch.Tensor]()
        self._taken: set[torch.Tensor] = set()
        self._by_grad: set[torch.Tensor] = set()
        leaves, sharded = (
            {n.variable: n for n in nodes},
            autograd_private.fsdp2_unsharded_parameters(),
        )
        with _lock:
            _start_watching()
            for module in list(_replicated):  # all of them, since another rank may use others
                own = {each for each in module.parameters() if each.requires_grad}
                self._by_grad |= set() if own.isdisjoint(leaves) else own
            for leaf, node in leaves.items():
                if (
                    leaf in self._by_grad
                    or leaf in sharded
                    or autograd_private.is_flat_parameter(leaf)
                ):
                    continue
                if autograd_private.has_accumulation_hooks(node):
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
    def hand_in(self) -> None:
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
    if is_plain and torch_private.is_sole_user(gradient):
        return gradient
    return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
