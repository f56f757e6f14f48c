"""Moves of one tensor, among the ranks of its two shardings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from anyshard.comm.background import Work
from anyshard.comm.call import Call, Ranks
from anyshard.comm.device_mesh import device_of
from anyshard.comm.world import current_job
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.geometry.box import Shape, as_int
from anyshard.geometry.from_torch import as_mesh
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move import aliases
from anyshard.move.dtypes import dtype_name, make_move, named_dtype
from anyshard.move.program import Program, accelerator_of
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.tensor import dtensor, gradients
from anyshard.tensor.local import as_local, check_readable, check_writable
from anyshard.tensor.sharded import ShardedTensor, as_sharding, fit


def reshard(
    tensor: torch.Tensor,
    sharding: Sharding,
    *,
    async_op: bool = False,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
) -> Any:
    """A new `ShardedTensor` with the values of a ShardedTensor or DTensor. Differentiable.

    Collective among the ranks of the two shardings, whose meshes may be the same, overlapping or
    disjoint. With `async_op=True` it returns a handle, whose `wait()` gives the tensor.
    """
    if not isinstance(sharding, Sharding):
        raise InvalidTypeError(f"expected Sharding(mesh, placements), not {sharding!r}")
    if dtensor.is_dtensor(tensor):
        tensor = gradients.from_dtensor(tensor)
    if not isinstance(tensor, ShardedTensor):
        raise InvalidTypeError(
            f"reshard takes a ShardedTensor or a DTensor, not {type(tensor).__name__}; "
            "shard a plain tensor with distribute_tensor"
        )
    return redistribute(tensor, sharding, None, async_op, max_buffer_bytes)


def redistribute(
    x: ShardedTensor, mesh: Any, placements: Sequence[Any] | None, async_op: bool, cap: int
) -> Any:
    shape, origin = x.shape, x.sharding
    mesh = mesh if isinstance(mesh, Sharding) else as_mesh(mesh)

    def target() -> _Target:
        sharding, holding = fit(as_sharding(mesh, placements), shape)
        return _Target(sharding, Shards.empty(holding, x.dtype, device_of(sharding.mesh, x.device)))

    def result(done: _Target) -> ShardedTensor:
        return gradients.attach(
            [x],
            lambda: ShardedTensor(shape, done.sharding, done.shards),
            lambda gradient: [gradients.conform(gradient, origin)],
        )

    destination = mesh.mesh if isinstance(mesh, Sharding) else mesh
    outcome = _move("reshard", x, destination, target, cap, async_op)
    return outcome.map(result) if isinstance(outcome, Work) else result(outcome)


def full_tensor(x: ShardedTensor, grad_placements: Sequence[Any] | None) -> torch.Tensor:
    mesh = x.sharding.mesh
    whole: ShardedTensor = x.redistribute(mesh, [Replicate()] * mesh.ndim)
    return whole.to_local(grad_placements=grad_placements)


def gather(x: ShardedTensor, dst: int, out: torch.Tensor | None) -> torch.Tensor | None:
    sharding = Sharding.replicated([as_int(dst, "dst, a rank,")])
    is_receiver = current_job().rank == dst

    def target() -> _Target:
        if out is None or not is_receiver:
            return _Target(sharding, Shards.empty(fit(sharding, x.shape)[1], x.dtype, x.device))
        given = as_local(out, "out")
        if given.sharding is not None or given.shape != x.shape:
            raise InvalidValueError(
                f"out must be a plain tensor of shape {tuple(x.shape)}: got a "
                f"{type(out).__name__} of shape {tuple(given.shape)}"
            )
        check_readable(as_local(x, "the tensor"), "the tensor")
        check_writable(given, "out")
        return _Target(sharding, given.shards, is_given=True)

    done = _move("gather", x, sharding.mesh, target, DEFAULT_BUFFER_BYTES, async_op=False)
    assert isinstance(done, _Target)
    return done.shards.parts[0] if is_receiver else None


class _Target(NamedTuple):
    sharding: Sharding
    shards: Shards
    is_given: bool = False  # by the user, so it may have another dtype or overlap the source


def _move(
    label: str,
    x: ShardedTensor,
    mesh: Mesh,
    make_target: Callable[[], _Target],
    cap: int,
    async_op: bool,
) -> _Target | Work[_Target]:
    """Moves `x` into the target on `mesh`. What goes wrong in making it is raised on every rank."""
    peers, source = current_job(), x._shards
    ranks = _union(x.sharding.mesh, mesh)
    peers.check(ranks)
    if not (takes_part := peers.rank in x.sharding.mesh or peers.rank in mesh):
        ranks = (peers.rank,)
    group = peers.group(ranks)
    try:
        cap, target = check_cap(cap), make_target()
        if not x.is_meta:
            check_readable(as_local(x, "the tensor"), "the tensor")
        if target.is_given:
            source = aliases.protect({"": source}, [target.shards], cap // 2).get("", source)
    except Exception as error:
        return group.refuse(label, error, async_op)

    terms = _terms(x.shape, x.dtype, x.sharding, target.sharding, x.is_meta, cap)
    device = accelerator_of([source, target.shards])
    dtype = dtype_name(target.shards.parts[0].dtype) if target.is_given else None

    def body(call: Call) -> _Target:
        if not takes_part:
            return target
        votes = [
            v for v, _ in call.agree(terms, [device is not None, source is not x._shards, dtype])
        ]
        wanted = next((named_dtype(vote[2]) for vote in votes if vote[2]), x.dtype)
        program = single_move(x.shape, x.sharding, target.sharding, x.dtype, wanted)
        if not x.is_meta:
            room = cap // 2 if any(vote[1] for vote in votes) else cap
            wire = device if all(vote[0] for vote in votes) else None
            program.run(call, [source], [target.shards], room, wire)
        return target

    return group.launch(label, body, async_op, device)


@lru_cache(maxsize=256)
def _union(a: Mesh, b: Mesh) -> Ranks:
    return tuple(sorted({*a.ranks, *b.ranks}))


@lru_cache(maxsize=4096)
def _terms(
    shape: Shape, dtype: torch.dtype, src: Sharding, dst: Sharding, is_meta: bool, cap: int
) -> dict[str, str]:
    return {
        "shape": str(tuple(shape)),
        "dtype": dtype_name(dtype),
        "source": f"{src}{' (meta)' if is_meta else ''}",
        "target": str(dst),
        "max_buffer_bytes": str(cap),
    }


@lru_cache(maxsize=1024)
def single_move(
    shape: Shape, src: Sharding, dst: Sharding, src_dtype: torch.dtype, dst_dtype: torch.dtype
) -> Program:
    return Program([make_move(tuple(shape), src, dst, src_dtype, dst_dtype)])
