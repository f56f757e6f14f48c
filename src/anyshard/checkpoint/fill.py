"""Fills all ranks' tensors from a checkpoint, each in the way that suits how it lies in the files.

A rank whose boxes lie together reads them straight into its tensors. Where they are interleaved
with other ranks', as columns are in a file of rows, each would read everything. On one host they
then copy out of one mapping of the file. Otherwise they read slabs, and a move shares those out,
which also serves the ranks that can't read at all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from anyshard.checkpoint import mapped
from anyshard.checkpoint.computed import Computer
from anyshard.checkpoint.read import Read, Reader, reads
from anyshard.checkpoint.source import Source
from anyshard.comm.call import Call
from anyshard.errors import PeerError
from anyshard.formats.stored import Stored
from anyshard.geometry.box import Box
from anyshard.geometry.box_map import BoxMap
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import partition
from anyshard.geometry.placements import Flat
from anyshard.geometry.sharding import Sharding
from anyshard.move import host_staging
from anyshard.move.dtypes import dtype_name, make_move, named_dtype
from anyshard.move.program import PARTLY_WRITTEN, Program
from anyshard.move.shards import Shards
from anyshard.planner.batches import batches
from anyshard.planner.schedule import ALIGNMENT, Move, aligned
from anyshard.progress import Advance
from anyshard.rules import View
from anyshard.rules.transforms import divided, is_computed
from anyshard.runtime import devices, memory
from anyshard.tensor.local import as_local

_OUTCOME = f". {PARTLY_WRITTEN}"
_BATCH_BYTES = 8 << 20  # that each rank reads between two exchanges, or maps at a time
_BATCHES_PER_REPORT = 32
_SAMPLED_READS = 2
_MIN_SLAB_BYTES = 64 << 10

# A target's key, the index of a private tensor, or the rank and index of a remote request.
_Key = str | int | tuple[int, int]


class GlobalTarget(NamedTuple):
    """A tensor that several ranks may fill. All ranks know of it."""

    view: View
    sharding: Sharding
    dtype: torch.dtype


class ReadTarget(NamedTuple):
    """This rank's shards of a tensor, and the saved boxes that fill the whole tensor."""

    view: View
    shards: Shards
    gets_zeros: bool = False  # it is a term of a partial sum, and not the one that gets the values

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.shards.parts)


class _Slabs(NamedTuple):
    """A box of a stored tensor, of which some ranks read a range each, and the move from those."""

    key: _Key
    view: View
    dtype: torch.dtype
    nbytes: int  # that it takes of a reader's buffer
    move: Move


class Filler:
    """Reads the tensors of one load, on one rank."""

    def __init__(
        self, call: Call, source: Source, reader: Reader, cap: int, advance: Advance
    ) -> None:
        self._call, self._source, self._reader = call, source, reader
        self._cap, self._advance = cap, advance
        self._batch_bytes = min(cap // 4 - cap // 4 % ALIGNMENT, _BATCH_BYTES)
        self._can_read = call.rank in source.readers

    @torch.inference_mode()
    def fill(
        self,
        shared: Mapping[str, GlobalTarget],
        in_place: Mapping[str, ReadTarget],
        private: Sequence[ReadTarget] = (),
    ) -> None:
        """Fills this rank's tensors. Collective.

        Args:
            shared: the targets that all ranks know of, in the same order.
            in_place: this rank's tensors by key, most of which are among `shared`.
            private: more tensors of this rank, which have no key.
        """
        targets: dict[_Key, GlobalTarget] = dict(shared.items())
        own: dict[_Key, ReadTarget] = dict([*in_place.items(), *enumerate(private)])
        if not self._reader.stored.transforms:
            self._copy(targets, own)
            return
        self._copy(
            {key: each._replace(view=divided(each.view)[0]) for key, each in targets.items()},
            {key: each._replace(view=divided(each.view)[0]) for key, each in own.items()},
        )
        self._compute([each for each in own.values() if is_computed(each.view)])

    def _compute(self, wants: Sequence[ReadTarget]) -> None:
        """Fills the boxes that rules compute. If some ranks can't read, all read in step."""
        call, failures = self._call, list[Exception]()
        is_in_step = len(self._source.readers) < len(call.ranks)

        def read_in_step(view: View, out: torch.Tensor) -> None:
            call.gather(True)
            self._copy({}, {"": ReadTarget(view, as_local(out, "the buffer").shards)})

        read = read_in_step if is_in_step else self._reader.copy
        computer = Computer(self._reader.stored.transforms, read, self._cap // 2)
        try:
            for want in (want for want in wants if not want.gets_zeros):
                for box, out in want.shards.boxes():
                    computer.fill(window := want.view.window(box), out)
                    computed = sum(each.target.numel for _, each in divided(window)[1].box_maps)
                    self._advance(computed * out.itemsize)
        except Exception as error:
            if error is call.verdict or isinstance(error, PeerError):
                raise
            failures.append(error)  # the others may need this rank to go on reading
        while is_in_step and any(is_busy for is_busy, _ in call.gather(False, bool)):
            self._copy({}, {})
        call.step(partial(_raise_any, failures), outcome=_OUTCOME)

    def _copy(self, targets: Mapping[_Key, GlobalTarget], own: Mapping[_Key, ReadTarget]) -> None:
        call, reader = self._call, self._reader
        if len(self._source.readers) < len(call.ranks):
            targets, own = self._with_remote_requests(targets, own)
        pending = {key: reads(reader.stored, *want[:2]) for key, want in own.items()}
        shared, is_mapped = self._to_share(targets, own, pending)
        planned: dict[_Key, list[Read]] = {}
        with call.attempt():  # so that a damaged index shows before anything is written
            for key, want in own.items():
                if self._can_read and not want.gets_zeros and (is_mapped or key not in shared):
                    planned[key] = list(pending[key])

        def read_alone() -> None:
            for want in (want for want in own.values() if want.gets_zeros):
                for part in want.shards.parts:
                    part.zero_()
            alone = (read for key, each in planned.items() if key not in shared for read in each)
            reader.run_all(alone, self._advance)
            if is_mapped:
                views = [(target.view, planned.get(key, [])) for key, target in shared.items()]
                share = call.index, len(call.ranks)
                mapped.copy(reader, views, share, self._batch_bytes, self._advance)

        call.step(read_alone, outcome=_OUTCOME)
        if shared and not is_mapped:
            self._read_in_turn(shared, own)

    def _to_share(
        self,
        targets: Mapping[_Key, GlobalTarget],
        own: Mapping[_Key, ReadTarget],
        pending: dict[_Key, Iterator[Read]],
    ) -> tuple[dict[_Key, GlobalTarget], bool]:
        """The targets that ranks don't read alone, and whether through a mapping. Collective.

        It samples the first two `pending` reads of each tensor. Listing all of them could mean
        loading the index of every file.
        """

        def judge() -> tuple[list[_Key], bool]:
            keys = [key for key in own if key in targets]
            if not self._can_read:
                return keys, False
            firsts = {}
            can_share = self._batch_bytes >= _MIN_SLAB_BYTES and len(self._call.ranks) > 1
            sampled = keys if can_share else []
            for key in sampled:
                some = list(itertools.islice(pending[key], _SAMPLED_READS))
                pending[key] = itertools.chain(some, pending[key])
                if _is_wasteful(targets[key], own[key], some):
                    firsts[key] = some[0]
            return list(firsts), mapped.is_possible(self._reader, list(firsts.values()))

        with self._call.refusing():
            verdict = judge()
        answers = self._call.agree_on_large({}, verdict, tuple[list[_Key], bool])
        wasteful = {key for (keys, _), _ in answers for key in keys}
        shared = {key: target for key, target in targets.items() if key in wasteful}
        may_map = self._source.is_one_copy and all(can_map for (_, can_map), _ in answers)
        return shared, bool(shared) and may_map and self._call.is_one_host()

    def read_whole(self, views: Mapping[str, tuple[View, torch.dtype]]) -> dict[str, torch.Tensor]:
        """Reads whole tensors into new CPU memory.

        Collective, though each rank may ask for other ones.
        """
        with self._call.attempt():
            made = {k: memory.empty(v.shape, dtype, devices.CPU) for k, (v, dtype) in views.items()}
        self.fill({}, {}, [ReadTarget(views[k][0], as_local(t, k).shards) for k, t in made.items()])
        return made

    def _with_remote_requests(
        self, targets: Mapping[_Key, GlobalTarget], own: Mapping[_Key, ReadTarget]
    ) -> tuple[dict[_Key, GlobalTarget], dict[_Key, ReadTarget]]:
        """Lets ranks with no access to the files announce the private boxes that they need.

        Each becomes a shared target, so that a rank with access reads it and sends it.
        """
        requests = [
            ReadTarget(want.view.window(box), as_local(view, str(key)).shards)
            for key, want in own.items()
            if not (self._can_read or key in targets or want.gets_zeros)
            for box, view in want.shards.boxes()
        ]
        said = [(request.view, dtype_name(request.shards.parts[0].dtype)) for request in requests]
        targets, own = dict(targets), dict(own)
        for requested, ranks in self._call.gather(said, list[tuple[View, str]]):
            sharding = Sharding.replicated(ranks)
            for number, (view, dtype) in enumerate(requested):
                key = ranks[0], number
                targets[key] = GlobalTarget(view, sharding, named_dtype(dtype))
                if self._call.rank in ranks:
                    own[key] = requests[number]
        return targets, own

    def _read_in_turn(
        self, targets: Mapping[_Key, GlobalTarget], own: Mapping[_Key, ReadTarget]
    ) -> None:
        call, size = self._call, self._batch_bytes
        buffer = memory.empty((size,), torch.uint8, devices.CPU)
        program_of = lru_cache(maxsize=64)(Program)  # a model's layers repeat
        failures: list[Exception] = []
        report = partial(_raise_any, failures)
        slabs = _slabs(self._reader.stored, targets, self._source.readers, size)
        for number, batch in enumerate(batches(slabs, lambda each: each.nbytes, size), 1):
            starts = itertools.accumulate((each.nbytes for each in batch), initial=0)
            sources = [
                _own_slab(*pair, buffer, call.rank) for pair in zip(batch, starts, strict=False)
            ]
            wants = [own.get(each.key) for each in batch]
            try:
                self._reader.run_all(
                    read
                    for each, shards in zip(batch, sources, strict=True)
                    if shards is not None and not failures
                    for read in reads(self._reader.stored, each.view, shards)
                )
                for each, want in zip(batch, wants, strict=True):
                    part = (
                        Box.whole(each.view.shape).numel
                        / Box.whole(targets[each.key].view.shape).numel
                    )
                    self._advance(int(part * want.nbytes) if want else 0)
            except Exception as error:  # the others expect this rank in the exchange
                failures.append(error)
            program = program_of(tuple(each.move for each in batch))
            program.run(call, sources, [want and want.shards for want in wants], self._cap // 2)
            if not number % _BATCHES_PER_REPORT:
                call.step(report, outcome=_OUTCOME)
        call.step(report, outcome=_OUTCOME)


def _raise_any(failures: Sequence[Exception]) -> None:
    for failure in failures:
        raise failure


def _own_slab(slabs: _Slabs, start: int, buffer: torch.Tensor, rank: int) -> Shards | None:
    if rank not in slabs.move.src.mesh:
        return None
    holding = partition(slabs.move.src, slabs.view.shape).holding(rank)
    return Shards([host_staging.typed(buffer, start, holding.shapes[0], slabs.dtype)], holding)


def _is_wasteful(target: GlobalTarget, want: ReadTarget, some: Sequence[Read]) -> bool:
    """Whether this rank, with reads like these, would read much that it doesn't need."""
    sharding = target.sharding
    if sharding.is_partial or (sharding.placements and not sharding.order):  # nothing to share
        return False
    ratio = sum(read.surplus for read in some) / max(sum(read.nbytes for read in some), 1)
    return ratio > 1 / 4 and ratio * want.nbytes > _MIN_SLAB_BYTES / 4


def _slabs(
    stored: Stored, targets: Mapping[_Key, GlobalTarget], readers: Sequence[int], size: int
) -> Iterator[_Slabs]:
    """Cuts the targets into slabs of at most `size` bytes for each reader.

    Readers take small ones in turn.
    """
    able: dict[str, list[int]] = {}  # for each mesh, its ranks that can read, or else all that can
    turn = 0
    for key, (view, sharding, target_dtype) in targets.items():
        if (ranks := able.get(sharding.mesh.digest)) is None:
            among = sorted(set(readers).intersection(sharding.mesh.ranks))
            ranks = able[sharding.mesh.digest] = among or list(readers)
        for name, box_map in view.box_maps:
            dtype, whole = (
                named_dtype(stored.tensors[name].dtype),
                View.of(name, stored.tensors[name].shape),
            )
            for box in box_map.source.cut(len(ranks) * (size // dtype.itemsize)):
                if (landing := box_map.to_target(box)) is None:
                    continue
                count = min(
                    -(-box.numel * dtype.itemsize // min(_MIN_SLAB_BYTES, size)), len(ranks)
                )
                first, turn = turn % (len(ranks) - count + 1), turn + count
                ranges = _ranges(tuple(ranks[first : first + count]))
                move = make_move(box.sizes, ranges, sharding, dtype, target_dtype)
                into = view.shape, BoxMap(Box.whole(box.sizes), landing, box_map.dims)
                nbytes = aligned(-(-box.numel // count) * dtype.itemsize)
                yield _Slabs(key, whole.window(box), dtype, nbytes, move._replace(into=into))


@lru_cache(maxsize=4096)
def _ranges(ranks: tuple[int, ...]) -> Sharding:
    return Sharding(Mesh(list(ranks)), [Flat()])
