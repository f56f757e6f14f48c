"""Gets a value, such as a seed, from a mesh's first rank to the others, with no collective call.

Each mesh has a log in the job's store. The first rank appends a post for each fill and goes on.
The others read the log in order, and use the oldest unused post for a fill of that kind and shape.
The last to read a post deletes it, so the store holds only what some rank has yet to read.

A fill that only some ranks make leaves a post that the others must not use. So a new log starts
after each of our collective calls. PyTorch's barriers are noticed by a count: a post says how many
operations its writer had started on the default process group, and one with a lower count is
skipped. Gloo also counts sends and receives, so counts may drift apart; they are then ignored.

A rank cannot tell whether the first is late or will never come. After a while it posts its own
value and goes on. If the first rank then comes with a different one, it raises.
"""

from __future__ import annotations

import threading
import time
import warnings
from collections import defaultdict, deque
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from anyshard import settings
from anyshard.comm.job import Job
from anyshard.comm.world import current_job
from anyshard.errors import MismatchError
from anyshard.geometry.mesh import Mesh
from anyshard.runtime import (
    c10d_private,
)
from anyshard.tensor.sharded import ShardedTensor

PATIENCE = 10.0  # seconds


class _Post(NamedTuple):
    rank: int
    operations: int  # started on the default process group
    kind: str
    value: bytes


class _Log:
    """This rank's place in a mesh's log, and the posts that it has read but not used."""

    def __init__(self, store: Any, mesh: Mesh, rank: int) -> None:
        self._store, self._mesh, self._rank = store, mesh, rank
        self._stamp = self._position = 0
        self._unused: defaultdict[str, deque[_Post]] = defaultdict(deque)
        self._counts_agree = True  # with the first rank's, as far as this rank knows
        self._gave_up_at: int | None = None  # a count of operations
        self._lock = threading.Lock()

    def exchange(self, stamp: int, own: _Post) -> bytes:
        """The first rank's value. `stamp` names the last call that all of the mesh's ranks made."""
        with self._lock:
            if stamp != self._stamp:
                self._restart(stamp)
            return self._send(own) if self._rank == self._mesh.ranks[0] else self._receive(own)

    def _restart(self, stamp: int) -> None:
        """Deletes the unread end of the log. Every rank has left it, by making a call since."""
        for position in reversed(range(self._position)):
            if not self._store.delete_key(self._key(position)):
                break
            self._store.delete_key(f"{self._key(position)}/readers")
        self._stamp, self._position, self._gave_up_at = stamp, 0, None
        self._unused.clear()

    def _send(self, own: _Post) -> bytes:
        while (post := self._take_or_post(own)).operations < own.operations:
            pass  # from a rank that acted alone
        if post.value != own.value:
            raise MismatchError(
                f"another rank waited in vain for rank {self._rank} to reach {own.kind}, and "
                "went on with another seed. Call torch.distributed.barrier() before it, or give "
                "all ranks the same seed"
            )
        return own.value

    def _receive(self, own: _Post) -> bytes:
        has_given_up = self._gave_up_at == own.operations
        patience = 0 if has_given_up else min(PATIENCE, settings.timeout())
        if posts := self._wait(own, patience):
            self._counts_agree &= any(post.operations == own.operations for post in posts)
            while self._counts_agree and posts[0].operations != own.operations:
                posts.popleft()
            return posts.popleft().value
        if not has_given_up:
            warnings.warn(
                f"rank {self._mesh.ranks[0]}, the mesh's first, has not reached {own.kind} after "
                f"{patience:g} s; rank {self._rank} goes on alone, with its own seed",
                RuntimeWarning,
                stacklevel=2,
            )
        self._gave_up_at = own.operations
        return self._take_or_post(own).value

    def _wait(self, own: _Post, patience: float) -> deque[_Post]:
        """The unused posts of this kind, once one is recent enough or patience has run out."""
        posts, deadline, pause = self._unused[own.kind], time.monotonic() + patience, 2e-5
        oldest = own.operations if self._counts_agree else 0
        while not posts or posts[-1].operations < oldest:
            if self._store.check([key := self._key(self._position)]):
                self._advance(self._store.get(key))
            elif time.monotonic() < deadline:
                time.sleep(pause := min(pause * 1.5, 0.05))
            else:
                break
        return posts

    def _take_or_post(self, own: _Post) -> _Post:
        """Uses up the oldest post of this kind, after appending `own` if the log has none."""
        posts, data = self._unused[own.kind], msgspec.msgpack.encode(own)
        while not posts:
            self._advance(self._store.compare_set(self._key(self._position), "", data))
        return posts.popleft()

    def _advance(self, data: bytes) -> None:
        """Moves past the next post, which is `data`, and deletes it if all others have too."""
        key, post = self._key(self._position), msgspec.msgpack.decode(data, type=_Post)
        self._unused[post.kind].append(post)
        self._position += 1
        if (
            post.rank != self._rank
            and self._store.add(f"{key}/readers", 1) == self._mesh.size() - 1
        ):
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/readers")

    def _key(self, position: int) -> str:
        return f"{self._mesh.digest}/{self._stamp}/{position}"


_logs: WeakKeyDictionary[Job, dict[str, _Log]] = WeakKeyDictionary()


def value_of_first_rank(own: bytes, x: ShardedTensor, what: str) -> bytes:
    """The value that the first rank of the mesh of `x` passes, or passed, for `what`."""
    job, mesh = current_job(), x._sharding.mesh
    if mesh.size() == 1 or job.rank not in mesh or (store := job.notes()) is None:
        return own
    log = _logs.setdefault(job, {}).setdefault(mesh.digest, _Log(store, mesh, job.rank))
    members = set(mesh.ranks)
    stamp = max((s for ranks, s in job.stamps.items() if members.issubset(ranks)), default=0)
    kind = f"{what} of shape {tuple(x.shape)}"
    return log.exchange(stamp, _Post(job.rank, c10d_private.operations_so_far(), kind, own))
