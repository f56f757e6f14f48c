"""What may be called, and the names that functions and classes go by.

A name is only ever looked up: nothing is imported, and no attribute hook runs, on a peer's word.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any, TypeVar

from anyshard.errors import AnyshardError, InvalidTypeError, InvalidValueError

F = TypeVar("F")


class NotExposedError(AnyshardError, PermissionError, RuntimeError):
    """The callee has not exposed the function or method. Nothing ran."""


def _named(thing: Any, qualname: str) -> str:
    owner = getattr(thing, "__objclass__", thing)  # a built-in method has no module of its own
    module = getattr(owner, "__module__", None)
    return f"{'__main__' if module == '__mp_main__' else module}:{qualname}"


def name_of(thing: Any) -> str:
    """The "module:qualified.name" of a function, class or class method."""
    if isinstance(owner := getattr(thing, "__self__", None), type):
        return _named(owner, f"{owner.__qualname__}.{thing.__name__}")
    qualname = getattr(thing, "__qualname__", None)
    if not callable(thing) or not isinstance(qualname, str) or qualname.endswith("<lambda>"):
        raise InvalidTypeError(
            f"{thing!r} has no name that another worker could look up: use a function or class, "
            "defined with def or class and marked with @rpc.expose"
        )
    name = _named(thing, qualname)
    if id(thing) in _decorated.replaced and _decorated.things[name] is not thing:
        raise InvalidValueError(
            f"two exposed functions are both called {name}, and this is the older one: give each "
            "its own name (a decorator should use functools.wraps)"
        )
    return name


def called(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a callable that a peer has sent, if it is exposed or is a module."""
    if not (isinstance(function, type) or inspect.isroutine(function)):
        raise InvalidTypeError(f"a class was expected, and not an instance of {type(function)}")
    return function(*args, **kwargs)


def spelled(name: str) -> str:
    """A request's function, as errors and logs name it."""
    return name.replace(":", ".").lstrip(".") or "to_here"


def already_defined(name: str) -> Any:
    """What `name` refers to in a module that is imported already, or None."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
    return found


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name == "__call__"


def _plain(member: Any) -> Any:
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


class _Table:
    def __init__(self) -> None:
        self.things: dict[str, Any] = {}
        self.replaced: dict[int, Any] = {}

    def add(self, thing: Any) -> None:
        thing = _plain(thing)
        old = self.things.setdefault(name := name_of(thing), thing)
        if old != thing:
            self.things[name], self.replaced[id(old)] = thing, old
        if isinstance(thing, type):  # `Class.method` as a function goes by its defining class
            for key in filter(_is_public, dir(thing)):
                member = inspect.getattr_static(thing, key, None)
                if inspect.isfunction(method := _plain(member)) and not isinstance(
                    member, classmethod
                ):
                    self.things.setdefault(_named(method, method.__qualname__), method)


_decorated = _Table()


def expose(thing: F) -> F:
    """Lets other workers call a function or method, or a class and its public methods."""
    _decorated.add(thing)
    return thing


class Exposed:
    """What one worker lets others call: all that was decorated, and what its options list."""

    def __init__(self, listed: Iterable[Any] = (), worker: str = "this worker") -> None:
        self._worker, self._listed = worker, _Table()
        self._resolved: dict[str, tuple[Any, Any]] = {}
        self._modules: dict[ModuleType, int] = {}  # how many names each had when it was read
        for entry in listed:
            try:
                entry = importlib.import_module(entry) if isinstance(entry, str) else entry
            except ImportError as error:
                raise InvalidValueError(f"expose= lists no such module: {error}") from None
            if isinstance(entry, ModuleType):
                self._modules[entry] = 0
            else:
                self._listed.add(entry)

    def get(self, name: str) -> Any:
        """The exposed function or class of this name, or None."""
        for table in (_decorated, self._listed):
            if name in table.things:
                return table.things[name]
        for module, size in self._modules.items():
            if len(vars(module)) != size:
                self._read(module)
        return self._listed.things.get(name)

    def function(self, name: str) -> Any:
        """What a call of `name` runs. Raises NotExposedError."""
        known = self._resolved.get(name)
        if known is None or known[0] is not _decorated.things.get(name):
            known = self._resolved[name] = _decorated.things.get(name), self._resolve(name)
        return known[1]

    def _resolve(self, name: str) -> Any:
        found = self.get(name)
        owner_name, dot, method = name.rpartition(".")
        if dot and ":" in owner_name:
            owner = self.get(owner_name) or already_defined(owner_name)
            if isinstance(owner, type) and self._allows(owner, method):
                return getattr(owner, method)
        if found is None:
            module, _, qualname = name.partition(":")
            raise NotExposedError(
                f"{self._worker} has not exposed {module}.{qualname}. Mark it with @rpc.expose in "
                f"code that {self._worker} runs before init_rpc, or pass "
                f"rpc.Options(expose=[{module!r}]) there for all of that module's public names"
            )
        outer = already_defined(name)  # it may have more decorators above @expose
        if outer is not found and callable(outer) and self._wraps(outer, found):
            return outer
        return found

    def method(self, value: Any, name: str) -> Any:
        if not self._allows(kind := type(value), name):
            if inspect.getattr_static(value, name, None) is None:
                raise AttributeError(f"{kind.__qualname__!r} object has no attribute {name!r}")
            raise NotExposedError(
                f"{self._worker} has not exposed the method {kind.__qualname__}.{name}. Mark it "
                "with @rpc.expose, or its class for all public methods, or list the class in "
                "rpc.Options(expose=[...])"
            )
        return getattr(value, name)

    def _allows(self, kind: type, name: str) -> bool:
        for base in kind.__mro__:
            member = _plain(vars(base).get(name))
            if callable(member) and self._wraps(
                member, self.get(_named(base, f"{base.__qualname__}.{name}"))
            ):
                return True
            if _is_public(name) and self.get(_named(base, base.__qualname__)) is base:
                members = (vars(each)[name] for each in base.__mro__ if name in vars(each))
                if callable(_plain(next(members, None))):
                    return True
        return False

    @staticmethod
    def _wraps(outer: Any, inner: Any) -> bool:
        return inspect.unwrap(outer, stop=lambda each: each is inner) is inner

    def _read(self, module: ModuleType) -> None:
        """Takes its own public functions and classes, and none that it merely imports."""
        names, home = dict(vars(module)), module.__name__
        for key, thing in names.items():
            if _is_public(key) and callable(thing) and hasattr(thing, "__qualname__"):
                origin = str(getattr(thing, "__module__", ""))
                is_own = origin in (home, f"_{home}") or origin.startswith(f"{home}.")
                if (is_own or key in names.get("__all__", ())) and "<l" not in thing.__name__:
                    self._listed.add(thing)
        self._modules[module] = len(names)
