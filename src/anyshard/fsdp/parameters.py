"""Turns a module's parameters into sharded ones: ShardedTensors, or DTensors."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from anyshard.comm.device_mesh import DeviceMesh, as_device_mesh
from anyshard.errors import AnyshardError, InvalidValueError, UnsupportedError
from anyshard.fsdp.meshes import DataParallel, from_mesh_info
from anyshard.fsdp.policies import CPUOffloadPolicy, own_dtype
from anyshard.fsdp.slots import Form, ParamSlot, TensorParallel, attributes_of, give_attributes
from anyshard.geometry.from_torch import as_placement
from anyshard.geometry.placements import Placement, Replicate, Shard
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.runtime import devices, dtensor_private, torch_private
from anyshard.tensor import dtensor
from anyshard.tensor.local import as_local
from anyshard.tensor.owners import OWNER
from anyshard.tensor.sharded import ShardedTensor, distribute_tensor, fit

PlacementFn = Callable[[nn.Parameter], Any]

# By the id of each original that is still alive: what it became, and its name. So a tied parameter
# stays one when a later unit meets it.
_successors: dict[int, tuple[torch.Tensor, str]] = {}
_last_gradient = [-1, ""]  # of an original: the number of the backward, and its name


class Choice(NamedTuple):
    """How one slot's parameter is to be sharded."""

    slot: ParamSlot
    mesh: DeviceMesh
    local: Sharding | None = None  # of what this rank has, over `mesh`. None if it is sharded
    wrap: Callable[[torch.Tensor], torch.Tensor] | None = None  # makes the shard from its part


def is_sharded(value: Any) -> bool:
    return isinstance(value, ShardedTensor) or dtensor.is_dtensor(value)


def choose(
    slot: ParamSlot,
    ranks: DataParallel,
    placement_fn: PlacementFn | None,
    mp_policy: Any,
    as_dtensor: bool,
) -> Choice:
    """Makes all the checks, and changes nothing. Not collective."""
    original = slot.get()
    try:
        form = slot.recorded_form()
        is_ours = form or isinstance(original, ShardedTensor) or OWNER in vars(original)
        if is_ours and is_sharded(original):
            slot = slot._replace(form=form or Form())
            data_parallel_sharding(original, ranks.mesh, slot)
            return Choice(slot, ranks.mesh)
        chosen = placement_fn(original) if placement_fn else None
        if hasattr(chosen, "mesh_info"):
            chosen, ranks = chosen.placement, from_mesh_info(chosen.mesh_info)  # type: ignore[union-attr]
        slot = slot._replace(
            form=_form_of(original, ranks)._replace(dtype=own_dtype(mp_policy, original))
        )
        if id(original) in _successors:
            data_parallel_sharding(_successors[id(original)][0], ranks.mesh, slot)
            return Choice(slot, ranks.mesh)
        is_split = ranks.is_sharded and original.ndim
        return _sharding(slot, ranks.mesh, _placement(chosen, is_split), as_dtensor)
    except AnyshardError as error:
        raise type(error)(f"cannot shard the parameter {slot.name!r}: {error}") from None


def _form_of(original: Any, ranks: DataParallel) -> Form:
    if not dtensor.is_dtensor(original):
        if ranks.has_other_axes:
            raise InvalidValueError(
                "it is a plain tensor, so nothing says how it is spread along the axes that are "
                "not in dp_mesh_dims. Make it a DTensor on the whole mesh, or pass only the "
                "data-parallel slice as the mesh"
            )
        return Form(type(original))
    mesh, placements = original.device_mesh, tuple(original.placements)
    axes = [axis for axis, name in enumerate(mesh.mesh_dim_names or ()) if name in ranks.names]
    if not all(placements[axis].is_replicate() for axis in axes):
        raise InvalidValueError(
            f"it has {placements} on the axes {mesh.mesh_dim_names}, but needs Replicate() on "
            f"those in dp_mesh_dims, {ranks.names}"
        )
    return Form(parallel=TensorParallel(mesh, placements, tuple(axes)))


def _placement(chosen: Any, is_split: bool) -> Placement:
    if (placement := Shard(0) if chosen is None else as_placement(chosen)).is_partial():
        raise InvalidValueError(
            f"shard_placement_fn gave {placement}; it may give Shard, Flat, Replicate or None"
        )
    return placement if is_split else Replicate()


def _sharding(slot: ParamSlot, mesh: DeviceMesh, placement: Placement, as_dtensor: bool) -> Choice:
    shape, dtype, theirs, shards = as_local(slot.get(), "it")
    placements = [*[Replicate()] * (mesh.ndim - 1), placement]
    local, holding = fit(Sharding(mesh, placements), tuple(shards.parts[0].shape))
    overall, meshes = local, [mesh]
    if theirs is not None and (parallel := slot.form.parallel):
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

    if not as_dtensor:
        return Choice(slot, mesh, local, wrap)
    if placement not in (Replicate(), Shard(getattr(placement, "dim", 0))):
        raise UnsupportedError(f"a DTensor cannot express {placement}; use as_dtensor=False")
    like = dtensor.wrap(wrap(torch.empty(boxes.shapes[0], dtype=dtype, device="meta")))
    torch_mesh = like.device_mesh
    with suppress(RuntimeError, AssertionError):  # unless they are slices of one PyTorch mesh
        torch_mesh = dtensor_private.joined_meshes([each.to_torch() for each in meshes])
    return Choice(slot, mesh, local, dtensor_private.dtensor_maker(like, torch_mesh))


def refuse_shared_memory(slots: Sequence[ParamSlot]) -> None:
    """Two trainable parameters on one memory, as after `a.data = b.data`, would come apart."""
    first: dict[int, ParamSlot] = {}
    for slot in slots:
        if (
            type(p := slot.get()) is nn.Parameter
            and p.requires_grad
            and p.numel()
            and not p.is_meta
        ):
            other = first.setdefault(p.data_ptr(), slot)
            if other.get() is not p:
                raise InvalidValueError(
                    f"the parameters {other.name!r} and {slot.name!r} share their memory, which "
                    "their shards would not. Assign one Parameter to both modules, or clone one"
                )


def carry_out(choice: Choice, offload: CPUOffloadPolicy | None) -> None:
    """Puts the sharded parameter in the slot."""
    slot, original = choice.slot, choice.slot.get()
    slot.record_form()
    if choice.local is not None and choice.wrap is not None and id(original) not in _successors:
        with torch.inference_mode(False), torch.no_grad():
            values = torch_private.as_plain(as_local(original, "the parameter").shards.parts[0])
            if values.is_meta:
                part = values.new_empty(fit(choice.local, tuple(values.shape))[1].shapes[0])
            else:
                (part,) = distribute_tensor(values, choice.local, src_data_rank=None)._shards.parts
            if offload is not None and devices.is_accelerator(part.device):
                part = to_host(part, offload.pin_memory)
            shard = nn.Parameter(choice.wrap(part), original.requires_grad)
        give_attributes(shard, attributes_of(original))
        if original.requires_grad:
            torch_private.copy_gradient_hooks(original, shard)
            original.register_hook(unserializable_hook(partial(_note_gradient, slot.name)))
        _successors[id(original)] = shard, slot.name
        weakref.finalize(original, _successors.pop, id(original))
    if id(original) in _successors:
        slot.set(_successors[id(original)][0])


def _note_gradient(name: str, _: torch.Tensor) -> None:
    _last_gradient[:] = torch_private.backward_number(), name


def refuse_gradients_of_originals() -> None:
    """At the end of a backward through units. One of its own may use an original as it likes."""
    if _last_gradient[0] == torch_private.backward_number() != -1:
        raise InvalidValueError(
            f"this backward reached what the parameter {_last_gradient[1]!r} was before "
            "fully_shard, so its shard has missed that gradient. Keep parameters only as "
            "attributes of modules, and shard every module that shares one"
        )


@torch_private.uncompiled
def refuse_originals(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Stops the step of an optimizer that holds what `fully_shard` has replaced."""
    for group in optimizer.param_groups if _successors else ():
        for key in filter(_successors.__contains__, map(id, group["params"])):
            shard, name = _successors[key]
            if shard.grad is None:  # such as a frozen one, which an unsharded model may share
                continue
            raise InvalidValueError(
                f"this {type(optimizer).__name__} holds what {vars(shard).get(OWNER, name)} was "
                "before fully_shard, so it would train nothing. Build the optimizer after "
                "sharding, from model.parameters()"
            )


def to_host(tensor: torch.Tensor, pin: bool) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pin).copy_(tensor)


def data_parallel_sharding(parameter: torch.Tensor, mesh: DeviceMesh, slot: ParamSlot) -> Sharding:
    """How `mesh` splits what tensor parallelism, if there is any, has left to this rank."""
    sharding = as_local(parameter, "it").sharding
    assert sharding is not None
    rest = [] if (parallel := slot.form.parallel) is None else parallel.own_placements()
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
    """The first `count` axes must split what tensor parallelism, with `rest`, leaves."""
    dims = [getattr(placement, "dim", None) for placement in sharding.placements]
    is_early = any(
        first < count <= second and dims[first] in (None, dims[second])
        for first, second in itertools.combinations(sharding.order, 2)
    )
    if is_early or dims[count:] != [getattr(placement, "dim", None) for placement in rest]:
        raise InvalidValueError(
            f"it is sharded as {sharding}, but must first be split as {list(rest)} for tensor "
            "parallelism, and then among the unit's ranks. Load whole tensors, or load with "
            "assign=False"
        )
