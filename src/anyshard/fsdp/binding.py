"""Makes the unsharded parameters that a unit registers, and ties them to autograd."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anyshard.errors import MismatchError
from anyshard.fsdp.plan_entry import Gradients, PlanEntry
from anyshard.fsdp.slots import TensorParallel
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.unsharded import is_tracked
from anyshard.runtime import (
    autograd_private,
    compile_private,
    dtensor_private,
    operator_private,
    tensor_private,
)
from anyshard.tensor.local import local_part
from anyshard.tensor.subclasses import inner_tensors, is_wrapper

Receiver = Callable[[UnitPlan, Gradients], Gradients]

_requires_grad = operator.attrgetter("requires_grad")


class _Bind(torch.autograd.Function):
    """Tells autograd that the unsharded parameters were computed from the shards.

    Autograd runs its backward when it has all of their gradients, by whatever route those came.
    """

    @staticmethod
    def forward(
        ctx: Any,
        plan: UnitPlan,
        indices: Sequence[int],
        tensors: Sequence[torch.Tensor],
        receiver: Receiver,
        *shards: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.receiver, ctx.indices = weakref.ref(plan), receiver, indices
        kinds = map(plan.unsharded_classes.__getitem__, indices)
        make = tensor_private.as_subclass if plan.extensions is None else _alias
        parameters = tuple(map(make, kinds, tensors))
        ctx.has_run_in = -1  # the number of a backward
        plan.binds.add(weakref.ref(ctx, plan.binds.discard))
        if not all(map(_requires_grad, shards)):
            pairs = zip(parameters, shards, strict=True)
            ctx.mark_non_differentiable(*[p for p, shard in pairs if not shard.requires_grad])
        return parameters

    @staticmethod
    @compile_private.never_compiled
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        ctx.has_run_in = autograd_private.backward_number()
        found = {i: g for i, g in zip(ctx.indices, gradients, strict=True) if g is not None}
        if (plan := ctx.plan()) is not None:
            _check_unchanged(plan, found, vars(ctx))
        return None, None, None, None, *map(ctx.receiver(plan, found).get, ctx.indices)


_apply_bind = autograd_private.bare_apply(_Bind)


def _alias(kind: type[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """A new tensor on the same memory, of the class `kind`. An extension's keeps its own class."""
    is_plain = type(tensor) is torch.Tensor or is_tracked(tensor)
    return tensor_private.as_subclass(kind, tensor) if is_plain else tensor.detach()


def has_all_gradients(plan: UnitPlan) -> bool:
    """Whether the running backward has no more gradients to bring for this plan's parameters."""
    number = autograd_private.backward_number()
    living = (reference() for reference in list(plan.binds))
    nodes = (node for node in living if node is not None and node.has_run_in != number)
    return not any(map(autograd_private.will_run, nodes))


def _check_unchanged(plan: UnitPlan, used: Gradients, notes: dict[str, Any]) -> None:
    """Catches an unsharded parameter that the program has kept from one step to the next."""
    now = tensor_private.versions(plan.parameters)
    before = notes.setdefault("versions", now)
    if before == now:
        return
    for index in used:
        if before[index] != now[index]:
            raise MismatchError(
                f"{plan.entries[index].description} has changed since the forward that gathered "
                "it, which a second backward now reaches. Read it from its module in each forward, "
                "and keep it nowhere else"
            )


class _AsDTensor(torch.autograd.Function):
    """Makes a tensor-parallel parameter of its local tensor."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, entry: PlanEntry) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.parallel = entry.slots[0].original.parallel
        return _as_dtensor(_alias(torch.Tensor, local), entry)

    @staticmethod
    @compile_private.never_compiled
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else _local_gradient(gradient, ctx.parallel), None


class _TakeOver(torch.autograd.Function):
    """Redirects the gradient of a parameter that was frozen when bound to a newly bound one."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    @compile_private.never_compiled
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, gradient


def _as_dtensor(local: torch.Tensor, entry: PlanEntry) -> torch.Tensor:
    parallel = entry.slots[0].original.parallel
    assert parallel is not None
    return dtensor_private.make_dtensor(local, *parallel[:2], entry.parameter.shape)


def _local_gradient(gradient: Any, parallel: TensorParallel) -> torch.Tensor:
    """The local tensor of a DTensor's gradient.

    Partial sums along the unit's axes stay unreduced.
    """
    wanted = [
        own if axis in parallel.data_axes and own.is_partial() else placement
        for axis, (own, placement) in enumerate(
            zip(gradient.placements, parallel.placements, strict=True)
        )
    ]
    local = gradient.redistribute(placements=wanted).to_local()
    return local.wait() if hasattr(local, "wait") else local  # type: ignore[no-any-return]


def bind(
    plan: UnitPlan, indices: Sequence[int], tensors: Sequence[torch.Tensor], receiver: Receiver
) -> Sequence[torch.Tensor]:
    """Parameters on the unsharded `tensors` of these entries. Their gradients go to `receiver`."""
    shards = [plan.parameters[index] for index in indices]
    if autograd_private.any_has_gradient_hooks(shards):
        shards = list(map(_without_hooks, shards))
    with operator_private.inference_mode(False):  # which also turns gradients on
        found: Any = _apply_bind(plan, indices, tensors, receiver, *shards)
        if plan.is_tensor_parallel:
            entries = [plan.entries[index] for index in indices]
            found = [
                _AsDTensor.apply(each, entry) if entry.slots[0].original.parallel else each  # type: ignore[no-untyped-call]
                for each, entry in zip(found, entries, strict=True)
            ]
    return found  # type: ignore[no-any-return]


def _without_hooks(shard: torch.Tensor) -> torch.Tensor:
    """What `_Bind` takes for a shard: a dummy if it has hooks, which must not run here."""
    if shard.requires_grad and autograd_private.has_gradient_hooks(shard):
        return torch.empty(0, device="cpu", requires_grad=True)
    return shard


def is_asked_for(parameters: Sequence[torch.Tensor]) -> bool:
    """Whether the running backward has some of these unsharded parameters as its `inputs`."""
    nodes = {parameter.grad_fn for parameter in parameters} - {None}
    return any(
        autograd_private.will_run(node)
        and not any(autograd_private.will_run(n) for n, _ in node.next_functions if n is not None)  # type: ignore[union-attr]
        for node in nodes
    )


def freeze(unsharded: torch.Tensor) -> None:
    """Takes an unsharded parameter out of autograd. Graphs that have used it stay as they are."""
    tensor_private.detach_in_place(unsharded)


def reattach(unsharded: torch.Tensor, plan: UnitPlan, index: int, receiver: Receiver) -> None:
    """Ties a frozen unsharded parameter to its shard."""
    local = local_part(unsharded)
    (twin,) = bind(plan, [index], [_alias(torch.Tensor, local)], receiver)
    with operator_private.inference_mode(False), tensor_private.keeping_version(unsharded):
        _TakeOver.apply(unsharded, twin)  # type: ignore[no-untyped-call]


class Leaves:
    """Unsharded parameters that are leaves, and are the same objects at every gather.

    A pipeline schedule that splits its backwards needs them. It finds their nodes in graphs that
    earlier forwards have made, and adds to their `.grad` by hand.
    """

    def __init__(self, plan: UnitPlan, tensors: Sequence[torch.Tensor]) -> None:
        self.plan, self.parameters = plan, []
        with operator_private.inference_mode(False):
            for entry, kind, tensor in zip(
                plan.entries, plan.unsharded_classes, tensors, strict=True
            ):
                data = tensor_private.get_data(tensor)
                is_parallel = entry.slots[0].original.parallel
                self.parameters.append(
                    _as_dtensor(data, entry) if is_parallel else _alias(kind, data)
                )

    def fill(self, tensors: Sequence[torch.Tensor] | None) -> Sequence[torch.Tensor]:
        """Points the parameters at the memory of the unsharded `tensors`, or at no memory."""
        for index, leaf in enumerate(self.parameters):
            local, source = local_part(leaf), None if tensors is None else tensors[index]
            if is_wrapper(local):
                for name, inner in inner_tensors(local).items():
                    setattr(
                        local, name, inner.new_empty(0) if source is None else getattr(source, name)
                    )
            else:
                tensor_private.set_data(local, local.new_empty(0) if source is None else source)
            tensor_private.set_requires_grad(leaf, self.plan.parameters[index].requires_grad)
        return self.parameters

    def take_gradients(self) -> Gradients:
        gradients = {}
        for index, leaf in enumerate(self.parameters):
            if (gradient := leaf.grad) is not None:
                parallel, leaf.grad = self.plan.entries[index].slots[0].original.parallel, None
                gradients[index] = _local_gradient(gradient, parallel) if parallel else gradient
        return gradients
