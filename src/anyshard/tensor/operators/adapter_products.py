"""The one matrix product of ShardedTensors: that of two parameters, by which PEFT merges LoRA.

The factors are small, so every rank gathers them, and computes all of the product.
"""

from __future__ import annotations

from typing import Any

from anyshard.comm.world import current_job
from anyshard.runtime.phase import Phase
from anyshard.tensor.base import OWNER, Args, Kwargs, handles, unsupported
from anyshard.tensor.operators import align
from anyshard.tensor.sharded import ShardedTensor


@handles("mm")
def _product_of_parameters(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    are_parameters = all(isinstance(x, ShardedTensor) and hasattr(x, OWNER) for x in args)
    # Within a pass, it would be a use of parameters outside their unit.
    if kwargs or not are_parameters or current_job().phase.current is not Phase.IDLE:
        raise unsupported(func)
    left, right = (factor.detach().full_tensor() for factor in args)
    return align.replicated(left @ right, args[0]._sharding.mesh)
