"""Turns a module's parameters into sharded ones: ShardedTensors, or DTensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.comm.device_mesh import DeviceMesh, device_of
from anyshard.comm.world import current_job
from anyshard.errors import AnyshardError, InvalidTypeError, InvalidValueError, UnsupportedError
from anyshard.fsdp import replaced
from anyshard.fsdp.meshes import DataParallel, from_mesh_info
from anyshard.fsdp.policies import CPUOffloadPolicy, own_dtype
from anyshard.fsdp.shard_layouts import (
    ShardLayout,
    UnitLayout,
    WholeParameter,
    is_dtensor_placement,
    shard_layout,
    unit_layout,
)
from anyshard.fsdp.slots import (
    OriginalParamSpec,
    ParamSlot,
    TensorParallel,
    attributes_of,
    give_attributes,
)
from anyshard.geometry.from_torch import as_placement
from anyshard.geometry.placements import Placement, Replicate, Shard
from anyshard.move.shards import Shards
from anyshard.runtime import (
    autograd_private,
    compile_private,
    devices,
    operator_private,
    tensor_private,
)
from anyshard.tensor import adapters, dtensor, subclasses
from anyshard.tensor.base import OWNER
from anyshard.tensor.local import (
    as_local,
    is_sharded,
    layout_of,
    local_part,
    sharding_of,
    with_local_part,
)
from anyshard.tensor.sharded import ShardedTensor
from anyshard.tensor.subclasses import has_extension

PlacementFn = Callable[[nn.Parameter], Any]


_BY_ROWS = Shard(0)


class ShardingDecision(NamedTuple):
    """How one slot's parameter is to be sharded."""

    slot: ParamSlot
    mesh: DeviceMesh
    layout: ShardLayout | None = None  # None if the parameter is sharded already


def decide(
    slot: ParamSlot,
    ranks: DataParallel,
    placement_fn: PlacementFn | None,
    mp_policy: Any,
    as_dtensor: bool,
    original_of: Callable[[torch.Tensor], OriginalParamSpec | None],
) -> ShardingDecision:
    """Checks each parameter and chooses its sharding, without changing it. Not collective.

    `original_of` says what a shard of an earlier unit was before it was sharded.
    """
    parameter = slot.get()
    if (successor := replaced.successor_of(parameter)) is not None:
        parameter = successor
    try:
        recorded = slot.recorded_original()
        is_ours = is_sharded(parameter) and (
            recorded is not None or isinstance(parameter, ShardedTensor) or OWNER in vars(parameter)
        )
        # A tied parameter, which an earlier unit has sharded through another module.
        tied = original_of(parameter) if is_ours and recorded is None else None
        if is_ours and tied is None:
            slot = slot._replace(original=recorded or OriginalParamSpec())
        else:
            chosen = placement_fn(parameter) if placement_fn else None
            if hasattr(chosen, "mesh_info"):
                chosen, ranks = chosen.placement, from_mesh_info(chosen.mesh_info)  # type: ignore[union-attr]
            original = tied or _original_spec(parameter, ranks)
            slot = slot._replace(original=original._replace(dtype=own_dtype(mp_policy, parameter)))
        if is_ours:
            layout_in_unit(parameter, ranks.mesh, slot)
            return ShardingDecision(slot, ranks.mesh)
        is_split = ranks.is_sharded and parameter.ndim > 0
        return _sharding(slot, ranks.mesh, _placement(chosen, is_split), as_dtensor)
    except AnyshardError as error:
        raise type(error)(f"cannot shard the parameter {slot.name!r}: {error}") from None


def _original_spec(original: Any, ranks: DataParallel) -> OriginalParamSpec:
    if not dtensor.is_dtensor(original):
        if ranks.has_other_axes:
            raise InvalidValueError(
                "it is a plain tensor, so nothing says how it is spread along the axes that are "
                "not in dp_mesh_dims. Make it a DTensor on the whole mesh, or pass only the "
                "data-parallel slice as the mesh"
            )
        return OriginalParamSpec(nn.Parameter if has_extension(original) else type(original))
    mesh, placements = original.device_mesh, tuple(original.placements)
    axes = [axis for axis, name in enumerate(mesh.mesh_dim_names or ()) if name in ranks.names]
    if not all(placements[axis].is_replicate() for axis in axes):
        raise InvalidValueError(
            f"it has {placements} on the axes {mesh.mesh_dim_names}, but needs Replicate() on "
            f"those in dp_mesh_dims, {ranks.names}"
        )
    return OriginalParamSpec(parallel=TensorParallel(mesh, placements, tuple(axes)))


def check_extension(tensor: torch.Tensor) -> None:
    if not hasattr(tensor, "fsdp_post_all_gather"):
        raise InvalidTypeError(
            f"{type(tensor).__name__} has fsdp_pre_all_gather, so it needs fsdp_post_all_gather too"
        )


def _placement(chosen: Any, is_split: bool) -> Placement:
    if (placement := _BY_ROWS if chosen is None else as_placement(chosen)).is_partial():
        raise InvalidValueError(
            f"shard_placement_fn gave {placement}; it may give Shard, Flat, Replicate or None"
        )
    return placement if is_split else Replicate()


def _sharding(
    slot: ParamSlot, mesh: DeviceMesh, placement: Placement, as_dtensor: bool
) -> ShardingDecision:
    parameter = slot.get()
    if has_extension(local := local_part(parameter)):
        check_extension(local)
        if not is_dtensor_placement(placement):
            raise UnsupportedError(f"it has an all-gather extension, which cannot have {placement}")
        as_dtensor = True  # an extension's own functions look for DTensors
        shape, dtype, theirs, shards = layout_of(parameter, "it")
    else:
        shape, dtype, theirs, shards = as_local(parameter, "it")
    whole = WholeParameter(tuple(shape), dtype, tuple(shards.parts[0].shape), theirs)
    layout = shard_layout(whole, slot.original.parallel, mesh, placement, as_dtensor)
    return ShardingDecision(slot, mesh, layout)


def apply(decisions: Iterable[ShardingDecision], offload: CPUOffloadPolicy | None) -> None:
    """Shards each slot's parameter. Tied parameters stay tied."""
    done: set[int] = set()  # the ids of the shards
    for decision in decisions:
        slot, parameter = decision.slot, decision.slot.get()
        slot.record_original()
        if (successor := replaced.successor_of(parameter)) is not None:
            slot.set(successor)
        elif decision.layout is not None and id(parameter) not in done:
            shard = _make_shard(parameter, decision.layout, offload)
            slot.set(_take_the_place_of(parameter, shard, slot.name))
            done.add(id(slot.get()))


def _make_shard(
    parameter: torch.Tensor, layout: ShardLayout, offload: CPUOffloadPolicy | None
) -> torch.Tensor:
    with operator_private.inference_mode(False):
        is_whole = not is_sharded(parameter)
        part = _own_part(
            parameter if is_whole else layout_of(parameter, "it").shards.parts[0], layout
        )
        if offload is not None and devices.is_accelerator(part.device):
            part = to_host(part, offload.pin_memory)
        shard = tensor_private.make_parameter(layout.wrap(part), parameter.requires_grad)
    if layout.is_short and dtensor.is_dtensor(shard):
        compile_private.keep_own_cache(current_job().rank)
    attributes = attributes_of(parameter)
    if has_extension(parameter):  # its inner tensors are attributes too
        attributes = {name: value for name, value in attributes.items() if name not in vars(part)}
    give_attributes(shard, attributes)
    if dtensor.is_dtensor(shard) and not shard.ndim:  # which FSDP2 never makes
        adapters.adapt_staging()
    return shard


def _own_part(whole: torch.Tensor, layout: ShardLayout) -> torch.Tensor:
    """A copy of this rank's part of `whole`, on the mesh's device unless it is on meta."""
    mesh = layout.local.mesh
    assert isinstance(mesh, DeviceMesh)
    device = device_of(mesh, whole.device)
    if has_extension(whole):
        dim = getattr(layout.local.placements[-1], "dim", None)
        count, index = (1, 0) if dim is None else (mesh.shape[-1], mesh.get_local_rank(-1))
        return subclasses.chunk_of(whole.detach(), dim or 0, count, index).to(device)
    shards = Shards.empty(layout.holding, whole.dtype, device)
    if not whole.is_meta:
        shards.fill_from(tensor_private.as_plain(whole))
    return shards.parts[0]


def _take_the_place_of(parameter: torch.Tensor, shard: torch.Tensor, name: str) -> torch.Tensor:
    """Turns `parameter` itself into the shard if PyTorch can, or else retires it.

    Returns the object that is the shard from now on.
    """
    try:
        torch.utils.swap_tensors(parameter, shard)
    except (RuntimeError, TypeError):  # it checks before it changes anything
        if parameter.requires_grad:
            autograd_private.move_gradient_hooks(parameter, shard)
        replaced.retire(parameter, shard, name)
        return shard
    autograd_private.reconnect_gradient_hooks(parameter)
    return parameter


def to_host(tensor: torch.Tensor, pin: bool) -> torch.Tensor:
    if has_extension(tensor):
        return tensor.cpu().pin_memory() if pin else tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pin).copy_(tensor)


def offload_shards(slots: Iterable[ParamSlot], offload: CPUOffloadPolicy | None) -> None:
    """Under an offload policy, moves back to the host the shards that the program has moved away.

    Each stays the same object.
    """
    if offload is None:
        return
    for slot in slots:
        if is_sharded(shard := slot.get()) and devices.is_accelerator(shard.device):
            with torch.inference_mode(False), torch.no_grad():
                _move_to_host(shard, offload.pin_memory)


def _move_to_host(shard: torch.Tensor, pin: bool) -> None:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return with_local_part(tensor, to_host(local_part(tensor), pin))

    gradient, attributes = shard.grad, dict(vars(shard))
    replacement = nn.Parameter(moved(shard), shard.requires_grad)
    torch.utils.swap_tensors(shard, replacement)
    autograd_private.reconnect_gradient_hooks(shard)
    vars(shard).update(attributes | vars(shard))
    shard.grad = None if gradient is None else moved(gradient)


def layout_in_unit(shard: torch.Tensor, mesh: DeviceMesh, slot: ParamSlot) -> UnitLayout:
    """Raises if the shard does not fit a unit on `mesh`."""
    sharding = sharding_of(shard)
    return unit_layout(id(mesh), tuple(shard.shape), sharding, mesh, slot.original.parallel)
