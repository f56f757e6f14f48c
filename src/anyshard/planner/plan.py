"""`plan`: what a move would cost, worked out with no processes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.geometry.box import as_int, as_sizes
from anyshard.geometry.sharding import Sharding
from anyshard.planner.costs import bytes_received
from anyshard.planner.routes import routers
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, Move, Schedule, check_cap, schedule


class Plan:
    """A move of one tensor. Each rank's part is worked out only when it is asked for."""

    def __init__(self, move: Move, max_buffer_bytes: int) -> None:
        self._move, self._cap = move, check_cap(max_buffer_bytes)
        self._legs = routers(move.shape, move.src, move.dst, move.cast)

    def split_sizes(self, rank: int) -> tuple[list[int], list[int]]:
        """The elements that `rank` sends to, and receives from, each rank from 0 on.

        What it keeps counts as sent to itself, as in `all_to_all_single`.
        """
        world = 1 + max(rank, max(self._move.src.mesh.ranks), max(self._move.dst.mesh.ranks))
        sent, received = [0] * world, [0] * world
        for leg, router in enumerate(self._legs):
            routes = router.routes(rank)
            for peer, cells in routes.sends.items():
                sent[peer] += sum(cell.box.numel for cell in cells)
            for senders, cells in routes.receives.items():
                for peer in senders:
                    if peer != rank or leg == 0:
                        received[peer] += sum(cell.box.numel for cell in cells)
        sent[rank] = received[rank]
        return sent, received

    @cached_property
    def bytes_moved(self) -> int:
        """The bytes that travel between different ranks, over all ranks."""
        return bytes_received([self._move]).total()

    def schedule(self, rank: int) -> Schedule:
        """The messages and rounds of `rank`."""
        return schedule([self._move], rank, self._cap)

    def __repr__(self) -> str:
        return f"Plan({self._move.shape} from {self._move.src} to {self._move.dst})"


def plan(
    shape: Sequence[int],
    src: Sharding,
    dst: Sharding,
    itemsize: int = 4,
    *,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
) -> Plan:
    """Plans the move of a tensor of `shape` from one sharding to another. Not collective."""
    for sharding in (src, dst):
        if not isinstance(sharding, Sharding):
            raise InvalidTypeError(f"expected Sharding(mesh, placements), not {sharding!r}")
    if as_int(itemsize, "itemsize") < 1:
        raise InvalidValueError(f"itemsize is an element's size in bytes: got {itemsize}")
    return Plan(Move(as_sizes(shape, "a shape"), src, dst, itemsize), max_buffer_bytes)
