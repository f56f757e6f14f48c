"""Random fills whose result does not depend on the sharding.

The tensor is cut into tiles by its shape alone. Each tile is drawn by PyTorch's own operator, from
a generator that is seeded with the fill's key and the tile's place. A rank draws the tiles that
meet its boxes.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from anyshard.geometry.box import Box, Shape
from anyshard.runtime import (
    operator_private,
)
from anyshard.tensor.base import Args, Kwargs, handles, name_of, unsupported
from anyshard.tensor.operators import align
from anyshard.tensor.operators.shared_seed import value_of_first_rank
from anyshard.tensor.sharded import ShardedTensor

_TILE = 1 << 15  # elements. Changing it changes what every seed gives.

Draw = Callable[[torch.Tensor, torch.Generator], object]


def _fill(x: ShardedTensor, name: str, draw: Draw, source: torch.Generator | None) -> ShardedTensor:
    if x.is_meta:
        return x
    # Every rank takes a key from its generator, so that generators seeded alike stay alike.
    home = "cpu" if source is None else source.device
    own = torch.randint(1 << 62, (2,), generator=source, device=home).cpu().numpy().tobytes()
    sizes, seeded = _tile_sizes(x.shape), _seeder(x.device)
    scratch = x._shards.parts[0].new_empty(math.prod(sizes))
    draw(scratch[:1], seeded(b""))  # so that all ranks refuse bad arguments, whatever they hold
    key = value_of_first_rank(own, x, name)
    for box, view in x._shards.boxes():
        for tile, inside, place in _tiles(x.shape, sizes, box):
            values = scratch[: tile.numel].view(tile.sizes)
            draw(values, seeded(key + repr(tile.offsets).encode()))
            view[place].copy_(values[inside])
    align.blank_other_terms(x)
    return x


def _tile_sizes(shape: Shape) -> Shape:
    """A tile as near to a cube as can be, so that little is wasted whichever dim is sharded."""
    sizes = [max(size, 1) for size in shape]
    while math.prod(sizes) > _TILE:
        longest = max(sizes)
        sizes[sizes.index(longest)] = 1 << (longest - 1).bit_length() - 1
    return tuple(sizes)


def _tiles(shape: Shape, sizes: Shape, box: Box) -> Iterator[tuple[Box, Any, Any]]:
    """Each tile that meets `box`, and the slices of their overlap in the tile and in the box."""
    lines = []
    for length, step, start, stop in zip(shape, sizes, box.offsets, box.ends, strict=True):
        line = []
        for at in range(start - start % step, stop, step):
            low, high = max(at, start), min(at + step, stop)
            slices = slice(low - at, high - at), slice(low - start, high - start)
            line.append((at, min(step, length - at), *slices))
        lines.append(line)
    for cell in itertools.product(*lines):
        offsets, extents, inside, place = zip(*cell, strict=True) if cell else [()] * 4
        yield Box(offsets, extents), inside, place


def _seeder(device: torch.device) -> Callable[[bytes], torch.Generator]:
    generator = torch.Generator(device)
    if device.type != "cpu":
        return lambda text: generator.manual_seed(int.from_bytes(hashlib.shake_128(text).digest(8)))
    # A CPU generator keeps 32 bits of a seed, and two tiles of a large model would collide.
    state, view = operator_private.cpu_generator_state()
    words = view.numpy()

    def seeded(text: bytes) -> torch.Generator:
        words[:] = np.frombuffer(hashlib.shake_128(text).digest(4 * len(words)), "<u4")
        return generator.set_state(state)

    return seeded


@handles("normal_", "uniform_", "random_", "exponential_", "geometric_", "log_normal_", "cauchy_")
def _in_place(func: Any, args: Args, kwargs: Kwargs) -> ShardedTensor:
    run = operator_private.direct(func)

    def draw(tile: torch.Tensor, generator: torch.Generator) -> None:
        run(tile, *args[1:], generator=generator)

    return _fill(args[0], name_of(func), draw, kwargs.get("generator"))


def _blank(x: ShardedTensor, **options: Any) -> torch.Tensor:
    """A new tensor that is sharded like `x`, with replicas in place of partial sums."""
    return (torch.ones_like if x.sharding.is_partial else torch.empty_like)(x, **options)


@handles("rand_like", "randn_like", "randint_like")
def _like(func: Any, args: Args, kwargs: Kwargs) -> Any:
    options = dict(kwargs)
    generator = options.pop("generator", None)
    if "out" in options:
        raise unsupported(func)
    method = {"rand_like": "uniform_", "randn_like": "normal_"}.get(name_of(func), "random_")
    return getattr(_blank(args[0], **options), method)(*map(int, args[1:]), generator=generator)


@handles("bernoulli", "bernoulli_")
def _bernoulli(func: Any, args: Args, kwargs: Kwargs) -> Any:
    named = operator_private.named_arguments(func, args, kwargs)
    x, generator = args[0], named["generator"]
    p: Any = named.get("p", x)
    if not isinstance(x, ShardedTensor) or "out" in named:
        raise unsupported(func)
    out: Any = x if name_of(func).endswith("_") else _blank(x)
    if isinstance(p, torch.Tensor):
        wide = torch.promote_types(p.dtype, torch.float32)
        return out.copy_(_blank(x, dtype=wide).uniform_(generator=generator) < p)
    return _fill(out, "bernoulli_", lambda tile, g: tile.bernoulli_(p, generator=g), generator)


@handles("native_dropout")
def _dropout(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """What `dropout` calls on an accelerator."""
    x, p, is_training = args
    kept = 1 if is_training is False else 1 - p
    mask = _blank(x, dtype=torch.bool).bernoulli_(kept)
    return x * mask * (1 / kept if kept else 0), mask


@handles("normal")
def _normal(func: Any, args: Args, kwargs: Kwargs) -> Any:
    named = operator_private.named_arguments(func, args, kwargs)
    if "out" in named:
        raise unsupported(func)
    mean, std = named["mean"], named["std"]
    return _blank(mean + std).normal_(generator=named["generator"]).mul_(std).add_(mean)


def trunc_normal_by_tiles(original: Any) -> Any:
    """Runs `trunc_normal_` tile by tile.

    On a whole tensor, ranks would have to agree on its redraws.
    """

    def trunc_normal(
        tensor: torch.Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> Any:
        if not isinstance(tensor, ShardedTensor):
            return original(tensor, mean, std, a, b, generator=generator)
        torch.autograd.graph.increment_version(tensor)
        return _fill(
            tensor, "trunc_normal_", lambda tile, g: original(tile, mean, std, a, b, g), generator
        )

    return trunc_normal
