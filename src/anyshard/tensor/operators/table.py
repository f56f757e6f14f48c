"""The handlers that are chosen by an operator's name, for all of its overloads."""

from __future__ import annotations

from collections.abc import Callable

from anyshard.tensor.sharded import Handler

HANDLERS: dict[str, Handler] = {}

REMEDY = (
    "Use to_dtensor() for PyTorch's distributed operators, full_tensor() for the whole tensor, "
    "or to_local() for this rank's part"
)


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register
