"""Handlers for tensors."""

from __future__ import annotations

from typing import Any

import torch

from anyshard.checkpoint.loading.matcher import Entry, Handler, StateMatcher
from anyshard.formats import tree
from anyshard.state.walk import Leaf
from anyshard.tensor.local import as_local
from anyshard.tensor.quantised import is_quantised


class TensorHandler(Handler):
    """A tensor that is filled in place."""

    def resolve(self) -> None:
        self.matcher.named.add(Leaf(self.entry.path, self.entry.live))

    def apply(self) -> Any:
        if is_quantised(self.entry.live):  # its inner tensors have been filled
            torch.autograd.graph.increment_version(self.entry.live)
            return self.entry.live
        return self.matcher.leaves[self.entry.key].value


class ResizedTensorHandler(Handler):
    """A plain tensor in an object's state that was saved with another shape. It comes back new."""

    def resolve(self) -> None:
        self.matcher.request_tensors(self.entry.saved)

    def apply(self) -> Any:
        return self.matcher.with_tensors(self.entry.saved).to(self.entry.live.device)


def resolve_resizable(matcher: StateMatcher, entry: Entry) -> Handler:
    """As `matcher.resolve`, for an entry whose owner accepts a tensor of a new shape."""
    live, saved = entry.live, entry.saved
    if entry.is_replaced and isinstance(live, torch.Tensor) and isinstance(saved, tree.TensorSlot):
        is_plain = as_local(live, saved.key).sharding is None and not live.is_meta
        if is_plain and live.shape != matcher.stored.tensors[saved.key].shape:
            handler = ResizedTensorHandler(matcher, entry)
            handler.resolve()
            return handler
    return matcher.resolve(entry)
