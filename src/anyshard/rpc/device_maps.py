"""Device maps: where a tensor lands on the other side. Pure: nothing here touches a device."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

from anyshard.errors import InvalidTypeError, InvalidValueError

DeviceLike = int | str | torch.device

CPU = torch.device("cpu")


def as_device(value: DeviceLike, accelerator: str | None = None) -> torch.device:
    """One spelling for each device.

    An integer is an index of `accelerator`: by default the kind that PyTorch was built for, else
    CUDA. "cuda" is "cuda:0".
    """
    if isinstance(value, bool) or not isinstance(value, int | str | torch.device):
        raise InvalidTypeError(f"a device is an int, a str or a torch.device: got {value!r}")
    try:
        if isinstance(value, int):
            built_for = torch.accelerator.current_accelerator()
            device = torch.device(accelerator or (built_for.type if built_for else "cuda"), value)
        else:
            device = torch.device(value)
    except (RuntimeError, ValueError) as error:
        raise InvalidValueError(f"{value!r} is not a device: {error}") from None
    if isinstance(value, int) and device.index != value:  # torch keeps only 8 bits
        raise InvalidValueError(f"{value!r} is not a device: the index is too large")
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    return torch.device(device.type, device.index or 0)


def real_devices() -> list[str]:
    """The devices of this process, which is not made to initialise any."""
    kind = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if kind else 0
    return ["cpu", "meta", *(f"{kind.type}:{index}" for index in range(count) if kind)]


@dataclass(frozen=True)
class DeviceMap:
    """One-to-one, from a sender's devices to a receiver's."""

    pairs: tuple[tuple[torch.device, torch.device], ...] = ()

    def extended(
        self, entries: Mapping[DeviceLike, DeviceLike], to: str, accelerator: str | None = None
    ) -> DeviceMap:
        """With more entries. `to` names the receiver, for errors."""
        if not isinstance(entries, Mapping):
            raise InvalidTypeError(f"the device map for {to} must be a dict: got {entries!r}")
        pairs = list(self.pairs)
        for key, value in entries.items():
            source, target = as_device(key, accelerator), as_device(value, accelerator)
            for old_source, old_target in pairs:
                if (old_source == source) != (old_target == target):
                    raise InvalidValueError(
                        f"the device map for {to} must be 1-to-1, so that replies can come back: "
                        f"it has both {old_source} -> {old_target} and {source} -> {target}"
                    )
            if (source, target) not in pairs:
                pairs.append((source, target))
        return DeviceMap(tuple(pairs))

    def inverse(self) -> DeviceMap:
        """The map for replies."""
        return DeviceMap(tuple((target, source) for source, target in self.pairs))

    def resolve(self, device: torch.device) -> torch.device | None:
        """Where a tensor on `device` lands. None if it may not be sent."""
        for source, target in self.pairs:
            if source == device:
                return target
        return CPU if device.type == "cpu" else None

    def problems(
        self, sender: str, ours: Collection[str], receiver: str, theirs: Collection[str]
    ) -> list[str]:
        """A line for each entry that names a device which isn't in that side's `real_devices`."""
        return [
            f"{sender}'s device map for {receiver} has {pair[0]} -> {pair[1]}, "
            f"but {name} has no {device}: it has {_listed(real)}"
            for pair in self.pairs
            for name, real, device in ((sender, ours, pair[0]), (receiver, theirs, pair[1]))
            if str(device) not in real
        ]


class DeviceRoute:
    """Where tensors land in the requests from `caller` to `callee`, or in the replies to those."""

    def __init__(self, device_map: DeviceMap, caller: str, callee: str, is_reply: bool) -> None:
        self._map = device_map.inverse() if is_reply else device_map
        self._names = (caller, callee, is_reply)
        self._known: dict[torch.device, str] = {}
        self.targets = {"cpu", *(self.place(source) for source, _ in self._map.pairs)}

    def place(self, device: torch.device) -> str:
        """The receiver's device for a tensor on `device`. Raises if the map has none."""
        if device not in self._known:
            if (target := self._map.resolve(device)) is None:
                raise _unmapped(device, *self._names)
            self._known[device] = "meta" if device.type == "meta" else str(target)  # it has no data
        return self._known[device]


class UnmappedDeviceError(InvalidValueError, RuntimeError):
    """A tensor's device is not in the device map. It is a RuntimeError too, as in PyTorch."""


def _unmapped(device: torch.device, caller: str, callee: str, is_reply: bool) -> InvalidValueError:
    """The error for a tensor that `resolve` has no place for."""
    what = f"the reply from {callee} to {caller}" if is_reply else f"the request to {callee}"
    entry = f"<its device>: '{device}'" if is_reply else f"'{device}': <a device there>"
    return UnmappedDeviceError(
        f"{what} holds a tensor on {device}, which has no entry in the device map. Move it to "
        f"the CPU, or have {caller} call options.set_device_map({callee!r}, {{{entry}}}) "
        "before init_rpc"
    )


def _listed(devices: Iterable[str]) -> str:
    return ", ".join(device for device in devices if device != "meta")
