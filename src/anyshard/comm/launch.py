"""Starts the default process group: from torchrun's variables, or as a world of one."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterator

import torch.distributed as dist

from anyshard.errors import PeerTimeoutError, name_ranks
from anyshard.runtime import devices, settings


def start_default_group(device_type: str) -> None:
    backend = "gloo"
    if device_type != "cpu" and (own := devices.default_backend(device_type)) != "gloo":
        backend = f"cpu:gloo,{device_type}:{own}"
    store: dist.Store
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 and "MASTER_PORT" not in os.environ:
        store, rank, size = dist.HashStore(), 0, 1
    else:
        shared, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(
            _new_prefix(dist.PrefixStore("anyshard", shared), rank, size), shared
        )
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def _new_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A name that all ranks of this start of the job share, and no earlier start had.

    torchrun keeps its store when it restarts workers, and Gloo would connect to the dead ones'
    addresses in it. So rank 0 proposes a name, and confirms it when every rank has signed for it.
    A rank that signs for an old name is one too many, or never sees it confirmed.
    """
    name, is_counted = "", False
    if rank == 0:
        store.set("proposal", secrets.token_hex(8))
    for _ in _until_deadline():
        if store.check(["proposal"]) and (proposal := store.get("proposal").decode()) != name:
            name = proposal
            store.set(f"{name}/{rank}", "")
            is_counted = store.add(f"{name}/count", 1) <= size
        if rank == 0 and store.add(f"{name}/count", 0) == size:
            store.set(f"{name}/confirmed", "")
        if is_counted and store.check([f"{name}/confirmed"]):
            return name
    absent = [other for other in range(size) if not store.check([f"{name}/{other}"])]
    absent = absent if is_counted and absent else [0]
    raise PeerTimeoutError(
        f"{name_ranks(absent)} did not start the process group within {settings.timeout():g} s. "
        "Every rank must make the first mesh; ANYSHARD_TIMEOUT sets how long they wait",
        absent,
    )


def _until_deadline() -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < settings.timeout():
        yield
        time.sleep(min(0.002 + waited / 10, 0.25))
