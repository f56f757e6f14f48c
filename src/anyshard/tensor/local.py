"""`LocalTensor`: one form for plain tensors, ShardedTensors and DTensors, as held here."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.geometry import strided
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.partition import Piece, RankBoxes
from anyshard.geometry.sharding import Sharding
from anyshard.move import aliases
from anyshard.move.shards import Shards
from anyshard.runtime import dtensor_private
from anyshard.tensor import dtensor, subclasses
from anyshard.tensor.base import ShardedBase, is_whole


class LocalTensor(NamedTuple):
    """A tensor's global shape, dtype and sharding (None if plain), and this rank's shards."""

    shape: Shape
    dtype: torch.dtype
    sharding: Sharding | None  # None for a plain tensor
    shards: Shards

    @property
    def device(self) -> torch.device:
        return self.shards.parts[0].device


def as_local(value: Any, what: str) -> LocalTensor:
    """What this rank holds of any kind of tensor, with no copy. `what` names it in errors."""
    if isinstance(value, ShardedBase):
        fields = value.shape, value.dtype, value._sharding, value._shards
        return tuple.__new__(LocalTensor, fields)  # a state dict may have 100,000 of these
    if dtensor.is_dtensor(value):
        local = _of_dtensor(value, what)
        if type(part := local.shards.parts[0]) is not torch.Tensor:
            part = _dense(part, what)
            local = local._replace(shards=Shards([part], local.shards.holding))
        check_dense(part, what)
        return local
    shards = Shards((_dense(value, what),), _whole(value.shape))
    return LocalTensor(value.shape, value.dtype, None, shards)


def _of_dtensor(tensor: torch.Tensor, what: str) -> LocalTensor:
    try:
        sharding, shards = dtensor.unwrap(tensor)
    except InvalidValueError as error:
        raise InvalidValueError(f"{what}: {error}") from None
    return tuple.__new__(LocalTensor, (tensor.shape, tensor.dtype, sharding, shards))


def _dense(value: Any, what: str) -> torch.Tensor:
    """A plain tensor with the values, on the same memory."""
    if type(value) is not torch.Tensor and (inner := subclasses.master_weight(value)) is not None:
        return inner
    check_dense(value, what)
    return value  # type: ignore[no-any-return]


def sharding_of(x: torch.Tensor) -> Sharding:
    """That of a ShardedTensor or a DTensor."""
    return x._sharding if isinstance(x, ShardedBase) else dtensor.sharding_of(x)


def layout_of(tensor: torch.Tensor, what: str) -> LocalTensor:
    """As `as_local`, but this rank's part may be of any class. See `subclasses.py`."""
    if isinstance(tensor, ShardedBase):
        return as_local(tensor, what)
    if dtensor.is_dtensor(tensor):
        return _of_dtensor(tensor, what)
    return LocalTensor(tensor.shape, tensor.dtype, None, Shards((tensor,), _whole(tensor.shape)))


@lru_cache(maxsize=4096)
def _whole(shape: Shape) -> RankBoxes:
    box = Box.whole(shape)
    return RankBoxes((box.sizes,), (Piece(box, 0, box.offsets),) if box.numel else ())


def laid_out_like(
    tensor: torch.Tensor, whole: torch.Tensor, device: torch.device | None = None
) -> torch.Tensor:
    """A new tensor with the sharding of `tensor`, and the values and dtype of `whole`."""
    result = torch.empty_like(tensor.detach(), dtype=whole.dtype, device=device)
    for box, view in as_local(result, "a parameter").shards.boxes():
        view.copy_(whole[box.slices])
    return result


def is_sharded(value: Any) -> bool:
    """Whether `value` is a ShardedTensor or a DTensor."""
    return isinstance(value, ShardedBase) or dtensor.is_dtensor(value)


def is_replicated(x: Any) -> bool:
    """Whether each rank of the mesh has all of `x`. A plain tensor counts as replicated."""
    if dtensor.is_dtensor(x):
        return all(placement.is_replicate() for placement in x.placements)
    return is_whole(x)


def local_part(x: torch.Tensor) -> torch.Tensor:
    """A ShardedTensor's first part on this rank, a DTensor's local tensor, or a plain `x`."""
    if isinstance(x, ShardedBase):
        return x._shards.parts[0]
    return dtensor_private.dtensor_local(x) if dtensor.is_dtensor(x) else x


def with_local_part(like: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """A tensor of the same kind and sharding as `like`, which has one part, on `part`."""
    if not isinstance(like, ShardedBase):
        return dtensor_private.dtensor_maker(like)(part)
    if like._alignment:
        return like._with_part(part)
    return type(like)(like.shape, like._sharding, like._shards._replace(parts=[part]))


def layout_key(x: Any) -> Hashable:
    """A value that changes if `x` is sharded anew. None for anything that is not sharded."""
    if isinstance(x, ShardedBase):
        return x._sharding.digest
    return dtensor_private.dtensor_layout(x) if dtensor.is_dtensor(x) else None


def traits_reader(shard: torch.Tensor) -> Callable[[Any], Any]:
    """What gives the dtype, device and layout of such a shard, with no call in Python."""
    return _read_traits if isinstance(shard, ShardedBase) else dtensor_private.read_traits


def local_part_reader(shard: torch.Tensor) -> Callable[[Any], torch.Tensor]:
    """`local_part` for such a shard, without the tests of its class."""
    return _first_part if isinstance(shard, ShardedBase) else dtensor_private.dtensor_local


_read_traits = operator.attrgetter("dtype", "device", "_sharding")


def _first_part(x: ShardedBase) -> torch.Tensor:
    return x._shards.parts[0]


def check_dense(value: Any, what: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise InvalidTypeError(f"{what} must be a tensor, not {type(value).__name__}")
    is_wrapper = subclasses.is_wrapper(value)
    if is_wrapper or value.layout != torch.strided or value.is_quantized or value.is_nested:
        raise InvalidTypeError(
            f"{what} must be a dense, ordinary tensor, not a {type(value).__name__} with layout "
            f"{value.layout} and dtype {value.dtype}; convert it first"
        )


def has_memory(part: torch.Tensor) -> bool:
    """Whether memory lies under every element. A view has an address even when none does."""
    count = part.numel()
    if count and not part.is_contiguous():
        count = strided.span(part.shape, part.stride())
    end = (part.storage_offset() + count) * part.itemsize
    return not part.is_meta and end <= part.untyped_storage().nbytes()


def check_readable(tensor: LocalTensor, what: str) -> None:
    if tensor.shards.holding.pieces:
        for part in tensor.shards.parts:
            if part.is_meta:
                raise InvalidValueError(
                    f"{what} is on the meta device and has no memory; allocate it with to_empty()"
                )
            if part.numel() and not has_memory(part):
                raise InvalidValueError(f"the memory of {what} has been freed")


def check_writable(tensor: LocalTensor, what: str) -> None:
    check_readable(tensor, what)
    if any(map(aliases.overlaps_itself, tensor.shards.parts)):
        raise InvalidValueError(
            f"{what} has elements that share memory, as after expand(); use contiguous()"
        )
