"""Plain values as JSON, such that they come back with the same type and bits.

What JSON has is written as itself. Anything else is an object with one key, which names its type.
"""

from __future__ import annotations

import base64
import math
import pathlib
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anyshard.errors import InvalidTypeError

MAX_DEPTH = 64

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_OF_TORCH: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda dtype: str(dtype).removeprefix("torch."),
    "device": str,
    "Size": list,
}


class TorchValue(NamedTuple):
    """A `torch.dtype`, `torch.device` or `torch.Size`, where there is no torch."""

    kind: str
    data: Any

    def __repr__(self) -> str:
        data = list(self.data) if self.kind == "Size" else self.data
        return f"torch.{data}" if self.kind == "dtype" else f"torch.{self.kind}({data!r})"


def encode(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise InvalidTypeError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is str:
        return value if _is_unicode(value) else {"str": _text(value.encode(errors="surrogatepass"))}
    if kind is int:
        return value if abs(value) <= 1 << 53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is complex:
        return {"complex": [encode(value.real), encode(value.imag)]}
    if kind in (bytes, bytearray):
        return {kind.__name__: _text(value)}
    if isinstance(value, pathlib.Path):
        return {"path": encode(str(value))}
    if kind is TorchValue:
        return {f"torch.{value.kind}": encode(value.data, depth + 1)}
    if kind.__module__ == "torch" and kind.__name__ in _OF_TORCH:
        return {f"torch.{kind.__name__}": _OF_TORCH[kind.__name__](value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        shape = list(value.shape) if kind is np.ndarray else None
        return {"numpy": [value.dtype.str, shape, _text(value.tobytes())]}
    if isinstance(value, Mapping):
        pairs = [[_key(k, depth + 1), encode(v, depth + 1)] for k, v in value.items()]
        return {kind.__name__ if kind in _MAPPINGS.values() else "dict": pairs}
    if isinstance(value, list | tuple | set | frozenset | deque):
        each = _key if isinstance(value, set | frozenset) else encode
        items = [each(item, depth + 1) for item in value]
        if isinstance(value, set | frozenset):  # equal sets may list their members differently
            return {"set" if isinstance(value, set) else "frozenset": sorted(items, key=repr)}
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        return items if isinstance(value, list) else {"tuple": items}
    raise InvalidTypeError(
        f"a {kind.__name__} cannot be stored without pickle; turn it into numbers, strings, lists "
        "or dicts, or give it state_dict and load_state_dict methods"
    )


def _key(value: Any, depth: int) -> Any:
    """Encodes a dict's key or a set's member, which must still be hashable when it comes back."""
    encoded = encode(value, depth)
    try:
        hash(decode(encoded))
    except TypeError:
        raise InvalidTypeError(
            f"a {type(value).__name__} cannot be stored as a key or in a set; use a tuple"
        ) from None
    return encoded


def decode(data: Any, of_torch: Callable[[str, Any], Any] = TorchValue, depth: int = 0) -> Any:
    """The inverse of `encode`. Malformed data raises ValueError, TypeError or the like."""
    if depth > 4 * MAX_DEPTH:
        raise ValueError("a value is nested too deeply")
    if isinstance(data, list):
        return [decode(item, of_torch, depth + 1) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, inner),) = data.items()
    inner = decode(inner, of_torch, depth + 1)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](inner)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(inner))
    if kind.startswith("torch.") and kind[6:] in _OF_TORCH:
        return of_torch(
            kind[6:], tuple(inner) if kind == "torch.Size" else inner
        )  # it may be a key
    return _DECODERS[kind](inner)


def _numpy(dtype: str, shape: list[int] | None, text: str) -> Any:
    if np.dtype(str(dtype)).kind not in "biufc":
        raise ValueError(f"{dtype} is not a dtype of numbers")
    array = np.frombuffer(base64.b64decode(text), str(dtype))
    return array[0] if shape is None else array.reshape(shape).copy()


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "str": lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": lambda parts: complex(*parts),
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "path": pathlib.Path,
    "deque": lambda parts: deque(*parts),
    "numpy": lambda parts: _numpy(*parts),
}


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)
