"""Sums, norms and the like. One that runs over a sharded dim is collective.

Its result is final: it has replicas along the axes that were reduced over, so that reading it
waits for nobody.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.comm.call import Ranks
from anyshard.comm.world import current_job
from anyshard.errors import UnsupportedError
from anyshard.geometry.box import Box
from anyshard.geometry.placements import Flat, Replicate, Shard
from anyshard.geometry.sharding import BoxSharding
from anyshard.move.dtypes import ACCUMULATORS
from anyshard.move.shards import Shards
from anyshard.runtime import (
    operator_private,
)
from anyshard.tensor.base import Args, Kwargs, ShapeError, fit, handles, name_of, unsupported
from anyshard.tensor.operators import align
from anyshard.tensor.operators.collectives import all_reduce, ranks_along
from anyshard.tensor.operators.views import checked_dim, squeezed
from anyshard.tensor.sharded import ShardedTensor

Tensor = torch.Tensor
Dims = tuple[int, ...]

_COMPUTED_AS_OUT = ("sum", "nansum", "mean", "prod")  # these cast their input to the dtype of out=
_COMBINE: dict[str, Any] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


class _ReductionSteps(NamedTuple):
    """A reduction: `term` reduces one box, `op` combines terms, and `finish` runs last."""

    term: Callable[[Tensor], Tensor]
    op: str
    finish: Callable[[Tensor], Tensor] = lambda total: total
    is_linear: bool = False


def _reduce(x: ShardedTensor, dims: Dims, steps: _ReductionSteps) -> ShardedTensor:
    """The reduction, with its dims kept."""
    align.keep_gradient_sharded(x)
    sharding, rank, part = x._sharding, current_job().rank, x._shards.parts[0]
    averaged = _checked_divisor(x, steps.is_linear)
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    # Bad arguments raise here, alike on all ranks.
    probe = steps.term(part.new_ones([min(size, 1) for size in x.shape]))
    is_grid = bool(x.placements) and not any(isinstance(p, Flat) for p in x.placements)
    if is_grid:
        kept = [isinstance(p, Shard) and p.dim % x.ndim not in dims for p in x.placements]
        placements = [p if k else Replicate() for p, k in zip(x.placements, kept, strict=True)]
        result, holding = fit(sharding.with_placements(placements), shape)
        axes = tuple(a for a, p in enumerate(x.placements) if p != placements[a])
    else:
        whole = align.replicated(probe, sharding.mesh, shape)
        result, holding, axes = whole._sharding, whole._shards.holding, _split_axes(x)
    if rank not in sharding.mesh:
        return ShardedTensor(shape, result, Shards([steps.finish(probe).new_empty(0)], holding))

    if is_grid and part.numel():
        total = steps.term(part)
    else:
        total = probe.new_full(holding.shapes[0], _identity(steps.op, probe.dtype))
        for box, view in _counted(x):
            slices = [slice(None) if d in dims else s for d, s in enumerate(box.slices)]
            region = total[tuple(slices)]
            _COMBINE[steps.op](region, steps.term(view), out=region)
    total = all_reduce(total, ranks_along(sharding.mesh, rank, axes), steps.op)
    total = steps.finish(total / averaged if averaged > 1 else total)
    return ShardedTensor(shape, result, Shards([total], holding))


def _checked_divisor(x: ShardedTensor, is_linear: bool) -> int:
    ops = x._sharding.reduce_ops
    if ops and not (is_linear and ops <= {"sum", "avg"} and x.dtype != torch.bool):
        raise UnsupportedError(
            f"this reduction needs whole values, but {x} holds terms that are still to be "
            "reduced. Use redistribute() first, or to_dtensor() or full_tensor()"
        )
    return x._sharding.terms_averaged


def _split_axes(x: ShardedTensor) -> Dims:
    """The mesh axes along which ranks hold different elements or terms."""
    if not x.placements:
        return tuple(range(x._sharding.mesh.ndim))
    return tuple(axis for axis, p in enumerate(x.placements) if not p.is_replicate())


def _counted(x: ShardedTensor) -> list[tuple[Box, Tensor]]:
    """This rank's boxes, except explicit ones that an earlier rank holds too."""
    if not isinstance(sharding := x._sharding, BoxSharding):
        return list(x._shards.boxes())
    rank = current_job().rank
    return [(box, view) for box, view in x._shards.boxes() if sharding.holders[box][0] == rank]


def _counted_parts(x: ShardedTensor) -> Sequence[Tensor]:
    return x._shards.parts if x.placements else [view for _, view in _counted(x)]


def _identity(op: str, dtype: torch.dtype) -> float:
    if op in ("sum", "prod"):
        return op == "prod"
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def reduction(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers `function(name, x, dims, arguments)`, whose results keep their dims."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @handles(*names)
        def handler(func: Any, args: Args, kwargs: Kwargs) -> Any:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            named = operator_private.named_arguments(func, args, kwargs)
            x, listed = args[0], named.get("dim")
            if (
                not isinstance(x, ShardedTensor)
                or len(operator_private.written_arguments(func)) > 1
            ):
                raise unsupported(func)
            listed = [listed] if isinstance(listed, int) else listed or range(x.ndim)
            dims = tuple(checked_dim(dim, x.ndim) for dim in listed)
            if len(set(dims)) < len(dims):
                raise ShapeError(f"{func} names a dim twice: {listed}")
            dims = dims[: x.ndim]
            name, out = name_of(func), named.get("out")
            if out is not None and name in _COMPUTED_AS_OUT:
                named["dtype"] = named["dtype"] or out.dtype
            results = function(name, x, dims, named)
            finals = [
                result if named.get("keepdim") else squeezed(result, dims)
                for result in (results if isinstance(results, tuple) else [results])
            ]
            if out is not None:
                if not torch.can_cast(finals[0].dtype, out.dtype):
                    raise ShapeError(f"{func} gives {finals[0].dtype}, but out is {out.dtype}")
                return out.copy_(finals[0])
            return tuple(finals) if isinstance(results, tuple) else finals[0]

        return function

    return register


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in dims)


@reduction("sum", "nansum", "mean")
def _sum(name: str, x: ShardedTensor, dims: Dims, named: Kwargs) -> ShardedTensor:
    is_exact = not (x.dtype.is_floating_point or x.dtype.is_complex)
    dtype = named.get("dtype") or (torch.int64 if is_exact else x.dtype)
    if name == "mean":
        torch.ones((), dtype=x.dtype, device="cpu").mean(dtype=named.get("dtype"))  # refuses ints
    add, wide, count = (
        torch.nansum if name == "nansum" else torch.sum,
        ACCUMULATORS[dtype],
        _count(x, dims),
    )
    steps = _ReductionSteps(
        lambda t: add(t, dims, keepdim=True, dtype=wide),
        "sum",
        lambda total: (total / count if name == "mean" else total).to(dtype),
        is_linear=name != "nansum" and (is_exact or dtype.is_floating_point or dtype.is_complex),
    )
    return _reduce(x, dims, steps)


@reduction("prod")
def _prod(name: str, x: ShardedTensor, dims: Dims, named: Kwargs) -> ShardedTensor:
    dtype = torch.ones((), dtype=x.dtype, device="cpu").prod(dtype=named.get("dtype")).dtype

    def term(tensor: Tensor) -> Tensor:
        for dim in dims or (0,):
            tensor = tensor.prod(dim, keepdim=True, dtype=ACCUMULATORS[dtype])
        return tensor

    return _reduce(x, dims, _ReductionSteps(term, "prod", lambda total: total.to(dtype)))


def _extreme(x: ShardedTensor, dims: Dims, op: str) -> ShardedTensor:
    pick = torch.amax if op == "max" else torch.amin
    return _reduce(x, dims, _ReductionSteps(lambda t: pick(t, dims, keepdim=True), op))


def _place_of(value: Tensor, x: ShardedTensor, dims: Dims) -> ShardedTensor:
    """The first index along `dims`, flattened, at which `x` has `value`."""
    places, stride = torch.zeros_like(x, dtype=torch.int64), 1
    for dim in reversed(dims):
        steps = torch.arange(x.shape[dim], device=x.device) * stride
        places.add_(steps.view(-1, *[1] * (x.ndim - dim - 1)))
        stride *= x.shape[dim]
    places.masked_fill_((x != value) & (x == x), stride)  # a NaN is both the largest and smallest
    assert isinstance(places, ShardedTensor)
    return _extreme(places, dims, "min")


@reduction("amax", "amin", "max", "min", "argmax", "argmin", "aminmax")
def _extremes(name: str, x: ShardedTensor, dims: Dims, named: Kwargs) -> Any:
    if name == "aminmax":
        return _extreme(x, dims, "min"), _extreme(x, dims, "max")
    value = _extreme(x, dims, name[-3:])
    if name.startswith("arg"):
        return _place_of(value, x, dims)
    return (value, _place_of(value, x, dims)) if len(name) == 3 and "dim" in named else value


@reduction("any", "all", "_is_any_true", "_is_all_true")
def _truth(name: str, x: ShardedTensor, dims: Dims, named: Kwargs) -> ShardedTensor:
    test, op = (torch.any, "max") if "any" in name else (torch.all, "min")
    dtype = torch.uint8 if x.dtype == torch.uint8 else torch.bool
    if named.get("dim") == []:  # for these two alone, that means no dim
        raise unsupported(f"{name} over no dims")
    steps = _ReductionSteps(lambda t: test(t, dims, keepdim=True).bool(), op, lambda t: t.to(dtype))
    return _reduce(x, dims, steps)


@reduction("count_nonzero")
def _count_nonzero(name: str, x: ShardedTensor, dims: Dims, named: Kwargs) -> ShardedTensor:
    return _reduce(x, dims, _ReductionSteps(lambda t: (t != 0).sum(dims, keepdim=True), "sum"))


class Norm(NamedTuple):
    """How the norms of boxes make the whole norm. Powers are in float64, so as not to overflow."""

    order: float

    @property
    def op(self) -> str:
        return {math.inf: "max", -math.inf: "min"}.get(self.order, "sum")

    def power(self, norms: Tensor) -> Tensor:
        return norms.double() ** (self.order if self.order and self.op == "sum" else 1)

    def root(self, total: Tensor) -> Tensor:
        return total ** (1 / self.order if self.order and self.op == "sum" else 1)


@reduction("linalg_vector_norm", "norm")
def _norm(name: str, x: ShardedTensor, dims: Dims, named: Kwargs) -> ShardedTensor:
    order = named.get("ord", named.get("p"))
    norm, dtype = Norm(2 if order is None else order), named.get("dtype") or x.dtype

    def term(tensor: Tensor) -> Tensor:
        wide = ACCUMULATORS[dtype]
        return norm.power(torch.linalg.vector_norm(tensor, norm.order, dims, True, dtype=wide))

    return _reduce(
        x, dims, _ReductionSteps(term, norm.op, lambda t: norm.root(t).to(dtype.to_real()))
    )


@handles("_foreach_norm")
def _foreach_norm(func: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Takes one collective for each set of ranks, however many tensors there are."""
    tensors, order, dtype = operator_private.named_arguments(func, args, kwargs).values()
    rank, results = current_job().rank, {}
    batches: dict[tuple[Ranks, torch.dtype, torch.device], list[int]] = {}
    known: dict[str, Ranks] = {}
    for i, x in enumerate(tensors):
        is_usual = isinstance(x, ShardedTensor) and 0 < order < math.inf
        if is_usual and rank in x._sharding.mesh and not x._sharding.is_partial:
            if (ranks := known.get(digest := x._sharding.digest)) is None:
                ranks = known[digest] = ranks_along(x._sharding.mesh, rank, _split_axes(x))
            batches.setdefault((ranks, dtype or x.dtype, x.device), []).append(i)
        else:
            results[i] = torch.linalg.vector_norm(x, order, dtype=dtype)
    for (ranks, kind, device), members in batches.items():
        views = [_counted_parts(tensors[i]) for i in members]
        total = _powers(views, Norm(order), ACCUMULATORS[kind], device)
        norms = Norm(order).root(all_reduce(total, ranks, "sum")).to(kind.to_real())
        for i, value in zip(members, norms.unbind(), strict=True):
            align.keep_gradient_sharded(tensors[i])
            results[i] = align.replicated(value, tensors[i]._sharding.mesh)
    return [results[i] for i in range(len(tensors))]


def _powers(
    views: Sequence[Sequence[Tensor]], norm: Norm, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """For each list of views, the sum of the powers of their norms."""
    width, zero = max(1, *map(len, views)), torch.zeros((), dtype=dtype.to_real(), device=device)
    flat = [view for listed in views for view in listed]
    norms = iter(operator_private.foreach_norm(flat, norm.order, dtype) if flat else ())
    padded = [next(norms) if i < len(listed) else zero for listed in views for i in range(width)]
    return norm.power(torch.stack(padded)).view(-1, width).sum(1)


@reduction("var", "std", "var_mean", "std_mean")
def _spread(name: str, x: ShardedTensor, dims: Dims, named: Kwargs) -> Any:
    wide: Any = x.to(ACCUMULATORS[x.dtype])
    align.keep_gradient_sharded(x)
    mean = _sum("mean", wide, dims, {})
    squares = _sum("sum", (wide - mean).abs().square(), dims, {})
    correction = named.get("correction")
    spread = squares / max(_count(x, dims) - (1 if correction is None else correction), 0)
    spread = (spread.sqrt() if name.startswith("std") else spread).to(x.dtype.to_real())
    return (spread, mean.to(x.dtype)) if name.endswith("mean") else spread


@reduction("logsumexp")
def _logsumexp(name: str, x: ShardedTensor, dims: Dims, named: Kwargs) -> Any:
    is_exact = not (x.dtype.is_floating_point or x.dtype.is_complex)
    values: Any = x.to(torch.get_default_dtype()) if is_exact else x
    largest_real = _ReductionSteps(lambda t: torch.amax(t.real, dims, keepdim=True), "max")
    peak = _reduce(values, dims, largest_real).nan_to_num(0, 0, 0) if x.numel() else 0
    align.keep_gradient_sharded(x)
    return _sum("sum", (values - peak).exp(), dims, {}).log() + peak


@handles("dot")
def _dot(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    a, b = args
    if kwargs or a.ndim != 1 or a.shape != b.shape:
        raise ShapeError(f"dot takes two 1-D tensors of one length, not {a.shape} and {b.shape}")
    result: Tensor = (a * b).sum(dtype=a.dtype)
    return result


@handles("equal")
def _equal(func: Any, args: Args, kwargs: Kwargs) -> bool:
    return bool(args[0].shape == args[1].shape and (args[0] == args[1]).all())


@handles("allclose")
def _allclose(func: Any, args: Args, kwargs: Kwargs) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())
