"""Handlers for optimizers, and for other objects that have a `state_dict`."""

from __future__ import annotations

from typing import Any

from anyshard.checkpoint.loading.matcher import Entry, Handler
from anyshard.checkpoint.loading.saved_state import ABSENT, ByRank, entries, with_keys_of
from anyshard.checkpoint.loading.schedules import reordered
from anyshard.checkpoint.loading.wrapped_optimizers import state_to_fill
from anyshard.checkpoint.objects import as_dict, has_handler
from anyshard.errors import InvalidTypeError
from anyshard.formats import tree
from anyshard.formats.stored import key_of


class OptimizerHandler(Handler):
    """An optimizer's state goes by its parameters' names, which are known only after the walk.

    So this only lists it. `resolve.py` then gives it an `OptimizerLoader`, and `apply.py` finishes
    that before any other handler, since a scheduler's `load_state_dict` may read its optimizer.
    """

    def resolve(self) -> None:
        self.matcher.optimizers.append(self.entry)

    def apply(self) -> Any:
        return self.entry.live


class ObjectHandler(Handler):
    """Fills the object's own state dict, and passes that to its `load_state_dict`."""

    _inner: Handler | None = None

    def resolve(self) -> None:
        matcher, (live, saved, path, _), key = self.matcher, self.entry, self.entry.key
        if not callable(getattr(live, "load_state_dict", None)):
            raise InvalidTypeError(
                f"{tree.name_path(path)}, a {type(live).__name__}, has no load_state_dict method"
            )
        state = as_dict(state_to_fill(live, saved, matcher.stored.tensors))
        saved = with_keys_of(state, saved)
        if isinstance(saved, ByRank):
            matcher.missing[key] = " (it was saved for each rank: ask for it with PerRank)"
            return
        matcher.whole_keys.append(key)
        matcher.request_tensors(saved)
        count = len(matcher.leaves)
        inner = matcher.resolve(Entry(state, saved, path, True))
        tensor_keys = list(matcher.leaves)[count:]
        matcher.object_keys.update(tensor_keys)
        if saved is ABSENT and not tensor_keys:  # rules may find tensors under other names
            matcher.missing[key] = ""
            return
        self._inner = inner
        matcher.objects.append(self.entry._replace(saved=saved))
        self._unsaved = self._unsaved_values(state, saved)
        for step, value in self._unsaved.items():
            is_empty_dict = isinstance(value, dict) and not value
            if not (is_empty_dict and matcher.stored.format == "dcp"):  # DCP drops empty dicts
                matcher.missing[key_of((*path, step))] = ""

    def _unsaved_values(self, state: Any, saved: Any) -> dict[Any, Any]:
        """The plain entries of the object's state that the checkpoint lacks. They are kept."""
        if not isinstance(state, dict):
            return {}
        return {
            step: value
            for step, value in state.items()
            if step not in entries(saved) and not tree.holds(value, has_handler, self.entry.path)
        }

    def apply(self) -> Any:
        if self._inner is not None:
            state = self._inner.apply()
            if (order := self.matcher.group_orders.get(self.entry.key)) is not None:
                state = reordered(state, order)
            if self._unsaved:
                state = self._unsaved | entries(state)
            self.entry.live.load_state_dict(state)
        return self.entry.live
