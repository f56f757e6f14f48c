"""What a run's own folder says about its snapshots: whose they are, and which were rolled back.

Both are in the names of small files, so one listing reads them, and no kill leaves half of one.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from anyshard.formats.storage import is_url, storage_of, write_whole
from anyshard.formats.storage.base import naming

_RUN = re.compile(r"anyshard-run-([0-9a-f]{16})")
_ROLLBACK = re.compile(r"anyshard-rollback-(\d+)-(-?\d+)", re.ASCII)
_RUN_TEXT = b"Names this run's snapshots. Without this file they are never loaded.\n"
_ROLLBACK_TEXT = b"The run was rolled back here, and has left its later snapshots behind.\n"


class Rollback(NamedTuple):
    """The run went back to `step` before it took the snapshot with this `serial`."""

    serial: int
    step: int

    def abandons(self, serial: int, step: int) -> bool:
        return serial < self.serial and step > self.step


class RunIdentity(NamedTuple):
    token: str  # empty until the run's first snapshot
    rollbacks: list[Rollback]


def read(path: str) -> RunIdentity:
    names = storage_of(path).names(path)
    tokens = [match[1] for match in map(_RUN.fullmatch, names) if match]
    rollbacks = [Rollback(int(m[1]), int(m[2])) for m in map(_ROLLBACK.fullmatch, names) if m]
    return RunIdentity(min(tokens, default=""), rollbacks)


def write_token(path: str, token: str) -> None:
    if not is_url(path):
        with naming(path, "write"):
            os.makedirs(path, exist_ok=True)
    if read(path).token != token:
        write_whole(os.path.join(path, f"anyshard-run-{token}"), _RUN_TEXT)


def write_rollback(path: str, rollback: Rollback) -> None:
    """Records a rollback, if the run has ever had a snapshot, in place of those that it covers."""
    known = read(path)
    if not known.token or rollback in known.rollbacks:
        return
    write_whole(_rollback_file(path, rollback), _ROLLBACK_TEXT)
    covered = [
        old
        for old in known.rollbacks
        if old.serial <= rollback.serial and old.step >= rollback.step
    ]
    storage_of(path).remove(_rollback_file(path, old) for old in covered)


def _rollback_file(path: str, rollback: Rollback) -> str:
    return os.path.join(path, f"anyshard-rollback-{rollback.serial}-{rollback.step}")
