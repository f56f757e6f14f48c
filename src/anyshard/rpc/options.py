"""`Options`: how a worker is set up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from types import ModuleType
from typing import Any

from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.rpc.device_maps import DeviceLike, DeviceMap, as_device
from anyshard.rpc.worker import WorkerInfo


def seconds(timeout: Any, name: str = "timeout") -> float:
    """A timeout as PyTorch's RPC spells it, where 0 is no limit."""
    value = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidTypeError(f"{name} must be a number of seconds: got {timeout!r}")
    if not value >= 0:
        raise InvalidValueError(f"{name} must be seconds, or 0 for no limit: got {timeout!r}")
    return float(value) or math.inf


@dataclass
class Options:
    """Settings for `init_rpc`, also called `TensorPipeRpcBackendOptions`. See docs/rpc.md."""

    _: KW_ONLY
    num_worker_threads: int = 16
    rpc_timeout: float = 60.0
    init_method: str = "env://"
    device_maps: dict[str, Any] = field(default_factory=dict)
    devices: list[Any] = field(default_factory=list)
    expose: Iterable[Any] = ()
    secret: str | bytes | None = field(default=None, repr=False)
    host: str | None = None
    trusted_network: bool = False
    max_message_bytes: int = (1 << 32) - 1
    max_queued_calls: int = 1 << 17
    dynamic: bool = False
    _transports: Any = field(default=None, repr=False)  # TensorPipe's, which mean nothing here
    _channels: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Checks and tidies the settings, which may have been assigned to since they were made."""
        for name, least in (
            ("num_worker_threads", 1),
            ("max_queued_calls", 1),
            ("max_message_bytes", 1 << 20),
        ):
            if type(value := getattr(self, name)) is not int or not least <= value < 1 << 46:
                raise InvalidValueError(f"{name} must be an integer from {least:,}: got {value!r}")
        seconds(self.rpc_timeout, "rpc_timeout")
        for name in ("trusted_network", "dynamic"):
            if not isinstance(value := getattr(self, name), bool):
                raise InvalidTypeError(f"{name} must be a bool: got {value!r}")
        is_one = isinstance(self.expose, str | ModuleType) or callable(self.expose)
        self.expose = [self.expose] if is_one else list(self.expose or ())
        self.set_devices(self.devices or [])
        given, self.device_maps = self.device_maps or {}, {}
        if not isinstance(given, Mapping):
            raise InvalidTypeError(f"device_maps must be a dict by worker name: got {given!r}")
        for to, entries in given.items():
            self.set_device_map(to, entries)

    def set_device_map(self, to: str, device_map: Mapping[DeviceLike, DeviceLike]) -> None:
        """Adds entries from this worker's devices to those of worker `to`. Replies go back."""
        name = to.name if isinstance(to, WorkerInfo) else to
        if not isinstance(name, str):
            raise InvalidTypeError(f"a device map is for a worker's name: got {to!r}")
        whole = DeviceMap().extended(self.device_maps.get(name, {}), name)
        pairs = whole.extended(device_map, name).pairs
        for source, target in pairs:
            if source.type == "meta" and target.type != "meta":
                raise InvalidValueError(
                    f"the device map for {name} has meta -> {target}, but a meta tensor has no data"
                )
        self.device_maps[name] = dict(pairs)

    def set_devices(self, devices: Iterable[DeviceLike]) -> None:
        """Accelerators whose streams are kept in order, beside those that the maps name."""
        self.devices = [as_device(device) for device in devices]
