"""The catalog of a state dict: the union of what the ranks pass, known to them all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.comm.call import Answer, Ranks
from anyshard.errors import InvalidTypeError, InvalidValueError, name_ranks
from anyshard.geometry.box import Shape
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import partition
from anyshard.geometry.placements import Replicate
from anyshard.geometry.sharding import BoxSharding, Sharding
from anyshard.move import aliases
from anyshard.move.dtypes import dtype_name, named_dtype
from anyshard.state.walk import Leaf, Path, name_key
from anyshard.tensor.local import LocalTensor, as_local, check_writable

_PLAIN, _BUFFER = -1, -2  # in place of a sharding's number


class Inventory:
    """The tensors of a state dict on this rank. Other values are in `others`."""

    def __init__(self, leaves: Mapping[str, Leaf]) -> None:
        self.leaves = leaves
        self.tensors: dict[str, LocalTensor] = {}
        self.others: dict[str, Any] = {}
        for key, leaf in self.leaves.items():
            if isinstance(leaf.value, torch.Tensor):
                self.tensors[key] = as_local(leaf.value, name_key(key))
            else:
                self.others[key] = leaf.value
        self.ties = self._find_ties()

    def _find_ties(self) -> dict[str, str]:
        """For each key of a tensor that an earlier key has too, that key."""
        addresses = [tensor.shards.parts[0].data_ptr() for tensor in self.tensors.values()]
        counts = Counter(addresses)
        first: dict[Hashable, str] = {}
        owners = {
            key: first.setdefault((tensor[:3], aliases.identity(tensor.shards)), key)
            for (key, tensor), address in zip(self.tensors.items(), addresses, strict=True)
            if counts[address] > 1
        }
        return {key: owner for key, owner in owners.items() if owner != key}

    def require_tensors(self, role: str) -> None:
        for key, value in self.others.items():
            where = f"{key!r} in the {role}" if key else f"the {role}"
            raise InvalidTypeError(
                f"{where} is of type {type(value).__name__}, but only tensors, modules and dicts "
                "or lists of them will do; leave it out"
            )

    def require_writable(self) -> None:
        self.require_tensors("target")
        for key, tensor in self.tensors.items():
            what = f"the target {key!r}" if key else "the target"
            check_writable(tensor, what)
            if self.leaves[key].is_copy:
                raise InvalidValueError(
                    f"{what} is a copy that a state_dict hook made, so the module would not "
                    "change; fill its state_dict(), and pass that to load_state_dict"
                )

    def signature(self) -> Hashable:
        """Equal for inventories with equal manifests."""
        leaves = tuple((leaf.path, leaf.is_buffer) for leaf in self.leaves.values())
        tensors = tuple(
            (shape, dtype, sharding and sharding.digest)
            for shape, dtype, sharding, _ in self.tensors.values()
        )
        return leaves, tensors, tuple(self.others), tuple(self.ties.items())

    def manifest(self) -> list[Any]:
        """What the other ranks need to know, as msgpack data."""
        numbers: dict[Sharding, int] = {}
        entries = []
        for key, (shape, dtype, sharding, _) in self.tensors.items():
            path, _, is_buffer, _ = self.leaves[key]
            if sharding is None:
                number = _BUFFER if is_buffer else _PLAIN
            else:
                number = numbers.setdefault(sharding, len(numbers))
            entries.append(
                [key, path, tuple(shape), dtype_name(dtype), number, self.ties.get(key, key)]
            )
        return [[sharding.to_data() for sharding in numbers], entries]


class Entry(NamedTuple):
    """One tensor of a catalog."""

    path: Path
    shape: Shape
    dtype: torch.dtype
    sharding: Sharding
    owner: str  # the first key of this very tensor on every rank that passes it: its own, if untied
    is_presumed: bool  # ranks described it separately, and are taken to be replicas


class _Claim(NamedTuple):
    """What some ranks say about a key."""

    ranks: Ranks
    path: Path
    shape: Shape
    dtype: str
    sharding: Sharding | None
    is_buffer: bool
    owner: str

    def __str__(self) -> str:
        return f"{name_ranks(self.ranks)}: {self.dtype} {self.shape}, {self.sharding or 'plain'}"


class Catalog:
    """Merges the ranks' manifests. Every rank gets the same entries, and the same `problems`.

    A plain tensor is replicated on the ranks that pass it. When reading, a module's buffer is on
    the first of them alone. Equal placements on separate meshes of one shape, such as each data
    parallel replica's own tensor-parallel mesh, are replicas too.
    """

    def __init__(
        self, manifests: Iterable[Answer[Any]], group: Ranks, role: str, reading: bool
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self.problems: list[str] = []
        self._group, self._reading = set(group), reading
        self._shardings: dict[Hashable, Sharding | None] = {}
        self._absent: dict[Hashable, list[int]] = {}
        claims: dict[str, list[_Claim]] = {}
        for (table, rows), by in manifests:
            shardings, ranks = [Sharding.from_data(data) for data in table], tuple(by)
            for key, path, shape, dtype, number, owner in rows:
                sharding = shardings[number] if number >= 0 else None
                claim = _Claim(
                    ranks, tuple(path), tuple(shape), dtype, sharding, number == _BUFFER, owner
                )
                claims.setdefault(key, []).append(claim)
        for key, made in claims.items():
            if problem := self._add(key, made):
                self.problems.append(f"{name_key(key)} in the {role} {problem}")

    def _add(self, key: str, claims: list[_Claim]) -> str | None:
        first = claims[0]
        is_buffer = self._reading and all(claim.is_buffer for claim in claims)
        situation = (is_buffer, *((claim.ranks, claim.sharding) for claim in claims))
        if situation not in self._shardings:
            self._shardings[situation] = _merged(claims, is_buffer)
        sharding = self._shardings[situation]
        if sharding is None or any(
            (c.shape, c.dtype) != (first.shape, first.dtype) for c in claims
        ):
            return f"differs between ranks - {'; '.join(map(str, _condensed(claims)))}"
        if situation not in self._absent:
            passed = {rank for claim in claims for rank in claim.ranks}
            self._absent[situation] = [rank for rank in sharding.mesh.ranks if rank not in passed]
        if absent := self._absent[situation]:
            if outside := set(absent) - self._group:
                return f"has {sharding}, but the group lacks {name_ranks(outside)}"
            found = partition(sharding, first.shape)
            if holders := [rank for rank in absent if found.holding(rank).pieces]:
                return f"has {sharding}, but {name_ranks(holders)} did not pass it"
        owner = first.owner if all(claim.owner == first.owner for claim in claims) else key
        tied = self.entries.get(owner)
        if tied is None or tied.sharding != sharding:
            owner = key
        is_presumed = sharding != first.sharding and sharding.mesh.size() > 1
        dtype = named_dtype(first.dtype)
        self.entries[key] = Entry(first.path, first.shape, dtype, sharding, owner, is_presumed)
        return None


def _merged(claims: Sequence[_Claim], is_buffer: bool) -> Sharding | None:
    """The one sharding that the claims amount to, or None if they conflict."""
    distinct = list(dict.fromkeys(claim.sharding for claim in claims))
    if distinct == [None]:
        ranks = sorted(rank for claim in claims for rank in claim.ranks)
        return Sharding.replicated(ranks[:1] if is_buffer else ranks)
    shardings = [sharding for sharding in distinct if sharding is not None]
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


def _condensed(claims: Iterable[_Claim]) -> Iterable[_Claim]:
    alike: dict[Hashable, _Claim] = {}
    for claim in claims:
        earlier = alike.get(kind := (claim.shape, claim.dtype, claim.sharding))
        alike[kind] = claim._replace(ranks=(*earlier.ranks, *claim.ranks)) if earlier else claim
    return alike.values()
