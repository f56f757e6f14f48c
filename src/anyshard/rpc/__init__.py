"""Calls between processes, with `torch.distributed.rpc`'s names. See docs/rpc.md."""

from anyshard.net.secure_channel import AuthenticationError
from anyshard.rpc import api, autograd, functions
from anyshard.rpc.api import (
    BackendType,
    get_rpc_timeout,
    get_worker_info,
    get_worker_infos,
    init_rpc,
    is_available,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from anyshard.rpc.collectives import all_gather, barrier
from anyshard.rpc.exposure import NotExposedError, expose
from anyshard.rpc.optimizer import DistributedOptimizer
from anyshard.rpc.options import Options
from anyshard.rpc.remote_module import RemoteModule
from anyshard.rpc.rref import RRef
from anyshard.rpc.serialize import register_type
from anyshard.rpc.worker import WorkerInfo, is_initialized

TensorPipeRpcBackendOptions = Options
_all_gather, _barrier, _wait_all_workers = all_gather, barrier, api._wait_all_workers
_is_current_rpc_agent_set, _get_current_rpc_agent = is_initialized, api._get_current_rpc_agent
_set_rpc_timeout = api._set_rpc_timeout

__all__ = [
    "AuthenticationError",
    "BackendType",
    "DistributedOptimizer",
    "NotExposedError",
    "Options",
    "RRef",
    "RemoteModule",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "all_gather",
    "autograd",
    "barrier",
    "expose",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_available",
    "is_initialized",
    "register_type",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
