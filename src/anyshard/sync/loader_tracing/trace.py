"""Runs a loader on `TracedTensor`s, and records its operators instead of carrying them out.

Writes to memory that was there before are left out. What it computes runs on zeros, in new memory
that remembers what it was made from. If the loader looks at such a value, its next steps could be
others with real weights, and nothing is learned.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from anyshard.errors import UnsupportedError
from anyshard.geometry import strided
from anyshard.move import aliases
from anyshard.move.dtypes import dtype_name
from anyshard.rules import View
from anyshard.rules.transforms import WIDE
from anyshard.runtime import (
    operator_private,
)
from anyshard.state import tracing
from anyshard.state.describe import GlobalTensor
from anyshard.state.strided_views import UntraceableError
from anyshard.state.tracing import Origin, TracedTensor
from anyshard.sync.loader_tracing import box_copies
from anyshard.sync.loader_tracing.assignments import Assignments
from anyshard.sync.loader_tracing.box_copies import BoxCopy
from anyshard.sync.loader_tracing.regions import Region

Loader = Callable[[Iterator[tuple[str, torch.Tensor]]], object]
Needs = frozenset[str | Region]  # published tensors, and memory that was there before

_OVERWRITES = ("copy_", "fill_", "zero_")
BARE_READS = ("__array__", "__dlpack__", "__reduce_ex__", "numpy", "tolist")
ADDRESSES = ("data_ptr", "storage", "untyped_storage")


@dataclass(eq=False)
class Event:
    """An operator that is more than a view."""

    signature: Hashable  # equal, in two traces, if it has the same effect
    needs: Needs
    writes: list[Region]  # of memory that was there before
    during: str | None  # the tensor that the loader was last given
    placements: list[BoxCopy] | None = None  # if it only copies boxes into the targets
    fill: tuple[torch.Tensor, Any] | None = None  # if it only sets part of a target to a number

    @property
    def keys(self) -> set[str]:
        return {need for need in self.needs if isinstance(need, str)}


class LoaderTrace:
    """The record of one run of `loader`. `fallback_reason` says why it is of no use, if so."""

    def __init__(
        self,
        loader: Loader,
        offered: Mapping[str, GlobalTensor],
        device: torch.device,
        targets: Iterable[torch.Tensor],
        into: Any,
    ) -> None:
        self.events: list[Event] = []
        self.looked_at: set[str | Region] = set()  # what the loader's steps may depend on
        self.fallback_reason: str | None = None
        self.rounded: set[str] = set()  # the tensors that it casts to an integer or a float8
        self.uses_threads = False
        self.error: Exception | None = None  # that the loader raised of its own accord
        self._targets = {_storage(t): t.untyped_storage().nbytes() for t in targets}
        self._made: dict[Hashable, tuple[int, Needs]] = {}  # new memory: how, and from what
        self._traced: list[weakref.ref[TracedTensor]] = []
        self._during: str | None = None
        assignments = Assignments(into, lambda: self._give_up("it swaps tensors"))
        with assignments.undone():
            self._run(loader, offered, device)
            self.kept = self._kept_keys()  # the tensors that it may yet use
        self.rebound = assignments.changed
        self.replaced = [Region.of(t) for t in assignments.replaced if is_plain(t)]  # by others

    def _run(
        self, loader: Loader, offered: Mapping[str, GlobalTensor], device: torch.device
    ) -> None:
        def weights() -> Iterator[tuple[str, torch.Tensor]]:
            for key, tensor in offered.items():
                self._during = key
                with operator_private.outside_modes():
                    shown = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                origin = Origin(
                    View.of(key, tensor.shape), shown, frozenset([key]), (tensor.dtype,)
                )
                yield key, self._make_traced(origin, shown, device)
            self._during = None

        try:
            with torch.no_grad(), _Functions(self), _Operators(self):
                loader(weights())
        except Exception as error:
            self.error = None if self.fallback_reason else error
            error.add_note(f"at {self._during!r}" if self._during else "after the last tensor")
            self.fallback_reason = (
                self.fallback_reason or f"without values, it raised {error!r:.200}"
            )

    def _make_traced(
        self, origin: Origin, shown: torch.Tensor, device: torch.device
    ) -> TracedTensor:
        traced = TracedTensor.create(origin, shown, device, self._on_stray_use)
        self._traced.append(weakref.ref(traced))
        return traced

    def _on_stray_use(self, *_: Any) -> NoReturn:
        self.uses_threads = True
        self.fallback_reason = self.fallback_reason or "it uses weights on another thread"
        raise UnsupportedError(
            "this tensor has no values: pull(loader=...) passed it to the loader, only to learn "
            "where its boxes go"
        )

    def _kept_keys(self) -> set[str]:
        if self.fallback_reason is None and any(ref() is not None for ref in self._traced):
            gc.collect()
        return {key for ref in self._traced if (g := ref()) is not None for key in g.origin.keys}

    def _give_up(self, fallback_reason: str) -> NoReturn:
        self.fallback_reason = self.fallback_reason or fallback_reason
        raise UnsupportedError(f"the loader cannot be traced: {fallback_reason}")

    def _needs(self, tensors: Iterable[torch.Tensor]) -> Needs:
        found: set[str | Region] = set()
        for tensor in tensors:
            if isinstance(tensor, TracedTensor):
                found |= tensor.origin.keys
            elif not is_plain(tensor):
                self._give_up(f"it works on a {type(tensor).__name__}")
            elif (made := self._made.get(_storage(tensor))) is not None:
                found |= made[1]
            elif not tensor.is_meta:
                found.add(Region.of(tensor))
        return frozenset(found)

    def _look_at(self, needs: Needs) -> None:
        if keys := sorted(need for need in needs if isinstance(need, str)):
            self._give_up(f"it looks at the values of {keys[0]!r}")
        self.looked_at |= needs

    def _signature(self, name: str, arguments: Any) -> Hashable:
        def of(value: Any) -> Hashable:
            if isinstance(value, TracedTensor):
                whole, window, _, dtypes = value.origin
                return whole, window.storage_offset(), window.shape, window.stride(), dtypes
            if not isinstance(value, torch.Tensor):
                return repr(value)
            if (made := self._made.get(_storage(value))) is None:
                return Region.of(value), value.dtype
            return made[0], value.storage_offset(), value.shape, value.stride(), value.dtype

        return name, *map(of, operator_private.tree_leaves(arguments))

    def on_function(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Sees the methods that reach a tensor's memory without an operator, such as `numpy`."""
        name = getattr(func, "__name__", "")
        if name in BARE_READS or name in ADDRESSES:
            self._look_at(self._needs(args[:1]))
            if name != "tolist" and _storage(args[0]) in self._targets:
                self._give_up("it reaches into the target's memory")
        elif name == "__set__" and func.__self__ is torch.Tensor.data:
            needs, is_traced = self._needs(args[:2]), isinstance(args[0], TracedTensor)
            writes = [] if is_traced else [Region.of(args[0])]
            self.events.append(Event(self._signature("data", args), needs, writes, self._during))
            return None
        return func(*args, **kwargs)

    def on_operator(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        tensors = [
            t for t in operator_private.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)
        ]
        has_traced = any(isinstance(tensor, TracedTensor) for tensor in tensors)
        if "c10d" in func.namespace:
            self._give_up("it talks to other ranks")
        if name in ("copy_", "_to_copy") and isinstance(source := tensors[-1], TracedTensor):
            dtype = kwargs.get("dtype") or tensors[0].dtype
            if dtype_name(dtype) not in WIDE:
                self.rounded |= source.origin.keys
        if has_traced and func.namespace == "aten":
            with suppress(UntraceableError):
                return tracing.follow(name, func, args, kwargs, self._make_traced)
        if name == "lift_fresh":  # a tensor from Python's values, or on an array's memory
            place, at = _storage(args[0])
            if any(d == place and 0 <= at - start < n for (d, start), n in self._targets.items()):
                self._give_up("it reaches into the target's memory")
            values = args[0].tolist() if args[0].numel() <= 4096 else object()
            self._made[_storage(args[0])] = hash(repr(values)), frozenset()
        if func.is_view and not has_traced:
            return func(*args, **kwargs)
        return self._compute(name, func, args, kwargs, tensors)

    def _compute(
        self,
        name: str,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
    ) -> Any:
        given = written_arguments(func, args, kwargs)
        written = [t for t in operator_private.tree_leaves(given) if t is not None]
        needs = self._needs(tensors)
        old = [
            t for t in written if not isinstance(t, TracedTensor) and _storage(t) not in self._made
        ]
        if name in _OVERWRITES and old:
            needs = self._needs(tensors[1:])
        if _shows_values(name, func, tensors):
            self._look_at(needs)
        event = Event(
            self._signature(str(func), (args, kwargs)),
            needs,
            list(map(Region.of, old)),
            self._during,
        )
        self.events.append(event)
        if old or any(isinstance(tensor, TracedTensor) for tensor in written):
            if torch.Tag.inplace_view in func.tags:
                self._give_up(f"it reshapes a tensor in place, with {name}")
            if name in _OVERWRITES and old and self._is_target(old[0]):
                self._simplify(event, name, args)
            count = operator_private.result_count(func)
            if count not in (0, len(given)):
                self._give_up(f"{name} both writes and returns")
            result = None if not count else given[0] if count == 1 else tuple(given)
        else:
            args, kwargs = operator_private.tree_map_only(TracedTensor, _zeros, (args, kwargs))
            result = func(*args, **kwargs)
        existing = {
            _storage(t) for t in tensors if not isinstance(t, TracedTensor)
        } - self._made.keys()
        for each in operator_private.tree_leaves((result, written)):
            if isinstance(each, torch.Tensor) and is_plain(each) and _storage(each) not in existing:
                self._made[_storage(each)] = hash(event.signature), needs
        return result

    def _is_target(self, tensor: torch.Tensor) -> bool:
        is_odd = tensor.is_conj() or tensor.is_neg() or aliases.overlaps_itself(tensor)
        return not is_odd and (not tensor.numel() or _storage(tensor) in self._targets)

    def _simplify(self, event: Event, name: str, args: Sequence[Any]) -> None:
        if name == "copy_" and isinstance(args[1], TracedTensor):
            with suppress(UntraceableError):
                event.placements = box_copies.copies_of(args[0], args[1])
        elif not event.needs and (
            name == "zero_" or (name == "fill_" and not torch.is_tensor(args[1]))
        ):
            event.fill = args[0].detach(), args[1] if name == "fill_" else 0


class _Functions(TorchFunctionMode):
    def __init__(self, trace: LoaderTrace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._trace.on_function(func, args, kwargs or {})


class _Operators(operator_private.DispatchMode):  # type: ignore[misc]
    def __init__(self, trace: LoaderTrace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator_private.is_composite(func):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        return self._trace.on_operator(func, args, kwargs or {})


class _Writes(operator_private.DispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.regions: list[Region] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = operator_private.tree_leaves(written_arguments(func, args, kwargs or {}))
        self.regions += [Region.of(t) for t in given if t is not None and is_plain(t)]
        return func(*args, **(kwargs or {}))


@contextmanager
def noting_writes() -> Iterator[list[Region]]:
    """What operators really write to, for a loader that could not be traced."""
    with _Writes() as mode:
        yield mode.regions


def written_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    places = operator_private.written_arguments(func)
    return [args[at] if at < len(args) else kwargs.get(key) for at, key in places]


def is_plain(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_wrapper and tensor.layout == torch.strided


def _storage(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _zeros(traced: TracedTensor) -> torch.Tensor:
    """A real tensor with its strides."""
    count = strided.span(traced.shape, traced.stride())
    zeros = torch.zeros(count, dtype=traced.dtype, device=traced.device)
    return zeros.as_strided(traced.shape, traced.stride())


def _shows_values(name: str, func: Any, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether Python can learn something of the inputs' values from the result."""
    if name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})
