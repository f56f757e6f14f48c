"""The messages between workers. Nothing here does I/O.

4 bytes: the envelope's length | the envelope, in MessagePack | the tensors' bytes, if inline
"""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

from anyshard.errors import AnyshardError
from anyshard.rpc.pool import LEVELS

MAX_DIMS = 64

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
RefId = tuple[Count, Count]  # the rank that made the RRef, and a number that is unique there


class MalformedError(AnyshardError, ValueError):
    """No anyshard worker would have sent these bytes."""


class _Record(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    pass


class TensorSpec(_Record):
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMS)]
    device: str  # on the receiver


class Ref(_Record):
    owner: Count
    id: RefId
    pin: Count  # the sender holds the RRef under this number until the owner knows the receiver


class Payload(_Record):
    tree: Any  # see `values`
    tensors: list[TensorSpec]
    refs: list[Ref] = []
    lane: bytes = b""  # the token of the lane that the tensors' bytes take; see `lanes`
    is_waiting: bool = False  # all of them are in the lane already


class Failure(_Record):
    types: list[str]  # the exception's class, and then its bases
    args: list[str | int | float | bool | None]
    text: str
    traceback: str


class Request(_Record, tag=0):
    id: Count
    level: Annotated[int, msgspec.Meta(ge=0, lt=LEVELS)]
    function: str  # "module:name"; ".method" of the first RRef's value; "." for the value itself
    keeps: bool  # the result stays with the callee, as the RRef (caller, id)
    payload: Payload


class Reply(_Record, tag=1):
    id: Count
    failure: Failure | None = None
    payload: Payload | None = None


class Hold(_Record, tag=2):
    """To an owner: the sender got these RRefs from `giver`."""

    giver: Count
    refs: list[Ref]


class Unpin(_Record, tag=3):
    pins: list[Count]


class Drop(_Record, tag=4):
    ids: list[RefId]


class Idle(_Record, tag=5):
    """The sender is in `shutdown` with nothing to do, after this many calls in and out."""

    calls: Count


Envelope = Request | Reply | Hold | Unpin | Drop | Idle

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode


def pack(envelope: Envelope) -> bytes:
    body = _encode(envelope)
    return min(len(body), 2**32 - 1).to_bytes(4, "little") + body


def unpack(message: memoryview) -> tuple[Envelope, memoryview]:
    """The envelope, and the bytes after it."""
    end = 4 + int.from_bytes(message[:4], "little")
    if end > len(message):
        raise MalformedError("the message is shorter than its envelope")
    try:
        return _decode(message[4:end]), message[end:]
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise MalformedError(f"the envelope is malformed: {error}") from None
