"""Finds the optimizers inside a wrapper, whose state dict lists their state by position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from anyshard.checkpoint.loading.optimizer_loader import state_tensor
from anyshard.formats.stored import StoredTensor
from anyshard.formats.tree import TensorSlot
from anyshard.move.dtypes import named_dtype

_DEPTH = 3  # of attributes and containers, at which an optimizer is still found


def state_to_fill(live: Any, saved: Any, tensors: Mapping[str, StoredTensor]) -> Any:
    """`live.state_dict()`, with tensors added for the saved state of the optimizers within it.

    An optimizer that has not stepped has no state of its own to show how the saved tensors should
    be sharded, so they are made like their parameters.
    """
    parts: list[tuple[Optimizer, Any]] = []
    with ExitStack() as stack:
        for optimizer in {id(each): each for each in optimizers_in(live)}.values():
            hook = optimizer.register_state_dict_post_hook(
                lambda o, s: parts.append((o, s["state"]))
            )
            stack.callback(hook.remove)
        state = live.state_dict()
    for optimizer, part in parts:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        found = _counterpart(state, saved, part)
        if not isinstance(found, dict):
            continue
        for number, parameter in enumerate(parameters):
            fields = found.get(number, found.get(str(number)))
            if not isinstance(fields, dict):
                continue
            present, part[number] = part.get(number, {}), {}
            for name, slot in fields.items():
                stored = tensors[slot.key] if isinstance(slot, TensorSlot) else None
                if stored and name != "step" and stored.shape == parameter.shape:
                    dtype = named_dtype(stored.dtype)
                    part[number][name] = state_tensor(
                        parameter, stored.shape, dtype, present.get(name)
                    )
    return state


def optimizers_in(value: Any, depth: int = _DEPTH) -> Iterator[Optimizer]:
    """The optimizers that an object keeps, some perhaps more than once."""
    if isinstance(value, Optimizer) and "param_groups" in vars(value):  # not just a wrapper
        yield value
    elif depth and not isinstance(value, torch.Tensor | type):
        below = (
            value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
        )
        for child in list(below.values() if isinstance(below, Mapping) else below)[:1000]:
            yield from optimizers_in(child, depth - 1)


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
