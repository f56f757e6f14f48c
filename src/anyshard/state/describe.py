"""Describes a state dict: what this rank passes, and the union of what all the ranks pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import torch
import xxhash

from anyshard.comm.call import Answer, Call, Ranks
from anyshard.errors import (
    InvalidTypeError,
    InvalidValueError,
    MismatchError,
    list_problems,
    name_ranks,
)
from anyshard.formats.stored import Path
from anyshard.geometry.box import Shape
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import partition
from anyshard.geometry.placements import Replicate
from anyshard.geometry.sharding import BoxSharding, Sharding
from anyshard.move import aliases
from anyshard.move.checksums import host_checksum
from anyshard.move.dtypes import dtype_name, named_dtype
from anyshard.move.shards import Shards
from anyshard.state import four_bit, own_boxes
from anyshard.state.walk import Leaf, name_key
from anyshard.tensor import quantised, subclasses
from anyshard.tensor.local import (
    LocalTensor,
    as_local,
    check_readable,
    check_writable,
    has_memory,
    local_part,
)
from anyshard.tensor.sharded import ShardedTensor

T = TypeVar("T")

SOURCE, TARGET = "source", "target"
_ANY_STATE = "state"


class _TensorForm(msgspec.Struct, array_like=True):
    """A shape, dtype and sharding. Many tensors of a state share one, so it is sent once."""

    shape: Shape
    dtype: str
    sharding: int | None  # an index into `StateDescription.shardings`; None for a plain tensor
    is_buffer: bool


class StateDescription(msgspec.Struct, array_like=True):
    """A `LocalState` as it is sent to the other ranks."""

    shardings: list[Any]
    forms: list[_TensorForm]
    keys: list[str]
    paths: list[tuple[Any, ...]]
    form_numbers: list[int]  # for each key, an index into `forms`
    ties: dict[str, str]
    bare_keys: dict[str, str]
    scales: dict[str, str]


class LocalState:
    """The tensors of a state dict on this rank.

    Args:
        role: what errors call the state. A `TARGET` is written to, and any other is read.
    """

    def __init__(self, leaves: Mapping[str, Leaf], role: str = _ANY_STATE) -> None:
        self.leaves, self.role = leaves, role
        self.tensors: dict[str, LocalTensor] = {
            key: as_local(leaf.value, key)  # which is all there is to do for the usual kind
            if type(leaf.value) is ShardedTensor
            else self._local_form(leaf.value, name_key(key))
            for key, leaf in leaves.items()
            if isinstance(leaf.value, torch.Tensor)
        }
        self.shards: dict[str, Shards] = {key: t.shards for key, t in self.tensors.items()}
        self.addresses = {key: shards.parts[0].data_ptr() for key, shards in self.shards.items()}
        self.ties = self._find_ties()
        self.bare_keys = {key: leaf.bare_key for key, leaf in leaves.items() if leaf.bare_key}

    def _local_form(self, tensor: torch.Tensor, what: str) -> LocalTensor:
        if quantised.is_quantised(tensor):
            if self.role == TARGET:
                raise InvalidTypeError(
                    f"{what} is quantised, and only a checkpoint of such a model can fill it. Fill "
                    "the model first, and then quantise it"
                )
            tensor = quantised.dequantised(tensor, what)
        if hasattr(tensor, own_boxes.MARK):
            return own_boxes.as_local(tensor, what)
        return as_local(tensor, what)

    def _find_ties(self) -> dict[str, str]:
        """Maps each later key of a tied tensor to its first key."""
        counts = Counter(self.addresses.values())
        if len(counts) == len(self.addresses):
            return {}
        first: dict[Hashable, str] = {}
        owners = {
            key: first.setdefault(self.identity(key), key)
            for key, address in self.addresses.items()
            if counts[address] > 1
        }
        return {key: owner for key, owner in owners.items() if owner != key}

    def identity(self, key: str) -> Hashable:
        """A value that is equal, in any state on this rank, for keys of the very same tensor."""
        tensor = self.tensors[key]
        return tensor.shape, tensor.dtype, tensor.sharding, aliases.identity(tensor.shards)

    def _name(self, key: str) -> str:
        if self.role not in (SOURCE, TARGET):
            return name_key(key)
        return f"the {self.role} {key!r}" if key else f"the {self.role}"

    def require_tensors(self) -> None:
        """Refuses values that are not tensors."""
        if len(self.leaves) > len(self.tensors):
            for key, leaf in self.leaves.items():
                if key not in self.tensors:
                    where = f"{key!r} in the {self.role}" if key else f"the {self.role}"
                    raise InvalidTypeError(
                        f"{where} is of type {type(leaf.value).__name__}, but only tensors, "
                        "modules "
                        "and dicts or lists of them will do; leave it out"
                    )

    def parts(self) -> Iterator[tuple[str, Sequence[torch.Tensor]]]:
        """Each key, with its local tensors."""
        return ((key, shards.parts) for key, shards in self.shards.items())

    def require_readable(self, keys: Iterable[str] | None = None) -> None:
        """Refuses tensors that have no memory: among those of `keys` that are here, or all."""
        for key in self.tensors if keys is None else filter(self.tensors.__contains__, keys):
            if not all(map(has_memory, self.shards[key].parts)):
                check_readable(self.tensors[key], self._name(key))

    def require_writable(self, allow_meta: bool = False) -> None:
        """Refuses anything that a move cannot fill."""
        self.require_tensors()
        for key, tensor in self.tensors.items():
            parts = tensor.shards.parts
            is_usual = len(parts) == 1 and parts[0].is_contiguous() and has_memory(parts[0])
            if not (is_usual or (allow_meta and parts[0].is_meta)):
                check_writable(tensor, self._name(key))
            if self.leaves[key].is_copy:
                raise InvalidValueError(
                    f"{self._name(key)} is a copy that a state_dict hook made, so the module "
                    "would not change; fill its state_dict(), and pass that to load_state_dict"
                )

    def mark_written(self, keys: Iterable[str]) -> None:
        """Tells autograd that these tensors are about to change in place."""
        tensors = [self.leaves[key].value for key in keys]
        torch.autograd.graph.increment_version(tensors)
        for tensor in tensors:
            if type(local := local_part(tensor)) is not torch.Tensor:
                subclasses.drop_cached_scale(local)

    @cached_property
    def _scales(self) -> dict[str, str]:
        """A checksum of each 4-bit weight's scales, in a state that is moved to or from another."""
        if self.role == _ANY_STATE:
            return {}
        weights = four_bit.of_unsharded(self.leaves) | four_bit.of_sharded(self.leaves)
        return {
            key: " ".join(f"{host_checksum(sample):x}" for sample in samples.values())
            for key, samples in weights.items()
        }

    @cached_property
    def _forms(self) -> tuple[dict[Any, int], tuple[int, ...]]:
        """A number for each distinct form, and the number of each tensor's."""
        forms: dict[Any, int] = {}
        leaves = self.leaves
        numbers = [
            forms.setdefault(
                (t.shape, t.dtype, t.sharding and t.sharding.digest, leaves[key].is_buffer),
                len(forms),
            )
            for key, t in self.tensors.items()
        ]
        return forms, tuple(numbers)

    def signature(self) -> Hashable:
        """A cache key that is equal for the same tensors, however their keys are nested."""
        forms, numbers = self._forms
        names = tuple(self.tensors), tuple(self.ties.items()), tuple(self.bare_keys.items())
        return names, tuple(forms), numbers, tuple(self._scales.items())

    def to_wire(self) -> StateDescription:
        keys, numbers = list(self.tensors), self._forms[1]
        shardings: dict[Sharding, int] = {}
        forms = []
        for key in dict(zip(numbers, keys, strict=True)).values():  # one key of each form
            t = self.tensors[key]
            index = None if t.sharding is None else shardings.setdefault(t.sharding, len(shardings))
            forms.append(
                _TensorForm(tuple(t.shape), dtype_name(t.dtype), index, self.leaves[key].is_buffer)
            )
        paths = [self.leaves[key].path for key in keys]
        table = [sharding.to_data() for sharding in shardings]
        return StateDescription(
            table, forms, keys, paths, list(numbers), self.ties, self.bare_keys, self._scales
        )


class GlobalTensor(msgspec.Struct, gc=False):
    """One tensor of a state dict, as every rank knows it."""

    path: Path
    owner: str  # its first key, if every rank that passes it has it tied; otherwise its own
    shape: Shape
    dtype: torch.dtype
    sharding: Sharding
    is_presumed: bool = False  # its ranks count as replicas only because each passed this key
    scales: str | None = None  # a checksum, if it is a 4-bit weight of bitsandbytes


class GlobalState(NamedTuple):
    """The union of what the ranks pass. It is the same on every rank."""

    tensors: dict[str, GlobalTensor]
    bare_keys: dict[str, str]  # for the keys of wrapped modules, the keys without the wrappers
    digest: str = ""  # of all the ranks' descriptions


def describe(
    call: Call,
    local: LocalState,
    terms: Mapping[str, str] | None = None,
    own: Any = None,
    kind: Any = Any,
    headline: str = "",
) -> tuple[GlobalState, list[Answer[Any]]]:
    """Merges the ranks' states in one vote, or raises on all if they conflict. Collective.

    The same vote checks `terms` and gathers `own`, as `Call.agree` does.
    """
    answers = call.agree(terms or {}, (local.to_wire(), own), tuple[StateDescription, kind])
    descriptions = [Answer(description, ranks) for (description, _), ranks in answers]
    votes = [Answer(vote, ranks) for (_, vote), ranks in answers]
    return merge(call, descriptions, local.role, headline), votes


def describe_by_parts(
    call: Call, local: LocalState, terms: Mapping[str, str], own: Any, kind: Any, headline: str = ""
) -> tuple[GlobalState, list[Answer[Any]]]:
    """As `describe`, with more votes, and bytes that don't grow with the number of ranks.

    The shardings go apart, since ranks' states often differ only in their meshes.
    """
    wire = local.to_wire()
    rest = msgspec.structs.replace(wire, shardings=[])
    answers = call.agree_on_large(terms, (rest, own), tuple[StateDescription, kind])
    tables = call.agree_on_large({}, wire.shardings, list[Any])
    numbers = {rank: number for number, (_, ranks) in enumerate(tables) for rank in ranks}
    descriptions = []
    for (said, _), ranks in answers:
        alike: dict[int, list[int]] = {}
        for rank in ranks:
            alike.setdefault(numbers[rank], []).append(rank)
        for number, some in alike.items():
            whole = msgspec.structs.replace(said, shardings=tables[number].value)
            descriptions.append(Answer(whole, some))
    descriptions.sort(key=lambda answer: answer.ranks[0])
    votes = [Answer(vote, ranks) for (_, vote), ranks in answers]
    return merge(call, descriptions, local.role, headline), votes


def describe_alone(call: Call, local: LocalState) -> dict[str, GlobalTensor]:
    """Describes tensors that only this rank has. Not collective."""
    return merge(call, [Answer(local.to_wire(), [call.rank])], local.role).tensors


class PlanCache(Generic[T]):
    """Keeps the last `size` plans that a kind of call made from the descriptions of its states."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._plans: dict[Hashable, tuple[str, T]] = {}

    def agree(
        self,
        call: Call,
        states: Sequence[LocalState],
        plan: Callable[..., T],
        terms: Mapping[str, str],
        own: Any = None,
        kind: Any = Any,
        options: Hashable = None,
        vote_for: Callable[[T | None], Any] | None = None,
    ) -> tuple[T, list[Any]]:
        """The plan for these states, and the ranks' distinct values of `own`. Collective.

        If no rank passes anything new, it takes one vote, on the digest of the descriptions.
        Otherwise all ranks call `plan` with the `GlobalState` of each state. `options` is whatever
        else the plan depends on, which `terms` must spell out too. `vote_for` makes `own` from
        the plan that this rank has kept, if any.
        """
        key = options, *(state.signature() for state in states)
        if (known := self._plans.pop(key, None)) is not None:
            self._plans[key] = known  # the first in the dict is the least recently used
        if vote_for is not None:
            own = vote_for(known[1] if known else None)
        votes = call.agree(terms, (known and known[0], own), tuple[str | None, kind])
        if known is None or len({digest for (digest, _), _ in votes}) > 1:
            described = [describe(call, state)[0] for state in states]
            known = self._plans[key] = "".join(s.digest for s in described), plan(*described)
            if len(self._plans) > self._size:
                del self._plans[next(iter(self._plans))]
        return known[1], [vote for (_, vote), _ in votes]


@dataclass(eq=False)
class _ClaimedSpec:
    """A shape, dtype and sharding, and the ranks that pass a tensor with those."""

    ranks: Ranks
    shape: Shape
    dtype: str
    sharding: Sharding | None
    is_buffer: bool
    ties: Mapping[str, str]

    def __str__(self) -> str:
        return f"{name_ranks(self.ranks)}: {self.dtype} {self.shape}, {self.sharding or 'plain'}"


def merge(
    call: Call, descriptions: Sequence[Answer[StateDescription]], role: str, headline: str = ""
) -> GlobalState:
    """The union of the ranks' states, or an error that lists their conflicts. Not collective.

    A plain tensor is replicated on the ranks that pass it. When it is read, a module's buffer is
    on the first of them alone. Equal placements on separate meshes of one shape, such as each
    data-parallel replica's own tensor-parallel mesh, are replicas too.
    """
    claims: dict[str, list[_ClaimedSpec]] = {}
    paths: dict[str, Path] = {}
    bare_keys: dict[str, str] = {}
    scales: dict[str, str] = {}
    for said, ranks in descriptions:
        table = dict[int | None, Sharding](enumerate(map(own_boxes.sharding_from, said.shardings)))
        made = [
            _ClaimedSpec(
                tuple(ranks), f.shape, f.dtype, table.get(f.sharding), f.is_buffer, said.ties
            )
            for f in said.forms
        ]
        for key, path, number in zip(said.keys, said.paths, said.form_numbers, strict=True):
            claims.setdefault(key, []).append(made[number])
            paths.setdefault(key, path)
        bare_keys |= said.bare_keys
        scales = said.scales | scales
    tensors: dict[str, GlobalTensor] = {}
    settled: dict[tuple[_ClaimedSpec, ...], _Settled | str] = {}
    problems = []
    for key, made in claims.items():
        if (form := settled.get(alike := tuple(made))) is None:
            form = settled[alike] = _settle(made, call.ranks, role != TARGET)
        if isinstance(form, str):
            problems.append(f"{name_key(key)} in the {role} {form}")
            continue
        owner = made[0].ties.get(key, key)
        if owner != key and not (
            owner in tensors
            and tensors[owner].sharding == form.sharding
            and all(claim.ties.get(key) == owner for claim in made)
        ):
            owner = key
        tensors[key] = GlobalTensor(paths[key], owner, *form, scales.get(key))
    if problems:
        headline = headline or f"ranks disagree about {call.label}:"
        raise MismatchError(list_problems(headline, problems))
    digest = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(descriptions))
    return GlobalState(tensors, bare_keys, digest)


class _Settled(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    sharding: Sharding
    is_presumed: bool


def _settle(claims: Sequence[_ClaimedSpec], group: Ranks, is_read: bool) -> _Settled | str:
    """The `GlobalTensor` that the ranks' claims about a key give, or the text of a conflict."""
    first = claims[0]
    try:
        sharding = _joint_sharding(claims, is_read and all(claim.is_buffer for claim in claims))
    except InvalidValueError as error:
        return f"has boxes that don't make a whole: {error}"
    if sharding is None or any((c.shape, c.dtype) != (first.shape, first.dtype) for c in claims):
        return f"differs between ranks - {'; '.join(map(str, _condensed(claims)))}"
    passed = {rank for claim in claims for rank in claim.ranks}
    if absent := [rank for rank in sharding.mesh.ranks if rank not in passed]:
        if outside := set(absent) - set(group):
            return f"has {sharding}, but the group lacks {name_ranks(outside)}"
        found = partition(sharding, first.shape)
        if holders := [rank for rank in absent if found.holding(rank).pieces]:
            return f"has {sharding}, but {name_ranks(holders)} did not pass it"
    is_presumed = sharding != first.sharding and sharding.mesh.size() > 1
    is_presumed = is_presumed and not isinstance(sharding, BoxSharding)
    return _Settled(first.shape, named_dtype(first.dtype), sharding, is_presumed)


def _joint_sharding(claims: Sequence[_ClaimedSpec], is_buffer: bool) -> Sharding | None:
    """The one sharding that the claims amount to, or None if they conflict."""
    distinct = list(dict.fromkeys(claim.sharding for claim in claims))
    if distinct == [None]:
        ranks = sorted(rank for claim in claims for rank in claim.ranks)
        return Sharding.replicated(ranks[:1] if is_buffer else ranks)
    shardings = [sharding for sharding in distinct if sharding is not None]
    if parts := [each for each in distinct if isinstance(each, own_boxes.OwnBoxes)]:
        return own_boxes.joined(parts, claims[0].shape) if parts == distinct else None
    if len(distinct) == 1:
        return shardings[0]
    layouts = {(s.mesh.shape, s.placements, s.order) for s in shardings}
    members = [rank for sharding in shardings for rank in sharding.mesh.ranks]
    own = all(c.sharding and all(rank in c.sharding.mesh for rank in c.ranks) for c in claims)
    first = shardings[0]
    if (
        not own
        or len(layouts) > 1
        or isinstance(first, BoxSharding)
        or len(set(members)) < len(members)
    ):
        return None
    stacked = Mesh([sharding.mesh.tolist() for sharding in shardings])
    order = dict.fromkeys([*(axis + 1 for axis in first.order), *range(stacked.ndim)])
    return Sharding(stacked, [Replicate(), *first.placements], order=list(order))


def _condensed(claims: Iterable[_ClaimedSpec]) -> Iterable[_ClaimedSpec]:
    """The claims, with those that say the same joined into one."""
    alike: dict[Hashable, _ClaimedSpec] = {}
    for claim in claims:
        earlier = alike.get(kind := (claim.shape, claim.dtype, claim.sharding))
        alike[kind] = replace(claim, ranks=(*earlier.ranks, *claim.ranks)) if earlier else claim
    return alike.values()
