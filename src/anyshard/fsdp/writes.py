"""`WriteLog`: takes what was written to unsharded parameters to the shards.

Each rank keeps only its own part of a write, so all of them must have written the same. They
compare their logs in a vote, and if those differ, the writes are undone.
"""

from __future__ import annotations

import warnings

import torch
import xxhash

from anyshard.fsdp.unit_plan import PlanEntry
from anyshard.geometry.box import Box
from anyshard.state.fingerprint import residues

_MOST_NAMES = 6
_to_numpy = torch.Tensor.numpy  # from before `intercepts.py` wraps it


def checksum(tensor: torch.Tensor) -> str:
    """Of a plain tensor's bits. On an accelerator, the host waits for it."""
    if tensor.is_cpu and tensor.numel():
        dense = tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        return xxhash.xxh3_64_hexdigest(_to_numpy(dense).data)
    shape = tuple(tensor.shape)
    found = residues(tensor, Box.whole(shape), shape) if tensor.numel() else ()
    return xxhash.xxh3_64_hexdigest(repr(found).encode())


class WriteLog:
    """The writes of one set of ranks that they have yet to compare."""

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
        self._checksums[entry.description] = checksum(unsharded)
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
        """After an exception, the program may change the shards before the logs are compared."""
        self._earlier.clear()
