"""Keeps the 4-bit weights of bitsandbytes from being paired with another model's scales.

A checkpoint has only a checksum of those scales, and so fits a model from the same base.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from anyshard.checkpoint.buffers import describe_bits
from anyshard.errors import MismatchError, UnsupportedError, first_few, list_problems
from anyshard.formats.stored import not_ignored
from anyshard.rules import Rule
from anyshard.state import four_bit
from anyshard.state.walk import Leaf


def hidden_scales(leaves: Mapping[str, Leaf]) -> dict[str, torch.Tensor]:
    """A sample of each 4-bit weight's scales, by the key that bitsandbytes would give them."""
    return {
        key + suffix: sample
        for key, samples in four_bit.of_sharded(leaves).items()
        for suffix, sample in samples.items()
    }


def require_same_scales(
    targets: Mapping[str, Leaf], saved_bits: Mapping[str, str], rules: Sequence[Rule]
) -> None:
    """Raises if a load would fill a 4-bit weight whose scales are not those that `save` saw."""
    differing = [
        key.rpartition(".")[0]
        for key, scales in hidden_scales(targets).items()
        if key in saved_bits and describe_bits(scales) != saved_bits[key]
    ]
    if keys := not_ignored(differing, rules):
        headline = (
            "these 4-bit weights were saved with other scales than they have, and no checkpoint "
            "holds those. Build the model from the same base weights, or add an Ignore rule:"
        )
        raise MismatchError(list_problems(headline, list(map(repr, keys))))


def refuse_export(sources: Mapping[str, Leaf], rules: Sequence[Rule]) -> None:
    """Raises if an export would write 4-bit weights, which mean nothing without their scales."""
    if keys := not_ignored(four_bit.of_sharded(sources), rules):
        raise UnsupportedError(
            f"the sharded 4-bit weights {first_few(list(map(repr, keys)), 3)} would be exported "
            "without their scales. Export only the adapter, or add an Ignore rule"
        )
