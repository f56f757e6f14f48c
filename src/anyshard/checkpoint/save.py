"""`save` and `async_save`: the ranks agree on the contents, divide them, and write a file each."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import msgspec
import torch

from anyshard import settings
from anyshard.checkpoint import optimizers
from anyshard.checkpoint.objects import NamedTensors, PerRank, as_dict, is_special, rank_step
from anyshard.comm import flights
from anyshard.comm.call import Answer, Call, Ranks
from anyshard.comm.job import Group
from anyshard.comm.world import as_group
from anyshard.errors import (
    InvalidTypeError,
    InvalidValueError,
    MismatchError,
    list_problems,
    name_ranks,
)
from anyshard.formats import manifest, safetensors, tree
from anyshard.formats.detect import Location, as_path
from anyshard.formats.folder import Draft, data_file
from anyshard.formats.stored import DTYPES, Path
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.sharding import BoxSharding
from anyshard.move.dtypes import dtype_name, make_move
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from anyshard.runtime import devices, memory, patches
from anyshard.state import staging
from anyshard.state.describe import GlobalTensor, LocalState, describe
from anyshard.state.fingerprint import check_presumed_replicas
from anyshard.state.walk import Leaf, ModuleState, name_key
from anyshard.tensor.operators.collectives import ranks_along
from anyshard.tensor.sharded import fit

log = logging.getLogger("anyshard")

Commit = Callable[[Draft], None]

_MAX_PENDING = 2
_MIN_STRIPED_BYTES = 1 << 20
_ADVICE = "; wrap state that is meant to differ in anyshard.PerRank"
_UNCHANGED = ". What was at the path is unchanged"


class Contents(NamedTuple):
    """What a checkpoint will hold. It is the same on every rank."""

    tensors: dict[str, GlobalTensor]
    values: list[tuple[Path, Any]]


class Share(NamedTuple):
    """A box that this rank writes."""

    key: str
    box: Box
    view: torch.Tensor


class _SavePlan(NamedTuple):
    path: str
    contents: Contents
    shares: list[Share]


class SaveFuture(futures.Future[None]):
    """Done when the checkpoint is on disk. `wait` is another name for `result`."""

    queues: set[Hashable]  # its thread and its group: it waits for the earlier saves of either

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
    wait_for_saves(_MAX_PENDING - 1)
    plans = [_plan(state, path, group, "async_save", snapshot=True)]
    # Calls of its own, so that it can run beside others, and never pairs with another save's.
    token = group.run("async_save", lambda call: call.new_token())
    writers = group.named(f"async_save {token}")
    # Another thread's saves, on a group of its own, may begin in another order on other ranks.
    future = SaveFuture()
    future.queues = {threading.current_thread(), (group.ranks, group.name)}
    before = [other for other in _pending.copy() if other.queues & future.queues]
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
        writers.close()

    # Not a `Worker`, which atexit waits for: multiprocessing's forked children don't run atexit.
    threading.Thread(target=finish, name="anyshard-save", daemon=False).start()
    _pending.append(future)
    future.add_done_callback(lambda _: _pending.remove(future))
    return future


def wait_for_saves(but: int = 0) -> None:
    """Waits until at most `but` of this process's saves are running. Each has its own deadline."""
    running = [future for future in _pending.copy() if not future.done()]
    futures.wait(running[: len(running) - but])


@patches.collector_paused()
def _plan(
    state: Any, path: Location, group: Group, label: str, snapshot: bool = False
) -> _SavePlan:
    with group.refusing(label):
        own, place = StateToSave(state, group), as_path(path)

    @torch.no_grad()
    def body(call: Call) -> _SavePlan:
        contents = own.agree(call, {"path": ascii(place)})
        shares = _own_shares(call, own.local, contents)
        shares.sort(key=lambda share: -share.view.itemsize)
        if snapshot:
            call.step(lambda: _snapshot(shares))
        return _SavePlan(place, contents, shares)

    return group.run(label, body)


class StateToSave:
    """This rank's tensors and plain values, with each object replaced by its state."""

    def __init__(self, state: Any, group: Group) -> None:
        self.values: list[tuple[Path, bytes]] = []  # as JSON
        self._group = group
        self._named = NamedTensors()
        self._optimizers: list[tuple[Path, torch.optim.Optimizer]] = []
        if not (state is None or is_special(state) or isinstance(state, Mapping | list | tuple)):
            raise InvalidTypeError(
                f"the state to save is a dict, a module or a tensor, not a {type(state).__name__}; "
                "the path comes second"
            )
        self._add(state, ())
        for path, optimizer in self._optimizers:  # now that the parameters have names
            self._add(optimizers.by_name(optimizer, self._named), path)
        self.local = LocalState(self._named.leaves)
        self.local.require_readable()
        flights.require_sound("saving", self.local.parts())
        for key, tensor in self.local.tensors.items():
            if dtype_name(tensor.dtype) not in DTYPES:
                raise InvalidTypeError(f"{name_key(key)} is {tensor.dtype}; view it as integers")

    def _add(self, state: Any, prefix: Path, buffer_ids: frozenset[int] = frozenset()) -> None:
        for path, value in tree.walk(state, is_special, prefix):
            if isinstance(value, tree.Plain):
                self.values.append((path, msgspec.json.encode(value.encoded)))
            elif isinstance(value, torch.Tensor):
                self._named.add(Leaf(path, value, id(value) in buffer_ids))
            elif isinstance(value, PerRank):
                size = len(self._group.ranks)
                self.values.append((path, msgspec.json.encode({tree.PER_RANK: size})))
                self._add(value.value, (*path, rank_step(self._group.index)))
            elif isinstance(value, torch.nn.Module):
                module = ModuleState(value)
                named = {module.bare_names[name]: item for name, item in module.values.items()}
                self._add(named, path, module.buffer_ids)
            elif isinstance(value, torch.optim.Optimizer):
                self._optimizers.append((path, value))
            else:
                self._add(as_dict(value.state_dict()), path)

    def agree(self, call: Call, terms: Mapping[str, str]) -> Contents:
        """Merges the ranks' states, or raises on all if they conflict. Collective."""
        headline = f"{call.label} needs the same state from every rank that passes it{_ADVICE}:"
        kind = list[tuple[Path, bytes]]
        state, answers = describe(call, self.local, terms, self.values, kind, headline)
        values = _agreed_values(answers, headline)
        check_presumed_replicas(call, self.local, state.tensors, headline)
        try:
            tree.assemble({key: tensor.path for key, tensor in state.tensors.items()}, values)
        except InvalidValueError as error:
            raise MismatchError(f"between ranks, {error}{_ADVICE}") from None
        return Contents(state.tensors, values)


def _agreed_values(
    answers: Iterable[Answer[list[tuple[Path, bytes]]]], headline: str
) -> list[tuple[Path, Any]]:
    """The union of the ranks' plain values, or an error that lists those that differ."""
    versions: dict[Path, dict[bytes, list[int]]] = {}
    for values, ranks in answers:
        for path, text in values:
            versions.setdefault(path, {}).setdefault(text, []).extend(ranks)
    problems = []
    for path, texts in versions.items():
        if len(texts) > 1:
            told = [f"{name_ranks(by)}: {text.decode():.60}" for text, by in texts.items()]
            problems.append(f"{tree.name_path(path)} differs between ranks - {'; '.join(told[:4])}")
    if problems:
        raise MismatchError(list_problems(headline, problems))
    return [(path, msgspec.json.decode(next(iter(texts)))) for path, texts in versions.items()]


def _own_shares(call: Call, local: LocalState, contents: Contents) -> list[Share]:
    """The boxes that this rank writes. Replicas divide theirs among them. Collective."""
    alike: dict[Ranks, list[Share]] = {}
    for key, entry in contents.tensors.items():
        tensor = local.tensors.get(key)
        if entry.owner != key:
            continue
        sharding, shards = entry.sharding.reduced(), tensor and tensor.shards
        if entry.sharding.is_partial:
            whole = tensor and Shards.empty(
                fit(sharding, entry.shape)[1], entry.dtype, tensor.device
            )
            move = make_move(entry.shape, entry.sharding, sharding, entry.dtype, entry.dtype)
            Program([move]).run(call, [shards], [whole])
            shards = whole
        for box, view in shards.boxes() if shards and call.rank in sharding.mesh else ():
            if isinstance(sharding, BoxSharding):
                holders = tuple(sharding.holders[box])
            else:
                axes = tuple(i for i, p in enumerate(sharding.placements) if p.is_replicate())
                holders = ranks_along(sharding.mesh, call.rank, axes)
            alike.setdefault(holders, []).append(Share(key, box, view))
    return [
        share
        for holders, shares in alike.items()
        for share in _dealt(shares, len(holders), holders.index(call.rank))
    ]


def _dealt(shares: list[Share], count: int, own: int) -> Iterable[Share]:
    """The part of `shares`, which `count` ranks all hold, for the one with index `own`.

    A box is cut only if it is too large for the ranks to get about equal bytes otherwise.
    """
    if count == 1:
        yield from shares
        return
    large = max(sum(share.view.nbytes for share in shares) // (4 * count), _MIN_STRIPED_BYTES)
    loads = [0] * count
    for key, box, view in sorted(shares, key=lambda share: (-share.view.nbytes, *share[:2])):
        stripes = min(count, -(-view.nbytes // _MIN_STRIPED_BYTES)) if view.nbytes > large else 1
        for stripe in box.stripes(stripes):
            writer = loads.index(min(loads))
            loads[writer] += stripe.numel * view.itemsize
            if writer == own:
                yield Share(key, stripe, view[stripe.relative_to(box).slices])


def _snapshot(shares: list[Share]) -> None:
    """Replaces each share's view with a copy in host memory. The widest dtypes must come first."""
    far = {share.view.device for share in shares if not share.view.is_cpu}
    near = sum(share.view.nbytes for share in shares if share.view.is_cpu)
    buffer, start = memory.empty((near,), torch.uint8, devices.CPU), 0
    for index, (key, box, view) in enumerate(shares):
        if view.is_cpu:
            copy = staging.typed(buffer, start, box.sizes, view.dtype)
            start += view.nbytes
        else:
            copy = staging.host_tensor(box.sizes, view.dtype, view.device)
        staging.copy(copy, view, non_blocking=True)
        shares[index] = Share(key, box, copy)
    for device in far:
        devices.settle(device)


@contextmanager
def shared_draft(call: Call, path: str) -> Iterator[tuple[str, str, Callable[[Commit], object]]]:
    """Starts a new checkpoint at `path`, which the first rank holds. Collective.

    It gives the folder, the token in its files' names, and a collective function that has the
    first rank commit the draft. Without that, the draft is discarded.
    """
    # The others must not give up on the first rank while it waits for its turn at the folder.
    draft = Draft(path, settings.timeout() / 2) if call.index == 0 else None
    with ExitStack() as stack:

        def start() -> tuple[str, str] | None:
            return (stack.enter_context(draft).folder, draft.token) if draft else None

        def end(commit: Commit) -> None:
            if draft is not None:
                with stack:
                    commit(draft)

        folder, token = call.step(start, tuple[str, str] | None)[0].value
        yield folder, token, lambda commit: call.step(lambda: end(commit))


def _write(call: Call, plan: _SavePlan) -> None:
    with shared_draft(call, plan.path) as (folder, token, finish):
        file = data_file(folder, token, call.index)
        written = call.step(lambda: _write_file(file, plan), bytes | None, _UNCHANGED)
        finish(lambda draft: draft.commit(_manifest(plan.contents, written)))


def item_name(key: str, box: Box, shape: Shape) -> str:
    """A box's name in its safetensors file. A whole tensor goes by its key."""
    is_clear = key not in ("", safetensors.METADATA) and not key.endswith("]")
    return key if box.sizes == shape and is_clear else f"{key}{box}"


def _write_file(file: str, plan: _SavePlan) -> bytes | None:
    """Writes this rank's file. Returns its manifest entries, which only one rank decodes."""
    if not plan.shares:
        return None
    items = [
        safetensors.Item(
            item_name(key, box, plan.contents.tensors[key].shape), dtype_name(view.dtype), box.sizes
        )
        for key, box, view in plan.shares
    ]
    buffer = staging.HostBuffer()
    with safetensors.Writer(file, items) as writer, torch.no_grad():
        for share in plan.shares:
            for data in buffer.stream(share.view):
                writer.write(data)
    boxes = [
        (share.key, manifest.BoxEntry.of(share.box, 0, extent))
        for share, extent in zip(plan.shares, writer.extents, strict=True)
    ]
    return msgspec.msgpack.encode((manifest.FileEntry.of(file, writer.file), boxes))


_decode_file = msgspec.msgpack.Decoder(
    tuple[manifest.FileEntry, Sequence[tuple[str, manifest.BoxEntry]]]
).decode


def _manifest(contents: Contents, written: Iterable[Answer[bytes | None]]) -> manifest.Content:
    tensors = {
        key: manifest.TensorEntry(
            entry.path,
            dtype_name(entry.dtype),
            entry.shape,
            tied_to=None if entry.owner == key else entry.owner,
        )
        for key, entry in contents.tensors.items()
    }
    files = []
    for number, data in enumerate(filter(None, (answer.value for answer in written))):
        file, boxes = _decode_file(data)
        files.append(file)
        for key, box in boxes:
            box.file = number
            tensors[key].boxes.append(box)
    values = [manifest.ValueEntry(*value) for value in contents.values]
    return manifest.Content(files, list(tensors.values()), values)
