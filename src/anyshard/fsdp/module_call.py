"""Where the program enters a unit: a call of its module, or a request to unshard or to reduce."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anyshard.fsdp.backward import Backward, BackwardEntry, clear_up_failure, receiver
from anyshard.fsdp.inputs import ConvertedInputs
from anyshard.fsdp.saved_tensors import UnitSaver
from anyshard.fsdp.schedule import Forward, passes_of
from anyshard.fsdp.unit import KeptBy, Unit
from anyshard.runtime import autograd_private, fsdp2_private, interrupts, operator_private
from anyshard.runtime.compile_private import uncompiled
from anyshard.runtime.containers import cast_floats, map_tensors


class UnitCall:
    """One call of a unit's module: `begin`, then `finish` if the call returns, then `end`.

    Ctrl-C is deferred during those, since `end` could not undo half of one.
    """

    def __init__(self, unit: Unit, module: object) -> None:
        self._unit, self._module, self._passes = unit, module, passes_of(unit)
        self._entry = BackwardEntry(unit)
        self._forward: Forward | None = None  # that this call has started, as the outermost
        self._inputs: ConvertedInputs | None = None
        self._saver: UnitSaver | None = None
        self._saving_hooks: Any = None  # for saved tensors, while they are in force
        self._is_inside = self._has_finished = self._has_graph = False

    @uncompiled
    def begin(self, inputs: Any) -> Any:
        """Unshards the unit, and returns `inputs` on its device and in its dtype."""
        with interrupts.deferred():
            is_recomputing = autograd_private.in_backward()  # for an activation checkpoint
            self._first_node = autograd_private.next_node_number()
            with operator_private.outside_modes():
                self._enter_unit(is_recomputing)
            inputs = self._converted(inputs)
            if self._unit.is_bound_for_inference:  # its memory stays, whatever autograd saves
                return inputs
            self._saver = UnitSaver(self._unit, self._entry.open)
            # A checkpoint that works through the module's own hooks was inside ours the first time.
            is_rerun = is_recomputing and fsdp2_private.is_rerun_by_hooks(self._module)
            if autograd_private.may_hook_saved_tensors() and not is_rerun:
                hooks = self._saver.hooks()
                hooks.__enter__()
                self._saving_hooks = hooks
            return inputs

    def _enter_unit(self, is_recomputing: bool) -> None:
        unit = self._unit
        if is_recomputing:
            self._entry.open(unit)
        else:
            forward = self._passes.forward
            if forward is None:
                forward = self._forward = Forward(unit)
                forward.start()
            forward.reach(unit)
        if unit.is_first_call(self._module):
            if not unit.is_bound_for_inference:
                unit.bind(receiver(unit, is_last=True))
            if not is_recomputing:
                unit.checksum_first_forward((unit.modules[0].training, torch.is_grad_enabled()))
        unit.enter_call(self._module)
        self._is_inside = True

    def _converted(self, inputs: Any) -> Any:
        device, precision = self._unit.plan.accelerator, self._unit.options.precision
        device = None if self._forward is None else device
        dtype = precision.param_dtype if precision.cast_forward_inputs else None
        if device is None and dtype is None:
            return inputs

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor if device is None else tensor.to(device)
            return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor

        self._inputs = ConvertedInputs(inputs, convert)
        return self._inputs.values

    @uncompiled
    def finish(self, output: Any) -> Any:
        """Casts `output` if the policy says so, and hooks it for the backward."""
        if self._inputs is not None:
            output, self._inputs = self._inputs.write_back(output), None
        if (dtype := self._unit.options.precision.output_dtype) is not None:
            output = cast_floats(dtype, output)
        if torch.is_grad_enabled() and not operator_private.in_transform():
            map_tensors(self._hook_output, output)
        self._has_finished = True
        return output

    def _hook_output(self, output: torch.Tensor) -> torch.Tensor:
        """Has backward unshard the unit at this output, so that ranks do it at the same point."""
        node = output.grad_fn
        if node is not None and autograd_private.node_number(node) >= self._first_node:
            node.register_prehook(self._entry.reach_output)
            self._has_graph = True
            if self._saver is not None and self._unit.plan.is_quantised:
                self._saver.pack_contexts(node, self._first_node)
        return output

    @uncompiled
    def end(self) -> None:
        with interrupts.deferred(), operator_private.outside_modes():
            has_failed = True
            try:
                if self._saving_hooks is not None:
                    self._saving_hooks.__exit__()
                if self._is_inside and self._has_finished:
                    self._leave_unit()
                elif self._is_inside:
                    # A backward within it may have failed, which autograd's thread then clears up.
                    with self._unit.coordinator.lock:
                        self._leave_unit()
                has_failed = not self._has_finished
            finally:
                if self._forward is not None:
                    self._forward.end(has_failed)

    def _leave_unit(self) -> None:
        unit, forward = self._unit, self._passes.forward
        unit.leave_call()
        if forward is None or autograd_private.in_backward():
            return  # the backward closes the unit
        unit.next_in_backward = self._entry.comes_next = forward.last_ended
        forward.last_ended = unit.link
        if unit.depth or (unit.awaits_calls and self._has_finished):
            return
        policy = unit.settings.reshard_after_forward
        has_saved = self._saver is not None and self._saver.has_saved
        has_graph = self._has_finished and (self._has_graph or has_saved)
        is_inference = not torch.is_grad_enabled()
        # By the backward; or by the next forward, unless that would keep all of the model.
        is_needed_next = (
            policy is None
            and unit.is_root
            and (has_graph or (is_inference and unit.has_inner_units))
        )
        if policy is False or is_needed_next or unit.kept_by is KeptBy.PIPELINE:
            forward.kept.add(unit)
            if unit.plan.tied or not unit.is_bound_for_inference:  # or the forward's end will do
                unit.flush_writes(is_quick=is_inference)
        else:
            neighbours = unit.neighbours if has_graph else 0
            unit.reshard(neighbours, recycle=True)


def call_as_forward(
    unit: Unit, module: object, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Runs `method` with the unit unsharded. Collective."""
    call = _new_call(unit, module)
    try:
        args, kwargs = call.begin((args, kwargs))
        if unit.next_in_chain is None:
            output = method(*args, **kwargs)
        else:
            output = call_as_forward(unit.next_in_chain, module, method, args, kwargs)
        return call.finish(output)
    finally:
        call.end()


@uncompiled
def _new_call(unit: Unit, module: object) -> UnitCall:
    return UnitCall(unit, module)


def settle_writes(unit: Unit) -> None:
    """Has the ranks compare what they wrote. Within a pass, the vote that ends it does this."""
    if unit.coordinator.is_between_passes():
        unit.coordinator.settle_writes()


def unshard(unit: Unit, only_start: bool) -> None:
    """Unshards `unit` at the program's request, and keeps it so. Collective."""
    clear_up_failure(unit)
    if unit.depth:
        return
    if unit.coordinator.is_between_passes():
        if unit.kept_by is KeptBy.FORWARD:  # another rank's shard may have changed since
            unit.reshard()
        unit.refresh()
        unit.coordinator.settle_writes()
    else:
        unit.flush_writes()
    if only_start:
        unit.start_unshard()
    else:
        unit.unshard()
        with operator_private.outside_modes():
            unit.bind(receiver(unit, is_last=True))
    unit.keep_for_user()
    if unit.tracker is not None and unit.coordinator.is_between_passes():
        unit.tracker.track_dtensors()
        unit.watch_shards()


def reduce_pending(root: Unit) -> None:
    """Does what the end of a backward does: reshards, and reduces the gradients. Collective."""
    clear_up_failure(root)
    with root.coordinator.lock:
        Backward.without_autograd(root)
