"""What happens before and after each optimizer's step, while a sharded model exists.

`fully_shard` never sees the optimizer, so these run through PyTorch's global hooks.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch

from anyshard import patches
from anyshard.comm.job import Job
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.fsdp.coordinator import Coordinator
from anyshard.runtime import autograd_private
from anyshard.runtime.phase import Phase, PhaseEntry
from anyshard.tensor.base import OWNER


def watch_optimizer_steps(unit: object, job: Job) -> None:
    """Keeps the hooks installed until `unit`, and every other, has been freed."""
    patches.OPTIMIZER_HOOKS.install(unit, job.component(_StepListener))


class _StepListener:
    def __init__(self, job: Job) -> None:
        self._phase, self._coordinator = job.phase, job.component(Coordinator)
        # For each shard that an optimizer has stepped in a backward: whether a reduction led to it.
        self._causes: WeakKeyDictionary[Any, dict[int, bool]] = WeakKeyDictionary()

    def before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> PhaseEntry:
        """Takes writes to unsharded parameters to the shards, so that the step builds on them."""
        is_between_passes = self._coordinator.is_between_passes()
        if is_between_passes and not has_closure:  # which may yet run the last backward
            self._refuse_held_back(optimizer)
        if autograd_private.in_backward():
            self._refuse_second_step(optimizer)
        units = self._unsharded_units_of(optimizer)
        for unit in units:
            unit.flush_writes()
        if units and is_between_passes:
            self._coordinator.settle_writes()
        return self._phase.enter(Phase.OPTIMIZER_STEP, optimizer)

    def _refuse_second_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Raises if a hook steps a shard both for its unit's gradient, and for a direct use of it.

        The two reach `.grad` separately, where an unsharded parameter gets their sum at once.
        """
        causes = self._causes.setdefault(optimizer, {})
        is_reduced = self._phase.is_delivering_gradients
        for shard in _shards_with_gradients(optimizer):
            if causes.setdefault(id(shard), is_reduced) != is_reduced:
                raise UnsupportedError(
                    f"{vars(shard)[OWNER]} is used by the loss directly, as in a weight penalty, "
                    "so an optimizer in the backward steps it on a part of its gradient. Use the "
                    "optimizer's weight decay, or step after the backward"
                )

    def _refuse_held_back(self, optimizer: torch.optim.Optimizer) -> None:
        """Raises, before the step has changed anything, if it lacks some of its gradients."""
        units = [
            unit for unit in self._coordinator.holding_back.values() if unit.pending_grads.is_shown
        ]
        stepped = (
            {id(p) for group in optimizer.param_groups for p in group["params"]} if units else ()
        )
        for unit in units:
            try:
                unit.pending_grads.refuse_step(stepped)
            except InvalidValueError as error:
                self._coordinator.tell_ranks_ahead(unit.ranks, error)
                raise

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Reshards the units that the step has changed, counts it, and bumps the shards' versions.

        A fused step bumps none, and nor do operators on lists of ShardedTensors or DTensors.
        """
        entry = self._phase.innermost()
        if entry is not None and entry.optimizer is optimizer:
            self._phase.leave(entry)
        shards = _shards_with_gradients(optimizer)
        torch.autograd.graph.increment_version(shards)
        if not autograd_private.in_backward():  # where ranks' hooks may run at different points
            self._coordinator.count_step(shards)
        for unit in self._unsharded_units_of(optimizer):
            unit.reshard()

    def _unsharded_units_of(self, optimizer: torch.optim.Optimizer) -> list[Any]:
        """The units that have a buffer, are not running, and have a shard that the step changes."""
        units = [unit for unit in self._coordinator.gathered_units() if not unit.depth]
        if not units:
            return []
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        return [unit for unit in units if not stepped.isdisjoint(map(id, unit.plan.parameters))]


def _shards_with_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return [p for p in parameters if OWNER in p.__dict__ and p.grad is not None]
