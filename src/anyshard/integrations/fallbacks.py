"""Warnings for when a framework passes `fully_shard` by, so that the patch does nothing."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from anyshard import patches

_FSDP1 = "this model uses FSDP1, which anyshard does not replace. Set the FSDP version to 2"
_DDP = "Accelerate was asked for FSDP but chose DDP, as it does on CPUs, so nothing is sharded"


def warn_of_fallbacks() -> None:
    """Warns when a model is wrapped in FSDP1, or in DDP although FSDP was asked for."""
    patches.FALLBACK_WARNINGS.try_install(
        partial(_with_warning, _FSDP1, lambda: True),
        partial(_with_warning, _DDP, _accelerate_wants_fsdp),
    )


def _accelerate_wants_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def _with_warning(message: str, applies: Callable[[], bool], constructor: Any) -> Any:
    def warn_and_construct(*args: Any, **kwargs: Any) -> None:
        if applies():
            warnings.warn(f"patch_fsdp: {message}", stacklevel=3)
        constructor(*args, **kwargs)

    return warn_and_construct
