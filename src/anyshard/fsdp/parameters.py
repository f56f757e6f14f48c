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

_COVERS = "_anyshard_covers"

# What each original became, so that a tied parameter stays one when a later unit meets it.
_successors = WeakIdKeyDictionary()


class TensorParallel(NamedTuple):
    """How a parameter was a DTensor, and is one again whenever it is whole."""

    mesh: Any
    placements: tuple[Any, ...]

    def __deepcopy__(self, memo: dict[int, Any]) -> TensorParallel:
        return self


class Slot(NamedTuple):
    """An attribute of a module that holds a parameter. A tied parameter has several."""

    module: nn.Module
    attribute: str
    name: str  # within the unit
    parallel: TensorParallel | None

    def shown(self) -> Any:
        """What the module has there now."""
        return torch_private.tensor_slots(self.module)[0].get(self.attribute)

    def get(self) -> Any:
        """The parameter itself, even while a whole one covers it."""
        covers = self._covers()
        return covers[None] if covers else self.shown()

    def set(self, value: torch.Tensor) -> None:
        if value.is_leaf and type(self.module).__setattr__ is not nn.Module.__setattr__:
            setattr(self.module, self.attribute, value)  # as an RNN, it may keep a list of its own
        torch_private.tensor_slots(self.module)[0][self.attribute] = value

    def cover(self, unit: int, whole: torch.Tensor) -> None:
        """Shows a unit's whole parameter. Several may, if they share the module."""
        covers = self._covers() or {None: self.shown()}
        covers.pop(unit, None)
        vars(self.module).setdefault(_COVERS, {})[self.attribute] = covers | {unit: whole}
        self.set(whole)

    def uncover(self, unit: int) -> None:
        if covers := self._covers():
            covers.pop(unit, None)
            self.set(next(reversed(covers.values())))
        if len(covers) < 2:
            vars(self.module).get(_COVERS, {}).pop(self.attribute, None)

    def _covers(self) -> dict[int | None, torch.Tensor]:
        """The parameter and what covers it. Nothing if the program has put something there."""
        covers = vars(self.module).get(_COVERS, {}).get(self.attribute)
        return covers if covers and next(reversed(covers.values())) is self.shown() else {}


def find_slots(
    modules: Sequence[tuple[str, nn.Module]], ignored: Collection[int]
) -> Iterator[Slot]:
    """The slots of these named modules, but for those whose parameter's `id` is ignored."""
    for prefix, module in modules:
        for attribute in torch_private.tensor_slots(module)[0]:
            value = Slot(module, attribute, "", None).get()
            if value is not None and id(value) not in ignored:
                parallel = None
                if dtensor.is_dtensor(value):
                    parallel = TensorParallel(value.device_mesh, tuple(value.placements))
                yield Slot(module, attribute, f"{prefix}.{attribute}".lstrip("."), parallel)


def shard_slots(
    slots: Sequence[Slot],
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
    slot: Slot, mesh: DeviceMesh, placement_fn: PlacementFn | None
) -> tuple[Sharding, Sharding] | None:
    """The sharding over `mesh` of what this rank has, and the sharding of the whole parameter.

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
        whole = Sharding(both, [*local.placements, *theirs.placements], order=order)
        if whole.is_partial or fit(whole, tuple(shape))[1].shapes != holding.shapes:
            raise InvalidValueError(f"{placements[-1]} does not apply to a part of {theirs}")
        return local, whole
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
    original: nn.Parameter, local: Sharding, whole: Sharding, offload: CPUOffloadPolicy | None
) -> nn.Parameter:
    with torch.inference_mode(False), torch.no_grad():
        values = as_local(original, "the parameter").shards.parts[0].detach()
        (part,) = distribute_tensor(values, local, src_data_rank=None)._shards.parts
        if offload is not None and devices.is_accelerator(part.device):
            part = to_host(part, offload.pin_memory)
        shape = tuple(original.shape)
        tensor = ShardedTensor(shape, whole, Shards([part], fit(whole, shape)[1]))
        parameter = nn.Parameter(tensor, original.requires_grad)
    if type(original) is nn.Parameter:
        vars(parameter).update(vars(original))
    return parameter


def to_host(tensor: torch.Tensor, pin: bool) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pin).copy_(tensor)


def data_parallel_sharding(parameter: ShardedTensor, mesh: DeviceMesh, slot: Slot) -> Sharding:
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
