"""`PendingGrads`: a unit's unsharded gradients, until they are reduced."""

from __future__ import annotations

import weakref
from collections.abc import Container

import torch

from anyshard.fsdp.device_thread import gradient_access
from anyshard.fsdp.held_back import HeldBackGradient, Holding, Status, reduced_gradient
from anyshard.fsdp.plan_entry import Gradients
from anyshard.fsdp.unit_plan import UnitPlan


class PendingGrads:
    """A unit's unsharded gradients that have yet to be reduced, by the number of their entry."""

    def __init__(self, plan: UnitPlan) -> None:
        self._plan = plan
        self.was_cleared = False  # by the program, while some were held back
        self._gradients: Gradients = {}
        self._owned: set[int] = set()  # those that nothing else refers to, which we may add to
        self._stand_ins: dict[int, tuple[torch.Tensor, HeldBackGradient]] = {}  # with their shards

    def __bool__(self) -> bool:
        return bool(self._gradients or self._plan.scattered.asked)

    @property
    def has_unsharded(self) -> bool:
        return bool(self._gradients)

    @property
    def is_shown(self) -> bool:
        """Whether some shard has had a stand-in as its `.grad` since `drop_cleared`."""
        return bool(self._stand_ins)

    def add(self, gradients: Gradients, copy: bool) -> None:
        """Accumulates gradients.

        With `copy` they are cloned, as autograd may share them with others.
        """
        self.drop_cleared()
        for index, gradient in gradients.items():
            dtype = self._plan.entries[index].reduce_dtype
            if index in self._owned:
                self._gradients[index].add_(gradient)
            elif index in self._gradients:
                self._gradients[index] = self._gradients[index].to(dtype, copy=True).add_(gradient)
                self._owned.add(index)
            elif copy:
                self._gradients[index] = gradient.to(dtype, copy=True)
                self._owned.add(index)
            else:
                self._gradients[index] = gradient

    def add_zeros(self) -> None:
        """Adds a gradient of zeros for each trainable parameter that has none."""
        plan = self._plan
        for index, entry in enumerate(plan.entries):
            if entry.parameter.requires_grad and index not in self._gradients:
                zeros = torch.zeros(entry.shape, dtype=entry.reduce_dtype, device=plan.device)
                self._gradients[index] = zeros

    def take(self) -> Gradients:
        """Returns the gradients, and forgets them."""
        taken = dict(sorted(self._gradients.items()))
        self._gradients, self._owned = {}, set()
        return taken

    def show(self, holds_back: bool) -> None:
        """After a pass: gives just the shards that have a gradient here a stand-in as `.grad`.

        While the unit `holds_back`, that includes this rank's share of what others have scattered.
        """
        if not (self or self._stand_ins or holds_back):
            return
        self.drop_cleared()
        plan = self._plan
        held = self._gradients.keys() | plan.scattered.asked
        if holds_back:
            held |= {i for i in plan.scattered.indices() if plan.parameters[i].requires_grad}
        for index, (_, stand_in) in list(self._stand_ins.items()):
            if index not in held and stand_in.holding.status is Status.HELD:
                self._remove_stand_in(index)
        for index in held - self._stand_ins.keys():
            entry = plan.entries[index]
            grad = entry.parameter.grad
            if isinstance(grad, HeldBackGradient) and grad.holding.is_for(entry.parameter):
                stand_in = grad
                stand_in.holding.units += 1
            else:
                reduced = reduced_gradient(entry.parameter)
                holding = Holding(weakref.ref(plan), index, entry.description, reduced)
                stand_in = entry.parameter.grad = HeldBackGradient(entry.parameter, holding)
            self._stand_ins[index] = entry.parameter, stand_in

    def drop_cleared(self) -> None:
        """Drops the gradients whose stand-ins the program has replaced or zeroed."""
        if self._stand_ins:
            with gradient_access() as is_allowed:
                if is_allowed:
                    self._drop_cleared()

    def _drop_cleared(self) -> None:
        for index, (shard, stand_in) in list(self._stand_ins.items()):
            if stand_in.holding.is_delivered:
                del self._stand_ins[index]
            elif shard.grad is not stand_in or stand_in.holding.status is Status.OVER:
                self._gradients.pop(index, None)
                self._owned.discard(index)
                self._plan.scattered.discard(index)
                self._remove_stand_in(index, is_cleared=True)

    def _remove_stand_in(self, index: int, is_cleared: bool = False) -> None:
        shard, stand_in = self._stand_ins.pop(index)
        stand_in.holding.units -= 1
        if stand_in.holding.units and not is_cleared:
            return
        is_dropped = is_cleared and stand_in.holding.status is not Status.OVER
        stand_in.holding.status = Status.DROPPED if is_dropped else Status.OVER
        self.was_cleared |= is_cleared
        if shard.grad is stand_in:
            shard.grad = stand_in.holding.reduced
        if is_dropped:
            stand_in.holding.reduced = None

    def clear(self) -> None:
        """Drops all the gradients, at the program's request."""
        self._gradients, self._owned = {}, set()
        self._plan.scattered.clear()
        self.drop_cleared()
        for index in list(self._stand_ins):
            self._remove_stand_in(index, is_cleared=True)

    def lose(self) -> None:
        """Drops all the gradients after a failed backward.

        Those of earlier ones are then missed.
        """
        self.drop_cleared()
        self.take()
        self._plan.scattered.clear()
        # The program may be zeroing them now. No call may come between the test and the change.
        held, lost = Status.HELD, Status.LOST
        for _, stand_in in self._stand_ins.values():
            if stand_in.holding.status is held:
                stand_in.holding.status = lost

    def follow(self, new: UnitPlan) -> None:
        """Renumbers the gradients for a new plan, and drops those of shards that it lacks."""
        self.drop_cleared()
        self._plan.scattered.move_into(self._gradients, self._plan.entries, self._stand_ins)
        self._plan = new
        numbers = {id(shard): index for index, shard in enumerate(new.parameters)}
        for index, (shard, _) in list(self._stand_ins.items()):
            if id(shard) not in numbers:
                self._remove_stand_in(index)
        gradients, old, self._stand_ins = self.take(), self._stand_ins, {}
        for index, (shard, stand_in) in old.items():
            number = numbers[id(shard)]
            stand_in.holding.plan, stand_in.holding.index = weakref.ref(new), number
            self._stand_ins[number] = shard, stand_in
            if index in gradients:
                self._gradients[number] = gradients[index]

    def refuse_step(self, stepped: Container[int]) -> None:
        """Raises if a shard with one of these ids has a gradient that is not all in `.grad`."""
        self.drop_cleared()
        for shard, stand_in in self._stand_ins.values():
            if id(shard) in stepped:
                raise stand_in.holding.error()
