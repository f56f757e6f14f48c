"""The c10d groups that meshes hand to users. None of our own data moves on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
import xxhash

from anyshard.comm.call import Call, Ranks
from anyshard.comm.world import current_job, default_backends, gloo_settings
from anyshard.errors import InvalidValueError
from anyshard.runtime import (
    c10d_private,
    devices,
)


class BackendChoice(NamedTuple):
    """A mesh axis's choice of backend. None stands for the default."""

    name: str | None = None
    options: Any = None

    @staticmethod
    def read(choice: Any) -> BackendChoice:
        """From PyTorch's forms: a name, options, or both in a tuple."""
        if isinstance(choice, Sequence) and not isinstance(choice, str):
            return BackendChoice(*choice)
        return BackendChoice(choice) if isinstance(choice, str) else BackendChoice(None, choice)


_made: dict[tuple[Ranks, str, Any], dist.ProcessGroup] = {}


def group_of(ranks: Ranks, device_type: str, backend: BackendChoice) -> dist.ProcessGroup:
    """The group of `ranks`, numbered in that order. Collective among them the first time."""
    job, default = current_job(), dist.get_backend()
    if not (name := backend.name):
        name = (
            default if device_type in default_backends() else devices.default_backend(device_type)
        )
    if ranks == job.everyone and name == default and backend.options is None:
        assert dist.group.WORLD is not None
        return dist.group.WORLD
    key = ranks, name, backend.options
    if key not in _made or not c10d_private.is_registered(_made[key]):
        if ":" not in name and not dist.is_backend_available(name):
            raise InvalidValueError(f"the backend {name!r} is not available in this PyTorch")
        _made[key] = _create(ranks, name, backend.options, device_type)
    return _made[key]


def _create(ranks: Ranks, backend: str, options: Any, device_type: str) -> dist.ProcessGroup:
    # Members of a group have made equally many of the same ranks, whatever else each has made.
    twins = sum(
        key[0] == ranks and c10d_private.is_registered(group) for key, group in _made.items()
    )
    name = f"anyshard:{xxhash.xxh3_64_hexdigest(repr((ranks, backend)).encode())}:{twins}"
    if len(ranks) == 1 or dist.get_backend() == "fake":
        return c10d_private.registered_group(ranks, backend, options, dist.HashStore(), name)

    def connect(call: Call) -> dist.ProcessGroup:
        call.agree({"order of ranks": str(ranks), "backend": backend})
        store = call.new_store(call.new_token())
        with gloo_settings(call.channel.connections.host, device_type):
            return call.channel.watch(
                ranks, lambda: c10d_private.registered_group(ranks, backend, options, store, name)
            )

    return current_job().group(tuple(sorted(ranks))).run("the creation of a mesh's group", connect)
