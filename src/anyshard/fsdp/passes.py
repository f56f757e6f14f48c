"""When units are gathered, released and reduced, in a forward and in a backward.

Only memory and speed depend on the guesses made here. A unit that was released too early is
gathered again on demand, and the exchange reconciles ranks that guessed differently.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from anyshard.comm.call import Ranks
from anyshard.errors import UnsupportedError
from anyshard.fsdp.buffers import free_spares
from anyshard.fsdp.containers import cast_floats, map_tensors
from anyshard.fsdp.layout import Gradients, Layout
from anyshard.fsdp.saved import Saver
from anyshard.fsdp.unit import Receiver, Unit, gathered
from anyshard.runtime import torch_private

_holders: weakref.WeakValueDictionary[tuple[Ranks, int], Unit] = weakref.WeakValueDictionary()
"""The units that may hold whole gradients."""


class _Pass:
    """What a forward and a backward share: fetching the next unit while this one computes."""

    def __init__(self) -> None:
        self._guess: Unit | None = None

    def prefetch(self, unit: Unit, chosen: list[Unit], guess: Unit | None) -> None:
        """Call it when `unit` has been fetched for use."""
        if self._guess is unit:
            self._guess = None
        for other in chosen:
            other.fetch(ahead=True)
        if not chosen and guess and guess.buffer is None and guess.exchange.overlaps(guess):
            self.drop_guess()
            self._guess = guess
            guess.fetch(ahead=True)

    def drop_guess(self) -> None:
        if self._guess is not None and not (self._guess.depth or self._guess.is_kept):
            self._guess.release()
        self._guess = None


def _teams(units: Iterable[Unit]) -> list[Ranks]:
    """The sets of ranks of these units, in an order that all ranks share."""
    return sorted({unit.ranks for unit in units}, key=lambda ranks: (len(ranks), ranks))


class _Forward(_Pass):
    """Lasts as long as the outermost call of a sharded module."""

    current: _Forward | None = None

    def __init__(self, root: Unit) -> None:
        super().__init__()
        self.root, self.units = root, dict.fromkeys(root.tree())
        self.lingering: set[Unit] = set()  # to stay whole for the backward
        self.last_begun: Unit | None = None
        self.last_ended: Unit | None = None
        for unit in self.units:
            unit.refresh()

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
            if not (unit in self.lingering or unit.is_kept):
                unit.release()
        if failed:
            return self._abandon()
        try:
            for ranks in _teams(self.root.tree()):
                self.root.exchange.meet(ranks, self.root)
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        self.root.exchange.abandon(backward=False)
        for unit in self.units:
            unit.release()
            unit.expect_zero_grad()


class _Backward(_Pass):
    """Lasts from the first time that autograd reaches a unit until autograd is done."""

    current: _Backward | None = None

    def __init__(self, first: Unit) -> None:
        super().__init__()
        self._exchange = first.exchange
        self._roots: dict[Unit, None] = {}
        self._open: dict[Unit, None] = {}
        ending = partial(self._end)
        torch_private.after_backward(ending)
        weakref.finalize(ending, self.abandon)  # autograd drops it uncalled if it fails

    @staticmethod
    def reaching(unit: Unit) -> _Backward:
        if (backward := _Backward.current) is None:
            backward = _Backward.current = _Backward(unit)
            if unit.exchange.is_recovering:  # a retry, with no forward since the failure
                for ranks in _teams(unit.root.tree()):
                    unit.exchange.meet(ranks, None)
        backward._roots[unit.root] = None
        return backward

    def open(self, unit: Unit, before: Unit | None) -> None:
        """Makes `unit` whole. Autograd goes from unit to unit, so unrelated ones are done."""
        if unit in self._open and (unit.buffer is not None or not unit.slots):
            return
        with torch_private.without_dispatch_modes():
            for other in list(self._open):
                if not (other.depth or other.contains(unit) or unit.contains(other)):
                    self._close(other)
            unit.fetch()
            self._open[unit] = None
            self.prefetch(unit, unit.backward_prefetch, None if before in self._open else before)
            if not unit.depth:  # for checkpoints inside the unit, each with a backward of its own
                unit.bind(_receiver(unit, is_last=False))

    def receive(self, unit: Unit, gradients: Gradients, is_last: bool) -> Gradients:
        returned = {}
        if torch_private.backward_fills_every_grad():
            unit.hold(gradients)
            _holders[unit.ranks, unit.number] = unit
        elif torch.is_grad_enabled():
            raise UnsupportedError(
                f"the sharded gradients of {unit.title} cannot be differentiated again; "
                "use create_graph=True only for the gradients of activations"
            )
        else:
            returned = unit.exchange.differentiate(unit, unit.prepared(gradients))
        if is_last:
            self._close(unit)
        return returned

    def _close(self, unit: Unit) -> None:
        self._open.pop(unit, None)
        if unit.reshard_after_backward and not unit.depth:
            unit.release(recycle=True)
        elif not unit.depth:
            unit.unbind()
            unit.is_kept = unit.buffer is not None
        if unit.held and unit.syncs_gradients:
            unit.exchange.reduce(unit, unit.take_gradients())

    def _units(self) -> list[Unit]:
        return [unit for root in self._roots for unit in root.tree()]

    def _end(self) -> None:
        try:
            self.drop_guess()
            # Gradients may also be held from earlier backwards, by units that this one missed.
            holders = [u for _, u in sorted(_holders.items()) if u.held and u.syncs_gradients]
            for unit in (*self._units(), *holders):
                self._close(unit)
                unit.reserve = None
            for ranks in _teams((*self._units(), *holders)):
                self._exchange.meet(ranks, None)
        except BaseException:
            self.abandon()
            raise
        _Backward.current = None
        free_spares()
        self._exchange.run_gradient_hooks()

    def abandon(self) -> None:
        """After a failure, drops the gradients that have not reached the shards."""
        if _Backward.current is self:
            _Backward.current = None
            free_spares()
            self._exchange.abandon(backward=True)
            for unit in self._units():
                unit.take_gradients()
                if not unit.depth:
                    unit.release()


def _receiver(unit: Unit, is_last: bool) -> Receiver:
    """Holds the unit weakly: the garbage collector cannot see a cycle through autograd's graph."""
    reference = weakref.ref(unit)

    def receive(layout: Layout, gradients: Gradients) -> Gradients:
        if (unit := reference()) is None:
            return {}
        unit.check_layout(layout)
        return _Backward.reaching(unit).receive(unit, gradients, is_last)

    return receive


class _Route:
    """The way back into one call of a unit."""

    def __init__(self, unit: Unit) -> None:
        self._unit = weakref.ref(unit)
        self._before = unit.before and weakref.ref(unit.before)

    def follows(self, before: Unit | None) -> None:
        self._before = before and weakref.ref(before)

    def open(self, unit: Unit) -> None:
        before = self._before() if self._before and unit is self._unit() else None
        _Backward.reaching(unit).open(unit, before)

    def reach_output(self, _: Any) -> None:
        if (unit := self._unit()) is not None:
            self.open(unit)


class Visit:
    """One call of a unit's module: `begin`, then `finish` if the call returns, then `end`."""

    def __init__(self, unit: Unit, module: object) -> None:
        self._unit, self._module = unit, module
        self._route = _Route(unit)
        self._exits = ExitStack()
        self._has_finished = self._has_graph = False

    @torch_private.uncompiled
    def begin(self, inputs: Any) -> Any:
        """Makes the unit whole, and gives `inputs` as the module is to get them."""
        unit, precision = self._unit, self._unit.options.precision
        is_outermost = _Forward.current is None and not torch_private.in_backward()
        self._first_node = torch_private.next_node_number()
        with torch_private.without_dispatch_modes():
            if torch_private.in_backward():  # a checkpoint is being recomputed
                self._route.open(unit)
            else:
                self._join_forward()
            if not unit.depth and id(self._module) not in unit.uncalled:
                unit.uncalled = set(map(id, unit.modules))
                unit.bind(_receiver(unit, is_last=True))
        unit.uncalled.discard(id(self._module))
        unit.depth += 1
        self._exits.callback(self._leave)
        if is_outermost and (device := unit.layout.accelerator) is not None:
            inputs = map_tensors(lambda tensor: tensor.to(device), inputs)
        if precision.cast_forward_inputs and precision.param_dtype is not None:
            inputs = cast_floats(precision.param_dtype, inputs)
        self._saver = Saver(unit, self._route.open)
        self._exits.enter_context(self._saver.hooks())
        return inputs

    def _join_forward(self) -> None:
        if (forward := _Forward.current) is None:
            if _Backward.current is not None:
                _Backward.current.abandon()
            forward = _Forward.current = _Forward(self._unit)
            self._exits.push(lambda kind, *_: forward.end(bool(kind) or not self._has_finished))
        forward.begin(self._unit)

    @torch_private.uncompiled
    def finish(self, output: Any) -> Any:
        """`output` as the caller is to get it."""
        if (dtype := self._unit.options.precision.output_dtype) is not None:
            output = cast_floats(dtype, output)
        if torch.is_grad_enabled():
            map_tensors(self._watch, output)
        self._has_finished = True
        return output

    def _watch(self, output: torch.Tensor) -> torch.Tensor:
        """Opens the unit at its outputs, so that ranks do it alike whatever each has saved."""
        node = output.grad_fn
        if node is not None and torch_private.node_number(node) >= self._first_node:
            node.register_prehook(self._route.reach_output)
            self._has_graph = True
        return output

    @torch_private.uncompiled
    def end(self) -> None:
        with torch_private.without_dispatch_modes():
            self._exits.close()

    def _leave(self) -> None:
        unit, forward = self._unit, _Forward.current
        unit.depth -= 1
        if forward is None or torch_private.in_backward():
            return  # the backward closes the unit
        unit.before, forward.last_ended = forward.last_ended, unit
        self._route.follows(unit.before)
        if unit.depth or (unit.uncalled and self._has_finished):
            return
        policy = unit.reshard_after_forward
        has_graph = self._has_finished and (self._has_graph or self._saver.has_saved)
        if policy is False or (policy is None and unit.parent is None and has_graph):
            forward.lingering.add(unit)
        else:
            unit.release(policy if has_graph and type(policy) is int else None, recycle=True)


def call_as_forward(
    unit: Unit, module: object, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    visit = _new_visit(unit, module)
    try:
        args, kwargs = visit.begin((args, kwargs))
        return visit.finish(method(*args, **kwargs))
    finally:
        visit.end()


@torch_private.uncompiled
def _new_visit(unit: Unit, module: object) -> Visit:
    return Visit(unit, module)


def unshard(unit: Unit, ahead: bool) -> None:
    """Makes `unit` whole at the program's request, or with `ahead`, starts to. Collective."""
    if unit.depth:
        return
    if _Forward.current is None and not torch_private.in_backward():
        unit.refresh()
    unit.fetch(ahead)
    unit.is_kept = unit.buffer is not None
    if not ahead:
        unit.bind(_receiver(unit, is_last=True))


@torch_private.uncompiled
def release_stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Drops whole copies that a step has made stale. Fused optimizers leave no other trace."""
    if units := [unit for unit in gathered.values() if not unit.depth]:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for unit in units:
            if any(id(entry.parameter) in stepped for entry in unit.layout.entries):
                unit.release()
