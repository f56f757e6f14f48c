"""Reads stretches of files straight into memory, on several threads if they are large."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from anyshard.formats.files import Files
from anyshard.formats.stored import Extent, Stored
from anyshard.planner.batches import batches
from anyshard.progress import Advance

Stretch = tuple[Extent, int, memoryview]  # the arguments of `Files.read`

_TASK_BYTES = 8 << 20
_LEAST_MEAN_BYTES = 128 << 10  # below which threads only pass Python's lock back and forth
_MOST_THREADS = 8


def read_all(stored: Stored, stretches: Sequence[Stretch], threads: int, advance: Advance) -> None:
    """For files on a disk. A stretch of a zip record must be all of it, to have its CRC checked."""
    total = sum(len(out) for _, _, out in stretches)
    if threads == 1 or total < max(2 * _TASK_BYTES, len(stretches) * _LEAST_MEAN_BYTES):
        for task in batches(stretches, _length, _TASK_BYTES):
            advance(_read(stored, task))
        return
    tasks = batches(_cut(stretches), _length, _TASK_BYTES)
    pool = ThreadPoolExecutor(min(threads, _MOST_THREADS), "anyshard-read")
    try:
        for count in pool.map(partial(_read, stored), tasks):
            advance(count)
    finally:
        pool.shutdown(cancel_futures=True)


def _length(stretch: Stretch) -> int:
    return len(stretch[2])


def _cut(stretches: Sequence[Stretch]) -> Iterator[Stretch]:
    for extent, position, out in stretches:
        step = _TASK_BYTES if extent.record is None else len(out)
        yield from ((extent, position + at, out[at : at + step]) for at in range(0, len(out), step))


def _read(stored: Stored, stretches: Sequence[Stretch]) -> int:
    with Files(stored) as files:
        for stretch in stretches:
            files.read(*stretch)
    return sum(map(_length, stretches))
