"""The part of a load that is not tensors: plain values, and the state of modules and objects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.objects import (
    NamedTensors,
    PerRank,
    as_dict,
    is_special,
    memory_of,
    rank_step,
)
from anyshard.errors import CheckpointError, InvalidTypeError, InvalidValueError
from anyshard.formats import tree, values
from anyshard.formats.stored import Path, Stored, StoredTensor, key_of
from anyshard.move.dtypes import named_dtype
from anyshard.rules.resolution import near_miss
from anyshard.state.walk import Leaf, ModuleState, is_extra_state

ABSENT: Any = object()  # in place of what the checkpoint lacks
Finish = Callable[[], Any]  # run once the tensors are filled; gives the loaded entry


@dataclass(frozen=True)
class ByRank:
    """What `PerRank` saved."""

    ranks: int
    values: dict[str | int, Any]


def saved_state(stored: Stored) -> Any:
    """A checkpoint's nested state: its plain values, with a `TensorSlot` for each tensor."""
    try:
        return _built(tree.of_stored(stored))
    except (ValueError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{stored.location} is corrupt: {error}") from None


def _built(node: tree.Node) -> Any:
    if isinstance(node, tree.TensorSlot):
        return node
    if isinstance(node, tree.Plain):
        return values.decode(node.encoded, _of_torch)
    below = {step: _built(child) for step, child in node.items()}
    if node.kind == tree.PER_RANK:
        return ByRank(node.ranks, below)
    if node.kind == "dict" or below.keys() != set(range(len(below))):
        return below
    return (list if node.kind == "list" else tuple)(below[i] for i in range(len(below)))


def _of_torch(kind: str, data: Any) -> Any:
    return {"dtype": named_dtype, "device": torch.device, "Size": torch.Size}[kind](data)  # type: ignore[operator]


def entries(saved: Any) -> dict[Any, Any]:
    """What lies directly below a container. Anything else has nothing below it."""
    if isinstance(saved, dict):
        return saved
    return dict(enumerate(saved)) if type(saved) in (list, tuple) else {}


def like(template: Any, items: dict[Any, Any]) -> Any:
    """`items` as a list or tuple if `template` is one and none of its items is lacking."""
    if isinstance(template, list | tuple) and items.keys() == set(range(len(template))):
        ordered = [items[index] for index in range(len(items))]
        return ordered if isinstance(template, list) else tuple(ordered)
    return items


def substitute(saved: Any, replace: Callable[[Any], Any]) -> Any:
    """`saved` with each `TensorSlot` and `ByRank` replaced. What becomes ABSENT is left out."""
    if isinstance(saved, tree.TensorSlot | ByRank):
        return replace(saved)
    before = entries(saved)
    after = {step: substitute(child, replace) for step, child in before.items()}
    if all(after[step] is child for step, child in before.items()):
        return saved
    kept = {step: child for step, child in after.items() if child is not ABSENT}
    return like(saved, kept) if kept else ABSENT


class Binding:
    """Pairs each part of `into` with what was saved at the same path. Not collective.

    It lists the tensors to fill. Once they are filled, `finish` hands objects their state and
    updates plain values; until then nothing changes.

    Args:
        position: of this rank among the `ranks` that load.
    """

    def __init__(
        self, into: Any, saved: Any, tensors: Mapping[str, StoredTensor], position: int, ranks: int
    ) -> None:
        self.named = NamedTensors()
        self.leaves = self.named.leaves
        self.modules: list[torch.nn.Module] = []
        self.optimizers: list[tuple[str, torch.optim.Optimizer, Any]] = []
        self.missing: dict[str, str] = {}  # plain values, each with a hint
        self.whole: list[str] = []  # entries that come back whole, so nothing in them is unexpected
        self.extras: dict[str, torch.Tensor | None] = {}  # their tensors, once the load makes them
        self.unfilled: set[str] = set()  # the leaves that the load turns out to have nothing for
        self._tensors, self._position, self._ranks = tensors, position, ranks
        self._of_objects: set[str] = set()
        self._of_modules: set[str] = set()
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

        def finish() -> Any:
            found = self._filled(saved)
            return live if found is ABSENT and not is_inner and live is not None else found

        return finish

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
            step: self._bind(child, there.get(step, ABSENT), (*path, step), is_inner)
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
        if own is ABSENT:
            if isinstance(saved, ByRank):
                count = f"{saved.ranks} rank(s), and {self._ranks} are loading"
                self.missing[key] = f" for this rank (it was saved by {count})"
            else:
                self.missing[key] = "" if saved is ABSENT else " for each rank (drop PerRank)"
            return lambda: ABSENT
        inner = self._bind(live.value, own, (*path, rank_step(self._position)), True)

        def finish() -> Any:
            live.value = inner()
            return live.value

        return finish

    def _bind_module(self, module: torch.nn.Module, saved: Any, path: Path) -> Finish:
        opened = ModuleState(module)
        state, names = opened.values, opened.bare_names
        self.modules.append(module)
        there, copies = entries(saved), set(_hook_copies(opened))
        made: dict[str, Finish] = {}  # extra state, and what hooks put in place of a tensor
        for key, value in state.items():
            place, old = (*path, names[key]), there.get(names[key], ABSENT)
            self._of_modules.add(key_of(place))
            if key in copies:
                value = _widened(module, key, value, self._tensors.get(key_of(place)))
            elif not isinstance(value, torch.Tensor):
                self.whole.append(key_of(place))
                self.want_whole(old)
                if old is ABSENT:
                    self.missing[key_of(place)] = ""
                    continue
            finish_entry = self._bind(value, old, place, True)
            is_extra = not torch.is_tensor(value) or is_extra_state(key)
            if is_extra or key in copies:
                made[key] = finish_entry

        def finish() -> torch.nn.Module:
            if made:
                state.update({key: finish_entry() for key, finish_entry in made.items()})
                for key in made:
                    if key_of((*path, names[key])) in self.unfilled:
                        del state[key]
                _hand_back(module, state, copies)
            return module

        return finish

    def _bind_object(self, live: Any, saved: Any, path: Path) -> Finish:
        if not callable(getattr(live, "load_state_dict", None)):
            raise InvalidTypeError(
                f"{tree.name_path(path)}, a {type(live).__name__}, has no load_state_dict method"
            )
        state, key = as_dict(live.state_dict()), key_of(path)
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
        self.missing |= {key_of((*path, step)): "" for step in kept}

        def finish() -> Any:
            loaded = inner()
            live.load_state_dict({**kept, **entries(loaded)} if kept else loaded)
            return live

        return finish


def _hook_copies(module: ModuleState) -> list[str]:
    """The keys of tensors that state_dict hooks made, which only `load_state_dict` takes back."""
    live, found = module.own_tensors(), []
    for key, leaf in module.tensors().items():
        if id(leaf.value) in live:
            continue
        if leaf.value.is_meta:
            raise InvalidValueError(
                f"a state_dict hook stands between {key!r} and the module's own tensor, which "
                "would stay on the meta device; call anyshard.materialize(model) before loading"
            )
        if leaf.is_copy or type(leaf.value) not in (torch.Tensor, nn.Parameter):
            found.append(key)
    return found


def _widened(module: nn.Module, key: str, copy: torch.Tensor, saved: StoredTensor | None) -> Any:
    """A hook's copy, in a dtype wide enough that loading through it loses no precision.

    `saved` is None if the checkpoint has it under another key, which rules will map.
    """
    own: Any = module
    for step in key.split("."):
        own = getattr(own, step, None)
    dtype = named_dtype(saved.dtype) if saved else own.dtype if torch.is_tensor(own) else copy.dtype
    if dtype.is_floating_point and copy.is_floating_point() and dtype.itemsize >= copy.itemsize:
        return copy.detach().to(dtype)
    return copy


def _hand_back(module: nn.Module, state: dict[str, Any], filled: Collection[str]) -> None:
    """Loads `state` into the module, which must take the `filled` copies."""
    result = module.load_state_dict(state, strict=False)
    if not (left := [key for key in getattr(result, "unexpected_keys", ()) if key in filled]):
        return
    again = module.state_dict(keep_vars=True)  # a tensor that it keeps unregistered is no copy
    if lost := [key for key in left if memory_of(again[key], key) != memory_of(state[key], key)]:
        raise InvalidValueError(
            f"{type(module).__name__} is only partly loaded: a state_dict hook makes {lost[:12]}, "
            "and its load_state_dict does not take them back; register a hook that does"
        )
