"""Decorators for functions that are called remotely."""

from typing import TypeVar

F = TypeVar("F")

MARK = "_anyshard_async_execution"


def async_execution(fn: F) -> F:
    """Says that `fn` returns a `torch.futures.Future`, whose result is the reply.

    No thread is held while the future is pending.
    """
    setattr(getattr(fn, "__func__", fn), MARK, True)
    return fn
