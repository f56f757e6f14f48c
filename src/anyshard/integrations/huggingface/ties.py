"""Unties weights that a hub model's file has with different values, as `from_pretrained` does."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from anyshard.checkpoint.loading.module_hooks import ModuleLoader
from anyshard.checkpoint.loading.ties import differ
from anyshard.checkpoint.read import Reader
from anyshard.checkpoint.source import Source
from anyshard.comm.call import Call
from anyshard.integrations.huggingface import transformers_private
from anyshard.rules import View
from anyshard.state.describe import GlobalTensor

log = logging.getLogger("anyshard")


def differing(
    call: Call,
    source: Source,
    want: Mapping[str, GlobalTensor],
    views: Mapping[str, View],
    models: Sequence[str],
    cap: int,
) -> list[str]:
    """The tied keys whose sources differ from that of an earlier key. Collective."""
    stored, first = source.stored, dict[str, str]()
    pairs = [
        (earlier, key)
        for key, view in views.items()
        if key.startswith(tuple(models))
        if views[earlier := first.setdefault(want[key].owner, key)].origin(stored.tensors)
        != view.origin(stored.tensors)
    ]

    def compare() -> list[str]:
        if call.rank not in source.readers:
            return []
        share = slice(source.readers.index(call.rank), None, len(source.readers))
        with Reader(stored, cap // 4) as reader:
            return [
                key
                for earlier, key in pairs
                if differ(reader, (views[earlier], views[key]), want[earlier].dtype, cap, share)
            ]

    answers = call.step(compare, list[str]) if pairs else ()
    return sorted({key for keys, _ in answers for key in keys})


def untie(loads: Iterable[ModuleLoader], keys: Sequence[str]) -> None:
    """Gives these keys parameters of their own."""
    for load in loads:
        for name, model in transformers_private.models_in(load.module):
            prefix = load.prefix + load.state.bare_prefix(name)
            for key in (key.removeprefix(prefix) for key in keys if key.startswith(prefix)):
                parent, _, attribute = key.rpartition(".")
                old = getattr(holder := model.get_submodule(parent), attribute)
                setattr(holder, attribute, nn.Parameter(old.detach().clone(), old.requires_grad))
                transformers_private.declared_ties(model).pop(key, None)
                log.warning(
                    "%r is tied in the model, but has values of its own in the file, so it is now "
                    "a new parameter. An optimizer that was made before lacks it",
                    prefix + key,
                )
