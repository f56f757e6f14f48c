"""`fully_shard`, and `FSDPModule`: the methods that it gives a module."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import nn

from anyshard.comm import world
from anyshard.comm.device_mesh import DeviceMesh, as_device_mesh, init_device_mesh
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.fsdp import hooks
from anyshard.fsdp.parameters import PlacementFn, find_slots, shard_slots
from anyshard.fsdp.policies import (
    MixedPrecisionPolicy,
    OffloadPolicy,
    UnitOptions,
    as_offload,
    as_precision,
)
from anyshard.fsdp.unit import Unit
from anyshard.geometry.box import as_int
from anyshard.runtime import devices, patches, torch_private
from anyshard.tensor.dtensor import is_dtensor

M = TypeVar("M", bound=nn.Module | Sequence[nn.Module])

_UNIT = "_anyshard_unit"
_members: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # modules that belong to a unit


def fully_shard(
    module: M,
    *,
    mesh: Any = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: PlacementFn | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Iterable[nn.Parameter] | None = None,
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
        mp_policy: the dtypes in which to compute and to reduce.
        offload_policy: `CPUOffloadPolicy()` keeps shards and their gradients on the CPU.
        ignored_params: are not sharded or moved, and their gradients are not reduced.
    """
    modules = _checked_modules(module)
    device = devices.current_device((mesh := _checked_mesh(mesh)).device_type)
    options = UnitOptions(mesh, as_precision(mp_policy), as_offload(offload_policy), device)
    policy = _checked_policy(reshard_after_forward, options.mesh)
    members, children = _walk(modules)
    ignored = list(ignored_params or ())
    inherited = (p for _, child in children for unit in child.tree() for p in unit.ignored)
    slots = list(find_slots(members, set(map(id, itertools.chain(ignored, inherited)))))
    shard_slots(slots, options.mesh, shard_placement_fn, options.offload)
    _move_buffers(members, device)

    class_names = ", ".join(type(each).__name__ for each in modules)
    unit = Unit(modules, class_names, slots, ignored, options, policy)
    _members.update(member for _, member in members)
    for name, child in children:
        if child.parent is None:
            child.parent = unit
            unit.children.append(child)
            for below in child.tree():
                below.name = f"{name}.{below.name}".strip(".")
    unit.refresh()
    for owner in {id(slot.module): slot.module for slot in slots}.values():
        owner.register_state_dict_pre_hook(functools.partial(_register_shards, unit))
        owner.register_load_state_dict_pre_hook(functools.partial(_register_shards, unit))
        owner.register_state_dict_post_hook(functools.partial(_put_shards_in_state, unit))
    for each in modules:
        vars(each)[_UNIT] = unit
        if not isinstance(each, FSDPModule):
            kind: type = type(each)
            each.__class__ = _sharded_class(kind)
    patches.after_optimizer_steps(hooks.release_stepped)
    return module


def _checked_modules(given: Any) -> list[nn.Module]:
    modules = list(given) if isinstance(given, list | tuple) else [given]
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise InvalidTypeError(f"fully_shard takes a module or a list of modules, not {given!r}")
    for module in modules:
        name = type(module).__name__
        if _own_unit(module) is not None:
            raise InvalidValueError(f"fully_shard has been applied to this {name} already")
        if module in _members:
            raise InvalidValueError(
                f"this {name} is part of a unit already; shard inner modules before outer ones"
            )
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if is_container and type(module).forward is nn.Module.forward:
            raise InvalidValueError(
                f"a {name} has no forward in which to gather its parameters. Shard each of its "
                "modules, or pass them as a list"
            )
    inner = {id(m) for module in modules for m in module.modules() if m is not module}
    return list({id(module): module for module in modules if id(module) not in inner}.values())


def _checked_mesh(given: Any) -> DeviceMesh:
    if given is None:
        return init_device_mesh(None, (world.start(devices.default_device_type()).size,))
    mesh = as_device_mesh(given)
    if mesh.ndim > 2:
        raise InvalidValueError(
            f"fully_shard takes a mesh with one axis, or two (replicate, shard): got {mesh}. "
            "Slice or flatten it"
        )
    if mesh.get_coordinate() is None:
        raise InvalidValueError(f"rank {mesh.get_rank()} is not in {mesh}, so it must not call")
    return mesh


def _checked_policy(policy: Any, mesh: DeviceMesh) -> bool | int | None:
    if policy is None or isinstance(policy, bool):
        return policy
    count, size = as_int(policy, "reshard_after_forward, unless a bool or None,"), mesh.shape[-1]
    if count < 1 or size % count:
        raise InvalidValueError(
            f"reshard_after_forward={count} must divide {size}, the number of shards"
        )
    return count if 1 < count < size else count > 1


def _walk(
    modules: Sequence[nn.Module],
) -> tuple[list[tuple[str, nn.Module]], list[tuple[str, Unit]]]:
    """The modules that no earlier unit has, and the units just below them, with their names."""
    members: dict[int, tuple[str, nn.Module]] = {}
    children: dict[Unit, str] = {}

    def visit(name: str, module: nn.Module) -> None:
        if (unit := _own_unit(module)) is not None:
            children.setdefault(unit, name)
        elif id(module) not in members:
            members[id(module)] = name, module
            for step, child in module.named_children():
                visit(f"{name}.{step}".lstrip("."), child)

    for index, module in enumerate(modules):
        visit(str(index) if len(modules) > 1 else "", module)
    return list(members.values()), [(name, unit) for unit, name in children.items()]


def _move_buffers(members: list[tuple[str, nn.Module]], device: torch.device) -> None:
    for _, module in members:
        for buffer in module.buffers(recurse=False):
            if not (buffer.is_meta or buffer.device == device or is_dtensor(buffer)):
                buffer.data = buffer.to(device)


def _register_shards(unit: Unit, *_: Any) -> None:
    """Reshards the unit unless it is running, since the caller may read or write its shards."""
    hooks.clear_up_failure()
    if not unit.depth:
        unit.release()


def _put_shards_in_state(
    unit: Unit, module: nn.Module, state: dict[str, Any], prefix: str, _: Any
) -> None:
    """Puts the shards in a state dict that is taken in the middle of a forward."""
    for entry in unit.plan.entries if unit.depth else ():
        for slot in entry.slots:
            if slot.module is module and (key := prefix + slot.attribute) in state:
                is_live = state[key] is slot.registered()
                state[key] = entry.parameter if is_live else entry.parameter.detach()


@functools.cache
def _sharded_class(kind: type) -> type:
    # Some libraries look a class up by its module and qualified name.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(f"FSDP{kind.__name__}", (FSDPModule, kind), names)


def _own_unit(module: Any) -> Unit | None:
    unit: Unit | None = vars(module).get(_UNIT)
    return unit


def _unit(module: Any) -> Unit:
    if not isinstance(module, FSDPModule) or (unit := _own_unit(module)) is None:
        raise InvalidTypeError(f"fully_shard has not been applied to this {type(module).__name__}")
    return unit


def _units(module: Any, recurse: bool = True) -> Iterator[Unit]:
    found = map(_own_unit, module.modules() if recurse else [module])
    return iter(dict.fromkeys(unit for unit in found if unit is not None))


class UnshardHandle:
    """From `FSDPModule.unshard(async_op=True)`."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def wait(self) -> None:
        """Waits for the unsharded parameters, and registers them. A forward would do so too."""
        if self._unit.buffer is not None:
            hooks.unshard(self._unit, ahead=False)


class FSDPModule:
    """What `fully_shard` adds to a module's class. Only `unshard` and calling it are collective."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        if (unit := getattr(self, _UNIT, None)) is None:  # such as a slice of a Sequential
            return call(*args, **kwargs)
        return hooks.call_as_forward(unit, self, call, args, kwargs)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gathers and registers this unit's unsharded parameters, not those of units inside it."""
        hooks.unshard(_unit(self), ahead=async_op)
        return UnshardHandle(_unit(self)) if async_op else None

    def reshard(self) -> None:
        """Drops this unit's unsharded parameters and registers the shards."""
        _unit(self).release()

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """With False, unsharded gradients add up on each rank until a backward with True."""
        for unit in _units(self, recurse):
            unit.syncs_gradients = requires_gradient_sync

    def set_reshard_after_forward(
        self, reshard_after_forward: bool | int | None, recurse: bool = True
    ) -> None:
        """Changes `fully_shard`'s argument of this name."""
        for unit in _units(self, recurse):
            unit.reshard_after_forward = _checked_policy(reshard_after_forward, unit.options.mesh)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """With False, the unit stays gathered for the next forward, unless its shards change."""
        for unit in _units(self, recurse):
            unit.reshard_after_backward = reshard_after_backward

    def set_modules_to_forward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Which units to gather during this one's forward, instead of the one that came next."""
        _unit(self).forward_prefetch = list(map(_unit, modules))

    def set_modules_to_backward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Which units to gather during this one's backward, instead of the one that came before."""
        _unit(self).backward_prefetch = list(map(_unit, modules))

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divides the sum of this unit's gradients by `factor`, not by the number of ranks."""
        if not isinstance(factor, int | float) or not 0 < factor < math.inf:
            raise InvalidValueError(f"the factor must be a positive number, not {factor!r}")
        unit = _unit(self)
        unit.options = unit.options._replace(divisor=float(factor))

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Has no effect: on a hybrid mesh, every reduction spans both axes."""

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Has no effect: every backward ends with its reductions done."""

    def reset_iter_state(self) -> None:
        """Reshards every unit, and drops the gradients that have not been reduced."""
        for unit in _units(self):
            unit.release()
            unit.pending_grads.take()

    def share_memory_(self) -> Self:
        """Moves this rank's shards, their gradients and the buffers to shared memory, in place."""
        if any(unit.depth for unit in _units(self)):
            raise InvalidValueError("call share_memory_() outside the module's forward")
        self._settle()
        module: Any = self
        parameters = list(module.parameters())
        gradients = [p.grad for p in parameters if p.grad is not None]
        for tensor in (*parameters, *gradients, *module.buffers()):
            (torch_private.dtensor_local(tensor) if is_dtensor(tensor) else tensor).share_memory_()
        return self

    def share_memory(self) -> Self:
        """As `share_memory_`."""
        return self.share_memory_()

    def _settle(self) -> None:
        """Reshards every unit, and waits until nothing reads the shards in the background."""
        for unit in _units(self):
            unit.coordinator.drain()
            _register_shards(unit)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            hooks.clear_up_failure()
        return super().named_parameters(*args, **kwargs)  # type: ignore[misc]

    def zero_grad(self, set_to_none: bool = True) -> None:
        hooks.clear_up_failure()
        for unit in _units(self):
            unit.pending_grads.take()
            if not unit.depth:
                unit.unbind()
        super().zero_grad(set_to_none)  # type: ignore[misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._settle()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def __getstate__(self) -> Any:
        self._settle()
        return super().__getstate__()


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Makes a method of a sharded module, such as `generate`, gather parameters as forward does.

    Calls of the method are then collective. It does nothing to a module that is not sharded.
    """
    if not isinstance(module, FSDPModule):
        return
    if not callable(method := getattr(module, method_name, None)):
        raise InvalidValueError(f"{type(module).__name__} has no method {method_name!r}")
    wrapper = functools.partial(_call_method, module, method)
    vars(module)[method_name] = functools.update_wrapper(wrapper, method)


def _call_method(
    module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return hooks.call_as_forward(_unit(module), module, method, args, kwargs)
