"""What a pull can check: that the values arrived, and which of them need not be sent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
import xxhash

from anyshard.comm.call import Call
from anyshard.errors import MismatchError, list_problems
from anyshard.geometry.box import Box
from anyshard.move.shards import Shards
from anyshard.runtime import memory
from anyshard.state.describe import GlobalTensor
from anyshard.state.fingerprint import Residues, Shares, add_up, residues, shares
from anyshard.state.match import Pair
from anyshard.state.walk import name_key


def check_landed(
    call: Call,
    pairs: Sequence[Pair],
    want: Mapping[str, GlobalTensor],
    sources: Mapping[str, Shards],
    targets: Mapping[str, Shards],
) -> None:
    """Compares the fingerprints of the sources, after rules and casts, with the targets'."""
    keys = dict.fromkeys(pair.target for pair in pairs)
    before = _as_sent(call, pairs, want, sources)
    after = add_up(
        call,
        lambda: {key: shares(targets[key], want[key].shape) for key in keys if key in targets},
        "replicas differ in the subscriber:",
    )
    if wrong := [name_key(key) for key in keys if before.get(key) != after.get(key)]:
        headline = "what landed is not what was sent; did something write to these meanwhile?"
        raise MismatchError(list_problems(headline, wrong))


def check_ties(
    call: Call,
    pairs: Sequence[Pair],
    want: Mapping[str, GlobalTensor],
    sources: Mapping[str, Shards],
) -> None:
    """Refuses to fill one tied target from sources that differ."""
    first: dict[str, tuple[str, Residues]] = {}
    for key, total in _as_sent(call, pairs, want, sources).items():
        other, expected = first.setdefault(want[key].owner, (key, total))
        if total != expected:
            raise MismatchError(
                f"{other!r} and {key!r} are one tied tensor in the subscriber, but differ in the "
                "publisher; untie them, or add an Ignore rule for one"
            )


def _as_sent(
    call: Call,
    pairs: Sequence[Pair],
    want: Mapping[str, GlobalTensor],
    sources: Mapping[str, Shards],
) -> dict[str, Residues]:
    """The residues that each target will have. Collective."""

    def own_shares() -> Shares:
        found: Shares = {}
        for pair in pairs:
            if call.rank not in pair.move.src.mesh:  # a module's buffer is sent by one rank alone
                continue
            target = want[pair.target]
            for box, view in _as_in_target(pair, sources.get(pair.source)):
                share = residues(view, box, target.shape, target.dtype)
                found.setdefault(pair.target, []).append((box, share))
        return found

    return add_up(call, own_shares, "replicas differ in the publisher:")


def _as_in_target(pair: Pair, source: Shards | None) -> Iterator[tuple[Box, torch.Tensor]]:
    """This rank's boxes of a source, placed and turned as they will be in the target."""
    for box, view in source.boxes() if source else ():
        if pair.move.into is None:
            yield box, view
        elif (there := pair.move.into[1].to_target(box)) is not None:
            box_map = pair.move.into[1]
            part = box_map.to_source(there)
            assert part is not None
            view = view[part.relative_to(box).slices]
            order = sorted(range(view.ndim), key=box_map.dims.__getitem__)
            yield there, view.permute(order).view(there.sizes)


class Changes:
    """Finds the tensors that are no longer as they were after this bridge's last pull.

    Both ends go by checksums of the bytes: version counters miss writes through `.data`, and an
    address says nothing of a target that was allocated anew.
    """

    def __init__(self) -> None:
        self._after_last: dict[str, int] = {}
        self._now: dict[str, int] = {}

    def find(
        self, call: Call, pairs: Sequence[Pair], own: Mapping[str, Shards], is_source: bool
    ) -> set[str]:
        """The targets to fill. Collective."""
        keys = [pair.source if is_source else pair.target for pair in pairs]
        self._now = {key: _checksum(own[key]) for key in dict.fromkeys(keys) if key in own}
        changed = [
            index
            for index, key in enumerate(keys)
            if key in self._now and self._now[key] != self._after_last.get(key)
        ]
        self._after_last = {}
        return {pairs[i].target for indices, _ in call.gather(changed, list[int]) for i in indices}

    def record(self, filled: Mapping[str, Shards]) -> None:
        """Remembers the checksums after a pull that succeeded, and wrote `filled` on this rank."""
        self._after_last = self._now | {key: _checksum(s) for key, s in filled.items()}


def _checksum(shards: Shards) -> int:
    """A digest of this rank's bytes. Faster than a fingerprint, but varies by sharding."""
    digest = xxhash.xxh3_128()
    for part in (part for part in shards.parts if part.numel()):
        if memory.is_plain_memory(part):
            digest.update(memory.bytes_of(part))
        else:
            digest.update(repr(residues(part.detach(), Box.whole(part.shape), part.shape)).encode())
    return digest.intdigest()
