"""What happens before and after each optimizer's step, while a sharded model exists.

`fully_shard` never sees the optimizer, so these run through PyTorch's global hooks.
"""

from __future__ import annotations

from typing import Any

import torch

from anyshard import patches
from anyshard.comm.job import Job
from anyshard.errors import InvalidValueError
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

    def before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> PhaseEntry:
        """Takes writes to unsharded parameters to the shards, so that the step builds on them."""
        is_between_passes = self._coordinator.is_between_passes()
        if is_between_passes and not has_closure:  # which may yet run the last backward
            self._refuse_held_back(optimizer)
        units = self._unsharded_units_of(optimizer)
        for unit in units:
            unit.flush_writes()
        if units and is_between_passes:
            self._coordinator.settle_writes()
        return self._phase.enter(Phase.OPTIMIZER_STEP, optimizer)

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
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        shards = [p for p in parameters if OWNER in p.__dict__ and p.grad is not None]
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
