"""Draws a grid in characters, which make sense with or without colour."""

from __future__ import annotations

from rich.text import Text

from anyshard.picture.grid import Grid, positions

_UP, _DOWN, _LEFT, _RIGHT = 1, 2, 4, 8
_LINES = " │││─┘┐┤─└┌├─┴┬┼"  # by the directions in which lines leave a character


def draw(grid: Grid) -> Text:
    text = Text(grid.title)
    if grid.tiles:
        text += _body(grid)
    if grid.notes:
        text.append("\n" + "; ".join(grid.notes), style="dim")
    return text


def _body(grid: Grid) -> Text:
    least = 2 + max(len(str(x)) for x in (*(t.label for t in grid.tiles), *grid.column_edges))
    ys, xs = positions(grid.row_edges, 12, 2), positions(grid.column_edges, 56, least)
    lines = [[0] * (xs[-1] + 1) for _ in range(ys[-1] + 1)]
    fills: dict[tuple[int, int], tuple[str, str]] = {}
    for tile in grid.tiles:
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
    margin = max((len(str(edge)) + 1 for edge in grid.row_edges), default=0)
    ruler = ""
    for x, edge in zip(xs, grid.column_edges, strict=False):
        ruler = ruler.ljust(margin + x) + str(edge)
    text = Text(f"\n{ruler}" if ruler else "")
    row_edges = dict(zip(ys, grid.row_edges, strict=False))
    for y, marks in enumerate(lines):
        text.append("\n" + (f"{row_edges[y]} " if y in row_edges else "").rjust(margin))
        for x, mark in enumerate(marks):
            text.append(*fills.get((y, x), (_LINES[mark], "")))
    return text
