"""The kinds of `Patch`. Each knows how to check its targets, change them, and put them back."""

from __future__ import annotations

import atexit
import functools
import inspect
import logging
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from anyshard.errors import UnsupportedError
from anyshard.private_names import missing_name_error, require

Undo = Callable[[], object]
Decorator = Callable[[Any], Any]

log = logging.getLogger("anyshard")


class Patch:
    """One change to the whole process.

    The feature that needs it calls `install`. For this base class the argument is a function that
    makes the change, and returns the function that takes it back.

    Args:
        change, purpose, when: the cells of its row in the manual and in `anyshard doctor`.
            `purpose` must also read well alone, after "anyshard cannot".
        targets: the objects that it changes or relies on, each as "module:attribute".
    """

    def __init__(self, change: str, purpose: str, when: str, targets: Sequence[str] = ()) -> None:
        self.change, self.purpose, self.when, self.targets = change, purpose, when, targets
        self._lock = threading.RLock()
        self.is_installed = False
        self._undo: Undo | None = None
        self._has_warned = False

    def check(self) -> None:
        """Raises UnsupportedError, naming the release, if a target is not as the patch expects."""
        for target in self.targets:
            require(target)

    def install(self, *parts: Any) -> None:
        """Checks the targets and changes them, unless the patch is installed already."""
        if self._undo is not None:
            return
        self.check()  # outside the lock, since it may import modules
        with self._lock:
            if self._undo is None:
                self._undo = self._apply(*parts)
                self.is_installed = True

    def try_install(self, *parts: Any) -> None:
        """As `install`, but a failed check is only logged, once.

        It is for a patch that adapts a function of PyTorch's, which the program may never call.
        """
        if self._has_warned:
            return
        try:
            self.install(*parts)
        except UnsupportedError as error:
            self._has_warned = True
            log.warning("anyshard cannot %s: %s", self.purpose, error)

    def undo(self) -> None:
        """Puts the targets back as they were. A later `install` changes them again."""
        with self._lock:
            undo, self._undo, self.is_installed = self._undo, None, False
            if undo is not None:
                undo()

    def _apply(self, *parts: Any) -> Undo:
        (apply,) = parts
        undo: Undo = apply()
        return undo


class Wrappers(Patch):
    """Replaces functions with wrappers around them. `install` takes a decorator for each target."""

    def _apply(self, *decorators: Decorator) -> Undo:
        pairs = zip(self.targets, decorators, strict=True)
        wrappers = [_Wrapper(target, decorator) for target, decorator in pairs]

        def undo() -> None:
            for wrapper in wrappers:
                wrapper.remove()

        return undo


class _Wrapper:
    def __init__(self, target: str, decorator: Decorator) -> None:
        module, _, attribute = target.partition(":")
        within, _, self._name = attribute.rpartition(".")
        self._owner = require(f"{module}:{within}")
        self._original = getattr(self._owner, self._name)
        self._current = decorator(self._original)

        # Another library may wrap this function in its turn, and go on calling it after `remove`.
        @functools.wraps(self._original)
        def switch(*args: Any, **kwargs: Any) -> Any:
            return self._current(*args, **kwargs)

        self._switch = switch
        setattr(self._owner, self._name, switch)

    def remove(self) -> None:
        self._current = self._original
        if getattr(self._owner, self._name) is self._switch:
            setattr(self._owner, self._name, self._original)


class InPlaceWrapper(Patch):
    """Wraps one public function by swapping its code. `install` takes a decorator.

    Programs import such a function by name, so replacing its module's attribute would miss them.
    """

    def check(self) -> None:
        function = require(self.targets[0])
        if not isinstance(function, FunctionType) or function.__closure__ is not None:
            raise missing_name_error(f"{self.targets[0]} as a plain function")

    def _apply(self, *decorators: Decorator) -> Undo:
        function = require(self.targets[0])
        original: Any = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        original.__kwdefaults__ = function.__kwdefaults__

        def redirected(*args: Any, _wrapper: Any, **kwargs: Any) -> Any:
            return _wrapper(*args, **kwargs)

        def undo() -> None:
            function.__code__ = original.__code__
            function.__defaults__ = original.__defaults__
            function.__kwdefaults__ = original.__kwdefaults__
            del function.__signature__

        function.__signature__ = inspect.signature(function)
        function.__kwdefaults__ = {"_wrapper": decorators[0](original)}
        function.__code__, function.__defaults__ = redirected.__code__, None
        return undo


class ListEntries(Patch):
    """Adds one value to lists. `install` takes the value."""

    def _apply(self, *values: Any) -> Undo:
        (value,), lists = values, [require(target) for target in self.targets]
        for entries in lists:
            entries.append(value)

        def undo() -> None:
            for entries in lists:
                entries.remove(value)

        return undo


class ForkCallbacks(Patch):
    """Runs functions in each forked child. `install` takes one more of them."""

    def __init__(self, change: str, purpose: str, when: str) -> None:
        super().__init__(change, purpose, when)
        self._callbacks: dict[Callable[[], object], None] = {}  # a set that keeps its order
        self._is_registered = False

    def install(self, *callbacks: Callable[[], object]) -> None:
        self._callbacks.update(dict.fromkeys(callbacks))
        super().install()

    def _apply(self, *_: Any) -> Undo:
        if not self._is_registered:  # Python has no way to unregister it, so it is left idle
            os.register_at_fork(after_in_child=self._run)
            self._is_registered = True
        return self._callbacks.clear

    def _run(self) -> None:
        for callback in list(self._callbacks):
            callback()


class ExitCallbacks(Patch):
    """Runs functions at exit, the latest first. `install` takes one more of them."""

    def __init__(self, change: str, purpose: str, when: str) -> None:
        super().__init__(change, purpose, when)
        self._callbacks: set[Callable[[], object]] = set()

    def install(self, *callbacks: Callable[[], object]) -> None:
        for callback in set(callbacks) - self._callbacks:
            self._callbacks.add(callback)
            atexit.register(callback)
        super().install()

    def remove(self, callback: Callable[[], object]) -> None:
        self._callbacks.discard(callback)
        atexit.unregister(callback)

    def _apply(self, *_: Any) -> Undo:
        return self._remove_all

    def _remove_all(self) -> None:
        for callback in list(self._callbacks):
            self.remove(callback)


class OptimizerHooks(Patch):
    """One hook before every optimizer's step and one after, for as long as anything needs them.

    `install(owner, listener)` has them call `listener.before_step(optimizer, has_closure)` and
    `listener.after_step(optimizer)` until `owner` is freed. What `before_step` returns is kept
    alive for just as long as the step runs, by which a listener can tell that one has raised.
    """

    def __init__(self, change: str, purpose: str, when: str, targets: Sequence[str]) -> None:
        super().__init__(change, purpose, when, targets)
        self._owners: Counter[Any] = Counter()  # how many each listener has
        self._handles: list[Any] = []

    def install(self, *parts: Any) -> None:
        owner, listener = parts
        if not self.is_installed:
            self.check()
        with self._lock:
            self._owners[listener] += 1
            weakref.finalize(owner, self._release, listener).atexit = False
            super().install()

    def _release(self, listener: Any) -> None:
        with self._lock:
            self._owners[listener] -= 1
            if self._owners[listener] == 0:
                del self._owners[listener]
            # The garbage collector calls this, perhaps while a step is going through the hooks.
            # Removing ours from among others would make that loop raise, so then ours stay, idle.
            is_alone = all(len(handle.hooks_dict_ref()) == 1 for handle in self._handles)
            if is_alone and not self._owners:
                self.undo()

    def _apply(self, *_: Any) -> Undo:
        register_before, register_after, uncompiled = map(require, self.targets)
        self._handles = [
            register_before(uncompiled(self._before_step)),
            register_after(uncompiled(self._after_step)),
        ]
        return self._remove_hooks

    def _remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        carrier = _StepArguments(kwargs)
        has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
        carrier.kept = [
            listener.before_step(optimizer, has_closure) for listener in self._owners.copy()
        ]
        return args, carrier

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        for listener in self._owners.copy():
            listener.after_step(optimizer)


class _StepArguments(dict[str, Any]):
    """A step's keyword arguments. PyTorch holds this object until the step returns or raises."""

    kept: list[Any]
