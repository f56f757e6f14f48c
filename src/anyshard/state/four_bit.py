"""The scales of bitsandbytes' 4-bit weights, which lie in an attribute of the weight.

`fully_shard` leaves them out of the state dict, so they go nowhere with the weight. Its packed bits
then mean the same only in a model that was quantised from the same base.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from anyshard.move.checksums import sample_of
from anyshard.state.walk import Leaf
from anyshard.tensor.base import QUANT_STATE

SUFFIX = ".absmax"  # what bitsandbytes adds to a weight's key, for its scales
_THEIRS = "quant_state"  # the attribute of a weight that is not sharded
_NONE: Mapping[str, object] = {}


def sampled_scales(
    leaves: Mapping[str, Leaf], with_unsharded: bool = False
) -> dict[str, torch.Tensor]:
    """A sample of each sharded 4-bit weight's scales, by the weight's key."""
    found = {}
    for key, leaf in leaves.items():
        attributes = getattr(leaf.value, "__dict__", _NONE)
        if QUANT_STATE in attributes or (with_unsharded and _THEIRS in attributes):
            state = attributes.get(QUANT_STATE) or attributes.get(_THEIRS)
            scales = getattr(state, "absmax", None)
            if isinstance(scales, torch.Tensor) and not scales.is_meta:
                found[key] = sample_of(scales)
    return found
