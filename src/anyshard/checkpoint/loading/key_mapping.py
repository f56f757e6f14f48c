"""How a model library tells a load which saved tensors belong to which of its parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple

import msgspec
import torch

from anyshard.checkpoint.loading.module_hooks import ModuleLoader
from anyshard.checkpoint.source import Source
from anyshard.comm.call import Call
from anyshard.geometry.box import Shape
from anyshard.rules import Rule, View
from anyshard.state.describe import GlobalTensor


class Translation(msgspec.Struct, array_like=True):
    """Changes to the keys, made after the user's rules.

    The ranks exchange their translations and each applies them all, so that they plan alike.
    """

    views: dict[str, View] = {}  # the source of each target that has another name in the file
    dropped: list[str] = []  # saved keys that `views` has used up, or that are obsolete
    left_over: dict[str, str] = {}  # for each unused saved key, the model's spelling of it
    harmless: list[str] = []  # left-over keys that are no reason to refuse a strict load
    excused: list[str] = []  # targets that need no source: they are computed, or optional
    models: list[str] = []  # the key prefixes of the models whose files were published
    problems: list[str] = []

    def add(self, other: Translation) -> None:
        """Merges in the translation of another model or rank."""
        self.views |= other.views
        self.left_over |= other.left_over
        for name in ("dropped", "harmless", "excused", "models", "problems"):
            setattr(self, name, list(dict.fromkeys([*getattr(self, name), *getattr(other, name)])))

    def apply(self, views: dict[str, View], wanted: Collection[str]) -> dict[str, View]:
        """The saved tensors in `views`, under the keys that the `wanted` targets have."""
        dropped = set(self.dropped)
        names = {
            old: new for old, new in self.left_over.items() if not (old in wanted or new in wanted)
        }
        kept = {names.get(key, key): view for key, view in views.items() if key not in dropped}
        return kept | self.views

    def self_initialised(self) -> list[str]:
        """The keys of the tensors that a model initialises itself when its file lacks them."""
        return [key for key in self.excused if key.startswith(tuple(self.models))]


class Computation(NamedTuple):
    """A conversion that is more than a rearrangement of boxes, and so needs its inputs whole."""

    inputs: dict[str, tuple[View, torch.dtype]]
    outputs: dict[str, tuple[Shape, torch.dtype]]
    run: Callable[[Mapping[str, torch.Tensor]], dict[str, torch.Tensor]]


class KeyMapping:
    """Maps a checkpoint's keys to those of this rank's modules. The base class changes nothing.

    Args:
        modules: the modules that this rank loads.
        keys: the keys of all the tensors that this rank asks for.
    """

    # Load hooks from these packages only upgrade old files, so a current file can skip them.
    upgrade_hook_packages: ClassVar[tuple[str, ...]] = ("torch.nn.",)

    def __init__(
        self,
        source: Source,
        rules: Sequence[Rule],
        modules: Sequence[ModuleLoader],
        keys: Collection[str],
    ) -> None:
        self.translation = Translation()
        self.computations: list[Computation] = []

    def broken_ties(
        self,
        call: Call,
        source: Source,
        targets: Mapping[str, GlobalTensor],
        views: Mapping[str, View],
        translation: Translation,
        cap: int,
    ) -> list[str]:
        """The tied targets that need memory of their own, since their sources differ.

        Collective.
        """
        return []

    def untie(self, keys: Sequence[str]) -> None:
        """Gives the parameters that `broken_ties` listed memory of their own."""

    def finish(self) -> None:
        """Called once the modules are loaded."""
