"""Keeps a parameter that is used outside its unit's forward from mixing the ranks' batches.

There it is a shard, and a plain tensor beside it stands for a whole one that every rank has. A
batch is no such tensor. So a ShardedTensor parameter has a mark, `OWNER`, which passes to whatever
is computed from it. Where a marked tensor meets a plain one, the ranks compare:

| the result is | they compare                   | since otherwise                          |
| ------------- | ------------------------------ | ---------------------------------------- |
| sharded       | the plain tensor               | each shard would come from another batch |
| replicated    | the marked tensor's gradient   | the replicas would drift apart           |

A replicated result is right on each rank, but may differ between them. It is marked `PER_RANK`, and
counts as a plain tensor from then on.

Between passes, one rank alone may scale a shard or subtract a whole copy from it, as for a log. The
result then carries a checksum of the plain operand, `UNCOMPARED`, until the ranks combine its
shards.

We never see the operators of a DTensor. Only its gradient is compared, by `fsdp/dtensor_checks.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.comm.world import current_job
from anyshard.errors import MismatchError, UnsupportedError, name_ranks
from anyshard.geometry.from_torch import as_mesh
from anyshard.geometry.mesh import Mesh
from anyshard.move.checksums import checksum, queued_checksum
from anyshard.move.shards import Shards
from anyshard.runtime import autograd_private, operator_private, tensor_private
from anyshard.runtime.autograd_private import GradientCheck, add_gradient_check
from anyshard.runtime.phase import Phase
from anyshard.tensor import base
from anyshard.tensor.base import (
    OWNER,
    PER_RANK,
    UNCOMPARED,
    Args,
    Handler,
    Kwargs,
    ShardedBase,
    tensors_in,
)
from anyshard.tensor.local import is_replicated, is_sharded, local_part

_ADVICE = (
    "A parameter is whole only inside the forward of its own unit. Use it there, or leave it to "
    "the unit of the module that uses it, or register_fsdp_forward_method() the method that does"
)
_DIFFERENCES = ("sub", "rsub", "eq", "ne", "isclose")


def watching(handler: Handler) -> Handler:
    """Wraps an operator's handler with `_run_checked`, for operands that come from parameters."""

    def watched(func: Any, args: Args, kwargs: Kwargs) -> Any:
        for arg in args:
            if type(arg) is list or hasattr(arg, OWNER):
                return _run_checked(handler, func, args, kwargs)
        return handler(func, args, kwargs)

    return watched


@base.wraps_handlers
def _watching_results(func: Any, handler: Handler) -> Handler:
    """The wrapper for each operator. It skips those that optimizers use: in place, and on lists."""
    if _writes(func):
        return _counting_writes(handler)
    if base.name_of(func).startswith("_foreach_"):
        return handler
    if base.name_of(func) == "detach":  # a state dict has one for each parameter
        return lambda func, args, kwargs: base.with_mark_of(args[0], handler(func, args, kwargs))
    return watching(handler)


def _counting_writes(handler: Handler) -> Handler:
    def counted(func: Any, args: Args, kwargs: Kwargs) -> Any:
        targets = args[0] if type(args[0]) is list else args[:1]
        for target in (*targets, kwargs.get("out")):
            if hasattr(target, OWNER):
                current_job().component(base.ShardWrites).count += 1
                break
        return handler(func, args, kwargs)

    return counted


@functools.cache
def _writes(func: Any) -> bool:
    return bool(operator_private.written_arguments(func))


@functools.cache
def _is_factory(func: Any) -> bool:
    """Whether the operator uses only its operand's shape, like `zeros_like`.

    `to_empty` relies on `empty_like`'s marks.
    """
    name = base.name_of(func)
    return name != "empty_like" and (name.endswith("_like") or name.startswith("new_"))


def is_derived(x: torch.Tensor) -> bool:
    """Whether `x` was computed from a parameter, or is a view of one."""
    return hasattr(x, OWNER) and not tensor_private.is_marked_as_parameter(x)


def _run_checked(run: Handler, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs an operator on ShardedTensors, checks its plain operands, and marks its results."""
    tensors = tensors_in(args, kwargs)
    marked = [x for x in tensors if hasattr(x, OWNER) and is_sharded(x)]
    try:
        result = run(func, args, kwargs)
    except Exception as error:
        if marked and type(error) in (RuntimeError, NotImplementedError, AssertionError):
            _explain(error, tensors)
        raise
    phase = current_job().phase.current
    if not (marked and _is_use(func, tensors, phase)):
        return result

    owner, results = getattr(marked[0], OWNER), tensors_in([result], {})
    plain = [x for x in tensors if hasattr(x, PER_RANK) or not is_sharded(x)]
    writes_parameter = _writes(func) and tensor_private.is_marked_as_parameter(tensors[0])
    is_result_whole = all(map(is_replicated, results))
    # A parameter's replicas must stay the same.
    is_per_rank = bool(plain) and is_result_whole and not writes_parameter
    uncompared = [vars(x)[UNCOMPARED] for x in marked if UNCOMPARED in vars(x)]
    if is_result_whole:  # a reduction, which has combined the shards
        for x in marked:
            compare_deferred(x)
        uncompared = []
    if plain and results and not is_per_rank:
        if _must_compare_now(func, plain, tensors, phase):
            what = f"the tensor that {func} combines it with"
            _require_same(plain, _mesh_of(marked[0]), owner, what)
        elif phase is Phase.IDLE and not writes_parameter:
            uncompared += [queued_checksum(local_part(x)) for x in plain]
    has_graph = torch.is_grad_enabled() or (is_per_rank and autograd_private.in_custom_function())
    if plain and results and has_graph:
        _watch_gradients(tensors, owner, is_per_rank)

    for x in filter(is_sharded, results):
        vars(x).setdefault(OWNER, owner)
        if uncompared and not writes_parameter:
            vars(x)[UNCOMPARED] = functools.reduce(lambda a, b: a * 31 + b, uncompared)
        if is_per_rank:
            vars(x)[PER_RANK] = True
            vars(x)["_alignment"] = None  # which keeps it off the fast paths
    return result


def _is_recorded(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether autograd records an operator on these tensors."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _is_use(func: Any, tensors: Sequence[torch.Tensor], phase: Phase) -> bool:
    """Whether the operator computes with the parameter, as a model would."""
    if autograd_private.in_backward() and not torch.is_grad_enabled():  # a step of the backward
        return False
    if base.name_of(func).startswith("_foreach_"):
        return False
    if _is_factory(func):  # a recurrent model makes its first state like a parameter
        return phase in (Phase.FORWARD, Phase.BACKWARD)
    if not _writes(func) or _is_recorded(tensors):
        return True
    return hasattr(tensors[0], OWNER) and phase is not Phase.OPTIMIZER_STEP


def _must_compare_now(
    func: Any, plain: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor], phase: Phase
) -> bool:
    """Whether the ranks compare plain operands at once.

    Updates and logging may run on one rank alone.
    """
    if _is_recorded(tensors) or phase in (Phase.FORWARD, Phase.BACKWARD):
        return True
    if phase is Phase.OPTIMIZER_STEP or _writes(func):
        return False
    if base.name_of(func) in _DIFFERENCES and len({x.shape for x in tensors}) == 1:
        return False
    return any(x.ndim for x in plain)


def compare_deferred(x: torch.Tensor) -> None:
    """Before the ranks combine the shards of `x`, compares the plain operands that went into it."""
    if (operands := vars(x).get(UNCOMPARED)) is not None:
        what = "a tensor that it was combined with"
        _require_same([operands.cpu()], _mesh_of(x), getattr(x, OWNER), what)
        del vars(x)[UNCOMPARED]


def _mesh_of(x: Any) -> Mesh:
    return x._sharding.mesh if isinstance(x, ShardedBase) else as_mesh(x.device_mesh)


def _require_same(tensors: Sequence[torch.Tensor], mesh: Mesh, owner: str, what: str) -> None:
    """Raises on every rank of `mesh`, unless they all pass the same values. Collective."""
    job = current_job()
    if mesh.size() == 1 or job.rank not in mesh or torch.compiler.is_compiling():
        return
    digest = repr([(tuple(x.shape), checksum(local_part(x))) for x in tensors])
    group = job.group(tuple(sorted(mesh.ranks)))
    answers = group.run(f"the use of {owner}", lambda call: call.gather(digest, str))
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
        if not is_sharded(x):
            add_gradient_check(x, GradientCheck(_as_plain_gradient, owner))
        elif is_per_rank and hasattr(x, OWNER):
            check_gradient_of_replica(x)


def _as_plain_gradient(owner: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """A plain tensor's gradient is this rank's own. If it is sharded, errors name the cause."""
    if gradient is None or not is_sharded(gradient):
        return gradient
    if is_replicated(gradient):
        return local_part(gradient)
    vars(gradient).setdefault(OWNER, owner)
    return gradient


class _Replica(NamedTuple):
    """What a hook knows of a marked, replicated tensor, which it must not keep alive."""

    owner: str
    mesh: Mesh
    wrap: Callable[[torch.Tensor], torch.Tensor] | None = None  # for a gradient that is plain


def check_gradient_of_replica(x: torch.Tensor) -> None:
    """Has the ranks compare the gradient of `x`, a marked tensor of which each has all."""
    replica = _Replica(getattr(x, OWNER), _mesh_of(x))
    if isinstance(x, ShardedBase):
        cls, sharding, holding = type(x), x._sharding, x._shards.holding
        replica = replica._replace(wrap=lambda g: cls(g.shape, sharding, Shards([g], holding)))
    add_gradient_check(x, GradientCheck(_compare_gradient, replica))


def check_gradient_of_copy(whole: torch.Tensor, x: torch.Tensor) -> None:
    """For a copy of all of `x`, whose gradient is taken to be the same on every rank."""
    if whole.requires_grad and hasattr(x, OWNER) and not hasattr(x, PER_RANK):
        replica = _Replica(getattr(x, OWNER), _mesh_of(x))
        add_gradient_check(whole, GradientCheck(_compare_gradient, replica))


def _compare_gradient(replica: _Replica, gradient: torch.Tensor | None) -> torch.Tensor | None:
    # A gradient that a unit has reduced must not be compared: a leaf keeps its hook, and perhaps
    # only one rank gave it one.
    is_reduced = current_job().phase.is_delivering_gradients
    if gradient is None or is_reduced or not is_replicated(gradient):
        return gradient
    _require_same([gradient], replica.mesh, replica.owner, "its gradient")
    return gradient if replica.wrap is None or is_sharded(gradient) else replica.wrap(gradient)


@base.explains_errors
def _explain(error: Exception, tensors: Sequence[torch.Tensor]) -> None:
    """Adds to an operator's error which parameter it was given, and what would help."""
    if vars(error).get(OWNER):  # an operator that this one is made of has explained it
        return
    sharded = [x for x in tensors if is_sharded(x)]
    owners = list(dict.fromkeys(getattr(x, OWNER) for x in sharded if hasattr(x, OWNER)))
    entry = current_job().phase.innermost()
    optimizer = None if entry is None else entry.optimizer
    if owners:
        notes = [f"The operands come from {' and '.join(owners[:3])}"]
        if optimizer is None:
            notes.append(_ADVICE)
    elif optimizer is not None and (owner := _parameter_like(optimizer, sharded)) is not None:
        notes = [f"The optimizer is updating parameters of fully_shard, such as {owner}"]
    else:
        return
    if "Adafactor" in type(optimizer).__name__:
        notes.append(
            "Adafactor multiplies a row's statistics by a column's, which works on neither kind of "
            "shard. Use another optimizer, such as AdamW"
        )
    elif isinstance(error, UnsupportedError) and len(sharded) == len(tensors):
        notes.append("For DTensor's operators on parameters, use fully_shard(as_dtensor=True)")
    text = str(error).rstrip(".! \n") or "The operator failed"
    error.args = (". ".join([text, *notes]), *error.args[1:])
    vars(error)[OWNER] = True


def _parameter_like(optimizer: torch.optim.Optimizer, operands: Sequence[Any]) -> str | None:
    """Describes one of the optimizer's parameters, if possible one with an operand's shape."""
    marked = [p for group in optimizer.param_groups for p in group["params"] if hasattr(p, OWNER)]
    shapes = {x.shape for x in operands}
    alike = [p for p in marked if p.shape in shapes]
    return next((getattr(p, OWNER) for p in (*alike, *marked)), None)
