"""Keeps `torch.compile` out of anyshard's own functions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from anyshard import patches
from anyshard.errors import UnsupportedError
from anyshard.private_names import private

F = TypeVar("F", bound=Callable[..., Any])

_FRAMES = "torch._C:_dynamo.eval_frame"
_DISABLED_MARK = "_torchdynamo_disable"  # Dynamo does not trace into a function that has it
_Action = private(f"{_FRAMES}._FrameAction")
_Strategy = private(f"{_FRAMES}._FrameExecStrategy")
_set_strategy = private(f"{_FRAMES}.set_code_exec_strategy")


def uncompiled(function: F) -> F:
    """Does what `torch.compiler.disable` does, without a wrapper that every call would pay for.

    Compiled callers get a graph break, and nothing that the function calls is compiled.
    """
    vars(function)[_DISABLED_MARK] = True
    return never_compiled(function)


def in_compiled_autograd() -> bool:
    """Whether this is a backward that Dynamo has captured, rather than one of autograd's engine."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)


def keep_own_cache(rank: int) -> None:
    """Keeps this rank from sharing compiled graphs with others, through the caches on disk.

    Their keys have a DTensor's global shape but not its local one, so they don't tell a short
    shard from a full one.
    """

    def apply() -> Callable[[], None]:
        before = torch.compiler.config.cache_key_tag
        torch.compiler.config.cache_key_tag = f"{before}anyshard-rank-{rank}"
        return lambda: setattr(torch.compiler.config, "cache_key_tag", before)

    patches.COMPILE_CACHE_TAG.try_install(apply)


def never_compiled(function: F) -> F:
    """Has Dynamo skip the function's own frames, at no cost for each call.

    Unlike `uncompiled`, it does not stop Dynamo from tracing into it from a compiled caller.
    """
    with suppress(UnsupportedError):  # it runs at import, and only `torch.compile` needs it
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    return function
