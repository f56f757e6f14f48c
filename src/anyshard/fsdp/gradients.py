"""`GradientSink` takes reduced gradients to the shards' `.grad`.

During a backward a gradient is added at once to a `.grad` that is as it was when the reduction
began, which frees its memory. Gradient hooks get theirs when it is complete. Any other waits for
the backward's end, which a failed one never has.

An accelerator's thread can outlast a failed backward (see `device_thread.py`). A ShardedTensor's
`.grad` then cuts it off. A DTensor's can't, so that thread adds nothing to one before the end.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import msgspec
import torch
from msgspec.structs import astuple

from anyshard.comm import threads
from anyshard.fsdp.device_thread import gradient_access
from anyshard.fsdp.held_back import end_holding, reduced_gradient
from anyshard.fsdp.plan_entry import Gradients
from anyshard.fsdp.scattered import ScatteredGrads
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.move.buckets import LaunchedReduction
from anyshard.runtime import (
    autograd_private,
    tensor_private,
)
from anyshard.runtime.phase import ProgramPhase
from anyshard.tensor.base import ShardedBase
from anyshard.tensor.local import as_local

_Seen = tuple[torch.Tensor, int]  # a `.grad` and its version

_MOST_ALL_REDUCES = 2  # under way when a reduction begins. Each holds a unit's shard of memory


class _Reduction(msgspec.Struct):
    plan: UnitPlan
    collect: Callable[[], Gradients]
    seen: dict[int, _Seen]
    position: int  # in a recorded order
    unsure: Collection[int]  # the entries that perhaps no rank has used
    is_final: bool  # every rank has said that this backward has no more for the plan


def _safe_to_touch(plan: UnitPlan, indices: Collection[int]) -> Collection[int]:
    """Those of the entries whose `.grad` the program can't be using beside this thread."""
    if not threads.is_autograds(threading.current_thread()):
        return indices
    return [index for index in indices if isinstance(plan.parameters[index], ShardedBase)]


class GradientSink:
    """Collects the results of a job's gradient reductions, and adds them to the shards' `.grad`."""

    def __init__(self, is_holding: bool = False) -> None:
        self.is_holding = is_holding  # so it writes to no `.grad`, as its results may be dropped
        self.has_had_any = False  # since the last delivery
        self.is_dropped = False
        self.added = self._collected = 0  # how many reductions, ever
        self._scattered_while_holding: list[ScatteredGrads] = []
        self._complete: list[int] = []  # the ids of those in `_waiting` whose hooks may run
        self._reductions: deque[_Reduction] = deque()
        self._unsure: list[tuple[int, int, torch.Tensor, torch.Tensor]] = []
        self._waiting: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the parameter's id
        self._stream: torch.Stream | None = None  # on which gradients last landed
        self._download: torch.Event | None = None  # of the latest gradients to go to the host

    def add(
        self,
        plan: UnitPlan,
        used: Sequence[int],
        collect: Callable[[], Gradients],
        position: int = -1,
        unsure: Collection[int] = (),
        is_final: bool = False,
    ) -> None:
        """Notes a reduction that has been launched. Any thread may call it."""
        self.has_had_any = True
        seen: dict[int, _Seen] = {}
        with gradient_access() as is_allowed:
            for index in _safe_to_touch(plan, used) if is_allowed else ():
                if (grad := reduced_gradient(plan.parameters[index])) is not None:
                    seen[index] = grad, tensor_private.version(grad)
        self._reductions.append(_Reduction(plan, collect, seen, position, unsure, is_final))
        self.added += 1

    def add_scatter(self, plan: UnitPlan, finish: Callable[[], Gradients]) -> None:
        """As `add`, for a reduce-scatter whose results are to wait for an all-reduce."""

        def collect() -> Gradients:
            plan.scattered.add(finish(), is_wanted=lambda: not self.is_dropped)
            return {}

        self.has_had_any = True
        if self.is_holding:
            self._scattered_while_holding.append(plan.scattered)
        if plan.accelerator is None:
            collect()  # the next call, which may be on this thread too, can need the results
        else:
            self.add(plan, (), collect)

    def drop(self) -> None:
        """Frees the buffers of the reductions so far, and takes no more results."""
        self.is_dropped = True
        for scattered in self._scattered_while_holding if self.is_holding else ():
            scattered.clear()
        while self._reductions:
            self._reductions.popleft().collect()

    def make_room(self, in_flight: int) -> None:
        """Frees the unsharded gradients of earlier reductions, but the last `in_flight - 1`.

        The compute does not wait for the latest all-reduces among replicas, which need only shards.
        """
        running = 0
        for reduction in reversed(self._reductions):
            launched = reduction.collect
            if not isinstance(launched, LaunchedReduction):
                break
            if running >= in_flight - 1:
                if not launched.among_replicas or running >= in_flight - 1 + _MOST_ALL_REDUCES:
                    break
                launched.free_inputs()
            running += 1
        self.collect(leave=running)

    def collect(self, leave: int = 0) -> None:
        """Takes the results of the reductions so far, but the last `leave`, and frees buffers."""
        while len(self._reductions) > leave:
            self._collect_next()

    def collect_first(self, count: int) -> None:
        """As `collect`, but only up to the `count`th reduction that was ever added."""
        while self._reductions and self._collected < count:
            self._collect_next()

    def _collect_next(self) -> None:
        plan, collect, seen, position, unsure, is_final = astuple(self._reductions.popleft())
        self._collected += 1
        if plan.accelerator is not None and self._stream is None:
            self._stream = torch.accelerator.current_stream(plan.accelerator)
        self._move_to_current_stream()
        parts = collect()
        gradients, download = plan.as_gradients(parts)
        self._download = download or self._download
        with gradient_access() as is_allowed:
            usable = _safe_to_touch(plan, seen) if is_allowed and not self.is_holding else ()
            seen = {index: seen[index] for index in usable}
            for index, gradient in gradients.items():
                parameter = plan.entries[index].parameter
                if index in unsure:
                    self._unsure.append((position, index, parameter, gradient))
                else:
                    self._accumulate(parameter, gradient, seen.get(index))
        if is_final and not self.is_holding:
            self._complete += [key for key in map(id, plan.parameters) if key not in plan.tied]

    def _move_to_current_stream(self) -> None:
        """Orders results that were made on another stream, for models whose units use several."""
        if (last := self._stream) is None:
            return
        if (current := torch.accelerator.current_stream(last.device)) != last:
            current.wait_stream(last)
            unsure = [gradient for _, _, _, gradient in self._unsure]
            for gradient in (*unsure, *(gradient for _, gradient in self._waiting.values())):
                if (part := as_local(gradient, "a gradient").shards.parts[0]).device == last.device:
                    part.record_stream(current)
            self._stream = current

    def settle(self, unused: Mapping[int, Collection[int]]) -> None:
        """Accepts the gradients that a replay reduced on a guess, unless no rank used them."""
        self.collect()
        self._move_to_current_stream()
        unsure, self._unsure = self._unsure, []
        for position, index, parameter, gradient in unsure:
            if index not in unused.get(position, ()):
                self._accumulate(parameter, gradient, None)

    def _accumulate(
        self, parameter: torch.Tensor, gradient: torch.Tensor, seen: _Seen | None
    ) -> None:
        if seen is not None and not autograd_private.has_gradient_hooks(parameter):
            grad, version = seen
            if grad is reduced_gradient(parameter) and tensor_private.version(grad) == version:
                return self._add_to(grad, gradient)
        if (waiting := self._waiting.get(id(parameter))) is not None:
            return self._add_to(waiting[1], gradient)
        self._waiting[id(parameter)] = parameter, gradient

    def _add_to(self, total: torch.Tensor, gradient: torch.Tensor) -> None:
        self._await_download()
        with torch.no_grad():
            total.add_(gradient)

    def _await_download(self) -> None:
        if self._download is not None:
            self._download.synchronize()
            self._download = None

    def deliver_complete(self, phase: ProgramPhase) -> None:
        """Right after a final reduction: writes the gradients that are complete, and runs hooks.

        All ranks are then at the same point, so a hook may make collective calls. On an accelerator
        the latest reduction is left to overlap with the compute.
        """
        if not (self._reductions and self._reductions[-1].is_final):
            return
        plan = self._reductions[-1].plan
        self.collect(leave=int(plan.accelerator is not None and plan.options.mesh.size() > 1))
        keys, self._complete = self._complete, []
        complete = [self._waiting.pop(key) for key in keys if key in self._waiting]
        with gradient_access() as is_allowed:
            if is_allowed:
                for parameter, _ in complete:
                    end_holding(parameter)
                self._write(complete, phase)

    def deliver(self, phase: ProgramPhase, has_ranks_ahead: bool) -> None:
        """Writes the rest of the gradients, at the end of a backward.

        Ranks that are ahead run their hooks only after this rank's last backward of the step. So
        the gradients that have hooks wait for that one here too.
        """
        self._move_to_current_stream()
        waiting, self._waiting, self._complete = self._waiting, {}, []
        if has_ranks_ahead:
            for key, (parameter, _) in list(waiting.items()):
                if autograd_private.has_gradient_hooks(parameter):
                    self._waiting[key] = waiting.pop(key)
        self.has_had_any, self._scattered_while_holding = False, []
        if not self._waiting:
            self._stream = None
        self._write(waiting.values(), phase)

    def _write(
        self, gradients: Iterable[tuple[torch.Tensor, torch.Tensor]], phase: ProgramPhase
    ) -> None:
        """Adds each gradient to its parameter's `.grad`: through autograd, if that has hooks."""
        hooked = []
        self._await_download()
        for parameter, gradient in gradients:
            if parameter.requires_grad and autograd_private.has_gradient_hooks(parameter):
                hooked.append((parameter, gradient))
            elif parameter.grad is None:
                parameter.grad = gradient
            else:
                self._add_to(parameter.grad, gradient)
        if hooked:
            phase.is_delivering_gradients = True
            try:
                torch.autograd.backward([p for p, _ in hooked], [grad for _, grad in hooked])
            finally:
                phase.is_delivering_gradients = False
