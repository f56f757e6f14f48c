"""The moments of torchao's `AdamW8bit` and its kin, which each rank quantises block by block.

Blocks depend on the number of ranks, so a checkpoint has the moments' float32 values. Those pass
through the host's memory, as a device may have no room for them. The names here are torchao's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from anyshard.move.shards import Shards
from anyshard.runtime import devices
from anyshard.tensor.local import layout_of, local_part
from anyshard.tensor.sharded import ShardedTensor
from anyshard.tensor.subclasses import is_wrapper

IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}


def has_them(optimizer: Any) -> bool:
    is_torchaos = any(kind.__module__.startswith("torchao.") for kind in type(optimizer).__mro__)
    return is_torchaos and getattr(optimizer, "block_size", float("inf")) != float("inf")


def dequantised(fields: dict[str, Any]) -> dict[str, Any]:
    """One parameter's state, as it is saved."""
    return {
        field: _like(moment, _values(local_part(moment))) if field in IS_SIGNED else moment
        for field, moment in fields.items()
    }


def blank(parameter: torch.Tensor) -> torch.Tensor:
    """A tensor for a load to fill with one of the parameter's moments."""
    shape = local_part(parameter).shape
    return _like(parameter, torch.empty(shape, dtype=torch.float32, device=devices.CPU))


def _values(part: Any) -> torch.Tensor:
    values: torch.Tensor = part.dequantize() if is_wrapper(part) else part
    return values.to(devices.CPU, torch.float32)


def _like(tensor: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    shape, _, sharding, shards = layout_of(tensor, "an optimizer's state")
    if sharding is None:
        return part
    return ShardedTensor(shape, sharding, Shards([part], shards.holding))


@torch.no_grad()
def quantised(optimizer: Any, parameter: torch.Tensor, field: str, loaded: Any) -> Any:
    """The moment as the optimizer keeps it. With the blocks that it had, it is as it was."""
    moment = optimizer._new_buffer(parameter, IS_SIGNED[field])
    part = local_part(moment)
    values = local_part(loaded).to(part.device)
    if is_wrapper(part):
        blocks = best = values.view(-1, part.block_size)  # type: ignore[attr-defined]
        for trial in _originals(blocks, getattr(part, "qmap", None)):
            part.copy_(trial.view_as(values))
            is_exact = (part.dequantize().view_as(blocks) == blocks).all(1, keepdim=True)
            best = trial.where(is_exact, best)
        values = best.view_as(values)
    part.copy_(values)
    return moment


def _originals(blocks: torch.Tensor, levels: torch.Tensor | None) -> Iterator[torch.Tensor]:
    """The blocks with each peak that they may have had, and which gave them their scales.

    A peak is rounded like any value, and the lowest of the `levels` is above -1.
    """
    guesses = [(blocks.abs().argmax(1, keepdim=True), 1.0)]
    if levels is not None and levels[0] < 0:
        guesses.append((blocks.argmin(1, keepdim=True), -float(levels[0])))
    for places, level in guesses:
        peaks = blocks.gather(1, places) / level
        for each in (peaks.nextafter(peaks * 2), peaks.nextafter(peaks * 0), peaks):
            yield blocks.scatter(1, places, each)
