"""PEFT's LoRA in a loop of one's own: saving, merging, disabling, and 4-bit base weights."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM

import anyshard as ash
from tests.frameworks.loops import check_loop, loss_on, steps_with_dcp, take_step
from tests.frameworks.models import ADAM, four_bits, shard, trainable, with_lora
from tests.frameworks.ranks import (
    assert_same,
    assert_same_weights,
    check_engine,
    mean_over_ranks,
    sharded,
    unsharded,
    whole_state,
)
from tests.frameworks.trainers import saved_weights


def adapted(base, **options):
    model = shard(with_lora(AutoModelForCausalLM.from_pretrained(base)), **options)
    return model, [torch.optim.AdamW(trainable(model), **ADAM)]


def evaluate(model):
    with torch.no_grad():
        return mean_over_ranks(loss_on(model, 100))


def train(base, folder, resume):
    model, optimizers = adapted(base)
    steps = steps_with_dcp(model, optimizers, folder, resume)
    figures = [take_step(model, optimizers, step) for step in steps]
    check_engine(model)
    model.save_pretrained(folder / "final")
    return figures


def test_it_trains_resumes_and_saves_the_adapter(base, tmp_path):
    check_loop(partial(train, base), tmp_path)


def merge_on_shards(model):
    model.merge_adapter()


def merge_after_an_evaluation(model):
    evaluate(model)
    model.merge_adapter()


def merge_while_unsharded(model, merge=lambda model: model.merge_adapter()):
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for unit in units:
        unit.unshard()
    merge(model)
    for unit in units:
        unit.reshard()


def merge_into_unsharded_weights(model):
    """`PeftModel.merge_adapter` reshards first. The tuner's own method does not."""
    merge_while_unsharded(model, lambda model: model.base_model.merge_adapter())


def train_and_merge(base, merge, folder):
    model, optimizers = adapted(base, reshard_after_forward=False)
    take_step(model, optimizers, 0)
    merge(model)
    merged = evaluate(model)
    model.unmerge_adapter()
    after = take_step(model, optimizers, 1)
    check_engine(model)
    merge(model)
    plain = model.merge_and_unload()
    plain.save_pretrained(folder, state_dict=whole_state(plain))
    return merged, after


@pytest.mark.parametrize(
    "merge",
    [
        merge_on_shards,
        merge_after_an_evaluation,
        merge_while_unsharded,
        merge_into_unsharded_weights,
    ],
)
def test_a_merge_reaches_the_weights(base, tmp_path, merge):
    expected = unsharded(train_and_merge, base, merge, tmp_path / "plain")
    assert_same(sharded(train_and_merge, base, merge, tmp_path / "sharded")[0], expected)
    assert_same_weights(saved_weights(tmp_path / "sharded"), saved_weights(tmp_path / "plain"))


def merge_in_the_default_mode(base):
    reference, model = (with_lora(AutoModelForCausalLM.from_pretrained(base)) for _ in range(2))
    shard(model, as_dtensor=False)
    for method in ("merge_adapter", "unmerge_adapter"):
        for each in (model, reference):
            getattr(each, method)()
        assert_same(ash.full_state_dict(model, rank=None), dict(reference.state_dict()))


def test_a_merge_into_sharded_tensors(base):
    sharded(merge_in_the_default_mode, base)


def train_with_reference_passes(base):
    model, optimizers = adapted(base, reshard_after_forward=False)
    figures = []
    for step in range(3):
        with model.disable_adapter():
            reference = evaluate(model)
        figures.append((reference, *take_step(model, optimizers, step), evaluate(model)))
    check_engine(model)
    return figures, whole_state(model)


def test_it_trains_after_a_pass_with_the_adapter_disabled(base):
    expected, weights = unsharded(train_with_reference_passes, base)
    assert len({step[0] for step in expected}) == 1 and len({step[-1] for step in expected}) == 3
    figures, ours = sharded(train_with_reference_passes, base)[0]
    assert_same(figures, expected)
    assert_same_weights(ours, weights)


def train_on_four_bits(base, storage, folder, resume):
    model = AutoModelForCausalLM.from_pretrained(base, **four_bits(storage))
    assert isinstance(model.model.layers[0].mlp.up_proj, Linear4bit)
    model = shard(with_lora(model).train())
    optimizer = torch.optim.AdamW(trainable(model), **ADAM)
    steps = steps_with_dcp(
        model, [optimizer], folder, resume, ignore_frozen_params=True, strict=False
    )
    figures = [take_step(model, [optimizer], step) for step in steps]
    check_engine(model)
    model.save_pretrained(folder / "final")
    return figures


def four_bit_layer(scale=1.0, **options):
    torch.manual_seed(0)
    layer = Linear4bit(128, 128, bias=False, quant_storage=torch.float32, **options)
    layer.weight.data = torch.randn(128, 128) * scale
    return torch.nn.Sequential(layer.to("cpu"))


def move_four_bits(folder):
    kinds = [
        {"quant_type": "nf4", "compress_statistics": False},
        {"quant_type": "fp4", "compress_statistics": False},
        {"quant_type": "nf4", "compress_statistics": True},
        {"quant_type": "nf4", "compress_statistics": True, "scale": 2.0},
    ]
    for number, kind in enumerate(kinds):
        plain, source = four_bit_layer(**kind), ash.fully_shard(four_bit_layer(**kind))
        ash.save(source, path := folder / str(number))
        for other in kinds:
            target = ash.fully_shard(four_bit_layer(**other))
            moves = [partial(ash.transfer, each) for each in (source, plain, plain.state_dict())]
            for move in (*moves, partial(ash.load, path)):
                refusal = pytest.raises(ash.MismatchError, match=r"(?s)scales.*'0\.weight'")
                with nullcontext() if other is kind else refusal:
                    move(into=target)


def test_four_bit_weights_move_only_between_models_that_were_quantised_alike(tmp_path):
    sharded(move_four_bits, tmp_path)


@pytest.mark.parametrize("storage", [torch.float32, torch.uint8], ids=str)
def test_four_bit_base_weights(base, tmp_path, storage):
    check_loop(partial(train_on_four_bits, base, storage), tmp_path)
