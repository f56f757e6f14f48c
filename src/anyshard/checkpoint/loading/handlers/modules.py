"""The handler for modules."""

from __future__ import annotations

from typing import Any

import torch

from anyshard.checkpoint.loading.handlers.tensors import resolve_resizable
from anyshard.checkpoint.loading.matcher import Entry, Handler
from anyshard.checkpoint.loading.module_hooks import ModuleLoader
from anyshard.checkpoint.loading.saved_state import ABSENT, entries
from anyshard.formats import tree
from anyshard.formats.stored import is_within, key_of
from anyshard.move.dtypes import dtype_name
from anyshard.state.walk import is_extra_state
from anyshard.tensor.local import as_local


class ModuleHandler(Handler):
    """Fills a module's tensors in place. Extra state and hooks go through `load_state_dict`."""

    def resolve(self) -> None:
        matcher, path = self.matcher, self.entry.path
        self._loader = loader = ModuleLoader(self.entry.live, path, matcher.stored.tensors)
        matcher.modules.append(loader)
        # By name, the entries that only `load_state_dict` can give to the module.
        self._passed: dict[str, Handler] = {}
        saved = entries(self.entry.saved)
        for name, value in loader.state.values.items():
            step, key = loader.state.bare_names[name], loader.key(name)
            entry = Entry(value, saved.get(step, ABSENT), (*path, step), True)
            matcher.module_keys.add(key)
            is_extra = not torch.is_tensor(value) or is_extra_state(name)
            if name in loader.copies:
                entry = entry._replace(live=loader.widened(name, matcher.stored.tensors.get(key)))
                self._passed[name] = (
                    resolve_resizable(matcher, entry) if is_extra else matcher.resolve(entry)
                )
            elif is_extra:
                self._resolve_extra_state(name, entry)
            else:
                matcher.resolve(entry)

    def _resolve_extra_state(self, name: str, entry: Entry) -> None:
        matcher, is_tensor = self.matcher, torch.is_tensor(entry.live)
        if entry.saved is not ABSENT:
            matcher.whole_keys.append(entry.key)
            matcher.request_tensors(entry.saved)
            if is_tensor and not self._can_fill_in_place(entry):
                entry = entry._replace(live=None)  # so that it comes back as it was saved
        elif not is_tensor:  # a tensor may still be found under another key, by the rules
            matcher.whole_keys.append(entry.key)
            matcher.missing[entry.key] = ""
            return
        self._passed[name] = resolve_resizable(matcher, entry)

    def _can_fill_in_place(self, entry: Entry) -> bool:
        """Whether a tensor of extra state has the saved dtype. A sharded one is always filled."""
        if as_local(entry.live, "extra state").sharding is not None:
            return True
        if not isinstance(entry.saved, tree.TensorSlot):
            return False
        return self.matcher.stored.tensors[entry.saved.key].dtype == dtype_name(entry.live.dtype)

    def apply(self) -> Any:
        matcher, loader = self.matcher, self._loader
        if loader.scopes:
            self._offer_values_to_hooks()
        passed = {name: handler.apply() for name, handler in self._passed.items()}
        dropped = [name for name in passed if loader.key(name) in matcher.unfilled]
        loader.finish(passed, dropped, matcher.stored)
        return self.entry.live

    def _offer_values_to_hooks(self) -> None:
        """Stages the saved values that the module has no entry for. A load hook may want them."""
        for step, saved in entries(self.entry.saved).items():
            key = key_of((*self.entry.path, step))
            if key not in self.matcher.module_keys and is_within(key, self._loader.scopes):
                value = self.matcher.with_tensors(saved)
                if value is not ABSENT:
                    self._loader.staged.setdefault(key, value)
