"""`FSDPModule`: the methods that `fully_shard` gives a module."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.distributed import fsdp as theirs

from anyshard.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from anyshard.fsdp import hooks, state_dicts
from anyshard.fsdp.flow import clear_up_failure
from anyshard.fsdp.members import UNIT
from anyshard.fsdp.policies import as_reshard_policy
from anyshard.fsdp.slots import attributes_of, give_attributes
from anyshard.fsdp.unit import Unit
from anyshard.runtime import dtensor_patches, dtensor_private, fsdp2_private
from anyshard.tensor.dtensor import is_dtensor


class UnshardHandle(theirs.UnshardHandle):
    """From `FSDPModule.unshard(async_op=True)`."""

    def __init__(self, units: list[Unit]) -> None:
        self._units = units

    def wait(self) -> None:
        """Waits for the unsharded parameters, and registers them. A forward would do so too."""
        for unit in self._units:
            if unit.buffer is not None:
                hooks.unshard(unit, ahead=False)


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
        return hooks.call_as_forward(unit, self, call, args, kwargs)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gathers and registers this unit's unsharded parameters, not those of units inside it.

        It is collective.
        """
        is_held = fsdp2_private.is_called_by_schedule()
        for unit in (chain := _chain(self)):
            unit.is_held |= is_held
            hooks.unshard(unit, ahead=async_op)
            if unit.watch is not None and not async_op and hooks.is_between_passes():
                unit.watch.audit()
        return UnshardHandle(chain) if async_op else None

    def reshard(self) -> None:
        """Drops this unit's unsharded parameters and registers the shards.

        If they have been written to, it is collective: the ranks compare what they wrote.
        """
        for unit in (chain := _chain(self)):
            unit.refuse_late_writes()
            unit.release()
            unit.is_held = False
        hooks.settle_writes(chain[0])

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """With False, unsharded gradients add up on each rank until a backward with True."""
        for unit in _units(self, recurse):
            unit.syncs_gradients = requires_gradient_sync
            unit.collect_gradients()  # a pipeline calls this between its backwards

    def set_reshard_after_forward(
        self, reshard_after_forward: bool | int | None, recurse: bool = True
    ) -> None:
        """Changes `fully_shard`'s argument of this name."""
        for unit in _units(self, recurse):
            unit.reshard_after_forward = as_reshard_policy(reshard_after_forward, unit.options.mesh)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """With False, the unit stays gathered for the next forward, unless its shards change."""
        for unit in _units(self, recurse):
            unit.reshard_after_backward = reshard_after_backward

    def set_modules_to_forward_prefetch(self, modules: Sequence[Any]) -> None:
        """Which units to gather during this one's forward, instead of the one that came next."""
        _chain(self)[-1].forward_prefetch = [unit for each in modules for unit in _chain(each)]

    def set_modules_to_backward_prefetch(self, modules: Sequence[Any]) -> None:
        """Which units to gather during this one's backward, instead of the one that came before."""
        _chain(self)[-1].backward_prefetch = [unit for each in modules for unit in _chain(each)]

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
            unit.reduces_unused = reduce_scatter_unused_params

    def finalize_backward(self, *, async_op: bool = False) -> GradientReductionHandle | None:
        """Reduces the gradients that were held back, and reshards, as a backward's end would.

        It is collective.
        """
        hooks.reduce_pending(_chain(self)[0])
        return GradientReductionHandle() if async_op else None

    def set_post_optim_event(self, event: torch.Event) -> None:
        """Has the current stream, and so the next gathers, wait for `event`."""
        if (device := _chain(self)[0].plan.accelerator) is not None:
            torch.accelerator.current_stream(device).wait_event(event)

    def reset_iter_state(self) -> None:
        """Reshards every unit, and drops the gradients that have not been reduced."""
        for unit in _units(self):
            unit.release()
            unit.is_held = False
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
            (
                dtensor_private.dtensor_local(tensor) if is_dtensor(tensor) else tensor
            ).share_memory_()
        return self

    def share_memory(self) -> Self:
        """As `share_memory_`."""
        return self.share_memory_()

    def _settle(self) -> None:
        """Reshards every unit, and waits until nothing reads the shards in the background."""
        for unit in _units(self):
            unit.coordinator.drain()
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
            clear_up_failure()
        return super().named_parameters(*args, **kwargs)  # type: ignore[misc]

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_up_failure()
        for unit in _units(self):
            if not unit.depth:
                unit.unbind()
            unit.pending_grads.take()
        super().zero_grad(set_to_none)  # type: ignore[misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A conversion swaps each shard's contents, and its attributes would go with them."""
        self._settle()
        chain = _units(self, recurse=False)
        kept = [(p, attributes_of(p)) for unit in chain for p in unit.plan.parameters]
        result = super(theirs.FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]
        for shard, attributes in kept:
            give_attributes(shard, attributes)
        for unit in _units(self, recurse=False):
            unit.plan.rename(unit.title)
        return result

    def __getstate__(self) -> Any:
        self._settle()
        return super().__getstate__()


_NO_EFFECT = {
    "set_requires_all_reduce": "on a hybrid mesh, every reduction spans both axes",
    "set_is_last_backward": "every backward ends with its reductions done",
    "set_manual_backward_finalization": "every backward ends with its reductions done",
    "set_force_sum_reduction_for_comms": "it only chooses where the division is done",
    "set_unshard_in_backward": "it only saves a gather",
    "set_reduce_scatter_max_input_buffers": "one reduction runs at a time",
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
    assert unit.members is not None
    _reshard_for_pytorchs_state_dicts()
    fsdp2_private.mark_managed(module for _, module in unit.members.named)
    holders = {id(slot.module): slot.module for slot in unit.members.slots}
    for holder in (holders | {id(module): module for module in unit.modules}).values():
        state_dicts.add_hooks(unit, holder)
    state = fsdp2_private.State(functools.partial(hooks.reduce_pending, unit))
    for module in unit.modules:
        vars(module)[UNIT] = unit
        fsdp2_private.mark_sharded(module, state)
        if not isinstance(module, FSDPModule):
            kind: type = type(module)
            module.__class__ = _sharded_class(kind)


@functools.cache
def _reshard_for_pytorchs_state_dicts() -> None:
    """They match `named_parameters()` with what the optimizer holds, which is the shards."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            for unit in _units(model):
                state_dicts.register_shards(unit)
            return function(model, *args, **kwargs)

        return wrapper

    dtensor_patches.wrap_state_dict_start(decorate)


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


def _units(module: Any, recurse: bool = True) -> Iterator[Unit]:
    found = (vars(each).get(UNIT) for each in (module.modules() if recurse else [module]))
    return iter(dict.fromkeys(unit for first in found if first for unit in first.chain()))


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
    return hooks.call_as_forward(_chain(module)[0], module, method, args, kwargs)
