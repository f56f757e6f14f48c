"""`Muon` for sharded parameters: each matrix is orthogonalised whole, by one rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash
from torch.optim.optimizer import ParamsT

from anyshard.comm.call import Call, Ranks
from anyshard.comm.world import current_job
from anyshard.errors import InvalidValueError
from anyshard.move.program import agreed_device
from anyshard.move.shards import Shards
from anyshard.optim.exchange import DTYPE, Exchange
from anyshard.optim.matrices import split_of
from anyshard.optim.owners import MatrixLayout
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.runtime import devices
from anyshard.runtime.compile_private import uncompiled
from anyshard.tensor.base import fit
from anyshard.tensor.local import as_local, layout_key

# By `adjust_lr_fn`: the factor on the learning rate for a matrix of this many rows and columns.
_LR_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_LR_FACTORS[None] = _LR_FACTORS["original"]
_MOST_EXCHANGES = 8  # that are kept; there is one for each set of parameters that have gradients


class _Matrix(NamedTuple):
    """This rank's local tensors of one matrix."""

    position: int  # of its parameter in the optimizer
    layout: MatrixLayout
    settings: dict[str, Any]  # its parameter group
    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    momenta: list[torch.Tensor]


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, with the same arguments, state and results, for sharded parameters.

    Each matrix goes to one rank that has a share of it, which orthogonalises it and sends the
    shares back. A parameter with three dims is a stack of matrices, such as a layer's experts.
    Parameters may be ShardedTensors, DTensors or plain. `step` is collective among their ranks.

    Args:
        max_buffer_bytes: bounds the matrices and staging memory that a rank holds at a time. One
            matrix is always allowed, with what the iteration needs beside it.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> None:
        self.max_buffer_bytes = check_cap(max_buffer_bytes)
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_buffer_bytes": self.max_buffer_bytes}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(self.param_groups[-1])
        except InvalidValueError:
            self.param_groups.pop()
            raise

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient, and returns the closure's loss, if any."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        job = current_job()
        with torch.no_grad():
            by_ranks = self._matrices_by_ranks(job.rank)
            for ranks in sorted(by_ranks, key=lambda ranks: (len(ranks), ranks)):
                if len(ranks) == 1:
                    _update_alone(by_ranks[ranks])
                else:
                    job.group(ranks).run("Muon", partial(self._update_together, by_ranks[ranks]))
        parameters = (p for group in self.param_groups for p in group["params"])
        torch.autograd.graph.increment_version([p for p in parameters if p.grad is not None])
        return loss

    def _matrices_by_ranks(self, rank: int) -> dict[Ranks, list[_Matrix]]:
        """The matrices that have a gradient. A set of ranks is listed even if it has none."""
        found: dict[Ranks, list[_Matrix]] = {}
        members = ((p, group) for group in self.param_groups for p in group["params"])
        for position, (parameter, group) in enumerate(members):
            what = f"parameter {position} of Muon"
            shape, _, sharding, weights = as_local(parameter, what)
            if not parameter.numel() or (sharding is not None and rank not in sharding.mesh):
                continue
            split = split_of(tuple(shape), sharding, rank)
            matrices = found.setdefault(tuple(sorted(split.layout.sharding.mesh.ranks)), [])
            if parameter.grad is None:
                continue
            gradient, state = _sharded_as(parameter, parameter.grad), self.state[parameter]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(gradient)
            others = (as_local(x, what).shards for x in (gradient, state["momentum_buffer"]))
            for pieces in zip(*map(split.pieces, (weights, *others)), strict=True):
                matrices.append(_Matrix(position, split.layout, group, *pieces))
        return found

    def _update_together(self, matrices: Sequence[_Matrix], call: Call) -> None:
        exchange = self._exchange_for(call, tuple(matrix.layout for matrix in matrices))
        positions = repr([matrix.position for matrix in matrices]).encode()
        terms = {
            "the matrices that have gradients": (
                f"{len(matrices)}, with the digest {xxhash.xxh32_hexdigest(positions)}"
            ),
            "their shapes and shardings": exchange.digest,
            "max_buffer_bytes": str(self.max_buffer_bytes),
        }
        homes = (matrix.weights[0].device for matrix in matrices)
        device = next(filter(devices.is_accelerator, homes), None)
        answers = call.agree(terms, device is not None, bool)
        accelerator = agreed_device(device, [answer.value for answer in answers])

        def orthogonalise(index: int, whole: torch.Tensor) -> None:
            _orthogonalise(whole, matrices[index].settings)

        for turn in exchange.rounds:
            updates = {index: _next_update(matrices[index]) for index in turn.owners}
            exchange.run(call, turn, updates, orthogonalise, accelerator)
            while updates:
                index, update = updates.popitem()
                _apply(matrices[index], update)

    def _exchange_for(self, call: Call, layouts: tuple[MatrixLayout, ...]) -> Exchange:
        known: dict[Any, Exchange] = call.group.cache.setdefault("Muon", {})
        if (key := (layouts, self.max_buffer_bytes)) not in known:
            if len(known) >= _MOST_EXCHANGES:
                del known[next(iter(known))]
            known[key] = Exchange(layouts, call.ranks, self.max_buffer_bytes)
        return known[key]


def _check_group(group: dict[str, Any]) -> None:
    for name in ("lr", "weight_decay", "momentum"):
        if torch.as_tensor(group[name]).numel() != 1 or not group[name] >= 0:
            raise InvalidValueError(
                f"Muon's {name} must be a number that is not negative: {group[name]}"
            )
    if group["adjust_lr_fn"] not in _LR_FACTORS:
        raise InvalidValueError(
            f"adjust_lr_fn must be one of {list(_LR_FACTORS)}, not {group['adjust_lr_fn']!r}"
        )
    if len(group["ns_coefficients"]) != 3 or not 0 <= group["ns_steps"] < 100:
        raise InvalidValueError("Muon takes three ns_coefficients, and fewer than 100 ns_steps")
    names = group.get("param_names") or range(len(group["params"]))
    for key, parameter in zip(names, group["params"], strict=True):
        if parameter.ndim not in (2, 3) or parameter.is_complex():
            raise InvalidValueError(
                f"Muon takes real matrices and stacks of them, but its parameter {key!r} is "
                f"{parameter.dtype} of shape {tuple(parameter.shape)}. Give that one to AdamW"
            )


def _sharded_as(parameter: Any, gradient: Any) -> torch.Tensor:
    """The gradient in its parameter's layout. Under tensor parallelism it may be a partial sum."""
    if layout_key(gradient) != layout_key(parameter):
        gradient = gradient.redistribute(parameter.device_mesh, parameter.placements)
    return gradient  # type: ignore[no-any-return]


def _update_alone(matrices: Sequence[_Matrix]) -> None:
    for matrix in matrices:
        updates = _next_update(matrix)
        if len(updates) == 1 and updates[0].shape == matrix.layout.shape:
            _orthogonalise(updates[0], matrix.settings)
        else:  # it is all here, but flat or in several boxes
            _orthogonalise_boxes(matrix, updates)
        _apply(matrix, updates)


def _orthogonalise_boxes(matrix: _Matrix, updates: list[torch.Tensor]) -> None:
    shape, sharding = matrix.layout
    boxes = list(Shards(updates, fit(sharding, shape)[1]).boxes())
    whole = updates[0].new_empty(shape)
    for box, view in boxes:
        whole[box.slices] = view
    _orthogonalise(whole, matrix.settings)
    for box, view in boxes:
        view.copy_(whole[box.slices])


def _next_update(matrix: _Matrix) -> list[torch.Tensor]:
    """Advances the momentum, and returns this rank's share of what is to be orthogonalised."""
    beta, updates = matrix.settings["momentum"], []
    for gradient, momentum in zip(matrix.gradients, matrix.momenta, strict=True):
        momentum.lerp_(gradient, 1 - beta)
        update = gradient.lerp(momentum, beta) if matrix.settings["nesterov"] else momentum
        updates.append(update.to(DTYPE, copy=True, memory_format=torch.contiguous_format))
    return updates


def _orthogonalise(whole: torch.Tensor, settings: dict[str, Any]) -> None:
    """Brings the singular values of each matrix near 1, in place, by Newton-Schulz iteration."""
    linear, cubic, quintic = settings["ns_coefficients"]
    for matrix in whole.view(-1, *whole.shape[-2:]):
        wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
        x = wide.div_(wide.norm().clamp(min=settings["eps"]))
        for _ in range(settings["ns_steps"]):
            square = x @ x.T
            polynomial = torch.addmm(square, square, square, beta=cubic, alpha=quintic)
            x = torch.addmm(x, polynomial, x, beta=linear)
        wide.copy_(x)


def _apply(matrix: _Matrix, updates: Sequence[torch.Tensor]) -> None:
    settings, lr = matrix.settings, float(matrix.settings["lr"])
    rate = lr * _LR_FACTORS[settings["adjust_lr_fn"]](*matrix.layout.shape[-2:])
    for weight, update in zip(matrix.weights, updates, strict=True):
        weight.mul_(1 - lr * settings["weight_decay"]).add_(update, alpha=-rate)
