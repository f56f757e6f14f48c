"""Fetches the ranges that a reader is about to want, several at a time, within a cap."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

REQUESTS = 8  # that one rank has in flight
_CHUNK_BYTES, _MIN_CHUNK_BYTES = 8 << 20, 64 << 10
_GAP_BYTES = 256 << 10  # fetching a smaller gap is quicker than another request


class Span(NamedTuple):
    """A range of bytes in a file."""

    file: str
    start: int
    stop: int


class ReadAhead:
    """Serves reads that come in the order of their files and positions. Others wait for a fetch."""

    def __init__(
        self, fetch: Callable[[Span], memoryview], spans: Iterable[Span], cap: int
    ) -> None:
        size = max(min(cap // (REQUESTS + 1), _CHUNK_BYTES), _MIN_CHUNK_BYTES)
        self._fetch, self._depth = fetch, min(max(cap // size - 1, 1), REQUESTS)
        self._chunks = list(_chunks(sorted(spans), size))
        self._pool = ThreadPoolExecutor(self._depth, "anyshard-read")
        self._window: dict[int, Future[memoryview]] = {}
        self._first = 0  # the chunk that is being read

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._window.clear()

    def read_into(self, file: str, start: int, out: memoryview) -> None:
        while out:
            number = bisect.bisect_right(self._chunks, (file, start), key=lambda c: c[:2]) - 1
            chunk = self._chunks[number] if number >= self._first else None
            if chunk is None or chunk.file != file or chunk.stop <= start:
                out[:] = self._fetch(Span(file, start, start + len(out)))
                return
            count, skipped = min(len(out), chunk.stop - start), start - chunk.start
            out[:count] = self._advance(number)[skipped : skipped + count]
            out, start = out[count:], start + count

    def _advance(self, first: int) -> memoryview:
        self._first, old = first, self._window
        self._window = {
            number: old.get(number) or self._pool.submit(self._fetch, self._chunks[number])
            for number in range(first, min(first + self._depth, len(self._chunks)))
        }
        del old
        return self._window[first].result()


def _chunks(spans: list[Span], size: int) -> Iterator[Span]:
    """Sorted spans, joined where they are close, and cut to `size`."""
    joined: list[Span] = []
    for span in spans:
        if joined and joined[-1].file == span.file and span.start <= joined[-1].stop + _GAP_BYTES:
            joined[-1] = joined[-1]._replace(stop=max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    for file, start, stop in joined:
        yield from (Span(file, at, min(at + size, stop)) for at in range(start, stop, size))
