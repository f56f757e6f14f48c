"""The private PyTorch names by which operators are inspected, run, watched and replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd import profiler

from anyshard.private_names import private

DispatchMode: Any = private("torch.utils._python_dispatch:TorchDispatchMode")
disabled_torch_function: Any = private("torch._C:_disabled_torch_function_impl")
tree_leaves = private("torch.utils._pytree:tree_leaves")
tree_map_only = private("torch.utils._pytree:tree_map_only")
# The public context manager costs as much as a small copy.
inference_mode: Any = private("torch._C:_InferenceMode")
foreach_copy: Callable[[list[torch.Tensor], list[torch.Tensor]], Any]
foreach_copy = private("torch:_foreach_copy_")
foreach_norm: Callable[..., list[torch.Tensor]] = private("torch:_foreach_norm")
in_transform: Callable[[], bool] = private("torch._C:_are_functorch_transforms_active")

_chunk_cat = private("torch:_chunk_cat")
_count_dispatch_modes = private("torch._C:_len_torch_dispatch_stack")
_disable_modes = private("torch.utils._python_dispatch:_disable_current_modes")
_DispatchKey = private("torch._C:DispatchKey")
_SetExcluded = private("torch._C:_SetExcludeDispatchKeyGuard")
_is_excluded = private("torch._C:_dispatch_tls_is_dispatch_key_excluded")
_TensorBase = private("torch._C:TensorBase")


_NOTHING = nullcontext()


def is_profiling() -> bool:
    return getattr(profiler, "_is_profiler_enabled", False)


def chunk_cat(tensors: list[torch.Tensor], rows: torch.Tensor) -> None:
    """Pads each tensor's dim 0 to a multiple of `len(rows)`, and puts its ith piece in row i."""
    dtypes = tensors[0].dtype, rows.dtype
    if dtypes[0] == dtypes[1] or dtypes == (torch.bfloat16, torch.float32) or rows.is_cpu:
        _chunk_cat(tensors, 0, len(rows), out=rows)
    else:  # CUDA's fused kernel makes no other cast
        rows.copy_(_chunk_cat(tensors, 0, len(rows), out=torch.empty_like(rows, dtype=dtypes[0])))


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
        return getattr(_TensorBase, name, func._op)
    return func._op


def is_composite(func: Any) -> bool:
    """Whether an operator is only ever made of others. Modes see those under inference mode."""
    key = _DispatchKey.CompositeImplicitAutograd
    return func.namespace == "aten" and bool(func.has_kernel_for_dispatch_key(key))


def result_count(func: Any) -> int:
    return len(func._schema.returns)


@contextmanager
def lazy_bits() -> Iterator[None]:
    """Inside `__torch_dispatch__`, makes operators heed a tensor's conjugate and negative bits."""
    with _SetExcluded(_DispatchKey.Conjugate, False), _SetExcluded(_DispatchKey.Negative, False):
        yield


def cpu_generator_state() -> tuple[torch.Tensor, torch.Tensor]:
    """A state for a CPU generator, and a view of its 624 words, which may be overwritten."""
    state = torch.Generator().manual_seed(0).get_state()
    return state, state.view(torch.int64)[3:627]


def in_dispatch() -> bool:
    """Whether this code runs inside a `__torch_dispatch__`, rather than in the program itself."""
    return bool(_is_excluded(_DispatchKey.PythonTLSSnapshot))


def outside_modes() -> AbstractContextManager[Any]:
    """Hides operators from `torch.func`, and from modes such as selective checkpointing's."""
    if _count_dispatch_modes() or in_transform():
        return _outside_modes()
    return _NOTHING


@contextmanager
def _outside_modes() -> Iterator[None]:
    leave_transforms = private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
    with _disable_modes(), leave_transforms():
        yield
