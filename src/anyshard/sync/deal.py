"""The plan of a pull, which every rank of both jobs works out alike from the same documents."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from anyshard.errors import InvalidValueError, MismatchError, list_problems
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import make_move, named_dtype
from anyshard.move.program import Program
from anyshard.rules import Resolution, Rule, as_rules, resolve
from anyshard.state.describe import Entry
from anyshard.state.match import Pair, pair, pairs_for
from anyshard.state.walk import name_key


class Request(msgspec.Struct, frozen=True):
    """How a subscriber wants a publication."""

    rules: list[dict[str, Any]]
    max_buffer_bytes: int
    verify: bool
    strict: bool = True
    skip_unchanged: bool = False
    dtype: str | None = None  # of a stream's floating-point tensors


class Load:
    """Tensors that move together.

    When relayed, a target's replicas each get a share from the publisher and then swap shares, so
    that the publisher sends each element once.
    """

    def __init__(self, pairs: Sequence[Pair], want: Mapping[str, Entry], is_relayed: bool) -> None:
        self.pairs = pairs
        self.sources, self.targets = [p.source for p in pairs], [p.target for p in pairs]
        shardings = {p.move.dst for p in pairs}
        shares = {s: s.without_replicas() if is_relayed else s for s in shardings}
        self.program = Program([p.move._replace(dst=shares[p.move.dst]) for p in pairs])
        entries = {key: want[key] for key in self.targets}
        relays = {
            key: make_move(e.shape, shares[e.sharding], e.sharding, e.dtype, e.dtype)
            for key, e in entries.items()
            if shares[e.sharding] != e.sharding
        }
        self.relayed, self.relay = list(relays), Program(list(relays.values()))


class Deal:
    """`want` is None for a stream: then `everyone` gets whole tensors, a load at a time."""

    def __init__(
        self,
        have: Mapping[str, Entry],
        want: Mapping[str, Entry] | None,
        request: Request,
        everyone: Sharding,
        is_relayed: bool,
    ) -> None:
        rules = as_rules(request.rules)
        self.request, self._is_relayed = request, is_relayed
        self.want = _wholes(have, rules, request.dtype, everyone) if want is None else want
        pairs, found = pair(have, self.want, rules)
        if request.strict:
            _check_nothing_is_left(have, pairs, found)
        self.rivals = pairs_for(_rivals(have, self.want, found), have, self.want, found)
        for key, entry in self.want.items():
            if entry.sharding.is_partial:
                raise InvalidValueError(f"the target {name_key(key)} cannot be partial")
        for source, _, move in pairs:
            if request.verify and move.src.is_partial:
                raise InvalidValueError(f"{name_key(source)} is partial, so it can't be verified")
        # A stream's tensors take half of the cap, and staging the other half.
        self.cap = request.max_buffer_bytes // (2 if want is None else 1)
        groups = [pairs] if want is not None else _buckets(pairs, self.want, self.cap)
        self.loads = [Load(group, self.want, is_relayed) for group in groups]
        self._last_part: tuple[Collection[str], Load] | None = None

    def part(self, targets: Collection[str]) -> Load:
        """The load that fills just these targets."""
        if self._last_part is None or self._last_part[0] != targets:
            pairs = [p for p in self.loads[0].pairs if p.target in targets]
            self._last_part = targets, Load(pairs, self.want, self._is_relayed)
        return self._last_part[1]


def _wholes(
    have: Mapping[str, Entry], rules: Sequence[Rule], dtype: str | None, everyone: Sharding
) -> dict[str, Entry]:
    wholes = {}
    for key, view in resolve(
        rules, {key: entry.shape for key, entry in have.items()}
    ).views.items():
        own = have[view.links[0][0]].dtype if view.links else next(iter(have.values())).dtype
        wanted = named_dtype(dtype) if dtype and own.is_floating_point else own
        wholes[key] = Entry((key,), view.shape, wanted, everyone, key, False)
    return wholes


def _check_nothing_is_left(
    have: Mapping[str, Entry], pairs: Sequence[Pair], found: Resolution
) -> None:
    """A source may go unused only if it is tied to one that is used."""
    used = {have[p.source].owner for p in pairs}
    tied = {key for key, entry in have.items() if entry.owner in used} - {p.source for p in pairs}
    left = [key for key, view in found.unused.items() if not tied >= {s for s, _ in view.links}]
    if left:
        headline = (
            "the subscriber has no place for these; add an Ignore rule, or pass strict=False:"
        )
        raise MismatchError(list_problems(headline, list(map(name_key, left))))


def _rivals(have: Mapping[str, Entry], want: Mapping[str, Entry], found: Resolution) -> list[str]:
    """The keys of tied targets whose sources are not tied, and so might differ."""
    origins: dict[str, dict[Hashable, str]] = {}
    for key, view in found.views.items():
        origin = tuple((have[source].owner, link) for source, link in view.links)
        origins.setdefault(want[key].owner, {})[origin] = key
    return [key for keys in origins.values() if len(keys) > 1 for key in keys.values()]


def _buckets(pairs: Sequence[Pair], want: Mapping[str, Entry], limit: int) -> Iterator[list[Pair]]:
    """Runs of whole targets of at most `limit` bytes. A larger target goes alone."""
    bucket: list[Pair] = []
    size = 0
    for each in pairs:
        if not bucket or bucket[-1].target != each.target:
            nbytes = math.prod(want[each.target].shape) * want[each.target].dtype.itemsize
            if bucket and size + nbytes > limit:
                yield bucket
                bucket, size = [], 0
            size += nbytes
        bucket.append(each)
    yield bucket
