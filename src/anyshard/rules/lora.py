"""`Lora`: how a low-rank adapter changes a weight, and the transforms that merge it in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from anyshard.geometry.box import Shape
from anyshard.rules.transforms import Transform
from anyshard.rules.views import View


class Lora(NamedTuple):
    """One adapter of one weight: the keys of its tensors, which are laid out as PEFT has them."""

    a: str  # rank by inputs; for experts, each one's rows follow the last one's
    b: str  # outputs by rank; for experts, each column is there for all of them in turn
    scaling: float
    order: Literal["outputs first", "inputs first"]  # of the weight's last two dims
    magnitudes: str | None = None  # of DoRA, one for each output


def merged_view(
    key: str,
    dtype: str,
    adapters: Sequence[Lora],
    shapes: Mapping[str, Shape],
    transforms: dict[str, Transform],
) -> View:
    """The weight `key` with its adapters merged in. It adds what computes that to `transforms`."""
    shape = shapes[key]
    view = View.of(key, shape)
    for adapter in adapters:
        inputs, block = [view, *_factors(adapter, shape, shapes)], (1,) * len(shape)
        if adapter.magnitudes is not None:
            inputs.append(View.of(adapter.magnitudes, shapes[adapter.magnitudes]).unsqueezed(1))
            block = (1, shape[1])
        is_rounded = adapter is adapters[-1] or dtype == "float64"
        result = dtype if is_rounded else "float32"
        transform = Transform("lora", key, shape, block, tuple(inputs), result, adapter.scaling)
        transforms[name := transform.key] = transform
        view = View.of(name, shape)
    return view


def _factors(adapter: Lora, shape: Shape, shapes: Mapping[str, Shape]) -> tuple[View, View]:
    """The two matrices, or stacks of them, whose product has the weight's shape."""
    a, b = View.of(adapter.a, shapes[adapter.a]), View.of(adapter.b, shapes[adapter.b])
    if len(shape) == 3:
        experts = shape[0]
        rank = a.shape[0] // experts
        rows = (a.narrowed(0, at * rank, (at + 1) * rank) for at in range(experts))
        columns = (b.narrowed(1, at * experts, (at + 1) * experts) for at in range(rank))
        a = View.joined([each.unsqueezed(0) for each in rows], 0)
        b = View.joined([each.transposed(0, 1).unsqueezed(2) for each in columns], 2)
    if adapter.order == "inputs first":
        return a.transposed(-1, -2), b.transposed(-1, -2)
    return b, a
