"""`save` and `async_save`: the ranks agree on the contents, divide them, and write a file each."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import msgspec
import torch

from anyshard.checkpoint import pending_saves
from anyshard.checkpoint.contents import Contents, StateToSave
from anyshard.checkpoint.pending_saves import SaveFuture, wait_for_saves
from anyshard.checkpoint.shared_transaction import UNCHANGED, shared_transaction
from anyshard.comm import threads
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.comm.world import as_group
from anyshard.errors import UnsupportedError
from anyshard.formats import manifest
from anyshard.formats.data_files import DataFile, Part
from anyshard.formats.entries import Content, FileEntry, State
from anyshard.formats.storage import Location, as_place
from anyshard.formats.transactions.base import SaveTransaction
from anyshard.formats.write_plan import WriteAssignment, assign_writers
from anyshard.move import host_staging
from anyshard.move.dtypes import dtype_name, make_move
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.progress import Advance, Progress, checked, reporting
from anyshard.runtime import collector, devices, memory
from anyshard.runtime.phase import Phase
from anyshard.runtime.profiling import profiled
from anyshard.state.describe import GlobalTensor, LocalState
from anyshard.tensor.local import LocalTensor
from anyshard.tensor.sharded import fit

log = logging.getLogger("anyshard")

_MAX_PENDING = 2
_STEP_BYTES = 16 << 20  # between two reports of progress


class SaveRequest(NamedTuple):
    """The arguments of a save, besides its state."""

    path: Location
    group: Group
    cap: int = DEFAULT_BUFFER_BYTES
    progress: Progress = False
    then: Callable[[], None] | None = None  # what the first rank does once the save is safe
    committing: Callable[[], AbstractContextManager[None]] = nullcontext  # is around its commit
    owner: Hashable = None  # whose next save reports a failure, if not the group's

    @property
    def series(self) -> Hashable:
        """Equal for the saves that report each other's failures."""
        return self.owner or (self.group.ranks, self.group.name)


class _WrittenBox(NamedTuple):
    """A box that this rank writes."""

    part: Part
    view: torch.Tensor


class _SavePlan(NamedTuple):
    place: str
    content: Content
    file: DataFile | None
    views: list[torch.Tensor]  # of the file's parts


def save(
    state: Any,
    path: Location,
    *,
    group: Any = None,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    progress: Progress = False,
) -> None:
    """Saves modules, optimizers, other objects with a `state_dict`, tensors and plain values.

    `state` is one of those, or nested dicts and lists of them, and the checkpoint has the union
    of what the ranks pass. `path` is a folder that they share, or an s3://, gs:// or az:// URL.
    Whatever goes wrong, it holds the whole of its old checkpoint or the whole of the new one.
    `progress` is True to show it, or a function of this rank's bytes done and in all.

    Collective over `group`: the whole job by default, a mesh, a process group, or `LOCAL`.
    """
    save_now(state, SaveRequest(path, as_group(group), max_buffer_bytes, progress))


def async_save(
    state: Any,
    path: Location,
    *,
    group: Any = None,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    progress: Progress = False,
) -> SaveFuture:
    """As `save`, but returns a future once this rank's share is copied to host memory.

    The state may then change. Saves reach the disk in order; a third waits for the first. A state
    that cannot be saved raises here, and a failure to write raises from the future's `result()`.
    If the program doesn't look there, the group's next save raises instead.
    """
    return save_later(state, SaveRequest(path, as_group(group), max_buffer_bytes, progress))


@profiled("save")
def save_now(state: Any, request: SaveRequest) -> None:
    refuse_in_signal_handler(request.group, "save")
    wait_for_saves()
    plan = _plan(state, request, "save")
    request.group.run("save", lambda call: _write(call, plan, request))


@profiled("async_save")
def save_later(state: Any, request: SaveRequest) -> SaveFuture:
    group = request.group
    refuse_in_signal_handler(group, "async_save")
    wait_for_saves(_MAX_PENDING - 1)
    plans = [_plan(state, request, "async_save", snapshot=True)]
    # Calls of its own, so that it can run beside others, and never pairs with another save's.
    token = group.run("async_save", lambda call: call.new_token())
    writers = group.named(f"async_save {token}")
    # Another thread's saves, on a group of its own, may begin in another order on other ranks.
    future = SaveFuture()
    future.queues = {threading.current_thread(), (group.ranks, group.name)}
    future.token, future.place, future.owner = token, plans[0].place, request.series
    before = [other for other in pending_saves.running() if other.queues & future.queues]
    future.set_running_or_notify_cancel()  # a rank that cancelled would strand the others

    def finish() -> None:
        futures.wait(before)
        try:
            writers.run("async_save", lambda call: _write(call, plans.pop(), request))
        except BaseException as error:
            log.error("the checkpoint %s was not saved: %s", request.path, error)
            future.set_exception(error)
        else:
            future.set_result(None)
        writers.close()

    # Not a `Worker`, which atexit waits for: multiprocessing's forked children don't run atexit.
    threading.Thread(target=finish, name="anyshard-save", daemon=False).start()
    pending_saves.add(future)
    return future


def refuse_in_signal_handler(group: Group, label: str) -> None:
    """Raises on this rank alone, which may be in the middle of another call."""
    may_be_torn = len(group.ranks) > 1 or group.job.phase.current is not Phase.IDLE
    if may_be_torn and threads.is_in_signal_handler():
        raise UnsupportedError(
            f"{label} cannot run in a signal handler, which interrupts each rank at another point "
            "of its step. Give the signal to a CheckpointManager, as in signals=[signal.SIGUSR1], "
            "and save when its should_stop() is True"
        )


@collector.paused()
def _plan(state: Any, request: SaveRequest, label: str, snapshot: bool = False) -> _SavePlan:
    """Decides what each rank writes, and checks the format's limits. Collective."""
    with request.group.refusing(label):
        check_cap(request.cap)
        checked(request.progress)
        walked, place = StateToSave(state, request.group, True), as_place(request.path)

    @torch.no_grad()
    def body(call: Call) -> _SavePlan:
        pending_saves.raise_unseen_failures(request.series, call)
        contents = walked.add_buffer_records(call, walked.agree(call, {"path": ascii(place)}))
        assignments = assign_writers(
            {
                key: (tensor.sharding.reduced(), nbytes)
                for key, tensor in contents.tensors.items()
                if tensor.owner == key
                if (nbytes := torch.Size(tensor.shape).numel() * tensor.dtype.itemsize)
            }
        )
        shares = list(_shares(call, walked.local, contents, assignments))
        with call.attempt():
            numbers = {rank: number for number, rank in enumerate(call.ranks)}
            content = manifest.new_content(contents.entries(), assignments, numbers)
            own = None
            if (own_contents := walked.own_contents(call, contents)) is not None:
                shares += _own_shares(walked.own, own_contents)
                manifest.check_readable(msgspec.json.encode(own := own_contents.entries()), State)
            shares.sort(key=lambda share: -share.view.itemsize)
            parts, views = [share.part for share in shares], [share.view for share in shares]
            file = DataFile(call.index, parts, manifest.paging(content), own)
            views = _snapshot(views) if snapshot else views
        return _SavePlan(place, content, file if parts or own else None, views)

    return request.group.run(label, body)


def _shares(
    call: Call, local: LocalState, contents: Contents, assignments: Mapping[str, WriteAssignment]
) -> Iterator[_WrittenBox]:
    """The boxes that this rank writes, with partial values reduced. Collective."""
    for number, (key, entry) in enumerate(contents.tensors.items()):
        if (assignment := assignments.get(key)) is None:
            continue
        shards = reduced_shards(call, entry, local.tensors.get(key))
        if shards and call.rank in assignment.sharding.mesh:
            for held, view in shards.boxes():
                for box in assignment.written_by(call.rank, entry.shape, held):
                    part = Part(key, number, entry.shape, dtype_name(entry.dtype), box)
                    yield _WrittenBox(
                        part, view if box == held else view[box.relative_to(held).slices]
                    )


def reduced_shards(call: Call, entry: GlobalTensor, tensor: LocalTensor | None) -> Shards | None:
    """This rank's shards, if it has the tensor. Partial values are reduced, which is collective."""
    shards = tensor and tensor.shards
    if not entry.sharding.is_partial:
        return shards
    sharding = entry.sharding.reduced()
    whole = tensor and Shards.empty(fit(sharding, entry.shape)[1], entry.dtype, tensor.device)
    move = make_move(entry.shape, entry.sharding, sharding, entry.dtype, entry.dtype)
    Program([move]).run(call, [shards], [whole])
    return whole


def _own_shares(local: LocalState, contents: Contents) -> Iterator[_WrittenBox]:
    for key, entry in contents.tensors.items():
        if entry.owner == key:
            for box, view in local.shards[key].boxes():
                yield _WrittenBox(Part(key, None, entry.shape, dtype_name(entry.dtype), box), view)


def _snapshot(views: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies the boxes' bytes to host memory, in order, though perhaps in more pieces.

    The widest dtypes must come first, for alignment.
    """
    near = sum(view.nbytes for view in views if view.is_cpu)
    buffer, start, copies = memory.empty((near,), torch.uint8, devices.CPU), 0, []
    slabs = host_staging.PinnedSlabs()
    for view in views:
        if view.is_cpu:
            copies.append(host_staging.typed(buffer, start, view.shape, view.dtype))
            host_staging.copy(copies[-1], view)
            start += view.nbytes
        else:
            copies += slabs.start_download(view)
    for device in {view.device for view in views if not view.is_cpu}:
        devices.synchronize(device)
    return copies


def _write(call: Call, plan: _SavePlan, request: SaveRequest) -> None:
    with shared_transaction(call, plan.place) as (site, finish):

        def write() -> FileEntry | None:
            total, label = sum(view.nbytes for view in plan.views), f"saving {plan.place}"
            with reporting(request.progress, label, total, not call.index) as advance:
                data = _bytes_of(plan.views, request.cap // 4, advance)
                cap = request.cap - request.cap // 4
                return plan.file.write(site.data_file(call.index), data, cap) if plan.file else None

        written = call.step(write, FileEntry | None, UNCHANGED)

        def commit(transaction: SaveTransaction) -> None:
            entries = {rank: entry for entry, ranks in written for rank in ranks}
            plan.content.files[: len(call.ranks)] = [entries[rank] for rank in call.ranks]
            with request.committing():
                transaction.commit(plan.content)

        finish(commit)
    if (then := request.then) is not None:
        call.step(lambda: None if call.index else then())


def _bytes_of(views: list[torch.Tensor], cap: int, advance: Advance) -> Iterator[memoryview]:
    buffer = host_staging.HostBuffer(cap)
    for view in views:
        for data in buffer.stream(view.detach()):
            for start in range(0, len(data), _STEP_BYTES):
                yield (step := data[start : start + _STEP_BYTES])
                advance(len(step))
