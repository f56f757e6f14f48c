"""Reads every byte of a checkpoint, against whatever checksums its format has."""

from __future__ import annotations

from collections.abc import Callable

from anyshard.errors import CheckpointError
from anyshard.formats.files import Files
from anyshard.formats.stored import Stored


def verify(stored: Stored, advance: Callable[[int], object]) -> tuple[list[str], bool]:
    """What is wrong, and whether all tensors have checksums. `advance` is told the bytes read."""
    problems, broken, has_checksums = [], set(), True
    seen: set[tuple[str, int]] = set()
    with Files(stored) as files:
        for file in stored.files:
            try:
                files.open(file)
            except CheckpointError as error:
                problems.append(str(error))
                broken.add(file)
        for key, tensor in stored.tensors.items():
            for box in tensor.boxes:
                try:
                    extent = box.extent
                    has_checksums &= bool(extent.block or (extent.record and extent.record.crc))
                    place = extent.file, (extent.record or extent).start
                    if extent.file not in broken and place not in seen:
                        seen.add(place)
                        for count in files.scan(extent):
                            advance(count)
                except CheckpointError as error:
                    problems.append(f"{error}, in {key!r}")
    return problems, has_checksums
