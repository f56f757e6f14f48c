"""Values as plain data, and back. Nothing here does I/O, and nothing is unpickled.

A value becomes a tree plus its tensors. In a tree, None, booleans, 64-bit integers, floats, strings
and bytes stand for themselves. Any other value is a list: a tag, and then its parts.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from types import EllipsisType, MemberDescriptorType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from anyshard.errors import AnyshardError, InvalidTypeError, InvalidValueError
from anyshard.rpc import modules
from anyshard.rpc.device_maps import CPU
from anyshard.rpc.exposure import Exposed, already_defined, name_of
from anyshard.rpc.failures import also_runtime
from anyshard.rpc.rref import RRef
from anyshard.rpc.wire import DTYPE_NAMES, DTYPES, MAX_DIMS, MalformedError, WireTensor
from anyshard.rpc.worker import WorkerInfo
from anyshard.runtime import (
    rpc_private,
)
from anyshard.runtime.memory import bytes_of

T = TypeVar("T")
Split = Callable[[Any], Iterable[Any]]
Join = Callable[[list[Any]], Any]

MAX_NESTING = 100

_PLAIN = frozenset({type(None), bool, float, bytes})
_LEAVES = _PLAIN | {int, str}
_FACTORIES = {kind.__name__: kind for kind in (list, set, dict, int, float, str, tuple, bool)}
_LAYOUTS = {str(each): each for each in vars(torch).values() if isinstance(each, torch.layout)}


def _items(mapping: Any) -> Iterable[Any]:
    return chain.from_iterable(mapping.items())


def _pairs(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _ordered(parts: list[Any]) -> OrderedDict[Any, Any]:
    result = OrderedDict(_pairs(parts[1:]))
    if parts[0] is not None:
        vars(result)["_metadata"] = parts[0]  # a state dict's versions
    return result


def _defaulting(value: defaultdict[Any, Any]) -> Iterable[Any]:
    factory: Any = value.default_factory
    return factory.__name__ if factory in _FACTORIES.values() else factory, *_items(value)


def _numpy_dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of pointers")
    return dtype


def _numpy_description(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        raise InvalidTypeError(f"a numpy array of {dtype} can't be sent: send its tolist()")
    return dtype_to_descr(dtype)


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits, contiguous and on the CPU. A copy from a device follows its current stream."""
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.itemsize <= 2:  # some narrow dtypes have no copy kernel
        tensor = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return tensor.contiguous().cpu()


def _sparse_parts(tensor: torch.Tensor, coalesces: bool) -> list[Any]:
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo and not (coalesces or tensor.is_coalesced()):
        return [tensor.layout, tensor.shape, *rpc_private.sparse_entries(tensor), False]
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
        indices = [tensor.indices()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = [tensor.crow_indices(), tensor.col_indices()]
    else:
        indices = [tensor.ccol_indices(), tensor.row_indices()]
    return [tensor.layout, tensor.shape, *indices, tensor.values()]


def _sparse(parts: list[Any]) -> torch.Tensor:
    requires_grad, layout, shape, *pieces = parts
    if layout == torch.sparse_coo:
        indices, values, *is_coalesced = pieces
        made = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        made = made.coalesce() if all(is_coalesced) else made
    else:
        starts, indices, values = pieces
        made = torch.sparse_compressed_tensor(
            starts, indices, values, shape, layout=layout, check_invariants=True
        )
    return made.requires_grad_(requires_grad)


def _quantized_parts(tensor: torch.Tensor) -> list[Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.int_repr(), tensor.dtype, tensor.q_scale(), tensor.q_zero_point()]
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [tensor.int_repr(), tensor.dtype, scales, zeros, tensor.q_per_channel_axis()]


def _quantized(parts: list[Any]) -> torch.Tensor:
    integers, dtype, *scheme = parts
    quantize: Any = torch.quantize_per_tensor if len(scheme) == 2 else torch.quantize_per_channel
    if dtype not in (torch.qint8, torch.quint8, torch.qint32) or not integers.is_cpu:
        raise ValueError("not a quantized tensor")
    made: torch.Tensor = quantize(torch.zeros(integers.shape, device=CPU), *scheme, dtype)
    bytes_of(made)[:] = bytes_of(integers.contiguous())
    return made


# The types whose parts are values in turn: how to take each apart, and put it together.
_COMPOSITES: dict[type, tuple[Split, Join]] = {
    list: (iter, list),
    tuple: (iter, tuple),
    set: (iter, set),
    frozenset: (iter, frozenset),
    dict: (_items, _pairs),
    OrderedDict: (lambda v: (getattr(v, "_metadata", None), *_items(v)), _ordered),
    defaultdict: (_defaulting, lambda p: defaultdict(_FACTORIES.get(p[0], p[0]), _pairs(p[1:]))),
    Counter: (_items, lambda p: Counter(_pairs(p))),
    deque: (lambda v: (v.maxlen, *v), lambda p: deque(p[1:], p[0])),
    bytearray: (lambda v: [bytes(v)], lambda p: bytearray(b"" + p[0])),
    complex: (lambda v: (v.real, v.imag), lambda p: complex(*p)),
    range: (lambda v: (v.start, v.stop, v.step), lambda p: range(*p)),
    slice: (lambda v: (v.start, v.stop, v.step), lambda p: slice(*p)),
    EllipsisType: (lambda v: (), lambda p: ...),
    torch.Size: (iter, torch.Size),
    torch.dtype: (lambda v: [DTYPE_NAMES[v]], lambda p: DTYPES[p[0]]),
    torch.layout: (lambda v: [str(v)], lambda p: _LAYOUTS[p[0]]),
    torch.device: (lambda v: [str(v)], lambda p: torch.device("" + p[0])),
    WorkerInfo: (lambda v: (v.name, v.id), lambda p: WorkerInfo(*p)),
}
_SPLITS = {kind: (kind.__name__, split) for kind, (split, _) in _COMPOSITES.items()}
_JOINS: dict[str, Join] = {kind.__name__: join for kind, (_, join) in _COMPOSITES.items()} | {
    "int": lambda p: int.from_bytes(b"" + p[0], "little", signed=True),
    "str": lambda p: p[0].decode("utf-8", "surrogatepass"),
    "numpy.dtype": lambda p: _numpy_dtype(*p),
    "numpy.scalar": lambda p: np.ndarray((), _numpy_dtype(p[0]), bytearray(b"" + p[1]))[()],
    "sparse": _sparse,
    "quantized": _quantized,
}

_registered: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {}
_sent_classes: dict[str, type] = {}  # so that a class with no module-level name can come back


def register_type(cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Lets instances of exactly `cls` travel. Call it on every worker that sends or gets one.

    `encode` gives any value that can travel, and `decode` makes an instance from that.
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise InvalidTypeError(f"register_type takes a class and two functions: got {cls!r}")
    if cls in _LEAVES or cls in _SPLITS or cls in (torch.Tensor, RRef):
        raise InvalidValueError(f"{cls.__name__} travels already, and can't be registered")
    _registered[name_of(cls)] = (cls, encode, decode)


def _is_registered(kind: type) -> bool:
    return _registered.get(name_of(kind), [None])[0] is kind


def _is_record(kind: Any) -> bool:
    """Whether an instance is just its fields, and can be made without running its code."""
    if not isinstance(kind, type) or hasattr(kind, "__del__"):
        return False
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields") or kind.__module__ == "torch.return_types"
    return issubclass(kind, enum.Enum) or (
        dataclasses.is_dataclass(kind) and inspect.getattr_static(kind, "__new__") is object.__new__
    )


_SPARSE_LAYOUTS = (
    torch.sparse_coo,
    torch.sparse_csr,
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
)


class Encoder:
    """Takes one message's values apart. `place` says where a tensor on a device is to land.

    If it `tracks`, tensors that require gradients are set apart from the tree, in `tracked`, so
    that the receiver can join them to its graph before any value is made of them. Sparse tensors
    then keep their repeated entries, as a local program's gradients do.
    """

    def __init__(self, place: Callable[[torch.device], str], tracks: bool = False) -> None:
        self.tracked: list[torch.Tensor] = []
        self.tracked_trees: list[Any] = []
        self._tracks, self._module_count = tracks, 0
        self.specs: list[WireTensor] = []
        self.buffers: list[memoryview] = []
        self.refs: list[RRef[Any]] = []
        self._place = place
        self._seen: dict[int, tuple[Any, Any]] = {}  # holds each value, so that ids aren't reused

    def encode(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is int and -(1 << 63) <= value < 1 << 63:
            return value
        if kind is str and (value.isascii() or value.isprintable()):
            return value
        if depth >= MAX_NESTING:
            raise InvalidValueError(
                f"a value is nested more than {MAX_NESTING} deep, or contains itself"
            )
        if kind in _SPLITS:
            tag, split = _SPLITS[kind]
            parts = split(value)
        elif id(value) in self._seen:
            return self._seen[id(value)][1]
        elif kind is torch.Tensor or kind is torch.nn.Parameter:
            if self._tracks and value.requires_grad and self._place(value.device) != "meta":
                tree = ["tuple", self.encode(value.detach()), kind is not torch.Tensor]
                self.tracked.append(value)
                self.tracked_trees.append(tree)
                return self._remember(value, ["tracked", len(self.tracked) - 1])
            if value.layout is torch.strided and not (value.is_quantized or value.is_nested):
                return self._remember(value, self._tensor(value))
            tag, parts = self._unusual_tensor(value)
        elif kind is np.ndarray:
            description = self.encode(_numpy_description(value.dtype), depth + 1)
            self.buffers.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            self.specs.append(WireTensor("uint8", (value.nbytes,), "cpu"))
            node = ["ndarray", len(self.specs) - 1, description, *value.shape]
            return self._remember(value, node)
        elif kind is RRef:
            self.refs.append(value)
            return self._remember(value, ["RRef", len(self.refs) - 1])
        elif isinstance(value, torch.nn.Module) and not _is_registered(kind):
            state = self.encode(modules.state_of(value), depth + 1)
            self._module_count += 1
            self._remember(value, ["same module", self._module_count - 1])
            return ["module", name_of(kind), state]
        else:
            tag, parts = self._other(value, kind)
        node = [tag]
        for part in parts:
            node.append(self.encode(part, depth + 1))
        return node

    def _remember(self, value: Any, node: Any) -> Any:
        self._seen[id(value)] = (value, node)
        return node

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        node = ["tensor", len(self.specs), tensor.requires_grad, type(tensor) is not torch.Tensor]
        device, dtype, shape = tensor.device, tensor.dtype, tuple(tensor.shape)
        target = self._place(device)
        is_freed = target != "meta" and 0 not in shape and not tensor.untyped_storage().nbytes()
        if is_freed or len(shape) > MAX_DIMS:
            why = "its storage was freed" if is_freed else f"it has over {MAX_DIMS} dims"
            raise InvalidValueError(f"a tensor of shape {shape} can't be sent: {why}")
        is_ready = tensor.is_contiguous()
        if not is_ready:  # a transposed or channels-last tensor arrives as one
            order = sorted(range(len(shape)), key=tensor.stride().__getitem__, reverse=True)
            if (dense := tensor.detach().permute(order)).is_contiguous():
                tensor, shape = dense, tuple(dense.shape)
                node += [order.index(dim) for dim in range(len(shape))]
        self.specs.append(WireTensor(DTYPE_NAMES[dtype], shape, target))
        if target != "meta":
            if not (is_ready and tensor.is_cpu) or tensor.is_conj() or tensor.is_neg():
                tensor = _packed(tensor.detach())
            self.buffers.append(bytes_of(tensor))
        return node

    def _unusual_tensor(self, tensor: torch.Tensor) -> tuple[str, Iterable[Any]]:
        if tensor.layout in _SPARSE_LAYOUTS:
            return "sparse", (tensor.requires_grad, *_sparse_parts(tensor, not self._tracks))
        if tensor.dtype in (torch.qint8, torch.quint8, torch.qint32) and (
            self._place(tensor.device) == self._place(CPU) == "cpu"
        ):
            return "quantized", _quantized_parts(tensor)
        raise InvalidTypeError(
            f"a {'nested ' if tensor.is_nested else ''}{tensor.layout} tensor of {tensor.dtype} "
            "can't be sent here: send the dense tensors that it is made of"
        )

    def _other(self, value: Any, kind: type) -> tuple[str, Iterable[Any]]:
        if kind is int:
            return "int", [value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
        if kind is str:  # it may hold surrogates
            return "str", [value.encode("utf-8", "surrogatepass")]
        name = name_of(kind)
        if _is_registered(kind):
            return "registered", (name, _registered[name][1](value))
        if isinstance(value, np.dtype):
            return "numpy.dtype", [_numpy_description(value)]
        if isinstance(value, np.generic):
            return "numpy.scalar", (_numpy_description(value.dtype), value.tobytes())
        if _is_record(kind):
            _sent_classes[name] = kind
            if isinstance(value, enum.Enum):
                return "record", (name, value.value if isinstance(value, enum.Flag) else value.name)
            if isinstance(value, tuple):
                return "record", (name, *value)
            names = [field.name for field in dataclasses.fields(value)]
            state = {key: getattr(value, key) for key in names if hasattr(value, key)}
            extra = getattr(value, "__dict__", {})
            state |= {k: v for k, v in extra.items() if k[:2] != "__" and not hasattr(kind, k)}
            return "record", (name, *_items(state))
        is_free = isinstance(getattr(value, "__self__", None), type | ModuleType | None)
        if isinstance(value, type) or (inspect.isroutine(value) and is_free):
            return "function", [name_of(value)]
        remedy = "send rpc.RRef(value), or teach every worker the type with rpc.register_type"
        if hasattr(kind, "to_local"):
            remedy = f"send its to_local() or full_tensor(), {remedy}"
        what = f"a {kind.__module__}.{kind.__qualname__}"
        raise also_runtime(InvalidTypeError(f"{what} can't be sent (nothing is pickled): {remedy}"))


class Decoder:
    """Puts one message's values together.

    Raises MalformedError for a tree that no Encoder makes, and any other error for a value that
    this worker lacks the type or the room for.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], refs: Sequence[RRef[Any]], exposed: Exposed
    ) -> None:
        self._tensors, self._refs, self._exposed = tensors, refs, exposed
        self._made: dict[tuple[str, int], Any] = {}
        self._tracked: list[torch.Tensor] = []
        self._modules: list[torch.nn.Module] = []
        self._module_depth = 0

    def take_tracked(self, trees: Sequence[Any]) -> list[torch.Tensor]:
        """The tensors that an Encoder has set apart. Call it before `decode`."""
        tracked = []
        for pair in map(self.decode, trees):
            if type(pair) is not tuple or len(pair) != 2 or type(pair[0]) is not torch.Tensor:
                raise MalformedError("what is to get a gradient is not a tensor")
            plain = pair[0].detach()
            tracked.append(torch.nn.Parameter(plain, False) if pair[1] is True else plain)
        self._tracked = tracked
        return tracked

    def decode(self, node: Any, depth: int = 0) -> Any:
        if type(node) in _LEAVES:
            return node
        if type(node) is not list or not node or type(tag := node[0]) is not str:
            raise MalformedError("a value has no tag")
        if depth >= MAX_NESTING:
            raise MalformedError(f"a value is nested more than {MAX_NESTING} deep")
        parts = node[1:]
        if tag == "module":
            return self._module(parts, depth)
        for index, part in enumerate(parts):
            if type(part) not in _LEAVES:
                parts[index] = self.decode(part, depth + 1)
        if tag == "registered" and len(parts) == 2 and type(parts[0]) is str:
            if parts[0] not in _registered:
                raise InvalidTypeError(
                    f"a {parts[0]} arrived, but the receiver has not called rpc.register_type on it"
                )
            return _registered[parts[0]][2](parts[1])
        try:
            return _JOINS[tag](parts) if tag in _JOINS else self._join(tag, *parts)
        except AnyshardError:
            raise
        except Exception as error:
            raise MalformedError(f"a {tag[:40]!r} value is malformed: {error!r:.200}") from None

    def leaves(self) -> list[torch.Tensor]:
        """The dense tensors so far that require gradients, and were not tracked."""
        return [each for each in self._made.values() if getattr(each, "requires_grad", False)]

    def _module(self, parts: list[Any], depth: int) -> torch.nn.Module:
        if len(parts) != 2 or type(parts[0]) is not str:
            raise MalformedError("a module has no class")
        kind = modules.class_named(parts[0], self._exposed)
        self._module_depth += 1
        state = self.decode(parts[1], depth + 1)
        self._module_depth -= 1
        self._modules.append(modules.rebuilt(kind, state))
        return self._modules[-1]

    def _join(self, tag: str, key: Any, *parts: Any) -> Any:
        if tag == "function" and self._module_depth and (found := modules.activation(key)):
            return found
        if tag in ("function", "record") and type(key) is str:
            return self._exposed.function(key) if tag == "function" else self._record(key, parts)
        if type(key) is not int or key < 0:
            raise ValueError("not an index")
        if tag == "RRef":
            return self._refs[key]
        if tag in ("tracked", "same module"):
            return (self._tracked if tag == "tracked" else self._modules)[key]
        if (tag, key) not in self._made:
            made: Any = self._tensors[key]
            if tag == "tensor":
                requires_grad, is_parameter, *order = parts
                if order:
                    made = made.permute(order).detach()
                if is_parameter:
                    made = torch.nn.Parameter(made, requires_grad)
                elif requires_grad:
                    made.requires_grad_()
            elif tag == "ndarray":
                made = np.ndarray(parts[1:], _numpy_dtype(parts[0]), made.numpy())
                if made.nbytes != self._tensors[key].nbytes:
                    raise ValueError("its bytes don't match its shape")
            else:
                raise ValueError("no such tag")
            self._made[tag, key] = made
        return self._made[tag, key]

    def _record(self, name: str, parts: Sequence[Any]) -> Any:
        kind: Any = _sent_classes.get(name) or self._exposed.get(name) or already_defined(name)
        if not _is_record(kind):
            raise InvalidTypeError(
                f"a {name} arrived, but the receiver has no such dataclass, named tuple or enum: "
                "import its module there, or mark the class with @rpc.expose"
            )
        try:
            if issubclass(kind, enum.Enum):
                (key,) = parts
                return kind(key) if issubclass(kind, enum.Flag) else kind[key]
            if issubclass(kind, tuple):
                if not hasattr(kind, "_fields"):
                    return kind(parts)
                if len(parts) != len(kind._fields):
                    raise ValueError(f"{len(parts)} fields")
                return tuple.__new__(kind, parts)
            return _instance(kind, _pairs(list(parts)))
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidTypeError(
                f"{name} is defined differently on the sender and the receiver: {error!r}"
            ) from None


def _instance(kind: type, state: dict[str, Any]) -> Any:
    """A dataclass instance, made without its `__init__`, `__post_init__` or `__setattr__`."""
    made: Any = object.__new__(kind)
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if missing := [key for key, field in fields.items() if field.init and key not in state]:
        raise KeyError(*missing)
    for key, value in state.items():
        if key not in fields and (key[:2] == "__" or hasattr(kind, key)):
            raise KeyError(key)
        slot = inspect.getattr_static(kind, key, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(made, value)
        else:
            vars(made)[key] = value
    return made
