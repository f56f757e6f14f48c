"""Lets Accelerate, and so Trainer and TRL, shard a model among CPU ranks.

Accelerate uses FSDP only on accelerators, and on CPUs quietly uses DDP in its place. This overrules
that choice, for FSDP2 and anyshard alike. It relies on Accelerate 1.16's internals, and is meant
for trying things out. On GPUs it changes nothing.
"""

import functools

from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState


@functools.cache
def allow_fsdp_on_cpu():
    """Call it before making a Trainer or an Accelerator."""
    original = AcceleratorState.__init__

    @functools.wraps(original)
    def init(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = init
