"""`ParamSlot`: where a parameter is registered, and what it is while it is unsharded."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.runtime import (
    module_private,
    tensor_private,
)
from anyshard.tensor.base import OWN_ATTRIBUTES, QUANT_STATE

_STACKS = "_anyshard_unsharded"
_ORIGINALS = "_anyshard_forms"
SHADOWED_METHOD = "redistribute"  # see `dtensor_checks.py`
ORIGIN = "_anyshard_origin"  # see `unsharded.py`
_NOT_THE_PROGRAMS = frozenset(
    (*OWN_ATTRIBUTES, SHADOWED_METHOD, ORIGIN, tensor_private.PARAMETER_MARK)
)

# If a shard had this, bitsandbytes would add keys to the state dict that DCP cannot load.
_HIDDEN = {"quant_state": QUANT_STATE}
_SHOWN = {hidden: name for name, hidden in _HIDDEN.items()}


class TensorParallel(NamedTuple):
    """The mesh and placements of a parameter that is a DTensor whenever it is unsharded."""

    mesh: Any
    placements: tuple[Any, ...]
    data_axes: tuple[int, ...] = ()  # those that are the unit's, under `dp_mesh_dims`

    def own_placements(self) -> list[Any]:
        """Those on the axes that are not the unit's."""
        return [each for axis, each in enumerate(self.placements) if axis not in self.data_axes]

    def __deepcopy__(self, memo: dict[int, Any]) -> TensorParallel:
        return self


class OriginalParamSpec(NamedTuple):
    """What a parameter was before it was sharded, and is again while it is unsharded."""

    kind: type[torch.Tensor] = nn.Parameter
    parallel: TensorParallel | None = None
    dtype: torch.dtype | None = None  # if the mixed-precision policy makes an exception for it


class ParamSlot(NamedTuple):
    """An attribute of a module that holds a parameter. A tied parameter has several."""

    module: nn.Module
    attribute: str
    name: str  # within the unit
    original: OriginalParamSpec = OriginalParamSpec()

    @property
    def place(self) -> tuple[int, str]:
        return id(self.module), self.attribute

    def describe(self, unit: str) -> str:
        return f"the parameter {self.name!r} of {unit}"

    def recorded_original(self) -> OriginalParamSpec | None:
        """The `OriginalParamSpec` that a unit has recorded for this slot.

        Units may share a module.
        """
        original: OriginalParamSpec | None = (
            vars(self.module).get(_ORIGINALS, {}).get(self.attribute)
        )
        return original

    def record_original(self) -> None:
        vars(self.module).setdefault(_ORIGINALS, {})[self.attribute] = self.original

    def registered(self) -> Any:
        """What the module has there now: the sharded parameter, or an unsharded one."""
        return module_private.parameters_in(self.module.__dict__).get(self.attribute)

    def get(self) -> Any:
        """The sharded parameter, even while an unsharded one is registered in its place."""
        members, attribute = self.module.__dict__, self.attribute
        registered = module_private.parameters_in(members).get(attribute)
        stack = (stacks := members.get(_STACKS)) and stacks.get(attribute)
        if stack and next(reversed(stack.values())) is registered:  # see `_stack`
            return stack[None]
        return registered

    def set(self, value: torch.Tensor) -> None:
        module = self.module
        if type(module).__setattr__ is not nn.Module.__setattr__ and value.is_leaf:
            setattr(module, self.attribute, value)  # an RNN keeps a list of its own
        module_private.parameters_in(module.__dict__)[self.attribute] = value

    def register_unsharded(self, unit: int, unsharded: torch.Tensor) -> None:
        """Puts a unit's unsharded parameter there. Units that share the module stack theirs."""
        attribute, members = self.attribute, self.module.__dict__
        stacks = members.setdefault(_STACKS, {})
        if attribute in stacks and (stack := self._stack()):
            stack.pop(unit, None)
            stack[unit] = unsharded
        else:
            shard = module_private.parameters_in(members).get(attribute)
            stacks[attribute] = {None: shard, unit: unsharded}
        self.set(unsharded)

    def unregister_unsharded(self, unit: int) -> None:
        attribute, members = self.attribute, self.module.__dict__
        stacks = members.get(_STACKS, {})
        stack = stacks.get(attribute, ())
        registered = module_private.parameters_in(members).get(attribute)
        if len(stack) == 2 and unit in stack and stack[unit] is registered:  # as is usual
            self.set(stack[None])
            del stacks[attribute]
            return
        if stack := self._stack():
            stack.pop(unit, None)
            self.set(next(reversed(stack.values())))
        if len(stack) < 2:
            stacks.pop(self.attribute, None)

    def _stack(self) -> dict[int | None, torch.Tensor]:
        """The sharded parameter under None, then each unit's unsharded one; the last is registered.

        It is empty if there is no unsharded one, or if the program has since assigned to the slot.
        """
        stack = vars(self.module).get(_STACKS, {}).get(self.attribute)
        return stack if stack and next(reversed(stack.values())) is self.registered() else {}


def attributes_of(parameter: torch.Tensor) -> dict[str, Any]:
    """What the program has set on a parameter."""
    attributes = parameter.__dict__
    if attributes.keys() <= _NOT_THE_PROGRAMS:
        return {}
    return {
        _SHOWN.get(name, name): value
        for name, value in attributes.items()
        if name not in _NOT_THE_PROGRAMS
    }


def give_attributes(shard: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(shard).update((_HIDDEN.get(name, name), value) for name, value in attributes.items())
