"""Reduces a sharded tensor to labelled rectangles on a grid, whatever they are then drawn with."""

from __future__ import annotations

import colorsys
import itertools
from typing import NamedTuple

from anyshard.geometry.box import Box, Shape
from anyshard.geometry.partition import partition
from anyshard.geometry.sharding import Sharding

_MOST_ROWS, _MOST_COLUMNS = 16, 12


class Tile(NamedTuple):
    rows: tuple[int, int]  # its first and last edge, by their numbers
    columns: tuple[int, int]
    label: str
    colour: str


class Grid(NamedTuple):
    title: str
    notes: list[str]
    row_edges: list[int]  # indices into the tensor; there are none for a dim that it lacks
    column_edges: list[int]
    tiles: list[Tile]


def grid_of(shape: Shape, sharding: Sharding) -> Grid:
    found, whole = partition(sharding, shape), Box.whole(shape)
    title = f"{tuple(shape)} as {sharding}"
    if not whole.numel:
        return Grid(title, ["no elements"], [], [], [])
    boxes = list(found.touching(whole, {}))
    cuts = [len({box.offsets[dim] for _, box in boxes}) for dim in range(len(shape))]
    dims = sorted(sorted(range(len(shape)), key=lambda dim: -cuts[dim])[:2])
    notes = [f"dim {dims[0]} down and dim {dims[1]} across"] if len(dims) == 2 else []
    if len(shape) > 2:
        notes.append("at index 0 of the other dims")
        boxes = [
            (p, b)
            for p, b in boxes
            if not any(b.offsets[d] for d in range(len(shape)) if d not in dims)
        ]
    # Each box's span down and across. A dim that the tensor lacks is one cell long.
    spans = [
        [(0, 1)] * (2 - len(dims)) + [(b.offsets[d], b.ends[d]) for d in dims] for _, b in boxes
    ]
    edges = [sorted({edge for span in spans for edge in span[side]}) for side in (0, 1)]
    if len(edges[0]) > _MOST_ROWS + 1 or len(edges[1]) > _MOST_COLUMNS + 1:
        notes.append(f"the top left corner of {len(edges[0]) - 1} by {len(edges[1]) - 1} cuts")
        edges = [edges[0][: _MOST_ROWS + 1], edges[1][: _MOST_COLUMNS + 1]]
    copies = [axis for axis in range(len(sharding.placements)) if axis not in sharding.order]
    tiles = []
    for (place, _), span in zip(boxes, spans, strict=True):
        if all(start < side[-1] for (start, _), side in zip(span, edges, strict=True)):
            rows, columns = (
                (e.index(a), e.index(min(b, e[-1]))) for (a, b), e in zip(span, edges, strict=True)
            )
            ranks = list(itertools.islice(found.holders(place, copies), 5))
            tiles.append(Tile(rows, columns, _label(ranks, sharding), _colour(ranks[0])))
    if sharding.is_partial:
        notes.append("a box is the reduction of its ranks' terms")
    return Grid(title, notes, edges[0] if len(dims) > 1 else [], edges[1] if dims else [], tiles)


def _label(ranks: list[int], sharding: Sharding) -> str:
    joint = "+" if sharding.is_partial else ","
    return joint.join(map(str, ranks)) if len(ranks) < 5 else f"{ranks[0]}{joint}{ranks[1]}{joint}…"


def _colour(rank: int) -> str:
    """Light enough for black text. Steps of the golden angle keep neighbours apart."""
    red, green, blue = colorsys.hls_to_rgb((0.58 + rank * 0.381966) % 1, 0.8, 0.7)
    return f"#{int(255 * red):02x}{int(255 * green):02x}{int(255 * blue):02x}"


def positions(edges: list[int], length: int, least: int) -> list[int]:
    """Where to draw `edges`: in proportion over about `length`, but at least `least` apart."""
    if not edges:
        return [0, 2 * least]
    gaps = (round(length * (b - a) / edges[-1]) for a, b in itertools.pairwise(edges))
    return list(itertools.accumulate((max(gap, least) for gap in gaps), initial=0))
