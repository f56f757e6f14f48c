"""`ShardedTensor`: a tensor with the global shape, of which this rank holds some boxes.

The methods are the public face of the modules beside this one, which import it in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from anyshard.comm import private, world
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.geometry.box import Shape
from anyshard.geometry.foreign import as_mesh
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import Holding, partition
from anyshard.geometry.placements import Placement, Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES


class ShardedTensor(torch.Tensor):
    """Made by `distribute_tensor`, `from_local`, `from_local_shards`, `from_dtensor` and `reshard`.

    A collective method is called by the ranks of the shardings involved. Any other rank may call
    it too: it holds nothing, gets nothing, and waits for nobody.
    """

    _sharding: Sharding
    _shards: Shards
    _operators: ClassVar[dict[Any, Callable[..., Any]]] = {}

    __torch_function__ = private.disabled_torch_function

    def __new__(cls, shape: Sequence[int], sharding: Sharding, shards: Shards) -> ShardedTensor:
        first = shards.parts[0]
        self = private.wrapper_tensor(cls, shape, first.dtype, first.device)
        self._sharding, self._shards = sharding, shards
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (handler := cls._operators.get(func)) is None:
            raise UnsupportedError(
                f"{func} is not supported on a ShardedTensor. Use to_dtensor() for PyTorch's "
                "distributed operators, full_tensor() for the whole, or to_local() for this part"
            )
        return handler(func, args, kwargs or {})

    @staticmethod
    def from_local(
        local: torch.Tensor,
        device_mesh: Any,
        placements: Sequence[Any] | None = None,
        shape: Sequence[int] | None = None,
    ) -> ShardedTensor:
        """Wraps each rank's part, with no copy. Differentiable.

        A `Sharding` may stand for the mesh and placements. With no `shape`, the call is collective
        and learns each rank's size, whatever it is. With one, it waits for nobody.
        """
        from anyshard.tensor.construct import from_local

        return from_local(local, device_mesh, placements, shape)

    @staticmethod
    def from_local_shards(
        shards: Sequence[tuple[Sequence[int], torch.Tensor]],
        shape: Sequence[int],
        *,
        group: Any = None,
    ) -> ShardedTensor:
        """Wraps each rank's `(offsets, tensor)` boxes, with no copy. Collective over `group`."""
        from anyshard.tensor.construct import from_local_shards

        return from_local_shards(shards, shape, group)

    @staticmethod
    def from_dtensor(dtensor: Any) -> ShardedTensor:
        """Wraps a DTensor's local tensor, with no copy. Differentiable, and not collective."""
        from anyshard.tensor.gradients import from_dtensor

        return from_dtensor(dtensor)

    def to_dtensor(self) -> Any:
        """A DTensor on the same memory. Differentiable.

        Not collective, unless the mesh is a plain `Mesh`, whose groups must be made first.
        """
        from anyshard.tensor.gradients import to_dtensor

        return to_dtensor(self)

    @property
    def sharding(self) -> Sharding:
        return self._sharding

    @property
    def device_mesh(self) -> Mesh:
        mesh = self._sharding.mesh
        return getattr(mesh, "original", mesh)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._sharding.placements

    def to_local(self) -> torch.Tensor:
        """This rank's part, with no copy. Differentiable, and not collective.

        That is its box; a 1-D range for `Flat`; its sections joined along the dim; or an empty
        tensor. With several explicit boxes, use `local_shards`.
        """
        from anyshard.tensor.gradients import local_parts

        if (count := len(self._shards.parts)) > 1:
            raise UnsupportedError(
                f"this rank holds {count} boxes of the tensor; use local_shards()"
            )
        return local_parts(self)[0]

    def local_shards(self) -> list[tuple[Shape, torch.Tensor]]:
        """The offsets and a view of each non-empty box that this rank holds. Not collective."""
        from anyshard.tensor.gradients import local_parts

        shards = self._shards._replace(parts=local_parts(self))
        return [(box.offsets, view) for box, view in shards.boxes()]

    def redistribute(
        self,
        device_mesh: Any = None,
        placements: Sequence[Any] | None = None,
        *,
        async_op: bool = False,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> Any:
        """As `reshard`, with DTensor's arguments. The mesh defaults to this tensor's."""
        from anyshard.tensor.reshard import redistribute

        mesh = self._sharding.mesh if device_mesh is None else device_mesh
        return redistribute(self, mesh, placements, async_op, max_buffer_bytes)

    def full_tensor(self) -> torch.Tensor:
        """The whole tensor, as a new plain one on each rank of the mesh. Collective.

        It is differentiable, given that all ranks compute the same gradient for it.
        """
        from anyshard.tensor.reshard import full_tensor

        return full_tensor(self)

    def gather(  # type: ignore[override]
        self, dst: int = 0, out: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """The whole tensor on the job's rank `dst`, in `out` if given, else None. Collective."""
        from anyshard.tensor.reshard import gather

        return gather(self, dst, out)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device}, "
            f"sharding={self._sharding})"
        )


def as_sharding(mesh: Any, placements: Sequence[Any] | None) -> Sharding:
    """From DTensor's pair of arguments, where no placements mean replicas, or from a `Sharding`."""
    if isinstance(mesh, Sharding):
        if placements is not None:
            raise InvalidValueError(f"a Sharding has its placements, so drop {placements!r}")
        return mesh
    mesh = as_mesh(mesh)
    return Sharding(mesh, [Replicate()] * mesh.ndim if placements is None else placements)


def fit(sharding: Sharding, shape: Shape) -> tuple[Sharding, Holding]:
    """`sharding` with no negative dims, and what this rank holds of a tensor of `shape`."""
    found = partition(sharding, shape)
    if found.placements != sharding.placements:
        sharding = sharding.with_placements(found.placements)
    return sharding, found.holding(world.world().rank)
