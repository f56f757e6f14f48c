"""The private PyTorch names that training needs. A test fails when one of them changes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.utils import _python_dispatch

F = TypeVar("F", bound=Callable[..., Any])
SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def uncompiled(function: F) -> F:
    """Keeps `torch.compile` out of a function, and keeps the function's type."""
    wrapper: F = torch.compiler.disable(function)
    return wrapper


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_fills_every_grad() -> bool:
    """False in `torch.autograd.grad` and in `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the present backward ends. If that fails, `callback` is just dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Autograd numbers a thread's nodes in the order in which they are made."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost `saved_tensors_hooks` in force."""
    hooks: SavedTensorHooks | None = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def version(tensor: torch.Tensor) -> int:
    """A count of writes in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_sole_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor is on this one's storage."""
    # The storage's Python object counts as a user too.
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) == 2


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table behind a module's parameter attributes. Unlike those, it takes any tensor."""
    return module._parameters


def mark_as_parameter(subclass: Any) -> None:
    """Makes an instance of a tensor subclass pass for an `nn.Parameter`, leaf or not."""
    subclass._is_param = True


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hides operators from modes, such as the one with which selective checkpointing counts."""
    if torch._C._len_torch_dispatch_stack():
        return _python_dispatch._disable_current_modes()
    return nullcontext()


def dtensor_maker(dtensor: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """What makes a DTensor like this one from another local tensor, outside autograd."""
    kind, spec = type(dtensor), dtensor._spec
    return lambda local: kind(local, spec, requires_grad=False)


def collectives_started() -> dict[str, int]:
    """How many operations this rank has started on each of c10d's groups, by the group's name."""
    counts: dict[str, int] = {}
    for group, name in list(c10d._world.pg_names.items()):
        for device in group._device_types:
            with suppress(RuntimeError):  # not every backend counts
                backend: Any = group._get_backend(device)
                counts[name] = counts.get(name, 0) + backend._get_sequence_number_for_group()
    return counts
