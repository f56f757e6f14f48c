"""Reads rules from TOML and JSON files.

[[rules]]                            {"rules": [
fuse = ["*.q", "*.k", "*.v"]           {"fuse": ["*.q", "*.k", "*.v"], "to": "*.qkv"}
to = "*.qkv"                         ]}
"""

from __future__ import annotations

import dataclasses
import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from anyshard.errors import AnyshardError, InvalidTypeError, InvalidValueError
from anyshard.rules.computing import Dequantize, Pad, Quantize
from anyshard.rules.kinds import Fuse, Ignore, Rename, Rule, Split, Stack, Transpose, Unstack

Rules = Sequence[Rule | Mapping[str, Any]] | str | os.PathLike[str] | None

MAX_FILE_BYTES = 4 << 20
_KINDS: dict[str, Any] = {
    kind.__name__.lower(): kind
    for kind in (Rename, Ignore, Fuse, Split, Stack, Unstack, Transpose, Pad, Quantize, Dequantize)
}


def as_rules(rules: Rules) -> tuple[Rule, ...]:
    """What a `rules=` argument stands for: rules, dicts as in a file, or the path of a file."""
    if isinstance(rules, str | os.PathLike):
        try:
            return _listed(_parse(rules))
        except (OSError, ValueError, RecursionError, AnyshardError) as error:
            raise InvalidValueError(
                f"cannot read the rules in {os.fspath(rules)}: {error}"
            ) from None
    return _listed(() if rules is None else rules)


def _parse(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InvalidValueError(f"it is larger than {MAX_FILE_BYTES} bytes")
    # Editors add byte-order marks, other line ends, and no-break spaces.
    text = data.decode(json.detect_encoding(data)).replace("\N{NO-BREAK SPACE}", " ")
    text = "\n".join(text.splitlines()).strip()
    suffix = os.path.splitext(path)[1].lower()
    is_json = suffix == ".json" or (suffix != ".toml" and text.startswith("{"))
    document = _stripped(json.loads(text) if is_json else tomllib.loads(text))
    if isinstance(document, dict):
        if list(document) != ["rules"]:
            raise InvalidValueError(f"expected just a list called 'rules', not {list(document)}")
        return document["rules"]
    return document


def _stripped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key.strip(): _stripped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_stripped, value))
    return value.strip() if isinstance(value, str) else value


def _listed(rules: Any) -> tuple[Rule, ...]:
    if isinstance(rules, str) or not isinstance(rules, Sequence):
        raise InvalidTypeError(f"rules come in a list, or a TOML or JSON file: got {rules!r}")
    return tuple(_rule(entry, number) for number, entry in enumerate(rules, 1))


def _rule(entry: Any, number: int) -> Rule:
    if isinstance(entry, Rule):
        return entry
    kinds = [key for key in entry if key in _KINDS] if isinstance(entry, Mapping) else []
    if len(kinds) != 1:
        raise InvalidValueError(f"rule {number} must be one of {', '.join(_KINDS)}: got {entry!r}")
    options = {key: value for key, value in entry.items() if key != kinds[0]}
    fields = dataclasses.fields(_KINDS[kinds[0]])[1:]
    needed = {field.name for field in fields if field.default is dataclasses.MISSING}
    if not needed <= options.keys() <= {field.name for field in fields}:
        takes = ", ".join(field.name for field in fields) or "nothing more"
        raise InvalidValueError(f"rule {number}, {kinds[0]}, takes {takes}: got {list(options)}")
    rule: Rule = _KINDS[kinds[0]](entry[kinds[0]], **options)
    return rule
