"""What the two jobs of a pull tell each other: what one has, and what the other wants, and how."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash

from anyshard.comm.call import Call, Ranks
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import dtype_name, named_dtype
from anyshard.rules import View
from anyshard.rules.transforms import Transform, real_sources
from anyshard.state import float32
from anyshard.state.describe import TARGET, GlobalState, GlobalTensor, LocalState
from anyshard.state.fingerprint import check_presumed_replicas
from anyshard.state.transforms import infer_dtypes, result_specs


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
    tied: Sequence[str] = ()  # patterns of whole tensors that must be equal if their shapes are
    refusal: str | None = None  # why the loader does not fit, for both jobs to raise


class _SummaryRow(msgspec.Struct, array_like=True):
    owner: str
    shape: Shape
    dtype: str
    sharding: int  # an index into `Summary.shardings`
    scales: str | None


class Derivation(NamedTuple):
    """The tensors that a publisher offers, as views of those that it holds and of `transforms`."""

    views: dict[str, View]
    transforms: dict[str, Transform]


class Summary(msgspec.Struct):
    """A job's `GlobalState`, as it is sent to the other job."""

    ranks: Ranks
    shardings: list[Any]
    rows: dict[str, _SummaryRow]
    bare_keys: dict[str, str]
    device_types: dict[str, str]
    float32: dict[str, list[str]] = {}  # by a stream's dtype, the keys that stay float32
    derivation: Derivation | None = None  # unless the rows are offered as they are

    @staticmethod
    def of(document: bytes) -> Summary:
        return msgspec.msgpack.decode(document, type=Summary)

    def only(self, keys: Container[str]) -> Summary:
        """With just these keys, which are no longer tied to others."""
        rows = {k: msgspec.structs.replace(r, owner=k) for k, r in self.rows.items() if k in keys}
        return msgspec.structs.replace(self, rows=rows, bare_keys={})

    def offered(self) -> Summary:
        """What subscribers see. A derived tensor takes after the first one that it is made of."""
        if self.derivation is None:
            return self
        views = self.derivation.views
        transforms = infer_dtypes(self.derivation.transforms, self.state(0).tensors, ())
        sources = {**self.rows, **result_specs(transforms)}
        rows, origins, owners = {}, {}, dict[Hashable, str]()
        for key, view in views.items():
            origins[key] = origin = next(real_sources(view, transforms), key)
            owner = owners.setdefault((view.shape, view.origin(sources)), key)
            rows[key] = msgspec.structs.replace(self.rows[origin], owner=owner, shape=view.shape)
        kept = {dtype: set(keys) for dtype, keys in self.float32.items()}
        return Summary(
            self.ranks,
            self.shardings,
            rows,
            {key: bare for key, bare in self.bare_keys.items() if key in rows},
            {key: self.device_types[origin] for key, origin in origins.items()},
            {dtype: [key for key in rows if origins[key] in keys] for dtype, keys in kept.items()},
        )

    def state(self, first_rank: int) -> GlobalState:
        """The state, with the job's ranks numbered from `first_rank`."""
        numbering = {rank: first_rank + index for index, rank in enumerate(self.ranks)}
        shardings = [Sharding.from_data(data).renumbered(numbering) for data in self.shardings]
        tensors = {
            key: GlobalTensor(
                (key,),
                r.owner,
                r.shape,
                named_dtype(r.dtype),
                shardings[r.sharding],
                scales=r.scales,
            )
            for key, r in self.rows.items()
        }
        return GlobalState(tensors, self.bare_keys)


def summary_of(call: Call, local: LocalState, state: GlobalState, published: Any = None) -> Summary:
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
            t.owner,
            t.shape,
            dtype_name(t.dtype),
            numbers.setdefault(t.sharding, len(numbers)),
            t.scales,
        )
        for key, t in state.tensors.items()
    }
    shardings = [sharding.to_data() for sharding in numbers]
    return Summary(call.ranks, shardings, rows, state.bare_keys, device_types, kept)


def _float32_keys(call: Call, local: LocalState, published: Any) -> dict[str, list[str]]:
    keys = {local.bare_keys.get(key, key): key for key in local.tensors}
    own = {
        dtype_name(dtype): [keys[name] for name in float32.kept_in(published, keys, dtype)]
        for dtype in float32.HALF_DTYPES
    }
    answers = call.gather(own, dict[str, list[str]])
    return {name: sorted({key for theirs, _ in answers for key in theirs[name]}) for name in own}
