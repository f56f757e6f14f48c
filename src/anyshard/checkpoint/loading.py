"""`load`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash

from anyshard.checkpoint import meta
from anyshard.checkpoint.binding import Binding
from anyshard.checkpoint.filling import Target, check_files, fill
from anyshard.checkpoint.optimizers import Restoration
from anyshard.checkpoint.reading import Reader, check_cast, common_dtype
from anyshard.checkpoint.saved import saved_state
from anyshard.checkpoint.saving import wait_for_saves
from anyshard.comm.call import Answer, Call
from anyshard.comm.world import as_group
from anyshard.errors import InvalidKeyError, InvalidValueError, MismatchError, list_problems
from anyshard.formats.detect import Location, as_path, hub_id, open_checkpoint
from anyshard.formats.stored import Stored
from anyshard.move.dtypes import named_dtype
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.rules import Resolution, Rules, View, as_rules, resolve
from anyshard.runtime import devices, memory
from anyshard.state.describe import Catalog, Entry, Inventory
from anyshard.state.walk import Leaf, name_key
from anyshard.tensor.local import as_local, check_writable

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


@memory.collector_paused()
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
    position, size, cap = group.index, len(group.ranks), max_buffer_bytes
    job = group.step("load", lambda: _Load(path, into, rules, position, size, cap))

    def read(call: Call) -> None:
        job.match(call, strict)
        with Reader(job.stored, job.cap // 4) as reader:
            check_files(call, reader)
            call.step(job.allocate)
            fill(call, reader, job.targets, job.own, job.cap)

    group.run("load", read)
    loaded: Loaded = group.step("load", job.finish)
    return loaded


class _Load:
    """One rank's side of a load, step by step."""

    def __init__(
        self, path: Location, into: Any, rules: Rules, position: int, ranks: int, cap: int
    ) -> None:
        self.cap, self.rules = check_cap(cap), as_rules(rules)
        self.stored = open_checkpoint(path)
        self.targets: dict[str, Target] = {}
        self.own: dict[str, Any] = {}
        self._place = ascii(path if hub_id(path) else as_path(path))
        self._saved, self._is_open = saved_state(self.stored), into is None
        self._binding = Binding(into, self._saved, self.stored.tensors, position, ranks)
        self._inventory = Inventory(self._binding.leaves)
        self._restorations: list[Restoration] = []
        self._renamed: dict[str, View] | None = None  # the whole checkpoint, after the rules
        self._extras: dict[str, View] = {}
        for key, tensor in self._inventory.tensors.items():
            if tensor.device.type != "meta":
                check_writable(tensor, f"the target {key!r}" if key else "the target")

    def match(self, call: Call, strict: bool) -> None:
        """Decides what fills each target, or refuses on every rank. Collective."""
        binding, stored = self._binding, self.stored
        terms = {
            "path": self._place,
            "the checkpoint there": _identity(stored),
            "rules": str(list(self.rules)),
            "strict": str(bool(strict)),
            "max_buffer_bytes": str(self.cap),
        }
        optimizers = [key for key, _, _ in binding.optimizers]
        own = self._inventory.manifest(), binding.scopes, binding.whole, optimizers, self._is_open
        answers = call.agree(terms, own)
        entries = _entries(call, answers)
        scopes, whole, apart = ({key for a in answers for key in a.value[i]} for i in (1, 2, 3))
        shapes = {k: shape for k, shape in stored.shapes.items() if not _is_within(k, apart)}
        if all(answer.value[4] for answer in answers):
            found = self._everything()
        else:
            found = resolve(self.rules, shapes, {k: entry.shape for k, entry in entries.items()})
            chosen = {entries[key].owner: key for key in found.views}  # of ties, the last wins
            self.targets = {key: Target(entries[key], found.views[key]) for key in chosen.values()}
            found.missing = [key for key in found.missing if entries[key].owner not in chosen]
            binding.unfilled = {key for key in binding.leaves if entries[key].owner not in chosen}
            taken = {source for view in found.views.values() for source, _ in view.links}
            self._extras = {
                key: View.of(key, stored.tensors[key].shape)
                for key in binding.extras
                if key not in taken and key in shapes
            }
        missing = {key: found.hint(key) if i < 20 else "" for i, key in enumerate(found.missing)}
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
            advice = " Map names with rules=, or pass strict=False" * (
                strict and bool(missing or self.unexpected)
            )
            headline = f"{stored.location} does not fit the target, which is unchanged.{advice}"
            idle = [f"note that {rule} matches nothing" for rule in found.idle]
            raise MismatchError(list_problems(f"{headline.rstrip('.')}:", idle + problems, 40))
        for key, (entry, view) in self.targets.items():
            for source, _ in view.links:
                check_cast(key, named_dtype(stored.tensors[source].dtype), entry.dtype)

    def _everything(self) -> Resolution:
        found = resolve(self.rules, self.stored.shapes)
        if self.rules:
            self._extras = self._renamed = found.views
        else:
            self._binding.want_whole(self._saved)
            self._extras = {key: found.views[key] for key in self._binding.extras}
        return found

    def _match_optimizers(
        self, call: Call, found: Resolution, missing: dict[str, str]
    ) -> list[str]:
        """Adds their tensors to the targets, and what any rank misses to `missing`."""
        binding, tensors = self._binding, self.stored.tensors
        former = {
            key: source if view == View.of(source, tensors[source].shape) else None
            for key, view in (found.views.items() if self.rules else ())
            for source, _ in view.links[:1]
        }

        def restore() -> list[Any]:
            leaves: dict[str, Leaf] = {}
            lacking, problems, unclaimed = dict(binding.missing), [], {}
            for key, optimizer, saved in binding.optimizers:
                each = Restoration(optimizer, key, saved, tensors, binding.names, former)
                self._restorations.append(each)
                leaves |= {k: Leaf(tensors[k].path, tensor) for k, tensor in each.targets.items()}
                lacking |= each.missing
                problems += each.problems
                unclaimed[key] = each.unclaimed
            self._inventory = Inventory({**binding.leaves, **leaves})
            return [Inventory(leaves).manifest(), lacking, problems, unclaimed]

        answers = call.step(restore)
        for key, entry in _entries(call, answers).items():
            self.targets[key] = Target(entry, View.of(key, entry.shape))
        unclaimed: dict[str, list[str]] = {}
        for (_, lacking, _, left), _ in answers:
            missing |= lacking
            for key, names in left.items():  # another rank's optimizer may have that parameter
                unclaimed[key] = list(filter(set(names).__contains__, unclaimed.get(key, names)))
        self.unexpected += [name for names in unclaimed.values() for name in names]
        return list(dict.fromkeys(problem for answer in answers for problem in answer.value[2]))

    def allocate(self) -> None:
        """Makes the tensors that don't exist yet, and lists all that this rank fills."""
        inventory, tensors = self._inventory, self.stored.tensors
        keys = [key for key in self.targets if key in inventory.tensors]
        made: dict[Any, torch.Tensor] = {}
        room = sum(file.size for file in self.stored.files.values()) + _MAX_REPEATS
        for key, view in self._extras.items():
            sources = [tensors[source] for source, _ in view.links]
            alike = view.shape, *((tensors[source].owner, link) for source, link in view.links)
            if alike not in made:
                dtype = named_dtype(common_dtype(key, {source.dtype for source in sources}))
                if (room := room - torch.Size(view.shape).numel() * dtype.itemsize) < 0:
                    raise InvalidValueError(
                        f"{name_key(key)} in {self.stored.location} repeats the same bytes too "
                        "often; load it into a tensor of your own"
                    )
                made[alike] = memory.empty(view.shape, dtype, devices.CPU)
                self.own[f"\0{key}"] = view, as_local(made[alike], key).shards
            self._binding.extras[key] = made[alike]
        if meta.allocate(inventory, keys):
            inventory = Inventory(inventory.leaves)
        self.own |= {key: (self.targets[key].view, inventory.tensors[key].shards) for key in keys}
        torch.autograd.graph.increment_version([inventory.leaves[key].value for key in keys])

    def finish(self) -> Loaded:
        for restoration in self._restorations:
            restoration.finish()
        if self._renamed is None:
            items = self._binding.finish()
        else:
            tensors = {key: self._binding.extras.pop(key) for key in self._renamed}
            items = self._binding.finish() | tensors
        meta.initialise_buffers(self._binding.modules, self._inventory)
        return Loaded(items, self.missing, self.unexpected)


def _entries(call: Call, answers: Sequence[Answer[Any]]) -> dict[str, Entry]:
    manifests = [Answer(answer.value[0], answer.ranks) for answer in answers]
    catalog = Catalog(manifests, call.ranks, "target", reading=False)
    if catalog.problems:
        raise MismatchError(list_problems("ranks disagree about load:", catalog.problems))
    return catalog.entries


def _is_within(key: str, prefixes: set[str]) -> bool:
    while key not in prefixes and key:
        key = key.rpartition(".")[0]
    return key in prefixes


def _identity(stored: Stored) -> str:
    """Equal for ranks that see the same checkpoint, which a save could replace meanwhile."""
    sizes = [file.size for file in stored.files.values()]
    return stored.checksum or xxhash.xxh3_64_hexdigest(repr((stored.shapes, sizes)).encode())
