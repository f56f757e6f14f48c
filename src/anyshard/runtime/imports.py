"""Acts on a module once the program has imported it. vLLM loads its plugins before its own code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from anyshard import patches

Callback = Callable[[ModuleType], None]


class _Loader:
    """Stands in for a module's loader, until the module is run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in _waiting.pop(module.__name__, ()):
            callback(module)
        if not _waiting:
            patches.IMPORT_FINDER.undo()


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                loader: Any = _Loader(spec.loader)
                spec.loader = loader
                return spec
        return None


_waiting: dict[str, list[Callback]] = {}


def after_import(name: str, callback: Callback) -> None:
    """Calls `callback` with the module now if it is loaded, and otherwise as soon as it is."""
    if name in sys.modules:
        callback(import_module(name))  # which waits for a thread that is still running it
        return
    _waiting.setdefault(name, []).append(callback)
    patches.IMPORT_FINDER.install(_insert_finder)


def _insert_finder() -> Callable[[], None]:
    def remove() -> None:
        # A new list, since another thread's import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _Finder]

    sys.meta_path.insert(0, _Finder)
    return remove
