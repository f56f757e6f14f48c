"""`Contents`: what a publisher holds of a state, and what it offers of that.

The two differ where adapters are merged or names are converted. An offered tensor is then a view of
held ones, and a pull computes only the blocks that it needs, within its cap.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch

from anyshard.comm import watchdog
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.errors import MismatchError
from anyshard.move.dtypes import dtype_name
from anyshard.rules import View
from anyshard.rules.lora import Lora, merged_view
from anyshard.rules.transforms import Transform
from anyshard.state.describe import GlobalState, LocalState, PlanCache
from anyshard.state.lora_layers import LoraTensors
from anyshard.state.peft_models import merged_state
from anyshard.state.walk import Leaf, add_leaf, flatten
from anyshard.sync.messages import Derivation, Document, summary_of

Conversion = Callable[[Any, dict[str, View], dict[str, torch.dtype]], dict[str, View]]

_ADAPTER = " (adapter "  # in the keys under which adapters' tensors are held


@dataclass(frozen=True)
class ConvertedState:
    """A state that is published under other names and shapes.

    `convert` takes the state, and a view and a dtype for each of its tensors. It returns the views
    to offer. Its result is kept for as long as the state has the same tensors.
    """

    state: Any
    convert: Conversion


class Contents:
    """One rank's part of a publication. Making it is collective, and raises on all ranks."""

    def __init__(self, group: Group, state: Any, merge: bool) -> None:
        self._convert: Conversion | None = None
        if isinstance(state, ConvertedState):
            state, self._convert = state.state, state.convert
        adapters: Mapping[str, list[LoraTensors]] = {}
        if merge:
            # A rank that doesn't merge must not leave the others in the merge's gathers.
            group.run("publish", lambda call: call.agree({"merge": "True"}))
            state, adapters = group.step("publish", partial(merged_state, state))
        self.state = state
        with group.refusing("publish"):
            leaves = flatten(state)
            self._adapters = {
                key: tuple(_hold(leaves, key, number, each) for number, each in enumerate(some))
                for key, some in adapters.items()
            }
            self.local = LocalState(leaves, "published state")
            if not isinstance(state, Mapping | list | tuple | torch.nn.Module):
                self.local.require_tensors()
            self.local.require_readable()
            watchdog.check_not_aborted("publishing")

    def summary(self, call: Call, known: PlanCache[Document], terms: Mapping[str, str]) -> Document:
        """What subscribers are told. The ranks must have equal `terms`. Collective."""
        terms = {**terms, "converted": str(self._convert is not None)}
        options = tuple(self._adapters.items()), self._convert
        summarise = partial(self._summarise, call)
        return known.agree(call, [self.local], summarise, terms, options=options)[0]

    def _summarise(self, call: Call, held: GlobalState) -> Document:
        summary = summary_of(call, self.local, held, self.state)
        adapters: dict[str, tuple[Lora, ...]] = {}
        answers = call.gather(self._adapters, dict[str, tuple[Lora, ...]])
        with call.attempt():
            for theirs, _ in answers:
                for key, some in theirs.items():
                    if adapters.setdefault(key, some) != some:
                        raise MismatchError(f"the ranks' adapters of {key!r} differ in settings")
            if adapters or self._convert is not None:
                derivation = self._derivation(held, adapters)
                summary = msgspec.structs.replace(summary, derivation=derivation)
        return Document.of(summary)

    def _derivation(
        self, held: GlobalState, adapters: Mapping[str, tuple[Lora, ...]]
    ) -> Derivation:
        shapes = {key: tensor.shape for key, tensor in held.tensors.items()}
        dtypes = {key: t.dtype for key, t in held.tensors.items() if _ADAPTER not in key}
        transforms: dict[str, Transform] = {}
        views = {
            key: merged_view(key, dtype_name(dtype), adapters.get(key, ()), shapes, transforms)
            for key, dtype in dtypes.items()
        }
        if self._convert is not None:
            bare = {held.bare_keys.get(key, key): key for key in views}
            converted = self._convert(
                self.state,
                {name: View.of(key, shapes[key]) for name, key in bare.items()},
                {name: dtypes[key] for name, key in bare.items()},
            )
            views = {name: view.substituted(views) for name, view in converted.items()}
        return Derivation(views, transforms)


def _hold(leaves: dict[str, Leaf], key: str, number: int, adapter: LoraTensors) -> Lora:
    """Adds an adapter's tensors to `leaves`."""

    def held(part: str, tensor: torch.Tensor) -> str:
        name = f"{key}{_ADAPTER}{number}, {part})"
        add_leaf(leaves, name, Leaf((name,), tensor))
        return name

    magnitudes = None if adapter.magnitudes is None else held("magnitudes", adapter.magnitudes)
    a, b = held("A", adapter.a), held("B", adapter.b)
    return Lora(a, b, adapter.scaling, adapter.order, magnitudes)
