"""`fully_shard`: checks its arguments, shards the parameters and makes their unit."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import nn

from anyshard import patches
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.fsdp import parameters
from anyshard.fsdp.coordinator import current_coordinator
from anyshard.fsdp.managed_modules import UNIT, ManagedModules
from anyshard.fsdp.meshes import data_parallel
from anyshard.fsdp.module import make_sharded
from anyshard.fsdp.policies import (
    MixedPrecisionPolicy,
    OffloadPolicy,
    UnitOptions,
    as_offload,
    as_precision,
    as_reshard_policy,
    reduces_in_shard_dtype,
)
from anyshard.fsdp.shared_memory import FormerMemory, StorageNumbers, refuse_overlaps
from anyshard.fsdp.slots import ParamSlot
from anyshard.fsdp.unit import Unit, UnitSettings
from anyshard.geometry.mesh import Mesh
from anyshard.runtime import devices, fsdp2_private
from anyshard.tensor import adapters

M = TypeVar("M", bound=nn.Module | Sequence[nn.Module])


def fully_shard(
    module: M,
    *,
    mesh: Any = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: parameters.PlacementFn | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
    as_dtensor: bool = False,
) -> M:
    """Shards a module's parameters in place, as one unit that is gathered only while in use.

    Call it on the inner modules first and on the root last: each call takes the parameters that
    no earlier one took. The module becomes an `FSDPModule`, and is returned. Every rank of the
    mesh must make the same calls in the same order, though none waits for another here. The
    module's forward and backward are collective.

    Args:
        module: a module, or a list of modules that are to be gathered together.
        mesh: by default all ranks, on the accelerator if there is one. With two axes, parameters
            are replicated along the first and sharded along the second.
        reshard_after_forward: whether unsharded parameters are dropped after forward and gathered
            again in backward. None means yes, except for the root. A number keeps them split
            among that many neighbouring ranks in between.
        shard_placement_fn: gives a parameter's `Shard`, `Flat` or `Replicate`; None is `Shard(0)`.
            PyTorch's `ShardPlacementResult` also gives it a mesh of its own.
        mp_policy: the dtypes in which to compute and to reduce.
        offload_policy: `CPUOffloadPolicy()` keeps shards and their gradients on the CPU.
        ignored_params: are not sharded or moved, and their gradients are not reduced.
        dp_mesh_dims: PyTorch's `DataParallelMeshDims`, which names the data-parallel axes of a
            `mesh` that has others too.
        as_dtensor: whether parameters and gradients at rest are DTensors, not ShardedTensors.
    """
    modules, ranks = _checked_modules(module), data_parallel(mesh, dp_mesh_dims)
    coordinator, device = current_coordinator(), devices.current_device(ranks.mesh.device_type)
    options = UnitOptions(ranks.mesh, as_precision(mp_policy), as_offload(offload_policy), device)
    options = options._replace(reduces_in_shard_dtype=reduces_in_shard_dtype(mp_policy))
    ignored = list(ignored_params or ())
    managed = _managed_modules(modules, ignored)
    memory = coordinator.job.component(StorageNumbers).memory_of(managed.slots)
    refuse_overlaps([*_former_memory(managed), *memory])
    decisions = [
        parameters.decide(
            slot, ranks, shard_placement_fn, mp_policy, as_dtensor, coordinator.original_of
        )
        for slot in managed.slots
    ]
    meshes = {each.digest: each for each in (ranks.mesh, *(d.mesh for d in decisions))}
    policies = [as_reshard_policy(reshard_after_forward, each) for each in meshes.values()]

    # Nothing has been changed so far, and nothing is refused from here on.
    parameters.apply(decisions, options.offload)
    managed.move_buffers(device)
    coordinator.managed_modules.update(member for _, member in managed.named)
    chain = [
        Unit(
            class_names=", ".join(type(each).__name__ for each in modules),
            modules=modules,
            slots=[decision.slot for decision in decisions if decision.mesh.digest == digest],
            options=options._replace(mesh=unit_mesh),
            settings=UnitSettings(policy),
        )
        for (digest, unit_mesh), policy in zip(meshes.items(), policies, strict=True)
    ]
    chain[0].managed, chain[0].ignored, chain[0].former_memory = managed, ignored, memory
    for outer, inner in itertools.pairwise(chain):
        outer.next_in_chain = inner
        outer.adopt([("", inner)])
    chain[-1].adopt(managed.children)
    for unit in chain:
        unit.refresh()
    make_sharded(chain[0])
    adapters.adapt_state_dict_calls()
    # Under `patch_fsdp`, the program has PyTorch's meshes and placements.
    if isinstance(mesh, Mesh) or not patches.FSDP2_FUNCTIONS.is_installed:
        adapters.adapt_dtensor_functions()
    return module


fully_shard.state = fsdp2_private.state_of  # type: ignore[attr-defined]


def _checked_modules(given: Any) -> list[nn.Module]:
    modules = list(given) if isinstance(given, list | tuple) else [given]
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise InvalidTypeError(f"fully_shard takes a module or a list of modules, not {given!r}")
    for module in modules:
        name = type(module).__name__
        if UNIT in vars(module):
            raise InvalidValueError(f"fully_shard has been applied to this {name} already")
        if fsdp2_private.is_replicated_by_pytorch(module):
            raise InvalidValueError(
                f"DDP or replicate() has this {name} already. Shard it in their place: a mesh with "
                "two axes replicates along the first"
            )
        if module in current_coordinator().managed_modules:
            raise InvalidValueError(
                f"this {name} is part of a unit already; shard inner modules before outer ones"
            )
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if is_container and type(module).forward is nn.Module.forward:
            raise InvalidValueError(
                f"a {name} has no forward in which to gather its parameters. Shard each of its "
                "modules, or pass them as a list"
            )
    if len(modules) == 1:
        return modules
    inner = {id(m) for module in modules for m in module.modules() if m is not module}
    return list({id(module): module for module in modules if id(module) not in inner}.values())


def _former_memory(managed: ManagedModules) -> Iterator[FormerMemory]:
    """That of the parameters of the units within, under their names in the new unit."""
    for name, child in managed.children:
        for unit in child.tree():
            for each in unit.former_memory:
                yield each._replace(name=".".join(filter(None, (name, unit.name, each.name))))


def _managed_modules(
    modules: Sequence[nn.Module], ignored: Sequence[nn.Parameter]
) -> ManagedModules:
    """The modules that the new unit takes. Parameters that an inner unit ignores stay ignored."""
    managed = ManagedModules(modules, is_ignored=lambda _: False)
    below = [unit for _, child in managed.children for unit in child.tree()]
    if ids := {id(p) for p in (*ignored, *(p for unit in below for p in unit.ignored))}:
        managed.ignore(ids)
    for name, member in managed.named:
        if fsdp2_private.state_of(member) is not None:
            raise InvalidValueError(
                f"PyTorch's fully_shard has been applied to {name or type(member).__name__!r}. Use "
                "anyshard's for the whole model, or call anyshard.patch_fsdp() before sharding"
            )
    if managed.replicated or any(unit.managed and unit.managed.replicated for unit in below):
        _refuse_ties_to_replicated([*managed.slots, *(s for unit in below for s in unit.slots)])
    return managed


def _refuse_ties_to_replicated(slots: Sequence[ParamSlot]) -> None:
    """FSDP2's `replicate()` gives its module a copy, which would train apart from our shard."""
    for slot in slots:
        if slot.get() is not None and fsdp2_private.was_replaced_by_fsdp2(slot.get()):
            raise InvalidValueError(
                f"the parameter {slot.name!r} is tied to one that replicate() has taken, so the "
                "two would train apart. Replicate both of their modules in one call, or shard both"
            )
