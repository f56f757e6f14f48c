"""`WriteLog`: takes what was written to unsharded parameters to the shards.

Each rank keeps only its own part of a write, so all of them must have written the same. They
compare their logs in a vote, and if those differ, the writes are undone.
"""

from __future__ import annotations

import warnings

import torch
import xxhash

from anyshard.fsdp.plan_entry import PlanEntry
from anyshard.move.checksums import checksum

_MOST_NAMES = 6  # of parameters, in an error


class WriteLog:
    """The writes to unsharded parameters that one set of ranks has yet to compare."""

    def __init__(self) -> None:
        self._checksums: dict[str, str] = {}  # by the parameter's description
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []  # views, and what they held
        self.problem = ""  # why some write cannot be kept

    @torch.no_grad()
    def keep(self, entry: PlanEntry, unsharded: torch.Tensor, has_shard_changed: bool) -> None:
        if unsharded.shape != entry.shape:
            self.problem = (
                f"the shape of {entry.description} was changed from {entry.shape} to "
                f"{tuple(unsharded.shape)}. Change it before fully_shard"
            )
            return
        self._checksums[entry.description] = f"{checksum(unsharded) % (1 << 64):x}"
        if entry.dtype.itemsize < entry.parameter.dtype.itemsize:
            warnings.warn(
                f"{entry.description} was written to while it was unsharded in {entry.dtype}, so "
                "the new values have only that precision. For more, call reshard() and write to "
                "the shard",
                stacklevel=1,
            )
        for box, view in entry.shards().boxes():
            new = unsharded[box.slices].to(view.device)
            # Elements that were only cast, not written, keep their precision.
            is_same = new == view.to(new.dtype)
            if not has_shard_changed:
                self._earlier.append((view, view.clone()))
                view.copy_(torch.where(is_same, view, new))
            elif not is_same.all():  # it is, if each of two units that share it got the same write
                self.problem = (
                    f"{entry.description} was written to while it was unsharded, and so was its "
                    "shard. Call reshard() between the two"
                )

    def summary(self) -> tuple[str, int]:
        """The parameters in words, and a digest that is equal on ranks that wrote the same."""
        found = sorted(self._checksums.items())
        names = [f"{name} (checksum {digest[:6]})" for name, digest in found[:_MOST_NAMES]]
        if len(found) > _MOST_NAMES:
            names.append(f"{len(found) - _MOST_NAMES} more")
        words = ", ".join(names) or "nothing"
        if self.problem:
            words = f"{words}; but {self.problem}"
        return words, xxhash.xxh3_64_intdigest(repr(found).encode())

    @torch.no_grad()
    def undo(self) -> None:
        while self._earlier:
            view, values = self._earlier.pop()
            view.copy_(values)

    def make_final(self) -> None:
        """Gives up the means to undo the writes.

        After an exception, the program may change the shards before the ranks compare their logs.
        """
        self._earlier.clear()
