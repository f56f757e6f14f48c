"""`load`: opens a checkpoint on all ranks, and fills the caller's state from it."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from anyshard.checkpoint.loading.plan import LoadOptions
from anyshard.checkpoint.loading.run import Loaded, load_from
from anyshard.checkpoint.objects import asks_for_other_ranks
from anyshard.checkpoint.pending_saves import wait_for_saves
from anyshard.checkpoint.source import Opener, Source, WantsOthers, open_together
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.comm.world import as_group
from anyshard.formats.runs import megatron, model_within
from anyshard.formats.storage import Location
from anyshard.integrations.huggingface.key_mapping import HubKeyMapping
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.progress import Progress, checked
from anyshard.rules import Rules, as_rules
from anyshard.runtime import collector
from anyshard.state.transformers_private import models_in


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
    `torch.save` file, a DCP folder or a run of DeepSpeed, verl or Megatron, on a disk or at an
    s3://, gs:// or az:// URL. Ranks that can't read it are served by those that can. `into` is as
    `save`'s state, and may be on the meta device. If no rank passes one, each gets the whole
    checkpoint, as new CPU tensors.

    Wrong shapes are an error before anything is written. So are missing and unexpected keys,
    unless `strict=False`. `rules` map the checkpoint's names and shapes to the target's; a
    transformers model needs none. `progress` is as for `save`.

    Collective over `group`: the whole job by default, a mesh, a process group, or `LOCAL`.
    """

    def open_path(call: Call, wants_others: WantsOthers) -> Source:
        return open_together(call, path, wants_others)

    options: dict[str, Any] = {
        "rules": rules,
        "strict": strict,
        "max_buffer_bytes": max_buffer_bytes,
    }
    return load_through(open_path, into, as_group(group), progress=progress, **options)


def _as_wanted(source: Source, into: Any, has_rules: bool) -> Source:
    """A bare module takes the model of another trainer's run."""
    if not isinstance(into, torch.nn.Module):
        return source
    models = [] if has_rules else [model for _, model in models_in(into)]
    config = models[0].config.to_dict() if models else None
    return source._replace(stored=model_within(source.stored, config))


@collector.paused()
def load_through(
    opener: Opener,
    into: Any,
    group: Group,
    *,
    rules: Rules = None,
    strict: bool = True,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    progress: Progress = False,
) -> Loaded:
    """As `load`, from whatever `opener` opens."""
    wait_for_saves()
    with group.refusing("load"):
        options = LoadOptions(as_rules(rules), bool(strict), check_cap(max_buffer_bytes))
        progress = checked(progress)

    def wants_others(keys: Collection[str]) -> bool:
        return bool(options.rules) or asks_for_other_ranks(into, keys)

    source = group.run("load", lambda call: opener(call, wants_others))
    if source.stored.weights_key or source.stored.format == megatron.FORMAT:
        source = group.step("load", partial(_as_wanted, source, into, bool(options.rules)))
    return load_from(source, into, options, group, progress, HubKeyMapping)
