"""Autograd across workers, with the names of `torch.distributed.autograd`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from anyshard.errors import InvalidTypeError
from anyshard.rpc import contexts, worker
from anyshard.rpc.futures import wait_events
from anyshard.rpc.worker import StateError

__all__ = ["backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    return True


@contextmanager
def context() -> Iterator[int]:
    """Gradients can flow back through the calls that are made in this block. It yields its id.

    At its end, every worker frees what it kept for it, gradients included.
    """
    table = worker.running().contexts
    if (outer := contexts.current()) is not None and not outer.is_over:
        raise StateError(f"this code runs in autograd context {outer.number}; they can't be nested")
    new = table.begin()
    try:
        with contexts.entered(new):
            yield new.number
    finally:
        table.end(new.id)


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Adds the gradients of the scalars `roots` to the context, on every worker that has a leaf.

    It returns when all are done, and leaves `.grad` as it is.
    """
    if not isinstance(roots, list | tuple) or not all(map(torch.is_tensor, roots)):
        raise InvalidTypeError(f"roots must be a list of tensors, as in [loss]: got {roots!r:.200}")
    agent = worker.running()
    agent.passes.backward(agent.contexts.get(context_id), roots, bool(retain_graph))


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The context's gradient for each of this worker's leaves that has got one."""
    found = worker.running().contexts.get(context_id)
    with found.lock:
        gradients, events = dict(found.gradients), found.events
    wait_events(events, gradients)
    return gradients
