"""Reads PyTorch's pickles as data. No name in one is imported, and no code of its choice runs.

Each allowed name stands for a function or an inert class of this module, made anew for each use
so that a pickle cannot alter it for the next.
"""

from __future__ import annotations

import io
import pickle
import pickletools
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from anyshard.errors import CheckpointError
from anyshard.formats.stored import DTYPES
from anyshard.formats.values import TorchValue

MAX_PICKLE_BYTES = 512 << 20

# PyTorch's private names. Tests read files that the installed PyTorch wrote.
_TENSOR_MAKERS = [f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")]
_PARAMETER_MAKERS = [f"torch._utils._rebuild_parameter{kind}" for kind in ("", "_with_state")]
_LAYOUT_MAKER = "torch.serialization._get_layout"
_PRIVATE_DCP_CLASSES = ("_MEM_FORMAT_ENCODING", "_StorageInfo")


class ForeignObjectError(CheckpointError):
    """A pickle names something that is not allowed."""


@dataclass(frozen=True)
class PickledStorage:
    key: str
    dtype: str
    numel: int


@dataclass(frozen=True)
class PickledTensor:
    storage: PickledStorage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Inert:
    """An object of a class that only carries data."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.state = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _tensor(
    storage: PickledStorage, offset: int, shape: Any, strides: Any, *rest: Any
) -> PickledTensor:
    """After the strides: requires_grad, hooks, perhaps a dtype, and perhaps flags."""
    dtypes = [value.data for value in rest if isinstance(value, TorchValue)]
    if any(isinstance(flags, dict) and any(flags.values()) for flags in rest[2:]):
        raise ValueError("a tensor is lazily conjugated or negated")
    return PickledTensor(storage, offset, sizes(shape), sizes(strides), [*dtypes, storage.dtype][0])


def sizes(value: Any) -> tuple[int, ...]:
    return tuple(value.data if isinstance(value, TorchValue) else value)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_TENSOR_MAKERS, _tensor),
    **dict.fromkeys(_PARAMETER_MAKERS, lambda tensor, *_: tensor),
    "torch.Size": lambda values=(): TorchValue("Size", list(values)),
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


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, file: str, is_dcp: bool) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._file, self._is_dcp = file, is_dcp
        self.storages: dict[str, PickledStorage] = {}

    def find_class(self, module: str, name: str) -> Any:
        module = "builtins" if module == "__builtin__" else module
        if function := _FUNCTIONS.get(f"{module}.{name}"):
            return lambda *args: function(*args)
        if module == "torch" and name in DTYPES:
            return TorchValue("dtype", name)
        is_storage = module in ("torch", "torch.cuda", "torch.storage") and name.endswith("Storage")
        if is_storage and (dtype := _STORAGES.get(name.removesuffix("Storage"))):
            return dtype
        of_dcp = module.startswith("torch.distributed.checkpoint.") and name in _DCP_CLASSES
        if self._is_dcp and (of_dcp or (module.startswith("pathlib") and name.endswith("Path"))):
            return type(name, (Inert,), {})
        if self._is_dcp and (module, name) == ("builtins", "getattr"):
            return type(name, (Inert,), {})  # an enum's member, as early Python 3.11 pickles it
        raise ForeignObjectError(
            f"{self._file} refers to {module}.{name}, which is not among the tensors and plain "
            "values that can be read without running its code"
        )

    def persistent_load(self, saved: Any) -> PickledStorage:
        _, dtype, key, _, numel, *view = saved
        if any(view) or dtype not in DTYPES:
            raise ValueError("a storage is of an unknown kind")
        return self.storages.setdefault(str(key), PickledStorage(str(key), dtype, int(numel)))


def load(
    stream: IO[bytes], file: str, is_dcp: bool = False
) -> tuple[Any, dict[str, PickledStorage]]:
    """The next pickle in `stream`, and the storages that it uses."""
    start = stream.tell()
    # A first pass finds its end, and lengths and memo numbers that would exhaust memory.
    for count, (code, argument, _) in enumerate(pickletools.genops(_Bounded(stream))):  # type: ignore[arg-type]
        if code.name.startswith("EXT") or (code.name.endswith("PUT") and (argument or 0) > count):
            raise ValueError(f"its pickle has a stray {code.name}")
    length = stream.tell() - start
    stream.seek(start)
    unpickler = _Unpickler(stream.read(length), file, is_dcp)
    return unpickler.load(), unpickler.storages


class _Bounded:
    """A stream that ends at the limit for a pickle."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._left = stream, MAX_PICKLE_BYTES

    def read(self, count: int) -> bytes:
        if count > self._left:
            raise ValueError(f"its pickle is above the limit of {MAX_PICKLE_BYTES} bytes")
        self._left -= count
        return self._stream.read(count)

    def readline(self) -> bytes:
        self._left -= len(line := self._stream.readline(1024))
        return line
