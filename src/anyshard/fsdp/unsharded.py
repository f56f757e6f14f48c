"""The classes of unsharded parameters, and of their views.

While a unit is unsharded, its modules hold tensors on a temporary buffer. Whatever the program does
to those must reach the shards. Autograd's version counters show most writes, but not those through
`.data`, NumPy, a storage or c10d; and `requires_grad`, `grad` and hooks belong to the shard.

Patching `nn.Parameter` would slow every tensor in the process, and break `torch.compile` on other
code. `__torch_function__` would slow every operator of the model. So unsharded parameters have a
subclass that overrides just the methods through which a change would go unnoticed:

- `data`, `detach()` and the methods that give views return a tensor that shares the version
  counter, and has these overrides too. What `data` gives also follows functions such as
  `torch.flatten`, since no model's speed depends on it.
- `numpy()`, the storage and c10d's collectives make the `WriteTracker` take a checksum, which it
  compares later.
- `requires_grad`, `grad` and gradient hooks go to the shard.

Two things are for `torch.compile`. Dynamo traces into the overrides, so they do no bookkeeping
while it does. And up to PyTorch 2.13, a compiled graph's first run is under a dispatch mode that
fails on any subclass, except a parameter whose `data` is plain. So within a dispatch, ours look
like that.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from anyshard.fsdp.slots import ORIGIN
from anyshard.runtime import autograd_private, operator_private, tensor_private
from anyshard.runtime.compile_private import never_compiled
from anyshard.tensor.local import is_sharded

_VIEW_METHODS = (
    *("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze"),
    *("reshape_as", "ravel", "expand", "expand_as", "as_strided", "unfold"),
    *("t", "transpose", "permute", "diagonal", "movedim", "moveaxis", "swapaxes", "swapdims"),
    *("__getitem__", "narrow", "select", "chunk", "split", "split_with_sizes", "unbind"),
    *("tensor_split", "hsplit", "vsplit", "dsplit"),
)
_RAW_ACCESS_METHODS = ("numpy", "untyped_storage", "storage", "__dlpack__")


class Role(enum.Enum):
    """How a tracked tensor relates to its parameter."""

    PARAMETER = enum.auto()
    VIEW = enum.auto()
    DATA = enum.auto()  # from `.data`, or a view of that. It is what programs give to kernels


class Tracker(Protocol):
    """What these classes need of a `WriteTracker`. `index` is that of a plan's entry."""

    def note_alias(self, index: int, alias: torch.Tensor) -> None: ...
    def note_raw_access(self, index: int) -> None: ...
    def assign_data(self, index: int, parameter: torch.Tensor, value: torch.Tensor) -> None: ...
    def set_requires_grad(self, index: int, value: bool) -> bool: ...
    def owner_of_gradient(self, index: int) -> torch.Tensor | None: ...


class TrackingTag(tuple[Tracker, int, Role]):
    """Where a tensor came from: its tracker, the index of its entry, and its role."""

    __slots__ = ()

    def __reduce__(self) -> Any:
        return set, ()  # a library may copy attributes to an ordinary tensor, and then pickle that


class _Tracked(torch.Tensor):
    """The overrides. On an instance with no `TrackingTag` they do what PyTorch does."""

    _plain_class: ClassVar[Any]  # the class that the tensor would have without anyshard

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(p)(...)` makes an ordinary parameter."""
        return cls._plain_class(*args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return self.detach()
        if operator_private.in_dispatch():
            return tensor_private.get_data(self)
        return _detached(self, Role.DATA)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _assign_data(self, value)

    @never_compiled
    def detach(self) -> torch.Tensor:
        return _detached(self, None)

    @property
    def T(self) -> torch.Tensor:  # type: ignore[override]
        return self.permute(tuple(range(self.ndim - 1, -1, -1)))

    @property
    def mT(self) -> torch.Tensor:  # type: ignore[override]
        return self.transpose(-2, -1)

    @never_compiled
    def unflatten(self, dim: Any, sizes: Any) -> torch.Tensor:
        result = torch.unflatten(self, dim, sizes)  # Dynamo can't trace PyTorch's own method here
        _mark_views(result, self)
        return result

    @never_compiled
    def is_complex(self) -> bool:
        """c10d asks this before a collective writes to the tensor."""
        _note_raw_access(self)
        return self.dtype.is_complex

    @never_compiled
    def data_ptr(self) -> int:
        # On an accelerator, a checksum would hold up the many kernels that only read.
        origin = _origin_of(self)
        if origin is not None and (self.is_cpu or origin[2] is Role.DATA):
            _note_raw_access(self)
        return super().data_ptr()

    def __format__(self, spec: str) -> str:
        return format(_as_ordinary(self), spec)  # PyTorch formats only its own class as a number

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_ordinary(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(_as_ordinary(self), memo)


def _view_method(name: str) -> Callable[..., Any]:
    @never_compiled
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(super(_Tracked, self), name)(*args, **kwargs)
        _mark_views(result, self)
        return result

    method.__name__ = name
    return method


def _raw_access_method(name: str) -> Callable[..., Any]:
    @never_compiled
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        _note_raw_access(self)
        return getattr(super(_Tracked, self), name)(*args, **kwargs)

    method.__name__ = name
    return method


def _mark_views(result: Any, source: torch.Tensor) -> None:
    """Marks the tensors in an operator's `result` that are views of `source`."""
    origin = _origin_of(source)
    if origin is None:
        return
    role = Role.DATA if origin[2] is Role.DATA else Role.VIEW
    for tensor in result if isinstance(result, tuple | list) else (result,):
        is_new = isinstance(tensor, torch.Tensor) and tensor is not source
        if is_new and tensor_private.shares_storage(tensor, source):
            _mark(tensor, origin, role)


for _name in _VIEW_METHODS:
    setattr(_Tracked, _name, _view_method(_name))
for _name in _RAW_ACCESS_METHODS:
    setattr(_Tracked, _name, _raw_access_method(_name))


class UnshardedView(_Tracked):
    """A view of an unsharded parameter, or what its `data` or `detach()` gives."""

    _plain_class = torch.Tensor
    __torch_function__ = operator_private.disabled_torch_function

    @property
    def _is_param(self) -> bool:
        """What `isinstance(view, nn.Parameter)` reads."""
        if torch.compiler.is_dynamo_compiling():
            return False
        return tensor_private.is_marked_as_parameter(self) or operator_private.in_dispatch()

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        tensor_private.mark_as_parameter(self)


class UnshardedData(UnshardedView):
    """What `data` gives. Programs take it in order to write, so all of its views are followed."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(kind is torch.Tensor or issubclass(kind, _Tracked) for kind in types):
            return NotImplemented  # which gives the other subclass its turn
        with tensor_private.no_subclass_functions():
            result = func(*args, **(kwargs or {}))
            if not torch.compiler.is_dynamo_compiling() and args and isinstance(args[0], cls):
                _mark_views(result, args[0])
        return result


class _TrackedParameter(_Tracked):
    """Adds the overrides that send changes of autograd's settings to the shard."""

    @never_compiled
    def __setattr__(self, name: str, value: Any) -> None:
        # A property would do, but Dynamo could then not read `requires_grad`.
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    @never_compiled
    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        if not _send_requires_grad(self, requires_grad):
            tensor_private.set_requires_grad(self, requires_grad)
        return self

    @never_compiled
    def detach_(self) -> torch.Tensor:
        return self if _send_requires_grad(self, False) else super().detach_()

    @property
    def grad(self) -> torch.Tensor | None:
        if torch.compiler.is_dynamo_compiling():
            return None  # as for any tensor that is not a leaf
        shard = _owner_of_gradient(self)
        return tensor_private.get_grad(self) if shard is None else shard.grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        shard = _owner_of_gradient(self)
        if shard is None:
            tensor_private.set_grad(self, value)
        else:
            shard.grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @never_compiled
    def register_hook(self, hook: Any) -> Any:
        shard = None if autograd_private.in_backward() else _owner_of_gradient(self)
        owner: Any = super() if shard is None else shard
        return owner.register_hook(hook)

    @never_compiled
    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        shard = None if autograd_private.in_backward() else _owner_of_gradient(self)
        owner: Any = super() if shard is None else shard
        return owner.register_post_accumulate_grad_hook(hook)


class UnshardedParameter(_TrackedParameter, nn.Parameter):
    """What an `nn.Parameter` of a sharded module is while its unit is unsharded."""

    _plain_class = nn.Parameter


@cache
def unsharded_class(kind: Any) -> type[torch.Tensor]:
    """The class for the unsharded form of a parameter whose class was `kind`."""
    if kind is nn.Parameter or issubclass(kind, _Tracked):
        return UnshardedParameter
    # It keeps the name, by which libraries recognise quantised weights.
    members = {"_plain_class": kind, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (_TrackedParameter, kind), members)  # type: ignore[no-any-return]


def is_tracked(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _Tracked)


def _origin_of(tensor: torch.Tensor) -> TrackingTag | None:
    if torch.compiler.is_dynamo_compiling():
        return None
    origin = tensor.__dict__.get(ORIGIN)
    return origin if type(origin) is TrackingTag else None


def _parameter_origin(tensor: torch.Tensor) -> TrackingTag | None:
    origin = _origin_of(tensor)
    return origin if origin is not None and origin[2] is Role.PARAMETER else None


def _mark(tensor: torch.Tensor, origin: TrackingTag, role: Role) -> None:
    if type(tensor) is torch.Tensor:
        tensor.__class__ = UnshardedData if role is Role.DATA else UnshardedView
    if isinstance(tensor, _Tracked):
        tensor.__dict__[ORIGIN] = TrackingTag((origin[0], origin[1], role))


@never_compiled
def _detached(tensor: _Tracked, role: Role | None) -> torch.Tensor:
    alias, origin = super(_Tracked, tensor).detach(), _origin_of(tensor)
    if origin is not None:
        tracker, index, own_role = origin
        _mark(alias, origin, role or (Role.DATA if own_role is Role.DATA else Role.VIEW))
        tracker.note_alias(index, alias)
    return alias


@never_compiled
def _assign_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if (origin := _parameter_origin(tensor)) is None:
        tensor_private.set_data(tensor, value)
    else:
        origin[0].assign_data(origin[1], tensor, value)


def _note_raw_access(tensor: torch.Tensor) -> None:
    origin = _origin_of(tensor)
    if origin is not None and not autograd_private.in_backward():  # where it is only recomputed
        origin[0].note_raw_access(origin[1])


def _send_requires_grad(tensor: torch.Tensor, value: bool) -> bool:
    """Returns False if the tensor has no shard to send it to."""
    origin = _parameter_origin(tensor)
    return origin is not None and origin[0].set_requires_grad(origin[1], value)


@never_compiled
def _owner_of_gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    origin = _parameter_origin(tensor)
    if origin is None or tensor.retains_grad:
        return None
    return origin[0].owner_of_gradient(origin[1])


def _as_ordinary(tensor: _Tracked) -> torch.Tensor:
    """A leaf with the same memory and attributes, of the class that has no overrides."""
    if is_sharded(tensor):  # under tensor parallelism
        ordinary = super(_Tracked, tensor).detach()
    else:
        ordinary = tensor_private.as_subclass(tensor._plain_class, tensor)
    vars(ordinary).update(vars(tensor))
    vars(ordinary).pop(ORIGIN, None)
    tensor_private.set_requires_grad(ordinary, tensor.requires_grad)
    return ordinary
