"""`ShardedTensor`: a tensor with the global shape, of which this rank holds some boxes.

The methods are the public face of the modules beside this one, which import it in turn.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar

import torch

from anyshard.comm import world
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.geometry.box import Shape
from anyshard.geometry.from_torch import as_mesh
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import RankBoxes, partition
from anyshard.geometry.placements import Placement, Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES
from anyshard.runtime import torch_private

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_handlers: dict[int, Handler] = {}  # by the operator's id, since its own hash is slow


class ShardedTensor(torch.Tensor):
    """Made by `distribute_tensor`, `from_local`, `from_local_shards`, `from_dtensor` and `reshard`.

    A collective method is called by the ranks of the shardings involved. Any other rank may call
    it too: it holds nothing, gets nothing, and waits for nobody.
    """

    _sharding: Sharding
    _shards: Shards
    _has_gradient_hook = False
    _has_lazy_parts: ClassVar[bool] = (
        False  # has any had a part such as `z.conj()`? Those cost more
    )

    __torch_function__ = torch_private.disabled_torch_function

    def __new__(cls, shape: Sequence[int], sharding: Sharding, shards: Shards) -> ShardedTensor:
        first = shards.parts[0]
        self: ShardedTensor = torch_private.make_wrapper(
            cls, shape, dtype=first.dtype, device=first.device
        )
        self._sharding, self._shards = sharding, shards
        return self

    @cached_property
    def _layout(self) -> tuple[str, Shape] | None:
        """Equal for tensors whose only parts match element by element. None for other tensors."""
        if len(self._shards.parts) > 1 or self._sharding.is_partial or not self.ndim:
            return None
        return self._sharding.digest, tuple(self.shape)

    def _with_part(self, part: torch.Tensor) -> ShardedTensor:
        """A new tensor with this one's `_layout`. Most operators end here, so it must be quick."""
        layout: Any = self._layout
        new: ShardedTensor = torch_private.make_wrapper(
            ShardedTensor, layout[1], None, None, None, part.dtype, torch.strided, part.device
        )
        new._sharding, new._layout = self._sharding, layout
        new._shards = tuple.__new__(Shards, ([part], self._shards[1]))
        return new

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
        if cls._has_lazy_parts:
            with torch_private.lazy_bits():
                return handler(func, args, kwargs or {})
        return handler(func, args, kwargs or {})

    # With these two, `Module.to` and its kin swap a parameter's contents, and so keep its ties.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = list(map(_part_attribute, range(len(self._shards.parts))))
        return names, (self._sharding, self._shards.holding)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, torch.Tensor], context: Any, shape: Sequence[int], strides: Any
    ) -> ShardedTensor:
        return ShardedTensor(shape, context[0], Shards(list(parts.values()), context[1]))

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
        self._sharding, self._shards, self._layout = value._sharding, value._shards, value._layout

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        if not self.is_leaf:
            raise UnsupportedError(f"only a leaf can be deep-copied; detach() {self} first")
        shards = self._shards._replace(parts=[part.clone() for part in self._shards.parts])
        twin = memo[id(self)] = ShardedTensor(self.shape, self._sharding, shards)
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        twin.requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Saves this rank's parts, and which rank that is."""
        sharded = tuple(self.shape), self._sharding.to_data(), world.current_job().rank
        return _rebuild, (
            *sharded,
            list(self._shards.parts),
            self.requires_grad,
            self._attributes(),
        )

    def _attributes(self) -> dict[str, Any]:
        """What others have set on this object, such as the mark of a parameter."""
        ours = ("_sharding", "_shards", "_layout", "_has_gradient_hook")
        return {name: value for name, value in vars(self).items() if name not in ours}

    def _whole(self, what: str) -> torch.Tensor:
        from anyshard.tensor.operators.align import whole_value

        return whole_value(self, what)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, ShardedTensor) and index.dtype == torch.bool and not index.ndim:
            self[None][index[None]] = value  # or PyTorch would ask each rank for the mask's value
        else:
            super().__setitem__(index, value)

    def tolist(self) -> Any:
        return self._whole("tolist()").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._whole("numpy()").numpy(force=force)

    def __format__(self, spec: str) -> str:
        return (
            format(self.item(), spec) if spec and not self.ndim else object.__format__(self, spec)
        )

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
        from anyshard.tensor.construct import from_local

        return from_local(local_tensor, device_mesh, placements, shape, run_check)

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

    def to_local(self, *, grad_placements: Sequence[Any] | None = None) -> torch.Tensor:
        """This rank's part, with no copy. Differentiable, and not collective.

        That is its box; a 1-D range for `Flat`; its sections joined along the dim; or an empty
        tensor. With several explicit boxes, use `local_shards`. `grad_placements` says what the
        part's gradient is, if not placed alike: `Partial()` where replicas compute different ones.
        """
        from anyshard.tensor.gradients import local_parts

        if (count := len(self._shards.parts)) > 1:
            raise UnsupportedError(
                f"this rank holds {count} boxes of the tensor; use local_shards()"
            )
        return local_parts(self, grad_placements)[0]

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
        forward_dtype: torch.dtype | None = None,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> Any:
        """As `reshard`, with DTensor's arguments. The mesh defaults to this tensor's."""
        from anyshard.tensor.reshard import redistribute

        mesh = self._sharding.mesh if device_mesh is None else device_mesh
        cast: Any = self if forward_dtype is None else self.to(forward_dtype)
        return redistribute(cast, mesh, placements, async_op, max_buffer_bytes)

    def full_tensor(self, *, grad_placements: Sequence[Any] | None = None) -> torch.Tensor:
        """The whole tensor, as a new plain one on each rank of the mesh. Collective.

        It is differentiable. If ranks compute different gradients, say so with `grad_placements`.
        """
        from anyshard.tensor.reshard import full_tensor

        return full_tensor(self, grad_placements)

    def gather(  # type: ignore[override]
        self, dst: int = 0, out: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """The whole tensor on the job's rank `dst`, in `out` if given, else None. Collective."""
        from anyshard.tensor.reshard import gather

        return gather(self, dst, out)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        part, value = self._shards.parts[0], ""
        if not (part.ndim or part.is_meta or self._sharding.is_partial):
            value = f"{part.item()}, "
        return (
            f"ShardedTensor({value}shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device={self.device}, sharding={self._sharding})"
        )


@cache
def _part_attribute(index: int) -> str:
    """The name of an attribute that gives a tensor's part. `__getattr__` would slow all others."""
    name = f"_local_part_{index}"
    setattr(ShardedTensor, name, property(lambda x: x._shards.parts[index]))
    return name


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
    own = world.current_job().rank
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
    return x


torch.serialization.add_safe_globals([_rebuild])


def as_sharding(mesh: Any, placements: Sequence[Any] | None) -> Sharding:
    """From DTensor's pair of arguments, where no placements mean replicas, or from a `Sharding`."""
    if isinstance(mesh, Sharding):
        if placements is not None:
            raise InvalidValueError(f"a Sharding has its placements, so drop {placements!r}")
        return mesh
    mesh = as_mesh(mesh)
    return Sharding(mesh, [Replicate()] * mesh.ndim if placements is None else placements)


def fit(sharding: Sharding, shape: Shape) -> tuple[Sharding, RankBoxes]:
    """`sharding` with no negative dims, and what this rank holds of a tensor of `shape`."""
    found = partition(sharding, shape)
    if found.placements != sharding.placements:
        sharding = sharding.with_placements(found.placements)
    return sharding, found.holding(world.current_job().rank)
