"""The exception types. Each derives from `AnyshardError` and from a fitting built-in."""

import errno
import os
import resource
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

OUT_OF_FILES = (errno.ENFILE, errno.EMFILE)  # in this order: the first's text contains the second's


class AnyshardError(Exception):
    """The base of every error that anyshard raises."""

    names_file_limit = False  # whether its message says already that descriptors have run out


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


class NewerFormatError(CheckpointError):
    """A later release of anyshard wrote the checkpoint, in a format that this one cannot read."""


class TooManyFilesError(AnyshardError, OSError):
    """File descriptors have run out. The message says how to raise the limit."""

    names_file_limit = True


class PeerError(AnyshardError, RuntimeError):
    """Another rank died or failed during a collective call. `ranks` says which."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))


class PeerTimeoutError(PeerError, TimeoutError):
    """Another rank is stuck, or never made the call."""


class PeerMismatchError(PeerError, MismatchError):
    """Another rank has found that the ranks disagree, and has left the call."""


def explained(error: BaseException) -> BaseException:
    """An error that names `ulimit -n` if `error` is for lack of file descriptors, or else `error`.

    The new one is a TooManyFilesError, except that a CheckpointError stays a CheckpointError.
    """
    code = _shortage_code(error)
    if code is None or (isinstance(error, AnyshardError) and error.names_file_limit):
        return error
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    reason = str(error).strip().partition("\n")[0]
    kind = CheckpointError if isinstance(error, CheckpointError) else TooManyFilesError
    remedy = "Raise that with `ulimit -n` before it starts"
    if code == errno.ENFILE:
        remedy += ", and the system's fs.file-max"
    clearer = kind(
        f"{reason}. File descriptors have run out: this process may open {limit}. {remedy}"
    )
    clearer.errno, clearer.__cause__, clearer.names_file_limit = code, error, True
    return clearer


def _shortage_code(error: BaseException | None) -> int | None:
    """ENFILE or EMFILE, if `error` or one of its causes reports that."""
    seen: set[int] = set()
    while isinstance(error, Exception) and id(error) not in seen:
        seen.add(id(error))
        is_text_only = isinstance(error, RuntimeError) and not isinstance(error, AnyshardError)
        for code in OUT_OF_FILES:
            if getattr(error, "errno", None) == code:
                return code
            if is_text_only and os.strerror(code) in str(error):  # as PyTorch reports it
                return code
        error = error.__cause__
    return None


@contextmanager
def explaining() -> Iterator[None]:
    """Passes the errors of a block, or of a function that it decorates, through `explained`."""
    try:
        yield
    except Exception as error:
        if (clearer := explained(error)) is not error:
            raise clearer from error
        raise


@contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, except that a lack of file descriptors is raised, explained."""
    with explaining():
        try:
            yield
        except kinds as error:
            if _shortage_code(error) is not None:
                raise


def first_few(items: Sequence[str], limit: int) -> str:
    """The first `limit` items, with commas, and an ellipsis if there are more."""
    return ", ".join([*items[:limit], "..."] if len(items) > limit else items)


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
