"""Refuses a publication that vLLM's loaders would take without a word, though it doesn't fit."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from anyshard.errors import MismatchError
from anyshard.sync import adapter_keys

_OF_EXPERTS = re.compile("expert|moe")


def check_shares(shares: Mapping[str, float], config: Any) -> None:
    """Raises if vLLM cuts a tensor to fit. `shares` has the fraction of each that it takes.

    Under data parallelism the engines share out a mixture's experts. The first engine's share is
    never the smaller one, so that engine judges those for all.
    """
    parallel = config.parallel_config
    engines = parallel.data_parallel_size if config.model_config.is_moe else 1
    for key, share in shares.items():
        least = 1.0
        if engines > 1 and _OF_EXPERTS.search(key):
            least = 0 if parallel.data_parallel_index else 1 / engines
        if share < least:
            raise MismatchError(
                f"vLLM would take only a part of {key!r}, so the trainer's model seems to be a "
                "larger one. Start the engine with the trainer's configuration, or cut the tensor "
                "with a Split and an Ignore rule"
            )


def check_unread(unread: Sequence[str], unfilled: Sequence[str], config: Any) -> None:
    """Raises if vLLM passes over an adapter, or over any tensor while parameters stay unfilled."""
    if config.model_config.is_moe and config.parallel_config.data_parallel_size > 1:
        unread = [key for key in unread if not _OF_EXPERTS.search(key)]  # other engines take them
    if adapters := adapter_keys.among(unread):
        raise MismatchError(f"vLLM passes over {adapters[0]!r}. {adapter_keys.REMEDY}")
    if unread and unfilled:
        raise MismatchError(
            f"vLLM passes over {unread[0]!r}, while {min(unfilled)!r} would keep old values. Give "
            "it vLLM's name with a Rename rule; or, if it has no place there, add an Ignore rule"
        )
