"""`track_memory`: this rank's peak memory in a training step, by what it is used for."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from anyshard.comm.world import current_job
from anyshard.errors import InvalidTypeError
from anyshard.fsdp.coordinator import current_coordinator
from anyshard.fsdp.held_back import reduced_gradient
from anyshard.fsdp.spans import Activity, Spans
from anyshard.runtime import autograd_private, operator_private, tensor_private
from anyshard.runtime.phase import Phase
from anyshard.tensor.local import local_part
from anyshard.tensor.subclasses import plain_tensors

PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER = "parameters", "buffers", "gradients", "optimizer"
UNSHARDED = "unsharded parameters"
ACTIVATIONS, BACKWARD = "activations", "backward"  # the latter has the unsharded gradients


@dataclass
class MemoryPeak:
    """The most that one device held at a time."""

    bytes_by_use: dict[str, int] = field(default_factory=dict)
    when: str = ""

    @property
    def total(self) -> int:
        return sum(self.bytes_by_use.values())


@dataclass
class MemoryReport:
    """What `track_memory` has found so far on this rank."""

    peaks: dict[torch.device, MemoryPeak] = field(default_factory=dict)
    # For each device, the highest total in each phase, such as "the backward of 'blocks.0'
    # (Block)".
    totals_by_phase: dict[torch.device, dict[str, int]] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for device, peak in self.peaks.items():
            lines.append(f"{device}: a peak of {peak.total / 2**20:,.1f} MiB, in {peak.when}")
            for use, count in sorted(peak.bytes_by_use.items(), key=lambda item: -item[1]):
                lines.append(f"  {use:<22}{count / 2**20:>12,.1f} MiB")
        return "\n".join(lines)


@dataclass
class _Allocation:
    device: torch.device
    use: str
    nbytes: int
    storage: weakref.ref[torch.UntypedStorage]


class _Ledger:
    """The storages that are alive, each with its use."""

    def __init__(self, owners: Iterable[nn.Module | torch.optim.Optimizer]) -> None:
        self.report = MemoryReport()
        self._owners, self._phase = owners, current_job().phase
        self._lock = threading.RLock()
        self._allocations: dict[int, _Allocation] = {}  # by the id of the storage
        self._live: dict[torch.device, Counter[str]] = {}
        self._unit, self._span_use, self._last_phase = "the model", "", Phase.IDLE

    def note_phase(self) -> None:
        """At a change of phase, finds which of the new tensors are gradients or optimizer state."""
        before, self._last_phase = self._last_phase, self._phase.current
        if before is not self._last_phase and not (
            self._span_use or autograd_private.in_backward()
        ):
            self.note_state()

    def note_results(self, results: Any) -> None:
        use = self._span_use or self._use_of_new_memory()
        for result in operator_private.tree_leaves(results):
            if isinstance(result, torch.Tensor):
                self._note(result, use, is_known_use=False)

    def _use_of_new_memory(self) -> str:
        if self._phase.current is Phase.OPTIMIZER_STEP:
            return OPTIMIZER
        return BACKWARD if autograd_private.in_backward() else ACTIVATIONS

    def _when(self) -> str:
        if (use := self._use_of_new_memory()) == OPTIMIZER:
            return "the optimizer's step"
        if use == BACKWARD:
            return f"the backward of {self._unit}"
        is_forward = self._phase.current is Phase.FORWARD
        return f"the forward of {self._unit}" if is_forward else "the time between passes"

    def note_state(self) -> None:
        """Enters what the models and the optimizers hold now, under its own use."""
        tensors: dict[str, list[Any]]
        for owner in self._owners:
            if isinstance(owner, nn.Module):
                shards = [p for p in nn.Module.parameters(owner) if p.is_leaf]
                tensors = {PARAMETERS: shards, BUFFERS: list(owner.buffers())}
                tensors[GRADIENTS] = [g for g in map(reduced_gradient, shards) if g is not None]
            else:
                tensors = {OPTIMIZER: operator_private.tree_leaves(list(owner.state.values()))}
            for use, some in tensors.items():
                for tensor in filter(torch.is_tensor, some):
                    self._note(tensor, use, is_known_use=True)
        for unit in current_coordinator().gathered_units():
            self._note(unit.gathered.buffer.bytes, UNSHARDED, is_known_use=True)

    def _note(self, tensor: torch.Tensor, use: str, is_known_use: bool) -> None:
        for plain in plain_tensors(local_part(tensor)):
            if tensor_private.has_storage(plain) and not plain.is_meta:
                with self._lock:
                    self._enter(tensor_private.storage_of(plain), use, is_known_use)

    def _enter(self, storage: torch.UntypedStorage, use: str, is_known_use: bool) -> None:
        key, device = id(storage), storage.device
        if (known := self._allocations.get(key)) is None:
            reference = weakref.ref(storage, lambda _: self._free(key))
            known = self._allocations[key] = _Allocation(device, use, 0, reference)
        live, has_grown = self._live.setdefault(device, Counter()), storage.nbytes() > known.nbytes
        live[known.use] -= known.nbytes
        known.use, known.nbytes = use if is_known_use else known.use, storage.nbytes()
        live[known.use] += known.nbytes
        if has_grown:
            total, when = live.total(), self._when()
            totals = self.report.totals_by_phase.setdefault(device, {})
            totals[when] = max(totals.get(when, 0), total)
            if total > self.report.peaks.get(device, MemoryPeak()).total:
                self.report.peaks[device] = MemoryPeak(dict(+live), when)

    def _free(self, key: int) -> None:
        with self._lock:
            gone = self._allocations.pop(key)
            self._live[gone.device][gone.use] -= gone.nbytes

    @contextmanager
    def observe(self, activity: Activity, title: str) -> Iterator[None]:
        """Gathers and reductions are hidden from the program's modes, so they get one here."""
        is_reduction = activity in (Activity.REDUCE, Activity.END_BACKWARD)
        if activity is not Activity.PREFETCH:
            self._unit = title
        self._span_use = GRADIENTS if is_reduction else UNSHARDED
        try:
            with _Watch(self):
                yield
        finally:
            self._span_use = ""


class _Watch(operator_private.DispatchMode):  # type: ignore[misc]
    def __init__(self, ledger: _Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._ledger.note_phase()
        results = func(*args, **(kwargs or {}))
        self._ledger.note_results(results)
        return results


@contextmanager
def track_memory(*owners: nn.Module | torch.optim.Optimizer) -> Iterator[MemoryReport]:
    """Tracks this rank's tensors during a block, and reports each device's peak by use.

    Pass the models and optimizers, whose tensors are counted from the start. Any other tensor
    counts once an operator has made it or written to it. The block runs several times slower. It
    is not collective.
    """
    for owner in owners:
        if not isinstance(owner, nn.Module | torch.optim.Optimizer):
            raise InvalidTypeError(f"track_memory takes modules and optimizers, not {owner!r}")
    ledger, observers = _Ledger(owners), current_job().component(Spans).observers
    ledger.note_state()
    observers.append(ledger)
    try:
        with _Watch(ledger):
            yield ledger.report
    finally:
        observers.remove(ledger)
