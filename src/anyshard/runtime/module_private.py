"""The private names of `nn.Module` that loading and exporting need."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import nn

# Attributes under which a wrapper keeps a module, and which its state dict leaves out.
HIDDEN_STEPS = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# It takes a module's `__dict__`, which is quicker than going through its attributes.
parameters_in = operator.itemgetter("_parameters")


def outlines(modules: Iterable[nn.Module]) -> list[tuple[Any, ...]]:
    """For each module: the names of its parameters, and its children."""
    return [(*each["_parameters"], *each["_modules"].values()) for each in map(vars, modules)]


def add_state_hooks(
    module: nn.Module, before_state: Any, after_state: Any, before_load: Any, after_load: Any
) -> None:
    """Registers hooks around `state_dict` and `load_state_dict`, which can't be removed.

    The public methods' handles would take a tenth of `fully_shard`'s time. `before_load` is not
    given the module.
    """
    key: Any = f"anyshard {len(module._state_dict_hooks)}"
    module._state_dict_pre_hooks[key] = before_state
    module._state_dict_hooks[key] = after_state
    module._load_state_dict_pre_hooks[key] = before_load
    module._load_state_dict_post_hooks[key] = after_load


def _home(function: Any) -> str:
    """The name of the Python module that defines a hook."""
    function = getattr(function, "hook", function)  # PyTorch's wrapper around it
    while isinstance(function, functools.partial):
        function = function.func
    is_function = inspect.isroutine(function)
    return str(getattr(function if is_function else type(function), "__module__", ""))


def homes_of_load_hooks(module: nn.Module, is_top: bool) -> tuple[list[str], list[str]]:
    """Where the code is from that `load_state_dict` runs before a module's values, and after."""
    before = list(module._load_state_dict_pre_hooks.values())
    names = ["_load_from_state_dict"]
    if is_top:  # PyTorch calls this one only on the outermost module
        names.append("load_state_dict")
    for name in names:
        if (method := getattr(type(module), name)) is not getattr(nn.Module, name):
            before.append(method)
    return list(map(_home, before)), list(map(_home, module._load_state_dict_post_hooks.values()))


def without_hidden_steps(name: str) -> str:
    for step in HIDDEN_STEPS:
        name = name.replace(f"{step}.", "")
    return name


def metadata(state: Any) -> dict[str, Any]:
    """What a state dict says about each of its modules, such as its version. It may be changed."""
    found: dict[str, Any] = getattr(state, "_metadata", {})
    return found


def with_metadata(state: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
    marked: Any = OrderedDict(state)
    marked._metadata = entries
    result: dict[str, Any] = marked
    return result


def bare_copy(module: nn.Module) -> Any:
    """The same tensors in new modules, with no hooks, wrappers or classes of `fully_shard`."""
    for step in (*HIDDEN_STEPS, "_orig_mod"):
        if (inner := module._modules.get(step)) is not None:
            return bare_copy(inner)
    bare: Any = object.__new__(_class_before_sharding(module))
    attributes: dict[str, Any] = bare.__dict__
    for name, value in vars(module).items():
        if type(value) is OrderedDict and "_hooks" in name:
            attributes[name] = OrderedDict()
        elif name != "forward" and not name.startswith("_anyshard"):
            attributes[name] = (
                value.copy() if type(value) in (dict, OrderedDict, list, set) else value
            )
    attributes["_modules"] = {
        n: m if m is None else bare_copy(m) for n, m in module._modules.items()
    }
    return bare


def _class_before_sharding(module: nn.Module) -> type:
    """The module's class, without what our `fully_shard` or PyTorch's has added to it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return type(module)
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, fsdp.FSDPModule))


def non_persistent_names(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that its state dict leaves out."""
    return getattr(module, "_non_persistent_buffers_set", set())


def tensor_slots(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers
