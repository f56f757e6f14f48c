"""Shows how far a long read or write has come."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyshard.errors import InvalidTypeError

Advance = Callable[[int], object]  # is told each number of bytes done
Progress = bool | Callable[[int, int], object]  # a function is told the bytes done, and the total


def checked(progress: Progress) -> Progress:
    if not isinstance(progress, bool) and not callable(progress):
        raise InvalidTypeError(
            f"progress is True, False or a function of (done, total), not {progress!r:.80}"
        )
    return progress


@contextmanager
def bar(label: str, total: int) -> Iterator[Advance]:
    """A bar on standard error, if that is a terminal."""
    from rich import progress as bars
    from rich.console import Console

    columns = bars.BarColumn(), bars.DownloadColumn(binary_units=True), bars.TimeRemainingColumn()
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        *columns,
        console=(console := Console(stderr=True)),
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as shown:
        yield functools.partial(shown.advance, shown.add_task(label, total=total))


@contextmanager
def reporting(progress: Progress, label: str, total: int, is_first: bool) -> Iterator[Advance]:
    """What a `progress=` argument asks for, on a rank that has `total` bytes to go."""
    if callable(progress):
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            progress(done := min(done + count, total), total)

        advance(0)
        yield advance
        if done < total:
            advance(total)
    elif progress and is_first:
        with _shown(label, total) as shown:
            yield shown
    else:
        yield lambda count: None


@contextmanager
def _shown(label: str, total: int) -> Iterator[Advance]:
    """A bar, or in a log a line for each tenth."""
    if sys.stderr.isatty():
        with bar(label, total) as advance:
            yield advance
        return
    tenths = 0

    def tell(done: int, total: int) -> None:
        nonlocal tenths
        if total and tenths < (tenths := 10 * done // total):
            print(f"{label}: {10 * tenths}% of {total:,} bytes", file=sys.stderr, flush=True)

    with reporting(tell, label, total, True) as advance:
        yield advance
