"""What autograd saves during a unit's forward.

A saved view of an unsharded parameter is replaced with its place in the buffer, so that the buffer
can be freed. Whichever saved tensor backward reads first gathers the unit again. That covers every
route by which a gradient can come: an auxiliary loss, a hook's capture, an output changed in place.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from anyshard.errors import MismatchError, UnsupportedError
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

Opener = Callable[[Unit], None]

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter, UnshardedParameter, UnshardedView))
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


class _SavedParameter(NamedTuple):
    """Where a saved view of an unsharded parameter lay in its unit's buffer."""

    unit: Unit
    plan: UnitPlan
    entry: int
    version: int  # of the shard
    place: tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]
    wrap: Callable[[torch.Tensor], torch.Tensor] | None

    def read(self) -> torch.Tensor:
        self.unit.check_plan(self.plan)
        entry = self.plan.entries[self.entry]
        if tensor_private.version(entry.parameter) != self.version:
            raise _modified(entry.description)
        if (buffer := self.unit.buffer) is None:
            raise UnsupportedError(
                f"the parameters that {self.unit.title} saved can be read only in a backward"
            )
        tensor = buffer.view(*self.place)
        return tensor if self.wrap is None else self.wrap(tensor)


class _SavedActivation(NamedTuple):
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
) -> _SavedParameter | None:
    """Where `tensor` lies in the buffer of one of the `gathered` units, if it does."""
    is_wrapped = type(tensor) not in _PLAIN and is_dtensor(tensor)
    local = dtensor_private.dtensor_local(tensor) if is_wrapped else tensor
    is_plain = type(local) in _PLAIN or type(local).__torch_dispatch__ is _NO_DISPATCH
    if not (is_plain and tensor_private.has_storage(local)):  # as a sparse tensor hasn't
        return None
    unit = gathered.get(id(tensor_private.storage_of(local)), NO_LINK).get()
    if unit is None or (buffer := unit.buffer) is None:
        return None
    if local.is_conj() or local.is_neg() or not local.numel():
        return None
    offset, entries = int(local.storage_offset()), unit.plan.entries
    index = bisect.bisect_right(buffer.starts, offset * local.itemsize) - 1
    return _SavedParameter(
        unit,
        unit.plan,
        index,
        tensor_private.version(entries[index].parameter),
        (local.dtype, offset, local.shape, local.stride()),
        dtensor_private.dtensor_maker(tensor) if is_wrapped else None,
    )


class _Unpacking:
    """Stands in for a tuple of tensors, and reads the parameters among them only when unpacked."""

    def __init__(self, items: list[Any], unpack: Callable[[Any], torch.Tensor]) -> None:
        self._items, self._unpack = items, unpack

    def __getitem__(self, index: int) -> Any:
        item = self._items[index]
        return self._unpack(item) if isinstance(item, _SavedParameter) else item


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
                if any(isinstance(item, _SavedParameter) for item in items):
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
        unit = packed.unit if isinstance(packed, _SavedParameter) else self._unit
        if not unit.in_backward and autograd_private.in_backward():
            self._opener(unit)
        if isinstance(packed, _SavedParameter) or self._outer is None:
            tensor: torch.Tensor = packed.read()
            return tensor
        return self._outer[1](packed)
