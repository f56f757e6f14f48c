"""Looks up PyTorch's private names, so that one which has gone stops only the feature that uses it.

Each such name is in a `*_private.py` file, or is a target in `patches/__init__.py`. Those files
bind the names with `private`, which never raises. The error comes when a feature uses the name, and
says which release lacks it. A patch checks its targets when it is installed.
"""

from __future__ import annotations

import pkgutil
import sys
from typing import Any, NoReturn

from anyshard.errors import UnsupportedError

OLDEST_TORCH, NEWEST_TORCH = "2.11", "2.16"  # the releases that `make test-upstream` runs


def private(path: str) -> Any:
    """The object at `path`, such as "torch._C:_has_storage", or else a stand-in that raises."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return MissingName(path)


def require(path: str) -> Any:
    """The object at `path`. Raises at once if this release of PyTorch lacks it."""
    value = private(path)
    if type(value) is MissingName:
        raise missing_name_error(path)
    return value


def missing_name_error(path: str) -> UnsupportedError:
    package = path.partition(":")[0].partition(".")[0]
    release = getattr(sys.modules.get(package), "__version__", "as installed")
    if package == "torch":
        package, remedy = "PyTorch", f"Use PyTorch {OLDEST_TORCH} to {NEWEST_TORCH}"
    else:
        remedy = f"Use the release of {package} that anyshard's manual names"
    return UnsupportedError(
        f"this feature of anyshard needs {path.replace(':', '.')}, which {package} {release} does "
        f"not have. {remedy}, or upgrade anyshard"
    )


class MissingName:
    """Stands for a name that PyTorch no longer has. Calling, reading or subclassing it raises."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise missing_name_error(self._path)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python itself probes for these, as when it makes a class
            raise AttributeError(name)
        raise missing_name_error(self._path)

    __mro_entries__ = __instancecheck__ = __call__
