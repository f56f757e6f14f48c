"""`load`: opens a checkpoint on all ranks, and takes a `Loader` through its steps."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from anyshard.checkpoint.fill import Filler
from anyshard.checkpoint.hub import ties
from anyshard.checkpoint.loader import Loader, Options
from anyshard.checkpoint.objects import asks_for_other_ranks
from anyshard.checkpoint.read import Reader
from anyshard.checkpoint.save import wait_for_saves
from anyshard.checkpoint.source import Source, open_together
from anyshard.comm import abort_state
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.comm.world import as_group
from anyshard.errors import InvalidKeyError
from anyshard.formats.storage import Location
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.progress import Progress, checked, reporting
from anyshard.rules import Rules, as_rules
from anyshard.runtime import collector

log = logging.getLogger("anyshard")


class Loaded(Mapping[Any, Any]):
    """The entries that were asked for, and every plain value that was saved.

    `missing` lists the keys that were asked for and not found. `unexpected` lists the saved
    tensors, within the entries asked for, that nothing took. Both are the same on every rank.
    """

    def __init__(self, items: dict[Any, Any], loader: Loader) -> None:
        self._items, self._blocked = items, loader.stored.blocked
        self.missing, self.unexpected = list(loader.missing), loader.unexpected

    def __getitem__(self, key: Any) -> Any:
        if key not in self._items:
            reason = self._blocked.get(str(key)) or (
                "Tensors come back only if asked for with into=, and PerRank state only in a "
                f"group of the same size, or with every=True. There is {list(self._items)[:20]}"
            )
            raise InvalidKeyError(f"{key!r} was not loaded. {reason}")
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"Loaded({list(self)}, missing={self.missing}, unexpected={self.unexpected})"


@collector.paused()
def load(
    path: Location,
    into: Any = None,
    *,
    rules: Rules = None,
    strict: bool = True,
    group: Any = None,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    progress: Progress = False,
) -> Loaded:
    """Fills `into` in place, whatever its shardings and dtypes, and returns the saved values.

    `path` is one of our checkpoints, a Hugging Face model (a file, a folder or a hub id), a
    `torch.save` file or a DCP folder, on a disk or at an s3://, gs:// or az:// URL. Ranks that
    can't read it are served by those that can. `into` is as `save`'s state, and may be on the meta
    device. If no rank passes one, each gets the whole checkpoint, as new CPU tensors.

    Wrong shapes are an error before anything is written. So are missing and unexpected keys,
    unless `strict=False`. `rules` map the checkpoint's names and shapes to the target's; a
    transformers model needs none. `progress` is as for `save`.

    Collective over `group`: the whole job by default, a mesh, a process group, or `LOCAL`.
    """
    group = as_group(group)
    wait_for_saves()
    with group.refusing("load"):
        options = Options(as_rules(rules), bool(strict), check_cap(max_buffer_bytes))
        progress = checked(progress)

    def wants_others(keys: Collection[str]) -> bool:
        return bool(options.rules) or asks_for_other_ranks(into, keys)

    source = group.run("load", lambda call: open_together(call, path, wants_others))
    return load_from(source, into, options, group, progress)


def load_from(
    source: Source, into: Any, options: Options, group: Group, progress: Progress
) -> Loaded:
    def read(call: Call) -> list[str]:
        loader.match(call)
        views, models = loader.found.views, loader.translation.models
        seen = source._replace(stored=loader.stored)  # with what the rules compute
        if apart := ties.differing(call, seen, loader.want, views, models, options.cap):
            return apart
        with Reader(seen.stored, options.cap // 2) as reader:
            call.step(loader.allocate)
            total, label = sum(want.nbytes for want in loader.own.values()), source.stored.location
            with reporting(progress, f"loading {label}", total, not call.index) as advance:
                loader.fill(call, Filler(call, source, reader, options.cap, advance))
        return []

    loader = group.step("load", lambda: Loader(source, into, options, group))
    while apart := group.run("load", read):
        group.step("load", lambda: ties.untie(loader.binding.modules, apart))  # noqa: B023
        loader = group.step("load", lambda: Loader(source, into, options, group))
    items: dict[Any, Any] = group.step("load", loader.finish)
    filled = (part for want in loader.own.values() for part in want.shards.parts)
    abort_state.flag.note_load(filled, [each for _, each, _ in loader.binding.optimizers])
    if loader.scopes:
        group.run("load", loader.hear_the_hooks)
    _warn(loader, into is None, group.index == 0)
    return Loaded(items, loader)


def _warn(loader: Loader, wants_all: bool, is_first: bool) -> None:
    stored = loader.stored
    for caveat in stored.caveats if wants_all else ():
        warnings.warn(caveat, stacklevel=5)
    for text in loader.warnings:
        warnings.warn(text, stacklevel=5)
    for key, reason in stored.blocked.items() if is_first else ():
        log.warning("%r is left out: %s", key, reason)
    if is_first and loader.options.strict and (unused := loader.unexpected):
        log.warning(
            "the model has no use for %d tensor(s) of %s: %s",
            len(unused),
            stored.location,
            unused[:8],
        )
