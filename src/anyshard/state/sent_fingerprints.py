"""The fingerprints that targets would have after a move, worked out from its sources."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch

from anyshard.comm.call import Call
from anyshard.errors import MismatchError
from anyshard.geometry.box import Box
from anyshard.move.shards import Shards
from anyshard.state.describe import GlobalTensor
from anyshard.state.fingerprint import Residues, Shares, add_up, residues
from anyshard.state.match import Pair
from anyshard.state.transfer_program import RunOptions, TransferProgram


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
        return add_up(self.call, lambda: self._shares, "replicas differ in the source:")


def check_ties(
    call: Call,
    transfer: TransferProgram,
    want: Mapping[str, GlobalTensor],
    sources: Mapping[str, Shards],
) -> None:
    """Refuses to fill one tied target from sources that differ. Collective."""
    sent, first = SentFingerprints(call, want), dict[str, tuple[str, Residues]]()
    transfer.run(call, sources, {}, RunOptions(on_sending=sent.add, delivers=False))
    for key, total in sent.totals().items():
        other, expected = first.setdefault(want[key].owner, (key, total))
        if total != expected:
            raise MismatchError(
                f"{other!r} and {key!r} are one tied tensor in the target, but differ in the "
                "source; untie them, or add an Ignore rule for one"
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
