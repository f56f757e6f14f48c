"""Exceptions as plain data, and back; and the types by which they can be caught."""

from __future__ import annotations

import traceback
from contextlib import suppress
from functools import cache
from types import MemberDescriptorType
from typing import Any, TypeVar

from anyshard.errors import PeerError
from anyshard.rpc.exposure import Exposed, already_defined, name_of
from anyshard.rpc.wire import Failure

E = TypeVar("E", bound=BaseException)

MAX_TEXT = 1 << 16  # characters of an error's message, or its traceback


def also_runtime(error: E) -> E:
    """A copy of the error that is also a RuntimeError, as in PyTorch, if one can be made."""
    if isinstance(error, Exception) and not isinstance(error, RuntimeError):
        with suppress(Exception):  # its class may refuse subclasses
            original: Any = type(error)
            kind = _runtime_twin(original)
            if isinstance(error, OSError | UnicodeError | SyntaxError | ExceptionGroup):
                twin = kind(*error.__reduce__()[1])  # their fields lie outside `args`
            else:
                twin = kind.__new__(kind, *error.args)
            for base in original.__mro__[:-2]:  # slots, and the fields of built-in classes
                for field in vars(base).values():
                    with suppress(AttributeError):
                        if isinstance(field, MemberDescriptorType) and (
                            (value := field.__get__(error)) is not None or "__slots__" in vars(base)
                        ):
                            field.__set__(twin, value)
            vars(twin).update(vars(error))
            twin.__cause__, twin.__context__ = error.__cause__, error.__context__
            twin.__suppress_context__ = error.__suppress_context__
            if str(twin) == str(error):
                return twin.with_traceback(error.__traceback__)  # type: ignore[no-any-return]
    return error


@cache
def _runtime_twin(kind: Any) -> Any:
    def reduce(error: Exception) -> Any:
        _, args, *state = kind.__reduce__(error)
        return _rebuilt, (kind, args), *state

    fields = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    bases = (RuntimeError,) if kind is Exception else (kind, RuntimeError)
    return type(kind.__name__, bases, fields | {"__reduce__": reduce})


def _rebuilt(kind: Any, args: Any) -> Any:
    return _runtime_twin(kind)(*args)


def raised_for(failure: Failure, exposed: Exposed) -> Exception:
    """What a caller raises. PyTorch turns all but ValueError and TypeError into RuntimeError."""
    error = decode_error(failure, exposed)
    is_kept = isinstance(error, ValueError | TypeError)
    return (
        error if is_kept and "builtins:RuntimeError" not in failure.types else also_runtime(error)
    )


class _RemoteMessage(str):
    """Equal to the original message, and shown with the remote traceback.

    This lets `str(error)` have the traceback while the error keeps its exact type and `args`.
    """

    shown = ""

    def __str__(self) -> str:
        return self.shown

    __repr__ = __str__  # KeyError shows its argument's repr


def _sendable_text(text: str) -> str:
    if len(text) > MAX_TEXT:
        text = f"{text[: MAX_TEXT // 2]}\n[...]\n{text[-MAX_TEXT // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode()


def _is_plain_argument(value: Any) -> bool:
    if type(value) in (str, _RemoteMessage):
        return bool(_sendable_text(value) == value)
    return type(value) in (float, bool, type(None)) or (type(value) is int and abs(value) < 1 << 63)


def encode_error(error: BaseException, worker: str) -> Failure:
    """An error that was raised on `worker`, with its classes and its traceback."""
    text = "<it can't be printed>"
    with suppress(Exception):
        text = str(error)
    args = list(error.args)
    if isinstance(error, OSError) and error.filename is not None:
        args.append(error.filename)
    if len(args) > 16 or not all(map(_is_plain_argument, args)):
        args = []
    if len(args) == 1 and type(args[0]) is _RemoteMessage:  # passed on from a third worker
        text = args[0] = str.__str__(args[0])
    lines = "".join(traceback.format_exception(error))
    return Failure(
        [name_of(kind) for kind in type(error).__mro__[:-1]],
        [str.__str__(arg) if isinstance(arg, str) else arg for arg in args],
        _sendable_text(text),
        _sendable_text(f"Raised on {worker}:\n{lines}".rstrip()),
    )


def decode_error(failure: Failure, exposed: Exposed) -> Exception:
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
                error = _new_error(kind, args, shown, runs_init=is_known)
                if failure.traceback not in str(error):
                    error.add_note(failure.traceback)
                vars(error)["remote_traceback"] = failure.traceback
                return error
    return PeerError(shown)


def _new_error(kind: type[Exception], args: list[Any], shown: str, runs_init: bool) -> Exception:
    if len(args) == 1 and isinstance(args[0], str):
        message = _RemoteMessage(args[0])
        message.shown = shown
        args = [message]
    return kind(*args) if runs_init else kind.__new__(kind, *args)
