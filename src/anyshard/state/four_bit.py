"""The scales of bitsandbytes' 4-bit weights, which lie in an attribute of the weight.

`fully_shard` leaves them out of the state dict, so they go nowhere with the weight. Its packed bits
then mean the same only in a model that was quantised from the same base, in the same way.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from anyshard.move.checksums import sample_of
from anyshard.state.walk import Leaf
from anyshard.tensor.base import QUANT_STATE

# What bitsandbytes adds to a weight's key: for its scales, for the 16 values that its bits choose
# from, and for the scales of its scales, if those are quantised too.
ABSMAX, _CODE_BOOK, _NESTED = ".absmax", ".quant_map", ".nested_absmax"

Samples = dict[str, torch.Tensor]  # of one weight's scales and code book, by those suffixes


def of_sharded(leaves: Mapping[str, Leaf]) -> dict[str, Samples]:
    """The samples of each sharded 4-bit weight, by its key."""
    found = {}
    for key, leaf in leaves.items():
        if QUANT_STATE in getattr(leaf.value, "__dict__", ()):
            state = vars(leaf.value)[QUANT_STATE]
            tensors = {
                ABSMAX: getattr(state, "absmax", None),
                _CODE_BOOK: getattr(state, "code", None),
                _NESTED: getattr(getattr(state, "state2", None), "absmax", None),
            }
            if samples := _sampled(tensors):
                found[key] = samples
    return found


def of_unsharded(leaves: Mapping[str, Leaf]) -> dict[str, Samples]:
    """The same for the 4-bit weights whose scales are entries of the state."""
    found = {}
    for key in [key.removesuffix(ABSMAX) for key in leaves if key.endswith(ABSMAX)]:
        if key in leaves and key + _CODE_BOOK in leaves:
            suffixes = [each for each in (ABSMAX, _CODE_BOOK, _NESTED) if key + each in leaves]
            if samples := _sampled({each: leaves[key + each].value for each in suffixes}):
                found[key] = samples
    return found


def _sampled(tensors: Mapping[str, object]) -> Samples:
    return {
        suffix: sample_of(tensor)
        for suffix, tensor in tensors.items()
        if type(tensor) is torch.Tensor and not tensor.is_meta
    }
