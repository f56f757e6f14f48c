"""What is known about each worker, and the agent that this process runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from anyshard import patches
from anyshard.errors import AnyshardError
from anyshard.rpc.device_maps import DeviceMap


class StateError(AnyshardError, RuntimeError):
    """RPC, a future or an RRef is not in a state that allows this."""


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's name and rank. Either, or this, says where a call goes."""

    name: str
    id: int


class WorkerSetup(msgspec.Struct):
    """What a worker tells the others about itself when it joins.

    Give a new field a default, or workers of an earlier release can't be told why they don't fit.
    """

    name: str
    rank: int
    key: int  # its rank; or, where workers come and go, a number that no other has had
    world_size: int | None
    address: str  # of its secure channel
    unix_address: str  # at which it accepts byte streams from its own host
    tcp_address: str  # at which it accepts byte streams from other hosts
    trusts_network: bool
    max_message_bytes: int
    devices: list[str]  # all that it has
    listed_devices: list[str]  # Options.devices
    device_maps: dict[str, list[tuple[str, str]]]

    def device_map(self, to: str) -> DeviceMap:
        pairs = self.device_maps.get(to, ())
        return DeviceMap(tuple((torch.device(a), torch.device(b)) for a, b in pairs))


agent: Any = None  # an `Agent`, whose module imports this one


def running() -> Any:
    if agent is None:
        raise StateError("RPC is not running in this process: call rpc.init_rpc first")
    return agent


def is_initialized() -> bool:
    """Whether this process is a worker: between `init_rpc` and `shutdown`."""
    return agent is not None


def install(new: Any) -> None:
    global agent
    agent = new
    patches.AFTER_FORK.install(_forget_agent)


def _forget_agent() -> None:
    """In a forked child, which has none of the agent's threads."""
    global agent
    agent = None
