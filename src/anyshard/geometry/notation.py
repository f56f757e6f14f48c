"""A short notation for shapes, meshes and placements, which needs no quotes in a shell."""

from __future__ import annotations

import math
import re

import numpy as np

from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Shape
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Flat, Partial, Placement, Replicate, Shard

MOST_RANKS = 1 << 20

_LIST = r"\d+(?:\+\d+)*"
_SHARD = re.compile(rf"s(-?\d+)(?::({_LIST})|@({_LIST}))?(?:/(\d+))?")


def _numbers(text: str | None) -> list[int] | None:
    return None if text is None else [int(number) for number in text.split("+")]


def _tight(text: str) -> str:
    return "".join(text.split()).replace("\N{MULTIPLICATION SIGN}", "x")


def parse_shape(text: str) -> Shape | None:
    """The shape in "4096x1024" or "(4096, 1024)", or None if it is no shape."""
    inner = _tight(text).lower().strip("()[]").rstrip(",")
    if not re.fullmatch(r"\d+([x,]\d+)*", inner):
        return None
    return tuple(int(size) for size in re.split("[x,]", inner))


def parse_mesh(text: str) -> Mesh:
    axes, _, where = _tight(text).partition("@")
    names = None
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", axes):
        names, axes = re.findall(r"(\w+)=", axes), re.sub(r"\w+=", "", axes)
    if (shape := parse_shape(axes)) is None or not re.fullmatch(f"({_LIST})?", where):
        raise InvalidValueError(f"{text!r} is not a mesh. Write it like 4, 2x2, dp=2,tp=4 or 2x2@4")
    ranks, size = _numbers(where or "0") or [], math.prod(shape)
    if size + max(ranks) > MOST_RANKS + 1:
        raise InvalidValueError(f"the mesh {text!r} goes past the limit of {MOST_RANKS} ranks")
    if len(ranks) not in (1, size):
        raise InvalidValueError(
            f"the mesh {text!r} has {size} places, but lists {len(ranks)} ranks"
        )
    return Mesh(np.reshape(ranks if len(ranks) > 1 else ranks[0] + np.arange(size), shape), names)


def parse_placements(text: str) -> list[Placement]:
    return [_placement(word) for word in _tight(text).lower().split(",")]


def _placement(word: str) -> Placement:
    if word == "r":
        return Replicate()
    if found := re.fullmatch(r"p(?::(\w+))?", word):
        return Partial(found[1] or "sum")
    if found := re.fullmatch(f"f(?::({_LIST}))?", word):
        return Flat(_numbers(found[1]))
    if found := _SHARD.fullmatch(word):
        sizes, sections = _numbers(found[2]), _numbers(found[3])
        return Shard(int(found[1]), sizes=sizes, sections=sections, multiple_of=int(found[4] or 1))
    raise InvalidValueError(f"{word!r} is not a placement. Write R, S0, S1, F or P, or see --help")
