"""`RealRun`: notes what a loader reads and writes while it runs on real weights.

That is for loaders which can't be traced. A weight counts as used if its values, or any that were
computed from them, are in memory that outlives the run, or have left PyTorch.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

from anyshard.runtime import operator_private
from anyshard.sync.loader_tracing.regions import Region
from anyshard.sync.loader_tracing.trace import ADDRESSES, BARE_READS, is_plain, written_arguments

Part = tuple[int, tuple[int, ...], tuple[int, ...]]  # of a weight: an offset, sizes and strides


class RealRun:
    """Give the loader `weights(...)`, within `watching()`."""

    def __init__(self) -> None:
        self.written: list[Region] = []
        self.sizes: dict[str, int] = {}  # the elements of each weight so far
        self.parts: dict[str, set[Part]] = {}  # of each weight, that operators have read
        self._escaped: set[str] = set()
        self._is_paused = False  # while the calls are ours, and not the loader's
        # By storage: the weight that lies in it, and the weights that its values come from.
        self._keys = WeakKeyDictionary[Any, tuple[str, int]]()
        self._origins = WeakKeyDictionary[Any, frozenset[str]]()

    def weights(
        self, pairs: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """`pairs`, with each weight followed. What fetches them is not watched."""
        self._is_paused = True
        for key, tensor in pairs:
            self.follow(key, tensor)
            self._is_paused = False
            yield key, tensor
            self._is_paused = True
            del tensor
        self._is_paused = False

    def follow(self, key: str, tensor: torch.Tensor) -> None:
        """Notes from now on what is done with a weight."""
        was_paused, self._is_paused = self._is_paused, True
        storage, self._is_paused = tensor.untyped_storage(), was_paused
        self.sizes[key] = tensor.numel()
        self._keys[storage], self._origins[storage] = (key, tensor.itemsize), frozenset([key])

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Functions(self), _Operators(self):
            yield

    def used(self) -> set[str]:
        """The weights that the loader has made use of. Ask once it has returned."""
        if self._keys:  # which may be garbage
            gc.collect()
        return self._escaped.union(*self._origins.values())

    def on_function(self, name: str, args: Any) -> None:
        """Sees values leave PyTorch. One number counts only if it is all of a weight."""
        if self._is_paused or not args or not isinstance(args[0], torch.Tensor):
            return
        is_bare = name in BARE_READS or name in ADDRESSES
        if is_bare or name in ("item", "__float__", "__int__", "__bool__", "__index__"):
            self._is_paused = True
            keys = self._origins.get(args[0].untyped_storage(), ()) if is_plain(args[0]) else ()
            self._escaped.update(key for key in keys if is_bare or self.sizes[key] == 1)
            self._is_paused = False

    def on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if self._is_paused or func.is_view:
            return result
        self._is_paused = True
        origins: set[str] = set()
        inputs = _plain_in((args, kwargs))
        for tensor in inputs:
            storage = tensor.untyped_storage()
            origins |= self._origins.get(storage, frozenset())
            key, itemsize = self._keys.get(storage, ("", 0))
            if itemsize:
                part = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
                is_reinterpreted = tensor.itemsize != itemsize  # which counts as all of it
                self.parts.setdefault(key, set()).add(
                    (0, (self.sizes[key],), (1,)) if is_reinterpreted else part
                )
        written = _plain_in(written_arguments(func, args, kwargs))
        self.written += [Region.of(tensor) for tensor in written if not tensor.is_meta]
        for tensor in (*written, *_plain_in(result)):
            if origins and not tensor.is_meta:
                self._origins[tensor.untyped_storage()] = frozenset(origins)
        self._is_paused = False
        return result


def _plain_in(values: Any) -> list[torch.Tensor]:
    leaves = operator_private.tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and is_plain(leaf)]


class _Functions(TorchFunctionMode):
    def __init__(self, run: RealRun) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._run.on_function(getattr(func, "__name__", ""), args)
        return func(*args, **(kwargs or {}))


class _Operators(operator_private.DispatchMode):  # type: ignore[misc]
    def __init__(self, run: RealRun) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run.on_operator(func, args, kwargs or {})
