"""What runs around a unit's forward and backward: when to gather, release and reduce.

A call of a sharded module enters at `call_as_forward`. Autograd comes back through `BackwardEntry`,
and hands over a unit's gradients through `_receiver`.

Only memory and speed depend on the guesses made here. A unit that was released too early is
gathered again on demand, and the coordinator reconciles ranks that guessed differently.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch

from anyshard.comm.call import Ranks
from anyshard.errors import MismatchError, UnsupportedError
from anyshard.fsdp.binding import Receiver
from anyshard.fsdp.buffer import free_spares
from anyshard.fsdp.containers import cast_floats, map_tensors
from anyshard.fsdp.saved_tensors import UnitSaver
from anyshard.fsdp.unit import Unit, gathered
from anyshard.fsdp.unit_plan import Gradients, UnitPlan
from anyshard.runtime import fsdp2_private, interrupts, patches, torch_private

_with_pending_grads: weakref.WeakValueDictionary[tuple[Ranks, int], Unit] = (
    weakref.WeakValueDictionary()
)
"""The units that may have gradients to reduce, by their ranks and number."""


class _Pass:
    """What a forward and a backward share: fetching the next unit while this one computes."""

    def __init__(self) -> None:
        self._guess: Unit | None = None

    def prefetch(self, unit: Unit, chosen: list[Unit], guess: Unit | None) -> None:
        """Once `unit` is gathered, starts on the units that were `chosen`, or else `guess`."""
        if self._guess is unit:
            self._guess = None
        for other in chosen:
            other.fetch(ahead=True)
        if not chosen and guess and guess.buffer is None and guess.coordinator.overlaps(guess):
            self.drop_guess()
            self._guess = guess
            guess.fetch(ahead=True)

    def drop_guess(self) -> None:
        if self._guess is not None and not (self._guess.depth or self._guess.is_kept):
            self._guess.release()
        self._guess = None


def _rank_sets(units: Iterable[Unit]) -> list[Ranks]:
    """The sets of ranks of these units, in an order that all ranks share."""
    return sorted({unit.ranks for unit in units}, key=lambda ranks: (len(ranks), ranks))


def _begin_pass(root: Unit, *kind: Hashable) -> None:
    if len(root.ranks) > 1:
        root.coordinator.begin_pass(root, (*kind, hash(tuple(map(Unit.expectation, root.tree())))))


class _Forward(_Pass):
    """Lasts as long as the outermost call of a sharded module."""

    current: _Forward | None = None

    def __init__(self, root: Unit) -> None:
        super().__init__()
        self.root = root
        self.units: dict[Unit, None] = {}
        self.kept_for_backward: set[Unit] = set()
        self.last_begun: Unit | None = None
        self.last_ended: Unit | None = None
        for unit in root.tree():  # which finds a unit's children only after it is refreshed
            self.units[unit] = None
            unit.refresh()
        root.coordinator.settle_writes()

    def begin(self, unit: Unit) -> None:
        for other in (unit, *unit.forward_prefetch):
            if other not in self.units:
                self.units[other] = None
                other.refresh()
        if self.last_begun is not None:
            self.last_begun.after = unit
        self.last_begun, guess = unit, unit.after
        unit.after = None
        unit.fetch()
        self.prefetch(unit, unit.forward_prefetch, guess if guess in self.units else None)

    def end(self, failed: bool) -> None:
        _Forward.current = None
        free_spares()
        for unit in self.units:
            unit.uncalled.clear()
            if unit.buffer is not None and not (unit in self.kept_for_backward or unit.is_kept):
                unit.release()
            elif unit.buffer is not None:
                unit.keep_writes()
        if failed:
            return self._abandon()
        try:
            self.root.coordinator.serve_until_done(_rank_sets(self.root.tree()), self.root)
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        self.root.coordinator.abandon(backward=False)
        for unit in self.units:
            unit.release()
            unit.pending_grads.note_failure(unit.plan)


class _Backward(_Pass):
    """Lasts from the first time that autograd reaches a unit until autograd is done.

    An accelerator's nodes run on a thread of autograd's, which finishes the one that it is in even
    if `backward` has raised meanwhile. The coordinator's lock keeps that apart from what follows.
    """

    current: _Backward | None = None

    def __init__(self, first: Unit) -> None:
        super().__init__()
        self._coordinator = first.coordinator
        self._roots: dict[Unit, None] = {}
        self._open: dict[Unit, None] = {}

    @staticmethod
    def reaching(unit: Unit) -> _Backward:
        """The running backward, which begins now if `unit` is the first that it reaches."""
        if _Forward.current is not None and not _is_backward_running():
            raise MismatchError("this backward has failed, and the program has begun a forward")
        if (backward := _Backward.current) is None:
            backward = _Backward.current = _Backward(unit)
            ending = partial(backward._end)
            torch_private.after_backward(ending)
            weakref.finalize(ending, backward.abandon)  # autograd drops it uncalled if it fails
            backward._begin(unit.root, torch_private.backward_fills_every_grad())
        backward._roots[unit.root] = None
        return backward

    def _begin(self, root: Unit, kind: Hashable) -> None:
        if root.coordinator.failure:  # a retry, with no forward since the failure
            root.coordinator.serve_until_done(_rank_sets(root.tree()), None)
        _begin_pass(root, "backward", kind)

    @staticmethod
    def without_autograd(root: Unit) -> None:
        backward = _Backward.current = _Backward(root)
        backward._roots[root] = None
        try:
            backward._begin(root, "only reductions")
            backward._end()
        finally:
            backward.abandon()

    def open(self, unit: Unit, before: Unit | None) -> None:
        """Unshards `unit`, and closes the open units that are not around it or inside it."""
        if unit in self._open and (unit.buffer is not None or not unit.slots):
            return
        with torch_private.outside_modes():
            for other in list(self._open):
                if not (other.depth or other.contains(unit) or unit.contains(other)):
                    self._close(other)
            if not unit.depth:
                unit.keep_writes()
            unit.fetch()
            self._open[unit] = None
            self.prefetch(unit, unit.backward_prefetch, None if before in self._open else before)
            if not unit.depth:  # for checkpoints inside the unit, each with a backward of its own
                unit.bind(_receiver(unit, is_last=False))
            unit.is_open = True

    def receive(self, unit: Unit, gradients: Gradients, is_last: bool) -> Gradients:
        """Takes unsharded gradients. Returns sharded ones only to `torch.autograd.grad`."""
        returned = {}
        shards = unit.plan.parameters  # which may have been frozen since the forward
        gradients = {i: _plain(each) for i, each in gradients.items() if shards[i].requires_grad}
        if torch_private.backward_fills_every_grad():
            unit.pending_grads.add(unit.plan, gradients, copy=not unit.syncs_gradients)
            _with_pending_grads[unit.ranks, unit.number] = unit
        elif torch.is_grad_enabled():
            raise UnsupportedError(
                f"the sharded gradients of {unit.title} cannot be differentiated again; "
                "use create_graph=True only for the gradients of activations"
            )
        else:
            returned = unit.coordinator.differentiate(unit, gradients)
        if is_last:
            self._close(unit)
        return returned

    def _close(self, unit: Unit) -> None:
        """Reshards `unit`, and starts to reduce its gradients."""
        self._open.pop(unit, None)
        unit.is_open = False
        unit.collect_gradients()
        if unit.reshard_after_backward and not unit.depth:
            unit.release(recycle=True)
            unit.is_held = False
        elif not (unit.depth or unit.is_held):
            unit.unbind()
            unit.is_kept = unit.buffer is not None
        if unit.pending_grads and unit.syncs_gradients:
            if unit.reduces_unused:
                unit.pending_grads.add_zeros(unit.plan)
            unit.coordinator.reduce(unit, unit.pending_grads.take())

    def _units(self) -> list[Unit]:
        return [unit for root in self._roots for unit in root.tree()]

    def _end(self) -> None:
        try:
            self.drop_guess()
            # Units that this backward missed may have gradients from earlier ones.
            earlier = [
                u
                for _, u in sorted(_with_pending_grads.items())
                if u.pending_grads and u.syncs_gradients
            ]
            for unit in (*self._units(), *earlier):
                if unit.buffer is not None or unit.pending_grads or unit.is_open:
                    self._close(unit)
                unit.post_forward_shard = None
            self._coordinator.serve_until_done(_rank_sets((*self._units(), *earlier)), None)
        except BaseException:
            self.abandon()
            raise
        _Backward.current = None
        free_spares()
        self._coordinator.deliver_gradients()

    def abandon(self) -> None:
        """After a failure, drops the gradients that have not reached the shards."""
        with self._coordinator.lock:
            if _Backward.current is self:
                _Backward.current = None
                free_spares()
                self._coordinator.abandon(backward=True)
                for unit in self._units():
                    unit.pending_grads.take()
                    unit.is_open = False
                    if not unit.depth:
                        unit.release()


def _plain(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.requires_grad or gradient.layout != torch.strided or gradient.is_conj():
        return gradient.detach().to_dense().resolve_conj()
    return gradient


def _is_backward_running() -> bool:
    return torch_private.is_backward_awaited(patches.other_stacks().values())


def clear_up_failure() -> None:
    """Reshards after a backward that has raised, if autograd's thread has yet to see to that."""
    backward = _Backward.current
    if backward is not None and not torch_private.in_backward() and not _is_backward_running():
        backward.abandon()


def _receiver(unit: Unit, is_last: bool) -> Receiver:
    """The function to which autograd gives the unit's unsharded gradients.

    It holds the unit weakly: the garbage collector cannot see a cycle through autograd's graph.
    """
    reference = weakref.ref(unit)

    def receive(plan: UnitPlan, gradients: Gradients) -> Gradients:
        if (unit := reference()) is None:
            return {}
        unit.check_plan(plan)
        with unit.coordinator.lock:
            return _Backward.reaching(unit).receive(unit, gradients, is_last)

    return receive


class BackwardEntry:
    """Gathers a unit again when autograd reaches one of its calls, and prefetches the next."""

    def __init__(self, unit: Unit) -> None:
        self._unit = weakref.ref(unit)
        self._before = unit.before and weakref.ref(unit.before)

    def follows(self, before: Unit | None) -> None:
        self._before = before and weakref.ref(before)

    def open(self, unit: Unit) -> None:
        if unit.is_held and not unit.syncs_gradients and (unit.watch or not unit.slots):
            return  # a pipeline's backward, which needs nothing from the other ranks
        before = self._before() if self._before and unit is self._unit() else None
        with unit.coordinator.lock:
            _Backward.reaching(unit).open(unit, before)

    def reach_output(self, _: Any) -> None:
        if (unit := self._unit()) is not None:
            self.open(unit)


class UnitCall:
    """One call of a unit's module: `begin`, then `finish` if the call returns, then `end`.

    Ctrl-C is held back during those, since `end` could not undo half of one.
    """

    def __init__(self, unit: Unit, module: object) -> None:
        self._unit, self._module = unit, module
        self._entry = BackwardEntry(unit)
        self._started: _Forward | None = None  # if this is the outermost call
        self._hooks: Any = None  # for saved tensors, while they are in force
        self._is_inside = False
        self._has_finished = self._has_graph = self._was_held = False

    @torch_private.uncompiled
    def begin(self, inputs: Any) -> Any:
        """Unshards the unit, and returns `inputs` on its device and in its dtype."""
        self._was_held = interrupts.hold(True)
        unit, precision = self._unit, self._unit.options.precision
        in_backward = torch_private.in_backward()
        is_outermost = _Forward.current is None and not in_backward
        self._first_node = torch_private.next_node_number()
        with torch_private.outside_modes():
            if in_backward:  # a checkpoint is being recomputed
                self._entry.open(unit)
            else:
                self._join_forward()
            if not unit.depth and id(self._module) not in unit.uncalled:
                unit.uncalled = set(map(id, unit.modules))
                unit.bind(_receiver(unit, is_last=True))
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
        if (forward := _Forward.current) is None:
            with self._unit.coordinator.lock:
                if _Backward.current is not None:
                    _Backward.current.abandon()
                forward = _Forward.current = _Forward(self._unit)
            self._started = forward
            _begin_pass(self._unit, "forward", torch.is_grad_enabled())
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
        unit, forward = self._unit, _Forward.current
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
    return _Forward.current is None and not torch_private.in_backward()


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
        unit.bind(_receiver(unit, is_last=True))


def reduce_pending(root: Unit) -> None:
    """Does what the end of a backward does: reshards, and reduces the gradients. Collective."""
    clear_up_failure()
    with root.coordinator.lock:
        _Backward.without_autograd(root)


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
    """Releases the units that a step has changed. A fused step bumps no version counter."""
    for unit in _stepped_by(optimizer):
        unit.release()
