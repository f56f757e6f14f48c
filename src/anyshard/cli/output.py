"""What all commands share: errors, exit codes, JSON, tables and progress bars."""

from __future__ import annotations

import functools
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer

from anyshard.errors import AnyshardError

NO, ERROR, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
"""Call this parameter `as_json`, so that errors are printed as JSON too."""


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a user's mistake into a message and an exit code, with no traceback."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(PIPE_CLOSED) from None
        except (AnyshardError, OSError, MemoryError) as error:
            message = str(error) or type(error).__name__
            if options.get("as_json"):
                print_json({"error": message})
            say(f"error: {message}", to_errors=True)
            raise typer.Exit(ERROR) from None
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except Exception as error:  # Python's own exit code would be 1, which is an answer here
            if options.get("as_json"):
                print_json({"error": f"{type(error).__name__}: {error}"})
            say(traceback.format_exc().rstrip(), to_errors=True)
            raise typer.Exit(ERROR) from None
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None

    return run


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def printable(text: str) -> str:
    """Names come from files, and must not be able to command the terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def say(text: str, to_errors: bool = False) -> None:
    stream = sys.stderr if to_errors else sys.stdout
    encoding, lines = stream.encoding or "utf-8", "\n".join(map(printable, text.split("\n")))
    print(lines.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row, never wrapped or cut, so that grep finds whole names."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def human_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{count} B"
