"""Puts the operators on a unit's DTensor parameters through `outside_use`.

PyTorch runs DTensor's operators from C++, and tells Python only which operator is next. So each
place in the program that calls one is watched at first. It is left to the fast path from then on if
it is in an optimizer's step, or if its operands are DTensors that come from no parameter.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from anyshard.runtime import dtensor_patches, dtensor_private, torch_private
from anyshard.tensor import outside_use
from anyshard.tensor.base import OWNER, Args, Kwargs, tensors_in, with_mark_of
from anyshard.tensor.dtensor import is_dtensor, their_placements

_Place = tuple[int, int, int]  # an operator, and the code and instruction that call it

# Modules that call operators for any caller, as for `1 - x` and `x.data`. They stay watched.
_GO_BETWEENS = ("torch._tensor", "anyshard.fsdp.intercepts")

_is_watched: dict[_Place, bool] = {}
_codes: dict[int, Any] = {}  # kept alive, so that no others get their ids


def start() -> None:
    """Watches every place anew, as it may now meet a parameter."""
    _is_watched.clear()
    _codes.clear()
    _install()


@functools.cache
def _install() -> None:
    dtensor_patches.watch_dtensors(_with_our_rule, _following)


def _with_our_rule(find: Callable[[Any, type], Any]) -> Callable[[Any, type], Any]:
    from torch.distributed.tensor import DTensor

    own_code, depth = _run.__code__, dtensor_private.RULE_LOOKUP_DEPTH

    def wrapper(rules: Any, cls: type) -> Any:
        if (rule := find(rules, cls)) is not None or cls is not DTensor:
            return rule
        try:
            frame = sys._getframe(depth)
        except ValueError:  # autograd's thread
            return None
        place = id(rules), id(code := frame.f_code), frame.f_lasti
        if not _is_watched.get(place, True) or code is own_code or torch.compiler.is_compiling():
            return None
        if sys._getframe(1).f_locals.get("self") is rules:  # a rule is being registered
            return None
        _codes[id(code)] = code
        return functools.partial(_rule, place, frame.f_globals.get("__name__") in _GO_BETWEENS)

    return torch_private.never_compiled(wrapper)


@torch_private.never_compiled
def _rule(
    place: _Place, is_shared: bool, cls: type, func: Any, types: Any, args: Args, kwargs: Kwargs
) -> Any:
    if place not in _is_watched and not is_shared:
        tensors = tensors_in(args, kwargs)
        is_use = any(hasattr(tensor, OWNER) or type(tensor) is not cls for tensor in tensors)
        _is_watched[place] = is_use and not outside_use.is_updating()
    return outside_use.guarded(_run, func, args, kwargs)


def _run(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return dtensor_private.frameless(func)(*args, **kwargs)


def _following(method: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """For `redistribute`, `full_tensor` and `to_local`, whose results no operator makes."""
    is_gather = method.__name__ == "full_tensor"

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if (args or kwargs) and not torch.compiler.is_compiling():
            args = tuple(map(their_placements, args))
            kwargs = {name: their_placements(value) for name, value in kwargs.items()}
        result = method(self, *args, **kwargs)
        if torch.compiler.is_compiling() or not hasattr(self, OWNER):
            return result
        if is_dtensor(result):
            return with_mark_of(self, result)
        if kwargs.get("grad_placements") is None and (is_gather or outside_use.is_whole(self)):
            outside_use.check_gradient_of_copy(result, self)
        return result

    return wrapper
