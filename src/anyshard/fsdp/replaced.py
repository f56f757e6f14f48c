"""Makes a parameter unusable once `fully_shard` has had to put another object in its place.

A parameter keeps its identity when it is sharded, if PyTorch can swap its contents. It can't for a
plain parameter and a DTensor, whose objects differ in layout, nor while a view or a weak reference
is alive. A list or an optimizer from before would then hold values that no longer train. So the old
object gets a class whose operators all raise, and say what to do.
"""

from __future__ import annotations

import copy
from functools import cache
from typing import Any, NoReturn

import torch

from anyshard.errors import InvalidValueError
from anyshard.runtime import tensor_private
from anyshard.runtime.autograd_private import GradientCheck
from anyshard.tensor.base import OWNER, tensors_in

_SUCCESSOR = "_anyshard_successor"
# What frameworks ask of a tied parameter whose other module they have yet to shard.
_HARMLESS = frozenset(
    (
        *("shape", "size", "ndim", "dim", "numel", "nelement", "stride", "__len__"),
        *("dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "is_complex"),
        *("device", "is_cpu", "is_cuda", "is_meta", "layout", "is_sparse", "is_contiguous"),
        *("is_leaf", "grad_fn", "data_ptr", "__hash__", "__dir__"),
    )
)


def retire(original: torch.Tensor, shard: torch.Tensor, name: str) -> None:
    """From now on, using `original` raises. `name` is its name within its unit."""
    if original.requires_grad:  # for a graph or a view from before
        original.register_hook(GradientCheck(_refuse, name))
    vars(original)[_SUCCESSOR] = shard, name
    original.__class__ = _replaced_class(type(original))


def successor_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """The shard that has replaced `parameter`, so that a tie holds when a later unit meets it."""
    return vars(parameter)[_SUCCESSOR][0] if isinstance(parameter, _Replaced) else None


class _Replaced:
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        old = next((x for x in tensors_in(args, kwargs) if isinstance(x, _Replaced)), None)
        if old is None:  # it is deeper within an argument
            _refuse("?")
        shard, name = vars(old)[_SUCCESSOR]
        operation = getattr(func, "__name__", "")
        if operation == "__get__":
            operation = getattr(func.__self__, "__name__", "")
            if operation == "requires_grad":
                return shard.requires_grad
            if operation == "grad" and shard.grad is None:  # an optimizer passes over those
                return None
        if operation == "requires_grad_":
            shard.requires_grad_(*args[1:], **kwargs)
            return old
        if operation not in _HARMLESS:
            _refuse(name, shard=shard)
        with tensor_private.no_subclass_functions():
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """In a copy of the model, what held the old object holds the copy's shard."""
        return copy.deepcopy(vars(self)[_SUCCESSOR][0], memo)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<what the parameter {vars(self)[_SUCCESSOR][1]!r} was before fully_shard>"


@cache
def _replaced_class(kind: Any) -> Any:
    return type(kind)(f"Replaced{kind.__name__}", (kind, _Replaced), _OVERRIDES | {"__slots__": ()})


_OVERRIDES = {
    name: vars(_Replaced)[name] for name in ("__torch_function__", "__deepcopy__", "__repr__")
}


def _refuse(name: str, *_: Any, shard: torch.Tensor | None = None) -> NoReturn:
    description = getattr(shard, OWNER, f"the parameter {name!r}")
    raise InvalidValueError(
        f"this is what {description} was before fully_shard, which has replaced it, so it is no "
        "longer part of the model. Take parameters() and build the optimizer after sharding, and "
        "shard every module that shares the parameter"
    )
