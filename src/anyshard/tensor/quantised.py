"""torchao's NF4 and int8 weights, as parts of a state dict. torchao need not be installed.

A checkpoint has their inner tensors, so that a resume is exact. Whatever else reads a state gets
their values.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from anyshard.errors import UnsupportedError
from anyshard.geometry.placements import Replicate, Shard
from anyshard.move.shards import Shards
from anyshard.runtime import devices, dtensor_private
from anyshard.tensor.base import fit
from anyshard.tensor.local import layout_of
from anyshard.tensor.sharded import ShardedTensor
from anyshard.tensor.subclasses import inner_tensors


class _Format(NamedTuple):
    split: tuple[str, ...]  # the inner tensors that are cut along dim 0 with the weight's rows
    has_rows: bool  # whether those have the weight's rows, or else are flat
    dequantise: str  # the method's name


_FORMATS = {
    "NF4Tensor": _Format(
        ("quantized_data", "quantized_scalers", "quantization_factor"), False, "get_original_weight"
    ),
    "Int8QuantizedTrainingLinearWeight": _Format(("int_data", "scale"), True, "dequantize"),
}


def is_quantised(value: Any) -> bool:
    """Whether `value` is such a weight, or a DTensor of one."""
    return type(dtensor_private.local_or_self(value)).__name__ in _FORMATS


def stored_tensors(weight: torch.Tensor, what: str) -> dict[str, torch.Tensor]:
    """The weight's inner tensors by name, on the same memory. They are sharded if the weight is."""
    shape, _, sharding, shards = layout_of(weight, what)
    local = shards.parts[0]
    tensors, kind = inner_tensors(local), _FORMATS[type(local).__name__]
    if sharding is None:
        return tensors
    if not all(placement in (Shard(0), Replicate()) for placement in sharding.placements):
        raise UnsupportedError(
            f"{what} is quantised by rows, but has {sharding}; shard it on dim 0"
        )
    replicas = sharding.with_placements([Replicate()] * sharding.mesh.ndim)
    for name, part in tensors.items():
        whole, own = tuple(part.shape), replicas
        if name in kind.split:
            rows = shape[0] if kind.has_rows else len(part) * shape[0] // local.shape[0]
            whole, own = (rows, *part.shape[1:]), sharding
        own, holding = fit(own, whole)
        tensors[name] = ShardedTensor(whole, own, Shards([part], holding))
    return tensors


def dequantised(weight: torch.Tensor, what: str) -> torch.Tensor:
    """A copy of the weight's values. It is on the host, as a device may have no room for them."""
    shape, _, sharding, shards = layout_of(weight, what)
    local = shards.parts[0].detach()
    values: torch.Tensor = getattr(local, _FORMATS[type(local).__name__].dequantise)()
    values = values.detach().to(devices.CPU, local.dtype)
    return (
        values
        if sharding is None
        else ShardedTensor(shape, sharding, Shards([values], shards.holding))
    )
