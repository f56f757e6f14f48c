"""`Watch`: notices what a program does to unsharded parameters, so that it reaches the shards.

Autograd's version counters show most writes. The others go through an alias, such as `.data`, so a
checksum is taken when one is handed out. To learn of that, and of a change to `requires_grad` or
`grad`, `intercept_for` wraps those attributes of the parameters' classes. For any other tensor
they work as before.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from anyshard.fsdp import binding
from anyshard.fsdp.slots import attributes_of
from anyshard.fsdp.unit_plan import PlanEntry, UnitPlan
from anyshard.fsdp.writes import checksum
from anyshard.runtime import torch_private
from anyshard.runtime.torch_private import never_compiled, version
from anyshard.tensor.dtensor import is_dtensor
from anyshard.tensor.owners import OWNER
from anyshard.tensor.sharded import ShardedTensor

_MARK = "_anyshard_watch"


class Watched(Protocol):
    """What a watch needs of a unit."""

    plan: UnitPlan
    depth: int
    watch: Watch | None
    receiver: binding.Receiver


class Watch:
    """The unsharded parameters on one buffer. It lasts as long as the program holds any of them."""

    shard_aliases = 0  # how often any shard's `.data` was taken, through which writes don't show

    def __init__(self, unit: Watched, tensors: Sequence[torch.Tensor]) -> None:
        self._unit, self._plan = weakref.ref(unit), weakref.ref(unit.plan)
        self._tensors, self._versions = tensors, list(map(version, tensors))
        self._made: list[list[weakref.ref[torch.Tensor]]] = []  # at each bind
        self._apart: list[tuple[int, weakref.ref[torch.Tensor], int]] = []  # with own versions
        self._checksums: dict[int, str] = {}
        self._assigned: dict[int, torch.Tensor] = {}  # by `.data = `
        self._attributes: dict[int, dict[str, Any]] = {}  # that the latest were given
        self.has_leaves = False

    def __reduce__(self) -> Any:
        return OrderedDict, ()  # a copy or a pickle of a parameter is an ordinary tensor

    def add(self, plan: UnitPlan, parameters: Sequence[torch.Tensor], are_leaves: bool) -> None:
        """Marks parameters that are about to be registered, and gives them their attributes."""
        self.has_leaves, self._attributes = are_leaves, {}
        for index, (shard, unsharded) in enumerate(zip(plan.parameters, parameters, strict=True)):
            if given := attributes_of(shard):
                self._attributes[index] = given
            unsharded.__dict__ = {**given, _MARK: self}
        references = list(map(weakref.ref, parameters))
        if are_leaves:
            self._made, self._apart = [], []
        elif self._made:
            self._made = [each for each in self._made if any(r() is not None for r in each)]
            self._apart = [each for each in self._apart if each[1]() is not None]
        self._made.append(references)
        for index, unsharded in enumerate(parameters if are_leaves or plan.has_subclasses else ()):
            torch_private.mark_as_parameter(unsharded)
            if are_leaves or is_dtensor(unsharded):
                self._apart.append((index, references[index], version(unsharded)))

    def _live(self, index: int) -> list[torch.Tensor]:
        return [tensor for each in self._made if (tensor := each[index]()) is not None]

    def _values(self, index: int) -> torch.Tensor | None:
        """The entry's values as the program last saw them."""
        found = [self._assigned[index]] if index in self._assigned else self._live(index)
        if not found:
            return self._tensors[index] if self._tensors else None
        local = torch_private.dtensor_local(found[-1]) if is_dtensor(found[-1]) else found[-1]
        return torch_private.as_plain(local)

    def note_alias(self, index: int) -> None:
        if index not in self._checksums and (values := self._values(index)) is not None:
            self._checksums[index] = checksum(values)

    def take_writes(self) -> dict[int, torch.Tensor]:
        """The values of the entries that have been written to since the last call."""
        written, versions = set(self._assigned), list(map(version, self._tensors))
        if versions != self._versions:
            written.update(i for i, old in enumerate(self._versions) if versions[i] != old)
            self._versions = versions
        for at, (index, reference, old) in enumerate(self._apart):
            if (tensor := reference()) is not None and version(tensor) != old:
                written.add(index)
                self._apart[at] = index, reference, version(tensor)
        for index, old_sum in self._checksums.items():
            if (values := self._values(index)) is not None and (now := checksum(values)) != old_sum:
                written.add(index)
                self._checksums[index] = now
        found = {i: values for i in sorted(written) if (values := self._values(i)) is not None}
        self._assigned = {}
        return found

    def return_attributes(self, plan: UnitPlan) -> None:
        """Gives the shards the attributes that were set on the latest parameters, or deleted."""
        for index, reference in enumerate(self._made[-1] if self._made else ()):
            if (unsharded := reference()) is None:
                continue
            if len(unsharded.__dict__) > 1 or index in self._attributes:
                now, given = attributes_of(unsharded), self._attributes.get(index, {})
                now.pop(_MARK, None)
                own = vars(plan.parameters[index])
                own.update({k: v for k, v in now.items() if k not in given or given[k] is not v})
                for name in given.keys() - now.keys():
                    own.pop(name, None)
                self._attributes[index] = now

    def outlive(self) -> bool:
        """Lets go of the buffer. True if the program still holds some of the parameters."""
        self._tensors, self._versions = (), []
        self._apart = [
            (index, reference, version(tensor))
            for each in (() if self.has_leaves else self._made)
            for index, reference in enumerate(each)
            if (tensor := reference()) is not None
        ]
        return bool(self._apart)

    def is_held(self) -> bool:
        return any(reference() is not None for _, reference, _ in self._apart)

    def _find(self, tensor: torch.Tensor) -> tuple[Watched, int] | None:
        """The unit and entry of a parameter. None for a tensor that only has its attributes."""
        if (unit := self._unit()) is not None and unit.plan is self._plan():
            for each in self._made:
                for index, reference in enumerate(each):
                    if reference() is tensor:
                        return unit, index
        return None

    def entry(self, index: int) -> PlanEntry | None:
        plan = self._plan()
        return None if plan is None else plan.entries[index]

    def _set_requires_grad(self, unit: Watched, index: int, value: bool) -> None:
        unit.plan.parameters[index].requires_grad_(value)
        for watch in {self, unit.watch or self}:
            for tensor in watch._live(index):
                if watch.has_leaves:
                    torch_private.set_requires_grad(tensor, value)
                elif tensor.requires_grad and not value:
                    binding.freeze(tensor)
                elif value and not tensor.requires_grad:
                    binding.thaw(tensor, unit.plan, index, unit.receiver)


def _origin(tensor: torch.Tensor) -> tuple[Watch, Watched, int] | None:
    watch = tensor.__dict__.get(_MARK)
    found = watch._find(tensor) if type(watch) is Watch else None
    return (watch, *found) if found else None  # type: ignore[return-value]


def intercept_for(plan: UnitPlan) -> None:
    kinds: set[Any] = {*plan.kinds, *map(type, plan.parameters)}
    for kind in kinds:
        _intercept(nn.Parameter if issubclass(kind, nn.Parameter) else kind)
    if plan.is_tensor_parallel:
        _intercept(torch.distributed.tensor.DTensor)


@functools.cache
def _intercept(kind: type[torch.Tensor]) -> None:
    """Wraps, for good, the attributes of `kind` through which a change would go unnoticed."""
    data, grad, flag = (inspect.getattr_static(kind, n) for n in ("data", "grad", "requires_grad"))
    requires_grad_ = kind.requires_grad_

    @never_compiled
    def get_data(self: torch.Tensor) -> Any:
        if origin := _origin(self):
            origin[0].note_alias(origin[2])
        elif OWNER in self.__dict__:
            Watch.shard_aliases += 1
        return data.__get__(self)

    @never_compiled
    def set_data(self: torch.Tensor, value: torch.Tensor) -> None:
        data.__set__(self, value)
        origin = _origin(self)
        if is_dtensor(self) and (origin or OWNER in self.__dict__):
            torch_private.adopt_local(self, value)  # PyTorch would keep the old local tensor
        if origin:
            origin[0]._assigned[origin[2]] = self
        elif OWNER in self.__dict__:
            Watch.shard_aliases += 1

    def grad_holder(self: torch.Tensor) -> torch.Tensor:
        """Between passes, the gradient of an unsharded parameter is its shard's."""
        if not (origin := _origin(self)) or origin[0].has_leaves or origin[1].depth:
            return self
        return self if self.retains_grad else origin[1].plan.parameters[origin[2]]

    @never_compiled
    def get_grad(self: torch.Tensor) -> Any:
        if _MARK in self.__dict__ and (holder := grad_holder(self)) is not self:
            return holder.grad
        return grad.__get__(self)

    @never_compiled
    def set_grad(self: torch.Tensor, value: torch.Tensor | None = None) -> None:
        if _MARK in self.__dict__ and (holder := grad_holder(self)) is not self:
            holder.grad = value
        else:
            grad.__set__(self, value)

    @never_compiled
    def set_flag(self: torch.Tensor, value: bool) -> None:
        if origin := _origin(self):
            origin[0]._set_requires_grad(origin[1], origin[2], value)
        else:
            flag.__set__(self, value)

    @never_compiled
    def set_flag_in_place(self: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        if not _origin(self):
            return requires_grad_(self, requires_grad)
        set_flag(self, requires_grad)
        return self

    wrappers: dict[str, Any] = {"data": property(get_data, set_data)}
    if kind is not ShardedTensor:  # which is never an unsharded parameter
        wrappers |= {
            "grad": property(get_grad, set_grad, set_grad),
            "requires_grad": property(flag.__get__, set_flag),
            "requires_grad_": set_flag_in_place,
        }
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        wrappers |= {name: _on_the_way_to_numpy(getattr(kind, name)) for name in _TO_NUMPY}
    elif kind is not ShardedTensor:  # a DTensor has no storage of its own, and sharing that crashes
        wrappers |= {"share_memory_": _share_local, "is_shared": _is_local_shared}
    for name, wrapper in wrappers.items():
        setattr(kind, name, wrapper)


def _share_local(dtensor: torch.Tensor) -> torch.Tensor:
    torch_private.dtensor_local(dtensor).share_memory_()
    return dtensor


def _is_local_shared(dtensor: torch.Tensor) -> bool:
    return bool(torch_private.dtensor_local(dtensor).is_shared())


_TO_NUMPY = ("detach", "numpy")


def _on_the_way_to_numpy(method: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    def wrapper(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if _MARK in self.__dict__ and self.is_cpu and (origin := _origin(self)):
            origin[0].note_alias(origin[2])
        return method(self, *args, **kwargs)

    return functools.update_wrapper(wrapper, method)
