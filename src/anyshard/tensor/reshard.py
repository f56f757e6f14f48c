"""Moves of one tensor, among the ranks of its two shardings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import torch

from anyshard import settings
from anyshard.comm.background import Work
from anyshard.comm.call import Call, Ranks
from anyshard.comm.device_mesh import device_of
from anyshard.comm.world import current_job
from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Shape, as_int
from anyshard.geometry.from_torch import as_mesh
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.sharding import Sharding
from anyshard.move import aliases
from anyshard.move.dtypes import dtype_name, make_move, named_dtype
from anyshard.move.executors import in_vote
from anyshard.move.program import Program, accelerator_of, agreed_device, log_move
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.runtime import (
    memory,
)
from anyshard.runtime.profiling import profiler_range
from anyshard.tensor import async_sources
from anyshard.tensor.base import ShardedBase, as_sharding, fit
from anyshard.tensor.local import LocalTensor, as_local, check_readable, check_writable

_results = memory.Recycler()


def move_to_sharding(
    x: ShardedBase, mesh: Any, placements: Sequence[Any] | None, async_op: bool, cap: int
) -> MoveTarget | Work[MoveTarget]:
    """Moves `x` into new memory. Collective."""
    mesh = mesh if isinstance(mesh, Sharding) else as_mesh(mesh)

    def target() -> MoveTarget:
        sharding, holding = fit(as_sharding(mesh, placements), x.shape)
        device = device_of(sharding.mesh, x.device)
        parts = [_results.empty(shape, x.dtype, device, cap // 2) for shape in holding.shapes]
        return MoveTarget(sharding, Shards(parts, holding))

    destination = mesh.mesh if isinstance(mesh, Sharding) else mesh
    return _move("reshard", x, destination, target, cap, async_op)


def move_to_rank(x: ShardedBase, dst: int, out: torch.Tensor | None) -> torch.Tensor | None:
    """The whole of `x` on rank `dst`, and None elsewhere. Collective."""
    sharding = Sharding.replicated([as_int(dst, "dst, a rank,")])
    is_receiver = current_job().rank == dst

    def target() -> MoveTarget:
        if out is None or not is_receiver:
            return MoveTarget(sharding, Shards.empty(fit(sharding, x.shape)[1], x.dtype, x.device))
        given = as_local(out, "out")
        if given.sharding is not None or given.shape != x.shape:
            raise InvalidValueError(
                f"out must be a plain tensor of shape {tuple(x.shape)}: got a "
                f"{type(out).__name__} of shape {tuple(given.shape)}"
            )
        check_readable(as_local(x, "the tensor"), "the tensor")
        check_writable(given, "out")
        return MoveTarget(sharding, given.shards, is_given=True)

    done = _move("gather", x, sharding.mesh, target, DEFAULT_BUFFER_BYTES, async_op=False)
    assert isinstance(done, MoveTarget)
    return done.shards.parts[0] if is_receiver else None


class MoveTarget(NamedTuple):
    """The sharding that a move leads to, and this rank's memory for it."""

    sharding: Sharding
    shards: Shards
    is_given: bool = False  # by the user, so it may have another dtype or overlap the source


class _MoveVote(msgspec.Struct, array_like=True):
    is_on_accelerator: bool
    has_copied_source: bool  # the copy takes half of the cap
    target_dtype: str | None  # if the user gave the target
    is_async: bool  # so the program may touch the source too early
    is_dense: bool  # its source and target are contiguous, and on its accelerator
    is_shared: bool  # its source is in shared memory, which others can read with one copy
    stretch: in_vote.Stretch | None = None  # if the move is small enough to run in the vote
    has_posted: bool = False  # see `Program.post_early`


def _move(
    label: str,
    x: ShardedBase,
    mesh: Mesh,
    make_target: Callable[[], MoveTarget],
    cap: int,
    async_op: bool,
) -> MoveTarget | Work[MoveTarget]:
    """Moves `x` into the target on `mesh`. What goes wrong in making it is raised on every rank."""
    job, source, origin = current_job(), x._shards, x._sharding
    shape, dtype, is_meta = x.shape, x.dtype, x.is_meta
    ranks = _union(origin.mesh, mesh)
    job.check(ranks)
    takes_part = job.rank in origin.mesh or job.rank in mesh
    group = job.group(ranks if takes_part else (job.rank,))
    try:
        cap, target = check_cap(cap), make_target()
        if not is_meta:
            check_readable(LocalTensor(shape, dtype, origin, source), "the tensor")
        if target.is_given:
            source = aliases.protect({"": source}, [target.shards], cap // 2).get("", source)
        terms, start = _prepare(shape, dtype, origin, target.sharding, is_meta, cap, job.rank)
        usual = single_move(shape, origin, target.sharding, dtype, dtype)
        watch = async_sources.Watch([(x, source)]) if async_op else None
        if watch is not None:
            source = watch.copies({"": source}, cap // 2).get("", source)
    except Exception as error:
        return group.refuse(label, error, async_op)
    device = accelerator_of([source, target.shards])
    given = dtype_name(target.shards.parts[0].dtype) if target.is_given else None

    def body(call: Call) -> MoveTarget:
        if not takes_part:
            return target
        if watch is not None:
            with call.refusing():
                watch.check()
        is_dense = device is not None and all(_is_dense(s, device) for s in (source, target.shards))
        is_shared = device is None and not is_meta and start is None and source.parts[0].is_shared()
        own = _MoveVote(
            device is not None, source is not x._shards, given, bool(async_op), is_dense, is_shared
        )
        finish = None
        if device is None and not (target.is_given or is_meta or group.is_dry_run):
            if start is not None:
                own.stretch = in_vote.stretch_of(source.parts[0], start)
            elif not is_shared:
                finish = usual.post_early(call, source, target.shards, cap)
                own.has_posted = finish is not None
        votes = [vote for vote, _ in call.agree(terms, own, _MoveVote)]
        stretches = [vote.stretch for vote in votes if vote.stretch]
        if own.stretch and len(stretches) == len(votes):
            with profiler_range(label):
                in_vote.fill(whole := target.shards.parts[0], stretches)
            mine = len(own.stretch[1])
            log_move(call, mine * (len(ranks) - 1), whole.nbytes - mine, [in_vote.NAME])
        elif finish is not None and all(vote.has_posted for vote in votes):
            finish()
        else:
            wanted = next((named_dtype(v.target_dtype) for v in votes if v.target_dtype), dtype)
            program = single_move(shape, origin, target.sharding, dtype, wanted)
            if not is_meta:
                room = cap // 2 if any(vote.has_copied_source for vote in votes) else cap
                wire = agreed_device(device, [vote.is_on_accelerator for vote in votes])
                is_dense = all(vote.is_dense for vote in votes)
                may_be_small = not any(vote.is_shared for vote in votes)
                program.run(
                    call, [source], [target.shards], room, wire, is_dense, may_be_small=may_be_small
                )
        if any(vote.is_async for vote in votes):
            call.step(lambda: watch.check_values() if watch else None)
        return target

    return group.launch(label, body, async_op, device, watch)


def _is_dense(shards: Shards, device: torch.device) -> bool:
    part = shards.parts[0]
    return part.device == device and part.is_contiguous() and not (part.is_conj() or part.is_neg())


@lru_cache(maxsize=256)
def _union(a: Mesh, b: Mesh) -> Ranks:
    return tuple(sorted({*a.ranks, *b.ranks}))


@lru_cache(maxsize=4096)
def _prepare(
    shape: Shape,
    dtype: torch.dtype,
    src: Sharding,
    dst: Sharding,
    is_meta: bool,
    cap: int,
    rank: int,
) -> tuple[dict[str, str], int | None]:
    """The terms that the ranks must agree on, and this rank's place if the vote can carry it."""
    terms = {
        "shape": str(tuple(shape)),
        "dtype": dtype_name(dtype),
        "source": f"{src}{' (meta)' if is_meta else ''}",
        "target": str(dst),
        "max_buffer_bytes": str(cap),
    }
    if is_meta or not settings.shared_memory_allowed():
        return terms, None
    return terms, in_vote.start_of_shard(tuple(shape), dtype.itemsize, src, dst, cap, rank)


@lru_cache(maxsize=1024)
def single_move(
    shape: Shape, src: Sharding, dst: Sharding, src_dtype: torch.dtype, dst_dtype: torch.dtype
) -> Program:
    return Program([make_move(tuple(shape), src, dst, src_dtype, dst_dtype)])
