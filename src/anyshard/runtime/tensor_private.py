"""The private PyTorch names behind a tensor's class, storage and version counter."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch

from anyshard.private_names import private

PARAMETER_MARK = "_is_param"  # makes an instance of any tensor class pass for an `nn.Parameter`

make_wrapper: Callable[..., Any] = private("torch:Tensor._make_wrapper_subclass")
# These two give a leaf on the same memory, with the same version counter.
as_subclass: Callable[[type[torch.Tensor], torch.Tensor], torch.Tensor]
as_subclass = private("torch:Tensor._make_subclass")
as_plain: Callable[[torch.Tensor], torch.Tensor] = partial(as_subclass, torch.Tensor)
has_storage: Callable[[torch.Tensor], bool] = private("torch._C:_has_storage")
keeping_version: Callable[[torch.Tensor], AbstractContextManager[Any]]
keeping_version = private("torch.autograd:_unsafe_preserve_version_counter")
# Quicker than `version`, but not for inference tensors.
versions_of: Callable[[Iterable[torch.Tensor]], Iterable[int]]
versions_of = partial(map, operator.attrgetter("_version"))

# These do what PyTorch does, whatever a tensor's class overrides.
get_data: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.data.__get__  # type: ignore[attr-defined]
set_data: Callable[[torch.Tensor, torch.Tensor], None] = torch.Tensor.data.__set__  # type: ignore[attr-defined]
set_requires_grad: Callable[[torch.Tensor, bool], None] = torch.Tensor.requires_grad.__set__  # type: ignore[attr-defined]
get_grad: Callable[[torch.Tensor], torch.Tensor | None] = torch.Tensor.grad.__get__  # type: ignore[union-attr]
set_grad: Callable[[torch.Tensor, torch.Tensor | None], None] = torch.Tensor.grad.__set__  # type: ignore[union-attr]
storage_of: Callable[[torch.Tensor], torch.UntypedStorage] = torch.Tensor.untyped_storage

no_subclass_functions: Callable[[], AbstractContextManager[Any]]
no_subclass_functions = private("torch._C:DisableTorchFunctionSubclass")

_storage_users = private("torch._C:_storage_Use_Count")
_lazy_clone = private("torch:_lazy_clone")
_is_copy_on_write = private("torch._C:_is_cow_tensor")
_is_alias_of = private("torch._C:_is_alias_of")
_NoDispatch = private("torch._C:_DisableTorchDispatch")


def version(tensor: torch.Tensor) -> int:
    """How many times the tensor has been written to in place, by autograd's count."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The `version` of each."""
    try:
        return list(versions_of(tensors))
    except RuntimeError:
        return list(map(version, tensors))


def is_sole_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor is on this one's storage."""
    # The storage's Python object counts as a user too.
    return int(_storage_users(storage_of(tensor)._cdata)) == 2


def set_write_trap(tensor: torch.Tensor) -> None:
    """Has `are_write_traps_set` turn False at the next write to the tensor's memory, by any route.

    It makes the storage copy-on-write, and drops the other user at once, so nothing is ever copied.
    Shared and pinned memory can't be trapped, and so always count as written.
    """
    with suppress(RuntimeError):
        _lazy_clone(tensor)


def are_write_traps_set(tensors: Iterable[torch.Tensor]) -> bool:
    return all(map(_is_copy_on_write, tensors))


def remove_write_trap(tensor: torch.Tensor) -> None:
    storage_of(tensor).data_ptr()  # which counts as a write


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(_is_alias_of(first, second))


def detach_in_place(tensor: torch.Tensor) -> None:
    with _NoDispatch():  # DTensor has no rule for it
        torch.Tensor.detach_(tensor)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes an instance of a tensor subclass pass for an `nn.Parameter`, leaf or not."""
    vars(tensor)[PARAMETER_MARK] = True


def make_parameter(wrapper: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """`nn.Parameter` for a new ShardedTensor or DTensor, in place: it needs no slow `detach`."""
    setattr(wrapper, PARAMETER_MARK, True)
    return wrapper.requires_grad_(requires_grad)


def is_marked_as_parameter(tensor: torch.Tensor) -> bool:
    """As `isinstance(tensor, nn.Parameter)` for a ShardedTensor or a DTensor, but quick."""
    return PARAMETER_MARK in vars(tensor)
