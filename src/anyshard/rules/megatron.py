"""The rules from the tensors of Megatron's GPT model to those of Llama, Qwen and Mixtral."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Shape
from anyshard.rules.kinds import Ignore, Rename, Rule, Split, Unstack

EMBEDDING = "embedding.word_embeddings.weight"

_THEIRS, _OURS = "decoder.layers.{n}.", "model.layers.{n}."
_RENAMED = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_proj.{p}": "self_attn.o_proj.{p}",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc2.{p}": "mlp.down_proj.{p}",
}


class ModelSizes(NamedTuple):
    """What the shapes of a checkpoint don't tell."""

    heads: int
    query_groups: int
    vocabulary: int | None = None  # without Megatron's padding
    model_type: str | None = None  # as config.json has it


def rules_to_huggingface(shapes: Mapping[str, Shape], sizes: ModelSizes) -> list[Rule]:
    """For a checkpoint with these tensors. What they leave under Megatron's names is unknown."""
    rules: list[Rule] = []
    for key in shapes:  # alike layers are stacked on dim 0
        rest = key.removeprefix("decoder.layers.")
        if rest != key and not rest[0].isdigit():
            rules.append(Unstack(key, _THEIRS + rest))
    rules += [Rename(_THEIRS + theirs, _OURS + ours) for theirs, ours in _RENAMED.items()]
    rules += [*_attention(shapes, sizes), *_feed_forward(shapes, sizes)]
    rules.append(Rename("decoder.final_layernorm.weight", "model.norm.weight"))
    for theirs, ours in ((EMBEDDING, "model.embed_tokens"), ("output_layer.weight", "lm_head")):
        padding = shapes[EMBEDDING][0] - (sizes.vocabulary or shapes[EMBEDDING][0])
        if padding < 0:
            raise InvalidValueError(f"the checkpoint has fewer tokens than {sizes.vocabulary}")
        parts = [shapes[EMBEDDING][0] - padding, padding]
        rules += [Split(theirs, [f"{ours}.weight", "padding"], sizes=parts), Ignore("padding")]
    return rules


def _last_dims(shapes: Mapping[str, Shape], end: str) -> Shape | None:
    return next((shape[-2:] for key, shape in shapes.items() if key.endswith(end)), None)


def _attention(shapes: Mapping[str, Shape], sizes: ModelSizes) -> Iterator[Rule]:
    """Each group of queries is followed by its keys and its values."""
    if (output := _last_dims(shapes, "self_attention.linear_proj.weight")) is not None:
        keys = output[1] // sizes.heads * sizes.query_groups
        for kind in ("weight", "bias"):
            parts = [f"{_OURS}self_attn.{name}_proj.{kind}" for name in "qkv"]
            source = f"{_THEIRS}self_attention.linear_qkv.{kind}"
            yield Split(
                source, parts, sizes=[output[1], keys, keys], interleaved=sizes.query_groups
            )


def _feed_forward(shapes: Mapping[str, Shape], sizes: ModelSizes) -> Iterator[Rule]:
    """The first matrix is the gate and then the way up, each as wide as the way down."""
    if (down := _last_dims(shapes, "mlp.linear_fc2.weight")) is not None:
        for kind in ("weight", "bias"):
            parts = [f"{_OURS}mlp.{name}_proj.{kind}" for name in ("gate", "up")]
            yield Split(f"{_THEIRS}mlp.linear_fc1.{kind}", parts, sizes=[down[1]] * 2)
    if (down := _last_dims(shapes, "experts.linear_fc2.weight")) is None:
        return
    is_qwen = any(key.endswith("q_layernorm.weight") for key in shapes)
    if (sizes.model_type or ("qwen3_moe" if is_qwen else "mixtral")) == "mixtral":
        home, names = "block_sparse_moe", ("w1", "w3", "w2")
    else:
        home, names = "mlp", ("gate_proj", "up_proj", "down_proj")
    gate, up, last = (f"{_OURS}{home}.experts.{{e}}.{name}.weight" for name in names)
    yield Rename(f"{_THEIRS}mlp.router.weight", f"{_OURS}{home}.gate.weight")
    yield Unstack(f"{_THEIRS}mlp.experts.experts.linear_fc2.weight", last)
    yield Unstack(f"{_THEIRS}mlp.experts.experts.linear_fc1.weight", f"{_THEIRS}both.{{e}}")
    yield Split(f"{_THEIRS}both.{{e}}", [gate, up], sizes=[down[1]] * 2)
