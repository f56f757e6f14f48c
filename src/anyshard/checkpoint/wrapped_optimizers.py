"""Objects whose state holds that of an optimizer within them, which goes by position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from anyshard.formats.stored import StoredTensor
from anyshard.formats.tree import TensorSlot
from anyshard.move.dtypes import named_dtype

_DEPTH = 3  # of attributes and containers, at which an optimizer is still found


def state_to_fill(live: Any, saved: Any, tensors: Mapping[str, StoredTensor]) -> Any:
    """`live.state_dict()`, with a tensor for each that its optimizers have saved for a parameter.

    An optimizer that has not stepped has no state to say how those are to be sharded.
    """
    parts: list[tuple[Optimizer, Any]] = []
    with ExitStack() as stack:
        for optimizer in {id(each): each for each in _optimizers(live, _DEPTH)}.values():
            hook = optimizer.register_state_dict_post_hook(
                lambda o, s: parts.append((o, s["state"]))
            )
            stack.callback(hook.remove)
        state = live.state_dict()
    for optimizer, part in parts:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        found = _counterpart(state, saved, part)
        for number, parameter in enumerate(parameters) if isinstance(found, dict) else ():
            if isinstance(fields := found.get(number, found.get(str(number))), dict):
                part[number] = {
                    name: _like(parameter, tensors[slot.key], part.get(number, {}).get(name))
                    for name, slot in fields.items()
                    if isinstance(slot, TensorSlot) and name != "step"
                    if tensors[slot.key].shape == parameter.shape
                }
    return state


def _like(parameter: torch.Tensor, stored: StoredTensor, present: Any) -> torch.Tensor:
    dtype = named_dtype(stored.dtype)
    if torch.is_tensor(present) and (present.shape, present.dtype) == (parameter.shape, dtype):
        return present
    return torch.empty_like(parameter.detach(), dtype=dtype)


def _optimizers(value: Any, depth: int) -> Iterator[Optimizer]:
    if isinstance(value, Optimizer) and "param_groups" in vars(value):  # not just a wrapper
        yield value
    elif depth and not isinstance(value, torch.Tensor | type):
        below = (
            value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
        )
        for child in list(below.values() if isinstance(below, Mapping) else below)[:1000]:
            yield from _optimizers(child, depth - 1)


def _counterpart(live: Any, saved: Any, part: Any) -> Any:
    """What lies in `saved` where `part` lies in `live`."""
    if live is part:
        return saved
    if isinstance(live, Mapping) and isinstance(saved, dict):
        pairs = [(child, saved.get(key, saved.get(str(key)))) for key, child in live.items()]
    elif isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        pairs = list(zip(live, saved, strict=False))
    else:
        return None
    found = (_counterpart(*pair, part) for pair in pairs)
    return next((each for each in found if each is not None), None)
