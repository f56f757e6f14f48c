"""What a pull can check: that the values arrived, and which of them need not be sent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
import xxhash

from anyshard.comm.call import Call
from anyshard.errors import MismatchError, list_problems
from anyshard.geometry.box import Box
from anyshard.move.checksums import checksum
from anyshard.move.shards import Shards
from anyshard.state.describe import GlobalTensor
from anyshard.state.fingerprint import Residues, Shares, add_up, residues, shares
from anyshard.state.match import Pair
from anyshard.state.transfer_program import RunOptions, TransferProgram
from anyshard.state.walk import name_key


class SentFingerprints:
    """Adds up the fingerprints that targets will have, from what is sent to them."""

    def __init__(self, call: Call, want: Mapping[str, GlobalTensor]) -> None:
        self.call, self.want = call, want
        self._shares: Shares = {}

    @torch.inference_mode()
    def add(self, pairs: Sequence[Pair], sources: Mapping[str, Shards]) -> None:
        for pair in pairs:
            if self.call.rank in pair.move.src.mesh:  # a module's buffer is sent by one rank alone
                target = self.want[pair.target]
                for box, view in _as_in_target(pair, sources.get(pair.source)):
                    share = residues(view, box, target.shape, target.dtype)
                    self._shares.setdefault(pair.target, []).append((box, share))

    def totals(self) -> dict[str, Residues]:
        """Each target's expected fingerprint, summed over the ranks. Collective."""
        return add_up(self.call, lambda: self._shares, "replicas differ in the publisher:")


def check_landed(
    sent: SentFingerprints, keys: Sequence[str], targets: Mapping[str, Shards]
) -> None:
    """Compares the fingerprints of the sources, after rules and casts, with the targets'."""
    before = sent.totals()
    after = add_up(
        sent.call,
        lambda: {key: shares(targets[key], sent.want[key].shape) for key in keys if key in targets},
        "replicas differ in the subscriber:",
    )
    if wrong := [name_key(key) for key in keys if before.get(key) != after.get(key)]:
        headline = "what landed is not what was sent; did something write to these meanwhile?"
        raise MismatchError(list_problems(headline, wrong))


def check_ties(
    call: Call,
    transfer: TransferProgram,
    want: Mapping[str, GlobalTensor],
    sources: Mapping[str, Shards],
) -> None:
    """Refuses to fill one tied target from sources that differ."""
    sent, first = SentFingerprints(call, want), dict[str, tuple[str, Residues]]()
    transfer.run(call, sources, {}, RunOptions(on_sending=sent.add, delivers=False))
    for key, total in sent.totals().items():
        other, expected = first.setdefault(want[key].owner, (key, total))
        if total != expected:
            raise MismatchError(
                f"{other!r} and {key!r} are one tied tensor in the subscriber, but differ in the "
                "publisher; untie them, or add an Ignore rule for one"
            )


def _as_in_target(pair: Pair, source: Shards | None) -> Iterator[tuple[Box, torch.Tensor]]:
    """This rank's boxes of a source, placed and turned as they will be in the target."""
    if source:
        for box, view in source.boxes():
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
    """Finds the tensors that are no longer as they were after this joint job's last pull.

    Both ends go by checksums of the bytes: version counters miss writes through `.data`, and an
    address says nothing of a target that was allocated anew.
    """

    def __init__(self) -> None:
        self._after_last: dict[str, int] = {}
        self._now: dict[str, int] = {}

    def find(
        self,
        call: Call,
        links: Sequence[tuple[str, str]],
        own: Mapping[str, Shards],
        is_source: bool,
    ) -> set[str]:
        """The targets to fill, given each with the sources that it depends on. Collective."""
        keys = [source if is_source else target for source, target in links]
        self._now = {key: _checksum(own[key]) for key in dict.fromkeys(keys) if key in own}
        changed = [
            index
            for index, key in enumerate(keys)
            if key in self._now and self._now[key] != self._after_last.get(key)
        ]
        self._after_last = {}
        return {links[i][1] for indices, _ in call.gather(changed, list[int]) for i in indices}

    def record(self, filled: Mapping[str, Shards]) -> None:
        """Remembers the checksums after a pull that succeeded, and wrote `filled` on this rank."""
        self._after_last = self._now | {key: _checksum(s) for key, s in filled.items()}


def content_digest(tensors: Mapping[str, Shards]) -> bytes:
    """A digest of all this rank's bytes, by which others know a true copy of them."""
    return xxhash.xxh3_128_digest(
        repr([_checksum(tensors[key]) for key in sorted(tensors)]).encode()
    )


def _checksum(shards: Shards) -> int:
    """A digest of this rank's bytes. Faster than a fingerprint, but varies by sharding."""
    checksums = [checksum(part) for part in shards.parts if part.numel()]
    return xxhash.xxh3_128_intdigest(repr(checksums).encode())
