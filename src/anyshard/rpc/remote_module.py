"""`RemoteModule`: a module that lives on another worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn

from anyshard.errors import InvalidValueError
from anyshard.rpc import api, worker
from anyshard.rpc.device_maps import as_device
from anyshard.rpc.exposure import called, expose
from anyshard.rpc.futures import Future
from anyshard.rpc.rref import RRef
from anyshard.rpc.serialize import register_type
from anyshard.rpc.worker import StateError
from anyshard.runtime import (
    operator_private,
)


class RemoteModule(nn.Module):
    """Makes `module_cls(*args, **kwargs)` on a worker that has exposed that class.

    `remote_device` is a worker and, by default the CPU, a device there: "trainer", "ps/cuda:0" or
    "rank:1/cpu". Calling this calls that module. It can be passed in calls.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: type[nn.Module],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.on, self.device = _parsed(remote_device)
        building = module_cls, tuple(args or ()), dict(kwargs or {}), self.device
        self.module_rref: RRef[nn.Module] = api.rpc_sync(self.on, _build, building)

    @staticmethod
    @expose
    def init_from_module_rref(remote_device: str, module_rref: RRef[nn.Module]) -> RemoteModule:
        """Another handle on a module that exists. Calls go to the RRef's owner."""
        return _handle([*_parsed(remote_device), module_rref])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_owner(api.rpc_sync, _forward, self._detour(), args, kwargs)

    def forward_async(self, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = self._on_owner(api.rpc_async, _forward, self._detour(), args, kwargs)
        return future

    def remote_parameters(self, recurse: bool = True) -> list[RRef[nn.Parameter]]:
        """What a `DistributedOptimizer` takes."""
        return list(self._on_owner(api.rpc_sync, _parameters, recurse))

    def get_module_rref(self) -> RRef[nn.Module]:
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        self._on_owner(api.rpc_sync, _train, mode)
        self.training = mode
        return self

    def _detour(self) -> str | None:
        """The device that tensors must be moved to there, if no device map takes them to it."""
        return None if self.device in self.module_rref._owner.requests.targets else self.device

    def _on_owner(self, call: Callable[..., Any], function: Any, *args: Any) -> Any:
        if self.module_rref._owner.has_ended:  # whoever has its name now lacks the module
            raise self.module_rref._owner.lost()
        return call(self.module_rref.owner(), function, (self.module_rref, *args))

    def __repr__(self) -> str:
        return f"RemoteModule({self.on}/{self.device})"

    def __getstate__(self) -> NoReturn:
        raise StateError("a RemoteModule can't be pickled or copied; it can be passed in a call")


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InvalidValueError(
            f"{name}() of a RemoteModule would not reach the module on its worker. Use "
            "remote_parameters(), or call a function there with get_module_rref()"
        )

    return refuse


for _name in {"_apply", *dir(nn.Module)} - {"eval", *vars(RemoteModule)}:
    if (_name == "_apply" or _name[0] != "_") and callable(getattr(nn.Module, _name)):
        setattr(RemoteModule, _name, _refusing(_name))


def _parsed(remote_device: Any) -> tuple[str, str]:
    where, _, device = str(remote_device).partition("/")
    rank = where.removeprefix("rank:")
    info = api.get_worker_info(int(rank) if rank != where and rank.isdecimal() else where)
    return info.name, str(as_device(device or "cpu"))


def _handle(parts: Sequence[Any]) -> RemoteModule:
    made = object.__new__(RemoteModule)
    nn.Module.__init__(made)
    made.on, made.device, made.module_rref = parts
    return made


register_type(RemoteModule, lambda each: (each.on, each.device, each.module_rref), _handle)


def _method(ref: RRef[nn.Module], name: str) -> Any:
    return worker.running().exposed.method(ref.local_value(), name)


@expose
def _build(kind: Any, args: Any, kwargs: Any, device: str) -> RRef[nn.Module]:
    if not isinstance(module := called(kind, *args, **kwargs), nn.Module):
        raise InvalidValueError(f"module_cls must make an nn.Module: it made a {type(module)}")
    return RRef(module.to(device))


@expose
def _forward(ref: RRef[nn.Module], device: str | None, args: Any, kwargs: dict[str, Any]) -> Any:
    _method(ref, "forward")
    if device is None:
        return ref.local_value()(*args, **kwargs)
    return _moved(ref.local_value()(*_moved(args, device), **_moved(kwargs, device)), "cpu")


def _moved(value: Any, device: str) -> Any:
    return operator_private.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


@expose
def _parameters(ref: RRef[nn.Module], recurse: bool) -> list[RRef[nn.Parameter]]:
    return list(map(RRef, _method(ref, "parameters")(recurse)))


@expose
def _train(ref: RRef[nn.Module], mode: bool) -> None:
    _method(ref, "train")(mode)
