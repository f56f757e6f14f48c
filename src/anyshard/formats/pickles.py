"""Reads PyTorch's pickles as data. No name in one is imported, and no code of its choice runs.

Each allowed name stands for a function or an inert class of this module. What any other name would
make is a `BlockedObject`, and the rest of the pickle is still read.
"""

from __future__ import annotations

import io
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import IO, Any

from anyshard.formats import pickled_objects
from anyshard.formats.pickle_machine import AllowedCallable, DataObject, Machine
from anyshard.formats.pickle_machine import BlockedObject as BlockedObject
from anyshard.formats.pickled_objects import PickledDTensor
from anyshard.formats.stored import DTYPES
from anyshard.formats.values import TorchValue

MAX_PICKLE_BYTES = 512 << 20
MAX_OBJECTS = 10_000_000

# PyTorch's private names. Tests read files that the installed PyTorch wrote.
_TENSOR_MAKERS = [f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")]
_PARAMETER_MAKERS = [f"torch._utils._rebuild_parameter{kind}" for kind in ("", "_with_state")]
_ATTRIBUTES_MAKERS = [f"torch._tensor._rebuild_from_type{version}" for version in ("", "_v2")]
_TENSOR_PACKAGES = ("torch._utils._rebuild_", "torch._tensor._rebuild_")
_LAYOUT_MAKER = "torch.serialization._get_layout"
_PRIVATE_DCP_CLASSES = ("_MEM_FORMAT_ENCODING", "_StorageInfo")


@dataclass(frozen=True)
class PickledStorage:
    """A storage that a pickle refers to."""

    key: str
    dtype: str
    numel: int


@dataclass(frozen=True)
class PickledTensor:
    """A tensor as a pickle describes it: a strided view of a storage."""

    storage: PickledStorage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    # The names of its Python attributes that are tensors too, such as a quantised weight's scales.
    attached: tuple[str, ...] = field(default=(), compare=False)


def _tensor(
    storage: PickledStorage, offset: int, shape: Any, strides: Any, *rest: Any
) -> PickledTensor:
    """Rebuilds a tensor.

    The arguments after the strides are requires_grad, hooks, a dtype and flags.
    """
    if not isinstance(storage, PickledStorage) or type(offset) is not int:
        raise ValueError("a tensor has no storage")
    dtype = storage.dtype
    for extra in rest[2:]:
        if isinstance(extra, TorchValue):
            dtype = extra.data
        elif isinstance(extra, dict) and any(extra.values()):
            raise ValueError("a tensor is lazily conjugated or negated")
    return PickledTensor(storage, offset, sizes(shape), sizes(strides), dtype)


def _parameter(tensor: Any, _requires_grad: Any, _hooks: Any, attributes: Any = None) -> Any:
    """A parameter is its tensor. Its Python attributes are no part of its value."""
    return _noting_attached(tensor, attributes) if isinstance(tensor, PickledTensor) else tensor


def _noting_attached(tensor: PickledTensor, attributes: Any) -> PickledTensor:
    """`attributes` is a dict, or a pair of them for a class with slots."""
    names = [
        str(name)
        for part in (attributes if isinstance(attributes, tuple) else [attributes])
        if isinstance(part, dict)
        for name, value in part.items()
        if isinstance(value, PickledTensor) and value != tensor
    ]
    return replace(tensor, attached=tuple(names)) if names else tensor


def _with_attributes(maker: Any, kind: Any, arguments: Any, attributes: Any) -> Any:
    """Rebuilds a tensor that has Python attributes. What a subclass means, only its code knows."""
    if not isinstance(maker, BlockedObject) or not isinstance(kind, BlockedObject):
        raise ValueError("a tensor has no class")
    if kind.name.startswith("torch.distributed.") and kind.name.endswith(".DTensor"):
        return _dtensor(kind.name, arguments, attributes)
    is_plain = kind.name in ("torch.Tensor", "torch.nn.parameter.Parameter")
    if not is_plain or maker.name not in _TENSOR_MAKERS:
        return _BlockedTensor(maker.name if is_plain else kind.name)
    if blocked := [each for each in arguments if isinstance(each, BlockedObject)]:
        return _BlockedTensor(blocked[0].name)
    return _noting_attached(_tensor(*arguments), attributes)


def _dtensor(name: str, arguments: Any, attributes: Any) -> BlockedObject:
    slots = attributes[1] if isinstance(attributes, tuple) and len(attributes) == 2 else attributes
    local = slots.get("_local_tensor") if isinstance(slots, dict) else None
    if not isinstance(local, PickledTensor) or len(arguments) < 3:
        return _BlockedTensor(local.name if isinstance(local, BlockedObject) else name)
    return PickledDTensor(name, local, sizes(arguments[2]), slots.get("_spec"))


class _BlockedTensor(BlockedObject):
    """A tensor of a class that can't be read."""


def is_tensor(blocked: BlockedObject) -> bool:
    """Whether an object that can't be read is some kind of tensor."""
    is_known = isinstance(blocked, _BlockedTensor | PickledDTensor)
    return is_known or blocked.name.startswith(_TENSOR_PACKAGES)


def sizes(value: Any) -> tuple[int, ...]:
    found = tuple(value.data if isinstance(value, TorchValue) else value)
    for size in found:
        if type(size) is not int:
            raise ValueError("a size is not an integer")
    return found


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_TENSOR_MAKERS, _tensor),
    **dict.fromkeys(_PARAMETER_MAKERS, _parameter),
    **dict.fromkeys(_ATTRIBUTES_MAKERS, _with_attributes),
    "torch.Size": lambda values=(): TorchValue("Size", sizes(values)),
    "torch.device": lambda *parts: TorchValue("device", ":".join(map(str, parts))),
    _LAYOUT_MAKER: lambda _: None,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "_codecs.encode": lambda text, _: text.encode("latin1"),
}
_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_DCP_CLASSES = {
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorProperties",
    "TensorStorageMetadata",
    *_PRIVATE_DCP_CLASSES,
}


def _meaning(module: str, name: str, is_dcp: bool, takes_namespaces: bool) -> Any:
    module = "builtins" if module == "__builtin__" else module
    if function := _FUNCTIONS.get(f"{module}.{name}"):
        return AllowedCallable(
            f"{module}.{name}", function, function in (_parameter, _with_attributes)
        )
    if module == "torch" and name in DTYPES:
        return TorchValue("dtype", name)
    is_storage = module in ("torch", "torch.cuda", "torch.storage") and name.endswith("Storage")
    if is_storage and (dtype := _STORAGES.get(name.removesuffix("Storage"))):
        return dtype
    if is_dcp and module.startswith("torch.distributed.checkpoint.") and name in _DCP_CLASSES:
        return AllowedCallable(name, lambda *args: DataObject(name, args))
    return pickled_objects.meaning(module, name, takes_namespaces) or BlockedObject(
        f"{module}.{name}"
    )


def load(
    stream: IO[bytes], is_dcp: bool = False, takes_namespaces: bool = False
) -> tuple[Any, dict[str, PickledStorage]]:
    """The next pickle in `stream`, and the storages that it uses."""
    storages: dict[str, PickledStorage] = {}

    def storage(saved: Any) -> PickledStorage | BlockedObject:
        if saved[0] == "module":  # the old format's note on a module's class
            return BlockedObject("a module's class")
        _, dtype, key, _, numel, *view = saved
        if isinstance(dtype, BlockedObject):
            return dtype
        if any(view) or dtype not in DTYPES or type(numel) is not int or numel < 0:
            raise ValueError("a storage is of an unknown kind")
        return storages.setdefault(str(key), PickledStorage(str(key), dtype, numel))

    most = None if is_dcp else MAX_OBJECTS
    machine = Machine(
        lambda module, name: _meaning(module, name, is_dcp, takes_namespaces), storage, most
    )
    is_bounded = isinstance(stream, io.BytesIO)  # whoever read it has kept to the limit
    return machine.run(stream if is_bounded else _Bounded(stream)), storages


class _Bounded:
    """A stream that ends at the limit for a pickle."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._left = stream, MAX_PICKLE_BYTES

    def read(self, count: int) -> bytes:
        if count > self._left:
            raise ValueError(f"its pickle is above the limit of {MAX_PICKLE_BYTES} bytes")
        self._left -= count
        return self._stream.read(count)

    def tell(self) -> int:
        return MAX_PICKLE_BYTES - self._left

    def readline(self) -> bytes:
        self._left -= len(line := self._stream.readline(1024))
        return line
