"""What a pull can check: that the values arrived, and which of them need not be sent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from anyshard.comm.call import Call
from anyshard.errors import MismatchError, list_problems
from anyshard.geometry.box import Box
from anyshard.move.shards import Shards
from anyshard.state import residues
from anyshard.state.describe import Entry
from anyshard.state.fingerprint import combine_shares
from anyshard.state.match import Pair
from anyshard.state.residues import Residues
from anyshard.state.walk import name_key
from anyshard.sync.deal import Deal, Load


def verify(
    call: Call,
    load: Load,
    want: Mapping[str, Entry],
    sources: Mapping[str, Shards],
    targets: Mapping[str, Shards],
) -> None:
    """Compares the fingerprints of the sources, after rules and casts, with the targets'."""
    keys = list(dict.fromkeys(load.targets))
    before = _as_sent(call, load.pairs, want, sources)
    with torch.inference_mode():
        landed = {k: residues.shares(targets[k], want[k].shape) for k in keys if k in targets}
    after = combine_shares(call.gather(landed), " in the subscriber")
    if wrong := [name_key(key) for key in keys if before.get(key) != after.get(key)]:
        headline = "what landed is not what was sent; did something write to these meanwhile?"
        raise MismatchError(list_problems(headline, wrong))


def check_ties(call: Call, deal: Deal, sources: Mapping[str, Shards]) -> None:
    """Refuses to fill one tied target from sources that differ."""
    first: dict[str, tuple[str, Residues]] = {}
    for key, total in _as_sent(call, deal.rivals, deal.want, sources).items():
        other, expected = first.setdefault(deal.want[key].owner, (key, total))
        if total != expected:
            raise MismatchError(
                f"{other!r} and {key!r} are one tied tensor in the subscriber, but differ in the "
                "publisher; untie them, or add an Ignore rule for one"
            )


def _as_sent(
    call: Call, pairs: Iterable[Pair], want: Mapping[str, Entry], sources: Mapping[str, Shards]
) -> dict[str, Residues]:
    """The residues that each target will have. Collective."""
    shares: dict[str, list[Any]] = {}
    with torch.inference_mode():
        for each in pairs:
            shape, dtype = want[each.target][1:3]
            for box, view in _as_in_target(each, sources.get(each.source)):
                share = residues.residues(view, box, shape, dtype)
                shares.setdefault(each.target, []).append((box, share))
    return combine_shares(call.gather(shares), " in the publisher")


def _as_in_target(each: Pair, source: Shards | None) -> Iterator[tuple[Box, torch.Tensor]]:
    """This rank's boxes of a source, placed and turned as they will be in the target."""
    for box, view in source.boxes() if source else ():
        if each.move.into is None:
            yield box, view
        elif (there := each.move.into[1].to_target(box)) is not None:
            link = each.move.into[1]
            part = link.to_source(there)
            assert part is not None
            view = view[part.shifted(tuple(-offset for offset in box.offsets)).slices]
            order = sorted(range(view.ndim), key=link.dims.__getitem__)
            yield there, view.permute(order).view(there.sizes)


class Changes:
    """Finds the tensors that are no longer as they were after this bridge's last pull.

    Both ends go by checksums of the bytes: version counters miss writes through `.data`, and an
    address says nothing of a target that was allocated anew.
    """

    def __init__(self) -> None:
        self._after_last: dict[str, int] = {}
        self._now: dict[str, int] = {}

    def find(self, call: Call, load: Load, own: Mapping[str, Shards], is_source: bool) -> set[str]:
        """The targets to fill. Collective."""
        keys = load.sources if is_source else load.targets
        self._now = {key: residues.checksum(own[key]) for key in dict.fromkeys(keys) if key in own}
        changed = [
            index
            for index, key in enumerate(keys)
            if key in self._now and self._now[key] != self._after_last.get(key)
        ]
        self._after_last = {}
        return {load.targets[index] for answer in call.gather(changed) for index in answer.value}

    def record(self, filled: Mapping[str, Shards]) -> None:
        """After a pull that went well, with the targets that it wrote on this rank."""
        self._after_last = self._now | {key: residues.checksum(s) for key, s in filled.items()}
