"""The policies that `fully_shard` takes. PyTorch's classes of the same names will do as well."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from anyshard.comm.device_mesh import DeviceMesh
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.geometry.box import as_int


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes in which a unit works. Its shards, and so the optimizer, keep their own.

    Args:
        param_dtype: of unsharded floating-point parameters, in forward and backward.
        reduce_dtype: in which gradients are accumulated and sent. By default, `param_dtype`.
        output_dtype: to which floating-point outputs are cast.
        cast_forward_inputs: whether floating-point inputs are cast to `param_dtype`.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True

    def __post_init__(self) -> None:
        for name in ("param_dtype", "reduce_dtype", "output_dtype"):
            dtype = getattr(self, name)
            if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
                raise InvalidTypeError(f"{name} must be a floating-point dtype or None: {dtype!r}")


@dataclass(frozen=True)
class OffloadPolicy:
    """No offloading: shards stay on the mesh's device."""


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Shards and their gradients stay on the CPU, and the optimizer runs there.

    Args:
        pin_memory: whether they are page-locked, which makes copies to and from a device faster.
    """

    pin_memory: bool = True


class UnitOptions(NamedTuple):
    """The settings on which a unit's plan depends."""

    mesh: DeviceMesh
    precision: MixedPrecisionPolicy
    offload: CPUOffloadPolicy | None
    device: torch.device  # unless the shards have been moved to another accelerator
    divisor: float | None = None  # of the sum of the ranks' gradients; by default, their number
    reduces_in_shard_dtype: bool = False  # where `reduce_dtype` is None
    all_reduce_hook: Callable[[torch.Tensor], object] | None = None
    reductions_in_flight: int = 1  # on an accelerator


def as_precision(policy: Any) -> MixedPrecisionPolicy:
    names = [field.name for field in dataclasses.fields(MixedPrecisionPolicy)]
    if not all(hasattr(policy, name) for name in names):
        raise InvalidTypeError(f"mp_policy must be a MixedPrecisionPolicy, not {policy!r}")
    return MixedPrecisionPolicy(*(getattr(policy, name) for name in names))


def reduces_in_shard_dtype(policy: Any) -> bool:
    """Whether `reduce_dtype=None` means the shard's dtype, as in PyTorch's policy from 2.15 on."""
    return not isinstance(policy, MixedPrecisionPolicy) and torch.__version__ >= "2.15"


def own_dtype(policy: Any, parameter: torch.Tensor) -> torch.dtype | None:
    """The dtype that this parameter has in a forward, if that is not the policy's `param_dtype`."""
    if hasattr(parameter, "quant_storage"):  # bitsandbytes may pack its bits into floats
        return parameter.dtype
    override = getattr(policy, "param_dtype_override_fn", None)
    dtype: torch.dtype | None = override(parameter) if override else None
    if not (dtype is None or isinstance(dtype, torch.dtype)):
        raise InvalidTypeError(f"param_dtype_override_fn must give a dtype or None, not {dtype!r}")
    return dtype


def as_offload(policy: Any) -> CPUOffloadPolicy | None:
    kinds = {kind.__name__ for kind in type(policy).__mro__}
    if "OffloadPolicy" not in kinds:
        raise InvalidTypeError(
            f"offload_policy must be OffloadPolicy() or CPUOffloadPolicy(), not {policy!r}"
        )
    return CPUOffloadPolicy(policy.pin_memory) if "CPUOffloadPolicy" in kinds else None


def as_reshard_policy(policy: Any, mesh: DeviceMesh) -> bool | int | None:
    if policy is None or isinstance(policy, bool):
        return policy
    count, size = as_int(policy, "reshard_after_forward, unless a bool or None,"), mesh.shape[-1]
    if count < 1 or size % count:
        raise InvalidValueError(
            f"reshard_after_forward={count} must divide {size}, the number of shards"
        )
    return count if 1 < count < size else count > 1
