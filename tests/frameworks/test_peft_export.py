"""`export` of PEFT models, against PEFT's own `save_pretrained` and `merge_and_unload`."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import anyshard as ash
from tests.support.hub_models import assert_same_model, on_first, tiny
from tests.support.jobs import on_ranks

AUTO = ("auto",)
LLAMA, TOKENS = "LlamaForCausalLM", torch.arange(3, 9)[None]
ADAPTERS = {
    "lora": (LLAMA, lambda: peft.LoraConfig(r=3, task_type="CAUSAL_LM")),
    "dora": (LLAMA, lambda: peft.LoraConfig(r=3, use_dora=True, modules_to_save=["norm"])),
    "tied": (LLAMA, lambda: peft.LoraConfig(r=3, target_modules=["lm_head", "embed_tokens"])),
    "ia3": (LLAMA, peft.IA3Config),
    "conv1d": ("GPT2LMHeadModel", lambda: peft.LoraConfig(r=3, fan_in_fan_out=True, bias="all")),
    "experts": (
        "MixtralForCausalLM",
        lambda: peft.LoraConfig(
            r=2, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"]
        ),
    ),
}


def adapted(kind, seed=1):
    name, config = ADAPTERS[kind]
    model = peft.get_peft_model(tiny(name), config()).eval()
    torch.manual_seed(seed)
    for key, parameter in model.named_parameters():
        if ".default" in key:
            torch.nn.init.normal_(parameter.detach(), std=0.2)
    return model


def sharded(model):
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            ash.fully_shard(module)
    return ash.fully_shard(model)


def settings(folder):
    found = json.loads((folder / "adapter_config.json").read_text())
    return {
        key: sorted(value) if isinstance(value, list) else value for key, value in found.items()
    }


@pytest.mark.parametrize("kind", ADAPTERS)
@on_ranks(2, transports=AUTO)
def test_an_adapter_folder_is_pefts_own_and_loads_again(rank, kind, tmp_path):
    ours, theirs, expected = tmp_path / "ours", tmp_path / "theirs", adapted(kind)
    on_first(rank, expected.save_pretrained, theirs)
    ash.export(sharded(adapted(kind)), ours)
    assert settings(ours) == settings(theirs)
    files = [load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    opened = peft.PeftModel.from_pretrained(tiny(ADAPTERS[kind][0]), ours)
    torch.testing.assert_close(opened(TOKENS).logits, expected(TOKENS).logits)
    ash.load(theirs, into=(other := sharded(adapted(kind, seed=2))))
    assert_same_model(other, expected)


@pytest.mark.parametrize("kind", ADAPTERS)
@on_ranks(2, transports=AUTO)
def test_merged_weights_act_as_the_adapted_model_which_is_unchanged(rank, kind, tmp_path):
    model, expected = sharded(adapted(kind)), adapted(kind)
    ash.export(model, tmp_path, merge=True)
    opened, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(info.values())
    for each in (opened, model):
        torch.testing.assert_close(
            each(TOKENS).logits, expected(TOKENS).logits, rtol=1e-3, atol=1e-3
        )
    assert_same_model(model, expected)
    assert model.config.to_dict() == expected.config.to_dict()
    if kind != "tied":  # where PEFT adds both adapters to the one tensor
        torch.testing.assert_close(opened.state_dict(), expected.merge_and_unload().state_dict())


def test_several_adapters_a_base_models_weights_and_a_resumed_run(tmp_path):
    (model := adapted("lora")).add_adapter("second", peft.LoraConfig(r=5))
    ash.export(torch.compile(model), tmp_path / "both")
    assert (settings(tmp_path / "both")["r"], settings(tmp_path / "both/second")["r"]) == (3, 5)
    tiny(LLAMA).save_pretrained(tmp_path / "base")
    for parameter in (target := adapted("lora")).parameters():
        parameter.detach().zero_()
    missing = ash.load(tmp_path / "base", into=target, strict=False).missing
    assert missing and all("lora_" in key for key in missing)
    ash.load(tmp_path / "both", into=target)
    assert_same_model(target, adapted("lora"))
    ash.save(target, tmp_path / "run")
    ash.load(tmp_path / "run", into=(other := adapted("lora", seed=2)))
    assert_same_model(other, target)
    with pytest.raises(ValueError, match="needs a PEFT model"):
        ash.export(tiny(LLAMA), tmp_path / "plain", merge=True)


def test_an_adapter_that_transformers_has_added(tmp_path):
    (model := tiny(LLAMA)).add_adapter(peft.LoraConfig(r=3, init_lora_weights=False))
    model.save_pretrained(tmp_path / "theirs")
    ash.export(model, tmp_path / "ours")
    files = [
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")
    ]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    assert settings(tmp_path / "ours") == settings(tmp_path / "theirs")


def test_what_an_adapters_file_cannot_carry_is_not_lost(tmp_path):
    def with_head(seed):
        return torch.nn.ModuleDict({"lm": adapted("lora", seed), "head": torch.nn.Linear(2, 2)})

    ash.export(model := with_head(1), tmp_path / "all")
    ash.load(tmp_path / "all", into=(other := with_head(2)))
    assert_same_model(other, model)
    ash.export(model["lm"], tmp_path / "adapter")
    with pytest.raises(ash.MismatchError, match=r"'head\.bias' is missing"):
        ash.load(tmp_path / "adapter", into=other)
    with pytest.raises(ash.MismatchError, match="lora_alpha=8"):
        ash.load(
            tmp_path / "adapter",
            peft.get_peft_model(tiny(LLAMA), peft.LoraConfig(r=3, lora_alpha=1)),
        )
    prompted = peft.get_peft_model(
        tiny(LLAMA), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    ash.export(prompted, tmp_path / "prompt")
    with pytest.raises(NotImplementedError, match="load_adapter"):
        ash.load(tmp_path / "prompt", into=prompted)


@on_ranks(2, transports=AUTO)
def test_pipeline_stages_merge_their_own_layers(rank, tmp_path):
    (stage := adapted("lora")).get_base_model().model.layers[1 - rank] = torch.nn.Identity()
    ash.export(stage, tmp_path, merge=True)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(opened.state_dict(), adapted("lora").merge_and_unload().state_dict())
