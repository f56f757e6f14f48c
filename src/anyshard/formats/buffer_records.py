"""What a checkpoint keeps about modules' buffers, besides the first rank's values.

It lies in the state below `ROOT`, as ordinary values and `PerRank` state:

    differing       the keys of the buffers that are not the same on all ranks
    ranks           each rank's own values of those, by key, where they are not the first rank's
    not_persistent  a checksum of each buffer that is in no state dict, by key
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anyshard.errors import CheckpointError
from anyshard.formats import tree, values
from anyshard.formats.stored import Path, Stored, StoredTensor

ROOT = "__anyshard_buffers__"
DIFFERING, RANKS, NOT_PERSISTENT = (ROOT, "differing"), (ROOT, "ranks"), (ROOT, "not_persistent")


class BufferRecords(NamedTuple):
    """The records of an opened checkpoint."""

    differing: frozenset[str] = frozenset()
    ranks: int = 0  # that saved them
    tensors: dict[str, StoredTensor] = {}  # noqa: RUF012  # below `RANKS`, of the files read so far
    checksums: dict[str, str] = {}  # noqa: RUF012


def as_values(
    unsaved_bits: Mapping[str, str], differing: Sequence[str], ranks: int
) -> list[tuple[Path, Any]]:
    """The records as a state's plain values. Each rank adds its own tensors below `RANKS`."""
    records: list[tuple[Path, Any]] = []
    if unsaved_bits:
        records.append((NOT_PERSISTENT, values.encode([list(x) for x in unsaved_bits.items()])))
    if differing:
        records += [(DIFFERING, values.encode(list(differing))), (RANKS, {tree.PER_RANK: ranks})]
    return records


def split(stored: Stored) -> tuple[Stored, BufferRecords]:
    """The checkpoint as the user saved it, and the records."""
    found = {path: value for path, value in stored.values if path[:1] == (ROOT,)}
    if not found:
        return stored, BufferRecords()
    own = {key: tensor for key, tensor in stored.tensors.items() if tensor.path[:1] == (ROOT,)}
    try:
        records = BufferRecords(
            frozenset(values.decode(found.get(DIFFERING, []))),
            int(found[RANKS][tree.PER_RANK]) if RANKS in found else 0,
            own,
            dict(values.decode(found.get(NOT_PERSISTENT, []))),
        )
    except (ValueError, TypeError, LookupError) as error:
        raise CheckpointError(f"{stored.location} is corrupt: {ROOT}: {error}") from None
    rest = replace(
        stored,
        tensors={key: tensor for key, tensor in stored.tensors.items() if key not in own},
        values=[(path, value) for path, value in stored.values if path not in found],
    )
    return rest, records
