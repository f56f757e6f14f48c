"""What a pull can check: that the values arrived, and which of them need not be sent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import xxhash

from anyshard.comm.call import Call
from anyshard.errors import MismatchError, list_problems
from anyshard.move.checksums import checksum
from anyshard.move.shards import Shards
from anyshard.state.fingerprint import add_up, shares
from anyshard.state.sent_fingerprints import SentFingerprints
from anyshard.state.walk import name_key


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
