"""`ScatteredGrads`: gradients that have been reduce-scattered, but not yet summed over replicas.

`set_requires_all_reduce(False)` saves the traffic between replicas in all but a step's last
backward. Until then each rank keeps its shard of its own replica's sum. For the last reduction it
adds that to its own part of its unsharded gradient, so that the usual reduction counts it once.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence

import torch

from anyshard.fsdp.plan_entry import Gradients, PlanEntry
from anyshard.move.shards import Shards


class ScatteredGrads:
    """This rank's shards of one plan's sums. A background thread may add to them, and take them."""

    def __init__(self) -> None:
        # The entries to which this rank has given a gradient, and so must yet ask to reduce.
        self.asked: set[int] = set()
        self._sums: Gradients = {}
        self._lock = threading.Lock()

    def indices(self) -> set[int]:
        """The entries that have a sum, to which perhaps only other ranks have given something."""
        with self._lock:
            return set(self._sums)

    def add(self, parts: Gradients, is_wanted: Callable[[], bool]) -> None:
        """Accumulates a reduce-scatter's results, unless their backward has been given up."""
        with self._lock:
            for index, part in parts.items() if is_wanted() else ():
                if index in self._sums:
                    self._sums[index].add_(part)
                else:
                    self._sums[index] = part

    def move_into(
        self, gradients: Gradients, entries: Sequence[PlanEntry], indices: Iterable[int]
    ) -> None:
        """Adds the sums of these entries to the unsharded `gradients`, and forgets them."""
        if not self._sums:
            return
        with self._lock:
            parts = {index: self._sums.pop(index) for index in indices if index in self._sums}
        for index, part in parts.items():
            if index in gradients:  # autograd may share it with others
                total = gradients[index].to(part.dtype, copy=True)
            else:
                total = torch.zeros(entries[index].shape, dtype=part.dtype, device=part.device)
            for box, view in Shards([part], entries[index].holding).boxes():
                total[box.slices].add_(view)
            gradients[index] = total

    def discard(self, index: int) -> None:
        self.asked.discard(index)
        with self._lock:
            self._sums.pop(index, None)

    def clear(self) -> None:
        self.asked.clear()
        with self._lock:
            self._sums.clear()
