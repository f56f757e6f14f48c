"""Turns a module's parameters into sharded ones: ShardedTensors, or DTensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.comm.device_mesh import DeviceMesh, as_device_mesh, device_of
from anyshard.errors import AnyshardError, InvalidTypeError, InvalidValueError, UnsupportedError
from anyshard.fsdp import replaced
from anyshard.fsdp.meshes import DataParallel, from_mesh_info
from anyshard.fsdp.policies import CPUOffloadPolicy, own_dtype
from anyshard.fsdp.slots import (
    OriginalParamSpec,
    ParamSlot,
    TensorParallel,
    attributes_of,
    give_attributes,
)
from anyshard.geometry.from_torch import as_placement
from anyshard.geometry.placements import Placement, Replicate, Shard
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.runtime import (
    autograd_private,
    devices,
    dtensor_private,
    tensor_private,
)
from anyshard.tensor import adapters, construct, dtensor, subclasses
from anyshard.tensor.base import OWNER
from anyshard.tensor.local import as_local, is_sharded, layout_of, local_part, with_local_part
from anyshard.tensor.sharded import ShardedTensor, fit
from anyshard.tensor.subclasses import has_extension

PlacementFn = Callable[[nn.Parameter], Any]


class ShardingDecision(NamedTuple):
    """How one slot's parameter is to be sharded."""

    slot: ParamSlot
    mesh: DeviceMesh
    # Both are None if the parameter is sharded already.
    local: Sharding | None = None  # of what this rank has, over `mesh`
    wrap: Callable[[torch.Tensor], torch.Tensor] | None = None  # makes the shard from its part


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
            data_parallel_sharding(parameter, ranks.mesh, slot)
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
    if (placement := Shard(0) if chosen is None else as_placement(chosen)).is_partial():
        raise InvalidValueError(
            f"shard_placement_fn gave {placement}; it may give Shard, Flat, Replicate or None"
        )
    return placement if is_split else Replicate()


def _sharding(
    slot: ParamSlot, mesh: DeviceMesh, placement: Placement, as_dtensor: bool
) -> ShardingDecision:
    is_extended = has_extension(local_part(slot.get()))
    shape, dtype, theirs, shards = (layout_of if is_extended else as_local)(slot.get(), "it")
    if is_extended:
        check_extension(shards.parts[0])
    placements = [*[Replicate()] * (mesh.ndim - 1), placement]
    local, holding = fit(Sharding(mesh, placements), tuple(shards.parts[0].shape))
    overall, meshes = local, [mesh]
    if theirs is not None and (parallel := slot.original.parallel):
        rest = [axis for axis in range(theirs.mesh.ndim) if axis not in parallel.data_axes]
        if rest:
            names = parallel.data_axes and tuple(parallel.mesh.mesh_dim_names[a] for a in rest)
            meshes.append(as_device_mesh(parallel.mesh[names] if names else parallel.mesh))
            inner = [*theirs.order, *(axis for axis in rest if axis not in theirs.order)]
            overall = Sharding(
                DeviceMesh.concatenate(meshes),
                [*local.placements, *(theirs.placements[axis] for axis in rest)],
                order=[*(mesh.ndim + rest.index(axis) for axis in inner), *range(mesh.ndim)],
            )
    boxes = fit(overall, tuple(shape))[1]
    if overall.is_partial or boxes.shapes != holding.shapes:
        raise InvalidValueError(f"{placement} does not apply to a part of {theirs}")

    def wrap(part: torch.Tensor) -> ShardedTensor:
        return ShardedTensor(shape, overall, Shards([part], boxes))

    if not (as_dtensor or is_extended):  # an extension's own functions look for DTensors
        return ShardingDecision(slot, mesh, local, wrap)
    if placement not in (Replicate(), Shard(getattr(placement, "dim", 0))):
        remedy = "an all-gather extension needs one" if is_extended else "use as_dtensor=False"
        raise UnsupportedError(f"a DTensor cannot express {placement}; {remedy}")
    like = dtensor.from_part(
        torch.empty(boxes.shapes[0], dtype=dtype, device="meta"), overall, shape
    )
    torch_mesh = like.device_mesh
    with suppress(RuntimeError, AssertionError):  # unless they are slices of one PyTorch mesh
        torch_mesh = dtensor_private.joined_meshes([each.to_torch() for each in meshes])
    return ShardingDecision(slot, mesh, local, dtensor_private.dtensor_maker(like, torch_mesh))


def apply(decisions: Iterable[ShardingDecision], offload: CPUOffloadPolicy | None) -> None:
    """Shards each slot's parameter. Tied parameters stay tied."""
    done: set[int] = set()  # the ids of the shards
    for decision in decisions:
        slot, parameter = decision.slot, decision.slot.get()
        slot.record_original()
        if (successor := replaced.successor_of(parameter)) is not None:
            slot.set(successor)
        elif decision.local is not None and id(parameter) not in done:
            shard = _make_shard(parameter, decision, offload)
            slot.set(_take_the_place_of(parameter, shard, slot.name))
            done.add(id(slot.get()))


def _make_shard(
    parameter: torch.Tensor, decision: ShardingDecision, offload: CPUOffloadPolicy | None
) -> torch.Tensor:
    assert decision.local is not None and decision.wrap is not None
    with torch.inference_mode(False), torch.no_grad():
        part = _own_part(layout_of(parameter, "the parameter").shards.parts[0], decision.local)
        if offload is not None and devices.is_accelerator(part.device):
            part = to_host(part, offload.pin_memory)
        shard = nn.Parameter(decision.wrap(part), parameter.requires_grad)
    attributes = attributes_of(parameter)
    if has_extension(parameter):  # its inner tensors are attributes too
        attributes = {name: value for name, value in attributes.items() if name not in vars(part)}
    give_attributes(shard, attributes)
    if dtensor.is_dtensor(shard) and not shard.ndim:  # which FSDP2 never makes
        adapters.adapt_staging()
    return shard


def _own_part(whole: torch.Tensor, sharding: Sharding) -> torch.Tensor:
    """A copy of this rank's part of `whole`, on the mesh's device unless it is on meta."""
    if has_extension(whole):
        mesh, dim = sharding.mesh, getattr(sharding.placements[-1], "dim", None)
        assert isinstance(mesh, DeviceMesh)
        count, index = (1, 0) if dim is None else (mesh.shape[-1], mesh.get_local_rank(-1))
        part = subclasses.chunk_of(whole.detach(), dim or 0, count, index)
        return part if part.is_meta else part.to(device_of(mesh, part.device))
    values = tensor_private.as_plain(whole)
    if values.is_meta:
        return values.new_empty(fit(sharding, tuple(values.shape))[1].shapes[0])
    return construct.distribute(values, sharding, None, src_data_rank=None)[2].parts[0]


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


def data_parallel_sharding(parameter: torch.Tensor, mesh: DeviceMesh, slot: ParamSlot) -> Sharding:
    """How `mesh` splits what tensor parallelism, if there is any, has left to this rank."""
    sharding = layout_of(parameter, "it").sharding
    assert sharding is not None
    rest = [] if (parallel := slot.original.parallel) is None else parallel.own_placements()
    if sharding.placements and not sharding.is_partial and sharding.mesh.ndim >= mesh.ndim:
        line = sharding.mesh.through(mesh.get_rank(), range(mesh.ndim)) if rest else sharding.mesh
        if line.digest == mesh.digest and not rest:
            order = [*sharding.order, *(a for a in range(mesh.ndim) if a not in sharding.order)]
            is_ours = isinstance(sharding.mesh, DeviceMesh)
            return sharding if is_ours else Sharding(mesh, sharding.placements, order=order)
        if line.digest == mesh.digest:
            _check_splits_last(sharding, mesh.ndim, rest)
            return Sharding(mesh, sharding.placements[: mesh.ndim])
    raise InvalidValueError(
        f"it is sharded as {sharding}, but its unit's mesh is {mesh.describe_ranks()}. "
        "Units that share a parameter need the same mesh"
    )


def _check_splits_last(sharding: Sharding, count: int, rest: Sequence[Any]) -> None:
    """Raises unless the first `count` mesh axes split what tensor parallelism (`rest`) has left."""
    dims = [getattr(placement, "dim", None) for placement in sharding.placements]
    order = [axis for axis in sharding.order if sharding.mesh.shape[axis] > 1]
    is_early = any(
        first < count <= second and dims[first] in (None, dims[second])
        for first, second in itertools.combinations(order, 2)
    )
    if is_early or dims[count:] != [getattr(placement, "dim", None) for placement in rest]:
        raise InvalidValueError(
            f"it is sharded as {sharding}, but must first be split as {list(rest)} for tensor "
            "parallelism, and then among the unit's ranks. Load whole tensors, or load with "
            "assign=False"
        )
