"""`save` and `async_save`."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent import futures
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec
import torch

from anyshard.checkpoint import buffers
from anyshard.checkpoint.contents import Contents, Share, Union, own_shares, unite
from anyshard.checkpoint.steps import open_draft
from anyshard.comm.call import Answer, Call
from anyshard.comm.job import Group
from anyshard.comm.world import as_group
from anyshard.formats import manifest, safetensors
from anyshard.formats.detect import Location, as_path
from anyshard.formats.folder import data_file
from anyshard.geometry.box import Box, Shape
from anyshard.move.dtypes import dtype_name
from anyshard.runtime import devices, memory

log = logging.getLogger("anyshard")

_MAX_PENDING = 2
_UNCHANGED = ". What was at the path is unchanged"


class _Plan(NamedTuple):
    path: str
    union: Union
    shares: list[Share]


class SaveFuture(futures.Future[None]):
    """Done when the checkpoint is on disk. `wait` is `result`, as other handles spell it."""

    def wait(self, timeout: float | None = None) -> None:
        self.result(timeout)


_pending: list[SaveFuture] = []
os.register_at_fork(after_in_child=_pending.clear)


def save(state: Any, path: Location, *, group: Any = None) -> None:
    """Saves modules, optimizers, other objects with a `state_dict`, tensors and plain values.

    `state` is one of those, or nested dicts and lists of them, and the checkpoint has the union
    of what the ranks pass. `path` is a folder on a file system that they share. Whatever goes
    wrong, it holds the whole of its old checkpoint or the whole of the new one.

    Collective over `group`: the whole job by default, a mesh, a process group, or `LOCAL`.
    """
    group = as_group(group)
    wait_for_saves()
    plan = _plan(state, path, group, "save")
    group.run("save", lambda call: _write(call, plan))


def async_save(state: Any, path: Location, *, group: Any = None) -> SaveFuture:
    """As `save`, but returns a future once this rank's share is copied to host memory.

    The state may then change. Saves reach the disk in order; a third waits for the first. A state
    that cannot be saved raises here, and a failure to write raises from the future's `result()`.
    """
    group = as_group(group)
    writers = group.on_channel("checkpoints")
    wait_for_saves(_MAX_PENDING - 1)
    plans = [_plan(state, path, group, "async_save", snapshot=True)]
    if not writers.cache:  # meet now: the job's store may be gone before the write ends
        wait_for_saves()
        writers.cache["met"] = writers.run("async_save", lambda call: call.gather(None))
    future, before = SaveFuture(), _pending[-1:]
    future.set_running_or_notify_cancel()  # a rank that cancelled would strand the others

    def finish() -> None:
        futures.wait(before)
        try:
            writers.run("async_save", lambda call: _write(call, plans.pop()))
        except BaseException as error:
            log.error("the checkpoint %s was not saved: %s", path, error)
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=finish, name="anyshard-save", daemon=False).start()
    _pending.append(future)
    return future


def wait_for_saves(but: int = 0) -> None:
    """Waits until at most `but` of this process's saves are running. Each has its own deadline."""
    futures.wait(_pending[: len(_pending) - but])
    _pending[:] = [future for future in _pending if not future.done()]


@memory.collector_paused()
def _plan(state: Any, path: Location, group: Group, label: str, snapshot: bool = False) -> _Plan:
    with group.refusing(label):
        contents, place = Contents(state, group.index, len(group.ranks)), as_path(path)

    @torch.no_grad()
    def body(call: Call) -> _Plan:
        union = unite(call, contents, {"path": ascii(place)})
        shares = own_shares(call, contents.inventory, union)
        shares.sort(key=lambda share: -share.view.itemsize)
        if snapshot:
            call.step(lambda: _snapshot(shares))
        return _Plan(place, union, shares)

    return group.run(label, body)


def _snapshot(shares: list[Share]) -> None:
    """Puts copies in host memory in place of the views, which come widest dtype first."""
    far = {share.view.device for share in shares if not share.view.is_cpu}
    near = sum(share.view.nbytes for share in shares if share.view.is_cpu)
    buffer, start = memory.empty((near,), torch.uint8, devices.CPU), 0
    for index, (key, box, view) in enumerate(shares):
        if view.is_cpu:
            copy = buffers.typed(buffer, start, box.sizes, view.dtype)
            start += view.nbytes
        else:
            copy = buffers.host_tensor(box.sizes, view.dtype, view.device)
        buffers.copy(copy, view, non_blocking=True)
        shares[index] = Share(key, box, copy)
    for device in far:
        devices.settle(device)


def _write(call: Call, plan: _Plan) -> None:
    with ExitStack() as stack:
        draft, folder, token = open_draft(call, plan.path, stack)
        file = data_file(folder, token, call.index)
        written = call.step(lambda: _write_file(file, plan), outcome=_UNCHANGED)

        def commit() -> None:
            if draft is not None:
                with stack:
                    draft.commit(_content(plan.union, written))

        call.step(commit)


def item_name(key: str, box: Box, shape: Shape) -> str:
    """A box's name in its safetensors file. A whole tensor goes by its key."""
    is_clear = key not in ("", safetensors.METADATA) and not key.endswith("]")
    return key if box.sizes == shape and is_clear else f"{key}{box}"


def _write_file(file: str, plan: _Plan) -> bytes | None:
    """What the manifest must say about it. The other ranks pass that by without decoding it."""
    if not plan.shares:
        return None
    items = [
        safetensors.Item(
            item_name(key, box, plan.union.entries[key].shape), dtype_name(view.dtype), box.sizes
        )
        for key, box, view in plan.shares
    ]
    staging = buffers.Staging()
    with safetensors.Writer(file, items) as writer, torch.no_grad():
        for share in plan.shares:
            for data in staging.stream(share.view):
                writer.write(data)
    boxes = [
        (share.key, manifest.BoxEntry.of(share.box, 0, extent))
        for share, extent in zip(plan.shares, writer.extents, strict=True)
    ]
    return msgspec.msgpack.encode((manifest.FileEntry.of(file, writer.file), boxes))


_decode_file = msgspec.msgpack.Decoder(
    tuple[manifest.FileEntry, Sequence[tuple[str, manifest.BoxEntry]]]
).decode


def _content(union: Union, written: Iterable[Answer[Any]]) -> manifest.Content:
    tensors = {
        key: manifest.TensorEntry(
            entry.path,
            dtype_name(entry.dtype),
            entry.shape,
            tied_to=None if entry.owner == key else entry.owner,
        )
        for key, entry in union.entries.items()
    }
    files = []
    for number, data in enumerate(filter(None, (answer.value for answer in written))):
        file, boxes = _decode_file(data)
        files.append(file)
        for key, box in boxes:
            box.file = number
            tensors[key].boxes.append(box)
    values = [manifest.ValueEntry(*value) for value in union.values]
    return manifest.Content(files, list(tensors.values()), values)
