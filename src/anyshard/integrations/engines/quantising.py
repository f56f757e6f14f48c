"""The rules that quantise a trainer's weights just as an engine's checkpoint is quantised."""

from __future__ import annotations

import json
import re
from collections import defaultdict

from anyshard.errors import UnsupportedError
from anyshard.formats import huggingface
from anyshard.formats.detect import home_of, open_checkpoint
from anyshard.formats.stored import StoredTensor
from anyshard.geometry.box import Shape
from anyshard.rules import Quantize, Rule
from anyshard.rules.transforms import QUANTISED, WHOLE, WIDE

_SCALES = ("_scale_inv", "_scale")  # after a weight's name
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")

_Scheme = tuple[str, Shape | None, str]  # the scales' suffix, their block, and the values' dtype


def rules_like(checkpoint: str) -> list[Rule]:
    """A `Quantize` rule for each kind of weight that has scales in this folder or hub id."""
    stored = open_checkpoint(checkpoint)
    settings = json.loads(huggingface.companions(home_of(stored)).get(huggingface.CONFIG, "{}"))
    settings = settings.get("quantization_config") or {}
    _refuse_powers_of_two(settings, stored.tensors)
    block = _block(settings)
    kinds: dict[str, dict[str, _Scheme | None]] = defaultdict(dict)
    for key in stored.tensors:
        kinds[_with_blanks(key)][key] = _scheme(key, stored.tensors, block)
    rules: list[Rule] = []
    for pattern, schemes in kinds.items():
        if len(alike := set(schemes.values())) == 1:  # one rule, however many layers and experts
            schemes = {pattern: alike.pop()}
        for name, scheme in schemes.items():
            if scheme is not None:
                suffix, sizes, dtype = scheme
                rules.append(Quantize(name, name + suffix, sizes, dtype))
    return rules


def _refuse_powers_of_two(settings: dict[str, object], tensors: dict[str, StoredTensor]) -> None:
    """An engine would round the rules' scales to those, and keep the values of the exact ones."""
    scales = (tensors.get(key + suffix) for key in tensors for suffix in _SCALES)
    is_coarse = any(each is not None and each.dtype not in WIDE for each in scales)
    if is_coarse or settings.get("scale_fmt") == "ue8m0":
        raise UnsupportedError(
            "the engine's checkpoint has scales that are powers of two, or otherwise too coarse "
            "for anyshard to quantise so. Start the engine from the unquantised checkpoint, and "
            "have it quantise while it loads"
        )


def _with_blanks(key: str) -> str:
    return _NUMBER.sub(lambda found: f"{{n{key.count('.', 0, found.start())}}}", key)


def _block(settings: dict[str, object]) -> Shape | None:
    """The block that a `quantization_config` names, as transformers or compressed-tensors does."""
    groups = settings.get("config_groups")
    found = [settings.get("weight_block_size")]
    if isinstance(groups, dict):
        found += [(group.get("weights") or {}).get("block_structure") for group in groups.values()]
    return next((tuple(sizes) for sizes in found if isinstance(sizes, list)), None)


def _scheme(key: str, tensors: dict[str, StoredTensor], block: Shape | None) -> _Scheme | None:
    weight = tensors[key]
    suffix = next((each for each in _SCALES if key + each in tensors), None)
    if suffix is None:
        return None
    scales = tensors[key + suffix].shape
    if weight.dtype in QUANTISED and len(weight.shape) == 2:
        if block is not None:
            return suffix, block, weight.dtype
        if scales == (weight.shape[0], 1):
            return suffix, (1, WHOLE), weight.dtype
        if scales in ((), (1,)):
            return suffix, None, weight.dtype
    raise UnsupportedError(
        f"the engine's checkpoint has {key!r} as {weight.dtype} {weight.shape} with scales of "
        f"shape {scales}, and anyshard can't tell how to quantise it so. Give it rules instead"
    )
