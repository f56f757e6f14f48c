"""Private PyTorch names that operators use. `tests/test_operators.py` fails when one changes."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_types


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Lets optimizers and gradient clipping choose their list operators for this exact class."""
    lists: list[Any] = [_optimizer_types, _clipping_types]
    for types in lists:
        types.append(cls)


def operator_name(func: Any) -> str:
    """Such as "aten::add_", whichever overload `func` is."""
    name: str = func._schema.name
    return name


def written_arguments(func: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that `func` writes to."""
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def named_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call by name, with the defaults that dispatch leaves out."""
    declared = func._schema.arguments
    named = {argument.name: argument.default_value for argument in declared}
    return named | dict(zip(named, args, strict=False)) | kwargs


def direct(func: Any) -> Any:
    """`func` without its layer of Python."""
    return func._op
