"""Chooses the handler for an entry.

A new kind of target needs a branch here, a branch in `StateToSave` (`checkpoint/contents.py`), and
a case in `has_handler` (`checkpoint/objects.py`).
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from anyshard.checkpoint.loading.handlers.modules import ModuleHandler
from anyshard.checkpoint.loading.handlers.objects import ObjectHandler, OptimizerHandler
from anyshard.checkpoint.loading.handlers.per_rank import EveryRankHandler, PerRankHandler
from anyshard.checkpoint.loading.handlers.tensors import TensorHandler
from anyshard.checkpoint.loading.handlers.values import ContainerHandler, ValueHandler
from anyshard.checkpoint.loading.matcher import Entry, Handler, StateMatcher
from anyshard.checkpoint.loading.saved_state import ByRank
from anyshard.checkpoint.objects import PerRank, has_handler
from anyshard.checkpoint.optimizers import goes_by_name
from anyshard.formats import tree


def handler_for(matcher: StateMatcher, entry: Entry) -> Handler:
    live = entry.live
    if isinstance(live, torch.Tensor):
        return TensorHandler(matcher, entry)
    if isinstance(live, PerRank):
        if live.every and isinstance(entry.saved, ByRank):
            return EveryRankHandler(matcher, entry)
        return PerRankHandler(matcher, entry)
    if isinstance(live, torch.nn.Module):
        return ModuleHandler(matcher, entry)
    if goes_by_name(live):
        return OptimizerHandler(matcher, entry)
    if has_handler(live):
        return ObjectHandler(matcher, entry)
    is_root = not entry.path and not entry.is_replaced and isinstance(live, Mapping)
    children = live if is_root else tree.children(live, has_handler, entry.path)
    if children is not None:
        return ContainerHandler(matcher, entry, children)
    return ValueHandler(matcher, entry)
