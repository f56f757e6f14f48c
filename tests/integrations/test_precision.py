"""`dtype=` keeps in float32 what transformers does, and quantised models are never half loaded."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import anyshard as ash
from anyshard.cli import main
from tests.support.engines import ends
from tests.support.hub_models import EXPERTS, tiny

GLM = {**EXPERTS, "n_routed_experts": 3, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
BIAS, ROUTER = torch.tensor([8, 8.005, 8.01]), "model.layers.1.mlp.gate.e_score_correction_bias"


def glm():
    model = tiny("Glm4MoeForCausalLM", **GLM)
    model.get_buffer(ROUTER).copy_(BIAS)
    return model


def convert(*words):
    with pytest.raises(SystemExit, match="0"):
        main(["convert", *map(str, words)])


@pytest.mark.parametrize(
    "name, dtype",
    [
        ("glm", torch.bfloat16),
        ("T5ForConditionalGeneration", torch.float16),
        ("MambaForCausalLM", torch.bfloat16),
        ("LlavaForConditionalGeneration", torch.bfloat16),
    ],
)
def test_a_cast_writes_what_transformers_would(name, dtype, tmp_path):
    (model := glm() if name == "glm" else tiny(name)).save_pretrained(tmp_path / "wide")
    type(model).from_pretrained(tmp_path / "wide", dtype=dtype).save_pretrained(tmp_path / "theirs")
    ash.export(model, tmp_path / "exported", dtype=dtype)
    convert(tmp_path / "wide", tmp_path / "converted", "--to", "hf", "--dtype", dtype)
    folders = [tmp_path / each for each in ("theirs", "exported", "converted")]
    files = [load_file(folder / "model.safetensors") for folder in folders]
    configs = [json.loads((folder / "config.json").read_text()) for folder in folders]
    for file, config in zip(files[1:], configs[1:], strict=True):
        torch.testing.assert_close(file, files[0], rtol=0, atol=0)
        assert config == configs[0]


def test_a_routers_bias_survives_every_dtype_argument(tmp_path):
    model, half = glm(), {"dtype": torch.bfloat16}
    for state, config in [(model.state_dict(), None), (model.state_dict(), model.config)]:
        ash.export(state, tmp_path / "dict", config=config, **half)
        assert torch.equal(ash.load(tmp_path / "dict")[ROUTER], BIAS)
    ash.export(
        {"policy": model}, tmp_path / "nested", rules=[{"rename": "policy.*", "to": "*"}], **half
    )
    assert torch.equal(ash.load(tmp_path / "nested")[ROUTER], BIAS)
    ash.save(model, tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "small", "--dtype", "bf16")
    assert torch.equal(ash.load(tmp_path / "small")[ROUTER], BIAS)
    with ends() as (pub, sub):
        for state in (model, torch.compile(model), model.state_dict()):
            pub.publish(state)
            found = dict(sub.stream(unwrap=True, **half))
            assert torch.equal(found[ROUTER], BIAS)
            assert found["lm_head.weight"].dtype == torch.bfloat16
        pub.publish(tiny("T5ForConditionalGeneration"))
        kept = [key for key, t in sub.stream(dtype=torch.float16) if t.dtype == torch.float32]
        assert kept and all(key.endswith(".wo.weight") for key in kept)


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_quantised_part_of_a_model_is_refused(is_declared, tmp_path):
    tiny("LlavaForConditionalGeneration").save_pretrained(tmp_path)
    if is_declared:
        config = json.loads((tmp_path / "config.json").read_text())
        config["text_config"]["quantization_config"] = {"quant_method": "compressed-tensors"}
        (tmp_path / "config.json").write_text(json.dumps(config))
    else:
        state = load_file(tmp_path / "model.safetensors")
        key = next(key for key in state if key.endswith("up_proj.weight"))
        state |= {f"{key}_packed": state.pop(key).int(), f"{key}_scale": torch.ones(1)}
        save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(NotImplementedError, match="is quantised"):
        ash.from_pretrained(tmp_path, transformers.LlavaForConditionalGeneration)
    if not is_declared:
        config = tiny("LlavaForConditionalGeneration").config
        with pytest.raises(ash.MismatchError, match="weight_packed' is unexpected"):
            ash.from_pretrained(tmp_path, transformers.LlavaForConditionalGeneration, config=config)


def test_a_quantised_export_has_to_say_so(tmp_path):
    model = tiny("LlamaForCausalLM")
    rules = [ash.rules.Quantize("*_proj.weight", "*_proj.weight_scale", dtype="float8_e4m3fn")]
    with pytest.raises(ValueError, match="with a quantization_config"):
        ash.export(model, tmp_path, rules=rules)
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "fp8"}}
    ash.export(model, tmp_path, rules=rules, config=config)
