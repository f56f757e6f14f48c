"""`Backend`: a vLLM worker's `Receiver`, behind the steps of vLLM's weight updates."""

from __future__ import annotations

import logging
from typing import Any

import msgspec
import torch.distributed as dist
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from anyshard.geometry.mesh import Mesh
from anyshard.integrations.engines.options import InitInfo, UpdateInfo, parsed
from anyshard.integrations.engines.receiver import Receiver
from anyshard.integrations.engines.releases import require_release
from anyshard.integrations.engines.served import ServedModel
from anyshard.sync import Subscriber
from anyshard.sync.same_job import SameJobPublisher

OLDEST, NEWEST = (0, 32), (0, 36)


class Backend(WeightTransferEngine):  # type: ignore[misc]
    """The weight transfer engine that vLLM makes in each worker."""

    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.receiver = Receiver(logging.getLogger("vllm.anyshard"))

    @property
    def subscriber(self) -> Subscriber | None:
        return self.receiver.subscriber

    def parse_init_info(self, given: Any) -> InitInfo:
        return parsed(given, InitInfo, "init_info")

    def parse_update_info(self, given: Any) -> UpdateInfo:
        return parsed(given, UpdateInfo, "update_info")

    def init_transfer_engine(self, info: InitInfo) -> None:
        require_release("vllm", OLDEST, NEWEST)
        size, index = self.parallel_config.world_size, self.parallel_config.data_parallel_index
        first = dist.get_rank() // size * size
        if isinstance(info.address, SameJobPublisher):  # all its engines update as one
            first, size, index = 0, dist.get_world_size(), 0
        if info.name and index:
            info = msgspec.structs.replace(info, name=f"{info.name}/{index}")
        if self.model_config.enable_sleep_mode or isinstance(info.address, SameJobPublisher):
            info = msgspec.structs.replace(info, relay=False)
        self.receiver.connect(self._served, Mesh(list(range(first, first + size))), info)

    def _served(self) -> ServedModel:
        from anyshard.integrations.vllm.served import VllmModel  # which needs a known release

        return VllmModel(self.model, self.vllm_config, self.device)

    def start_weight_update(self) -> None:
        self.receiver.open_subscriber()

    def update_weights(self, update_info: Any) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, info: UpdateInfo) -> None:
        self.receiver.update(info)

    def finish_weight_update(self) -> None:
        self.receiver.commit()

    def shutdown(self) -> None:
        self.receiver.close()
