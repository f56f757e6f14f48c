"""Marks the ShardedTensors and DTensors that are a unit's parameters, so that errors name them."""

from __future__ import annotations

import torch

OWNER = "_anyshard_owner"


def claim(parameter: torch.Tensor, description: str) -> None:
    """`description` is such as "the parameter 'up.weight' of 'blocks.0' (Block)"."""
    vars(parameter)[OWNER] = description
