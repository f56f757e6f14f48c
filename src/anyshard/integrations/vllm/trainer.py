"""The "anyshard" backend of the trainer's side of vLLM's weight transfer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

from anyshard.comm.world import as_group
from anyshard.errors import InvalidValueError
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Replicate, Shard
from anyshard.geometry.sharding import Sharding
from anyshard.integrations.huggingface.as_exported import as_exported
from anyshard.integrations.vllm.clients import ServerClient
from anyshard.integrations.vllm.pusher import Pusher
from anyshard.state.peft_models import is_peft
from anyshard.tensor.sharded import ShardedTensor, distribute_tensor


@dataclass
class TrainerInitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """What `WeightTransferTrainerFactory.trainer_init` takes, besides the `rank`.

    Args:
        address: where the trainer's first rank listens. None is for engines that run in the
            trainer's own processes, one worker in each.
        init_info, update_info: the engines' options.
    """

    backend: ClassVar[str] = "anyshard"
    address: str | None = "tcp://127.0.0.1:0"
    init_info: dict[str, Any] = field(default_factory=dict)
    update_info: dict[str, Any] = field(default_factory=dict)


class Sender(base.TrainerWeightTransferEngine):  # type: ignore[misc]
    """Sends a `WeightSource` to engines that have anyshard's backend. Every rank makes one."""

    init_info_cls = TrainerInitInfo
    _pusher: Pusher

    @classmethod
    def trainer_init(cls, init_info: TrainerInitInfo, *, client: Any, source: Any = None) -> Self:
        if source is None:
            raise InvalidValueError("the anyshard backend needs a source, such as a ModuleSource")
        sender = cls(client=client, source=source, is_sender=init_info.is_sender)
        if type(client) is HTTPVLLMWeightSyncClient:  # which drops the text of an error
            client = ServerClient(client.base_url)
        talks = init_info.is_sender or init_info.address is None
        sender._pusher = Pusher(
            client if talks else None, init_info.address, init_info.init_info, init_info.update_info
        )
        return sender

    def send_weights(self) -> None:
        if type(self.source) is base.ModuleSource:
            model = self.source._module
            self._pusher.push(as_exported(model), merge=is_peft(model))
        else:
            self._pusher.push(as_group(None).step("publish", lambda: _shards_of(self.source)))

    def shutdown(self) -> None:
        self._pusher.publisher.close()


def _shards_of(source: Any) -> dict[str, torch.Tensor]:
    """This rank's shards. Of a source that gives only whole tensors, it keeps a share of each."""
    size = dist.get_world_size() if dist.is_initialized() else 1
    everyone = Mesh(list(range(size)))
    if not hasattr(source, "implements_iter_local"):  # as in vLLM's earlier releases
        if source.held_names() is not None:
            return {name: whole.clone() for name, whole in source}
        return {name: _share(whole, everyone) for name, whole in source}
    known = {meta.name: meta for meta in source.metadata}
    if source.implements_iter_local():
        return {name: _described(local, known[name]) for name, local in source.iter_local()}
    return {
        name: _share(whole, Mesh(list(known[name].owners or everyone.ranks)))
        for name, whole in source.iter_full()
    }


def _share(whole: torch.Tensor, mesh: Mesh) -> torch.Tensor:
    """A copy, since a source may use its memory again for the next tensor."""
    sharding = Sharding(mesh, [Shard(0) if whole.ndim else Replicate()])
    return distribute_tensor(whole.detach(), sharding, src_data_rank=None).clone()


def _described(local: torch.Tensor, meta: Any) -> torch.Tensor:
    if meta.placements is None:
        return local
    mesh = Mesh(torch.tensor(meta.owners).view(meta.mesh_shape).tolist())
    placements = [Shard(p.dim) if hasattr(p, "dim") else Replicate() for p in meta.placements]
    return ShardedTensor.from_local(local.detach(), Sharding(mesh, placements), shape=meta.shape)
