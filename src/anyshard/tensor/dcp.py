"""What `torch.distributed.checkpoint` asks of a tensor: its boxes, and the memory of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from anyshard import patches
from anyshard.comm.world import current_job
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.geometry.box import Box
from anyshard.tensor.base import ShardedBase
from anyshard.tensor.local import as_local, check_readable


def _boxes(x: ShardedBase, what: str) -> list[Box]:
    """This rank's boxes. A tensor with no elements has one, or its key would not be saved."""
    if x._sharding.is_partial:
        raise UnsupportedError(
            f"{what}, {x}, holds terms that are still to be reduced, and PyTorch's checkpoints "
            "would take them for values. redistribute() it first, or use anyshard.save and load"
        )
    check_readable(as_local(x, what), what)
    return [piece.box for piece in x._shards.holding.pieces] if x.numel() else [Box.whole(x.shape)]


def chunks(x: ShardedBase, what: str = "the tensor") -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [
        ChunkStorageMetadata(torch.Size(b.offsets), torch.Size(b.sizes)) for b in _boxes(x, what)
    ]


def write_items(x: ShardedBase, key: str) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    own_chunks = chunks(x, repr(key))
    if len(own_chunks) > 1:
        patches.SAFETENSORS_WRITER.try_install(_with_one_box_each)
    properties = TensorProperties.create_from_tensor(x._shards.parts[0])
    return [
        WriteItem(
            index=MetadataIndex(key, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, x.shape),
        )
        for chunk in own_chunks
    ]


def box_at(x: ShardedBase, index: Any) -> torch.Tensor:
    """A view of the box that starts at the index's offset."""
    if not x.numel():
        return x._shards.parts[0].new_empty(x.shape)
    for box, part, shift in x._shards.holding.pieces:
        if box.offsets == index.offset:
            return x._shards.view((part, box.shifted(shift).offsets), box.sizes)
    raise InvalidValueError(
        f"rank {current_job().rank} holds no box of {index.fqn!r} at {index.offset}: it is {x}"
    )


def _with_one_box_each(write_data: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses several boxes of one key on a rank, as PyTorch's safetensors writer keeps one."""

    def wrapper(self: Any, plan: Any, *args: Any, **kwargs: Any) -> Any:
        for key, count in Counter(item.index.fqn for item in plan.items).most_common(1):
            if count > 1:
                raise UnsupportedError(
                    "HuggingFaceStorageWriter stores one box of a tensor for each rank, but this "
                    f"rank holds {count} of {key!r}. Use anyshard.export"
                )
        return write_data(self, plan, *args, **kwargs)

    return wrapper
