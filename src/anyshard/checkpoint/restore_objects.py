"""The part of a load that is not tensors: plain values, and the state of modules and objects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import torch

from anyshard.checkpoint.modules import ModuleLoad
from anyshard.checkpoint.objects import (
    NamedTensors,
    PerRank,
    as_dict,
    is_special,
    memory_of,
    rank_step,
)
from anyshard.checkpoint.saved_state import ABSENT, ByRank, entries, like, substitute, with_keys_of
from anyshard.checkpoint.wrapped_optimizers import state_to_fill
from anyshard.errors import InvalidTypeError
from anyshard.formats import tree
from anyshard.formats.stored import Path, Stored, is_within, key_of
from anyshard.move.dtypes import dtype_name
from anyshard.rules.resolution import near_miss
from anyshard.state.walk import Leaf, is_extra_state
from anyshard.tensor.local import as_local

Finish = Callable[[], Any]  # run once the tensors are filled; gives the loaded entry


class Binding:
    """Pairs each part of `into` with what was saved at the same path. Not collective.

    It lists the tensors to fill. Once they are filled, `finish` hands objects their state and
    updates plain values; until then nothing changes.

    Args:
        position: of this rank among the `ranks` that load.
    """

    def __init__(self, into: Any, saved: Any, stored: Stored, position: int, ranks: int) -> None:
        self.named = NamedTensors()
        self.leaves = self.named.leaves
        self.modules: list[ModuleLoad] = []
        self.scalars: list[str] = []  # the keys of modules' tensors that have no dims
        self.optimizers: list[tuple[str, torch.optim.Optimizer, Any]] = []
        self.missing: dict[str, str] = {}  # plain values, each with a hint
        self.whole: list[str] = []  # entries that come back whole, so nothing in them is unexpected
        self.extras: dict[str, torch.Tensor | None] = {}  # their tensors, once the load makes them
        self.unfilled: set[str] = set()  # the leaves that the load turns out to have nothing for
        self._stored, self._tensors = stored, stored.tensors
        self._position, self._ranks = position, ranks
        self._own_keys: set[str] = set()  # of this rank's entries within `PerRank`
        self._of_objects: set[str] = set()
        self._of_modules: set[str] = set()
        self._of_values: set[str] = set()
        if not (into is None or is_special(into) or isinstance(into, Mapping | list | tuple)):
            raise InvalidTypeError(
                f"into must be a dict, a module or a tensor, not a {type(into).__name__}"
            )
        asked = {"": into} if is_special(into) else into
        asked = asked if isinstance(asked, Mapping) else entries(asked)
        self.scopes = [str(step) for step, entry in asked.items() if entry is not None]
        # This rank's own state comes back like a plain value, tensors and all.
        substitute(saved, lambda at: self.want_whole(self._own(at)))
        self._finish = self._bind({} if into is None else into, saved, (), False)
        self._saved = saved
        self._separate(self._of_objects - self._of_modules)

    def _separate(self, replaceable: set[str]) -> None:
        """Gives an object's tensor its own memory if it aliases one that was saved apart from it.

        A running average, for one, may start as an alias of its model's weights.
        """
        sources: dict[Hashable, str] = {}
        for key in sorted(self.leaves, key=replaceable.__contains__) if replaceable else ():
            leaf, saved = self.leaves[key], self._tensors.get(key)
            if saved is None and key in replaceable:
                continue
            source = saved.owner if saved else key
            first = sources.setdefault(memory_of(leaf.value, key), source)
            if first != source and key in replaceable:
                self.leaves[key] = Leaf(leaf.path, leaf.value.detach().clone())

    def is_own(self, key: str) -> bool:
        """Whether it lies within `PerRank`."""
        return bool(self._own_keys) and is_within(key, self._own_keys)

    def with_blocked(self, missing: dict[str, str]) -> dict[str, str]:
        """`missing`, and the entries that are asked for and can't be read, each with the reason."""
        needed = {*self.whole, *self._of_values, *(key for key, _, _ in self.optimizers)}
        found = dict(missing)
        for blocked, reason in self._stored.blocked.items():
            within = [key for key in missing if is_within(key, [blocked])]
            found |= dict.fromkeys(within or [blocked] * is_within(blocked, needed), f": {reason}")
        return found

    def finish(self) -> dict[Any, Any]:
        """Gives objects their state, and returns the entries of the load's result."""
        loaded = self._finish()
        if isinstance(self._saved, tree.TensorSlot) and isinstance(loaded, torch.Tensor):
            return {"": loaded}
        return dict(entries(self._filled(self._saved) if is_special(loaded) else loaded))

    def _own(self, saved: Any) -> Any:
        """This rank's part of what `PerRank` saved, if the group has the same size."""
        if isinstance(saved, ByRank) and saved.ranks == self._ranks:
            return saved.values.get(rank_step(self._position), ABSENT)
        return ABSENT

    def want_whole(self, saved: Any) -> None:
        """Asks for a new tensor for each one that lies within `saved`."""

        def note(place: tree.TensorSlot | ByRank) -> None:
            if isinstance(place, ByRank):
                self.want_whole(self._own(place))
            else:
                self.extras[place.key] = None

        substitute(saved, note)

    def _filled(self, saved: Any) -> Any:
        """`saved` with its new tensors in it, and without the tensors that nobody asked for."""

        def replace(place: tree.TensorSlot | ByRank) -> Any:
            if isinstance(place, ByRank):
                return self._filled(self._own(place))
            return ABSENT if (tensor := self.extras.get(place.key)) is None else tensor

        return substitute(saved, replace)

    def _bind(self, live: Any, saved: Any, path: Path, is_inner: bool) -> Finish:
        """`is_inner` is true within an object's state, which is replaced and never updated."""
        tree.check_depth(path, len(path))
        saved = with_keys_of(live, saved)
        if isinstance(live, torch.Tensor):
            self.named.add(Leaf(path, live))
            return lambda: self.leaves[key_of(path)].value
        if isinstance(live, PerRank):
            return self._bind_per_rank(live, saved, path)
        if isinstance(live, torch.nn.Module):
            return self._bind_module(live, saved, path)
        if isinstance(live, torch.optim.Optimizer):
            self.optimizers.append((key_of(path), live, saved))
            return lambda: live
        if is_special(live):
            return self._bind_object(live, saved, path)
        is_top = not path and not is_inner and isinstance(live, Mapping)
        if (below := live if is_top else tree.children(live, is_special, path)) is not None:
            if not is_inner:
                self._expect(below, saved, path)
            return self._bind_container(live, below, saved, path, is_inner)
        if live is not None and not is_inner:
            self._of_values.add(key_of(path))

        def finish() -> Any:
            found = self._filled(saved)
            return live if found is ABSENT and not is_inner and live is not None else found

        return finish

    def _bind_entry(self, live: Any, saved: Any, path: Path, is_inner: bool) -> Finish:
        """Within an object's state, a plain tensor that has changed its shape comes back new."""
        if is_inner and self._is_outgrown(live, saved):
            self.want_whole(saved)
            return lambda: self._filled(saved).to(live.device)
        return self._bind(live, saved, path, is_inner)

    def _is_outgrown(self, live: Any, saved: Any) -> bool:
        if not (isinstance(live, torch.Tensor) and isinstance(saved, tree.TensorSlot)):
            return False
        is_plain = as_local(live, saved.key).sharding is None and not live.is_meta
        return is_plain and live.shape != self._tensors[saved.key].shape

    def _expect(self, below: Mapping[Any, Any], saved: Any, path: Path) -> None:
        """Notes the plain values that are asked for and weren't saved. None asks for nothing."""
        there = entries(saved)
        for step, child in below.items():
            if child is None or is_special(child) or (isinstance(child, dict) and not child):
                continue
            if tree.children(child, is_special, (*path, step)) is not None:
                continue
            found, key = there.get(step, ABSENT), key_of((*path, step))
            if isinstance(found, ByRank):
                self.missing[key] = " (it was saved for each rank: ask for it with PerRank)"
            elif isinstance(found, tree.TensorSlot) and found.key not in self.extras:
                self.missing[key] = " (it is a tensor there)"
            elif found is ABSENT:
                others = [key_of((*path, other)) for other in there if other not in below]
                self.missing[key] = near_miss(key, others) if len(self.missing) < 20 else ""

    def _bind_container(
        self, live: Any, below: Mapping[Any, Any], saved: Any, path: Path, is_inner: bool
    ) -> Finish:
        there = entries(saved)
        bound = {
            step: self._bind_entry(child, there.get(step, ABSENT), (*path, step), is_inner)
            for step, child in below.items()
        }

        def finish() -> Any:
            items = {step: self._filled(there[step]) for step in there if step not in bound}
            items |= {step: finish_child() for step, finish_child in bound.items()}
            items = {s: items[s] for s in (*there, *bound) if items[s] is not ABSENT}
            if not is_inner and isinstance(live, MutableMapping | list):
                for step in bound.keys() & items.keys():
                    old = below[step]
                    if not is_special(old) and tree.children(old, is_special, path) is None:
                        live[step] = items[step]
            if not there and saved is not ABSENT and not items:
                return self._filled(saved)
            return like(saved if there else live, items) if items or not is_inner else ABSENT

        return finish

    def _bind_per_rank(self, live: PerRank, saved: Any, path: Path) -> Finish:
        key, own = key_of(path), self._own(saved)
        self.whole.append(key)
        if live.every and isinstance(saved, ByRank):
            return self._bind_every_rank(live, saved)
        if own is ABSENT:
            if isinstance(saved, ByRank):
                count = f"{saved.ranks} rank(s), and {self._ranks} are loading"
                self.missing[key] = (
                    f" for this rank (it was saved by {count}; see PerRank's every=)"
                )
            else:
                self.missing[key] = "" if saved is ABSENT else " for each rank (drop PerRank)"
            return lambda: ABSENT
        self._own_keys.add(key_of(path := (*path, rank_step(self._position))))
        inner = self._bind(live.value, own, path, True)

        def finish() -> Any:
            live.value = inner()
            return live.value

        return finish

    def _bind_every_rank(self, live: PerRank, saved: ByRank) -> Finish:
        each = [saved.values.get(rank_step(position)) for position in range(saved.ranks)]
        self.want_whole(each)

        def finish() -> Any:
            live.value = list(map(self._filled, each))
            return live.value

        return finish

    def _bind_module(self, module: torch.nn.Module, saved: Any, path: Path) -> Finish:
        self.modules.append(load := ModuleLoad(module, path, self._tensors))
        there, names = entries(saved), load.state.bare_names
        made: dict[str, Finish] = {}  # extra state, and what hooks put in place of a tensor
        for name, value in load.state.values.items():
            place, old, key = (*path, names[name]), there.get(names[name], ABSENT), load.key(name)
            self._of_modules.add(key)
            is_extra = not torch.is_tensor(value) or is_extra_state(name)
            if name in load.copies:
                value = load.widened(name, self._tensors.get(key))
            elif not is_extra:
                self.scalars += [key] * (not value.ndim)
            elif old is not ABSENT or not torch.is_tensor(value):
                self.whole.append(key)
                self.want_whole(old)
                if old is ABSENT:
                    self.missing[key] = ""
                    continue
                if torch.is_tensor(value) and not self._is_like(value, old):
                    value = None  # so that it comes back as it was saved
            finish_entry = (self._bind_entry if is_extra else self._bind)(value, old, place, True)
            if is_extra or name in load.copies:
                made[name] = finish_entry

        def finish() -> torch.nn.Module:
            for step, value in there.items() if load.scopes else ():  # values that a hook may want
                key = key_of((*path, step))
                is_offered = key not in self._of_modules and is_within(key, load.scopes)
                if is_offered and (value := self._filled(value)) is not ABSENT:
                    load.staged.setdefault(key, value)
            dropped = [name for name in made if load.key(name) in self.unfilled]
            load.finish({name: each() for name, each in made.items()}, dropped, self._stored)
            return module

        return finish

    def _is_like(self, live: torch.Tensor, saved: Any) -> bool:
        """Whether extra state can be filled in place. If it is sharded, it must be."""
        if as_local(live, "extra state").sharding is not None:
            return True
        found = self._tensors[saved.key] if isinstance(saved, tree.TensorSlot) else None
        return found is not None and found.dtype == dtype_name(live.dtype)

    def _bind_object(self, live: Any, saved: Any, path: Path) -> Finish:
        if not callable(getattr(live, "load_state_dict", None)):
            raise InvalidTypeError(
                f"{tree.name_path(path)}, a {type(live).__name__}, has no load_state_dict method"
            )
        state, key = as_dict(state_to_fill(live, saved, self._tensors)), key_of(path)
        saved = with_keys_of(state, saved)
        if isinstance(saved, ByRank):
            self.missing[key] = " (it was saved for each rank: ask for it with PerRank)"
            return lambda: live
        self.whole.append(key)
        self.want_whole(saved)
        count = len(self.leaves)
        inner = self._bind(state, saved, path, True)
        self._of_objects.update(list(self.leaves)[count:])
        if saved is ABSENT and len(self.leaves) == count:  # tensors may be under other names
            self.missing[key] = ""
            return lambda: live
        kept = {
            step: value
            for step, value in (state.items() if isinstance(state, dict) else ())
            if step not in entries(saved) and not tree.holds(value, is_special, path)
        }
        is_dcp = self._stored.format == "dcp"  # which saves nothing for an empty dict
        lacking = (s for s, v in kept.items() if not (is_dcp and isinstance(v, dict) and not v))
        self.missing |= {key_of((*path, step)): "" for step in lacking}

        def finish() -> Any:
            loaded = inner()
            live.load_state_dict({**kept, **entries(loaded)} if kept else loaded)
            return live

        return finish
