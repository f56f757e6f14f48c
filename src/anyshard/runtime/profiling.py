"""The ranges that name anyshard's work in PyTorch's profiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch

from anyshard.runtime.operator_private import is_profiling

P = ParamSpec("P")
T = TypeVar("T")

NO_RANGE = nullcontext()


def profiler_range(name: str) -> AbstractContextManager[Any]:
    """A named range, if a profiler is running: `record_function` costs 10 us even when none is."""
    return torch.profiler.record_function(f"anyshard::{name}") if is_profiling() else NO_RANGE


def profiled(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Puts each call of a function in a range."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def in_range(*args: P.args, **kwargs: P.kwargs) -> T:
            with profiler_range(name):
                return function(*args, **kwargs)

        return in_range

    return decorate
