"""What autograd saves during a unit's forward.

A saved view of an unsharded parameter is replaced with its place in the buffer, so that the buffer
can be freed. Whichever saved tensor backward reads first gathers the unit again. That covers every
route by which a gradient can come: an auxiliary loss, a hook's capture, an output changed in place.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch

from anyshard.errors import MismatchError, UnsupportedError
from anyshard.fsdp.buffer import BufferLayout
from anyshard.fsdp.unit import Unit
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.unsharded import UnshardedParameter, UnshardedView
from anyshard.fsdp.weak_link import NO_LINK, WeakLink
from anyshard.runtime import (
    autograd_private,
    compile_private,
    dtensor_private,
    tensor_private,
)
from anyshard.tensor.dtensor import is_dtensor
from anyshard.tensor.local import local_part
from anyshard.tensor.subclasses import inner_tensors, is_wrapper

Opener = Callable[[Unit], None]

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter, UnshardedParameter, UnshardedView))


class _SavedParameter(msgspec.Struct):
    """Where a saved view of an unsharded parameter lay in its unit's buffer."""

    unit: Unit
    plan: UnitPlan
    entry: int
    version: int  # of the shard
    place: tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]
    derived: int | None  # which memory of an extension's it lay in, if not in the buffer
    layout: BufferLayout | None  # of a buffer with extensions, which choose it at each gather

    def read(self) -> torch.Tensor:
        self.unit.check_plan(self.plan)
        entry = self.plan.entries[self.entry]
        if tensor_private.version(entry.parameter) != self.version:
            raise _modified(entry.description)
        if (gathered := self.unit.gathered) is None:
            raise UnsupportedError(
                f"the parameters that {self.unit.title} saved can be read only in a backward"
            )
        buffer = gathered.buffer
        if buffer.extended is not None and buffer.extended.layout is not self.layout:
            raise UnsupportedError(
                f"an all-gather extension of {self.unit.title} gave other tensors in the backward "
                "than in the forward. Pass reshard_after_forward=False"
            )
        if self.derived is None:
            return buffer.view(*self.place)
        (dtype, *place), (_, storage) = self.place, gathered.derived[self.derived]
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)


class _SavedWrapper(msgspec.Struct):
    """A DTensor, or an extension's tensor, some of whose inner tensors were parameters."""

    unit: Unit
    inner: dict[str, Any]  # each is one of these two classes, or a tensor
    wrap: Callable[[dict[str, torch.Tensor]], torch.Tensor]

    def read(self) -> torch.Tensor:
        items = self.inner.items()
        return self.wrap({k: v.read() if isinstance(v, _PARAMETERS) else v for k, v in items})


_PARAMETERS = _SavedParameter, _SavedWrapper


class _SavedActivation(msgspec.Struct, gc=False):
    """Any other saved tensor. With hooks in force, autograd leaves checking its version to us."""

    tensor: torch.Tensor
    version: int

    def read(self) -> torch.Tensor:
        if tensor_private.version(self.tensor) != self.version:
            raise _modified(f"a {self.tensor.dtype} tensor of shape {tuple(self.tensor.shape)}")
        return self.tensor


def _modified(what: str) -> MismatchError:
    return MismatchError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}. Change it after backward, or change a clone"
    )


def _as_saved_parameter(
    tensor: torch.Tensor, gathered: Mapping[int, WeakLink[Unit]]
) -> _SavedParameter | _SavedWrapper | None:
    """Where `tensor` lies in the memory of one of the `gathered` units, if it does."""
    if type(tensor) not in _PLAIN and is_wrapper(tensor):
        return _as_saved_wrapper(tensor, gathered)
    if not tensor_private.has_storage(tensor):  # as a sparse tensor hasn't
        return None
    storage = tensor_private.storage_of(tensor)
    unit = gathered.get(id(storage), NO_LINK).get()
    if unit is None or (found := unit.gathered) is None:
        return None
    if tensor.is_conj() or tensor.is_neg() or not tensor.numel():
        return None
    offset, plan, extended = int(tensor.storage_offset()), unit.plan, found.buffer.extended
    derived = None
    if storage is found.buffer.storage:
        index = bisect.bisect_right(found.buffer.starts, offset * tensor.itemsize) - 1
        index = index if extended is None else extended.owners[index]
    else:
        derived = [id(each) for _, each in found.derived].index(id(storage))
        index = found.derived[derived][0]
    version = tensor_private.version(plan.parameters[index])
    place = tensor.dtype, offset, tensor.shape, tensor.stride()
    layout = None if extended is None else extended.layout
    return _SavedParameter(unit, plan, index, version, place, derived, layout)


def _as_saved_wrapper(tensor: Any, gathered: Mapping[int, WeakLink[Unit]]) -> _SavedWrapper | None:
    if is_dtensor(tensor):
        if (local := _as_saved_parameter(local_part(tensor), gathered)) is None:
            return None
        make = dtensor_private.dtensor_maker(tensor)
        return _SavedWrapper(local.unit, {"": local}, lambda inner: make(inner[""]))
    tensors = inner_tensors(tensor)
    saved = {name: _as_saved_parameter(each, gathered) for name, each in tensors.items()}
    if (first := next(filter(None, saved.values()), None)) is None:
        return None
    unflatten = type(tensor).__tensor_unflatten__
    arguments = tensor.__tensor_flatten__()[1], tensor.shape, tensor.stride()
    packed = {name: saved[name] or each for name, each in tensors.items()}
    return _SavedWrapper(first.unit, packed, lambda inner: unflatten(inner, *arguments))


class _Unpacking:
    """Stands in for a tuple of tensors, and reads the parameters among them only when unpacked."""

    def __init__(self, items: list[Any], unpack: Callable[[Any], torch.Tensor]) -> None:
        self._items, self._unpack = items, unpack

    def __getitem__(self, index: int) -> Any:
        item = self._items[index]
        return self._unpack(item) if isinstance(item, _PARAMETERS) else item


class UnitSaver:
    """The saved-tensor hooks of one forward.

    Only the innermost hooks apply, so these pass all but parameters on to the ones that were in
    force, such as those of activation checkpointing.
    """

    def __init__(self, unit: Unit, opener: Opener) -> None:
        self._unit, self._opener, self._gathered = unit, opener, unit.coordinator.gathered
        self._outer = autograd_private.saved_tensor_hooks()
        if self._outer and isinstance(
            parent := getattr(self._outer[1], "__self__", None), UnitSaver
        ):
            self._outer = parent._outer
        self.has_saved = False

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        pack = autograd_private.as_transparent(self._pack, self._outer)
        return torch.autograd.graph.saved_tensors_hooks(pack, self._unpack)

    def pack_contexts(self, last: Any, first_number: int) -> None:
        """bitsandbytes keeps its weights in `ctx.tensors`, where no hook sees them.

        This goes back from the node `last` through those of the forward.
        """
        nodes, seen = [last], {last}
        while nodes:
            node = nodes.pop()
            if type(getattr(node, "tensors", None)) is tuple:
                items = [self._packed_if_parameter(value) for value in node.tensors]
                if any(isinstance(item, _PARAMETERS) for item in items):
                    node.tensors = _Unpacking(items, self._unpack)
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    if autograd_private.node_number(earlier) >= first_number:
                        nodes.append(earlier)

    def _packed_if_parameter(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return _as_saved_parameter(value, self._gathered) or value

    @compile_private.never_compiled
    def _pack(self, tensor: torch.Tensor) -> Any:
        self.has_saved = True
        if (view := _as_saved_parameter(tensor, self._gathered)) is not None:
            return view
        if self._outer is not None:
            return self._outer[0](tensor)
        return _SavedActivation(tensor.detach(), tensor_private.version(tensor))

    @compile_private.never_compiled
    def _unpack(self, packed: Any) -> torch.Tensor:
        # Not only for parameters: a checkpoint inside the unit reads its inputs, then reruns.
        is_parameter = isinstance(packed, _PARAMETERS)
        unit = packed.unit if is_parameter else self._unit
        is_needed = not unit.in_backward and (is_parameter or unit.settings.unshards_in_backward)
        if is_needed and autograd_private.in_backward():
            self._opener(unit)
        if is_parameter or self._outer is None:
            tensor: torch.Tensor = packed.read()
            return tensor
        return self._outer[1](packed)
