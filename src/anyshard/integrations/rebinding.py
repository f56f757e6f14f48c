"""Replaces objects under every name that any imported module has for them."""

import sys
from collections.abc import Iterable
from types import ModuleType


def rebind(pairs: Iterable[tuple[object, object]]) -> None:
    """For each pair, makes every global that is the first object the second.

    anyshard's own modules are left alone. No module's code runs, so lazy modules stay unloaded.
    """
    replacements = {id(old): new for old, new in pairs}
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == "anyshard" or not issubclass(type(module), ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")
        for key, value in names.copy().items():
            if id(value) in replacements:
                names[key] = replacements[id(value)]
