"""`fully_shard`: data-parallel training with sharded parameters, gradients and optimizer state."""

from anyshard.fsdp.api import fully_shard
from anyshard.fsdp.module import FSDPModule, register_fsdp_forward_method
from anyshard.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "fully_shard",
    "register_fsdp_forward_method",
]
