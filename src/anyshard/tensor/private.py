"""Private PyTorch names that operators use. `tests/test_operators.py` fails when one changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_types

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
foreach_norm: Callable[..., list[torch.Tensor]] = torch._foreach_norm  # type: ignore[assignment]


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Lets optimizers and gradient clipping choose their list operators for this exact class."""
    lists: list[Any] = [_optimizer_types, _clipping_types]
    for types in lists:
        types.append(cls)


def operator_name(func: Any) -> str:
    """Such as "aten::add_", whichever overload `func` is."""
    name: str = func._schema.name
    return name


def written_arguments(func: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that `func` writes to."""
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def named_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call by name, with the defaults that dispatch leaves out."""
    declared = func._schema.arguments
    named = {argument.name: argument.default_value for argument in declared}
    return named | dict(zip(named, args, strict=False)) | kwargs


def direct(func: Any) -> Any:
    """The quickest way to call `func`: the tensor method, where that takes the same arguments."""
    name, overload = func._schema.name.removeprefix("aten::"), func._schema.overload_name
    if name != "where" and (overload in ("", "Tensor") or name.startswith("lerp")):
        return getattr(torch._C.TensorBase, name, func._op)
    return func._op


def operations_so_far() -> int:
    """How many operations this rank has started on the default group; 0 if that doesn't count."""
    group: Any = torch.distributed.group.WORLD
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


@contextmanager
def lazy_bits() -> Iterator[None]:
    """Inside `__torch_dispatch__`, makes operators heed a tensor's conjugate and negative bits."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        yield


def cpu_generator_state() -> tuple[torch.Tensor, torch.Tensor]:
    """A state for a CPU generator, and a view of its 624 words, which may be overwritten."""
    state = torch.Generator().manual_seed(0).get_state()
    return state, state.view(torch.int64)[3:627]


def wrap_trunc_normal(decorator: Callable[[Any], Any]) -> None:
    """Decorates what `torch.nn.init.trunc_normal_` calls, however that was imported."""
    torch.nn.init._no_grad_trunc_normal_ = decorator(torch.nn.init._no_grad_trunc_normal_)


def add_gradient_hook(tensor: Any, hook: Callable[[Any], Any]) -> None:
    """As `register_hook`, which does nothing on a leaf that had hooks before it was swapped."""
    tensor.register_hook(hook)
    if tensor.is_leaf:
        tensor._backward_hooks = tensor._backward_hooks


def tensor_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def dtensor_like(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor that is laid out like `dtensor`, on `local`, whichever device that is on."""
    result: torch.Tensor = type(dtensor)(local, dtensor._spec, requires_grad=False)
    return result
