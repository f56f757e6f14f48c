"""`Description`: what a publication holds, for a subscriber that has not pulled it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from anyshard.errors import InvalidTypeError
from anyshard.formats import values
from anyshard.geometry.box import Shape
from anyshard.move.dtypes import named_dtype
from anyshard.state.values import decoded
from anyshard.state.walk import children_of
from anyshard.sync.messages import Summary
from anyshard.sync.protocol import ClaimReply

MAX_VALUE_BYTES = 16 << 20  # of all a publication's plain values


@dataclass(frozen=True)
class Description:
    """A publication's tensors and plain values, each by its keys joined with dots.

    A list or a dict with no tensor in it is one value.
    """

    version: int
    shapes: dict[str, Shape]
    dtypes: dict[str, torch.dtype]
    values: dict[str, Any]

    @staticmethod
    def of(reply: ClaimReply) -> Description:
        assert reply.version is not None
        rows, plain = Summary.of(reply.summary).offered().rows, msgspec.json.decode(reply.values)
        return Description(
            reply.version,
            {key: row.shape for key, row in rows.items()},
            {key: named_dtype(row.dtype) for key, row in rows.items()},
            {key: decoded(data) for key, data in plain.items()},
        )


def _encoded(key: str, value: Any) -> Iterator[tuple[str, bytes | None]]:
    if isinstance(value, torch.Tensor | torch.nn.Module):
        return
    with suppress(InvalidTypeError):
        if key:
            yield key, msgspec.json.encode(values.encode(value))
            return
    if (children := children_of(value)) is None:
        yield key, None
    for name, child in (children or {}).items():
        yield from _encoded(f"{key}.{name}" if key else str(name), child)


def encode_values(state: Any) -> tuple[bytes, list[str]]:
    """The values that are not tensors, and the keys of those that are not plain or don't fit."""
    found, left_out, room = {}, [], MAX_VALUE_BYTES
    for key, data in _encoded("", state):
        if data is None or len(data) > room:
            left_out.append(key)
        else:
            found[key], room = msgspec.Raw(data), room - len(data)
    return msgspec.json.encode(found), left_out
