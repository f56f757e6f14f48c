"""The private PyTorch names behind autograd's engine, nodes and hooks."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from anyshard.private_names import private

SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

# Each call of `backward` has a number of its own. Outside one, this gives -1.
backward_number: Callable[[], int] = private("torch._C:_current_graph_task_id")
# False in `torch.autograd.grad` and in `backward(inputs=...)`.
backward_fills_every_grad: Callable[[], bool] = private("torch.autograd:_is_checkpoint_valid")
# Autograd numbers a thread's nodes in the order in which they are made.
next_node_number: Callable[[], int] = private("torch.autograd:_get_sequence_nr")
may_hook_saved_tensors: Callable[[], bool]
may_hook_saved_tensors = private("torch._C:_autograd._saved_tensors_hooks_is_enabled")

_engine = private("torch.autograd:Variable._execution_engine")
_running_node = private("torch._C:_current_autograd_node")
_will_execute = private("torch._C:_will_engine_execute_node")
_top_saved_tensor_hooks = private("torch._C:_autograd._top_saved_tensors_default_hooks")
_is_forward_ad_enabled = private("torch._C:_is_fwd_grad_enabled")


def in_backward() -> bool:
    """Whether autograd's engine is running this code, in a node or a hook."""
    return backward_number() != -1


def in_custom_function() -> bool:
    """Whether this is the forward of a custom autograd Function, which runs without gradients."""
    return not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the present backward ends. If that fails, `callback` is just dropped."""
    _engine.queue_callback(callback)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply` without its checks for `torch.func`, which must be off."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def will_run(node: Any) -> bool:
    """Whether the present backward runs a node, or returns the gradient that reaches it."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # as it does for a leaf among the inputs of `torch.autograd.grad`
        return True


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def is_running_node_before(number: int) -> bool:
    """Whether autograd is running a node that was made before the one with this number."""
    node = _running_node()
    return node is not None and node_number(node) < number


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost `saved_tensors_hooks` in force."""
    hooks: SavedTensorHooks | None = _top_saved_tensor_hooks(False)
    return hooks


def as_transparent(pack: Callable[[torch.Tensor], Any], outer: SavedTensorHooks | None) -> Any:
    """A pack hook that selective checkpointing looks past. PyTorch 2.16's refuses any other."""
    hook: Any = partial(pack)
    hook._checkpoint_internal, hook._user_hooks = True, outer
    return hook


def move_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Hands over the very dicts of hooks, so that their handles can still remove them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(source, name):
            setattr(source, name, OrderedDict())
            setattr(target, name, hooks)


_hooks_before = operator.attrgetter("_backward_hooks")
_hooks_after = operator.attrgetter("_post_accumulate_grad_hooks")


class GradientCheck(partial[Any]):
    """A gradient hook of anyshard's own. `has_gradient_hooks` does not count it."""

    __torch_unserializable__ = True  # or pickling the tensor would warn that its hook is lost


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Whether the program has registered a hook for this tensor's gradient."""
    if tensor._post_accumulate_grad_hooks:
        return True
    hooks = tensor._backward_hooks
    return hooks is not None and any(type(hook) is not GradientCheck for hook in hooks.values())


def any_has_gradient_hooks(tensors: Sequence[torch.Tensor]) -> bool:
    """As `has_gradient_hooks` for any of them, with no Python call for a tensor that has none."""
    if not (any(map(_hooks_before, tensors)) or any(map(_hooks_after, tensors))):
        return False
    return any(map(has_gradient_hooks, tensors))


def add_gradient_check(tensor: torch.Tensor, check: GradientCheck) -> None:
    """Registers `check` as a hook, unless the tensor has one with the same function already."""
    hooks = (tensor._backward_hooks or {}).values()
    if not any(type(hook) is GradientCheck and hook.func is check.func for hook in hooks):
        tensor.register_hook(check)
    if tensor.is_leaf:
        reconnect_gradient_hooks(tensor)


def reconnect_gradient_hooks(leaf: torch.Tensor) -> None:
    """After `swap_tensors`, a leaf still lists its hooks, but autograd no longer calls them."""
    if leaf._backward_hooks is not None:
        leaf._backward_hooks = leaf._backward_hooks
    if leaf._post_accumulate_grad_hooks is not None:
        leaf._post_accumulate_grad_hooks = leaf._post_accumulate_grad_hooks
