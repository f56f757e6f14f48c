"""Keeps a parameter that is used outside its unit's forward from mixing the ranks' batches.

There it is a shard, and a plain tensor beside it stands for a whole one that every rank has. A
batch is no such tensor. So the parameter's mark passes to what is computed from it, and where a
marked tensor meets a plain one, the ranks compare:

| the result is | they compare                   | since otherwise                          |
| ------------- | ------------------------------ | ---------------------------------------- |
| sharded       | the plain tensor, at once      | each shard would come from another batch |
| replicated    | the marked tensor's gradient   | the replicas would drift apart           |

A replicated result is right on each rank, but may differ between them. It is marked as *per rank*,
and counts as a plain tensor from then on.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from anyshard.comm.world import current_job
from anyshard.errors import MismatchError, UnsupportedError, name_ranks
from anyshard.geometry.from_torch import as_mesh
from anyshard.geometry.mesh import Mesh
from anyshard.move.shards import Shards
from anyshard.runtime import dtensor_private, patches, torch_private
from anyshard.tensor import base
from anyshard.tensor.base import OWNER, PER_RANK, Args, Handler, Kwargs, ShardedBase, tensors_in
from anyshard.tensor.dtensor import is_dtensor

_ADVICE = (
    "A parameter is whole only inside the forward of its own unit. Use it there, or leave it to "
    "the unit of the module that uses it, or register_fsdp_forward_method() the method that does"
)
_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def watching(handler: Handler) -> Handler:
    """`handler`, put through `guarded` whenever it may have a marked operand."""

    def watched(func: Any, args: Args, kwargs: Kwargs) -> Any:
        for arg in args:
            if type(arg) is list or hasattr(arg, OWNER):
                return guarded(handler, func, args, kwargs)
        return handler(func, args, kwargs)

    return watched


@base.wraps_handlers
def _watching_results(func: Any, handler: Handler) -> Handler:
    """Leaves the optimizers' operators alone: those in place, and on lists."""
    if _writes(func):
        return _counting(handler)
    if base.name_of(func).startswith("_foreach_"):
        return handler
    if base.name_of(func) == "detach":  # a state dict has one for each parameter
        return lambda func, args, kwargs: base.with_mark_of(args[0], handler(func, args, kwargs))
    return watching(handler)


def _counting(handler: Handler) -> Handler:
    def counted(func: Any, args: Args, kwargs: Kwargs) -> Any:
        if type(args[0]) is list or hasattr(args[0], OWNER):
            base.ShardWrites.count += any(hasattr(x, OWNER) for x in tensors_in(args[:1], {}))
        return handler(func, args, kwargs)

    return counted


@functools.cache
def _writes(func: Any) -> bool:
    return bool(torch_private.written_arguments(func))


@functools.cache
def _passes_marks(func: Any) -> bool:
    name = base.name_of(func)
    is_factory = name.endswith("_like") or name.startswith("new_")
    return name == "empty_like" or not (is_factory or name.startswith("_foreach_"))  # `to_empty`


def guarded(run: Handler, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs an operator on ShardedTensors or DTensors, checks it, and marks its results."""
    tensors = tensors_in(args, kwargs)
    marked = [x for x in tensors if hasattr(x, OWNER) and _is_distributed(x)]
    try:
        result = run(func, args, kwargs)
    except Exception as error:
        if marked and type(error) in (RuntimeError, NotImplementedError, AssertionError):
            _explain(error, tensors)
        raise
    if marked and _writes(func):
        base.ShardWrites.count += 1
    if not (marked and _is_use(func, tensors)):
        return result
    owner, results = getattr(marked[0], OWNER), tensors_in([result], {})
    own = [x for x in tensors if hasattr(x, PER_RANK) or not _is_distributed(x)]
    is_per_rank = bool(own) and all(map(is_whole, results))
    if own and results:
        is_drifting = _writes(func) and dtensor_private.is_parameter(tensors[0])
        is_per_rank &= not is_drifting  # a parameter's replicas must stay the same
        if not is_per_rank and _may_be_batches(func, own, tensors):
            what = f"the tensor that {func} combines it with"
            _require_same(own, _mesh_of(marked[0]), owner, what)
        if torch.is_grad_enabled() or (is_per_rank and dtensor_private.is_in_function()):
            _watch_gradients(tensors, owner, is_per_rank)
    for x in filter(_is_distributed, results):
        vars(x).setdefault(OWNER, owner)
        if is_per_rank:
            vars(x)[PER_RANK] = True
            if isinstance(x, ShardedBase):
                x._alignment = None  # which keeps it off the fast paths
    return result


def is_derived(x: torch.Tensor) -> bool:
    """Whether `x` was computed from a parameter, or is a view of one."""
    return hasattr(x, OWNER) and not dtensor_private.is_parameter(x)


def _is_distributed(x: torch.Tensor) -> bool:
    return isinstance(x, ShardedBase) or is_dtensor(x)


def is_whole(x: Any) -> bool:
    return all(p.is_replicate() for p in x.placements) if is_dtensor(x) else base.is_whole(x)


def _mesh_of(x: Any) -> Mesh:
    return x._sharding.mesh if isinstance(x, ShardedBase) else as_mesh(x.device_mesh)


def _local(x: torch.Tensor) -> torch.Tensor:
    if isinstance(x, ShardedBase):
        return x._shards.parts[0]
    return dtensor_private.dtensor_local(x) if is_dtensor(x) else x


def _activity() -> str | None:
    """Whether this thread is in a module's "forward" or an optimizer's "step": the inner one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _STEP:
            return "step"
        if frame.f_code.co_name == "forward":
            return "forward"
    return None


def is_updating() -> bool:
    """Whether an optimizer is at work on the parameters, rather than its closure."""
    return _activity() == "step" and not torch.is_grad_enabled()


def _is_recorded(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _is_use(func: Any, tensors: Sequence[torch.Tensor]) -> bool:
    """False for the steps of a backward, and outside a forward for factories and plain writes."""
    if torch_private.in_backward() and not torch.is_grad_enabled():
        return False
    if not _passes_marks(func):  # a recurrent model makes its first state like a parameter
        return not base.name_of(func).startswith("_foreach_") and _activity() == "forward"
    if not _writes(func) or _is_recorded(tensors):
        return True
    return hasattr(tensors[0], OWNER) and _activity() == "forward"


def _may_be_batches(
    func: Any, own: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]
) -> bool:
    """False for an update of the weights, whose plain tensors are such as rates and masks."""
    if _is_recorded(tensors):
        return True
    if (activity := _activity()) is not None:
        return activity == "forward"
    is_comparison = base.name_of(func) in ("sub", "rsub", "eq", "ne", "isclose")
    if is_comparison and len({x.shape for x in tensors}) == 1:  # with a whole copy of the weight
        return False
    return any(x.ndim for x in own)


def _require_same(tensors: Sequence[torch.Tensor], mesh: Mesh, owner: str, what: str) -> None:
    """Raises on every rank of `mesh`, unless they all pass the same values. Collective."""
    job, values = current_job(), [_local(x) for x in tensors]
    if mesh.size() == 1 or job.rank not in mesh or torch.compiler.is_compiling():
        return
    digest = xxhash.xxh3_64()
    with torch.no_grad():
        for x in values:
            digest.update(str(x.shape).encode())
            if not x.is_meta:
                dense = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
                digest.update(dense.view(-1).view(torch.uint8).numpy().data)
    group = job.group(tuple(sorted(mesh.ranks)))
    answers = group.run(f"the use of {owner}", lambda call: call.gather(digest.hexdigest(), str))
    if len(answers) > 1:
        sides = " and ".join(name_ranks(answer.ranks) for answer in answers[:2])
        raise MismatchError(
            f"{owner} is used outside that unit's forward, and {what} differs between {sides}, so "
            f"their batches would be mixed. {_ADVICE}"
        )


def _watch_gradients(tensors: Sequence[torch.Tensor], owner: str, is_per_rank: bool) -> None:
    for x in tensors:
        if not x.requires_grad or hasattr(x, PER_RANK):
            continue
        if not _is_distributed(x):
            _hook_once(x, _for_plain, owner)
        elif is_per_rank and hasattr(x, OWNER):
            _hook_once(x, _for_replicas, _Replica.of(x))


def _hook_once(x: torch.Tensor, function: Callable[..., Any], *args: Any) -> None:
    if all(
        getattr(hook, "func", None) is not function for hook in dtensor_private.gradient_hooks(x)
    ):
        hook = torch.utils.hooks.unserializable_hook(functools.partial(function, *args))
        torch_private.add_gradient_hook(x, hook)


def _for_plain(owner: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """A plain tensor's gradient is this rank's own. If it is sharded, errors name the cause."""
    if gradient is None or not _is_distributed(gradient):
        return gradient
    if is_whole(gradient):
        return _local(gradient)
    vars(gradient).setdefault(OWNER, owner)
    return gradient


class _Replica(NamedTuple):
    """What a hook knows of a marked, replicated tensor, which it must not keep alive."""

    owner: str
    mesh: Mesh
    leaf: int | None = None  # its id, if it is a leaf
    wrap: Callable[[torch.Tensor], torch.Tensor] | None = None  # for a gradient that is plain

    @staticmethod
    def of(x: torch.Tensor) -> _Replica:
        replica = _Replica(getattr(x, OWNER), _mesh_of(x), id(x) if x.is_leaf else None)
        if not isinstance(x, ShardedBase):
            return replica
        cls, sharding, holding = type(x), x._sharding, x._shards.holding
        return replica._replace(wrap=lambda g: cls(g.shape, sharding, Shards([g], holding)))


def _for_replicas(replica: _Replica, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None or not is_whole(gradient) or _is_backward_from(replica.leaf):
        return gradient
    _require_same([gradient], replica.mesh, replica.owner, "its gradient")
    return gradient if replica.wrap is None or _is_distributed(gradient) else replica.wrap(gradient)


def _is_backward_from(leaf: int | None) -> bool:
    """Whether a backward starts at this leaf, as when its unit hands it a reduced gradient.

    That must not be compared: a leaf keeps its hook, and perhaps only one rank gave it one.
    """
    stacks = () if leaf is None else (sys._getframe(), *patches.other_stacks().values())
    frames = (frame for stack in stacks for frame, _ in traceback.walk_stack(stack))
    calls = (frame for frame in frames if frame.f_code is torch.autograd.backward.__code__)
    return any(id(x) == leaf for call in calls for x in tensors_in([call.f_locals["tensors"]], {}))


def check_gradient_of_copy(whole: torch.Tensor, x: torch.Tensor) -> None:
    """For the plain copy of all of `x`, whose gradient is taken to be the same on every rank."""
    if whole.requires_grad and hasattr(x, OWNER) and not hasattr(x, PER_RANK):
        _hook_once(whole, _for_replicas, _Replica(getattr(x, OWNER), _mesh_of(x)))


@base.explains_errors
def _explain(error: Exception, tensors: Sequence[torch.Tensor]) -> None:
    """Adds to an operator's error which parameter it was given, and what would help."""
    sharded = [x for x in tensors if _is_distributed(x)]
    owners = dict.fromkeys(getattr(x, OWNER) for x in sharded if hasattr(x, OWNER))
    if owners:
        notes = [f"The operands come from {' and '.join(list(owners)[:3])}"]
        notes += [_ADVICE] * (_activity() != "step")
    elif (owner := _being_updated()) is not None:
        notes = [f"The optimizer was at {owner}"]
    else:
        return
    if isinstance(error, UnsupportedError) and len(sharded) == len(tensors):
        notes.append("For DTensor's operators on parameters, use fully_shard(as_dtensor=True)")
    text = str(error).rstrip(".! \n") or "The operator failed"
    if _ADVICE not in text and notes[0] not in text:
        error.args = (". ".join([text, *notes]), *error.args[1:])


def _being_updated() -> str | None:
    """The parameter that an optimizer has at hand. Its gradient and state are not marked."""
    if _activity() != "step":
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        for value in frame.f_locals.values():
            if isinstance(value, torch.Tensor) and hasattr(value, OWNER):
                return str(getattr(value, OWNER))
        if frame.f_code is _STEP:
            break
    return None
