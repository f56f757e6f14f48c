"""The nodes at which one worker's graph meets another's, and the walk that finds them."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd import Function
from torch.utils.weak import WeakIdKeyDictionary

from anyshard.errors import InvalidValueError
from anyshard.rpc import wire
from anyshard.rpc.connection import Connection
from anyshard.rpc.contexts import Context
from anyshard.rpc.worker import StateError
from anyshard.runtime import (
    autograd_private,
    rpc_private,
)

Gradients = Sequence[torch.Tensor | None]
Edge = tuple[Any, int]  # a node, and which of its outputs
Reached = dict[wire.Place, list[wire.Place] | None]  # each with what it leads to, if that is known

_FIRST = 1 << 62  # the number of a node that is to run as soon as it can


class Runner(Protocol):
    """The backward pass that a thread is running."""

    has_begun: bool

    def await_gradients(self, number: int) -> None: ...
    def gradient(self, number: int, index: int) -> torch.Tensor | None: ...
    def send_gradients(self, to: Connection, number: int, gradients: Gradients) -> None: ...
    def capture(self, leaf: torch.Tensor, gradient: torch.Tensor | None) -> bool: ...


class _GraphThreadState(threading.local):
    runner: Runner | None = None


here = _GraphThreadState()
cut_off = WeakIdKeyDictionary()  # results that came with no graph while a context was open here

with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)  # a node needs an input like this


def _runner() -> Runner:
    if here.runner is None:
        raise StateError(
            "this graph goes on in another worker: use rpc.autograd.backward(context_id, [loss]), "
            "or detach() what came from there"
        )
    return here.runner


class _SendFunction(Function):
    """Gives a handle on a tensor's place in the graph, which holds none of its values."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, number: int, index: int) -> torch.Tensor:
        ctx.place, ctx.device = (number, index), tensor.device
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=torch.float32, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        gradient = _runner().gradient(*ctx.place)
        return None if gradient is None else gradient.to(ctx.device), None, None


class _ReceiveFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, _: torch.Tensor, sender: Connection, payload: wire.Payload, tensors: Any
    ) -> Any:
        ctx.sender, ctx.number, ctx.leads_to = sender, payload.number, payload.leads_to
        ctx.set_materialize_grads(False)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        _runner().send_gradients(ctx.sender, ctx.number, gradients)
        return (None,) * 4


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, number: int, *handles: torch.Tensor) -> torch.Tensor:
        ctx.number = number
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        _runner().await_gradients(ctx.number)
        return (None,) * len(ctx.needs_input_grad)


_sent: Any = _SendFunction.apply
_received: Any = _ReceiveFunction.apply
_wait: Any = _Wait.apply


class Sent(NamedTuple):
    """The tensors of one message that require gradients, as the sender remembers them."""

    receiver: Connection
    context: Context
    handles: list[torch.Tensor]


@torch.enable_grad()
def mark_sent(
    receiver: Connection, context: Context, number: int, tensors: Sequence[torch.Tensor]
) -> Sent:
    if len(tensors) > wire.MAX_TRACKED:
        raise InvalidValueError(
            f"a message has {len(tensors):,} tensors that require gradients, which is over the "
            f"limit of {wire.MAX_TRACKED:,}: send it in parts"
        )
    return Sent(receiver, context, [_sent(each, number, i) for i, each in enumerate(tensors)])


@torch.enable_grad()
def mark_received(sender: Connection, payload: wire.Payload, tensors: list[torch.Tensor]) -> None:
    """Gives these very tensors a history, which leads to `sender`."""
    if (node := _received(_ANCHOR, sender, payload, tensors)[0].grad_fn) is not None:
        rpc_private.set_node_number(node, _FIRST)


@torch.enable_grad()
def chain_of_waits(handles: dict[int, list[torch.Tensor]]) -> torch.Tensor | None:
    """A root whose backward waits for the gradients of each message in turn, the latest first.

    Each wait runs only when no other node is ready. A gradient can depend only on those of later
    messages, so whichever worker waits for the latest of all can always be served.
    """
    last = None
    for number in sorted(handles):
        last = _wait(number, *handles[number], *([] if last is None else [last]))
        rpc_private.set_node_number(last.grad_fn, 0)
    return last


class Walk:
    """The part of this worker's graph that a backward pass reaches."""

    def __init__(self) -> None:
        self.leaves: list[Any] = []  # their nodes
        self.seen: set[Any] = set()

    def extend(self, edges: Iterable[Edge], limit: float = math.inf) -> Reached:
        """Returns the received tensors that are newly reached. It stops after `limit` nodes."""
        pending, seen, reached = list(edges), self.seen, Reached()
        while pending and len(seen) < limit:
            node, index = edge = pending.pop()
            if node is None or node in seen or edge in seen:
                continue
            if rpc_private.function_of(node) is _ReceiveFunction:
                seen.add(edge)
                reached[node.sender.key, node.number, index] = node.leads_to
                continue
            seen.add(node)
            if type(node) is rpc_private.LeafNode:
                self.leaves.append(node)
                continue
            if not autograd_private.node_number(node):  # which is for the waits alone
                rpc_private.set_node_number(node, 1)
            pending += node.next_functions
        return reached


def foresee(sent: Sent) -> list[wire.Place] | None:
    """The received tensors that a lone one was made from, if its graph is small.

    Told with it, that saves a backward pass a round trip, which beside a large graph is no matter.
    """
    if len(sent.handles) > 1:
        return None
    reached = (walk := Walk()).extend([(sent.handles[0].grad_fn, 0)], wire.MAX_FORESEEN)
    return list(reached) if len(walk.seen) < wire.MAX_FORESEEN else None
