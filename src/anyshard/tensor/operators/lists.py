"""The foreach and fused operators, with which optimizers update many tensors in one call."""

from __future__ import annotations

from typing import Any

import torch

from anyshard.move.shards import Shards
from anyshard.tensor import private
from anyshard.tensor.sharded import Handler, ShardedTensor

_NOT_ELEMENTWISE = ("_foreach_mm", "_foreach_max", "_foreach_norm", "_foreach_powsum")


def handler(func: Any, name: str) -> Handler | None:
    return _foreach if name.startswith("_foreach_") and name not in _NOT_ELEMENTWISE else None


def _foreach(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One call on all the parts if the lists match tensor by tensor, else one call a tensor."""
    leads = args[0] if isinstance(args[0], list) else []
    if not leads or not all(map(_is_simple, leads)) or "out" in kwargs:
        return _one_by_one(func, args, kwargs)
    local = [[x._shards.parts[0] for x in leads]]
    for arg in args[1:]:
        if isinstance(arg, list) and arg and isinstance(arg[0], torch.Tensor):
            if len(arg) != len(leads) or not all(map(_is_alike, leads, arg)):
                return _one_by_one(func, args, kwargs)
            arg = [x._shards.parts[0] if type(x) is ShardedTensor else x for x in arg]
        elif isinstance(arg, ShardedTensor):
            return _one_by_one(func, args, kwargs)
        local.append(arg)
    if (results := func(*local, **kwargs)) is None:
        return None
    return [
        ShardedTensor(x.shape, x._sharding, Shards([result], x._shards.holding))
        for x, result in zip(leads, results, strict=True)
    ]


def _is_simple(x: torch.Tensor) -> bool:
    if type(x) is not ShardedTensor:
        return False
    return len(x._shards.parts) == 1 and not x._sharding.is_partial and x.ndim > 0


def _is_alike(lead: ShardedTensor, x: torch.Tensor) -> bool:
    if type(x) is not ShardedTensor:
        return type(x) is torch.Tensor and not x.ndim
    return (x._sharding is lead._sharding or x._sharding == lead._sharding) and (
        x.shape == lead.shape
    )


def _one_by_one(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = private.operator_name(func).removeprefix("aten::_foreach_")
    name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(
        name.rstrip("_"), name.rstrip("_")
    ) + ("_" * name.endswith("_"))
    count = len(next(arg for arg in args if isinstance(arg, list)))
    results = []
    for i in range(count):
        row = [arg[i] if isinstance(arg, list) else arg for arg in args]
        options = dict(kwargs)
        if name.startswith("addc") and len(row) == 4:
            value = row.pop()
            options["value"] = value[i].item() if isinstance(value, torch.Tensor) else value
        results.append(getattr(torch.Tensor, name)(*row, **options))
    return None if name.endswith("_") else results
