"""Optimizer state by parameter name. Nothing here steps an optimizer or looks at a gradient.

    kind                            the optimizer's class
    state.<name>.<field>            what it keeps for a parameter, if anything
    param_groups.<i>.<field>        hyperparameters
    param_groups.<i>.params.<name>  the parameter's dtype and shape

A parameter with no name is called by its position: #0, #1 and so on.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.optim import Optimizer

from anyshard.checkpoint import low_bit_moments
from anyshard.checkpoint.objects import NamedTensors
from anyshard.errors import UnsupportedError
from anyshard.move.dtypes import dtype_name

MEMBER_FIELDS = ("params", "param_names")


class OptimizedParameter(NamedTuple):
    """A parameter of an optimizer, with its names in the state that is saved or loaded."""

    tensor: torch.Tensor
    group: int
    position: int
    names: list[tuple[str, str]]  # as `names_of` gives them
    given: str | None  # by the optimizer's own param_names

    @property
    def name(self) -> str:
        return self.names[0][0] if self.names else self.given or f"#{self.position}"


def goes_by_name(value: Any) -> TypeGuard[Optimizer]:
    """Whether it is an optimizer, other than a container of several with a state of its own form.

    Such a one, as torchtitan has, is saved like any object with a `state_dict`.
    """
    if not isinstance(value, Optimizer):
        return False
    return "optimizers" not in vars(value) or "param_groups" in value.state_dict()


def parameters_of(optimizer: Optimizer, names: NamedTensors) -> Iterator[OptimizedParameter]:
    position = 0
    for index, group in enumerate(optimizer.param_groups):
        given = group.get("param_names") or [None] * len(group["params"])
        for tensor, name in zip(group["params"], given, strict=True):
            yield OptimizedParameter(tensor, index, position, names.names_of(tensor), name)
            position += 1


def by_name(optimizer: Optimizer, names: NamedTensors) -> dict[str, Any]:
    """The optimizer's state dict, with names in place of numbers."""
    saved, parameters = optimizer.state_dict(), list(parameters_of(optimizer, names))
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    named = {number: p.name for number, p in zip(numbers, parameters, strict=False)}
    if len(numbers) != len(parameters) or len(set(named.values())) < len(named):
        raise UnsupportedError(
            f"the state of this {type(optimizer).__name__} cannot be told apart by parameter "
            "name; save its state_dict() instead"
        )
    groups = {
        index: {**{k: v for k, v in group.items() if k not in MEMBER_FIELDS}, "params": {}}
        for index, group in enumerate(saved["param_groups"])
    }
    for p in parameters:
        groups[p.group]["params"][p.name] = [dtype_name(p.tensor.dtype), list(p.tensor.shape)]
    state = {named[key]: dict(value) for key, value in saved["state"].items() if key in named}
    if low_bit_moments.has_them(optimizer):
        state = {name: low_bit_moments.dequantised(fields) for name, fields in state.items()}
    result = {**saved, "kind": type(optimizer).__name__, "state": state, "param_groups": groups}
    if shared := {key: value for key, value in saved["state"].items() if key not in named}:
        result["shared_state"] = shared
    return result
