"""Turns a module's parameters into sharded ones, and keeps track of where they are registered."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from anyshard.comm.device_mesh import DeviceMesh
from anyshard.errors import AnyshardError, InvalidValueError
from anyshard.fsdp.policies import CPUOffloadPolicy
from anyshard.geometry.from_torch import as_placement
from anyshard.geometry.placements import Placement, Replicate, Shard
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.runtime import devices, torch_private
from anyshard.tensor import dtensor
from anyshard.tensor.local import as_local
from anyshard.tensor.sharded import ShardedTensor, distribute_tensor, fit

PlacementFn = Callable[[nn.Parameter], Any]

_STACKS = "_anyshard_unsharded"

# What each original became, so that a tied parameter stays one when a later unit meets it.
_successors = WeakIdKeyDictionary()


class TensorParallel(NamedTuple):
    """The mesh and placements of a parameter that is a DTensor whenever it is unsharded."""

    mesh: Any
    placements: tuple[Any, ...]

    def __deepcopy__(self, memo: dict[int, Any]) -> TensorParallel:
        return self


class ParamSlot(NamedTuple):
    """An attribute of a module that holds a parameter. A tied parameter has several."""

    module: nn.Module
    attribute: str
    name: str  # within the unit
    parallel: TensorParallel | None

    def registered(self) -> Any:
        """What the module has there now: the sharded parameter, or an unsharded one."""
        return torch_private.tensor_slots(self.module)[0].get(self.attribute)

    def get(self) -> Any:
        """The sharded parameter, even while an unsharded one is registered in its place."""
        stack = self.module.__dict__.get(_STACKS) and self._stack()
        return stack[None] if stack else self.registered()

    def set(self, value: torch.Tensor) -> None:
        if type(self.module).__setattr__ is not nn.Module.__setattr__ and value.is_leaf:
            setattr(self.module, self.attribute, value)  # an RNN keeps a list of its own
        torch_private.tensor_slots(self.module)[0][self.attribute] = value

    def register_unsharded(self, unit: int, unsharded: torch.Tensor) -> None:
        """Puts a unit's unsharded parameter there. Units that share the module stack theirs."""
        stacks = self.module.__dict__.setdefault(_STACKS, {})
        stack = (self.attribute in stacks and self._stack()) or {None: self.registered()}
        stack.pop(unit, None)
        stacks[self.attribute] = stack | {unit: unsharded}
        self.set(unsharded)

    def unregister_unsharded(self, unit: int) -> None:
        if stack := self._stack():
            stack.pop(unit, None)
            self.set(next(reversed(stack.values())))
        if len(stack) < 2:
            self.module.__dict__.get(_STACKS, {}).pop(self.attribute, None)

    def _stack(self) -> dict[int | None, torch.Tensor]:
        """The sharded parameter under None, then each unit's unsharded one; the last is registered.

        It is empty if there is no unsharded one, or if the program has since assigned to the slot.
        """
        stack = vars(self.module).get(_STACKS, {}).get(self.attribute)
        return stack if stack and next(reversed(stack.values())) is self.registered() else {}


def find_slots(
    modules: Sequence[tuple[str, nn.Module]], ignored: Collection[int]
) -> Iterator[ParamSlot]:
    """The slots of these named modules, but for those whose parameter's `id` is ignored."""
    for prefix, module in modules:
        for attribute in torch_private.tensor_slots(module)[0]:
            value = ParamSlot(module, attribute, "", None).get()
            if value is not None and id(value) not in ignored:
                parallel = None
                if dtensor.is_dtensor(value):
                    parallel = TensorParallel(value.device_mesh, tuple(value.placements))
                yield ParamSlot(module, attribute, f"{prefix}.{attribute}".lstrip("."), parallel)


def shard_slots(
    slots: Sequence[ParamSlot],
    mesh: DeviceMesh,
    placement_fn: PlacementFn | None,
    offload: CPUOffloadPolicy | None,
) -> None:
    """Puts a sharded parameter in each slot, or refuses and changes none. Not collective."""
    shardings = [_choose(slot, mesh, placement_fn) for slot in slots]
    for slot, chosen in zip(slots, shardings, strict=True):
        original = slot.get()
        if chosen is not None and original not in _successors:
            _successors[original] = _shard(original, *chosen, offload)
        slot.set(_successors.get(original, original))


def _choose(
    slot: ParamSlot, mesh: DeviceMesh, placement_fn: PlacementFn | None
) -> tuple[Sharding, Sharding] | None:
    """The sharding over `mesh` of what this rank has, and the sharding of the global parameter.

    They differ under tensor parallelism. None if the parameter is sharded already.
    """
    original = slot.get()
    try:
        if isinstance(known := _successors.get(original, original), ShardedTensor):
            data_parallel_sharding(known, mesh, slot)
            return None
        shape, _, theirs, shards = as_local(original, "it")
        placements = [*[Replicate()] * (mesh.ndim - 1), _placement(original, placement_fn)]
        local, holding = fit(Sharding(mesh, placements), tuple(shards.parts[0].shape))
        if theirs is None:
            return local, local
        both = DeviceMesh.concatenate([mesh, original.device_mesh])
        inner = [*theirs.order, *(a for a in range(theirs.mesh.ndim) if a not in theirs.order)]
        order = [*(mesh.ndim + axis for axis in inner), *range(mesh.ndim)]
        overall = Sharding(both, [*local.placements, *theirs.placements], order=order)
        if overall.is_partial or fit(overall, tuple(shape))[1].shapes != holding.shapes:
            raise InvalidValueError(f"{placements[-1]} does not apply to a part of {theirs}")
        return local, overall
    except AnyshardError as error:
        raise type(error)(f"cannot shard the parameter {slot.name!r}: {error}") from None


def _placement(parameter: nn.Parameter, placement_fn: PlacementFn | None) -> Placement:
    if placement_fn is None or (chosen := placement_fn(parameter)) is None:
        return Shard(0) if parameter.ndim else Replicate()
    if (placement := as_placement(chosen)).is_partial():
        raise InvalidValueError(
            f"shard_placement_fn gave {placement}; it may give Shard, Flat, Replicate or None"
        )
    return placement if parameter.ndim else Replicate()


def _shard(
    original: nn.Parameter, local: Sharding, overall: Sharding, offload: CPUOffloadPolicy | None
) -> nn.Parameter:
    with torch.inference_mode(False), torch.no_grad():
        values = as_local(original, "the parameter").shards.parts[0].detach()
        (part,) = distribute_tensor(values, local, src_data_rank=None)._shards.parts
        if offload is not None and devices.is_accelerator(part.device):
            part = to_host(part, offload.pin_memory)
        shape = tuple(original.shape)
        tensor = ShardedTensor(shape, overall, Shards([part], fit(overall, shape)[1]))
        parameter = nn.Parameter(tensor, original.requires_grad)
    if type(original) is nn.Parameter:
        vars(parameter).update(vars(original))
    return parameter


def to_host(tensor: torch.Tensor, pin: bool) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pin).copy_(tensor)


def data_parallel_sharding(parameter: ShardedTensor, mesh: DeviceMesh, slot: ParamSlot) -> Sharding:
    """How `mesh` splits what tensor parallelism, if there is any, has left to this rank."""
    sharding = parameter.sharding
    if sharding.placements and not sharding.is_partial:
        if sharding.mesh.digest == mesh.digest:
            return sharding
        if slot.parallel is not None and sharding.mesh.ndim > mesh.ndim:
            line = sharding.mesh.through(mesh.get_rank(), range(mesh.ndim))
            if line.digest == mesh.digest:
                return Sharding(mesh, sharding.placements[: mesh.ndim])
    raise InvalidValueError(
        f"it is sharded as {sharding}, but its unit's mesh is {mesh.describe_ranks()}. "
        "Units that share a parameter need the same mesh"
    )
