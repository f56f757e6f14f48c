"""The changes for the whole process to PyTorch's code for DTensors and their checkpoints.

The first five are asked for when ShardedTensor is imported, and made when the program imports the
module that they change. Until then a finder at the front of `sys.meta_path` looks out for it.

- `wrap_full_state_dicts`: `get_model_state_dict` and its kin gather and shard ShardedTensors.
- `wrap_staging`: `async_save` copies a DTensor with no dims, as it does any other.
- `wrap_distribute_tensor`: PyTorch's `distribute_tensor` takes our meshes and placements.
- `wrap_factories`: DTensor's `zeros` and its kin take our placements.
- `wrap_safetensors_writer`: `HuggingFaceStorageWriter` refuses boxes that it would drop.
- `wrap_state_dict_start`, at the first `fully_shard`: those calls begin by resharding the model.
- `watch_dtensors`, at the first DTensor parameter: we see operators on DTensors, and calls of
  their `redistribute`, `full_tensor` and `to_local`.
"""

from __future__ import annotations

from types import FunctionType, ModuleType
from typing import Any

from anyshard.runtime import dtensor_private
from anyshard.runtime.dtensor_private import Decorator
from anyshard.runtime.imports import after_import


def wrap_full_state_dicts(
    gather: Decorator, broadcast: Decorator, arrival: Decorator, distribute: Decorator
) -> None:
    """`dtensor_private` says what each decorates."""

    def wrap(api: ModuleType) -> None:
        dtensor_private.wrap_gather(api, gather)
        dtensor_private.wrap_broadcast(api, broadcast)
        dtensor_private.wrap_arrival(arrival)
        dtensor_private.wrap_distribute(api, distribute)

    after_import("torch.distributed.checkpoint.state_dict", wrap)


def wrap_state_dict_start(decorator: Decorator) -> None:
    name = "torch.distributed.checkpoint.state_dict"
    after_import(name, lambda api: dtensor_private.wrap_start(api, decorator))


def wrap_staging(decorator: Decorator) -> None:
    name = "torch.distributed.checkpoint.staging"
    after_import(name, lambda module: dtensor_private.wrap_allocate(module, decorator))


def wrap_distribute_tensor(decorator: Decorator) -> None:
    after_import("torch.distributed.tensor", lambda m: _redirect(m.distribute_tensor, decorator))


def wrap_factories(decorator: Decorator) -> None:
    after_import("torch.distributed.tensor", lambda m: dtensor_private.wrap_factory(m, decorator))


def wrap_safetensors_writer(decorator: Decorator) -> None:
    def wrap(module: ModuleType) -> None:
        writer = module.HuggingFaceStorageWriter
        writer.write_data = decorator(writer.write_data)

    after_import("torch.distributed.checkpoint", wrap)


def watch_dtensors(rule_lookup: Decorator, method: Decorator) -> None:
    from torch.distributed.tensor import DTensor

    dtensor_private.wrap_rule_lookup(rule_lookup)
    for name in ("redistribute", "full_tensor", "to_local"):
        setattr(DTensor, name, method(getattr(DTensor, name)))


def _redirect(function: Any, decorator: Decorator) -> None:
    """Decorates a function in place, so that modules which have imported it get the change too."""

    def redirected(*args: Any, _to: Any, **kwargs: Any) -> Any:
        return _to(*args, **kwargs)

    original: Any = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    function.__wrapped__ = original  # for its signature
    function.__kwdefaults__ = {"_to": decorator(original)}
    function.__code__, function.__defaults__ = redirected.__code__, None
