"""FSDP2's all-gather extensions, by which a weight is gathered in float8, NF4 or int8.

A shard's local tensor may have two methods. `fsdp_pre_all_gather` gives the *pieces* to send in its
place, and `fsdp_post_all_gather` makes the unsharded parameter from the gathered pieces. The pieces
travel in the unit's buffer, with its other parameters: the first at its entry's position, and the
others after the last entry. Gradients are plain tensors, and are reduced as usual.

`fsdp_pre_all_gather` may run a collective, so it is called only once the ranks have agreed to
gather, by all of them, and never in the background.
"""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyshard.comm.call import Answer, Call
from anyshard.errors import InvalidValueError, name_ranks
from anyshard.fsdp.buffer import ExtendedGather, UnitBuffer
from anyshard.fsdp.plan_entry import MovedTensor, PlanEntry
from anyshard.fsdp.policies import UnitOptions
from anyshard.fsdp.unit_moves import UnitMover
from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.runtime import operator_private, tensor_private
from anyshard.tensor.subclasses import plain_tensors


class _PieceVote(NamedTuple):
    """What a rank is about to send as one piece."""

    entry: int
    shape: Shape
    dtype: str
    is_as_long_as_shard: bool  # in the dim that is split


class Assembled(NamedTuple):
    """The unsharded tensors of a buffer with extensions."""

    tensors: list[torch.Tensor]  # by the entry
    # The memory that `fsdp_post_all_gather` has allocated, each with the index of its entry.
    derived: list[tuple[int, torch.UntypedStorage]]


class Extensions:
    """Gathers a unit of which the entries at `indices` have an all-gather extension."""

    def __init__(
        self,
        entries: Sequence[PlanEntry],
        indices: Sequence[int],
        options: UnitOptions,
        device: torch.device,
    ) -> None:
        self.indices = indices
        self._entries, self._options, self._device = entries, options, device
        self._movers: dict[Hashable, UnitMover] = {}  # by the shapes and dtypes of the pieces
        self._takes_only_mesh = {
            index: len(inspect.signature(self._local(index).fsdp_pre_all_gather).parameters) == 1
            for index in indices
        }

    def _local(self, index: int) -> Any:
        return self._entries[index].part()

    @cached_property
    def _shard_mesh(self) -> Any:
        """PyTorch's mesh of the ranks that split the unit."""
        shard: Any = self._entries[self.indices[0]].parameter
        mesh, axis = shard.device_mesh, self._options.mesh.ndim - 1
        if mesh.ndim == 1:
            return mesh
        if mesh.mesh_dim_names:
            return mesh[mesh.mesh_dim_names[axis]]
        return dist.DeviceMesh.from_group(mesh.get_group(axis), mesh.device_type)

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        """Starts to fill `buffer` with the pieces and the other shards. Collective."""
        parts = [entry.part() for entry in self._entries]
        owners, metadata = list(range(len(parts))), {}
        for index in self.indices:
            (parts[index], *others), metadata[index] = self._pieces_of(index)
            parts += others
            owners += [index] * len(others)
        key = tuple((part.shape, part.dtype) for part in parts)
        if (mover := self._movers.get(key)) is None:
            mover = self._movers[key] = self._agree_on_pieces(call, parts, owners)
        buffer.extend(ExtendedGather(mover.layout, owners, metadata))
        mover.gather(call, parts, buffer)

    def _pieces_of(self, index: int) -> tuple[list[torch.Tensor], Any]:
        entry, local = self._entries[index], self._local(index)
        arguments = [self._shard_mesh]
        if not self._takes_only_mesh[index]:
            strides, module = row_major_strides(entry.shape), entry.slots[0].module
            arguments += [torch.Size(entry.shape), strides, module, self._options.precision]
        with operator_private.inference_mode(False), torch.no_grad():
            if local.device != self._device:  # it is offloaded
                local = local.to(self._device, non_blocking=True)
            pieces, metadata = local.fsdp_pre_all_gather(*arguments)
            return [torch.atleast_1d(tensor_private.as_plain(p)) for p in pieces], metadata

    def _agree_on_pieces(
        self, call: Call, parts: Sequence[torch.Tensor], owners: Sequence[int]
    ) -> UnitMover:
        """A mover for pieces of these shapes and dtypes. Collective."""
        positions = [position for position, owner in enumerate(owners) if owner in self.indices]
        own = [self._vote_for(owners[position], parts[position]) for position in positions]
        answers = call.gather(own, list[_PieceVote])
        if len({tuple(vote.entry for vote in votes) for votes, _ in answers}) > 1:
            raise InvalidValueError(
                "fsdp_pre_all_gather gave different numbers of tensors on different ranks, for "
                f"{self._entries[self.indices[0]].description} or another of its unit"
            )
        tensors = [self._entries[owner].moved for owner in owners]
        for number, position in enumerate(positions):
            entry, dtype = self._entries[owners[position]], parts[position].dtype
            shape = _whole_shape(entry, [Answer(votes[number], ranks) for votes, ranks in answers])
            tensors[position] = MovedTensor(shape, dtype, dtype, dtype, entry.sharding)
        return UnitMover(tensors, self._options, self._device)

    def _vote_for(self, index: int, piece: torch.Tensor) -> _PieceVote:
        entry = self._entries[index]
        dim = _split_dim(entry) or 0
        is_as_long = piece.shape[dim : dim + 1] == entry.holding.shapes[0][dim : dim + 1]
        return _PieceVote(index, tuple(piece.shape), str(piece.dtype), is_as_long)

    def assemble(self, buffer: UnitBuffer) -> Assembled:
        """Makes the unsharded tensors from a buffer that has been filled."""
        assert buffer.extended is not None
        tensors, derived = buffer.tensors[: len(self._entries)], []
        pieces: dict[int, list[torch.Tensor]] = {}
        for owner, tensor in zip(buffer.extended.owners, buffer.tensors, strict=True):
            pieces.setdefault(owner, []).append(tensor)
        with operator_private.inference_mode(False), torch.no_grad():
            for index in self.indices:
                entry, metadata = self._entries[index], buffer.extended.metadata[index]
                whole, inner = self._local(index).fsdp_post_all_gather(
                    tuple(pieces[index]), metadata, entry.dtype
                )
                if whole.shape != entry.shape:  # it has padding
                    strides = row_major_strides(entry.shape)
                    whole = whole.as_strided(entry.shape, strides, whole.storage_offset())
                tensors[index] = whole
                for plain in (plain for each in inner for plain in plain_tensors(each)):
                    if (storage := tensor_private.storage_of(plain)) is not buffer.storage:
                        derived.append((index, storage))
        return Assembled(tensors, derived)


def _split_dim(entry: PlanEntry) -> int | None:
    return getattr(entry.sharding.placements[-1], "dim", None)


def _whole_shape(entry: PlanEntry, answers: Sequence[Answer[_PieceVote]]) -> Shape:
    """The shape of the ranks' pieces, joined along the dim in which their parameter is split."""
    votes, dim = [vote for vote, _ in answers], _split_dim(entry)
    shape = votes[0].shape
    are_equal = len({(vote.shape, vote.dtype) for vote in votes}) == 1
    if dim is None and are_equal:
        return shape
    if dim is not None and dim < len(shape):
        before, after = shape[:dim], shape[dim + 1 :]
        if are_equal:
            return (*before, shape[dim] * entry.sharding.mesh.shape[-1], *after)
        others = {(vote.shape[:dim], vote.shape[dim + 1 :], vote.dtype) for vote in votes}
        if len(others) == 1 and all(vote.is_as_long_as_shard for vote in votes):
            return (*before, entry.shape[dim], *after)
    sides = "; ".join(f"{vote.dtype} {vote.shape} on {name_ranks(by)}" for vote, by in answers)
    raise InvalidValueError(
        f"the tensors that fsdp_pre_all_gather gave for {entry.description} cannot be joined along "
        f"dim {dim}: {sides}. Pad them to the largest shard, or choose a size that divides evenly"
    )
