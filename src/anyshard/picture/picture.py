"""`visualize`, and the `Picture` that it returns."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from anyshard.errors import InvalidTypeError
from anyshard.geometry.box import as_sizes
from anyshard.geometry.sharding import Sharding
from anyshard.picture import svg, terminal
from anyshard.picture.grid import Grid, grid_of


class Picture:
    """Prints as text, in colour on a terminal, and shows itself as SVG in a notebook."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def svg(self) -> str:
        return svg.draw(self._grid)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as an SVG file."""
        Path(path).write_text(self.svg(), encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg()

    def __rich__(self) -> Text:
        return terminal.draw(self._grid)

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
    return Picture(grid_of(as_sizes(getattr(tensor, "shape", tensor), "a shape"), sharding))
