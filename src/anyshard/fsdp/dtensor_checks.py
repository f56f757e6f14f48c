"""`DTensorChecks`: compares gradients that reach a DTensor shard from outside its own unit.

A model may call `full_tensor()` on a child's parameter, or use a replicated one as it is. DTensor
then takes the gradient to be the same on every rank, which it is not if it came from a rank's
batch.

We change nothing on the DTensor class. For the length of a forward, each shard has an attribute
that shadows its `redistribute` method, through which `full_tensor` goes too.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from anyshard.fsdp.slots import SHADOWED_METHOD
from anyshard.tensor import outside_use
from anyshard.tensor.dtensor import is_dtensor
from anyshard.tensor.local import is_replicated


class DTensorChecks:
    """The gradient hooks on one unit's DTensor shards."""

    def __init__(self, shards: Sequence[torch.Tensor]) -> None:
        dtensors = list(filter(is_dtensor, shards))
        self._methods = [(shard, partial(_checked_redistribute, shard)) for shard in dtensors]
        self._replicas = list(filter(is_replicated, dtensors))

    def start(self) -> None:
        """Registers the hooks, at the start of a forward that records a graph."""
        for shard, method in self._methods:
            shard.__dict__[SHADOWED_METHOD] = method
        for replica in self._replicas:
            if replica.requires_grad:
                outside_use.check_gradient_of_replica(replica)

    def stop(self) -> None:
        for shard, _ in self._methods:
            shard.__dict__.pop(SHADOWED_METHOD, None)


def _checked_redistribute(shard: Any, *args: Any, **kwargs: Any) -> Any:
    result = type(shard).redistribute(shard, *args, **kwargs)
    if is_replicated(result):
        outside_use.check_gradient_of_copy(result, shard)
    return result
