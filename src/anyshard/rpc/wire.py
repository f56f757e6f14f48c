"""The messages between workers, and the memory for their tensors. Nothing here does I/O.

4 bytes: the envelope's length | the envelope, in MessagePack | the tensors' bytes, if inline
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import msgspec
import torch

from anyshard.errors import AnyshardError
from anyshard.rpc.device_maps import CPU
from anyshard.rpc.pool import LEVELS
from anyshard.runtime import memory

MAX_DIMS = 64
MAX_TRACKED = 1 << 16  # tensors in one message that gradients are to come back for
MAX_FORESEEN = 256  # nodes of a graph that a sender walks, to say where a lone tensor came from
MAX_REASON = 2000  # characters

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_ITEMSIZES = {
    name: dtype.itemsize for name, dtype in DTYPES.items() if not name.startswith(("qi", "qu"))
}
_RECYCLED = 256 << 20  # bytes that a worker may keep for the next tensors
_META = torch.device("meta")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
# Messages name a worker by its key, which is its rank unless workers come and go.
Id = tuple[Count, Count]  # the worker that made a thing, and a number that is unique there
RefId = Id
Place = tuple[Count, Count, Count]  # of a tracked tensor: its sender, the number, and its index


class MalformedError(AnyshardError, ValueError):
    """No anyshard worker would have sent these bytes."""


class _WireStruct(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    pass


class WireTensor(_WireStruct):
    """A tensor's dtype, shape and target device. Its bytes travel separately."""

    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMS)]
    device: str  # on the receiver


class Ref(_WireStruct):
    """An RRef within a message."""

    owner: Count
    id: RefId
    pin: Count  # the sender holds the RRef under this number until the owner knows the receiver


class Payload(_WireStruct):
    """The encoded values of a message, with the tensors and RRefs that they refer to."""

    tree: Any  # see `serialize`
    tensors: list[WireTensor]
    refs: list[Ref] = []
    stream: bytes = b""  # the token of the ByteStream that carries the tensors, if one does
    is_waiting: bool = False  # all of them are in that stream already
    tracked: Annotated[list[Any], msgspec.Meta(max_length=MAX_TRACKED)] = []  # trees of those
    number: Count = 0  # by which the sender knows them
    leads_to: Annotated[list[Place], msgspec.Meta(max_length=MAX_FORESEEN)] | None = None
    key: Annotated[bytes, msgspec.Meta(max_length=32)] = b""  # of the stream, if it is encrypted


class Failure(_WireStruct):
    """An exception as plain data."""

    types: list[str]  # the exception's class, and then its bases
    args: list[str | int | float | bool | None]
    text: str
    traceback: str


class Request(_WireStruct, tag=0):
    """A call of an exposed function."""

    id: Count
    level: Annotated[int, msgspec.Meta(ge=0, lt=LEVELS)]
    function: str  # "module:name"; ".method" of the first RRef's value; "." for the value itself
    keeps: bool  # the result stays with the callee, as the RRef (caller, id)
    payload: Payload
    is_awaited: bool = True  # so the callee need not log its error
    context: Id | None = None  # of distributed autograd
    has_grad: bool = True  # the caller's grad mode, in a context


class Reply(_WireStruct, tag=1):
    """A call's result, or its failure."""

    id: Count
    failure: Failure | None = None
    payload: Payload | None = None


class Hold(_WireStruct, tag=2):
    """To an owner: the sender got these RRefs from `giver`."""

    giver: Count
    refs: list[Ref]


class Unpin(_WireStruct, tag=3):
    """To a giver: the owner has counted the receiver's handles."""

    pins: list[Count]


class Drop(_WireStruct, tag=4):
    """To an owner: the sender has let go of these handles."""

    ids: list[RefId]


class Idle(_WireStruct, tag=5):
    """The sender is in `shutdown` with nothing to do, after this many calls in and out."""

    calls: Count


class StreamFailed(_WireStruct, tag=6):
    """The sender could not read from this byte stream, so tensors must take a new one."""

    token: bytes


class Gradients(_WireStruct, tag=7):
    """A list with a tensor or None for each that the receiver sent under `number`."""

    backward: Id
    number: Count
    payload: Payload


class Abort(_WireStruct, tag=8):
    """From the worker that began a backward pass: it has failed."""

    backward: Id
    reason: Annotated[str, msgspec.Meta(max_length=MAX_REASON)]


class Entered(_WireStruct, tag=9):
    """To a context's owner: the sender has a part of it."""

    number: Count


class Ended(_WireStruct, tag=10):
    """From a context's owner, to those who have entered it."""

    number: Count


class Ready(_WireStruct, tag=11):
    """The sender is connected to every worker, and may be called."""

    wants_answer: bool  # from a worker that has been ready since before the sender came


Envelope = (Request | Reply | Hold | Unpin | Drop | Idle | StreamFailed) | (
    Gradients | Abort | Entered | Ended | Ready
)
Carrier = Request | Reply | Gradients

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


def size_on_wire(specs: Sequence[WireTensor], devices: Collection[str]) -> int:
    """How many bytes travel, having checked each dtype and that each device is one of `devices`."""
    total = 0
    for spec in specs:
        if spec.dtype not in _ITEMSIZES or spec.device not in devices:
            raise MalformedError(f"a tensor can't be {spec.dtype[:40]!r} on {spec.device[:40]!r}")
        if spec.device != "meta":
            total += math.prod(spec.shape) * _ITEMSIZES[spec.dtype]
    return total


def allocate(
    specs: Sequence[WireTensor], recycler: memory.Recycler | None = None
) -> tuple[list[torch.Tensor], list[memoryview]]:
    """New tensors, on the CPU unless they are bound for meta, and the memory to fill in order."""
    tensors, views = [], []
    for spec in specs:
        is_meta = spec.device == "meta"
        # The size limit has bounded the shape of any other tensor.
        if (is_meta or 0 in spec.shape) and math.prod(filter(None, spec.shape)) >= 1 << 58:
            raise MalformedError(f"no tensor has the shape {spec.shape}")
        dtype = DTYPES[spec.dtype]
        if is_meta or math.prod(spec.shape) < 1 << 19:
            tensors.append(torch.empty(spec.shape, dtype=dtype, device=_META if is_meta else CPU))
        else:
            tensors.append((recycler or memory.Recycler()).empty(spec.shape, dtype, CPU, _RECYCLED))
        if not is_meta:
            views.append(memory.bytes_of(tensors[-1]))
    return tensors, views


def fill(views: Sequence[memoryview], data: memoryview) -> None:
    """Copies inline bytes into the memory that `allocate` gave."""
    start = 0
    for view in views:
        view[:] = data[start : (start := start + len(view))]
