"""`ShardedTensor`: a tensor with the global shape, of which this rank holds some boxes.

The methods are the public face of the modules beside this one, which import it in turn.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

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

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_handlers: dict[int, Handler] = {}  # by the operator's id, since its own hash is slow
_PART = "_local_part_"


class ShardedTensor(torch.Tensor):
    """Made by `distribute_tensor`, `from_local`, `from_local_shards`, `from_dtensor` and `reshard`.

    A collective method is called by the ranks of the shardings involved. Any other rank may call
    it too: it holds nothing, gets nothing, and waits for nobody.
    """

    _sharding: Sharding
    _shards: Shards

    __torch_function__ = private.disabled_torch_function

    def __new__(cls, shape: Sequence[int], sharding: Sharding, shards: Shards) -> ShardedTensor:
        first = shards.parts[0]
        self = private.wrapper_tensor(cls, shape, first.dtype, first.device)
        self._sharding, self._shards = sharding, shards
        return self

    def _view(self, shape: Sequence[int], sharding: Sharding, shards: Shards) -> ShardedTensor:
        """The result of a view operator, which is an inference tensor only if this one is."""
        if torch.is_inference_mode_enabled() == self.is_inference():
            return ShardedTensor(shape, sharding, shards)
        with torch.inference_mode(self.is_inference()):
            return ShardedTensor(shape, sharding, shards)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (handler := _handlers.get(id(func))) is None:
            from anyshard.tensor.operators import handler_of

            handler = _handlers[id(func)] = handler_of(func)
        return handler(func, args, kwargs or {})

    # With these two, `Module.to` and its kin swap a parameter's contents, and so keep its ties.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [f"{_PART}{index}" for index in range(len(self._shards.parts))]
        return names, (self._sharding, self._shards.holding)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, torch.Tensor], context: Any, shape: Sequence[int], strides: Any
    ) -> ShardedTensor:
        return ShardedTensor(shape, context[0], Shards(list(parts.values()), context[1]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_PART):
            return self._shards.parts[int(name.removeprefix(_PART))]
        raise AttributeError(f"'ShardedTensor' object has no attribute {name!r}")

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """A ShardedTensor's memory is adopted. Of a whole tensor, this rank's part is copied."""
        if not isinstance(value, ShardedTensor):
            if not isinstance(value, torch.Tensor) or value.shape != self.shape:
                raise InvalidValueError(
                    f"the data of {self} must be a ShardedTensor or a tensor of that shape: got "
                    f"{tuple(value.shape) if isinstance(value, torch.Tensor) else value!r}"
                )
            with torch.no_grad():
                value = torch.empty_like(self, dtype=value.dtype, device=value.device).copy_(value)
            assert isinstance(value, ShardedTensor)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._sharding, self._shards = value._sharding, value._shards

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        if not self.is_leaf:
            raise UnsupportedError(f"only a leaf can be deep-copied; detach() {self} first")
        shards = self._shards._replace(parts=[part.clone() for part in self._shards.parts])
        twin = memo[id(self)] = ShardedTensor(self.shape, self._sharding, shards)
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        twin.requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def _attributes(self) -> dict[str, Any]:
        """What others have set on this object, such as the mark of a parameter."""
        return {k: v for k, v in vars(self).items() if k not in ("_sharding", "_shards")}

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
