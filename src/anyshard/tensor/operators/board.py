"""How a value, such as a seed, gets from a mesh's first rank to the others with no collective.

The first rank posts it in the job's store and goes on. There is a list of posts for each mesh,
operator and shape, which starts afresh after each of our collective calls, and the other ranks
read it in order.

A post also says how many operations its writer had made on the default process group. So one that
was made by a rank acting alone is passed over after `torch.distributed.barrier()`, too. That count
is only a hint, since Gloo counts sends and receives, which ranks need not make equally often.

A rank cannot tell whether the first is late or will never come. After a while it posts its own
value and goes on; the first rank, if it does come with a different one, raises.
"""

from __future__ import annotations

import time
import warnings
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from anyshard.comm.job import Job
from anyshard.comm.world import current_job
from anyshard.errors import MismatchError
from anyshard.geometry.mesh import Mesh
from anyshard.runtime import settings, torch_private
from anyshard.tensor.sharded import ShardedTensor

PATIENCE = 10.0  # seconds
_KEPT = 1 << 14  # posts in lists that have ended; a rank is never this far behind


class _Post(NamedTuple):
    operations: int
    value: bytes

    def encoded(self) -> bytes:
        return self.operations.to_bytes(8) + self.value

    @staticmethod
    def decoded(data: bytes) -> _Post:
        return _Post(int.from_bytes(data[:8]), bytes(data[8:]))


@dataclass
class _Board:
    """This rank's place in the lists of one mesh."""

    store: Any
    mesh: Mesh
    stamp: int = -1  # of the last collective call that all of the mesh's ranks made
    cursors: Counter[str] = field(default_factory=Counter)
    posted: list[str] = field(default_factory=list)
    ended: deque[str] = field(default_factory=deque)
    counts_agree: bool = True  # as far as this rank knows, with the first rank's
    alone_at: int | None = None  # the count at which this rank gave up waiting

    def start(self, stamp: int) -> None:
        self.stamp, self.alone_at = stamp, None
        self.cursors.clear()
        self.ended.extend(self.posted)
        self.posted.clear()
        while len(self.ended) > _KEPT:
            self.store.delete_key(self.ended.popleft())

    def key(self, kind: str, ahead: int = 0) -> str:
        return f"{self.mesh.digest}/{self.stamp}/{kind}/{self.cursors[kind] + ahead}"

    def offer(self, kind: str, own: _Post) -> _Post:
        """Posts `own`, unless the next place is taken. Returns what is there then."""
        self.posted.append(key := self.key(kind))
        self.cursors[kind] += 1
        return _Post.decoded(self.store.compare_set(key, "", own.encoded()))

    def write(self, kind: str, own: _Post) -> bytes:
        while (found := self.offer(kind, own)).operations < own.operations:
            pass  # from a rank that acted alone
        if found.value != own.value:
            raise MismatchError(
                f"another rank waited in vain for rank {self.mesh.ranks[0]} to reach {kind}, and "
                "went on with another seed. Call torch.distributed.barrier() before it, or give "
                "all ranks the same seed"
            )
        return own.value

    def read(self, kind: str, own: _Post) -> bytes:
        is_alone = self.alone_at == own.operations
        patience = 0 if is_alone else min(PATIENCE, settings.timeout())
        deadline, pause = time.monotonic() + patience, 2e-5
        seen: list[_Post] = []
        while True:
            if self.store.check([key := self.key(kind, len(seen))]):
                seen.append(post := _Post.decoded(self.store.get(key)))
                if post.operations == own.operations or not self.counts_agree:
                    self.cursors[kind] += len(seen)
                    return post.value
                if post.operations > own.operations:
                    break
            elif time.monotonic() < deadline:
                time.sleep(pause := min(pause * 1.5, 0.05))
            else:
                break
        if seen:  # no post has our count, so the counts have drifted apart
            self.counts_agree = False
            self.cursors[kind] += 1
            return seen[0].value
        if not is_alone:
            warnings.warn(
                f"rank {self.mesh.ranks[0]}, the mesh's first, has not reached {kind} after "
                f"{patience:g} s; rank {current_job().rank} goes on alone, with its own seed",
                RuntimeWarning,
                stacklevel=2,
            )
        self.alone_at = own.operations
        return self.offer(kind, own).value


_boards: WeakKeyDictionary[Job, dict[str, _Board]] = WeakKeyDictionary()


def first_ranks(own: bytes, x: ShardedTensor, what: str) -> bytes:
    """The value that the first rank of the mesh of `x` passes, or passed, for `what`."""
    peers, mesh = current_job(), x._sharding.mesh
    if mesh.size() == 1 or peers.rank not in mesh or (store := peers.board()) is None:
        return own
    board = _boards.setdefault(peers, {}).setdefault(mesh.digest, _Board(store, mesh))
    members = set(mesh.ranks)
    stamp = max((s for ranks, s in peers.stamps.items() if members.issubset(ranks)), default=0)
    if stamp != board.stamp:
        board.start(stamp)
    kind, post = f"{what} of shape {tuple(x.shape)}", _Post(torch_private.operations_so_far(), own)
    value: bytes = (board.write if peers.rank == mesh.ranks[0] else board.read)(kind, post)
    return value
