"""`visualize`: pictures of which ranks hold which boxes, as text or SVG. No torch."""

from __future__ import annotations

import colorsys
import itertools
import os
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from anyshard.errors import InvalidTypeError
from anyshard.geometry.box import Box, Shape, as_sizes
from anyshard.geometry.partition import partition
from anyshard.geometry.sharding import Sharding

_MOST_ROWS, _MOST_COLUMNS = 16, 12

_CHARACTER = 8  # SVG pixels across, at the font's size
_TOP, _PAD = 56, 14

_UP, _DOWN, _LEFT, _RIGHT = 1, 2, 4, 8
_LINES = " │││─┘┐┤─└┌├─┴┬┼"  # by the directions in which lines leave a character


class Picture:
    """Prints as text, in colour on a terminal, and shows itself as SVG in a notebook."""

    def __init__(self, chart: _Chart) -> None:
        self._chart = chart

    def svg(self) -> str:
        return _as_svg(self._chart)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as an SVG file."""
        Path(path).write_text(self.svg(), encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg()

    def __rich__(self) -> Text:
        return _as_text(self._chart)

    def __repr__(self) -> str:
        console = Console(force_jupyter=False, soft_wrap=True)
        with console.capture() as captured:
            console.print(self.__rich__(), end="")
        return captured.get()


def visualize(tensor: Any, sharding: Sharding | None = None) -> Picture:
    """A picture of which ranks hold which boxes. Not collective.

    Pass a `ShardedTensor` or a DTensor, or else a shape and a sharding.
    """
    if sharding is None and hasattr(tensor, "device_mesh"):
        sharding = getattr(tensor, "sharding", None) or Sharding(
            tensor.device_mesh, tensor.placements
        )
    if not isinstance(sharding, Sharding):
        raise InvalidTypeError("visualize takes a sharded tensor, or a shape and a Sharding")
    return Picture(_chart_of(as_sizes(getattr(tensor, "shape", tensor), "a shape"), sharding))


class _Tile(NamedTuple):
    rows: tuple[int, int]  # its first and last edge, by their numbers
    columns: tuple[int, int]
    label: str
    colour: str


class _Chart(NamedTuple):
    """A sharded tensor as labelled rectangles, whatever they are then drawn with."""

    title: str
    notes: list[str]
    row_edges: list[int]  # indices into the tensor; there are none for a dim that it lacks
    column_edges: list[int]
    tiles: list[_Tile]


def _chart_of(shape: Shape, sharding: Sharding) -> _Chart:
    found, whole = partition(sharding, shape), Box.whole(shape)
    title = f"{tuple(shape)} as {sharding}"
    if not whole.numel:
        return _Chart(title, ["no elements"], [], [], [])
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
            tiles.append(_Tile(rows, columns, _label(ranks, sharding), _colour(ranks[0])))
    if sharding.is_partial:
        notes.append("a box is the reduction of its ranks' terms")
    return _Chart(title, notes, edges[0] if len(dims) > 1 else [], edges[1] if dims else [], tiles)


def _label(ranks: list[int], sharding: Sharding) -> str:
    joint = "+" if sharding.is_partial else ","
    return joint.join(map(str, ranks)) if len(ranks) < 5 else f"{ranks[0]}{joint}{ranks[1]}{joint}…"


def _colour(rank: int) -> str:
    """Light enough for black text. Steps of the golden angle keep neighbours apart."""
    red, green, blue = colorsys.hls_to_rgb((0.58 + rank * 0.381966) % 1, 0.8, 0.7)
    return f"#{int(255 * red):02x}{int(255 * green):02x}{int(255 * blue):02x}"


def _positions(edges: list[int], length: int, least: int) -> list[int]:
    """Where to draw `edges`: in proportion over about `length`, but at least `least` apart."""
    if not edges:
        return [0, 2 * least]
    gaps = (round(length * (b - a) / edges[-1]) for a, b in itertools.pairwise(edges))
    return list(itertools.accumulate((max(gap, least) for gap in gaps), initial=0))


def _as_svg(chart: _Chart) -> str:
    """On a white card, so that it reads on dark pages too."""
    longest = max(
        (len(str(x)) for x in (*(t.label for t in chart.tiles), *chart.column_edges)), default=0
    )
    left = _PAD + max((_CHARACTER * len(str(edge)) + 6 for edge in chart.row_edges), default=4)
    ys = [_TOP + y for y in _positions(chart.row_edges, 220, 24)]
    xs = [left + x for x in _positions(chart.column_edges, 420, _CHARACTER * (longest + 2))]
    notes = "; ".join(chart.notes)
    width = max(xs[-1] + 2 * _PAD, _CHARACTER * max(len(chart.title), len(notes)) + 2 * _PAD)
    height = ys[-1] + 40
    parts = [f'<rect width="{width}" height="{height}" rx="6" fill="white"/>']
    for tile in chart.tiles:
        (top, bottom), (start, end) = (ys[i] for i in tile.rows), (xs[i] for i in tile.columns)
        parts += [
            f'<rect x="{start}" y="{top}" width="{end - start}" height="{bottom - top}" '
            f'fill="{tile.colour}" stroke="#334"/>',
            _svg_text((start + end) // 2, (top + bottom) // 2 + 5, tile.label, "middle"),
        ]
    parts += [
        _svg_text(x, _TOP - 7, e, "middle", "#667")
        for x, e in zip(xs, chart.column_edges, strict=False)
    ]
    parts += [
        _svg_text(left - 6, y + 5, e, "end", "#667")
        for y, e in zip(ys, chart.row_edges, strict=False)
    ]
    parts += [
        _svg_text(_PAD, 24, chart.title, "start"),
        _svg_text(_PAD, height - _PAD, notes, "start", "#667"),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="13">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _svg_text(x: int, y: int, text: object, anchor: str, colour: str = "#112") -> str:
    return (
        f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(str(text))}</text>'
    )


def _as_text(chart: _Chart) -> Text:
    """In characters, which make sense with or without colour."""
    text = Text(chart.title)
    if chart.tiles:
        text += _text_body(chart)
    if chart.notes:
        text.append("\n" + "; ".join(chart.notes), style="dim")
    return text


def _text_body(chart: _Chart) -> Text:
    least = 2 + max(len(str(x)) for x in (*(t.label for t in chart.tiles), *chart.column_edges))
    ys, xs = _positions(chart.row_edges, 12, 2), _positions(chart.column_edges, 56, least)
    lines = [[0] * (xs[-1] + 1) for _ in range(ys[-1] + 1)]
    fills: dict[tuple[int, int], tuple[str, str]] = {}
    for tile in chart.tiles:
        (top, bottom), (left, right) = (ys[i] for i in tile.rows), (xs[i] for i in tile.columns)
        for y in (top, bottom):
            for x in range(left, right):
                lines[y][x] |= _RIGHT
                lines[y][x + 1] |= _LEFT
        for y in range(top, bottom):
            for x in (left, right):
                lines[y][x] |= _DOWN
                lines[y + 1][x] |= _UP
        for y in range(top + 1, bottom):
            row = (tile.label if y == (top + bottom) // 2 else "").center(right - left - 1)
            fills |= {
                (y, x): (char, f"black on {tile.colour}") for x, char in enumerate(row, left + 1)
            }
    margin = max((len(str(edge)) + 1 for edge in chart.row_edges), default=0)
    ruler = ""
    for x, edge in zip(xs, chart.column_edges, strict=False):
        ruler = ruler.ljust(margin + x) + str(edge)
    text = Text(f"\n{ruler}" if ruler else "")
    row_edges = dict(zip(ys, chart.row_edges, strict=False))
    for y, marks in enumerate(lines):
        text.append("\n" + (f"{row_edges[y]} " if y in row_edges else "").rjust(margin))
        for x, mark in enumerate(marks):
            text.append(*fills.get((y, x), (_LINES[mark], "")))
    return text
