"""`load`: matches the target with what was saved, fills its tensors, and restores the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch
import xxhash

from anyshard.checkpoint import meta
from anyshard.checkpoint.optimizers import Restoration
from anyshard.checkpoint.read import Reader, Target, check_cast, check_files, common_dtype, fill
from anyshard.checkpoint.restore_objects import Binding, saved_state
from anyshard.checkpoint.save import wait_for_saves
from anyshard.comm import damage
from anyshard.comm.call import Answer, Call
from anyshard.comm.job import Group
from anyshard.comm.world import as_group
from anyshard.errors import InvalidKeyError, InvalidValueError, MismatchError, list_problems
from anyshard.formats.detect import Location, as_path, hub_id, open_checkpoint
from anyshard.formats.stored import Stored
from anyshard.move.dtypes import named_dtype
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.rules import Rules, View, as_rules
from anyshard.runtime import devices, memory, patches
from anyshard.state.describe import TARGET, Description, GlobalTensor, LocalState, describe, merge
from anyshard.state.match import Match, match
from anyshard.state.walk import Leaf, name_key
from anyshard.tensor.local import as_local

_MAX_REPEATS = 1 << 30  # bytes that new tensors may take beyond the size of the files


class Loaded(Mapping[Any, Any]):
    """The entries that were asked for, and every plain value that was saved.

    `missing` lists the keys that were asked for and not found. `unexpected` lists the saved
    tensors, within the entries asked for, that nothing took. Both are the same on every rank.
    """

    def __init__(self, items: dict[Any, Any], missing: list[str], unexpected: list[str]) -> None:
        self._items, self.missing, self.unexpected = items, missing, unexpected

    def __getitem__(self, key: Any) -> Any:
        if key not in self._items:
            raise InvalidKeyError(
                f"{key!r} was not loaded. Tensors come back only if asked for with into=, and "
                f"PerRank state only in a group of the same size. There is {list(self._items)[:20]}"
            )
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"Loaded({list(self)}, missing={self.missing}, unexpected={self.unexpected})"


@patches.collector_paused()
def load(
    path: Location,
    into: Any = None,
    *,
    rules: Rules = None,
    strict: bool = True,
    group: Any = None,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
) -> Loaded:
    """Fills `into` in place, whatever its shardings and dtypes, and returns the saved values.

    `path` is one of our checkpoints, a Hugging Face model (a file, a folder or a hub id), a
    `torch.save` file or a DCP folder. `into` is as `save`'s state, and may be on the meta device.
    If no rank passes one, each gets the whole checkpoint, as new CPU tensors.

    Wrong shapes are an error before anything is written. So are missing and unexpected keys,
    unless `strict=False`. `rules` map the checkpoint's names and shapes to the target's.

    Collective over `group`: the whole job by default, a mesh, a process group, or `LOCAL`.
    """
    group = as_group(group)
    wait_for_saves()
    loader = group.step("load", lambda: _Loader(path, into, rules, group, max_buffer_bytes))

    def read(call: Call) -> None:
        loader.match(call, strict)
        with Reader(loader.stored, loader.cap // 4) as reader:
            check_files(call, reader)
            call.step(loader.allocate)
            fill(call, reader, loader.targets, loader.own, loader.cap)

    group.run("load", read)
    filled = (part for _, shards in loader.own.values() for part in shards.parts)
    with damage.restoring(filled, [each for _, each, _ in loader.binding.optimizers]):
        loaded: Loaded = group.step("load", loader.finish)
    return loaded


class _Asked(msgspec.Struct, array_like=True):
    """What a rank asks of a checkpoint, besides its tensors."""

    scopes: list[str]  # the entries in which a tensor that nothing takes is unexpected
    whole: list[str]  # the entries within those that come back whole
    optimizers: list[str]
    wants_all: bool


class _OptimizerNeeds(msgspec.Struct, array_like=True):
    """How a rank's optimizers fit their saved state."""

    tensors: Description
    missing: dict[str, str]  # each with a hint
    problems: list[str]
    unclaimed: dict[str, list[str]]  # for each optimizer, the saved parameters that it lacks


class _Loader:
    """One rank's side of a load, step by step."""

    def __init__(self, path: Location, into: Any, rules: Rules, group: Group, cap: int) -> None:
        self.cap, self.rules = check_cap(cap), as_rules(rules)
        self.stored = open_checkpoint(path)
        self.targets: dict[str, Target] = {}  # of all the ranks
        self.own: dict[str, tuple[View, Shards]] = {}  # what this rank fills
        self._place = ascii(path if hub_id(path) else as_path(path))
        self._saved, self._wants_all = saved_state(self.stored), into is None
        self.binding = Binding(
            into, self._saved, self.stored.tensors, group.index, len(group.ranks)
        )
        self._local = LocalState(self.binding.leaves, TARGET)
        self._local.require_writable(allow_meta=True)
        self._restorations: list[Restoration] = []
        self._renamed: dict[str, View] | None = None  # the whole checkpoint, after the rules
        self._extras: dict[str, View] = {}  # the tensors that the load makes

    def match(self, call: Call, strict: bool) -> None:
        """Decides what fills each target, or refuses on every rank. Collective."""
        binding, stored = self.binding, self.stored
        terms = {
            "path": self._place,
            "the checkpoint there": _identity(stored),
            "rules": str(list(self.rules)),
            "strict": str(bool(strict)),
            "max_buffer_bytes": str(self.cap),
        }
        optimizers = [key for key, _, _ in binding.optimizers]
        own = _Asked(binding.scopes, binding.whole, optimizers, self._wants_all)
        want, votes = describe(call, self._local, terms, own, _Asked)
        asked: list[_Asked] = [vote.value for vote in votes]
        if all(each.wants_all for each in asked):
            found = self._everything()
        else:
            found = self._match_tensors(want.tensors, {key for a in asked for key in a.optimizers})
        missing = {key: found.hint(key) if i < 20 else "" for i, key in enumerate(found.missing)}
        scopes = {key for each in asked for key in each.scopes}
        whole = {key for each in asked for key in each.whole}
        self.unexpected = [
            key
            for key in found.unexpected
            if _is_within(key, scopes) and not _is_within(key, whole)
        ]
        problems = found.problems + self._match_optimizers(call, found, missing)
        self.missing = list(missing)
        if strict:
            problems += [f"{name_key(key)} is missing{hint}" for key, hint in missing.items()][:12]
            problems += [f"... and {len(missing) - 12} more are missing"] * (len(missing) > 12)
            problems += [f"{name_key(key)} is unexpected" for key in self.unexpected]
        if problems:
            headline = f"{stored.location} does not fit the target, which is unchanged"
            if strict and (missing or self.unexpected):
                headline += ". Map names with rules=, or pass strict=False"
            raise MismatchError(list_problems(f"{headline}:", found.notes() + problems, 40))
        for key, (entry, view) in self.targets.items():
            for source in view.sources:
                check_cast(key, named_dtype(stored.tensors[source].dtype), entry.dtype)

    def _match_tensors(self, want: Mapping[str, GlobalTensor], optimizers: set[str]) -> Match:
        """Matches all but the state of `optimizers`, which goes by their parameters' names."""
        binding = self.binding
        shapes = {k: s for k, s in self.stored.shapes.items() if not _is_within(k, optimizers)}
        found = match(shapes, want, self.rules)
        self.targets = {key: Target(want[key], found.views[key]) for key in found.chosen.values()}
        binding.unfilled = {key for key in binding.leaves if want[key].owner not in found.chosen}
        taken = {source for view in found.views.values() for source in view.sources}
        self._extras = {
            key: View.of(key, shapes[key])
            for key in binding.extras
            if key not in taken and key in shapes
        }
        return found

    def _everything(self) -> Match:
        """Asks for the whole checkpoint, as new tensors."""
        found = match(self.stored.shapes, None, self.rules)
        if self.rules:
            self._extras = self._renamed = found.views
        else:
            self.binding.want_whole(self._saved)
            self._extras = {key: found.views[key] for key in self.binding.extras}
        return found

    def _match_optimizers(self, call: Call, found: Match, missing: dict[str, str]) -> list[str]:
        """Adds the optimizers' tensors to the targets, and what any rank lacks to `missing`.

        It returns the problems of all ranks. Collective.
        """
        binding, tensors = self.binding, self.stored.tensors
        former = {
            key: source if view == View.of(source, tensors[source].shape) else None
            for key, view in (found.views.items() if self.rules else ())
            for source in view.sources[:1]
        }

        def restore() -> _OptimizerNeeds:
            leaves: dict[str, Leaf] = {}
            lacking, problems, unclaimed = dict(binding.missing), [], {}
            for key, optimizer, saved in binding.optimizers:
                each = Restoration(optimizer, key, saved, tensors, binding.named, former)
                self._restorations.append(each)
                leaves |= {k: Leaf(tensors[k].path, tensor) for k, tensor in each.targets.items()}
                lacking |= each.missing
                problems += each.problems
                unclaimed[key] = each.unclaimed
            if leaves:
                self._local = LocalState(binding.leaves | leaves, TARGET)
            return _OptimizerNeeds(LocalState(leaves).to_wire(), lacking, problems, unclaimed)

        answers: list[Answer[_OptimizerNeeds]] = call.step(restore, _OptimizerNeeds)
        want = merge(call, [Answer(needs.tensors, ranks) for needs, ranks in answers], TARGET)
        for key, tensor in want.tensors.items():
            self.targets[key] = Target(tensor, View.of(key, tensor.shape))
        unclaimed: dict[str, list[str]] = {}
        for needs, _ in answers:
            missing |= needs.missing
            for key, names in needs.unclaimed.items():  # another rank may have that parameter
                unclaimed[key] = list(filter(set(names).__contains__, unclaimed.get(key, names)))
        self.unexpected += [name for names in unclaimed.values() for name in names]
        return list(dict.fromkeys(problem for needs, _ in answers for problem in needs.problems))

    def allocate(self) -> None:
        """Makes the tensors that don't exist yet, and lists all that this rank fills."""
        local, tensors = self._local, self.stored.tensors
        keys = [key for key in self.targets if key in local.tensors]
        made: dict[Any, torch.Tensor] = {}
        room = sum(file.size for file in self.stored.files.values()) + _MAX_REPEATS
        for key, view in self._extras.items():
            sources = [tensors[source] for source in view.sources]
            alike = view.shape, view.origin(tensors)
            if alike not in made:
                dtype = named_dtype(common_dtype(key, {source.dtype for source in sources}))
                if (room := room - torch.Size(view.shape).numel() * dtype.itemsize) < 0:
                    raise InvalidValueError(
                        f"{name_key(key)} in {self.stored.location} repeats the same bytes too "
                        "often; load it into a tensor of your own"
                    )
                made[alike] = memory.empty(view.shape, dtype, devices.CPU)
                self.own[f"\0{key}"] = view, as_local(made[alike], key).shards
            self.binding.extras[key] = made[alike]
        if meta.allocate(local, keys):
            local = LocalState(local.leaves, TARGET)
        self.own |= {key: (self.targets[key].view, local.shards[key]) for key in keys}
        local.mark_written(keys)

    def finish(self) -> Loaded:
        for restoration in self._restorations:
            restoration.finish()
        if self._renamed is None:
            items = self.binding.finish()
        else:
            tensors = {key: self.binding.extras.pop(key) for key in self._renamed}
            items = self.binding.finish() | tensors
        meta.initialise_buffers(self.binding.modules, self._local)
        return Loaded(items, self.missing, self.unexpected)


def _is_within(key: str, prefixes: set[str]) -> bool:
    while key not in prefixes and key:
        key = key.rpartition(".")[0]
    return key in prefixes


def _identity(stored: Stored) -> str:
    """Equal for ranks that see the same checkpoint, which a save could replace meanwhile."""
    sizes = [file.size for file in stored.files.values()]
    return stored.checksum or xxhash.xxh3_64_hexdigest(repr((stored.shapes, sizes)).encode())
