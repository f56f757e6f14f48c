"""Calls as spans in PyTorch's profiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.profiler import record_function

from anyshard.rpc.exposure import spelled
from anyshard.runtime import (
    rpc_private,
)


def span(kind: str, function: str, caller: str, callee: str) -> record_function:
    return record_function(f"{kind}#{spelled(function)}({caller} -> {callee})")


def profiled(kind: str, caller: str, call: Callable[..., Any]) -> Callable[..., Any]:
    """One of the agent's three ways to call, with a span that lasts until the reply."""

    def in_a_span(callee: Any, function: str, *rest: Any) -> Any:
        with span(kind, function, caller, callee.name) as opened:
            result = call(callee, function, *rest)
            if kind != "rpc_sync":
                done = torch.futures.Future[None]()
                rpc_private.end_with(opened, done)
                outcome = result._outcome if kind == "rpc_async" else result._creation
                outcome.when_done(lambda: done.set_result(None))
        return result

    return in_a_span
