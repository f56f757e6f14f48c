"""Where the program enters a unit: a call of its module, `unshard`, and an optimizer's step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anyshard.fsdp.containers import cast_floats, map_tensors
from anyshard.fsdp.flow import (
    Backward,
    BackwardEntry,
    Forward,
    begin_pass,
    clear_up_failure,
    receiver,
)
from anyshard.fsdp.saved_tensors import UnitSaver
from anyshard.fsdp.unit import Unit, gathered
from anyshard.runtime import fsdp2_private, interrupts, torch_private
from anyshard.tensor.owners import OWNER


class UnitCall:
    """One call of a unit's module: `begin`, then `finish` if the call returns, then `end`.

    Ctrl-C is held back during those, since `end` could not undo half of one.
    """

    def __init__(self, unit: Unit, module: object) -> None:
        self._unit, self._module = unit, module
        self._entry = BackwardEntry(unit)
        self._started: Forward | None = None  # if this is the outermost call
        self._hooks: Any = None  # for saved tensors, while they are in force
        self._is_inside = False
        self._has_finished = self._has_graph = self._was_held = False

    @torch_private.uncompiled
    def begin(self, inputs: Any) -> Any:
        """Unshards the unit, and returns `inputs` on its device and in its dtype."""
        self._was_held = interrupts.hold(True)
        unit, precision = self._unit, self._unit.options.precision
        in_backward = torch_private.in_backward()
        is_outermost = Forward.current is None and not in_backward
        self._first_node = torch_private.next_node_number()
        with torch_private.outside_modes():
            if in_backward:  # a checkpoint is being recomputed
                self._entry.open(unit)
            else:
                self._join_forward()
            if not unit.depth and id(self._module) not in unit.uncalled:
                unit.uncalled = set(map(id, unit.modules))
                unit.bind(receiver(unit, is_last=True))
                if not in_backward:
                    unit.audit_first((unit.modules[0].training, torch.is_grad_enabled()))
        unit.uncalled.discard(id(self._module))
        unit.depth += 1
        self._is_inside = True
        if is_outermost and (device := unit.plan.accelerator) is not None:
            inputs = map_tensors(lambda tensor: tensor.to(device), inputs)
        if precision.cast_forward_inputs and precision.param_dtype is not None:
            inputs = cast_floats(precision.param_dtype, inputs)
        self._saver = UnitSaver(unit, self._entry.open)
        # A checkpoint that works through the module's own hooks was inside ours the first time.
        is_rerun = in_backward and fsdp2_private.is_rerun_by_hooks(self._module)
        if torch_private.may_hook_saved_tensors() and not is_rerun:
            (hooks := self._saver.hooks()).__enter__()
            self._hooks = hooks
        interrupts.hold(self._was_held)
        return inputs

    def _join_forward(self) -> None:
        if (forward := Forward.current) is None:
            with self._unit.coordinator.lock:
                if Backward.current is not None:
                    Backward.current.abandon()
                forward = Forward.current = Forward(self._unit)
            self._started = forward
            begin_pass(self._unit, "forward", torch.is_grad_enabled())
        forward.begin(self._unit)

    @torch_private.uncompiled
    def finish(self, output: Any) -> Any:
        """Casts `output` if the policy says so, and hooks it for the backward."""
        interrupts.hold(True)
        if (dtype := self._unit.options.precision.output_dtype) is not None:
            output = cast_floats(dtype, output)
        if torch.is_grad_enabled() and not torch_private.in_transform():
            map_tensors(self._watch, output)
        self._has_finished = True
        return output

    def _watch(self, output: torch.Tensor) -> torch.Tensor:
        """Has backward unshard the unit at this output, so that ranks do it at the same point."""
        node = output.grad_fn
        if node is not None and torch_private.node_number(node) >= self._first_node:
            node.register_prehook(self._entry.reach_output)
            self._has_graph = True
            if self._unit.plan.is_quantised:
                self._saver.pack_contexts(node, self._first_node)
        return output

    @torch_private.uncompiled
    def end(self) -> None:
        interrupts.hold(True)
        has_failed = True
        try:
            with torch_private.outside_modes():
                try:
                    if self._hooks is not None:
                        self._hooks.__exit__()
                    if self._is_inside:
                        self._leave()
                    has_failed = not self._has_finished
                finally:
                    if self._started is not None:
                        self._started.end(has_failed)
        finally:
            interrupts.hold(self._was_held)

    def _leave(self) -> None:
        unit, forward = self._unit, Forward.current
        unit.depth -= 1
        if forward is None or torch_private.in_backward():
            return  # the backward closes the unit
        unit.before, forward.last_ended = forward.last_ended, unit
        self._entry.follows(unit.before)
        if unit.depth or (unit.uncalled and self._has_finished):
            return
        policy = unit.reshard_after_forward
        has_graph = self._has_finished and (self._has_graph or self._saver.has_saved)
        if policy is False or unit.is_held or (policy is None and unit.is_root and has_graph):
            forward.kept_for_backward.add(unit)
            unit.keep_writes()
        else:
            unit.release(policy if has_graph and type(policy) is int else None, recycle=True)


def call_as_forward(
    unit: Unit, module: object, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Runs `method` with the unit unsharded. Collective."""
    call = _new_call(unit, module)
    try:
        args, kwargs = call.begin((args, kwargs))
        if unit.next_in_chain is not None:
            return call.finish(call_as_forward(unit.next_in_chain, module, method, args, kwargs))
        return call.finish(method(*args, **kwargs))
    finally:
        call.end()


@torch_private.uncompiled
def _new_call(unit: Unit, module: object) -> UnitCall:
    return UnitCall(unit, module)


def is_between_passes() -> bool:
    return Forward.current is None and not torch_private.in_backward()


def settle_writes(unit: Unit) -> None:
    """Within a pass, the vote that ends it does this."""
    if is_between_passes():
        unit.coordinator.settle_writes()


def unshard(unit: Unit, ahead: bool) -> None:
    """Unshards `unit` at the program's request, or with `ahead`, starts to. Collective."""
    clear_up_failure()
    if unit.depth:
        return
    if is_between_passes():
        unit.refresh()
        unit.coordinator.settle_writes()
    else:
        unit.keep_writes()
    unit.fetch(ahead)
    unit.coordinator.note_escape(unit.ranks)
    unit.is_kept = unit.buffer is not None
    if not ahead:
        with torch_private.outside_modes():
            unit.bind(receiver(unit, is_last=True))


def reduce_pending(root: Unit) -> None:
    """Does what the end of a backward does: reshards, and reduces the gradients. Collective."""
    clear_up_failure()
    with root.coordinator.lock:
        Backward.without_autograd(root)


def _stepped_by(optimizer: torch.optim.Optimizer) -> list[Unit]:
    if not (units := [unit for unit in gathered.values() if not unit.depth]):
        return []
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    return [unit for unit in units if not stepped.isdisjoint(map(id, unit.plan.parameters))]


@torch_private.uncompiled
def keep_writes_before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for unit in (units := _stepped_by(optimizer)):
        unit.keep_writes()
    if units:
        settle_writes(units[0])


@torch_private.uncompiled
def release_stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Releases the units that a step has changed, and bumps the versions of their shards.

    A fused step bumps none, and nor do operators on lists of ShardedTensors or DTensors.
    """
    for group in optimizer.param_groups:
        shards = [p for p in group["params"] if OWNER in p.__dict__ and p.grad is not None]
        torch.autograd.graph.increment_version(shards)
    for unit in _stepped_by(optimizer):
        unit.release()
