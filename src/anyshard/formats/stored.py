"""`Stored`: what a checkpoint of any format holds, and where in its files each box lies."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from anyshard.errors import CheckpointError, InvalidKeyError
from anyshard.geometry.box import Box, Shape, Tiling
from anyshard.geometry.layout import row_major_strides
from anyshard.rules import Ignore, Rule, resolve
from anyshard.rules.transforms import Transforms

Path = tuple[str | int, ...]

MAX_DIMS = 64
MAX_ELEMENTS = 1 << 56
CHECKSUM_BYTES = 8

# PyTorch's name: the size of an element, and the name in safetensors if there is one.
DTYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    **{f"int{bits}": (bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (bits // 8, f"F{bits}") for bits in (16, 32, 64)},
    "bfloat16": (2, "BF16"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e4m3fnuz": (1, "F8_E4M3FNUZ"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e5m2fnuz": (1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": (1, "F8_E8M0"),
    "float4_e2m1fn_x2": (1, "F4"),  # whose shape counts the halves of a byte
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
}


class UnreadableError(CheckpointError):
    """A checkpoint may be sound, but cannot be read as it is: a part needs code, or a choice."""


class Record(NamedTuple):
    """A member of a zip archive."""

    start: int
    nbytes: int
    crc: int  # 0 where the writer left it out


class Extent(NamedTuple):
    """The bytes of one box."""

    file: str
    start: int
    nbytes: int
    strides: Shape  # in elements
    block: int = 0  # the bytes under each checksum
    checksums: bytes = b""
    record: Record | None = None

    @staticmethod
    def dense(file: str, start: int, sizes: Shape, dtype: str) -> Extent:
        return Extent(file, start, math.prod(sizes) * DTYPES[dtype][0], row_major_strides(sizes))

    def is_dense(self, sizes: Shape) -> bool:
        """Whether the elements of a box of these sizes lie together in it, in row-major order."""
        dense = row_major_strides(sizes)
        return dense == self.strides or all(
            size == 1 or a == b for size, a, b in zip(sizes, self.strides, dense, strict=True)
        )


class StoredBox(NamedTuple):
    """A box of a tensor, and where its bytes lie."""

    box: Box
    file: str
    where: Extent | Callable[[], Extent]  # a function, if finding out means reading

    @staticmethod
    def at(box: Box, extent: Extent) -> StoredBox:
        return StoredBox(box, extent.file, extent)

    @property
    def extent(self) -> Extent:
        return self.where if isinstance(self.where, Extent) else self.where()


class Boxes(ABC):
    """The stored boxes of a tensor, which cover it exactly once."""

    @abstractmethod
    def __iter__(self) -> Iterator[StoredBox]: ...

    @abstractmethod
    def touching(self, region: Box) -> Iterator[StoredBox]:
        """Those that share elements with `region`."""

    def count(self) -> int:
        return sum(1 for _ in self)

    def only(self) -> StoredBox | None:
        """The one box, if it is plain to see that there is no other."""
        return None


class ListedBoxes(Boxes):
    """Stored boxes that are given as a list."""

    def __init__(self, boxes: Iterable[StoredBox]) -> None:
        self._boxes = list(boxes)

    def __iter__(self) -> Iterator[StoredBox]:
        return iter(self._boxes)

    def touching(self, region: Box) -> Iterator[StoredBox]:
        return (stored for stored in self._boxes if stored.box.intersect(region))

    def only(self) -> StoredBox | None:
        return self._boxes[0] if len(self._boxes) == 1 else None


class OneBox(Boxes):
    """A tensor that is stored in one piece, as most files have them."""

    def __init__(self, shape: Shape, extent: Extent) -> None:
        self.shape, self.extent = shape, extent

    def only(self) -> StoredBox | None:
        return None if 0 in self.shape else StoredBox.at(Box.whole(self.shape), self.extent)

    def __iter__(self) -> Iterator[StoredBox]:
        return filter(None, [self.only()])

    def touching(self, region: Box) -> Iterator[StoredBox]:
        return (stored for stored in self if stored.box.intersect(region))


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint. Tied tensors have the same `owner`."""

    path: Path
    shape: Shape
    dtype: str  # PyTorch's name for it
    boxes: Boxes
    owner: str  # the key under which its bytes are stored: its own, unless it is tied

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class StoredFile(NamedTuple):
    """What is known of one of a checkpoint's files."""

    size: int
    modified: int | str | None = None  # a time or an ETag, where no checksum would show a change
    header: tuple[int, str] | None = None  # a length and a checksum


@dataclass
class Stored:
    """The table of contents of an opened checkpoint, whatever its format."""

    location: str  # the file or folder
    format: str
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    values: list[tuple[Path, Any]] = field(default_factory=list)  # as `values.encode` gives them
    files: dict[str, StoredFile] = field(default_factory=dict)
    checksum: str = ""  # of the manifest
    versions: dict[str, Any] = field(default_factory=dict)  # state dicts' metadata, by module
    blocked: dict[str, str] = field(default_factory=dict)  # entries that can't be read, and why
    # Those of them that are tensors, each with the key of the dict that it is in.
    blocked_tensors: dict[str, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)  # for a reader that takes the shapes on trust
    is_published: bool = False  # whether it is laid out for the hub, rather than as in memory
    opener: Callable[[str], Any] | None = None  # gives a `File`, if its files are not at paths
    transforms: Transforms = field(default_factory=dict)  # what a reader's rules compute from it
    # Adds the `PerRank` state of the ranks at these positions, or of all, where that is kept apart.
    add_own_states: Callable[[Iterable[int] | None], None] = lambda positions: None
    # Of a checkpoint with files for each rank: raises unless those of ranks i, i + n... fit in.
    # It returns the keys of the plain values in which they differ, for `leave_out_differing`.
    check_ranks: Callable[[int, int], list[str]] = lambda i, n: []
    weights_key: str | None = None  # the entry with the model, if it is another trainer's run
    home: str | None = None  # the folder with the model's configuration, if that is another

    @property
    def shapes(self) -> dict[str, Shape]:
        return {key: tensor.shape for key, tensor in self.tensors.items()}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for key, tensor in self.tensors.items() if tensor.owner == key)

    def entry(self, name: str) -> Stored:
        """What lies below one key, such as the model of a training checkpoint."""
        prefix, part = f"{name}.", replace(self, tensors={}, values=[], weights_key=None)

        def below(path: Path) -> Path:
            depth = next(d for d in range(1, len(path) + 1) if len(key_of(path[:d])) > len(name))
            rest = key_of(path[:depth])[len(prefix) :]
            return path[depth - 1 :] if rest == str(path[depth - 1]) else (rest, *path[depth:])

        owners: dict[str, str] = {}
        for key, tensor in self.tensors.items():
            if key.startswith(prefix):
                owner = owners.setdefault(tensor.owner, short := key.removeprefix(prefix))
                part.tensors[short] = tensor._replace(path=below(tensor.path), owner=owner)
        part.values = [
            (below(p), value) for p, value in self.values if key_of(p).startswith(prefix)
        ]
        part.versions, part.blocked = (
            {k[len(prefix) :]: v for k, v in table.items() if f"{k}.".startswith(prefix)}
            for table in (self.versions, self.blocked)
        )
        part.blocked_tensors = {
            key.removeprefix(prefix): f"{home}.".removeprefix(prefix).removesuffix(".")
            for key, home in self.blocked_tensors.items()
            if key.startswith(prefix)
        }
        if not part.tensors:
            for key, reason in self.blocked.items():
                if is_within(name, [key]) or is_within(key, [name]):
                    raise UnreadableError(f"{key!r} cannot be read: {reason}")
            known = list(dict.fromkeys(key.partition(".")[0] for key in self.tensors))[:20]
            raise InvalidKeyError(
                f"{self.location} has no tensors under {name!r}, only under {known}"
            )
        return part

    def leave_out_differing(self, keys: Collection[str]) -> None:
        """Takes out plain values of which the ranks' files have several versions."""
        if keys:
            self.values = [(path, value) for path, value in self.values if key_of(path) not in keys]
            self.blocked |= dict.fromkeys(sorted(keys), "it differs between the ranks' files")

    def add(self, key: str, tensor: StoredTensor, file: str) -> None:
        """Adds a tensor that `file` describes, if its boxes cover it exactly once."""
        if problem := "appears twice" if key in self.tensors else _flaw(tensor):
            raise CheckpointError(f"{file} is damaged: the tensor {key!r} {problem}")
        self.tensors[key] = tensor


def key_of(path: Path) -> str:
    return str(path[0]) if len(path) == 1 else ".".join(map(str, path))


def is_within(key: str, prefixes: Container[str]) -> bool:
    """Whether `key` is one of `prefixes`, or lies below one. Everything lies below ""."""
    while key not in prefixes and key:
        key = key.rpartition(".")[0]
    return key in prefixes


def not_ignored(keys: Iterable[str], rules: Sequence[Rule]) -> list[str]:
    """The keys that no `Ignore` rule takes away."""
    ignores = [rule for rule in rules if isinstance(rule, Ignore)]
    return list(resolve(ignores, dict.fromkeys(keys, ())).views)


def is_shape(sizes: Sequence[Any]) -> bool:
    """Whether sizes from a file are within the limits, and so safe to calculate with."""
    if len(sizes) > MAX_DIMS:
        return False
    product = 1
    for size in sizes:
        if type(size) is not int or not 0 <= size <= MAX_ELEMENTS:
            return False
        product *= size or 1
    return product <= MAX_ELEMENTS


def _flaw(tensor: StoredTensor) -> str | None:
    if not is_shape(tensor.shape):
        return f"is beyond the limits of {MAX_DIMS} dims and 2**56 elements"
    if not isinstance(tensor.boxes, ListedBoxes):
        return None
    whole, boxes = Box.whole(tensor.shape), [stored.box for stored in tensor.boxes]
    if boxes == ([] if 0 in tensor.shape else [whole]):
        return None
    for box in boxes:
        fits = len(box.offsets) == len(box.sizes) == len(tensor.shape)
        fits = fits and is_shape(box.sizes) and all(is_shape([at]) for at in box.offsets)
        if not fits or not box.numel or any(map(operator.gt, box.ends, tensor.shape)):
            return f"of shape {tensor.shape} has a box of {box.sizes} at {box.offsets}"
    tiling = Tiling(boxes, len(tensor.shape))
    if pair := tiling.overlap():
        return f"has boxes {boxes[pair[0]]} and {boxes[pair[1]]} that overlap"
    if sum(box.numel for box in boxes) < whole.numel:
        return f"lacks the box {tiling.gap(whole) if boxes else whole}"
    return None
