"""`Description`: what a publication holds, for a subscriber that has not pulled it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from anyshard.errors import InvalidTypeError
from anyshard.formats import values
from anyshard.geometry.box import Shape
from anyshard.move.dtypes import named_dtype
from anyshard.state.values import decoded
from anyshard.state.walk import Leaf
from anyshard.sync.documents import Summary
from anyshard.sync.protocol import Reply

MAX_VALUE_BYTES = 16 << 20  # of all a publication's plain values


@dataclass(frozen=True)
class Description:
    """A publication's tensors and plain values, each by its keys joined with dots."""

    version: int
    shapes: dict[str, Shape]
    dtypes: dict[str, torch.dtype]
    values: dict[str, Any]

    @staticmethod
    def of(reply: Reply) -> Description:
        assert reply.version is not None
        rows, plain = Summary.of(reply.summary).rows, msgspec.json.decode(reply.values)
        return Description(
            reply.version,
            {key: row.shape for key, row in rows.items()},
            {key: named_dtype(row.dtype) for key, row in rows.items()},
            {key: decoded(data) for key, data in plain.items()},
        )


def encode_values(leaves: Mapping[str, Leaf]) -> tuple[bytes, list[str]]:
    """The values that are not tensors, and the keys of those that are not plain or don't fit."""
    found, left_out, room = {}, [], MAX_VALUE_BYTES
    for key, leaf in leaves.items():
        if isinstance(leaf.value, torch.Tensor):
            continue
        try:
            data = msgspec.json.encode(values.encode(leaf.value))
        except InvalidTypeError:
            data = None
        if data is None or len(data) > room:
            left_out.append(key)
        else:
            found[key], room = msgspec.Raw(data), room - len(data)
    return msgspec.json.encode(found), left_out
