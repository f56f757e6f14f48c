"""Exceptions as data, and back. Nothing here does I/O."""

from __future__ import annotations

import traceback
from contextlib import suppress
from typing import Any

from anyshard.errors import PeerError
from anyshard.rpc.exposure import Exposed, already_defined, name_of
from anyshard.rpc.wire import Failure

MAX_TEXT = 1 << 16


class _Message(str):
    """Equal to the original message, and shown with the remote traceback.

    This lets `str(error)` have the traceback while the error keeps its exact type and `args`.
    """

    shown = ""

    def __str__(self) -> str:
        return self.shown

    __repr__ = __str__  # KeyError shows its argument's repr


def _clean(text: str) -> str:
    if len(text) > MAX_TEXT:
        text = f"{text[: MAX_TEXT // 2]}\n[...]\n{text[-MAX_TEXT // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode()


def _is_plain(value: Any) -> bool:
    if type(value) in (str, _Message):
        return bool(_clean(value) == value)
    return type(value) in (float, bool, type(None)) or (type(value) is int and abs(value) < 1 << 63)


def describe(error: BaseException, worker: str) -> Failure:
    text = "<it can't be printed>"
    with suppress(Exception):
        text = str(error)
    args = list(error.args)
    if isinstance(error, OSError) and error.filename is not None:
        args.append(error.filename)
    if len(args) > 16 or not all(map(_is_plain, args)):
        args = []
    if len(args) == 1 and type(args[0]) is _Message:  # passed on from a third worker
        text = args[0] = str.__str__(args[0])
    lines = "".join(traceback.format_exception(error))
    return Failure(
        [name_of(kind) for kind in type(error).__mro__[:-1]],
        [str.__str__(arg) if isinstance(arg, str) else arg for arg in args],
        _clean(text),
        _clean(f"Raised on {worker}:\n{lines}".rstrip()),
    )


def rebuild(failure: Failure, exposed: Exposed) -> Exception:
    """An exception of the nearest class that is built in, anyshard's or exposed.

    SystemExit and its like become RuntimeError: a peer can't end this process.
    """
    args: list[Any] = list(failure.args) or [failure.text]
    shown = f"{failure.text}\n\n{failure.traceback}".lstrip()
    for name in [*failure.types[:32], "builtins:RuntimeError"]:
        is_known = name.startswith(("builtins:", "anyshard."))
        kind = already_defined(name) if is_known else exposed.get(name)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with suppress(Exception):  # such as UnicodeError's kin, which need their arguments
                error = _made(kind, args, shown, runs_init=is_known)
                if failure.traceback not in str(error):
                    error.add_note(failure.traceback)
                vars(error)["remote_traceback"] = failure.traceback
                return error
    return PeerError(shown)


def _made(kind: type[Exception], args: list[Any], shown: str, runs_init: bool) -> Exception:
    if len(args) == 1 and isinstance(args[0], str):
        message = _Message(args[0])
        message.shown = shown
        args = [message]
    return kind(*args) if runs_init else kind.__new__(kind, *args)
