"""`fully_shard`: data-parallel training with sharded parameters, gradients and optimizer state.

Each module imports only from those before it: `policies`, `parameters`, `unit_plan`,
`deadlock_watch`, `coordinator`, `unit`, `saved_tensors`, `hooks`, `api`.
"""

from anyshard.fsdp.api import FSDPModule, fully_shard, register_fsdp_forward_method
from anyshard.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "fully_shard",
    "register_fsdp_forward_method",
]
