"""`FSDPModule`: the methods that `fully_shard` gives a module."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.distributed import fsdp as theirs

from anyshard.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from anyshard.fsdp import module_call, state_dicts
from anyshard.fsdp.backward import clear_up_failure
from anyshard.fsdp.facade import FSDPStateFacade
from anyshard.fsdp.managed_modules import UNIT
from anyshard.fsdp.parameters import offload_shards
from anyshard.fsdp.policies import as_reshard_policy
from anyshard.fsdp.slots import attributes_of, give_attributes
from anyshard.fsdp.unit import Unit
from anyshard.fsdp.weak_link import WeakLink
from anyshard.geometry.box import as_int
from anyshard.runtime import fsdp2_private
from anyshard.tensor.dtensor import is_dtensor
from anyshard.tensor.local import local_part
from anyshard.tensor.materialize import mark_if_emptied


class UnshardHandle(theirs.UnshardHandle):
    """From `FSDPModule.unshard(async_op=True)`."""

    def __init__(self, units: list[Unit]) -> None:
        self._units = units
        units[0].coordinator.awaiting_handles.update(units)

    def wait(self) -> None:
        """Waits for the unsharded parameters, and registers them. A forward would do so too."""
        first = self._units[0]
        if _is_unsharded_by_a_pipeline(first.root):
            for unit in first.root.tree():
                unit.keep_for_pipeline()
        first.coordinator.awaiting_handles.difference_update(self._units)
        for unit in self._units:
            if not unit.is_sharded:
                module_call.unshard(unit, only_start=False)


def _is_unsharded_by_a_pipeline(root: Unit) -> bool:
    """Whether the caller looks like a pipeline schedule, which unshards all units at once."""
    coordinator = root.coordinator
    return (
        "torch.distributed.pipelining" in sys.modules
        and coordinator.is_between_passes()
        and all(unit in coordinator.awaiting_handles for unit in root.tree())
    )


class GradientReductionHandle:
    """From `FSDPModule.finalize_backward(async_op=True)`."""

    def wait(self) -> None:
        """Has no effect: the reductions had been launched, and their order is kept."""


class FSDPModule(theirs.FSDPModule):
    """What `fully_shard` adds to a module's class. Methods that are collective say so.

    It derives from PyTorch's class so that frameworks recognise it, and inherits no behaviour.
    """

    _orig_cls_mro_index = 3  # where others look for the class that the module had before

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(model)(...)`, as in a slice of a Sequential, makes a module that is not sharded."""
        object.__setattr__(self, "__class__", type(self).__bases__[-1])
        self.__init__(*args, **kwargs)  # type: ignore[misc]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super(theirs.FSDPModule, self).__call__  # type: ignore[misc]
        if (unit := getattr(self, UNIT, None)) is None:
            return call(*args, **kwargs)
        return module_call.call_as_forward(unit, self, call, args, kwargs)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gathers and registers this unit's unsharded parameters, not those of units inside it.

        It is collective.
        """
        chain = _chain(self)
        for unit in chain:
            module_call.unshard(unit, only_start=async_op)
            if not async_op and unit.coordinator.is_between_passes():
                unit.checksum_buffer()  # the program has the parameters now
        return UnshardHandle(chain) if async_op else None

    def reshard(self) -> None:
        """Drops this unit's unsharded parameters and registers the shards.

        If they have been written to, it is collective: the ranks compare what they wrote.
        """
        chain = _chain(self)
        for unit in chain:
            unit.refuse_late_writes()
            unit.reshard_and_stop_keeping()
        module_call.settle_writes(chain[0])

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """With False, unsharded gradients add up on each rank until a backward with True."""
        for unit in _units(self, recurse):
            unit.settings.syncs_gradients = unit.settings.all_reduces = requires_gradient_sync
            unit.collect_leaf_gradients()  # a pipeline calls this between its backwards
        for module in _replicated_by_fsdp2(self) if recurse else ():
            module.set_requires_gradient_sync(requires_gradient_sync, recurse=False)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """With False, gradients are reduce-scattered, but summed over replicas only later.

        That is in the next backward with True. It has no effect on a mesh without replicas.
        """
        for unit in _units(self, recurse):
            unit.settings.all_reduces = requires_all_reduce
        for module in _replicated_by_fsdp2(self) if recurse else ():
            module.set_requires_all_reduce(requires_all_reduce, recurse=False)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: torch.Stream | None = None
    ) -> None:
        """Has `hook` change this rank's flat, reduced gradients of the unit, in place.

        On an accelerator it runs beside the compute, on `stream` if one is given.
        """
        if not callable(hook):
            raise InvalidTypeError(f"the all-reduce hook must be a function, not {hook!r}")
        ours = hook if stream is None else functools.partial(_call_on_stream, hook, stream)
        for unit in _chain(self):
            unit.options = unit.options._replace(all_reduce_hook=ours)

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        """Lets this many reductions be under way on an accelerator, each with its own memory."""
        if (count := as_int(max_input_buffers, "max_input_buffers")) < 1:
            raise InvalidValueError(f"max_input_buffers must be at least 1, not {count}")
        for unit in _units(self, recurse):
            unit.options = unit.options._replace(reductions_in_flight=count)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """With False, a backward gathers this unit only if it does read one of its parameters."""
        for unit in _chain(self):
            unit.settings.unshards_in_backward = unshard_in_backward

    def set_reshard_after_forward(
        self, reshard_after_forward: bool | int | None, recurse: bool = True
    ) -> None:
        """Changes `fully_shard`'s argument of this name."""
        for unit in _units(self, recurse):
            unit.settings.reshard_after_forward = as_reshard_policy(
                reshard_after_forward, unit.options.mesh
            )

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """With False, the unit stays gathered for the next forward, unless its shards change."""
        for unit in _units(self, recurse):
            unit.settings.reshard_after_backward = reshard_after_backward

    def set_modules_to_forward_prefetch(self, modules: Sequence[Any]) -> None:
        """Sets the units to gather during this one's forward.

        The default is the one that ran next last time.
        """
        _chain(self)[-1].settings.forward_prefetch = _links_to(modules)

    def set_modules_to_backward_prefetch(self, modules: Sequence[Any]) -> None:
        """Sets the units to gather during this one's backward.

        The default is the one that ran before it.
        """
        _chain(self)[-1].settings.backward_prefetch = _links_to(modules)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divides the sum of this unit's gradients by `factor`, not by the number of ranks."""
        if not isinstance(factor, numbers.Real) or not 0 < float(factor) < math.inf:
            raise InvalidValueError(f"the factor must be a positive number, not {factor!r}")
        for unit in _chain(self):
            unit.options = unit.options._replace(divisor=float(factor))

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """With True, a parameter that no rank used gets a gradient of zeros, not None."""
        for unit in _units(self, recurse):
            unit.settings.reduces_unused = reduce_scatter_unused_params

    def finalize_backward(self, *, async_op: bool = False) -> GradientReductionHandle | None:
        """Reduces the gradients that were held back, and reshards, as a backward's end would.

        It is collective.
        """
        module_call.reduce_pending(_chain(self)[0])
        return GradientReductionHandle() if async_op else None

    def set_post_optim_event(self, event: torch.Event) -> None:
        """Has the current stream, and so the next gathers, wait for `event`."""
        if (device := _chain(self)[0].plan.accelerator) is not None:
            torch.accelerator.current_stream(device).wait_event(event)

    def reset_iter_state(self) -> None:
        """Reshards every unit, and drops the gradients that have not been reduced."""
        for unit in _units(self):
            unit.reshard_and_stop_keeping()
            unit.pending_grads.clear()

    def share_memory_(self) -> Self:
        """Moves this rank's shards, their gradients and the buffers to shared memory, in place."""
        if any(unit.depth for unit in _units(self)):
            raise InvalidValueError("call share_memory_() outside the module's forward")
        self._settle()
        module: Any = self
        parameters = list(module.parameters())
        gradients = [p.grad for p in parameters if p.grad is not None]
        for tensor in (*parameters, *gradients, *module.buffers()):
            local_part(tensor).share_memory_()
        return self

    def share_memory(self) -> Self:
        """As `share_memory_`."""
        return self.share_memory_()

    def _settle(self) -> None:
        """Reshards every unit, and waits until nothing reads the shards in the background."""
        for unit in _units(self):
            unit.coordinator.drain()
            state_dicts.register_shards(unit)

    def _clear_up_failure(self) -> None:
        if (unit := vars(self).get(UNIT)) is not None:
            clear_up_failure(unit)

    def _anyshard_register_shards(self) -> None:
        """PyTorch's `get_state_dict` and its kin call this first. See `tensor/full_state.py`."""
        if (unit := vars(self).get(UNIT)) is not None:
            state_dicts.register_shards(unit)

    def _get_name(self) -> str:
        """The class's own name, by which Trainer tells whether to shift a model's labels."""
        return str(super()._get_name()).replace("FSDP", "", 1)  # type: ignore[misc]

    def __repr__(self) -> str:
        return f"FSDP{super().__repr__()}"

    def _get_fsdp_state(self) -> Any:
        return fsdp2_private.state_of(self)  # type: ignore[arg-type]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._clear_up_failure()
        return super().named_parameters(*args, **kwargs)  # type: ignore[misc]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._clear_up_failure()
        for unit in _units(self):
            if not (unit.depth or unit.is_sharded):
                unit.unbind()
            unit.pending_grads.clear()
        super().zero_grad(set_to_none)  # type: ignore[misc]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """As `Module._apply`, but the shards keep their attributes."""
        self._settle()
        chain = _units(self, recurse=False)
        kept = [(p, attributes_of(p)) for unit in chain for p in unit.plan.parameters]
        result = super(theirs.FSDPModule, self)._apply(_safe_for_dtensors(fn), *args, **kwargs)  # type: ignore[misc]
        mark_if_emptied(self, fn, *args, **kwargs)  # type: ignore[arg-type]
        for shard, attributes in kept:
            give_attributes(shard, attributes)
        for unit in _units(self, recurse=False):
            unit.plan.rename(unit.title)
            offload_shards(unit.slots, unit.options.offload)
        return result

    def __getstate__(self) -> Any:
        self._settle()
        return super().__getstate__()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if (facade := self._get_fsdp_state()) is not None:
            fsdp2_private.mark_sharded(self, facade)  # type: ignore[arg-type]


_NO_EFFECT = {
    "set_is_last_backward": "every backward ends with its reductions done",
    "set_manual_backward_finalization": "every backward ends with its reductions done",
    "set_force_sum_reduction_for_comms": "it only chooses where the division is done",
    "set_separate_reduce_scatter_group": "it only chooses a communicator",
    "set_allocate_memory_from_process_group_for_comm": "it only chooses an allocator",
    "set_symm_mem_for_comm": "it only chooses an allocator",
    "set_unshard_in_current_stream": "it only chooses a stream",
    "_set_unshard_async_op": "it only chooses a stream",
}


def _without_effect(name: str) -> Callable[..., None]:
    def method(self: FSDPModule, *args: Any, **kwargs: Any) -> None:
        if hasattr(theirs.FSDPModule, name):
            inspect.signature(getattr(theirs.FSDPModule, name)).bind(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"Has no effect: {_NO_EFFECT[name]}."
    return method


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def method(self: FSDPModule, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"anyshard's FSDPModule does not support {name}, and cannot ignore it. Do without "
            "it, or shard this model with PyTorch's own fully_shard"
        )

    method.__name__, method.__doc__ = name, "Not supported."
    return method


for _name in _NO_EFFECT:
    setattr(FSDPModule, _name, _without_effect(_name))
for _name, _method in vars(theirs.FSDPModule).items():  # those of later releases too
    if inspect.isfunction(_method) and _name not in vars(FSDPModule):
        setattr(FSDPModule, _name, _unsupported(_name))


def make_sharded(unit: Unit) -> None:
    """Makes the unit's modules `FSDPModule`s."""
    assert unit.managed is not None
    fsdp2_private.mark_managed(module for _, module in unit.managed.named)
    holders = {id(slot.module): slot.module for slot in unit.managed.slots}
    holders |= {id(module): module for module in unit.modules}
    state_dicts.add_hooks(unit, holders.values())
    state = FSDPStateFacade(unit)
    for module in unit.modules:
        vars(module)[UNIT] = unit
        fsdp2_private.mark_sharded(module, state)
        if not isinstance(module, FSDPModule):
            kind: type = type(module)
            module.__class__ = _sharded_class(kind)


@functools.cache
def _sharded_class(kind: type) -> type:
    # Some libraries look a class up by its module and qualified name.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(f"FSDP{kind.__name__}", (FSDPModule, kind), names)


def _chain(module: Any) -> list[Unit]:
    unit: Unit | None = vars(module).get(UNIT) if isinstance(module, FSDPModule) else None
    if unit is None:
        raise InvalidTypeError(f"fully_shard has not been applied to this {type(module).__name__}")
    return unit.chain()


def _safe_for_dtensors(convert: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., Any]:
    """Wraps a conversion so that a parent's `share_memory()` does not crash on a DTensor."""

    @functools.cache
    def shares_memory() -> bool:
        probe = torch.empty(1, device="cpu")
        return convert(probe) is probe and probe.is_shared()

    def convert_safely(tensor: torch.Tensor) -> torch.Tensor:
        if not (is_dtensor(tensor) and shares_memory()):
            return convert(tensor)
        convert(local_part(tensor))
        return tensor

    return convert_safely


def _call_on_stream(
    hook: Callable[[torch.Tensor], None], stream: torch.Stream, gradients: torch.Tensor
) -> None:
    if gradients.is_cpu:
        return hook(gradients)
    current = torch.accelerator.current_stream(gradients.device)
    stream.wait_stream(current)
    with stream:
        hook(gradients)
    current.wait_stream(stream)


def _links_to(modules: Sequence[Any]) -> list[WeakLink[Unit]]:
    return [WeakLink(unit) for module in modules for unit in _chain(module)]


def _units(module: Any, recurse: bool = True) -> list[Unit]:
    """The units of a module, and with `recurse` of those below it, each once."""
    units: dict[Unit, None] = {}
    for submodule in module.modules() if recurse else [module]:
        unit = submodule.__dict__.get(UNIT)
        while unit is not None:
            units[unit] = None
            unit = unit.next_in_chain
    return list(units)


def _replicated_by_fsdp2(module: Any) -> list[theirs.FSDPModule]:
    """The submodules to which `replicate_with_fsdp.replicate` has been applied."""
    found = (each for unit in _units(module) if unit.managed for each in unit.managed.replicated)
    return [each for each in found if isinstance(each, theirs.FSDPModule)]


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
    return module_call.call_as_forward(_chain(module)[0], module, method, args, kwargs)
