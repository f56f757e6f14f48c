"""`HeldBackGradient`: a shard's `.grad` while some of its gradient has yet to be reduced.

With `set_requires_gradient_sync(False)`, each rank adds up unsharded gradients of its own. If
`.grad` did not show that, `optimizer.zero_grad()` would pass over them, and a step would go without
them. So a stand-in takes its place. Replacing or zeroing the stand-in drops them, adding to it
works, and reading it is an error.
"""

from __future__ import annotations

import enum
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from anyshard.errors import InvalidValueError
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.runtime import tensor_private
from anyshard.runtime.containers import map_leaves

_aten = torch.ops.aten


class Status(enum.Enum):
    HELD = enum.auto()
    LOST = enum.auto()  # a failed backward has dropped what was held
    DROPPED = enum.auto()  # the program has put something else in `.grad`
    OVER = enum.auto()  # `reduced` is all of the gradient, which has been cleared or reduced


@dataclass
class Holding:
    """What a stand-in and its aliases share."""

    plan: weakref.ref[UnitPlan]  # a parameter's gradient must not keep the parameter alive
    index: int
    description: str
    reduced: torch.Tensor | None  # the part of the gradient that is sharded already
    status: Status = Status.HELD
    units: int = 1  # that hold some of it back: several, if the parameter is tied between them
    is_delivered: bool = False  # within a backward, for the hooks, so the unit has yet to forget it

    def error(self) -> InvalidValueError:
        if self.status is Status.LOST:
            return InvalidValueError(
                f"the gradient of {self.description} from earlier micro-batches was lost in a "
                "backward that failed. Call zero_grad(), and run them again"
            )
        if self.status is Status.DROPPED:
            return InvalidValueError(
                f"the held-back gradient of {self.description} was dropped when its .grad was "
                "cleared, and can't be put back. Reduce it first, with finalize_backward()"
            )
        return InvalidValueError(
            f"the gradient of {self.description} is held back on each rank, and can't be used yet. "
            "Call set_requires_gradient_sync(True) before the step's last backward"
        )

    def is_for(self, parameter: torch.Tensor) -> bool:
        """Whether some unit still holds back a gradient of this very parameter."""
        plan, is_open = self.plan(), self.status in (Status.HELD, Status.LOST)
        return is_open and plan is not None and plan.parameters[self.index] is parameter

    def zero(self) -> None:
        if self.reduced is not None:
            self.reduced.zero_()
        elif (plan := self.plan()) is not None:
            self.reduced = torch.zeros_like(plan.parameters[self.index], requires_grad=False)
        self.status = Status.OVER

    def add(self, term: torch.Tensor, alpha: Any) -> None:
        if self.status is Status.DROPPED:
            raise self.error()
        self.reduced = (
            term * alpha if self.reduced is None else self.reduced.add_(term, alpha=alpha)
        )

    def value(self) -> torch.Tensor:
        if self.status is not Status.OVER or self.reduced is None:
            raise self.error()
        return self.reduced


class HeldBackGradient(torch.Tensor):
    """A tensor with a gradient's shape and no memory. See the module's docstring."""

    holding: Holding

    def __new__(cls, like: torch.Tensor, holding: Holding) -> HeldBackGradient:
        with torch.inference_mode(False):
            self: HeldBackGradient = tensor_private.make_wrapper(
                cls, like.shape, dtype=like.dtype, device=like.device
            )
        self.holding = holding
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the held-back gradient of {self.holding.description}>"

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not (isinstance(value, HeldBackGradient) and value.holding is self.holding):
            self.holding.reduced, self.holding.status = _values(value), Status.OVER

    def __getattr__(self, name: str) -> Any:
        if name in ("to_local", "full_tensor", "redistribute", "placements", "device_mesh"):
            return getattr(self.holding.value(), name)
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An operator on a list would go to whichever subclass comes first in it.
        name = getattr(func, "__name__", "")
        if name == "_foreach_zero_":
            return [gradient.zero_() for gradient in args[0]]
        if name.startswith(("_foreach_", "_fused_", "_amp_")):
            return func(*_values(args), **(kwargs or {}))
        with tensor_private.no_subclass_functions():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls):
            if func in (_aten.detach.default, _aten.alias.default):
                return cls(first, first.holding)
            if func is _aten.zero_.default or (func is _aten.fill_.Scalar and args[1] == 0):
                first.holding.zero()
                return first
            if func is _aten.add_.Tensor and isinstance(args[1], torch.Tensor):
                first.holding.add(_values(args[1]), kwargs.get("alpha", 1))
                return first
        return func(*_values(args), **_values(kwargs))


def _values(arguments: Any) -> Any:
    return map_leaves(lambda each: each.holding.value(), arguments, HeldBackGradient)


def end_holding(parameter: torch.Tensor) -> None:
    """Takes the stand-in away, if there is one, once all that it stood for has been reduced."""
    if type(grad := parameter.grad) is HeldBackGradient and grad.holding.status is Status.HELD:
        grad.holding.status, grad.holding.is_delivered = Status.OVER, True
        parameter.grad = grad.holding.reduced


def reduced_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """The parameter's `.grad`, without what is held back."""
    grad = parameter.grad
    return grad.holding.reduced if type(grad) is HeldBackGradient else grad
