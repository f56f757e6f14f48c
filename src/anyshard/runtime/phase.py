"""`ProgramPhase`: which part of a training step the program is in.

Training's hooks report each change, so that nothing has to guess it from Python's stack.
"""

from __future__ import annotations

import enum
import threading
import weakref

import torch

from anyshard.runtime import autograd_private


class Phase(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()  # within the outermost call of a sharded module
    BACKWARD = enum.auto()  # since autograd first reached a sharded module
    OPTIMIZER_STEP = enum.auto()


class PhaseEntry:
    """One stay in a phase. The phase ends at `ProgramPhase.leave`, or when this object is freed."""

    def __init__(self, phase: Phase, optimizer: torch.optim.Optimizer | None) -> None:
        self.phase, self.optimizer = phase, optimizer
        self.thread = threading.get_ident()


class ProgramPhase:
    """The phases that the program is in, the innermost last.

    They nest: an optimizer's closure runs a forward, and a gradient hook may step an optimizer.
    Each belongs to the thread that entered it, so a save on another thread is never "in a forward".
    """

    def __init__(self) -> None:
        self._entries: list[weakref.ref[PhaseEntry]] = []
        self.is_delivering_gradients = False  # that have been reduced, to the shards' own hooks

    def enter(self, phase: Phase, optimizer: torch.optim.Optimizer | None = None) -> PhaseEntry:
        """Begins a phase. The caller must keep the result for as long as the phase lasts."""
        entry = PhaseEntry(phase, optimizer)
        self._entries = [*(ref for ref in self._entries if ref() is not None), weakref.ref(entry)]
        return entry

    def leave(self, entry: PhaseEntry | None) -> None:
        self._entries = [ref for ref in self._entries if ref() is not entry]

    def innermost(self) -> PhaseEntry | None:
        """The latest entry that applies to the calling thread."""
        for reference in reversed(self._entries):
            entry = reference()
            if entry is None:
                continue
            if entry.phase is Phase.BACKWARD:  # autograd has a thread for each accelerator
                if autograd_private.in_backward():
                    return entry
            elif entry.thread == threading.get_ident():
                return entry
        return None

    @property
    def current(self) -> Phase:
        entry = self.innermost()
        return Phase.IDLE if entry is None else entry.phase
