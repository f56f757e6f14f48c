"""`Replicas`: compares, at every transfer, the sources that several ranks pass as one tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import xxhash

from anyshard.comm.call import Call
from anyshard.move.checksums import host_checksum, queued_checksum
from anyshard.state.describe import GlobalTensor, LocalState
from anyshard.state.fingerprint import check_presumed_replicas

Checksums = dict[str, int]  # one for all the boxes that the same ranks hold


class Replicas:
    """Those of `tensors` that count as replicas only because several ranks pass them.

    Each rank puts its `checksums` in the vote that starts the call, so equal replicas cost no
    further vote.
    """

    def __init__(self, tensors: Mapping[str, GlobalTensor]) -> None:
        self._tensors = {key: tensor for key, tensor in tensors.items() if tensor.is_presumed}
        self._groups: dict[str, list[str]] | None = None

    def _grouped(self, local: LocalState) -> dict[str, list[str]]:
        """This rank's keys, by a name that the ranks with the same boxes give them too."""
        if self._groups is None:
            by_sharding: dict[object, list[str]] = {}
            for key, tensor in self._tensors.items():
                if key in local.shards:
                    by_sharding.setdefault(tensor.sharding.digest, []).append(key)
            self._groups = {}
            for digest, keys in by_sharding.items():
                for key in keys:
                    boxes = [piece.box for piece in local.shards[key].holding.pieces]
                    name = xxhash.xxh3_64_hexdigest(repr((digest, boxes)).encode())
                    self._groups.setdefault(name, []).append(key)
        return self._groups

    def checksums(self, local: LocalState) -> Checksums:
        """Checksums of this rank's replicas. With some on an accelerator, the host waits."""
        found = {}
        for name, keys in self._grouped(local).items():
            parts = [part for key in keys for part in local.shards[key].parts if part.numel()]
            sums = [host_checksum(part) for part in parts if part.is_cpu]
            if queued := [queued_checksum(part) for part in parts if not part.is_cpu]:
                sums += torch.stack([each.to(queued[0].device) for each in queued]).tolist()
            found[name] = xxhash.xxh3_64_intdigest(repr(sums).encode())
        return found

    def check(self, call: Call, local: LocalState, votes: Sequence[Checksums | None]) -> None:
        """Raises on every rank if replicas differ. Collective.

        Checksums also differ between kinds of devices, so a mismatch only starts the full
        comparison, which names the tensor and the ranks.
        """
        if self._tensors and not _all_equal(votes):
            check_presumed_replicas(call, local, self._tensors)


def _all_equal(votes: Sequence[Checksums | None]) -> bool:
    first: Checksums = {}
    return all(
        vote is not None and all(first.setdefault(name, own) == own for name, own in vote.items())
        for vote in votes
    )
