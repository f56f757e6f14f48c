"""Splits a sequence of things into batches that fit a limit in bytes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches(
    items: Iterable[T],
    size_of: Callable[[T], int],
    limit: int,
    holder_of: Callable[[T], Hashable] = lambda item: None,
) -> Iterator[list[T]]:
    """Consecutive items whose sizes add up to at most `limit`. A larger item goes alone.

    With `holder_of`, the limit applies to each holder's items, such as those of each rank.
    """
    batch: list[T] = []
    used: dict[Hashable, int] = {}
    for item in items:
        holder, size = holder_of(item), size_of(item)
        if batch and used.get(holder, 0) + size > limit:
            yield batch
            batch, used = [], {}
        batch.append(item)
        used[holder] = used.get(holder, 0) + size
    if batch:
        yield batch
