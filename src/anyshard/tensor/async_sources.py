"""Guards the sources of a move made with `async_op=True` against the program's writes.

PyTorch counts most writes, but not those through `.data` or numpy, and all views of a buffer share
one count. So host memory gets a checksum when the call is made, which is compared once the move
has read it. On an accelerator that comparison would make the host wait, so there the move reads a
copy, which is made on the program's stream and so comes before any later write.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

import torch

from anyshard.errors import InvalidValueError
from anyshard.move.aliases import SourceWatch
from anyshard.move.checksums import host_checksum
from anyshard.move.shards import Shards
from anyshard.runtime import devices
from anyshard.tensor.local import has_memory


class Watch(SourceWatch):
    """A `SourceWatch` for a move in the background, which also goes by the sources' values."""

    def __init__(
        self,
        sources: Sequence[tuple[torch.Tensor, Shards]],
        written: Callable[[], list[torch.Tensor]] = list,
    ) -> None:
        super().__init__(sources, written, is_queued=True)
        self._checksums = [
            (shards, _checksums(shards))
            for _, shards in sources
            if shards.parts[0].is_cpu and self._has_its_values(shards)
        ]

    def _has_its_values(self, shards: Shards) -> bool:
        """False if it has no memory, or if a move that is still running is to fill it."""
        return all(
            has_memory(part) and id(part.untyped_storage()) not in self._filled_earlier
            for part in shards.parts
        )

    def copies(self, sources: Mapping[str, Shards], budget: int) -> dict[str, Shards]:
        """Copies of the sources on accelerators, as many as fit in `budget` bytes."""
        found = {}
        for key, shards in sources.items():
            size = sum(part.nbytes for part in shards.parts)
            is_on_accelerator = devices.is_accelerator(shards.parts[0].device)
            if is_on_accelerator and 0 < size <= budget and self._has_its_values(shards):
                found[key] = shards._replace(parts=[part.detach().clone() for part in shards.parts])
                budget -= size
        return found

    def check_values(self, among: Container[int] | None = None) -> None:
        """As `check`, and also raises if a source's values are not those it had at the call."""
        self.check(among)
        for shards, before in self._checksums:
            if (among is None or id(shards) in among) and _checksums(shards) != before:
                raise InvalidValueError(
                    f"a source, whose local shape is {tuple(shards.holding.shapes[0])}, was "
                    "written to while it was being read; leave it alone until wait() has returned"
                )


def _checksums(shards: Shards) -> list[int]:
    return [host_checksum(part) for part in shards.parts]
