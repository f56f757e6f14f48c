"""Plain values from their encoded form, with PyTorch's own types among them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anyshard.formats import values
from anyshard.move.dtypes import named_dtype

_OF_TORCH: dict[str, Callable[[Any], Any]] = {
    "dtype": named_dtype,
    "device": torch.device,
    "Size": torch.Size,
}


def decoded(encoded: Any) -> Any:
    """The inverse of `formats.values.encode`."""
    return values.decode(encoded, lambda kind, data: _OF_TORCH[kind](data))
