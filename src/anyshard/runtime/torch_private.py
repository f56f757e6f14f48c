"""Uses of private PyTorch names. Tests fail when one of them changes."""

from __future__ import annotations

import operator
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.autograd import profiler
from torch.distributed import distributed_c10d as c10d
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils import _python_dispatch
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_types

# Tensors and groups.


disabled_torch_function: Any = torch._C._disabled_torch_function_impl
inference_mode: Any = torch._C._InferenceMode  # the public one costs as much as a small copy
foreach_copy: Callable[[list[torch.Tensor], list[torch.Tensor]], Any] = torch._foreach_copy_


def chunk_cat(tensors: list[torch.Tensor], rows: torch.Tensor) -> None:
    """Pads each tensor's dim 0 to a multiple of `len(rows)`, and puts its ith piece in row i."""
    torch._chunk_cat(tensors, 0, len(rows), out=rows)


def profiler_range(name: str) -> AbstractContextManager[Any]:
    """A named range, if a profiler is running: `record_function` costs 10 us even when none is."""
    return torch.profiler.record_function(name) if profiler._is_profiler_enabled else nullcontext()


def shared_fd(storage: torch.UntypedStorage) -> int | None:
    """The file behind a CPU storage after `share_memory_()`. The storage keeps it open."""
    if not storage.is_shared():
        return None
    try:
        fd: int = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:  # shared by a file's name
        return None
    return fd if fd >= 0 else None


IpcHandle = tuple[bytes, int, int, bytes, int, bytes, bool]


def ipc_handle(storage: torch.UntypedStorage) -> IpcHandle:
    """What one other process needs to map a CUDA storage, which stays valid until it lets go."""
    handle: IpcHandle = storage._share_cuda_()[1:]
    return handle


def open_ipc_handle(handle: IpcHandle, device: torch.device | None) -> torch.Tensor | None:
    """The bytes of the storage, which is on `device`. None if they are out of reach."""
    storages: Any = torch.UntypedStorage
    if device is not None:
        with suppress(RuntimeError):
            data = torch.empty(0, dtype=torch.uint8, device=device)
            return data.set_(storages._new_shared_cuda(device.index, *handle))
    release_ipc_handle(handle)
    return None


def release_ipc_handle(handle: IpcHandle) -> None:
    """For a handle that will not be opened, which would otherwise hold its memory for good."""
    storages: Any = torch.UntypedStorage
    with suppress(RuntimeError, AttributeError):  # as in a build without CUDA
        storages._release_ipc_counter_cuda(*handle[3:5])


def default_store() -> dist.Store:
    return c10d._get_default_store()


def registered_group(
    ranks: Sequence[int], backend: str, options: Any, store: dist.Store, name: str
) -> dist.ProcessGroup:
    """A group that c10d knows, made by its members alone under a name that they choose.

    `dist.new_group` can't do this: it names groups by counting them, so all ranks must make all.
    """
    world: Any = dist.group.WORLD
    bound = world.bound_device_id
    world.bound_device_id = None  # or c10d splits the world's communicator, which needs every rank
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            list(ranks),
            dist.Backend(backend),
            store,
            c10d.GroupName(name),
            backend_options=options,
            timeout=c10d._get_default_timeout(dist.Backend(backend)),
            group_desc="anyshard_mesh",
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    assert isinstance(group, dist.ProcessGroup)
    return group


def is_registered(group: dist.ProcessGroup) -> bool:
    """False once the group has been destroyed."""
    return group in c10d._world.pg_map


def standalone_group(
    backend: str,
    device: torch.device,
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    host: str = "127.0.0.1",
    is_lazy: bool = False,
) -> dist.ProcessGroup:
    """A Gloo, NCCL or XCCL group that needs no default group, and that c10d does not list."""
    made_by = getattr(
        c10d, "ProcessGroupGloo" if backend == "gloo" else f"ProcessGroup{backend.upper()}"
    )
    if backend == "gloo":
        # A lazy device connects two ranks when they first talk, not every pair at once.
        interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        options = made_by._Options()
        options._timeout = timeout
        options._devices = [
            made_by.create_device(interface=name, lazy_init=is_lazy) for name in interfaces
        ] or [made_by.create_device(hostname=host, lazy_init=is_lazy)]
        engine = made_by(store, rank, size, options)
    else:
        options = made_by.Options()
        options._timeout = timeout
        # This setting, read only here, does without NCCL's watchdog, which would end the process at
        # a failure. It also makes a work's `wait` block the host: see `follow`.
        with _variable("TORCH_NCCL_BLOCKING_WAIT", "1"):
            engine = made_by(store, rank, size, options)
    kind = dist.Backend.backend_type_map[backend]
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, engine)
    return group


_environment_lock = threading.Lock()


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    with _environment_lock:
        before, os.environ[name] = os.environ.get(name), value
        try:
            yield
        finally:
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before


def batched(group: Any, device: torch.device, launch: Callable[[], object]) -> Any:
    """Runs the sends and receives that `launch` starts as one batch, and returns its work."""
    group._start_coalescing(device)
    launch()
    return group._end_coalescing(device)


def follow(work: Any) -> None:
    """Has the current stream wait for a work of a `standalone_group`, and the host not."""
    try:
        work.block_current_stream()
    except RuntimeError:  # a backend without it
        work.wait()


def _in_stream(options: Any, op: Any = None) -> Any:
    """Options with which an accelerator runs a collective on the current stream, like a kernel."""
    options.asyncOp = False
    if op is not None:
        options.reduceOp = op
    return options


def all_gather_single(group: Any, whole: torch.Tensor, own: torch.Tensor) -> Any:
    return group._allgather_base(whole, own, _in_stream(c10d.AllgatherOptions()))


def reduce_scatter_single(group: Any, own: torch.Tensor, whole: torch.Tensor, op: Any) -> Any:
    return group._reduce_scatter_base(own, whole, _in_stream(c10d.ReduceScatterOptions(), op))


def all_reduce_single(group: Any, tensor: torch.Tensor, op: Any) -> Any:
    return group.allreduce([tensor], _in_stream(c10d.AllreduceOptions(), op))


class _Marker(list[Any]):
    """An empty list that can be watched."""


def at_destruction(callback: Callable[[], None]) -> None:
    """Has `dist.destroy_process_group()` call `callback`, when it clears c10d's registry."""
    marker = c10d._world.tags_to_pg.setdefault("anyshard", _Marker())
    weakref.finalize(marker, callback).atexit = False


# Operators.

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
foreach_norm: Callable[..., list[torch.Tensor]] = torch._foreach_norm  # type: ignore[assignment]


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Lets optimizers and gradient clipping choose their list operators for this exact class."""
    lists: list[Any] = [_optimizer_types, _clipping_types]
    for types in lists:
        types.append(cls)


def operator_name(func: Any) -> str:
    """Such as "aten::add_", whichever overload `func` is."""
    name: str = func._schema.name
    return name


def written_arguments(func: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that `func` writes to."""
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def named_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call by name, with the defaults that dispatch leaves out."""
    declared = func._schema.arguments
    named = {argument.name: argument.default_value for argument in declared}
    return named | dict(zip(named, args, strict=False)) | kwargs


def direct(func: Any) -> Any:
    """The quickest way to call `func`: the tensor method, where that takes the same arguments."""
    name, overload = func._schema.name.removeprefix("aten::"), func._schema.overload_name
    if name != "where" and (overload in ("", "Tensor") or name.startswith("lerp")):
        return getattr(torch._C.TensorBase, name, func._op)
    return func._op


def operations_so_far() -> int:
    """How many operations this rank has started on the default group; 0 if that doesn't count."""
    group: Any = torch.distributed.group.WORLD
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


@contextmanager
def lazy_bits() -> Iterator[None]:
    """Inside `__torch_dispatch__`, makes operators heed a tensor's conjugate and negative bits."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        yield


def cpu_generator_state() -> tuple[torch.Tensor, torch.Tensor]:
    """A state for a CPU generator, and a view of its 624 words, which may be overwritten."""
    state = torch.Generator().manual_seed(0).get_state()
    return state, state.view(torch.int64)[3:627]


def wrap_trunc_normal(decorator: Callable[[Any], Any]) -> None:
    """Decorates what `torch.nn.init.trunc_normal_` calls, however that was imported."""
    torch.nn.init._no_grad_trunc_normal_ = decorator(torch.nn.init._no_grad_trunc_normal_)


def wrap_total_norm(decorator: Callable[[Any], Any]) -> None:
    """Decorates what `clip_grad_norm_` calls for the norm, however that was imported."""
    torch.nn.utils.clip_grad._get_total_norm = decorator(torch.nn.utils.clip_grad._get_total_norm)


def wrap_compiled_data(decorator: Callable[[Any], Any]) -> None:
    """Decorates what a graph that `torch.compile` runs eagerly calls for `tensor.data`."""
    module: Any = torch._C._autograd
    module._get_data_attr = decorator(module._get_data_attr)


def add_gradient_hook(tensor: Any, hook: Callable[[Any], Any]) -> None:
    """As `register_hook`, which does nothing on a leaf that had hooks before it was swapped."""
    tensor.register_hook(hook)
    if tensor.is_leaf:
        tensor._backward_hooks = tensor._backward_hooks


# Autograd and modules.

F = TypeVar("F", bound=Callable[..., Any])
SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def uncompiled(function: F) -> F:
    """Keeps `torch.compile` out of a function, and keeps the function's type."""
    wrapper: F = torch.compiler.disable(function)
    return wrapper


def never_compiled(function: F) -> F:
    """As `uncompiled`, at no cost for each call; but only for what compiled code doesn't call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_backward_awaited(other_stacks: Iterable[FrameType]) -> bool:
    """Whether this thread, or one with such an innermost frame, is in a call of `backward`."""
    waiting = torch.autograd.graph._engine_run_backward.__code__
    stacks = map(traceback.walk_stack, (None, *other_stacks))
    return any(frame.f_code is waiting for stack in stacks for frame, _ in stack)


def backward_fills_every_grad() -> bool:
    """False in `torch.autograd.grad` and in `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the present backward ends. If that fails, `callback` is just dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply` without its checks for `torch.func`, which must be off."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def backward_number() -> int:
    return torch._C._current_graph_task_id()


def will_run(node: Any) -> bool:
    """Whether the present backward runs a node, or returns the gradient that reaches it."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # as it does for a leaf among the inputs of `torch.autograd.grad`
        return True


def next_node_number() -> int:
    """Autograd numbers a thread's nodes in the order in which they are made."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost `saved_tensors_hooks` in force."""
    hooks: SavedTensorHooks | None = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def as_transparent(pack: Callable[[torch.Tensor], Any], outer: SavedTensorHooks | None) -> Any:
    """A pack hook that selective checkpointing looks past. PyTorch 2.16's refuses any other."""
    hook: Any = partial(pack)
    hook._checkpoint_internal, hook._user_hooks = True, outer
    return hook


def version(tensor: torch.Tensor) -> int:
    """A count of writes in place."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


versions_of: Callable[[Iterable[torch.Tensor]], Iterable[int]]
versions_of = partial(
    map, operator.attrgetter("_version")
)  # quicker, but not for inference tensors


def is_sole_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor is on this one's storage."""
    # The storage's Python object counts as a user too.
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) == 2


def copy_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


as_subclass: Callable[[type[torch.Tensor], torch.Tensor], torch.Tensor]
as_subclass = torch.Tensor._make_subclass  # a leaf on the same memory, with the same version
as_plain: Callable[[torch.Tensor], torch.Tensor] = partial(as_subclass, torch.Tensor)
PARAMETER_MARK = "_is_param"
# These take a module's `__dict__`.
parameters_in = operator.itemgetter("_parameters")
parameters_and_children = operator.itemgetter("_parameters", "_modules")

# These pass by the wrappers of a tensor's class.
get_data: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.data.__get__  # type: ignore[attr-defined]
set_data: Callable[[torch.Tensor, torch.Tensor], None] = torch.Tensor.data.__set__  # type: ignore[attr-defined]
set_requires_grad: Callable[[torch.Tensor, bool], None] = torch.Tensor.requires_grad.__set__  # type: ignore[attr-defined]
keeping_version: Callable[[torch.Tensor], AbstractContextManager[Any]]
keeping_version = torch.autograd._unsafe_preserve_version_counter


def detach_in_place(tensor: torch.Tensor) -> None:
    with torch._C._DisableTorchDispatch():  # DTensor has no rule for it
        torch.Tensor.detach_(tensor)


def mark_as_parameter(subclass: Any) -> None:
    """Makes an instance of a tensor subclass pass for an `nn.Parameter`, leaf or not."""
    subclass._is_param = True


def outside_modes() -> AbstractContextManager[Any]:
    """Hides operators from `torch.func`, and from modes such as selective checkpointing's."""
    if torch._C._len_torch_dispatch_stack() or in_transform():
        return _outside_modes()
    return nullcontext()


@contextmanager
def _outside_modes() -> Iterator[None]:
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    with _python_dispatch._disable_current_modes(), temporarily_clear_interpreter_stack():
        yield


in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage
may_hook_saved_tensors: Callable[[], bool] = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]


Counters = dict[tuple[str, str], Callable[[], int]]


def operation_counters(among: Callable[[Any], bool] = lambda ranks: True) -> Counters:
    """For c10d's groups, by name and device type: how many operations this rank has started.

    `among` chooses groups by their ranks.
    """
    counters: Counters = {}
    for group, name in list(c10d._world.pg_names.items()):
        for device in (
            group._device_types if among(c10d._world.pg_group_ranks.get(group, ())) else ()
        ):
            with suppress(RuntimeError):  # not every backend counts
                backend: Any = group._get_backend(device)
                backend._get_sequence_number_for_group()
                counters[name, device.type] = backend._get_sequence_number_for_group
    return counters


# Futures.

AnyFuture: Any = torch._C.Future  # what `then` and `collect_all` return; no `torch.futures.Future`


def raise_on_wait(future: torch.futures.Future[Any], check: Callable[[Any], None]) -> None:
    """Has PyTorch's own waits, such as `wait_all`, call `check` on the future's result."""
    future._set_unwrap_func(check)
