"""The direct read: a rank copies boxes straight out of the tensors of another on its host.

A source in shared memory is mapped. Any other is read with `process_vm_readv`, if the kernel allows
that and its runs of bytes are long. One on a GPU is mapped by CUDA IPC, if that is switched on.
Tensors may lie elsewhere at each run, so a pair says three things, however much it moves:

1. OFFER: where the sender's boxes lie, or that they are better staged.
2. READ: the receiver is done, or can't read them.
3. UNCHANGED: the sender was still in the call, and its sources had not been freed, moved or written
   to. Without this word the receiver raises, so it never returns bytes that it read too late.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import torch

from anyshard import settings
from anyshard.comm import votes
from anyshard.comm.connections import Kind
from anyshard.geometry.box import Box, Shape
from anyshard.move.aliases import SourceWatch
from anyshard.move.dtypes import dtype_name, named_dtype, reduce_into
from anyshard.move.executors.base import Covered, Run, Setting
from anyshard.move.packing import Packer, copy_all
from anyshard.move.transports.cuda_ipc import ExportedDeviceMemory
from anyshard.planner.schedule import Chunk, SchedulePhase, Uncut
from anyshard.runtime import devices
from anyshard.runtime.processes import Process, StridedRuns

MAPPED, READV, CUDA_IPC = "mapped memory", "process_vm_readv", "CUDA IPC"

SMALLEST_BOX = 32 << 10  # on average, in bytes; smaller ones cost more to describe than to stage
SHORTEST_RUN = 4 << 10  # on average; the kernel pins the sender's pages anew for each run
SHORTEST_OWN_RUN = 256
PIECE_BYTES = 2 << 20  # of a box that is worked on after it is read; it is still in the cache then

_DONE, _DECLINED = b"done", b"declined"
_Step = Callable[[], None]


class _SenderMemory(msgspec.Struct, array_like=True):
    """Where a box lies in its sender."""

    exported: int  # the number of the shared memory that it is in, or 0
    start: int  # in elements of that memory; else an address
    strides: Shape
    dtype: str
    on_device: ExportedDeviceMemory | None = None  # then `start` counts elements of that

    @property
    def way(self) -> str:
        return CUDA_IPC if self.on_device else MAPPED if self.exported else READV


_decode_offer = msgspec.msgpack.Decoder(list[_SenderMemory] | None).decode


class _Remote(NamedTuple):
    """A box in another process's private memory."""

    process: Process
    address: int
    strides: Shape
    dtype: torch.dtype


class Direct:
    """Runs the direct reads of a phase. A sender and its receiver list the same boxes."""

    def __init__(self, phase: SchedulePhase, setting: Setting) -> None:
        def is_worth_it(boxes: Uncut) -> bool:
            return boxes.nbytes >= SMALLEST_BOX * len(boxes.cells)

        same_host, rank = setting.direct, setting.rank
        self._phase, self._rank = phase, rank
        self._sends = {
            peer: boxes.chunks()
            for peer, boxes in phase.sent.items()
            if peer in same_host and is_worth_it(boxes)
        }
        # Each rank begins with the one after it, so that they don't all read the same one.
        received = sorted(phase.received.items(), key=lambda entry: (entry[0][0] < rank, entry[0]))
        self._receives = [
            (senders, boxes.chunks())
            for senders, boxes in received
            if same_host.intersection(senders) and is_worth_it(boxes)
        ]
        self._offering = {peer for senders, _ in self._receives for peer in senders} & same_host
        self._own = phase.kept.chunks() if self else []

    def __bool__(self) -> bool:
        return bool(self._sends or self._receives)

    def run(self, run: Run, packer: Packer) -> Covered:
        """Moves all that it can, and this rank's own boxes."""
        channel = run.call.channel
        moves = {chunk.move for chunks in self._sends.values() for chunk in chunks}
        watch = SourceWatch([(None, packer.source(move)) for move in moves], packer.target_parts)
        offered = {}
        for peer, chunks in self._sends.items():
            channel.send(peer, Kind.OFFER, votes.encode(offer := _offer(run, peer, packer, chunks)))
            if offer is not None:
                offered[peer] = offer[0].way
        offers = {
            p: _decode_offer(o) for p, o in channel.receive(self._offering, Kind.OFFER).items()
        }
        readable = {self._rank, *(p for p, offer in offers.items() if _is_readable(run, p, offer))}
        accepted = [entry for entry in self._receives if readable.issuperset(entry[0])]
        senders = {peer for contributors, _ in accepted for peer in contributors} - {self._rank}
        for peer, offer in offers.items():
            if offer is not None and peer not in senders:
                channel.send(peer, Kind.READ, _DECLINED)
        if accepted:
            packer.mark_written()
        for contributors, chunks in accepted:
            self._read(run, packer, contributors, chunks, offers)
        if accepted:
            for device in run.transports.cuda_ipc.devices():
                devices.synchronize(device)
        for peer in senders:
            channel.send(peer, Kind.READ, _DONE)
        packer.copy(self._own)
        readers = {p for p, word in channel.receive(offered, Kind.READ).items() if word == _DONE}
        if readers:
            watch.check()
        for peer in readers:
            channel.send(peer, Kind.UNCHANGED)
            run.received[offered[peer]] += 0
        channel.receive(senders, Kind.UNCHANGED)
        return Covered(readers, senders, has_own=True)

    def _read(
        self,
        run: Run,
        packer: Packer,
        senders: Sequence[int],
        chunks: Sequence[Chunk],
        offers: dict[int, list[_SenderMemory] | None],
    ) -> None:
        """Copies the offered boxes.

        It plans all copies first, as each one evicts Python's working set.
        """
        steps: list[_Step] = []
        for index, (chunk, target) in enumerate(zip(chunks, packer.targets(chunks), strict=True)):
            terms: list[torch.Tensor | _Remote] = []
            for peer in senders:
                if peer == self._rank:
                    terms += packer.sources([chunk])
                elif offer := offers[peer]:
                    terms.append(_locate(run, peer, offer[index], chunk.sizes))
                    way = offer[index].way
                    run.received[way] += math.prod(chunk.sizes) * packer.moves[chunk.move].itemsize
            if len(terms) == 1 and isinstance(terms[0], _Remote) and _can_land(terms[0], target):
                steps.append(_fetching(terms[0], (), target))
            elif any(isinstance(term, _Remote) for term in terms):
                steps += self._piece_by_piece(run, target, terms)
            else:
                steps.append(self._combining(target, terms))  # type: ignore[arg-type]
        try:
            for step in steps:
                step()
        except OSError as error:
            run.call.channel.give_up(set(senders) - {self._rank}, error)

    def _piece_by_piece(
        self, run: Run, target: torch.Tensor, terms: list[torch.Tensor | _Remote]
    ) -> Iterator[_Step]:
        """Reads each term that isn't mapped into a buffer, or the first of them into the target."""
        remote = {index: term for index, term in enumerate(terms) if isinstance(term, _Remote)}
        first, dtype = next((index, term.dtype) for index, term in remote.items())
        # The first step of a reduction takes two terms, and may write over either.
        is_first_in_place = first < 2 and len(terms) > 1 and _can_land(remote[first], target)
        is_first_in_place &= all(isinstance(t, _Remote) or t.is_cpu for t in terms)
        size = min(PIECE_BYTES, self._phase.message_bytes)
        count = len(remote) - is_first_in_place
        spare = run.staging.buffer(READV, 0, count * size) if count else target
        for box in Box.whole(target.shape).cut(size // dtype.itemsize):
            slices, pieces, used = None if box.sizes == target.shape else box.slices, [], 0
            out = target if slices is None else target[slices]
            for index, term in enumerate(terms):
                if not isinstance(term, _Remote):
                    pieces.append(term if slices is None else term[slices])
                    continue
                piece = out
                if index != first or not is_first_in_place:
                    piece = spare[used : (used := used + box.numel * dtype.itemsize)]
                    piece = piece.view(dtype).view(box.sizes)
                pieces.append(piece)
                yield _fetching(term, box.offsets, piece)
            yield self._combining(out, pieces)

    def _combining(self, target: torch.Tensor, terms: list[torch.Tensor]) -> _Step:
        if len(terms) == 1:
            return partial(copy_all, [target], terms)
        return partial(reduce_into, target, terms, *self._phase.reduction)


def _is_readable(run: Run, peer: int, offer: list[_SenderMemory] | None) -> bool:
    if offer is None:
        return False
    if exports := [source.on_device for source in offer if source.on_device]:
        return run.transports.cuda_ipc.attach(peer, exports)
    return all(source.exported for source in offer) or run.transports.direct[peer].is_readable()


def _offer_on_device(run: Run, peer: int, views: list[torch.Tensor]) -> list[_SenderMemory] | None:
    if not all(map(run.transports.cuda_ipc.can_lend, views)):
        return None
    if (
        exports := run.transports.cuda_ipc.export(peer, [v.untyped_storage() for v in views])
    ) is None:
        return None
    for device in {view.device for view in views}:
        devices.synchronize(device)
    return [
        _SenderMemory(
            0, int(view.storage_offset()), view.stride(), dtype_name(view.dtype), exported
        )
        for view, exported in zip(views, exports, strict=True)
    ]


def _offer(
    run: Run, peer: int, packer: Packer, chunks: Sequence[Chunk]
) -> list[_SenderMemory] | None:
    """Where this rank's boxes for `peer` lie, or None if staging them is the better way."""
    connections, views = run.call.channel.connections, packer.sources(chunks)
    if not all(map(_is_plain, views)):
        return _offer_on_device(run, peer, views) if settings.cuda_ipc() else None
    storages = [view.untyped_storage() for view in views]
    is_shared = list(map(connections.mappings.can_lend, storages))
    runs = sum(_runs(view) for view, shared in zip(views, is_shared, strict=True) if not shared)
    if runs * SHORTEST_RUN > sum(view.nbytes for view in views):
        return None
    offer = []
    for view, storage, shared in zip(views, storages, is_shared, strict=True):
        exported = connections.export(peer, storage) if shared else None
        place = (exported.number, int(view.storage_offset())) if exported else (0, view.data_ptr())
        offer.append(_SenderMemory(*place, view.stride(), dtype_name(view.dtype)))
    return offer


def _locate(run: Run, peer: int, source: _SenderMemory, sizes: Shape) -> torch.Tensor | _Remote:
    dtype = named_dtype(source.dtype)
    if source.on_device:
        data = run.transports.cuda_ipc.attached(peer, source.on_device)
    elif source.exported:
        data = run.call.channel.attached(peer, source.exported)
    else:
        return _Remote(run.transports.direct[peer], source.start, source.strides, dtype)
    if extra := data.nbytes % dtype.itemsize:
        data = data[:-extra]
    return data.view(dtype).as_strided(sizes, source.strides, source.start)


def _fetching(remote: _Remote, offsets: Shape, out: torch.Tensor) -> _Step:
    """A function that fills `out` with the part of a remote box that starts at `offsets`."""
    sizes, itemsize = out.shape, out.itemsize
    address = remote.address + sum(map(operator.mul, offsets, remote.strides)) * itemsize
    own = StridedRuns.of(out.data_ptr(), sizes, out.stride(), itemsize)
    return partial(
        remote.process.read, own, StridedRuns.of(address, sizes, remote.strides, itemsize)
    )


def _can_land(remote: _Remote, target: torch.Tensor) -> bool:
    """Whether it is fastest to have the kernel write the box straight into `target`."""
    is_alike = _is_plain(target) and target.dtype == remote.dtype
    return is_alike and (_runs(target) - 1) * SHORTEST_OWN_RUN <= target.nbytes


def _runs(view: torch.Tensor) -> int:
    if view.is_contiguous():
        return 1
    return math.prod(StridedRuns.of(0, view.shape, view.stride(), view.itemsize).sizes)


def _is_plain(view: torch.Tensor) -> bool:
    return view.is_cpu and not (view.is_conj() or view.is_neg())
