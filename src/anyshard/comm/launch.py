"""Starts the default process group: from torchrun's variables, or as a world of one."""

import torch.distributed as dist

from anyshard.errors import explaining
from anyshard.net.rendezvous import job_store
from anyshard.runtime import devices


@explaining()
def start_default_group(device_type: str) -> None:
    backend = "gloo"
    if device_type != "cpu" and (own := devices.default_backend(device_type)) != "gloo":
        backend = f"cpu:gloo,{device_type}:{own}"
    store, rank, size = job_store()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
