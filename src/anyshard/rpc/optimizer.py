"""`DistributedOptimizer`: an optimizer on each worker that owns some of the parameters."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from anyshard.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from anyshard.rpc import autograd, contexts, worker
from anyshard.rpc.exposure import called, expose, name_of
from anyshard.rpc.rref import RRef

_stepping = threading.Lock()  # a step borrows `.grad`, which optimizers of several callers share


class DistributedOptimizer:
    """Makes `optimizer_class(its parameters, *args, **kwargs)` on each owner of `params_rref`.

    Those workers must have exposed the class.
    """

    def __init__(
        self, optimizer_class: Any, params_rref: Iterable[RRef[Any]], *args: Any, **kwargs: Any
    ) -> None:
        by_owner = defaultdict(list)
        for ref in params_rref:
            if not isinstance(ref, RRef):
                raise InvalidTypeError(
                    f"params_rref must be RRefs, such as rpc.RRef(parameter): got a {type(ref)}"
                )
            by_owner[ref._owner].append(ref)
        if not by_owner:
            raise InvalidValueError("DistributedOptimizer got no parameters")
        calls = {owner: (optimizer_class, refs, args, kwargs) for owner, refs in by_owner.items()}
        self.remote_optimizers: list[RRef[Any]] = _on_each(_build, calls)

    def step(self, context_id: int) -> None:
        """Steps with the gradients in the context, and returns when every owner has."""
        with contexts.entered(worker.running().contexts.get(context_id)):
            _on_each(_step, {ref._owner: (ref, context_id) for ref in self.remote_optimizers})


def _on_each(function: Any, calls: dict[Any, Any]) -> list[Any]:
    """Makes a call on each owner. It waits for all of them before it raises an error."""
    agent, results, errors = worker.running(), [], []
    name, seconds = name_of(function), agent.seconds(None)
    is_here = {owner: owner.key == agent.key and function is _step for owner in calls}
    futures = {
        owner: agent.call_async(owner, name, args, {}, seconds, True)
        for owner, args in calls.items()
        if not is_here[owner]
    }
    for owner in sorted(calls, key=futures.__contains__):
        try:
            results.append(futures[owner].wait() if owner in futures else function(*calls[owner]))
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


class _Owned:
    """An optimizer that a peer had this worker make. Peers can step no others."""

    def __init__(self, optimizer: Any, parameters: list[torch.Tensor]) -> None:
        self.optimizer, self.parameters = optimizer, parameters


@expose
def _build(kind: Any, refs: list[RRef[Any]], args: Any, kwargs: Any) -> RRef[_Owned]:
    parameters = list(dict.fromkeys(ref.local_value() for ref in refs))
    if any(hasattr(each, "to_local") for each in parameters):
        raise UnsupportedError("sharded parameters get their gradients in .grad, not in a context")
    return RRef(_Owned(called(kind, parameters, *args, **kwargs), parameters))


@expose
def _step(ref: RRef[_Owned], context_id: int) -> None:
    if not isinstance(owned := ref.local_value(), _Owned):
        raise InvalidTypeError("that RRef is no part of a DistributedOptimizer")
    gradients = autograd.get_gradients(context_id)
    with _stepping:
        before = [each.grad for each in owned.parameters]
        try:
            for each in owned.parameters:
                each.grad = gradients.get(each)
            owned.optimizer.step()
        finally:
            for each, old in zip(owned.parameters, before, strict=True):
                each.grad = old
