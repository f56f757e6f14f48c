"""The tables that say which handler runs a PyTorch operator on a `ShardedTensor`.

The modules in `operators` fill them. A handler is called below autograd, with the operator and its
arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.runtime import torch_private

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Any, Args, Kwargs], Any]
Family = Callable[[Any, str], Handler | None]

_by_name: dict[str, Handler] = {}
_families: list[Family] = []


class ShapeError(InvalidValueError, RuntimeError, IndexError):
    """Shapes, indices or dtypes don't fit. For plain tensors PyTorch raises one of these bases."""


def handles(*names: str) -> Callable[[Handler], Handler]:
    """Registers a handler for every overload of the operators with these names."""

    def register(handler: Handler) -> Handler:
        _by_name.update(dict.fromkeys(names, handler))
        return handler

    return register


def handles_family(family: Family) -> Family:
    """Registers `family(func, name)`, which gives a handler for the operators that it knows."""
    _families.append(family)
    return family


def handler_of(func: Any) -> Handler:
    name = name_of(func)
    if name in _by_name:
        return _by_name[name]
    return next(filter(None, (family(func, name) for family in _families)), _decomposed)


def _decomposed(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs an operator as simpler ones. Autograd does that for us, except in inference mode."""
    if (result := func.decompose(*args, **kwargs)) is NotImplemented:
        raise unsupported(func)
    return result


def name_of(func: Any) -> str:
    return torch_private.operator_name(func).removeprefix("aten::")


def unsupported(what: object, on: object = "a ShardedTensor") -> UnsupportedError:
    return UnsupportedError(
        f"{what} is not supported on {on}. Use to_dtensor() for PyTorch's distributed operators, "
        "full_tensor() for the whole tensor, or to_local() for this rank's part"
    )
