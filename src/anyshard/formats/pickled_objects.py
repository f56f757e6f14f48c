"""What is kept of the few classes that pickles may hold besides tensors: DTensors and arrays.

A pickle may refer to one large object many times. So what runs while it is read keeps references,
and walks through nothing; the rest waits until a reader asks, and has limits of its own.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshard.formats.pickle_machine import AllowedCallable, BlockedObject, DataObject
from anyshard.formats.stored import MAX_DIMS, is_shape
from anyshard.geometry.box import Shape
from anyshard.geometry.from_torch import StridedShard
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Replicate, Shard
from anyshard.geometry.sharding import Sharding, with_strided_shards

# PyTorch's private names. Tests read files that its oldest and newest releases wrote.
_DTENSOR_PARTS = {
    *("DTensorSpec", "DeviceMesh", "_MeshLayout", "_FlatLayout"),
    *("Shard", "_StridedShard", "Replicate"),
}
_NUMBERS = re.compile(r"[biufc]\d{1,2}")  # NumPy's codes for dtypes
_MOST_AXES = 32


@dataclass(frozen=True, eq=False)
class _Kept:
    """An object's attributes. The pickle's budget doesn't count them, since they may be cyclic."""

    state: Any


@dataclass(eq=False)
class PickledDTensor(BlockedObject):
    """One rank's part of a DTensor. By itself it can be read only if that is all of it."""

    local: Any  # a `PickledTensor`
    shape: Shape
    spec: Any

    def refusal(self, file: str) -> str:
        return (
            f"{file} has only one rank's part of this DTensor. Name a folder that has every rank's "
            "file, with the ranks' numbers in their names"
        )

    @property
    def is_summed(self) -> bool:
        """Whether its values are final, rather than terms of a sum."""
        return all(isinstance(each, DataObject) for each in self._placements())

    def _placements(self) -> Any:
        placements = _attributes(self.spec)["placements"]
        if len(placements) > _MOST_AXES:
            raise ValueError("a DTensor has too many placements")
        return placements

    @property
    def coordinate(self) -> tuple[int, ...] | None:
        """That of the rank which saved it. None if the rank was not in the mesh."""
        found = _attributes(_attributes(self.spec)["mesh"])["_coordinate_on_dim"]
        return None if found is None else tuple(map(int, found[:_MOST_AXES]))

    def sharding(self, most_ranks: int, meshes: dict[int, Mesh]) -> Sharding:
        """Over the ranks that saved it. `meshes` keeps those of one archive's DTensors."""
        saved = _attributes(self.spec)["mesh"]
        if id(saved) not in meshes:
            meshes[id(saved)] = _mesh(_attributes(saved), self.coordinate or (), most_ranks)
        placements = [_placement(each) for each in self._placements()]
        return with_strided_shards(meshes[id(saved)], placements, self.shape)


def _attributes(value: Any) -> Any:
    if not isinstance(value, DataObject) or not isinstance(value.state, _Kept):
        raise ValueError("a DTensor is described in an unknown way")
    return value.state.state


def _placement(saved: DataObject) -> Any:
    if saved.name == "Replicate":
        return Replicate()
    fields = _attributes(saved)
    if saved.name == "Shard":
        return Shard(fields["dim"])
    if type(fields["split_factor"]) is not int or not 0 < fields["split_factor"] <= 1 << 20:
        raise ValueError("a DTensor has a strange split factor")
    return StridedShard(fields["dim"], fields["split_factor"])


class MissingRanksError(ValueError):
    """A mesh has more ranks than there are files."""


def _mesh(fields: dict[str, Any], coordinate: Shape, most_ranks: int) -> Mesh:
    if "mesh" in fields:  # before PyTorch 2.10
        shape = fields["mesh"].shape
        _check_size(shape, most_ranks)
        return Mesh(
            np.array(fields["_flatten_mesh_list"][: math.prod(shape)]).reshape(shape).tolist()
        )
    layout = _attributes(fields["_layout"])
    if "axes" in layout:
        modes = [
            (each["shape"], each["stride"])
            for each in map(_attributes, layout["axes"][:_MOST_AXES])
        ]
    else:
        modes = list(zip(layout["shape"][:_MOST_AXES], layout["stride"], strict=True))
    modes = [(_as_tuple(sizes), _as_tuple(strides)) for sizes, strides in modes]
    _check_size([size for sizes, _ in modes for size in sizes], most_ranks)
    # Each rank's place in the root mesh, counted from that of the mesh's first.
    places = np.zeros((), dtype=np.int64)
    for sizes, strides in modes:
        for size, stride in zip(sizes, strides, strict=True):
            places = np.add.outer(places, np.arange(size) * stride)
    places = places.reshape([math.prod(sizes) for sizes, _ in modes])
    ranks = fields["_flatten_rank_map"]
    if len(ranks) > most_ranks:
        raise MissingRanksError(len(ranks))
    places += ranks.index(fields.get("_rank", ranks[0])) - places[coordinate]
    return Mesh(np.array(ranks)[places].tolist())


def _as_tuple(value: Any) -> Shape:
    return (value,) if isinstance(value, int) else tuple(value[:_MOST_AXES])


def _check_size(sizes: Any, most_ranks: int) -> None:
    if not is_shape(sizes) or 0 in sizes:
        raise ValueError("a DTensor's mesh has a strange shape")
    if math.prod(sizes) > most_ranks:
        raise MissingRanksError(math.prod(sizes))


def meaning(module: str, name: str, takes_namespaces: bool) -> AllowedCallable | None:
    """What a name in a pickle stands for, if it is one of these classes."""
    full = f"{module}.{name}"
    if module.startswith("torch.distributed.") and name in _DTENSOR_PARTS:
        return AllowedCallable(full, lambda *_: DataObject(name, None, _Kept))
    if full == "argparse.Namespace" and takes_namespaces:
        return AllowedCallable(full, lambda: DataObject(name, {}))
    if full == "deepspeed.runtime.zero.config.ZeroStageEnum":
        return AllowedCallable(full, _stage)
    if maker := _OF_NUMPY.get(re.sub(r"^numpy\._?core\.multiarray\.", "numpy.", full)):
        return AllowedCallable(full, maker)
    return None


def _stage(number: Any) -> int:
    if type(number) is not int:
        raise ValueError("a stage is no number")
    return number


def _dtype(code: Any, *_: Any) -> DataObject:
    def with_byte_order(state: Any) -> tuple[Any, Any]:
        return code, state[1]

    return DataObject("dtype", (code, "|"), with_byte_order)


def _scalar(dtype: Any, data: Any) -> DataObject:
    return DataObject("scalar", (1, (), dtype, False, data))


def _array(*_: Any) -> DataObject:
    return DataObject("ndarray", None)


_OF_NUMPY: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _dtype,
    "numpy._reconstruct": _array,
    "numpy.scalar": _scalar,
}


def as_value(found: DataObject) -> Any:
    """The array or the dict that an object of a pickle stands for. Any other is blocked."""
    if found.name == "Namespace" and isinstance(found.state, dict):
        return found.state
    if found.name not in ("ndarray", "scalar"):
        return BlockedObject(found.name)
    _, shape, dtype, is_fortran, data = found.state
    code, order = dtype.state
    if not (isinstance(code, str) and _NUMBERS.fullmatch(code) and order in ("<", ">", "|")):
        return BlockedObject("a NumPy array that is not of numbers")
    if len(shape) > MAX_DIMS or not is_shape(shape):
        raise ValueError("an array has a strange shape")
    if isinstance(data, str):  # Python 2's bytes, which the pickle's reader took for UTF-8
        data = data.encode(errors="surrogateescape")
    array = np.frombuffer(data, order + code).reshape(shape, order="F" if is_fortran else "C")
    return array if found.name == "ndarray" else array[()]
