"""What the two jobs of a pull tell each other: what one has, and what the other wants, and how."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import msgspec
import xxhash

from anyshard.comm.call import Call, Ranks
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import dtype_name, named_dtype
from anyshard.state import float32
from anyshard.state.describe import TARGET, GlobalState, GlobalTensor, LocalState
from anyshard.state.fingerprint import check_presumed_replicas


class Document(NamedTuple):
    """msgpack data that travels once, and is known by its digest from then on."""

    digest: str
    data: bytes

    @staticmethod
    def of(value: Any) -> Document:
        data = msgspec.msgpack.encode(value)
        return Document(xxhash.xxh3_128_hexdigest(data), data)


class PullOptions(msgspec.Struct, frozen=True):
    """How a subscriber wants a publication."""

    rules: list[dict[str, Any]]
    max_buffer_bytes: int
    verify: bool
    strict: bool = True
    skip_unchanged: bool = False
    dtype: str | None = None  # of a stream's floating-point tensors
    delta: bool = False
    is_copy: bool = False  # from a relay, which has the very targets that are wanted
    # For a loader: the box of a source that each target is, and who gets which source whole.
    picks: dict[str, tuple[str, Box]] | None = None
    streamed: dict[str, list[int]] = {}
    keeps_wrappers: bool = False  # whole tensors' keys have DDP's and compile's prefixes
    refusal: str | None = None  # why the loader does not fit, for both jobs to raise


class _SummaryRow(msgspec.Struct, array_like=True):
    owner: str
    shape: Shape
    dtype: str
    sharding: int  # an index into `Summary.shardings`


class Summary(msgspec.Struct):
    """A job's `GlobalState`, as it is sent to the other job."""

    ranks: Ranks
    shardings: list[Any]
    rows: dict[str, _SummaryRow]
    bare_keys: dict[str, str]
    device_types: dict[str, str]
    float32: dict[str, list[str]] = {}  # by a stream's dtype, the keys that stay float32

    @staticmethod
    def of(document: bytes) -> Summary:
        return msgspec.msgpack.decode(document, type=Summary)

    def only(self, keys: Container[str]) -> Summary:
        """With just these keys, which are no longer tied to others."""
        rows = {k: msgspec.structs.replace(r, owner=k) for k, r in self.rows.items() if k in keys}
        return msgspec.structs.replace(self, rows=rows, bare_keys={})

    def state(self, first_rank: int) -> GlobalState:
        """The state, with the job's ranks numbered from `first_rank`."""
        numbering = {rank: first_rank + index for index, rank in enumerate(self.ranks)}
        shardings = [Sharding.from_data(data).renumbered(numbering) for data in self.shardings]
        tensors = {
            key: GlobalTensor((key,), r.owner, r.shape, named_dtype(r.dtype), shardings[r.sharding])
            for key, r in self.rows.items()
        }
        return GlobalState(tensors, self.bare_keys)


def summarise(call: Call, local: LocalState, state: GlobalState, published: Any = None) -> Document:
    """The `Summary` of what a job wants, or of the `published` state. Collective in that job."""
    if local.role != TARGET:
        check_presumed_replicas(call, local, state.tensors)
    own = {key: tensor.device.type for key, tensor in local.tensors.items()}
    device_types: dict[str, str] = {}
    for theirs, _ in reversed(call.gather(own, dict[str, str])):
        device_types |= theirs
    kept = {} if local.role == TARGET else _float32_keys(call, local, published)
    numbers: dict[Sharding, int] = {}
    rows = {
        key: _SummaryRow(
            t.owner, t.shape, dtype_name(t.dtype), numbers.setdefault(t.sharding, len(numbers))
        )
        for key, t in state.tensors.items()
    }
    shardings = [sharding.to_data() for sharding in numbers]
    return Document.of(Summary(call.ranks, shardings, rows, state.bare_keys, device_types, kept))


def _float32_keys(call: Call, local: LocalState, published: Any) -> dict[str, list[str]]:
    keys = {local.bare_keys.get(key, key): key for key in local.tensors}
    own = {
        dtype_name(dtype): [keys[name] for name in float32.kept_in(published, keys, dtype)]
        for dtype in float32.HALF_DTYPES
    }
    answers = call.gather(own, dict[str, list[str]])
    return {name: sorted({key for theirs, _ in answers for key in theirs[name]}) for name in own}
