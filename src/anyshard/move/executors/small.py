"""Runs a small program among a few ranks of one host as one exchange on their `Board`.

What such a move costs is signals and Python, not bytes. So all of its messages go at once, with one
signal to each peer; or with none, if they are posted before a vote that happens anyway.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from anyshard import settings
from anyshard.comm.call import Call
from anyshard.move.packing import Packer
from anyshard.move.transports.board import Board
from anyshard.planner.routes import routers
from anyshard.planner.schedule import Chunk, Message, Move, Schedule, lay_out

MOST_BYTES = 2 << 20  # of all the tensors, whole
MOST_RANKS = 8  # each signals every other
NO_LIMIT = 1 << 40  # as a cap, so that a pair has one message in each phase


def accepts(moves: Sequence[Move], call: Call, cap: int) -> bool:
    """Whether the moves are small, and need one leg. It is the same on every rank. Collective."""
    room = min(MOST_BYTES, cap // (4 * MOST_RANKS))
    if not 1 < len(call.ranks) <= MOST_RANKS or settings.transport() != "auto":
        return False
    for move in moves:
        if (room := room - math.prod(move.shape) * move.itemsize) < 0:
            return False
    legs = (
        routers(m.shape, m.src, m.dst, m.cast, m.into) for m in {id(m): m for m in moves}.values()
    )
    return all(len(each) <= 1 for each in legs) and call.is_one_host()


class SmallExchange:
    """One rank's part in such a program."""

    def __init__(self, plan: Schedule, peers: Sequence[int]) -> None:
        self._rank, self._zeroed = plan.rank, plan.zeroed
        self._copies: list[Chunk] = []
        self._receives: list[tuple[Message, tuple[str, int]]] = []
        sends: list[Message] = []
        for phase in plan.phases:
            self._copies += phase.copies
            for step in phase.rounds:
                sends += step.sends
                self._copies += step.copies
                self._receives += [(message, phase.reduction) for message in step.receives]
        starts, self._nbytes = lay_out(message.nbytes for message in sends)
        self._sends = list(zip(sends, starts, strict=True))
        self._starts = {
            peer: [start for message, start in self._sends if peer in message.peers]
            for peer in peers
        }
        # For each received message, where each sender has it. The first run finds that out.
        self._places: list[list[tuple[int, int]]] | None = None

    def run(self, call: Call, board: Board, packer: Packer) -> None:
        """Collective."""
        self._post(board.page(self._nbytes), packer)
        theirs = board.announce(call.channel, self._starts)
        if self._places is None:
            self._places = self._find_places(theirs)
        self.finish(board, packer)

    def can_post_early(self, board: Board) -> bool:
        """Whether the peers would need no notice to find this rank's messages, nor it theirs."""
        return self._places is not None and board.known_page(self._nbytes) is not None

    def post_early(self, board: Board, packer: Packer) -> None:
        """Before a vote. If that shows that all ranks have done so, they call `finish`."""
        self._post(board.page(self._nbytes), packer)

    def _post(self, page: torch.Tensor, packer: Packer) -> None:
        for message, start in self._sends:
            packer.pack(message, page, start)

    def _find_places(self, theirs: Mapping[int, list[int]]) -> list[list[tuple[int, int]]]:
        starts = {peer: iter(some) for peer, some in theirs.items()}
        return [
            [(peer, 0 if peer == self._rank else next(starts[peer])) for peer in message.peers]
            for message, _ in self._receives
        ]

    def finish(self, board: Board, packer: Packer) -> None:
        assert self._places is not None
        pages = board.take_turn()
        for move in self._zeroed:
            packer.clear(move)
        packer.copy(self._copies)
        for (message, reduction), places in zip(self._receives, self._places, strict=True):
            if len(places) == 1:
                ((peer, start),) = places
                packer.unpack(message, pages[peer], start)
            else:
                terms = [
                    None if peer == self._rank else pages[peer][start : start + message.nbytes]
                    for peer, start in places
                ]
                packer.reduce_packed(message, terms, reduction)
