"""The private PyTorch names behind DTensor: its meshes, dispatch and state dicts."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch._library.simple_registry import GenericTorchDispatchRuleHolder as _Rules

from anyshard.runtime.torch_private import as_plain

Decorator = Callable[[Any], Any]

# The frames between an operator's caller and the lookup of its rule.
RULE_LOOKUP_DEPTH = 2


def wrap_rule_lookup(decorator: Decorator) -> None:
    """Decorates `find(rules, cls)`, the only Python code that sees every operator on a DTensor.

    `rules` stands for the operator. The result is None, or a function of `(cls, func, types, args,
    kwargs)` that runs in the operator's place.
    """
    rules: Any = _Rules
    rules.find = decorator(rules.find)


def frameless(func: Any) -> Callable[..., Any]:
    """An operator, to be called with no Python frame of its own."""
    run: Callable[..., Any] = func._op
    return run


def wrap_start(api: ModuleType, decorator: Decorator) -> None:
    """Decorates `start(model, ...)`, with which every call that gets or sets a state begins."""
    _wrap(api, "_verify_options", decorator)


def wrap_gather(api: ModuleType, decorator: Decorator) -> None:
    """Decorates `gather(state, *, cpu_offload, ranks_only)`, which makes a full state dict."""
    _wrap(api, "_gather_state_dict", decorator)


def wrap_broadcast(api: ModuleType, decorator: Decorator) -> None:
    """Decorates `broadcast(full, local, ...)`, which puts rank 0's values in `local`."""
    _wrap(api, "_broadcast_state_dict", decorator)


def wrap_arrival(decorator: Decorator) -> None:
    """Decorates `arrival(local, keys, ...)`, which `broadcast` calls when some keys have come."""
    from torch.distributed import _state_dict_utils

    _wrap(_state_dict_utils, "_distribute_tensors", decorator)


def wrap_distribute(api: ModuleType, decorator: Decorator) -> None:
    """Decorates `distribute(full, local, ...)`, which puts this rank's own values in `local`."""
    _wrap(api, "_distribute_state_dict", decorator)


def wrap_allocate(staging: ModuleType, decorator: Decorator) -> None:
    """Decorates `allocate(state, ...)`, which makes the tensors that `async_save` copies to."""
    _wrap(staging, "_create_cpu_state_dict", decorator)


def wrap_factory(package: ModuleType, decorator: Decorator) -> None:
    """Decorates `make(..., placements=)`, which `zeros`, `randn` and the like call."""
    _wrap(package._api, "_dtensor_init_helper", decorator)


def _wrap(module: ModuleType, name: str, decorator: Decorator) -> None:
    setattr(module, name, decorator(getattr(module, name)))


def is_in_function() -> bool:
    """Whether this is the forward of a custom autograd Function, which runs without gradients."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def is_parameter(subclass: torch.Tensor) -> bool:
    """As `isinstance(subclass, nn.Parameter)`, but quick."""
    return "_is_param" in vars(subclass)


def root_mesh(mesh: Any) -> Any:
    """The PyTorch mesh that `mesh` was sliced from, or itself."""
    return mesh._get_root_mesh()


def merged_axes(mesh: Any, names: tuple[str, ...]) -> Any:
    """This rank's slice along these axes, as one axis. It takes our meshes and PyTorch's."""
    return mesh[names[0]] if len(names) == 1 else mesh[names]._flatten("_".join(names))


def joined_meshes(slices: list[Any]) -> Any:
    return slices[0] if len(slices) == 1 else type(slices[0])._concatenate(slices)


def mesh_without_groups(device_type: str, ranks: torch.Tensor, names: Any) -> Any:
    """A PyTorch mesh for a rank that is outside it."""
    return dist.DeviceMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False)


def strided_shard(dim: int, split_factor: int) -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=split_factor)


def dtensor_local(dtensor: Any) -> torch.Tensor:
    """A DTensor's own local tensor; `to_local()` gives a view of it, and costs more."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def dtensor_maker(dtensor: Any, mesh: Any = None) -> Callable[[torch.Tensor], torch.Tensor]:
    """What makes a DTensor like this one from another local tensor, outside autograd."""
    kind, spec = type(dtensor), dtensor._spec
    if mesh is not None:
        spec = type(spec)(mesh, spec.placements, tensor_meta=spec.tensor_meta)

    def make(local: torch.Tensor) -> torch.Tensor:
        if not local.storage_offset():
            return kind(local, spec, requires_grad=False)  # type: ignore[no-any-return]
        # It would take on the offset, with which it can be neither deep-copied nor saved.
        made = kind(local.as_strided((0,), (1,), 0), spec, requires_grad=False)
        made._local_tensor = local
        return made  # type: ignore[no-any-return]

    return make


def make_dtensor(local: torch.Tensor, mesh: Any, placements: Any, shape: Any) -> torch.Tensor:
    """A DTensor whose local tensor is `local` itself, outside autograd."""
    return _maker(id(mesh), mesh, placements, shape, local.dtype)(local)


@lru_cache(maxsize=1024)
def _maker(
    _: int, mesh: Any, placements: Any, shape: Any, dtype: torch.dtype
) -> Callable[[torch.Tensor], torch.Tensor]:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(shape, torch.empty(shape, device="meta").stride(), dtype)
    spec = DTensorSpec(mesh, placements, tensor_meta=meta)
    return lambda local: DTensor(local, spec, requires_grad=False)


def dtensor_layout(dtensor: Any) -> Any:
    """Equal for DTensors with the same mesh, placements, shape and dtype."""
    return dtensor._spec


def adopt_local(dtensor: Any, other: Any) -> None:
    dtensor._local_tensor, dtensor._spec = as_plain(other._local_tensor), other._spec
