"""The options of an engine's connection and of its updates, which arrive as JSON."""

from __future__ import annotations

from typing import Any, TypeVar

import msgspec

from anyshard.errors import InvalidValueError
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES

T = TypeVar("T", bound=msgspec.Struct)


class InitInfo(msgspec.Struct, forbid_unknown_fields=True):
    """How an engine connects to a publisher."""

    address: Any  # a string, or the `SameJobPublisher` of a trainer in the engine's own process
    name: str | None = None
    secret: str | None = None
    relay: bool | None = None
    rules: Any = None
    quantize: bool = False
    partial: bool = False
    whole: bool = False


class UpdateInfo(msgspec.Struct, forbid_unknown_fields=True):
    """How an engine takes one version."""

    timeout: float | None = None
    verify: bool = False
    delta: bool = False
    again: bool = False
    stage: bool = False
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES


def parsed(given: Any, kind: type[T], name: str) -> T:
    """`given` as a `kind`, or an error that calls it `name` and lists the options."""
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        known = ", ".join(kind.__struct_fields__)
        raise InvalidValueError(f"{name} is not valid: {error}. It takes {known}") from None
