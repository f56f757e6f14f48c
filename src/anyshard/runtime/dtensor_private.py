"""The private PyTorch names behind DTensor and its meshes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from anyshard.private_names import require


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
    return require("torch.distributed.tensor.placement_types:_StridedShard")(
        dim, split_factor=split_factor
    )


# A DTensor's own local tensor; `to_local()` gives a view of it, and costs more.
dtensor_local: Callable[[Any], torch.Tensor] = operator.attrgetter("_local_tensor")
# Its mesh, its placements as a tuple, its shape and its local tensor, with no call in Python.
read_fields: Callable[[Any], Any]
read_fields = operator.attrgetter("_spec.mesh", "_spec.placements", "shape", "_local_tensor")
read_traits: Callable[[Any], Any] = operator.attrgetter("dtype", "device", "_spec")


def local_or_self(value: Any) -> Any:
    """A DTensor's local tensor, and anything else as it is."""
    return getattr(value, "_local_tensor", value)


def dtensor_maker(dtensor: Any, mesh: Any = None) -> Callable[[torch.Tensor], torch.Tensor]:
    """What makes a DTensor like this one from another local tensor, outside autograd."""
    kind, spec = type(dtensor), dtensor._spec
    if mesh is not None:
        spec = type(spec)(mesh, spec.placements, tensor_meta=spec.tensor_meta)

    def make(local: torch.Tensor) -> torch.Tensor:
        if not local.storage_offset() or hasattr(local, "__tensor_flatten__"):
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

    specs = "torch.distributed.tensor._dtensor_spec"
    meta = require(f"{specs}:TensorMeta")(shape, torch.empty(shape, device="meta").stride(), dtype)
    spec = require(f"{specs}:DTensorSpec")(mesh, placements, tensor_meta=meta)
    return lambda local: DTensor(local, spec, requires_grad=False)


def dtensor_layout(dtensor: Any) -> Any:
    """Equal for DTensors with the same mesh, placements, shape and dtype."""
    return dtensor._spec
