"""Marks the ShardedTensors and DTensors that are a unit's parameters, so that errors name them."""

from __future__ import annotations

import torch

from anyshard.tensor import dtensor_watch
from anyshard.tensor.base import OWNER as OWNER
from anyshard.tensor.dtensor import is_dtensor


def claim(parameter: torch.Tensor, description: str) -> None:
    """`description` is such as "the parameter 'up.weight' of 'blocks.0' (Block)"."""
    if is_dtensor(parameter) and getattr(parameter, OWNER, None) != description:
        dtensor_watch.start()
    vars(parameter)[OWNER] = description
