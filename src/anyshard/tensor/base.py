"""`ShardedBase`: the half of `ShardedTensor` that makes it a PyTorch tensor.

It holds the data, and answers PyTorch's protocols. The modules that implement moves and gradients
work on it, and `ShardedTensor` adds the methods that call them. Every instance is a ShardedTensor.

An operator runs through a *handler*, which is called below autograd with the operator and its
arguments. The modules in `operators` register theirs with `handles` and `handles_family`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import torch

from anyshard.comm.threads import device_backward
from anyshard.comm.world import current_job
from anyshard.errors import AnyshardError, InvalidValueError, UnsupportedError
from anyshard.geometry.box import Shape
from anyshard.geometry.from_torch import as_mesh
from anyshard.geometry.partition import RankBoxes, partition
from anyshard.geometry.placements import Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.runtime import (
    compile_private,
    operator_private,
    tensor_private,
)

T = TypeVar("T")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Any, Args, Kwargs], Any]
Family = Callable[[Any, str], Handler | None]
Explainer = Callable[[Exception, Sequence[torch.Tensor]], None]

# The attributes with which `outside_use` marks a tensor.
OWNER = "_anyshard_owner"  # describes the parameter that it is, or was computed from
PER_RANK = "_anyshard_is_per_rank"  # is set if its replicas may differ

UNCOMPARED = "_anyshard_uncompared"  # a checksum of plain operands that ranks have yet to compare

QUANT_STATE = "_anyshard_quant_state"  # under which a shard of bitsandbytes has its `quant_state`

_MARKS = (OWNER, PER_RANK, UNCOMPARED)
OWN_ATTRIBUTES = ("_sharding", "_shards", "_alignment", "_has_gradient_hook", *_MARKS)

_by_name: dict[str, Handler] = {}
_families: list[Family] = []
_wrappers: list[Callable[[Any, Handler], Handler]] = []
_explainers: list[Explainer] = []
_handlers: dict[int, Handler] = {}  # by the operator's id, since its own hash is slow


class Adapters:
    """What to call when something happens to a ShardedTensor for which PyTorch may need adapting.

    `adapters.py` sets these. They are called often, so each returns at once if it has nothing to
    do.
    """

    on_creation: Callable[[], None]
    on_creation_on_accelerator: Callable[[], None]
    on_becoming_a_parameter: Callable[[], None]
    on_layout_read: Callable[[], None]  # the program has read its mesh or its placements


adapters = Adapters()
_grad: Any = torch.Tensor.grad  # PyTorch's own attribute


class ShardWrites:
    """Counts writes to a job's ShardedTensor parameters, which version counters may not show."""

    def __init__(self, job: object) -> None:
        self.count = 0


class ShardedBase(torch.Tensor):
    """A tensor with the global shape and no memory of its own. `_shards` has this rank's parts."""

    _sharding: Sharding
    _shards: Shards
    _has_gradient_hook = False
    # Whether any tensor has had a part such as `z.conj()`. Dispatch is slower from then on.
    _has_lazy_parts: ClassVar[bool] = False

    __torch_function__ = operator_private.disabled_torch_function

    def __new__(cls, shape: Sequence[int], sharding: Sharding, shards: Shards) -> Self:
        first = shards.parts[0]
        self: Self = tensor_private.make_wrapper(cls, shape, dtype=first.dtype, device=first.device)
        self._sharding, self._shards = sharding, shards
        if first.is_cpu or first.is_meta:
            adapters.on_creation()
        else:
            adapters.on_creation_on_accelerator()
        return self

    @property
    def _is_param(self) -> bool:
        """PyTorch's mark of a parameter. `nn.Parameter` sets it, by which we learn of one."""
        return bool(vars(self).get(tensor_private.PARAMETER_MARK))

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        vars(self)[tensor_private.PARAMETER_MARK] = value
        adapters.on_becoming_a_parameter()

    @cached_property
    def _alignment(self) -> tuple[str, Shape] | None:
        """A key that two tensors share if an operator can pair their parts element by element.

        It is None for a tensor that has several parts here, is partial, or has no dims.
        """
        if len(self._shards.parts) > 1 or self._sharding.is_partial or not self.ndim:
            return None
        return self._sharding.digest, tuple(self.shape)

    def _with_part(self, part: torch.Tensor) -> Self:
        """A tensor sharded like this one, on `part`. Most operators end here, so it is quick."""
        alignment: Any = self._alignment
        new: Self = tensor_private.make_wrapper(
            type(self), alignment[1], None, None, None, part.dtype, torch.strided, part.device
        )
        new._sharding, new._alignment = self._sharding, alignment
        new._shards = tuple.__new__(Shards, ([part], self._shards[1]))
        return new

    def _view(self, shape: Sequence[int], sharding: Sharding, shards: Shards) -> Self:
        """The result of a view operator, which is an inference tensor only if this one is."""
        if torch.is_inference_mode_enabled() == self.is_inference():
            return type(self)(shape, sharding, shards)
        with torch.inference_mode(self.is_inference()):
            return type(self)(shape, sharding, shards)

    @classmethod
    @compile_private.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (thread := device_backward.thread) is not None:
            thread.before_gradient_use()  # an operand may be a gradient that the program has kept
        if (handler := _handlers.get(id(func))) is None:
            handler = _handlers[id(func)] = _handler_of(func)
        try:
            if cls._has_lazy_parts:
                with operator_private.lazy_bits():
                    return handler(func, args, kwargs or {})
            return handler(func, args, kwargs or {})
        except (UnsupportedError, ShapeError) as error:
            _explained(error, tensors_in(args, kwargs or {}))
            raise

    # With these two, `Module.to` and its kin swap a parameter's contents, and so keep its ties.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = list(map(_part_attribute, range(len(self._shards.parts))))
        return names, (self._sharding, self._shards.holding)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, torch.Tensor], context: Any, shape: Sequence[int], strides: Any
    ) -> Self:
        sharding, holding = context
        return cls(shape, sharding, Shards(list(parts.values()), holding))

    @property
    def data(self) -> torch.Tensor:
        """Assigning a ShardedTensor adopts its memory.

        Assigning a whole tensor copies this rank's part.
        """
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """A ShardedTensor's memory is adopted. Of a whole tensor, this rank's part is copied."""
        if not isinstance(value, ShardedBase):
            if not isinstance(value, torch.Tensor) or value.shape != self.shape:
                raise InvalidValueError(
                    f"the data of {self} must be a ShardedTensor or a tensor of that shape: got "
                    f"{tuple(value.shape) if isinstance(value, torch.Tensor) else value!r}"
                )
            with torch.no_grad():
                value = torch.empty_like(self, dtype=value.dtype, device=value.device).copy_(value)
            assert isinstance(value, ShardedBase)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._sharding, self._shards = value._sharding, value._shards
        self._alignment = value._alignment
        if OWNER in vars(self):
            current_job().component(ShardWrites).count += 1

    @property
    def grad(self) -> torch.Tensor | None:
        """As a plain tensor's. Once a backward has failed, no more of it arrives here."""
        if (thread := device_backward.thread) is not None:
            thread.before_gradient_use()
        grad: torch.Tensor | None = _grad.__get__(self)
        return grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if (thread := device_backward.thread) is not None:
            thread.before_gradient_use()
        _grad.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            raise UnsupportedError(f"only a leaf can be deep-copied; detach() {self} first")
        shards = self._shards._replace(parts=[part.clone() for part in self._shards.parts])
        twin = memo[id(self)] = type(self)(self.shape, self._sharding, shards)
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        twin.requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        return with_mark_of(self, twin)

    def _attributes(self) -> dict[str, Any]:
        """What others have set on this object, such as the mark of a parameter."""
        return {name: value for name, value in vars(self).items() if name not in OWN_ATTRIBUTES}

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, ShardedBase) and index.dtype == torch.bool and not index.ndim:
            self[None][index[None]] = value  # or PyTorch would ask each rank for the mask's value
        else:
            super().__setitem__(index, value)

    def tolist(self) -> Any:
        return self._whole_for("tolist()").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._whole_for("numpy()").numpy(force=force)

    def _whole_for(self, what: str) -> torch.Tensor:
        if not is_whole(self):
            raise _explained(unsupported(what, self), [self])
        return whole_value(self, what)

    def storage(self) -> NoReturn:
        """Raises. safetensors calls it on its way to a tensor's bytes."""
        raise no_storage(getattr(self, OWNER, self))

    def __format__(self, spec: str) -> str:
        return (
            format(self.item(), spec) if spec and not self.ndim else object.__format__(self, spec)
        )

    def share_memory_(self) -> Self:
        """Moves this rank's parts to shared memory, in place. Views follow. Not collective."""
        for part in self._shards.parts:
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Whether all of this rank's parts are in shared memory."""
        return all(part.is_shared() for part in self._shards.parts)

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
    setattr(ShardedBase, name, property(lambda x: x._shards.parts[index]))
    return name


class ShapeError(InvalidValueError, RuntimeError, IndexError):
    """Shapes, indices or dtypes don't fit. It derives from the types that PyTorch would raise."""


class NoStorageError(AnyshardError, RuntimeError):
    """A ShardedTensor has no storage of its own.

    This is no NotImplementedError, which safetensors would take for the sign of a meta tensor.
    """


def handles(*names: str) -> Callable[[Handler], Handler]:
    """Registers a handler for every overload of the operators with these names."""

    def register(handler: Handler) -> Handler:
        _by_name.update(dict.fromkeys(names, handler))
        return handler

    return register


def handles_family(family: Family) -> Family:
    """Registers `family(func, name)`, which gives a handler for the operators that it knows."""
    _families.append(family)
    return family


def wraps_handlers(wrapper: Callable[[Any, Handler], Handler]) -> None:
    """Registers `wrapper(func, handler)`, which gives what to run in the handler's place."""
    _wrappers.append(wrapper)


def explains_errors(explainer: Explainer) -> Explainer:
    """Registers `explainer(error, operands)`, which may add to the message of a refusal."""
    _explainers.append(explainer)
    return explainer


def _explained(error: Exception, operands: Sequence[torch.Tensor]) -> Exception:
    for explainer in _explainers:
        explainer(error, operands)
    return error


def _handler_of(func: Any) -> Handler:
    name = name_of(func)
    found = (family(func, name) for family in _families)
    handler = _by_name.get(name) or next(filter(None, found), _decomposed)
    for wrapper in _wrappers:
        handler = wrapper(func, handler)
    return handler


def with_mark_of(source: torch.Tensor, result: T) -> T:
    """Marks `result` as computed from a parameter if `source` is. See `outside_use.py`."""
    for name in _MARKS:
        if name in vars(source):
            vars(result)[name] = vars(source)[name]
    return result


def tensors_in(args: Sequence[Any], kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors among an operator's arguments, with those in lists."""
    return [
        value
        for arg in (*args, *kwargs.values())
        for value in (arg if isinstance(arg, list | tuple) else (arg,))
        if isinstance(value, torch.Tensor)
    ]


def _decomposed(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs an operator as simpler ones. Autograd does that for us, except in inference mode."""
    if (result := func.decompose(*args, **kwargs)) is NotImplemented:
        raise unsupported(func)
    return result


def name_of(func: Any) -> str:
    return operator_private.operator_name(func).removeprefix("aten::")


def unsupported(what: object, on: object = "a ShardedTensor") -> UnsupportedError:
    return UnsupportedError(
        f"{what} is not supported on {on}. Use to_dtensor() for PyTorch's distributed operators, "
        "full_tensor() for the whole tensor, or to_local() for this rank's part"
    )


def no_storage(what: object) -> NoStorageError:
    return NoStorageError(
        f"{what} is sharded, so it has no one storage to read. To write safetensors or a folder "
        "for from_pretrained, call anyshard.export on every rank; or give save_pretrained or "
        "save_file the result of anyshard.full_state_dict"
    )


def is_whole(x: torch.Tensor) -> bool:
    """Whether `x` is plain, or has replicas on every axis of its mesh."""
    if not isinstance(x, ShardedBase):
        return True
    sharding = x._sharding
    return bool(sharding.placements) and not sharding.order and not sharding.is_partial


def whole_value(x: torch.Tensor, what: object) -> torch.Tensor:
    """The plain tensor that `x` stands for, which this rank must hold. `what` needs it."""
    if not isinstance(x, ShardedBase):
        return x
    if not is_whole(x):
        raise unsupported(what, x)
    if x._shards.parts[0].shape != x.shape:
        raise InvalidValueError(
            f"{what} needs the value of {x}, but rank {current_job().rank} is outside its mesh; "
            "redistribute() it to a mesh that has this rank"
        )
    return x._shards.parts[0]


def as_sharding(mesh: Any, placements: Sequence[Any] | None) -> Sharding:
    """From DTensor's pair of arguments, where no placements mean replicas, or from a `Sharding`."""
    if isinstance(mesh, Sharding):
        if placements is not None:
            raise InvalidValueError(f"a Sharding has its placements, so drop {placements!r}")
        return mesh
    mesh = as_mesh(mesh)
    return Sharding(mesh, [Replicate()] * mesh.ndim if placements is None else placements)


def fit(sharding: Sharding, shape: Shape) -> tuple[Sharding, RankBoxes]:
    """Returns `sharding` with no negative dims, and this rank's boxes of a tensor of `shape`."""
    found = partition(sharding, shape)
    if found.placements != sharding.placements:
        sharding = sharding.with_placements(found.placements)
    return sharding, found.holding(current_job().rank)
