"""Patterns of keys: `*` stands for any text, and `{name}` for one part between dots."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache

from anyshard.errors import InvalidTypeError, InvalidValueError

_BLANK = re.compile(r"(\*|\{\w+\})")


class Pattern:
    def __init__(self, text: str) -> None:
        self._tokens = _BLANK.split(text)  # fixed text and blanks, in turn
        if any(mark in fixed for fixed in self._tokens[::2] for mark in "{}\\^$"):
            raise InvalidValueError(
                f"{text!r} is not a pattern: write * for any text and {{name}} for one part "
                "between dots, not a regular expression"
            )
        self.blanks: list[str] = []
        for blank in self._tokens[1::2]:  # stars are told apart by their order
            stars = sum(known.startswith("*") for known in self.blanks)
            self.blanks.append(f"*{stars + 1}" if blank == "*" else blank)
        parts = [re.escape(token) for token in self._tokens]
        parts[1::2] = ["(.*)" if blank[0] == "*" else r"([^.]+)" for blank in self.blanks]
        self._regex = re.compile("".join(parts), re.DOTALL)

    def match(self, key: str) -> dict[str, str] | None:
        """What each blank stands for in `key`, or None if it doesn't fit."""
        if (found := self._regex.fullmatch(key)) is None:
            return None
        values = dict(zip(self.blanks, found.groups(), strict=True))
        return values if self.fill(values) == key else None  # a name used twice has one value

    def fill(self, values: Mapping[str, str]) -> str:
        tokens = list(self._tokens)
        tokens[1::2] = [values[blank] for blank in self.blanks]
        return "".join(tokens)


_compiled = lru_cache(maxsize=1024)(Pattern)


def pattern(text: object) -> Pattern:
    if not isinstance(text, str):
        raise InvalidTypeError(f"a pattern is a string, not {text!r}")
    return _compiled(text)
