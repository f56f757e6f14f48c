"""`Pattern`: a key with blanks, by which rules pick keys and make new ones."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from anyshard.errors import InvalidTypeError, InvalidValueError

MAX_NAME_LENGTH = 1024  # of a name that a rule makes

_BLANK = re.compile(r"(\*|\{\w+\})")
_MOST_CHOICES = 2  # a regular expression takes the key's length to this power in steps


class Pattern:
    """A key with blanks: `*` stands for any text, and `{name}` for one part between dots.

    If a key fits in several ways, earlier blanks take as much as they can.
    """

    def __init__(self, text: str) -> None:
        tokens = _BLANK.split(text)
        self._fixed = tokens[::2]  # the text before each blank, and after the last
        if any(mark in fixed for fixed in self._fixed for mark in "{}\\^$"):
            raise InvalidValueError(
                f"{text!r} is not a pattern: write * for any text and {{name}} for one part "
                "between dots, not a regular expression"
            )
        self.blanks: list[str] = []
        stars = choices = 0
        for blank, after in zip(tokens[1::2], self._fixed[1:], strict=True):
            stars += blank == "*"
            self.blanks.append(f"*{stars}" if blank == "*" else blank)  # stars go by their order
            choices += blank == "*" or not after.startswith(".")  # it may end in several places
        self._regex = None
        if choices <= _MOST_CHOICES:
            parts = [re.escape(token) for token in tokens]
            parts[1::2] = ["(.*)" if blank[0] == "*" else r"([^.]+)" for blank in self.blanks]
            self._regex = re.compile("".join(parts), re.DOTALL)

    def match(self, key: str) -> dict[str, str] | None:
        """What each blank stands for in `key`, or None if it doesn't fit."""
        if self._regex is None:
            texts = self._search(key)
        else:
            texts = found.groups() if (found := self._regex.fullmatch(key)) else None
        if texts is None:
            return None
        values: dict[str, str] = {}
        for blank, text in zip(self.blanks, texts, strict=True):
            if values.setdefault(blank, text) != text:  # a name used twice has one value
                return None
        return values

    def _search(self, key: str) -> Sequence[str] | None:
        """The text of each blank, found without backtracking, in one pass over `key` for each."""
        if not key.startswith(self._fixed[0]) or not all(fixed in key for fixed in self._fixed):
            return None
        ends: list[dict[int, int]] = []  # for each blank, from the last: its end, by its start
        rest_fits: Mapping[int, int] = {len(key): len(key)}  # has where the rest may start
        for blank, after in zip(reversed(self.blanks), reversed(self._fixed), strict=False):
            is_star, end, own = blank[0] == "*", None, {}
            for at in reversed(range(len(key) + 1)):
                if not is_star and key.startswith(".", at):
                    end = None
                if end is None and at + len(after) in rest_fits and key.startswith(after, at):
                    end = at
                if end is not None and (is_star or end > at):
                    own[at] = end
            if not own:
                return None
            ends.append(rest_fits := own)
        texts, start = [], len(self._fixed[0])
        if start not in rest_fits:
            return None
        for own, after in zip(reversed(ends), self._fixed[1:], strict=True):
            texts.append(key[start : own[start]])
            start = own[start] + len(after)
        return texts

    def fill(self, values: Mapping[str, str]) -> str:
        """The key with these values in its blanks. It refuses one that no model would have."""
        tokens = [self._fixed[0]]
        for blank, after in zip(self.blanks, self._fixed[1:], strict=True):
            tokens += values[blank], after
        if (length := sum(map(len, tokens))) > MAX_NAME_LENGTH:
            raise InvalidValueError(
                f"it would make a name of {length} characters, and the limit is {MAX_NAME_LENGTH}; "
                "see that no rule repeats a blank by mistake"
            )
        return "".join(tokens)


_compiled = lru_cache(maxsize=1024)(Pattern)


def pattern(text: object) -> Pattern:
    if not isinstance(text, str):
        raise InvalidTypeError(f"a pattern is a string, not {text!r}")
    return _compiled(text)
