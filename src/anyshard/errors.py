"""The exception types. Each derives from `AnyshardError` and from a fitting built-in."""

from collections.abc import Iterable


class AnyshardError(Exception):
    """The base of every error that anyshard raises."""


class InvalidValueError(AnyshardError, ValueError):
    """An argument has a value that cannot work. Nothing was written."""


class InvalidTypeError(AnyshardError, TypeError):
    """An argument has a type that cannot work. Nothing was written."""


class InvalidKeyError(AnyshardError, KeyError):
    """A name that was asked for does not exist. Nothing was written."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message in quotes


class UnsupportedError(AnyshardError, NotImplementedError):
    """The operation has no right result that anyshard can give."""


class MismatchError(AnyshardError, ValueError, RuntimeError):
    """Ranks disagree about a collective call. Nothing was written."""


class CheckpointError(AnyshardError, OSError, ValueError, RuntimeError):
    """A checkpoint's file is damaged, or cannot be read or written. The message names it."""


class MissingFileError(CheckpointError, FileNotFoundError):
    """A checkpoint, or one of its files, does not exist."""


class PeerError(AnyshardError, RuntimeError):
    """Another rank died or failed during a collective call. `ranks` says which."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))


class PeerTimeoutError(PeerError, TimeoutError):
    """Another rank is stuck, or never made the call."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as a message names them: "rank 3", "ranks 0, 1", "ranks 0, 1, ... (64 in all)"."""
    ordered = sorted(ranks)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    more = f", ... ({len(ordered)} in all)" if len(ordered) > 8 else ""
    return f"ranks {', '.join(map(str, ordered[:8]))}{more}"


def list_problems(headline: str, problems: list[str], limit: int = 20) -> str:
    """A headline with one indented line per problem, cut off after `limit`."""
    more = [f"... and {len(problems) - limit} more"] if len(problems) > limit else []
    return "\n  ".join([headline, *problems[:limit], *more])
