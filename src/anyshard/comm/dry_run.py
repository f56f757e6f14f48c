"""Calls under PyTorch's fake process group, where this rank stands alone for a job of many.

Every other rank is taken to vote as this one does, and no data moves. Shapes, launches and memory
are those of the real job, and values mean nothing.
"""

from __future__ import annotations

from typing import NoReturn

from anyshard.errors import UnsupportedError


def needs_real_ranks(label: str) -> UnsupportedError:
    return UnsupportedError(f"{label} needs other ranks, and the fake backend has none")


class DryChannel:
    """Stands in for a `CallChannel`. A call that would send a frame on it is refused."""

    def __init__(self, label: str) -> None:
        self.label = label

    def flush(self) -> None:
        """Has no effect, as nothing has been sent."""

    def __getattr__(self, name: str) -> NoReturn:
        raise needs_real_ranks(self.label)
