"""The handlers that are chosen by an operator's name, for all of its overloads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.runtime import torch_private
from anyshard.tensor.sharded import Handler

Args = tuple[Any, ...]
Options = dict[str, Any]

HANDLERS: dict[str, Handler] = {}


class ShapeError(InvalidValueError, RuntimeError, IndexError):
    """Shapes or indices don't fit. For plain tensors PyTorch raises one of the last two bases."""


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def name_of(func: Any) -> str:
    return torch_private.operator_name(func).removeprefix("aten::")


def unsupported(what: object, on: object = "a ShardedTensor") -> UnsupportedError:
    return UnsupportedError(
        f"{what} is not supported on {on}. Use to_dtensor() for PyTorch's distributed operators, "
        "full_tensor() for the whole tensor, or to_local() for this rank's part"
    )
