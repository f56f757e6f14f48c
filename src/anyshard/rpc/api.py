"""The functions of `anyshard.rpc`."""

from __future__ import annotations

import enum
import functools
import os
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from anyshard import patches, settings
from anyshard.errors import InvalidTypeError, InvalidValueError, explaining
from anyshard.net.addresses import Address
from anyshard.net.byte_stream import StreamEndpoint
from anyshard.net.rendezvous import Rendezvous
from anyshard.rpc import pool, worker
from anyshard.rpc.agent import Agent
from anyshard.rpc.autograd import leaves
from anyshard.rpc.collectives import all_gather, barrier
from anyshard.rpc.device_maps import real_devices
from anyshard.rpc.exposure import Exposed, name_of
from anyshard.rpc.futures import Future
from anyshard.rpc.joining.dynamic_group import DynamicGroup
from anyshard.rpc.joining.fixed_group import FixedGroup
from anyshard.rpc.joining.membership import Membership
from anyshard.rpc.options import Options, seconds
from anyshard.rpc.rref import RRef
from anyshard.rpc.worker import StateError, WorkerInfo, WorkerSetup

To = str | int | WorkerInfo

_LEAST_START = 2.0  # seconds for workers to meet, however short the timeout of calls

_changing = threading.Lock()  # held while RPC starts or shuts down
_memberships: dict[Agent, Membership] = {}
_running: Callable[[], Agent] = worker.running


class BackendType(enum.Enum):
    """There is one backend. PyTorch's name for its own is accepted."""

    TENSORPIPE = "TENSORPIPE"


def is_available() -> bool:
    return True


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Options | None = None,
    *,
    secret: str | bytes | None = None,
) -> None:
    """Makes this process a worker. With a `world_size` it is collective, and waits for them all.

    `rank` and `world_size` default to torchrun's variables, or else the process group's. With no
    size from anywhere, or with `Options(dynamic=True)`, workers join and leave when they like. A
    wait ends after the options' `rpc_timeout`, or `ANYSHARD_TIMEOUT` if they leave that alone.
    """
    options = Options() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, Options):
        raise InvalidTypeError(f"rpc_backend_options must be anyshard.rpc.Options: got {options!r}")
    options.check()
    if not isinstance(name, str) or not 0 < len(name) < 128 or not name.isprintable():
        raise InvalidValueError(f"a worker's name is 1 to 127 printable characters: got {name!r}")
    if backend is not None and str(getattr(backend, "name", backend)).upper() != "TENSORPIPE":
        raise InvalidValueError(f"backend must be None, as there is only one: got {backend!r}")
    rank, world_size = _rank_and_size(options, rank, world_size)
    timeout = max(seconds(options.rpc_timeout), _LEAST_START)
    if options.rpc_timeout in (0, Options.rpc_timeout):
        timeout = settings.timeout()
    exposed = Exposed(options.expose, name)
    with _changing, explaining(), ExitStack() as undo:
        if worker.agent is not None:
            raise StateError(f"RPC is running already, as {worker.agent.name}: call shutdown first")
        kind = DynamicGroup if world_size is None else FixedGroup
        membership = kind(options.secret if secret is None else secret, options, timeout)
        undo.callback(membership.channel.close)
        rendezvous = Rendezvous(
            options.init_method, rank, membership.channel.keys.is_local, membership.deadline
        )
        undo.callback(rendezvous.close)
        address = Address.parse(
            membership.channel.listen(str(Address(options.host or rendezvous.host, 0)))
        )
        if address.is_wildcard:
            address = address._replace(host=rendezvous.host)
        endpoint = StreamEndpoint(address.host)
        undo.callback(endpoint.close)
        maps = {
            to: [(str(a), str(b)) for a, b in m.items()] for to, m in options.device_maps.items()
        }
        own = WorkerSetup(
            name=name,
            rank=rank,
            key=secrets.randbits(62) if world_size is None else rank,
            world_size=world_size,
            address=str(address),
            unix_address=endpoint.unix_address,
            tcp_address=endpoint.tcp_address,
            trusts_network=options.trusted_network,
            max_message_bytes=options.max_message_bytes,
            devices=real_devices(),
            listed_devices=list(map(str, options.devices)),
            device_maps=maps,
        )
        patches.AT_EXIT.install(_stop_at_exit)
        leaves.start_noting_ddp_modules()
        undo.callback(leaves.undo_patches)
        agent = Agent(own, membership.channel, endpoint, exposed, options)
        undo.callback(_stop, agent)
        _memberships[agent] = membership
        membership.join(agent, own, rendezvous)
        undo.pop_all()


def _rank_and_size(options: Options, rank: Any, world_size: Any) -> tuple[int, int | None]:
    query = parse_qs(urlparse(str(options.init_method)).query)

    def found(key: str, given: Any, of_group: Callable[[], int]) -> int | None:
        if given is None or given == -1:
            text = query[key][0] if key in query else os.environ.get(key.upper(), "")
            if not text and not dist.is_initialized():
                return None
            given = int(text) if text.isdecimal() else text or of_group()
        if type(given) is not int:
            raise InvalidTypeError(f"{key} must be an integer: got {given!r}")
        return given

    if options.dynamic and world_size not in (None, -1):
        raise InvalidValueError(f"a dynamic group has no world_size: got {world_size!r}")
    size = None if options.dynamic else found("world_size", world_size, dist.get_world_size)
    if (own := found("rank", rank, dist.get_rank)) is None:
        raise InvalidValueError("init_rpc needs rank: pass it, set RANK or start under torchrun")
    if not 0 <= own < (1 << 62 if size is None else size):
        bound = "" if size is None else f" to below world_size {size}"
        raise InvalidValueError(f"rank must be from 0{bound}: got {own}")
    return own, size


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Stops this worker. Collective if `graceful`: it serves until all workers and calls are done.

    Where workers come and go, it waits only for the calls that this one has made or taken.
    Raises PeerError if a fixed group has lost a worker, and PeerTimeoutError after `timeout` (0 is
    no limit). RPC is stopped either way, and `init_rpc` may be called again.
    """
    limit = seconds(timeout)
    if graceful and pool.is_serving():
        raise StateError("a graceful shutdown inside a call or callback would wait for itself")
    agent = _running()
    try:
        if graceful:
            with _changing:
                closing = _running().closing
                (closing.await_own if agent.members.is_dynamic else closing.await_all)(limit)
    finally:
        _stop(agent)


def _stop(agent: Agent) -> None:
    try:
        if (membership := _memberships.pop(agent, None)) is not None:
            membership.close()
    finally:
        agent.close()
        if worker.agent is agent:
            worker.install(None)
            leaves.undo_patches()


def _stop_at_exit() -> None:
    if worker.agent is not None:
        shutdown(graceful=False)


def get_worker_info(worker_name: To | None = None) -> WorkerInfo:
    """A worker's name and rank; by default, this one's."""
    agent = _running()
    return agent.find(agent.rank if worker_name is None else worker_name).info


def get_worker_infos() -> list[WorkerInfo]:
    """All the workers, by rank. Where they come and go, those that are here now."""
    return _running().get_worker_infos()


def get_rpc_timeout() -> float:
    """The default timeout of a call, in seconds."""
    return _running().rpc_timeout


def rpc_sync(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1.0,
) -> Any:
    """Runs `func(*args, **kwargs)` on worker `to`, and returns its result or raises its error.

    `timeout` is in seconds: -1 is the options' `rpc_timeout`, and 0 is no limit.
    """
    return _call("rpc_sync", to, func, args, kwargs, timeout)


def rpc_async(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1.0,
) -> Future[Any]:
    """Like `rpc_sync`, but returns a future. The arguments may be changed once it has returned."""
    future: Future[Any] = _call("rpc_async", to, func, args, kwargs, timeout)
    return future


def remote(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1.0,
) -> RRef[Any]:
    """Like `rpc_async`, but the result stays on `to`. An error is raised where it is used."""
    ref: RRef[Any] = _call("rpc_remote", to, func, args, kwargs, timeout)
    return ref


def _call(kind: str, to: To, func: Any, args: Any, kwargs: Any, timeout: float) -> Any:
    agent = _running()
    return agent.way(kind)(agent.find(to), *_named_call(func, args, kwargs), agent.seconds(timeout))


def _named_call(func: Any, args: Any, kwargs: Any) -> tuple[str, Sequence[Any], dict[str, Any]]:
    """A call as a function's name, with all that was bound to it among the arguments."""
    args, kwargs = () if args is None else args, {} if kwargs is None else kwargs
    if not isinstance(args, (tuple, list)):
        raise InvalidTypeError(f"args must be a tuple, as in args=(x,): got {type(args).__name__}")
    if type(kwargs) is not dict and not isinstance(kwargs, Mapping):
        raise InvalidTypeError(f"kwargs must be a dict: got {type(kwargs).__name__}")
    if type(func) is not FunctionType:
        if isinstance(func, functools.partial):
            return _named_call(func.func, (*func.args, *args), {**func.keywords, **kwargs})
        bound = getattr(func, "__self__", None)
        if not isinstance(bound, type | ModuleType | None):
            func, args = getattr(type(bound), func.__name__), (bound, *args)
    return name_of(func), args, dict(kwargs)


# PyTorch's private spellings, which libraries that are built on its RPC use.
_all_gather, _barrier = all_gather, barrier
_is_current_rpc_agent_set, _get_current_rpc_agent = worker.is_initialized, _running


def _wait_all_workers(timeout: float = 0) -> None:
    barrier(timeout=timeout)


def _set_rpc_timeout(timeout: float) -> None:
    _running().set_rpc_timeout(timeout)
