"""Replaces objects under every global name that the program has for them."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any


def rebind(pairs: Iterable[tuple[object, object]]) -> None:
    """For each pair, makes every global that is the first object the second.

    anyshard's own modules are left alone. No module's code runs, so lazy modules stay unloaded.
    """
    replacements = {id(old): new for old, new in pairs}
    for names in _namespaces():
        if str(names.get("__name__")).partition(".")[0] != "anyshard":
            for key, value in names.copy().items():
                if id(value) in replacements:
                    names[key] = replacements[id(value)]


def _namespaces() -> Iterator[dict[str, Any]]:
    """The globals of all modules, and of the callers: a script under a profiler is in no module."""
    for module in sys.modules.copy().values():
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_globals
