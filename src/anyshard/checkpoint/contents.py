"""What a save writes: the union of the ranks' states, checked, and shared out among them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash

from anyshard.checkpoint import optimizers
from anyshard.checkpoint.buffers import Staging
from anyshard.checkpoint.objects import Names, PerRank, is_special, module_state, rank_step
from anyshard.comm.call import Answer, Call, Ranks
from anyshard.errors import (
    InvalidTypeError,
    InvalidValueError,
    MismatchError,
    list_problems,
    name_ranks,
)
from anyshard.formats import tree
from anyshard.formats.stored import DTYPES, Path, key_of
from anyshard.geometry.box import Box
from anyshard.geometry.sharding import BoxSharding, Sharding
from anyshard.move.dtypes import dtype_name, make_move
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from anyshard.state.describe import Catalog, Entry, Inventory
from anyshard.state.walk import Leaf, name_key
from anyshard.tensor.local import check_readable
from anyshard.tensor.sharded import fit

_MIN_STRIPED_BYTES = 1 << 20
_ADVICE = "; wrap state that is meant to differ in anyshard.PerRank"


class Contents:
    """This rank's tensors and plain values. Not collective.

    Args:
        position: of this rank among the `ranks` that save.
    """

    def __init__(self, state: Any, position: int, ranks: int) -> None:
        self.values: list[tuple[Path, bytes]] = []  # as JSON
        self._leaves: dict[str, Leaf] = {}
        self._position, self._ranks = position, ranks
        self._names = Names()
        self._optimizers: list[tuple[Path, torch.optim.Optimizer]] = []
        if not (state is None or is_special(state) or isinstance(state, Mapping | list | tuple)):
            raise InvalidTypeError(
                f"the state to save is a dict, a module or a tensor, not a {type(state).__name__}; "
                "the path comes second"
            )
        self._add(state, ())
        for path, optimizer in self._optimizers:  # now that the parameters have names
            self._add(optimizers.by_name(optimizer, self._names), path)
        self.inventory = Inventory(self._leaves)
        for key, tensor in self.inventory.tensors.items():
            check_readable(tensor, name_key(key))
            if dtype_name(tensor.dtype) not in DTYPES:
                raise InvalidTypeError(f"{name_key(key)} is {tensor.dtype}; view it as integers")

    def _add(self, state: Any, prefix: Path, buffers: frozenset[int] = frozenset()) -> None:
        for path, value in tree.walk(state, is_special, prefix):
            if isinstance(value, tree.Plain):
                self.values.append((path, msgspec.json.encode(value.encoded)))
            elif isinstance(value, torch.Tensor):
                add_leaf(self._leaves, self._names, Leaf(path, value, id(value) in buffers))
            elif isinstance(value, PerRank):
                self.values.append((path, msgspec.json.encode({tree.PER_RANK: self._ranks})))
                self._add(value.value, (*path, rank_step(self._position)))
            elif isinstance(value, torch.nn.Module):
                own, names = module_state(value)
                named = {names[key]: item for key, item in own.items()}
                kept = dict(value.named_buffers(remove_duplicate=False))
                hooked = [own[key] for key in kept if key in own]  # a hook may have cast them
                self._add(named, path, frozenset(map(id, [*kept.values(), *hooked])))
            elif isinstance(value, torch.optim.Optimizer):
                self._optimizers.append((path, value))
            else:
                self._add(as_dict(value.state_dict()), path)


def as_dict(state: Any) -> Any:
    """An object's state dict as a plain dict, which is stored entry by entry."""
    return dict(state) if isinstance(state, Mapping) else state


def add_leaf(leaves: dict[str, Leaf], names: Names, leaf: Leaf) -> None:
    if (key := key_of(leaf.path)) in leaves:
        raise InvalidValueError(f"{leaves[key].path} and {leaf.path} are both called {key!r}")
    leaves[key] = leaf
    names.add(leaf.value, key, key_of(leaf.path[-1:]))


class Union(NamedTuple):
    """The same on every rank."""

    entries: dict[str, Entry]
    values: list[tuple[Path, Any]]


def unite(call: Call, contents: Contents, terms: Mapping[str, str]) -> Union:
    """Merges the ranks' contents, or refuses on all if they conflict. Collective."""
    answers = call.agree(terms, [contents.inventory.manifest(), contents.values])
    manifests = [Answer(answer.value[0], answer.ranks) for answer in answers]
    catalog = Catalog(manifests, call.ranks, "state", reading=True)
    versions: dict[Path, dict[bytes, list[int]]] = {}
    for (_, values), ranks in answers:
        for path, text in values:
            versions.setdefault(tuple(path), {}).setdefault(text, []).extend(ranks)
    problems = catalog.problems
    for path, texts in versions.items():
        if len(texts) > 1:
            told = [f"{name_ranks(by)}: {text.decode():.60}" for text, by in texts.items()]
            problems.append(f"{tree.name_path(path)} differs between ranks - {'; '.join(told[:4])}")
    if not problems:
        problems = _unequal_replicas(call, contents.inventory, catalog.entries)
    if problems:
        headline = f"{call.label} needs the same state from every rank that passes it{_ADVICE}:"
        raise MismatchError(list_problems(headline, problems))
    merged = [(path, msgspec.json.decode(next(iter(texts)))) for path, texts in versions.items()]
    try:
        tree.assemble({key: entry.path for key, entry in catalog.entries.items()}, merged)
    except InvalidValueError as error:
        raise MismatchError(f"between ranks, {error}{_ADVICE}") from None
    return Union(catalog.entries, merged)


def _unequal_replicas(call: Call, inventory: Inventory, entries: Mapping[str, Entry]) -> list[str]:
    """Compares the tensors that are replicas only because several ranks pass them."""
    keys = [key for key, entry in entries.items() if entry.is_presumed and entry.owner == key]
    if not keys:
        return []

    def digests() -> list[tuple[str, Box, int]]:
        found, staging = [], Staging()
        for key in filter(inventory.tensors.__contains__, keys):
            for box, view in inventory.tensors[key].shards.boxes():
                digest = xxhash.xxh3_64()
                for data in staging.stream(view):
                    digest.update(data)
                found.append((key, box, digest.intdigest()))
        return found

    versions: dict[tuple[str, str], dict[int, list[int]]] = {}
    for found, ranks in call.step(digests):
        for key, box, digest in found:
            versions.setdefault((key, str(box)), {}).setdefault(digest, []).extend(ranks)
    differing = {key: seen for (key, _), seen in versions.items() if len(seen) > 1}
    return [
        f"{name_key(key)} differs between ranks - "
        + " against ".join(map(name_ranks, list(seen.values())[:4]))
        for key, seen in differing.items()
    ]


class Share(NamedTuple):
    """A box that this rank writes."""

    key: str
    box: Box
    view: torch.Tensor


def own_shares(call: Call, inventory: Inventory, union: Union) -> list[Share]:
    """This rank's part in storing every box once. Collective."""
    alike: dict[Ranks, list[Share]] = {}
    for key, entry in union.entries.items():
        tensor = inventory.tensors.get(key)
        if entry.owner != key:
            continue
        sharding, shards = entry.sharding.reduced(), tensor and tensor.shards
        if entry.sharding.is_partial:
            whole = tensor and Shards.empty(
                fit(sharding, entry.shape)[1], entry.dtype, tensor.device
            )
            move = make_move(entry.shape, entry.sharding, sharding, entry.dtype, entry.dtype)
            Program([move]).run(call, [shards], [whole])
            shards = whole
        for box, view in shards.boxes() if shards and call.rank in sharding.mesh else ():
            if isinstance(sharding, BoxSharding):
                holders = tuple(sharding.holders[box])
            else:
                holders = _replicas(sharding, call.rank)
            alike.setdefault(holders, []).append(Share(key, box, view))
    return [
        share
        for holders, shares in alike.items()
        for share in _dealt(shares, len(holders), holders.index(call.rank))
    ]


@lru_cache(maxsize=256)
def _replicas(sharding: Sharding, rank: int) -> Ranks:
    axes = [axis for axis, placement in enumerate(sharding.placements) if placement.is_replicate()]
    return tuple(sorted(sharding.mesh.through(rank, axes).ranks)) if axes else (rank,)


def _dealt(shares: list[Share], count: int, own: int) -> Iterable[Share]:
    """Deals out what `count` ranks all hold. Only boxes too large to deal evenly are cut."""
    if count == 1:
        yield from shares
        return
    large = max(sum(share.view.nbytes for share in shares) // (4 * count), _MIN_STRIPED_BYTES)
    loads = [0] * count
    for key, box, view in sorted(shares, key=lambda share: (-share.view.nbytes, *share[:2])):
        back = tuple(-offset for offset in box.offsets)
        stripes = min(count, -(-view.nbytes // _MIN_STRIPED_BYTES)) if view.nbytes > large else 1
        for stripe in box.stripes(stripes):
            writer = loads.index(min(loads))
            loads[writer] += stripe.numel * view.itemsize
            if writer == own:
                yield Share(key, stripe, view[stripe.shifted(back).slices])
