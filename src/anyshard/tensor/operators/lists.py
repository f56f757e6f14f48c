"""The foreach and fused operators, with which optimizers update many tensors in one call."""

from __future__ import annotations

from itertools import compress
from typing import Any

import torch

from anyshard.errors import UnsupportedError
from anyshard.runtime import (
    operator_private,
)
from anyshard.tensor.base import (
    Args,
    Handler,
    Kwargs,
    ShapeError,
    handles,
    handles_family,
    is_whole,
    name_of,
    unsupported,
    whole_value,
)
from anyshard.tensor.operators import align, collectives
from anyshard.tensor.sharded import ShardedTensor

_NOT_ELEMENTWISE = ("_foreach_mm", "_foreach_powsum")
_SINGULAR = {"maximum": "clamp_min", "minimum": "clamp_max"}  # these take numbers too


@handles_family
def _foreach_family(func: Any, name: str) -> Handler | None:
    return _foreach if name.startswith("_foreach_") and name not in _NOT_ELEMENTWISE else None


def _foreach(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs the operator once on the local parts, if the lists' tensors are sharded alike."""
    leads: list[Any] = args[0] if isinstance(args[0], list) else []
    alignments = _alignments(leads)
    if not any(alignments) or "out" in kwargs:
        return _one_by_one(func, args, kwargs)
    if not all(alignments):
        return _apart(func, args, kwargs, list(map(bool, alignments)))
    local = []
    for arg in args:
        if isinstance(arg, list):
            if arg is leads or _alignments(arg) == alignments:
                arg = [x._shards[0][0] for x in arg]
            elif not all(map(align.is_scalar, arg)):
                return _one_by_one(func, args, kwargs)
        elif isinstance(arg, ShardedTensor):
            meshes = {x._sharding.mesh.digest: x for x in leads}
            if arg.ndim or not all(_is_known(arg, x) for x in meshes.values()):
                return _one_by_one(func, args, kwargs)
            arg = align.scalar(arg)
        local.append(arg)
    if (results := func(*local, **kwargs)) is None:
        return None
    return list(map(ShardedTensor._with_part, leads, results))


def _apart(func: Any, args: Args, kwargs: Kwargs, is_usual: list[bool]) -> Any:
    """Runs the sharded tensors of the lists in one call, and plain or 0-dim ones one by one."""
    lists = [arg for arg in args if isinstance(arg, list)]
    has_vector = any(isinstance(arg, torch.Tensor) and arg.ndim for arg in args)
    if has_vector or any(len(listed) != len(is_usual) for listed in lists):
        return _one_by_one(func, args, kwargs)

    def rows(kept: list[bool]) -> Args:
        return tuple(list(compress(arg, kept)) if isinstance(arg, list) else arg for arg in args)

    usual = _foreach(func, rows(is_usual), kwargs)
    others = _one_by_one(func, rows([not flag for flag in is_usual]), kwargs)
    return usual and [(usual if flag else others).pop(0) for flag in is_usual]


def _alignments(values: list[Any]) -> list[Any]:
    return [x._alignment if type(x) is ShardedTensor else None for x in values]


def _is_known(scalar: ShardedTensor, x: ShardedTensor) -> bool:
    """Whether every rank of the mesh of `x` has the value of `scalar`."""
    return is_whole(scalar) and align.serves(scalar, x._sharding, x.shape)


@handles("_foreach_max")
def _one_by_one(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = name_of(func).removeprefix("_foreach_")
    base, is_in_place = name.removesuffix("_"), name.endswith("_")
    method = getattr(torch.Tensor, _SINGULAR.get(base, base) + ("_" if is_in_place else ""))
    if len(counts := {len(arg) for arg in args if isinstance(arg, list)}) > 1:
        raise ShapeError(f"{func} needs lists of one length, not {sorted(counts)}")
    if "out" in kwargs:
        raise unsupported(func)
    results = []
    for i in range(counts.pop()):
        row, options = [arg[i] if isinstance(arg, list) else arg for arg in args], dict(kwargs)
        if base in ("addcmul", "addcdiv") and len(row) == 4:
            value = row.pop()
            options["value"] = value[i].item() if isinstance(value, torch.Tensor) else value
        is_reversed = not isinstance(row[0], torch.Tensor)  # a number to the power of a tensor
        results.append(torch.pow(*row) if is_reversed else method(*row, **options))
    return None if is_in_place else results


@handles("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
def _fused(func: Any, args: Args, kwargs: Kwargs) -> None:
    """Runs a fused optimizer on contiguous parts, since its kernel ignores strides."""
    names = list(operator_private.named_arguments(func, args, kwargs))
    columns: list[list[torch.Tensor]] = [[] for _ in args]
    copies = []
    for i, lead in enumerate(args[0]):
        for name, listed, column in zip(names, args, columns, strict=False):
            if not listed:
                continue
            if name == "state_steps":
                column += [whole_value(listed[i], func)] * len(_filled(lead))
                continue
            if not _is_same(lead, listed[i]):
                raise UnsupportedError(
                    f"{func} needs a parameter's gradient and state to be sharded like it, with "
                    f"no Partial: got {_described(lead)} and {_described(listed[i])}. "
                    "Use reshard(), or distribute_tensor() for a plain tensor"
                )
            for part in _filled(listed[i]):
                column.append(part.contiguous())
                if column[-1] is not part:
                    copies.append((part, column[-1]))
    if columns[0]:
        options = {k: whole_value(v, func) if torch.is_tensor(v) else v for k, v in kwargs.items()}
        func(*columns, **options)
    for part, dense in copies:
        part.copy_(dense)


def _filled(x: torch.Tensor) -> list[torch.Tensor]:
    parts = x._shards.parts if isinstance(x, ShardedTensor) else [x]
    return [part for part in parts if part.numel()]


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if isinstance(a, ShardedTensor) and isinstance(b, ShardedTensor):
        return (a._sharding, a.shape) == (b._sharding, b.shape) and not a._sharding.is_partial
    return not isinstance(a, ShardedTensor) and not isinstance(b, ShardedTensor)


def _described(x: torch.Tensor) -> str:
    return str(x) if isinstance(x, ShardedTensor) else f"a plain tensor of shape {tuple(x.shape)}"


@handles("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(func: Any, args: Args, kwargs: Kwargs) -> None:
    """GradScaler's unscale.

    Collective, so that all ranks skip a step if any gradient is not finite.
    """
    gradients, found, inverse = args
    if parts := [part for gradient in gradients for part in _filled(gradient)]:
        func(parts, found, inverse)
    sharded = [x for x in gradients if isinstance(x, ShardedTensor)]
    for ranks in collectives.relay_groups(list(dict.fromkeys(x._sharding.mesh for x in sharded))):
        found.copy_(collectives.all_reduce(found, ranks, "max"))
