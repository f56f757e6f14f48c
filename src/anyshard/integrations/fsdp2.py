"""The functions that stand in for FSDP2's while `patch_fsdp` is on.

A module that PyTorch has sharded is still handed to PyTorch's functions.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from anyshard import fsdp
from anyshard.errors import InvalidValueError
from anyshard.integrations.fsdp2_private import ORIGINALS


@functools.wraps(fsdp.fully_shard, assigned=(), updated=())  # frameworks inspect the signature
def fully_shard(module: Any, **options: Any) -> Any:
    """`anyshard.fully_shard` with `as_dtensor=True`."""
    return fsdp.fully_shard(module, **{"as_dtensor": True, **options})


def _state(module: nn.Module) -> Any:
    owner = fsdp.fully_shard if isinstance(module, fsdp.FSDPModule) else ORIGINALS["fully_shard"]
    return vars(owner)["state"](module)


vars(fully_shard)["state"] = _state


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Makes a method of a sharded module gather parameters as forward does."""
    if isinstance(module, fsdp.FSDPModule):
        fsdp.register_fsdp_forward_method(module, method_name)
    else:
        ORIGINALS["register_fsdp_forward_method"](module, method_name)


def share_comm_ctx(modules: Iterable[FSDPModule]) -> None:
    """Checks that the modules are sharded. anyshard's units share their streams already."""
    modules = list(modules)
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise InvalidValueError(
                f"share_comm_ctx takes sharded modules, and this {type(module).__name__} is not one"
            )
    ORIGINALS["share_comm_ctx"]([m for m in modules if not isinstance(m, fsdp.FSDPModule)])
