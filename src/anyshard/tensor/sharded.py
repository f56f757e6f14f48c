"""`ShardedTensor`: a tensor with the global shape, of which this rank holds some boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anyshard.comm.world import current_job
from anyshard.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from anyshard.geometry.box import Shape
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import partition
from anyshard.geometry.placements import Placement
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES
from anyshard.tensor import autograd, construct, dcp, outside_use
from anyshard.tensor.base import ShardedBase, adapters, fit, is_whole
from anyshard.tensor.dtensor import is_dtensor
from anyshard.tensor.reshard import move_to_rank, move_to_sharding


class ShardedTensor(ShardedBase):
    """Made by `distribute_tensor`, `from_local`, `from_local_shards`, `from_dtensor` and `reshard`.

    A collective method is called by the ranks of the shardings involved. Any other rank may call
    it too: it holds nothing, gets nothing, and waits for nobody.
    """

    @staticmethod
    def from_local(
        local_tensor: torch.Tensor,
        device_mesh: Any,
        placements: Sequence[Any] | None = None,
        shape: Sequence[int] | None = None,
        *,
        run_check: bool = False,
        stride: Sequence[int] | None = None,
    ) -> ShardedTensor:
        """Wraps each rank's part, with no copy. Differentiable.

        A `Sharding` may stand for the mesh and placements. With no `shape`, the call is collective
        and learns each rank's size, whatever it is. With one, it waits for nobody, unless
        `run_check` asks that the ranks compare their arguments. DTensor's `stride` is not needed.
        """
        found = construct.from_local(local_tensor, device_mesh, placements, shape, run_check)
        return autograd.wrap(ShardedTensor, *found)

    @staticmethod
    def from_local_shards(
        shards: Sequence[tuple[Sequence[int], torch.Tensor]],
        shape: Sequence[int],
        *,
        group: Any = None,
    ) -> ShardedTensor:
        """Wraps each rank's `(offsets, tensor)` boxes, with no copy. Collective over `group`."""
        return autograd.wrap(ShardedTensor, *construct.from_local_shards(shards, shape, group))

    @staticmethod
    def from_dtensor(dtensor: Any) -> ShardedTensor:
        """Wraps a DTensor's local tensor, with no copy. Differentiable, and not collective."""
        return autograd.from_dtensor(ShardedTensor, dtensor)

    def to_dtensor(self) -> Any:
        """A DTensor on the same memory. Differentiable.

        Not collective, unless the mesh is a plain `Mesh`, whose groups must be made first.
        """
        return autograd.to_dtensor(self)

    @property
    def sharding(self) -> Sharding:
        return self._sharding

    @property
    def device_mesh(self) -> Mesh:
        adapters.on_layout_read()  # the program may pass it to PyTorch's functions
        mesh = self._sharding.mesh
        return getattr(mesh, "original", mesh)

    @property
    def placements(self) -> tuple[Placement, ...]:
        adapters.on_layout_read()
        return self._sharding.ordered_placements

    def to_local(self, *, grad_placements: Sequence[Any] | None = None) -> torch.Tensor:
        """This rank's part, with no copy. Differentiable, and not collective.

        That is its box; a 1-D range for `Flat`; its sections joined along the dim; or an empty
        tensor. With several explicit boxes, use `local_shards`. `grad_placements` says what the
        part's gradient is, if not placed alike: `Partial()` where replicas compute different ones.
        """
        if (count := len(self._shards.parts)) > 1:
            raise UnsupportedError(
                f"this rank holds {count} boxes of the tensor; use local_shards()"
            )
        part = autograd.local_parts(self, grad_placements)[0]
        if grad_placements is None and is_whole(self):
            outside_use.check_gradient_of_copy(part, self)
        return part

    def local_shards(self) -> list[tuple[Shape, torch.Tensor]]:
        """The offsets and a view of each non-empty box that this rank holds. Not collective."""
        shards = self._shards._replace(parts=autograd.local_parts(self))
        return [(box.offsets, view) for box, view in shards.boxes()]

    def redistribute(
        self,
        device_mesh: Any = None,
        placements: Sequence[Any] | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> Any:
        """As `reshard`, with DTensor's arguments. The mesh defaults to this tensor's."""
        mesh = self._sharding.mesh if device_mesh is None else device_mesh
        outside_use.compare_deferred(self)
        cast: Any = self if forward_dtype is None else self.to(forward_dtype)
        return autograd.redistribute(cast, mesh, placements, async_op, max_buffer_bytes)

    def full_tensor(self, *, grad_placements: Sequence[Any] | None = None) -> torch.Tensor:
        """The whole tensor, as a new plain one on each rank of the mesh. Collective.

        It is differentiable. If ranks compute different gradients, say so with `grad_placements`.
        """
        replicated, cap = self._sharding.replicated_on_its_mesh, DEFAULT_BUFFER_BYTES
        if not self.requires_grad:
            outside_use.compare_deferred(self)
            moved: Any = move_to_sharding(self, replicated, None, False, cap)
            part: torch.Tensor = moved.shards.parts[0]
            return part
        whole: ShardedTensor = self.redistribute(replicated)
        return whole.to_local(grad_placements=grad_placements)

    def gather(  # type: ignore[override]
        self, dst: int = 0, out: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """The whole tensor on the job's rank `dst`, in `out` if given, else None. Collective."""
        outside_use.compare_deferred(self)
        return move_to_rank(self, dst, out)

    # The protocol of `torch.distributed.checkpoint`.

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        return dcp.write_items(self, fqn)

    def __create_chunk_list__(self) -> list[Any]:
        return dcp.chunks(self)

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return dcp.box_at(self, index)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Saves this rank's parts, and which rank that is."""
        where = tuple(self.shape), self._sharding.to_data(), current_job().rank
        return _rebuild, (*where, list(self._shards.parts), self.requires_grad, self._attributes())


def distribute_tensor(
    tensor: torch.Tensor,
    device_mesh: Any,
    placements: Sequence[Any] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> ShardedTensor:
    """Shards a whole tensor into a new leaf tensor. A `Sharding` may stand for mesh and placements.

    The values come from the mesh's rank at position `src_data_rank`, and the call is collective
    among the mesh's ranks. The others' tensors give only the shape and dtype, and may be on the
    meta device. With `src_data_rank=None`, each rank slices its own tensor and waits for nobody.
    """
    result = ShardedTensor(*construct.distribute(tensor, device_mesh, placements, src_data_rank))
    result.requires_grad_(tensor.requires_grad)
    return result


def reshard(
    tensor: torch.Tensor,
    sharding: Sharding,
    *,
    async_op: bool = False,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
) -> Any:
    """A new `ShardedTensor` with the values of a ShardedTensor or DTensor. Differentiable.

    Collective among the ranks of the two shardings, whose meshes may be the same, overlapping or
    disjoint. With `async_op=True` it returns a handle, whose `wait()` gives the tensor.
    """
    if not isinstance(sharding, Sharding):
        raise InvalidTypeError(f"expected Sharding(mesh, placements), not {sharding!r}")
    if is_dtensor(tensor):
        tensor = ShardedTensor.from_dtensor(tensor)
    if not isinstance(tensor, ShardedTensor):
        raise InvalidTypeError(
            f"reshard takes a ShardedTensor or a DTensor, not {type(tensor).__name__}; "
            "shard a plain tensor with distribute_tensor"
        )
    outside_use.compare_deferred(tensor)
    return autograd.redistribute(tensor, sharding, None, async_op, max_buffer_bytes)


def _rebuild(
    shape: Shape,
    data: list[Any],
    rank: int,
    parts: list[torch.Tensor],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> ShardedTensor:
    """What `torch.load` calls. Saved files name it, so it must keep its name and arguments."""
    sharding, holding = fit(Sharding.from_data(data), shape)
    own = current_job().rank
    if own != rank and (sharding.is_partial or holding != partition(sharding, shape).holding(rank)):
        raise InvalidValueError(
            f"rank {own} cannot load what rank {rank} saved of a tensor with {sharding}. Give each "
            "rank its own file, or use anyshard.save and anyshard.load"
        )
    kinds = {(type(part), part.dtype, part.device) for part in parts}
    if tuple(part.shape for part in parts) != holding.shapes or len(kinds) > 1:
        raise InvalidValueError(f"the saved parts do not fit a tensor of {shape} with {sharding}")
    dense = [part.detach().resolve_conj().resolve_neg() for part in parts]
    x = ShardedTensor(shape, sharding, Shards(dense, holding))
    vars(x).update({**attributes, **vars(x)})
    x.requires_grad_(requires_grad)
    if isinstance(x, torch.nn.Parameter):
        adapters.on_becoming_a_parameter()
    return x
