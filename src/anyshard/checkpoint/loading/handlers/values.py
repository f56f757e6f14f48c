"""Handlers for plain values, and for the dicts, lists and tuples that hold targets."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from anyshard.checkpoint.loading.handlers.tensors import resolve_resizable
from anyshard.checkpoint.loading.matcher import Entry, Handler, StateMatcher
from anyshard.checkpoint.loading.saved_state import ABSENT, ByRank, entries, like
from anyshard.checkpoint.objects import has_handler
from anyshard.formats import tree
from anyshard.formats.stored import key_of
from anyshard.rules.resolution import near_miss


class ValueHandler(Handler):
    """A number, a string or the like. None asks for nothing, and takes whatever was saved."""

    @property
    def _is_asked_for(self) -> bool:
        return self.entry.live is not None and not self.entry.is_replaced

    def resolve(self) -> None:
        if self._is_asked_for:
            self.matcher.value_keys.add(self.entry.key)

    def apply(self) -> Any:
        loaded = self.matcher.with_tensors(self.entry.saved)
        return self.entry.live if loaded is ABSENT and self._is_asked_for else loaded


class ContainerHandler(Handler):
    """A dict, list or tuple. The plain values in the caller's dicts and lists are updated."""

    def __init__(self, matcher: StateMatcher, entry: Entry, children: Mapping[Any, Any]) -> None:
        super().__init__(matcher, entry)
        self._children, self._saved = children, entries(entry.saved)
        self._handlers: dict[Any, Handler] = {}

    def resolve(self) -> None:
        _, _, path, is_replaced = self.entry
        if not is_replaced:
            self._note_missing_values()
        for step, child in self._children.items():
            entry = Entry(child, self._saved.get(step, ABSENT), (*path, step), is_replaced)
            self._handlers[step] = resolve_resizable(self.matcher, entry)

    def _is_plain_value(self, step: Any) -> bool:
        child, path = self._children[step], (*self.entry.path, step)
        return not has_handler(child) and tree.children(child, has_handler, path) is None

    def _note_missing_values(self) -> None:
        missing, path = self.matcher.missing, self.entry.path
        for step, child in self._children.items():
            asks_for_nothing = child is None or (isinstance(child, dict) and not child)
            if asks_for_nothing or not self._is_plain_value(step):
                continue
            saved, key = self._saved.get(step, ABSENT), key_of((*path, step))
            if isinstance(saved, ByRank):
                missing[key] = " (it was saved for each rank: ask for it with PerRank)"
            elif isinstance(saved, tree.TensorSlot) and saved.key not in self.matcher.new_tensors:
                missing[key] = " (it is a tensor there)"
            elif saved is ABSENT:
                others = [key_of((*path, s)) for s in self._saved if s not in self._children]
                missing[key] = near_miss(key, others) if len(missing) < 20 else ""

    def apply(self) -> Any:
        live, saved, _, is_replaced = self.entry
        loaded = {step: handler.apply() for step, handler in self._handlers.items()}
        for step, value in self._saved.items():
            if step not in loaded:
                loaded[step] = self.matcher.with_tensors(value)
        saved_order = (*self._saved, *self._handlers)
        items = {step: loaded[step] for step in saved_order if loaded[step] is not ABSENT}
        if not is_replaced and isinstance(live, MutableMapping | list):
            for step in self._handlers.keys() & items.keys():
                if self._is_plain_value(step):
                    live[step] = items[step]
        if not items and not self._saved and saved is not ABSENT:  # an empty container, or a value
            return self.matcher.with_tensors(saved)
        if not items and is_replaced:
            return ABSENT
        return like(saved if self._saved else live, items)
