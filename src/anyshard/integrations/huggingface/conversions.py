"""Runs transformers' converters on tensors with no data, so that they become boxes in a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from anyshard.checkpoint.loading.key_mapping import Computation
from anyshard.errors import first_few
from anyshard.geometry.box import Shape
from anyshard.integrations.huggingface import transformers_private
from anyshard.rules import View
from anyshard.state.tracing import trace


class Input(NamedTuple):
    """A tensor that one of transformers' converters takes."""

    key: str
    pattern: str  # of the converter, by which it takes this key
    view: View
    dtype: torch.dtype


@dataclass
class Converted:
    """The results of converters: as views where tracing worked, and otherwise as computations."""

    views: dict[str, View] = field(default_factory=dict)
    computations: list[Computation] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def shapes(self) -> dict[str, Shape]:
        computed = {
            key: form[0] for each in self.computations for key, form in each.outputs.items()
        }
        return {key: view.shape for key, view in self.views.items()} | computed

    def add(
        self,
        model: Any,
        converter: Any,
        first: str,
        inputs: list[Input],
        name: Callable[[str], str],
    ) -> None:
        """Adds a converter's results. `first` is the key of one, and `name` gives final keys."""

        def run(tensors: Iterable[torch.Tensor]) -> dict[str, Any]:
            given = [(*each[:2], tensor) for each, tensor in zip(inputs, tensors, strict=True)]
            return {
                name(k): t
                for k, t in transformers_private.convert(converter, model, first, given).items()
            }

        try:
            traced = run(trace(each.view, each.dtype) for each in inputs)
            self.views |= {key: tensor.boxes() for key, tensor in traced.items()}
            return
        except Exception:  # if the fault is not the tracing's, it comes again below
            pass
        try:
            made = run(torch.empty(i.view.shape, dtype=i.dtype, device="meta") for i in inputs)
        except Exception as error:
            keys = first_few([repr(each.key) for each in inputs], 4)
            self.problems.append(f"transformers cannot make {name(first)!r} of {keys}: {error}")
            return
        self.computations.append(
            Computation(
                {each.key: (each.view, each.dtype) for each in inputs},
                {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in made.items()},
                lambda tensors: run(tensors[each.key] for each in inputs),
            )
        )
