"""`clip_grad_norm_`, for every kind of tensor and across pipeline stages."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.comm.call import Ranks
from anyshard.comm.world import as_group, current_job
from anyshard.errors import AnyshardError, InvalidValueError
from anyshard.runtime import devices
from anyshard.tensor.base import whole_value
from anyshard.tensor.dtensor import is_dtensor, unwrap
from anyshard.tensor.operators import clipping, collectives
from anyshard.tensor.operators.reductions import Norm
from anyshard.tensor.sharded import ShardedTensor


class NonFiniteError(AnyshardError, RuntimeError):
    """The gradients' norm is infinite or NaN. None was changed."""


class _LocalGradient(NamedTuple):
    """A local tensor, which passes for a parameter's gradient."""

    grad: torch.Tensor


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pp_mesh: Any = None,
) -> torch.Tensor:
    """Scales gradients so that the whole model's norm is at most `max_norm`. Collective.

    It returns the norm before that, as a plain tensor that is the same on every rank. Gradients may
    be ShardedTensors or DTensors on any meshes, or plain tensors that a stage's ranks all have.

    Args:
        norm_type, error_if_nonfinite, foreach: as for `torch.nn.utils.clip_grad_norm_`.
        pp_mesh: a mesh with one axis, or a process group, that has one rank of each pipeline
            stage. Each stage passes its own parameters, and calls even if it has no gradients.
            The norm is then a float32.
    """
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    gradients = [p.grad for p in listed if p.grad is not None]
    order, stages = float(norm_type), None if pp_mesh is None else _ranks_of(pp_mesh)
    with torch.no_grad():
        ours = [_as_ours(x) for x in gradients]
        if stages is None:
            total = _norm(ours, order, foreach) if ours else torch.tensor(0.0)
        else:
            total = _over_stages(ours, order, foreach, stages, _device(listed, pp_mesh))
        if error_if_nonfinite and not total.isfinite():
            raise NonFiniteError(
                f"the gradients' norm of order {order} is {total.item()}, so they can't be "
                "clipped. With error_if_nonfinite=False they would be scaled by it regardless"
            )
        parts: list[Any] = [
            _LocalGradient(part)
            for x in ours
            for part in (x._shards.parts if isinstance(x, ShardedTensor) else [x])
        ]
        nn.utils.clip_grads_with_norm_(parts, max_norm, total, foreach)
    torch.autograd.graph.increment_version(gradients)
    return total


def _ranks_of(pp_mesh: Any) -> Ranks:
    if getattr(pp_mesh, "ndim", 1) != 1:
        raise InvalidValueError(f"pp_mesh must have one axis, that of the stages: got {pp_mesh}")
    return as_group(pp_mesh).ranks


def _device(parameters: Sequence[torch.Tensor], pp_mesh: Any) -> torch.device:
    if parameters:
        return parameters[0].device
    return devices.current_device(getattr(pp_mesh, "device_type", devices.default_device_type()))


def _as_ours(x: torch.Tensor) -> torch.Tensor:
    return ShardedTensor(x.shape, *unwrap(x)) if is_dtensor(x) else x


def _norm(gradients: Sequence[torch.Tensor], order: float, foreach: bool | None) -> torch.Tensor:
    reduced = [
        x.redistribute(x.sharding.reduced())
        if isinstance(x, ShardedTensor) and x.sharding.is_partial
        else x
        for x in gradients
    ]
    if order > 0 and clipping.have_one_sum_per_mesh(reduced):
        return clipping.total_norm(reduced, order)
    return whole_value(nn.utils.get_total_norm(reduced, order, False, foreach), "clip_grad_norm_")


def _over_stages(
    gradients: Sequence[torch.Tensor],
    order: float,
    foreach: bool | None,
    stages: Ranks,
    device: torch.device,
) -> torch.Tensor:
    rank, norm = current_job().rank, Norm(order)
    own = [x for x in gradients if not isinstance(x, ShardedTensor) or rank in x.sharding.mesh]
    for mesh in {x.sharding.mesh for x in own if isinstance(x, ShardedTensor)}:
        if any(other != rank and other in mesh for other in stages):
            raise InvalidValueError(
                f"a gradient is spread over {mesh.describe_ranks()}, which has several ranks of "
                f"pp_mesh, {list(stages)}. Pass the axis along which the stages differ"
            )
    if own:
        term = norm.power(_norm(own, order, foreach))
    else:
        nothing = math.inf if norm.op == "min" else 0
        term = torch.full((), nothing, dtype=torch.float64, device=device)
    return norm.root(collectives.all_reduce(term, stages, norm.op)).float()
