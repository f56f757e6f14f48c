"""`Fit`: refuses a publication that an engine would take without a word, though it doesn't fit."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anyshard.errors import MismatchError
from anyshard.sync import adapter_keys

_OF_EXPERTS = re.compile("expert|moe")
_TIED = ("*lm_head.weight", "*embed_tokens.weight", "*wte.weight", "*embeddings.weight")


class Fit(NamedTuple):
    """What decides whether a publication fits an engine."""

    engine: str  # as messages call it
    is_tied: bool = False  # its head is its embedding, and its loader passes over a published head
    engines: int = 1  # that share out a mixture's experts, under data parallelism
    position: int = 0  # of this one among them

    @property
    def tied_patterns(self) -> tuple[str, ...]:
        """The published tensors that must be equal."""
        return _TIED if self.is_tied else ()

    def check_shares(self, shares: Mapping[str, float]) -> None:
        """Raises if the engine cuts a tensor to fit. `shares` has the fraction of each it takes.

        Of shared experts, the first engine's share is never the smaller one, so it judges for all.
        """
        for key, share in shares.items():
            least = 1.0
            if self.engines > 1 and _OF_EXPERTS.search(key):
                least = 0 if self.position else 1 / self.engines
            if share < least:
                raise MismatchError(
                    f"{self.engine} would take only a part of {key!r}, so the trainer's model "
                    "seems to be a larger one. Start the engine with the trainer's configuration, "
                    "or cut the tensor with a Split and an Ignore rule"
                )

    def check_unread(self, unread: Sequence[str], unfilled: Sequence[str]) -> None:
        """Raises if it passes over an adapter, or any tensor while parameters stay unfilled."""
        if self.engines > 1:
            unread = [key for key in unread if not _OF_EXPERTS.search(key)]  # the others take them
        if self.is_tied:
            unread = [key for key in unread if not key.endswith("lm_head.weight")]
        if adapters := adapter_keys.among(unread):
            raise MismatchError(f"{self.engine} passes over {adapters[0]!r}. {adapter_keys.REMEDY}")
        if unread and unfilled:
            raise MismatchError(
                f"{self.engine} passes over {unread[0]!r}, while {min(unfilled)!r} would keep old "
                "values. Give it the engine's name with a Rename rule; or, if it has no place "
                "there, add an Ignore rule"
            )
