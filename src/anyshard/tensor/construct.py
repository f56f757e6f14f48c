"""Works out a new ShardedTensor's shape, sharding and parts from what each rank passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anyshard.comm.call import Call, Ranks
from anyshard.comm.device_mesh import device_of
from anyshard.comm.world import as_group, current_job
from anyshard.errors import (
    InvalidTypeError,
    InvalidValueError,
    MismatchError,
    list_problems,
    name_ranks,
)
from anyshard.geometry.box import Shape, as_int, as_sizes
from anyshard.geometry.from_torch import as_mesh
from anyshard.geometry.infer import infer
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import partition
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import check_reducible, dtype_name, named_dtype
from anyshard.move.shards import Shards
from anyshard.runtime import devices
from anyshard.tensor.base import as_sharding, fit
from anyshard.tensor.local import as_local, check_dense
from anyshard.tensor.reshard import single_move

Ingredients = tuple[Shape, Sharding, Shards]  # the arguments of ShardedTensor's constructor


class _DistributeVote(NamedTuple):
    is_meta_source: bool
    is_on_accelerator: bool


class _BoxesVote(NamedTuple):
    """What one rank passed to `from_local_shards`."""

    boxes: list[tuple[Shape, Shape]]  # offsets and sizes
    dtypes: list[str]
    device_type: str | None
    requires_grad: bool


def distribute(
    tensor: torch.Tensor,
    device_mesh: Any,
    placements: Sequence[Any] | None,
    src_data_rank: int | None,
) -> Ingredients:
    job, mesh = current_job(), _mesh_of(device_mesh)
    is_collective = src_data_rank is not None and job.rank in mesh
    group = job.group(_ranks(mesh) if is_collective else (job.rank,))
    with group.refusing("distribute_tensor"):
        check_dense(tensor, "the tensor to distribute")
        wanted, root = as_sharding(device_mesh, placements), _root(mesh, src_data_rank)
    shape, dtype = tuple(tensor.shape), tensor.dtype
    is_source = root in (None, job.rank)
    device = device_of(mesh, devices.CPU if tensor.is_meta else tensor.device)

    def body(call: Call) -> Ingredients:
        terms = {"shape": shape, "dtype": dtype, "sharding": wanted, "src_data_rank": src_data_rank}
        own = _DistributeVote(is_source and tensor.is_meta, devices.is_accelerator(device))
        answers = call.agree({k: str(v) for k, v in terms.items()}, own, _DistributeVote)
        votes = [answer.value for answer in answers]
        sharding, holding = fit(wanted, shape)
        check_reducible(sharding, dtype)
        is_meta = any(vote.is_meta_source for vote in votes)
        shards = Shards.empty(holding, dtype, torch.device("meta") if is_meta else device)
        if is_meta:
            return shape, sharding, shards
        if root is None or not is_collective:
            _slice(tensor, sharding, shards)
        else:
            program = single_move(shape, Sharding.replicated([root]), sharding, dtype, dtype)
            source = as_local(tensor, "the tensor").shards if is_source else None
            wire = device if all(vote.is_on_accelerator for vote in votes) else None
            program.run(call, [source], [shards], device=wire)
        return shape, sharding, shards

    return group.run("distribute_tensor", body)


def _root(mesh: Mesh, src_data_rank: int | None) -> int | None:
    if src_data_rank is None:
        return None
    if not 0 <= as_int(src_data_rank, "src_data_rank") < mesh.size():
        raise InvalidValueError(
            f"src_data_rank is a position in the mesh, from 0 to {mesh.size() - 1}, or None: "
            f"got {src_data_rank}"
        )
    return mesh.ranks[src_data_rank]


def _slice(whole: torch.Tensor, sharding: Sharding, shards: Shards) -> None:
    is_blank = not partition(sharding, tuple(whole.shape)).holds_values(current_job().rank)
    with torch.no_grad():
        if is_blank:
            for part in shards.parts:
                part.zero_()
        else:
            shards.fill_from(whole)


def from_local(
    local: torch.Tensor, device_mesh: Any, placements: Sequence[Any] | None, shape: Any, check: bool
) -> Ingredients:
    job, mesh = current_job(), _mesh_of(device_mesh)
    is_collective = (shape is None or check) and job.rank in mesh
    group = job.group(_ranks(mesh) if is_collective else (job.rank,))
    with group.refusing("from_local"):
        check_dense(local, "the local tensor")
        sharding = as_sharding(device_mesh, placements)
        if shape is None and job.rank not in mesh:
            raise InvalidValueError(f"rank {job.rank} is not in {mesh}, so it must pass shape=")
    if is_collective:
        terms = {"dtype": str(local.dtype), "dims": str(local.ndim), "sharding": str(sharding)}
        terms["shape"] = str(shape and tuple(shape))
        answers = group.run("from_local", lambda call: call.agree(terms, tuple(local.shape), Shape))
        if shape is None:
            shape, sharding = infer(sharding, {r: sizes for sizes, ranks in answers for r in ranks})
    shape = as_sizes(shape, "shape")
    sharding, holding = fit(sharding, shape)
    check_reducible(sharding, local.dtype)
    if holding.shapes != (local.shape,):
        if job.rank in mesh and (holding.pieces or local.numel()):
            raise InvalidValueError(
                f"under {sharding}, rank {job.rank} holds {', '.join(map(str, holding.shapes))} "
                f"of a tensor of shape {shape}, but it passed {tuple(local.shape)}. Drop shape= to "
                "keep each rank's size, or use from_local_shards"
            )
        local = local.flatten()[:0].reshape(holding.shapes[0])
    local = local.to(device_of(mesh, local.device))
    return shape, sharding, Shards([local], holding)


def from_local_shards(
    shards: Sequence[tuple[Sequence[int], torch.Tensor]], shape: Sequence[int], group: Any
) -> Ingredients:
    group = as_group(group)
    with group.refusing("from_local_shards"):
        sizes, boxes = as_sizes(shape, "shape"), [_read_shard(shard) for shard in shards]
        parts = [tensor for _, tensor in shards]
        if len({part.device for part in parts}) > 1:
            raise InvalidValueError(f"a rank's shards need one device: {[p.device for p in parts]}")
    own = _BoxesVote(
        boxes,
        [dtype_name(part.dtype) for part in parts],
        parts[0].device.type if parts else None,
        any(part.requires_grad for part in parts),
    )
    answers = group.run(
        "from_local_shards", lambda c: c.agree({"shape": str(sizes)}, own, _BoxesVote)
    )
    dtypes: dict[str, set[int]] = {}
    for vote, passed_by in answers:
        for name in vote.dtypes:
            dtypes.setdefault(name, set()).update(passed_by)
    if len(dtypes) > 1:
        lines = [f"{name_ranks(passed_by)}: {name}" for name, passed_by in dtypes.items()]
        raise MismatchError(list_problems("the shards of one tensor need one dtype:", lines))
    everyones: list[Any] = [
        (rank, *box) for vote, ranks in answers for rank in ranks for box in vote.boxes
    ]
    sharding, holding = fit(Sharding.from_boxes(everyones, Mesh(list(group.ranks))), sizes)
    if not parts:
        dtype = next(map(named_dtype, dtypes), torch.get_default_dtype())
        kind = next((vote.device_type for vote, _ in answers if vote.device_type), "cpu")
        usable = kind in ("meta", devices.default_device_type())
        parts = [
            torch.empty(0, dtype=dtype, device=devices.current_device(kind if usable else "cpu"))
        ]
        # This rank must join the backward, though it has no elements.
        parts[0].requires_grad_(any(vote.requires_grad for vote, _ in answers))
    return sizes, sharding, Shards(parts, holding)


def _read_shard(shard: Any) -> tuple[Shape, Shape]:
    if not isinstance(shard, Sequence) or len(shard) != 2:
        raise InvalidTypeError(f"a shard is given as (offsets, tensor), not {type(shard).__name__}")
    check_dense(shard[1], f"the shard at {shard[0]}")
    return as_sizes(shard[0], "a shard's offsets"), tuple(shard[1].shape)


def _mesh_of(device_mesh: Any) -> Mesh:
    return device_mesh.mesh if isinstance(device_mesh, Sharding) else as_mesh(device_mesh)


def _ranks(mesh: Mesh) -> Ranks:
    return tuple(sorted(mesh.ranks))
