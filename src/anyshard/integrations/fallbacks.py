"""Warnings for when a framework passes `fully_shard` by, so that the patch does nothing."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

_FSDP1 = "this model uses FSDP1, which anyshard does not replace. Set the FSDP version to 2"
_DDP = "Accelerate was asked for FSDP but chose DDP, as it does on CPUs, so nothing is sharded"


@contextmanager
def warning_of_fallbacks() -> Iterator[None]:
    """Warns when a model is wrapped in FSDP1, or in DDP although FSDP was asked for."""
    with (
        _warning_when_built(FullyShardedDataParallel, _FSDP1, lambda: True),
        _warning_when_built(DistributedDataParallel, _DDP, _accelerate_wants_fsdp),
    ):
        yield


def _accelerate_wants_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


@contextmanager
def _warning_when_built(cls: Any, message: str, applies: Callable[[], bool]) -> Iterator[None]:
    original, is_on = cls.__init__, True

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> None:
        if is_on and applies():
            warnings.warn(f"patch_fsdp: {message}", stacklevel=2)
        original(*args, **kwargs)

    cls.__init__ = init
    try:
        yield
    finally:
        is_on = False
        if cls.__init__ is init:  # or another library has wrapped it since, and keeps calling it
            cls.__init__ = original
