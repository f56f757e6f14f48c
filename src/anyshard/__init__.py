"""Keep tensors sharded over a mesh of ranks, and move them from any layout to any other.

Names load on first use, so that meshes, shardings and plans need no torch.
"""

from importlib import import_module
from threading import RLock
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from anyshard import rpc as rpc
    from anyshard import rules as rules
    from anyshard.api.checkpoint_manager import CheckpointManager as CheckpointManager
    from anyshard.api.load import load as load
    from anyshard.api.sampler import ElasticSampler as ElasticSampler
    from anyshard.api.snapshot_callback import SnapshotCallback as SnapshotCallback
    from anyshard.checkpoint.objects import PerRank as PerRank
    from anyshard.checkpoint.save import async_save as async_save
    from anyshard.checkpoint.save import save as save
    from anyshard.comm.device_mesh import DeviceMesh as DeviceMesh
    from anyshard.comm.device_mesh import init_device_mesh as init_device_mesh
    from anyshard.comm.world import LOCAL as LOCAL
    from anyshard.comm.world import barrier as barrier
    from anyshard.errors import AnyshardError as AnyshardError
    from anyshard.errors import CheckpointError as CheckpointError
    from anyshard.errors import MismatchError as MismatchError
    from anyshard.errors import PeerError as PeerError
    from anyshard.errors import PeerTimeoutError as PeerTimeoutError
    from anyshard.fsdp import CPUOffloadPolicy as CPUOffloadPolicy
    from anyshard.fsdp import FSDPModule as FSDPModule
    from anyshard.fsdp import MixedPrecisionPolicy as MixedPrecisionPolicy
    from anyshard.fsdp import OffloadPolicy as OffloadPolicy
    from anyshard.fsdp import fully_shard as fully_shard
    from anyshard.fsdp import register_fsdp_forward_method as register_fsdp_forward_method
    from anyshard.fsdp.measure.memory import track_memory as track_memory
    from anyshard.fsdp.measure.timing import measure_time as measure_time
    from anyshard.geometry.mesh import Mesh as Mesh
    from anyshard.geometry.placements import Flat as Flat
    from anyshard.geometry.placements import Partial as Partial
    from anyshard.geometry.placements import Replicate as Replicate
    from anyshard.geometry.placements import Shard as Shard
    from anyshard.geometry.sharding import Sharding as Sharding
    from anyshard.integrations.huggingface.as_exported import as_exported as as_exported
    from anyshard.integrations.huggingface.export import export as export
    from anyshard.integrations.huggingface.pretrained import from_pretrained as from_pretrained
    from anyshard.integrations.patch import patch_fsdp as patch_fsdp
    from anyshard.integrations.trl import patch_trl as patch_trl
    from anyshard.optim.muon import Muon as Muon
    from anyshard.picture import visualize as visualize
    from anyshard.planner.plan import plan as plan
    from anyshard.state.fingerprint import fingerprint as fingerprint
    from anyshard.state.transfer import full_state_dict as full_state_dict
    from anyshard.state.transfer import transfer as transfer
    from anyshard.sync import Publisher as Publisher
    from anyshard.sync import Subscriber as Subscriber
    from anyshard.tensor.clip import clip_grad_norm_ as clip_grad_norm_
    from anyshard.tensor.materialize import materialize as materialize
    from anyshard.tensor.sharded import ShardedTensor as ShardedTensor
    from anyshard.tensor.sharded import distribute_tensor as distribute_tensor
    from anyshard.tensor.sharded import reshard as reshard

_EXPORTS = {
    "integrations.huggingface.export": ("export",),
    "api.load": ("load",),
    "api.checkpoint_manager": ("CheckpointManager",),
    "api.sampler": ("ElasticSampler",),
    "api.snapshot_callback": ("SnapshotCallback",),
    "checkpoint.objects": ("PerRank",),
    "checkpoint.save": ("async_save", "save"),
    "comm.device_mesh": ("DeviceMesh", "init_device_mesh"),
    "comm.world": ("LOCAL", "barrier"),
    "errors": (
        "AnyshardError",
        "CheckpointError",
        "MismatchError",
        "PeerError",
        "PeerTimeoutError",
    ),
    "fsdp": (
        "CPUOffloadPolicy",
        "FSDPModule",
        "MixedPrecisionPolicy",
        "OffloadPolicy",
        "fully_shard",
        "register_fsdp_forward_method",
    ),
    "fsdp.measure.memory": ("track_memory",),
    "fsdp.measure.timing": ("measure_time",),
    "geometry.mesh": ("Mesh",),
    "geometry.placements": ("Flat", "Partial", "Replicate", "Shard"),
    "geometry.sharding": ("Sharding",),
    "integrations.patch": ("patch_fsdp",),
    "integrations.huggingface.as_exported": ("as_exported",),
    "integrations.huggingface.pretrained": ("from_pretrained",),
    "integrations.trl": ("patch_trl",),
    "optim.muon": ("Muon",),
    "picture": ("visualize",),
    "planner.plan": ("plan",),
    "sync": ("Publisher", "Subscriber"),
    "state.fingerprint": ("fingerprint",),
    "tensor.clip": ("clip_grad_norm_",),
    "tensor.materialize": ("materialize",),
    "tensor.sharded": ("ShardedTensor", "distribute_tensor", "reshard"),
    "state.transfer": ("full_state_dict", "transfer"),
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names}
_MODULES = ("rpc", "rules")
__all__ = sorted([*_HOMES, *_MODULES])
# Python would give a second thread `tensor.sharded` while the first is still registering operators.
_importing = RLock()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"anyshard.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'anyshard' has no attribute {name!r}")
    with _importing:
        value = globals()[name] = getattr(import_module(f"anyshard.{_HOMES[name]}"), name)
    if name == "ShardedTensor":  # the manual promises that `torch.load` takes them from here on
        import_module("anyshard.tensor.adapters").allow_in_torch_load()
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
