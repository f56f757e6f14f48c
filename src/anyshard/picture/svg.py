"""Draws a grid as SVG, on a white card so that it reads on dark pages too."""

from __future__ import annotations

from html import escape

from anyshard.picture.grid import Grid, positions

_CHARACTER = 8  # pixels across, at the font's size
_TOP, _PAD = 56, 14


def draw(grid: Grid) -> str:
    longest = max(
        (len(str(x)) for x in (*(t.label for t in grid.tiles), *grid.column_edges)), default=0
    )
    left = _PAD + max((_CHARACTER * len(str(edge)) + 6 for edge in grid.row_edges), default=4)
    ys = [_TOP + y for y in positions(grid.row_edges, 220, 24)]
    xs = [left + x for x in positions(grid.column_edges, 420, _CHARACTER * (longest + 2))]
    notes = "; ".join(grid.notes)
    width = max(xs[-1] + 2 * _PAD, _CHARACTER * max(len(grid.title), len(notes)) + 2 * _PAD)
    height = ys[-1] + 40
    parts = [f'<rect width="{width}" height="{height}" rx="6" fill="white"/>']
    for tile in grid.tiles:
        (top, bottom), (start, end) = (ys[i] for i in tile.rows), (xs[i] for i in tile.columns)
        parts += [
            f'<rect x="{start}" y="{top}" width="{end - start}" height="{bottom - top}" '
            f'fill="{tile.colour}" stroke="#334"/>',
            _text((start + end) // 2, (top + bottom) // 2 + 5, tile.label, "middle"),
        ]
    parts += [
        _text(x, _TOP - 7, e, "middle", "#667") for x, e in zip(xs, grid.column_edges, strict=False)
    ]
    parts += [
        _text(left - 6, y + 5, e, "end", "#667") for y, e in zip(ys, grid.row_edges, strict=False)
    ]
    parts += [
        _text(_PAD, 24, grid.title, "start"),
        _text(_PAD, height - _PAD, notes, "start", "#667"),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="13">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _text(x: int, y: int, text: object, anchor: str, colour: str = "#112") -> str:
    return (
        f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(str(text))}</text>'
    )
