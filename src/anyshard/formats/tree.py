"""Nested state as flat lists of tensors and plain values, and back.

Each has a path of dict keys and list indices. A list or tuple that holds tensors is listed as an
empty one, which the paths below it fill.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.formats.stored import Path, Stored, key_of
from anyshard.formats.values import MAX_DEPTH, encode

PER_RANK = "per_rank"
_SHELLS = {"dict": {"dict": []}, "list": [], "tuple": {"tuple": []}}


@dataclass(frozen=True)
class TensorSlot:
    """Stands for the stored tensor with this key."""

    key: str


@dataclass(frozen=True)
class Plain:
    """A value that holds no tensor, as `values.encode` gives it."""

    encoded: Any


class Branch(dict[str | int, "Branch | TensorSlot | Plain"]):
    """A container, by the keys or indices of what it holds."""

    kind = "dict"  # or "list", "tuple" or PER_RANK
    ranks = 0  # that saved it, if it is PER_RANK


Node = Branch | TensorSlot | Plain


def name_path(path: Path) -> str:
    return repr(key_of(path)) if path else "the state"


def children(value: Any, is_special: Callable[[Any], bool], path: Path) -> Mapping[Any, Any] | None:
    """What lies below a container that is stored entry by entry, or None for a plain value."""
    if not isinstance(value, Mapping | list | tuple) or not value:
        return None
    if not isinstance(value, Mapping):
        return dict(enumerate(value)) if holds(value, is_special, path) else None
    odd = [key for key in value if not _is_plain_key(key)]
    if not odd and type(value) not in (Counter, OrderedDict):
        return value
    if not holds(value, is_special, path):
        return None
    if odd:
        raise InvalidTypeError(
            f"{name_path(path)} holds tensors, so its keys must be strings or integers, not "
            f"{odd[0]!r}"
        )
    return value


def _is_plain_key(key: Any) -> bool:
    if type(key) is str and key.isascii():
        return True
    return type(key) in (str, int) and bool(encode(key) == key)


def holds(value: Any, is_special: Callable[[Any], bool], path: Path, depth: int = 0) -> bool:
    """Whether there is a special object anywhere in `value`."""
    check_depth(path, depth)
    if is_special(value):
        return True
    if not isinstance(value, Mapping | list | tuple):
        return False
    below = value.values() if isinstance(value, Mapping) else value
    return any(holds(item, is_special, path, depth + 1) for item in below)


def check_depth(path: Path, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidValueError(
            f"{name_path(path[:4])} is nested more than {MAX_DEPTH} deep, or contains itself"
        )


def walk(
    value: Any, is_special: Callable[[Any], bool], path: Path = ()
) -> Iterator[tuple[Path, Any]]:
    """Each special object as it is, and all else as `Plain` values."""
    check_depth(path, len(path))
    if is_special(value):
        yield path, value
    elif (below := children(value, is_special, path)) is not None:
        if not isinstance(value, Mapping):
            yield path, Plain(_SHELLS["list" if isinstance(value, list) else "tuple"])
        for step, child in below.items():
            if len(path) < MAX_DEPTH and is_special(child):  # the usual case, with no generator
                yield (*path, step), child
            else:
                yield from walk(child, is_special, (*path, step))
    else:
        try:
            yield path, Plain(encode(value))
        except InvalidTypeError as error:
            raise InvalidTypeError(f"{name_path(path)}: {error}") from None


def versions(value: Any, path: Path = ()) -> dict[str, Any]:
    """What the state dicts within `value` say about their modules, encoded, by module."""
    found: dict[str, Any] = {}
    if isinstance(value, Mapping) and len(path) < MAX_DEPTH:
        metadata = vars(value).get("_metadata") if isinstance(value, OrderedDict) else None
        if isinstance(metadata, dict):
            for name, entry in metadata.items():
                with suppress(InvalidTypeError):
                    if isinstance(entry, dict):
                        found[key_of((*path, name) if name else path)] = encode(dict(entry))
        for step, child in value.items():
            if isinstance(child, Mapping):
                found |= versions(child, (*path, step))
    return found


def assemble(tensors: Mapping[str, Path], values: Iterable[tuple[Path, Any]]) -> Node:
    """The tree that has these paths, or an error if one path leads through another's value."""
    top = Branch()
    leaves = [(path, TensorSlot(key)) for key, path in tensors.items()]
    for path, leaf in [*((path, _node(encoded)) for path, encoded in values), *leaves]:
        parent: Any = top
        *lead, last = (0, *path)
        for step in lead:
            if step not in parent or parent[step] == Plain(None):
                parent[step] = Branch()
            if not isinstance(parent := parent[step], Branch):
                raise InvalidValueError(f"{name_path(path)} lies below a tensor or a plain value")
        known = parent.get(last)
        if known is None or known == Plain(None):  # None stands for "I have no part in this"
            parent[last] = leaf
        elif isinstance(known, Branch) and isinstance(leaf, Branch):
            known.kind, known.ranks = leaf.kind, leaf.ranks
        elif leaf != Plain(None):
            raise InvalidValueError(f"{name_path(path)} is two different kinds of thing")
    return top.get(0, top)


def _node(encoded: Any) -> Node:
    branch = Branch()
    if isinstance(encoded, dict) and PER_RANK in encoded:
        branch.kind, branch.ranks = PER_RANK, int(encoded[PER_RANK])
    elif kinds := [kind for kind, shell in _SHELLS.items() if encoded == shell]:
        branch.kind = kinds[0]
    else:
        return Plain(encoded)
    return branch


def per_rank_counts(values: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    """By the key of each `PerRank` among these values, the number of ranks that saved it."""
    return {key_of(p): v[PER_RANK] for p, v in values if isinstance(v, dict) and PER_RANK in v}


def of_stored(stored: Stored) -> Node:
    return assemble({key: tensor.path for key, tensor in stored.tensors.items()}, stored.values)


def plain_values(stored: Stored) -> dict[str, Any]:
    """The encoded values by key, without the shells that only give a container its type."""
    return {key_of(path): encoded for path, encoded in plain_leaves(of_stored(stored))}


def plain_leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, Plain):
        yield path, node.encoded
    elif isinstance(node, Branch):
        if not node and path:
            yield path, _SHELLS.get(node.kind)
        for step, child in node.items():
            yield from plain_leaves(child, (*path, step))
