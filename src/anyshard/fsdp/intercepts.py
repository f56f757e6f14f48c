"""Wraps the attributes of parameters through which a change would go unnoticed.

They are wrapped on the classes themselves, since a subclass for unsharded parameters would fail
other people's tests of a type, and `torch.compile` treats one differently. For a tensor that no
unit has made, each wrapper does what PyTorch does.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from anyshard.errors import InvalidValueError
from anyshard.fsdp.parameters import is_sharded
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.watch import MARK, origin_of
from anyshard.runtime import dtensor_private, torch_private
from anyshard.runtime.torch_private import never_compiled
from anyshard.tensor.base import ShardWrites, no_storage
from anyshard.tensor.dtensor import is_dtensor
from anyshard.tensor.owners import OWNER
from anyshard.tensor.sharded import ShardedTensor

Wrappers = dict[str, Any]


def intercept_for(plan: UnitPlan, note_view: Callable[[torch.Tensor], None]) -> None:
    """`note_view` is told of each plain tensor whose `data` or `numpy()` is taken."""
    _intercept_views(note_view)
    kinds: set[Any] = {*plan.kinds, *map(type, plan.parameters)}
    if plan.is_tensor_parallel:
        kinds.add(torch.distributed.tensor.DTensor)
    for kind in kinds:
        _intercept(nn.Parameter if issubclass(kind, nn.Parameter) else kind)


@functools.cache
def _intercept(kind: type[torch.Tensor]) -> None:
    wrappers = _data(kind)
    if kind is not ShardedTensor:  # which is never an unsharded parameter
        is_dense = kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        wrappers |= _grad(kind) | _requires_grad(kind) | (_memory(kind) if is_dense else _sharing())
    for name, wrapper in wrappers.items():
        setattr(kind, name, wrapper)
    if kind is nn.Parameter:
        torch_private.wrap_compiled_data(_giving_alias)


@functools.cache
def _intercept_views(note_view: Callable[[torch.Tensor], None]) -> None:
    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @never_compiled
        def wrapper(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if type(tensor) is torch.Tensor and not torch.compiler.is_compiling():
                note_view(tensor)
            return function(tensor, *args, **kwargs)

        return functools.update_wrapper(wrapper, function)

    kind: Any = torch.Tensor
    kind.data = property(wrap(torch_private.get_data), torch_private.set_data)
    kind.numpy = wrap(kind.numpy)


def _giving_alias(function: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    def wrapper(tensor: torch.Tensor) -> Any:
        alias = function(tensor)
        if origin := origin_of(tensor):
            origin.watch.note_alias(origin.entry)
            origin.watch.follow(origin.entry, alias)
        elif OWNER in tensor.__dict__:
            ShardWrites.count += 1
        return alias

    return functools.update_wrapper(wrapper, function)


def _inherited(kind: Any, name: str) -> Callable[[torch.Tensor], Any]:
    """What reads the attribute as if `kind` had no wrapper. A subclass may have other bases."""
    if (own := vars(kind).get(name)) is not None:
        return own.__get__  # type: ignore[no-any-return]
    return never_compiled(lambda tensor: getattr(super(kind, tensor), name))


def _is_like(tensor: Any, value: Any) -> bool:
    return is_dtensor(tensor) and is_dtensor(value) and tensor.device_mesh == value.device_mesh


def _data(kind: type) -> Wrappers:
    plain = inspect.getattr_static(kind, "data")

    @never_compiled
    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        if (origin := origin_of(tensor)) and is_sharded(value) and not _is_like(tensor, value):
            raise InvalidValueError(
                f"{origin.unit.plan.entries[origin.entry].description} is unsharded now, so its "
                "data cannot be a shard. Call reshard() on its unit, and take parameters() again"
            )
        plain.__set__(tensor, value)
        if origin:
            origin.watch.note_assignment(origin.entry, tensor)
        elif OWNER in tensor.__dict__:
            ShardWrites.count += 1
        else:
            return
        if is_dtensor(tensor):  # PyTorch keeps the old local tensor
            dtensor_private.adopt_local(tensor, value)

    return {"data": property(_giving_alias(_inherited(kind, "data")), assign)}


def _grad(kind: type) -> Wrappers:
    """Outside its unit's forward, an unsharded parameter has its shard's gradient and hooks."""
    plain, inherited = inspect.getattr_static(kind, "grad"), _inherited(kind, "grad")

    def shard_of(tensor: torch.Tensor) -> torch.Tensor | None:
        origin = origin_of(tensor)
        if not origin or origin.watch.has_leaves or origin.unit.depth or tensor.retains_grad:
            return None
        return origin.unit.plan.parameters[origin.entry]

    @never_compiled
    def read(tensor: torch.Tensor) -> Any:
        if MARK in tensor.__dict__ and (shard := shard_of(tensor)) is not None:
            return shard.grad
        return inherited(tensor)

    @never_compiled
    def assign(tensor: torch.Tensor, value: torch.Tensor | None = None) -> None:
        if MARK in tensor.__dict__ and (shard := shard_of(tensor)) is not None:
            shard.grad = value
        else:
            plain.__set__(tensor, value)

    def forward_to_shard(name: str) -> Callable[..., Any]:
        method = _inherited(kind, name)

        def register(tensor: torch.Tensor, hook: Any) -> Any:
            shard = None if torch_private.in_backward() else shard_of(tensor)
            return (method(tensor) if shard is None else getattr(shard, name))(hook)

        return never_compiled(register)

    names = "register_hook", "register_post_accumulate_grad_hook"
    return {"grad": property(read, assign, assign)} | {n: forward_to_shard(n) for n in names}


def _requires_grad(kind: type[torch.Tensor]) -> Wrappers:
    plain, method = inspect.getattr_static(kind, "requires_grad"), kind.requires_grad_
    detach = _inherited(kind, "detach_")

    @never_compiled
    def assign(tensor: torch.Tensor, value: bool) -> None:
        if origin := origin_of(tensor):
            with torch_private.outside_modes():
                origin.watch.set_requires_grad(origin.unit, origin.entry, value)
        else:
            plain.__set__(tensor, value)

    @never_compiled
    def requires_grad_(tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        if not origin_of(tensor):
            return method(tensor, requires_grad)
        assign(tensor, requires_grad)
        return tensor

    @never_compiled
    def detach_(tensor: torch.Tensor) -> Any:
        return requires_grad_(tensor, False) if origin_of(tensor) else detach(tensor)()

    flag = property(plain.__get__, assign)
    return {"requires_grad": flag, "requires_grad_": requires_grad_, "detach_": detach_}


def _memory(kind: type) -> Wrappers:
    """The methods on the way to a tensor's memory. c10d asks `is_complex` before it writes.

    On an accelerator there is no NumPy, and a checksum would hold up kernels that only read.
    """

    def wrap(name: str) -> Callable[..., Any]:
        method, is_anywhere = _inherited(kind, name), name in ("untyped_storage", "is_complex")

        @never_compiled
        def wrapper(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            is_watched = MARK in tensor.__dict__ and (is_anywhere or tensor.is_cpu)
            # In a backward it is a checkpoint that detaches, as it recomputes.
            if is_watched and not torch_private.in_backward() and (origin := origin_of(tensor)):
                origin.watch.note_alias(origin.entry)
                if name == "detach":
                    origin.watch.follow(origin.entry, alias := method(tensor)())
                    return alias
            return method(tensor)(*args, **kwargs)

        return functools.update_wrapper(wrapper, getattr(kind, name))

    names = "detach", "numpy", "data_ptr", "untyped_storage", "is_complex"
    return {name: wrap(name) for name in names}


def _sharing() -> Wrappers:
    """A DTensor has no storage of its own, and PyTorch crashes when it is asked to share that."""

    def share_memory_(dtensor: torch.Tensor) -> torch.Tensor:
        dtensor_private.dtensor_local(dtensor).share_memory_()
        return dtensor

    def is_shared(dtensor: torch.Tensor) -> bool:
        return bool(dtensor_private.dtensor_local(dtensor).is_shared())

    def storage(dtensor: torch.Tensor) -> Any:
        """safetensors asks for it."""
        if OWNER in dtensor.__dict__:
            raise no_storage(dtensor.__dict__[OWNER])
        return torch.Tensor.storage(dtensor)  # type: ignore[no-untyped-call]

    return {"share_memory_": share_memory_, "is_shared": is_shared, "storage": storage}
