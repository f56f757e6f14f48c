"""`Board`: shared memory on which a few ranks of one host post small messages for each other.

Each rank has two pages, and writes to them in turn. In an *exchange*, every rank writes one, tells
all the others, and reads theirs. Nobody says when it is done reading: a rank that is heard from in
the next exchange has finished with this one, so by the time a page's turn comes again, it is free.
"""

from __future__ import annotations

from collections.abc import Mapping

import msgspec
import torch

from anyshard.comm import votes
from anyshard.comm.call_channel import CallChannel
from anyshard.comm.connections import Kind
from anyshard.runtime import segments

_SMALLEST_PAGE = 64 << 10


class _Notice(msgspec.Struct, array_like=True):
    starts: list[int]  # of the messages for the rank that gets the notice
    new_page: int = 0  # the number under which it is exported, if the peers have yet to map it


_decode_notice = msgspec.msgpack.Decoder(_Notice).decode


class Board:
    """This rank's two pages, and its mappings of the other ranks'."""

    name = "shared memory"

    def __init__(self, peers: list[int]) -> None:
        self._peers, self._turn = peers, 0
        self._own: list[torch.Tensor | None] = [None, None]
        self._theirs: list[dict[int, torch.Tensor]] = [{}, {}]
        self._is_new = [False, False]

    def known_page(self, nbytes: int) -> torch.Tensor | None:
        """The page for the next exchange, if it is large enough and the peers have mapped it."""
        page = self._own[self._turn]
        is_usable = page is not None and page.numel() >= nbytes and not self._is_new[self._turn]
        return page if is_usable else None

    def page(self, nbytes: int) -> torch.Tensor:
        """The page for the next exchange, which is replaced if it is too small."""
        if (page := self.known_page(nbytes)) is None:
            size = max(1 << (nbytes - 1).bit_length(), _SMALLEST_PAGE)
            page = self._own[self._turn] = segments.Segment.create(size).bytes
            self._is_new[self._turn] = True
        return page

    def announce(
        self, channel: CallChannel, starts: Mapping[int, list[int]]
    ) -> dict[int, list[int]]:
        """Tells each peer where its messages start, and returns where this rank's do.

        Collective.
        """
        page, is_new = self._own[self._turn], self._is_new[self._turn]
        assert page is not None
        for peer in self._peers:
            exported = channel.connections.export(peer, page.untyped_storage()) if is_new else None
            notice = _Notice(starts[peer], 0 if exported is None else exported.number)
            channel.send(peer, Kind.FILLED, votes.encode(notice))
        theirs = {}
        for peer, data in channel.receive(self._peers, Kind.FILLED).items():
            notice = _decode_notice(data)
            theirs[peer] = notice.starts
            if notice.new_page:
                self._theirs[self._turn][peer] = channel.attached(peer, notice.new_page)
                channel.send(peer, Kind.EMPTIED)
        if is_new:  # a page that the peers have mapped stays theirs to read, even if this rank ends
            channel.receive(self._peers, Kind.EMPTIED)
            self._is_new[self._turn] = False
        return theirs

    def take_turn(self) -> Mapping[int, torch.Tensor]:
        """Ends an exchange in which all ranks have been heard from. Returns the peers' pages."""
        self._turn = 1 - self._turn
        return self._theirs[1 - self._turn]
